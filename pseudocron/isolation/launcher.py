"""Which jobs go to job processes, and starting those processes."""

import json
import logging
import os
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any, NamedTuple

from pseudocron.isolation import slots, watchdog
from pseudocron.isolation.app import AppNotFound, AppSource, environment, find_app, python, working_directory
from pseudocron.jobs import status
from pseudocron.jobs.snapshot import DueLane, Snapshot, read_lease
from pseudocron.model import lanes
from pseudocron.model.record import digest
from pseudocron.runner.options import Division, Role
from pseudocron.runner.rescuer import Rescuer
from pseudocron.schedules.declared import DeclaredSchedules
from pseudocron.site import hosts, signals
from pseudocron.site.registry import registry
from pseudocron.site.site import Site

IDLE_SECONDS = 60.0
_EXPLAIN_EVERY = 3600.0  # seconds; health forgets a reason after a day
_INLINE = "Jobs run inside requests on this host. Give them to `{command} worker` on another"


class _Child(NamedTuple):
    process: "subprocess.Popen[bytes]"
    channel: socket.socket


class Launcher:
    def __init__(self, site: Site, schedules: DeclaredSchedules, rescuer: Rescuer) -> None:
        self._site, self._schedules, self._rescuer = site, schedules, rescuer
        self.role = Role(site.settings.processes)
        self._id = secrets.token_hex(8)
        self._source: AppSource | None = None
        self._not_found = ""  # why there is no source
        self._children: dict[threading.Thread, _Child] = {}  # by the thread that waits for each
        self._explain_at = 0.0
        self._folder = working_directory()  # now, since a job may change it
        self.attempts = 0  # that our processes have started, unless this process stays

    def obstacle(self) -> str:
        """Why no process can be started from this one, or nothing."""
        site = self._site
        if not self.role.processes:
            return "The `processes` setting is 0"
        if site.settings.trigger == "inline" or hosts.threads_freeze({}):
            return _INLINE
        if not hasattr(os, "fork"):
            return "A job process needs fork(), which Windows lacks. Run the site on Linux to isolate jobs"
        if not self._folder or not (self._folder == working_directory() or os.path.isdir(self._folder)):
            return "The folder that this process started in has been deleted. Restart it"
        if self._source is None and not self._not_found:
            try:
                self._source = find_app(site, may_rerun_main=self.role.stays)
            except AppNotFound as error:
                self._not_found = str(error)
        return self._not_found

    def divide(
        self, snapshot: Snapshot, due_lanes: list[DueLane], queues: Collection[str] | None
    ) -> Division:
        """Take out the lanes whose jobs are for job processes, and see whether those need another."""
        role, site = self.role, self._site
        isolated = (
            due_lanes if role.everything else [one for one in due_lanes if registry.policy(one.hook).isolate]
        )
        if role.is_job_process:
            return Division(isolated)
        if not isolated or site.testing or site.clock:
            return Division(due_lanes)
        if reason := self.obstacle():
            return Division(
                due_lanes, partial(self._explain, reason) if monotonic() > self._explain_at else None
            )
        # A machine's processes are shared by all of its web workers that run the same code.
        pool = (
            self._id if role.everything else digest(self._schedules.signature(queues), socket.gethostname())
        )
        isolated = [one for one in isolated if not snapshot.has_no_process(pool, one.hook)]
        if not isolated:
            return Division(due_lanes)
        taken = {one.lane for one in isolated}
        here = [one for one in due_lanes if one.lane not in taken]
        keys = slots.slot_keys(pool, role.processes)
        leases = [read_lease(record.body) for record in chain(*snapshot.leases) if record.key in keys]
        if len(leases) == len(keys):
            return Division(here)
        if len(self._children) >= role.processes:  # one has given up its lease, and is still exiting
            return Division(here, watch=True)
        free = [lease for lease in leases if lease.token not in snapshot.running]
        # While a process is warm and free, start no other: it may finish the backlog before that has loaded.
        if any(not lease.starting_in for lease in free) or not self._more_than(len(free), isolated):
            return Division(here, watch=True)
        return Division(here, partial(self._launch, pool, keys, queues))

    def _more_than(self, number: int, due_lanes: list[DueLane]) -> bool:
        """Whether more than this many jobs could start now."""
        if not number:
            return True
        unlimited = [
            one.lane
            for one in due_lanes
            if one.lane.startswith(lanes.READY) and not registry.policy(one.hook).limits
        ]
        others = len({one.hook for one in due_lanes if one.lane not in unlimited})
        return others + (self._site.store.count(unlimited, number + 1) if unlimited else 0) > number

    def _explain(self, reason: str) -> None:
        status.note_no_process(self._site, reason)
        self._explain_at = monotonic() + _EXPLAIN_EVERY

    def note_inline_run(self) -> None:
        """A run inside a request takes isolated jobs too."""
        site = self._site
        if monotonic() <= self._explain_at or site.testing or site.clock:
            return
        if any(handler.policy.isolate for handler in list(registry.handlers.values())):
            reason = _INLINE.format(command=site.command)
            site.log.guard("leave advice for health", partial(self._explain, reason))

    def _launch(self, pool: str, keys: list[str], queues: Collection[str] | None) -> None:
        site, role, token = self._site, self.role, secrets.token_hex(8)
        if not (key := slots.reserve(site, keys, token, pool)):
            return
        assert self._source
        orders = {
            "app": self._source._asdict(),
            "path": [os.path.normpath(os.path.join(self._folder, folder)) for folder in sys.path],
            "store": slots.store_address(site),
            "slots": keys,
            "lease": [key, token, pool],
            "hooks": list(registry.handlers),
            "modules": _handler_modules(),
            "queues": queues and list(queues),
            "role": vars(role),
            "linger": IDLE_SECONDS if role.stays else 0,
            "gevent": "gevent.monkey" in sys.modules,
            "server_log": _server_log(),
        }
        try:
            child = _start(orders, self._folder)
        except OSError as error:
            status.note_no_process(site, f"A job process could not be started: {error}", pool)
            self._rescuer.rescue_known_dead(key, token, "could not be started")
            return
        thread = threading.Thread(
            target=self._reap, args=(key, token, pool), name="pseudocron-reaper", daemon=True
        )
        self._children[thread] = child
        self._rescuer.watched.add(token)
        thread.start()

    def _reap(self, key: str, token: str, pool: str) -> None:
        site, thread = self._site, threading.current_thread()
        process, channel = self._children[thread]
        try:
            while not _has_report(channel, slots.RESERVED_SECONDS / 3):
                site.log.guard("keep a job process's place", partial(slots.renew, site, key, token))
            outcomes, facts = Counter[str](), dict[str, Any]()
            for report in _reports(channel):
                self.attempts += report.get("started", 0)
                outcomes.update(report.get("outcomes", ()))
                facts |= report
            ending = facts.get("error") or facts.get("ending", "ended")
            stopped = -process.wait() in watchdog.STOP_SIGNALS or facts.get("stopped")
            if "key" not in facts and not stopped:
                reason = f"A job process {ending}. Set `app` to what loads the site"
                site.log.guard("leave advice for health", partial(status.note_no_process, site, reason, pool))
            free = partial(self._rescuer.rescue_known_dead, facts.get("key", key), token, ending)
            site.log.guard("free a job process's lease", free)
            signals.send(signals.process_ended, site, site.log, outcomes=outcomes)
        finally:
            self._rescuer.watched.discard(token)
            del self._children[thread]
            channel.close()

    @property
    def has_children(self) -> bool:
        return bool(self._children)

    def close(self, *, at_once: bool = False) -> None:
        """Let each process finish its job and exit. `at_once` is a shutdown, so a job stops at a step."""
        for child in list(self._children.values()):
            if at_once:
                child.process.terminate()
            with suppress(OSError):
                child.channel.shutdown(socket.SHUT_WR)

    def terminate(self) -> None:
        """Have the running jobs handed back now, and wait for that."""
        children, deadline = dict(self._children), monotonic() + watchdog.KILL_AFTER + 1
        # A signal that closely follows another may go to a thread other than the main one. If the main thread
        # is blocked, Python then runs no handler until the next signal.
        while (left := [thread for thread in children if thread.is_alive()]) and monotonic() < deadline:
            for thread in left:
                children[thread].process.send_signal(signal.SIGINT)
            left[0].join(1)


