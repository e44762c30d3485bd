"""How a Django project's tasks are named, and finding those that are outside any `tasks.py`."""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import import_string

from pseudocron import context
from pseudocron.django import APP, MAIL_TASK
from pseudocron.log import Log
from pseudocron.model.job import TASK_PREFIX
from pseudocron.site.registry import Handler, Naming, registry

TASK_LIBRARIES = "django.tasks", "django_tasks"  # Django has the first from 6.0


class DjangoNaming(Naming):
    """Names a task `label.function`, after its app. The function's name is an alias by default."""

    def __init__(self) -> None:
        self._bare: dict[str, str] = {}  # hooks, with and without the label

    def name_task(self, function: Callable[..., Any]) -> str:
        bare = super().name_task(function)
        module = getattr(function, "__module__", None) or ""
        app = apps.get_containing_app_config(module) if apps.apps_ready else None
        if app is None or not bare:
            return bare
        name = f"{app.label}.{bare}"
        self._bare[TASK_PREFIX + name] = TASK_PREFIX + bare
        return name

    def default_aliases(self, hook: str) -> tuple[str, ...]:
        return (self._bare[hook],) if hook in self._bare else ()

    def import_handler(self, hook: str) -> Handler | None:
        if apps.ready and hook.startswith(TASK_PREFIX):
            _import_for(hook.removeprefix(TASK_PREFIX))
        return registry.handlers.get(hook)


def import_site() -> None:
    """Import what a web process would have, for a command or a job process."""
    if not context.live_runtimes() and getattr(settings, "WSGI_APPLICATION", None):
        import_string(settings.WSGI_APPLICATION)  # a project with only the line in wsgi.py
    if urls := getattr(settings, "ROOT_URLCONF", ""):
        import_module(urls)  # and with it the views


def queues_mail() -> bool:
    mailers = getattr(settings, "MAILERS", None)  # from Django 6.1
    paths = [one.get("BACKEND") for one in mailers.values()] if mailers else []
    if not mailers and settings.is_overridden("EMAIL_BACKEND"):
        paths = [settings.EMAIL_BACKEND]
    return f"{APP}.EmailBackend" in paths


def task_library_name() -> str:
    """The first that is installed, or nothing."""
    return next(filter(find_spec, TASK_LIBRARIES), "")


@cache
def _import_for(name: str) -> None:
    """Once for each name, since a runner asks at each look."""
    urls = getattr(settings, "ROOT_URLCONF", "")
    module = name.rpartition(".")[0]  # a `django.tasks` task is named by its path
    # The name may have come from a broker, so it must not reach beyond the project.
    is_ours = apps.get_containing_app_config(module) or module.split(".")[0] == urls.split(".")[0]
    try:
        import_site()
        if name == MAIL_TASK:
            import_module("pseudocron.django.mail.delivery")
        elif module and is_ours and task_library_name() and _exists(module):
            import_module("pseudocron.django.backend").register_path(name)
    except (Exception, SystemExit) as error:
        Log(None)(logging.ERROR, "Cannot import the task %r", name, error=error)


def _exists(module: str) -> bool:
    try:
        return not module.endswith(".__main__") and find_spec(module) is not None
    except ModuleNotFoundError:
        return False
