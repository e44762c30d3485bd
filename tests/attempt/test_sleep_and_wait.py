"""A job that sleeps, or waits for a message, gives up its thread."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest

from pseudocron import NeedsReview, WrongState, current_job, get_job, job_failed, task
from pseudocron.jobs.pruning import prune
from tests.jobs.declaring import both_ways
from tests.support.spying import all_records

DAY = 86_400


@both_ways
def test_a_sleep_frees_its_slot_spends_no_attempt_and_repeats_no_step(local_jobs, declare):
    log = []

    @declare(concurrency=1, max_attempts=1, expires=60)
    def trial(who):
        job = current_job()
        job.step("welcome", log.append, f"welcome {who}")
        for _ in range(2):
            job.sleep("week", timedelta(days=7))
            job.step("remind", log.append, f"remind {who}")
        return job.attempt

    ann, _ = trial.enqueue("ann"), trial.enqueue("bob")
    start = local_jobs.clock.now
    with job_failed.connected_to(lambda *_, **__: log.append("failed")):
        local_jobs.drain()
    assert log == ["welcome ann", "welcome bob"]
    assert ann.refresh().waiting_for == ("sleep", "week", start + timedelta(days=7))
    assert (ann.state, ann.attempts, ann.error) == ("waiting", 0, None)
    assert [local_jobs.advance(days * DAY) for days in (6, 1, 6, 1)] == [0, 2, 0, 2]
    assert sorted(log[2:]) == ["remind ann", "remind ann", "remind bob", "remind bob"]
    assert (ann.refresh().result, ann.waiting_for) == (1, None)


def test_messages_are_kept_in_order_whenever_they_are_sent(cron, jobs, declare):
    @declare()
    def collect():
        job = current_job()
        job.step("send", lambda: get_job(job.id).send("vote", 2) and None)
        return [job.wait_for("vote") for _ in range(3)]

    job = collect.enqueue().send("vote", 1).send("other", "unread")
    jobs.drain()
    assert job.refresh().waiting_for == ("message", "vote", None)
    assert job.run_at > jobs.clock.now
    job.send("other")
    assert jobs.advance(DAY) == 0
    job.send("vote", {"at": jobs.clock.now})
    jobs.drain()
    assert job.refresh().result == [1, 2, {"at": jobs.clock.now}]
    with pytest.raises(WrongState, match="done"):
        job.send("vote")
    list(prune(cron.runtime, keep=0))
    assert [one.key for one in all_records(cron) if job.id in one.key + one.lane] == []


def test_a_message_that_comes_while_the_job_is_suspending_wakes_it(jobs, declare):
    @declare()
    def racing():
        try:
            return current_job().wait_for("go")
        finally:
            get_job(current_job().id).send("go", 1)

    job = racing.enqueue()
    jobs.drain()
    assert job.refresh().result == 1


def test_a_timeout_is_the_same_on_every_attempt(local_jobs, declare):
    @declare(backoff=10)
    def order():
        job = current_job()
        try:
            answer = job.wait_for("paid", timeout=60)
        except TimeoutError:
            answer = "unpaid"
        if job.attempt == 1:
            raise OSError
        return answer

    job = order.enqueue()
    assert [local_jobs.advance(span) for span in (0, 59, 1)] == [1, 0, 1]
    job.send("paid", "too late")
    local_jobs.advance(10)
    assert job.refresh().result == "unpaid"


def test_a_timeout_that_is_not_caught_fails_the_job_at_once(local_jobs, declare):
    @declare()
    def order():
        current_job().wait_for("paid", timeout=60)

    job = order.enqueue()
    local_jobs.drain()
    local_jobs.advance(60)
    assert (job.refresh().state, job.error) == ("failed", "No message came in time for 'paid'")

    job.retry().send("paid")
    local_jobs.drain()
    assert job.refresh().state == "done" and len(job.steps) == 1


def test_a_sleeper_can_be_cancelled_retried_and_woken(local_jobs, declare):
    @declare()
    def nap():
        current_job().sleep("nap", DAY)

    job = nap.using(unique=1).enqueue()
    local_jobs.drain()
    assert nap.using(unique=1).enqueue().duplicate
    until = job.refresh().waiting_for.until
    assert (job.cancel().state, job.waiting_for) == ("cancelled", None)
    job.retry()
    local_jobs.advance(60)
    assert job.refresh().waiting_for.until == until
    job.run_now()
    local_jobs.drain()
    assert job.refresh().state == "done"


def test_run_now_times_out_only_a_wait_that_has_a_timeout(local_jobs, declare):
    @declare()
    def order(timeout):
        current_job().wait_for("paid", timeout)

    jobs = order.enqueue_many([{"timeout": None}, {"timeout": DAY}])
    local_jobs.drain()
    for job in jobs:
        job.run_now()
    local_jobs.drain()
    assert [job.refresh().state for job in jobs] == ["waiting", "failed"]


def test_a_cancel_that_meets_a_sleep_ends_the_job(local_jobs, declare):
    @declare()
    def nap():
        get_job(current_job().id).cancel()
        current_job().sleep("nap", DAY)

    job = nap.enqueue()
    local_jobs.drain()
    assert job.refresh().state == "cancelled"


def test_an_async_job_keeps_its_approval_through_a_sleep(local_jobs):
    @task
    async def refund():
        job = current_job()
        if not job.approval:
            raise NeedsReview
        await job.step("pause", asyncio.sleep, 0)
        job.sleep("cool off", 60)
        return job.approval

    job = refund.enqueue()
    local_jobs.drain()
    job.approve("yes")
    assert (local_jobs.drain(), local_jobs.advance(60), job.refresh().result) == (1, 1, "yes")


@pytest.mark.parametrize("how", ["finally", "except"])
def test_nothing_that_follows_a_sleep_is_finished_before_it(local_jobs, declare, how):
    log = []

    @declare()
    def rent():
        try:
            with suppress(BaseException if how == "except" else OSError):
                current_job().sleep("loan", 60)
        finally:
            if how == "finally":
                current_job().step("release", log.append, "released")

    job = rent.enqueue()
    local_jobs.drain()
    assert (job.refresh().state, log) == ("waiting", [])
    local_jobs.advance(60)
    assert (job.refresh().state, log) == ("done", ["released"] * (how == "finally"))


def test_a_sleep_in_a_loop_gives_no_item_anothers_result(flow):
    unbilled, receipts = ["ann", "bob", "cy"], {}

    def charge(who):
        unbilled.remove(who)
        return f"receipt of {who}"

    async def program():
        for who in list(unbilled):
            receipts[who] = await flow.step("charge", charge, who)
            await flow.sleep()

    job = flow.resume(flow.run(program), 60)
    assert (job.state, receipts) == ("review", {"ann": "receipt of ann"})


@pytest.mark.parametrize("second", ["sleep", "wait"])
@pytest.mark.parametrize("how", ["gather", "race"])
@pytest.mark.parametrize("sent", [False, True])
def test_a_second_wait_at_the_same_time_fails_the_job(async_flow, second, how, sent):
    async def program():
        other = async_flow.sleep() if second == "sleep" else async_flow.wait_for("cancelled")
        waits = [asyncio.ensure_future(one) for one in (async_flow.wait_for("paid"), other)]
        if how == "race":
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*waits, return_exceptions=how == "race")

    job = async_flow.declare(program).enqueue()
    async_flow.resume(job.send("paid") if sent else job)
    assert (job.state, job.attempts) == ("failed", 1)
    assert "two sleeps, waits or maps at once" in job.error


def test_so_does_one_in_another_thread(sync_flow):
    async def program():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(current_job().wait_for, "paid").exception()
        await sync_flow.wait_for("cancelled")

    assert "two sleeps, waits or maps at once" in sync_flow.run(program).error


def test_a_step_beside_a_sleep_finishes_once(async_flow):
    sent = []

    async def send():
        await asyncio.sleep(0)
        sent.append(True)

    async def program():
        await asyncio.gather(current_job().step("send", send), async_flow.sleep())

    job = async_flow.resume(async_flow.run(program), 60)
    assert (job.state, job.attempts, sent) == ("done", 1, [True])
