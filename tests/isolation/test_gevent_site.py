"""An app that patches with gevent as it loads is not patched in a job process, which needs real threads."""

import pytest

from tests.isolation.sites import APP, findings, gunicorn, outcomes, result

TASKS = """
import gevent

@task(name="patched", isolate=True)
def patched():
    return [place(), monkey.is_module_patched("threading"), gevent.spawn(lambda: "spawned").get()]

@task(name="compute", isolate=True, timeout=3.5, max_attempts=1)
def compute():
    try:
        while True:
            pass
    finally:
        note(place())
"""


@pytest.fixture
def site(project):
    project.write("web.py", "from gevent import monkey; monkey.patch_all()\n" + APP + TASKS)
    return gunicorn(project, "--worker-class", "gevent", PSEUDOCRON_LOCK_TTL="2")


def test_a_job_runs_unpatched_and_may_still_use_greenlets(site, add):
    assert result(add("patched")) == ["process", False, "spawned"]


@pytest.mark.parametrize("address", ["redis"], indirect=True)  # where a lease ends by time alone
def test_a_job_that_computes_keeps_its_lease_and_is_stopped_at_its_limit(site, project, add):
    job = add("compute").wait(30)
    assert (job.error, len(outcomes(job))) == ("Passed its time limit of 3.5 s", 1)
    assert project.notes() == ["process"]


def test_a_process_whose_threads_get_patched_anyway_takes_no_job(project, queue, add):
    project.write("web.py", "from gevent import monkey; monkey.patch_thread()\n" + APP)
    gunicorn(project, "--worker-class", "gevent")
    assert result(add("isolated_where"))["place"] == "thread"
    assert "patches threads" in findings(queue)
