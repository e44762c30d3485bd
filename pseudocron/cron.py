"""`PseudoCron`, which gives an app its runtime and puts the middleware in front of it."""

import inspect
import logging
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast, overload
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from pseudocron import context
from pseudocron.api.task import recurring, task
from pseudocron.attempt.current import current_job
from pseudocron.integrations.alembic import protect_tables
from pseudocron.methods import StoreMethods
from pseudocron.model.errors import InvalidInput, NoInstance, SettingsError
from pseudocron.runtime import AsgiRuntime, Runtime, runtime_of
from pseudocron.site import actions, signals
from pseudocron.site.registry import origins, registry
from pseudocron.site.settings import Settings, SettingsKeywords, load_settings
from pseudocron.site.site import instance_folder
from pseudocron.web import asgi
from pseudocron.web.interfaces import (
    ASGIApplication,
    interface_of,
    is_flask,
    is_litestar,
    is_quart,
    is_starlette,
)
from pseudocron.web.middleware import Wrapper, in_place_of, wrap
from pseudocron.wordpress import events

if TYPE_CHECKING:
    from flask import Flask


def _find_wrapped(app: object, wanted: Callable[[object], bool]) -> Any:
    """The app that is `wanted` inside middleware such as ProxyFix, which keeps what it wraps. Or None."""
    for _ in range(20):
        if wanted(app):
            return app
        app = next(
            filter(None, (getattr(app, name, None) for name in ("__self__", "app", "application"))), None
        )
    return None


def _belongs_to_django(keywords: dict[str, Any]) -> bool:
    """Whether an instance with no app is the Django project's own, as one made in `AppConfig.ready()` is.

    Once Django is set up, one that has settings is a script's, or is meant for a second store.
    """
    apps = context.django_apps()
    return bool(apps) and (not apps.ready or not keywords)


def _retire_early_runtime(early: Runtime, runtime: Runtime) -> None:
    """Close the runtime that served an instance until `init_app`, and warn if it used another store."""
    context.unregister(early)
    if early.store_in_use and early.location != runtime.location:
        message = (
            "This PseudoCron was used before init_app, so that went to %s, and the app's store is %s. "
            "Move those calls after init_app, or into a callback of the wp action."
        )
        runtime.log(logging.WARNING, message, early.location, runtime.location)
    early.close()


def _note_setup(*, another_app: bool = True) -> None:
    """Count this set-up. At the second app, drop the callbacks that its factory has registered twice."""
    if origins.note_setup(another_app=another_app):
        registry.settle()
        actions.settle()
        signals.settle()


def _settings(keywords: dict[str, Any], app: "Flask | None") -> Settings:
    """A Quart app has the same attributes as Flask's."""
    protect_tables()
    folders = [Path.cwd(), *([Path(app.root_path)] if app else []), instance_folder(app)]
    settings = load_settings(keywords, app.config if app else {}, folders)
    if inspect.iscoroutinefunction(settings.clock):
        raise SettingsError("clock must be a plain function that returns Unix seconds, not async def.")
    return settings


