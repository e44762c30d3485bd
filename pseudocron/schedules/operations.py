"""Schedules and events as an operator lists and changes them, and the schedules that a task is given."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

from pseudocron.jobs.changes import change_for_app, change_jobs
from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.checks import nearest
from pseudocron.model.errors import InvalidInput, WrongState
from pseudocron.model.record import FOREVER, Record
from pseudocron.recurrence.parsing import from_text
from pseudocron.schedules import schedule
from pseudocron.schedules.declared import DeclaredSchedules, as_declared
from pseudocron.schedules.schedule import DECLARED, Schedule, ScheduleData, read_schedule
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.stores.protocol import Position
from pseudocron.stores.transaction import each_record

Result = TypeVar("Result")


def list_declared(declared: DeclaredSchedules) -> list[Schedule]:
    """Stored and declared schedules, soonest first, by this process's definitions. Writes nothing."""
    stored = each_record(declared.site.store, [lanes.DECLARED], page=2000)
    return _as_declared(declared, stored, declared.definitions)


def first_declared(declared: DeclaredSchedules, limit: int) -> tuple[list[Schedule], int]:
    """The start of `list_declared`, and its length. Reads only that start, if the store is up to date."""
    total = declared.site.store.count([lanes.DECLARED], 2**31) if declared.synced else 0
    if total > limit and total >= len(declared.definitions):
        return _as_declared(declared, declared.site.store.scan([lanes.DECLARED], limit), ()), total
    found = list_declared(declared)
    return found[:limit], len(found)


def _as_declared(
    declared: DeclaredSchedules, stored: Iterable[Record], names: Iterable[str]
) -> list[Schedule]:
    definitions, now = declared.definitions, declared.site.now()
    records = {record.key.removeprefix(DECLARED): record for record in stored}

    def read(name: str) -> Schedule:
        if name not in definitions:
            return Schedule.of(records[name])
        hook, recurrence, payload = definition = definitions[name]
        doing = f"read the schedule {name!r}"  # a user's own trigger may raise
        found = declared.site.log.guard(doing, lambda: as_declared(name, records.get(name), definition, now))
        data = ScheduleData(hook, recurrence.fingerprint, recurrence.words, now, now)
        return found or Schedule(DECLARED + name, FOREVER, data, payload, recurrence)

    return sorted(map(read, records.keys() | names), key=lambda one: (one.at, one.key))


def list_events(site: Site, names: list[str] | None = None, limit: int | None = None) -> list[Schedule]:
    """The events in these lanes, or in all, soonest first."""
    names = list(site.store.lanes(lanes.EVENTS)) if names is None else names
    records = each_record(site.store, names, page=min(limit or 1000, 1000))
    return [Schedule.of(record) for record in islice(records, limit)]


def search_for_tasks(
    site: Site,
    names: list[str],
    wanted: Callable[[ScheduleData], bool],
    most: int | None,
    after: Position | None,
) -> tuple[list[Record], Position | None]:
    """Those wanted among the next `most` schedules in these lanes, and where to go on if there are more."""
    page = most + 1 if most else 2000
    records = each_record(site.store, names, payloads=False, page=page, after=after)
    found, last = [], None
    for last in islice(records, most):
        if wanted(read_schedule(last.body)):
            found.append(last)
    return found, (last.at, last.key) if last and next(records, None) else None


def get_for_tasks(site: Site, keys: Iterable[tuple[str, str]]) -> list[Record]:
    """The schedules that exist with these hooks and keys."""
    places = [place for hook, key in keys for place in schedule.keys_for_task(hook, key)]
    return list(site.store.get(places).values())


def with_schedule(
    declared: DeclaredSchedules, key: str, work: Callable[[Change, Schedule], Result]
) -> Result:
    site, name = declared.site, key.removeprefix(DECLARED)
    if key.startswith(DECLARED):
        declared.sync()

    def checked(change: Change) -> Result:
        record = site.store.get([key]).get(key)
        if key.startswith(DECLARED) and record is None:
            raise InvalidInput(f"There is no schedule {name!r}.{nearest(name, declared.definitions)}")
        if record is None or not record.lane.startswith((*lanes.SCHEDULED, lanes.DECLARED)):
            raise WrongState("That is no longer scheduled")
        change.remember([record])
        if definition := declared.definitions.get(name) if key.startswith(DECLARED) else None:
            return work(change, as_declared(name, record, definition, 0))
        return work(change, Schedule.of(record))

    result = change_jobs(site, checked)
    site.notifier.notify()
    return result


