"""A job process, a worker and any command that runs jobs start the app as a server does."""

import os
import shutil
import signal
from contextlib import suppress

import pytest

from pseudocron import PseudoCron, task
from tests.isolation.sites import APP, command, findings, gunicorn, result
from tests.support.processes import job_processes, processes
from tests.support.waiting import wait_for

SHOP = """
import asyncio, os, sys, threading
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Annotated
from fastapi import Depends, FastAPI
from pseudocron import PseudoCron, around_job, on, task

started = {"key": os.environ.pop("SHOP_KEY", None)}
place = "process" if sys.argv[0].endswith("watchdog.py") else "command"

@asynccontextmanager
async def lifespan(app):
    started["loop"] = asyncio.get_running_loop()
    yield
    cron.close()
    await asyncio.sleep(0)
    note(place, "stopped")

app = FastAPI(lifespan=lifespan)
cron = PseudoCron(app)
on("wp")(lambda: started.update(wp="loop" in started))

wrapped_on = ContextVar("wrapped_on")

@around_job
def note_thread(job):
    wrapped_on.set(threading.get_ident())
    yield

async def client():
    yield asyncio.get_running_loop() is started["loop"]

def look(same_loop: Annotated[bool, Depends(client)]):
    assert wrapped_on.get() == threading.get_ident()
    return [place, same_loop, started["wp"], started["key"]]

async def alook(same_loop: Annotated[bool, Depends(client)]):
    return look(same_loop and asyncio.get_running_loop() is started["loop"])

for function in look, alook:
    task(function)
    task(function, name=f"isolated_{function.__name__}", isolate=True)
"""


@pytest.mark.parametrize("words", ["run", "worker"])
def test_jobs_have_the_lifespan_its_loop_the_wp_action_and_the_first_environment(project, add, words):
    project.write("web.py", SHOP)
    project.environ |= {"SHOP_KEY": "live", "PSEUDOCRON_PROCESSES": "1"}
    names = ["look", "alook", "isolated_look", "isolated_alook"] * 2
    jobs = [add(name) for name in names]
    process = command(project, words)
    places = ["process" if "isolated" in name else "command" for name in names]
    assert list(map(result, jobs)) == [[place, True, True, "live"] for place in places]
    if words == "worker":
        process.terminate()
    assert process.wait(30) == 0
    assert sorted(project.notes("stopped")) == ["command", "process"]
    assert "Traceback" not in process.output


MOUNTED = """
from contextlib import asynccontextmanager
from starlette.applications import Starlette
from starlette.routing import Mount
from pseudocron import PseudoCron, recurring
from tasks import *

@asynccontextmanager
async def lifespan(app):
    if os.environ.get("FAIL_IN") == place():
        raise OSError("no database")
    note("started")
    yield

PseudoCron(inner := Starlette())
app = Starlette(routes=[Mount("/shop", inner)], lifespan=lifespan)
recurring(3600, name="hourly")(lambda: note("ran"))
"""


def test_only_commands_that_run_jobs_start_the_app_and_it_is_the_outermost(project):
    project.write("web.py", MOUNTED)
    assert command(project, "schedule", "run", "hourly").wait(30) == 0
    assert command(project, "schedule", "list").wait(30) == 0
    assert project.notes() == ["started", "ran"]


def test_a_failed_start_up_ends_a_command_and_keeps_jobs_out_of_processes(project, queue, add):
    project.write("web.py", MOUNTED)
    job = add("isolated_where")
    project.environ["FAIL_IN"] = "thread"
    worker = command(project, "worker")
    assert worker.wait(30) == 1
    assert "Error: The app's start-up failed: OSError: no database" in worker.output
    project.environ["FAIL_IN"] = "process"
    assert command(project, "run").wait(30) == 0
    assert result(job)["place"] == "thread"
    assert "start-up failed: OSError: no database" in findings(queue)


def test_a_wsgi_app_has_one_loop_in_each_process_too(project, add):
    loops = """
loops = set()

@both
async def count_loops():
    loops.add(asyncio.get_running_loop())
    return len(loops)
"""
    project.write("web.py", APP + loops)
    jobs = [add(name) for name in ["count_loops", "isolated_count_loops"] * 3]
    assert command(project, "run").wait(30) == 0
    assert set(map(result, jobs)) == {1}


LOADING = """
from pseudocron.isolation import slots
slots.RESERVED_SECONDS = 0.6
if place() == "process":
    note("loading")
    while not os.path.exists("gate"):
        time.sleep(0.02)
"""


def send(number, pids):
    for pid in pids:
        with suppress(ProcessLookupError):  # it has ended with its watchdog
            os.kill(pid, number)


@pytest.mark.parametrize("whom", ["all", "job process", "web worker"])
def test_a_stop_while_a_process_loads_holds_up_no_job_and_blames_no_app(project, queue, add, whom):
    project.write("web.py", APP + LOADING)
    project.environ["PSEUDOCRON_PROCESSES"] = "1"
    job = add("isolated_where")
    server = gunicorn(project)
    wait_for(project.notes)
    first = job_processes(project)
    if whom == "job process":
        send(signal.SIGTERM, first)
    else:
        os.killpg(server.pid, signal.SIGKILL)
        send(signal.SIGKILL, first if whom == "all" else ())
        server = gunicorn(project)
    wait_for(lambda: len(project.notes()) == 2)
    if whom == "web worker":  # the first has lost its reservation, and takes the place of the second
        send(signal.SIGSTOP, set(job_processes(project)) - set(first))
    project.write("gate", "")
    assert result(job)["place"] == "process"
    assert (job.result["pid"] in first) == (whom == "web worker")
    assert "run in threads" not in findings(queue) + server.output


def test_a_process_whose_app_keeps_a_thread_is_ended_before_the_next_starts(project, add):
    lingering = """
from pseudocron.cli import job_process
job_process.KILL_AFTER = 0.3
if place() == "process":
    threading.Thread(target=threading.Event().wait).start()
"""
    project.write("web.py", APP + lingering)
    jobs = [add("where") for _ in range(2)]
    command(project, "worker", "--processes", "1", "--max-jobs", "1")
    for job in jobs:
        result(job)
    assert jobs[0].result["pid"] not in processes(project)


def test_after_its_folder_is_deleted_a_site_runs_isolated_jobs_in_threads(project, queue, add):
    release = project.folder / "release"
    release.mkdir()
    for name in "web.py", "tasks.py":
        shutil.move(project.folder / name, release)
    gunicorn(project, "--chdir", release)
    shutil.rmtree(release)
    assert result(add("isolated_where"))["place"] == "thread"
    wait_for(lambda: "has been deleted" in findings(queue))


def test_without_fork_an_isolated_job_runs_in_a_thread_and_health_says_why(address, monkeypatch):
    monkeypatch.delattr(os, "fork")
    cron = PseudoCron(**address.settings)
    job = task(name="job", isolate=True)(os.getpid).enqueue()
    cron.run_due()
    assert result(job) == os.getpid()
    assert "needs fork(), which Windows lacks" in findings(cron)


def test_the_file_store_is_refused_on_windows(project):
    code = """
        import filelock, sys
        from pseudocron import PseudoCron, SettingsError

        sys.platform, sys.modules["fcntl"] = "win32", None
        try:
            PseudoCron(store="file://jobs")
        except SettingsError as error:
            print(error)
    """
    assert "does not work on Windows" in project.python(code)
