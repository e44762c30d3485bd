"""Declared schedules and events as one list, and what an operator can do to them."""

import re
from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pseudocron import migration
from pseudocron.admin.operations import Pause, pause, resume
from pseudocron.args.values import decode
from pseudocron.jobs import search
from pseudocron.jobs.job import Job
from pseudocron.jobs.snapshot import Snapshot, describe
from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.checks import to_datetime, to_zone
from pseudocron.model.errors import InvalidInput, WrongState
from pseudocron.model.job import TASK_PREFIX, job_id
from pseudocron.model.record import FOREVER, SECOND, Record, digest
from pseudocron.recurrence import Recurrence
from pseudocron.runtime import Runtime
from pseudocron.schedules import operations, schedule
from pseudocron.schedules.declared import as_declared
from pseudocron.schedules.declared import named_schedules as named_schedules
from pseudocron.schedules.events import seconds as seconds
from pseudocron.schedules.schedule import DECLARED, Schedule, ScheduleData, read_schedule
from pseudocron.site.registry import registry
from pseudocron.stores.protocol import Position as Position

Kind = Literal["schedule", "task schedule", "event"]
SCHEDULES: tuple[Kind, ...] = ("schedule", "task schedule")
SEARCHED = 10_000  # tasks' schedules that one page of a search reads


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
    paused: bool  # in either of the next two ways
    paused_itself: bool  # for an event, which has no pause of its own, that of its hook
    held_by: Pause | None  # a pause that holds other work back too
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


class _Query(NamedTuple):
    text: str
    paused: bool  # only those that are paused themselves
    end: int | None  # how many of the first matches are needed

    @property
    def needle(self) -> str:
        return self.text.casefold()


_Found = tuple[list[Schedule], int]  # the first matches, and how many there are


def list_schedules(
    runtime: Runtime,
    *,
    kinds: Collection[Kind] = (*SCHEDULES, "event"),
    text: str = "",
    paused: bool = False,
    limit: int | None = 100,
    offset: int = 0,
) -> Page:
    """Soonest first, after any whose key is `text`. That is looked for in names, keys and hooks, in any case.

    With `paused`, only those that are paused themselves, and not by their task or queue.
    """
    query = _Query(text, paused, None if limit is None else offset + limit)
    found = [_declared(runtime, query)] if "schedule" in kinds else []
    found += [_events(runtime, query)] if "event" in kinds else []
    found += [_of_tasks(runtime, query, None, None)[0]] if "task schedule" in kinds else []
    return _page(runtime, query, found, offset)


def search_schedules(
    runtime: Runtime, text: str, paused: bool, limit: int, offset: int, after: Position | None
) -> tuple[Page, Position | None]:
    """`list_schedules` at a bounded cost, and the `after` for the matches among the next `SEARCHED`."""
    query = _Query(text, paused, offset + limit)
    of_tasks, onward = _of_tasks(runtime, query, SEARCHED, after)
    others = [] if after else [_declared(runtime, query), _events(runtime, query)]
    return _page(runtime, query, [*others, of_tasks], offset), onward


def _page(runtime: Runtime, query: _Query, found: list[_Found], offset: int) -> Page:
    every = [one for first, _ in found for one in first]
    shown = sorted(every, key=lambda one: (not _is_named(one.data, query), one.at))[offset : query.end]
    snapshot = Snapshot(runtime)
    jobs = search.get_jobs(runtime, [job_id(one.data.previous) for one in shown if one.data.previous])
    items = [
        _item(runtime, one, snapshot.now, jobs.get(job_id(one.data.previous)), snapshot.paused)
        for one in shown
    ]
    return Page(items, sum(count for _, count in found))


def _is_named(data: ScheduleData, query: _Query) -> bool:
    """Whether the text is the whole key or name of this task's schedule."""
    return bool(data.key) and query.needle in (data.key.casefold(), _name_for_task(data))


def _name_for_task(data: ScheduleData) -> str:
    return schedule.name_for_task(data.hook, data.key).casefold()


def _declared(runtime: Runtime, query: _Query) -> _Found:
    if query.end and not (query.text or query.paused):
        return operations.first_declared(runtime.schedules, query.end)
    needle = query.needle
    every = paused_schedules(runtime) if query.paused else operations.list_declared(runtime.schedules)
    found = [one for one in every if needle in f"{one.name}\n{one.data.hook}".casefold()]
    return found[: query.end], len(found)


def _events(runtime: Runtime, query: _Query) -> _Found:
    migration.move_events(runtime)
    hooks = {lane: describe(lane).hook for lane in runtime.store.lanes(lanes.EVENTS)}
    names = [lane for lane, hook in hooks.items() if query.needle in hook.casefold()]
    if query.paused:
        snapshot = Snapshot(runtime)
        names = [lane for lane in names if snapshot.is_task_paused(hooks[lane])]
    return _in_lanes(runtime, names, query.end)


