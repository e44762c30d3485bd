"""The one lock, shared fairly between threads and processes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pseudocron.model.errors import StoreError

PATIENCE = 15.0
POLL = 0.001
# A file lock has no queue, so a busy process could keep it for ever. After LONGEST_TURN seconds of use, it
# waits for REST, which is longer than the others take to poll.
LONGEST_TURN = 0.05
REST = 0.003


class Lock:
    """For one process only. Every wait is a `time.sleep`, which suits both threads and greenlets."""

    def __init__(self, path: Path) -> None:
        # filelock closes its descriptor in a forked child, so the child cannot keep the lock alive.
        self._file = FileLock(path, thread_local=False, mode=0o600)
        self._queue: list[object] = []
        self._busy_since = self._released = 0.0

    @contextmanager
    def held(self) -> Iterator[None]:
        started, ticket = time.monotonic(), object()
        try:
            self._queue.append(ticket)
            while ahead := self._queue.index(ticket):
                waited = time.monotonic() - started
                if waited > PATIENCE:
                    raise Timeout(self._file.lock_file)
                time.sleep(ahead * POLL / 10 + min(waited / 100, 10 * POLL))
            self._give_way()
            with self._file.acquire(max(started + PATIENCE - time.monotonic(), 0), POLL):
                yield
        except Timeout:
            raise StoreError(f"{self._file.lock_file} stayed locked for {PATIENCE:g} s") from None
        finally:
            self._released = time.monotonic()
            self._queue.remove(ticket)

    def _give_way(self) -> None:
        now = time.monotonic()
        if now - self._released > REST:
            self._busy_since = now
        elif now - self._busy_since > LONGEST_TURN:
            time.sleep(REST)
            self._busy_since = time.monotonic()
