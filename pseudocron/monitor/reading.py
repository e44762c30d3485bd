"""One reading of the store for health, metrics and the reasons for waiting, and a check's `Finding`."""

import os
import socket
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import chain
from typing import Literal, NamedTuple

from pseudocron.jobs import pauses
from pseudocron.jobs.job import Job
from pseudocron.jobs.snapshot import LeaseData, Snapshot, describe, read_lease
from pseudocron.jobs.turns import line_of
from pseudocron.jobs.usage import read_usage
from pseudocron.model import lanes
from pseudocron.model.job import TASK_PREFIX, read_job
from pseudocron.model.record import SECOND, Record
from pseudocron.monitor.display import plural, span_words
from pseudocron.runner import stats
from pseudocron.runtime import Runtime
from pseudocron.schedules.declared import follows
from pseudocron.schedules.schedule import DECLARED, read_schedule
from pseudocron.site.registry import registry
from pseudocron.stores.transaction import each_record

Level = Literal["ok", "warning", "error"]

PATIENCE = 600 * SECOND  # how long due work may wait: room for a deploy, or for a five-minute pinger
COUNT_LIMIT = 10_000

_MOST_LANES_READ = 100  # lanes whose first job is read
_MOST_FAIR_KEYS = 500  # the same for their lines
_OVERLAP = 60 * SECOND  # for how long into a deploy the old processes may still finish jobs


class Finding(NamedTuple):
    check: str
    level: Level
    message: str
    advice: str = ""  # empty only if there is nothing to do
    page: str = ""  # where to mend it, relative to the dashboard; empty if that is in the settings


def count(number: int, noun: str, *, at_least: bool = False) -> str:
    return ("At least " if at_least or number >= COUNT_LIMIT else "") + plural(number, noun)


def name_of(hook: str) -> str:
    """What a hook is shown as. An alias goes by the name of its task."""
    return registry.own_hook(hook).removeprefix(TASK_PREFIX)


def by_task(totals: dict[str, stats.Totals]) -> dict[str, stats.Totals]:
    """With the figures of each alias added to those of its task."""
    found = defaultdict[str, stats.Totals](stats.Totals)
    for hook, one in totals.items():
        found[registry.own_hook(hook)].add(one)
    return found


def span(microseconds: int) -> str:
    return span_words(microseconds / SECOND)


def listing(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:5]) + (f" and {len(distinct) - 5:,} more" if len(distinct) > 5 else "")


class WaitingLane(NamedTuple):
    """A lane of waiting jobs that no pause or limit holds back."""

    hook: str
    queue: str
    waited: int  # how long its first job has been able to start; negative if it is not due yet
    events: bool = False

    @property
    def name(self) -> str:
        return name_of(self.hook)


def _group(lane: str) -> tuple[str, str, int]:
    """The hook, queue and priority within which fair keys take turns."""
    return lanes.waiting(lane)[:3]


class StoppedSchedule(NamedTuple):
    """A stored schedule that is not ticking."""

    name: str
    late: int
    paused: bool
    orphaned: bool


