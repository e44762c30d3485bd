"""Reading any `when` into a `Recurrence`, and the JSON text that stores one for a schedule made at run time.

The text never names a class to import.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, timedelta, tzinfo
from functools import lru_cache
from typing import Any

import msgspec

from pseudocron.model.checks import check_name, nearest, to_span, to_zone, zone_name
from pseudocron.model.errors import InvalidInput
from pseudocron.model.record import SECOND
from pseudocron.recurrence.crontabs import CrontabTrigger, crontab, is_crontab, split_zone
from pseudocron.recurrence.rule import Recurrence, from_crontab, from_interval

BUILT_IN: dict[str, dict[str, Any]] = {
    "every_minute": {"interval": 60, "display": "Every Minute"},
    "hourly": {"interval": 3600, "display": "Once Hourly"},
    "twicedaily": {"interval": 43_200, "display": "Twice Daily"},
    "daily": {"interval": 86_400, "display": "Once Daily"},
    "weekly": {"interval": 604_800, "display": "Once Weekly"},
}


def parse(when: object, tz: str | tzinfo | None, schedules: Mapping[str, Mapping[str, Any]]) -> Recurrence:
    """Reads seconds, a timedelta, a schedule's name, a crontab string or an APScheduler trigger.

    A name may be in any case. `tz` is the zone of a crontab string that names none. A trigger has its own,
    which `tz` must not contradict.
    """
    zone = UTC if tz is None else to_zone(tz, "tz")
    if isinstance(when, (int, float, timedelta)):
        return from_interval(to_span(when, "The interval", zero=False))
    if not isinstance(when, str):
        return _from_trigger(when, None if tz is None else zone_name(zone))
    name = check_name(when, "The recurrence", 1000).strip()
    known = {**BUILT_IN, **schedules}
    alike = [one for one in known if one.casefold() == name.casefold()]
    if name not in known and len(alike) > 1:
        raise InvalidInput(f"The schedule name {name!r} could be {' or '.join(map(repr, alike))}.")
    if alike:
        name = name if name in known else alike[0]
        seconds = known[name].get("interval") if isinstance(known[name], Mapping) else None
        return from_interval(to_span(seconds, f"The interval of the schedule {name!r}", zero=False))
    if is_crontab(name):
        return from_crontab(crontab(name, split_zone(name)[0] or zone))
    hint = nearest(name, known) or (
        f" Use one of {', '.join(known)}, a crontab string of 5 fields, or seconds as a number."
    )
    raise InvalidInput(f"The schedule name {name!r} is unknown.{hint}")


def _from_trigger(trigger: object, zone: str | None) -> Recurrence:
    if isinstance(trigger, CrontabTrigger) and zone in (None, zone_name(trigger.timezone)):
        return from_crontab(trigger)
    from pseudocron.recurrence import triggers  # imports APScheduler, which most sites do not use

    if not isinstance(trigger, triggers.TRIGGERS):
        raise InvalidInput(
            "A recurrence must be seconds, a timedelta, a schedule's name, a crontab string "
            f"or an APScheduler trigger, not {type(trigger).__name__}."
        )
    if zone is not None:
        triggers.check_zone(trigger, zone)
    return triggers.from_trigger(trigger)


def to_text(when: object, recurrence: Recurrence) -> str:
    """The stored form of `when`, which `from_text` reads. `recurrence` is what `parse` made of it."""
    if recurrence.interval:
        found: object = ["every", recurrence.interval]
    elif isinstance(when, str) and recurrence.cron:
        found = ["crontab", recurrence.cron]
    elif isinstance(when, CrontabTrigger):
        found = when.describe()
    else:
        from pseudocron.recurrence import triggers  # imports APScheduler, which most sites do not use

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
        from pseudocron.recurrence import triggers

        found = triggers.from_trigger(triggers.build(kind, details))
    if not found.cron:
        return found
    # Many schedules share a crontab and are due together. Its next tick depends only on the second.
    tick_after = lru_cache(maxsize=2)(lambda second: found.ticks(second * SECOND, 0))
    return replace(found, ticks=lambda after, _anchor: tick_after(after // SECOND))
