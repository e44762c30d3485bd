from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab, schedule

from pseudocron import find_jobs
from pseudocron.model.checks import from_datetime, to_datetime


def ticks(cron, start, count):
    [definition] = cron.runtime.schedules.definitions.values()
    found = [from_datetime(start)]
    for _ in range(count):
        found.append(definition.recurrence.next_after(found[-1], found[0]))
    return [to_datetime(one).strftime("%m-%d %H:%M") for one in found[1:]]


def test_each_tick_sends_its_task_with_its_options(jobs, local_cron, app, add):
    app.conf.beat_schedule = {
        "sum": {"task": "add", "schedule": 60, "args": (1, 2), "options": {"queue": "q"}}
    }
    jobs.drain()
    jobs.advance(59)
    assert find_jobs() == []
    jobs.advance(1)
    jobs.advance(60)
    assert [(job.queue, job.result) for job in find_jobs(name="add")] == [("q", 3)] * 2
    assert list(local_cron.runtime.schedules.definitions) == ["beat:sum"]


def test_periodic_tasks_may_be_added_at_any_time(jobs, app, add):
    app.on_after_finalize.connect(lambda **_: app.add_periodic_task(10, add.s(1, 1)), weak=False)
    jobs.drain()
    app.add_periodic_task(timedelta(seconds=10), add.s("x" * 300, "y"))
    jobs.drain()
    jobs.advance(10)
    assert len(find_jobs(name="add", state="done")) == 2


@pytest.mark.parametrize(
    ("when", "start", "expected"),
    [
        (crontab(0, 9, "fri", "13"), (1, 1), ["08-13 07:00", "10-13 07:00"]),
        (crontab(30, 2), (3, 27), ["03-27 01:30", "03-28 01:30", "03-29 00:30"]),
        (crontab(30, 2), (10, 30), ["10-30 00:30", "10-31 00:30", "11-01 01:30"]),
        (schedule(3600, relative=True), (1, 1, 0, 20), ["01-01 00:00", "01-01 01:00"]),
    ],
    ids=["both day fields", "clocks go forward", "clocks go back", "relative"],
)
def test_times_are_celerys(local_cron, app, add, when, start, expected):
    app.conf.update(timezone="Europe/Berlin", beat_schedule={"sum": {"task": "add", "schedule": when}})
    begin = datetime(2027, *start, tzinfo=ZoneInfo("Europe/Berlin")).astimezone(UTC)
    assert ticks(local_cron, begin, len(expected)) == expected


def test_a_tick_past_the_starting_deadline_sends_nothing(jobs, app, add):
    app.conf.beat_cron_starting_deadline = 60
    app.conf.beat_schedule = {"sum": {"task": "add", "schedule": crontab(minute=30), "args": (1, 2)}}
    jobs.drain()
    jobs.advance(40 * 60)
    assert find_jobs(name="add") == []
    jobs.advance(50 * 60)
    assert len(find_jobs(name="add")) == 1


def test_what_cannot_be_scheduled_is_logged_and_the_rest_runs(jobs, app, add, said):
    class Moody(schedule):
        def is_due(self, last_run_at):
            return True, 1

    app.conf.beat_scheduler = "redbeat.RedBeatScheduler"
    app.conf.beat_schedule = {
        name: {"task": "add", "schedule": when, "args": (1, 2)}
        for name, when in (("odd", Moody(1)), ("ok", 5))
    }
    jobs.drain()
    jobs.advance(5)
    assert len(find_jobs(name="add")) == 1
    assert "Moody has its own is_due" in said() and "RedBeatScheduler" in said()
