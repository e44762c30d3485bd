"""A restart cannot hurt a job."""

import os
import signal

import pytest

from tests.isolation.sites import APP, TASKS, doctor, gunicorn, outcomes, result, visiting
from tests.support.processes import children, job_processes, processes
from tests.support.waiting import wait_for
from tests.web.sites import fetch, serve


def test_a_long_job_moves_to_a_process_when_its_worker_is_recycled(project, add):
    server = gunicorn(project, "--max-requests", "40")
    job = add("wait_at_gate")
    wait_for(project.notes)
    visiting(server, lambda: len(project.notes()) == 2)
    workers = set()
    wait_for(lambda: workers.add(server.request()[1]) or len(workers) == 2)
    project.write("gate", "")
    result(job)
    assert project.notes() == ["start thread", "start process", "end"]
    assert "runs in a process next, since it was cut off by a shutdown" in server.output
    assert "cut off by a shutdown" in doctor(project)


@pytest.mark.parametrize(("address", "reloads"), [("sqlite", 5), ("postgres", 1)], indirect=["address"])
def test_a_job_runs_once_through_reloads_and_a_kill_and_the_next_has_new_code(project, add, reloads):
    server = gunicorn(project, PSEUDOCRON_LOCK_TTL="3", PSEUDOCRON_PROCESSES="1")
    job = add("isolated_wait_at_gate")
    wait_for(project.notes)
    project.write("tasks.py", TASKS.replace('"old"', '"newer"'))
    for number in signal.SIGKILL, *[signal.SIGHUP] * reloads:
        worker = int(server.request()[1])
        os.kill(worker if number == signal.SIGKILL else server.pid, number)
        wait_for(lambda worker=worker: worker not in children(server.pid))
    server.request()
    following = add("isolated_where")
    project.write("gate", "")
    assert result(job) != result(following)["pid"]
    assert following.result["version"] == "newer"
    assert project.notes() == ["start process", "end"]
    assert outcomes(job) == ["done"]


def test_the_server_binds_its_port_again_while_a_job_runs(project, add):
    start = ["python", "-m", "gunicorn", "--bind", "127.0.0.1:{port}", "web:app"]
    first = serve(project, start)
    fetch(first.address)
    job = add("isolated_wait_at_gate")
    wait_for(project.notes)
    os.killpg(first.pid, signal.SIGTERM)
    first.wait(30)
    second = serve(project, start, address=first.address)
    assert int(fetch(second.address)[1]) in children(second.pid)
    project.write("gate", "")
    result(job)
    assert project.notes() == ["start process", "end"]
    wait_for(lambda: not job_processes(project))


def test_a_process_stays_warm_until_it_has_grown_or_is_idle(project, add):
    grow = "task(name='grow', isolate=True)(lambda: len(b'x' * 150_000_000))"
    project.write("web.py", APP + grow)
    server = gunicorn(project, IDLE_SECONDS="1.5", PSEUDOCRON_PROCESSES="1")
    assert not job_processes(project)
    pid = result(add("isolated_where"))["pid"]
    assert result(add("isolated_where"))["pid"] == pid
    result(add("grow"))
    assert result(add("isolated_where"))["pid"] != pid
    worker = int(server.request()[1])
    wait_for(lambda: not children(worker))
    assert sorted(processes(project)) == sorted([server.pid, worker])


def test_the_subprocess_of_a_job_that_is_cut_off_ends_before_the_next_attempt(project, add):
    convert = """
@task(name="convert", concurrency=1)
def convert():
    note(subprocess.run(["flock", "--nonblock", "lock", "true"]).returncode)
    if place() == "thread":
        subprocess.run(["flock", "lock", "sleep", "987"])
"""
    project.write("web.py", APP + convert)
    server = gunicorn(project)
    job = add("convert")
    wait_for(lambda: processes(project, "987"))
    server.send_signal(signal.SIGHUP)
    visiting(server, lambda: job.refresh().state == "done")
    assert project.notes() == ["0", "0"]
    assert not processes(project, "987")
