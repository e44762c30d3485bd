"""A recurrence as JSON text, for schedules that are made at run time. No class is named in it."""

from dataclasses import replace
from functools import lru_cache

import msgspec

from pseudocron.model.record import SECOND
from pseudocron.model.recurrence.crontabs import CrontabTrigger, crontab
from pseudocron.model.recurrence.rule import Recurrence, from_crontab, from_interval


def to_text(when: object, recurrence: Recurrence) -> str:
    """`recurrence` is what `parse` made of `when`."""
    if recurrence.interval:
        found: object = ["every", recurrence.interval]
    elif isinstance(when, str) and recurrence.cron:
        found = ["crontab", recurrence.cron]
    elif isinstance(when, CrontabTrigger):
        found = when.describe()
    else:
        from pseudocron.model.recurrence import triggers  # imports APScheduler, which most sites do not use

        found = triggers.describe(when)
    return msgspec.json.encode(found).decode()


@lru_cache(maxsize=16384)
def from_text(text: str) -> Recurrence:
    kind, details = msgspec.json.decode(text)
    if kind == "every":
        return from_interval(details)
    if kind == "crontab":
        found = from_crontab(crontab(*details))
    else:
        from pseudocron.model.recurrence import triggers

        found = triggers.from_trigger(triggers.build(kind, details))
    if not found.cron:
        return found
    # Many schedules share a crontab and are due together. Its next tick depends only on the second.
    tick_after = lru_cache(maxsize=2)(lambda second: found.ticks(second * SECOND, 0))
    return replace(found, ticks=lambda after, _anchor: tick_after(after // SECOND))
