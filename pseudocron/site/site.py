"""One app's settings, store and clock: what every other part is handed."""

import os
import weakref
from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from time import monotonic, time
from typing import TYPE_CHECKING, TypeVar

from pseudocron.log import Log
from pseudocron.model.record import SECOND, Record
from pseudocron.site.notifier import Notifier
from pseudocron.site.settings import Settings, under_testing
from pseudocron.site.signing import Signer
from pseudocron.site.store_choice import StoreChoice
from pseudocron.stores.networked import reconnecting
from pseudocron.stores.protocol import Store
from pseudocron.util.per_process import PerProcess

if TYPE_CHECKING:
    from flask import Flask

Result = TypeVar("Result")

_CLOCK_STEP = 1.0  # seconds; a smaller change is drift

_sites: "weakref.WeakSet[Site]" = weakref.WeakSet()


def instance_folder(app: "Flask | None") -> Path:
    return Path(app.instance_path) if app else Path.cwd() / "instance"


class Hint:
    """When, by time.monotonic, a request should next do more than compare the clock."""

    __slots__ = ("at",)

    def __init__(self) -> None:
        self.at = 0.0

    def set(self, at: float) -> None:
        self.at = at


class ClockWatch:
    """Notices when the store's clock steps forward, after which every lease would seem to have ended."""

    def __init__(self, doubt_for: float) -> None:
        self._doubt_for = doubt_for
        self._offset: float | None = None
        self._doubt_until = 0.0

    def observe(self, now: int) -> None:
        offset = now / SECOND - monotonic()
        if self._offset is not None and offset - self._offset > _CLOCK_STEP:
            self._doubt_until = monotonic() + self._doubt_for
        self._offset = offset

    @property
    def stepped(self) -> bool:
        return monotonic() < self._doubt_until


class Site(ABC):
    """The lower layers know an app only as this. `Runtime` adds its framework and its threads."""

    def __init__(self, owner: object, settings: Settings, app: "Flask | None") -> None:
        self.owner = owner  # the PseudoCron, which is the sender of public signals
        self.settings = settings
        self.app = app
        self.instance = instance_folder(app)
        self.command = "pseudocron"  # what advice calls the command line
        self.log = Log(app)
        self.hint = Hint()
        self.clock = settings.clock  # replaces the store's clock
        self.clock_watch = ClockWatch(settings.lock_ttl)
        self.create = True  # False in commands that only read; set it before the store is first used
        self.closed = False  # visits start nothing any more
        self.location = ""  # the store's, as it was when checked
        self.loop: AbstractEventLoop | None = None  # an ASGI app's, while it runs
        self.served_in_place: object = None  # a FastAPI, Starlette or Quart app
        self.starlette_app: object = None  # FastAPI is one too; it may be behind middleware
        self.outer_app: object = None  # what a command was told to load, if that hides this site
        self.lifespan_state: dict[str, object] = {}  # what an ASGI app's start-up left for its requests
        self.testable = bool(app)  # `testing` may become true
        self._set_up_at = (self.clock or time)()
        self._store: Store | None = None
        self._remove_scratch: Callable[[], object] = lambda: None  # a temporary store's folder
        self._barred_to_tests = False  # `_store` is a lasting one that tests may not use
        self._signer = PerProcess(lambda: Signer(lambda: self.store, self.log))
        _sites.add(self)

    @abstractmethod
    def job_context(self) -> AbstractContextManager[object]:
        """What the app's code runs in, outside a request. Leaving it raises nothing of its own."""

    @abstractmethod
    def open_transaction(self) -> str:
        """Words for a transaction of the app's that the caller has open, or nothing."""

    @abstractmethod
    def announce_cancelled(self, jobs: list[Record]) -> None:
        """Send `job_cancelled` for these, which have just been written."""

    @abstractmethod
    def release_awaited(self, job: Record) -> None:
        """Let a waiting job start although the request that queued it has not ended."""

    @abstractmethod
    def close(self) -> None:
        """Stop this process's threads, and let go of the store. A later use starts afresh."""

    def write_for_app(self, work: Callable[[Store], Result], then: Callable[[Result], None]) -> Result:
        """Make a write that the app has asked for, and call `then` once others can see it.

        If the framework has a transaction open, the write follows that. `work` may be called twice.
        """
        result = work(self.store)
        then(result)
        return result

    def read_for_app(self, work: Callable[[Store], Result]) -> Result:
        """Make a read that sees the writes of the framework's open transaction."""
        return work(self.store)

    @property
    @abstractmethod
    def uses_django(self) -> bool:
        """Whether jobs get what Django's ORM needs."""

    @property
    def testing(self) -> bool:
        return bool(self.app and self.app.config["TESTING"])

    @property
    def settings(self) -> Settings:
        # Chosen at each use, because tests often set `app.testing` after the app is built.
        return self._test_settings if self.testing else self._settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._settings, self._test_settings = settings, under_testing(settings)

    def now(self) -> int:
        return round(self.clock() * SECOND) if self.clock else self.store.now()

    def uptime(self) -> int:
        """How long ago this process, or the one that forked it, set the app up."""
        return round(((self.clock or time)() - self._set_up_at) * SECOND)

    @property
    def signer(self) -> Signer:
        return self._signer.get()

    @cached_property
    def notifier(self) -> Notifier:
        # Dropped by a fork hook. `PerProcess` would cost each enqueue a system call.
        return self.__dict__.setdefault("notifier", Notifier(self.store))  # type: ignore[no-any-return]

    @property
    def store(self) -> Store:
        """Chosen at first use, and again if `app.testing` is set later, as after a factory that used it."""
        if self._barred_to_tests and self.testing:
            self.drop_store()
        return self._store or self._open_store()

    @property
    def store_in_use(self) -> bool:
        return self._store is not None

    @property
    def has_temporary_store(self) -> bool:
        return self.testing and not self.settings.store

    @property
    def store_choice(self) -> StoreChoice:
        return StoreChoice(self.settings, self.instance, self.testing, bool(self.app), self.log)

    def check(self) -> None:
        """Raise now, at start, if the store's address cannot work."""
        self._locate(at_start=True)

    def _locate(self, *, at_start: bool) -> None:
        choice = self.store_choice
        location = choice.location()
        choice.refuse_if_ephemeral(at_start=at_start)
        self.location = location
        choice.announce(location)

    def _open_store(self) -> Store:
        if not self.location:
            self._locate(at_start=False)
        choice = self.store_choice
        store, remove_scratch = choice.build(self)
        store.create = self.create
        if self.create:
            choice.refuse_if_ephemeral(at_start=False)
            choice.warn_if_ephemeral()
        store = reconnecting(store)
        if self._store is None:  # else another thread was first
            self._store, self._remove_scratch = store, remove_scratch
            shared = self._settings.store and self._settings.store == self._test_settings.store
            self._barred_to_tests = self.testable and not self.testing and not shared
        return self._store

    def drop_store(self) -> None:
        """Let go of the store and of what was read from it, so that the next use chooses one afresh."""
        store, self._store, self._barred_to_tests = self._store, None, False
        self._signer.reset()
        self.clock_watch = ClockWatch(self.settings.lock_ttl)
        self.__dict__.pop("notifier", None)
        if store:
            store.close()
        self._remove_scratch()


def _after_fork() -> None:
    for site in list(_sites):
        site.hint.set(0)
        site.__dict__.pop("notifier", None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
