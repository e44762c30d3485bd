"""The two threads of a web process that start work: `Timer` looks for it, and `Background` runs it."""

import atexit
import os
import threading
import time
from collections.abc import Callable

from pseudocron.runner.options import Options, Server
from pseudocron.runner.planner import Due
from pseudocron.runner.runner import Runner
from pseudocron.runner.services import Services
from pseudocron.site.notifier import LONG_POLL, RECHECK, Waker
from pseudocron.site.registry import registry
from pseudocron.web.loopback import Loopback

LINGER = 0.25  # seconds that a runner waits for more work, so that a busy site does not start one per job
REST = 0.5  # seconds after a failed run, or a store that reads but cannot write would cause a busy loop

FRESH = 1.0  # seconds for which a look at the store is trusted
ATTENTIVE = 0.5  # the same while a runner is at work elsewhere, so that its death is soon seen
PACE = 1.0  # seconds between loopbacks; a run that is needed sooner starts in this process
CALM = 0.05  # seconds for which notifications go unanswered while a runner elsewhere is answering them
PRUNE = 3600.0  # seconds between prunings on a site where nothing runs


class Background:
    """The thread of this web process's one runner. It lives only while there is work."""

    def __init__(self, services: Services, server: Server) -> None:
        self._services, self._site, self._server = services, services.site, server
        self._lock = threading.Lock()
        self._runner: Runner | None = None
        self._again = False
        self._closed = False
        self.on_end: Callable[[], None] = lambda: None

    @property
    def active(self) -> bool:
        return self._runner is not None

    def start(self, kind: str, wait: float = 0.0) -> None:
        """See that a runner looks for work after this call. Waits up to `wait` for it to try the lock."""
        settings, tried = self._site.settings, threading.Event()
        with self._lock:
            if self._runner:
                self._again = True
                self._runner.options.waker.wake()
            if self._runner or self._closed:
                return
            options = Options(
                settings.threads, settings.queues, LINGER if settings.timer else 0, patient=True
            )
            options.server = self._server
            runner = Runner(self._services, kind, options)
            threading.Thread(
                target=self._work, args=(runner, tried), name="pseudocron-runner", daemon=True
            ).start()
            self._runner = runner
        tried.wait(wait)

    def _work(self, runner: Runner, tried: threading.Event) -> None:
        while True:
            drained = self._site.log.guard("run due jobs", lambda: runner.drain(tried.set, background=True))
            tried.set()
            if drained is None and not runner.stopping:
                time.sleep(REST)
            with self._lock:
                again, self._again = self._again, False
                if not again or runner.stopping:
                    self._closed = self._closed or runner.stopping
                    self._runner = None
                    break
        self.on_end()

    def close(self) -> None:
        with self._lock:
            self._closed, runner = True, self._runner
        if runner:
            runner.shut_down()


class Timer:
    """Looks at the store for due work, and starts a run when there is some.

    With the `timer` setting off, it looks only when a visit asks. `site.hint` tells visits when to ask.
    """

    def __init__(self, services: Services, background: Background, loopback: Loopback | None) -> None:
        """Without a `loopback`, runs start in this process."""
        self._services, self._site = services, services.site
        self._background, self._loopback = background, loopback
        self._automatic = services.site.settings.timer
        self._waker = Waker()
        self._recheck_at = 0.0  # work that is added before this may come with no notification of its own
        self._closed = self._listening = False
        self._pid = os.getpid()
        self._spawn_at = self._calm_until = 0.0
        self._prune_at = time.monotonic() + PRUNE
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = threading.Thread(target=self._work, name="pseudocron-timer", daemon=True)
        self._thread.start()

    def visit(self) -> None:
        if not self._automatic:
            self._doubt_hint(time.monotonic())
            self._waker.wake()

    def _doubt_hint(self, looked_at: float) -> None:
        """A look right after a notification may have missed new work, so have the next visit look again."""
        if looked_at <= self._recheck_at:
            self._site.hint.set(0)

    def _notified(self) -> None:
        if self._automatic:
            if not self._background.active:
                self._waker.notified()
        else:
            self._recheck_at = time.monotonic() + RECHECK
            self._site.hint.set(0)

    def _work(self) -> None:
        site = self._site
        self._background.on_end = self._waker.notified if self._automatic else self._notified
        atexit.register(self._leave)
        while not self._closed:
            began, version = time.monotonic(), registry.version
            wait = site.log.guard("look for due jobs", self._look) or FRESH
            if self._automatic:
                self._sleep_until(began + wait, version)
            else:
                site.hint.set(began + wait)
                self._doubt_hint(began)
                self._waker.sleep(None)
            if (calm := self._calm_until - time.monotonic()) > 0:
                time.sleep(calm)
        if self._listening:
            site.notifier.remove(self._notified)

    def _sleep_until(self, deadline: float, version: int) -> None:
        """A handler or schedule that is registered meanwhile sends no notification, so watch for that."""
        while not self._waker.sleep(min(deadline - time.monotonic(), FRESH)):
            if time.monotonic() >= deadline or registry.version != version:
                return

    def _look(self) -> float:
        """Start a run if one is called for. Returns the seconds until the next look."""
        site, background = self._site, self._background
        if not self._listening:
            site.notifier.add(self._notified, remote=True)
            self._listening = True
        if background.active:
            site.notifier.note_work()
            if not self._automatic:
                background.start("thread")
            return FRESH
        due = self._services.poller.rescue_and_poll(site.settings.queues)
        if due.any:
            site.notifier.note_work()
        if self._services.poller.wants_runner(due):
            self._start_run()
        elif due.any:
            self._calm_until = time.monotonic() + CALM
        elif time.monotonic() > self._prune_at:
            self._prune_at = time.monotonic() + PRUNE
            while self._services.reporter.pruner.step(idle=True):
                pass
        if self._loopback:
            site.signer.load()  # now, so that no request has to
        if site.notifier.is_settled:
            site.log.guard("tidy the store", site.store.tidy)
        return min(max(due.wait, 0.001), self._interval(due))

    def _interval(self, due: Due) -> float:
        """The longest wait. `due.wait` covers what is due later, and the end of each runner's lease."""
        site = self._site
        if self._automatic and site.notifier.may_sleep and not site.clock:  # a test's clock may jump
            return LONG_POLL
        return ATTENTIVE if due.runners or due.any else FRESH

    def _start_run(self) -> None:
        loopback, taken = self._loopback, False
        if loopback and time.monotonic() >= self._spawn_at and not self._closed:
            taken = loopback.spawn()
            self._spawn_at = time.monotonic() + PACE
        if not taken and not self._closed:
            self._background.start("thread")
        if loopback:
            loopback.report()

    def _leave(self) -> None:
        self._closed = True
        if self._automatic and self._loopback and self._pid == os.getpid():
            self._loopback.wake_successor()

    def close(self) -> None:
        self._closed = True
        self._waker.wake()
        if self._thread:
            self._thread.join(5)
        atexit.unregister(self._leave)
