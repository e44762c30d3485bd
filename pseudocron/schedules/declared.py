"""The schedules that the code and pseudocron.toml declare: reading, storing and ticking them."""

import heapq
import logging
import threading
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from pseudocron.args.values import encode
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.transitions import Change
from pseudocron.model.checks import check_name, to_span
from pseudocron.model.errors import InvalidInput, StoreError
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.record import FOREVER, SECOND, Record, digest
from pseudocron.recurrence import BUILT_IN, Recurrence, parse
from pseudocron.schedules import schedule
from pseudocron.schedules.schedule import DECLARED, Schedule, ScheduleData
from pseudocron.site.actions import apply_filters
from pseudocron.site.registry import registry
from pseudocron.site.settings import Settings
from pseudocron.site.site import Site

_SCHEDULES_PER_WRITE = 200
_RETRY_AFTER_ERROR = 60 * SECOND  # before a schedule whose trigger raised is tried again

Entry = tuple[int, str]  # a schedule's next tick, and its name


class Definition(NamedTuple):
    hook: str
    recurrence: Recurrence
    payload: str


def _built_in() -> dict[str, dict[str, Any]]:
    return {name: dict(entry) for name, entry in BUILT_IN.items()}


def named_schedules() -> dict[str, dict[str, Any]]:
    """The built-in recurrences, and those that the `cron_schedules` filter adds."""
    added = apply_filters("cron_schedules", _built_in())
    if not isinstance(added, Mapping):
        raise InvalidInput("A cron_schedules filter must return the dict of schedules")
    for name, entry in added.items():
        check_name(name, "A name from the cron_schedules filter")
        interval = entry.get("interval") if isinstance(entry, Mapping) else None
        to_span(interval, f"The interval of the schedule {name!r}", zero=False)
    return {**added, **_built_in()}


@lru_cache(maxsize=16384)
def _in_zone(expression: str, zone: str) -> Recurrence:
    return parse(expression, zone, {})


def _from_code(zone: str) -> dict[str, Definition]:
    return {
        name: Definition(
            name, _in_zone(one.zoneless, zone) if one.zoneless and zone != "UTC" else one.recurrence, "[]"
        )
        for name, one in list(registry.schedules.items())
    }


def _from_file(settings: Settings) -> dict[str, Definition]:
    found, named = {}, named_schedules() if settings.schedules else {}
    for entry in settings.schedules:
        try:
            recurrence = parse(entry.when, entry.tz or settings.timezone, named)
        except InvalidInput as error:
            raise InvalidInput(
                f"The schedule {entry.name!r} in pseudocron.toml: {error} "
                "A cron_schedules filter that adds the name must be registered before PseudoCron is set up."
            ) from None
        # A task's handler always takes one value.
        args: tuple[object, ...] = entry.args or (({},) if entry.hook.startswith(TASK_PREFIX) else ())
        found[entry.name] = Definition(entry.hook, recurrence, encode(args))
    return found


def follows(data: ScheduleData, definition: Definition) -> bool:
    """Whether the stored schedule was made from this definition."""
    return (data.fingerprint, data.hook) == (definition.recurrence.fingerprint, definition.hook)


def as_declared(name: str, record: Record | None, definition: Definition, since: int) -> Schedule:
    """The stored schedule by this definition. If it has another or none, its ticks count from `since`."""
    found = (
        Schedule.of(record)
        if record
        else Schedule(DECLARED + name, 0, ScheduleData("", "", "", 0, 0), "", None)
    )
    found.recurrence, found.payload, data = definition.recurrence, definition.payload, found.data
    if not follows(data, definition):
        data.hook, data.fingerprint, data.words = (
            definition.hook,
            found.recurrence.fingerprint,
            found.recurrence.words,
        )
        data.anchor = data.since = max(since, data.since)
        found.at = found.next_after(data.since)
    return found


def _define(change: Change, entry: Entry, definition: Definition) -> int:
    record = change.get(DECLARED + entry[1])
    found = as_declared(entry[1], record, definition, change.now)
    if record is None or not follows(schedule.read_schedule(record.body), definition):
        schedule.save(change, found)
    return found.at


def _read_as_declared(change: Change, entry: Entry, definition: Definition) -> Schedule:
    """The schedule by this process's definition, since other code that wrote the record may be gone."""
    at, name = entry
    record = change.get(DECLARED + name)
    # With no record, other code deleted the schedule as an orphan. We still declare it, so it keeps its tick.
    return as_declared(name, record, definition, 0 if record else at - (definition.recurrence.interval or 1))


