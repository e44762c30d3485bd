"""What only real processes can show."""

import json
import signal
from itertools import pairwise

import pytest

from pseudocron import PseudoCron, current_job, on, recurring
from tests.support.waiting import wait_for

RACE = """
import multiprocessing, time
from pseudocron import *

cron = PseudoCron(produce_only=True)
get_option("first")  # imports the driver once, and not in each worker
context = multiprocessing.get_context("fork")
together = context.Barrier(8)

def worker():
    together.wait()
    if not next_scheduled("h"):
        schedule_event(time.time(), "hourly", "h")
    for name, call in [
        ("single", lambda: schedule_single_event(time.time() + 60, "once")),
        ("option", lambda: add_option("first", 1)),
        ("lock", lambda: acquire_lock("only", 600)),
    ]:
        together.wait()
        if call():
            note(name)
    for _ in range(3):
        with lock("counter"):
            update_option("count", get_option("count", 0) + 1)

workers = [context.Process(target=worker) for _ in range(8)]
for one in workers:
    one.start()
for one in workers:
    one.join()
    assert one.exitcode == 0
"""


def test_eight_workers_that_start_together(address, project):
    project.write("race.py", RACE)
    project.python("import race", address.environ)
    cron = PseudoCron(**address.settings)
    assert sorted(project.notes()) == ["lock", "option", "single"]
    assert (cron.unschedule_hook("h"), cron.unschedule_hook("once")) == (1, 1)
    assert cron.get_option("count") == 24
    assert not cron.release_lock("only")


WEB = """
import json, time
from flask import Flask
from pseudocron import *

app = Flask(__name__)
cron = PseudoCron(app)
app.add_url_rule("/", view_func=lambda: "hello")

@recurring(1)
def tick():
    note(json.dumps([current_job().due_at.timestamp(), time.time()]))
"""


def test_a_schedule_runs_once_a_second_under_gunicorn_with_no_traffic(project):
    project.write("web.py", WEB)
    servers = {}
    for name, options in {"plain": [], "preload": ["--preload"]}.items():
        (folder := project.folder / name).mkdir()
        environ = {"PROJECT": str(folder), "PSEUDOCRON_STORE": f"sqlite:///{folder}/store/jobs.db"}
        servers[name] = project.gunicorn("--workers", "3", *options, environ=environ)
    for server in servers.values():
        assert server.request() == (200, "hello")
    wait_for(lambda: all(len(project.notes(f"{name}/notes")) >= 6 for name in servers), 60)
    for name in servers:
        runs = [json.loads(line) for line in project.notes(f"{name}/notes")[:6]]
        gaps = [round(later[0] - run[0], 3) for run, later in pairwise(runs)]
        # A loaded machine that stalls for a second merges two ticks.
        assert all(gap >= 1 and gap.is_integer() for gap in gaps), runs
        assert gaps.count(1) >= 3, runs
        assert all(started >= due for due, started in runs)


DYING = """
import os, signal, sys
from pseudocron import *
from pseudocron.testing import Clock

clock = Clock(1_800_000_000)
cron = PseudoCron(clock=clock)
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
if sys.argv[1] == "event":
    add_action("h", die)
    schedule_event(clock() + 3600, "hourly", "h")
else:
    recurring("hourly", name="h")(die)
run_due()
clock.advance(3600)
run_due()
"""


@pytest.mark.parametrize(("kind", "down"), [("schedule", 60), ("schedule", 7260), ("event", 7260)])
def test_a_run_whose_runner_died_runs_again_and_the_ticks_go_on(
    sqlite_address, project, clock, ran, kind, down
):
    project.write("dying.py", DYING)
    process = project.start("python", "dying.py", kind, environ=sqlite_address.environ)
    assert process.wait(60) == -signal.SIGKILL, process.output
    cron, start = PseudoCron(clock=clock, **sqlite_address.settings), clock()
    declare = on("h") if kind == "event" else recurring("hourly", name="h")
    declare(lambda: ran.append(current_job().due_at.timestamp() - start))
    clock.advance(3600 + down)
    cron.run_due()
    assert ran[0] == 3600
    assert len(ran) == len(set(ran)) <= (1 if down == 60 else 2)
    clock.advance(3600)
    assert cron.run_due() == 1
    assert not cron.find_jobs(state=["failed", "running", "waiting"])
