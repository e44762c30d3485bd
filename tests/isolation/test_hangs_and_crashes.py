"""A job cannot hurt the site."""

import os
import re
import signal

import pytest

from tests.isolation.sites import APP, command, doctor, gunicorn, outcomes, result, visiting
from tests.support.processes import job_processes, processes
from tests.support.waiting import wait_for
from tests.web.sites import fetch, serve, uwsgi


def test_a_limit_or_a_cancel_raises_and_then_kills_even_with_the_web_worker_gone(project, add):
    server = gunicorn(project, PSEUDOCRON_PROCESSES="5")
    limited = [add("isolated_hang", way, timeout=2, max_attempts=1) for way in ("accept", "regex", "c")]
    cancelled = [add("isolated_hang", way) for way in ("regex", "stubborn")]
    wait_for(lambda: len(project.notes()) == 5)
    os.killpg(server.pid, signal.SIGKILL)
    for job in cancelled:
        job.cancel()
    wait_for(lambda: not processes(project))
    assert sorted(project.notes("finally")) == ["accept", "regex", "regex"]
    assert command(project, "run").wait(30) == 0
    assert [job.refresh().state for job in limited + cancelled] == ["failed"] * 3 + ["cancelled"] * 2
    assert all("time limit" in job.error for job in limited)


@pytest.mark.parametrize("address", ["redis"], indirect=True)
def test_a_job_that_keeps_the_gil_for_longer_than_its_lease_is_not_killed(project, add):
    search = """
@task(name="search", isolate=True, timeout=3.5, max_attempts=1)
def search():
    re.match("(a+)+$", "a" * 60 + "!")
"""
    project.write("web.py", APP + search)
    gunicorn(project, PSEUDOCRON_LOCK_TTL="2")
    job = add("search").wait(30)
    assert (job.state, job.error) == ("failed", "Passed its time limit of 3.5 s")


def test_hung_jobs_move_their_task_to_processes_and_other_tasks_go_on(project, add):
    server = gunicorn(project, PSEUDOCRON_THREADS="2")
    jobs = [add("hang", timeout=0.5, max_attempts=1) for _ in range(6)]
    wait_for(lambda: len(project.notes()) >= 2)
    assert result(add("where"))["place"] == "thread"
    wait_for(lambda: sum(job.refresh().state == "failed" for job in jobs) == 4)
    assert result(add("where"))["place"] == "thread"
    assert "The task hang runs in processes for a day, since one of its jobs overran" in server.output
    findings = doctor(project)
    assert "hang moved to processes for a day" in findings
    assert re.search(rf"error +(stuck +)?2 jobs stuck in a thread.*{jobs[0].id}", findings)
    assert "makes way" not in server.output  # it is the only worker


@pytest.mark.parametrize("kind", ["gunicorn", "uwsgi"])
def test_one_of_several_workers_retires_when_its_thread_is_stuck(project, add, kind):
    if kind == "gunicorn":
        server = gunicorn(project, "--workers", "2")
        job, ending = add("hang", timeout=0.3, max_attempts=1), "failed"
    else:
        options = "--master --processes 2 --enable-threads --http-socket 127.0.0.1:{port}"
        server = serve(project, uwsgi(options))
        fetch(server.address)
        job, ending = add("hang"), "cancelled"
        wait_for(project.notes)
        job.cancel()
    visiting(server, lambda: job.refresh().state == ending)
    assert "this web worker makes way for a new one" in server.output
    assert project.notes() == ["socket"]


@pytest.mark.parametrize(
    ("address", "way"), [("sqlite", "segfault"), ("postgres", "memory")], indirect=["address"]
)
def test_a_job_that_crashes_takes_two_web_workers_and_then_only_its_own_processes(project, add, way):
    server = gunicorn(project, PSEUDOCRON_LOCK_TTL="2")
    job = add("crash", way)
    visiting(server, lambda: len(outcomes(job)) == 2)
    job.run_now()
    wait_for(lambda: len(outcomes(job)) == 3)
    assert project.notes() == ["thread", "thread", "process"]
    assert server.output.count("Booting worker") == 3
    assert "runs in a process next, since it was running at two crashes" in server.output
    assert job.history[-1].error == f"Its process died of {'SIGSEGV' if way == 'segfault' else 'SIGKILL'}"
    wait_for(lambda: not job_processes(project))


def test_two_cut_off_jobs_move_their_task_unless_it_must_stay_in_a_thread(project, add):
    server = gunicorn(project)
    jobs = [add("wait_at_gate"), add("wait_at_gate"), add("in_thread")]
    wait_for(lambda: len(project.notes()) == 3)
    server.send_signal(signal.SIGHUP)
    visiting(server, lambda: len(project.notes()) == 6)
    assert sorted(project.notes()[3:]) == ["start process", "start process", "start thread"]
    project.write("gate", "")
    assert all(map(result, jobs))
    assert result(add("wait_at_gate")) in job_processes(project)
    assert result(add("in_thread")) == int(server.request()[1])


def test_health_advises_isolation_for_a_task_that_computes(project, add):
    compute = """
@task(name="compute")
def compute():
    end = time.thread_time() + 1.05
    while time.thread_time() < end:
        pass
"""
    project.write("web.py", APP + compute)
    gunicorn(project)
    result(add("compute"))
    findings = wait_for(lambda: "A job of compute computed for" in (found := doctor(project)) and found)
    assert "Give its task `isolate=True`." in findings
