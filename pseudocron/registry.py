"""The process-wide registry of callbacks, their policies and declared schedules."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from pseudocron.model.checks import check_int, check_name
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.policy import DEFAULT, Policy, check_policy
from pseudocron.model.recurrence import Recurrence
from pseudocron.model.typed.classes import signature_of
from pseudocron.model.typed.results import convert_result
from pseudocron.model.typed.signatures import Signature
from pseudocron.origins import Origin, origins

Function = TypeVar("Function", bound=Callable[..., Any])

HOOK_LIMIT = 207  # a task's name of 191 characters, after its prefix
PRIORITY = 10  # of a callback that is given none, as in WordPress


class Callback(NamedTuple):
    function: Callable[..., Any]
    priority: int
    label: str  # stable between processes, so that a retry can skip the callbacks that passed
    origin: Origin
    options: Mapping[str, Any]
    signature: Signature


class Handler(NamedTuple):
    callbacks: tuple[Callback, ...]  # as a job calls them: with stored args, for a result to store
    policy: Policy
    registered: tuple[Callback, ...]  # as they were given, which is how actions and filters call them


class Declaration(NamedTuple):
    """A schedule as `recurring` was given it."""

    recurrence: Recurrence
    zoneless: str | None  # a crontab string that each site reads in its own time zone


@dataclass
class Registry:
    handlers: dict[str, Handler] = field(default_factory=dict)
    schedules: dict[str, Declaration] = field(default_factory=dict)
    version: int = 0  # grows with every change

    # For a framework integration to set.
    aliases: dict[str, str] = field(default_factory=dict)  # hooks that share the handler of another
    name_task: Callable[[Callable[..., Any]], str] = lambda function: getattr(function, "__name__", "")
    after_change: Callable[[str], None] = lambda hook: None
    import_handler: Callable[[str], Handler | None] = lambda hook: None  # for a stored job that has none

    def add(
        self,
        hook: str,
        function: Callable[..., Any],
        priority: int = PRIORITY,
        options: Mapping[str, object] | None = None,
        *,
        named: bool = False,
        signature: Signature | None = None,
    ) -> None:
        """Add a callback, in place of its earlier self if an app factory or a second import repeats it.

        `named` is for a task's or a schedule's own function, of which a hook has only one.
        """
        check_name(hook, "hook", HOOK_LIMIT)
        check_int(priority, "priority", -(2**63), 2**63)
        if not callable(function):
            raise InvalidInput(f"The callback for {hook!r} must be callable, not {type(function).__name__}")
        source = inspect.unwrap(function)
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise InvalidInput(f"The callback for {hook!r} is a generator, so calling it would run nothing")
        if hook.startswith(TASK_PREFIX):
            refuse_method(function)
        origin, checked = origins.of(function, priority), check_policy(options or {})
        before = self.callbacks(hook)
        same = next((old for old in before if (old.function, old.priority) == (function, priority)), None)
        kept = origins.remaining((old for old in before if old is not same), origin, named=named)
        if same is None:
            label = getattr(source, "__qualname__", type(source).__name__)
            signature = signature or Signature(function, getattr(source, "__name__", label))
            kept.append(Callback(function, priority, _unused(label, kept), origin, checked, signature))
        else:
            # It keeps its place, unless a factory is registering all its callbacks again in their order.
            again = origin.setups > same.origin.setups
            place = len(kept) if again and origins.several_apps else before.index(same)
            options = {**same.options, **checked}
            kept.insert(place, same._replace(origin=origin if again else same.origin, options=options))
        self.set(hook, kept)

    def earlier_selves(self, hook: str, function: Callable[..., Any]) -> list[Callback]:
        """The callbacks that this function would replace if it were added now as a task or a schedule."""
        origin = origins.of(function, PRIORITY)
        return [old for old in self.callbacks(hook) if origins.may_repeat(old.origin, origin)]

    def settle(self) -> None:
        """Drop the callbacks that a factory has registered again for the second app."""
        for hook in list(self.handlers):
            kept: list[Callback] = []
            for one in origins.settle(self.callbacks(hook)):
                kept.append(one._replace(label=_unused(one.label.rstrip("+"), kept)))
            if kept:  # an alias has none of its own
                self.set(hook, kept)

    def set(self, hook: str, callbacks: list[Callback]) -> None:
        policy = DEFAULT
        for callback in callbacks:
            policy = replace(policy, **callback.options) if callback.options else policy
            if callable(key := callback.options.get("concurrency_key")):
                policy = replace(policy, concurrency_key=callback.signature.limit_key(key))
            if callable(key := callback.options.get("rate_key")):
                policy = replace(policy, rate_key=callback.signature.limit_key(key))
        if callbacks:
            registered = tuple(sorted(callbacks, key=lambda one: one.priority))
            for_jobs = tuple(one._replace(function=one.signature.run) for one in registered)
            self.handlers[hook] = Handler(for_jobs, policy, registered)
        else:
            self.handlers.pop(hook, None)
            self.schedules.pop(hook, None)
        self.version += 1
        self.after_change(hook)

    def callbacks(self, hook: str) -> tuple[Callback, ...]:
        handler = self.handlers.get(hook)
        return handler.registered if handler and hook not in self.aliases else ()

    def dump_args(self, hook: str, args: Sequence[Any]) -> Sequence[Any]:
        """The stored form of a hook's positional args, by its first callback that has annotations."""
        for callback in self.callbacks(self.aliases.get(hook, hook)):
            if callback.signature.converters:
                return callback.signature.dump(args)
        return args

    def load_result(self, hook: str, stored: Any) -> Any:
        """A stored result, by the hook's last callback whose return annotation needs a conversion."""
        for callback in reversed(self.callbacks(self.aliases.get(hook, hook))):
            if callback.signature.result.converts:
                return convert_result(callback.signature.result.load, stored)
        return stored

    def is_async(self, hook: str) -> bool:
        """Whether all of a hook's callbacks are `async def`, so that its jobs need no thread."""
        handler = self.handlers.get(hook)
        return handler is not None and all(callback.signature.is_async for callback in handler.registered)

    def policy(self, hook: str) -> Policy:
        handler = self.handlers.get(hook)
        return handler.policy if handler else DEFAULT


registry = Registry()


def _unused(label: str, callbacks: list[Callback]) -> str:
    while any(one.label == label for one in callbacks):
        label += "+"
    return label


def refuse_method(function: Callable[..., Any]) -> None:
    """A job cannot supply the `self` or `cls` of a function that is written in a class."""
    source = inspect.unwrap(function, stop=inspect.ismethod)
    if not inspect.isfunction(source):
        return
    *scopes, _ = source.__qualname__.split(".")
    first = next(iter(signature_of(source).parameters), None)
    if scopes and scopes[-1] != "<locals>" and first in ("self", "cls"):
        raise InvalidInput(
            f"{source.__qualname__} is a method, and a job has no {first} to give it. Make it a "
            "staticmethod, or register a bound method outside the class, as in send = task(mailer.send)"
        )
