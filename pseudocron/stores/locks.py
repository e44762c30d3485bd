"""Working around the records that an app's open transaction has locked, which may take minutes.

A runner does many independent pieces of work in one write, such as the outcomes of a batch. Such a write
does not wait long for a lock. It is tried again with half of the pieces, until it commits or has found one
that is stuck. That one is left out for a while, and then tried by itself.

Any other write is simply tried again. It waits without a connection, or a few callers would take them all.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from time import monotonic, sleep
from typing import TypeVar

from pseudocron.model.errors import StoreError

Item = TypeVar("Item")

_USUAL_WAIT = 0.1  # seconds; other runners hold a lock for less
_SHORT_WAIT = 0.005  # while we look for the piece that is stuck
_SEARCH = 0.5  # seconds
_PAUSE = 0.25  # seconds between tries of a stuck piece
_PATIENCE = 10  # seconds for which a caller waits
_FORGET = 10.0  # seconds after which we take it that another process has done the piece

# While this is set, a write waits only this many seconds for a lock, and then raises `Locked`.
lock_wait: ContextVar[float | None] = ContextVar("pseudocron.lock_wait", default=None)

_stuck: dict[str, float] = {}  # the key of each piece, and when to try it again
_searching_until = 0.0


class Locked(Exception):
    """A write gave up after `lock_wait`, with nothing changed. `until_committed` catches this."""


def stuck_count() -> int:
    """How many pieces of work in this process wait for a lock."""
    if _stuck:
        for key, again in _stuck.copy().items():
            if monotonic() > again + _FORGET:
                _stuck.pop(key, None)
    return len(_stuck)


class Pick:
    """The pieces of work that one try of a transaction takes on."""

    def __init__(self, most: int = 2**31, waiting_since: float = 0.0) -> None:
        self._most = most
        self._waiting_since = waiting_since
        self._keys: list[str] = []
        self._is_retry = False  # of a stuck piece

    def take(self, items: Sequence[Item], key: Callable[[Item], str], limit: int) -> Sequence[Item]:
        if stuck_count():
            now = monotonic()
            items = [item for item in items if _stuck.get(key(item), 0) <= now]
            if not self._keys and (again := [item for item in items if key(item) in _stuck]):
                items, self._most, self._is_retry = again, 1, True
        items = items[: min(limit, self._most - len(self._keys))]
        self._keys += map(key, items)
        return items

    @property
    def wait(self) -> float:
        is_short = self._is_retry or self._waiting_since or (self._keys and monotonic() < _searching_until)
        return _SHORT_WAIT if is_short else _USUAL_WAIT

    def committed(self) -> None:
        for key in self._keys if _stuck else ():
            _stuck.pop(key, None)

    def after_lock(self) -> "Pick":
        """What the next try may take."""
        global _searching_until
        if not self._keys:
            since = self._waiting_since or monotonic()
            if (waited := monotonic() - since) > _PATIENCE:
                raise StoreError(f"Another transaction has kept a record locked for {_PATIENCE} s") from None
            sleep(min(waited / 4, _PAUSE))
            return Pick(waiting_since=since)
        if self.wait == _USUAL_WAIT:
            _searching_until = monotonic() + _SEARCH
        if len(self._keys) > 1:
            return Pick(len(self._keys) // 2)
        # With many stuck pieces each is tried less often, so that the tries take a tenth of our time at most.
        _stuck[self._keys[0]] = monotonic() + max(_PAUSE, 10 * _SHORT_WAIT * len(_stuck))
        return Pick()
