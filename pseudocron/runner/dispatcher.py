"""What a runner does between taking its lease and letting go: it decides what to claim, and when."""

import logging
import time
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic

from pseudocron.attempt.chain import Chains, Link
from pseudocron.attempt.claim import Claim, Edit, JobLoop, RunningAttempt
from pseudocron.attempt.perform import perform, perform_on_loop
from pseudocron.jobs import outcomes, status
from pseudocron.jobs.job import Job
from pseudocron.jobs.outcomes import Outcome
from pseudocron.jobs.transitions import has_expired
from pseudocron.model.errors import StoreError
from pseudocron.model.job import storable
from pseudocron.model.policy import default_backoff
from pseudocron.model.record import SECOND
from pseudocron.runner.claimer import BatchSize, Claimer
from pseudocron.runner.completer import LOCKED, Completer
from pseudocron.runner.executors import Executors, Work
from pseudocron.runner.lease import Lease
from pseudocron.runner.options import NEVER, Options
from pseudocron.runner.planner import Planner
from pseudocron.runner.reporting import dispatching
from pseudocron.runner.services import Services
from pseudocron.runner.upkeep import Every, Upkeep, Waits
from pseudocron.site import signals
from pseudocron.site.notifier import LONG_POLL
from pseudocron.site.registry import registry
from pseudocron.site.site import Site

FLUSH = 0.02  # seconds that an outcome waits for others, well inside the promised 50 ms
WATCH = 0.25  # seconds between looks at slow jobs and, failing a notification, new work
IDLE_POLL = 1.0
SPARE_AFTER = 0.25  # seconds of backlog before other tasks get spare threads
UNLOCK_AFTER = 1.0  # seconds without a free thread before the run lock is given up


