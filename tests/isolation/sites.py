"""A site with jobs that misbehave in each way."""

import os
from http.client import HTTPException

from pseudocron.monitor import health
from tests.support.waiting import wait_for
from tests.web.sites import fetch, serve, uwsgi

TASKS = """
import asyncio, ctypes, mmap, os, re, resource, signal, socket, subprocess, sys, threading, time
from pseudocron import current_job, recurring, task
from pseudocron.runner import dispatcher, runner, upkeep
from pseudocron.isolation import launcher

VERSION = "old"
launcher.IDLE_SECONDS = float(os.environ.get("IDLE_SECONDS", launcher.IDLE_SECONDS))
dispatcher.WATCH = float(os.environ.get("WATCH", dispatcher.WATCH))
upkeep.STUCK_AFTER_CANCEL = 0.1
runner.FIRST_GRACE = runner.LONGEST_GRACE = 0.1

def both(function):
    "The task `name` has default options, and `isolated_name` has isolate=True."
    task(name=function.__name__)(function)
    task(name=f"isolated_{function.__name__}", isolate=True)(function)

def place():
    return "process" if sys.argv[0].endswith("watchdog.py") else "thread"

@both
def where():
    return {"place": place(), "pid": os.getpid(), "nice": os.nice(0), "version": VERSION}

def wait_at_gate():
    note(f"start {place()}")
    while not os.path.exists("gate"):
        time.sleep(0.02)
    note("end")
    return os.getpid()

both(wait_at_gate)
task(name="in_thread", isolate=False)(wait_at_gate)

@both
def hang(way="socket"):
    try:
        if way == "socket":
            ours, theirs = socket.socketpair()
            note(way)
            ours.recv(1)
        subprocess.Popen(["sleep", "987"])
        subprocess.run(["sh", "-c", "sleep 987 &"], start_new_session=True)
        note(way)
        if way == "regex":
            re.match("(a+)+$", "a" * 60 + "!")
        if way == "c":  # locks a mutex twice, and keeps the GIL
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        while way == "stubborn":
            try:
                time.sleep(60)
            except BaseException:
                pass
        socket.create_server(("127.0.0.1", 0)).accept()
    finally:
        note(way, "finally")

@both
def crash(way):
    note(place())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if way == "segfault":
        ctypes.string_at(0)
    size = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE + 50_000_000
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    taken = []
    try:
        for _ in range(100):
            taken.append(bytearray(1_000_000))
    finally:
        os.kill(os.getpid(), signal.SIGKILL)  # as Linux does when memory runs out
"""

WEB = """
import os
from flask import Flask
from pseudocron import PseudoCron
from tasks import *

def create_app():
    app = Flask(__name__)
    PseudoCron(app)
    app.get("/")(lambda: str(os.getpid()))
    return app
"""
APP = WEB + "\napp = create_app()\n"
ASGI = """
from pseudocron import PseudoCron
from tasks import *

@PseudoCron
async def app(scope, receive, send):
    assert scope["type"] == "http"
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": str(os.getpid()).encode()})
"""
REPLACING_WORKERS = ["gunicorn", "gunicorn-uvicorn", "uwsgi"]


def gunicorn(project, *options, **environ):
    """A server that has had its first visit."""
    server = project.gunicorn("--access-logfile", os.devnull, *options, environ=environ)
    assert server.request()[0] == 200
    return server


def lone_worker(project, kind, **environ):
    """One of `REPLACING_WORKERS`, after its first visit. Each loads the app once, so restarts are quick."""
    environ["WATCH"] = "0.02"
    if kind == "gunicorn":
        return gunicorn(project, "--preload", **environ)
    if kind == "gunicorn-uvicorn":
        project.write("web.py", ASGI)
        return gunicorn(project, "--preload", "--worker-class", "uvicorn.workers.UvicornWorker", **environ)
    options = "--master --enable-threads --forkbomb-delay 0 --http-socket 127.0.0.1:{port}"
    server = serve(project, uwsgi(options), environ=environ)
    server.url = "http://{}:{}".format(*server.address)
    assert server.request()[0] == 200
    return server


def worker_of(server):
    return int(server.request()[1])


def visiting(server, condition):
    """A new web worker starts its timer at its first visit."""

    def visit_and_check():
        try:
            server.request() if server.url else fetch(server.address)
        except (OSError, HTTPException):
            return None  # that worker has just died
        return condition()

    return wait_for(visit_and_check)


def result(job):
    assert job.wait(30).state == "done", job.error
    return job.result


def outcomes(job):
    return [attempt.outcome for attempt in job.refresh().history]


def command(project, *words):
    return project.start("python", "-m", "pseudocron", "--app", "web:app", *words)


def doctor(project):
    process = command(project, "doctor")
    process.wait(30)
    return " ".join(process.output.split())


def findings(queue, level=None):
    """What `doctor` would say, without the cost of a process."""
    found = health.check(queue.runtime).findings
    return " ".join(f"{one.message} {one.advice}" for one in found if level in (None, one.level))
