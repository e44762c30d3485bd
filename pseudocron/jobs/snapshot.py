"""One reading of everything that decides what runs next, and which runners are alive by their leases."""

from collections.abc import Collection
from functools import cached_property
from time import monotonic
from typing import NamedTuple

import msgspec

from pseudocron.model import lanes
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.limit import TaskLimit
from pseudocron.model.record import FOREVER, SECOND, Body, Record, reader
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.stores.networked import outages


class LeaseData(Body):
    """The body of a lease. Its record's `at` is when it ends, and its key may be a run lock."""

    token: str
    kind: str  # what started the runner: loopback, thread, inline, pinger, call, worker or process
    host: str
    pid: int
    started: int
    threads: int
    overdue: list[str] = []  # noqa: RUF012 (ids of its jobs that are past their time limit)
    stuck: list[str] = []  # noqa: RUF012 (and of those that are far past it, or ignore a cancellation)
    starting_in: str = ""  # the pool of a job process that has yet to load the app
    ttl: int = 0
    extended: bool = False  # by another process, which doubted the clock


_read_lease = reader(LeaseData)


def read_lease(body: str) -> LeaseData:
    try:
        return _read_lease(body)
    except msgspec.DecodeError:
        return LeaseData("damaged", "unknown", "", 0, 0, 0)  # nobody renews it, so it runs out


def is_dead(site: Site, record: Record, now: int) -> bool:
    lease = read_lease(record.body)
    if site.store.is_gone(lease.token):
        return True
    return record.at <= now and not _after_outage(site, record, now) and not is_in_doubt(site, lease)


def is_in_doubt(site: Site, lease: LeaseData) -> bool:
    """Whether a lease may have ended only because the clock stepped. A rescuer extends such a lease once."""
    if lease.extended or site.clock:
        return False
    return site.clock_watch.stepped or site.store.is_held(lease.token)


def _after_outage(site: Site, record: Record, now: int) -> bool:
    """The store was failing us too when this lease ran out, so its owner gets a little time to renew."""
    present, longest = monotonic(), site.settings.lock_ttl / 3
    lease_end = present - (now - record.at) / SECOND
    return any(
        began - 1 < lease_end < ended + 1 and present < ended + min(max(ended - began, 1), longest)
        for began, ended in outages(site.store)
    )


class DueLane(NamedTuple):
    """A lane that this process may take jobs from. Sorts in the order of running."""

    priority: int
    at: int
    lane: str
    hook: str
    suspicion: str  # lanes.SUSPECT, lanes.REPEAT_SUSPECT or nothing
    alone: bool  # it cannot share a claim with other lanes
    kind: str  # one of lanes.SCHEDULED, or nothing for a lane of jobs
    fair: bool = False  # its jobs are claimed by their keys' turns


