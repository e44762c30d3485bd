"""The SQL store on a PostgreSQL or MySQL server. On PostgreSQL it also listens, and vacuums its table."""

import selectors
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from threading import Event
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

import sqlalchemy as sa

from pseudocron.log import logger
from pseudocron.model.errors import ConnectionLost, SettingsError, StoreError
from pseudocron.model.record import Record
from pseudocron.stores.networked import ServerClock, retry_once
from pseudocron.stores.notifications import Announcer, Notifications, start_listener
from pseudocron.stores.protocol import Risk, Store
from pseudocron.stores.sql import store
from pseudocron.stores.sql.connections import CannotConnect, Connector, SqlPool, engine_for
from pseudocron.stores.sql.dialect import Cursor, ServerDialect, one_row
from pseudocron.stores.sql.joined import join
from pseudocron.stores.sql.mysql import Mysql
from pseudocron.stores.sql.postgres import PooledCursor, Postgres
from pseudocron.stores.sql.store import Run, SqlStore
from pseudocron.util.per_process import PerProcess

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

# A listener pings, since a proxy drops idle clients, and answers keepalives for a server that has vanished.
PING_SECONDS = 55

JOBS_BETWEEN = 20_000  # claimed jobs between two vacuums
_VACUUM_REST = 5  # a vacuum is costly (it reads both indexes), so wait this many times its length

T = TypeVar("T")

DIALECTS: dict[str, Callable[[str], ServerDialect]] = {
    "postgresql": Postgres,
    "postgres": Postgres,
    "mysql": Mysql,
    "mariadb": Mysql,
}
DRIVERS = {"postgresql": ["psycopg", "psycopg2"], "mysql": ["pymysql", "mysqldb"]}


class ServerStore(SqlStore):
    dialect: ServerDialect

    def __init__(self, backend: str, url: sa.URL, engine: sa.Engine | None, namespace: str) -> None:
        if backend not in DIALECTS:
            raise SettingsError(f"store is an engine for {backend}; use SQLite, PostgreSQL, MySQL or MariaDB")
        dialect = DIALECTS[backend](namespace)
        driver = engine.driver if engine else url.drivername.partition("+")[2] or dialect.driver
        if driver not in DRIVERS[dialect.name] or (engine and engine.dialect.is_async):
            usable = " or ".join(DRIVERS[dialect.name])
            raise SettingsError(f"store cannot use the driver {driver}; use {usable}, without asyncio")
        if dialect.name == "mysql" and not engine and not url.database:
            raise SettingsError("store names no database; use mysql://user:password@host/name")
        socket = url.query.get("host") or url.query.get("unix_socket")
        place = sa.URL.create(dialect.name, host=url.host, port=url.port, database=url.database)
        location = f"{place} on {socket}" if socket else str(place)
        engine = engine or engine_for(url, dialect, driver)
        self._connector = Connector(engine, dialect, location, self._prepare)
        self._pool = PerProcess(partial(SqlPool, self._connector))
        super().__init__(location, dialect, self._run, self._run)
        self._clock = ServerClock(lambda: int(self._read(one_row, dialect.read_clock)[0]))
        self._announcer = Announcer(self._send_notification)
        self._identity: tuple[object, ...] | None = None
        self._vacuum = Vacuum(self._run, dialect.table) if isinstance(dialect, Postgres) else None

    def now(self) -> int:
        return self._clock.now()

    def write(
        self, creates: Sequence[Record], updates: Sequence[Record], deletes: Sequence[Record], rev: int
    ) -> bool:
        if creates:
            self._announcer.before_create()
        return super().write(creates, updates, deletes, rev)

    def claim(self, lanes: Sequence[str], due: int, limit: int, into: str, rev: int) -> list[Record]:
        claimed = super().claim(lanes, due, limit, into, rev)
        if self._vacuum:
            self._vacuum.note(len(claimed))
        return claimed

    def notify(self) -> None:
        self._announcer.notify()

    def _send_notification(self) -> None:
        if not isinstance(self.dialect, Postgres):
            return
        try:
            self._read(lambda cursor: cursor.execute(f"NOTIFY {self.dialect.table}"))
        except (CannotConnect, ConnectionLost):
            raise
        except StoreError as error:  # such as a full queue of notifications, which need not stop a write
            logger.debug("Could not notify: %s", error)

    def listen(self, callback: Callable[[], None], connected: Event | None = None) -> Callable[[], None]:
        if isinstance(self.dialect, Postgres):
            return _listen_on_postgres(self._connector, self.dialect.table, callback, connected)
        return super().listen(callback)

    def close(self) -> None:
        self._pool.get().close()

    def risks(self) -> list[Risk]:
        return self._read(self.dialect.risks)

    def join(self, session: "Session") -> AbstractContextManager[Store]:
        if self._identity is None:
            # This creates the table. A session whose snapshot is older than the table could not see it.
            self._identify()
        with suppress(StoreError):  # the session's own connection may still work
            self._announcer.before_create()
        return join(self, session, self._admit)

    def _run(self, work: Callable[..., T], /, *args: Any) -> T:
        return self._pool.get().run(work, *args)

    def _admit(self, cursor: Cursor) -> bool:
        """Whether a session's cursor is on our database.

        One database has many URLs, so this asks the server. A restart changes its answer, so on a mismatch we
        ask for our own again.
        """
        theirs = tuple(one_row(cursor, self.dialect.read_identity))
        return theirs == self._identity or theirs == self._identify()

    def _identify(self) -> tuple[object, ...]:
        self._identity = tuple(retry_once(self._read)(one_row, self.dialect.read_identity))
        return self._identity

    def _prepare(self, cursor: Cursor) -> None:
        store.ensure(self.dialect, cursor, self)


