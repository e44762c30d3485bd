"""Looking after a runner's started jobs: those that hang, wait for others, or outlast the runner."""

import logging
import threading
from contextlib import suppress
from time import monotonic

from pseudocron.attempt.chain import needs_loop
from pseudocron.attempt.claim import Claim, RunningAttempt
from pseudocron.jobs import children, status
from pseudocron.jobs.job import Job
from pseudocron.jobs.outcomes import Outcome, cut_off, timed_out
from pseudocron.jobs.usage import Need
from pseudocron.model import lanes
from pseudocron.model.errors import Fail, JobTimedOut, StoreError
from pseudocron.runner.completer import Completer
from pseudocron.runner.executors import Executors
from pseudocron.runner.lease import Lease
from pseudocron.runner.options import Options
from pseudocron.runner.reporting import Reporter
from pseudocron.site.registry import registry
from pseudocron.site.site import Site

SYNC = 0.05  # seconds between reads of the running jobs' records, at least
RESTING_PRUNE = 3600.0  # seconds between prunings by a worker that rests
STUCK_AFTER_CANCEL = 60.0  # seconds
_MOST_ANCESTORS = 100  # of an awaited job, to look at


class Every:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.at = 0.0

    def due(self) -> bool:
        if due := (now := monotonic()) >= self.at:
            self.at = now + self._seconds
        return due


class Upkeep:
    """What a dispatcher does beside claiming and recording."""

    def __init__(
        self,
        site: Site,
        options: Options,
        lease: Lease,
        completer: Completer,
        executors: Executors,
        reporter: Reporter,
    ) -> None:
        self._site, self._options, self._lease = site, options, lease
        self._completer, self._executors, self._reporter = completer, executors, reporter
        self._save_stats, self._resting_prune = Every(1), Every(RESTING_PRUNE)
        self.sync = Every(SYNC)
        self._syncing = threading.Lock()
        self._overdue: set[Claim] = set()
        self._retired = False
        self.retiring = False  # hung jobs have used up the threads, so the runner is to claim no more

    def step(self, *, is_idle: bool, may_prune: bool) -> bool:
        """True if there is more to prune."""
        site = self._site
        if self.sync.due():
            self._watch_running()
        if self._save_stats.due():
            self._reporter.stats.flush(everything=False)
        if is_idle and site.notifier.is_settled:
            site.log.guard("tidy the store", site.store.tidy)
        has_time = self._resting_prune.due() if self._lease.resting else not self._completer.held
        return may_prune and self._reporter.pruner.step(idle=has_time)

    def _watch_running(self) -> None:
        loop = self._executors.loop
        if loop:
            loop.cancel_stopped()
        running = self._completer.running()
        # One on a loop is overdue only once it has ignored being cancelled.
        overdue = {one.claim for one in running if one.past_time_limit(times=2 if one.loop else 1)}
        for attempt in running:
            if attempt.claim in overdue and attempt.claim not in self._overdue and not attempt.has_hard_limit:
                message = "Job %s (%s) is past its time limit, and goes on until it returns"
                claim = attempt.claim
                self._site.log(logging.WARNING, message, claim.id, claim.data.name, job=claim.log_fields)
        self._overdue = overdue
        ignoring = {one.claim for one in running if _ignores_cancel(one.claim)}
        far_overdue = {
            one.claim for one in running if one.past_time_limit(times=2) and not one.has_hard_limit
        }
        self._lease.report(_ids(overdue), _ids(ignoring | far_overdue))
        self._replace_hanging(overdue | ignoring)
        if loop and (blocker := loop.blocker()):
            status.note_blocked_loop(self._site, blocker.id, blocker.data.hook)
        self._completer.sync()

    def _replace_hanging(self, hanging: set[Claim]) -> None:
        """Once the stand-ins run out, retire the worker, since only the end of a process frees a thread."""
        server = self._options.server
        enough = self._executors.stand_in_for(hanging)
        self.retiring = self._retired or (not enough and server is not None and server.replaces_workers)
        if server and self.retiring and not self._retired and hanging.issuperset(list(self._completer.held)):
            self._retired = True
            message = (
                "Jobs that hang have used up this web worker's threads, so it makes way for a new one. "
                "Give their task isolate=True"
            )
            self._site.log(logging.ERROR, message)
            server.retire_worker()

    def sync_aside(self) -> None:
        """For a runner without threads, whose job must still not wait for the store."""
        if self._syncing.acquire(blocking=False):
            try:
                threading.Thread(target=self._sync_once, name="pseudocron-progress", daemon=True).start()
            except RuntimeError:  # the host allows no threads, so progress is written with the outcome
                self._syncing.release()

    def _sync_once(self) -> None:
        try:
            with suppress(StoreError):
                self._completer.sync()
        finally:
            self._syncing.release()

    def hand_back_running(self) -> None:
        """For a runner that has to go while it still holds jobs."""
        site, completer = self._site, self._completer
        completer.stop_all()
        outcomes = {claim: claim.outcome or self._outcome_at_exit(claim) for claim in list(completer.held)}
        jobs = completer.finish_all(outcomes)
        site.log(logging.WARNING, "Shutting down; handed back %d running job(s)", len(jobs))
        for claim, job in jobs.items():
            if (outcome := outcomes[claim]).cut_off:
                status.note_cut_off(site, claim.id, claim.data.hook, claim.data.cut_offs + 1)
            error = (outcome.raised or JobTimedOut(outcome.error)) if outcome.kind == "error" else None
            self._reporter.signals.announce(job, error)
        site.notifier.notify()

    def _outcome_at_exit(self, claim: Claim) -> Outcome:
        attempt, now, options = claim.attempt, self._site.now(), self._options
        if attempt and attempt.has_own_limit and attempt.past_time_limit():
            return timed_out(claim.data, attempt.started, now, "its process was stopped")
        if attempt and options.shutting_down and not options.is_job_process:
            return cut_off(claim.data, attempt.started, now)
        return Outcome(
            "interrupted", attempt.started if attempt else 0, now, error="Interrupted by a shutdown"
        )


