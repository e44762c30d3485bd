"""Celery's tasks under real servers, in job processes, and through a kill."""

import os
import signal
import socket

from pseudocron import PseudoCron
from tests.support.waiting import wait_for

TASKS = """
    import os, signal, time
    from pathlib import Path
    from celery import Celery, chord, shared_task, signals
    from celery.exceptions import SoftTimeLimitExceeded
    from pseudocron.celery import install

    celery = Celery("shop", broker="redis://127.0.0.1:1", backend="redis://127.0.0.1:1")
    install(celery)

    @shared_task(name="add")
    def add(a, b):
        return a + b

    @shared_task(name="total")
    def total(numbers):
        note(f"total {sum(numbers)}")
        return sum(numbers)

    @shared_task(name="alarm")
    def alarm(request, error, traceback):
        note(f"{request.task} {type(error).__name__}", "alarms")

    def hang(name):
        note(name)
        while not Path("go").exists():
            time.sleep(0.01)
        return 1

    @shared_task(name="once")
    def once():
        return hang("once")

    @shared_task(name="again", acks_late=True)
    def again():
        return hang("again")

    @shared_task(name="soft", soft_time_limit=0.1)
    def soft():
        try:
            time.sleep(60)
        except SoftTimeLimitExceeded:
            return os.getpid()

    @shared_task(name="unlimited")
    def unlimited():
        return soft.run()

    @shared_task(name="hard", time_limit=0.1, acks_late=True)
    def hard():
        time.sleep(60)

    @shared_task(name="killed", time_limit=0.1, acks_late=True)
    def killed():
        note("killed")
        try:
            time.sleep(60)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)  # as its watchdog would, some seconds later
"""

FLASK = """
    from flask import Flask
    from pseudocron import PseudoCron
    from tasks import *

    app = Flask(__name__)
    PseudoCron(app)

    @app.get("/")
    def home():
        return "hello"

    @app.get("/wait")
    def wait():
        # Jobs that were held until the end of this request would outlast its time-out.
        polled = add.delay(1, 1)
        while not polled.ready():
            time.sleep(0.01)
        return str((add.s(1, 1) | chord([add.s(1), add.s(2)], total.s()))().get(20, propagate=False))

    @app.get("/chord")
    def start():
        return chord([add.s(1, 1), once.s(), again.s()], total.s())().id

    @app.get("/limits")
    def limits():
        pids = [soft.delay().get(60), unlimited.apply_async(soft_time_limit=0.1).get(60)]
        ended = [one.apply_async(link_error=alarm.s()).get(60, propagate=False) for one in (hard, killed)]
        return f"{os.getpid() in pids} {[type(error).__name__ for error in ended]}"
"""


def test_after_a_kill_only_a_late_acknowledged_task_runs_again_and_the_chord_ends_once(
    sqlite_address, project
):
    project.write("tasks.py", TASKS)
    project.write("web.py", FLASK)
    project.environ |= sqlite_address.environ
    server = project.gunicorn()
    assert server.request("/chord")[0] == 200
    wait_for(lambda: sorted(project.notes()) == ["again", "once"])
    os.killpg(server.pid, signal.SIGKILL)
    server.wait()
    (project.folder / "go").touch()
    project.gunicorn().request()
    cron = PseudoCron(produce_only=True, **sqlite_address.settings)
    wait_for(lambda: cron.find_jobs(name="again", state="done"))
    [job] = cron.find_jobs(state="review")
    assert (job.name, sorted(project.notes())) == ("once", ["again", "again", "once"])
    job.approve()
    wait_for(lambda: cron.find_jobs(name="total", state="done"))
    assert project.notes()[3:] == ["once", "total 4"]


def test_a_view_may_wait_for_tasks_and_time_limits_hold_in_job_processes(sqlite_address, project):
    project.write("tasks.py", TASKS)
    project.write("web.py", FLASK)
    server = project.gunicorn(environ=sqlite_address.environ)
    assert server.request("/wait") == (200, "7")
    assert server.request("/limits") == (200, "False ['TimeLimitExceeded', 'TimeLimitExceeded']")
    assert project.notes("alarms") == ["hard TimeLimitExceeded", "killed TimeLimitExceeded"]
    assert project.notes() == ["total 7", "killed"]


def test_an_asgi_site_and_the_command_line(sqlite_address, project):
    project.write("tasks.py", TASKS)
    web = """
        from fastapi import FastAPI
        from pseudocron import PseudoCron
        from tasks import *

        app = FastAPI()
        PseudoCron(app)

        @app.get("/async")
        async def send():
            return (add.s(1, 2) | add.s(3))().id

        @app.get("/{task_id}")
        def read(task_id: str):
            return celery.AsyncResult(task_id).get(60)
    """
    project.write("web.py", web)
    project.environ |= sqlite_address.environ
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        server = project.start("python", "-m", "uvicorn", "--fd", fd, "web:app", pass_fds=[fd])
        server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    task_id = server.request("/async")[1].strip('"')
    assert server.request(f"/{task_id}") == (200, "6")
    command = project.start(
        "python", "-m", "pseudocron", "--app", "web", "task", "add", "total", '{"numbers": [4]}'
    )
    assert command.wait(60) == 0 and "Nothing" not in command.output
    wait_for(lambda: project.notes() == ["total 4"])
