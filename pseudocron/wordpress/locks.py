"""Named locks with a time to live, shared by every process on the store."""

import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from weakref import WeakKeyDictionary

from pseudocron.args.values import decode
from pseudocron.context import running
from pseudocron.model.checks import Span, check_name, to_span
from pseudocron.model.errors import LockUnavailable, StoreError
from pseudocron.model.record import SECOND, to_body
from pseudocron.site.site import Site
from pseudocron.util.coroutines import calling_task, in_thread, sleep_through, uninterrupted
from pseudocron.util.per_process import PerProcess
from pseudocron.wordpress import options


class _Owners:
    """A random token for each thread and asyncio task of this process. Their own ids get reused."""

    def __init__(self) -> None:
        self._process = secrets.token_hex(16)
        self._thread = threading.local()
        self._tasks = WeakKeyDictionary[object, str]()

    def of_caller(self) -> list[str]:
        """Whose locks the caller may release. It takes locks as the first of these."""
        if attempt := running.get():  # wherever the job's code runs
            return [f"{self._process}:{attempt.claim.id}:{attempt.began}"]
        thread = vars(self._thread).setdefault("token", secrets.token_hex(16))
        if task := calling_task():
            return [self._tasks.setdefault(task, secrets.token_hex(16)), thread]
        return [thread]


_owners = PerProcess(_Owners)


class HeldLock:
    """What `with lock(...) as held` gives."""

    lost = False
    """True once the lock is known to have run out, as after a freeze. Someone else may then hold it."""


def _key(name: str) -> str:
    return options.LOCK + check_name(name, "a lock's name")


def _take(site: Site, key: str, span: int) -> str | None:
    """Try for the lock. Returns the value that we stored in it, or None if it is held."""
    # If the store's reply is lost, the write is tried again. The random part tells it that it had succeeded.
    mine = to_body([_owners.get().of_caller()[0], secrets.token_hex(8)])
    return mine if options.swap(site, key, lambda held: held in (None, mine), mine, span) else None


def acquire_lock(site: Site, name: str, ttl: Span = 60) -> bool:
    """Take a lock for `ttl` (seconds or a timedelta), without waiting. It is not renewed.

    False if anyone holds it, the caller included.
    """
    return _take(site, _key(name), to_span(ttl, "ttl", zero=False)) is not None


def release_lock(site: Site, name: str) -> bool:
    """Free a lock that this job, task or thread holds. False, with nothing changed, if it does not."""
    owners = _owners.get().of_caller()
    return options.swap(site, _key(name), lambda held: held is not None and decode(held)[0] in owners, None)


class _Hold:
    """One block's hold on a lock."""

    def __init__(self, site: Site, name: str, ttl: Span, wait: Span | None) -> None:
        self._site, self._name = site, name
        self._key, self._span = _key(name), to_span(ttl, "ttl", zero=False)
        self._patience = (self._span if wait is None else to_span(wait, "wait")) / SECOND
        self._mine: str | None = None
        self._done = threading.Event()
        self.held = HeldLock()

    def pauses_until_taken(self) -> Iterator[float]:
        """Try for the lock, and yield the seconds to wait before each further try. Then keep it renewed."""
        began = time.monotonic()
        while not (mine := _take(self._site, self._key, self._span)):
            waited = time.monotonic() - began
            if waited >= self._patience:
                raise LockUnavailable(
                    f"The lock {self._name!r} is held by someone else; waited {self._patience:g} s"
                )
            yield min(0.002 + waited / 10, 0.1)
        self._mine = mine
        threading.Thread(target=self._renew, name="pseudocron-lock", daemon=True).start()

    def _keep(self, body: str | None) -> bool:
        span = self._span if body else 0
        return options.swap(self._site, self._key, lambda found: found == self._mine, body, span)

    def _lose(self) -> None:
        if not self.held.lost:
            self.held.lost = True
            self._site.log(logging.WARNING, "The lock %r ran out while it was held", self._name)

    def _renew(self) -> None:
        renewed, ttl = time.monotonic(), self._span / SECOND
        while not self.held.lost and not self._done.wait(ttl / 3):
            try:
                began, kept = time.monotonic(), self._keep(self._mine)
                renewed = began
            except StoreError:
                kept = time.monotonic() - renewed < ttl
            if not kept and not self._done.is_set():
                self._lose()

    def release(self) -> None:
        self._done.set()
        try:
            if self._mine and not self._keep(None):
                self._lose()
        except StoreError as error:  # the block's own outcome matters more
            message = "The lock %r was not released, and will run out: %s"
            self._site.log(logging.WARNING, message, self._name, error)


@contextmanager
def lock(site: Site, name: str, ttl: Span = 60, *, wait: Span | None = None) -> Iterator[HeldLock]:
    """Hold a lock for a `with` block, across all processes, and keep renewing it.

    If this process dies, the lock runs out after `ttl`. Waits up to `wait`, by default `ttl`, and then raises
    `LockUnavailable`. Both are seconds or a timedelta.
    """
    hold = _Hold(site, name, ttl, wait)
    try:
        for pause in hold.pauses_until_taken():
            time.sleep(pause)
        yield hold.held
    finally:
        hold.release()


@asynccontextmanager
async def alock(
    site: Site, name: str, ttl: Span = 60, *, wait: Span | None = None
) -> AsyncIterator[HeldLock]:
    """`lock`, for `async with`. A task that is cancelled still releases the lock."""
    hold = _Hold(site, name, ttl, wait)
    try:
        await sleep_through(hold.pauses_until_taken())
        yield hold.held
    finally:
        await uninterrupted(in_thread(hold.release))
