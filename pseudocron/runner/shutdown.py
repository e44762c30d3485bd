"""Stopping runners when Python exits, while their jobs can still use thread and process pools.

Python closes those pools before it calls `atexit` functions. It has no public hook that comes earlier, so
this uses the one that the pools use themselves.
"""

import atexit
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Protocol

from pseudocron.context import live_runtimes
from pseudocron.runner.processes.launcher import Launcher
from pseudocron.runner.signals import SignalSender


class Stoppable(Protocol):
    def stop(self, grace: float) -> None: ...
    def shut_down(self) -> None: ...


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
    for runtime in live_runtimes():
        runtime.per_process(Launcher).close()  # first, so that no job starts on code that is being replaced
    for runner in list(_runners):
        runner.shut_down()
    for runtime in live_runtimes():
        runtime.per_process(SignalSender).close()