def _of_tasks(
    runtime: Runtime, query: _Query, most: int | None, after: Position | None
) -> tuple[_Found, Position | None]:
    """Only a task's name and a key as it was given have an index. Any other search reads `most` schedules."""
    hooks = {lane: describe(lane).hook for lane in runtime.store.lanes(lanes.TASK_SCHEDULES)}
    if not (query.text or query.paused):
        return _in_lanes(runtime, list(hooks), query.end), None
    needle = query.needle.removeprefix(TASK_PREFIX)

    def wanted(data: ScheduleData) -> bool:
        return (data.paused or not query.paused) and needle in _name_for_task(data)

    def by_key(keys: list[tuple[str, str]]) -> list[Record]:
        return [one for one in operations.get_for_tasks(runtime, keys) if wanted(read_schedule(one.body))]

    starts = {hook: schedule.name_for_task(hook, "") for hook in hooks.values()}
    keys = [
        (hook, query.text[len(start) :]) for hook, start in starts.items() if query.text.startswith(start)
    ]
    if whole_name := by_key(keys):
        return ([Schedule.of(record) for record in whole_name], len(whole_name)), None
    # All the schedules of a task match its name, so they need not be read.
    whole = [lane for lane, hook in hooks.items() if needle in starts[hook].casefold() and not query.paused]
    others = [lane for lane in hooks if lane not in whole]
    records, onward = operations.search_for_tasks(runtime, others, wanted, most, after)
    first, count = _in_lanes(runtime, [] if after else whole, query.end)
    # A key that is typed as it was given is on the first page, however many schedules come before it.
    keyed = by_key([(hook, key) for hook in starts for key in {query.text, query.text.lower()}])
    known = {record.key for record in keyed}
    records = ([] if after else keyed) + [record for record in records if record.key not in known]
    records.sort(key=lambda record: (not _is_named(read_schedule(record.body), query), record.at))
    found = [*map(Schedule.of, records[: query.end]), *(one for one in first if one.key not in known)]
    return (found, count + sum(record.lane not in whole for record in records)), onward


def _in_lanes(runtime: Runtime, names: list[str], end: int | None) -> _Found:
    found = operations.list_events(runtime, names, end)
    return found, len(found) if end is None or len(found) < end else runtime.store.count(names, 2**31)


def unstored(runtime: Runtime, now: int) -> list[Item]:
    """The declared schedules as they would be in a store made now. Does not use the store."""
    definitions = runtime.schedules.definitions
    found = [as_declared(name, None, definition, now) for name, definition in definitions.items()]
    return [_item(runtime, one, now, None, ()) for one in sorted(found, key=lambda one: one.at)]


def _pauses_over(hook: str, pauses: Collection[tuple[str, str]]) -> list[Pause]:
    subjects = Pause.of("hook", hook), Pause("queue", registry.policy(hook).queue)
    paused = {Pause.of(*one) for one in pauses}
    return [subject for subject in subjects if subject in paused]


def _item(
    runtime: Runtime, one: Schedule, now: int, last: Job | None, pauses: Collection[tuple[str, str]]
) -> Item:
    data, wider = one.data, _pauses_over(one.data.hook, pauses)
    paused, itself = data.paused or bool(wider), data.paused
    if not (one.declared or data.rule) and wider and wider[0].kind == "hook":
        itself, wider = True, wider[1:]
    orphaned = one.declared and runtime.schedules.is_orphan(one.name)
    return Item(
        ref=one.key,
        kind="schedule" if one.declared else "task schedule" if data.rule else "event",
        name=one.name,
        hook=registry.own_hook(data.hook),
        args=[] if one.declared else decode(one.payload),
        words=data.words,
        recurrence=data.recurrence or None,
        next_at=to_datetime(one.at) if one.at < FOREVER else None,
        late=0.0 if paused or orphaned else max(now - one.at, 0) / SECOND,
        last=last,
        unhandled=data.hook not in registry.handlers and not orphaned and not runtime.settings.produce_only,
        orphaned=orphaned,
        paused=paused,
        paused_itself=itself,
        held_by=wider[0] if wider else None,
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
    snapshot = Snapshot(runtime)
    return _item(runtime, found, snapshot.now, None, snapshot.paused)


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

    Resuming lifts no pause that may be meant for other jobs, and raises if there is only such a pause.
    """
    hook = operations.with_schedule(runtime.schedules, ref, lambda _, found: found.data.hook)
    if ref.startswith((DECLARED, schedule.FOR_TASK)):
        changed = operations.set_paused(runtime.schedules, ref, paused)
    elif paused:
        changed = pause(runtime, "hook", hook)
    else:
        changed = resume(runtime, "hook", hook, pause_version)
    if not (paused or changed) and (holding := _pauses_over(hook, Snapshot(runtime).paused)):
        raise WrongState(still_held(runtime, holding[0]))
    return changed


def still_held(runtime: Runtime, by: Pause) -> str:
    """What to say on resuming a schedule that this pause holds back."""
    kind = "task" if by.kind == "hook" and TASK_PREFIX + by.name in registry.handlers else by.kind
    return (
        f"The {kind} {by.name!r} is paused, which still holds its runs back. Lift that pause with "
        f"`{runtime.command} resume` or on the dashboard's overview"
    )


def delete(runtime: Runtime, ref: str) -> None:
    operations.delete(runtime.schedules, ref)
