"""APScheduler's triggers as recurrences.

Their own answers depend on when they were built, on the previous run and on chance, and so differ
from process to process. Here each is read into a series of ticks that does not.

Only this module imports APScheduler. Import it inside the function that meets a trigger.
"""

import re
import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache, partial
from typing import Any

from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.calendarinterval import CalendarIntervalTrigger
from apscheduler.triggers.combining import AndTrigger, OrTrigger
from apscheduler.triggers.cron import CronTrigger
from apscheduler.triggers.date import DateTrigger
from apscheduler.triggers.interval import IntervalTrigger

from pseudocron.args.values import fingerprint
from pseudocron.model.checks import (
    LAST_TIME,
    LONGEST_SPAN,
    count_words,
    from_datetime,
    span_words,
    to_datetime,
    to_span,
    to_zone,
    zone_name,
)
from pseudocron.model.errors import InvalidInput
from pseudocron.model.record import FOREVER, SECOND
from pseudocron.recurrence import rule
from pseudocron.recurrence.crontabs import CrontabTrigger, crontab, is_fixed_time, stored_zone, tick_in_zone
from pseudocron.recurrence.rule import IMPORTED_AT, Recurrence, every_words, from_crontab, from_interval

TRIGGERS = (BaseTrigger, CrontabTrigger)

_KINDS = {
    "cron": CronTrigger,
    "interval": IntervalTrigger,
    "calendar": CalendarIntervalTrigger,
    "date": DateTrigger,
    "and": AndTrigger,
    "or": OrTrigger,
}
_MINUTE = 60 * SECOND
_YEAR = 366 * 86_400 * SECOND
_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")  # in APScheduler's order

# A trigger may have been built a little before pseudocron was imported.
_STARTED = IMPORTED_AT - _MINUTE


def _now() -> int:
    return time.time_ns() // 1000


def from_trigger(trigger: BaseTrigger) -> Recurrence:
    if not isinstance(trigger, TRIGGERS):
        raise InvalidInput(
            f"The members of a combined trigger must be triggers, not {type(trigger).__name__}."
        )
    # A subclass that overrides this method has rules of its own, so we call it and do not read its fields.
    reader = _READERS.get(type(trigger).get_next_fire_time)
    if reader is None:
        return _custom(trigger)
    found, end = reader(trigger), _end(trigger)
    if end < FOREVER:
        words = f"until {_moment_words(end, trigger.timezone)}"
        found = _narrowed(found, ["until", end], words, rule.until(found.ticks, end))
    if jitter := to_span(getattr(trigger, "jitter", None) or 0, "The trigger's jitter"):
        series = rule.jittered(found.ticks, jitter, end, found.fingerprint)
        words = f"up to {span_words(jitter / SECOND, exact=True)} later"
        found = _narrowed(found, ["jitter", jitter], words, series)
    return found


def check_zone(trigger: BaseTrigger, wanted: str) -> None:
    own = getattr(trigger, "timezone", None)
    if isinstance(own, tzinfo) and zone_name(own) != wanted and not isinstance(trigger, IntervalTrigger):
        raise InvalidInput(
            f"tz is {wanted!r}, but the trigger has a zone of its own, {zone_name(own)!r}. "
            "Give the zone to the trigger."
        )
    for member in getattr(trigger, "triggers", ()):
        check_zone(member, wanted)


def _narrowed(base: Recurrence, key: object, words: str, series: rule.Ticks) -> Recurrence:
    words = f"{base.words}, {words}"
    return Recurrence(fingerprint([base.fingerprint, key]), words, series, tolerance=base.tolerance)


def _end(trigger: BaseTrigger) -> int:
    end = getattr(trigger, "end_date", None)
    if end is None:
        return FOREVER
    if not isinstance(end, datetime):
        end = datetime.combine(end, datetime.max.time(), trigger.timezone)
    return min(from_datetime(end), FOREVER)


def _moment_words(at: int, zone: tzinfo) -> str:
    return f"{to_datetime(at).astimezone(zone):%Y-%m-%d %H:%M:%S} ({zone_name(zone)})"


@cache
def _was_now(low: int, high: int) -> bool:
    """Whether any time from `low` to `high` has passed since this process started.

    A trigger that is given no date fills in the current time, and does not record that. This is how we tell.
    The first answer is kept, or a date in the near future would change its meaning once it had passed.
    """
    return low <= _now() and high >= _STARTED


def _read_from_clock(at: int) -> bool:
    # People write dates in whole seconds, so a recent one with a fraction was filled in from the clock.
    return at % SECOND != 0 and _was_now(at, at)


def _computed_from_clock(at: int) -> bool:
    """As in `now + timedelta(hours=1)`. It differs in each process, so it stays out of the fingerprint."""
    return at % SECOND != 0 and abs(at - _STARTED) < _YEAR


