"""What a store on a server needs: one more try after a dropped connection, a memory of outages, its clock."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic, monotonic_ns
from typing import Any, cast

from pseudocron.model.errors import ConnectionLost, StoreError
from pseudocron.model.record import SECOND, Record
from pseudocron.stores.protocol import Store

_SHORTEST_OUTAGE = 0.25  # seconds
REFRESH_INTERVAL = 5 * SECOND


def retry_once(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, repeated if it loses its connection."""

    def retrying(*args: Any, **options: Any) -> Any:
        try:
            return call(*args, **options)
        except ConnectionLost:
            return call(*args, **options)

    return retrying


class _Reconnecting:
    # `claim` is not repeated: that would hide what the first try took. The runner looks for itself.
    def __init__(self, store: Store) -> None:
        self._store = store
        self._failing_since = 0.0
        self.outages: list[tuple[float, float]] = []
        self.now, self.risks = store.now, retry_once(store.risks)
        self.locked_by_caller = store.locked_by_caller  # asked for each step, and __getattr__ is slow
        self.claim = self._watched(store.claim, None)
        self.write = self._watched(store.write, self._write_again)
        for name in ("get", "lanes", "scan", "heads", "count"):
            setattr(self, name, self._watched(getattr(store, name), getattr(store, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def _watched(self, call: Callable[..., Any], again: Callable[..., Any] | None) -> Callable[..., Any]:
        """`call`, with `again` as its second try if it loses its connection."""

        def watched(*args: Any, **options: Any) -> Any:
            asked = monotonic()
            try:
                try:
                    result = call(*args, **options)
                except ConnectionLost:
                    if again is None:
                        raise
                    result = again(*args, **options)
            except StoreError:
                self._failing_since = self._failing_since or asked
                raise
            if self._failing_since or monotonic() - asked > _SHORTEST_OUTAGE:
                self._answered(asked)
            return result

        return watched

    def _answered(self, asked: float) -> None:
        since, now = min(self._failing_since or asked, asked), monotonic()
        if now - since > _SHORTEST_OUTAGE:
            self.outages = [*self.outages[-20:], (since, now)]
        self._failing_since = 0.0

    def _write_again(
        self, creates: Sequence[Record], updates: Sequence[Record], deletes: Sequence[Record], rev: int
    ) -> bool:
        if self._store.write(creates, updates, deletes, rev):
            return True
        # The repeat may have collided with the first try, whose reply was lost.
        found = self._store.get([record.key for record in (*creates, *updates)], payloads=False)
        return any(record.rev == rev for record in found.values())


def reconnecting(store: Store) -> Store:
    return cast(Store, _Reconnecting(store))


def outages(store: Store) -> list[tuple[float, float]]:
    """The start and end, by time.monotonic, of each recent span in which the store gave no answer."""
    return cast(_Reconnecting, store).outages


class ServerClock:
    """This host's monotonic clock plus its offset from the server's, both in microseconds.

    It holds no lock, so a fork cannot strand one. Threads that race only take a reading each.
    """

    def __init__(self, read: Callable[[], int]) -> None:
        self._read = retry_once(read)
        self._offset: int | None = None
        self._refresh_at = 0

    def now(self) -> int:
        local = monotonic_ns() // 1000
        if self._offset is not None and local < self._refresh_at:
            return local + self._offset
        self._refresh_at = local + REFRESH_INTERVAL
        offset = self._offset
        if offset is None:
            # The first reading also pays for connecting, which blurs it.
            offset = self._measure(self._measure(self._measure(None)))
        else:
            with suppress(StoreError):  # the old offset stays good through an outage
                offset = self._measure(offset)
        self._offset = offset
        return monotonic_ns() // 1000 + offset

    def _measure(self, known: int | None) -> int:
        sent = monotonic_ns() // 1000
        server = self._read()
        lowest, highest = server - monotonic_ns() // 1000, server - sent
        # Move only as far as the reading proves necessary, so that a slow reply cannot turn time back.
        return lowest if known is None else min(max(known, lowest), highest)