class DeclaredSchedules:
    """When each schedule declared here is next due. One per process.

    The times are held in memory and read again only once they have passed, so that ten thousand
    schedules cost an idle process nothing.
    """

    def __init__(self, site: Site) -> None:
        self.site = site
        self._lock = threading.RLock()
        self._declared: tuple[int, dict[str, Definition], str] = (-1, {}, "")
        self._synced: dict[str, Definition] = {}
        self._heap: list[Entry] = []

    @cached_property
    def in_file(self) -> dict[str, Definition]:
        """Read at first use, since a Django project may add its `cron_schedules` filter after set-up."""
        return _from_file(self.site.settings)

    def _declare(self) -> tuple[int, dict[str, Definition], str]:
        registry.discover()
        if self._declared[0] != (version := registry.version):
            found = _from_code(self.site.settings.timezone) | self.in_file
            self._declared = version, found, digest(*sorted(registry.handlers), "", *sorted(found))
        return self._declared

    @property
    def definitions(self) -> dict[str, Definition]:
        return self._declare()[1]

    def signature(self, queues: Collection[str] | None) -> str:
        """A digest of the hooks, schedules and queues that this process runs.

        During a deploy it tells old code from new, so that a runner of the old cannot shut out one of the
        new.
        """
        return digest(self._declare()[2], *sorted(queues or ()))

    def forget_store(self) -> None:
        with self._lock:
            self._synced, self._heap = {}, []

    @property
    def synced(self) -> bool:
        """Whether this process has stored all of its definitions."""
        return self._synced is self.definitions

    def is_orphan(self, name: str) -> bool:
        """An app that only produces cannot know what the apps that run the jobs declare."""
        return name not in self.definitions and not self.site.settings.produce_only

    def sync(self) -> None:
        """Store new and changed definitions. Each is stored once, so old and new code do not take turns."""
        with self._lock:
            if self._synced is (definitions := self.definitions):
                return
            known = {name for name, one in definitions.items() if self._synced.get(name) == one}
            new = [(0, name) for name in definitions if name not in known]
            heap = [entry for entry in self._heap if entry[1] in known]
            for start in range(0, len(new), _SCHEDULES_PER_WRITE):
                heap += self._apply(_define, new[start : start + _SCHEDULES_PER_WRITE], definitions)
            heapq.heapify(heap)
            self._heap, self._synced = heap, definitions
        for _, name in new:
            hook = definitions[name].hook
            if name in self.in_file and hook not in registry.handlers and not self.site.settings.produce_only:
                message = "The schedule %r in pseudocron.toml fires %r, which nothing in this process handles"
                self.site.log(logging.WARNING, message, name, hook)

    def next_due(self, now: int) -> int:
        def stored_time(change: Change, entry: Entry, definition: Definition) -> int:
            return _read_as_declared(change, entry, definition).at

        with self._lock:
            self.sync()
            while self._heap and self._heap[0][0] <= now:
                # Another process may have ticked them. Stop at the first that is still due.
                if self._visit(now, stored_time, 1) <= now:
                    break
                self._visit(now, stored_time, _SCHEDULES_PER_WRITE)
            return self._heap[0][0] if self._heap else FOREVER

    def tick(self, due: int) -> None:
        """Create the jobs of one chunk of the schedules that were due by this time."""

        def tick_one(change: Change, entry: Entry, definition: Definition) -> int:
            found = _read_as_declared(change, entry, definition)
            if found.at <= due:
                schedule.tick(change, found)
            return found.at

        with self._lock:
            self._visit(due, tick_one, _SCHEDULES_PER_WRITE, runs=True)

    def _visit(
        self, due: int, step: Callable[[Change, Entry, Definition], int], limit: int, *, runs: bool = False
    ) -> int:
        """Apply `step` to the first schedules that seem due. Returns the soonest of their new times."""
        heap, entries = self._heap, list[Entry]()
        while heap and heap[0][0] <= due and len(entries) < limit:
            entries.append(heapq.heappop(heap))
        try:
            if entries:
                entries = self._apply(step, entries, self._synced, runs=runs)
        finally:
            for entry in entries:
                heapq.heappush(heap, entry)
        return min(entries)[0] if entries else FOREVER

    def _apply(
        self,
        step: Callable[[Change, Entry, Definition], int],
        entries: list[Entry],
        definitions: dict[str, Definition],
        *,
        runs: bool = False,
    ) -> list[Entry]:
        def work(change: Change) -> list[Entry]:
            picked = change.pick(entries, lambda entry: DECLARED + entry[1]) if runs else entries
            keys = [DECLARED + name for _, name in picked]
            change.load(keys)
            if runs:
                schedule.load(change, [Schedule.of(record) for key in keys if (record := change.get(key))])
            times = list(set(entries).difference(picked))
            for at, name in picked:
                try:
                    times.append((step(change, (at, name), definitions[name]), name))
                except StoreError:
                    raise
                except Exception as error:  # a user's own trigger must not stop all other work
                    message = "Cannot tick the schedule %r"
                    self.site.log.seldom(DECLARED + name, logging.ERROR, message, name, error=error)
                    times.append((change.now + _RETRY_AFTER_ERROR, name))
            return times

        return change_jobs(self.site, work)
