"""A store as it will be once a transaction on another database has committed, and its writes are made."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import merge
from itertools import islice
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from pseudocron.model.record import Record
from pseudocron.stores.protocol import Position, Store
from pseudocron.stores.transaction import each_record

_POSITION = attrgetter("at", "key")


class Unwritten:
    """The records that one transaction is expected to write. None stands for a deletion."""

    def __init__(self) -> None:
        self.records: dict[str, Record | None] = {}
        self.by_lane: defaultdict[str, dict[str, Record]] = defaultdict(dict)
        self._undo: list[tuple[str, bool, Record | None]] = []  # a key, whether it was here, and its record

    @property
    def mark(self) -> int:
        """For `roll_back`."""
        return len(self._undo)

    def add(self, records: Iterable[Record], deleted: Iterable[Record] = ()) -> None:
        for key, record in [*((one.key, one) for one in records), *((one.key, None) for one in deleted)]:
            self._undo.append((key, key in self.records, self.records.get(key)))
            self._set(key, record)

    def roll_back(self, mark: int) -> None:
        while len(self._undo) > mark:
            key, was_here, record = self._undo.pop()
            self._set(key, record)
            if not was_here:
                del self.records[key]

    def _set(self, key: str, record: Record | None) -> None:
        if old := self.records.get(key):
            del self.by_lane[old.lane][key]
        self.records[key] = record
        if record:
            self.by_lane[record.lane][key] = record


class Preview:
    """Its `get` and its forward `scan` see the unwritten records, and its `write` only adds to them."""

    def __init__(self, store: Store, unwritten: Unwritten) -> None:
        self._store, self._unwritten = store, unwritten

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def get(self, keys: Sequence[str], *, payloads: bool = True) -> dict[str, Record]:
        found, unwritten = self._store.get(keys, payloads=payloads), self._unwritten.records
        for key in unwritten.keys() & keys:
            stored = found.pop(key, None)
            if record := unwritten[key]:
                found[key] = replace(record, payload=stored.payload if stored else record.payload)
        return found

    def scan(
        self, lanes: Sequence[str], limit: int, *, after: Position | None = None, payloads: bool = True
    ) -> list[Record]:
        unwritten = self._unwritten
        stored = each_record(self._store, lanes, payloads=payloads, after=after)
        unchanged = (one for one in stored if one.key not in unwritten.records)
        new = [one for lane in lanes for one in unwritten.by_lane[lane].values()]
        new = sorted((one for one in new if not after or _POSITION(one) > after), key=_POSITION)
        return list(islice(merge(unchanged, new, key=_POSITION), limit))

    def write(
        self, creates: Sequence[Record], updates: Sequence[Record], deletes: Sequence[Record], rev: int
    ) -> bool:
        self._unwritten.add([*creates, *updates], deletes)
        return True
