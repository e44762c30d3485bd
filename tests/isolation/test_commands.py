"""Isolated jobs under `run`, `worker`, `run_due` and tests, and what a job finds in its process."""

import re
import signal

import pytest
from flask import Flask

from pseudocron import PseudoCron, task
from pseudocron.testing import Harness
from tests.isolation.sites import APP, command, gunicorn, outcomes, result
from tests.support.processes import job_processes, processes
from tests.support.waiting import wait_for

FEATURES = """
import logging, sentry_sdk
from flask import current_app
from pseudocron import job_finished

class Notes(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            note(event["contexts"]["job"]["job_id"], "sentry")

sentry_sdk.init("http://key@127.0.0.1/1", transport=Notes, auto_enabling_integrations=False)
app.logger.handlers = logging.getLogger("gunicorn.error").handlers
job_finished.connect(lambda _, job: note(f"{job.name} {place()}", "signals"), weak=False)

@task(name="report", isolate=True, backoff=0, concurrency=1)
def report():
    job = current_job()
    job.step("first", lambda: note("step"))
    job.progress(1, 2)
    print("printed by the job")
    app.logger.warning("logged by the job")
    if job.attempt == 1:
        raise OSError("once")
    return current_app.name

@task(name="nap", isolate=True, timeout=0.2, max_attempts=1)
async def nap():
    try:
        await asyncio.sleep(60)
    finally:
        note("async", "finally")
"""


def test_a_job_has_in_a_process_what_it_has_in_a_thread(project, add):
    project.write("web.py", APP + FEATURES)
    server = gunicorn(project, PYTHONUNBUFFERED="")
    job = add("report")
    assert result(job) == "web"
    assert (outcomes(job), job.progress[:2], project.notes()) == (["error", "done"], (1, 2), ["step"])
    assert wait_for(lambda: project.notes("signals")) == ["report process"]
    assert project.notes("sentry") == [job.id]
    assert server.output.count("printed by the job") == 2
    assert server.output.count("[WARNING] logged by the job") == 2
    assert add("nap").wait(30).state == "failed"
    assert project.notes("finally") == ["async"]


def test_run_waits_for_isolated_jobs_and_counts_and_logs_them(project, add):
    first = add("isolated_where")
    second = add("where", after=first)
    add("isolated_hang", timeout=0.1, max_attempts=1, after=second)
    run = command(project, "run", "--verbose", "--strict")
    assert run.wait(30) == 1
    assert "Ran 3 attempts: 2 done, 1 error." in run.output
    assert re.search(rf"^\d\S+ \S+ INFO Job {first.id} \(isolated_where\): done", run.output, re.MULTILINE)
    assert result(first)["place"] == "process"
    assert not processes(project)


def test_a_job_process_does_not_repeat_where_the_store_is(project, add):
    project.write("web.py", "import logging\nlogging.basicConfig(level='INFO')" + APP)
    job = add("isolated_where")
    run = command(project, "run")
    assert run.wait(30) == 0
    assert result(job)["place"] == "process"
    assert run.output.count("keeps its jobs in") == 1


def test_run_due_counts_a_crash_and_ends_although_an_isolated_schedule_is_always_due(project, add):
    ticking = "recurring(0.1, name='tick', isolate=True)(lambda: time.sleep(0.3))"
    project.write("web.py", APP + ticking)
    add("isolated_crash", "segfault", max_attempts=1)
    output = project.python("""
        import pseudocron, time, web
        attempts = pseudocron.run_due()
        time.sleep(0.1)
        attempts += pseudocron.run_due()
        web.note(attempts - len(pseudocron.find_jobs(state="done")), "count")
    """)
    assert project.notes("count") == ["1"], output
    assert project.notes() == ["process"]


def test_run_starts_no_isolated_job_after_its_time_and_waits_for_the_running_one(project, add):
    project.write("web.py", APP + "task(name='nap', isolate=True)(lambda: time.sleep(0.2))")
    jobs = [add("nap") for _ in range(40)]
    assert command(project, "run", "--max-time", "2s").wait(30) == 0
    states = {job.refresh().state for job in jobs}
    assert "waiting" in states and "running" not in states
    assert not processes(project)


def test_processes_share_a_concurrency_limit(project, add):
    single = """
@task(name="single", concurrency=1)
def single():
    note("start"), time.sleep(0.05), note("end")
"""
    project.write("web.py", APP + single)
    gated = [add("wait_at_gate") for _ in range(2)]
    command(project, "worker", "--processes", "2")
    wait_for(lambda: len(project.notes()) == 2)
    project.write("gate", "")
    assert len({result(job) for job in gated}) == 2
    for job in [add("single") for _ in range(4)]:
        result(job)
    assert project.notes()[4:] == ["start", "end"] * 4


def test_a_backlog_starts_its_processes_together(project, add):
    loading = "while place() == 'process' and not os.path.exists('gate'):\n    time.sleep(0.02)"
    project.write("web.py", APP + loading)
    jobs = [add("isolated_where") for _ in range(2)]
    gunicorn(project, PSEUDOCRON_PROCESSES="3")
    wait_for(lambda: len(job_processes(project)) == 4)
    project.write("gate", "")
    assert all(map(result, jobs))


@pytest.mark.parametrize(("address", "signals"), [("sqlite", 1), ("mysql", 2)], indirect=["address"])
def test_a_worker_runs_every_job_in_processes_and_hands_back_when_stopped(project, add, signals):
    grace = "0.2s" if signals == 1 else "10m"
    worker = command(project, "worker", "--processes", "1", "--max-jobs", "2", "--grace", grace)
    found = [result(job) for job in [add("where") for _ in range(3)]]
    assert {one["place"] for one in found} == {"process"}
    assert found[0]["pid"] == found[1]["pid"] != found[2]["pid"]
    job = add("hang", "accept")
    wait_for(project.notes)
    for _ in range(signals):
        worker.send_signal(signal.SIGTERM)
        wait_for(lambda: "Stopping" in worker.output)
    assert worker.wait(30) == 0
    assert (outcomes(job), job.state) == (["interrupted"], "waiting")
    assert not processes(project)


def test_an_isolated_job_outlives_the_grace_of_a_worker_with_threads(project, add):
    job = add("isolated_wait_at_gate")
    worker = command(project, "worker", "--grace", "0.2s")
    wait_for(project.notes)
    worker.terminate()
    assert worker.wait(30) == 0
    project.write("gate", "")
    result(job)
    assert outcomes(job) == ["done"]
    wait_for(lambda: not processes(project))


@pytest.mark.parametrize("testing", [True, False])
def test_under_testing_or_a_test_clock_an_isolated_job_runs_in_the_test(address, clock, testing):
    app, calls = Flask(__name__), []
    app.testing = testing
    cron = PseudoCron(app, **({} if testing else {"clock": clock, **address.settings}))
    job = task(name="job", isolate=True)(lambda: calls.append(1))
    job.enqueue()
    assert Harness(cron).drain() == 1
    job.enqueue()
    assert cron.run_due() == 1
    assert calls == [1, 1]
