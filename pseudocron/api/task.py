"""Typed tasks: a function, its hook, and an `enqueue` with the function's own signature."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, tzinfo
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from pseudocron.api import queue, schedules
from pseudocron.api.arguments import Arguments
from pseudocron.api.async_sessions import enqueue_in_thread
from pseudocron.api.queue import JobOptions
from pseudocron.context import current_runtime
from pseudocron.engine.job import Job
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import JobData
from pseudocron.model.policy import PolicyOptions, check_policy
from pseudocron.model.values import as_dict, encode
from pseudocron.registry import refuse_method, registry
from pseudocron.twins import twin

Params = ParamSpec("Params")
Result = TypeVar("Result")


class TaskOptions(PolicyOptions, total=False):
    priority: int


class Task(Generic[Params, Result]):
    def __init__(
        self, function: Callable[Params, Result], name: str, arguments: Arguments, options: JobOptions
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = name
        self._arguments = arguments
        self._options = options

    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        """Run the function now, with no job."""
        return self.function(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name, as a function does, so that a task can be given to a process pool."""
        path = getattr(self, "__qualname__", "")
        named: object = sys.modules.get(self.__module__)
        for part in path.split("."):
            named = getattr(named, part, None)
        if named is self:
            return path
        # After `using`, the function's name holds the original task. After `other = task(f)`, it holds `f`.
        is_original = isinstance(named, Task) and named.function is self.function
        return _unpickle, (named if is_original else self.function, self.name, self._options)

    def using(self, **options: Unpack[JobOptions]) -> "Task[Params, Result]":
        """The same task, with these options for its `enqueue`."""
        merged = self._options | options
        if parents := queue.apply_options(JobData(self.name, 0), merged):
            merged["after"] = [key.partition(":")[2] for key in parents]  # an iterator would be used up
        return Task(self.function, self.name, self._arguments, merged)

    def enqueue(self, *args: Params.args, **kwargs: Params.kwargs) -> Job:
        payload = encode(self._arguments.by_name(args, kwargs))
        return queue.add(current_runtime(), self.name, [payload], self._options)[0]

    def enqueue_many(self, many_kwargs: Iterable[Mapping[str, Any]]) -> list[Job]:
        """One job for each mapping of keyword arguments, all or none, in one write."""
        many_args = map(self._checked, queue.check_many(many_kwargs))
        return queue.add_many(current_runtime(), self.name, many_args, self._options)

    def schedule(
        self,
        when: object,
        *,
        key: schedules.Key,
        tz: str | tzinfo | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> datetime:
        """Run the task on a schedule, in place of any with this key. Returns when it is next due."""
        if self._options:
            raise InvalidInput("A schedule's runs have the task's own options, so it cannot follow using()")
        args = encode(self._checked(kwargs or {}))
        return schedules.schedule_encoded(current_runtime(), self.name, when, args, key, tz)

    def unschedule(self, key: schedules.Key) -> bool:
        """False if the task has no schedule with this key."""
        return schedules.unschedule_task(current_runtime(), self.name, key)

    async def aenqueue(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Job:
        return await enqueue_in_thread(
            self._options, lambda **session: self._with(session).enqueue(*args, **kwargs)
        )

    async def aenqueue_many(self, many_kwargs: Iterable[Mapping[str, Any]]) -> list[Job]:
        return await enqueue_in_thread(
            self._options, lambda **session: self._with(session).enqueue_many(many_kwargs)
        )

    aschedule = twin(schedule)
    aunschedule = twin(unschedule)

    def _with(self, session: Any) -> "Task[Params, Result]":
        return self.using(**session) if session else self

    def _checked(self, kwargs: object) -> dict[str, Any]:
        if not isinstance(kwargs, Mapping):
            raise InvalidInput(f"must be a dict of keyword arguments, not {type(kwargs).__name__}")
        return self._arguments.by_name((), as_dict(kwargs))


def _unpickle(source: Callable[..., Any], name: str, options: JobOptions) -> Task[..., Any]:
    function = source.function if isinstance(source, Task) else source
    return Task(function, name, Arguments(function, name), options)


class _Decorator(Protocol):
    def __call__(self, function: Callable[Params, Result], /) -> Task[Params, Result]: ...


@overload
def task(function: Callable[Params, Result], /) -> Task[Params, Result]: ...
@overload
def task(*, name: str | None = None, **options: Unpack[TaskOptions]) -> _Decorator: ...
def task(function: Any = None, /, *, name: str | None = None, **options: Unpack[TaskOptions]) -> Any:
    """Make a function a task. Its name is the function's, unless one is given."""
    check_policy(options)
    if function is None:
        return functools.partial(task, name=name, **options)
    refuse_method(function)
    if not callable(function):
        raise InvalidInput('task decorates a function; give a name as @task(name="...")')
    name = registry.name_task(function) if name is None else name
    hook, arguments = queue.hook_of(name), Arguments(function, name)
    if isinstance(key := options.get("concurrency_key"), str):
        options["concurrency_key"] = arguments.reader("concurrency_key", key)
    if isinstance(key := options.get("rate_key"), str):
        options["rate_key"] = arguments.reader("rate_key", key)

    @functools.wraps(function)
    def callback(args: object) -> Any:
        return arguments.call(args)

    for old in registry.callbacks(hook):
        if isinstance(old.signature, Arguments) and old not in registry.earlier_selves(hook, function):
            raise InvalidInput(
                f"There is already a task named {name!r}, in {old.function.__module__}. Give one a name="
            )
    registry.add(hook, callback, options=options, named=True, signature=arguments)
    return Task(function, name, arguments, {})
