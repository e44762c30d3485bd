"""The `schedule` commands, and what `event` shares with them: fields, choosing by name, and running."""

import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any

import click

from pseudocron.admin import schedules
from pseudocron.admin.jobs import Job
from pseudocron.admin.schedules import Item, Kind, named_schedules, seconds
from pseudocron.cli.output import FAILED, INTERRUPTED, Listing, Problem, listing, note, say
from pseudocron.cli.running import supervised
from pseudocron.cli.target import find_runtime, has_code, target_options, with_runtime
from pseudocron.cli.values import filled, moment, seconds_in
from pseudocron.model.checks import nearest, to_datetime, to_span, to_time, to_zone
from pseudocron.model.errors import JobNotFound, StoreMissing, WrongState
from pseudocron.monitor.display import duration_words, mask, mask_text, plural, time_words
from pseudocron.recurrence import is_crontab, parse
from pseudocron.runner.runner import one_off
from pseudocron.runtime import Runtime

_LATE_AFTER = 60  # seconds
_RUNS_PER_BATCH = 25  # runs queued at a time, so that results come as they go, and a signal leaves few behind

_names = click.argument("names", nargs=-1, required=True, metavar="NAME...")

_TICK_FIELDS: dict[str, Callable[[tuple[datetime, datetime]], object]] = {
    "local": lambda tick: tick[0].isoformat(timespec="seconds"),
    "day": lambda tick: f"{tick[0]:%A}",
    "utc": lambda tick: tick[0].astimezone(UTC),
    "relative": lambda tick: time_words(tick[0].astimezone(UTC), tick[1]),
    "time": lambda tick: int(tick[0].timestamp()),
}


def _status(item: Item) -> str:
    if item.paused:
        return "paused"
    if has_code() and (item.orphaned or item.unhandled):
        return "orphaned" if item.orphaned else "unhandled"
    if item.next_at is None:
        return "ended"
    behind = (item.seen_at - item.next_at).total_seconds()
    return "late" if behind > _LATE_AFTER else "due" if behind >= 0 else "ok"


# WP-CLI's names, where it has the field.
FIELDS: dict[str, Callable[[Item], object]] = {
    "name": lambda one: one.name,
    "hook": lambda one: one.hook,
    "kind": lambda one: one.kind,
    "recurrence": lambda one: one.words,
    "schedule": lambda one: one.recurrence,
    "next_run_gmt": lambda one: one.next_at,
    "next_run_relative": lambda one: one.next_at and time_words(one.next_at, one.seen_at),
    "time": lambda one: one.next_at and int(one.next_at.timestamp()),
    "args": lambda one: mask(one.args),
    "status": _status,
    "last_run": lambda one: one.last and (one.last.finished_at or one.last.started_at),
    "last_state": lambda one: one.last and one.last.state,
    "last_error": lambda one: one.last and one.last.error and mask_text(one.last.error),
    "last_id": lambda one: one.last and one.last.id,
}


def is_due(item: Item) -> bool:
    """Its time has come, or a runner has made its run and not started it."""
    status = _status(item)
    return status in ("due", "late") or (status == "ok" and schedules.is_ready(item.last, item.seen_at))


def listed(runtime: Runtime, kinds: Collection[Kind], text: str = "", paused: bool = False) -> list[Item]:
    """An app that has no store yet still has its declared schedules."""
    try:
        return schedules.list_schedules(runtime, kinds=kinds, text=text, paused=paused, limit=None).items
    except StoreMissing as error:
        if not has_code():
            raise
        note(f"{error} yet, so these times count from now.")
        found = [] if paused else schedules.unstored(runtime, to_time(time.time(), "now"))
        return [one for one in found if text.casefold() in f"{one.name}\n{one.hook}".casefold()]


def missing(runtime: Runtime, name: str, kinds: Collection[Kind], known: Collection[str] = ()) -> WrongState:
    if "schedule" not in kinds and any(
        one.name == name
        for one in schedules.list_schedules(runtime, kinds=["schedule"], text=name, limit=None).items
    ):
        return WrongState(f"{name!r} is a declared schedule. Use `schedule pause` or `schedule delete`.")
    nouns = " or ".join(kind for kind in kinds if kind != "task schedule")
    return WrongState(f"There is no {nouns} {name!r}.{nearest(name, known)}")


