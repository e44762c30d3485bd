"""Shutdowns that a runner notices, and deploys."""

import os
import signal
import time
from contextlib import suppress

import pytest

from pseudocron import add_action
from pseudocron.jobs.snapshot import Snapshot
from tests.runner import parts
from tests.runner.parts import drain, holders, note, only_on, outcomes, serve, visit
from tests.support.crew import work
from tests.support.waiting import wait_for


@only_on("sqlite")
def test_a_stopped_worker_hands_its_jobs_back_uncharged(crew, queue):
    job, once = queue.add_task_to_queue("hold", "a"), queue.add_task_to_queue("hold_once", "b")
    worker = crew.start(work)
    holders(crew, "a"), holders(crew, "b")
    worker.terminate()
    worker.join(30)
    assert worker.exitcode == 0
    assert (outcomes(job), job.state, job.attempts, job.data.suspect) == (
        ["interrupted"],
        "waiting",
        0,
        False,
    )
    assert once.refresh().state == "review"
    assert Snapshot(queue.runtime).leases == ([], [])


@only_on("sqlite")
def test_a_stopping_worker_finishes_its_job_and_claims_no_more(crew, queue):
    job, later = queue.add_task_to_queue("hold", "a"), queue.add_task_to_queue("note", "x")
    worker = crew.start(work, 600, threads=1)
    holders(crew, "a")
    worker.terminate()
    time.sleep(0.5)  # the signal is handled long before this
    (crew.folder / "a").touch()
    worker.join(30)
    assert (worker.exitcode, outcomes(job), later.refresh().state) == (0, ["done"], "waiting")


def drain_at_a_terminal(cron):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    drain(cron)


@only_on("sqlite")
def test_ctrl_c_in_run_due_hands_the_job_back(crew, queue):
    job = queue.add_task_to_queue("hold", "a")
    script = crew.start(drain_at_a_terminal)
    wait_for(lambda: job.refresh().started_at)
    os.kill(script.pid, signal.SIGINT)
    script.join(30)
    assert (outcomes(job), job.state, job.attempts) == (["interrupted"], "waiting", 0)


def new_code():
    parts.prepare()
    add_action("my_execute_task_new", note)


@only_on("sqlite")
def test_a_task_that_old_code_does_not_know_waits_for_new_code(crew, queue):
    unknown = queue.add_task_to_queue("new", "ran")
    known = queue.add_task_to_queue("note", "x")
    old = crew.start(serve)
    visit(crew, old)
    known.wait(30)
    wait_for(lambda: not Snapshot(queue.runtime).leases[0])
    for _ in range(30):
        visit(crew, old)
        time.sleep(0.05)
    assert crew.output.count("/_pseudocron/run") == 1
    assert (unknown.refresh().state, unknown.attempts) == ("waiting", 0)

    slow = queue.add_task_to_queue("hold", "a")
    holders(crew, "a")  # the old code holds its run lock from here on
    visit(crew, crew.start(serve, prepare=new_code))
    assert outcomes(unknown.wait(30)) == ["done"]
    assert slow.refresh().state == "running"


WEB = """
    import os, time
    from flask import Flask
    from pseudocron import PseudoCron, on
    from pseudocron.runner import runner

    runner.LONGEST_GRACE = 0.1
    app = Flask(__name__)
    PseudoCron(app, lock_ttl=600)
    app.get("/")(lambda: "home")

    @on("my_execute_task_hold")
    def hold(args):
        note(os.getpid())
        while not os.path.exists("go"):
            time.sleep(0.02)
"""


@only_on("sqlite")
@pytest.mark.parametrize("kind", ["sync", "gevent"])
def test_a_job_survives_a_kill_and_a_reload_under_gunicorn(address, project, queue, kind):
    project.write("web.py", WEB)
    job = queue.add_task_to_queue("hold")
    server = project.gunicorn("--worker-class", kind, environ=address.environ)

    def worker_of_run(number):
        def started():
            with suppress(OSError):  # a worker that is being replaced may drop a connection
                server.request()
            time.sleep(0.05)
            return project.notes()[number - 1 :]

        return int(wait_for(started, 60)[0])

    os.kill(worker_of_run(1), signal.SIGKILL)
    worker_of_run(2)
    server.send_signal(signal.SIGHUP)
    worker_of_run(3)
    (project.folder / "go").touch()
    assert (outcomes(job.wait(30)), job.attempts) == (["lost", "interrupted", "done"], 1)
