"""The checks on names, spans and times."""

import random
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from markupsafe import Markup

from pseudocron.model.checks import (
    LAST_TIME,
    check_int,
    check_name,
    nearest,
    to_datetime,
    to_span,
    to_time,
    to_zone,
)
from pseudocron.model.errors import InvalidInput
from pseudocron.model.record import SECOND


def one_to_five(value, what):
    return check_int(value, what, 1, 5)


def positive_span(value, what):
    return to_span(value, what, zero=False)


@pytest.mark.parametrize(
    ("check", "value", "expected"),
    [
        (check_name, "é" * 191, "é" * 191),
        (check_name, Markup("a b"), "a b"),
        (one_to_five, 1, 1),
        (one_to_five, 5, 5),
        (to_time, 0, 0),
        (to_time, 1.5, 1_500_000),
        (to_time, datetime(1970, 1, 1, 2, 0, 0, 7, ZoneInfo("Europe/Berlin")), 3600 * SECOND + 7),
        (to_span, 0, 0),
        (to_span, 0.29, 290_000),
        (positive_span, timedelta(minutes=1), 60 * SECOND),
        (to_zone, "utc", UTC),
        (to_zone, UTC, UTC),
        (to_zone, " Asia/Tokyo ", ZoneInfo("Asia/Tokyo")),
    ],
)
def test_good_values(check, value, expected):
    result = check(value, "thing")
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("check", "value", "cause"),
    [
        (check_name, None, "str, not NoneType"),
        (check_name, "", "empty"),
        (check_name, " \t", "blank"),
        (check_name, "x" * 192, "too long"),
        (check_name, "a\0", "NUL"),
        (check_name, "a\udc80", "surrogate"),
        (one_to_five, True, "not bool"),
        (one_to_five, 2.0, "not float"),
        (one_to_five, 0, "from 1 to 5"),
        (one_to_five, 6, "from 1 to 5"),
        (to_time, datetime(2027, 1, 1), "naive"),
        (to_time, date(2027, 1, 1), "not date"),
        (to_time, "1800000000", "not str"),
        (to_time, True, "not bool"),
        (to_time, float("nan"), "NaN"),
        (to_time, -1, "1970"),
        (to_time, 1e300, r"2200\.$"),
        (to_time, datetime.max.replace(tzinfo=UTC), r"2200\.$"),
        (to_time, 1_800_000_000_000, "milliseconds"),
        (to_span, -1, "negative"),
        (to_span, timedelta(seconds=-1), "negative"),
        (to_span, float("inf"), "finite"),
        (to_span, timedelta.max, "100 years"),
        (positive_span, 0, "positive"),
        (positive_span, 1e-9, "positive"),
        (to_zone, "Europe/Berln", "Did you mean 'Europe/Berlin'"),
        (to_zone, "Europe", "unknown time zone"),
        (to_zone, "../Berlin", "unknown time zone"),
        (to_zone, 1, "not int"),
    ],
)
def test_bad_values_are_refused_by_name_and_cause(check, value, cause):
    with pytest.raises(InvalidInput, match=f"^thing .*{cause}"):
        check(value, "thing")


def test_times_round_trip_to_the_microsecond():
    for at in [0, LAST_TIME, *random.Random(1).sample(range(LAST_TIME), 5000)]:
        assert to_time(at / SECOND, "when") == at
        assert to_time(to_datetime(at), "when") == at


def test_nearest():
    assert nearest("SEND_EMIAL", ["send_email", "resize"]) == " Did you mean 'send_email'?"
    assert nearest("backup", ["send_email"]) == ""
