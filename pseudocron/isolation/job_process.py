"""The runner inside a job process. Jobs run on the main thread, where a signal can interrupt them."""

import json
import os
import resource
import select
import signal
import socket
import threading
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from time import monotonic, sleep
from types import FrameType
from typing import Any

from pseudocron.attempt import chain, loops, perform
from pseudocron.attempt.claim import Claim, RunningAttempt
from pseudocron.isolation.watchdog import KILL_AFTER
from pseudocron.model.errors import StoreError
from pseudocron.model.record import SECOND
from pseudocron.runner.dispatcher import Dispatcher
from pseudocron.runner.executors import MainThreadExecutor
from pseudocron.runner.lease import Lease
from pseudocron.runner.options import NEVER, Options
from pseudocron.runner.services import Services
from pseudocron.site import signals
from pseudocron.site.site import Site

_TICK = 0.1
_STARVED = 0.5  # seconds for which a job may keep the GIL from the other threads
# An exception in the middle of these could leave a lock held, or a finished step unwritten.
_UNINTERRUPTIBLE = tuple(f"pseudocron.{name}" for name in ("stores", "runner.completer", "frameworks"))
_BETWEEN_LINKS = "contextlib", chain.__name__, loops.__name__


class _Memory:
    """Tells a leak from what the tasks need, such as a model that one loads at its first job."""

    def __init__(self) -> None:
        self._at_start = self._last = self._peak()
        self._needs: dict[str, int] = {}  # by hook: the most that one job has added

    @staticmethod
    def _peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def has_doubled(self, hook: str) -> bool:
        """Call this after each job."""
        before, self._last = self._last, self._peak()
        self._needs[hook] = max(self._needs.get(hook, 0), self._last - before)
        return self._last > 2 * (self._at_start + sum(self._needs.values()))


def report(parent: socket.socket, **facts: object) -> None:
    with suppress(OSError):  # it has gone
        parent.sendall(json.dumps(facts).encode() + b"\n")


