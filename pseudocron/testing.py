"""Helpers for an application's own tests."""

import time
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pseudocron.api.task import Task
from pseudocron.args.values import decode, encode
from pseudocron.attempt.claim import Claim
from pseudocron.context import EXTENSION, current_runtime
from pseudocron.cron import PseudoCron
from pseudocron.jobs import search
from pseudocron.jobs.job import Job
from pseudocron.model.checks import Span, Time, check_name, to_datetime, to_span, to_time
from pseudocron.model.errors import InvalidInput
from pseudocron.model.record import SECOND
from pseudocron.runner.runner import one_off
from pseudocron.runtime import Runtime, runtime_of
from pseudocron.site import signals
from pseudocron.site.registry import HOOK_LIMIT, registry
from pseudocron.util.coroutines import in_loop, in_own_thread, twin
from pseudocron.web.interfaces import ASGIApplication, is_flask

if TYPE_CHECKING:
    from flask import Flask

Named = str | Task[..., Any]

_ANY: Any = object()


def _name(task: Named) -> str:
    return task.name if isinstance(task, Task) else check_name(task, "name", HOOK_LIMIT)


def _has_args(job: Job, args: Any, *, strict: bool) -> bool:
    """Compares the stored forms. With `strict`, args that no such job could have are an error."""
    try:
        if not job.data.spread:
            args = registry.dump_args(job.hook, [args])[0]
        elif isinstance(args, list | tuple):
            args = registry.dump_args(job.hook, args)
        return bool(job.args == decode(encode(args)))
    except InvalidInput:
        if strict:
            raise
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

        runner = one_off(runtime.services, threads=0)
        if runtime.loop and runtime.loop.is_running() and not in_loop():
            runner.options.loop = runtime.loop  # as under Starlette's TestClient, which has a thread for it
        with signals.attempts_recorded.connected_to(collect, runtime):
            attempts = runner.drain()
        if errors and raise_errors:
            raise errors[0]
        return attempts

    # For an async test, on whose loop async jobs then run.
    adrain = twin(drain, in_own_thread)
    aadvance = twin(advance, in_own_thread)

    def enqueued(self, name: Named | None = None, args: object = _ANY, **attributes: object) -> list[Job]:
        """The waiting jobs, oldest first, that have this name, these args and these attributes."""
        jobs = search.find_jobs(
            self._runtime, states=["waiting"], name=None if name is None else _name(name), limit=10**9
        )
        return [
            job
            for job in jobs[::-1]
            if (args is _ANY or _has_args(job, args, strict=name is not None))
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