def named(runtime: Runtime, names: Collection[str], kinds: Collection[Kind]) -> list[Item]:
    """Everything with one of these names or hooks. Raises if a name matches nothing."""
    items = schedules.list_schedules(runtime, kinds=kinds, limit=None).items
    known = {one.name for one in items} | {one.hook for one in items}
    for name in names:
        if name not in known:
            raise missing(runtime, name, kinds, known)
    wanted = set(names)
    return [one for one in items if not wanted or one.name in wanted or one.hook in wanted]


def run_here(runtime: Runtime, items: list[Item], *, by_name: bool) -> None:
    """Run each item once in this process, and nothing else.

    An item that cannot run is an error if it was chosen `by_name`, and is otherwise skipped.
    """
    results: list[bool] = []
    for start in range(0, len(items), _RUNS_PER_BATCH):
        queued = []
        for item in items[start : start + _RUNS_PER_BATCH]:
            try:
                if (status := _status(item)) in ("paused", "orphaned", "unhandled"):
                    raise WrongState(f"It is {status}")
                job = schedules.next_run(runtime, item.ref)
                queued.append((item, job, job.data.attempt_records))
            except WrongState as error:
                note(f"{'Error: cannot run' if by_name else 'Skipped'} {item.name}. {error}.")
                results += [False] * by_name
        runner = one_off(runtime.services, only=[job.record.key for _, job, _ in queued])
        if queued:
            with supervised(runtime, runner):
                runner.drain()
        results += [_report(item, job, noted) for item, job, noted in queued]
        if runner.stopping:
            raise Problem("Interrupted.", INTERRUPTED)
    if len(results) != 1:
        say(f"{sum(results):,} of {plural(len(results), 'run')} succeeded." if results else "Nothing to run.")
    if not all(results):
        raise SystemExit(FAILED)


def _report(item: Item, job: Job, noted: int) -> bool:
    """Say how a run went. True if it succeeded. `noted` is its `attempt_records` from before the run."""
    try:
        while job.refresh().state == "running":  # a live runner took it first
            time.sleep(0.05)
    except JobNotFound:
        say(f"Did not run {item.name}: it was unscheduled, or its last run is still going.")
        return False
    if job.state != "done" and job.data.attempt_records == noted:
        say(f"Did not run {item.name}: job {job.id} is {job.state}.")
        return False
    last = job.history[-1]
    took = duration_words((last.ended_at - (last.started_at or last.ended_at)).total_seconds())
    why = "" if job.state == "done" else f": {mask_text(last.error)} (job {job.id}, now {job.state})"
    say(f"Ran {item.name} in {took}{why or '.'}")
    return job.state == "done"


@click.group(params=target_options(hidden=True))
def schedule() -> None:
    """List, preview, run and pause declared schedules."""


@schedule.command("list")
@click.option("--due-now", is_flag=True, help="Only those that are due.")
@click.option("--paused", is_flag=True, help="Only those that are paused themselves, not by their task.")
@click.option("--search", type=filled, metavar="TEXT", help="Only those with this in their name or key.")
@listing(FIELDS, "name,recurrence,next_run_gmt,next_run_relative,last_run,last_state,status,last_error")
@with_runtime()
def list_(runtime: Runtime, due_now: bool, paused: bool, search: str | None, out: Listing[Item]) -> None:
    """List declared schedules and those made for tasks, soonest first."""
    items = listed(runtime, schedules.SCHEDULES, search or "", paused)
    out.print((one for one in items if is_due(one) or not due_now), "No schedules match.")
    if out.for_people and not (due_now or paused or search):
        note(f"Recurrences for events: {', '.join(named_schedules())}.")


def _interval(recurrence: dict[str, Any]) -> float:
    return seconds(to_span(recurrence["interval"], "interval"))


