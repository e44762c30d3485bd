"""One SQLite connection, shared by threads and closed before every fork.

It waits for other writers, unless the write lock is held by a transaction of the caller's own.
"""

import os
import random
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import event
from sqlalchemy.pool import ConnectionPoolEntry, Pool

from pseudocron.context import running
from pseudocron.model.errors import StoreError
from pseudocron.util.per_process import PerProcess

# For each SQLite connection that one of SQLAlchemy's pools has lent, the thread and the job that took it.
_lent: weakref.WeakKeyDictionary[ConnectionPoolEntry, tuple[int, object]] = weakref.WeakKeyDictionary()
T = TypeVar("T")
PATIENCE_SECONDS = 15.0
_SUSPICIOUS_SECONDS = 0.1
_BUSY = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL}


@event.listens_for(Pool, "checkout")
def _lend(connection: object, entry: ConnectionPoolEntry, _: object) -> None:
    if isinstance(connection, sqlite3.Connection):
        _lent[entry] = threading.get_ident(), running.get()


@event.listens_for(Pool, "checkin")
def _take_back(_: object, entry: ConnectionPoolEntry) -> None:
    _lent.pop(entry, None)


def held_here(path: Path) -> bool:
    """Whether a transaction that this thread or job has open holds the write lock on the file."""
    for connection in _own_connections():
        with suppress(sqlite3.Error, OSError):  # closed, or not a file
            if isinstance(connection, sqlite3.Connection) and connection.in_transaction:
                for _, name, file in connection.execute("PRAGMA database_list").fetchall():
                    if file and os.path.samefile(file, path) and _is_writing(connection, name):
                        return True
    return False


def _own_connections() -> list[object]:
    found: list[object] = []
    if _lent:
        for reference in _lent.keyrefs():  # a copy, since other threads change the dictionary
            if (entry := reference()) and _is_ours(*_lent.get(entry, (0, None))):
                found.append(entry.dbapi_connection)
    if "django.db.backends.sqlite3.base" in sys.modules and sys.modules["django.conf"].settings.configured:
        found += [each.connection for each in sys.modules["django.db"].connections.all(initialized_only=True)]
    return found


def _is_ours(thread: int, job: object) -> bool:
    """A job on a shared event loop uses the store from another thread than its own."""
    return thread == threading.get_ident() or (job is not None and job is running.get())


class _FirstStep(Exception):
    """Ends a backup, and carries the status of its first step."""


def _is_writing(connection: sqlite3.Connection, database: str) -> bool:
    """Python has no sqlite3_txn_state, but SQLite refuses to back up from a connection that is writing.

    A step of one page changes nothing in the caller's transaction, and does not start its snapshot.
    """

    def stop(status: int, remaining: int, total: int) -> None:
        raise _FirstStep(status)

    try:
        with closing(sqlite3.connect(":memory:")) as nowhere:
            connection.backup(nowhere, pages=1, progress=stop, name=database)
    except _FirstStep as step:
        return step.args[0] in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
    return False


_jitter = random.SystemRandom()  # leaves the application's seeded generator alone


def is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _BUSY


class _State:
    """One process's connection, and the lock by which its threads take turns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.cursor: sqlite3.Cursor | None = None

    def close(self) -> None:
        cursor, self.cursor = self.cursor, None
        if cursor:
            with suppress(sqlite3.Error):
                cursor.close()
            cursor.connection.close()


class Link:
    """SQLite never waits for a lock here. We sleep between tries, which lets greenlets and forks proceed."""

    def __init__(self, location: str, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self._path = path
        self._location = location
        self._connect = connect
        self._state = PerProcess(self._new_state)
        self._keeps_open = True
        with _registry_lock:
            _links.add(self)

    def run(self, work: Callable[..., T], /, *args: Any) -> T:
        state = self._state.get()
        started = None
        while True:
            if not state.lock.acquire(True, PATIENCE_SECONDS):
                raise StoreError(f"The store at {self._location} is locked by another thread")
            try:
                return work(state.cursor or self._open(state), *args)
            except (sqlite3.Error, OSError) as error:
                cause = str(error)
                busy = is_busy(error)
                if not busy:
                    state.close()
            except BaseException:
                state.close()  # which ends a transaction that was interrupted
                raise
            finally:
                if not self._keeps_open:
                    state.close()
                state.lock.release()
            started = started or time.monotonic()
            waited = time.monotonic() - started
            if not busy or waited > PATIENCE_SECONDS:
                raise StoreError(f"The store at {self._location} failed: {cause}")
            if waited > _SUSPICIOUS_SECONDS and held_here(self._path):
                raise StoreError(
                    f"The store at {self._location} is locked by this thread's own open transaction. "
                    "Commit that first, or pass session= to the enqueue."
                )
            # Short, random pauses find the gaps between a busy writer's transactions; back-off would starve.
            time.sleep(_jitter.uniform(0, 0.001 if waited < 2 else 0.005))

    def close(self) -> None:
        if lock := self.suspend():
            lock.release()

    def suspend(self) -> "threading.Lock | None":
        """Close the connection, and keep it closed until the returned lock is released."""
        state = self._state.get()
        if not state.lock.acquire(True, PATIENCE_SECONDS):
            return None
        state.close()
        return state.lock

    def _open(self, state: _State) -> sqlite3.Cursor:
        # uWSGI's master forks its workers without running Python's fork hooks.
        uwsgi = sys.modules.get("uwsgi")
        self._keeps_open = not (uwsgi and hasattr(uwsgi, "worker_id") and uwsgi.worker_id() == 0)
        state.cursor = self._connect().cursor()
        return state.cursor

    def _new_state(self) -> _State:
        """Only a fork that skipped the hooks leaves a child with its parent's connection.

        While that stays open, SQLite believes that this process holds its parent's locks, and takes none.
        """
        with _registry_lock:
            for inherited in self._state.inherited:
                inherited.close()
        return _State()


_links: weakref.WeakSet[Link] = weakref.WeakSet()
_registry_lock = threading.RLock()
_suspended: list[threading.Lock] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    _suspended.extend(lock for link in list(_links) if (lock := link.suspend()))


def _in_parent() -> None:
    while _suspended:
        _suspended.pop().release()
    _registry_lock.release()


def _in_child() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()
    _suspended.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
