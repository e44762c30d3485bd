"""WordPress's actions and filters."""

from collections.abc import Callable
from typing import Any, Unpack

from pseudocron.model.callbacks import call_to_end
from pseudocron.model.checks import check_name
from pseudocron.model.errors import InvalidInput
from pseudocron.model.policy import PolicyOptions, check_policy
from pseudocron.registry import HOOK_LIMIT, Function, registry


def on(hook: str, priority: int = 10, **options: Unpack[PolicyOptions]) -> Callable[[Function], Function]:
    """Register the decorated function for a hook. Callbacks with a lower priority number run first."""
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
    """Register a callback for a hook. Adding the same one again at the same priority changes nothing."""
    registry.add(hook, callback, priority, options)


def remove_action(hook: str, callback: Callable[..., Any], priority: int | None = None) -> bool:
    """Remove a callback or a filter, at any priority unless one is given. False if it was not there."""
    before = registry.callbacks(hook)
    kept = [one for one in before if one.function != callback or priority not in (None, one.priority)]
    registry.set(hook, kept)
    return len(kept) < len(before)


def add_filter(hook: str, callback: Callable[..., Any], priority: int = 10) -> None:
    """Register a callback that takes a value and returns it, changed or not."""
    registry.add(hook, callback, priority)


def do_action(hook: str, *args: Any) -> None:
    """Call a hook's callbacks now, in this thread."""
    for callback in registry.callbacks(hook):
        call_to_end(callback.function, *args)


def apply_filters(hook: str, value: Any, *args: Any) -> Any:
    """Pass a value through a hook's callbacks, and return what the last one gives."""
    for callback in registry.callbacks(hook):
        value = call_to_end(callback.function, value, *args)
    return value