def _interval(trigger: IntervalTrigger) -> Recurrence:
    interval = to_span(trigger.interval, "The trigger's interval", zero=False)
    plain, start = from_interval(interval), from_datetime(trigger.start_date)
    if start % SECOND and (_read_from_clock(start - interval) or _read_from_clock(start)):
        return plain
    words = f"from {_moment_words(start, trigger.timezone)}"
    if not _computed_from_clock(start):
        return _narrowed(plain, ["from", start], words, rule.every(interval, start))

    def series(after: int, anchor: int) -> int:
        # Only the first tick waits for the start, or each restart would put the schedule off again.
        return rule.every(interval, start if after <= anchor else start % interval)(after, anchor)

    return replace(_narrowed(plain, ["from", None], words, series), tolerance=interval // 2)


def _date(trigger: DateTrigger) -> Recurrence:
    at = from_datetime(trigger.run_date)
    if _read_from_clock(at):
        return Recurrence(fingerprint(["date", None]), "Once, when first declared", rule.once(None))
    words = f"Once, at {_moment_words(at, trigger.run_date.tzinfo)}"
    if _computed_from_clock(at):
        return Recurrence(fingerprint(["date", "computed"]), words, rule.once(at), tolerance=LONGEST_SPAN)
    return Recurrence(fingerprint(["date", at]), words, rule.once(at))


class DatedCalendarTrigger(CalendarIntervalTrigger):  # type: ignore[misc]
    """Its start date counts as given, even if that is today."""


def _starts_today(trigger: CalendarIntervalTrigger) -> bool:
    if isinstance(trigger, DatedCalendarTrigger):
        return False
    day = (datetime.min.time(), datetime.max.time())
    return _was_now(
        *(from_datetime(datetime.combine(trigger.start_date, at, trigger.timezone)) for at in day)
    )


def _calendar(trigger: CalendarIntervalTrigger) -> Recurrence:
    counts = {unit: getattr(trigger, f"{unit}s") for unit in ("year", "month", "week", "day")}
    if min(counts.values()) < 0:
        raise InvalidInput("The trigger's interval must be positive.")
    hour, minute, second = trigger.__getstate__()["time"]
    zone, clock = trigger.timezone, f"{hour:02}:{minute:02}:{second:02}"
    start = None if _starts_today(trigger) else trigger.start_date
    step = None if trigger.years or trigger.months else timedelta(days=trigger.days, weeks=trigger.weeks)

    def series(after: int, anchor: int) -> int:
        first = start or to_datetime(anchor).astimezone(zone).date()
        if step:  # APScheduler walks there from the start date, one interval at a time
            first += max(0, (to_datetime(after).date() - first) // step - 1) * step
        in_utc = CalendarIntervalTrigger(
            **{f"{unit}s": count for unit, count in counts.items()},
            hour=hour,
            minute=minute,
            second=second,
            start_date=first,
            timezone=UTC,
        )
        return tick_in_zone(partial(_ask, in_utc), zone, after, fixed=True)

    words = f"{every_words(count_words(counts))} at {clock} ({zone_name(zone)})"
    if start:
        words += f", from {start}"
    return Recurrence(fingerprint(["calendar", counts, clock, zone_name(zone), start]), words, series)


def _cron(trigger: CronTrigger) -> Recurrence:
    bare = copy(trigger)
    bare.jitter = bare.start_date = None
    bare.timezone = UTC
    bare.end_date = to_datetime(LAST_TIME)  # or a search goes on to the year 9999
    fields, zone = {field.name: str(field) for field in trigger.fields}, zone_name(trigger.timezone)
    given = ", ".join(f"{field.name}={field}" for field in trigger.fields if not field.is_default)
    # Years that have passed are no error: an old declaration must not stop the app from starting.
    if fields["year"] == "*" and _ask(bare, 0) == FOREVER:
        raise InvalidInput(f"The CronTrigger can never fire: no date matches {given}.")
    key = fingerprint(["cron", fields, zone])
    fixed = is_fixed_time(fields["hour"], fields["minute"])
    found = Recurrence(
        key,
        f"When {given or 'second=*'} ({zone})",
        lambda after, _anchor: tick_in_zone(partial(_ask, bare), trigger.timezone, after, fixed=fixed),
    )
    if twin := _as_crontab(fields, trigger.timezone):
        found = replace(found, words=twin.words, cron=twin.cron)
    if trigger.start_date is None:
        return found
    start, series = from_datetime(trigger.start_date), found.ticks
    words = f"from {_moment_words(start, trigger.timezone)}"
    since = ["from", None if _computed_from_clock(start) else start]
    return _narrowed(found, since, words, lambda after, anchor: series(max(after, start - 1), anchor))


def _as_crontab(fields: dict[str, str], zone: tzinfo) -> Recurrence | None:
    """The crontab string that means the same, if there is one."""
    weekday = fields["day_of_week"]
    if (fields["year"], fields["week"], fields["second"]) != ("*", "*", "0") or "/" in weekday:
        return None
    if "*" not in (fields["day"], weekday):  # APScheduler wants both days to match, and cron either
        return None
    weekday = re.sub(r"\d", lambda digit: _DAYS[int(digit[0])], weekday)
    try:
        return from_crontab(crontab("{minute} {hour} {day} {month} ".format(**fields) + weekday, zone))
    except InvalidInput:
        return None


def _or(trigger: OrTrigger) -> Recurrence:
    return _combined("or", list(map(from_trigger, trigger.triggers)), rule.any_of)


def _and(trigger: AndTrigger) -> Recurrence:
    members = list(map(from_trigger, trigger.triggers))
    found = _combined("and", members, rule.all_of)
    now = _now() | 1  # like a real anchor, never a whole second
    if rule.agreement([member.ticks for member in members], now, now) is None and not _by_day(trigger):
        raise InvalidInput(
            "The AndTrigger can never fire: its members never agree on an instant. "
            "A member must not have jitter, and an IntervalTrigger needs a start_date."
        )
    return found


def _by_day(trigger: BaseTrigger) -> bool:
    """Whether the ticks depend on the day of the anchor, which is not known at declaration."""
    if isinstance(trigger, CalendarIntervalTrigger):
        return _starts_today(trigger)
    return any(map(_by_day, getattr(trigger, "triggers", ())))


def _combined(word: str, members: list[Recurrence], join: Callable[..., rule.Ticks]) -> Recurrence:
    if not members:
        raise InvalidInput(f"An {word.title()}Trigger needs at least one trigger.")
    if any(member.tolerance for member in members):
        raise InvalidInput(
            f"A member of an {word.title()}Trigger has a date that was computed from the clock, so it would "
            "differ in each process. Give a fixed date, in whole seconds."
        )
    return Recurrence(
        fingerprint([word, sorted(member.fingerprint for member in members)]),
        f" {word} ".join(f"[{member.words}]" for member in members),
        join([member.ticks for member in members]),
    )


def _custom(trigger: BaseTrigger) -> Recurrence:
    name = type(trigger).__qualname__
    state = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(trigger.__getstate__()))
    return Recurrence(
        fingerprint(["custom", name, state]),
        f"As {name} decides",
        lambda after, anchor: _ask(trigger, after, to_datetime(after) if after > anchor else None),
    )


def _ask(trigger: BaseTrigger, after: int, since: datetime | None = None) -> int:
    # Inside a repeated hour a trigger can answer with a time that has passed, so ask again further on.
    for now in range(after + 1, after + 180 * _MINUTE, _MINUTE):
        moment = trigger.get_next_fire_time(since, to_datetime(now))
        if moment is None:
            break
        if (tick := from_datetime(moment)) > after:
            return min(tick, FOREVER)
    return FOREVER


def describe(trigger: Any) -> list[Any]:
    """A trigger's stored form, which `build` reads."""
    if type(trigger) is CrontabTrigger:
        return trigger.describe()
    kind = next((kind for kind, known in _KINDS.items() if type(trigger) is known), None)
    if kind is None:
        raise InvalidInput(
            "A schedule that is made at run time takes a named zone, and a crontab string, an interval or "
            f"one of APScheduler's own triggers, not a {type(trigger).__name__}"
        )
    if kind == "date":
        return [kind, {"run_date": _stored_moment(trigger.run_date), "timezone": "UTC"}]
    if kind in ("and", "or"):
        return [kind, {"triggers": [describe(one) for one in trigger.triggers], "jitter": trigger.jitter}]
    details = {"timezone": stored_zone(trigger.timezone), "jitter": trigger.jitter}
    details |= {
        "start_date": _stored_moment(trigger.start_date),
        "end_date": _stored_moment(trigger.end_date),
    }
    if kind == "cron":
        details |= {field.name: str(field) for field in trigger.fields if not field.is_default}
    elif kind == "interval":
        details["seconds"] = trigger.interval.total_seconds()
    else:
        details |= {unit: getattr(trigger, unit) for unit in ("years", "months", "weeks", "days")}
        details |= dict(zip(("hour", "minute", "second"), trigger.__getstate__()["time"], strict=False))
    return [kind, details]


def build(kind: str, details: Any) -> Any:
    if kind == "crontab":
        return crontab(*details)
    if "triggers" in details:
        details["triggers"] = [build(*member) for member in details["triggers"]]
    if "timezone" in details:
        details["timezone"] = to_zone(details["timezone"], "timezone")
    return DatedCalendarTrigger(**details) if kind == "calendar" else _KINDS[kind](**details)


def _stored_moment(moment: Any) -> str | None:
    if isinstance(moment, datetime) and moment.microsecond:
        # A fraction of a second would mark it as a date that each process computes for itself.
        moment += timedelta(microseconds=1_000_000 - moment.microsecond)
    return None if moment is None else str(moment.isoformat())


_READERS: dict[object, Callable[[Any], Recurrence]] = {
    AndTrigger.get_next_fire_time: _and,
    CalendarIntervalTrigger.get_next_fire_time: _calendar,
    CrontabTrigger.get_next_fire_time: from_crontab,
    CronTrigger.get_next_fire_time: _cron,
    DateTrigger.get_next_fire_time: _date,
    IntervalTrigger.get_next_fire_time: _interval,
    OrTrigger.get_next_fire_time: _or,
}
