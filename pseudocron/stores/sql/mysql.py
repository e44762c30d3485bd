"""The statements for MySQL 8 and MariaDB 10.6 or newer.

Text goes in as hexadecimal literals. They hold nothing but digits whatever the text, the SQL mode and the
character set, and they are many times faster to make than PyMySQL's escapes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from time import monotonic, sleep
from typing import Any, ClassVar

from pseudocron.model.record import Record
from pseudocron.stores.locks import Locked, lock_wait
from pseudocron.stores.protocol import Risk
from pseudocron.stores.sql.dialect import (
    CONNECT_SECONDS,
    LOCK_SECONDS,
    REPLY_SECONDS,
    Cursor,
    Dialect,
    Page,
    ServerDialect,
    one_row,
)

MANY_LANES = 20  # from here on, the server's own skipping is worth asking about
SHORT_LANE = 20  # reading this many records costs less than a subquery for their lane
REMEMBERED_PREFIXES = 100

Head = tuple[bytes, int]  # a lane and its lowest `at`

DUPLICATE_INDEX, DUPLICATE_KEY, SYNTAX_ERROR, DEADLOCK, TABLE_TOO_NEW = 1061, 1062, 1064, 1213, 1412
LOCK_TIMEOUT, LOCKED_NOWAIT = 1205, 3572
CHECK_LOCKS_FOR = 30  # seconds
NAMES_PER_STATEMENT = 500  # from 1,000 on, MariaDB turns an IN list into a join
SAMPLE_LANES = 16
IDLE_SECONDS = 30  # after which the server hangs up, and so frees the rows of a frozen process


class Mysql(ServerDialect):
    name = "mysql"
    driver, extra = "pymysql", "mysql"
    quote = "`"
    connect_defaults: ClassVar[dict[str, Any]] = {
        "connect_timeout": CONNECT_SECONDS,
        "read_timeout": REPLY_SECONDS,
        "write_timeout": REPLY_SECONDS,
    }
    read_clock = "SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    read_identity = "SELECT HEX(CONCAT_WS(' ', @@hostname, @@port, @@server_id, @@datadir)), HEX(DATABASE())"
    idle_seconds = IDLE_SECONDS - 5

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace)
        self.find_table = f"""SELECT 1 FROM information_schema.tables
            WHERE table_schema = DATABASE() AND table_name = '{self.table_name}'"""
        self._by_key = f"{self.table} FORCE INDEX (PRIMARY)"
        self._by_lane = f"{self.table} FORCE INDEX ({self.index})"
        self._insert = f"INSERT INTO {self.table} (`key`, lane, at, body, payload, rev) VALUES "
        self._read_lock = ""
        self._has_snapshot_isolation = False
        self._prefix = ""  # of statements that lock rows
        self._check_locks_until = 0.0
        self._lane_finder = LaneFinder(self._by_lane)

    def set_up(self, connection: Any) -> Cursor:
        if getattr(connection, "_read_timeout", 0) is None:  # from a user's engine; PyMySQL has no setter
            connection._read_timeout = connection._write_timeout = REPLY_SECONDS
        connection.rollback()
        connection.autocommit(True)
        cursor = connection.cursor()
        # No gap locks, so a claim and an enqueue never wait for each other.
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        cursor.execute(
            f"""SET SESSION sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION',
            wait_timeout = {IDLE_SECONDS},
            innodb_lock_wait_timeout = 1, lock_wait_timeout = {LOCK_SECONDS}"""
        )
        self._has_snapshot_isolation = bool(
            one_row(cursor, "SHOW VARIABLES LIKE 'innodb_snapshot_isolation'")
        )
        return cursor

    def for_session(self) -> Dialect:
        """With MariaDB's snapshot isolation, locking a row that is newer than the snapshot ends the caller's
        whole transaction. Our writes check revisions themselves, so they do without it.
        """
        if not self._has_snapshot_isolation:
            return self
        joined = copy(self)
        joined._prefix = "SET STATEMENT innodb_snapshot_isolation = OFF FOR "
        return joined

    def with_fresh_reads(self) -> Dialect:
        """Under REPEATABLE READ only a locking read sees past the transaction's snapshot."""
        if self._read_lock:
            return self
        fresh = copy(self)
        fresh._read_lock = "LOCK IN SHARE MODE"
        return fresh

    def get(self, cursor: Cursor, keys: Sequence[str], payloads: bool) -> list[Record]:
        select = f"{self._prefix}SELECT {_packed(True, payloads)} FROM {self._by_key} WHERE `key`"
        return [
            each for some in _lists(keys) for each in _records(cursor, f"{select} {some} {self._read_lock}")
        ]

    def lanes(self, cursor: Cursor, prefix: str) -> dict[str, int]:
        return self._lane_finder.find(cursor, prefix)

    def next_due(self, cursor: Cursor, page: Page, due: int) -> list[Record]:
        """The first due records of many lanes, without a subquery for each, which is slow.

        A sample of the lanes suggests a time by which enough records are due. One range then reads all lanes
        up to that time. If it gives too many or too few, the subqueries are used after all.
        """
        if len(page.lanes) > 4 * SAMPLE_LANES and not page.after:
            sample = page.lanes[:: len(page.lanes) // SAMPLE_LANES]
            wanted = 2 * page.limit * len(sample) // len(page.lanes) + 2
            seen = super().next_due(cursor, Page(sample, wanted), due)
            until = seen[-1].at if len(seen) == wanted else due
            most = 6 * page.limit + len(page.lanes)
            select = f"SELECT {_packed(False, False)} FROM {self._by_lane} WHERE at <= {until:d} AND lane"
            found: list[Record] = []
            for some in _lists(page.lanes):
                found += _records(cursor, f"{select} {some} LIMIT {most - len(found):d}")
            if len(found) < most and (len(found) >= page.limit or until == due):
                return _first(found, page)
        return super().next_due(cursor, page, due)

    def read_shares(self, cursor: Cursor, page: Page, share: int, due: int, whole: bool) -> list[Record]:
        within = f"at <= {due:d}"
        if page.after:
            at, key = page.after
            beyond = "<" if page.newest else ">"
            within += f" AND (at {beyond} {at:d} OR at = {at:d} AND `key` {beyond} {_text(key)})"
        order = "ORDER BY at DESC, `key` DESC" if page.newest else "ORDER BY at, `key`"
        found: list[Record] = []
        for lanes in _groups(page.lanes):
            each_lane = (
                f"""(SELECT {_packed(whole, page.payloads)} FROM {self._by_lane}
                WHERE lane = {_text(lane)} AND {within} {order} LIMIT {share:d} {self._read_lock})"""
                for lane in lanes
            )
            found += _records(cursor, self._prefix + " UNION ALL ".join(each_lane))
        return _first(found, page)

    def count(self, cursor: Cursor, lanes: Sequence[str], limit: int) -> int:
        total = 0
        for some in _lists(lanes):
            rows = f"SELECT 1 FROM {self._by_lane} WHERE lane {some} LIMIT {limit - total:d}"
            total += one_row(cursor, f"SELECT COUNT(*) FROM ({rows}) AS some_rows")[0]
        return total

    def take(
        self, cursor: Cursor, keys: list[str], lanes: set[str], due: int, into: str, rev: int
    ) -> list[Record]:
        select = f"SELECT {_packed(True, True)} FROM {self._by_key} WHERE at <= {due:d} AND `key`"
        move = f"UPDATE {self._by_key} SET lane = {_text(into)}, rev = {rev:d} WHERE `key`"
        taken = []
        with self.transaction(cursor):
            for some in _lists(keys):
                locked = _records(cursor, f"{select} {some} FOR UPDATE SKIP LOCKED")
                taken += [each for each in locked if each.lane in lanes]
            for some in _lists([each.key for each in taken]):
                cursor.execute(f"{move} {some}")
        for each in taken:
            each.lane, each.rev = into, rev
        return taken

    def write(
        self,
        cursor: Cursor,
        creates: Sequence[Record],
        updates: Sequence[Record],
        deletes: Sequence[Record],
        rev: int,
    ) -> bool:
        """The server waits a second for a row, its shortest limit. A write that may wait longer repeats."""
        wait, began = lock_wait.get(), monotonic()
        while True:
            try:
                if wait is not None and began < self._check_locks_until:
                    self._check_locks(cursor, [each.key for each in (*creates, *updates, *deletes)])
                return super().write(cursor, creates, updates, deletes, rev)
            except Exception as error:
                if not isinstance(error, Locked) and not self.is_lock_timeout(error):
                    raise
                if monotonic() > began + (wait or LOCK_SECONDS):
                    self._check_locks_until = monotonic() + CHECK_LOCKS_FOR
                    return self.failed_write(error)
            sleep(0.002)

    def _check_locks(self, cursor: Cursor, keys: list[str]) -> None:
        """Raises at once if a row is locked. It costs a round trip, so is used only after a lock was met."""
        for some in _lists(keys):  # for the keys alone, the server may walk and lock the whole index
            one_row(cursor, f"SELECT rev FROM {self._by_key} WHERE `key` {some} FOR UPDATE NOWAIT")

    def insert_one(self, cursor: Cursor, record: Record, rev: int) -> bool:
        # Two inserts of a key that was just deleted can deadlock, which `write` handles.
        return self.write(cursor, [record], (), (), rev)

    def insert(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        try:
            rows = ",".join([_row(each, each.payload, rev) for each in batch])
            cursor.execute(f"{self._prefix}{self._insert}{rows}")
        except Exception as error:
            if _code(error) == DUPLICATE_KEY:
                return 0
            raise
        return len(batch)

    def update(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        if len(batch) == 1:
            [only] = batch
            values = f"lane = {_text(only.lane)}, at = {only.at:d}, body = {_text(only.body)}, rev = {rev:d}"
            cursor.execute(f"{self._prefix}UPDATE {self._by_key} SET {values} WHERE {_unchanged(batch)}")
            return int(cursor.rowcount)  # rows found, not rows changed: SQLAlchemy connects with FOUND_ROWS
        # The fastest way to give rows different values. Each brings its expected rev. The server counts 2 for
        # a row that it changes, and less for one that it leaves or inserts, which the caller then rolls back.
        changes = {"lane": "VALUES(lane)", "at": "VALUES(at)", "body": "VALUES(body)", "rev": f"{rev:d}"}
        sets = ", ".join(f"{name} = IF(rev = VALUES(rev), {new}, {name})" for name, new in changes.items())
        rows = ",".join([_row(each, "", each.rev) for each in batch])
        cursor.execute(f"{self._prefix}{self._insert}{rows} ON DUPLICATE KEY UPDATE {sets}")
        return max(int(cursor.rowcount) - len(batch), 0)

    def delete(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        cursor.execute(f"{self._prefix}DELETE {self.table} FROM {self._by_key} WHERE {_unchanged(batch)}")
        return int(cursor.rowcount)

    def in_autocommit(self, connection: Any) -> bool:
        return bool(connection.get_autocommit())

    def is_deadlock(self, error: Exception) -> bool:
        return _code(error) == DEADLOCK

    def has_rolled_back(self, error: Exception) -> bool:
        return self.is_deadlock(error)

    def is_lock_timeout(self, error: Exception) -> bool:
        return _code(error) in (LOCK_TIMEOUT, LOCKED_NOWAIT)

    def describe(self, error: Exception) -> str:
        if _code(error) == SYNTAX_ERROR:  # its message quotes the statement
            return "the server did not understand a statement; it must be MySQL 8 or MariaDB 10.6 or newer"
        if _code(error) == TABLE_TOO_NEW:
            return "the store's table was created after this transaction began; roll back and try again"
        return str(error.args[-1] if error.args else "") or type(error).__name__

    @contextmanager
    def schema_lock(self, cursor: Cursor) -> Iterator[None]:
        """After an error the connection is closed, which lets go of the lock."""
        if not one_row(cursor, f"SELECT GET_LOCK('{self.table_name}', {LOCK_SECONDS})")[0]:
            raise TimeoutError("another process is still creating the table")
        yield
        one_row(cursor, f"SELECT RELEASE_LOCK('{self.table_name}')")

    def create_table(self, cursor: Cursor, table: str, index: str) -> None:
        try:
            super().create_table(cursor, table, index)
        except Exception as error:
            if _code(error) != DUPLICATE_INDEX:  # MySQL has no CREATE INDEX IF NOT EXISTS
                raise

    def risks(self, cursor: Cursor) -> list[Risk]:
        flush, logs, sync = one_row(
            cursor, "SELECT @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog"
        )
        checks = [
            (flush in (0, 2), f"innodb_flush_log_at_trx_commit = {flush}"),
            # With a binary log, recovery rolls back a recent commit that the log lacks.
            (logs and sync != 1, f"sync_binlog = {sync}"),
        ]
        return [
            Risk(f"The server has {setting}, so a crash can lose accepted jobs", "Set it to 1.")
            for found, setting in checks
            if found
        ]


def _code(error: Exception) -> object:
    return error.args[0] if error.args else None


def _text(text: str) -> str:
    return f"X'{text.encode().hex()}'"


def _first(found: list[Record], page: Page) -> list[Record]:
    return sorted(found, key=lambda each: (each.at, each.key), reverse=page.newest)[: page.limit]


def _groups(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[start : start + NAMES_PER_STATEMENT] for start in range(0, len(names), NAMES_PER_STATEMENT))


def _lists(names: Sequence[str]) -> Iterator[str]:
    return (f"IN ({','.join(map(_text, group))})" for group in _groups(names))


def _row(record: Record, payload: str, rev: int) -> str:
    key, lane, body = _text(record.key), _text(record.lane), _text(record.body)
    return f"({key},{lane},{record.at:d},{body},{_text(payload)},{rev:d})"


def _unchanged(batch: Iterable[Record]) -> str:
    by_rev: dict[int, list[str]] = {}
    for each in batch:
        by_rev.setdefault(each.rev, []).append(_text(each.key))
    return " OR ".join(f"rev = {rev:d} AND `key` IN ({','.join(keys)})" for rev, keys in by_rev.items())


def _packed(whole: bool, payloads: bool) -> str:
    """A record as one value, since PyMySQL spends a microsecond on each. Keys, lanes and JSON hold no NUL."""
    rest = "X'', X'', 0" if not whole else "body, payload, rev" if payloads else "body, X'', rev"
    return f"CONCAT_WS(X'00', `key`, lane, at, {rest})"


def _records(cursor: Cursor, statement: str) -> list[Record]:
    cursor.execute(statement)
    rows = (packed.decode().split("\0") for (packed,) in cursor.fetchall())
    return [Record(key, lane, int(at), body, payload, int(rev)) for key, lane, at, body, payload, rev in rows]


class LaneFinder:
    """`Store.lanes` on MySQL, whose GROUP BY reads every record unless its statistics happen to favour skips.

    So this remembers the lanes that it found last time, and asks which lane follows each of them. That is one
    statement, and so one consistent view. If the answers form an unbroken chain, they are complete. If not,
    it learns the new names and asks again.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._last: dict[str, list[bytes]] = {}

    def find(self, cursor: Cursor, prefix: str) -> dict[str, int]:
        start = f"lane >= X'{prefix.encode().hex()}'"
        end = f"lane < X'{prefix.encode().hex()}ff'"  # no UTF-8 text holds the byte FF
        last = self._last.get(prefix, [])
        bounds = {start, *map(_after, last)}
        heads = self._chained(cursor, start, end, bounds, MANY_LANES)
        if heads is None:
            heads = self._grouped(cursor, start, end)
        if heads is None:
            heads = self._scanned(cursor, start, end, len(bounds))
        if heads is None:
            heads = self._chained(cursor, start, end, bounds, math.inf) or []
        if len(self._last) > REMEMBERED_PREFIXES:
            self._last.clear()
        self._last[prefix] = [lane for lane, _ in heads]
        return {lane.decode(): at for lane, at in heads}

    def _grouped(self, cursor: Cursor, start: str, end: str) -> list[Head] | None:
        statement = f"SELECT lane, MIN(at) FROM {self._source} WHERE {start} AND {end} GROUP BY lane"
        if "for group-by" not in str(one_row(cursor, f"EXPLAIN FORMAT=TRADITIONAL {statement}")):
            return None
        cursor.execute(statement)
        return list(cursor.fetchall())

    def _scanned(self, cursor: Cursor, start: str, end: str, expected: int) -> list[Head] | None:
        """Read every record's place, for as long as the lanes prove to be short."""
        while True:
            limit = 2 * SHORT_LANE * expected
            places = f"SELECT lane, at FROM {self._source} WHERE {start} AND {end} LIMIT {limit:d}"
            cursor.execute(f"SELECT lane, MIN(at), COUNT(*) FROM ({places}) AS places GROUP BY lane")
            rows = cursor.fetchall()
            if sum(count for _, _, count in rows) < limit:
                return [(lane, at) for lane, at, _ in rows]
            if len(rows) < 2 * expected:
                return None
            expected = len(rows)

    def _chained(
        self, cursor: Cursor, start: str, end: str, bounds: set[str], most: float
    ) -> list[Head] | None:
        """Gives up once it knows of more than `most` lanes."""
        while len(bounds) <= most:
            first_from = self._first_from(cursor, list(bounds), end)
            heads, bound = [], start
            while head := first_from.get(bound):
                heads.append(head)
                bound = _after(head[0])
            if bound in bounds:
                return heads
            for head in first_from.values():
                while head and (bound := _after(head[0])) not in bounds and len(bounds) <= most:
                    bounds.add(bound)
                    head = self._first_from(cursor, [bound], end).get(bound)
        return None

    def _first_from(self, cursor: Cursor, bounds: list[str], end: str) -> dict[str, Head]:
        probes = (
            f"(SELECT {number}, lane, at FROM {self._source} WHERE {bound} AND {end} "
            "ORDER BY lane, at LIMIT 1)"
            for number, bound in enumerate(bounds)
        )
        cursor.execute(" UNION ALL ".join(probes))
        return {bounds[number]: (lane, at) for number, lane, at in cursor.fetchall()}


def _after(lane: bytes) -> str:
    return f"lane > X'{lane.hex()}'"
