"""The jobs that these tests queue, and the parts that their processes play."""

import logging
import os
import resource
import signal
import time
import urllib.request
from pathlib import Path

import pytest
from flask import request
from werkzeug.serving import make_server

from pseudocron import add_action, current_job
from tests.support.crew import note
from tests.support.waiting import wait_for

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def hold(name):
    """Runs until the test creates the file `name`, or `name-pid` for one process alone."""
    note(f"{name} {os.getpid()}")
    while not (Path(name).exists() or Path(f"{name}-{os.getpid()}").exists()):
        time.sleep(0.02)
    return os.getpid()


def die(_=None):
    os.kill(os.getpid(), signal.SIGKILL)


def three_steps(_):
    job = current_job()
    results = [job.step(name, lambda name=name: note(name) or os.getpid()) for name in ("one", "two")]
    if not Path("killed").exists():
        Path("killed").touch()
        die()
    return [*results, job.step("three", lambda: note("three") or os.getpid())]


def prepare():
    logging.basicConfig(format="%(process)d %(message)s")
    add_action("my_execute_task_note", note)
    add_action("my_execute_task_hold", hold)
    add_action("my_execute_task_hold_once", hold, max_attempts=1)
    add_action("my_execute_task_hold_alone", hold, concurrency=1)
    add_action("my_execute_task_die", die)
    add_action("my_execute_task_three_steps", three_steps)


def drain(cron):
    cron.run_due()


def serve(cron):
    """A site on Werkzeug's server."""
    app = cron.runtime.app
    logging.getLogger("werkzeug").setLevel(logging.INFO)  # the access log shows each loopback

    @app.get("/")
    def home():
        return "home"

    @app.get("/add")
    def add():
        return cron.add_task_to_queue(request.args["name"], request.args["args"]).id

    @app.get("/disk/<state>")
    def disk(state):
        """With a limit of 0, the system refuses every write to a file."""
        most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (0 if state == "full" else most, most))
        return state

    @app.get("/troubled")
    def troubled():
        return "yes" * cron.runtime.log.said_lately("store")

    server = make_server("127.0.0.1", 0, app)
    note(server.port, f"port-{os.getpid()}")
    server.serve_forever()


def visit(crew, site, path="/"):
    (port,) = wait_for(lambda: crew.notes(f"port-{site.pid}"))
    with _direct.open(f"http://127.0.0.1:{port}{path}", timeout=60) as reply:
        return reply.read().decode()


def holders(crew, name, count=1):
    """The ids of the processes that started `hold(name)`, once there are that many."""

    def found():
        return [int(line.split()[1]) for line in crew.notes() if line.startswith(f"{name} ")]

    wait_for(lambda: len(found()) >= count)
    return found()


def outcomes(job):
    return [attempt.outcome for attempt in job.refresh().history]


def only_on(*kinds):
    return pytest.mark.parametrize("address", kinds, indirect=True)
