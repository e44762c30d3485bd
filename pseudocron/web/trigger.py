"""How runs start in this web process, and what a visit does when it is time to look for work."""

import atexit
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from wsgiref.types import WSGIEnvironment

from pseudocron import context
from pseudocron.context import chosen
from pseudocron.model import lanes
from pseudocron.runner.runner import one_off
from pseudocron.runner.services import Services
from pseudocron.site import hosts
from pseudocron.site.actions import do_action
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.web.loopback import Loopback
from pseudocron.web.timer import FRESH, Background, Timer
from pseudocron.web.tokens import Revocations

WP_GRACE = 2.0  # seconds that a short-lived worker waits at exit for the wp action


class WebServer:
    """Tells whether this is a worker of gunicorn or uWSGI, which replace one that ends, and can end it."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._graceful_stop: signal.Signals | None = None

    def learn(self, environ: WSGIEnvironment) -> None:
        # An ASGI request does not show gunicorn. But if we run the app's loop under it, we are its worker.
        in_asgi_worker = self._site.loop is not None and "gunicorn.arbiter" in sys.modules
        under_gunicorn = os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn/")
        if "gunicorn.socket" in environ or (in_asgi_worker and under_gunicorn):
            self._graceful_stop = signal.SIGTERM
        elif "uwsgi.version" in environ and sys.modules["uwsgi"].masterpid():
            self._graceful_stop = signal.SIGHUP

    @property
    def replaces_workers(self) -> bool:
        return self._graceful_stop is not None

    def retire_worker(self) -> None:
        if self._graceful_stop:
            os.kill(os.getpid(), self._graceful_stop)


class Trigger:
    """Chooses at the first request how runs start (see `mode`), starts the timer, and fires `wp`."""

    def __init__(self, services: Services, on_timer_start: Callable[[], None]) -> None:
        site = self._site = services.site
        self._services, self._on_timer_start = services, on_timer_start
        self._server = WebServer(site)
        self.loopback = Loopback(site, services.schedules)
        self.background = Background(services, self._server)
        self.revocations = Revocations(site)
        self._once = threading.Lock()
        self._timer: Timer | None = None
        self._wp_fired = threading.Lock()  # taken once, and never released
        self.mode = ""  # loopback, thread, inline or off; empty until the first request
        self.frozen = False  # background threads cannot be used

    @property
    def signature(self) -> str:
        return self._services.schedules.signature(self._site.settings.queues)

    def learn(self, environ: WSGIEnvironment) -> None:
        """Note what a request shows of the server."""
        self.loopback.learn(environ)
        self._server.learn(environ)

    def start(self, environ: WSGIEnvironment) -> None:
        """Choose the mode and start its threads. Only the first call in a process does anything."""
        site = self._site
        with self._once:
            if self.mode or context.in_job_process:  # an app may call `cron.start()` as it loads
                return
            role = self._services.processes.role
            role.serves_pages = role.stays = True
            self._server.learn(environ)
            mode: str = site.settings.trigger
            freezes = bool(hosts.threads_freeze(environ))
            if mode == "auto":
                mode = "off" if site.testing else "inline" if freezes else "loopback"
            mode = "off" if site.closed else mode
            self.frozen = mode == "inline" or (mode == "off" and freezes)
            if mode in ("loopback", "thread"):
                self._timer = Timer(
                    self._services, self.background, self.loopback if mode == "loopback" else None
                )
                self._timer.start()
                site.log.guard("start the consumer", self._on_timer_start)
            self.mode = mode
        if not self.frozen and self._wp_fired.acquire(blocking=False) and registry.callbacks("wp"):
            thread = threading.Thread(target=self._fire_wp_when_ready, name="pseudocron-wp", daemon=True)
            thread.start()
            if site.testing:
                thread.join()  # so that a test sees its effects, and is left no thread
            else:
                atexit.register(thread.join, WP_GRACE)

    def visit(self, environ: WSGIEnvironment) -> Callable[[], None] | None:
        """Never waits for the store. Returns what is to be done once the response has been sent."""
        site = self._site
        site.hint.at = time.monotonic() + FRESH
        self.learn(environ)
        if not self.mode:
            self.start(environ)
        else:
            self.nudge()
        if self.mode == "inline" or (self.frozen and not self._wp_fired.locked()):
            return lambda: site.log.guard("run due jobs", lambda: self._after(environ))
        return None

    def nudge(self) -> None:
        """Look now, as a visit would."""
        if self._timer:
            self._timer.visit()

    def fire_wp_once(self) -> bool:
        """Fire the `wp` action in this thread. False if it still waits for the store."""
        site = self._site
        if not self._wp_fired.locked() and self._can_fire_wp() and self._wp_fired.acquire(blocking=False):
            Context().run(self._fire_wp)
            site.notifier.add(lambda: site.hint.set(0), remote=False)
        return self._wp_fired.locked()

    def _after(self, environ: WSGIEnvironment) -> None:
        site = self._site
        self.fire_wp_once()
        if self.mode == "inline":
            site.hint.at = time.monotonic() + FRESH
            wait = self._run_inline_if_due(environ)
            site.hint.at = min(site.hint.at, time.monotonic() + wait)

    def _run_inline_if_due(self, environ: WSGIEnvironment) -> float:
        """Returns the seconds until a visit should look again."""
        poller = self._services.poller
        due = poller.rescue_and_poll(self._site.settings.queues, isolates=False)
        if not poller.wants_runner(due):
            return due.wait
        if not self._hand_over(environ):
            self.drain_inline("inline")
        self.loopback.report()
        return 0

    def after_loopback(self, environ: WSGIEnvironment) -> None:
        """Drain inside this request, and pass what the budget leaves over to another worker."""
        poller, queues = self._services.poller, self._site.settings.queues

        def work() -> None:
            if self.drain_inline("inline") and poller.wants_runner(
                poller.rescue_and_poll(queues, isolates=False)
            ):
                self._hand_over(environ)

        self._site.log.guard("run due jobs", work)

    def drain_inline(self, kind: str) -> int:
        """Run due jobs one at a time, inside this request.

        None starts after half of the host's limit for a request, so that the last one has time to end.
        """
        budget = min(self._site.settings.inline_budget, (hosts.request_limit() or float("inf")) / 2)
        return one_off(self._services, threads=0, kind=kind, budget=budget).drain()

    def _hand_over(self, environ: WSGIEnvironment) -> bool:
        """True if another worker took the run. A lone worker would only wait for itself."""
        has_others = environ.get("wsgi.multiprocess") or environ.get("wsgi.multithread")
        return bool(has_others) and not hosts.freezes_after_response() and self.loopback.spawn()

    def _can_fire_wp(self) -> bool:
        """`wp` fires once and usually schedules events, so it waits for a store that is not up yet."""
        site = self._site
        if site.testing or site.closed or not registry.callbacks("wp"):
            return True
        return site.log.guard("fire the wp action yet", lambda: site.store.count([lanes.KEPT], 1)) is not None

    def _fire_wp_when_ready(self) -> None:
        while not self._can_fire_wp():
            time.sleep(FRESH)
        self._fire_wp()

    def _fire_wp(self) -> None:
        site = self._site
        if registry.callbacks("wp") and not site.closed:
            chosen.set(site)
            try:
                with site.job_context():
                    do_action("wp")
            except (Exception, SystemExit) as error:
                site.log(logging.ERROR, "A callback of the wp action raised", error=error)

    def forget_store(self) -> None:
        self.revocations = Revocations(self._site)

    def close(self) -> None:
        if self._timer:
            self._timer.close()
        self.background.close()
