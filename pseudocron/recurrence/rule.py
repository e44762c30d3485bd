"""`Recurrence`, which says when a schedule ticks, and the series of ticks that it is built from.

A series (`Ticks`) takes `(after, anchor)` and gives the first tick strictly after `after`, or FOREVER. The
anchor is when the schedule was first stored. It is a pure function, so every process finds the same ticks.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from hashlib import blake2b
from typing import TypeAlias
from zoneinfo import ZoneInfo

from pseudocron.args.values import fingerprint
from pseudocron.model.checks import LAST_TIME, LONGEST_SPAN, span_words, zone_name
from pseudocron.model.record import FOREVER, SECOND
from pseudocron.recurrence.crontabs import CrontabTrigger

Ticks: TypeAlias = Callable[[int, int], int]

# How far `agreement` searches, which takes about half a second. Members that do agree need a few leaps.
_MAX_LEAPS = 3000

# About when this process started. It is noted here, since the module that reads triggers is imported late.
IMPORTED_AT = time.time_ns() // 1000


@dataclass(frozen=True)
class Recurrence:
    """When a schedule ticks."""

    fingerprint: str  # the same in every process for the same definition
    words: str
    ticks: Ticks = field(repr=False, compare=False)
    interval: int | None = None  # microseconds, for a plain interval
    cron: tuple[str, str] | None = None  # five fields and a zone's name, if a crontab can express it
    # With a start date such as `now + 1 hour`, each process computes slightly different ticks. Two that
    # lie within this span count as one, so that it does not run twice.
    tolerance: int = 0

    def next_after(self, after: int, anchor: int) -> int | None:
        """The first tick strictly after `after`. `anchor` is when this definition was first stored."""
        if after > anchor:
            after += self.tolerance
        tick = self.ticks(after, anchor)
        return tick if tick <= LAST_TIME else None


def from_interval(interval: int) -> Recurrence:
    words = every_words(span_words(interval / SECOND, exact=True))
    return Recurrence(fingerprint(["interval", interval]), words, every(interval), interval=interval)


def from_crontab(trigger: CrontabTrigger) -> Recurrence:
    zone = zone_name(trigger.timezone)
    named = trigger.timezone is UTC or isinstance(trigger.timezone, ZoneInfo)
    return Recurrence(
        fingerprint(["crontab", trigger.expression, zone]),
        f"{trigger.explain()} ({zone})",
        lambda after, _anchor: trigger.tick_after(after),
        cron=(trigger.expression, zone) if named else None,
    )


def every_words(span: str) -> str:
    return f"Every {span.removeprefix('1 ') if span.count(' ') == 1 else span}"


def every(interval: int, start: int | None = None) -> Ticks:
    """From `start` on, or from one interval after the anchor."""

    def ticks(after: int, anchor: int) -> int:
        first = anchor + interval if start is None else start
        return first if after < first else after + interval - (after - first) % interval

    return ticks


def once(at: int | None) -> Ticks:
    """At `at`, or straight after the anchor."""

    def ticks(after: int, anchor: int) -> int:
        tick = anchor + 1 if at is None else at
        return tick if tick > after and tick >= anchor else FOREVER

    return ticks


def until(series: Ticks, end: int) -> Ticks:
    """The ticks of `series` up to and including `end`."""

    def ticks(after: int, anchor: int) -> int:
        tick = series(after, anchor) if after < end else FOREVER
        return tick if tick <= end else FOREVER

    return ticks


def any_of(members: Sequence[Ticks]) -> Ticks:
    return lambda after, anchor: min(member(after, anchor) for member in members)


def all_of(members: Sequence[Ticks]) -> Ticks:
    def ticks(after: int, anchor: int) -> int:
        tick = agreement(members, after, anchor)
        return FOREVER if tick is None else tick

    return ticks


def agreement(members: Sequence[Ticks], after: int, anchor: int) -> int | None:
    """The next tick that all members share: FOREVER if one has ended, None if the search gave up."""
    horizon = after + LONGEST_SPAN
    for _ in range(_MAX_LEAPS):
        offers = [member(after, anchor) for member in members]
        latest = max(offers)
        if latest in (FOREVER, min(offers)):
            return latest
        if latest > horizon:
            break
        after = latest - 1
    return None


def jittered(series: Ticks, jitter: int, end: int, seed: str) -> Ticks:
    """Delays each tick by less than `jitter`, but not past `end` or up to the tick that follows.

    The delay is a hash of the tick. A random one would give the same tick again at a later time.
    """

    def ticks(after: int, anchor: int) -> int:
        tick = series(max(after - jitter, min(after, anchor)), anchor)
        while tick < FOREVER:
            following = series(tick, anchor)
            if following <= after:
                # Halving keeps this short when the jitter spans many ticks.
                midway = series((following + after) // 2, anchor)
                tick = midway if midway <= after else following
                continue
            digest = blake2b(f"{seed} {anchor} {tick}".encode(), digest_size=8).digest()
            delayed = tick + int.from_bytes(digest) % min(jitter, following - tick, end + 1 - tick)
            if delayed > after:
                return delayed
            tick = following
        return FOREVER

    return ticks
