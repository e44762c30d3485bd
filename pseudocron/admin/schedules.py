"""Declared schedules and events as one list, and what an operator can do to them."""

import re
from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pseudocron import migration
from pseudocron.admin.operations import pause, resume
from pseudocron.args.values import decode
from pseudocron.jobs import search
from pseudocron.jobs.job import Job
from pseudocron.jobs.snapshot import Snapshot, describe
from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.checks import to_datetime, to_zone
from pseudocron.model.errors import InvalidInput, WrongState
from pseudocron.model.job import TASK_PREFIX, job_id
from pseudocron.model.record import FOREVER, SECOND, digest
from pseudocron.recurrence import Recurrence
from pseudocron.runtime import Runtime
from pseudocron.schedules import operations, schedule
from pseudocron.schedules.declared import as_declared
from pseudocron.schedules.declared import named_schedules as named_schedules
from pseudocron.schedules.events import seconds as seconds
from pseudocron.schedules.schedule import DECLARED, Schedule
from pseudocron.site.registry import registry

Kind = Literal["schedule", "task schedule", "event"]
SCHEDULES: tuple[Kind, ...] = ("schedule", "task schedule")


class Item(NamedTuple):
    ref: str  # names it to `run_now`, `set_paused` and `delete`; stays the same from tick to tick
    kind: Kind
    name: str
    hook: str
    args: Any
    words: str  # such as "Every 2 hours" or "Once"
    recurrence: str | None  # a recurring event's named schedule
    next_at: datetime | None
    late: float  # seconds past `next_at`; 0 if it is not due, or is paused or orphaned
    last: Job | None  # its latest run, unless pruned
    unhandled: bool  # this process has no handler for it, and is meant to run jobs
    orphaned: bool  # a schedule that the app no longer declares
    paused: bool
    seen_at: datetime  # when this was read
    version: str  # for `check` and `run_now`

    @property
    def next_in_own_zone(self) -> datetime | None:
        """`next_at` in the schedule's zone, or None. Read from `words`, since we may lack the declaration."""
        named = re.search(r"\(([\w/+-]+)\)", self.words)
        try:
            return self.next_at.astimezone(to_zone(named[1], "tz")) if named and self.next_at else None
        except InvalidInput:
            return None


class Page(NamedTuple):
    items: list[Item]
    total: int  # before `limit` and `offset`


def list_schedules(
    runtime: Runtime,
    *,
    kinds: Collection[Kind] = (*SCHEDULES, "event"),
    text: str = "",
    limit: int | None = 100,
    offset: int = 0,
) -> Page:
    """Soonest first. `text` is looked for in names and hooks."""
    needle, end = text.lower(), None if limit is None else offset + limit
    declared, total = _declared(runtime, needle, end) if "schedule" in kinds else ([], 0)
    events, count = _events(runtime, needle, end) if "event" in kinds else ([], 0)
    of_tasks, more = _of_tasks(runtime, text, end) if "task schedule" in kinds else ([], 0)
    found = sorted(declared + events + of_tasks, key=lambda one: one.at)[offset:end]
    snapshot = Snapshot(runtime)
    jobs = search.get_jobs(runtime, [job_id(one.data.previous) for one in found if one.data.previous])
    items = []
    for one in found:
        held = snapshot.is_paused(one.data.hook, registry.policy(one.data.hook).queue)
        items.append(_item(runtime, one, snapshot.now, jobs.get(job_id(one.data.previous)), held))
    return Page(items, total + count + more)


def _declared(runtime: Runtime, needle: str, end: int | None) -> tuple[list[Schedule], int]:
    if end and not needle:
        return operations.first_declared(runtime.schedules, end)
    every = operations.list_declared(runtime.schedules)
    found = [one for one in every if needle in f"{one.name}\n{one.data.hook}".lower()]
    return found[:end], len(found)


def _events(runtime: Runtime, needle: str, end: int | None) -> tuple[list[Schedule], int]:
    """The first `end` that match, and how many do."""
    migration.move_events(runtime)
    return _in_lanes(runtime, lanes.EVENTS, needle, end)


def _of_tasks(runtime: Runtime, text: str, end: int | None) -> tuple[list[Schedule], int]:
    """Found by the task's name, or by the whole name of one, which is task:key."""
    for lane in runtime.store.lanes(lanes.TASK_SCHEDULES):
        hook = describe(lane).hook
        if text.startswith(start := hook.removeprefix(TASK_PREFIX) + ":"):
            key = schedule.FOR_TASK + digest(hook, text.removeprefix(start))
            if record := runtime.store.get([key]).get(key):
                return [Schedule.of(record)], 1
    return _in_lanes(runtime, lanes.TASK_SCHEDULES, text.lower(), end)


def _in_lanes(runtime: Runtime, prefix: str, needle: str, end: int | None) -> tuple[list[Schedule], int]:
    names = [lane for lane in runtime.store.lanes(prefix) if needle in describe(lane).hook.lower()]
    found = operations.list_events(runtime, names, end)
    return found, len(found) if end is None or len(found) < end else runtime.store.count(names, 2**31)


