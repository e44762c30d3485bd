"""System checks for a project that is wired wrongly."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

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
    if runtime.settings.trigger == "off" or runtime.settings.produce_only:
        return
    paths = [getattr(settings, name, None) for name in ("WSGI_APPLICATION", "ASGI_APPLICATION")]
    files = [file for path in paths if path and (file := _source_of(path.rpartition(".")[0]))]
    files += [file.with_name("asgi.py") for file in files]
    if files and not any(file.is_file() and b"PseudoCron(" in file.read_bytes() for file in files):
        yield checks.Warning(
            f"{files[0]} does not wrap the site, so no job runs and there is no dashboard.",
            hint="End it with `application = PseudoCron(application)`. If only `manage.py cron worker` is to "
            'run jobs, set "trigger": "off" in PSEUDOCRON.',
            id="pseudocron.W001",
        )


def _source_of(module: str) -> Path | None:
    try:
        spec = find_spec(module)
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
