"""`wait_for_any`: the first of several messages."""

import pytest

from pseudocron import current_job


async def wait_for_any(flow, *names, **options):
    job = current_job()
    return job.wait_for_any(*names, **options) if flow.is_sync else await job.await_for_any(*names, **options)


def test_only_a_named_message_wakes_the_job(flow):
    async def program():
        return await wait_for_any(flow, "paid", "cancelled")

    job = flow.run(program)
    assert job.waiting_for == ("message", "cancelled or paid", None)
    job.send("shipped")
    assert flow.resume(job).state == "waiting"
    job.send("cancelled", {"by": "ada"})
    assert flow.resume(job).result == ["cancelled", {"by": "ada"}]


def test_the_first_sent_wins_on_every_replay_and_the_other_is_kept(flow):
    async def program():
        first = await wait_for_any(flow, "cancelled", "paid")
        await flow.sleep()
        return first, await flow.wait_for("cancelled")

    job = flow.declare(program).enqueue()
    job.send("paid", 1)
    job.send("cancelled", 2)
    flow.resume(job)
    assert flow.resume(job, after=60).result == [["paid", 1], 2]


def test_a_loop_takes_each_message_once(sync_flow):
    async def program():
        return [await wait_for_any(sync_flow, "a", "b") for _ in range(3)]

    job = sync_flow.run(program)
    for number, name in enumerate("bab"):
        job.send(name, number)
        sync_flow.resume(job)
    assert job.result == [["b", 0], ["a", 1], ["b", 2]]


def test_it_times_out(flow):
    async def program():
        with pytest.raises(TimeoutError, match=r"cancelled.* or .*paid"):
            await wait_for_any(flow, "paid", "cancelled", timeout=60)

    assert flow.resume(flow.run(program), after=60).state == "done"


@pytest.mark.parametrize(("names", "cause"), [((), "from 1 to 20"), ((["a", "b"],), "name")])
def test_bad_names_are_refused(sync_flow, names, cause):
    async def program():
        await wait_for_any(sync_flow, *names)

    assert cause in sync_flow.run(program).error
