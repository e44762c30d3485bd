"""Which exits count as a success, and which exception groups are retried."""

import asyncio
import signal
import sys
from functools import partial

import pytest

from pseudocron import Fail, add_task_to_queue, current_job, on


@pytest.mark.parametrize(("code", "state"), [(0, "done"), (None, "done"), (1, "failed"), ("no", "failed")])
def test_only_an_exit_with_0_is_a_success(flow, code, state):
    async def program():
        sys.exit(code)

    job = flow.run(program)
    assert (job.state, job.attempts) == (state, 1 if state == "done" else 3)


def test_it_ends_only_the_step_that_calls_it(flow):
    calls = []

    def command():
        calls.append("command")
        sys.exit(0)

    async def program():
        result = await flow.step("command", command)
        assert current_job().attempt == 2
        return [result, "went on"]

    assert (flow.run(program).result, calls) == ([None, "went on"], ["command"])


def test_also_a_gathered_one(async_flow):
    async def command(number):
        sys.exit(0)

    async def program():
        return await asyncio.gather(*(current_job().step("command", command, n) for n in range(2)))

    assert async_flow.run(program).result == [None, None]


def test_and_only_the_callback_that_calls_it(local_cron):
    calls = []
    on("my_execute_task_a")(lambda args: sys.exit(0))
    on("my_execute_task_a")(lambda args: calls.append("second"))
    job = add_task_to_queue("a")
    assert (local_cron.run_due(), job.refresh().state, calls) == (1, "done", ["second"])


class Server:
    def stop(self, *_):
        sys.exit(0)

    def __call__(self, *_):
        sys.exit(0)


def stop(*_):
    sys.exit(0)


def stop_once(number, _frame):
    signal.signal(number, signal.SIG_IGN)
    sys.exit(0)


HANDLERS = {
    "function": stop,
    "method": Server().stop,
    "partial": partial(stop, "why"),
    "object": Server(),
    "one that removes itself": stop_once,
}


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize("where", ["handler", "step"])
def test_an_exit_from_a_signal_handler_is_no_success(sync_flow, handler, where):
    async def program():
        if where == "step":
            await sync_flow.step("charge", signal.raise_signal, signal.SIGUSR1)
        else:
            signal.raise_signal(signal.SIGUSR1)

    job = sync_flow.declare(program, backoff=60).enqueue()
    before = signal.signal(signal.SIGUSR1, HANDLERS[handler])
    try:
        sync_flow.jobs.drain()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (job.refresh().state, job.steps) == ("waiting", [])


def group(*errors):
    return ExceptionGroup("several", errors)


@pytest.mark.parametrize(
    ("retry_on", "error", "attempts"),
    [
        (OSError, group(OSError(), ConnectionError()), 3),
        (OSError, group(group(OSError()), OSError()), 3),
        ((OSError, KeyError), group(OSError(), KeyError()), 3),
        (OSError, group(OSError(), KeyError()), 1),
        (ExceptionGroup, group(KeyError()), 3),
        (ExceptionGroup, group(KeyError(), Fail("no")), 1),
        (Exception, group(OSError(), group(Fail("no"))), 1),
    ],
    ids=repr,
)
def test_retry_on_sees_into_a_group(sync_flow, retry_on, error, attempts):
    async def program():
        raise error

    job = sync_flow.run(program, retry_on=retry_on)
    assert (job.state, job.attempts) == ("failed", attempts)


def test_and_so_into_a_task_group(async_flow):
    async def fetch():
        if current_job().attempt == 1:
            raise ConnectionError

    async def program():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fetch())
            tasks.create_task(fetch())

    assert async_flow.run(program, retry_on=OSError).state == "done"
