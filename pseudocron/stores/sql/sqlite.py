"""SQLite's statements."""

import sqlite3
from collections.abc import Sequence
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgspec

from pseudocron.model.record import Record
from pseudocron.stores.sql.dialect import Cursor, Dialect, Page, one_row, to_json

# An update rewrites the whole row, so a payload of this many characters gets a row of its own. That row's
# key is APART before the record's, and the record has APART for a payload.
LARGE_PAYLOAD = 2_000
APART = "!"

_PAYLOAD = attrgetter("payload")
_decode_records = msgspec.json.Decoder(list[Record]).decode


class Sqlite(Dialect):
    """Reads come back as one JSON value: sqlite3 gives up the GIL for each row, and busy threads keep it.

    Writes say OR FAIL, so that SQLite keeps no journal for undoing that one statement. If one fails, its
    whole transaction or savepoint is rolled back anyway.
    """

    name = "sqlite"

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace)
        self.find_table = f"SELECT 1 FROM sqlite_master WHERE name = '{self.table_name}'"
        self._into = f"INTO {self.table} (key, lane, at, body, payload, rev) VALUES"
        self._insert_one = f"INSERT OR IGNORE {self._into} {_rows(6, 1)}"
        self._by_lane = f"{self.table} INDEXED BY {self.index}"

    def create_table(self, cursor: Cursor, table: str, index: str) -> None:
        super().create_table(cursor, table, index)
        cursor.execute(
            f"""CREATE TRIGGER IF NOT EXISTS "{self.namespace}_payloads" AFTER DELETE ON {self.table}
            WHEN old.payload = '{APART}'
            BEGIN DELETE FROM {self.table} WHERE key = '{APART}' || old.key; END"""
        )

    def begin(self) -> str:
        return "BEGIN IMMEDIATE"

    def get(self, cursor: Cursor, keys: Sequence[str], payloads: bool) -> list[Record]:
        match, value = _one_of(keys)
        return self._records(cursor, f"{self.table} WHERE key {match}", (value,), payloads, len(keys))

    def lanes(self, cursor: Cursor, prefix: str) -> dict[str, int]:
        statement = f"""
            WITH RECURSIVE found(name) AS (
                SELECT min(lane) FROM {self.table} WHERE lane >= ?1
                UNION ALL
                SELECT (SELECT min(lane) FROM {self.table} WHERE lane > name)
                FROM found WHERE substr(name, 1, length(?1)) = ?1
            )
            SELECT json_group_object(name, (SELECT min(at) FROM {self.table} WHERE lane = name))
            FROM found WHERE name NOT NULL"""
        found: dict[str, int] = msgspec.json.decode(one_row(cursor, statement, (prefix,))[0])
        return found

    def scan(self, cursor: Cursor, page: Page) -> list[Record]:
        beyond = f"AND (at, key) {'<' if page.newest else '>'} (?, ?)" if page.after else ""
        first, lanes = self._first(page.lanes, beyond, page.newest)
        source = f"{self.table} WHERE rowid IN ({first})"
        values = (lanes, *(page.after or ()), page.limit)
        found = self._records(cursor, source, values, page.payloads, page.limit)
        return sorted(found, key=lambda each: (each.at, each.key), reverse=page.newest)

    def heads(self, cursor: Cursor, lanes: Sequence[str], each: int) -> list[Record]:
        first = f"SELECT rowid FROM {self._by_lane} WHERE lane = name.value ORDER BY at, key LIMIT ?"
        source = f"""(SELECT head.* FROM json_each(?) AS name CROSS JOIN {self.table} AS head
            WHERE head.rowid IN ({first}))"""
        values = to_json(lanes), each
        return self._records(cursor, source, values, False, len(lanes) * each)

    def count(self, cursor: Cursor, lanes: Sequence[str], limit: int) -> int:
        match, value = _one_of(lanes)
        statement = f"SELECT count(*) FROM (SELECT 1 FROM {self._by_lane} WHERE lane {match} LIMIT ?)"
        return int(one_row(cursor, statement, (value, limit))[0])

    def claim(
        self, cursor: Cursor, lanes: Sequence[str], due: int, limit: int, into: str, rev: int
    ) -> list[Record]:
        first, names = self._first(lanes, "AND at <= ?", newest=False)
        chosen = "rowid IN (SELECT value FROM json_each(?))"
        cursor.execute("PRAGMA synchronous = NORMAL")  # the next synced write covers this one
        try:
            with self.transaction(cursor):
                ids = one_row(cursor, f"SELECT json_group_array(rowid) FROM ({first})", (names, due, limit))
                cursor.execute(
                    f"UPDATE OR FAIL {self.table} SET lane = ?, rev = ? WHERE {chosen}", (into, rev, *ids)
                )
                return self._records(cursor, f"{self.table} WHERE {chosen}", ids, True, cursor.rowcount)
        finally:
            cursor.execute("PRAGMA synchronous = FULL")

    def insert_one(self, cursor: Cursor, record: Record, rev: int) -> bool:
        if _is_kept_apart(record.payload):
            return self.write(cursor, [record], (), (), rev)
        values = record.key, record.lane, record.at, record.body, record.payload, rev
        inserted: bool = cursor.execute(self._insert_one, values).rowcount == 1
        return inserted

    def insert(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        values: list[object] = []
        for each in batch:
            if _is_kept_apart(each.payload):
                values += each.key, each.lane, each.at, each.body, APART, rev
                values += APART + each.key, APART, 0, each.payload, "", 0
            else:
                values += each.key, each.lane, each.at, each.body, each.payload, rev
        try:
            cursor.execute(f"INSERT OR FAIL {self._into} {_rows(6, len(values) // 6)}", values)
        except sqlite3.IntegrityError:
            return 0
        return len(batch)

    def update(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        values: list[object] = [rev]
        for each in batch:
            values += each.lane, each.at, each.body, each.key, each.rev
        if len(batch) == 1:
            rest = "lane = ?, at = ?, body = ? WHERE key = ? AND rev = ?"
        else:
            rest = f"""lane = column1, at = column2, body = column3
                FROM (VALUES {_rows(5, len(batch))}) WHERE key = column4 AND rev = column5"""
        return int(cursor.execute(f"UPDATE OR FAIL {self.table} SET rev = ?, {rest}", values).rowcount)

    def delete(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        if len(batch) == 1:
            cursor.execute(
                f"DELETE FROM {self.table} WHERE key = ? AND rev = ?", (batch[0].key, batch[0].rev)
            )
            return int(cursor.rowcount)
        statement = f"""
            DELETE FROM {self.table} WHERE rowid IN (
                SELECT stored.rowid FROM json_each(?) AS given CROSS JOIN {self.table} AS stored
                ON stored.key = given.key AND stored.rev = given.value
            )"""
        revs = to_json({each.key: each.rev for each in batch})
        return int(cursor.execute(statement, (revs,)).rowcount)

    def in_autocommit(self, connection: Any) -> bool:
        manual = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
        return manual and not connection.in_transaction

    def _first(self, lanes: Sequence[str], condition: str, newest: bool) -> tuple[str, str]:
        """A query for the first row ids of some lanes, and its first variable. The last is the limit.

        SQLite leaves a lane as soon as a row misses the top `limit`, so we visit the best lanes first.
        """
        way, best = ("DESC", "max") if newest else ("ASC", "min")
        rest = f"{condition} ORDER BY at {way}, key {way} LIMIT ?"
        if len(lanes) == 1:
            return f"SELECT rowid FROM {self._by_lane} WHERE lane = ? {rest}", lanes[0]
        names = f"""SELECT value FROM json_each(?)
            ORDER BY (SELECT {best}(at) FROM {self.table} WHERE lane = value) {way} LIMIT {len(lanes)}"""
        rows = (
            f"SELECT {self.table}.rowid FROM ({names}) CROSS JOIN {self._by_lane} WHERE lane = value {rest}"
        )
        return rows, to_json(lanes)

    def _records(
        self, cursor: Cursor, source: str, values: Sequence[object], payloads: bool, most: int
    ) -> list[Record]:
        columns = "key, lane, at, body, payload, rev" if payloads else "key, lane, at, body, '', rev"
        if most > 1:
            statement = f"SELECT json_group_array(json_array({columns})) FROM {source}"
            found = _decode_records(one_row(cursor, statement, values)[0])
            if not payloads or APART not in map(_PAYLOAD, found):
                return found
        if payloads:  # row by row, since escaping a large payload costs more than the GIL does
            apart = f"(SELECT body FROM {self.table} WHERE key = '{APART}' || chosen.key)"
            columns = f"key, lane, at, body, iif(payload = '{APART}', {apart}, payload), rev"
        cursor.execute(f"SELECT {columns} FROM (SELECT * FROM {source}) AS chosen", values)
        return list(starmap(Record, cursor.fetchall()))


def _is_kept_apart(payload: str) -> bool:
    return len(payload) >= LARGE_PAYLOAD or payload == APART


def _one_of(names: Sequence[str]) -> tuple[str, str]:
    """A comparison and its one variable, however many names there are."""
    if len(names) == 1:
        return "= ?", names[0]
    return "IN (SELECT value FROM json_each(?))", to_json(names)


@cache
def _rows(width: int, count: int) -> str:
    return ",".join([f"({','.join('?' * width)})"] * count)
