"""When to prune."""

import time
from collections.abc import Iterator

from pseudocron.engine.pruning import Bookmark, prune_expired, prune_history
from pseudocron.model.record import SECOND
from pseudocron.runtime import Runtime

_EVERY = 60 * SECOND


class Pruner:
    """One per process.

    History is cut to a twentieth below its bound each time that it has grown by as much. A chunk is
    larger than a batch of outcomes, and one is deleted between batches, so pruning keeps up.
    Old jobs that dependants still need are looked at again only once a minute, since there may be many.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._slack = runtime.settings.history_count // 20
        self._due = 0
        self._chunks: Iterator[int] | None = None
        self._bookmark = Bookmark()
        self._more_expired = False
        self._grown = 0

    def history_grew(self, count: int) -> None:
        self._grown += count

    def step(self, *, idle: bool) -> bool:
        """Prune one chunk if that is called for. True if there may be more."""
        # Taken out while in use, since a timer and a runner may both come here.
        chunks, self._chunks = self._chunks, None
        if chunks and next(chunks, None) is not None:
            self._chunks = chunks
        elif (fresh := self._start(idle=idle)) and next(fresh, None) is not None:
            self._chunks = fresh
        elif chunks or fresh or self._more_expired:
            self._more_expired = prune_expired(self._runtime)
        else:
            return False
        time.sleep(0)  # under gevent, lets visitors in between chunks
        return self._chunks is not None or self._more_expired or self._grown > self._slack

    def _start(self, *, idle: bool) -> Iterator[int] | None:
        runtime = self._runtime
        if self._grown <= self._slack and not (idle and runtime.now() >= self._due):
            return None
        if runtime.now() >= self._due:
            self._due, self._bookmark = runtime.now() + _EVERY, Bookmark()
        self._grown = 0
        return prune_history(runtime, self._bookmark, keep=runtime.settings.history_count - self._slack)
