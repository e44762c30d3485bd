"""A recurrence as the rest of the code sees it, and the two kinds that need no APScheduler trigger."""

import time
from dataclasses import dataclass, field
from datetime import UTC
from zoneinfo import ZoneInfo

from pseudocron.model.checks import LAST_TIME, zone_name
from pseudocron.model.record import SECOND
from pseudocron.model.recurrence.crontabs import CrontabTrigger
from pseudocron.model.recurrence.ticks import Ticks, every
from pseudocron.model.spans import span_words
from pseudocron.model.values import fingerprint

# About when this process started. It is noted here, since the module that reads triggers is imported late.
IMPORTED_AT = time.time_ns() // 1000


@dataclass(frozen=True)
class Recurrence:
    """When a schedule ticks."""

    fingerprint: str  # the same in every process for the same definition
    words: str
    ticks: Ticks = field(repr=False, compare=False)
    interval: int | None = None  # microseconds, for a plain interval
    cron: tuple[str, str] | None = None  # five fields and a zone's name, where they say it all
    # Where each process has computed a start date of its own, their ticks differ. One that follows
    # another within this span is then the same tick, as a second process sees it.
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
