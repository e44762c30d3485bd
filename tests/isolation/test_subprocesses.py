"""Processes that a job starts are the job's own in a thread, and end with it in a job process."""

import os
import signal

from tests.isolation.sites import (
    APP,
    ASGI,
    command,
    findings,
    gunicorn,
    outcomes,
    result,
    worker_of,
)
from tests.support.processes import processes
from tests.support.waiting import wait_for
from tests.web.sites import serve

CONVERT = """
@task(name="convert", max_attempts=1)
def convert():
    script = "echo start >> notes.log; until [ -e gate ]; do sleep 0.05; done; echo end >> notes.log"
    subprocess.run(["sh", "-c", f"trap 'echo signal >> notes.log' TERM INT HUP CONT; {script}"])
"""

POOLS = """
import multiprocessing

@task(name="pooled")
def pooled(way):
    # With maxtasksperchild, the second child is forked by a thread of the pool, and not by the job's.
    most = 1 if way == "renewed" else None
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=most) as pool:
        pool.apply(abs, (1,))
        pool.apply_async(hang_in_pool, (way,))
        while not os.path.exists(way):
            time.sleep(0.01)
        (child,) = multiprocessing.active_children()
    return child.exitcode

def hang_in_pool(way):
    open(way, "w").close()
    time.sleep(987)
"""


def test_a_web_workers_subprocesses_get_no_signal_at_a_limit_a_cancel_or_a_restart(project, queue, add):
    project.write("web.py", APP + CONVERT)
    server = gunicorn(project, "--preload")
    jobs = _, cancelled, _ = add("convert", timeout=0.05), add("convert"), add("convert")
    wait_for(lambda: len(project.notes()) == 3)
    cancelled.cancel()
    wait_for(lambda: "2 jobs stuck in a thread" in findings(queue))
    worker = worker_of(server)
    os.kill(worker, signal.SIGTERM)
    wait_for(lambda: worker not in processes(project))
    assert [job.refresh().state for job in jobs] == ["failed", "cancelled", "review"]
    project.write("gate", "")
    wait_for(lambda: len(project.notes()) >= 6)
    assert project.notes() == ["start"] * 3 + ["end"] * 3


def test_the_subprocess_of_an_isolated_job_that_is_stopped_ends_before_the_next_attempt(project, add):
    convert = """
@task(name="convert", isolate=True, timeout=0.5, backoff=0)
def convert():
    note(subprocess.run(["flock", "--nonblock", "lock", "true"]).returncode)
    if current_job().attempt == 1:
        subprocess.run(["flock", "lock", "sleep", "987"])
"""
    project.write("web.py", APP + convert)
    job = add("convert")
    command(project, "worker")
    result(job)
    assert (outcomes(job)[0], set(project.notes())) == ("error", {"0"})
    assert not processes(project, "987")


def test_a_job_can_terminate_its_pool_under_uvicorn(project, add):
    project.write("web.py", ASGI + POOLS)
    serve(project, ["python", "-m", "uvicorn", "--port", "{port}", "web:app"])
    assert [result(add("pooled", way)) for way in ("first", "renewed")] == [-signal.SIGTERM] * 2
