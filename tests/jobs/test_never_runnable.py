"""A job that can never run holds nothing, and is seen."""

import threading

import pytest

from pseudocron import Fail, task
from tests.support.background import draining
from tests.support.spying import damage
from tests.support.waiting import wait_for


@pytest.fixture
def ran():
    return []


@pytest.fixture
def work(ran):
    @task
    def work(label):
        if label == "fail":
            raise Fail("no")
        ran.append(label)

    return work


def states(*jobs):
    return [job.refresh().state for job in jobs]


def test_an_expired_job_does_not_swallow_the_next_enqueue(local_cron, clock, work, ran):
    old = work.using(unique="k", expires=60).enqueue("old")
    clock.advance(60)
    new = work.using(unique="k").enqueue("new")
    local_cron.pause("work")
    local_cron.run_due()
    assert states(old) == ["failed"]
    assert work.using(unique="k").enqueue("third") == new  # the old one's end left the key alone
    local_cron.resume("work")
    local_cron.run_due()
    assert ran == ["new"]


def test_expiry_ends_jobs_wherever_they_wait(cron, clock, work, ran):
    @task(rate=(1, 3600))
    def rated(): ...

    rated.enqueue()
    parent = work.enqueue("fail")
    cron.run_due()
    cron.pause(queue="paused")
    jobs = [
        work.using(expires=60, unique="paused", queue="paused").enqueue("paused"),
        work.using(expires=60, unique="held", after=parent).enqueue("held"),
        work.using(expires=60, queue="unserved").enqueue("unserved"),
        rated.using(expires=60).enqueue(),
        cron.add_task_to_queue("unknown", expires=60),
    ]
    clock.advance(59)
    cron.run_due(queues=["default", "paused"])
    assert states(*jobs) == ["waiting"] * 5
    clock.advance(1)
    cron.run_due(queues=["default", "paused"])
    assert states(*jobs) == ["failed"] * 5
    assert {job.history[-1].outcome for job in jobs} == {"expired"}
    assert not any(work.using(unique=key).enqueue(key).duplicate for key in ("paused", "held"))
    assert ran == []


def test_expiry_ends_a_job_behind_a_full_concurrency_key(local_cron, clock):
    release = threading.Event()

    @task(concurrency_key="account")
    def sync(account):
        release.wait(30)

    first = sync.enqueue("a")
    expiring, last = sync.using(expires=5).enqueue("a"), sync.enqueue("a")
    with draining(local_cron, release):
        wait_for(lambda: first.refresh().started_at and states(expiring) == ["waiting"])
        clock.advance(5)
        assert expiring.wait(30).state == "failed"
    assert states(first, last) == ["done", "done"]


def test_an_expired_dependant_that_is_retried_still_waits_for_its_parent(local_cron, clock, work, ran):
    parent = work.using(delay=100).enqueue("parent")
    child = work.using(after=parent, expires=10).enqueue("child")
    clock.advance(10)
    local_cron.run_due()
    child.retry()
    local_cron.run_due()
    clock.advance(90)
    local_cron.run_due()
    assert ran == ["parent", "child"]


def chain(work, length):
    jobs = [work.using(delay=60).enqueue("0")]
    for number in range(1, length):
        jobs.append(work.using(after=jobs[-1], unique=number).enqueue(str(number)))
    return jobs


@pytest.mark.parametrize("runner_looked", [True, False])
def test_deleting_the_head_of_a_chain_ends_every_link(local_cron, work, runner_looked):
    head, *rest = chain(work, 4)
    if runner_looked:
        local_cron.run_due()
    head.delete()
    assert states(*rest) == ["cancelled"] * 3
    assert all("waited for" in job.error for job in rest)
    assert not any(work.using(unique=number).enqueue("new").duplicate for number in (1, 2, 3))


def test_a_chain_that_is_retried_after_a_deletion_keeps_its_order(local_cron, work, ran):
    head, *rest = chain(work, 4)
    head.delete()
    for job in reversed(rest):
        job.retry()
    local_cron.run_due()
    assert ran == ["1", "2", "3"]


def test_a_deletion_reaches_past_a_link_that_was_cancelled_by_hand(local_cron, work):
    _, second, third = chain(work, 3)
    second.cancel()
    local_cron.run_due()
    assert third.refresh().blocked_by == [second]  # a person may still retry the second
    second.delete()
    assert states(third) == ["cancelled"]


def test_a_deletion_reaches_every_job_of_a_wide_fan_out(local_cron, work):
    head, second = chain(work, 2)
    parts = work.using(after=second).enqueue_many([{"label": "part"}] * 600)
    work.using(after=parts[-1]).enqueue("last")
    head.delete()
    assert local_cron.find_jobs(state="waiting") == []


@pytest.mark.parametrize("runner_looked", [True, False])
def test_an_unreadable_dependant_stops_nothing_else(cron, clock, work, ran, runner_looked):
    parent = work.using(delay=60).enqueue("parent")
    broken, _ = [work.using(after=parent, unique=label).enqueue(label) for label in ("broken", "sibling")]
    if runner_looked:
        cron.run_due()
    damage(broken)
    clock.advance(60)
    cron.run_due()
    assert ran == ["parent", "sibling"]
    assert (broken.refresh().state, broken.name, broken.args) == ("failed", "(damaged)", {"label": "broken"})
    assert not work.using(unique="broken").enqueue("new").duplicate


def test_an_unreadable_parent_fails_and_can_be_deleted(local_cron, work):
    parent, child = chain(work, 2)
    local_cron.run_due()
    damage(parent)
    parent.delete()
    assert states(child) == ["cancelled"]


@pytest.fixture
def keyed(ran):
    @task(concurrency_key="account")
    def keyed(account, label):
        ran.append(label)

    return keyed


def batch(*labels):
    return [{"account": "a", "label": label} for label in labels]


@pytest.mark.parametrize("end", ["cancel", "delete"])
def test_the_end_of_a_keys_first_job_lets_the_others_run(local_cron, keyed, ran, end):
    first, *_ = keyed.enqueue_many(batch(1, 2, 3))
    getattr(first, end)()
    local_cron.run_due()
    assert ran == [2, 3]


@pytest.mark.parametrize("which", [0, 1])
def test_an_unreadable_job_does_not_strand_others_of_its_key(local_cron, keyed, ran, which):
    damage(keyed.enqueue_many(batch(0, 1, 2))[which])
    local_cron.run_due()
    assert ran == [1 - which, 2]


def test_jobs_for_later_do_not_take_the_turn_of_a_keys_due_jobs(local_cron, keyed, ran):
    later = keyed.using(delay=3600, priority=-1).enqueue_many(batch(*["later"] * 6))
    later[0].run_now()
    for label in range(3):
        keyed.enqueue("a", label)
    local_cron.run_due()
    assert ran == ["later", 0, 1, 2]