def _ignores_cancel(claim: Claim) -> bool:
    return 0 < claim.cancelled_at < monotonic() - STUCK_AFTER_CANCEL


def _ids(claims: set[Claim]) -> list[str]:
    return sorted({claim.id for claim in claims})


class Waits:
    """The jobs that are in `Job.wait`. They may hold every thread, so what they wait for gets others."""

    def __init__(self) -> None:
        self.needed: dict[Claim, list[str]] = {}  # keys of the waiting jobs that must run for its wait to end
        self._endless: dict[Claim, Job] = {}  # what each waits for with no timeout
        self._for_slot: dict[Claim, Need] = {}  # those that wait for a job that needs what they hold

    def begin(self, claim: Claim, job: Job, forever: bool) -> None:
        """Raises if an endless wait could never end."""
        if forever:
            self._endless[claim] = job
        keys, unseen = list[str](), [job]
        for _ in range(_MOST_ANCESTORS):
            if not unseen:
                break
            one = unseen.pop()
            if forever:
                self._refuse_deadlock(claim, job, one)
            if one.data.blockers:
                unseen += one.blocked_by
            elif unended := children.first_unended(one.site.store, one.data):
                unseen += [Job(one.site, child) for child in unended]
            elif one.state == "waiting":
                keys.append(one.record.key)
            elif forever:
                unseen += [awaited for waiter, awaited in self._endless.copy().items() if waiter.id == one.id]
        if keys:
            self.needed[claim] = keys

    def end(self, claim: Claim) -> None:
        self._endless.pop(claim, None)
        self._for_slot.pop(claim, None)

    def _refuse_deadlock(self, claim: Claim, awaited: Job, needed: Job) -> None:
        if needed.id == claim.id:
            raise Fail(f"It waits for the job {awaited.id}, which cannot end before it does")
        if _blocks_loop(claim.attempt) and needed.state in ("waiting", "running") and needs_loop(needed.hook):
            raise Fail(
                f"It blocks the event loop to wait for the job {needed.id}, which needs that loop. "
                "Use await job.await_(), or queue what follows with after="
            )
        if needed.state == "waiting" and not needed.data.blockers and self._needs_our_slot(claim, needed):
            raise Fail(
                f"It waits for the job {needed.id}, which needs the concurrency slot that it holds. "
                "Queue what follows with after= instead"
            )

    def _needs_our_slot(self, claim: Claim, job: Job) -> bool:
        """True once every slot of the limit is held by a job that waits in this way."""
        for need in claim.needs:
            if need.limit.concurrency and _is_under(job, need):
                self._for_slot[claim] = need
                stuck = [one for one in list(self._for_slot.values()) if one.record_key == need.record_key]
                if sum(one.cost for one in stuck) >= need.limit.concurrency:
                    return True
        return False


def _is_under(job: Job, need: Need) -> bool:
    if need.key:
        lane = job.record.lane
        return lane.startswith(lanes.BLOCKED) and lanes.waiting(lane).mode == need.slot_for(job.hook)
    return any(not one.key and one.owner == need.limit.owner for one in registry.policy(job.hook).limits)


def _blocks_loop(attempt: RunningAttempt | None) -> bool:
    return bool(attempt and attempt.loop and attempt.loop.is_current)
