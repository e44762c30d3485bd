"""Connections to a database server.

`engine_for` makes an engine of a URL as a provider writes it. `Connector` opens connections and explains
their failures. `SqlPool` holds one process's connections, and no more of them than it needs.
"""

import inspect
import ssl
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection, QueuePool

from pseudocron.model.errors import ConnectionLost, SettingsError, StoreError
from pseudocron.stores.locks import Locked
from pseudocron.stores.sql.dialect import (
    CONNECT_SECONDS,
    REPLY_SECONDS,
    Cursor,
    ServerDialect,
    psycopg_blocks_greenlets,
)

# Providers add these for other languages' clients. We reconnect, and notice a pooler, without being told.
_NOT_FOR_US = ["reconnect", "pgbouncer", "supa"]
_SSL_MODE_NAMES = ["ssl-mode", "ssl_mode", "sslmode", "sslMode"]
_SSL_MODES = ["DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"]
_SSL_FILES = ["ssl_ca", "ssl_cert", "ssl_key"]

T = TypeVar("T")

MAX_CONNECTIONS = 8  # PostgreSQL allows 100 in all by default
SPARE_SECONDS = 5  # how long connections stay open once they are no longer all needed
REFUSED_SECONDS = 5  # how long we make do with the connections that we have, after the server refused one


def engine_for(url: sa.URL, dialect: ServerDialect, driver: str) -> sa.Engine:
    url = url.set(drivername=f"{dialect.name}+{driver}").difference_update_query(_NOT_FOR_US)
    options = {name: value for name, value in dialect.connect_defaults.items() if name not in url.query}
    if driver == "pymysql" and url.password:
        options["password"] = url.password.encode()  # PyMySQL would send Latin-1, and servers expect UTF-8
    try:
        if dialect.name == "mysql":
            url, tls = _take_ssl_mode(url, driver)
            options |= tls
        engine = sa.create_engine(url, poolclass=sa.NullPool, hide_parameters=True, connect_args=options)
    except ImportError as error:
        advice = f"pip install 'pseudocron[{dialect.extra}]'"
        if driver != dialect.driver:
            advice += f" and drop +{driver} from the URL"
        raise SettingsError(f"store needs the {driver} driver, which is missing: {advice}") from error
    except (ValueError, OSError, sa.exc.ArgumentError) as error:
        raise SettingsError(f"store has a malformed option in its URL: {error}") from None
    for name in engine.dialect.create_connect_args(url)[1]:
        if name in url.query and not _is_known(name, driver, engine.dialect.loaded_dbapi):
            raise SettingsError(f"store has the option {name!r} in its URL, which {driver} does not know")
    return engine


def _take_ssl_mode(url: sa.URL, driver: str) -> tuple[sa.URL, dict[str, Any]]:
    """The URL without MySQL's `ssl-mode`, and the driver's options that mean the same."""
    given = [str(url.query[name]).upper() for name in _SSL_MODE_NAMES if name in url.query]
    if not given:
        return url, {}
    mode, url = given[0], url.difference_update_query(_SSL_MODE_NAMES)
    if mode not in _SSL_MODES:
        raise ValueError(f"ssl-mode must be one of {', '.join(_SSL_MODES)}")
    if driver != "pymysql":
        return url, {"ssl_mode": mode}
    if mode == "DISABLED":
        return url, {"ssl_disabled": True}
    if mode == "PREFERRED":  # PyMySQL's default
        return url, {}
    authority, certificate, key = (url.normalized_query.get(name, [None])[0] for name in _SSL_FILES)
    context = ssl.create_default_context(cafile=authority)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL makes do not pass it
    context.check_hostname = mode == "VERIFY_IDENTITY"
    if mode == "REQUIRED" and not authority:
        context.verify_mode = ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(certificate, key)
    return url.difference_update_query(_SSL_FILES), {"ssl": context}


def _is_known(option: str, driver: str, module: Any) -> bool:
    if driver == "pymysql":
        return option in inspect.signature(module.connections.Connection).parameters
    if driver == "psycopg":
        of_libpq = [each.keyword.decode() for each in module.pq.Conninfo.get_defaults()]
        return option in of_libpq or option in inspect.signature(module.connect).parameters
    return True  # the other drivers do not list theirs


class CannotConnect(StoreError):
    """The server gave us no new connection."""


