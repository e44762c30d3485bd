"""Which site a module-level function acts on.

It is that of the current app or job. Outside those it is the newest, provided that the newest is under
test or that all open instances use one store.
"""

import sys
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from pseudocron.model.errors import NoInstance

if TYPE_CHECKING:
    from pseudocron.runtime import Runtime

Result = TypeVar("Result")

EXTENSION = "pseudocron"

running: ContextVar[Any] = ContextVar("pseudocron.running", default=None)  # the RunningAttempt
chosen: ContextVar[Any] = ContextVar("pseudocron.runtime", default=None)  # the Runtime, outside an app
serving: ContextVar[Any] = ContextVar("pseudocron.serving", default=None)  # the Request

_runtimes: "list[weakref.ref[Runtime]]" = []
# The newest site is kept alive so that a bare `PseudoCron(...)` statement works. So is the newest with
# another store, or whether the choice is refused would depend on when garbage is collected.
_kept: "list[Runtime]" = []

django_project: "Runtime | None" = None  # the one that all of a Django project's instances share
under_pytest = False  # set by our plugin, before pytest-django sets Django up
in_job_process = False  # set before such a process loads the app


def django_apps() -> Any:
    """Django's app registry, once `django.setup()` has loaded the apps. Imports nothing."""
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    return apps if apps is not None and apps.apps_ready else None


def in_transactions_thread(call: Callable[[], Result], *, may_wait: bool = False) -> Awaitable[Result]:
    """Make a call that follows the app's transaction in a thread. `may_wait`: for other such calls."""
    from pseudocron.util import coroutines  # our pytest plugin must not load asyncio

    if django_project:
        return coroutines.in_djangos_thread(call)
    return coroutines.in_own_thread(call) if may_wait else coroutines.in_thread(call)


def register(runtime: "Runtime") -> None:
    _runtimes.append(weakref.ref(runtime, _forget))
    _kept[:] = _newest_of_each_store()[-2:]


def unregister(runtime: "Runtime") -> None:
    global django_project
    if runtime is django_project:
        django_project = None
    _forget(weakref.ref(runtime))
    _kept[:] = _newest_of_each_store()[-2:]


def _forget(reference: "weakref.ref[Runtime]") -> None:
    with suppress(ValueError):
        _runtimes.remove(reference)


def live_runtimes() -> "list[Runtime]":
    return [runtime for reference in _runtimes[:] if (runtime := reference())]


def runtime_in_use() -> "Runtime | None":
    """The site of the current Flask app, running job or request."""
    flask: Any = sys.modules.get("flask")  # our pytest plugin imports this module, and must not load Flask
    in_app = hasattr(flask, "has_app_context") and flask.has_app_context()
    if in_app and (runtime := flask.current_app.extensions.get(EXTENSION)):
        return runtime  # type: ignore[no-any-return]
    if attempt := running.get():
        return attempt.site  # type: ignore[no-any-return]
    return chosen.get() or ((request := serving.get()) and request.site)  # type: ignore[no-any-return]


def _newest_of_each_store() -> "list[Runtime]":
    """Oldest first. An instance with several apps means its newest, and all tests count as one store."""
    by_instance: dict[int, Runtime] = {}
    by_store: dict[object, Runtime] = {}
    for runtime in reversed(live_runtimes()):
        by_instance.setdefault(id(runtime.owner), runtime)
    for runtime in by_instance.values():
        store = (runtime.location or id(runtime), runtime.settings.namespace)
        by_store.setdefault("test" if runtime.testing else store, runtime)
    return list(reversed(by_store.values()))


def candidates() -> "list[Runtime]":
    """The sites that a call outside any app or job may mean. It is refused unless there is just one."""
    runtimes = _newest_of_each_store()
    return runtimes[-1:] if runtimes and runtimes[-1].testing else runtimes


def current_runtime() -> "Runtime":
    if runtime := runtime_in_use() or (_runtimes[0]() if len(_runtimes) == 1 else None):
        return runtime
    runtimes = candidates()
    if len(runtimes) == 1:
        return runtimes[0]
    if not runtimes and django_apps():
        raise NoInstance(
            'No PseudoCron exists in this process. Add "pseudocron.django" to INSTALLED_APPS, so that '
            "management commands, scripts and tests have one too."
        )
    if not runtimes:
        raise NoInstance(
            "No PseudoCron exists in this process. Wrap your app with PseudoCron(app), "
            "or create PseudoCron(store=URL) in a script."
        )
    raise NoInstance(
        "Several PseudoCron instances, with different stores, are open in this process. Call the method of "
        "the one that you mean, as in cron.add_task_to_queue(...), work inside `with app.app_context():`, "
        "or close() each when you are done with it."
    )
