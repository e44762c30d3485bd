import pytest

from pseudocron import PseudoCron, current_job, task
from pseudocron.testing import Harness
from tests.jobs.declaring import declare, jobs, local_jobs  # noqa: F401


class Flow:
    """Runs one `async def` program as a sync job, on a loop of its own, or on a shared loop."""

    def __init__(self, mode, cron):
        self.is_sync, self.cron, self.jobs = mode == "sync", cron, Harness(cron)

    def declare(self, program, **options):
        def without_a_loop():
            try:
                program().send(None)
            except StopIteration as end:
                return end.value
            raise AssertionError("A sync job's program has awaited something")

        handler = without_a_loop if self.is_sync else program
        return task(name="program", **{"backoff": 0, "max_attempts": 3, **options})(handler)

    def run(self, program, **options):
        return self.resume(self.declare(program, **options).enqueue())

    def resume(self, job, after=0):
        self.jobs.clock.advance(after)
        self.cron.run_due()
        return job.refresh()

    async def step(self, *args, **kwargs):
        job = current_job()
        return job.step(*args, **kwargs) if self.is_sync else await job.astep(*args, **kwargs)

    async def sleep(self, name="nap", span=60):
        job = current_job()
        return job.sleep(name, span) if self.is_sync else await job.asleep(name, span)

    async def wait_for(self, name, timeout=None):
        job = current_job()
        return job.wait_for(name, timeout) if self.is_sync else await job.await_for(name, timeout)


def _flow(mode, address, clock):
    shared = {"async_jobs": 5} if mode == "shared loop" else {}
    return Flow(mode, PseudoCron(clock=clock, **shared, **address.settings))


@pytest.fixture(params=["sync", "own loop", "shared loop"])
def flow(request, sqlite_address, clock):
    return _flow(request.param, sqlite_address, clock)


@pytest.fixture(params=["own loop", "shared loop"])
def async_flow(request, sqlite_address, clock):
    return _flow(request.param, sqlite_address, clock)


@pytest.fixture
def sync_flow(sqlite_address, clock):
    return _flow("sync", sqlite_address, clock)
