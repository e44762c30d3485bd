"""Registering and calling callbacks: WordPress's actions and filters, and `around_job`."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple, TypeVar, Unpack

from pseudocron.model.checks import check_name
from pseudocron.model.errors import InvalidInput
from pseudocron.model.policy import PolicyOptions, check_policy
from pseudocron.site.registry import HOOK_LIMIT, Function, Origin, origins, registry
from pseudocron.util.coroutines import call_to_end

Generator = TypeVar("Generator", bound=Callable[[Any], Iterator[Any] | AsyncIterator[Any]])


class Around(NamedTuple):
    enter: Callable[[Any], Any]  # from the job to a context manager
    is_async: bool
    origin: Origin
    function: Callable[[Any], object]


arounds: list[Around] = []  # outermost first


def on(hook: str, priority: int = 10, **options: Unpack[PolicyOptions]) -> Callable[[Function], Function]:
    """Register the decorated function for a hook. Callbacks with a lower `priority` run first.

    The hook `my_execute_task_<name>` handles the task of that name, and gets its args as one value. The
    options apply to the hook's jobs. Raises `InvalidInput` for a bad option.
    """
    if callable(hook):
        raise InvalidInput('on needs the name of a hook, as in @on("my_execute_task_send_email")')
    check_name(hook, "hook", HOOK_LIMIT)
    check_policy(options)

    def register(function: Function) -> Function:
        registry.add(hook, function, priority, options)
        return function

    return register


def add_action(
    hook: str, callback: Callable[..., Any], priority: int = 10, **options: Unpack[PolicyOptions]
) -> None:
    """`on`, without the decorator. Adding a callback again at the same priority does not repeat it."""
    registry.add(hook, callback, priority, options)


def remove_action(hook: str, callback: Callable[..., Any], priority: int | None = None) -> bool:
    """Remove a callback or a filter, at any priority unless one is given. False if it was not there."""
    before = registry.callbacks(hook)
    kept = [one for one in before if one.function != callback or priority not in (None, one.priority)]
    registry.set(hook, kept)
    return len(kept) < len(before)


def add_filter(hook: str, callback: Callable[..., Any], priority: int = 10) -> None:
    """Register a callback for `apply_filters`, which takes a value and returns it, changed or not.

    Callbacks with a lower `priority` run first.
    """
    registry.add(hook, callback, priority)


def do_action(hook: str, *args: Any) -> None:
    """Call a hook's callbacks with `args` now, in this thread, with no job. Their errors reach the caller."""
    for callback in registry.callbacks(hook):
        call_to_end(callback.function, *args)


def apply_filters(hook: str, value: Any, *args: Any) -> Any:
    """Pass a value through a hook's callbacks, and return what the last one gives."""
    for callback in registry.callbacks(hook):
        value = call_to_end(callback.function, value, *args)
    return value


def around_job(function: Generator) -> Generator:
    """Wrap each attempt of every job in the decorated generator function, inside the app context.

    The function takes the job and yields once, which is where the job runs. Either may be async. Raises
    `InvalidInput` for any other kind of function.
    """
    is_async: bool = inspect.isasyncgenfunction(function)
    if not (is_async or inspect.isgeneratorfunction(function)):
        raise InvalidInput("around_job takes a function with one `yield`, at which the job runs")
    as_manager: Callable[[Any], Any] = asynccontextmanager if is_async else contextmanager
    origin = origins.of(function)
    kept = origins.remaining((old for old in arounds if old.function != function), origin)
    arounds[:] = [*kept, Around(as_manager(function), is_async, origin, function)]
    return function


def settle() -> None:
    """Drop the functions that a factory has registered again for the second app."""
    arounds[:] = origins.settle(arounds)
