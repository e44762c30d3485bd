"""Shutdowns cut a job off in a thread for free three times, and then spend its attempts."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pseudocron import current_job, task
from pseudocron.runner.runner import one_off
from tests.runner.parts import outcomes


@pytest.fixture
def hold():
    """A call that blocks. `hold.reached` is released by each."""
    over = threading.Event()

    def call():
        call.reached.release()
        over.wait(60)

    call.reached = threading.Semaphore(0)
    yield call
    over.set()


@pytest.fixture
def cut_off(local_cron, hold):
    def run_and_shut_down(times=1):
        for _ in range(times):
            runner = one_off(local_cron.runtime.services)
            with ThreadPoolExecutor(1) as pool:
                drain = pool.submit(runner.drain)
                reached = hold.reached.acquire(timeout=30)
                runner.stop(0)
                drain.result()
            assert reached

    return run_and_shut_down


def test_each_cut_off_after_the_third_spends_an_attempt_and_backs_off(
    local_cron, clock, hold, cut_off, caplog
):
    job = task(name="export", max_attempts=2, backoff=60)(lambda: hold()).enqueue()

    def errors():
        return [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]

    cut_off(2)
    assert errors() == []
    cut_off()
    assert (job.refresh().state, job.attempts) == ("waiting", 0)
    [error] = errors()
    assert job.id in error and "isolate=True" in error

    cut_off()
    assert (job.refresh().state, job.attempts, local_cron.run_due()) == ("waiting", 1, 0)
    clock.advance(60)
    cut_off()
    assert (outcomes(job), job.state, job.attempts) == (["interrupted"] * 5, "failed", 2)
    assert "5 times in a row" in job.error

    job.retry()
    cut_off(3)
    assert (job.refresh().state, job.attempts) == ("waiting", 0)


def test_only_a_newly_finished_step_restarts_the_count(hold, cut_off):
    steps = ["first"]

    @task
    def export():
        for name in steps:
            current_job().step(name, int)
        hold()

    job = export.enqueue()
    cut_off(3)
    steps.append("second")
    cut_off(3)
    assert job.refresh().attempts == 0
    cut_off()
    assert job.refresh().attempts == 1


def test_an_error_that_is_raised_during_a_shutdown_is_only_a_cut_off(local_cron):
    """The shutdown may be its cause, as when the signal reaches the job's subprocess."""
    runner = one_off(local_cron.runtime.services)

    @task(max_attempts=2, retry_on=KeyError)
    def export():
        runner.stop(30)
        raise OSError("killed")

    job = export.enqueue()
    runner.drain()
    assert (outcomes(job), job.state, job.attempts) == (["interrupted"], "waiting", 0)
    assert "Raised during a shutdown: OSError: killed" in job.error
