"""A job forks, or a process that has used the store does."""

import os
import signal
import sys
import time

import pytest

from pseudocron import add_action
from pseudocron.runner.runner import one_off
from tests.runner.parts import die, only_on, outcomes
from tests.support.crew import note, work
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


def use_then_fork(cron, first_out, leave):
    def add(count):
        for job in [cron.add_task_to_queue("note", "x") for _ in range(count)]:
            note(job.id, "accepted")

    add(1)
    gone, alive = os.pipe()
    role = "parent" if os.fork() else "child"
    add(5)
    if role == first_out:
        die() if leave == "killed" else cron.close()
    else:
        os.close(alive)
        os.read(gone, 1)
        add(5)
        note("over")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("first_out", ["parent", "child"])
@pytest.mark.parametrize("leave", ["closes", "killed"])
def test_jobs_from_both_sides_of_a_fork_survive(crew, queue, first_out, leave):
    crew.start(use_then_fork, first_out, leave)
    wait_for(crew.notes)
    assert len(crew.notes("accepted")) == 16
    assert {job.id for job in queue.find_jobs(state="waiting")} == set(crew.notes("accepted"))
