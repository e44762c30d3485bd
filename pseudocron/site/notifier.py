"""Tells timers and runners, here and in other processes, that there may be new work."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pseudocron.stores.protocol import AWAKE_SECONDS, Store

# A notification costs as much as an enqueue, so a burst sends one in this many seconds. In return, whoever
# gets one looks twice: at once, and again after RECHECK.
QUIET = 0.01
RECHECK = QUIET * 1.2
SETTLE = 0.5  # seconds
LONG_POLL = 60.0  # seconds between the looks of an idle process that hears every notification


class Notifier:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._quiet_until = 0.0
        self._listeners: tuple[Callable[[], None], ...] = ()
        self._stop_listening: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._connected = threading.Event()
        self._active_at = time.monotonic()

    @property
    def is_settled(self) -> bool:
        """Whether work has paused, which makes this a moment for upkeep."""
        return time.monotonic() - self._active_at > SETTLE

    @property
    def may_sleep(self) -> bool:
        """Whether a loop may wait LONG_POLL for its next look. A notification comes when that ends.

        It polls for a while after any work, which also lets a SQL store close its spare connections.
        """
        return self._connected.is_set() and time.monotonic() - self._active_at > AWAKE_SECONDS

    def note_work(self) -> None:
        self._active_at = time.monotonic()

    def notify(self) -> None:
        now = time.monotonic()
        if now >= self._quiet_until:
            self._quiet_until = now + QUIET
            self._call_listeners()
            self._store.notify()

    def _call_listeners(self) -> None:
        self.note_work()
        for listener in self._listeners:
            listener()

    def add(self, listener: Callable[[], None], *, remote: bool) -> None:
        """Listen to this process and, with `remote`, to the others, which takes a thread."""
        with self._lock:
            self._listeners += (listener,)
            if remote and not self._stop_listening:
                self._stop_listening = self._store.listen(self._call_listeners, self._connected)

    def remove(self, listener: Callable[[], None]) -> None:
        with self._lock:
            self._listeners = tuple(other for other in self._listeners if other != listener)
            if self._stop_listening and not self._listeners:
                self._stop_listening()
                self._stop_listening = None
                self._connected = threading.Event()  # the old listener may yet change the old one


class Waker:
    """What a loop sleeps on: a time-out, a direct wake-up, or a notification and the second look after it."""

    def __init__(self) -> None:
        # Unlocked means "wake up". Unlike an Event, a bare lock can be released from a signal handler.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self._recheck_at = self._woke_at = 0.0

    def wake(self) -> None:
        if self._asleep.locked():
            with suppress(RuntimeError):  # another thread got there first
                self._asleep.release()

    def clear(self) -> None:
        self._asleep.acquire(blocking=False)

    def notified(self) -> None:
        self._recheck_at = time.monotonic() + RECHECK
        self.wake()

    def sleep(self, seconds: float | None) -> bool:
        """True if it was woken, or is to take the second look."""
        recheck = self._recheck_at > self._woke_at
        if recheck:
            left = self._recheck_at - time.monotonic()
            seconds = left if seconds is None else min(seconds, left)
        woken = self._asleep.acquire(True, -1 if seconds is None else max(seconds, 0))
        self._woke_at = time.monotonic()
        return woken or recheck