class Dispatcher:
    """It is also the `Holder` that each of its attempts is given."""

    def __init__(
        self, services: Services, lease: Lease, options: Options, first_link: Link | None = None
    ) -> None:
        site = self.site = services.site
        self._services, self._lease, self.options = services, lease, options
        self._reporter, self.is_job_process = services.reporter, options.is_job_process
        outermost = [first_link] if first_link else []
        chains = Chains(lambda on_loop: [*outermost, *services.links(on_loop)])
        self.completer = Completer(site, lease.lane)
        self._claimer = Claimer(site, lease.lane, self.completer, chains)
        work = Work(
            self._run, self._run_awaited, self._run_on_loop, self.completer.add, self._advise_isolation
        )
        self.executors = Executors(site, options, services.shared_loop, work)
        on_loop, apps_loop = self.executors.loop, site.loop if options.shares_loop else None
        self.shared_loop = (
            on_loop.loop if on_loop else JobLoop(lambda: apps_loop or services.shared_loop.get())
        )
        self.loop = self.shared_loop if on_loop or options.shares_loop else None
        has_loop = on_loop is not None and options.threads > 0
        self._planner = Planner(site, services.poller, options, lease, has_loop=has_loop)
        self._batch = BatchSize(options.threads)
        self._upkeep = Upkeep(site, options, lease, self.completer, self.executors, self._reporter)
        self._waits = Waits()
        self._relock = Every(WATCH)
        self._active_at = monotonic()
        self._backlog_since = NEVER
        self._failing_since = 0.0
        self._strays = False  # our lane may hold jobs that we do not know of
        self._holds: dict[str, int] = {}  # until when our own jobs have held each limit
        self._stopped = False  # jobs that have not started go back
        self.attempts = 0

    # In a job's thread or task: starting its attempt.

    def _run(self, claim: Claim, awaited: bool = False) -> None:
        try:
            if attempt := self._begin(claim, awaited):
                claim.outcome = Context().run(perform, attempt)
        except Exception as error:
            claim.outcome = self._could_not_start(claim, error)
        finally:
            claim.attempt = None

    def _run_awaited(self, claim: Claim) -> None:
        self._run(claim, awaited=True)

    async def _run_on_loop(self, claim: Claim) -> None:
        try:
            if attempt := self._begin(claim, False):
                attempt.loop = self.loop
                claim.outcome = await perform_on_loop(attempt)
        except Exception as error:
            claim.outcome = self._could_not_start(claim, error)
        finally:
            claim.attempt = None

    def _begin(self, claim: Claim, awaited: bool) -> RunningAttempt | None:
        """None if the job is to go back, or has ended without starting."""
        began, chain, data = monotonic(), claim.chain, claim.data
        if chain is None or claim.stop or began >= self._lease.valid_until:
            return None
        # A runner that is leaving still starts awaited jobs, since those that wait for them must end first.
        if self.options.shutting_down if awaited else self._stopped or began >= self.options.stop_by:
            return None
        now = self.site.now() if self.site.clock else claim.clock_offset + int(began * SECOND)
        if self._holds and any(
            now < self._holds.get(one, 0) for need in claim.needs for one in need.limit.names
        ):
            return None
        if data.expires and has_expired(data, data.started or now):
            claim.outcome = outcomes.expired(now)
            outcomes.log_expired(self.site, claim.record)
        elif data.attempts and data.attempts >= (allowed := data.max_attempts or chain.policy.max_attempts):
            error = f"Its task's max_attempts is now {allowed}, which it has used. {data.error}"
            claim.outcome = Outcome("error", 0, now, error=error)
        else:
            claim.attempt = RunningAttempt(claim, self, chain, now, began)
        return claim.attempt

    def _could_not_start(self, claim: Claim, error: Exception) -> Outcome:
        """A failed attempt. Merely handed back, the job would be claimed again at once, for ever."""
        self.site.log(
            logging.ERROR, "Job %s could not be started", claim.id, error=error, job=claim.log_fields
        )
        text = storable(f"Could not be started: {error!r}", 2000)
        wait = default_backoff(claim.data.attempts + 1)
        return Outcome("error", 0, self.site.now(), error=text, wait=wait, raised=error)

    def _advise_isolation(self, claim: Claim, seconds: float) -> None:
        site, hook, topic = self.site, claim.data.hook, f"computes {claim.data.hook}"
        in_web_worker = self._services.processes.role.serves_pages
        if in_web_worker and not registry.policy(hook).isolate_is_set and not site.log.said_lately(topic):
            site.log.seldom(topic, logging.INFO, "A job of %s computed in a web worker", claim.data.name)
            site.log.guard("leave advice for health", partial(status.note_computing, site, hook, seconds))

    # In a job's thread or task: what its attempt may ask for.

    @property
    def shutting_down(self) -> bool:
        return self.options.shutting_down

    def checkpoint(self, claim: Claim, edit: Edit) -> None:
        self.completer.checkpoint(claim, edit)

    def refresh(self, claim: Claim) -> None:
        self.completer.refresh(claim)

    def sync_soon(self) -> None:
        if self.options.threads:
            self.options.waker.wake()
        else:
            self._upkeep.sync_aside()

    def hold(self, limit: str, until: int) -> None:
        self._holds[limit] = max(until, self._holds.get(limit, 0))

    def begin_wait(self, claim: Claim, job: Job, forever: bool) -> None:
        self._waits.begin(claim, job, forever)
        if self.options.threads:
            self.options.waker.wake()
            return
        with suppress(StoreError):  # without threads, the job that waits does the dispatcher's work
            self._keep_lease()
            self._planner.refresh(holds_jobs=True)
            self._start_awaited()
            self._record()

    def end_wait(self, claim: Claim) -> None:
        self._waits.end(claim)

    # In the runner's own thread.

    def work(self) -> None:
        options = self.options
        try:
            with signals.cancel_requested.connected_to(self._cancel), dispatching(self.options.threads > 0):
                while monotonic() < options.give_up_at:
                    try:
                        more = self._turn()
                    except StoreError as error:
                        self._endure(error)
                        continue
                    except Exception as error:
                        self._outlast(error)
                        continue
                    if self._backed_up:
                        options.waker.sleep(FLUSH)
                    elif more:
                        continue
                    elif self._holds_jobs or (
                        self._claiming and monotonic() < self._active_at + options.linger
                    ):
                        options.waker.sleep(self._wake_at() - monotonic())
                    else:
                        return
        finally:
            self._close()

    @property
    def is_idle(self) -> bool:
        """It has looked for work, and found none."""
        return self._planner.for_threads.now > 0 and not self._planner.backlog and not self._holds_jobs

    @property
    def _claiming(self) -> bool:
        return not self._stopped and self._lease.may_claim

    @property
    def _holds_jobs(self) -> bool:
        return bool(self.completer.held) or self.completer.pending

    @property
    def _backed_up(self) -> bool:
        """Claimed jobs are waiting for threads, or outcomes for the receivers of signals."""
        return self.executors.main.free < 0 or self._reporter.signals.behind

    def _turn(self) -> bool:
        """One round of everything, with no waiting. True if another should follow at once."""
        self.options.waker.clear()  # this turn sees whatever has happened so far
        self._keep_lease()
        if self.executors.main.withdraw(only_stale=not self._stopped):
            self._batch.reset()
        # In a backlog of short jobs, the next batch is claimed first, and runs while the last is written.
        if self._strays or self._has_hold() or not (self._batch.ahead and self._planner.backlog):
            self._record()
        may_start_awaited = monotonic() < self._lease.valid_until and not self.options.shutting_down
        wants_jobs = not self._stopped or (bool(self._waits.needed) and may_start_awaited)
        claimed = wants_jobs and not self._backed_up and self._refill()
        recorded = self._record()
        upkeep = self._upkeep.step(is_idle=self.is_idle, may_prune=self._claiming)
        if not self.options.patient and self.completer.only_waits_for_locks:
            raise StoreError(LOCKED)  # the transaction may be our caller's, so this wait must have an end
        self._failing_since = 0.0
        return claimed or recorded or upkeep

    def _has_hold(self) -> bool:
        """A hold is written with its job's outcome, and other runners know of it only then."""
        return bool(self._holds) and max(self._holds.copy().values()) > self.site.now()

    def _keep_lease(self) -> None:
        lease = self._lease
        if monotonic() >= lease.renew_at:
            lease.renew()
            self._strays |= not lease.resting  # a claim that timed out may have reached the server late
        if lease.lost and not self._stopped:
            self.site.log(logging.WARNING, "This runner lost its lease, and claims no more")
            self.completer.stop_all()
        self._stopped = lease.lost or self.options.stopping or self._upkeep.retiring
        out_of_threads = monotonic() > self._active_at + UNLOCK_AFTER and self.executors.full
        if out_of_threads or (self._stopped and self.completer.held):
            lease.unlock()
        elif not self._claiming and not self._stopped and self._relock.due():
            lease.lock_again()

    def _record(self) -> bool:
        written = self.completer.flush()
        if self._strays or self._claimer.found_damage:
            if self.completer.hand_back_strays():
                self.site.notifier.notify()
            self._strays = self._claimer.found_damage = False
        if not written:
            return False
        self._active_at = monotonic()
        for claim in written if self._holds else ():
            if claim.outcome and claim.outcome.hold:
                # From now on the store says how long it lasts, since an operator may end it.
                limit, until = claim.outcome.hold
                self._holds[limit] = min(until, self.site.now() + SECOND)
        if self.options.threads:
            self._batch.learn(written, self.completer.write_time)
        self.attempts += self._reporter.recorded(written, inline=not self.options.threads)
        for claim in written if not self.options.threads else ():
            if claim.outcome and isinstance(claim.outcome.raised, KeyboardInterrupt):
                raise claim.outcome.raised
        return True

    def _refill(self) -> bool:
        """Do what is due, and claim. True if there may be more to claim at once."""
        planner, only = self._planner, self.options.only
        busy = planner.outdated and planner.refresh(holds_jobs=self._holds_jobs)
        busy = self._start_awaited() or busy
        if self._stopped:
            return False
        if only is not None:
            if key := self._claimer.claim_named(self.executors.main, planner.for_threads, only):
                only.remove(key)
            return bool(key) or busy
        claimed = self._lease.may_claim and self._claim()
        used_up = planner.for_threads.reusable and not planner.for_threads.usable
        return busy or used_up or (claimed and not planner.all_taken)

    def _claim(self) -> bool:
        executors, planner, claimer = self.executors, self._planner, self._claimer
        claimed = claimer.fill(executors.main, planner.for_threads, self._batch.ahead)
        if executors.loop and planner.for_loop.due_lanes:
            claimed = claimer.fill(executors.loop, planner.for_loop, 0) or claimed
        self._backlog_since = min(self._backlog_since, monotonic()) if planner.backlog else NEVER
        if monotonic() > self._backlog_since + SPARE_AFTER:
            for plan in planner.for_threads, planner.for_loop:
                if executors.spare.free > 0 and plan.due_lanes:
                    claimed = claimer.fill_spare(executors.spare, plan) or claimed
        return claimed

    def _start_awaited(self) -> bool:
        """Start jobs that our own are waiting for, since those may hold every thread."""
        claimed = False
        while self._waits.needed:
            _, keys = self._waits.needed.popitem()
            for plan in self._planner.for_threads, self._planner.for_loop:
                if plan.due_lanes and self._claimer.claim_named(self.executors.for_awaited, plan, keys):
                    claimed = True
        return claimed

    def _cancel(self, _site: Site, keys: list[str]) -> None:
        """A cancellation from this process needs no read of the store."""
        for claim in list(self.completer.held):
            if claim.record.key in keys:
                claim.cancel()

    def _wake_at(self) -> float:
        """When to take the next turn if nothing wakes us."""
        options, now = self.options, monotonic()
        # A thread that finishes a job wakes us only if the buffer is empty, so that outcomes come in batches.
        if self.completer.pending or (self._claimer.missed and self._claiming):
            poll_at = now + FLUSH
        elif self.completer.held:
            poll_at = max(self._upkeep.sync.at, now + FLUSH) if now < self._active_at + FLUSH else now + WATCH
        else:
            interval = LONG_POLL if self._lease.resting else IDLE_POLL
            poll_at = min(now + interval, self._active_at + options.linger)
        look_at = NEVER if self._stopped else self._planner.look_at
        return min(poll_at, look_at, self._lease.renew_at, options.give_up_at)

    def _endure(self, error: StoreError) -> None:
        """Wait a little for the store to come back, or raise if there is no longer a reason to."""
        options, now, held = self.options, monotonic(), list(self.completer.held)
        self._strays = True
        self._failing_since = self._failing_since or now
        outage = now - self._failing_since
        message = "The runner cannot use the store, and will retry: %s"
        self.site.log.seldom("store", logging.ERROR, message, error)
        if not held and now >= options.stop_by:
            raise error
        needed = any(claim.attempt for claim in held) or (held and options.patient)
        if not needed and outage > self.site.settings.lock_ttl:
            raise error
        time.sleep(min(0.05 + outage / 4, 0.5))

    def _outlast(self, error: Exception) -> None:
        """Raise only once no job runs, or it would be handed back and run beside its own second run."""
        if not self.executors.busy:
            raise error
        self._strays = True
        self.site.log.seldom("runner", logging.ERROR, "The runner failed, and will retry", error=error)
        time.sleep(WATCH)

    def _close(self) -> None:
        self._stopped = True
        self.executors.close()
        try:
            self._record()
            if self.completer.held:
                self._upkeep.hand_back_running()
        finally:
            self.completer.stop_all()  # also if the store is down, or steps would go on waiting for it
            if self.executors.loop:
                self.executors.loop.cancel_stopped()
                self.executors.loop.wait_for_cancelled()
            self._reporter.stats.flush()
