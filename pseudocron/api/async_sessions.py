"""An enqueue from async code, which may join the transaction of an `AsyncSession`.

The enqueue runs in a thread, so that it does not block the loop. An async session's connection works only on
its loop, so each statement of the enqueue is sent back there.
"""

import asyncio
import re
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from pseudocron import context
from pseudocron.api.sessions import AsyncSessionInThread
from pseudocron.model.errors import StoreError
from pseudocron.util.coroutines import in_own_thread, in_thread, named_after, uninterrupted

Params = ParamSpec("Params")
Result = TypeVar("Result")

_PLACEHOLDER = re.compile(r"%(?:\((\w+)\))?s")


def enqueue_twin(function: Callable[Params, Result]) -> Callable[Params, Coroutine[Any, Any, Result]]:
    """`twin`, for a function that takes a job's options as keywords."""

    async def call(*args: Any, **options: Any) -> Result:
        return await enqueue_in_thread(options, lambda **session: function(*args, **options | session))

    return named_after(function, call)


async def enqueue_in_thread(options: Mapping[str, Any], enqueue: Callable[..., Result]) -> Result:
    """Call `enqueue` in a thread. Its keywords replace the session in `options` by one that works there."""
    sessions = {
        option: await _for_thread(given, joins=option == "session")
        for option in ("session", "on_commit")
        if (given := options.get(option))
    }
    if sessions:
        # Its own thread, since it may wait for another transaction's rows. Uninterrupted, since a caller
        # that is cancelled must not get its session back while the thread still uses it.
        return await uninterrupted(in_own_thread(lambda: enqueue(**sessions)))
    return await context.in_transactions_thread(enqueue)


async def _for_thread(given: Any, *, joins: bool) -> object:
    from sqlalchemy.orm import Session, scoped_session  # slow to import, and most apps never need it

    # The async classes are told by their attributes, since importing them needs greenlet.
    is_async_scope = hasattr(given, "session_factory") and not hasattr(given, "run_sync")
    if is_async_scope or isinstance(given, scoped_session):
        given = given()  # before leaving this thread, since a scoped session may belong to it
    # A step looks for open transactions in the caller's context, and would miss one that the thread began.
    session = getattr(given, "sync_session", given)
    if context.running.get() and isinstance(session, Session) and not session.in_transaction():
        session.begin()
    if not hasattr(given, "sync_session"):
        return given
    return AsyncSessionInThread(given.sync_session, await _connection(given) if joins else None, _off_loop)


def _off_loop(call: Callable[[], None]) -> None:
    """For a session's event listener, which SQLAlchemy calls on the loop, in a greenlet that can await."""
    from sqlalchemy.util import await_only

    await_only(uninterrupted(in_thread(call)))


async def _connection(session: Any) -> object:
    from sqlalchemy.exc import DBAPIError, UnboundExecutionError

    from pseudocron.stores.sql.joined import DriverConnection

    try:
        connection = await session.connection()
    except UnboundExecutionError:
        return session.sync_session  # the store then refuses it, with its usual message
    except DBAPIError as error:
        raise StoreError(f"The session cannot reach its database: {error.orig}") from None
    dialect, driver = connection.dialect, _Connection(connection)
    return DriverConnection(dialect.name, driver, dialect.loaded_dbapi.Error, driver.invalidate)


class _Connection:
    """An `AsyncConnection` as a DB-API connection for another thread."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._pooled = connection.sync_connection.connection
        self._loop = asyncio.get_running_loop()

    def __getattr__(self, name: str) -> Any:
        """Pass on the driver's own attributes, which tell the store of autocommit and open transactions."""
        adapter = self._pooled.dbapi_connection
        return getattr(adapter if hasattr(adapter, name) else self._pooled.driver_connection, name)

    def cursor(self) -> "_Cursor":
        return _Cursor(self)

    def invalidate(self) -> None:
        asyncio.run_coroutine_threadsafe(self._connection.invalidate(), self._loop).result()

    def execute(self, statement: str, *values: Any) -> tuple[list[Any], int]:
        """The statement's rows, and how many it changed."""
        if values and self._connection.dialect.paramstyle == "numeric_dollar":
            statement, *values = _numbered(statement, values[0])  # type: ignore[assignment]

        def on_loop(_: object) -> tuple[list[Any], int]:
            cursor = self._pooled.cursor()
            try:
                cursor.execute(statement, *values)
                return list(cursor.fetchall()) if cursor.description else [], cursor.rowcount
            finally:
                cursor.close()

        return asyncio.run_coroutine_threadsafe(self._connection.run_sync(on_loop), self._loop).result()  # type: ignore[no-any-return]


class _Cursor:
    def __init__(self, connection: _Connection) -> None:
        self.connection = connection
        self.rowcount = -1
        self._rows: list[Any] = []

    def execute(self, statement: str, *values: Any) -> "_Cursor":
        self._rows, self.rowcount = self.connection.execute(statement, *values)
        return self

    def fetchall(self) -> list[Any]:
        return self._rows

    def close(self) -> None:
        pass


def _numbered(statement: str, values: Sequence[object] | Mapping[str, object]) -> tuple[str, list[object]]:
    """Our statements have psycopg's placeholders, and asyncpg takes $1, $2 and so on."""
    numbers: dict[Any, int] = {}  # by the name or position of each value

    def number(placeholder: re.Match[str]) -> str:
        return f"${numbers.setdefault(placeholder[1] or len(numbers), len(numbers) + 1)}"

    return _PLACEHOLDER.sub(number, statement), [values[key] for key in numbers]
