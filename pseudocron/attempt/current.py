"""What a handler sees of the job that it is running, and how its log lines reach that job."""

import asyncio
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, ParamSpec, TypeVar, cast, overload

import msgspec

from pseudocron.args.values import decode
from pseudocron.attempt.claim import RunningAttempt
from pseudocron.attempt.maps import Map, Mappable, Work
from pseudocron.attempt.steps import Steps, steps_of
from pseudocron.context import running
from pseudocron.jobs.attachments import LogBuffer
from pseudocron.jobs.job import Job, Progress
from pseudocron.model.checks import Span, check_name, to_datetime, to_span
from pseudocron.model.errors import Fail, InvalidInput, NotInJob
from pseudocron.model.job import storable

Params = ParamSpec("Params")
Result = TypeVar("Result")
Many = Iterable[Mapping[str, Any]]

_MOST_MESSAGES = 20  # that one wait may name


class JobLogHandler(logging.Handler):
    """Stores what is logged during a job with that job, where `job.logs` and the dashboard show it.

    Add it beside your other handlers: `logging.basicConfig(handlers=[StreamHandler(), JobLogHandler()])`.
    As the only handler, it would stop Python from printing errors to stderr. Only its own level, filters and
    formatter apply, so give it those that hide secrets from your other logs.
    """

    def emit(self, record: logging.LogRecord) -> None:
        """Store the record with the running job. Outside a job, do nothing."""
        # What pseudocron logs about a job is in the job's history already.
        if (attempt := running.get()) and record.name.partition(".")[0] != "pseudocron":
            _add_to_log(self, attempt, record)


class _OwnLogHandler(logging.Handler):
    """Behind `CurrentJob.log`, which works in any thread that the job hands it to."""

    def __init__(self, attempt: RunningAttempt) -> None:
        super().__init__()
        self._attempt = attempt

    def emit(self, record: logging.LogRecord) -> None:
        _add_to_log(self, self._attempt, record)


def _add_to_log(handler: logging.Handler, attempt: RunningAttempt, record: logging.LogRecord) -> None:
    try:
        attempt.log = attempt.log or LogBuffer()
        attempt.log.add(attempt.now(), record.levelname, record.name, handler.format(record))
    except Exception:
        handler.handleError(record)


