"""Jobs and records that try to take the runner down with them, and history that grows."""

import sys

import pytest

from pseudocron import Fail, PseudoCron, on
from pseudocron.jobs.search import count_jobs
from pseudocron.model import lanes
from pseudocron.model.job import MAX_ERROR
from pseudocron.model.record import Record
from pseudocron.runner import dispatcher
from pseudocron.site import signals
from pseudocron.stores.transaction import transact
from tests.runner.parts import only_on, outcomes


def test_system_exit_is_a_failed_attempt_and_the_runner_lives(local_cron):
    on("my_execute_task_exit")(sys.exit)
    on("my_execute_task_fine")(lambda args: None)
    exits = local_cron.add_tasks_to_queue("exit", range(1, 11))
    fine = local_cron.add_task_to_queue("fine")
    assert local_cron.run_due() == 11
    assert {(*outcomes(job), job.state) for job in exits} == {("error", "waiting")}
    assert fine.refresh().state == "done"


def _loop():
    found = []
    found.append(found)
    return found


@pytest.mark.parametrize("make", [object, _loop, lambda: "x" * 20_000_000, lambda: {1j: 2}])
def test_a_result_that_cannot_be_stored_does_not_undo_a_success(local_cron, clock, make):
    on("my_execute_task_odd")(lambda args: make())
    job = local_cron.add_task_to_queue("odd")
    assert local_cron.run_due() == 1
    clock.advance(86_400)
    assert local_cron.run_due() == 0
    assert (job.refresh().state, job.result) == ("done", None)
    assert "result was not kept" in job.error


class Unprintable(Exception):
    def __str__(self):
        raise ValueError("no text")


def test_any_error_text_is_recorded_and_cut_short(cron, caplog):
    caplog.set_level("CRITICAL", "pseudocron")
    texts = ["x" * 5_000_000, "nul \0 and a lone \ud800", "🎉" * 100_000, "'; DROP TABLE x; -- %s {0} \\"]
    errors = [*map(ValueError, texts), Unprintable()]

    @on("my_execute_task_fail", max_attempts=1)
    def fail(index):
        raise errors[index]

    jobs = cron.add_tasks_to_queue("fail", range(len(errors)))
    assert cron.run_due() == len(errors)
    for job, error in zip(jobs, errors, strict=True):
        assert job.refresh().state == "failed"
        assert type(error).__name__ in job.error
        assert len(job.error) < 2100
        assert len(job.history[0].traceback) < MAX_ERROR + 100
    assert texts[3] in jobs[3].error


def damage(cron, key, lane=None):
    def change(transaction):
        record = transaction.get(key)
        transaction.put(key, lane or record.lane, record.at, '{"hook": 5}')

    transact(cron.runtime.store, change)


@pytest.mark.parametrize("lane", [None, lanes.RUNNING + "dead"])
def test_a_damaged_job_fails_and_stops_nothing_else(cron, lane):
    ran = []
    on("my_execute_task_note")(ran.append)
    jobs = cron.add_tasks_to_queue("note", range(3))
    damage(cron, jobs[0].record.key, lane)
    assert cron.run_due() == 2
    assert sorted(ran) == [1, 2]
    damaged = cron.get_job(jobs[0].id)
    assert (damaged.state, damaged.args) == ("failed", 0)
    assert "damaged" in damaged.error


def test_damaged_history_and_runner_records_go_away(local_cron, clock):
    on("my_execute_task_note")(lambda args: None)
    old = local_cron.add_task_to_queue("note")
    local_cron.run_due()
    damage(local_cron, old.record.key)
    transact(local_cron.runtime.store, lambda transaction: transaction.put("run:x:0", lanes.RUNNERS, 1, "[]"))
    clock.advance(8 * 86_400)
    local_cron.add_task_to_queue("note")
    assert local_cron.run_due() == 1
    assert local_cron.runtime.store.get([old.record.key, "run:x:0"]) == {}


def test_a_job_that_cannot_be_started_backs_off(local_cron, monkeypatch):
    on("my_execute_task_note")(lambda args: None)
    monkeypatch.setattr(dispatcher, "perform", lambda *_: 1 / 0)
    job = local_cron.add_task_to_queue("note")
    local_cron.run_due()
    assert (outcomes(job), job.state) == (["error"], "waiting")


def test_pruning_by_age_takes_expired_records_too(local_cron, clock):
    on("my_execute_task_note")(lambda args: None)
    store = local_cron.runtime.store
    local_cron.add_tasks_to_queue("note", range(1200))
    local_cron.run_due()
    store.write(
        [Record(f"x{n}", lanes.EXPIRING, local_cron.runtime.now() + 1, "{}") for n in range(5000)], (), (), 1
    )
    clock.advance(8 * 86_400)
    recent = local_cron.add_task_to_queue("note")
    local_cron.run_due()
    assert (local_cron.find_jobs(), store.get([f"x{n}" for n in range(5000)])) == ([recent], {})


@only_on("sqlite", "redis")
def test_history_stays_within_its_bound_and_failed_jobs_are_kept(address, caplog):
    caplog.set_level("CRITICAL", "pseudocron")
    cron, sizes = PseudoCron(history_count=1000, **address.settings), []

    @on("my_execute_task_note")
    def fail_some(number):
        if number % 1000 == 0:
            raise Fail("no")

    cron.add_tasks_to_queue("note", range(12_000))
    with signals.attempts_recorded.connected_to(
        lambda _, claims: sizes.append(count_jobs(cron.runtime, "done"))
    ):
        assert cron.run_due() == 12_000
    assert max(sizes) < 2000  # the bound, and the batches that are written between two steps of pruning
    assert 900 <= count_jobs(cron.runtime, "done") <= 1000
    assert count_jobs(cron.runtime, "failed") == 12
