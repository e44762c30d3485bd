"""One reading of the store for health, metrics and the reasons for waiting, and a check's `Finding`."""

import os
import socket
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Literal, NamedTuple

from pseudocron.jobs import pauses
from pseudocron.jobs.job import Job
from pseudocron.jobs.snapshot import LeaseData, Snapshot, describe, read_lease
from pseudocron.model import lanes
from pseudocron.model.job import TASK_PREFIX, read_job
from pseudocron.model.record import SECOND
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
_OVERLAP = 60 * SECOND  # for how long into a deploy the old processes may still finish jobs


class Finding(NamedTuple):
    check: str
    level: Level
    message: str
    advice: str = ""  # empty only if there is nothing to do
    page: str = ""  # where to mend it, relative to the dashboard; empty if that is in the settings


def count(number: int, noun: str, *, at_least: bool = False) -> str:
    return ("At least " if at_least or number >= COUNT_LIMIT else "") + plural(number, noun)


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
        return self.hook.removeprefix(TASK_PREFIX)


class StoppedSchedule(NamedTuple):
    """A stored schedule that is not ticking."""

    name: str
    late: int
    paused: bool
    orphaned: bool


class Reading:
    """The store at one moment. Each property is read when it is first used, and then kept."""

    def __init__(self, runtime: Runtime) -> None:
        registry.discover()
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
            opens, events = snapshot.opens_at(hook), name.startswith(lanes.SCHEDULED)
            if snapshot.is_paused(hook, queue) or opens > self.now:
                continue
            if at < self.now and len(found) < _MOST_LANES_READ and not name.startswith(lanes.TURNS):
                # A job added with a time in the past has waited only since it was added.
                for head in self.runtime.store.scan([name], 1, payloads=False):
                    added = read_schedule(head.body).since if events else read_job(head.body).created
                    at = max(head.at, added)
            found.append(WaitingLane(hook, queue, self.now - max(at, opens), events))
        return sorted(self._less_pauses(found), key=lambda lane: -lane.waited)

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
        return {job.hook for job in self.running_jobs if job.id not in overdue}

    def ended_lately(self, hooks: Collection[str]) -> dict[str, int]:
        """When an attempt last ended, for those of these hooks that have had one within `PATIENCE`."""
        ended = stats.last_ended(self.runtime, hooks) if hooks else {}
        return {hook: at for hook, at in ended.items() if self.now - at < PATIENCE}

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
