"""Jobs that hang or crash: in a process they cannot hurt the site, and in a thread they become visible."""

import os
import re
import signal

import pytest

from tests.isolation.sites import (
    APP,
    REPLACING_WORKERS,
    command,
    doctor,
    findings,
    gunicorn,
    lone_worker,
    outcomes,
    result,
    visiting,
    worker_of,
)
from tests.support.processes import job_processes, processes
from tests.support.waiting import wait_for
from tests.web.sites import fetch, serve, uwsgi


def test_a_limit_or_a_cancel_raises_and_then_kills_even_with_the_web_worker_gone(project, add):
    project.write("web.py", APP + "from pseudocron.isolation import job_process\njob_process.KILL_AFTER = 2")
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


def overdue(server):
    return server.output.count("is past its time limit, and goes on")


@pytest.mark.parametrize("kind", REPLACING_WORKERS)
def test_a_worker_retires_once_its_stand_ins_are_used_up_and_its_other_jobs_have_ended(
    project, queue, add, kind
):
    server = lone_worker(project, kind, PSEUDOCRON_THREADS="2")
    worker, payment = worker_of(server), add("wait_at_gate", max_attempts=1)
    wait_for(project.notes)
    hung = [add("hang", timeout=0.01, max_attempts=1) for _ in range(8)]
    wait_for(lambda: "8 jobs stuck in a thread" in findings(queue, "error"))
    assert result(add("where")).items() >= {"place": "thread", "pid": worker}.items()

    hung.append(add("hang", timeout=0.01, max_attempts=1))
    wait_for(lambda: "9 jobs stuck in a thread" in findings(queue, "error"))
    later = add("where")
    assert (worker_of(server), overdue(server)) == (worker, 9)
    assert "makes way" not in server.output

    project.write("gate", "")
    assert (result(payment), outcomes(payment)) == (worker, ["done"])
    visiting(server, lambda: later.refresh().state == "done")
    assert (later.result["place"], later.result["pid"] == worker) == ("thread", False)
    visiting(server, lambda: {job.refresh().state for job in hung} == {"failed"})
    assert all("time limit" in job.error for job in hung)
    assert project.notes() == ["start thread", *["socket"] * 9, "end"]
    assert server.output.count("makes way for a new one") == 1


def test_jobs_that_ignore_a_cancel_use_up_stand_ins_too(project, add):
    server = lone_worker(project, "gunicorn", PSEUDOCRON_THREADS="1")
    jobs = []
    for _ in range(5):
        jobs.append(add("hang"))
        wait_for(lambda: len(project.notes()) == len(jobs))
        assert "makes way" not in server.output
        jobs[-1].cancel()
    visiting(server, lambda: {job.refresh().state for job in jobs} == {"cancelled"})
    assert server.output.count("makes way for a new one") == 1
    assert project.notes() == ["socket"] * 5


def test_a_worker_that_nothing_would_replace_never_retires(project, queue, add):
    options = "--enable-threads --http-socket 127.0.0.1:{port}"  # and no master
    server = serve(project, uwsgi(options), environ={"PSEUDOCRON_THREADS": "1", "WATCH": "0.02"})
    fetch(server.address)
    jobs = [add("hang", timeout=0.01) for _ in range(5)]
    wait_for(lambda: "5 jobs stuck in a thread" in findings(queue, "error"))
    assert re.search(rf"error +(stuck +)?5 jobs stuck in a thread.*{jobs[0].id}", doctor(project))
    assert fetch(server.address) == (200, str(server.pid))
    assert "makes way" not in server.output


def test_a_job_that_crashes_its_web_worker_stays_in_threads_and_spends_attempts(project, add):
    server = gunicorn(project, "--preload")
    job = add("crash", "segfault")
    for deaths in range(2, 6):
        visiting(server, lambda deaths=deaths: len(outcomes(job)) == deaths)
        assert (job.refresh().state, job.attempts) == ("waiting", deaths - 1)
        job.run_now()
    visiting(server, lambda: job.refresh().state == "failed")
    assert (outcomes(job), project.notes()) == (["lost"] * 6, ["thread"] * 6)
    assert not job_processes(project)


@pytest.mark.parametrize(
    ("address", "way"), [("sqlite", "segfault"), ("postgres", "memory")], indirect=["address"]
)
def test_an_isolated_job_that_crashes_takes_only_its_own_process(project, add, way):
    server = gunicorn(project)
    job = add("isolated_crash", way)
    wait_for(lambda: outcomes(job))
    assert job.history[0].error == f"Its process died of {'SIGSEGV' if way == 'segfault' else 'SIGKILL'}"
    wait_for(lambda: job.refresh().attempts and not job_processes(project))
    assert set(project.notes()) == {"process"}
    assert server.output.count("Booting worker") == 1


def test_health_advises_isolation_for_a_task_that_computes_unless_it_has_declined(project, queue, add):
    compute = """
from pseudocron.runner import executors
executors.COMPUTING = 0.05

def compute():
    end = time.thread_time() + 0.1
    while time.thread_time() < end:
        pass

task(name="compute")(compute)
task(name="declined", isolate=False)(compute)
"""
    project.write("web.py", APP + compute)
    gunicorn(project, PSEUDOCRON_THREADS="1")
    result(add("declined"))
    result(add("compute"))
    advice = wait_for(lambda: "A job of compute computed for" in (found := findings(queue)) and found)
    assert "Give its task `isolate=True`." in advice
    assert "declined" not in advice
