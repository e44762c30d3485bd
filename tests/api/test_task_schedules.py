"""Schedules that a task is given at run time."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from apscheduler.triggers.calendarinterval import CalendarIntervalTrigger
from apscheduler.triggers.combining import AndTrigger, OrTrigger
from apscheduler.triggers.cron import CronTrigger
from apscheduler.triggers.date import DateTrigger
from apscheduler.triggers.interval import IntervalTrigger

from pseudocron import (
    InvalidInput,
    crontab,
    current_job,
    recurring,
    run_due,
)
from pseudocron.admin import schedules
from pseudocron.model.checks import from_datetime
from pseudocron.recurrence import parse
from tests.support.schedules import list_schedules
from tests.support.spying import watch

NEW_YORK = ZoneInfo("America/New_York")
START = datetime(2040, 3, 9, 12, tzinfo=NEW_YORK)  # two days before the clocks change
DAY = 86_400


@pytest.fixture
def runs():
    return []


@pytest.fixture
def digest(declare, runs, clock):
    clock.set(START)

    @declare()
    def digest(user=0):
        runs.append((user, current_job().due_at))

    return digest


def test_each_user_gets_eight_oclock_in_their_own_zone(local_jobs, digest, runs):
    zones = {1: NEW_YORK, 2: ZoneInfo("Asia/Tokyo")}
    for user, zone in zones.items():
        digest.schedule("0 8 * * *", tz=zone.key, key=user, kwargs={"user": user})
    for _ in range(3):
        assert local_jobs.advance(DAY) == 2
    assert {at.astimezone(zones[user]).hour for user, at in runs} == {8}
    assert (digest.unschedule(1), digest.unschedule(1)) == (True, False)
    assert local_jobs.advance(DAY) == 1


def test_the_same_key_replaces_and_only_a_new_recurrence_moves_it(jobs, digest, runs):
    due = digest.schedule(3600, key="a", kwargs={"user": 1})
    jobs.advance(600)
    assert digest.schedule("hourly", key="a", kwargs={"user": 1}) == due
    assert digest.schedule(timedelta(hours=1), key="a", kwargs={"user": 2}) == due
    jobs.advance(3000)
    assert runs == [(2, due)]
    assert digest.schedule(60, key="a") == due + timedelta(seconds=60)


@pytest.mark.parametrize(
    "when",
    [
        "CRON_TZ=Europe/Berlin 30 2 * * sun",
        "@monthly",
        crontab("0 8 * * 1-5", NEW_YORK),
        CronTrigger(day="last fri", hour=2, minute=30, timezone=NEW_YORK, end_date="2041-01-01"),
        CronTrigger(day_of_week="mon-wed", hour="*/6", timezone="UTC", jitter=60, start_date="2040-04-01"),
        IntervalTrigger(hours=5, start_date=START + timedelta(days=1), timezone=NEW_YORK),
        CalendarIntervalTrigger(weeks=2, hour=8, start_date=date(2040, 3, 12), timezone=NEW_YORK),
        OrTrigger([CronTrigger(hour=8, timezone=NEW_YORK), DateTrigger(START + timedelta(hours=1))]),
        AndTrigger([CronTrigger(day=13, timezone="UTC"), CronTrigger(day_of_week="fri", timezone="UTC")]),
    ],
    ids=lambda when: type(when).__name__,
)
def test_any_recurrence_ticks_as_it_does_when_declared(local_jobs, digest, runs, when):
    declared, anchor = parse(when, None, {}), from_datetime(START)
    due = digest.schedule(when, key=1)
    assert digest.schedule(when, key=1) == due
    expected = [anchor]
    for _ in range(3):
        expected.append(declared.next_after(expected[-1], anchor))
        local_jobs.clock.set(expected[-1] / 1e6 + 0.001)
        local_jobs.drain()
    assert [from_datetime(at) for _, at in runs] == expected[1:]


def test_a_calendar_interval_keeps_its_start_in_a_process_that_first_reads_it_on_that_day(local_jobs, digest):
    start = datetime.now(UTC).replace(hour=8, minute=0, second=0, microsecond=0)
    local_jobs.clock.set(start - timedelta(days=5))
    every_fortnight = CalendarIntervalTrigger(weeks=2, hour=8, start_date=start.date(), timezone=UTC)
    assert digest.schedule(every_fortnight, key=1) == start


def test_a_single_date_runs_once_and_leaves_nothing(local_jobs, digest):
    digest.schedule(DateTrigger(START + timedelta(hours=1)), key=1)
    assert (local_jobs.advance(DAY), local_jobs.advance(DAY), digest.unschedule(1)) == (1, 0, False)


def test_a_run_may_sleep_through_ticks_without_expiring(local_jobs, declare, runs):
    @declare(expires=30)
    def slow():
        current_job().sleep("long", 150)
        runs.append("woke")

    slow.schedule(60, key=1)
    assert [local_jobs.advance(span) for span in (60, 60, 59, 31)] == [1, 0, 0, 1]
    assert runs == ["woke"]


def test_unscheduling_ends_a_runs_retries(local_cron, local_jobs, declare):
    @declare()
    def broken():
        raise OSError

    broken.schedule(DAY, key=1)
    local_jobs.advance(DAY)
    broken.unschedule(1)
    assert [job.state for job in local_cron.find_jobs()] == ["cancelled"]


def test_runs_keep_to_their_tasks_limits(local_jobs, declare):
    @declare(rate=(2, 60))
    def limited():
        pass

    for key in range(5):
        limited.schedule("@yearly", key=key)
    assert [local_jobs.advance(span) for span in (366 * DAY, 62, 62, 62)] == [2, 2, 1, 0]


def test_schedules_that_are_not_due_are_not_read(local_cron, local_jobs, digest):
    for key in range(100):
        digest.schedule("0 8 * * *", key=key)
    traffic = watch(local_cron)
    local_jobs.drain()
    assert traffic.rows < 30


@pytest.mark.parametrize(
    ("when", "options", "words"),
    [
        ("daily", {"tz": "Europe/Berlin"}, "time of day"),
        ("0 8 * * *", {"tz": "Mars/Olympus"}, "Mars"),
        ("0 8 * * *", {"key": None}, "key"),
        ("dialy", {}, "daily"),
        (DateTrigger(datetime(2020, 1, 1, tzinfo=UTC)), {}, "never run"),
        (type("Own", (CronTrigger,), {})(hour=8), {}, "Own"),
        (60, {"kwargs": {"nobody": 1}}, "nobody"),
    ],
)
def test_bad_input_is_refused_and_the_old_schedule_stays(local_jobs, digest, when, options, words):
    digest.schedule(60, key=1)
    with pytest.raises(InvalidInput, match=words):
        digest.schedule(when, **{"key": 1, **options})
    assert local_jobs.advance(60) == 1


def test_the_first_schedules_are_the_same_before_and_after_they_are_stored(local_cron):
    for number in range(5):
        recurring(600 - number, name=f"every {number}")(lambda: None)
    listed = list_schedules(local_cron)
    assert schedules.list_schedules(local_cron.runtime, kinds=["schedule"], limit=2) == (listed[:2], 5)
    run_due()
    assert schedules.list_schedules(local_cron.runtime, kinds=["schedule"], limit=2) == (listed[:2], 5)