class PseudoCron(StoreMethods, Wrapper):
    """Background jobs for a Flask app, a Django project, any WSGI or ASGI app, or with no app for a script.

    The keywords are settings, and win over the app's config, the environment and pseudocron.toml. A bad one
    raises `SettingsError`. Every function that acts on a store is also a method.
    """

    __slots__ = ("_entry",)

    def __init__(
        self,
        app: "Flask | WSGIApplication | ASGIApplication | None" = None,
        **settings: Unpack[SettingsKeywords],
    ) -> None:
        self._keywords = dict[str, Any](settings)
        self._entry: Callable[..., object] = self._no_app
        if app is None and _belongs_to_django(self._keywords):
            self._latest = self._join_django(serves=False)
        elif app is None:
            # A factory may follow with a config of its own, so the default store is not judged yet.
            self._latest = Runtime(self, _settings(self._keywords, None), None)
            if settings.get("store"):
                self._check(self._latest)
                _note_setup()
            context.register(self._latest)
        elif is_flask(app) or is_starlette(app) or is_quart(app):
            self.init_app(app)  # type: ignore[arg-type]
        elif interface_of(app) == "wsgi":
            self._entry = wrap(cast(WSGIApplication, app), self._runtime_behind(app))
            self._wrapped = app
        else:
            self._entry = asgi.wrap(cast(ASGIApplication, app), self._asgi_runtime(app))
            self._wrapped = app

    def init_app(self, app: "Flask | ASGIApplication") -> None:
        """Serve a Flask, FastAPI, Starlette or Quart app. Each gets its own settings, store and threads."""
        if is_flask(app):
            middleware = wrap(app.wsgi_app, self._adopt(app))
            app.wsgi_app = in_place_of(app.wsgi_app, middleware)  # type: ignore[method-assign]
            self._entry = app
            return
        asgi.check_installable(app)
        runtime = self._asgi_runtime(app)
        runtime.served_in_place = app
        asgi.install(app, runtime)
        self._entry = app.__call__  # type: ignore[operator]  # servers look for `async def` here

    def _runtime_behind(self, app: object) -> Runtime:
        """For an app that is wrapped where the server loads it."""
        flask = _find_wrapped(app, is_flask)
        if flask is None and context.django_apps():
            self._latest = self._join_django(serves=True)
            return self._latest
        return self._adopt(flask)

    def _asgi_runtime(self, app: object) -> Runtime:
        quart = _find_wrapped(app, is_quart)
        if runtime_of(quart or app):
            raise InvalidInput("This app already has a PseudoCron")
        if not quart and (context.django_apps() or _find_wrapped(app, is_flask)):
            return self._runtime_behind(app)
        # An ASGI app has no test config, so its keywords name the real store and broker. Tests must not
        # use those.
        others = {name: value for name, value in self._keywords.items() if name not in ("store", "broker")}
        for_tests = _settings(others, quart)
        settings = replace(
            _settings(self._keywords, quart),
            test_store=for_tests.test_store,
            test_broker=for_tests.test_broker,
        )
        runtime = AsgiRuntime(self, settings, quart or app)
        runtime.starlette_app = _find_wrapped(app, is_starlette)
        self._take(runtime)
        return runtime

    def _join_django(self, *, serves: bool) -> Runtime:
        is_first = context.django_project is None
        runtime: Runtime = import_module("pseudocron.django.project").join(self, self._keywords, serves)
        if is_first:
            _note_setup()
        if serves:
            self._check(runtime)
        return runtime

    def _check(self, runtime: Runtime) -> None:
        runtime.check()
        try:
            _ = runtime.schedules.in_file
        except InvalidInput as error:
            raise SettingsError(str(error)) from None

    def _adopt(self, app: "Flask | None") -> Runtime:
        if app and context.EXTENSION in app.extensions:
            raise InvalidInput("This app already has a PseudoCron")
        runtime = Runtime(self, _settings(self._keywords, app), app)
        self._take(runtime)
        if app:
            app.extensions[context.EXTENSION] = runtime
            app.cli.add_command(import_module("pseudocron.frameworks.flask").CronCommand())
        return runtime

    def _take(self, runtime: Runtime) -> None:
        self._check(runtime)
        ours = [one for one in context.live_runtimes() if one.owner is self]
        early = [one for one in ours if one.app is None and not isinstance(one, AsgiRuntime)]
        # An instance that was made with a store has been counted already, as a script's.
        _note_setup(another_app=not (early and self._keywords.get("store")))
        for one in early:
            _retire_early_runtime(one, runtime)
        self._latest = runtime  # only the latest is kept, so that the apps of finished tests can be collected
        context.register(runtime)

    @property
    def runtime(self) -> Runtime:
        """The current app's or job's runtime if this instance serves it, else that of its latest app.

        For pseudocron's own use.
        """
        runtime = context.runtime_in_use()
        return runtime if runtime and runtime.owner is self else self._latest

    @property
    def testing(self) -> bool:
        """Whether jobs go to a test's store and wait there. Set it for an ASGI app; pytest turns it on."""
        return self.runtime.testing

    @testing.setter
    def testing(self, testing: bool) -> None:
        if not isinstance(runtime := self.runtime, AsgiRuntime):
            raise InvalidInput("testing can be set only for an ASGI app. With Flask, set app.testing")
        runtime.said_testing = testing

    def start(self) -> None:
        """Start the timer now, and not at the first request. For a server's post-fork hook."""
        self.runtime.trigger.start({})

    def close(self) -> None:
        """Stop this instance's threads, close its store, and hide it from the module-level functions."""
        for runtime in {self._latest, *(one for one in context.live_runtimes() if one.owner is self)}:
            runtime.close()
            context.unregister(runtime)

    def _no_app(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        raise NoInstance("This PseudoCron wraps no app. Give the server PseudoCron(application)")

    if TYPE_CHECKING:

        @overload
        def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]: ...
        @overload
        def __call__(self, scope: Any, receive: Any, send: Any) -> Coroutine[Any, Any, None]: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    else:

        @property
        def __class__(self):
            """Litestar's command calls whatever is not an instance of Litestar, taking it for a factory."""
            return type(self._wrapped if is_litestar(self._wrapped) else self)

    # Handlers belong to the process, so these are the same for every instance.
    on = staticmethod(actions.on)
    add_action = staticmethod(actions.add_action)
    remove_action = staticmethod(actions.remove_action)
    do_action = staticmethod(actions.do_action)
    add_filter = staticmethod(actions.add_filter)
    apply_filters = staticmethod(actions.apply_filters)
    get_schedules = staticmethod(events.get_schedules)
    recurring = staticmethod(recurring)
    around_job = staticmethod(actions.around_job)
    task = staticmethod(task)
    current_job = staticmethod(current_job)


# This makes `cron(...)` call `cron._entry` directly. A `__call__` method would add a frame to each request.
PseudoCron.__call__ = vars(PseudoCron)["_entry"]  # type: ignore[method-assign]
