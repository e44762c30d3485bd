"""A restart cannot hurt an isolated job, and never changes where a job runs."""

import json
import os
import signal

import pytest

from pseudocron.stores.transaction import transact
from tests.isolation.sites import (
    APP,
    REPLACING_WORKERS,
    TASKS,
    command,
    findings,
    gunicorn,
    lone_worker,
    outcomes,
    result,
    visiting,
    worker_of,
)
from tests.support.processes import children, job_processes, processes
from tests.support.waiting import wait_for
from tests.web.sites import fetch, serve


@pytest.mark.parametrize("kind", REPLACING_WORKERS)
def test_three_restarts_cut_a_job_off_for_free_and_the_fourth_spends_an_attempt(project, queue, add, kind):
    server = lone_worker(project, kind)
    jobs = [add("wait_at_gate"), add("wait_at_gate"), add("in_thread")]
    for restarts in range(4):
        visiting(server, lambda restarts=restarts: len(project.notes()) == 3 * (restarts + 1))
        assert [(outcomes(job), job.attempts) for job in jobs] == [(["interrupted"] * restarts, 1)] * 3
        assert server.output.count("3 times in a row") == (3 if restarts == 3 else 0)
        assert ("Shutdowns have cut off a job of wait_at_gate" in findings(queue, "error")) == (restarts == 3)
        os.kill(worker_of(server), signal.SIGHUP if kind == "uwsgi" else signal.SIGTERM)
    visiting(server, lambda: all(len(outcomes(job)) == 4 for job in jobs))
    project.write("gate", "")
    for job in jobs:
        assert (job.state, job.attempts, job.run_at > job.history[-1].ended_at) == ("waiting", 1, True)
        assert "Give its task isolate=True" in job.error
        job.run_now()
    jobs.append(add("wait_at_gate"))
    visiting(server, lambda: all(job.refresh().state == "done" for job in jobs))
    assert {job.result for job in jobs} == {worker_of(server)}
    assert set(project.notes()) == {"start thread", "end"}
    assert "cut off a job" not in findings(queue)
    assert not job_processes(project)


def test_jobs_that_0_2_0_moved_to_processes_run_where_their_tasks_say(project, queue, add):
    jobs = [add("isolated_where"), add("where")]

    def move(transaction):
        for job in jobs:
            record = transaction.get(job.record.key)
            body = json.dumps(json.loads(record.body) | {"isolated": True})
            transaction.put(record.key, record.lane + "isolated,", record.at, body)
            transaction.put(f"moved:{job.hook}", f"live|moved|{job.hook}", record.at + 86_400 * 10**6, "null")

    transact(queue.runtime.store, move)
    assert command(project, "run").wait(30) == 0
    assert [result(job)["place"] for job in jobs] == ["process", "thread"]


@pytest.mark.parametrize(("address", "reloads"), [("sqlite", 2), ("postgres", 1)], indirect=["address"])
def test_a_job_runs_once_through_reloads_and_a_kill_and_the_next_has_new_code(project, add, reloads):
    server = gunicorn(project, PSEUDOCRON_LOCK_TTL="2", PSEUDOCRON_PROCESSES="1")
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


GROWING = """
kept = []
task(name="load_model", isolate=True)(lambda: None if kept else kept.append(b"x" * 100_000_000))
task(name="leak", isolate=True)(lambda: kept.append(b"x" * 100_000_000) or os.getpid())
"""


def test_a_process_stays_warm_until_it_has_leaked_or_is_idle(project, add):
    project.write("web.py", APP + GROWING)
    server = gunicorn(project, IDLE_SECONDS="1.5", PSEUDOCRON_PROCESSES="1")
    assert not job_processes(project)
    pid = result(add("isolated_where"))["pid"]
    for _ in range(3):
        result(add("load_model"))
    assert result(add("isolated_where"))["pid"] == pid
    assert any(result(add("leak")) != pid for _ in range(7))
    worker = int(server.request()[1])
    wait_for(lambda: not children(worker))
    assert sorted(processes(project)) == sorted([server.pid, worker])