def _in_real_thread(call: Callable[[], Any]) -> Any:
    """Make a blocking call under gevent. Not in gevent's shared pool, which the app needs for DNS."""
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
    """Opens connections through an engine, and turns the driver's errors into ours, without the password."""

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


class SqlPool:
    """QueuePool keeps the connections. The limit is ours, since QueuePool's cannot be lowered for a while."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._pool = QueuePool(
            connector.connect,
            pool_size=MAX_CONNECTIONS,
            max_overflow=-1,
            use_lifo=True,
            reset_on_return=None,  # they are in autocommit mode
        )
        # One idle connection stays checked out, since a checkout would add a sixth to the time of an enqueue.
        self._kept: list[PoolProxiedConnection] = []
        self._turns = threading.Condition()
        self._users = 0  # threads that have a connection, or are opening one
        self._lowered_limit = MAX_CONNECTIONS
        self._lowered_until = 0.0
        self._all_needed_at = 0.0

    def run(self, work: Callable[..., T], /, *args: Any) -> T:
        """Calls `work(cursor, *args)`, and turns the driver's errors into `StoreError`."""
        lent = self._borrow()
        info = lent.info
        try:
            result = work(info["cursor"], *args)
        except self._connector.errors as error:
            failure = self._connector.explain(error, info["cursor"])
            self._discard(lent)
        except Locked:
            self._give_back(lent)
            raise
        except BaseException:
            self._discard(lent)
            raise
        else:
            self._give_back(lent)
            return result
        finally:
            self._end_turn()
        raise failure  # outside `except`, so as not to chain the driver's error, which can quote our values

    def close(self) -> None:
        """Close the connections that are not in use."""
        while lent := self._take_kept():
            lent.close()
        self._pool.dispose()

    def _borrow(self) -> PoolProxiedConnection:
        deadline, tries_left = monotonic() + REPLY_SECONDS, MAX_CONNECTIONS
        while True:
            self._start_turn(deadline)
            began = monotonic()
            try:
                return self._check_out(began)
            except BaseException as error:
                tries_left -= 1
                refused = isinstance(error, CannotConnect) and monotonic() - began < CONNECT_SECONDS
                can_wait = refused and tries_left and self._lower_limit()
                self._end_turn()
                if not can_wait:
                    raise

    def _check_out(self, now: float) -> PoolProxiedConnection:
        lent = self._take_kept() or self._pool.connect()
        if now - lent.info.get("used_at", now) > self._connector.dialect.idle_seconds:
            self._discard(lent)
            lent = self._pool.connect()
        if "cursor" not in lent.info:
            try:
                lent.info["cursor"] = self._connector.set_up(lent.dbapi_connection)
            except BaseException:
                self._discard(lent)
                raise
        if not self._idle_count():
            self._all_needed_at = now
        elif now - self._all_needed_at > SPARE_SECONDS:
            self.close()
        return lent

    def _give_back(self, lent: PoolProxiedConnection) -> None:
        lent.info["used_at"] = monotonic()
        if self._kept:
            lent.close()
        else:
            self._kept.append(lent)

    def _take_kept(self) -> PoolProxiedConnection | None:
        try:
            return self._kept.pop()
        except IndexError:
            return None

    def _idle_count(self) -> int:
        return len(self._kept) + self._pool.checkedin()

    def _discard(self, lent: PoolProxiedConnection) -> None:
        """Close a failed connection, and the idle ones: they may be broken too, and a caller retries once."""
        lent.invalidate()
        self.close()

    def _lower_limit(self) -> bool:
        """Make do with the connections that other threads have or have returned. False if there are none."""
        with self._turns:
            others = self._users - 1 + self._idle_count()
            if others:
                self._lowered_limit = min(others, MAX_CONNECTIONS)
                self._lowered_until = monotonic() + REFUSED_SECONDS
            return others > 0

    def _has_room(self) -> bool:
        return self._users < (self._lowered_limit if monotonic() < self._lowered_until else MAX_CONNECTIONS)

    def _start_turn(self, deadline: float) -> None:
        with self._turns:
            if not self._turns.wait_for(self._has_room, deadline - monotonic()):
                location = self._connector.location
                raise StoreError(f"The store at {location} is too slow: every connection is in use")
            self._users += 1

    def _end_turn(self) -> None:
        with self._turns:
            self._users -= 1
            self._turns.notify()
