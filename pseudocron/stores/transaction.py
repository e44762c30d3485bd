"""Read some records, change some, and write all or nothing; start again if someone else got there first."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TypeVar

from pseudocron.model.errors import StoreError
from pseudocron.model.record import FOREVER, Record, new_rev
from pseudocron.stores.locks import Item, Locked, Pick, lock_wait, stuck_count
from pseudocron.stores.protocol import Position, Store

Result = TypeVar("Result")
Kind = TypeVar("Kind", bound="Transaction")

PATIENCE = 30  # seconds of losing races before giving up
_KEY = attrgetter("key")


class Transaction:
    """Only records that are written are checked at the commit. To depend on another, `touch` it."""

    def __init__(self, store: Store, known: Iterable[Record] = (), *, repeat: bool = False) -> None:
        self.store = store
        self.repeat = repeat
        self.rev = 0  # for the records that it writes; a random one unless this is set
        self._read: dict[str, Record | None] = {record.key: record for record in known}
        self._changed: dict[str, Record | None] = {}
        self.picked = Pick()

    def load(self, keys: Iterable[str]) -> None:
        """Read many records, without their payloads, in one call."""
        if missing := [key for key in keys if key not in self._read]:
            found = self.store.get(missing, payloads=False)
            self._read.update((key, found.get(key)) for key in missing)

    def assume_absent(self, keys: Iterable[str]) -> None:
        """Save the read of records that are about to be put. If one does exist, the commit fails."""
        for key in keys:
            self._read.setdefault(key, None)

    def scan(self, lanes: Sequence[str], limit: int, after: Position | None = None) -> list[Record]:
        """As they are stored, without this transaction's changes."""
        return self.remember(self.store.scan(lanes, limit, after=after, payloads=False))

    def pick(self, items: Sequence[Item], key: Callable[[Item], str] = _KEY) -> Sequence[Item]:
        """Those of some independent pieces of work that are to be done now. locks.py says why not all."""
        return self.picked.take(items, key, len(items))

    def pick_first(
        self, lanes: Sequence[str], limit: int, due: int = FOREVER, *, payloads: bool = False
    ) -> Sequence[Record]:
        """`pick` from the first records of these lanes that are due."""
        records = self.remember(self.store.scan(lanes, limit + stuck_count(), payloads=payloads))
        return self.picked.take([record for record in records if record.at <= due], _KEY, limit)

    def remember(self, records: list[Record]) -> list[Record]:
        """Count these as read. An earlier reading stays, since a decision may rest on it."""
        for record in records:
            if self._read.get(record.key) is None and record.key not in self._changed:
                self._read[record.key] = record
        return records

    def get(self, key: str) -> Record | None:
        if key in self._changed:
            return self._changed[key]
        if key not in self._read:
            self.load([key])
        return self._read[key]

    def put(self, key: str, lane: str, at: int, body: str, payload: str = "") -> Record:
        """Update the record if this transaction has read it, and otherwise create it."""
        old = self._read.get(key)
        if not payload and (earlier := self._changed.get(key)):
            payload = earlier.payload  # of a record that this transaction creates
        record = Record(key, lane, at if at < FOREVER else FOREVER, body, payload, old.rev if old else 0)
        self._changed[key] = record
        return record

    def put_all(self, records: Iterable[Record]) -> None:
        for one in records:
            self.put(one.key, one.lane, one.at, one.body, one.payload)

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def is_unchanged(self, key: str) -> bool:
        return key not in self._changed

    def touch(self, record: Record) -> None:
        """Commit only if nobody else has changed this record."""
        self.put(record.key, record.lane, record.at, record.body)

    def delete(self, key: str) -> None:
        if key not in self._read and key not in self._changed:
            self.load([key])
        self._changed[key] = None

    def commit(self) -> bool:
        creates, updates, deletes = [], [], []
        read = self._read.get
        for key, record in self._changed.items():
            old = read(key)
            if record is None:
                deletes += [old] if old else []
            elif old is None:
                creates.append(record)
            else:
                updates.append(record)
        rev = self.rev or new_rev()
        token = lock_wait.set(self.picked.wait)
        try:
            if (creates or updates or deletes) and not self.store.write(creates, updates, deletes, rev):
                return False
        finally:
            lock_wait.reset(token)
        self.picked.committed()
        for record in creates + updates:
            record.rev = rev
        return True


def transact(store: Store, change: Callable[[Transaction], Result], known: Iterable[Record] = ()) -> Result:
    """Run `change` until it commits. `known` records save the first try from reading them."""
    return until_committed(change, Transaction(store, known), lambda: Transaction(store, repeat=True))


def until_committed(change: Callable[[Kind], Result], first: Kind, another: Callable[[], Kind]) -> Result:
    transaction = first
    deadline = time.monotonic() + PATIENCE
    pause = 0.0005
    while True:
        result = change(transaction)
        try:
            if transaction.commit():
                return result
        except Locked:
            picked, transaction = transaction.picked.after_lock(), another()
            transaction.picked = picked
            continue
        if time.monotonic() > deadline:
            raise StoreError(f"Other writers kept changing the same records for {PATIENCE} s")
        if transaction.repeat:
            time.sleep(random.uniform(0, pause))
            pause = min(pause * 2, 0.02)
        transaction = another()


def each_record(
    store: Store,
    lanes: Sequence[str],
    *,
    payloads: bool = True,
    page: int = 200,
    after: Position | None = None,
) -> Iterator[Record]:
    """Every record of these lanes, oldest first, read a page at a time."""
    while records := store.scan(lanes, page, after=after, payloads=payloads):
        yield from records
        if len(records) < page:
            return
        after = records[-1].at, records[-1].key
