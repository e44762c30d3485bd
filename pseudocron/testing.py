"""Helpers for an application's own tests."""

import inspect
import sys
import time
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from pseudocron.api.eager import runner_for_test
from pseudocron.api.task import Task
from pseudocron.args.arguments import POSITIONAL
from pseudocron.args.classes import signature_of
from pseudocron.args.values import decode, encode
from pseudocron.attempt.claim import Claim
from pseudocron.context import EXTENSION, current_runtime, in_transactions_thread
from pseudocron.cron import PseudoCron
from pseudocron.jobs import search
from pseudocron.jobs.job import Job
from pseudocron.model.checks import Span, Time, check_name, to_datetime, to_span, to_time
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.record import SECOND
from pseudocron.runtime import Runtime, runtime_of
from pseudocron.site import signals
from pseudocron.site.registry import HOOK_LIMIT, registry
from pseudocron.util.coroutines import twin
from pseudocron.web.interfaces import ASGIApplication, is_flask

if TYPE_CHECKING:
    from flask import Flask


class _DjangoTask(Protocol):
    @property
    def module_path(self) -> str: ...


class _CeleryTask(Protocol):
    name: Any

    def apply_async(self) -> Any: ...


Named = str | Task[..., Any] | _DjangoTask | _CeleryTask

_ANY: Any = object()


def _name(task: Any) -> str:
    if isinstance(task, Task) or hasattr(task, "apply_async"):
        return str(task.name)
    return check_name(getattr(task, "module_path", task), "name", HOOK_LIMIT)


def _foreign_signature(task: Any, name: str) -> inspect.Signature | None:
    """That of a Django or Celery task. Given only its name, a Django task is looked for under that path."""
    if task is None or isinstance(task, str):
        module, _, attribute = name.rpartition(".")
        runners = [one.function for one in registry.callbacks(TASK_PREFIX + name)]  # Celery's have the task
        task = getattr(sys.modules.get(module), attribute, None)
        task = next((one.task for one in runners if hasattr(one, "task")), task)
    if hasattr(task, "apply_async") and task.name == name:
        return signature_of(task.run)
    if getattr(task, "module_path", None) == name:
        parameters = list(signature_of(task.func).parameters.values())
        return inspect.Signature(parameters[1:] if task.takes_context else parameters)
    return None


def _as_call(signature: inspect.Signature | None, args: Any) -> object:
    """One form for a call, whichever of its arguments were given by position. Raises `TypeError`."""
    stored = decode(encode(args if isinstance(args, Mapping) else {POSITIONAL: args}))
    positional = stored.get(POSITIONAL, [])
    named = {key: value for key, value in stored.items() if not key.startswith("*")}  # not "*backend" either
    return signature.bind_partial(*positional, **named).arguments if signature else (positional, named)


def _has_args(job: Job, args: Any, task: Named | None) -> bool:
    """Compares the stored forms. With a `task`, args that no job of it could have are an error."""
    try:
        signature, stored = _foreign_signature(task, job.name), job.args
        is_list = isinstance(args, list | tuple)
        if isinstance(stored, dict) and (signature or (is_list and POSITIONAL in stored)):
            return _is_same_call(signature, stored, args, job.name)
        if not job.data.spread:
            args = registry.dump_args(job.hook, [args])[0]
        elif is_list:
            args = registry.dump_args(job.hook, args)
        return bool(stored == decode(encode(args)))
    except InvalidInput:
        if task is not None:
            raise
        return False


def _is_same_call(signature: inspect.Signature | None, stored: object, args: object, name: str) -> bool:
    try:
        wanted = _as_call(signature, args)
    except TypeError as error:
        raise InvalidInput(f"{name}(): {error}") from None
    try:
        return _as_call(signature, stored) == wanted
    except TypeError:  # neither library checks a call until it runs
        return False