def set_paused(declared: DeclaredSchedules, key: str, paused: bool) -> bool:
    """A paused schedule lets its ticks pass. False if it was that way already."""

    def work(change: Change, found: Schedule) -> bool:
        if found.data.paused == paused:
            return False
        if paused:
            schedule.stop_runs(change, found, "Its schedule was paused.")
        elif found.at <= change.now and found.recurrence:
            schedule.tick(change, found)  # no runner was there to let this tick pass
        found.data.paused = paused
        schedule.save(change, found)
        return True

    return with_schedule(declared, key, work)


def run_now(declared: DeclaredSchedules, key: str, *, use_tick: bool = False) -> Record:
    """Queue one run now. With `use_tick`, a run or a tick that is due serves, so that none follows."""

    def work(change: Change, found: Schedule) -> Record:
        if found.declared and not found.recurrence:
            raise WrongState(f"The schedule {found.name!r} is not declared in this app")
        if use_tick:
            if found.at <= change.now:
                schedule.tick(change, found)
            last = change.get(found.data.previous) if found.data.previous else None
            if last and lanes.state_of(last.lane) == "waiting" and last.at <= change.now:
                return last
        return schedule.run_now(change, found)

    return with_schedule(declared, key, work)


def delete(declared: DeclaredSchedules, key: str) -> None:
    """Delete an event or an orphaned schedule, and stop its runs."""

    def work(change: Change, found: Schedule) -> None:
        if found.declared and found.recurrence:
            raise WrongState(
                f"The schedule {found.name!r} is still declared. Pause it, or remove its declaration"
            )
        if found.declared and not declared.is_orphan(found.name):
            raise WrongState(
                f"This app has produce_only, so it cannot tell whether another declares {found.name!r}. "
                "Delete the schedule from the app that runs the jobs"
            )
        schedule.delete(change, found)

    with_schedule(declared, key, work)


def put_for_task(site: Site, hook: str, key: str, rule: str, args: str) -> Schedule:
    """Create the schedule, or replace the one with this key. Its due time moves only if `rule` is new."""
    recurrence = from_text(rule)

    def work(change: Change) -> Schedule:
        found = _under_own_name(change, registry.own_hook(hook), key)
        data = found.data
        if (data.rule, data.args) == (rule, args):
            return found
        if data.rule != rule:
            data.rule, data.words, data.anchor, data.since = rule, recurrence.words, change.now, change.now
            found.recurrence = recurrence
            found.at = found.next_after(change.now)
        if found.at == FOREVER:
            raise InvalidInput(f"This schedule would never run, since its times have passed: {data.words}")
        data.key, data.args = key, args
        schedule.save(change, found)
        return found

    return change_for_app(site, work)


def _under_own_name(change: Change, hook: str, key: str) -> Schedule:
    """The task's schedule with this key, or a blank one. One under an alias is moved, with its runs."""
    own_key = schedule.keys_for_task(hook, key)[0]
    if not (stored := schedule.find_for_task(change, hook, key)):
        return Schedule(own_key, 0, ScheduleData(hook, "", "", 0, 0), "", None)
    latest, *replaced = stored
    for one in replaced:
        schedule.delete(change, one)
    if latest.key != own_key:
        schedule.remove(change, latest)
        latest.key, latest.data.hook = own_key, hook
        schedule.inherit(change, latest, [latest])
        schedule.save(change, latest)
    return latest


def delete_for_task(site: Site, hook: str, key: str) -> bool:
    def work(change: Change) -> bool:
        stored = schedule.find_for_task(change, hook, key)
        for one in stored:
            schedule.delete(change, one)
        return bool(stored)

    return change_for_app(site, work)
