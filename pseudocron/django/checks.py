"""System checks for a project that is wired wrongly."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks

from pseudocron import context
from pseudocron.django.project import DjangoRuntime
from pseudocron.model.errors import InvalidInput, SettingsError
from pseudocron.site.settings import READERS


def check_project(**_: object) -> list[Any]:
    runtime = context.django_project
    if not isinstance(runtime, DjangoRuntime):
        return []
    return [*_store(runtime), *_entry_point(runtime), *_stray_settings()]


def _store(runtime: DjangoRuntime) -> Iterator[Any]:
    try:
        runtime.check_address()
        _ = runtime.schedules.in_file
    except (SettingsError, InvalidInput) as error:
        yield checks.Error(str(error), id="pseudocron.E001")
        return
    try:
        runtime.check_leftovers()
    except SettingsError as error:
        yield checks.Error(str(error), id="pseudocron.E002")


def _entry_point(runtime: DjangoRuntime) -> Iterator[Any]:
    """Reads the source, since importing wsgi.py may patch the process or start an agent."""
    wsgi, asgi = _source_of("WSGI_APPLICATION"), _source_of("ASGI_APPLICATION")
    files = [file for file in (wsgi, asgi) if file]
    files += [file.with_name("asgi.py") for file in files]
    wrapped = [file for file in files if file.is_file() and b"PseudoCron(" in file.read_bytes()]
    served = asgi if apps.is_installed("daphne") else wsgi  # by runserver, which Daphne replaces
    if wrapped and served and served not in wrapped:
        yield checks.Warning(
            f"{wrapped[0].name} wraps the site, but runserver serves {served}, which does not. Under "
            "runserver, no job runs and there is no dashboard.",
            hint=f"End {served.name} with `application = PseudoCron(application)` too.",
            id="pseudocron.W003",
        )
    if files and not wrapped and runtime.settings.trigger != "off" and not runtime.settings.produce_only:
        yield checks.Warning(
            f"{files[0]} does not wrap the site, so no job runs and there is no dashboard.",
            hint="End it with `application = PseudoCron(application)`. If only `manage.py cron worker` is to "
            'run jobs, set "trigger": "off" in PSEUDOCRON.',
            id="pseudocron.W001",
        )


def _source_of(setting: str) -> Path | None:
    """The file of the application that a setting names."""
    try:
        spec = find_spec((getattr(settings, setting, None) or "").rpartition(".")[0])
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None


def _stray_settings() -> Iterator[Any]:
    for name in READERS:
        stray = f"PSEUDOCRON_{name.upper()}"
        if hasattr(settings, stray) and stray not in os.environ:
            yield checks.Warning(
                f"The setting {stray} is not read.",
                hint=f'Write PSEUDOCRON = {{"{name}": ...}}.',
                id="pseudocron.W002",
            )
