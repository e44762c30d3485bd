"""A job asks a person, and an approval answers one question."""

import asyncio

import pytest

from pseudocron import (
    Fail,
    NeedsReview,
    WrongState,
    current_job,
    run_due,
    task,
)


@pytest.fixture
def parked(local_cron):
    @task(max_attempts=1)
    def refund():
        job = current_job()
        asked_on = job.step("look up", lambda: job.approval)
        if job.approval is None:
            raise NeedsReview("Amount: over the limit")
        return [asked_on, job.approval]

    job = refund.enqueue()
    run_due()
    return job.wait(1)


@pytest.mark.parametrize(("given", "seen"), [((), True), (({"limit": 5},), {"limit": 5}), ((False,), False)])
def test_an_approved_job_resumes_with_the_approval(parked, given, seen):
    assert (parked.state, parked.error, parked.attempts, run_due()) == (
        "review",
        "Amount: over the limit",
        0,
        0,
    )
    parked.approve(*given)
    assert (run_due(), parked.refresh().result) == (1, [None, seen])


def test_a_rejected_job_ends_and_cannot_be_approved(parked):
    assert (parked.reject("fraud").state, parked.error) == ("cancelled", "Rejected: fraud")
    for change in (parked.approve, parked.reject):
        with pytest.raises(WrongState, match="cancelled, not review"):
            change()
    assert (run_due(), parked.refresh().error) == (0, "Rejected: fraud")


def test_deleting_a_job_leaves_nothing_of_it(local_cron, parked, clock):
    parked.delete()
    clock.advance(86_400)  # an open transaction may name it in after=, so its id is remembered that long
    local_cron.run_due()
    store = local_cron.runtime.store
    records = store.scan(list(store.lanes("")), 1000)
    assert [record for record in records if parked.id in record.key + record.lane + record.body] == []


@pytest.fixture
def seen():
    """The approval that each attempt found."""
    return []


@pytest.fixture
def refund(seen):
    @task(backoff=0)
    def refund():
        seen.append(approval := current_job().approval)
        if approval == "flaky" and seen.count("flaky") == 1:
            raise OSError
        if approval in (None, "ask again"):
            raise NeedsReview("Over the limit")

    return refund


@pytest.mark.parametrize("end", ["cancel", "reject"])
def test_a_second_question_needs_a_second_answer(local_cron, refund, seen, end):
    job = refund.enqueue()
    local_cron.run_due()
    job.approve("ask again")
    local_cron.run_due()
    getattr(job, end)().retry()
    local_cron.run_due()
    assert (seen, job.refresh().state) == ([None, "ask again", None], "review")


def test_cancelling_an_approved_job_takes_the_approval_back(local_cron, refund, seen):
    job = refund.enqueue()
    local_cron.run_due()
    job.approve("yes").cancel().retry()
    local_cron.run_due()
    assert (seen, job.refresh().state) == ([None, None], "review")


def test_an_approval_lasts_through_retries(local_cron, refund, seen):
    job = refund.enqueue()
    local_cron.run_due()
    job.approve("flaky")
    local_cron.run_due()
    assert (seen, job.refresh().state) == ([None, "flaky", "flaky"], "done")


def test_a_question_after_a_long_history_gets_its_answer(local_cron):
    @task(backoff=0, max_attempts="forever")
    def stubborn():
        job = current_job()
        if job.attempt <= 100:  # as many as the history keeps
            raise OSError
        if job.approval is None:
            raise NeedsReview("Go on?")
        return job.approval

    job = stubborn.enqueue()
    local_cron.run_due()
    job.approve("yes")
    local_cron.run_due()
    assert job.refresh().result == "yes"


@pytest.mark.parametrize(
    ("error", "state"), [(Fail, "failed"), (NeedsReview, "review"), (OSError, "waiting")]
)
def test_a_job_can_steer_itself_from_inside_a_task_group(local_cron, error, state):
    async def part():
        raise error("why")

    @task
    async def work():
        async with asyncio.TaskGroup() as group:
            group.create_task(part())

    job = work.enqueue()
    run_due()
    assert job.refresh().state == state


def test_a_rejection_withdraws_an_earlier_approval(local_cron):
    seen = []

    @task
    def work():
        seen.append(current_job().approval)
        raise NeedsReview

    job = work.enqueue()
    for act in job.approve, lambda: job.reject().retry():
        run_due()
        act()
    run_due()
    assert seen == [None, True, None]
