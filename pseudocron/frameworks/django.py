"""What Django sets up and cleans up around a request, done around a job.

Django need not be installed, so this reaches it only through modules that the app has loaded.
"""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any

from pseudocron.attempt.claim import RunningAttempt
from pseudocron.log import Log


def _connections() -> list[Any]:
    """Those of this thread."""
    if not sys.modules["django.conf"].settings.configured:
        return []
    return list(sys.modules["django.db"].connections.all(initialized_only=True))


def own_blocks(connection: Any) -> list[Any]:
    """The open `atomic` blocks, less a TestCase's. Only a private flag tells those apart."""
    return [block for block in connection.atomic_blocks if not block._from_testcase]


def in_transaction() -> bool:
    return any(map(own_blocks, _connections()))


class JobContext:
    """Django drops old and broken connections around each request, and a job needs the same."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def __enter__(self) -> None:
        self._drop_connections()

    def __exit__(self, *_: object) -> None:
        self._drop_connections()

    def _drop_connections(self) -> None:
        for connection in _connections():
            if connection.in_atomic_block:  # as in a TestCase that drains the queue
                continue
            try:
                connection.close_if_unusable_or_obsolete()
            except Exception as error:
                self._log.clean_up_failed(error)


@asynccontextmanager
async def async_job_context(attempt: RunningAttempt) -> AsyncIterator[None]:
    """Under ASGI, a job's queries get a thread and connections of their own, as a request's do.

    Otherwise all jobs would take turns on one connection, which nothing renews once it has broken.
    """
    asgiref, connections = import_module("asgiref.sync"), import_module("django.db").connections
    async with asgiref.ThreadSensitiveContext():
        try:
            yield
        finally:
            guard = asgiref.sync_to_async(attempt.site.log.guard)
            await guard("close a job's connections", connections.close_all)
