"""One app's settings, store and clock: what every other part is handed."""

import logging
import os
import sys
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import click
from flask import Flask

from pseudocron import store_choice
from pseudocron.context import live_runtimes
from pseudocron.job_context import DjangoContext, FlaskContext
from pseudocron.log import Log
from pseudocron.model.per_process import PerProcess
from pseudocron.model.record import SECOND
from pseudocron.notifier import Notifier
from pseudocron.settings import Settings, under_testing
from pseudocron.stores.protocol import Store
from pseudocron.stores.reconnecting import reconnecting

Part = TypeVar("Part")


def instance_folder(app: Flask | None) -> Path:
    return Path(app.instance_path) if app else Path.cwd() / "instance"


class Hint:
    """When, by time.monotonic, a request should next do more than compare the clock."""

    __slots__ = ("at",)

    def __init__(self) -> None:
        self.at = 0.0

    def set(self, at: float) -> None:
        self.at = at


def _after_fork() -> None:
    for runtime in live_runtimes():
        runtime.hint.set(0)
        runtime.__dict__.pop("notifier", None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Runtime:
    quiet = False  # in a job process, where the site has already said where the store is

    def __init__(self, owner: object, settings: Settings, app: Flask | None) -> None:
        self.owner = owner  # the PseudoCron, which is the sender of public signals
        self.settings = settings
        self.app = app
        self.instance = instance_folder(app)
        self.log = Log(app)
        self.hint = Hint()
        self.clock = settings.clock  # replaces the store's clock
        self.create = True  # False in commands that only read; set it before the store is first used
        self.closed = False  # visits start nothing any more
        self.location = ""  # the store's, as it was when checked
        # Set under ASGI: the app's event loop while it runs, and what an async job runs in there.
        self.loop: AbstractEventLoop | None = None
        self.async_job_context: Callable[[], AbstractAsyncContextManager[object]] | None = None
        self.served_in_place: object = None  # a FastAPI, Starlette or Quart app
        self.testable = bool(app)  # `testing` may become true
        # Set by a framework that has transactions. Stores new jobs in the open one, or else returns None.
        self.insert_in_transaction: Callable[..., list[Any] | None] | None = None
        self._store: Store | None = None
        self.remove_scratch: Callable[[], object] = lambda: None  # a temporary store's folder
        self._barred_to_tests = False  # `_store` is a lasting one that tests may not use
        self._parts = PerProcess[dict[object, Any]](dict)

    def check(self) -> None:
        """Raise now, at start, if the store's address cannot work."""
        self._locate(at_start=True)

    def _locate(self, *, at_start: bool) -> None:
        location = store_choice.build_store(self, probe=True).location
        store_choice.refuse_if_ephemeral(self, at_start=at_start)
        self.location = location
        if not self.quiet:
            self.log(logging.INFO, "pseudocron keeps its jobs in %s", location)
        if not click.get_current_context(silent=True):  # a command may only read
            store_choice.warn_if_ephemeral(self)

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

    @property
    def has_temporary_store(self) -> bool:
        return self.testing and not self.settings.store

    @property
    def ephemeral(self) -> bool:
        return store_choice.is_ephemeral(self)

    @property
    def store_in_use(self) -> bool:
        return self._store is not None

    @property
    def store(self) -> Store:
        """Chosen at first use, and again if `app.testing` is set later, as after a factory that used it."""
        if self._barred_to_tests and self.testing:
            del self.store
        return self._store or self._choose_store()

    @store.deleter
    def store(self) -> None:
        """Let go of the store and of what was read from it. Parts that have threads stay, for `close`."""
        store, self._store, self._barred_to_tests = self._store, None, False
        parts = self._parts.get()
        for make in [make for make, part in parts.items() if not hasattr(part, "close")]:
            del parts[make]
        self.__dict__.pop("notifier", None)
        if store:
            store.close()
        self.remove_scratch()

    def _choose_store(self) -> Store:
        if not self.location:
            self._locate(at_start=False)
        store = store_choice.build_store(self, probe=False)
        store.create = self.create
        if self.create:
            store_choice.refuse_if_ephemeral(self, at_start=False)
            store_choice.warn_if_ephemeral(self)
        store = reconnecting(store)
        if self._store is None:  # else another thread was first
            self._store = store
            shared = self._settings.store and self._settings.store == self._test_settings.store
            self._barred_to_tests = self.testable and not self.testing and not shared
        return self._store

    def now(self) -> int:
        return round(self.clock() * SECOND) if self.clock else self.store.now()

    def per_process(self, make: Callable[["Runtime"], Part]) -> Part:
        """This process's one `make(runtime)`. A forked child gets its own: threads do not survive a fork."""
        parts = self._parts.get()
        return parts.get(make) or parts.setdefault(make, make(self))  # type: ignore[no-any-return]

    @cached_property
    def notifier(self) -> Notifier:
        # Not a part, whose look-up would cost each enqueue a system call.
        return self.__dict__.setdefault("notifier", Notifier(self.store))  # type: ignore[no-any-return]

    def job_context(self) -> AbstractContextManager[object]:
        """What a handler or a signal's receiver runs in. Leaving it raises nothing of its own."""
        if self.app:
            return FlaskContext(self.app, self._settings.base_url, self.log)
        return DjangoContext(self.log) if "django.db" in sys.modules else nullcontext()

    def close(self) -> None:
        """Stop the parts that have threads, newest first, and let go of the store."""
        self.closed = True
        for part in reversed(list(self._parts.get().values())):
            if hasattr(part, "close"):
                part.close()
        self._parts.reset()
        if self.store_in_use:
            self.store.close()
