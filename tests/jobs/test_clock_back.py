"""A clock that steps back delays no job that was due."""

import pytest

from pseudocron import recurring, task

HOUR = 3600


@pytest.fixture
def step_back(clock):
    return lambda: clock.set(clock() - HOUR)


def nothing(account="a"):
    pass


def test_an_undelayed_job_runs_and_a_delayed_one_waits(cron, step_back):
    work = task(nothing)
    now, later = work.enqueue(), work.using(delay=60).enqueue()
    step_back()
    cron.run_due()
    assert [now.refresh().state, later.refresh().state] == ["done", "waiting"]


def test_a_dependant_follows_its_parent(local_cron, step_back):
    work = task(nothing)
    parent = work.enqueue()
    work.using(after=parent).enqueue()
    work.using(after=parent, delay=60).enqueue()
    step_back()
    assert local_cron.run_due() == 2


@pytest.mark.parametrize("bulk", [True, False])
def test_jobs_behind_a_concurrency_key_follow_each_other(local_cron, step_back, bulk):
    work = task(concurrency_key="account")(nothing)
    for batch in [3] if bulk else [1, 1, 1]:
        work.enqueue_many([{"account": "a"}] * batch)
    step_back()
    assert local_cron.run_due() == 3


def test_a_rate_opens_again_within_its_span(local_cron, clock, step_back):
    work = task(rate=(1, 60))(nothing)
    work.enqueue_many([{}] * 3)
    assert local_cron.run_due() == 1
    step_back()
    assert local_cron.run_due() == 0
    clock.advance(62)
    assert local_cron.run_due() == 1


def test_a_schedule_does_not_repeat_a_tick(local_cron, clock, step_back):
    recurring("0 * * * *", name="s")(lambda: None)
    local_cron.run_due()
    clock.advance(HOUR)
    assert local_cron.run_due() == 1
    step_back()
    assert local_cron.run_due() == 0
    clock.advance(HOUR)
    assert local_cron.run_due() == 0