class Clock:
    """A clock that stands still until it is moved. Use it as `PseudoCron(clock=...)`.

    `start` is Unix seconds or an aware datetime, by default the next whole second.
    """

    def __init__(self, start: Time | None = None) -> None:
        self._now = int(time.time() + 1) * SECOND if start is None else to_time(start, "start")

    def __call__(self) -> float:
        return self._now / SECOND

    @property
    def now(self) -> datetime:
        """The time that it shows, in UTC."""
        return to_datetime(self._now)

    def advance(self, span: Span) -> None:
        """Move forward by seconds or a timedelta. This runs no jobs; `Harness.advance` does."""
        self._now += to_span(span, "span")

    def set(self, when: Time) -> None:
        """Move to a time, also an earlier one: Unix seconds or an aware datetime."""
        self._now = to_time(when, "when")


class Harness:
    """Lets a test look at an app's jobs, run them, and move its clock.

    `target` is a PseudoCron or its app. Without one, it follows the current instance.
    """

    def __init__(self, target: "PseudoCron | Flask | ASGIApplication | None" = None) -> None:
        self._target = target

    @property
    def _runtime(self) -> Runtime:
        if is_flask(self._target):
            return self._target.extensions[EXTENSION]  # type: ignore[no-any-return]
        if isinstance(self._target, PseudoCron):
            return self._target.runtime
        return runtime_of(self._target) or current_runtime()

    @property
    def clock(self) -> Clock:
        """The instance's clock, which stands still from the first use of this."""
        runtime = self._runtime
        if not isinstance(runtime.clock, Clock):
            runtime.clock = Clock(runtime.now() / SECOND)
        runtime.schedules.sync()  # schedules count from now, not from wherever the clock is moved to
        return runtime.clock

    def advance(self, span: Span) -> int:
        """Move the clock forward by seconds or a timedelta, then `drain`. Returns how many attempts ran."""
        self.clock.advance(span)
        return self.drain()

    def drain(self, *, raise_errors: bool = False) -> int:
        """Run what is due, one job at a time, in this thread. Returns how many attempts ran.

        With `raise_errors`, the first exception from a job is raised here, once the rest have run.
        """
        runtime, errors = self._runtime, list[BaseException]()

        def collect(_: Runtime, claims: list[Claim]) -> None:
            errors.extend(one.outcome.raised for one in claims if one.outcome and one.outcome.raised)

        with signals.attempts_recorded.connected_to(collect, runtime):
            attempts = runner_for_test(runtime).drain()
        if errors and raise_errors:
            raise errors[0]
        return attempts

    # For an async test, on whose loop async jobs then run.
    adrain = twin(drain, partial(in_transactions_thread, may_wait=True))
    aadvance = twin(advance, partial(in_transactions_thread, may_wait=True))

    def enqueued(self, name: Named | None = None, args: object = _ANY, **attributes: object) -> list[Job]:
        """The waiting jobs, oldest first, that have this name, these args and these attributes.

        `name` may be the task itself, also one of Django's or Celery's. For those, `args` is a list of
        positional arguments or a dict by name, whichever way the job was queued.
        """
        jobs = search.find_jobs(
            self._runtime, states=["waiting"], name=None if name is None else _name(name), limit=10**9
        )
        return [
            job
            for job in jobs[::-1]
            if (args is _ANY or _has_args(job, args, name))
            and all(getattr(job, key) == value for key, value in attributes.items())
        ]

    def assert_enqueued(
        self, name: Named, args: object = _ANY, *, count: int = 1, **attributes: object
    ) -> list[Job]:
        """Return the jobs that `enqueued` finds. Raises `AssertionError` unless there are `count` of them."""
        __tracebackhide__ = True
        found = self.enqueued(name, args, **attributes)
        if len(found) != count:
            wanted = {**({} if args is _ANY else {"args": args}), **attributes}
            waiting = "".join(f"\n  {job.name} {job.args!r}" for job in self.enqueued()[:20]) or " none"
            raise AssertionError(
                f"Expected {count} waiting {_name(name)!r} {wanted or ''}, found {len(found)}. "
                f"Waiting:{waiting}"
            )
        return found

    def assert_not_enqueued(self, name: Named, args: object = _ANY, **attributes: object) -> None:
        """Raise `AssertionError` if `enqueued` finds such a job."""
        __tracebackhide__ = True
        self.assert_enqueued(name, args, count=0, **attributes)
