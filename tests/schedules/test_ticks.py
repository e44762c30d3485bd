"""One run per tick, with an injected clock."""

import threading
from datetime import UTC, datetime, timedelta

import pytest
from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.calendarinterval import CalendarIntervalTrigger
from apscheduler.triggers.combining import AndTrigger, OrTrigger
from apscheduler.triggers.cron import CronTrigger
from apscheduler.triggers.date import DateTrigger
from apscheduler.triggers.interval import IntervalTrigger

from pseudocron import InvalidInput, add_filter, crontab, current_job, recurring, task
from pseudocron.testing import Harness
from tests.support.schedules import list_schedules
from tests.support.waiting import wait_for

HOUR, DAY = 3600, 86_400


def declare(cron, when, ran, name="s", **options):
    """A schedule that notes when each run was due. It counts from now."""
    recurring(when, name=name, **options)(lambda: ran.append(current_job().due_at.timestamp()))
    cron.run_due()
    return Harness(cron)


def next_at(cron):
    [schedule] = list_schedules(cron)
    return schedule.next_at and schedule.next_at.timestamp()


def test_an_hourly_job_that_starts_late_keeps_its_phase(local_cron, clock, ran):
    start = clock()
    declare(local_cron, "hourly", ran)
    for hour in range(1, 25):
        clock.set(start + hour * HOUR + 40)
        assert local_cron.run_due() == 1
    assert ran == [start + hour * HOUR for hour in range(1, 25)]


@pytest.mark.parametrize("when", ["hourly", "0 * * * *"])
def test_downtime_gives_one_run(local_cron, clock, ran, when):
    start, harness = clock(), declare(local_cron, when, ran)
    assert [harness.advance(14 * DAY + 5), harness.drain()] == [1, 0]
    assert (ran, next_at(local_cron)) == ([start + HOUR], start + 14 * DAY + HOUR)


@pytest.mark.parametrize("when", ["hourly", "0 * * * *"])
def test_the_clock_stepping_back_fires_no_tick_twice(deploy, clock, ran, when):
    start = clock()
    assert declare(deploy(), when, ran).advance(HOUR) == 1
    clock.set(start - DAY)
    harness = declare(deploy(), when, ran)
    assert [harness.advance(span) for span in (HOUR, DAY, HOUR)] == [0, 0, 1]
    assert ran == [start + HOUR, start + 2 * HOUR]


def test_a_weekly_schedule_restarted_daily_runs_once(deploy, clock, ran):
    start = clock()
    for _ in range(9):
        declare(deploy(), "weekly", ran)
        clock.advance(DAY)
    assert ran == [start + 7 * DAY]


def test_yearly_changed_to_hourly_runs_within_the_hour(deploy, ran):
    declare(deploy(), "@yearly", ran).advance(DAY)
    assert declare(deploy(), "hourly", ran).advance(HOUR) == 1


def test_a_removed_schedule_stops_and_one_declared_again_catches_up_once(deploy, clock, ran):
    start = clock()
    declare(deploy(), "hourly", ran)
    cron = deploy()
    assert Harness(cron).advance(DAY + 5) == 0
    assert (cron.find_jobs(), cron.spawn_cron()) == ([], False)
    assert [one.orphaned for one in list_schedules(cron)] == [True]
    declare(cron := deploy(), "hourly", ran)
    assert (len(ran), next_at(cron)) == (1, start + DAY + HOUR)
    assert [one.orphaned for one in list_schedules(cron)] == [False]


def test_a_failed_run_is_retried_until_the_next_tick_and_tomorrow_still_runs(local_cron, clock, ran):
    @recurring("daily", backoff=10 * HOUR)
    def fails():
        ran.append((current_job().attempt, current_job().due_at.timestamp() - start))
        raise ValueError("no")

    start, harness = clock(), Harness(local_cron)
    for hours in (24, 10, 10, 4, 6):
        harness.advance(hours * HOUR)
    assert ran == [(1, DAY), (2, DAY), (3, DAY), (1, 2 * DAY)]
    assert [len(local_cron.find_jobs(state=state)) for state in ("failed", "waiting")] == [1, 1]


def test_a_retry_left_over_from_downtime_gives_way_to_the_new_run(local_cron, ran):
    recurring("hourly", name="s")(lambda: ran.append(current_job().attempt) or 1 / 0)
    harness = Harness(local_cron)
    assert [harness.advance(HOUR), harness.advance(DAY)] == [1, 1]
    assert ran == [1, 1]
    assert "Replaced by" in local_cron.find_jobs(state="failed")[0].error


@pytest.mark.parametrize("attempts", [20, 1])
def test_failures_pass_into_history_past_a_bound(local_cron, monkeypatch, attempts):
    monkeypatch.setattr("pseudocron.schedules.schedule.KEPT_FAILURES", 3)
    recurring(1, name="s", max_attempts=attempts)(lambda: 1 / 0)
    assert sum(Harness(local_cron).advance(1) for _ in range(8)) == 8
    assert len(local_cron.find_jobs(state="failed")) == 4
    assert len(local_cron.find_jobs(state="cancelled")) == 4


def test_a_slow_job_neither_overlaps_nor_piles_up(cron, clock, ran, working):
    release, start = threading.Event(), clock()
    recurring(60, name="s")(lambda: ran.append(clock()) or release.wait(30))
    cron.run_due()
    with working(cron):
        for minute in (2, 3, 4):
            clock.advance(60)
            cron.runtime.notifier.notify()
            wait_for(lambda due=start + 60 * minute: ran and next_at(cron) == due)
        release.set()
        wait_for(lambda: cron.find_jobs(state="done"))
    assert (ran, cron.run_due()) == ([start + 60], 0)
    assert Harness(cron).advance(60) == 1


