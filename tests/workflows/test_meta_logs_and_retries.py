import logging

import pytest
from flask import Flask, g

from pseudocron import InvalidInput, PseudoCron, Retry, add_filter, around_job, current_job, task
from pseudocron.jobs.attachments import KEPT_LOGS, MAX_LOG
from pseudocron.jobs.pruning import prune
from tests.support.spying import all_records

log = logging.getLogger("shop")


def test_meta_goes_from_the_request_to_the_code_around_the_job(address, declare):
    app, seen = Flask("shop"), []
    cron = PseudoCron(app, **address.settings)
    add_filter("job_meta", lambda meta: {**meta, "request_id": g.request_id})

    @around_job
    def as_tenant(job):
        g.tenant = job.meta["tenant"]
        try:
            yield
        except OSError:
            seen.append("failed")
            raise

    @around_job
    def inner(job):
        seen.append(g.tenant)
        yield

    @declare(max_attempts=1)
    def resize():
        seen.append(current_job().meta)
        raise OSError

    with app.app_context():
        g.request_id = "r1"
        job = resize.using(meta={"tenant": 7}).enqueue()
    cron.run_due()
    assert seen == [7, {"tenant": 7, "request_id": "r1"}, "failed"]
    assert job.refresh().state == "failed"


@pytest.mark.parametrize("meta", [[1], {"a": object()}, {"a": "é" * 4001}])
def test_bad_meta_is_refused_from_the_caller_and_from_a_filter(local_cron, meta):
    idle = task(name="idle")(lambda: None)
    with pytest.raises(InvalidInput, match="meta"):
        idle.using(meta=meta).enqueue()
    add_filter("job_meta", lambda _: meta)
    with pytest.raises(InvalidInput, match="meta"):
        idle.enqueue()
    assert local_cron.find_jobs() == []


def test_around_job_needs_a_generator():
    with pytest.raises(InvalidInput, match="yield"):
        around_job(lambda job: None)


def test_the_log_is_kept_by_attempt_and_pruned_with_the_job(cron, jobs, declare, monkeypatch):
    monkeypatch.setattr(log, "propagate", False)  # pytest cannot report a lone surrogate
    monkeypatch.setattr(log, "handlers", [logging.NullHandler()])

    @declare(backoff=0)
    def noisy():
        log.warning("try %d \0\ud800", current_job().attempt)
        log.debug("below the logger's level")
        if current_job().attempt == 1:
            try:
                raise OSError("disk")
            except OSError:
                log.exception("caught")
                raise

    job = noisy.enqueue()
    jobs.drain()
    log.warning("outside")
    lines = job.refresh().logs
    assert [(one.attempt, one.level, one.logger, one.message[:5]) for one in lines] == [
        (1, "WARNING", "shop", "try 1"),
        (1, "ERROR", "shop", "caugh"),
        (2, "WARNING", "shop", "try 2"),
    ]
    assert lines[1].message.endswith("OSError: disk")
    list(prune(cron.runtime, keep=0))
    assert [one.key for one in all_records(cron) if job.id in one.key] == []


def test_the_log_is_bounded_and_keeps_both_ends(local_cron, local_jobs, monkeypatch):
    monkeypatch.setattr(log, "propagate", False)
    monkeypatch.setattr(log, "handlers", [logging.NullHandler()])

    @task
    def chatty():
        if current_job().retries < KEPT_LOGS + 5:
            log.warning("again")
            raise Retry(after=0)
        for n in range(2000):
            log.warning("line %d", n)

    job = chatty.enqueue()
    local_jobs.drain()
    messages = [line.message for line in job.refresh().logs][KEPT_LOGS - 1 :]
    assert (messages[0], messages[-1]) == ("line 0", "line 1999")
    assert sum("lines cut" in one for one in messages) == 1
    assert sum(map(len, messages)) < MAX_LOG
    assert sum(one.key.startswith("log:") for one in all_records(local_cron)) == KEPT_LOGS


def test_a_job_that_logs_nothing_stores_no_log(local_cron, local_jobs):
    job = task(name="quiet")(lambda: None).enqueue()
    local_jobs.drain()
    assert job.refresh().logs == []
    assert [one.key for one in all_records(local_cron) if job.id in one.key] == [job.record.key]


def test_retry_with_a_limit_runs_as_often_as_celerys(local_jobs, declare):
    seen = []

    @declare()
    def poll():
        seen.append(current_job().retries)
        raise Retry("not ready", after=0, limit=5)

    job = poll.enqueue()
    local_jobs.drain()
    assert seen == [0, 1, 2, 3, 4, 5]
    assert (job.refresh().state, job.error) == ("failed", "Reached its limit of 5 retries: not ready")
    job.retry()
    assert local_jobs.drain() == 6
    with pytest.raises(InvalidInput, match="limit"):
        Retry(limit=-1)