_RECURRENCE_FIELDS: dict[str, Callable[[dict[str, Any]], object]] = {
    "name": lambda one: one["name"],
    "display": lambda one: one.get("display"),
    "interval": _interval,
}


@schedule.command()
@listing(_RECURRENCE_FIELDS, "all")
@with_runtime()
def recurrences(runtime: Runtime, out: Listing[dict[str, Any]]) -> None:
    """List the named recurrences that events can use, as `wp cron schedule list` does."""
    found = [{**one, "name": name} for name, one in named_schedules().items()]
    out.print(sorted(found, key=_interval), "")


@schedule.command(params=target_options(hidden=True))
@click.argument("expression")
@click.option("--tz", metavar="ZONE", help="Such as Europe/Berlin. Default: the app's time zone, or UTC.")
@click.option("--count", "-n", type=click.IntRange(1, 10_000), default=5, show_default=True, metavar="N")
@click.option("--from", "start", default="now", metavar="TIME", help="Show the times after this one.")
@listing(_TICK_FIELDS, "day,local,relative")
def preview(
    expression: str, tz: str | None, count: int, start: str, out: Listing[tuple[datetime, datetime]]
) -> None:
    """Show the next times of a crontab string, a span such as 15m, or a name. Needs no app or store."""
    runtime = None if tz and is_crontab(expression) else find_runtime()
    zone = tz or (runtime.settings.timezone if runtime else "UTC")
    declared = schedules.declared_recurrence(runtime, expression) if runtime and not tz else None
    every = None if " " in expression.strip() else seconds_in(expression)
    rule = declared or parse(expression if every is None else every, zone, named_schedules())
    local, now = to_zone(rule.cron[1] if rule.cron else zone, "--tz"), time.time()
    anchor = at = to_time(moment(start, now, zone), "--from")
    ticks: list[tuple[datetime, datetime]] = []
    while len(ticks) < count and (tick := rule.next_after(at, anchor)):
        at = tick
        ticks.append((to_datetime(tick).astimezone(local), datetime.fromtimestamp(now, UTC)))
    if out.for_people:
        say(rule.words)
    out.print(ticks, "It never runs after that time.")


@schedule.command()
@_names
@with_runtime(creates=True, code=True)
def run(runtime: Runtime, names: tuple[str, ...]) -> None:
    """Run schedules here and now, without moving them."""
    run_here(runtime, named(runtime, names, schedules.SCHEDULES), by_name=True)


def _set_paused(runtime: Runtime, names: tuple[str, ...], paused: bool) -> None:
    held = False
    for item in named(runtime, names, schedules.SCHEDULES):
        if not schedules.set_paused(runtime, item.ref, paused):
            say(f"{'Already' if paused else 'Not'} paused: {item.name}.")
        elif item.held_by and not paused:
            why = schedules.still_held(runtime, item.held_by)
            note(f"Error: resumed {item.name}, but it cannot run. {why}.")
            held = True
        else:
            say(f"{'Paused' if paused else 'Resumed'} {item.name}.")
    if held:
        raise SystemExit(FAILED)


@schedule.command()
@_names
@with_runtime(creates=True)
def pause(runtime: Runtime, names: tuple[str, ...]) -> None:
    """Let the ticks of these schedules pass."""
    _set_paused(runtime, names, True)


@schedule.command()
@_names
@with_runtime()
def resume(runtime: Runtime, names: tuple[str, ...]) -> None:
    """Undo a pause."""
    _set_paused(runtime, names, False)


@schedule.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--orphaned", is_flag=True, help="All that this app does not declare.")
@with_runtime(code=True)
def delete(runtime: Runtime, names: tuple[str, ...], orphaned: bool) -> None:
    """Forget schedules that the code no longer declares, or that were made for a task."""
    if bool(names) == orphaned:
        raise click.UsageError("Give either names or --orphaned.")
    items = [one for one in named(runtime, names, schedules.SCHEDULES) if names or one.orphaned]
    for item in items:
        schedules.delete(runtime, item.ref)
        say(f"Deleted {item.name}.")
    if not items:
        say("No schedule is orphaned.")
