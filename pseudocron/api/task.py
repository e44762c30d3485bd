"""The decorators `task` and `recurring`, the `Task` that the first returns, and a task's own schedules."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload
from uuid import UUID

from pseudocron.api import queue
from pseudocron.api.async_sessions import enqueue_in_thread
from pseudocron.args.arguments import Arguments
from pseudocron.args.signatures import Signature
from pseudocron.args.values import as_dict, encode
from pseudocron.attempt.maps import Work
from pseudocron.context import current_runtime, in_transactions_thread
from pseudocron.jobs.job import Job
from pseudocron.jobs.options import JobOptions, apply_options, hook_of, warn_unhandled
from pseudocron.model.checks import check_name, to_datetime
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import TASK_PREFIX, JobData
from pseudocron.model.policy import PolicyOptions, check_key, check_policy
from pseudocron.recurrence import crontab, parse, parsing
from pseudocron.runtime import Runtime
from pseudocron.schedules import operations
from pseudocron.schedules.declared import named_schedules
from pseudocron.site.registry import Declaration, Function, hidden_functions, refuse_method, registry
from pseudocron.util.coroutines import twin

Key = str | int | UUID

Params = ParamSpec("Params")
Result = TypeVar("Result")
Returned = TypeVar("Returned", covariant=True)  # pyright gives an async function a subtype of Coroutine
Awaited = TypeVar("Awaited")  # what an async task returns, which is its job's result


class TaskOptions(PolicyOptions, total=False):
    """The options of `@task`."""

    priority: int
    """The priority of its jobs, from -1,000,000 to 1,000,000. Lower runs first. 0 by default."""


class Task(Generic[Params, Returned]):
    """A function that `@task` has registered. Call it to run it now, or `enqueue` it to run as a job."""

    def __init__(
        self, function: Callable[Params, Returned], name: str, arguments: Arguments, options: JobOptions
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        """The function that was decorated."""
        self.name = name
        """The name under which its jobs are stored."""
        self._arguments = arguments
        self._options = options

    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Returned:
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
        # This task is not the one under the function's name: that is the original task if this came
        # from `using`, and the plain function if it came from `other = task(f)`.
        is_original = isinstance(named, Task) and named.function is self.function
        return _unpickle, (named if is_original else self.function, self.name, self._options)

    def using(self, **options: Unpack[JobOptions]) -> "Task[Params, Returned]":
        """The same task with these options for its jobs, as in `send.using(delay=60).enqueue(...)`.

        Raises `InvalidInput` for an unknown or malformed option.
        """
        merged = self._options | options
        if parents := apply_options(JobData(self.name, 0), merged):
            # As a list, since an iterator is now used up.
            merged["after"] = [key.partition(":")[2] for key in parents]
        return Task(self.function, self.name, self._arguments, merged)

    @overload
    def enqueue(
        self: "Task[Params, Coroutine[Any, Any, Awaited]]", /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Job[Awaited]: ...
    @overload
    def enqueue(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Job[Returned]: ...
    def enqueue(self, /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Store a job that will call the function with these arguments, and return it.

        Options go to `using`. Raises `InvalidInput` if an argument cannot be stored or does not fit its
        annotation, and `StoreError` if the store is down.
        """
        payload = encode(self._arguments.by_name(args, kwargs))
        return queue.add(current_runtime(), self.name, [payload], self._options)[0]

    @overload
    def enqueue_many(
        self: "Task[Params, Coroutine[Any, Any, Awaited]]", many_kwargs: Iterable[Mapping[str, Any]]
    ) -> list[Job[Awaited]]: ...
    @overload
    def enqueue_many(self, many_kwargs: Iterable[Mapping[str, Any]]) -> list[Job[Returned]]: ...
    def enqueue_many(self, many_kwargs: Iterable[Mapping[str, Any]]) -> list[Job[Any]]:
        """Store one job for each mapping of keyword arguments, all or none, in one write.

        Raises as `enqueue` does. It takes no `unique` key.
        """
        many_args = map(self._checked, queue.check_many(many_kwargs))
        return queue.add_many(current_runtime(), self.name, many_args, self._options)

    def schedule(
        self,
        when: object,
        *,
        key: Key,
        tz: str | tzinfo | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> datetime:
        """Run the task with `kwargs` on a schedule, and return when it is next due.

        `when` and `tz` are as for `recurring`. A schedule of this task with the same `key` is replaced.
        Raises `InvalidInput` if it would never run.
        """
        if self._options:
            raise InvalidInput("A schedule's runs have the task's own options, so it cannot follow using()")
        args = encode(self._checked(kwargs or {}))
        return _schedule_encoded(current_runtime(), self.name, when, args, key, tz)

    def unschedule(self, key: Key) -> bool:
        """Delete the task's schedule with this key, and stop its last run. False if there is none."""
        return unschedule_task(current_runtime(), self.name, key)

    @overload
    async def aenqueue(
        self: "Task[Params, Coroutine[Any, Any, Awaited]]", /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Job[Awaited]: ...
    @overload
    async def aenqueue(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Job[Returned]: ...
    async def aenqueue(self, /, *args: Any, **kwargs: Any) -> Job[Any]:
        """`enqueue`, without blocking the event loop. Its session may be an `AsyncSession`."""
        return await enqueue_in_thread(
            self._options, lambda **session: self._with(session).enqueue(*args, **kwargs)
        )

    @overload
    async def aenqueue_many(
        self: "Task[Params, Coroutine[Any, Any, Awaited]]", many_kwargs: Iterable[Mapping[str, Any]]
    ) -> list[Job[Awaited]]: ...
    @overload
    async def aenqueue_many(self, many_kwargs: Iterable[Mapping[str, Any]]) -> list[Job[Returned]]: ...
    async def aenqueue_many(self, many_kwargs: Iterable[Mapping[str, Any]]) -> list[Job[Any]]:
        """`enqueue_many`, without blocking the event loop."""
        return await enqueue_in_thread(
            self._options, lambda **session: self._with(session).enqueue_many(many_kwargs)
        )

    aschedule = twin(schedule, in_transactions_thread)
    aunschedule = twin(unschedule, in_transactions_thread)

    def _as_children(self, many_kwargs: Iterable[Mapping[str, Any]]) -> Work:
        return queue.as_children(self.name, map(self._checked, queue.check_many(many_kwargs)), self._options)

    def _with(self, session: Any) -> "Task[Params, Returned]":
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
    """Make a function a task, as `@task` or `@task(max_attempts=3)`. It may be `async def`.

    Jobs are stored under `name`, by default the function's, so list it in `aliases` if you rename the task.
    A job fills parameters with FastAPI's `Depends` as a route does. Raises `InvalidInput` for a bad option,
    an unbound method, a dependency that needs a request, or a name that another task has.
    """
    check_policy(options)
    if function is None:
        return functools.partial(task, name=name, **options)
    refuse_method(function)
    if not callable(function):
        raise InvalidInput('task decorates a function; give a name as @task(name="...")')
    name = registry.naming.name_task(function) if name is None else name
    hook, arguments = hook_of(name), Arguments(function, name)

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


def schedule_task(
    runtime: Runtime,
    name: str,
    when: object,
    args: object = None,
    *,
    key: Key,
    tz: str | tzinfo | None = None,
) -> datetime:
    """Run a task with `args` on a schedule, and return when it is next due.

    `when` is what `recurring` takes. A schedule of this task with the same `key` is replaced.
    """
    return _schedule_encoded(runtime, name, when, encode(queue.stored_args(name, args)), key, tz)


def _schedule_encoded(
    runtime: Runtime, name: str, when: object, args: str, key: Key, tz: str | tzinfo | None
) -> datetime:
    hook = hook_of(check_name(name, "a task's name"))
    if isinstance(when, str):
        zone = runtime.settings.timezone if tz is None and "TZ=" not in when.upper() else tz
        recurrence = parse(when, zone, named_schedules())
    else:
        recurrence = parse(when, tz, {})
    if recurrence.interval and tz is not None:
        raise InvalidInput(
            f"tz has no effect on an interval ({recurrence.words.lower()}), which counts from now. "
            'For a time of day, give a crontab string such as "0 8 * * *"'
        )
    rule = parsing.to_text(when, recurrence)
    if hook not in registry.handlers:
        warn_unhandled(runtime, hook, strict=True)
    return to_datetime(operations.put_for_task(runtime, hook, check_key(key, "key"), rule, args).at)


def unschedule_task(runtime: Runtime, name: str, key: Key) -> bool:
    """Delete a task's schedule, and stop its last run. False if there is none with this key."""
    return operations.delete_for_task(
        runtime, hook_of(check_name(name, "a task's name")), check_key(key, "key")
    )


def recurring(
    when: object, tz: str | tzinfo | None = None, name: str | None = None, **options: Unpack[PolicyOptions]
) -> Callable[[Function], Function]:
    """Run the decorated function, with no arguments, once per tick across all processes.

    `when` is seconds, a timedelta, a name such as "hourly", a crontab string or an APScheduler trigger. `tz`
    is the zone of a crontab string, by default the `timezone` setting. The schedule is stored under `name`,
    by default the function's dotted name, which is also its hook.

    Raises `InvalidInput` for a bad `when` or option, or a name that another schedule has.
    """
    if inspect.isfunction(when):
        raise InvalidInput('recurring needs to be told when, as in @recurring("hourly")')
    recurrence = parse(when, tz, named_schedules() if isinstance(when, str) else {})
    zoneless = when if isinstance(when, str) and tz is None and not recurrence.interval else None
    if isinstance(when, str) and tz is not None and not recurrence.interval:
        crontab(when, tz)  # refuses a CRON_TZ= that contradicts tz
    check_policy(options)

    def declare(function: Function) -> Function:
        hook = _shortest_name(_default_name(function), function) if name is None else name
        hook = check_name(hook, "a schedule's name")
        if hook in ("wp", "cron_schedules") or hook.startswith(TASK_PREFIX):
            raise InvalidInput(f"A schedule's name is also its hook, and {hook!r} is a reserved one")
        _check_recurring_function(function, hook)
        if hook in registry.schedules and not registry.earlier_selves(hook, function):
            hint = ", or use functools.wraps in their decorator" if hidden_functions(function) else ""
            raise InvalidInput(f"There is already a schedule named {hook!r}. Give each its own name={hint}")
        registry.add(hook, function, options=options, named=True)
        registry.schedules[hook] = Declaration(recurrence, zoneless)
        registry.version += 1
        return function

    return declare


def _check_recurring_function(function: Callable[..., Any], hook: str) -> None:
    refuse_method(function)
    if not callable(function):
        raise InvalidInput(f"recurring decorates a function, not {type(function).__name__}")
    signature = Signature(function.function if isinstance(function, Task) else function, hook)
    try:
        signature.check_takes_no_args()
    except TypeError as error:
        raise InvalidInput(f"The schedule {hook!r} is called with no arguments: {error}") from None


def _default_name(function: Callable[..., Any]) -> str:
    module = getattr(function, "__module__", None)
    if not hasattr(function, "__qualname__") or not module:
        raise InvalidInput("This callable has no name of its own, so give the schedule one with name=")
    return f"{_as_a_server_imports(module)}.{function.__qualname__.replace('.<locals>', '')}"


def _as_a_server_imports(name: str) -> str:
    """The module's name as a web server would import it.

    A schedule is named after its module. If `python web.py` and `gunicorn web:app` gave two names, each would
    keep a schedule of its own.
    """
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


def _shortest_name(hook: str, function: Callable[..., Any]) -> str:
    """A file that is imported as both `web` and `shop.web` keeps one schedule, under the shorter name."""
    for other in list(registry.schedules):
        similar = other.endswith(f".{hook}") or hook.endswith(f".{other}")
        if similar and (earlier := registry.earlier_selves(other, function)):
            if len(other) < len(hook):
                return other
            del registry.schedules[other]
            registry.set(other, [one for one in registry.callbacks(other) if one not in earlier])
    return hook
