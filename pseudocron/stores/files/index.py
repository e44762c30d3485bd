"""The file store's records, as an `Index` of four sorted tables.

A `Table` is a sorted map that is kept in small files, its pages, of which only a few are in memory.
"""

import heapq
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from pseudocron.model.record import FOREVER, Record
from pseudocron.stores.files import disk
from pseudocron.stores.files.disk import Damaged
from pseudocron.stores.protocol import Position

Value = TypeVar("Value")

# Small, since a claim across many lanes rewrites a page for each.
PAGE_ROWS = 192
PAGE_BYTES = 64 * 1024
CACHE_BYTES = 4 * 1024 * 1024

_TIME_DIGITS = 14


class Page(msgspec.Struct, Generic[Value], omit_defaults=True):
    rows: dict[str, Value]
    sorted_keys: list[str] | None = None  # worked out when needed, and never saved


class Contents(msgspec.Struct):
    """Page `n` is in the file `names[n]`, and holds the keys from `starts[n - 1]` up to `starts[n]`."""

    names: list[str] = []
    starts: list[str] = []


class Pages:
    """The folder of pages. A name is never used twice, so the cache cannot go stale."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._cache: dict[str, tuple[Page[Any], int]] = {}
        self._cached_bytes = 0

    def load(self, name: str, shape: type[Page[Value]]) -> Page[Value]:
        found = self._cache.pop(name, None)
        if found is None:
            data = disk.read_file(self.folder / name)
            found = disk.unseal(data, shape), len(data)
            self._cached_bytes += len(data)
            while self._cache and self._cached_bytes > CACHE_BYTES:
                self._cached_bytes -= self._cache.pop(next(iter(self._cache)))[1]
        self._cache[name] = found
        return found[0]

    def save(self, table: str, rows: list[tuple[str, Value]]) -> Iterator[tuple[str, str]]:
        """Write sorted rows to as many pages as they need. Yields each page's first key and name."""
        if len(rows) <= PAGE_ROWS:
            data = msgspec.json.encode(Page(dict(rows)))
            if len(data) <= PAGE_BYTES or len(rows) == 1:
                name = f"{table}-{secrets.token_hex(8)}"
                disk.write_file(self.folder / name, disk.seal(data))
                yield rows[0][0], name
                return
        yield from self.save(table, rows[: len(rows) // 2])
        yield from self.save(table, rows[len(rows) // 2 :])

    def keep_only(self, tables: dict[str, Contents]) -> None:
        wanted = (contents.names for contents in tables.values())
        for name in set(disk.names_in(self.folder)).difference(*wanted):
            if name.partition("-")[0] in tables:
                disk.remove(self.folder / name)


class Table(Generic[Value]):
    """Changed pages stay in memory until `save` writes them to new files."""

    def __init__(self, name: str, shape: type[Page[Value]], pages: Pages, contents: Contents) -> None:
        self.name, self.shape, self.contents = name, shape, contents
        self._pages, self._starts = pages, contents.starts
        self.changed: dict[int, Page[Value]] = {} if contents.names else {0: Page({})}

    def _page(self, number: int) -> Page[Value]:
        return self.changed.get(number) or self._pages.load(self.contents.names[number], self.shape)

    def get(self, key: str) -> Value | None:
        return self._page(bisect_right(self._starts, key)).rows.get(key)

    def swap(self, key: str, value: Value | None) -> Value | None:
        """Store a value, or remove the key if it is None. Returns the value that was there."""
        number = bisect_right(self._starts, key)
        page = self.changed.get(number)
        if page is None:
            page = self.changed[number] = Page(self._page(number).rows.copy())
        page.sorted_keys = None
        if value is None:
            return page.rows.pop(key, None)
        old = page.rows.get(key)
        page.rows[key] = value
        return old

    def between(self, low: str, high: str | None, reverse: bool = False) -> Iterator[tuple[str, Value]]:
        """The rows with `low <= key < high`, in order."""
        step = -1 if reverse else 1
        last = len(self._starts) if high is None else bisect_left(self._starts, high)
        for number in range(bisect_right(self._starts, low), last + 1)[::step]:
            page = self._page(number)
            keys = page.sorted_keys = page.sorted_keys or sorted(page.rows)
            end = len(keys) if high is None else bisect_left(keys, high)
            for place in range(bisect_left(keys, low), end)[::step]:
                yield keys[place], page.rows[keys[place]]

    def save(self) -> Contents:
        """Write the changed pages and return the new contents. This table stays as it is."""
        starts = ["", *self._starts]
        saved: list[tuple[str, str]] = []
        for changed, numbers in groupby(range(len(starts)), self.changed.__contains__):
            if not changed:
                saved += [(starts[number], self.contents.names[number]) for number in numbers]
            # Neighbours are cut up afresh together, so that pages that have shrunk merge.
            elif rows := [row for number in numbers for row in sorted(self.changed[number].rows.items())]:
                saved += self._pages.save(self.name, rows)
        return Contents([name for _, name in saved], [start for start, _ in saved[1:]])


class Entry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A record without its payload."""

    key: str
    lane: str
    at: int
    body: str
    rev: int
    has_payload: bool


class Change(msgspec.Struct, omit_defaults=True):
    """One atomic write. It holds whole entries, so that it makes sense even if an earlier one is lost."""

    put: list[Entry] = []
    payloads: dict[str, str] = {}
    delete: list[str] = []

    def touched(self) -> list[str]:
        return [entry.key for entry in self.put] + self.delete


def _place(at: int, key: str) -> str:
    """Text that sorts as `(at, key)` does."""
    return f"{at:014x}{key}"


class Index:
    def __init__(self, pages: Pages, tables: dict[str, Contents]) -> None:
        self.tables: list[Table[Any]] = []

        def table(name: str, shape: Any) -> Table[Any]:
            self.tables.append(Table(name, shape, pages, tables.get(name) or Contents()))
            return self.tables[-1]

        # These two both hold whole entries, so that either can restore a damaged page of the other.
        self.keys: Table[Entry] = table("keys", Page[Entry])
        self.order: Table[Entry] = table("order", Page[Entry])  # by lane, NUL, place
        self.payloads: Table[str] = table("payloads", Page[str])
        self.lanes: Table[tuple[int, str]] = table("lanes", Page[tuple[int, str]])  # count, first place

    def record(self, entry: Entry, payloads: bool = True) -> Record:
        payload = self.payloads.get(entry.key) if payloads and entry.has_payload else ""
        if payload is None:
            raise Damaged
        return Record(entry.key, entry.lane, entry.at, entry.body, payload, entry.rev)

    def lowest_times(self, prefix: str) -> dict[str, int]:
        rows = takewhile(lambda row: row[0].startswith(prefix), self.lanes.between(prefix, None))
        return {lane: int(first[:_TIME_DIGITS], 16) for lane, (_, first) in rows}

    def count(self, lanes: Iterable[str]) -> int:
        return sum(found[0] for lane in set(lanes) if (found := self.lanes.get(lane)))

    def first(
        self,
        lanes: Iterable[str],
        limit: int,
        after: Position | None = None,
        newest: bool = False,
        due: int = FOREVER,
    ) -> list[Entry]:
        low, high = "", _place(min(due, FOREVER) + 1, "")
        if after and newest:
            high = min(high, _place(*after))
        elif after:
            low = _place(*after) + "\0"

        def walk(lane: str, first: str) -> Iterator[tuple[str, Entry | None]]:
            if not newest:
                yield first, None  # a placeholder, so that the merge reads this lane's page only if needed
            for key, entry in self.order.between(f"{lane}\0{low}", f"{lane}\0{high}", newest):
                yield key[len(lane) + 1 :], entry

        walks = [
            walk(lane, found[1]) for lane in set(lanes) if (found := self.lanes.get(lane)) and found[1] < high
        ]
        merged = heapq.merge(*walks, key=itemgetter(0), reverse=newest)
        return list(islice((entry for _, entry in merged if entry), max(limit, 0)))

    def apply(self, change: Change) -> dict[str, Entry | None]:
        """Returns what each key held before."""
        before: dict[str, Entry | None] = {}
        growth: dict[str, int] = {}
        for key, new in [(entry.key, entry) for entry in change.put] + [(key, None) for key in change.delete]:
            old = before[key] = self.keys.swap(key, new)
            if old:
                self.order.swap(f"{old.lane}\0{_place(old.at, key)}", None)
                growth[old.lane] = growth.get(old.lane, 0) - 1
                if old.has_payload and not new:
                    self.payloads.swap(key, None)
            if new:
                self.order.swap(f"{new.lane}\0{_place(new.at, key)}", new)
                growth[new.lane] = growth.get(new.lane, 0) + 1
        for key, payload in change.payloads.items():
            self.payloads.swap(key, payload)
        self._sum_up(growth, change.put)
        return before

    def _sum_up(self, growth: dict[str, int], added: list[Entry]) -> None:
        lowest: dict[str, Position] = {}
        for entry in added:
            position = entry.at, entry.key
            if position <= lowest.get(entry.lane, position):
                lowest[entry.lane] = position
        for lane, grown in growth.items():
            count, first = self.lanes.get(lane) or (0, "z")
            if lane in lowest:
                first = min(first, _place(*lowest[lane]))
            count += grown
            # Looking for the first entry sorts a page, so do it only if the first one has left.
            if count and not self.order.get(f"{lane}\0{first}"):
                row = next(self.order.between(f"{lane}\0{first}", f"{lane}\1"), None)
                if row is None:
                    raise Damaged
                first = row[0][len(lane) + 1 :]
            self.lanes.swap(lane, (count, first) if count else None)
