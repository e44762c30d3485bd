"""An event loop for each greenlet, under gevent.

asyncio keeps the running loop for each OS thread, and gevent runs every request and job in one. So a job's
loop is taken off the thread whenever gevent switches away from the job, and put back when it returns.
A real thread for each loop would not do: the sockets in the app's connection pools work in one thread only.

Left on the thread, the loop would break pages: Django's ORM and Flask's async views refuse to run beside one.
asyncio has no public way to take it off, so `_exchange` uses the underscore functions that it exports for
other implementations of loops and tasks. Nothing else here does.
"""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gevent.hub import Hub
from greenlet import getcurrent, gettrace, greenlet, settrace


class _LoopState(NamedTuple):
    """What asyncio keeps for an OS thread."""

    loop: asyncio.AbstractEventLoop | None = None
    task: "asyncio.Task[Any] | None" = None
    generator_hooks: tuple[Any, ...] = (None, None)


def _exchange(new: _LoopState) -> _LoopState:
    """Give the thread a new state, and return its old one."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        loop = None
    task = asyncio.current_task(loop) if loop else None
    old = _LoopState(loop, task, sys.get_asyncgen_hooks())
    if loop and task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(new.loop)
    if new.loop and new.task:
        asyncio._enter_task(new.loop, new.task)
    sys.set_asyncgen_hooks(*new.generator_hooks)
    return old


class _Switcher:
    """greenlet's trace function, for as long as some greenlet of this thread has a loop of its own."""

    def __init__(self) -> None:
        self.previous = gettrace()
        # For each such greenlet: its own state while others run, and theirs while it runs.
        self.set_aside: dict[greenlet, _LoopState] = {}

    def __call__(self, event: str, pair: tuple[greenlet, greenlet]) -> None:
        for one in pair:  # the one that stops, then the one that continues
            if (owner := self._owner(one)) is not None:
                self.set_aside[owner] = _exchange(self.set_aside[owner])
        if self.previous:
            self.previous(event, pair)

    def _owner(self, one: greenlet | None) -> greenlet | None:
        """A plain child greenlet, such as SQLAlchemy's asyncio layer makes, shares its parent's loop."""
        while one is not None and not isinstance(one, Hub):
            if one in self.set_aside:
                return one
            one = one.parent
        return None


@contextmanager
def _own_loop_state() -> Iterator[None]:
    switcher = gettrace()
    if not isinstance(switcher, _Switcher):
        settrace(switcher := _Switcher())
    current = getcurrent()
    nested = current in switcher.set_aside  # an async job has fired an async hook
    outer = _exchange(_LoopState())
    if not nested:
        switcher.set_aside[current] = outer
    try:
        yield
    finally:
        _exchange(outer if nested else switcher.set_aside.pop(current))
        if not switcher.set_aside and gettrace() is switcher:
            settrace(switcher.previous)


@contextmanager
def new_runner() -> Iterator[asyncio.Runner]:
    """With a loop that no other greenlet sees."""
    # gevent has patched what this kind of loop waits on. Another kind, such as uvloop's, would stop the site.
    with _own_loop_state(), asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        yield runner
