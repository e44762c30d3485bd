"""A retry skips the steps that have finished."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest

from pseudocron import (
    PseudoCron,
    Retry,
    add_task_to_queue,
    current_job,
    on,
    remove_action,
    run_due,
    task,
)


def test_a_retry_skips_finished_steps_and_gets_their_results(cron):
    calls = []

    def do(label, value=None):
        calls.append(label)
        return value

    @task(backoff=0)
    def order():
        job = current_job()
        charge = job.step("charge", do, "charge", value=Decimal("9.90"))
        job.step("reserve", do, "reserve")
        job.step("ship", lambda: do("ship", 1 / (job.attempt - 1)))
        return charge

    job = order.enqueue()
    assert run_due() == 2
    assert (calls, job.refresh().result) == (["charge", "reserve", "ship"], Decimal("9.90"))
    assert job.steps == [("charge", Decimal("9.90")), ("reserve", None), ("ship", 1.0)]


def test_one_name_in_a_loop_makes_a_step_each_time(local_cron):
    sent = []

    @task(backoff=0)
    def newsletter():
        for reader in range(4):
            assert reader < 2 or current_job().attempt > 1
            current_job().step("send", sent.append, reader)

    newsletter.enqueue()
    assert (run_due(), sent) == (2, [0, 1, 2, 3])


def test_callbacks_do_not_share_steps(local_cron):
    calls = []
    on("my_execute_task_a")(lambda args: current_job().step("send", calls.append, "mail"))
    on("my_execute_task_a")(lambda args: current_job().step("send", calls.append, "text"))
    add_task_to_queue("a")
    assert (run_due(), calls) == (1, ["mail", "text"])


def test_async_steps(local_cron):
    calls = []

    async def charge():
        calls.append("charge")
        return 7

    @task(backoff=0)
    async def order():
        receipt = await current_job().step("charge", charge)
        assert current_job().attempt == 2
        return receipt

    job = order.enqueue()
    assert (run_due(), calls, job.refresh().result) == (2, ["charge"], 7)


def test_a_step_whose_result_cannot_be_stored_is_not_repeated(local_cron):
    job = task(name="order", backoff=0)(lambda: current_job().step("charge", object)).enqueue()
    assert (run_due(), job.refresh().state) == (1, "failed")
    assert "'charge' ran" in job.error


@pytest.mark.parametrize("when", ["under way", "still to come"])
def test_a_step_beside_one_that_fails_does_not_run_beside_the_retry(sqlite_address, when):
    cron, charged = PseudoCron(async_jobs=5, **sqlite_address.settings), []
    begun, retried = asyncio.Event(), asyncio.Event()

    async def pause():
        begun.set()
        await retried.wait()

    async def charge():
        await pause()
        charged.append(current_job().attempt)

    async def pay():
        if when == "still to come":
            await pause()
        await current_job().step("charge", charge)

    async def mail():
        await begun.wait()
        if current_job().attempt == 1:
            raise ValueError
        retried.set()
        await asyncio.sleep(0.1)

    @task(backoff=0)
    async def order():
        await asyncio.gather(pay(), current_job().step("mail", mail))

    job = order.enqueue()
    cron.run_due()
    assert (job.refresh().state, charged) == ("done", [2])


HOOK = "my_execute_task_work"


def test_renaming_a_handler_repeats_no_step(local_cron, clock):
    charged = []

    @on(HOOK)
    def old(args):
        current_job().step("charge", lambda: charged.append("old"))
        raise Retry(timedelta(hours=1))

    job = add_task_to_queue("work")
    run_due()
    assert job.refresh().run_at == clock.now + timedelta(hours=1)
    remove_action(HOOK, old)
    on(HOOK)(lambda args: current_job().step("charge", lambda: charged.append("new")))
    job.run_now()
    assert (run_due(), job.refresh().state, charged) == (1, "done", ["old"])
