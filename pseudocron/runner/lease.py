"""A runner's lease on its jobs. Kept under the key of a run lock, it is that lock too."""

import os
import secrets
import socket
from collections.abc import Callable, Sequence
from time import monotonic

from pseudocron.jobs import status
from pseudocron.jobs.snapshot import LeaseData, is_dead, read_lease
from pseudocron.model import lanes
from pseudocron.model.record import SECOND, to_body
from pseudocron.site.notifier import LONG_POLL
from pseudocron.site.site import Site
from pseudocron.stores.transaction import Transaction, transact


class Lease:
    def __init__(self, site: Site, kind: str, threads: int, ttl: float, token: str = "") -> None:
        self._site = site
        self._ttl = self._working_ttl = ttl
        self._let_go: Callable[[], None] = lambda: None
        self._data = LeaseData(
            token or secrets.token_hex(8), kind, socket.gethostname(), os.getpid(), 0, threads
        )
        self._data.ttl = int(ttl * SECOND)
        self._own_key = f"runner:{self._data.token}"  # where it is kept while it is no run lock
        self._key = ""
        self._locks: Sequence[str] = ()
        self.token = self._data.token
        self.lane = lanes.RUNNING + self.token
        self.valid_until = 0.0  # by time.monotonic; no job starts after it
        self.renew_at = 0.0
        self.lost = False
        self.resting = False

    @property
    def may_claim(self) -> bool:
        """It holds a run lock, or needs none."""
        return not self.lost and (not self._locks or self._key != self._own_key)

    def acquire(self, locks: Sequence[str] = ()) -> bool:
        """Take the first of these run locks that is free. With none, take a lease that needs no lock."""
        self._locks, self._data.started = locks, self._site.now()
        self._let_go = self._site.store.hold(self.token)
        try:
            return self._move(locks or [self._own_key])
        finally:
            if not self._key:
                self._let_go()

    def adopt(self, key: str) -> None:
        """Take over the lease that was reserved for us. `valid_until` stays 0 if it is not there."""
        self._key, self._data.started = key, self._site.now()
        if self._site.store.get([key]):
            self._let_go = self._site.store.hold(self.token)
            self.renew()

    def unlock(self) -> None:
        """Let another runner have the run lock, and keep the lease."""
        if self._locks and self.may_claim and self._move([self._own_key]):
            self._site.notifier.notify()

    def lock_again(self) -> None:
        if not self.lost and not self.may_claim:
            self._move(self._locks)

    def _move(self, keys: Sequence[str]) -> bool:
        def change(transaction: Transaction) -> str:
            transaction.load([*keys, self._key or self._own_key])
            now = self._site.now()
            self._site.clock_watch.observe(now)  # no snapshot may have seen a step yet
            if mine := next((key for key in keys if self._owns(transaction, key)), ""):
                return mine  # from a try whose reply was lost
            if self._key and not self._owns(transaction, self._key):
                self.lost = True
                return ""
            for key in keys:
                record = transaction.get(key)
                if record is None or is_dead(self._site, record, now):
                    transaction.delete(self._key or self._own_key)
                    self._put(transaction, key)
                    # A full Redis refuses a write that only creates. With this update it accepts the lease.
                    status.report(transaction, "runner", now, kind=self._data.kind)
                    return key
            return ""

        asked = monotonic()
        if key := transact(self._site.store, change):
            self._key = key
            self._extend(asked)
        return bool(key)

    def renew(self) -> None:
        def change(transaction: Transaction) -> str:
            # A move whose reply never came may have taken it elsewhere.
            keys = [self._key, self._own_key, *self._locks]
            transaction.load(keys)
            if key := next((key for key in keys if self._owns(transaction, key)), ""):
                self._put(transaction, key)
            return key

        asked = monotonic()
        key = "" if self.lost else transact(self._site.store, change)
        self._key, self.lost = key or self._key, not key
        self._extend(asked)

    def set_resting(self, resting: bool) -> None:
        """An idle worker has no jobs to lose, so it takes a long lease that it need seldom renew."""
        if resting == self.resting:
            return
        self.resting = resting
        self._ttl = max(self._working_ttl, 3 * LONG_POLL) if resting else self._working_ttl
        self._data.ttl = int(self._ttl * SECOND)
        if not resting:
            self._site.notifier.notify()  # others must learn that it now ends sooner
        self.renew_at = 0.0  # in case this try fails
        self.renew()

    def report(self, overdue: list[str], stuck: list[str]) -> None:
        if (overdue, stuck) != (self._data.overdue, self._data.stuck):
            self._data.overdue, self._data.stuck = overdue, stuck
            self.renew()

    def release(self) -> None:
        def change(transaction: Transaction) -> None:
            if self._owns(transaction, self._key):
                transaction.delete(self._key)
                status.report(transaction, "runner", self._site.now(), kind=self._data.kind)

        self.valid_until = 0.0
        try:
            transact(self._site.store, change)
        finally:
            self._let_go()

    def _owns(self, transaction: Transaction, key: str) -> bool:
        record = transaction.get(key)
        return record is not None and read_lease(record.body).token == self.token

    def _put(self, transaction: Transaction, key: str) -> None:
        transaction.put(key, lanes.RUNNERS, self._site.now() + self._data.ttl, to_body(self._data))

    def _extend(self, asked: float) -> None:
        # Without threads there is no heartbeat, so each job should start on a nearly full lease.
        self.renew_at = asked + (self._ttl / 3 if self._data.threads else min(self._ttl / 3, 1))
        self.valid_until = 0.0 if self.lost else asked + self._ttl