class JobProcess:
    def __init__(
        self, services: Services, lease: Lease, options: Options, parent: socket.socket, deadlines: Any
    ) -> None:
        self._services, self._site = services, services.site
        self._lease, self._parent, self._deadlines = lease, parent, deadlines
        self._role = services.processes.role
        self._options = options
        self._current: RunningAttempt | None = None
        self._main_jobs: set[Claim] = set()
        self._memory = _Memory()
        self._watchdog = os.getppid()
        self._started = 0
        self._monitored_at = monotonic()
        self._serving = True
        self._unclean = False  # a job was stopped by force, and may have left subprocesses

    def serve(self) -> int:
        """Returns the exit status."""
        site = self._site
        signal.signal(signal.SIGUSR1, self._raise_in_job)
        signal.signal(signal.SIGTERM, lambda *_: self._options.shut_down(self._role.grace))
        signal.signal(signal.SIGINT, lambda *_: self._options.shut_down(0))
        signal.signal(signal.SIGVTALRM, self._share_gil)
        signal.siginterrupt(signal.SIGVTALRM, False)
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK, _TICK)  # it counts only the time spent computing
        if not self._role.stays:
            signals.attempts_recorded.connect(self._report_outcomes, site)
        dispatcher = Dispatcher(self._services, self._lease, self._options, self._around_job)
        assert isinstance(dispatcher.executors.main, MainThreadExecutor)
        self._main_jobs = dispatcher.executors.main.jobs
        dispatching = threading.Thread(target=self._dispatch, args=(dispatcher,), daemon=True)
        dispatching.start()
        threading.Thread(target=self._monitor, args=(dispatcher,), daemon=True).start()
        dispatcher.executors.main.serve()
        dispatching.join()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        return int(self._unclean)

    def _dispatch(self, dispatcher: Dispatcher) -> None:
        site = self._site
        site.notifier.add(self._options.waker.notified, remote=True)
        site.log.guard("run isolated jobs", dispatcher.work)
        self._serving = False  # the heartbeat ends, so that nothing can keep this process for ever
        if handed_back := self._current is not None:
            _kill_subprocesses()
        with suppress(StoreError):
            self._lease.release()
        site.notifier.notify()
        self._services.reporter.signals.wait(KILL_AFTER if handed_back else None)
        if handed_back:
            os._exit(1)

    def _around_job(self, attempt: RunningAttempt) -> AbstractContextManager[object]:
        """The outermost link of each chain here."""
        stack = ExitStack()
        if not self._role.stays:
            report(self._parent, started=1)
        if attempt.claim in self._main_jobs:  # else it is a job that ours waits for
            self._current, self._started = attempt, self._started + 1
            if attempt.has_hard_limit:
                self._deadlines[1] = attempt.began + attempt.time_limit / SECOND + KILL_AFTER
            stack.callback(self._after_job, attempt)
        return stack

    def _after_job(self, attempt: RunningAttempt) -> None:
        if attempt.forked:
            return
        self._current, self._deadlines[1] = None, NEVER
        if attempt.stop_raised or self._must_stop(attempt):
            self._unclean = True
            _kill_subprocesses()  # before its outcome lets the next attempt start
        leaks = self._memory.has_doubled(attempt.claim.data.hook)
        if self._unclean or leaks or self._started == self._role.max_jobs:
            self._options.stop_claiming()

    def _report_outcomes(self, _site: Site, claims: list[Claim]) -> None:
        report(self._parent, outcomes=Counter(one.outcome.kind for one in claims if one.outcome))

    def _share_gil(self, _number: int, _frame: FrameType | None) -> None:
        """A regular expression keeps the GIL but runs signal handlers, so the other threads get it here."""
        if monotonic() > self._monitored_at + _STARVED:
            self._monitored_at = monotonic()
            sleep(_TICK / 2)

    def _monitor(self, dispatcher: Dispatcher) -> None:
        orphaned, stopping = False, None
        while self._serving:
            self._monitored_at = monotonic()
            # Past this, others have taken the lease, and the job must not run beside its next attempt.
            if stopping is None or stopping is not self._current:
                self._deadlines[0] = monotonic() + self._site.settings.lock_ttl + KILL_AFTER
            if orphaned:
                sleep(_TICK)
            else:
                orphaned = bool(select.select([self._parent], [], [], _TICK)[0])
            # Its web worker may exit as soon as it has started us. We still run one job, or a site that
            # recycles workers quickly would never run any.
            if (orphaned and (self._started or dispatcher.is_idle)) or os.getppid() != self._watchdog:
                self._options.stop_claiming()
            attempt = self._current
            if attempt and self._must_stop(attempt):
                if stopping is not attempt:
                    self._deadlines[0] = monotonic() + KILL_AFTER
                # Signal only at the second look. A job that checks, as an async one does, stops by itself.
                if stopping is attempt and not attempt.stop_raised:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                stopping = attempt

    @staticmethod
    def _must_stop(attempt: RunningAttempt) -> bool:
        return attempt.claim.stop is not None or (attempt.has_hard_limit and attempt.past_time_limit())

    def _raise_in_job(self, _number: int, frame: FrameType | None) -> None:
        """A signal's handler. If the job is in our own code, the signal comes again a moment later."""
        attempt = self._current
        if not attempt or attempt.stop_raised:
            return
        our_link = self._around_job.__code__, self._after_job.__code__
        if frame and (frame.f_code in our_link or frame.f_globals.get("__name__") in _BETWEEN_LINKS):
            return  # an exception here could skip a link's clean-up
        while frame and not frame.f_globals.get("__name__", "").startswith(_UNINTERRUPTIBLE):
            if frame.f_code is perform.perform.__code__:
                attempt.raise_if_stopped()
            frame = frame.f_back


def _kill_subprocesses() -> None:
    """Here every subprocess is a job's. Only Linux lists them; elsewhere the watchdog kills their group."""
    found = _children_of(os.getpid())
    for pid in found:
        with suppress(OSError):
            os.kill(pid, signal.SIGSTOP)  # before its children are listed, so that it can start no more
        found += _children_of(pid)
    for pid in found:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _children_of(pid: int) -> list[int]:
    found: list[int] = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # that thread has ended
            found += map(int, children.read_text().split())
    return found
