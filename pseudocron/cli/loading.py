"""Importing an app by name. Flask's own loader accepts only Flask apps."""

import ast
import inspect
import os
import re
import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType

import click
from flask import Flask
from flask.cli import prepare_import

from pseudocron import context
from pseudocron.args.classes import signature_of
from pseudocron.cron import PseudoCron
from pseudocron.model.checks import nearest
from pseudocron.model.errors import PseudoCronError
from pseudocron.monitor.display import mask_text
from pseudocron.runtime import Runtime

_DEFAULTS = ("wsgi.py", "wsgi/__init__.py", "app.py", "app/__init__.py")


def load_runtime(spec: str | None) -> Runtime | None:
    """The site behind `module`, `module:name` or `module:factory(args)`. None if there is no app to try."""
    if context.django_project:  # as under manage.py
        return context.django_project
    spec = spec or next((name for name in _DEFAULTS if Path(name).is_file()), None)
    if spec is None and os.environ.get("DJANGO_SETTINGS_MODULE"):
        spec = "django:setup()"
    if spec is None:
        return None
    path, *name = re.split(r":(?![\\/])", spec, maxsplit=1)
    module_name = prepare_import(path.removesuffix("/__init__.py"))
    try:
        module = _import(module_name)
        app = _named(module, name[0]) if name else _best(module)
        runtime = _runtime_of(app)
        if context.django_apps() and (runtime is None or runtime is context.django_project):
            import_module("pseudocron.django.discovery").import_site()
    except (click.ClickException, PseudoCronError):
        raise
    except Exception as error:
        raise click.UsageError(_explain(spec, module_name, error)) from None
    if runtime is None:
        runtime = _only_runtime(spec)
        runtime.outer_app = app
    return runtime


def _import(name: str) -> ModuleType:
    """Import a module by the name that a server gives it, since schedules are named after their module.

    Flask's name starts above the outermost __init__.py, and a server's at the working directory.
    """
    root, here = Path(sys.path[0]), Path.cwd()
    package = ".".join(here.relative_to(root).parts) if here.is_relative_to(root) else ""
    if not (package and name.startswith(f"{package}.")):
        return import_module(name)
    sys.path[0] = str(here)
    try:
        return import_module(name.removeprefix(f"{package}."))
    except ImportError as error:
        # If the module needs its package, a server runs it from the folder above, and so do we. Such an
        # import fails with the package's name or, if it is relative, with no name.
        if error.name not in (None, package.partition(".")[0]):
            raise
    sys.path[0] = str(root)
    return import_module(name)


def _explain(spec: str, module_name: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        return f"There is no module {module_name!r} in {sys.path[0]} or on Python's path."
    frames = [
        one for one in traceback.extract_tb(error.__traceback__) if one.filename.startswith(sys.path[0])
    ]
    ours = [one for one in frames if "site-packages" not in one.filename]
    where = f" ({ours[-1].filename}, line {ours[-1].lineno})" if ours else ""
    return f"Loading {spec!r} raised {type(error).__name__}: {mask_text(str(error))}{where}"


def _named(module: ModuleType, text: str) -> object:
    try:
        node = ast.parse(text.strip(), mode="eval").body
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        args = [ast.literal_eval(one) for one in call.args]
        keywords = {str(one.arg): ast.literal_eval(one.value) for one in call.keywords}
    except (SyntaxError, ValueError):
        raise click.UsageError(f"{text!r} must be a name, or a call with literal arguments.") from None
    found: object = module
    for part in ast.unparse(call.func).split("."):
        if not hasattr(found, part):
            raise click.UsageError(f"{module.__name__} has no {text!r}.{nearest(part, dir(found))}")
        found = getattr(found, part)
    if callable(found) and (call is node or _is_factory(found)):
        return found(*args, **keywords)
    return found


def _is_factory(found: object) -> bool:
    """Whether this function makes an app. One with two arguments, or an async one, is itself an app."""
    if not inspect.isfunction(found) or inspect.iscoroutinefunction(found):
        return False
    parameters = signature_of(found).parameters.values()
    return sum(one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters) != 2


def _runtime_of(found: object) -> Runtime | None:
    if isinstance(found, PseudoCron):
        return found.runtime
    if isinstance(found, Flask):
        behind = found.wsgi_app.runtime if isinstance(found.wsgi_app, PseudoCron) else None
        return found.extensions.get(context.EXTENSION, behind)
    runtimes = context.live_runtimes() if found is not None else []
    return next((runtime for runtime in runtimes if runtime.served_in_place is found), None)


def _best(module: ModuleType) -> object:
    apps = [getattr(module, name) for name in ("app", "application") if hasattr(module, name)]
    if ours := [app for app in apps if _runtime_of(app)]:
        return ours[0]
    if not any(runtime.app for runtime in context.live_runtimes()):
        for name in ("create_app", "make_app"):
            if inspect.isfunction(factory := getattr(module, name, None)):
                return factory()
    return apps[0] if apps else None


def _only_runtime(spec: str) -> Runtime:
    """The one runtime that loading the app has made, for when middleware hides its PseudoCron."""
    runtimes = context.live_runtimes()
    if not runtimes:
        raise click.UsageError(f"{spec!r} sets up no PseudoCron. Wrap the app with PseudoCron(app).")
    if len(runtimes) > 1:
        raise click.UsageError(
            f"{spec!r} sets up {len(runtimes)} PseudoCrons. Name one with --app module:name."
        )
    return runtimes[0]
