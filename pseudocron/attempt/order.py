"""Replaying steps that ran side by side in the order in which they were stored.

Replayed all at once, a race between two steps could have another winner than it had the first time.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from heapq import heappop, heappush

from pseudocron.util.coroutines import uncancelled

# Turns of the loop between two results. `asyncio.wait` needs three to hand a task's result to the job, and
# each task or `wait_for` around the step adds up to three.
_PAUSE = 12


class StoredOrder:
    """Like a lock for the tasks of one loop, which goes to the waiter with the lowest position."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self._busy = False

    @asynccontextmanager
    async def turn(self, position: int) -> AsyncIterator[None]:
        heappush(self._waiting, (position, called := self._loop.create_future()))
        if not self._busy:
            self._busy = True
            self._call_next(_PAUSE)  # after a pause, since tasks that were started with this one come too
        try:
            await uncancelled(called)
            yield
        finally:
            self._call_next(_PAUSE)

    def _call_next(self, pause: int) -> None:
        if pause:
            self._loop.call_soon(self._call_next, pause - 1)
        elif self._waiting:
            heappop(self._waiting)[1].set_result(None)
        else:
            self._busy = False
