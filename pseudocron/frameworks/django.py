"""What Django sets up and cleans up around a request, done around a job.

Django need not be installed, so this reaches it only through modules that the app has loaded.
"""

import os
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from typing import Any

from pseudocron import context
from pseudocron.attempt.claim import RunningAttempt
from pseudocron.frameworks import django_sqlite
from pseudocron.log import Log

_REUSE = 600  # seconds; as long as Django's pool keeps an idle connection
_thread = threading.local()


def _is_configured() -> bool:
    return bool(sys.modules["django.conf"].settings.configured)


def _connections() -> list[Any]:
    """Those of this thread."""
    return list(sys.modules["django.db"].connections.all(initialized_only=True)) if _is_configured() else []


def own_blocks(connection: Any) -> list[Any]:
    """The open `atomic` blocks, less a TestCase's. Only a private flag tells those apart."""
    return [block for block in connection.atomic_blocks if not block._from_testcase]


def in_transaction() -> bool:
    return any(map(own_blocks, _connections()))


class _OwnConnections:
    """Those of one of pseudocron's threads. They take nothing from pages, and end with the thread."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self.used: list[Any] = []
        connections = sys.modules["django.db"].connections
        for alias in _shared_with_pages():
            connection = connections[alias]
            given = connection.settings_dict
            if given["OPTIONS"].get("pool"):
                # Jobs hold a connection for long, and Django's pool has four. So each thread keeps its own.
                own = {"OPTIONS": given["OPTIONS"] | {"pool": False}, "CONN_MAX_AGE": _REUSE}
                connection.settings_dict = given | own | {"CONN_HEALTH_CHECKS": True}
            if django_sqlite.is_needed(given):
                connection.execute_wrappers.append(django_sqlite.give_way)

    def __del__(self) -> None:
        """Django would leave a lasting connection open until the garbage collector found it."""
        if self._pid == os.getpid():  # a fork drops the other threads, whose connections are the parent's
            for connection in self.used:
                connection.inc_thread_sharing()  # under gevent, another greenlet may get here
                with suppress(Exception):
                    connection.close()


def _shared_with_pages() -> list[str]:
    """The aliases of the databases where a job would take a connection or a lock that a page needs."""
    databases = sys.modules["django.db"].connections.settings if _is_configured() else {}
    return [
        alias
        for alias, one in databases.items()
        if one["OPTIONS"].get("pool") or django_sqlite.is_needed(one)
    ]


def _take_thread() -> None:
    if not hasattr(_thread, "connections"):
        _thread.connections = _OwnConnections()


class JobContext:
    """Django drops old and broken connections around each request, and a job needs the same."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def __enter__(self) -> None:
        # An inline run is in the thread of a request or a test, whose connections are not ours to change.
        if threading.current_thread().name.startswith("pseudocron-") or context.in_job_process:
            _take_thread()
        self._drop_old(_connections())

    def __exit__(self, *_: object) -> None:
        self._drop_old(used := _connections())
        if own := getattr(_thread, "connections", None):
            own.used = used

    def _drop_old(self, connections: list[Any]) -> None:
        for connection in connections:
            if connection.connection is None or connection.in_atomic_block:  # as in a TestCase that drains
                continue
            try:
                connection.close_if_unusable_or_obsolete()
            except Exception as error:
                self._log.clean_up_failed(error)


@asynccontextmanager
async def async_job_context(attempt: RunningAttempt) -> AsyncIterator[None]:
    """On a shared loop, a job's queries get a thread and connections of their own, as a request's do.

    Otherwise all jobs would take turns on one connection, which nothing renews once it has broken.
    """
    asgiref, connections = import_module("asgiref.sync"), sys.modules["django.db"].connections
    async with asgiref.ThreadSensitiveContext():
        if _shared_with_pages():
            await asgiref.sync_to_async(_take_thread)()
        try:
            yield
        finally:
            if _is_configured():
                guard = asgiref.sync_to_async(attempt.site.log.guard)
                await guard("close a job's connections", connections.close_all)
