"""What follows a failed attempt."""

import random
from datetime import timedelta

import pytest

from pseudocron import (
    Fail,
    InvalidInput,
    Retry,
    WrongState,
    add_task_to_queue,
    current_job,
    on,
    run_due,
    task,
)
from pseudocron.model.policy import default_backoff
from pseudocron.model.record import SECOND


def failing(error=None, **options):
    @task(**options)
    def flaky():
        raise error or ConnectionError("partner is down")

    return flaky


def waits_until_it_ends(job, clock):
    waits = []
    while run_due() and job.refresh().state == "waiting":
        waits.append((job.run_at - clock.now).total_seconds())
        clock.set(job.run_at)
    return waits


def test_by_default_twenty_attempts_back_off_from_ten_seconds_to_six_hours(local_cron, clock):
    job = failing().enqueue()
    waits = waits_until_it_ends(job, clock)

    assert (job.state, job.attempts, job.error) == ("failed", 20, "ConnectionError: partner is down")
    for number, wait in enumerate(waits):
        assert 0.85 <= wait / min(10 * 2**number, 6 * 3600) <= 1
    assert [attempt.number for attempt in job.history] == list(range(1, 21))
    assert "in flaky" in job.history[0].traceback


def test_the_default_back_off_never_passes_its_cap():
    rng = random.Random(1)
    assert all(0 < default_backoff(rng.randint(1, 2**31)) <= 6 * 3600 * SECOND for _ in range(1000))


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [(7, [7, 7, 7]), ([1, timedelta(minutes=1)], [1, 60, 60]), (lambda attempt: attempt**2, [1, 4, 9])],
)
def test_back_off_per_task(local_cron, clock, backoff, expected):
    assert waits_until_it_ends(failing(max_attempts=4, backoff=backoff).enqueue(), clock) == expected


def test_a_broken_back_off_function_loses_no_job(local_cron, clock):
    job = failing(backoff=lambda attempt: 1 / 0).enqueue()
    run_due()
    assert job.refresh().state == "waiting"
    assert job.run_at > clock.now


def test_the_enqueue_overrides_the_tasks_attempts(local_cron):
    job = failing(max_attempts=9, backoff=0).using(max_attempts=2).enqueue()
    assert (run_due(), job.refresh().state) == (2, "failed")


def test_forever_keeps_trying_with_a_bounded_history(local_cron):
    @task(max_attempts="forever", backoff=0)
    def stubborn():
        assert current_job().attempt > 120

    job = stubborn.enqueue()
    assert run_due() == 121
    assert (job.refresh().state, job.max_attempts, job.error) == ("done", None, None)
    assert [attempt.number for attempt in job.history] == list(range(21, 122))


@pytest.mark.parametrize(
    ("error", "state"),
    [(TimeoutError(), "waiting"), (KeyError(), "failed"), (Fail("no such user"), "failed")],
)
def test_only_the_named_exceptions_are_retried(local_cron, error, state):
    job = failing(error, retry_on=(OSError, Fail)).enqueue()
    run_due()
    assert (job.refresh().state, job.attempts) == (state, 1)


def test_retry_waits_without_spending_an_attempt(local_cron, clock):
    job = failing(Retry("Too many requests", after=90), max_attempts=1).enqueue()
    for _ in range(3):
        assert run_due() == 1
        assert (job.refresh().state, job.attempts, job.run_at) == (
            "waiting",
            0,
            clock.now + timedelta(seconds=90),
        )
        clock.advance(90)
    assert job.error == "Too many requests"


def test_only_an_exception_is_a_failure(local_cron):
    on("my_execute_task_no")(lambda args: False)
    job = add_task_to_queue("no")
    run_due()
    assert (job.refresh().state, job.result) == ("done", False)


def test_stale_work_expires_visibly(local_cron, clock):
    seen = []
    on("my_execute_task_code")(seen.append)
    stale = [
        add_task_to_queue("code", expires=when)
        for when in (60, clock() + 60, clock.now + timedelta(minutes=1))
    ]
    add_task_to_queue("code", "fresh", delay=30, expires=60)
    clock.advance(60)

    assert (run_due(), seen) == (1, ["fresh"])
    assert all(job.refresh().state == "failed" and "Expired" in job.error for job in stale)
    stale[0].retry()
    assert (run_due(), stale[0].refresh().state) == (1, "done")


def test_a_retry_past_the_expiry_is_not_waited_for(local_cron, clock):
    job = failing(backoff=40, expires=60).enqueue()
    assert waits_until_it_ends(job, clock) == [40]
    assert job.error == "Expired before its next attempt. ConnectionError: partner is down"


def test_a_retry_skips_the_callbacks_that_succeeded(local_cron):
    calls = []

    def callback(label, failures):
        def run(args):
            calls.append(label)
            assert calls.count(label) > failures

        return run

    on("my_execute_task_order", priority=3)(callback("mail", 1))
    on("my_execute_task_order", priority=1, backoff=0)(callback("charge", 0))
    on("my_execute_task_order", priority=2)(callback("ship", 2))
    job = add_task_to_queue("order")

    assert run_due() == 4
    assert calls == ["charge", "ship", "ship", "ship", "mail", "mail"]
    assert job.refresh().state == "done"


def test_a_person_retries_a_failed_job_with_all_its_attempts(local_cron):
    job = failing(max_attempts=2, backoff=0).enqueue()
    with pytest.raises(WrongState, match="waiting"):
        job.retry()
    run_due()
    assert (job.retry().state, job.attempts) == ("waiting", 0)
    assert (run_due(), len(job.refresh().history)) == (2, 4)


@pytest.mark.parametrize(
    "options",
    [
        {"max_attempts": 0},
        {"max_attempts": True},
        {"backoff": []},
        {"backoff": "10s"},
        {"retry_on": "OSError"},
        {"timeout": 0},
        {"concurrency": 0},
        {"rate": 10},
        {"rate": (10, 0)},
        {"retries": 3},
    ],
    ids=str,
)
def test_an_invalid_option_is_refused_at_the_declaration(options):
    for declare in (lambda: task(**options), lambda: on("hook", **options)):
        with pytest.raises(InvalidInput, match=next(iter(options))):
            declare()


def test_retry_with_a_limit_runs_as_often_as_celerys(local_jobs, declare):
    seen = []

    @declare()
    def poll():
        seen.append(current_job().retries)
        raise Retry("not ready", after=0, limit=5)

    job = poll.enqueue()
    local_jobs.drain()
    assert seen == [0, 1, 2, 3, 4, 5]
    assert (job.refresh().state, job.error) == ("failed", "Reached its limit of 5 retries: not ready")
    job.retry()
    assert local_jobs.drain() == 6
    with pytest.raises(InvalidInput, match="limit"):
        Retry(limit=-1)


HOOK = "my_execute_task_work"


def test_the_result_of_a_skipped_callback_survives_the_retry(local_cron):
    on(HOOK, max_attempts=1)(lambda args: "receipt")
    errors = [OSError()]

    @on(HOOK, 20)
    def notify(args):
        if errors:
            raise errors.pop()

    job = add_task_to_queue("work")
    run_due()
    assert (job.refresh().state, job.result) == ("failed", None)
    job.retry()
    run_due()
    assert job.refresh().result == "receipt"
