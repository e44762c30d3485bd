"""Crontab strings, read by the rules of Debian's cron, also for when a zone's clocks change.

cronsim and APScheduler each skip or repeat some times when the clocks change. So they are asked only about a
clock in UTC, and `tick_in_zone` turns their answers into instants in the real zone.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from datetime import UTC, datetime, tzinfo
from typing import Any, TypeAlias

from cronsim import CronSim, CronSimError

from pseudocron.model.checks import EPOCH, check_name, from_datetime, nearest, to_datetime, to_zone, zone_name
from pseudocron.model.errors import InvalidInput
from pseudocron.model.record import FOREVER, SECOND

# A wall time is held as the instant at which a clock in UTC shows it.
# A `WallTimes` function gives the next wall time that matches, strictly after the one given, or FOREVER.
WallTimes: TypeAlias = Callable[[int], int]

_DAY = 86_400 * SECOND  # more than any zone is away from UTC

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31",
    "month": "1-12 or jan-dec",
    "day-of-week": "0-7 or sun-sat",
}
# cronsim takes Sunday as 0, so it sees `sat-sun` as a range that runs backwards.
_ENDS_ON_SUNDAY = re.compile(r"\b(0?[1-7]|mon|tue|wed|thu|fri|sat)-(?:sun|0+)\b")
_ZONE_PREFIX = re.compile(r"\s*(?:CRON_)?TZ=(\S*)")


class CrontabTrigger:
    """What `crontab` returns. It acts as an APScheduler trigger, and does not import APScheduler."""

    def __init__(self, expression: str, timezone: tzinfo) -> None:
        self.expression = expression
        self.timezone = timezone

    def tick_after(self, after: int) -> int:
        """The first tick strictly after `after`, or FOREVER."""
        minute, hour, *_ = self.expression.split()
        return tick_in_zone(self._wall_time_after, self.timezone, after, fixed=is_fixed_time(hour, minute))

    def _wall_time_after(self, wall: int) -> int:
        moment = next(CronSim(self.expression, to_datetime(wall)), None)
        return FOREVER if moment is None else from_datetime(moment)

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime | None:
        after = from_datetime(now) - 1
        if previous_fire_time is not None:
            after = max(after, from_datetime(previous_fire_time))
        tick = self.tick_after(after)
        return None if tick == FOREVER else to_datetime(tick).astimezone(self.timezone)

    def explain(self) -> str:
        """The expression in plain words, without the zone."""
        return CronSim(self.expression, EPOCH).explain()

    def describe(self) -> list[Any]:
        """Its stored form."""
        return ["crontab", [self.expression, stored_zone(self.timezone)]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # AndTrigger and OrTrigger call this on their members when they are copied.
        self.expression, self.timezone = state["expression"], state["timezone"]

    def __str__(self) -> str:
        return f"crontab[{self.expression}]"

    def __repr__(self) -> str:
        return f"crontab({self.expression!r}, {zone_name(self.timezone)!r})"


def crontab(expression: str, tz: str | tzinfo | None = None) -> CrontabTrigger:
    """A trigger for `recurring`, from five crontab fields or a shorthand such as `@daily`.

    Its zone is `tz`, or the one that a leading `CRON_TZ=` names, or else UTC. It may be a member of
    APScheduler's `AndTrigger` and `OrTrigger`. Raises `InvalidInput` if it is malformed or can never fire.
    """
    own_zone, rest = split_zone(check_name(expression, "The crontab expression", 1000))
    zone = (own_zone or UTC) if tz is None else to_zone(tz, "tz")
    if own_zone and zone_name(own_zone) != zone_name(zone):
        raise InvalidInput(f"tz is {zone_name(zone)!r}, but {expression!r} names another zone. Give one.")
    fields = _split_fields(rest)
    fields[4] = _ENDS_ON_SUNDAY.sub(r"\1-7", fields[4])
    clean = " ".join(fields)
    try:
        times = CronSim(clean, EPOCH)
        # cronsim refuses 30 February by itself. Only "the nth weekday" and "the last" need a search.
        if "#" in clean or "l" in fields[2] + fields[4]:
            next(times)
    except (CronSimError, StopIteration):
        raise InvalidInput(f"The crontab expression {expression!r} {_fault(fields)}.") from None
    return CrontabTrigger(clean, zone)


def split_zone(expression: str) -> tuple[tzinfo | None, str]:
    """The zone that a leading `CRON_TZ=` or `TZ=` names, and the rest of the expression."""
    prefix = _ZONE_PREFIX.match(expression)
    if prefix is None:
        return None, expression
    return to_zone(prefix[1].strip("'\""), "CRON_TZ"), expression[prefix.end() :].strip()


def is_crontab(text: str) -> bool:
    """Whether `text` is meant as a crontab string, valid or not, and not as a schedule's name."""
    return text.lstrip().startswith(("@", "*", "CRON_TZ=", "TZ=")) or len(text.split()) > 2


