"""Schedules on the days when the clocks change, against a clock that is read each quarter of an hour."""

import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from apscheduler.triggers.calendarinterval import CalendarIntervalTrigger
from apscheduler.triggers.cron import CronTrigger

from pseudocron import crontab, current_job, recurring
from pseudocron.model.checks import from_datetime
from pseudocron.model.record import SECOND
from pseudocron.recurrence import parse
from pseudocron.testing import Harness

STEP = timedelta(minutes=15)
DAY = timedelta(days=1)
MINUTES = {"0": [0], "30": [30], "15,45": [15, 45], "*/15": [0, 15, 30, 45], "*/30": [0, 30]}
HOURS = {"*": range(24), "*/2": range(0, 24, 2), "*/6": range(0, 24, 6), "0-3": range(4)}
HOURS |= {str(hour): [hour] for hour in (0, 1, 2, 3, 23)}


def days_of_change(zone, year):
    days = [datetime(year, 1, 1, tzinfo=UTC) + n * DAY for n in range(367)]
    return [a for a, b in pairwise(days) if a.astimezone(zone).utcoffset() != b.astimezone(zone).utcoffset()]


def watch_the_clock(zone, start, matches, fixed):
    """Five days of ticks: when the clock first reaches a fixed time, and whenever it shows any other."""
    found, reached = [], start.astimezone(zone).replace(tzinfo=None)
    for n in range(1, 5 * 96):
        moment = start + n * STEP
        shown = moment.astimezone(zone).replace(tzinfo=None)
        new = [reached + k * STEP for k in range(1, (shown - reached) // STEP + 1)]
        reached = max(reached, shown)
        if any(map(matches, new if fixed else [shown])):
            found.append(from_datetime(moment))
    return found


@pytest.mark.parametrize(
    ("name", "year"),
    [
        ("Europe/Berlin", 2023),
        ("Australia/Lord_Howe", 2023),  # by half an hour
        ("Pacific/Chatham", 2023),  # at 02:45
        ("Antarctica/Troll", 2023),  # by two hours
        ("America/Havana", 2023),  # at midnight
        ("America/Santiago", 2023),  # back into the day before
        ("Europe/Dublin", 2023),  # its winter time is the exception
        ("Pacific/Apia", 2011),  # over a whole day
        ("Asia/Pyongyang", 2018),  # for good
    ],
)
def test_ticks_agree_with_watching_the_clock(name, year):
    zone, chance = ZoneInfo(name), random.Random(name)
    changes = days_of_change(zone, year)
    assert changes
    for change in changes * 8:
        minute, hour = chance.choice(list(MINUTES)), chance.choice(list(HOURS))
        start, fixed = change - DAY, "*" not in minute + hour
        expected = watch_the_clock(
            zone, start, lambda at, m=MINUTES[minute], h=HOURS[hour]: at.minute in m and at.hour in h, fixed
        )
        triggers = [
            crontab(f"{minute} {hour} * * *", zone),
            CronTrigger(hour=hour, minute=minute, timezone=zone),
        ]
        if (minute + hour).isdigit():
            time = {"hour": int(hour), "minute": int(minute), "timezone": zone}
            triggers.append(CalendarIntervalTrigger(days=1, start_date="2010-01-01", **time))
        low, high = from_datetime(start), from_datetime(change + DAY)
        asked = [tick + late for tick in expected if tick < high for late in (-SECOND, 0, 600 * SECOND)]
        asked += [chance.randrange(low, high) for _ in range(10)]
        for trigger in triggers:
            recurrence = parse(trigger, None, {})
            for after in asked:
                following = next(tick for tick in expected if tick > after)
                assert recurrence.next_after(after, 0) == following, (trigger, after)


def test_a_cron_trigger_runs_once_in_the_night_that_the_clocks_go_back(local_cron, clock):
    due = []
    clock.set(datetime(2027, 10, 30, 23, tzinfo=UTC))
    trigger = CronTrigger(hour=2, minute=30, timezone="Europe/Berlin")
    recurring(trigger, name="nightly")(lambda: due.append(current_job().due_at))
    for _ in range(8):
        Harness(local_cron).advance(1800)
    assert due == [datetime(2027, 10, 31, 0, 30, tzinfo=UTC)]