def _start(orders: dict[str, Any], folder: str) -> _Child:
    ours, theirs = socket.socketpair()
    try:
        with theirs:
            process = subprocess.Popen(
                [python(), "-P", watchdog.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=None if folder == working_directory() else folder,  # this user may be unable to enter it
                env=environment(),
            )
    except OSError:
        ours.close()
        raise
    with suppress(OSError):  # it has ended already, and its reaper will find out why
        ours.sendall(json.dumps(orders).encode() + b"\n")
    return _Child(process, ours)


def _has_report(channel: socket.socket, seconds: float) -> bool:
    """Also true once the process has ended."""
    with selectors.DefaultSelector() as selector:
        selector.register(channel, selectors.EVENT_READ)
        return bool(selector.select(seconds))


def _reports(channel: socket.socket) -> Iterator[dict[str, Any]]:
    with suppress(OSError), channel.makefile("rb") as lines:
        for line in lines:
            yield (report := json.loads(line))
            if "ending" in report:
                return  # a process that a job forked may keep the other end open


def _handler_modules() -> list[str]:
    """A site may import some only as it serves a page, as Django does with its views."""
    callbacks = (callback for handler in list(registry.handlers.values()) for callback in handler.registered)
    names = {getattr(callback.function, "__module__", "") for callback in callbacks} - {"__main__"}
    return [name for name, module in list(sys.modules.items()) if name in names and module.__spec__]


def _server_log() -> dict[str, Any] | None:
    """Apps often borrow the handlers of gunicorn's logger, which a job process must then have too."""
    logger = logging.getLogger("gunicorn.error")
    if not logger.handlers:
        return None
    files = [one.baseFilename for one in logger.handlers if isinstance(one, logging.FileHandler)]
    return {"level": logger.level, "file": files[0] if files else None}
