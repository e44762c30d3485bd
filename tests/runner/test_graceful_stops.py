"""A graceful stop repeats no step, charges nothing, and holds up nobody."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from pseudocron import add_action, current_job
from pseudocron.runner.runner import one_off
from tests.runner import parts
from tests.runner.parts import drain, hold, holders, only_on, outcomes
from tests.support.crew import Crew, note
from tests.support.waiting import wait_for

pytestmark = only_on("sqlite")


def stepped(_):
    job = current_job()
    job.step("first", hold, "first")
    with suppress(Exception):  # a handler's own guard must not swallow the stop
        job.step("second", note, "second")


async def stepped_async(_):
    job = current_job()
    await job.step("first", asyncio.to_thread, hold, "first")
    await job.step("second", asyncio.to_thread, note, "second")


def raising(_):
    hold("first")
    raise OSError("the pool is closed")


def prepare():
    parts.prepare()
    for handler in stepped, stepped_async, raising:
        add_action(f"my_execute_task_{handler.__name__}", handler)
    add_action("my_execute_task_two_callbacks", lambda _: hold("first"))
    add_action("my_execute_task_two_callbacks", second_callback)


def second_callback(_):
    note("second")


@pytest.fixture
def crew(address, tmp_path):
    with Crew(tmp_path, prepare, **address.settings) as found:
        yield found
    print(found.output[-5000:])


def drain_until_told(cron):
    """Holds the run lock, as a web worker does, and stops with a long grace once the file `stop` exists."""
    runner = one_off(cron.runtime.services)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runner.drain)
        wait_for(Path("stop").exists)
        runner.stop(600)
        note("stopping", "runner")


def stop_during_first(crew):
    process = crew.start(drain_until_told)
    holders(crew, "first")
    (crew.folder / "stop").touch()
    wait_for(lambda: crew.notes("runner"))
    return process


def finish_first(crew, process):
    (crew.folder / "first").touch()
    process.join(30)
    assert process.exitcode == 0


def work_done(crew):
    return [line.split()[0] for line in crew.notes()]


@pytest.mark.parametrize("name", ["stepped", "stepped_async", "two_callbacks"])
def test_a_job_stops_at_its_next_step_or_callback(crew, queue, name):
    job = queue.add_task_to_queue(name)
    finish_first(crew, stop_during_first(crew))
    assert (outcomes(job), job.attempts, work_done(crew)) == (["interrupted"], 0, ["first"])
    crew.start(drain)
    assert (job.wait(30).state, work_done(crew)) == ("done", ["first", "second"])


def test_an_at_most_once_job_runs_on(crew, queue):
    job = queue.add_task_to_queue("stepped", max_attempts=1)
    finish_first(crew, stop_during_first(crew))
    assert (outcomes(job), work_done(crew)) == (["done"], ["first", "second"])


@pytest.mark.parametrize(("attempts", "state"), [(2, "waiting"), (1, "review")])
def test_an_error_during_the_stop_is_not_charged(crew, queue, attempts, state):
    job = queue.add_task_to_queue("raising", max_attempts=attempts)
    finish_first(crew, stop_during_first(crew))
    assert (outcomes(job), job.state, job.attempts) == (["interrupted"], state, 0)


def test_a_runner_that_is_leaving_gives_up_the_run_lock(crew, queue):
    export = queue.add_task_to_queue("hold", "first")
    stop_during_first(crew)
    mail = queue.add_task_to_queue("note", "mail")
    wait_for(lambda: crew.start(drain).join(30) or mail.refresh().state == "done", 15)
    assert export.refresh().state == "running"
