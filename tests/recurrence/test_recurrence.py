"""Each way of saying when a schedule ticks."""

import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pytest
from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.calendarinterval import CalendarIntervalTrigger
from apscheduler.triggers.combining import AndTrigger, OrTrigger
from apscheduler.triggers.cron import CronTrigger
from apscheduler.triggers.date import DateTrigger
from apscheduler.triggers.interval import IntervalTrigger

from pseudocron.model.checks import LAST_TIME, to_datetime, to_time
from pseudocron.model.errors import InvalidInput
from pseudocron.model.record import SECOND
from pseudocron.recurrence import crontab, parse

HOUR = 3600 * SECOND
DAY = 24 * HOUR
BERLIN = "Europe/Berlin"


def at(text):
    return to_time(datetime.fromisoformat(text).replace(tzinfo=UTC), "time")


ANCHOR = at("2021-06-07T12:00:00.25")  # a Monday


def read(when, tz=None):
    return parse(when, tz, {"fortnightly": {"interval": 14 * 86_400}, "broken": {"display": "Broken"}})


def ticks(when, count, after=ANCHOR):
    recurrence, found = read(when), []
    while len(found) < count and (after := recurrence.next_after(after, ANCHOR)) is not None:
        found.append(after)
    return found


class Doubling(BaseTrigger):
    def __init__(self):
        self.helper = object()

    def get_next_fire_time(self, previous_fire_time, now):
        return now if previous_fire_time is None else now + (now - to_datetime(ANCHOR))


def definitions():
    return [
        60,
        61,
        "@daily",
        crontab("@daily", BERLIN),
        IntervalTrigger(hours=2),
        IntervalTrigger(hours=2, jitter=5),
        IntervalTrigger(hours=2, start_date="2020-01-01", timezone="UTC"),
        IntervalTrigger(hours=2, start_date="2020-01-02", timezone="UTC"),
        IntervalTrigger(hours=2, end_date="2090-01-01", timezone="UTC"),
        CronTrigger(hour=9, timezone="UTC"),
        CronTrigger(hour=9, timezone=BERLIN),
        CronTrigger(hour=9, timezone=BERLIN, start_date="2020-01-01"),
        CalendarIntervalTrigger(months=1, timezone="UTC"),
        CalendarIntervalTrigger(months=1, hour=1, timezone="UTC"),
        CalendarIntervalTrigger(months=1, start_date="2020-01-01", timezone="UTC"),
        DateTrigger(),
        DateTrigger("2090-01-01", "UTC"),
        OrTrigger([IntervalTrigger(hours=2), crontab("@daily")]),
        OrTrigger([crontab("@weekly"), crontab("@daily")]),
        AndTrigger([crontab("@weekly"), crontab("@daily")]),
        Doubling(),
    ]


def fingerprints():
    return [read(when).fingerprint for when in definitions()]


def test_fingerprints_tell_definitions_apart_and_hold_in_another_process():
    code = "from tests.recurrence.test_recurrence import fingerprints; print(*fingerprints())"
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True
    )
    assert elsewhere.split() == fingerprints()
    assert len(set(fingerprints())) == len(definitions())


def test_fingerprints_are_those_that_released_versions_stored():
    assert fingerprints() == (Path(__file__).parents[1] / "data/fingerprints.txt").read_text().split()


def test_every_spelling_of_an_interval_is_the_same_in_any_zone():
    hourly = [3600, 3600.0, timedelta(hours=1), "hourly", IntervalTrigger(hours=1)]
    assert len({read(when, tz) for when in hourly for tz in (None, BERLIN)}) == 1
    assert read("fortnightly").interval == 14 * DAY


def test_an_interval_keeps_its_phase():
    secondly, late = read(1), ANCHOR + 36_500 * DAY
    assert secondly.next_after(late + 1, ANCHOR) == secondly.next_after(late, ANCHOR) == late + SECOND
    assert secondly.next_after(ANCHOR - DAY, ANCHOR) == ANCHOR + SECOND
    assert secondly.next_after(LAST_TIME, ANCHOR) is None