class Snapshot:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.heads = site.store.lanes(lanes.LIVE)  # each live lane, and its lowest time
        self.now = site.now()
        self.waiting: dict[str, int] = {}  # lanes of jobs, fair keys' turns and schedules
        self.running: list[str] = []  # tokens that have jobs
        self.paused: set[tuple[str, str]] = set()  # ("hook" or "queue", name); a task goes by its short name
        self.key_limits: list[str] = []
        self.orphans: list[str] = []
        self.unsorted: list[str] = []  # lanes with due jobs that have a fair key; `due_lanes` finds them
        self.ended: list[str] = []  # lanes whose records have had their time, and are to be deleted
        self.old_lanes: list[str] = []  # of format 1
        for lane, at in self.heads.items():
            if lane.startswith((lanes.READY, lanes.DELAYED, *lanes.TURNS, *lanes.SCHEDULED)):
                self.waiting[lane] = at
            elif lane.startswith(lanes.RUNNING):
                self.running.append(lane.removeprefix(lanes.RUNNING))
            elif lane.startswith(lanes.PAUSED):
                kind, name = lanes.parts(lanes.PAUSED, lane)
                self.paused.add((kind, name))
            elif lane.startswith(lanes.KEY_LIMITS):
                self.key_limits.append(lane)
            elif lane.startswith(lanes.ORPHANS):
                self.orphans.append(lane)
            elif lane.startswith((lanes.MOVED, lanes.NO_PROCESS, lanes.HOLDS)) and at <= self.now:
                self.ended.append(lane)
            elif lane.startswith((lanes.OLD_WAITING, lanes.OLD_RUNNING, lanes.OLD_EVENTS, lanes.OLD_LIMITS)):
                self.old_lanes.append(lane)
        site.clock_watch.observe(self.now)

    def is_paused(self, hook: str, queue: str) -> bool:
        return not self.heads.keys().isdisjoint(pause_lanes(hook, queue))

    def is_task_paused(self, hook: str) -> bool:
        return not self.heads.keys().isdisjoint(pause_lanes(hook))

    def has_no_process(self, pool: str, hook: str) -> bool:
        """Whether this pool's processes have lately failed to load the app, or this hook."""
        return any(
            self.heads.get(lanes.name(lanes.NO_PROCESS, pool, one), 0) > self.now for one in ("", hook)
        )

    def opens_at(self, hook: str) -> int:
        """When its limits let a task start a job: 0 if now, FOREVER if another must end first."""
        if not (limits := registry.policy(hook).limits):
            return 0
        if any(lane.startswith(lanes.OLD_RUNNING) for lane in self.old_lanes):
            return FOREVER  # a runner on format 1 counts its jobs elsewhere
        return max([max(self.full_until(limit), self.held_until(limit)) for limit in limits])

    def full_until(self, limit: TaskLimit) -> int:
        """0 for a limit with a key, which never closes a lane."""
        opens = 0 if limit.key else self.heads.get(lanes.name(lanes.CLOSED_LIMITS, limit.owner, limit.tag), 0)
        if limit.rate and self.now + 2 * limit.rate[1] < opens < FOREVER:
            return 0  # the clock has stepped back, and the next admission mends the record
        return opens

    def _reserved_until(self, limit: TaskLimit) -> int:
        return self.heads.get(lanes.name(lanes.RESERVED_LIMITS, limit.owner, limit.tag), 0)

    def held_until(self, limit: TaskLimit) -> int:
        return max([self.heads.get(lanes.name(lanes.HOLDS, name), 0) for name in limit.names])

    def due_lanes(self, queues: Collection[str] | None) -> tuple[list[DueLane], int]:
        """The lanes with a job to start now, best first, and when the next of the others will have one."""
        found, later, now = [], FOREVER, self.now
        for lane, at in self.waiting.items():
            hook, queue, priority, mode = describe(lane)
            handler = registry.find(hook)
            if not handler or (queues and queue not in queues):
                continue
            policy, kind, fair = handler.policy, _kind(lane), lane.startswith(lanes.TURNS)
            opens = 0 if fair or lane.startswith(lanes.READY) else at
            if policy.fair_key and not (fair or mode or kind) and opens <= now:
                self.unsorted.append(lane)
                fair = True
            if self.paused and self.is_paused(hook, queue):
                continue
            if self.orphans and lanes.name(lanes.ORPHANS, hook) in self.orphans:
                continue  # some of its jobs are about to be cancelled
            alone = bool(mode) or fair or at > now
            if policy.limits:
                opens = max(opens, self.opens_at(hook))
                if mode != lanes.RESERVED:
                    opens = max(opens, *map(self._reserved_until, policy.limits))
                alone = alone or not all(limit.key for limit in policy.limits)
            if opens > now:
                later = min(later, opens)
            else:
                suspicion = "" if mode == lanes.RESERVED else mode
                found.append(DueLane(priority, at, lane, hook, suspicion, alone, kind, fair))
        return sorted(found), later

    @cached_property
    def leases(self) -> tuple[list[Record], list[Record]]:
        """The leases of live runners, and of dead ones."""
        alive, dead = list[Record](), list[Record]()
        if lanes.RUNNERS in self.heads:
            for record in self._site.store.scan([lanes.RUNNERS], 10_000):
                (dead if is_dead(self._site, record, self.now) else alive).append(record)
        return alive, dead

    @property
    def live_tokens(self) -> set[str]:
        return {read_lease(record.body).token for record in self.leases[0]}

    def abandoned(self) -> set[str]:
        """Tokens that have jobs and no live runner."""
        return set(self.running) - self.live_tokens


def pause_lanes(hook: str, queue: str | None = None) -> list[str]:
    """Those of the pauses that would hold back this hook's jobs: by any of its names, or by their queue."""
    names = registry.names_of(hook.removeprefix(TASK_PREFIX))
    found = [lanes.name(lanes.PAUSED, "hook", name) for name in names]
    return found if queue is None else [*found, lanes.name(lanes.PAUSED, "queue", queue)]


def _kind(lane: str) -> str:
    return lane[: lane.rindex("|") + 1] if lane.startswith(lanes.SCHEDULED) else ""


def describe(lane: str) -> lanes.Waiting:
    """What the jobs of a waiting lane have in common. A schedule's runs get those of their task."""
    if not lane.startswith(lanes.SCHEDULED):
        return lanes.waiting(lane)
    hook = lanes.parts("", lane)[-1]
    policy = registry.policy(hook)
    return lanes.Waiting(hook, policy.queue, policy.priority, "")
