"""A schedule that is stopped runs no more, and one that keeps failing stays bounded."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from apscheduler.triggers.date import DateTrigger

from pseudocron import Fail, NeedsReview, PseudoCron, Retry, WrongState, add_action, recurring, task
from pseudocron.admin import schedules
from pseudocron.schedules import schedule
from pseudocron.site.registry import registry
from pseudocron.testing import Harness
from tests.support.schedules import list_schedules

HOUR = 3600


def failing_once(ran, during=lambda: None, error=OSError):
    def handler():
        ran.append(1)
        if len(ran) == 1:
            during()
            raise error

    return handler


def test_a_paused_schedules_failed_run_is_not_retried(local_cron, ran):
    recurring("hourly", name="s", backoff=60)(failing_once(ran))
    harness = Harness(local_cron)
    assert harness.advance(HOUR) == 1
    schedules.set_paused(local_cron.runtime, "schedule:s", True)
    assert [harness.advance(60), harness.advance(HOUR)] == [0, 0]
    assert [job.state for job in local_cron.find_jobs()] == ["cancelled"]
    schedules.set_paused(local_cron.runtime, "schedule:s", False)
    assert harness.advance(HOUR) == 1


@pytest.mark.parametrize("error", [OSError, Retry])
def test_a_run_that_was_going_at_the_pause_is_not_retried(local_cron, ran, error):
    def pause():
        schedules.set_paused(local_cron.runtime, "schedule:s", True)

    recurring("hourly", name="s", backoff=60)(failing_once(ran, pause, error))
    harness = Harness(local_cron)
    assert [harness.advance(HOUR), harness.advance(60), harness.advance(HOUR)] == [1, 0, 0]
    (job,) = local_cron.find_jobs()
    assert job.state == "failed"
    job.retry()  # a person may still ask for it
    assert (harness.drain(), job.refresh().state) == (1, "done")


@pytest.fixture(params=["paused schedule", "paused task schedule", "deleted task schedule", "deleted event"])
def hourly(request, local_cron, clock, ran):
    """A schedule whose runs raise `hourly.error`, and `hourly.stop()` to pause or delete it."""
    cron, found = local_cron, SimpleNamespace(error=Fail, during=lambda: None, harness=Harness(local_cron))

    def handler():
        ran.append(1)
        found.during()
        raise found.error("no")

    if "task" in request.param:
        task(handler, name="h", backoff=60)
        cron.schedule_task("h", "hourly", key=1)
    elif "event" in request.param:
        add_action("h", handler, backoff=60)
        cron.schedule_event(clock() + HOUR, "hourly", "h")
    else:
        recurring("hourly", name="h", backoff=60)(handler)
    (item,) = schedules.list_schedules(cron.runtime).items
    found.ref = item.ref
    if "paused" in request.param:
        found.stop = lambda: schedules.set_paused(cron.runtime, item.ref, True)
    else:
        found.stop = lambda: schedules.delete(cron.runtime, item.ref)
    return found


@pytest.fixture(params=["retry", "approve"])
def ended_run(request, local_cron, hourly):
    """A run that has failed or is in review, and the method that queues it again. It then raises."""
    hourly.error = Fail if request.param == "retry" else NeedsReview
    assert hourly.harness.advance(HOUR) == 1
    (run,) = local_cron.find_jobs()
    return run, getattr(run, request.param)


@pytest.mark.parametrize("later_runs", [0, 2])
def test_stopping_cancels_a_run_that_a_person_queued_again(hourly, ended_run, later_runs):
    run, queue_again = ended_run
    for _ in range(later_runs):
        assert hourly.harness.advance(HOUR) == 1
    hourly.error = OSError
    queue_again()
    assert [hourly.harness.drain(), hourly.harness.advance(60)] == [1, 1]
    hourly.stop()
    assert (run.refresh().state, hourly.harness.advance(HOUR)) == ("cancelled", 0)


def test_such_a_run_is_found_after_the_next_tick(hourly, ended_run):
    run, queue_again = ended_run
    hourly.error = lambda _: Retry(after=10 * HOUR)
    queue_again()
    assert [hourly.harness.drain(), hourly.harness.advance(HOUR)] == [1, 1]
    assert run.refresh().state == "waiting"
    hourly.stop()
    assert run.refresh().state == "cancelled"


def test_such_a_run_that_is_going_at_the_stop_is_not_retried(hourly, ended_run):
    run, queue_again = ended_run
    hourly.error, hourly.during = OSError, hourly.stop
    queue_again()
    assert (hourly.harness.drain(), run.refresh().state) == (1, "failed")


def test_a_run_that_is_queued_again_after_the_stop_gets_one_attempt(hourly, ended_run):
    run, queue_again = ended_run
    hourly.stop()
    hourly.error = OSError
    queue_again()
    assert (hourly.harness.drain(), run.refresh().state) == (1, "failed")


def test_stopping_cancels_the_retry_of_a_run_now(local_cron, hourly):
    hourly.error = OSError
    run = schedules.run_now(local_cron.runtime, hourly.ref)
    assert (hourly.harness.drain(), run.refresh().state) == (1, "waiting")
    hourly.stop()
    assert run.refresh().state == "cancelled"


@pytest.mark.parametrize("hourly", ["paused schedule", "paused task schedule"], indirect=True)
def test_run_now_on_a_paused_schedule_gives_one_attempt(local_cron, hourly):
    hourly.error = OSError
    hourly.stop()
    run = schedules.run_now(local_cron.runtime, hourly.ref)
    assert (hourly.harness.drain(), run.refresh().state) == (1, "failed")
    schedules.set_paused(local_cron.runtime, hourly.ref, False)
    run.retry()
    assert (hourly.harness.drain(), run.refresh().state) == (1, "waiting")


@pytest.mark.parametrize("hourly", ["deleted event"], indirect=True)
def test_an_event_that_is_moved_keeps_its_runs(local_cron, hourly, ended_run):
    run, queue_again = ended_run
    assert local_cron.reschedule_event(local_cron.next_scheduled("h"), "daily", "h")
    hourly.error = OSError
    queue_again()
    assert (hourly.harness.drain(), run.refresh().state) == (1, "waiting")
    assert local_cron.clear_scheduled_hook("h") == 1
    assert run.refresh().state == "cancelled"


def test_the_last_run_of_a_schedule_that_has_ended_keeps_its_retries(local_cron, clock):
    errors = [OSError(), Fail("no")]

    @task(name="h", backoff=60)
    def handler():
        raise errors.pop()

    local_cron.schedule_task("h", DateTrigger(clock.now + timedelta(hours=1)), key=1)
    harness = Harness(local_cron)
    harness.advance(HOUR)
    (run,) = local_cron.find_jobs(state="failed")
    run.retry()
    assert (harness.drain(), run.refresh().state) == (1, "waiting")


REMOVALS = {
    "unschedule_event": lambda cron: cron.unschedule_event(cron.next_scheduled("h"), "h"),
    "clear_scheduled_hook": lambda cron: cron.clear_scheduled_hook("h"),
    "unschedule_hook": lambda cron: cron.unschedule_hook("h"),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_a_deleted_events_failed_run_is_not_retried(local_cron, clock, ran, removal):
    add_action("h", failing_once(ran), backoff=60)
    local_cron.schedule_event(clock(), "hourly", "h")
    harness = Harness(local_cron)
    assert harness.drain() == 1
    assert REMOVALS[removal](local_cron)
    assert [harness.advance(60), harness.advance(HOUR)] == [0, 0]


def test_a_run_that_deleted_its_own_event_is_not_retried(local_cron, clock, ran):
    add_action("h", failing_once(ran, lambda: local_cron.clear_scheduled_hook("h")), backoff=60)
    local_cron.schedule_event(clock(), "hourly", "h")
    harness = Harness(local_cron)
    assert [harness.drain(), harness.advance(60), harness.advance(HOUR)] == [1, 0, 0]


def test_a_run_whose_event_was_moved_and_then_deleted_is_not_retried(local_cron, clock, ran):
    add_action("h", failing_once(ran), backoff=60)
    local_cron.schedule_event(clock(), "hourly", "h")
    harness = Harness(local_cron)
    harness.drain()
    assert local_cron.reschedule_event(local_cron.next_scheduled("h"), "daily", "h")
    assert local_cron.clear_scheduled_hook("h") == 1
    assert harness.advance(60) == 0


def test_an_app_that_only_produces_cannot_delete_anothers_schedule(
    local_cron, sqlite_address, clock, ran, monkeypatch
):
    recurring("hourly", name="s")(lambda: ran.append(1))
    harness = Harness(local_cron)
    harness.advance(1)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(registry, "schedules", {})
        elsewhere.setattr(registry, "handlers", {})
        producer = PseudoCron(produce_only=True, clock=clock, **sqlite_address.settings)
        assert [item.orphaned for item in list_schedules(producer)] == [False]
        with pytest.raises(WrongState, match="produce_only"):
            schedules.delete(producer.runtime, "schedule:s")
    assert harness.advance(HOUR - 1) == 1


def test_a_live_schedule_that_another_app_deletes_loses_no_run(
    local_cron, sqlite_address, clock, ran, monkeypatch
):
    recurring("hourly", name="s")(lambda: ran.append(1))
    harness = Harness(local_cron)
    harness.advance(1)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(registry, "schedules", {})
        elsewhere.setattr(registry, "handlers", {})
        schedules.delete(PseudoCron(clock=clock, **sqlite_address.settings).runtime, "schedule:s")
    assert [harness.advance(HOUR - 1), harness.advance(HOUR)] == [1, 1]


@pytest.mark.parametrize("kind", ["declared", "event"])
@pytest.mark.parametrize(("error", "attempts"), [(NeedsReview, 20), (OSError, 1), (OSError, 20)])
def test_runs_that_never_succeed_stay_bounded(local_cron, clock, monkeypatch, kind, error, attempts):
    monkeypatch.setattr(schedule, "KEPT_FAILURES", 3)

    def handler():
        raise error("no")

    if kind == "declared":
        recurring("hourly", name="h", max_attempts=attempts, backoff=HOUR / 2)(handler)
    else:
        add_action("h", handler, max_attempts=attempts, backoff=HOUR / 2)
        local_cron.schedule_event(clock() + HOUR, "hourly", "h")
    harness = Harness(local_cron)
    assert all(harness.advance(HOUR) for _ in range(8))
    kept = local_cron.find_jobs(state=["waiting", "failed", "review"])
    assert len(kept) == 4  # the latest run too
    assert kept[0].created_at == clock.now


def test_a_recurring_event_follows_its_hooks_new_options(deploy, clock):
    cron = deploy()
    add_action("h", lambda: None, queue="old")
    cron.schedule_event(clock() + 1, "hourly", "h")
    cron = deploy(queues=["new"])
    add_action("h", lambda: None, queue="new", max_attempts=2)
    assert Harness(cron).advance(1) == 1
    assert [(job.queue, job.max_attempts) for job in cron.find_jobs()] == [("new", 2)]


def test_a_run_that_waits_in_a_queue_nobody_serves_any_more_is_replaced(deploy, ran):
    cron = deploy(queues=["other"])
    recurring("hourly", name="s", queue="old")(lambda: ran.append("old"))
    Harness(cron).advance(HOUR)
    cron = deploy(queues=["new"])
    recurring("hourly", name="s", queue="new")(lambda: ran.append("new"))
    Harness(cron).advance(HOUR)
    assert (ran, cron.find_jobs(state="waiting")) == (["new"], [])