def test_floating_starts_are_pinned_to_the_anchor():
    assert ticks(IntervalTrigger(hours=1), 2) == [ANCHOR + HOUR, ANCHOR + 2 * HOUR]
    assert ticks(IntervalTrigger(hours=1, start_date=datetime.now(UTC)), 1) == [ANCHOR + HOUR]
    monthly = CalendarIntervalTrigger(months=1, hour=15, timezone=BERLIN)
    assert ticks(monthly, 2) == [at("2021-06-07T13:00"), at("2021-07-07T13:00")]


def test_a_chosen_start_is_kept_even_with_microseconds():
    for start in (datetime(2021, 7, 1, 0, 0, 0, 5, UTC), datetime.now(UTC) + timedelta(days=3)):
        assert ticks(IntervalTrigger(hours=1, start_date=start), 1) == [to_time(start, "start")]


def test_a_date_ticks_at_most_once():
    assert ticks(DateTrigger("2022-01-01", "UTC"), 2) == [at("2022-01-01")]
    assert ticks(DateTrigger("2020-01-01", "UTC"), 2, after=0) == []
    assert ticks(DateTrigger(), 2) == [ANCHOR + 1]


@pytest.mark.parametrize(
    "trigger",
    [
        CronTrigger(hour="4-6", minute=30, timezone=BERLIN),
        CronTrigger(day="last fri", start_date="2022-01-01", end_date="2024-01-01", timezone=BERLIN),
        CronTrigger(year=2022, week=7, timezone="UTC"),
        IntervalTrigger(hours=7, start_date="2022-01-01", end_date="2024-01-01", timezone=BERLIN),
        CalendarIntervalTrigger(days=3, hour=4, minute=30, start_date="2021-01-01", timezone=BERLIN),
        CalendarIntervalTrigger(days=1, hour=23, start_date="2021-01-01", timezone="Pacific/Honolulu"),
        CalendarIntervalTrigger(months=1, start_date="2021-01-31", end_date="2023-12-31", timezone=BERLIN),
        CalendarIntervalTrigger(months=1, days=2, start_date="2022-01-01", timezone=BERLIN),
        AndTrigger([CronTrigger(day=13, timezone=BERLIN), CronTrigger(day_of_week="fri", timezone=BERLIN)]),
        OrTrigger([CronTrigger(hour=9, timezone=BERLIN), crontab("0 9 * * 1", "Asia/Tokyo")]),
    ],
    ids=lambda trigger: type(trigger).__name__,
)
def test_triggers_give_apschedulers_own_times(trigger):
    recurrence, chance = read(trigger), random.Random(2)
    for _ in range(60):
        after = ANCHOR + chance.randrange(4 * 365 * DAY)
        expected = trigger.get_next_fire_time(None, to_datetime(after + 1))
        assert recurrence.next_after(after, ANCHOR) == (expected and to_time(expected, "time"))


def test_a_cron_trigger_moves_on_through_a_repeated_hour():
    recurrence = read(CronTrigger(hour=2, minute="*/20", timezone=BERLIN))
    for after in range(at("2021-10-30T23:00"), at("2021-10-31T03:00"), 5 * 60 * SECOND):
        assert after < recurrence.next_after(after, ANCHOR) <= after + DAY


