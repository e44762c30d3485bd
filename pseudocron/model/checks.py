"""Checking the names, numbers, times and zones that callers pass in, and putting spans into words.

Each check returns the value in the form that is used inside. `what` names the value in its error.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from difflib import get_close_matches
from math import isfinite
from typing import TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pseudocron.model.errors import InvalidInput
from pseudocron.model.record import SECOND

Time: TypeAlias = float | datetime
Span: TypeAlias = float | timedelta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
LAST_TIME = (datetime(2201, 1, 1, tzinfo=UTC) - EPOCH) // MICROSECOND - 1
LONGEST_SPAN = timedelta(days=36_525) // MICROSECOND

_UNIT_SECONDS = {"year": 31_557_600, "week": 604_800, "day": 86_400, "hour": 3600, "minute": 60}


def check_name(value: object, what: str, limit: int = 191) -> str:
    """Text that every store can use as a name."""
    if not isinstance(value, str):
        raise _wrong_type(value, what, "a str")
    name = str.__str__(value)  # msgspec refuses subclasses of str
    if not name or name.isspace():
        raise InvalidInput(f"{what} must not be empty or blank.")
    if len(name) > limit:
        raise InvalidInput(f"{what} is too long: {len(name)} characters, and the limit is {limit}.")
    if "\0" in name:
        raise InvalidInput(f"{what} must not hold a NUL character.")
    if not name.isascii() and any("\ud800" <= letter <= "\udfff" for letter in name):
        raise InvalidInput(f"{what} holds a lone surrogate, which is not valid Unicode.")
    return name


def check_int(value: object, what: str, low: int, high: int) -> int:
    """A whole number from `low` to `high`, both included."""
    if not isinstance(value, int) or isinstance(value, bool):
        raise _wrong_type(value, what, "an int")
    if not low <= value <= high:
        raise InvalidInput(f"{what} must be from {low} to {high}.")
    return int(value)


def to_time(value: object, what: str) -> int:
    """Unix seconds or an aware datetime, as microseconds since 1970."""
    hint = ""
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise InvalidInput(
                f"{what} is a naive datetime. Give it a time zone, as in datetime.now(timezone.utc)."
            )
        at = from_datetime(value)
    else:
        at = _microseconds(value, what, "Unix seconds or an aware datetime")
        if LAST_TIME < at <= LAST_TIME * 1000:
            hint = " It looks like milliseconds: divide it by 1000."
    if not 0 <= at <= LAST_TIME:
        raise InvalidInput(f"{what} must lie between the years 1970 and 2200.{hint}")
    return at


def to_span(value: object, what: str, *, zero: bool = True) -> int:
    """Seconds or a timedelta, as microseconds."""
    if isinstance(value, timedelta):
        span = value // MICROSECOND
    else:
        span = _microseconds(value, what, "seconds or a timedelta")
    if span <= 0 and not zero:
        raise InvalidInput(f"{what} must be positive.")
    if span < 0:
        raise InvalidInput(f"{what} must not be negative.")
    if span > LONGEST_SPAN:
        raise InvalidInput(f"{what} must be at most 100 years.")
    return span


def to_datetime(at: int) -> datetime:
    """Microseconds since 1970 as a datetime in UTC."""
    return EPOCH + timedelta(microseconds=at)


def from_datetime(moment: datetime) -> int:
    """An aware datetime as microseconds since 1970, unchecked."""
    # Subclasses such as pendulum's subtract in their own way.
    return datetime.__sub__(moment, EPOCH) // MICROSECOND


def to_zone(value: object, what: str) -> tzinfo:
    """A zone's name, such as "Europe/Berlin", or a tzinfo."""
    if isinstance(value, tzinfo):
        # A pytz zone gives a wrong offset unless it is used through pytz's own methods.
        pytz_name = getattr(value, "zone", None)
        return to_zone(pytz_name, what) if pytz_name else value
    name = check_name(value, what).strip()
    if name.upper() == "UTC":
        return UTC  # needs no zone database
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        known = available_timezones()
        hint = nearest(name, known) if known else " This host has no zone database: pip install tzdata."
        raise InvalidInput(f"{what} names an unknown time zone, {name!r}.{hint}") from None


def zone_name(zone: tzinfo) -> str:
    """A name that is the same in every process."""
    name = getattr(zone, "key", None) or zone.tzname(None) or str(zone).partition(" at 0x")[0]
    return "UTC" if name == "Etc/UTC" else name


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, if one of `known` is close to `name`."""
    spellings = {other.lower(): other for other in known}
    close = get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""


def _microseconds(value: object, what: str, expected: str) -> int:
    if isinstance(value, float):
        if not isfinite(value):
            raise InvalidInput(f"{what} must be a finite number, not NaN or infinity.")
        # Scaled in one piece, a large float can land on the wrong microsecond.
        whole = int(value)
        return whole * SECOND + round((value - whole) * SECOND)
    if not isinstance(value, int) or isinstance(value, bool):
        raise _wrong_type(value, what, expected)
    return value * SECOND


def _wrong_type(value: object, what: str, expected: str) -> InvalidInput:
    return InvalidInput(f"{what} must be {expected}, not {type(value).__name__}.")


def span_words(seconds: float, *, exact: bool = False) -> str:
    """Such as "120 ms" or "2 hours 5 minutes": the two largest units, or with `exact` all that it takes."""
    if exact:
        return count_words(_split_into_units(seconds, "week", "day", "hour", "minute"))
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    counts = list(_split_into_units(round(seconds), "year", "day", "hour", "minute").items())
    largest = next(place for place, (_, count) in enumerate(counts) if count)
    return count_words(dict(counts[largest : largest + 2]))


def count_words(counts: Mapping[str, float]) -> str:
    """`{"month": 1, "week": 0, "day": 2}` as "1 month 2 days"."""
    return " ".join(f"{n:.8g} {unit}{'' if n == 1 else 's'}" for unit, n in counts.items() if n)


def _split_into_units(seconds: float, *units: str) -> dict[str, float]:
    counts = {}
    for unit in units:
        counts[unit], seconds = divmod(seconds, _UNIT_SECONDS[unit])
    return {**counts, "second": round(seconds, 6)}
