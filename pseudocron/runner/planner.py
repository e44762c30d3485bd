"""What is due for a runner in this process, and when more will be."""

from collections.abc import Callable, Collection
from functools import partial
from time import monotonic
from typing import NamedTuple

from pseudocron import migration
from pseudocron.jobs import children, dependencies, limits, outcomes, status
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.snapshot import DueLane, Snapshot
from pseudocron.model import lanes
from pseudocron.model.record import FOREVER, SECOND, Record
from pseudocron.runner.claimer import Plan
from pseudocron.runner.keys import sort_arrivals
from pseudocron.runner.lease import Lease
from pseudocron.runner.options import NEVER, JobProcesses, Options
from pseudocron.runner.reporting import Reporter
from pseudocron.runner.rescuer import Rescuer
from pseudocron.schedules.declared import DeclaredSchedules
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.stores.locks import stuck_count
from pseudocron.stores.transaction import transact

RESCUE_EVERY = 0.25  # seconds between looks for dead runners
MANY_LANES = 300  # from here on a snapshot costs so much that it serves several claims
_LOCK_WATCH = 0.02  # seconds between looks while some work waits for a lock
_LEASE_WATCH = SECOND // 4  # between looks at a runner that has been given time to renew
_PROCESS_WATCH = SECOND // 10  # between looks at whether isolated jobs need another process


class Due(NamedTuple):
    now: int
    due_lanes: list[DueLane]
    writes: list[Callable[[], object]]  # one chunk each of what else is due, such as ticks and expiries
    later: int  # the next due time or lease expiry
    runners: list[Record]  # the leases of live runners, if they were read

    @property
    def any(self) -> bool:
        return bool(self.due_lanes or self.writes)

    @property
    def wait(self) -> float:
        return (self.later - self.now) / SECOND


class Poller:
    def __init__(
        self,
        site: Site,
        schedules: DeclaredSchedules,
        reporter: Reporter,
        rescuer: Rescuer,
        processes: JobProcesses,
    ) -> None:
        self._site, self._schedules, self._reporter = site, schedules, reporter
        self._rescuer, self._processes = rescuer, processes
        self._unblock_at: dict[str, int] = {}  # for lanes of limits that an earlier deploy had

    def lock_keys(self, queues: Collection[str] | None) -> list[str]:
        name = self._schedules.signature(queues)
        return [f"run-lock:{name}:{slot}" for slot in range(self._site.settings.runners)]

    def wants_runner(self, due: Due) -> bool:
        """There is work, and the run lock is free. Whoever holds it looks again after letting go."""
        taken = {record.key for record in due.runners}
        return due.any and not taken.issuperset(self.lock_keys(self._site.settings.queues))

    def rescue_and_poll(
        self,
        queues: Collection[str] | None,
        horizon: int = FOREVER,
        *,
        own_token: str = "",
        isolates: bool = True,
    ) -> Due:
        """First take back the jobs of dead runners, other than `own_token`."""
        snapshot = Snapshot(self._site)
        if self._rescuer.rescue(snapshot, own_token):
            snapshot = Snapshot(self._site)
        due, runners = self.poll(snapshot, queues, horizon, isolates), snapshot.leases[0]
        lease_ends = [one.at if one.at > due.now else due.now + _LEASE_WATCH for one in runners]
        return due._replace(later=min([due.later, *lease_ends]), runners=runners)

    def poll(self, snapshot: Snapshot, queues: Collection[str] | None, horizon: int, isolates: bool) -> Due:
        """Leaves out the schedules that are due after `horizon` and, if it `isolates`, isolated jobs."""
        now, (due_lanes, later) = snapshot.now, snapshot.due_lanes(queues)
        if horizon < now:
            due_lanes = [one for one in due_lanes if one.at <= horizon or not one.kind]
        writes, until = self._due_writes(snapshot), min(now, horizon)
        if (tick := self._schedules.next_due(until)) <= until:
            writes.append(partial(self._schedules.tick, until))
        times = [later, tick, snapshot.heads.get(lanes.EXPIRIES, FOREVER)]
        times += [snapshot.heads[lane] for lane in snapshot.key_limits]
        times += [self._unblock_at.get(lane, 0) for lane in snapshot.key_limits]
        if isolates:
            due_lanes, write, watch = self._processes.divide(snapshot, due_lanes, queues)
            if write:
                writes.append(write)
            if watch:
                times.append(now + _PROCESS_WATCH)
        return Due(now, due_lanes, writes, min([at for at in times if at > now], default=FOREVER), [])

    def _due_writes(self, snapshot: Snapshot) -> list[Callable[[], object]]:
        site = self._site
        found: list[Callable[[], object]] = []
        if snapshot.old_lanes and (late := migration.movable(snapshot)):
            found.append(partial(migration.move_some, site, late))
        if lanes.NEW_EDGES in snapshot.heads:
            found.append(partial(change_jobs, site, dependencies.link_some))
        if lanes.RELEASES in snapshot.heads or lanes.OLD_RELEASES in snapshot.heads:
            found.append(partial(change_jobs, site, dependencies.release_some))
        if snapshot.heads.get(lanes.EXPIRIES, FOREVER) <= snapshot.now:
            found.append(self._expire)
        if snapshot.ended:
            found.append(
                partial(transact, site.store, partial(status.delete_ended, snapshot.ended, snapshot.now))
            )
        if snapshot.orphans:
            found.append(partial(change_jobs, site, partial(children.cancel_some, names=snapshot.orphans)))
        found += [partial(sort_arrivals, site, lane) for lane in snapshot.unsorted]
        for lane in snapshot.key_limits:
            if (is_current := _is_current(lane)) is None:
                continue
            if not is_current and self._unblock_at.get(lane, 0) <= snapshot.now:
                found.append(partial(self._unblock_some, lane))
            elif snapshot.heads[lane] <= snapshot.now:
                found.append(partial(change_jobs, site, partial(limits.reopen_some, lane=lane)))
        return found

    def _expire(self) -> None:
        if jobs := change_jobs(self._site, outcomes.expire_some):
            self._reporter.ended(jobs, "expired")
            for job in jobs:
                outcomes.log_expired(self._site, job)
                self._reporter.signals.announce(job, None)

    def _unblock_some(self, lane: str) -> None:
        """Free the jobs that an earlier deploy's limits blocked. Seldom, as old code may block more."""
        change_jobs(self._site, partial(limits.unblock_some, lane=lane))
        if not self._site.store.count([lane], 1):
            self._unblock_at[lane] = self._site.now() + limits.ASKS_AGAIN

    def forget_store(self) -> None:
        self._unblock_at.clear()


