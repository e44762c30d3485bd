"""The `event` commands, which follow WP-CLI's `wp cron event`."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import click

from pseudocron.admin import operations, schedules
from pseudocron.admin.schedules import Item, Kind, named_schedules
from pseudocron.args.values import fingerprint
from pseudocron.cli.output import Listing, as_text, listing, progress, say
from pseudocron.cli.schedules import FIELDS, is_due, listed, missing, named, run_here
from pseudocron.cli.target import target_options, with_runtime
from pseudocron.cli.values import json_list, moment_at, names_in
from pseudocron.model.checks import to_datetime, to_time
from pseudocron.model.errors import WrongState
from pseudocron.monitor.display import plural, time_words
from pseudocron.runtime import Runtime
from pseudocron.wordpress import events

_due_now = click.option("--due-now", is_flag=True, help="Only those that are due.")


@click.group(params=target_options(hidden=True))
def event() -> None:
    """List, schedule, run and delete events."""


@event.command("list")
@click.option("--hook", help="Only this hook.")
@_due_now
@listing(FIELDS, "hook,next_run_gmt,next_run_relative,recurrence,args,status")
@with_runtime()
def list_(runtime: Runtime, hook: str | None, due_now: bool, out: Listing[Item]) -> None:
    """List everything that will fire, declared schedules too, soonest first."""
    items = listed(runtime, ["event", "schedule"], hook or "")
    chosen = (one for one in items if hook in (None, one.hook) and (is_due(one) or not due_now))
    out.print(chosen, "No events match.")


@event.command()
@click.argument("hook")
@click.argument("when", default="now")
@click.argument("recurrence", required=False)
@click.option("--args", type=json_list, default="[]", metavar="JSON", help="A list; one item per parameter.")
@with_runtime(creates=True)
def schedule(runtime: Runtime, hook: str, when: str, recurrence: str | None, args: Any) -> None:
    """Fire HOOK at WHEN: once, or from then on at a RECURRENCE such as hourly.

    WHEN is now, +15m, an ISO time in the site's time zone, or Unix seconds.
    """
    if recurrence is None and when in named_schedules():
        raise click.UsageError(f"The first time comes before the recurrence, as in: now {when}")
    at = moment_at(runtime, when)
    if recurrence is None and not events.schedule_single_event(runtime, at, hook, args):
        raise WrongState(f"An event for {hook!r} with these args is already due within ten minutes of that")
    if recurrence is not None and not events.schedule_event(runtime, at, recurrence, hook, args):
        raise WrongState(f"An event for {hook!r} with these args already recurs {recurrence}")
    first = to_datetime(to_time(at, "when"))
    then = f", then {recurrence}" if recurrence else ""
    say(f"Scheduled {hook} for {as_text(first)} ({time_words(first, operations.now(runtime))}){then}.")


def _choice(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--args", type=json_list, metavar="JSON", help="Only those with this list of args."),
        click.option("--exclude", multiple=True, metavar="A,B", help="Leave out these hooks."),
        click.option("--all", "everything", is_flag=True, help="Every hook."),
        _due_now,
        click.argument("hooks", nargs=-1, metavar="[HOOK]..."),
    ):
        function = option(function)
    return function


def _choose(
    runtime: Runtime,
    kinds: Collection[Kind],
    hooks: tuple[str, ...],
    due_now: bool,
    everything: bool,
    exclude: tuple[str, ...],
    args: Any,
) -> list[Item]:
    if (everything and (hooks or due_now)) or not (everything or hooks or due_now):
        raise click.UsageError("Give hooks or --due-now, or else --all.")
    excluded, wanted = set(names_in(exclude)), args is not None and fingerprint(args)
    items = [one for one in named(runtime, hooks, kinds) if not wanted or fingerprint(one.args) == wanted]
    if wanted and not items:
        raise WrongState("No event has these args")
    return [one for one in items if not excluded & {one.hook, one.name} and (is_due(one) or not due_now)]


@event.command()
@_choice
@with_runtime(creates=True, code=True)
def run(runtime: Runtime, **choice: Any) -> None:
    """Run these events and schedules here and now, and nothing else.

    One that is due moves on to its next time. One that is not keeps its time, but a single event is used up.
    """
    run_here(runtime, _choose(runtime, ("event", "schedule"), **choice), by_name=bool(choice["hooks"]))


@event.command()
@_choice
@with_runtime()
def delete(runtime: Runtime, **choice: Any) -> None:
    """Delete events, with all their later runs. Declared schedules stay."""
    items, deleted = _choose(runtime, ["event"], **choice), 0
    with progress("Deleting", len(items)) as advance:
        for item in items:
            with suppress(WrongState):  # it has run in the meantime
                schedules.delete(runtime, item.ref)
                deleted += 1
            advance(1)
    say(f"Deleted {plural(deleted, 'event')}.")


@event.command()
@click.argument("hook")
@with_runtime()
def unschedule(runtime: Runtime, hook: str) -> None:
    """Delete every event of HOOK, whatever its args."""
    if not (count := events.unschedule_hook(runtime, hook)):
        raise missing(runtime, hook, ["event"])
    say(f"Unscheduled {plural(count, 'event')} of {hook}.")
