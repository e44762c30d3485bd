"""Finding the tasks that are outside any `tasks.py`."""

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import django
from django.apps import apps
from django.conf import settings
from django.utils.module_loading import import_string

from pseudocron import context
from pseudocron.log import Log
from pseudocron.model.job import TASK_PREFIX
from pseudocron.registry import Handler, registry


def install() -> None:
    registry.import_handler = import_handler


def import_site() -> None:
    """Import what a web process would have, for a command or a job process."""
    if not context.live_runtimes() and getattr(settings, "WSGI_APPLICATION", None):
        import_string(settings.WSGI_APPLICATION)  # a project with only the line in wsgi.py
    if urls := getattr(settings, "ROOT_URLCONF", ""):
        import_module(urls)  # and with it the views


def import_handler(hook: str) -> Handler | None:
    """For a stored job whose task this process has not imported."""
    if apps.ready and hook.startswith(TASK_PREFIX):
        _import_for(hook.removeprefix(TASK_PREFIX))
    return registry.handlers.get(hook)


@cache
def _import_for(name: str) -> None:
    """Once for each name, since a runner asks at each look."""
    urls = getattr(settings, "ROOT_URLCONF", "")
    module = name.rpartition(".")[0]  # a `django.tasks` task is named by its path
    # The name may have come from a broker, so it must not reach beyond the project.
    is_ours = apps.get_containing_app_config(module) or module.split(".")[0] == urls.split(".")[0]
    try:
        import_site()
        if module and is_ours and django.VERSION >= (6, 0) and _exists(module):
            import_module("pseudocron.django.handlers").register_path(name)
    except (Exception, SystemExit) as error:
        Log(None)(logging.ERROR, "Cannot import the task %r", name, error=error)


def _exists(module: str) -> bool:
    try:
        return not module.endswith(".__main__") and find_spec(module) is not None
    except ModuleNotFoundError:
        return False
