"""Problems that a large store, or other problems, must not hide."""

import pytest

from pseudocron import Fail, PseudoCron, current_job, recurring, task
from pseudocron.monitor.health import check


def finding(cron, name):
    return next((one for one in check(cron.runtime).findings if one.check == name), None)


@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
def test_a_job_that_waits_for_one_that_ended_badly_is_seen(cron, ending):
    mended = []

    @task
    def fetch():
        if not mended:
            raise Fail("no")

    parent = fetch.enqueue()
    children = task(name="merge")(lambda: None).using(after=parent).enqueue_many([{}] * 3)
    assert finding(cron, "dependants") is None
    if ending == "is cancelled":
        parent.cancel()
    cron.run_due()
    children[0].cancel()
    found = finding(cron, "dependants")
    assert found.message.startswith("2 jobs (merge) cannot run")
    assert (found.level, found.page) == ("warning", f"job?id={parent.id}")
    mended.append(True)
    parent.retry()
    assert finding(cron, "dependants") is None


def test_a_job_that_runs_on_a_failure_is_not_stranded_by_it(local_cron):
    fetch = task(name="fetch")(lambda: None)
    parents = [fetch.enqueue().cancel(), fetch.using(delay=60).enqueue()]
    fetch.using(after=parents, run_if="ended").enqueue()
    local_cron.run_due()
    assert finding(local_cron, "dependants") is None


def test_later_failures_do_not_hide_such_a_job(local_cron, clock, monkeypatch):
    monkeypatch.setattr("pseudocron.monitor.backlog._SAMPLE", 3)
    fetch = task(name="fetch")(lambda: None)
    parent = fetch.enqueue().cancel()
    fetch.using(after=parent).enqueue()
    local_cron.run_due()
    clock.advance(1)
    for job in fetch.enqueue_many([{}] * 5):
        job.cancel()
    assert parent.id in finding(local_cron, "dependants").message


def test_other_errors_do_not_hide_a_failing_schedule(local_cron, clock):
    @recurring("daily", name="digest", backoff=3600)
    def digest():
        raise OSError("no route")

    @task(backoff=1)
    def flaky():
        if current_job().attempt == 1:
            raise OSError("once")

    local_cron.run_due()
    clock.advance(86_400)
    local_cron.run_due()
    flaky.enqueue_many([{}] * 201)
    for _ in range(2):
        clock.advance(2)
        local_cron.run_due()
    assert finding(local_cron, "retrying").message == "Being retried after an error: digest."


def test_a_schedule_with_no_handler_is_seen_before_it_is_due(sqlite_address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pseudocron.toml").write_text('[[schedules]]\nname = "sync"\nhook = "typo"\nwhen = "daily"')
    found = finding(PseudoCron(**sqlite_address.settings), "unhandled")
    assert (found.message, found.page) == ("There is no handler for the schedule sync.", "schedules?q=sync")


def test_a_resume_from_code_does_not_make_jobs_overdue(local_cron, clock):
    task(name="mail")(lambda: None).enqueue()
    local_cron.pause("mail")
    clock.advance(3600)
    local_cron.resume("mail")
    assert finding(local_cron, "overdue").level == "ok"
