"""A store on a SQL database: its table and format marker, and the protocol's verbs on top of a dialect."""

from collections.abc import Callable, Sequence
from threading import Event
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa
from sqlalchemy.schema import CreateIndex, CreateTable

from pseudocron.model.errors import StoreMissing
from pseudocron.model.record import MAX_KEY_BYTES, MAX_LANE_BYTES, Record
from pseudocron.stores.protocol import FORMAT_VERSION, Position, Store
from pseudocron.stores.sql.dialect import Cursor, Dialect, Page, one_row

FORMAT = "!format"  # the key and lane of the record whose `at` is the version
T = TypeVar("T")


def read_marker(dialect: Dialect, cursor: Cursor, store: Store) -> Record | None:
    """The format marker, if the store exists. Raises if it is missing and has to stay so."""
    has_table = one_row(cursor, dialect.find_table)
    found = dialect.get(cursor, [FORMAT], False) if has_table else []
    if has_table and not found:
        dialect.check_access(cursor)
    if not found and not store.create:
        raise StoreMissing(f"There is no store with the namespace {dialect.namespace!r} at {store.location}")
    return found[0] if found else None


def ensure(dialect: Dialect, cursor: Cursor, store: Store) -> None:
    """Leave the store existing and at this format version. Only reads if it is so already."""
    marker = read_marker(dialect, cursor, store)
    if not marker or store.must_upgrade(marker.at):
        with dialect.schema_lock(cursor):
            create_or_upgrade(dialect, cursor, store)


def create_or_upgrade(dialect: Dialect, cursor: Cursor, store: Store) -> None:
    """As `ensure`, for a caller that keeps other processes out."""
    marker = read_marker(dialect, cursor, store)
    if not marker:
        _create(dialect, cursor)
    elif store.must_upgrade(marker.at):
        dialect.upgrade_table(cursor)
        marker.at = FORMAT_VERSION
        dialect.update(cursor, [marker], marker.rev)


def _create(dialect: Dialect, cursor: Cursor) -> None:
    """The version goes in last, so that on MySQL, where DDL commits, a crash leaves the store not ready."""
    target = sa.URL.create(dialect.name).get_dialect()()
    table = _table(dialect)
    [index] = table.indexes
    statements = (
        CreateTable(table, if_not_exists=True),
        CreateIndex(index, if_not_exists=dialect.name != "mysql"),
    )
    dialect.create_table(cursor, *(str(each.compile(dialect=target)) for each in statements))
    dialect.insert_one(cursor, Record(FORMAT, FORMAT, FORMAT_VERSION, "{}"), 0)


def _table(dialect: Dialect) -> sa.Table:
    def name(size: int) -> sa.Text:
        exact = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
        return exact.with_variant(sa.VARBINARY(size), "mysql")

    # MySQL makes this a LONGBLOB, which no character set can alter.
    text = sa.Text().with_variant(sa.LargeBinary(2**32 - 1), "mysql")
    return sa.Table(
        dialect.table_name,
        sa.MetaData(),
        sa.Column("key", name(MAX_KEY_BYTES), primary_key=True),
        sa.Column("lane", name(MAX_LANE_BYTES), nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("rev", sa.BigInteger, nullable=False),
        sa.Column("body", text, nullable=False),
        sa.Column("payload", text, nullable=False),
        # Every row meets the condition. Only reads by lane state it, which stops PostgreSQL from walking
        # this whole index for a key when its statistics say that the table is empty.
        sa.Index(dialect.index_name, "lane", "at", "key", postgresql_where=sa.text("at >= 0")),
        mysql_engine="InnoDB",
        mysql_row_format="DYNAMIC",
    )


class Run(Protocol):
    """Calls `work(cursor, *args)`, and turns the driver's errors into `StoreError`."""

    def __call__(self, work: Callable[..., T], /, *args: Any) -> T: ...


class SqlStore(Store):
    def __init__(self, location: str, dialect: Dialect, read: Run, change: Run) -> None:
        self.location = location
        self.dialect = dialect
        self._read = read
        self._change = change

    def get(self, keys: Sequence[str], *, payloads: bool = True) -> dict[str, Record]:
        if not keys:
            return {}
        return {each.key: each for each in self._read(self.dialect.get, list(keys), payloads)}

    def lanes(self, prefix: str) -> dict[str, int]:
        found = self._read(self.dialect.lanes, prefix)
        return {
            lane: at for lane, at in found.items() if lane.startswith(prefix) and not lane.startswith("!")
        }

    def scan(
        self,
        lanes: Sequence[str],
        limit: int,
        *,
        after: Position | None = None,
        newest: bool = False,
        payloads: bool = True,
    ) -> list[Record]:
        if not lanes or limit <= 0:
            return []
        return self._read(self.dialect.scan, Page(_distinct(lanes), limit, after, newest, payloads))

    def heads(self, lanes: Sequence[str], each: int) -> list[Record]:
        if not lanes or each <= 0:
            return []
        return self._read(self.dialect.heads, _distinct(lanes), each)

    def count(self, lanes: Sequence[str], limit: int) -> int:
        if not lanes or limit <= 0:
            return 0
        return self._read(self.dialect.count, _distinct(lanes), limit)

    def write(
        self, creates: Sequence[Record], updates: Sequence[Record], deletes: Sequence[Record], rev: int
    ) -> bool:
        if not updates and not deletes:
            if len(creates) == 1:
                return self._change(self.dialect.insert_one, creates[0], rev)
            if not creates:
                return True
        return self._change(self.dialect.write, creates, updates, deletes, rev)

    def claim(self, lanes: Sequence[str], due: int, limit: int, into: str, rev: int) -> list[Record]:
        if not lanes or limit <= 0:
            return []
        return self._change(self.dialect.claim, _distinct(lanes), due, limit, into, rev)

    def notify(self) -> None:
        pass

    def listen(self, callback: Callable[[], None], connected: Event | None = None) -> Callable[[], None]:
        return lambda: None


def _distinct(lanes: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(lanes))
