"""The store as seen from inside a caller's transaction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import sqlalchemy as sa

from pseudocron.model.errors import InvalidInput, StoreError
from pseudocron.model.record import Record
from pseudocron.stores.networked import retry_once
from pseudocron.stores.protocol import Store
from pseudocron.stores.sql.dialect import Conflict, Cursor
from pseudocron.stores.sql.store import SqlStore

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

T = TypeVar("T")


class DriverConnection(NamedTuple):
    """What stands in for a session where a transaction is not SQLAlchemy's."""

    dialect: str
    driver: Any
    error: type[Exception]
    abandon: Callable[[], None]  # tells its owner that the server has rolled the transaction back


@contextmanager
def join(store: SqlStore, session: "Session", admit: Callable[[Cursor], bool]) -> Iterator[Store]:
    """`admit` says whether a cursor is on the store's database, and makes the store ready for it."""
    connection = session if isinstance(session, DriverConnection) else _connection_of(session)
    if not connection or connection.dialect.replace("mariadb", "mysql") != store.dialect.name:
        raise _elsewhere(store)
    driver = connection.driver
    if store.dialect.in_autocommit(driver):
        raise InvalidInput("session= needs a transaction to join, and this session is in autocommit mode")
    with closing(driver.cursor()) as cursor:
        view = JoinedStore(store, cursor, connection)
        if not view.run(admit):
            raise _elsewhere(store)
        yield view


def _connection_of(session: "Session") -> DriverConnection | None:
    from sqlalchemy.orm import Session, scoped_session

    if not isinstance(session, Session | scoped_session):
        raise InvalidInput(f"session= needs a SQLAlchemy Session, not {type(session).__name__}")
    try:
        connection = session.connection()
    except sa.exc.UnboundExecutionError:
        return None
    except sa.exc.DBAPIError as error:
        raise StoreError(f"The session cannot reach its database: {error.orig}") from None
    dialect, driver = connection.dialect, connection.connection.dbapi_connection
    return DriverConnection(dialect.name, driver, dialect.loaded_dbapi.Error, connection.invalidate)


def _elsewhere(store: Store) -> InvalidInput:
    return InvalidInput(
        f"session= is not on the store's database, {store.location}. "
        "Pass on_commit=session to enqueue right after the commit instead."
    )


class JoinedStore(SqlStore):
    def __init__(self, store: SqlStore, cursor: Cursor, connection: DriverConnection) -> None:
        super().__init__(store.location, store.dialect.for_session(), self.run, self.run)
        self._store = store
        self._cursor = cursor
        self._driver_error, self._abandon = connection.error, connection.abandon

    def run(self, work: Callable[..., T], /, *args: Any) -> T:
        try:
            return work(self._cursor, *args)
        except self._driver_error as error:
            cause = self.dialect.describe(error)
            if self.dialect.has_rolled_back(error):
                self._abandon()  # or a caller that catches our error would commit only what it does next
        # Never ConnectionLost: the transaction went with the connection, so a retry cannot help.
        raise StoreError(f"The store at {self.location} failed inside your transaction: {cause}")

    def get(self, keys: Sequence[str], *, payloads: bool = True) -> dict[str, Record]:
        """Read inside the caller's transaction, and past its snapshot if that proves to be out of date.

        An old snapshot may show a unique key as still held. The enqueue would then write nothing, and so drop
        the job. Fresh reads take locks that hold up runners, so they are used only once that is seen.
        """
        found = super().get(keys, payloads=payloads)
        fresh = self.dialect.with_fresh_reads()
        if not found or fresh is self.dialect:
            return found
        if found == retry_once(self._store.get)(list(found), payloads=payloads):
            return found
        self.dialect = fresh
        return super().get(keys, payloads=payloads)

    def write(
        self, creates: Sequence[Record], updates: Sequence[Record], deletes: Sequence[Record], rev: int
    ) -> bool:
        written = self.run(self._write, creates, updates, deletes, rev)
        if not written:
            self.dialect = self.dialect.with_fresh_reads()
        return written

    def _write(self, cursor: Cursor, *changes: Any) -> bool:
        """A deadlock raises and is not retried, since the session keeps the locks that caused it."""
        cursor.execute("SAVEPOINT pseudocron")
        try:
            self.dialect.apply(cursor, *changes)
        except Conflict:
            _undo(cursor)
            return False
        except BaseException:
            with suppress(self._driver_error):  # the whole transaction may be gone
                _undo(cursor)
            raise
        cursor.execute("RELEASE SAVEPOINT pseudocron")
        return True

    def claim(self, lanes: Sequence[str], due: int, limit: int, into: str, rev: int) -> list[Record]:
        raise InvalidInput("Jobs cannot be claimed inside a session's transaction")

    def now(self) -> int:
        return self._store.now()

    def close(self) -> None:
        pass


def _undo(cursor: Cursor) -> None:
    cursor.execute("ROLLBACK TO SAVEPOINT pseudocron")
    cursor.execute("RELEASE SAVEPOINT pseudocron")
