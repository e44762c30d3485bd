"""The command line as real processes, with real signals, pipes and a terminal."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from pseudocron import PseudoCron
from tests.support.waiting import wait_for

APP = """
import os, time
from flask import Flask
from pseudocron import PseudoCron, on

app = Flask(__name__)
PseudoCron(app)

@on("my_execute_task_hold")
def hold(name):
    note(name)
    while not os.path.exists("release"):
        time.sleep(0.01)
"""
PSEUDOCRON = ["python", "-m", "pseudocron"]


@pytest.fixture
def site(project, sqlite_address):
    project.write("app.py", APP)
    project.environ.update(sqlite_address.environ)
    return PseudoCron(**sqlite_address.settings, produce_only=True)


@pytest.mark.parametrize(
    ("command", "number"),
    [([*PSEUDOCRON, "run"], signal.SIGINT), (["python", "-m", "flask", "cron", "worker"], signal.SIGTERM)],
)
def test_a_signal_lets_the_running_job_finish_and_starts_no_other(project, site, command, number):
    first, second = site.add_tasks_to_queue("hold", ["first", "second"])
    process = project.start(*command, "--threads", 1, "--grace", "1h", "--verbose")
    wait_for(project.notes)
    process.send_signal(number)
    wait_for(lambda: "Stopping" in process.output)
    (project.folder / "release").touch()
    assert process.wait(60) == 0
    assert (first.refresh().state, second.refresh().state) == ("done", "waiting")
    assert process.output.count(f"Job {first.id} (hold): done") == 1


def test_a_second_signal_hands_the_job_back_uncharged(project, site):
    other = site.add_task_to_queue("hold", "other")
    process = project.start(*PSEUDOCRON, "worker", "--queues", "mail", "--grace", "1h")
    wait_for(lambda: "started" in process.output)
    job = site.add_task_to_queue("hold", "mail", queue="mail")
    wait_for(project.notes)
    process.terminate()
    wait_for(lambda: "Stopping" in process.output)
    process.terminate()
    assert process.wait(60) == 0
    assert (job.refresh().state, job.attempts, job.history[0].outcome) == ("waiting", 0, "interrupted")
    assert (project.notes(), other.refresh().history) == (["mail"], [])


def test_a_closed_pipe_ends_a_list_quietly(project, site):
    site.add_tasks_to_queue("hold", ["x" * 200] * 2000)
    command = [sys.executable, *PSEUDOCRON[1:], "task", "list", "--format", "csv"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=project.folder, env=project.environ, **pipes) as process:
        assert process.stdout.readline().startswith(b"id,name")
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_terminal_gets_a_progress_bar(project, site, sqlite_address):
    site.add_tasks_to_queue("hold", range(300))
    screen, terminal = pty.openpty()
    command = [sys.executable, *PSEUDOCRON[1:], "copy-store", sqlite_address.url, "sqlite:///new.db"]
    done = subprocess.run(
        command, cwd=project.folder, env=project.environ, stdout=subprocess.PIPE, stderr=terminal
    )
    drawn = b""
    while b"300/300" not in drawn and done.returncode == 0:
        drawn += os.read(screen, 10_000)
    os.close(terminal)
    os.close(screen)
    assert b"200/300" in drawn
    assert done.stdout.startswith(b"Copied 300 jobs")