def unstored(runtime: Runtime, now: int) -> list[Item]:
    """The declared schedules as they would be in a store made now. Does not use the store."""
    definitions = runtime.schedules.definitions
    found = [as_declared(name, None, definition, now) for name, definition in definitions.items()]
    return [_item(runtime, one, now, None, False) for one in sorted(found, key=lambda one: one.at)]


def _item(runtime: Runtime, one: Schedule, now: int, last: Job | None, held: bool) -> Item:
    data, paused = one.data, held or one.data.paused
    orphaned = one.declared and runtime.schedules.is_orphan(one.name)
    return Item(
        ref=one.key,
        kind="schedule" if one.declared else "task schedule" if data.rule else "event",
        name=one.name,
        hook=data.hook,
        args=[] if one.declared else decode(one.payload),
        words=data.words,
        recurrence=data.recurrence or None,
        next_at=to_datetime(one.at) if one.at < FOREVER else None,
        late=0.0 if paused or orphaned else max(now - one.at, 0) / SECOND,
        last=last,
        unhandled=data.hook not in registry.handlers and not orphaned and not runtime.settings.produce_only,
        orphaned=orphaned,
        paused=paused,
        seen_at=to_datetime(now),
        version=_version(one),
    )


def _version(one: Schedule) -> str:
    """A digest of its definition, a dash, and the id of its last run."""
    single_time = 0 if one.declared or one.recurrence else one.at
    definition = digest(one.data.hook, one.data.words, one.payload, str(single_time))[:12]
    return f"{definition}-{job_id(one.data.previous)}"


def _check_definition(found: Schedule, version: str) -> None:
    if version.partition("-")[0] != _version(found).partition("-")[0]:
        raise WrongState(f"{found.name} has changed since you looked. It is now: {found.data.words}")


def check(runtime: Runtime, ref: str, version: str) -> Item:
    """A schedule or event as it is now. Raises if its definition has changed since `version`."""
    found = operations.with_schedule(runtime.schedules, ref, lambda _, found: found)
    _check_definition(found, version)
    snapshot, hook = Snapshot(runtime), found.data.hook
    return _item(runtime, found, snapshot.now, None, snapshot.is_paused(hook, registry.policy(hook).queue))


def run_now(runtime: Runtime, ref: str, version: str | None = None) -> Job:
    """Queue one run now, unless it has run since `version`. A single event is used up."""
    if version is None:
        return Job(runtime, operations.run_now(runtime.schedules, ref))

    def work(change: Change, found: Schedule) -> Job:
        _check_definition(found, version)
        if version != _version(found):
            raise WrongState(f"A run of {found.name} was queued since you looked, so no other was added")
        if found.declared and not found.recurrence:
            raise WrongState(f"The schedule {found.name!r} is not declared in this app")
        return Job(runtime, schedule.run_now(change, found))

    return operations.with_schedule(runtime.schedules, ref, work)


def declared_recurrence(runtime: Runtime, name: str) -> Recurrence | None:
    definition = runtime.schedules.definitions.get(name)
    return definition.recurrence if definition else None


def is_ready(job: Job | None, now: datetime) -> bool:
    return job is not None and job.state == "waiting" and job.run_at <= now


def next_run(runtime: Runtime, ref: str) -> Job:
    """A job that can start now. If a run is due anyway, it is that one, so that it does not run twice."""
    return Job(runtime, operations.run_now(runtime.schedules, ref, use_tick=True))


def paused_schedules(runtime: Runtime) -> list[Schedule]:
    return [one for one in operations.list_declared(runtime.schedules) if one.data.paused]


def resume_schedules(runtime: Runtime, name: str | None) -> list[str]:
    """Resume the paused schedule of this name, or all of them. Returns their names."""
    found = [one for one in paused_schedules(runtime) if name in (None, one.name)]
    return [one.name for one in found if operations.set_paused(runtime.schedules, one.key, False)]


def set_paused(runtime: Runtime, ref: str, paused: bool, pause_version: str | None = None) -> bool:
    """False if it was that way already. An event is paused by its hook, so with all others of that hook.

    Resuming lifts no pause that may be meant for other jobs, and raises if such a pause still holds.
    """
    hook = operations.with_schedule(runtime.schedules, ref, lambda _, found: found.data.hook)
    if ref.startswith((DECLARED, schedule.FOR_TASK)):
        changed = operations.set_paused(runtime.schedules, ref, paused)
    elif paused:
        changed = pause(runtime, "hook", hook)
    else:
        changed = resume(runtime, "hook", hook, pause_version)
    wider = {("hook", hook.removeprefix(TASK_PREFIX)), ("queue", registry.policy(hook).queue)}
    if not paused and (holding := wider & Snapshot(runtime).paused):
        kind, name = min(holding)
        raise WrongState(
            f"The {kind} {name!r} is paused, which still holds its runs back. Lift that pause with "
            "`pseudocron resume` or on the dashboard's overview"
        )
    return changed


def delete(runtime: Runtime, ref: str) -> None:
    operations.delete(runtime.schedules, ref)
