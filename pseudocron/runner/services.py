"""What the runners of one site share in one process, and stopping them when that process exits or forks."""

import atexit
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Protocol
from weakref import WeakSet

from pseudocron import context
from pseudocron.attempt.chain import Link
from pseudocron.jobs.pruning import Pruner
from pseudocron.jobs.requests import Releaser
from pseudocron.migration import Migration
from pseudocron.runner.executors import SharedLoop
from pseudocron.runner.options import JobProcesses
from pseudocron.runner.planner import Poller
from pseudocron.runner.reporting import Reporter
from pseudocron.runner.rescuer import Rescuer
from pseudocron.schedules.declared import DeclaredSchedules
from pseudocron.site.site import Site
from pseudocron.util.per_process import PerProcess


class Services:
    def __init__(
        self,
        site: Site,
        schedules: DeclaredSchedules,
        reporter: Reporter,
        rescuer: Rescuer,
        releaser: Releaser,
        processes: JobProcesses,
        links: Callable[[bool], Sequence[Link]],
    ) -> None:
        self.site, self.schedules, self.reporter, self.rescuer = site, schedules, reporter, rescuer
        self.releaser, self.processes, self.links = releaser, processes, links
        self.poller = Poller(site, schedules, reporter, rescuer, processes)
        self.migration = Migration(site)
        self.shared_loop = SharedLoop()
        _services.get().add(self)

    def forget_store(self) -> None:
        """The site has changed to another store, so what was read from the last one no longer holds."""
        self.schedules.forget_store()
        self.poller.forget_store()
        self.migration, self.reporter.pruner = Migration(self.site), Pruner(self.site)

    def close(self) -> None:
        self.processes.close()
        self.shared_loop.close()
        self.reporter.signals.close()
        self.reporter.stats.flush()


class Stoppable(Protocol):
    @property
    def has_jobs(self) -> bool: ...

    def stop(self, grace: float) -> None: ...

    def shut_down(self) -> None: ...


_services = PerProcess[WeakSet[Services]](WeakSet)
_runners: set[Stoppable] = set()
_exiting = threading.Event()


@contextmanager
def stopping_at_exit(runner: Stoppable) -> Iterator[None]:
    _register()
    _runners.add(runner)
    if _exiting.is_set() and threading.current_thread().daemon:
        runner.stop(0)
    try:
        yield
    finally:
        _runners.discard(runner)


@cache
def _register() -> None:
    """Jobs may use thread and process pools while they end, and Python closes those before it calls `atexit`.

    No public hook comes earlier, so this uses the one that the pools use themselves.
    """
    with suppress(RuntimeError):  # Python is exiting already
        # The last hook to be registered is the first to run.
        import_module("concurrent.futures.thread")
        import_module("concurrent.futures.process")
        threading._register_atexit(_before_pools_close)  # type: ignore[attr-defined]


def _before_pools_close() -> None:
    """Only the main thread has ended, and a program may go on in another, as a server in a thread does."""
    # An idle pool's thread is no daemon, but is about to end. Nothing public tells it from the program's own.
    pool_threads = {
        *import_module("concurrent.futures.thread")._threads_queues,
        *import_module("concurrent.futures.process")._threads_wakeups,
    }
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    if all(thread.daemon or thread in pool_threads for thread in others):
        _stop_all()


@atexit.register
def _stop_all() -> None:
    _exiting.set()
    for services in list(_services.get()):
        services.processes.close()  # first, so that no job starts on code that is being replaced
        services.releaser.close()
    for runner in list(_runners):
        runner.shut_down()
    for services in list(_services.get()):
        services.reporter.signals.close()


_forking = threading.local()


def _before_fork() -> None:
    # A job's process pool replaces its workers from a thread of its own, where we cannot see the job.
    # Servers fork from the main thread.
    by_helper = threading.current_thread() is not threading.main_thread() and (
        context.in_job_process or any(runner.has_jobs for runner in list(_runners))
    )
    _forking.for_job = by_helper or context.running.get() is not None


def _in_child() -> None:
    """A child inherits the server's SIGTERM handler, with which the job could not terminate it."""
    if getattr(_forking, "for_job", False) and callable(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
