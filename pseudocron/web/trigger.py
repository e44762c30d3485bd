"""Which way runs start in this process, and what a visit does when the hint says to look."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from contextvars import Context
from wsgiref.types import WSGIEnvironment

from pseudocron import hosts, signals
from pseudocron.actions import do_action
from pseudocron.context import chosen
from pseudocron.model import lanes
from pseudocron.registry import registry
from pseudocron.runner.processes.launcher import Launcher
from pseudocron.runner.signals import send
from pseudocron.runtime import Runtime
from pseudocron.web import inline
from pseudocron.web.background import Background
from pseudocron.web.loopback import Loopback
from pseudocron.web.retirement import Retirement
from pseudocron.web.timer import FRESH, Timer

GREETING_GRACE = 2.0  # seconds that a short-lived worker waits at exit for the wp action


class Trigger:
    """Get it with `runtime.per_process(Trigger)`."""

    disabled = False  # in a job process, which serves no pages

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._once = threading.Lock()
        self._timer: Timer | None = None
        self._greeted = threading.Lock()  # taken once, and never released
        self.mode = ""  # loopback, thread, inline or off; empty until the first request
        self.frozen = False  # background threads cannot be used

    def start(self, environ: WSGIEnvironment) -> None:
        """Choose the mode and start its threads. Only the first call in a process does anything."""
        runtime = self._runtime
        with self._once:
            if self.mode or self.disabled:
                return
            role = runtime.per_process(Launcher).role
            role.serves_pages = role.stays = True
            runtime.per_process(Retirement).learn(environ)
            mode: str = runtime.settings.trigger
            freezes = bool(hosts.threads_freeze(environ))
            if mode == "auto":
                mode = "off" if runtime.testing else "inline" if freezes else "loopback"
            mode = "off" if runtime.closed else mode
            self.frozen = mode == "inline" or (mode == "off" and freezes)
            if mode in ("loopback", "thread"):
                self._timer = Timer(runtime, loopback=mode == "loopback")
                self._timer.start()
                send(signals.process_started, runtime, runtime)
            self.mode = mode
        if not self.frozen and self._greeted.acquire(blocking=False) and registry.callbacks("wp"):
            greeter = threading.Thread(target=self._greet_when_ready, name="pseudocron-wp", daemon=True)
            greeter.start()
            if runtime.testing:
                greeter.join()  # so that a test sees its effects, and is left no thread
            else:
                atexit.register(greeter.join, GREETING_GRACE)

    def visit(self, environ: WSGIEnvironment) -> Callable[[], None] | None:
        """Never waits for the store. Returns what is to be done once the response has been sent."""
        runtime = self._runtime
        runtime.hint.at = time.monotonic() + FRESH
        runtime.per_process(Loopback).learn(environ)
        runtime.per_process(Retirement).learn(environ)
        if not self.mode:
            self.start(environ)
        else:
            self.nudge()
        if self.mode == "inline" or (self.frozen and not self._greeted.locked()):
            return lambda: runtime.log.guard("run due jobs", lambda: self._after(environ))
        return None

    def nudge(self) -> None:
        """Look now, as a visit would."""
        if self._timer:
            self._timer.visit()

    def greet_once(self) -> None:
        """What the first request leaves to a thread, on a host that has none."""
        runtime = self._runtime
        if not self._greeted.locked() and self._can_greet() and self._greeted.acquire(blocking=False):
            Context().run(self._greet)
            runtime.notifier.add(lambda: runtime.hint.set(0), remote=False)

    def _after(self, environ: WSGIEnvironment) -> None:
        runtime = self._runtime
        self.greet_once()
        if self.mode == "inline":
            runtime.hint.at = time.monotonic() + FRESH
            wait = inline.after_visit(runtime, environ)
            runtime.hint.at = min(runtime.hint.at, time.monotonic() + wait)

    def _can_greet(self) -> bool:
        """`wp` fires once and usually schedules events, so it waits for a store that is not up yet."""
        runtime = self._runtime
        if runtime.testing or runtime.closed or not registry.callbacks("wp"):
            return True
        return (
            runtime.log.guard("fire the wp action yet", lambda: runtime.store.count([lanes.KEPT], 1))
            is not None
        )

    def _greet_when_ready(self) -> None:
        while not self._can_greet():
            time.sleep(FRESH)
        self._greet()

    def _greet(self) -> None:
        runtime = self._runtime
        if registry.callbacks("wp") and not runtime.closed:
            chosen.set(runtime)
            try:
                with runtime.job_context():
                    do_action("wp")
            except (Exception, SystemExit) as error:
                runtime.log(logging.ERROR, "A callback of the wp action raised", error=error)

    def close(self) -> None:
        if self._timer:
            self._timer.close()
        self._runtime.per_process(Background).close()