def _listen_on_postgres(
    connector: Connector, channel: str, callback: Callable[[], None], connected: threading.Event | None
) -> Callable[[], None]:
    def subscribe(stopped: threading.Event) -> Notifications:
        with closing(connector.connect()) as connection:
            cursor = connector.set_up(connection)
            if not isinstance(cursor, PooledCursor):
                cursor.execute(f"LISTEN {channel}")
                yield from _notifications(cursor, stopped)
        # Behind a pooler, LISTEN would stay on a session that the app uses next. So callers poll.
        stopped.wait()

    return start_listener(subscribe, callback, connected=connected)


def _notifications(cursor: Cursor, stopped: threading.Event) -> Notifications:
    connection = cursor.connection
    if hasattr(connection, "add_notify_handler"):  # psycopg 3
        heard: list[object] = []
        connection.add_notify_handler(heard.append)
    else:
        heard = connection.notifies
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        yield
        while not stopped.is_set():
            ping_at = monotonic() + PING_SECONDS
            while not (selector.select(1) or stopped.is_set() or monotonic() > ping_at):
                pass
            cursor.execute("SELECT")  # reads what has arrived, and serves as the ping
            if heard:
                heard.clear()
                yield


class Vacuum:
    """Vacuums PostgreSQL's table during a long drain.

    Every job leaves dead index entries at the head of its lane, and each claim has to pass them. Autovacuum
    looks once a minute, which can be a million jobs later.
    """

    def __init__(self, run: Run, table: str) -> None:
        self._run = run
        # It blocks no reads or writes. For a user who does not own the table it does nothing.
        self._statement = f"VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON) {table}"
        self._claimed = 0
        self._rest_until = 0.0
        self._thread = threading.Thread()

    def note(self, claimed: int) -> None:
        self._claimed += claimed
        if self._claimed >= JOBS_BETWEEN and not self._thread.is_alive() and monotonic() > self._rest_until:
            self._claimed = 0
            self._thread = thread = threading.Thread(
                target=self._vacuum, name="pseudocron-vacuum", daemon=True
            )
            with suppress(RuntimeError):  # no thread can start, which leaves it to autovacuum
                thread.start()

    def _vacuum(self) -> None:
        began = monotonic()
        try:
            self._run(lambda cursor: cursor.execute(self._statement))
        except StoreError as error:
            logger.debug("Could not vacuum: %s", error)
        self._rest_until = monotonic() + _VACUUM_REST * (monotonic() - began)
