"""Opening a connection to a database server, and what its failures mean."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from pseudocron.model.errors import ConnectionLost, StoreError
from pseudocron.stores.sql.dialect import Cursor
from pseudocron.stores.sql.server import ServerDialect, psycopg_blocks_greenlets


class CannotConnect(StoreError):
    """The server gave us no new connection."""


def _in_real_thread(call: Callable[[], Any]) -> Any:
    """In a pool of its own: gevent's shared one also looks up host names for the app."""
    from gevent.threadpool import ThreadPool

    def outcome() -> Any:
        try:
            return call()
        except Exception as error:  # gevent would print it, and it may quote a password
            return error

    pool = ThreadPool(1)
    try:
        result = pool.apply(outcome)
    finally:
        pool.kill()
    if isinstance(result, Exception):
        raise result
    return result


class Connector:
    def __init__(
        self, engine: sa.Engine, dialect: ServerDialect, location: str, prepare: Callable[[Cursor], None]
    ) -> None:
        self.dialect = dialect
        self.location = location
        self.errors: tuple[type[Exception], ...] = engine.dialect.loaded_dbapi.Error, OSError
        self._engine = engine
        self._prepare = prepare

    def connect(self) -> Any:
        """A new connection of the driver, which the caller must `set_up` and close."""
        if self._engine.driver == "psycopg" and psycopg_blocks_greenlets():
            return self._attempt(_in_real_thread, self._detached)
        return self._attempt(self._detached)

    def set_up(self, connection: Any) -> Cursor:
        """The cursor for all work on this connection, once the store is ready for it."""
        cursor = self._attempt(self.dialect.set_up, connection)
        self._attempt(self._prepare, cursor)
        return cursor

    def explain(self, error: Any, cursor: Cursor) -> StoreError:
        """Our error for one of `errors`."""
        if isinstance(error, OSError) or self._engine.dialect.is_disconnect(error, cursor.connection, cursor):
            return ConnectionLost(f"Lost the connection to {self.location}: {self._describe(error)}")
        return StoreError(f"The store at {self.location} failed: {self._describe(error)}")

    def _detached(self) -> Any:
        # A new pool has the engine's way of connecting, and none of the connections that it holds.
        lent = self._engine.pool.recreate().connect()
        connection = lent.dbapi_connection
        lent.detach()
        return connection

    def _attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            return step(*args)
        except StoreError:
            raise
        except Exception as error:
            cause: Any = error.orig if isinstance(error, sa.exc.DBAPIError) else error
        raise CannotConnect(f"Cannot open the store at {self.location}: {self._describe(cause)}")

    def _describe(self, error: Exception) -> str:
        text = " ".join(self.dialect.describe(error).split())
        password = self._engine.url.password
        return text.replace(password, "***") if password else text
