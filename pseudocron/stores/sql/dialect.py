"""The statements that a database must supply, and the steps that are the same on all of them."""

import re
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import msgspec

from pseudocron.model.errors import SettingsError
from pseudocron.model.record import FOREVER, Record
from pseudocron.stores.locks import Locked, lock_wait
from pseudocron.stores.protocol import Position, Risk

Cursor = Any  # a DB-API cursor

BATCH_ROWS = 256  # far below every limit on variables, and each size is a statement that SQLite caches
BATCH_CHARACTERS = 250_000  # keeps a statement within MySQL's max_allowed_packet

_BODY, _PAYLOAD = attrgetter("body"), attrgetter("payload")
CONNECT_SECONDS = 5
LOCK_SECONDS = 10  # how long the server lets a statement wait
REPLY_SECONDS = 15  # how long we wait for a server that says nothing


class Page(NamedTuple):
    """Which records of some lanes to read: the arguments of `Store.scan`."""

    lanes: Sequence[str]
    limit: int
    after: Position | None = None
    newest: bool = False
    payloads: bool = True


class Conflict(Exception):
    """A conditional write met a record that was not as expected."""


class Dialect(ABC):
    """Each method runs on the cursor that it is given, and lets the driver's errors pass."""

    name: str  # as SQLAlchemy knows it
    quote = '"'
    find_table: str  # gives a row if the table exists

    def __init__(self, namespace: str) -> None:
        if not re.fullmatch(r"[\w-]{1,50}", namespace, re.ASCII):
            raise SettingsError("namespace may hold only letters, digits, _ and -")
        self.namespace = namespace
        self.table_name, self.index_name = f"{namespace}_records", f"{namespace}_lanes"
        self.table = f"{self.quote}{self.table_name}{self.quote}"
        self.index = f"{self.quote}{self.index_name}{self.quote}"

    @abstractmethod
    def get(self, cursor: Cursor, keys: Sequence[str], payloads: bool) -> list[Record]: ...

    @abstractmethod
    def lanes(self, cursor: Cursor, prefix: str) -> dict[str, int]:
        """As `Store.lanes`, but it may also give lanes outside the prefix."""

    @abstractmethod
    def scan(self, cursor: Cursor, page: Page) -> list[Record]: ...

    @abstractmethod
    def heads(self, cursor: Cursor, lanes: Sequence[str], each: int) -> list[Record]: ...

    @abstractmethod
    def count(self, cursor: Cursor, lanes: Sequence[str], limit: int) -> int: ...

    @abstractmethod
    def claim(
        self, cursor: Cursor, lanes: Sequence[str], due: int, limit: int, into: str, rev: int
    ) -> list[Record]: ...

    @abstractmethod
    def insert_one(self, cursor: Cursor, record: Record, rev: int) -> bool:
        """One statement, so it needs no transaction. False if the key exists."""

    @abstractmethod
    def insert(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        """Like `update` and `delete`, this returns how many records met their condition."""

    @abstractmethod
    def update(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int: ...

    @abstractmethod
    def delete(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int: ...

    @abstractmethod
    def in_autocommit(self, connection: Any) -> bool:
        """Whether a caller's connection has no transaction for us to join."""

    def is_deadlock(self, error: Exception) -> bool:
        return False

    def has_rolled_back(self, error: Exception) -> bool:
        """Whether the server has ended the whole transaction, and lets the next statement begin another."""
        return False

    def is_lock_timeout(self, error: Exception) -> bool:
        return False

    def failed_write(self, error: Exception) -> bool:
        """False, as `Store.write` returns it, for an error that calls for another try. Raises any other."""
        if isinstance(error, Conflict) or self.is_deadlock(error):
            return False
        if self.is_lock_timeout(error) and lock_wait.get() is not None:
            raise Locked from None
        raise error

    def describe(self, error: Exception) -> str:
        """The cause of a driver's error, without any value that we sent."""
        return str(error)

    def for_session(self) -> "Dialect":
        """A dialect for use inside a caller's transaction."""
        return self

    def with_fresh_reads(self) -> "Dialect":
        """A dialect whose reads, inside a caller's transaction, see what a write collided with."""
        return self

    def apply(
        self,
        cursor: Cursor,
        creates: Sequence[Record],
        updates: Sequence[Record],
        deletes: Sequence[Record],
        rev: int,
    ) -> None:
        """Make the changes, or raise `Conflict` and leave the caller to roll back."""
        for change, records in (self.update, updates), (self.delete, deletes), (self.insert, creates):
            if not records:
                continue
            for batch in _batches(records):
                if change(cursor, batch, rev) != len(batch):
                    raise Conflict

    def write(
        self,
        cursor: Cursor,
        creates: Sequence[Record],
        updates: Sequence[Record],
        deletes: Sequence[Record],
        rev: int,
    ) -> bool:
        try:
            if len(creates) + len(updates) + len(deletes) == 1:  # one statement is atomic by itself
                self.apply(cursor, creates, updates, deletes, rev)
            else:
                with self.transaction(cursor):
                    self.apply(cursor, creates, updates, deletes, rev)
        except Exception as error:
            return self.failed_write(error)
        return True

    def begin(self) -> str:
        return "BEGIN"

    @contextmanager
    def transaction(self, cursor: Cursor) -> Iterator[None]:
        cursor.execute(self.begin())
        try:
            yield
            cursor.execute("COMMIT")
        except TimeoutError:
            raise  # the server does not answer, and would not answer a ROLLBACK
        except Exception:
            with suppress(Exception):  # the database may have rolled back already, or be gone
                cursor.execute("ROLLBACK")
            raise

    @contextmanager
    def schema_lock(self, cursor: Cursor) -> Iterator[None]:
        """Keep out other processes that want to create or upgrade the table."""
        with self.transaction(cursor):
            yield

    def create_table(self, cursor: Cursor, table: str, index: str) -> None:
        cursor.execute(table)
        cursor.execute(index)

    def upgrade_table(self, cursor: Cursor) -> None:  # noqa: B027
        """Give a table of an older format what `create_table` gives a new one."""

    def check_access(self, cursor: Cursor) -> None:  # noqa: B027
        """Raise if the table reads as empty only because this user may not see its rows."""


def one_row(cursor: Cursor, statement: str, *values: Any) -> Any:
    """The statement's first row or None. Reading to the end also ends SQLite's read transaction."""
    cursor.execute(statement, *values)
    rows = cursor.fetchall()
    return rows[0] if rows else None


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def fits_one_statement(records: Sequence[Record]) -> bool:
    if len(records) > BATCH_ROWS:
        return False
    return sum(map(len, map(_BODY, records))) + sum(map(len, map(_PAYLOAD, records))) <= BATCH_CHARACTERS


def _batches(records: Sequence[Record]) -> list[Sequence[Record]]:
    if len(records) == 1 or fits_one_statement(records):
        return [records]
    size = BATCH_ROWS if len(records) > BATCH_ROWS else (len(records) + 1) // 2
    parts = (records[start : start + size] for start in range(0, len(records), size))
    return [batch for part in parts for batch in _batches(part)]


def psycopg_blocks_greenlets() -> bool:
    """Under `gunicorn -k gevent --preload`, psycopg is imported before gevent patches anything.

    It then waits for the server in C, which stops every greenlet, so a silent database would hold up pages.
    """
    monkey, waiting = sys.modules.get("gevent.monkey"), sys.modules.get("psycopg.waiting")
    return bool(
        monkey and waiting and monkey.is_module_patched("select") and waiting.wait.__name__ == "wait_c"
    )


class ServerDialect(Dialect):
    driver: str  # the default one, as SQLAlchemy names it
    extra: str  # of this package, which installs that driver
    connect_defaults: ClassVar[dict[str, Any]]
    read_clock: str  # microseconds since 1970
    read_identity: str  # equal on two connections only if they see the same table
    idle_seconds = float("inf")  # how long the server is sure to keep an unused connection

    @abstractmethod
    def set_up(self, connection: Any) -> Cursor:
        """Make a new connection ours: autocommit, READ COMMITTED and time limits."""

    @abstractmethod
    def risks(self, cursor: Cursor) -> list[Risk]: ...

    @abstractmethod
    def read_shares(self, cursor: Cursor, page: Page, share: int, due: int, whole: bool) -> list[Record]:
        """The page, made from at most `share` records of each lane. Unless `whole`, only their places."""

    @abstractmethod
    def take(
        self, cursor: Cursor, keys: list[str], lanes: set[str], due: int, into: str, rev: int
    ) -> list[Record]:
        """Claim those of the keys that are still due in these lanes, and that nobody else has locked."""

    def scan(self, cursor: Cursor, page: Page) -> list[Record]:
        return self._merge(cursor, page, FOREVER, whole=True)

    def heads(self, cursor: Cursor, lanes: Sequence[str], each: int) -> list[Record]:
        page = Page(lanes, sys.maxsize, payloads=False)
        return self.read_shares(cursor, page, each, FOREVER, whole=True)

    def claim(
        self, cursor: Cursor, lanes: Sequence[str], due: int, limit: int, into: str, rev: int
    ) -> list[Record]:
        page = Page(lanes, limit)
        while first := self.next_due(cursor, page, due):
            keys, their_lanes = [each.key for each in first], {each.lane for each in first}
            try:
                if taken := self.take(cursor, keys, their_lanes, due, into, rev):
                    return taken
            except Exception as error:
                if self.is_deadlock(error):
                    break  # nothing was taken, and the runner looks again
                raise
            page = page._replace(after=(first[-1].at, first[-1].key))  # another runner got them all
        return []

    def next_due(self, cursor: Cursor, page: Page, due: int) -> list[Record]:
        """The places of the records that a claim should try to take."""
        return self._merge(cursor, page, due, whole=False)

    def _merge(self, cursor: Cursor, page: Page, due: int, whole: bool) -> list[Record]:
        """Read a small share of each lane, then more of the lanes that made the page, until it is exact.

        Reading `limit` records from each of 500 lanes would make the cost depend on the backlog.
        """
        share = 1
        while True:
            share = min(max(share * 4, 3 * page.limit // len(page.lanes)), page.limit)
            found = self.read_shares(cursor, page, share, due, whole)
            used = Counter([each.lane for each in found])
            if share == page.limit or share not in used.values():
                return found
            page = page._replace(lanes=list(used))
