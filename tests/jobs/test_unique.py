"""A unique key has one job at a time."""

import pytest

from pseudocron import (
    Fail,
    NeedsReview,
    WrongState,
    add_task_to_queue,
    current_job,
    find_jobs,
    on,
    run_due,
    task,
)
from pseudocron.jobs import actions
from pseudocron.jobs.pruning import prune


@pytest.fixture
def check():
    @task(backoff=60)
    def check(outcome="ok"):
        if errors := {"error": OSError, "fail": Fail, "review": NeedsReview}.get(outcome):
            raise errors("because")
        return check.using(unique=current_job().unique).enqueue().duplicate

    return check.using(unique="10.0.0.1")


def test_a_second_enqueue_returns_the_first_job(cron, check):
    first, second = check.enqueue("error"), check.enqueue("other")
    assert (first.duplicate, second.duplicate) == (False, True)
    assert (second.id, second.args) == (first.id, {"outcome": "error"})
    assert not check.using(unique="10.0.0.2").enqueue().duplicate
    assert not add_task_to_queue("another_task", unique="10.0.0.1").duplicate


@pytest.mark.parametrize(
    ("outcome", "held"), [("error", True), ("review", True), ("fail", False), ("ok", False)]
)
def test_the_key_is_held_while_the_job_may_still_run(local_cron, check, outcome, held):
    job = check.enqueue(outcome)
    assert run_due() == 1
    assert job.refresh().result is (True if outcome == "ok" else None)
    assert check.enqueue().duplicate is held


def test_cancelling_or_deleting_frees_the_key(local_cron, check):
    check.enqueue().cancel()
    second = check.enqueue()
    second.delete()
    assert (second.duplicate, check.enqueue().duplicate) == (False, False)


def test_unique_for_keeps_the_key_after_success_and_past_pruning(local_cron, clock, check):
    job = check.using(unique_for=3600).enqueue()
    run_due()
    clock.advance(3599)
    assert sum(prune(local_cron.runtime, keep=0)) == 1
    again = check.enqueue()
    assert (again.duplicate, again.id, again.state, again.result) == (True, job.id, "done", True)
    clock.advance(1)
    assert not check.enqueue().duplicate


def test_a_key_can_be_kept_for_ever(cron, clock, check):
    job = check.using(unique_for="forever").enqueue()
    run_due()
    clock.advance(100 * 365 * 86400)
    assert sum(prune(cron.runtime)) == 1
    assert check.enqueue().id == job.id


def test_a_failed_job_cannot_be_retried_beside_the_keys_new_holder(local_cron, check):
    failed = check.enqueue("fail")
    run_due()
    newer = check.enqueue()
    with pytest.raises(WrongState, match=newer.id):
        failed.retry()
    assert find_jobs(unique="10.0.0.1") == [newer, failed]
    assert find_jobs(unique="10.0.0.1", state="failed") == [failed]
    newer.cancel()
    failed.retry()
    assert check.enqueue().id == failed.id


HOOK = "my_execute_task_work"


def test_a_pruned_holder_of_a_key_can_be_waited_for(local_cron):
    on(HOOK)(lambda args: "kept")
    add_task_to_queue("work", unique="key", unique_for="forever")
    run_due()
    assert sum(prune(local_cron.runtime, keep=0)) == 1
    holder = add_task_to_queue("work", unique="key")
    add_task_to_queue("work", after=holder)
    assert (holder.wait(0).result, run_due()) == ("kept", 1)


def test_one_write_retries_many_jobs_but_only_one_for_each_key(local_cron):
    jobs = [add_task_to_queue("work", unique=key).cancel() for key in "aab"]
    versions = {job.record.key: None for job in jobs}
    [refusal] = actions.apply_each(local_cron.runtime, actions.Request("retry"), versions).refusals
    assert isinstance(refusal, WrongState)
    assert [job.refresh().state for job in jobs] == ["waiting", "cancelled", "waiting"]
