"""A job forks."""

import os
import signal
import sys
import time

import pytest

from pseudocron import add_action
from pseudocron.runner.runner import one_off
from tests.crashes.parts import only_on, outcomes
from tests.support.crew import work
from tests.support.waiting import wait_for


def fork(how):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if how == "exits":
        sys.exit(3)
    if how == "raises":
        raise ValueError("in the child")
    if how == "is terminated":
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)


def prepare():
    add_action("my_execute_task_fork", fork)


def in_the_caller(cron):
    one_off(cron.runtime.services, threads=0).drain()


@only_on("sqlite")
@pytest.mark.parametrize("part", [work, in_the_caller])
def test_the_child_of_a_job_ends_as_a_script_would_and_records_nothing(crew, queue, part):
    expected = {"returns": 0, "exits": 3, "raises": 1, "is terminated": -signal.SIGTERM}
    jobs = {how: queue.add_task_to_queue("fork", how) for how in expected}
    crew.start(part, prepare=prepare)
    wait_for(lambda: all(job.refresh().state == "done" for job in jobs.values()))
    assert {how: job.result for how, job in jobs.items()} == expected
    assert all(outcomes(job) == ["done"] for job in jobs.values())
    assert "ValueError: in the child" in crew.output
