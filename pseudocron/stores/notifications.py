"""What stores that can push share: the thread behind `Store.listen`, and notifying ahead of a write."""

import logging
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from time import monotonic

from pseudocron.log import Log, logger
from pseudocron.model.errors import StoreError
from pseudocron.stores.protocol import AWAKE_SECONDS

SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 5.0  # seconds between tries to connect

Notifications = Generator[None, None, None]


def start_listener(
    subscribe: Callable[[threading.Event], Notifications],
    callback: Callable[[], None],
    interrupt: Callable[[], None] = lambda: None,
    connected: threading.Event | None = None,
) -> Callable[[], None]:
    """Call back for each notification, and subscribe again after a failure. Returns a function that stops.

    `subscribe(stopped)` yields once when it is connected, then after each notification until `stopped` is
    set. `interrupt` ends its wait early. `connected` is as in `Store.listen`.
    """
    stopped = threading.Event()

    def keep_listening() -> None:
        pause = SHORTEST_PAUSE
        while not stopped.is_set():
            try:
                with closing(subscribe(stopped)) as notifications:
                    for _ in notifications:
                        if stopped.is_set():
                            break
                        pause = SHORTEST_PAUSE
                        if connected:
                            connected.set()
                        _call(callback)
            except Exception as error:  # of any kind, since `interrupt` may close a socket at any point
                logger.debug("Not listening for notifications: %s", error)
            if connected and connected.is_set():
                connected.clear()
                if not stopped.is_set():
                    _call(callback)
            stopped.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def stop() -> None:
        stopped.set()
        interrupt()

    with suppress(RuntimeError):  # no thread can start, so callers are left with polling
        threading.Thread(target=keep_listening, name="pseudocron-listener", daemon=True).start()
    return stop


def _call(callback: Callable[[], None]) -> None:
    try:
        callback()
    except Exception as error:
        Log(None)(logging.ERROR, "A listener's callback failed", error=error)


class Announcer:
    """Notifies listeners before a write that creates records, as well as after it.

    Idle listeners look only once a minute, and a process may die between its write and its notification. So
    it first wakes them, and they go on polling for `AWAKE_SECONDS`. That also shows them a new runner's
    lease, so they notice if that runner dies.
    """

    def __init__(self, send: Callable[[], object]) -> None:
        self._send = send
        self._awake_until = 0.0

    def notify(self) -> None:
        with suppress(StoreError):
            self._notify()

    def before_create(self) -> None:
        """Raises if the server cannot be reached, so that the write does not wait for it a second time."""
        if monotonic() >= self._awake_until:
            self._notify()

    def _notify(self) -> None:
        asked = monotonic()
        self._send()
        self._awake_until = asked + AWAKE_SECONDS / 2  # the other half is for the write
