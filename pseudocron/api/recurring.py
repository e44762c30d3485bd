"""Declaring schedules in code."""

import inspect
import os
import sys
from collections.abc import Callable
from datetime import tzinfo
from pathlib import Path
from typing import Any, Unpack

from pseudocron.api.task import Task
from pseudocron.model.checks import check_name
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.policy import PolicyOptions, check_policy
from pseudocron.model.recurrence import crontab, parse
from pseudocron.model.typed.signatures import read_signature
from pseudocron.origins import hidden_functions
from pseudocron.registry import Declaration, Function, refuse_method, registry
from pseudocron.scheduler.declarations import named_schedules


def _default_name(function: Callable[..., Any]) -> str:
    module = getattr(function, "__module__", None)
    if not hasattr(function, "__qualname__") or not module:
        raise InvalidInput("This callable has no name of its own, so give the schedule one with name=")
    return f"{_as_a_server_imports(module)}.{function.__qualname__.replace('.<locals>', '')}"


def _as_a_server_imports(name: str) -> str:
    """One name for a module however it was loaded, or each way would keep a schedule of its own."""
    module = sys.modules.get(name)
    path = Path(getattr(module, "__file__", None) or name)
    if module and name in ("__main__", "__mp_main__"):  # the second is multiprocessing's copy of the first
        return module.__spec__.name if module.__spec__ else path.stem
    # Beside an __init__.py, the flask command imports web.py as a part of the working directory's package.
    package, _, own = name.rpartition(".")
    if os.environ.get("FLASK_RUN_FROM_CLI") and package and path.resolve() == Path.cwd() / f"{own}.py":
        uses_package = any(other.startswith(f"{package}.") and other != name for other in list(sys.modules))
        return name if uses_package else own
    return name


def _one_name(hook: str, function: Callable[..., Any]) -> str:
    """A file that is imported as both `web` and `shop.web` keeps one schedule, under the shorter name."""
    for other in list(registry.schedules):
        similar = other.endswith(f".{hook}") or hook.endswith(f".{other}")
        if similar and (earlier := registry.earlier_selves(other, function)):
            if len(other) < len(hook):
                return other
            del registry.schedules[other]
            registry.set(other, [one for one in registry.callbacks(other) if one not in earlier])
    return hook


def _check_function(function: Callable[..., Any], hook: str) -> None:
    refuse_method(function)
    if not callable(function):
        raise InvalidInput(f"recurring decorates a function, not {type(function).__name__}")
    signature, decorated = read_signature(function.function if isinstance(function, Task) else function)
    try:
        if not decorated:
            signature.bind()
    except TypeError as error:
        raise InvalidInput(f"The schedule {hook!r} is called with no arguments: {error}") from None


def recurring(
    when: object, tz: str | tzinfo | None = None, name: str | None = None, **options: Unpack[PolicyOptions]
) -> Callable[[Function], Function]:
    """Run the decorated function on a schedule, once per tick across all processes.

    `when` is seconds, a timedelta, a schedule's name, a crontab string or an APScheduler trigger. The
    schedule is stored under `name`, by default the function's dotted name, which is also its hook.
    """
    if inspect.isfunction(when):
        raise InvalidInput('recurring needs to be told when, as in @recurring("hourly")')
    recurrence = parse(when, tz, named_schedules() if isinstance(when, str) else {})
    zoneless = when if isinstance(when, str) and tz is None and not recurrence.interval else None
    if isinstance(when, str) and tz is not None and not recurrence.interval:
        crontab(when, tz)  # refuses a CRON_TZ= that contradicts tz
    check_policy(options)

    def declare(function: Function) -> Function:
        hook = _one_name(_default_name(function), function) if name is None else name
        hook = check_name(hook, "a schedule's name")
        if hook in ("wp", "cron_schedules") or hook.startswith(TASK_PREFIX):
            raise InvalidInput(f"A schedule's name is also its hook, and {hook!r} is a reserved one")
        _check_function(function, hook)
        if hook in registry.schedules and not registry.earlier_selves(hook, function):
            hint = ", or use functools.wraps in their decorator" if hidden_functions(function) else ""
            raise InvalidInput(f"There is already a schedule named {hook!r}. Give each its own name={hint}")
        registry.add(hook, function, options=options, named=True)
        registry.schedules[hook] = Declaration(recurrence, zoneless)
        registry.version += 1
        return function

    return declare