class Reporter(Progress):
    """The running job's progress, which is also the function that reports more."""

    attempt: RunningAttempt

    def __call__(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report progress. Raises here if the job was cancelled or has passed its time limit."""
        numbers = (done,) if total is None else (done, total)
        if not all(isinstance(n, int | float) and math.isfinite(n) for n in numbers):
            raise InvalidInput("progress takes finite numbers for done and total")
        total = None if total is None else float(total)
        self.attempt.progress = float(done), total, storable(str(message), 500)
        self.attempt.check()


class CurrentJob(Job[Any]):
    """The running job, as `current_job()` gives it: a `Job` that can also take steps, wait and report."""

    def __init__(self, attempt: RunningAttempt) -> None:
        super().__init__(
            attempt.site, msgspec.structs.replace(attempt.claim.record, payload=attempt.claim.args)
        )
        self.data.started = attempt.started
        self._attempt = attempt
        self._steps: Steps = steps_of(attempt)

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self.attempts

    @property
    def due_at(self) -> datetime:
        """When the job first became due. For a schedule's run, the time of its tick."""
        return to_datetime(self.data.due or self.data.created)

    @property
    def approval(self) -> Any:
        """What `approve` was given, or None if the job has not been approved."""
        return decode(self.data.approval or "null")

    @property
    def progress(self) -> Reporter:
        """Call it as `progress(done, total=None, message="")` to report, which never waits for the store.

        The call raises `JobCancelled` or `JobTimedOut` if the job must stop. It also reads as on any job,
        from 0 if nothing was reported.
        """
        reporter = Reporter(*(self._attempt.progress or self.data.progress or (0, None, "")))
        reporter.attempt = self._attempt
        return reporter

    @cached_property
    def log(self) -> logging.Logger:
        """A logger whose lines, of any level, are stored with this job and go nowhere else."""
        logger = logging.Logger(self.name)
        logger.addHandler(_OwnLogHandler(self._attempt))
        return logger

    def step(
        self, name: str, function: Callable[Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Call `function` and store its result, unless an earlier attempt did: then return that.

        A step is its name and its arguments, so a loop may use one name for each of its items. If the job
        catches the step's error and goes on, later attempts get that error again.
        Await the step of an async function.
        """
        return cast(Result, self._steps.take(check_name(name, "a step's name"), function, args, kwargs))

    @overload
    async def astep(
        self,
        name: str,
        function: Callable[Params, Awaitable[Result]],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Result: ...
    @overload
    async def astep(
        self, name: str, function: Callable[Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Result: ...
    async def astep(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`step` for an async job whose function is not itself `async def`, such as a lambda.

        The function runs on the event loop. For one that blocks: `astep(name, asyncio.to_thread, function)`.
        """
        name = check_name(name, "a step's name")
        return await self._steps.take_async(name, function, args, kwargs)

    @overload
    def map(
        self, name: str, task: Mappable[Coroutine[Any, Any, Result]], many_kwargs: Many
    ) -> list[Result]: ...
    @overload
    def map(self, name: str, task: Mappable[Result], many_kwargs: Many) -> list[Result]: ...
    def map(self, name: str, task: Mappable[Any], many_kwargs: Many) -> list[Any]:
        """Queue a child of `task` for each mapping of keyword arguments. Returns their results in order.

        Each child is queued exactly once. Until all have ended, the job gives up its thread as in `sleep`.
        Raises `ChildFailed` if any failed or was cancelled. `task` may carry `using(...)`.
        """
        with self._steps.only_wait(_caller()):
            return self._map(name, _work(task, many_kwargs))

    @overload
    async def amap(
        self, name: str, task: Mappable[Coroutine[Any, Any, Result]], many_kwargs: Many
    ) -> list[Result]: ...
    @overload
    async def amap(self, name: str, task: Mappable[Result], many_kwargs: Many) -> list[Result]: ...
    async def amap(self, name: str, task: Mappable[Any], many_kwargs: Many) -> list[Any]:
        """`map` for an async job."""
        return await self._wait_off_loop(self._map, name, _work(task, many_kwargs))

    def _map(self, name: str, work: Work) -> list[Any]:
        return Map(self._attempt, self, check_name(name, "a map's name", 150)).run(work)

    def sleep(self, name: str, span: Span) -> None:
        """Give up the thread for `span` (seconds or a timedelta), at no cost in attempts.

        The handler then runs again from the top, and skips its finished steps and this sleep.
        """
        with self._steps.only_wait(_caller()):
            self._sleep(name, span)

    def wait_for(self, name: str, timeout: Span | None = None) -> Any:
        """Like `sleep`, until `job.send(name, value)` is called. Returns that value.

        Raises `TimeoutError` after `timeout` (seconds or a timedelta). By default it waits for ever.
        """
        with self._steps.only_wait(_caller()):
            return self._wait_for((name,), timeout)[1]

    def wait_for_any(self, *names: str, timeout: Span | None = None) -> tuple[str, Any]:
        """`wait_for` the first of several messages. Returns its name and value, and keeps the others."""
        with self._steps.only_wait(_caller()):
            return self._wait_for(names, timeout)

    async def asleep(self, name: str, span: Span) -> None:
        """`sleep` for an async job. A job can be in only one sleep or wait at a time."""
        await self._wait_off_loop(self._sleep, name, span)

    async def await_for(self, name: str, timeout: Span | None = None) -> Any:
        """`wait_for` for an async job. A job can be in only one sleep or wait at a time."""
        return (await self.await_for_any(name, timeout=timeout))[1]

    async def await_for_any(self, *names: str, timeout: Span | None = None) -> tuple[str, Any]:
        """`wait_for_any` for an async job."""
        return await self._wait_off_loop(self._wait_for, names, timeout)

    def _sleep(self, name: str, span: Span) -> None:
        self._steps.sleep(check_name(name, "a sleep's name", 150), to_span(span, "span"))

    def _wait_for(self, names: tuple[str, ...], timeout: Span | None) -> tuple[str, Any]:
        if not 1 <= len(names) <= _MOST_MESSAGES:
            raise InvalidInput(f"wait_for_any takes from 1 to {_MOST_MESSAGES} names")
        checked = tuple(dict.fromkeys(check_name(name, "a message's name", 150) for name in names))
        return self._steps.wait_for(checked, None if timeout is None else to_span(timeout, "timeout"))

    async def _wait_off_loop(self, wait: Callable[..., Result], *args: object) -> Result:
        with self._steps.only_wait(_caller()):
            await asyncio.sleep(0)  # a second wait is then refused even if this one would end at once
            return await self._attempt.off_loop(wait, *args)


def _work(task: Mappable[Any], many_kwargs: Many) -> Work:
    """Another attempt would be refused in the same way, so a refusal fails the job."""
    if not hasattr(task, "_as_children"):
        raise Fail(f"map takes a function that @task has decorated, not {type(task).__name__}")
    try:
        return task._as_children(many_kwargs)
    except InvalidInput as error:
        raise Fail(f"map: {error}") from error


def _caller() -> object:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return threading.current_thread()


def current_job() -> CurrentJob:
    """The job that is running in this thread or task. Raises `NotInJob` anywhere else."""
    if attempt := running.get():
        attempt.job = attempt.job or CurrentJob(attempt)
        return cast(CurrentJob, attempt.job)
    raise NotInJob("current_job() works only inside a job that a runner started, not in a direct call")