def test_expires_counts_from_the_latest_missed_tick(local_cron, ran):
    harness = declare(local_cron, "hourly", ran, expires=300)
    assert [harness.advance(span) for span in (HOUR + 301, DAY - 2)] == [0, 1]


def at(day, hour, minute=0):
    return datetime(2027, 1, day, hour, minute, tzinfo=UTC)


# The clock starts on Friday 15 January 2027, at 08:00 UTC.
@pytest.mark.parametrize(
    ("when", "options", "ticks"),
    [
        (90.0 * 60, {}, [at(15, 9, 30), at(15, 11)]),
        (timedelta(days=1), {}, [at(16, 8), at(17, 8)]),
        ("twicedaily", {}, [at(15, 20), at(16, 8)]),
        ("quarter", {}, [at(15, 8, 15), at(15, 8, 30)]),
        (" 0 9 * * Sat-SUN ", {}, [at(16, 9), at(17, 9), at(23, 9)]),
        ("0 9 * * 1-5", {"tz": "Europe/Berlin"}, [at(18, 8), at(19, 8)]),
        ("@daily", {}, [at(16, 0), at(17, 0)]),
        (crontab("0 9 * * 0", "Asia/Tokyo"), {}, [at(17, 0), at(24, 0)]),
        (CronTrigger(day_of_week=0, hour=6, timezone="UTC"), {}, [at(18, 6), at(25, 6)]),
        (IntervalTrigger(hours=5), {}, [at(15, 13), at(15, 18)]),
        (IntervalTrigger(hours=5, start_date=at(15, 1)), {}, [at(15, 11), at(15, 16)]),
        (
            CalendarIntervalTrigger(days=3, hour=4, start_date="2026-12-31", timezone="UTC"),
            {},
            [at(18, 4), at(21, 4)],
        ),
        (DateTrigger(at(20, 1)), {}, [at(20, 1), None]),
        (OrTrigger([crontab("0 9 * * *"), crontab("0 9,10 * * *")]), {}, [at(15, 9), at(15, 10), at(16, 9)]),
        (AndTrigger([crontab("0 9 * * *"), crontab("0 * * * mon")]), {}, [at(18, 9), at(25, 9)]),
    ],
)
def test_every_kind_of_when(local_cron, clock, ran, when, options, ticks):
    add_filter("cron_schedules", lambda known: {**known, "quarter": {"interval": 900}})
    harness = declare(local_cron, when, ran, **options)
    for tick in filter(None, ticks):
        clock.set(tick.timestamp() - 1)
        assert [harness.drain(), harness.advance(1)] == [0, 1]
    assert ran == [tick.timestamp() for tick in ticks if tick]
    assert (next_at(local_cron) is None) == (ticks[-1] is None)


def test_the_timezone_setting_applies_to_crontab_strings_without_tz(deploy, ran):
    declare(cron := deploy(timezone="America/New_York"), "0 9 * * *", ran)
    assert next_at(cron) == at(15, 14).timestamp()
    declare(cron := deploy(), "0 9 * * *", ran)
    assert next_at(cron) == at(15, 9).timestamp()
    declare(cron := deploy(timezone="America/New_York"), "0 9 * * *", ran, tz="Asia/Tokyo")
    assert next_at(cron) == at(16, 0).timestamp()


def test_a_trigger_that_raises_stops_nothing_else(local_cron, ran, caplog):
    class Broken(BaseTrigger):
        def get_next_fire_time(self, previous_fire_time, now):
            raise KeyError("holidays")

    recurring(Broken(), name="broken")(lambda: ran.append("broken"))
    assert declare(local_cron, 60, ran).advance(60) == 1
    assert "Cannot tick the schedule 'broken'" in caplog.text
    assert len(list_schedules(local_cron)) == 2


def test_more_schedules_than_fit_in_one_write(local_cron, clock, ran):
    for number in range(450):
        recurring(60, name=f"s{number}")(lambda: ran.append(current_job().name))
    local_cron.run_due()
    clock.advance(60)
    assert local_cron.run_due() == len(set(ran)) == 450


def test_a_schedule_and_a_task_may_share_a_name(local_cron, ran):
    @recurring(60, name="sync")
    @task
    def sync(source="schedule"):
        ran.append(source)

    sync.enqueue("task")
    Harness(local_cron).advance(60)
    assert sorted(ran) == ["schedule", "task"]
    assert local_cron.get_option("my_task_queue") == []


@pytest.mark.parametrize(
    ("when", "options", "function", "cause"),
    [
        ("0 0 30 2 *", {}, None, "never"),
        ("61 * * * *", {}, None, "minute"),
        ("0 9 * * *", {"tz": "Europe/Berln"}, None, "tz.*Europe/Berlin"),
        ("hourlly", {}, None, "Did you mean 'hourly'"),
        (0, {}, None, "interval must be positive"),
        (lambda: None, {}, None, "told when"),
        (60, {"name": "taken"}, None, "already a schedule named"),
        (60, {"name": "wp"}, None, "reserved"),
        (60, {"name": "my_execute_task_send"}, None, "reserved"),
        (60, {}, lambda needed: None, "no arguments"),
    ],
)
def test_bad_declarations(when, options, function, cause):
    recurring(60, name="taken")(lambda: None)
    with pytest.raises(InvalidInput, match=cause):
        recurring(when, **options)(function or (lambda: None))
