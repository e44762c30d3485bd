"""`around_job` with an async generator."""

import asyncio
import os
import threading
from contextvars import ContextVar

import pytest

from pseudocron import PseudoCron, around_job, current_job, task

tenant = ContextVar("tenant")


@pytest.fixture(params=[{}, {"async_jobs": 5}], ids=["threads", "shared loop"])
def cron(request, sqlite_address):
    return PseudoCron(**request.param, **sqlite_address.settings)


def declare(function, is_async, **options):
    async def on_loop():
        return function()

    return task(on_loop if is_async else function, name="work", max_attempts=1, **options)


@pytest.mark.parametrize("is_async", [False, True])
def test_both_kinds_nest_in_order_and_pass_on_variables_and_errors(cron, ran, is_async):
    @around_job
    def outer(job):
        tenant.set("outer")
        yield

    @around_job
    async def middle(job):
        entered_in = asyncio.current_task()
        token = tenant.set(f"{tenant.get()} {job.meta['tenant']}")
        try:
            yield
        except OSError as error:
            ran.append((str(error), asyncio.current_task() is entered_in))
            raise
        finally:
            tenant.reset(token)

    @around_job
    def inner(job):
        tenant.set(f"{tenant.get()} inner")
        yield

    def work():
        raise OSError(tenant.get())

    job = declare(work, is_async).using(meta={"tenant": 7}).enqueue()
    cron.run_due()
    assert (job.refresh().state, ran) == ("failed", [("outer 7 inner", True)])


@pytest.mark.parametrize("is_async", [False, True])
def test_it_may_swallow_the_jobs_error(cron, is_async):
    @around_job
    async def forgive(job):
        try:  # noqa: SIM105
            yield
        except ZeroDivisionError:
            pass

    job = declare(lambda: 1 / 0, is_async).enqueue()
    cron.run_due()
    assert job.refresh().state == "done"


def test_around_sync_jobs_it_has_one_lasting_loop_and_they_keep_their_threads(cron):
    loops = set()

    @around_job
    async def note_loop(job):
        loops.add(asyncio.get_running_loop())
        yield

    jobs = declare(lambda: threading.current_thread().name, False).enqueue_many([{}] * 3)
    cron.run_due()
    assert ({job.refresh().result for job in jobs}, len(loops)) == ({"pseudocron-job"}, 1)


def test_its_time_out_reaches_an_async_job(cron):
    @around_job
    async def impatient(job):
        async with asyncio.timeout(0.01):
            yield

    @task(max_attempts=1)
    async def hang():
        await asyncio.Event().wait()

    job = hang.enqueue()
    cron.run_due()
    assert job.refresh().error.startswith("TimeoutError")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_async", [False, True])
def test_a_child_that_the_job_forks_exits_when_it_leaves_the_handler(cron, is_async):
    @around_job
    async def wrap(job):
        yield

    def fork():
        if not (child := os.fork()):
            raise SystemExit(3)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    job = declare(fork, is_async).enqueue()
    cron.run_due()
    assert job.refresh().result == 3


def test_blocking_the_loop_to_wait_for_a_sync_job_that_it_wraps_is_refused(sqlite_address):
    cron = PseudoCron(async_jobs=5, **sqlite_address.settings)

    @around_job
    async def wrap(job):
        yield

    child = task(name="child")(lambda: current_job().id)
    job = declare(lambda: child.enqueue().wait(), True).enqueue()
    cron.run_due()
    assert "blocks the event loop" in job.refresh().error
