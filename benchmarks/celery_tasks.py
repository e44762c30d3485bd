"""The same Celery tasks on one Redis, under Celery's own worker and under `pseudocron.celery.install`.

Both sides have their default settings, and store each result. Celery's worker has a process for each core.
A drain is timed from the start of its first task to the start of its last.
"""

import shutil
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from benchmarks.measure import choices, folder, heading, row
from tests.support.processes import processes
from tests.support.project import Project, free_port
from tests.support.servers import running, server_folder
from tests.support.waiting import wait_for

TASKS = 10_000
PARTS = 1000
OURS, THEIRS = "pseudocron", "Celery"
CASES = ("drain", "late", "chord", "memory")

SHOP = """
    import os, time
    from celery import Celery
    from flask import Flask

    web = Flask(__name__)
    celery = Celery("shop", broker=os.environ["REDIS"], backend=os.environ["REDIS"])
    celery.conf.task_acks_late = "ACKS_LATE" in os.environ
    celery.conf.beat_schedule = {"tidy": {"task": "shop.add", "schedule": 3600, "args": (1, 2)}}

    if os.environ["SIDE"] == "pseudocron":
        from pseudocron import PseudoCron
        from pseudocron.celery import install

        install(celery)
        PseudoCron(web, store=os.environ["REDIS"])

    @celery.task
    def add(a, b, is_edge=False):
        if is_edge:
            note(time.monotonic())
        return a + b

    @celery.task
    def total(numbers):
        return sum(numbers)

    @web.get("/")
    def home():
        return str(add.delay(1, 2).get(timeout=60))
"""

SEND = """
    import gc, time
    from shop import add

    add.delay(0, 0, True)
    gc.collect()
    began = time.perf_counter()
    for n in range({count}):
        add.delay(n, n)
    print({count} / (time.perf_counter() - began))
    add.delay(0, 0, True)
"""

CHORD = """
    import gc, time
    from celery import chord
    from shop import add, total

    chord([add.s(1, 1), add.s(2, 2)])(total.s()).get(timeout=60)
    gc.collect()
    began = time.perf_counter()
    assert chord([add.s(n, 1) for n in range({count})])(total.s()).get(timeout=120) == sum(range({count} + 1))
    print(time.perf_counter() - began)
"""

WORKERS = {
    OURS: ("pseudocron", "--app", "shop:web", "worker"),
    THEIRS: ("celery", "--app", "shop:celery", "worker"),
}


@contextmanager
def shop(side):
    """The project, on an empty Redis of its own."""
    port = free_port()
    options = "--port", port, "--bind", "127.0.0.1", "--save", ""
    with folder() as path, server_folder() as data, running("redis-server", *options, port=port, folder=data):
        project = Project(path)
        project.environ |= {"SIDE": side, "REDIS": f"redis://127.0.0.1:{port}/0"}
        project.write("shop.py", SHOP)
        try:
            yield project
        finally:
            with redirect_stdout(None):
                project.close()


def last_number(output):
    return float(output.splitlines()[-1])


def drain(side, count, **environ):
    with shop(side) as project:
        project.environ |= environ
        sent = last_number(project.python(SEND.format(count=count)))
        project.start("python", "-m", *WORKERS[side])
        wait_for(lambda: len(project.notes()) == 2, 300)
        first, last = sorted(map(float, project.notes()))
    return {"delay": sent, "drain": count / (last - first)}


def late(side, count):
    """With `acks_late`, no task's start has to be stored before it runs."""
    return {"late": drain(side, count, ACKS_LATE="1")["drain"]}


def chord(side, count):
    with shop(side) as project:
        project.start("python", "-m", *WORKERS[side])
        return {"chord": count / last_number(project.python(CHORD.format(count=count)))}


def memory(side, requests):
    """Of two gunicorn workers and, for Celery, its worker and beat. Shared pages count once (PSS)."""
    with shop(side) as project:
        if side == THEIRS:
            project.start("python", "-m", *WORKERS[side])
            project.start("python", "-m", "celery", "--app", "shop:celery", "beat")
        server = project.gunicorn("--workers", "2", app="shop:web")
        for _ in range(requests):
            assert server.request() == (200, "3")
        time.sleep(3)
        sizes = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in processes(project)]
    return {
        "memory": sum(int(size.partition("Pss:")[2].split()[0]) for size in sizes) / 1024,
        "count": len(sizes),
    }


def main(rounds, quick=False, cases=CASES, **_):
    if not shutil.which("redis-server"):
        print("(Celery is left out: it needs the program redis-server)")
        return
    tasks, parts = (300, 50) if quick else (TASKS, PARTS)
    sizes = {drain: tasks, late: tasks, chord: parts, memory: 50}
    found = defaultdict(lambda: defaultdict(list))
    for measure, size in sizes.items():
        for side in [OURS, THEIRS] * rounds if measure.__name__ in cases else ():
            for name, value in measure(side, size).items():
                found[name][side].append(value)
    heading("The same Celery tasks on Redis", OURS, THEIRS, "Ratio", "Target")
    for name, words, target in (
        ("drain", "Drain, tasks a second", "3x, then 5x"),
        ("late", "The same with `acks_late`", "3x, then 5x"),
        ("delay", "`delay()`, calls a second", "1x"),
        ("chord", f"A chord of {parts:,}, parts a second", "3x"),
        ("memory", "The whole site less Redis, MB", ""),
        ("count", "Its processes", ""),
    ):
        if name in found:
            ours, theirs = (statistics.median(found[name][side]) for side in (OURS, THEIRS))
            row(words, ours, theirs, f"{ours / theirs:.1f}x", target)


if __name__ == "__main__":
    main(**choices(__doc__, CASES))