class Reading:
    """The store at one moment. Each property is read when it is first used, and then kept."""

    def __init__(self, runtime: Runtime, *, every_key: bool = False) -> None:
        """Without `every_key`, only the fair keys that have waited longest for a turn are looked at."""
        registry.discover()
        self._every_key = every_key
        self.runtime = runtime
        self.command = runtime.command
        self.snapshot = Snapshot(runtime)
        self.now = self.snapshot.now
        self.runners: list[LeaseData] = [read_lease(record.body) for record in self.snapshot.leases[0]]

    @cached_property
    def schedules(self) -> list[StoppedSchedule]:
        """Only those that are paused, orphaned or overdue, since there may be ten thousand."""
        definitions, found = self.runtime.schedules.definitions, []
        for record in each_record(self.runtime.store, [lanes.DECLARED], payloads=False, page=20_000):
            name, stored = record.key.removeprefix(DECLARED), read_schedule(record.body)
            definition, late = definitions.get(name), self.now - record.at
            if stored.paused or not definition or (late >= PATIENCE and follows(stored, definition)):
                found.append(StoppedSchedule(name, late, stored.paused, not definition))
        return found

    @cached_property
    def waiting_lanes(self) -> list[WaitingLane]:
        """Longest wait first."""
        snapshot, found = self.snapshot, list[WaitingLane]()
        for name, at in sorted(snapshot.waiting.items(), key=lambda item: item[1]):
            hook, queue, *_ = describe(name)
            events = name.startswith(lanes.SCHEDULED)
            if name.startswith(lanes.TURNS) or not self._may_start(hook, queue):
                continue
            if at < self.now and len(found) < _MOST_LANES_READ:
                # A job added with a time in the past has waited only since it was added.
                for head in self.runtime.store.scan([name], 1, payloads=False):
                    added = read_schedule(head.body).since if events else read_job(head.body).created
                    at = max(head.at, added)
            found.append(self._waiting_since(hook, queue, at, events))
        for (hook, queue), at in self._due_in_lines().items():
            if self._may_start(hook, queue):
                found.append(self._waiting_since(hook, queue, at))
        return sorted(self._less_pauses(found), key=lambda lane: -lane.waited)

    def _may_start(self, hook: str, queue: str) -> bool:
        return not self.snapshot.is_paused(hook, queue) and self.snapshot.opens_at(hook) <= self.now

    def _waiting_since(self, hook: str, queue: str, at: int, events: bool = False) -> WaitingLane:
        return WaitingLane(hook, queue, self.now - max(at, self.snapshot.opens_at(hook)), events)

    def _due_in_lines(self) -> dict[tuple[str, str], int]:
        """By hook and queue: since when a job could start that is in the line of a fair or a limited key."""
        reopened, found = self._reopened_lines(), dict[tuple[str, str], int]()
        for head in [*self._fair_heads(), *self.runtime.store.heads(list(reopened), 1)]:
            hook, queue, *_ = lanes.waiting(head.lane)
            at = max(head.at, read_job(head.body).created, reopened.get(head.lane, 0))
            found[hook, queue] = min(at, found.get((hook, queue), at))
        return found

    def _reopened_lines(self) -> dict[str, int]:
        """The lines that a runner should have unblocked by now, and since when."""
        due = [lane for lane in self.snapshot.key_limits if self.snapshot.heads[lane] <= self.now]
        keys = [(read_usage(one.body), one.at) for one in self.runtime.store.heads(due, 1)]
        return {usage.lane_of(line): at for usage, at in keys for line in usage.lines}

    def _fair_heads(self) -> list[Record]:
        """First jobs of fair keys. A key's turn tells neither how long they have waited, nor that any do."""
        store = self.runtime.store
        turn_lanes = [lane for lane in self.snapshot.waiting if lane.startswith(lanes.TURNS)]
        if not turn_lanes:
            return []
        each = max(_MOST_FAIR_KEYS // len(turn_lanes), 1)
        if not self._every_key:
            lines = [line_of(turn) for turn in store.heads(turn_lanes, each)]
            heads = store.heads(lines, 1)
            if {_group(head.lane) for head in heads} == set(map(_group, turn_lanes)):
                return heads
        oldest_first = defaultdict(list)
        for line in sorted(filter(lanes.is_fair_line, self.blocked), key=self.blocked.__getitem__):
            oldest_first[_group(line)].append(line)
        return store.heads([line for lines in oldest_first.values() for line in lines[:each]], 1)

    @cached_property
    def blocked(self) -> dict[str, int]:
        """Each line of a fair or a limited key, and its lowest time. There may be many thousands."""
        return self.runtime.store.lanes(lanes.BLOCKED)

    def _less_pauses(self, waiting: list[WaitingLane]) -> list[WaitingLane]:
        """A job that was paused has been able to start only since the pause was lifted."""

        def subjects(lane: WaitingLane) -> list[tuple[str, str]]:
            return [("hook", lane.name), ("queue", lane.queue)]

        due = {subject for lane in waiting if lane.waited > 0 for subject in subjects(lane)}
        resumed = pauses.last_resumes(self.runtime.store, due)
        found = []
        for lane in waiting:
            last = max(resumed.get(subject, 0) for subject in subjects(lane))
            found.append(lane._replace(waited=min(lane.waited, self.now - last)))
        return found

    @cached_property
    def running_jobs(self) -> list[Job]:
        held = [lanes.RUNNING + one.token for one in self.runners]
        return [Job(self.runtime, record) for record in self.runtime.store.scan(held, 1000, payloads=False)]

    @cached_property
    def running(self) -> set[str]:
        """The hooks that live runners are at work on, within their time limits."""
        overdue = {job_id for runner in self.runners for job_id in runner.overdue}
        busy = {job.hook for job in self.running_jobs if job.id not in overdue}
        return {one for hook in busy for one in registry.hooks_of(hook)}

    def ended_lately(self, hooks: Collection[str]) -> dict[str, int]:
        """When an attempt last ended, for those of these hooks that have had one within `PATIENCE`."""
        names = {hook: registry.hooks_of(hook) for hook in hooks}
        stored = stats.last_ended(self.runtime, [*chain(*names.values())]) if hooks else {}
        ended = {hook: max(stored.get(one, 0) for one in names[hook]) for hook in hooks}
        return {hook: at for hook, at in ended.items() if at and self.now - at < PATIENCE}

    def taken_lately(self, hooks: Collection[str]) -> set[str]:
        """Those of these hooks that some runner, in whatever process, has taken lately and still could."""
        if not hooks:
            return set()
        recent = {hook for hook, at in self.ended_lately(hooks).items() if self._still_handled(hook, at)}
        return recent | self.running.intersection(hooks)

    def _still_handled(self, hook: str, ended: int) -> bool:
        """An attempt from before this process started may be the work of code that a deploy has replaced.

        So it counts only while another process has a runner that is old enough to have made it.
        """
        if hook in registry.handlers or self.runtime.settings.produce_only:
            return True
        if self.now - ended < self.runtime.uptime() - _OVERLAP:
            return True
        here = socket.gethostname(), os.getpid()
        return any(one.started <= ended and (one.host, one.pid) != here for one in self.runners)
