"""WP-Cron's functions, under their own names less the `wp_`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pseudocron import migration
from pseudocron.args.values import encode
from pseudocron.jobs.options import warn_unhandled
from pseudocron.model.checks import Time, check_name, nearest, to_span, to_time
from pseudocron.model.errors import InvalidInput
from pseudocron.runtime import Runtime
from pseudocron.schedules import events, schedule
from pseudocron.schedules.declared import named_schedules
from pseudocron.schedules.events import Event, Events
from pseudocron.site.registry import HOOK_LIMIT, registry

Args = Sequence[object]
Result = TypeVar("Result")


def _listed(args: Args) -> Args:
    if not isinstance(args, list | tuple):
        raise InvalidInput(f"An event's args must be a list or tuple, not {type(args).__name__}")
    return args


def identify(hook: str, args: Args) -> tuple[str, str]:
    _listed(args)
    hook = check_name(hook, "hook", HOOK_LIMIT)
    try:
        return hook, encode(registry.dump_args(hook, args))
    except InvalidInput:
        return hook, encode(args)  # an event that no longer fits its handler can still be found and removed


def _interval(recurrence: str, stored: int = 0) -> int:
    named = named_schedules()
    if check_name(recurrence, "recurrence") in named:
        return to_span(named[recurrence]["interval"], "interval")
    if not stored:
        raise InvalidInput(
            f"recurrence: there is no schedule named {recurrence!r}.{nearest(recurrence, named)} "
            f"Use one of {', '.join(named)}, or add it with the cron_schedules filter. "
            "A crontab string needs @recurring"
        )
    return stored


def _with_events(runtime: Runtime, hook: str, args: Args, work: Callable[[Events], Result]) -> Result:
    hook, payload = identify(hook, args)
    migration.move_events(runtime)
    return events.with_events(runtime, hook, payload, work)


def _add(runtime: Runtime, hook: str, args: Args, work: Callable[[Events], bool]) -> bool:
    hook = check_name(hook, "hook", HOOK_LIMIT)
    payload = encode(registry.dump_args(hook, _listed(args)))
    runtime.services.migration.move_events_seldom()
    added = events.with_events(runtime, hook, payload, work)
    if added and hook not in registry.handlers:
        warn_unhandled(runtime, hook, strict=False)
    return added


def schedule_single_event(runtime: Runtime, when: Time, hook: str, args: Args = ()) -> bool:
    """Fire a hook once at `when` (Unix seconds or an aware datetime), with `args` as its parameters.

    False if an event with the same hook and args is due within ten minutes of that.
    """
    at = to_time(when, "when")

    def work(found: Events) -> bool:
        found.prepare_to_add(at)
        if found.has_near(at):
            return False
        found.add(at)
        return True

    return _add(runtime, hook, args, work)


def schedule_event(runtime: Runtime, when: Time, recurrence: str, hook: str, args: Args = ()) -> bool:
    """Fire a hook at `when` (Unix seconds or an aware datetime), and then at each `recurrence`.

    `recurrence` is a name from `get_schedules`, such as "hourly"; any other raises `InvalidInput`. False if
    this hook and these args have that recurrence already.
    """
    at, interval = to_time(when, "when"), _interval(recurrence)

    def work(found: Events) -> bool:
        found.prepare_to_add(at, recurrence)
        if found.recurring(recurrence):
            return False
        found.delete(found.at(at))  # as in WordPress
        found.add(at, recurrence, interval)
        return True

    return _add(runtime, hook, args, work)


def reschedule_event(runtime: Runtime, when: Time, recurrence: str, hook: str, args: Args = ()) -> bool:
    """Move a recurring event, last due at `when`, to its next time. Runners do this by themselves."""
    at = to_time(when, "when")
    check_name(recurrence, "recurrence")

    def work(found: Events) -> bool:
        found.prepare_to_add(at, recurrence)
        old = [one for one in (found.recurring(recurrence), *found.at(at)) if one and one.recurrence]
        interval = _interval(recurrence, old[0].data.interval if old else 0)
        following = events.following(at, interval, found.change.now)
        for event in old + found.at(following):
            schedule.remove(found.change, event)
        found.add(following, recurrence, interval, replaces=old)
        return True

    return _add(runtime, hook, args, work)


def unschedule_event(runtime: Runtime, when: Time, hook: str, args: Args = ()) -> bool:
    """Remove the event at this time, and with it all its later runs. False if there is none."""
    at = to_time(when, "when")
    return _with_events(runtime, hook, args, lambda found: found.delete(found.at(at))) > 0


def clear_scheduled_hook(runtime: Runtime, hook: str, args: Args = ()) -> int:
    """Remove every event with this hook and these args, and return how many.

    Leaving `args` out means events with no args. For any args, use `unschedule_hook`.
    """
    return _with_events(runtime, hook, args, lambda found: found.delete(found.between()))


def unschedule_hook(runtime: Runtime, hook: str) -> int:
    """Remove every event with this hook, whatever its args, and return how many."""
    hook = check_name(hook, "hook", HOOK_LIMIT)
    migration.move_events(runtime)
    return events.delete_hook(runtime, hook)


def get_scheduled_event(
    runtime: Runtime, hook: str, args: Args = (), when: Time | None = None
) -> Event | None:
    """The event with this hook and these args at `when`, by default the earliest. None if there is none."""
    at = None if when is None else to_time(when, "when")
    hook, payload = identify(hook, args)
    migration.move_events(runtime)
    found = events.read_events(
        runtime, hook, payload, lambda one: one.between(limit=1) if at is None else one.at(at)
    )
    return events.view(found[0]) if found else None


def next_scheduled(runtime: Runtime, hook: str, args: Args = ()) -> float | None:
    """When the earliest event with this hook and these args is due, in Unix seconds. Or None."""
    event = get_scheduled_event(runtime, hook, args)
    return event.timestamp if event else None


def get_schedule(runtime: Runtime, hook: str, args: Args = ()) -> str | None:
    """The name of the earliest event's schedule. None if it is a single event, or there is none."""
    event = get_scheduled_event(runtime, hook, args)
    return event.schedule if event else None


def get_schedules() -> dict[str, dict[str, Any]]:
    """The named recurrences, as `{name: {"interval": seconds, "display": text}}`.

    The `cron_schedules` filter adds to them.
    """
    return named_schedules()
