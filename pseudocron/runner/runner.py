"""A runner: takes a lease, drains the queue, lets go, and looks once more."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from pseudocron.jobs.snapshot import Snapshot
from pseudocron.model.errors import StoreError
from pseudocron.model.record import FOREVER
from pseudocron.runner.dispatcher import FLUSH, Dispatcher
from pseudocron.runner.lease import Lease
from pseudocron.runner.options import NEVER, Options
from pseudocron.runner.services import Services, stopping_at_exit
from pseudocron.site import hosts
from pseudocron.util.coroutines import awaiting_loop

# At exit a web worker waits this long for its jobs, since visitors may be waiting for its successor. The
# wait triples each time a job has been interrupted, so that frequent recycling cannot keep it from ending.
FIRST_GRACE = 2.0
LONGEST_GRACE = 20.0
PROCESS_POLL = 0.05  # seconds between looks at whether our job processes have ended
INLINE_LEASE = 300.0  # seconds, where the host's request limit is unknown


class Runner:
    """`kind` says what started it. A "worker" takes no run lock, so any number can work side by side."""

    def __init__(self, services: Services, kind: str, options: Options) -> None:
        self._services, self._site = services, services.site
        self._processes, self._signals = services.processes, services.reporter.signals
        self._kind = kind
        self._pid = os.getpid()
        self._dispatcher: Dispatcher | None = None
        self._idle = threading.Event()
        self._idle.set()
        self.options = options

    @property
    def stopping(self) -> bool:
        return self.options.stopping

    @property
    def has_jobs(self) -> bool:
        return bool(self._dispatcher and self._dispatcher.completer.held)

    def drain(self, locked: Callable[[], None] = lambda: None, *, background: bool = False) -> int:
        """Work until nothing is left, and return how many attempts ran: 0 if another runner has the lock.

        `locked` is called once the lock is taken. In the `background`, it hears notifications from other
        processes, and does not wait for the receivers of signals.
        """
        site, options = self._site, self.options
        self._idle.clear()
        site.notifier.add(options.waker.notified, remote=background)
        options.waker.notified()  # for work whose notification came just before we listened
        try:
            with stopping_at_exit(self):
                if background or self._processes.role.stays:
                    return self._drain(locked, background=background)
                return self._drain_with_processes(locked)
        finally:
            site.notifier.remove(options.waker.notified)
            if self.stopping or not background:
                self._signals.wait(FIRST_GRACE if options.shutting_down else None)
            self._idle.set()

    def _drain_with_processes(self, locked: Callable[[], None]) -> int:
        """The job processes of a script or a command keep to its bounds, and it waits for them."""
        launcher, options = self._processes, self.options
        if launcher.role.is_job_process or not options.isolates:
            return self._drain(locked)
        launcher.role.horizon, launcher.role.stop_by = options.horizon, options.stop_by
        before = launcher.attempts
        try:
            attempts = self._drain(locked, wait_for_processes=True)
        finally:
            launcher.role.horizon, launcher.role.stop_by = FOREVER, NEVER
            launcher.close()
        self._wait_for_processes()
        return attempts + launcher.attempts - before

    def _wait_for_processes(self) -> None:
        """After a signal, only for the grace. A job that needs longer goes on without us."""
        launcher = self._processes
        while launcher.has_children and time.monotonic() < self.options.give_up_at:
            self.options.waker.sleep(PROCESS_POLL)

    def _drain(
        self, locked: Callable[[], None], *, background: bool = False, wait_for_processes: bool = False
    ) -> int:
        options, attempts = self.options, 0
        while not self.stopping and self._services.migration.continue_pass():
            pass  # a store of format 1 is brought up to date first
        while not self.stopping and (lease := self._acquire()):
            locked()
            dispatcher = self._dispatcher = Dispatcher(self._services, lease, options)
            try:
                dispatcher.work()
            finally:
                with suppress(StoreError):  # the lease then runs out by itself
                    lease.release()
            attempts += dispatcher.attempts
            if attempts and not options.threads and self._kind != "call":
                self._processes.note_inline_run()
            # Whoever added work while we held the lock left it to us.
            if self.stopping or options.only is not None:
                break
            if not background:
                self._signals.wait()  # a receiver may add work
            if not self._has_work(wait_for_processes=wait_for_processes):
                break
            if not dispatcher.attempts:
                # What is due may be locked by an open transaction. The caller's own would never end.
                if self._site.open_transaction() and not self._processes.has_children:
                    break
                time.sleep(FLUSH)
        return attempts

    def _has_work(self, *, wait_for_processes: bool) -> bool:
        options, launcher, poller = self.options, self._processes, self._services.poller
        while True:
            waiting = wait_for_processes and launcher.has_children
            if poller.rescue_and_poll(options.queues, options.horizon, isolates=options.isolates).any:
                return True
            if not waiting or self.stopping:
                return False
            options.waker.sleep(PROCESS_POLL)

    def _acquire(self) -> Lease | None:
        site, options = self._site, self.options
        ttl = site.settings.lock_ttl
        if not options.threads:
            ttl = max(ttl, hosts.request_limit() or INLINE_LEASE)
        lease = Lease(site, self._kind, options.threads, ttl)
        lockless = self._kind == "worker" or options.only is not None
        if lease.acquire(() if lockless else self._services.poller.lock_keys(options.queues)):
            return lease
        # The lock's owner may be frozen, and after a step of the clock its lease might never end. A rescue
        # corrects such a lease.
        self._services.rescuer.rescue(Snapshot(site))
        return None

    def stop(self, grace: float) -> None:
        """Claim no more, and hand back what still runs after `grace` seconds. Safe in a signal handler."""
        self.options.shut_down(grace)

    def shut_down(self) -> None:
        held = list(self._dispatcher.completer.held) if self._dispatcher else []
        interruptions = max((claim.data.interruptions for claim in held), default=0)
        grace = min(FIRST_GRACE * 3 ** min(interruptions, 5), LONGEST_GRACE)
        if any(claim.attempt and claim.data.at_most_once for claim in held):
            grace = LONGEST_GRACE  # it has no next attempt, and would wait for a person
        if self._pid == os.getpid():
            self.stop(grace)
            self._idle.wait(grace + 3)


def one_off(
    services: Services,
    *,
    threads: int | None = None,
    queues: Collection[str] | None = None,
    kind: str = "call",
    budget: float = NEVER,
    only: Iterable[str] | None = None,
) -> Runner:
    """A runner for the caller to drain. Schedules tick at most once, so that it always ends.

    With `only`, it takes no run lock, and runs just the jobs with these keys, if they may start now.
    """
    site = services.site
    threads = site.settings.threads if threads is None else threads
    options = Options(threads, queues or site.settings.queues, horizon=site.now())
    options.loop = awaiting_loop()
    options.stop_by = time.monotonic() + budget
    options.only = None if only is None else list(dict.fromkeys(only))
    return Runner(services, kind, options)


class Worker(Runner):
    """A runner that stays until it is stopped."""

    def __init__(
        self, services: Services, *, threads: int | None = None, queues: Collection[str] | None = None
    ) -> None:
        settings = services.site.settings
        options = Options(threads or settings.threads, queues or settings.queues, linger=NEVER, patient=True)
        super().__init__(services, "worker", options)
        services.processes.role.stays = True

    def serve(self) -> None:
        while not self.stopping:
            drained = self._site.log.guard("run due jobs", lambda: self.drain(background=True))
            if drained is None and not self.stopping:
                time.sleep(0.5)
        launcher = self._processes
        launcher.close(at_once=launcher.role.everything)
        self._wait_for_processes()
        if launcher.role.everything:
            launcher.terminate()