def _split_fields(expression: str) -> list[str]:
    text = expression.strip().lower()
    if text == "@reboot":
        raise InvalidInput("@reboot is not a schedule. The action 'wp' fires once in each process.")
    if text.startswith("@") and text not in _SHORTHANDS:
        hint = nearest(text, _SHORTHANDS) or f" Use one of {', '.join(_SHORTHANDS)}."
        raise InvalidInput(f"The crontab shorthand {expression!r} is unknown.{hint}")
    fields = _SHORTHANDS.get(text, text).split()
    if len(fields) != len(_FIELDS):
        raise InvalidInput(
            f"The crontab expression {expression!r} needs 5 fields ({', '.join(_FIELDS)}), not {len(fields)}."
        )
    return fields


def _fault(fields: list[str]) -> str:
    """Tries each field alone, since cronsim has one message for a bad day and for an impossible date."""
    for place, (name, allowed) in enumerate(_FIELDS.items()):
        alone = ["*"] * len(fields)
        alone[place] = fields[place]
        try:
            CronSim(" ".join(alone), EPOCH)
        except CronSimError:
            return (
                f"has a bad {name} field, {fields[place]!r}. "
                f"It takes {allowed}, lists (a,b), rising ranges (a-b) and steps (*/n)"
            )
    return "can never fire: no date matches its day-of-month, month and day-of-week fields"


def stored_zone(zone: tzinfo) -> str:
    """The zone's name. Raises if another process could not find the zone by it."""
    return zone_name(to_zone(zone_name(zone), "The trigger's time zone"))


def is_fixed_time(hour: str, minute: str) -> bool:
    return not hour.startswith("*") and not minute.startswith("*")


def tick_in_zone(times: WallTimes, zone: tzinfo, after: int, *, fixed: bool) -> int:
    """The first tick strictly after `after`, or FOREVER.

    A `fixed` time ticks once if the clock shows it twice, and right after the jump if the clock skips it.
    Any other ticks whenever the clock shows it.
    """
    if zone is UTC:
        return times(after)

    def search(wall: int) -> int:
        while (wall := times(wall)) < FOREVER:
            instants = _instants(wall, zone)
            if fixed:
                instants = instants[:1] or [_jump_over(wall, zone)]
            for instant in instants:
                if instant > after:
                    return instant
        return FOREVER

    wall_now = _wall_time(after, zone)
    tick = search(wall_now)
    shown_again = max(_instants(wall_now, zone), default=after)
    if shown_again > after and not fixed:
        # The clocks are about to go back, so times that have passed will come round again.
        change = _first_second(after, shown_again, lambda at: _wall_time(at, zone) - at != wall_now - after)
        if tick >= change:
            return search(_wall_time(change, zone) - 1)
    return tick


def _wall_time(instant: int, zone: tzinfo) -> int:
    return from_datetime(to_datetime(instant).astimezone(zone).replace(tzinfo=UTC))


def _instants(wall: int, zone: tzinfo) -> list[int]:
    """When the zone's clock shows this time: once, twice or never."""
    shown: datetime = to_datetime(wall)
    readings = {from_datetime(shown.replace(tzinfo=zone, fold=fold)) for fold in (0, 1)}
    return sorted(instant for instant in readings if _wall_time(instant, zone) == wall)


def _jump_over(wall: int, zone: tzinfo) -> int:
    return _first_second(wall - _DAY, wall + _DAY, lambda at: _wall_time(at, zone) > wall)


def _first_second(low: int, high: int, reached: Callable[[int], bool]) -> int:
    seconds = range(low - low % SECOND, high + SECOND, SECOND)
    return seconds[bisect_left(seconds, True, key=reached)]
