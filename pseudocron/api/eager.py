"""The `test_eager` setting: in a test, a job runs as soon as it is stored."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial

from pseudocron.context import running
from pseudocron.jobs.job import Job
from pseudocron.model.errors import JobNotFound
from pseudocron.runner.runner import Runner, one_off
from pseudocron.runtime import Runtime
from pseudocron.util.coroutines import in_loop

_postponed: ContextVar[list[Callable[[], None]] | None] = ContextVar("pseudocron.postponed", default=None)


def runner_for_test(runtime: Runtime) -> Runner:
    """It runs one job at a time, in the caller's thread."""
    runner = one_off(runtime.services, threads=0)
    if runtime.loop and runtime.loop.is_running() and not in_loop():
        runner.options.loop = runtime.loop  # as under Starlette's TestClient, which has a thread for it
    return runner


def run(runtime: Runtime, jobs: list[Job]) -> None:
    """Run what is due, now that others can see these jobs, and bring them up to date."""
    if not runtime.testing or running.get():  # inside a job, its own runner goes on to these
        return
    if (postponed := _postponed.get()) is not None:
        postponed.append(partial(run, runtime, jobs))
        return
    runner = runner_for_test(runtime)
    runner.options.horizon = -1  # no schedule ticks, or a test would depend on the time of day
    runner.drain()
    for job in jobs:
        with suppress(JobNotFound):
            job.refresh()


@contextmanager
def postponed() -> Iterator[None]:
    """Run the jobs that are queued in this block at its end, for a caller that must announce them first."""
    runs: list[Callable[[], None]] = []
    token = _postponed.set(runs)
    try:
        yield
    finally:
        _postponed.reset(token)
    for one in runs:
        one()
