"""Crontab expressions, and the times that they give."""

import csv
import random
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones

import pytest
from apscheduler.triggers.combining import AndTrigger, OrTrigger

from pseudocron.model.errors import InvalidInput
from pseudocron.recurrence import crontab

CASES = list(csv.DictReader((Path(__file__).parents[1] / "data/cron-times.csv").read_text().splitlines()))
MONDAY = datetime(2027, 6, 7, 12, tzinfo=UTC)


def fire_times(trigger, after, count):
    times = []
    for _ in range(count):
        after = trigger.get_next_fire_time(after, after)
        times.append(after)
    return times


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['expression']} {case['zone']}")
def test_times_match_debians_cron(case):
    trigger = crontab(case["expression"], case["zone"])
    times = fire_times(trigger, datetime.fromisoformat(case["after"]), 4)
    assert [time.isoformat(timespec="minutes") for time in times] == case["next_runs"].split()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (" 0\t9  * *\u00a01-5\r\n", "0 9 * * 1,2,3,4,5"),
        ("0 0 * Jun-JUL FRI-Sun", "0 0 * 6,7 5,6,0"),
        ("0 0 * * 6-0", "0 0 * * 6,0"),
        ("0 0 * * mon,fri-sun/2", "0 0 * * 1,5,0"),
        ("0 0 * * sun-sun", "0 0 * * 0"),
        ("0 0 * * 0-0", "0 0 * * 0"),
        ("0 0 30 2 mon", "0 0 * 2 mon"),
        ("@HOURLY ", "0 * * * *"),
        ("@midnight", "0 0 * * *"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 1 *"),
        ("@annually", "0 0 1 1 *"),
    ],
)
def test_spellings(written, meant):
    assert fire_times(crontab(written), MONDAY, 10) == fire_times(crontab(meant), MONDAY, 10)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("60 * * * *", "bad minute field, '60'"),
        ("*/0 * * * *", "bad minute"),
        ("0 24 * * *", "bad hour"),
        ("0 0 32 * *", "bad day-of-month"),
        ("0 0 * 13 *", "bad month"),
        ("0 0 * * 8", "bad day-of-week"),
        ("0 0 * * fri-mon", "bad day-of-week"),
        ("0 0 30 2 *", "never fire.*day-of-month"),
        ("0 0 */31 * 1#5", "never fire"),
        ("0 0 * *", "5 fields.*not 4"),
        ("0 0 0 * * *", "5 fields.*not 6"),
        ("@dayly", "Did you mean '@daily'"),
        ("@reboot", "'wp'"),
        (" ", "blank"),
        (None, "str"),
    ],
)
def test_errors_name_the_field(expression, cause):
    with pytest.raises(InvalidInput, match=cause):
        crontab(expression)


def test_an_unknown_zone_is_refused():
    with pytest.raises(InvalidInput, match=r"tz .*Mars/Base"):
        crontab("@daily", "Mars/Base")


def test_now_itself_counts_as_in_apschedulers_own_triggers():
    trigger = crontab("0 12 * * *")
    assert trigger.get_next_fire_time(None, MONDAY) == MONDAY
    assert trigger.get_next_fire_time(None, MONDAY + timedelta(microseconds=1)) == MONDAY + timedelta(days=1)


def test_it_works_inside_combined_triggers():
    friday_13th = deepcopy(AndTrigger([crontab("0 0 13 * *"), crontab("0 0 * * fri")]))
    assert [str(time.date()) for time in fire_times(friday_13th, MONDAY, 2)] == ["2027-08-13", "2028-10-13"]
    either = OrTrigger([crontab("0 9 * * *"), crontab("0 17 * * *")])
    assert [time.hour for time in fire_times(either, MONDAY, 3)] == [17, 9, 17]


def clock_changes(zone):
    """The hours, in UTC, in which the zone's offset changes during 2027."""
    weeks = [datetime(2027, 1, 1, tzinfo=UTC) + timedelta(weeks=n) for n in range(53)]

    def changes(moments):
        pairs = pairwise(moments)
        return [a for a, b in pairs if a.astimezone(zone).utcoffset() != b.astimezone(zone).utcoffset()]

    return [
        hour for week in changes(weeks) for hour in changes(week + timedelta(hours=n) for n in range(169))
    ]


def test_times_strictly_increase_in_every_zone():
    chance = random.Random(4)
    for name in sorted(available_timezones()):
        zone = ZoneInfo(name)
        for change in (clock_changes(zone) or [MONDAY]) * 2:
            minute = chance.choice(["0", "30", "0,15,45", "0-59", "*/20", "*"])
            hour = chance.choice(["*", "*/2", "0", "1", "2", "3", "23", "0-3"])
            expression = f"{minute} {hour} * * {chance.choice(['*', '*', 'sun', 'sat'])}"
            after = change + timedelta(seconds=chance.uniform(-3600, 3 * 3600))
            stamps = [time.timestamp() for time in [after, *fire_times(crontab(expression, zone), after, 5)]]
            assert stamps == sorted(set(stamps)), (name, expression, after)
