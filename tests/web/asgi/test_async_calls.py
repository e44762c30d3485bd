import asyncio
import inspect
import threading

import pytest

import pseudocron
from pseudocron import InvalidInput, LockUnavailable, PseudoCron, alock, functions, task
from pseudocron.methods import StoreMethods
from pseudocron.util.coroutines import THREADS


@pytest.mark.parametrize("home", [functions, StoreMethods])
def test_every_call_that_uses_the_store_has_a_twin_with_its_signature(home):
    names = {name for name, value in vars(home).items() if hasattr(value, "__wrapped__")}
    twins = {name for name in names if name[0] == "a" and name[1:] in names}
    assert len(twins) > 30
    assert names - twins == {name[1:] for name in twins}
    for name in twins:
        twin, plain = getattr(home, name), getattr(home, name[1:])
        assert twin.__name__ == name
        assert inspect.signature(twin).parameters == inspect.signature(plain).parameters
        assert name in pseudocron.__all__
        assert hasattr(PseudoCron, name)


def test_a_job_from_enqueue_to_result(local_cron):
    @task
    def add(a: int, b: int) -> int:
        return pseudocron.current_job().step("sum", lambda: a + b)

    async def main():
        first = await add.aenqueue(1, b=2)
        second, third = await add.using(after=first).aenqueue_many([{"a": 3, "b": 4}, {"a": 5, "b": 6}])
        assert await second.ablocked_by() == await second.aparents() == [first]
        assert (await third.acancel()).state == "cancelled"
        with pytest.raises(TimeoutError):
            await first.await_(0.01)
        waiting = asyncio.create_task(second.await_())
        assert await local_cron.arun_due() == 2
        assert (await waiting).result == 7
        found = await pseudocron.aget_job(first.id)
        assert (await found.aargs(), await found.aresult()) == ({"a": 1, "b": 2}, 3)
        assert await found.asteps() == [("sum", 3)]
        assert [attempt.outcome for attempt in await found.ahistory()] == ["done"]
        assert await found.alogs() == []
        await found.adelete()
        assert await local_cron.aget_job(first.id) is None
        await add.aschedule("hourly", key=1, kwargs={"a": 1, "b": 1})
        assert await add.aunschedule(1)
        with pytest.raises(InvalidInput):
            await add.aenqueue(1)
        assert (await local_cron.aadd_task_to_queue("add", {"a": 1, "b": 1}, priority=3)).priority == 3

    asyncio.run(main())


def test_a_lock_belongs_to_the_task_that_took_it(local_cron):
    async def main():
        assert await pseudocron.aacquire_lock("x")
        assert not await asyncio.create_task(pseudocron.arelease_lock("x"))
        await asyncio.gather(*(pseudocron.aget_option("busy") for _ in range(50)))
        assert await pseudocron.arelease_lock("x")

    asyncio.run(main())


def test_a_lock_belongs_to_the_job_in_any_of_its_threads_and_tasks(local_cron):
    @task
    async def hold():
        await pseudocron.aacquire_lock("x")
        await pseudocron.aacquire_lock("y")
        return [
            await asyncio.create_task(pseudocron.arelease_lock("x")),
            await asyncio.to_thread(pseudocron.release_lock, "y"),
        ]

    job = hold.enqueue()
    local_cron.run_due()
    assert job.refresh().result == [True, True]


def test_more_tasks_than_threads_take_turns_with_a_lock(local_cron):
    inside = []

    async def take_turn():
        async with alock("x"):
            inside.append(1)
            await pseudocron.aget_option("other")
            assert inside.pop() and not inside

    async def main():
        await asyncio.gather(*(take_turn() for _ in range(THREADS + 4)))
        async with local_cron.alock("x"):
            with pytest.raises(LockUnavailable):
                async with alock("x", wait=0):
                    pass

    asyncio.run(main())


def test_a_task_that_is_cancelled_while_it_takes_a_lock_frees_it(local_cron, monkeypatch):
    writing, cancelled = threading.Event(), threading.Event()
    write = local_cron.runtime.store.write

    def slow_write(*args):
        writing.set()
        cancelled.wait(30)
        return write(*args)

    monkeypatch.setattr(local_cron.runtime.store, "write", slow_write)

    async def hold():
        async with alock("x"):
            pytest.fail("The block ran")

    async def main():
        holder = asyncio.create_task(hold())
        await asyncio.to_thread(writing.wait, 30)
        holder.cancel()
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await holder

    asyncio.run(main())
    assert local_cron.acquire_lock("x")