def _is_current(lane: str) -> bool | None:
    """Whether our code has the limit that blocked this lane's keys. None if their jobs are another app's."""
    owner, tag, *hooks = lanes.parts(lanes.KEY_LIMITS, lane)
    if not (handlers := list(filter(None, map(registry.handlers.get, hooks or [owner])))):
        return None
    return all(
        any((one.owner, one.tag) == (owner, tag) for one in handler.policy.limits) for handler in handlers
    )


class Planner:
    """Keeps one runner's plans up to date."""

    def __init__(self, site: Site, poller: Poller, options: Options, lease: Lease, *, has_loop: bool) -> None:
        self._site, self._options, self._lease, self._has_loop = site, options, lease, has_loop
        self._poller = poller
        self._rescue_at = 0.0
        self.for_threads = self.for_loop = Plan([], 0, 0)
        self.look_at = NEVER  # by time.monotonic: when something next falls due

    @property
    def backlog(self) -> bool:
        """Whether due jobs were left unclaimed."""
        return bool(self.for_threads.due_lanes or self.for_loop.due_lanes)

    @property
    def all_taken(self) -> bool:
        return not self.backlog and self.for_threads.unfinished is None and self.for_loop.unfinished is None

    @property
    def outdated(self) -> bool:
        return monotonic() >= self.for_threads.good_until or not self.for_threads.usable

    def refresh(self, *, holds_jobs: bool) -> bool:
        """Read the store afresh, and make the writes that are due. True if there were any."""
        site, options, began = self._site, self._options, monotonic()
        horizon = options.horizon if options.only is None else -1
        if began >= self._rescue_at:
            self._rescue_at = began + RESCUE_EVERY
            due = self._poller.rescue_and_poll(
                options.queues, horizon, own_token=self._lease.token, isolates=options.isolates
            )
            self.look_at = monotonic() + due.wait
        else:
            due = self._poller.poll(Snapshot(site), options.queues, horizon, options.isolates)
            # This poll read no leases, so it cannot say when one ends.
            self.look_at = min(monotonic() + due.wait, self._rescue_at)
        threaded, on_loop = due.due_lanes, list[DueLane]()
        if self._has_loop and options.only is None:
            threaded = [one for one in due.due_lanes if not registry.is_async(one.hook)]
            on_loop = [one for one in due.due_lanes if registry.is_async(one.hook)]
        costly = len(threaded) > MANY_LANES and not due.writes
        self.for_threads = Plan(threaded, due.now, horizon, 5 * (monotonic() - began) if costly else 0)
        self.for_loop = Plan(on_loop, due.now, horizon)
        if due.any or holds_jobs:
            site.notifier.note_work()
        self._lease.set_resting(options.linger == NEVER and site.notifier.may_sleep and not site.clock)
        for write in due.writes:
            write()
        if due.writes and stuck_count():  # those may stay due for long, so do not come back at once
            self.look_at = min(self.look_at, monotonic() + _LOCK_WATCH)
            return False
        if due.writes:
            site.notifier.notify()
        return bool(due.writes)