@pytest.mark.parametrize("jitter", [20, 60, 3600])
def test_jitter_gives_each_tick_once_whenever_it_is_asked(jitter):
    trigger = CronTrigger(minute="*", jitter=jitter, timezone="UTC")
    found, first = ticks(trigger, 50), at("2021-06-07T12:01")
    delays = [tick - first - n * 60 * SECOND for n, tick in enumerate(found)]
    assert all(0 <= delay < min(jitter, 60) * SECOND for delay in delays)
    assert len(set(delays)) > 40
    for tick, following in pairwise(found):
        assert ticks(trigger, 1, (tick + following) // 2) == ticks(trigger, 1, following - 1) == [following]


def test_jitter_neither_drops_the_last_tick_nor_passes_the_end():
    dates = {"start_date": "2022-01-01", "end_date": "2022-01-03", "timezone": "UTC"}
    found = ticks(IntervalTrigger(days=1, jitter=600, **dates), 5)
    assert (len(found), found[-1]) == (3, at("2022-01-03"))


def test_members_of_an_or_keep_their_own_phase():
    either = OrTrigger([IntervalTrigger(hours=2), IntervalTrigger(hours=3)])
    assert ticks(either, 4) == [ANCHOR + hours * HOUR for hours in (2, 3, 4, 6)]


def test_an_and_that_has_ended_or_misses_the_anchors_day_has_no_tick():
    assert ticks(AndTrigger([crontab("@daily"), CronTrigger(year=2020)]), 1) == []
    weekly = CalendarIntervalTrigger(weeks=1, timezone="UTC")
    assert ticks(AndTrigger([weekly, crontab("0 0 * * tue")]), 1) == []
    assert ticks(AndTrigger([weekly, crontab("0 0 * * mon")]), 1) == [at("2021-06-14")]


def test_a_custom_trigger_is_asked():
    assert ticks(Doubling(), 3) == [ANCHOR + 1, ANCHOR + 4, ANCHOR + 10]


@pytest.mark.parametrize(
    ("when", "words", "cron"),
    [
        (0.5, "Every 0.5 seconds", None),
        ("hourly", "Every hour", None),
        (5400, "Every 1 hour 30 minutes", None),
        ("0 9 * * 1-5", f"At 09:00 on Monday through Friday ({BERLIN})", ("0 9 * * 1-5", BERLIN)),
        ("@daily", f"At 00:00 every day ({BERLIN})", ("0 0 * * *", BERLIN)),
        (
            CronTrigger(day_of_week=0, hour=9, timezone="UTC"),
            "At 09:00 on Monday (UTC)",
            ("0 9 * * mon", "UTC"),
        ),
        (CronTrigger(day=13, day_of_week=4, timezone="UTC"), "When day=13, day_of_week=4 (UTC)", None),
        (DateTrigger("2030-01-01", BERLIN), f"Once, at 2030-01-01 00:00:00 ({BERLIN})", None),
        (
            CalendarIntervalTrigger(months=2, hour=9, start_date="2020-01-05", timezone="UTC"),
            "Every 2 months at 09:00:00 (UTC), from 2020-01-05",
            None,
        ),
    ],
)
def test_descriptions(when, words, cron):
    recurrence = read(when, BERLIN if isinstance(when, str) else None)
    assert (recurrence.words, recurrence.cron) == (words, cron)


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        (0, "interval must be positive"),
        (timedelta(seconds=-1), "interval must be positive"),
        (float("nan"), "NaN"),
        (True, "not bool"),
        (None, "not NoneType"),
        ("hourley", "Did you mean 'hourly'"),
        ("every minute", "Did you mean 'every_minute'"),
        ("60", "seconds as a number"),
        ("broken", "interval of the schedule 'broken'"),
        ("0 25 * * *", "hour"),
        (CronTrigger(month=2, day=30), "never fire.*month=2, day=30"),
        (CalendarIntervalTrigger(days=-1), "positive"),
        (IntervalTrigger(hours=1, jitter=-1), "jitter"),
        (OrTrigger([]), "at least one"),
        (OrTrigger(["@daily"]), "must be triggers"),
        (AndTrigger([crontab("0 * * * *"), crontab("30 * * * *")]), "never agree"),
        (AndTrigger([crontab("0 0 1 1 *"), crontab("0 0 1 2 *")]), "never agree"),
        (
            AndTrigger([IntervalTrigger(hours=2, start_date="2020-01-01 00:00:01"), crontab("@daily")]),
            "agree",
        ),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, BaseTrigger) else None,
)
def test_bad_recurrences_are_refused_at_declaration(when, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(when)


def test_an_unknown_zone_is_refused_even_where_it_would_not_matter():
    with pytest.raises(InvalidInput, match="Mars/Base"):
        read(60, "Mars/Base")


def test_tz_is_not_quietly_overruled_by_a_triggers_own_zone():
    trigger = OrTrigger([CronTrigger(hour=9, timezone="UTC")])
    assert read(trigger, "UTC") == read(trigger)
    with pytest.raises(InvalidInput, match="zone of its own, 'UTC'"):
        read(trigger, BERLIN)
