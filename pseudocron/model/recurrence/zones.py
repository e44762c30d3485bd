"""Times on a zone's wall clock as instants, by the rules of Debian's cron for when the clocks change.

cronsim and APScheduler are asked only about a clock that never changes, since each skips or repeats
some times on one that does.
"""

from bisect import bisect_left
from collections.abc import Callable
from datetime import UTC, datetime, tzinfo
from typing import TypeAlias

from pseudocron.model.checks import from_datetime, to_datetime, to_zone, zone_name
from pseudocron.model.record import FOREVER, SECOND

# A wall time is held as the instant at which a clock in UTC shows it.
# This gives the first one that matches, strictly after the one given, or FOREVER.
WallTimes: TypeAlias = Callable[[int], int]

_DAY = 86_400 * SECOND  # more than any zone is away from UTC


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

    wall_now = _wall(after, zone)
    tick = search(wall_now)
    shown_again = max(_instants(wall_now, zone), default=after)
    if shown_again > after and not fixed:
        # The clocks are about to go back, so times that have passed will come round again.
        change = _first_second(after, shown_again, lambda at: _wall(at, zone) - at != wall_now - after)
        if tick >= change:
            return search(_wall(change, zone) - 1)
    return tick


def _wall(instant: int, zone: tzinfo) -> int:
    return from_datetime(to_datetime(instant).astimezone(zone).replace(tzinfo=UTC))


def _instants(wall: int, zone: tzinfo) -> list[int]:
    """When the zone's clock shows this time: once, twice or never."""
    shown: datetime = to_datetime(wall)
    readings = {from_datetime(shown.replace(tzinfo=zone, fold=fold)) for fold in (0, 1)}
    return sorted(instant for instant in readings if _wall(instant, zone) == wall)


def _jump_over(wall: int, zone: tzinfo) -> int:
    return _first_second(wall - _DAY, wall + _DAY, lambda at: _wall(at, zone) > wall)


def _first_second(low: int, high: int, reached: Callable[[int], bool]) -> int:
    seconds = range(low - low % SECOND, high + SECOND, SECOND)
    return seconds[bisect_left(seconds, True, key=reached)]
