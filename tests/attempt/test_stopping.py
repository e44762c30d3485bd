"""Cancelling, time limits and progress."""

import asyncio
import threading
import time

import pytest

from pseudocron import (
    InvalidInput,
    JobNotFound,
    NotInJob,
    PseudoCron,
    Retry,
    WrongState,
    current_job,
    get_job,
    run_due,
    task,
)
from tests.support.background import draining
from tests.support.waiting import wait_for


def test_a_cancelled_job_does_not_run_until_it_is_retried(local_cron):
    job = task(name="idle")(lambda: None).enqueue()
    assert (job.cancel().state, run_due()) == ("cancelled", 0)
    with pytest.raises(WrongState, match="cancelled"):
        job.cancel()
    job.retry()
    assert (run_due(), job.refresh().state) == (1, "done")


@pytest.mark.parametrize("call", [lambda job: job.progress(1), lambda job: job.step("next", int)])
def test_a_running_job_stops_at_its_next_call(cron, call):
    started, release, reached = threading.Event(), threading.Event(), []

    @task
    def export():
        started.set()
        release.wait(30)
        try:
            call(current_job())
        except Exception:
            reached.append("except")
        reached.append("end")

    job = export.enqueue()
    with draining(cron, release):
        started.wait(30)
        with pytest.raises(WrongState, match="running"):
            job.delete()
        assert job.cancel().state == "running"
    assert (job.refresh().state, reached) == ("cancelled", [])


@pytest.mark.parametrize(("error", "state"), [(None, "done"), (OSError, "cancelled")])
def test_a_job_that_never_checks_keeps_its_success_but_is_not_retried(local_cron, error, state):
    @task
    def blind():
        get_job(current_job().id).cancel()
        if error:
            raise error

    job = blind.enqueue()
    assert (run_due(), job.refresh().state) == (1, state)


@pytest.mark.parametrize(("stop", "state"), [("cancel", "cancelled"), ("time", "waiting")])
def test_an_async_handler_is_stopped_outright(local_cron, clock, stop, state):
    started, cleaned = threading.Event(), []

    @task
    async def listen():
        started.set()
        try:
            await asyncio.sleep(60)
        finally:
            cleaned.append(True)

    job = listen.enqueue()
    with draining(local_cron):
        started.wait(30)
        job.cancel() if stop == "cancel" else clock.advance(3601)
    assert (job.refresh().state, cleaned) == (state, [True])


def test_passing_the_time_limit_costs_an_attempt(local_cron, clock):
    @task(timeout=10, retry_on=OSError)
    def slow():
        for done in range(100):
            clock.advance(4)
            current_job().progress(done)

    job = slow.enqueue()
    run_due()
    assert (job.refresh().state, job.attempts, job.progress.done) == ("waiting", 1, 2)
    assert "time limit of 10 s" in job.error


def test_a_hung_job_keeps_its_lease_and_does_not_stop_the_queue(sqlite_address):
    cron, release, calls = PseudoCron(threads=1, **sqlite_address.settings), threading.Event(), []

    @task(timeout=0.05, backoff=0)
    def hung():
        calls.append(True)
        release.wait(60)

    stuck, behind = hung.enqueue(), task(name="behind")(lambda: None).enqueue()
    with draining(cron, release):
        assert behind.wait(30).state == "done"
        assert stuck.refresh().state == "running"
    assert (stuck.refresh().state, calls) == ("done", [True])


def test_progress_is_seen_from_outside_even_after_a_tight_loop(address):
    cron, release = PseudoCron(**address.settings), threading.Event()

    @task
    def export():
        for done in range(5001):
            current_job().progress(done, 10_000, f"row {done}")
        release.wait(30)

    job = export.enqueue()
    with draining(cron, release):
        wait_for(lambda: job.refresh().progress == (5000, 10_000, "row 5000"))
        assert (job.state, job.attempts) == ("running", 1)
        assert job.started_at.timestamp() <= time.time() + 1
        with pytest.raises(TimeoutError, match="still running"):
            job.wait(0.01)


def test_misuse_is_named(local_cron):
    with pytest.raises(NotInJob):
        current_job()

    @task(max_attempts=1)
    def sloppy():
        current_job().progress("half")

    job = sloppy.enqueue()
    run_due()
    assert InvalidInput.__name__ in job.refresh().error
    job.delete()
    with pytest.raises(JobNotFound):
        job.wait()


def test_progress_reads_inside_a_job_as_it_does_outside(local_cron):
    @task(backoff=0)
    def work():
        job = current_job()
        with pytest.raises(InvalidInput):
            job.progress(1, "")
        job.progress(job.progress.done + 1, 2)
        if job.progress.done < 2:
            raise Retry

    job = work.enqueue()
    assert (run_due(), job.refresh().state, job.progress) == (2, "done", (2, 2, ""))
