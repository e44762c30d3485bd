"""What is stored as a job's log, and what pseudocron logs about its failures."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from flask import Flask

from pseudocron import (
    Fail,
    JobLogHandler,
    PseudoCron,
    Retry,
    current_job,
    task,
)
from pseudocron.jobs.attachments import KEPT_LOGS, MAX_LOG
from pseudocron.jobs.pruning import prune
from pseudocron.testing import Harness
from tests.support.spying import all_records

log = logging.getLogger("shop")


def test_the_log_is_kept_by_attempt_and_pruned_with_the_job(cron, jobs, declare, monkeypatch):
    monkeypatch.setattr(log, "propagate", False)  # pytest cannot report a lone surrogate
    monkeypatch.setattr(log, "handlers", [JobLogHandler()])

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
    monkeypatch.setattr(log, "handlers", [JobLogHandler()])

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


@pytest.fixture
def site(sqlite_address, clock):
    return PseudoCron(Flask("shop"), clock=clock, trigger="off", **sqlite_address.settings)


ERROR, WARNING = logging.ERROR, logging.WARNING


@pytest.mark.parametrize(
    ("options", "errors", "levels"),
    [
        ({"max_attempts": 5}, [OSError] * 5, [ERROR, WARNING, WARNING, WARNING, ERROR]),
        ({"max_attempts": 1}, [OSError], [ERROR]),
        ({}, [OSError, OSError], [ERROR, WARNING]),
        ({}, [OSError, OSError, Fail], [ERROR, WARNING, ERROR]),
        ({}, [Retry, OSError, OSError], [ERROR, WARNING]),
        ({"retry_on": OSError}, [OSError, OSError, ValueError], [ERROR, WARNING, ERROR]),
        ({"expires": 25}, [OSError] * 3, [ERROR, WARNING, ERROR]),
    ],
)
def test_only_the_first_and_last_failures_are_errors(site, caplog, options, errors, levels):
    left = list(errors)

    @task(backoff=10, **options)
    def work():
        if left:
            raise left.pop(0)

    work.enqueue()
    harness = Harness(site)
    harness.drain()
    while harness.advance(10):
        pass
    assert [record.levelno for record in caplog.records if "failed on attempt" in record.message] == levels


def test_the_jobs_own_log_keeps_every_level_and_goes_nowhere_else(flow, caplog):
    caplog.set_level(logging.DEBUG)

    async def program():
        own = current_job().log
        own.debug("row %d", 1)
        log.error("card 4242")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(own.info, "from a thread").result()

    lines = flow.run(program).logs
    assert [(one.level, one.message) for one in lines] == [("DEBUG", "row 1"), ("INFO", "from a thread")]
    assert "card 4242" in caplog.text and "row 1" not in caplog.text


def test_the_handler_has_its_own_level_filters_and_formatter(flow, monkeypatch):
    handler, root = JobLogHandler(logging.ERROR), logging.getLogger()
    handler.addFilter(lambda record: "card" not in record.getMessage())
    handler.setFormatter(logging.Formatter("shop says %(message)s"))
    monkeypatch.setattr(root, "handlers", [handler])

    async def program():
        log.warning("too low")
        log.error("card 4242")
        log.error("kept")
        raise OSError  # which pseudocron logs as an error

    assert [line.message for line in flow.run(program, max_attempts=1).logs] == ["shop says kept"]


def test_jobs_side_by_side_keep_their_own_lines(flow, monkeypatch):
    monkeypatch.setattr(log, "handlers", [JobLogHandler()])

    async def program():
        for _ in range(3):
            log.warning(current_job().id)
            await flow.step("pause", str)

    jobs = flow.declare(program).enqueue_many([{}] * 4)
    flow.cron.run_due()
    assert all([line.message for line in job.refresh().logs] == [job.id] * 3 for job in jobs)
