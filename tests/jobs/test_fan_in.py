"""A job that runs when its parents have ended or failed."""

import random
from contextlib import suppress

import pytest

from pseudocron import Fail, InvalidInput, JobNotFound, WrongState, current_job, job_cancelled, task
from pseudocron.jobs import dependencies
from pseudocron.jobs.pruning import prune
from tests.support.spying import all_records, watch

DAY = 86_400


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def part(declare, broken):
    @declare()
    def part(n):
        if n in broken:
            raise Fail(f"part {n}")
        return "x" * 300 if n == "long" else n

    return part


@pytest.fixture
def gather(declare):
    @declare()
    def gather():
        return [[parent.state, parent.result] for parent in current_job().parents]

    return gather


def states(*jobs):
    return [job.refresh().state for job in jobs]


def callbacks(gather, parts):
    return [gather.using(after=parts, run_if=run_if).enqueue() for run_if in ("done", "failed", "ended")]


def test_each_condition_after_success_failure_and_a_retry(local_jobs, part, gather, broken):
    good = part.enqueue_many([{"n": 1}, {"n": 2}])
    merge, undo, report = callbacks(gather, good[::-1])
    after_undo = gather.using(after=undo).enqueue()
    local_jobs.drain()
    assert states(merge, undo, report, after_undo) == ["done", "cancelled", "done", "cancelled"]
    assert merge.result == report.result == [["done", 2], ["done", 1]]
    assert "none of the jobs" in undo.error

    broken.add(4)
    mixed = part.enqueue_many([{"n": 3}, {"n": 4}])
    merge, undo, report = callbacks(gather, mixed)
    local_jobs.drain()
    assert states(merge, undo, report) == ["waiting", "done", "done"]
    assert undo.result == [["done", 3], ["failed", None]]
    assert (merge.progress[:2], merge.blocked_by) == ((1, 2), [mixed[1]])

    broken.clear()
    mixed[1].retry()
    assert local_jobs.drain() == 2
    assert merge.refresh().result == [["done", 3], ["done", 4]]


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize(("action", "merged"), [("cancel", "waiting"), ("delete", "cancelled")])
def test_a_parent_that_a_person_ends(local_jobs, part, gather, action, merged, linked):
    parent = part.using(delay=60).enqueue(1)
    merge, undo, report = callbacks(gather, parent)
    if linked:
        local_jobs.drain()
    getattr(parent, action)()
    local_jobs.drain()
    assert states(merge, undo, report) == [merged, "done", "done"]


def test_parents_that_ended_before_the_enqueue_and_no_parents(local_jobs, part, gather, broken):
    broken.add(2)
    good, bad = part.enqueue(1), part.enqueue(2)
    local_jobs.drain()
    found = [callbacks(gather, parents) for parents in (good, [good, bad], [])]
    local_jobs.drain()
    assert [states(*three) for three in found] == [
        ["done", "cancelled", "done"],
        ["waiting", "done", "done"],
        ["done", "cancelled", "done"],
    ]


def test_a_job_queued_after_one_that_can_never_run_is_cancelled(local_jobs, part, gather):
    undo = gather.using(after=part.enqueue(1), run_if="failed").enqueue()
    local_jobs.drain()
    late = gather.using(after=undo).enqueue()
    local_jobs.drain()
    assert states(late) == ["cancelled"]
    assert undo.id in late.error


def test_a_job_hears_of_a_parent_that_is_cancelled_as_both_are_linked(jobs, part, gather):
    done = part.enqueue(1)
    jobs.drain()
    undo = gather.using(after=done, run_if="failed").enqueue()
    report = gather.using(after=undo, run_if="ended").enqueue()
    jobs.drain()
    assert report.refresh().result == [["cancelled", None]]


def test_a_retried_parent_is_waited_for_again(local_jobs, part, gather, broken, monkeypatch):
    monkeypatch.setattr(dependencies, "_CHUNK", 2)
    broken.add(1)
    flaky, slow = part.enqueue(1), part.using(delay=60).enqueue(2)
    undos = gather.using(after=[flaky, slow], run_if="failed").enqueue_many([{}] * 12)
    local_jobs.drain()
    broken.clear()
    flaky.retry()  # it succeeds before all the dependants have heard of this
    local_jobs.drain()
    local_jobs.advance(60)
    assert set(states(*undos)) == {"cancelled"}


def test_a_callback_for_a_failure_cannot_be_retried_after_a_success(local_jobs, part, gather):
    undo = gather.using(after=part.enqueue(1), run_if="failed").enqueue()
    local_jobs.drain()
    with pytest.raises(WrongState, match="none of the jobs"):
        undo.retry()


def test_expiry_and_rejection_are_ends(local_jobs, part, gather):
    expiring = part.using(delay=10, expires=1).enqueue(1)
    undo = gather.using(after=expiring, run_if="failed").enqueue()
    local_jobs.advance(60)
    assert undo.refresh().result == [["failed", None]]


def test_parents_outlive_pruning_and_then_nothing_is_left(cron, jobs, part, gather):
    parts = [part.enqueue("long"), part.using(delay=90 * DAY).enqueue(2)]
    merge = gather.using(after=parts).enqueue()
    jobs.drain()
    jobs.clock.advance(60 * DAY)
    list(prune(cron.runtime, keep=0))
    jobs.advance(30 * DAY)
    assert merge.refresh().result == [["done", "x" * 300], ["done", 2]]
    for _ in range(2):
        list(prune(cron.runtime, keep=0))
    assert [one.key for one in all_records(cron) if "job:" in one.key or "value:" in one.key] == []


def test_a_parent_that_unique_for_returned_is_among_the_parents(local_jobs, part, gather):
    once = part.using(unique="a", unique_for=DAY)
    once.enqueue(1)
    local_jobs.drain()
    merge = gather.using(after=[once.enqueue(1), part.enqueue(2)]).enqueue()
    local_jobs.drain()
    assert merge.refresh().result == [["done", 1], ["done", 2]]


def test_progress_reads_no_parent_and_parents_come_in_pages(local_cron, local_jobs, part, gather):
    parts = [*part.enqueue_many({"n": n} for n in range(600)), part.using(delay=60).enqueue(600)]
    merge = gather.using(after=parts).enqueue()
    local_cron.run_due()
    traffic = watch(local_cron)
    assert merge.refresh().progress[:2] == (600, 601)
    assert traffic.rows == 1
    assert list(merge.parents) == parts
    assert len(traffic.calls) == 4
    assert (merge.parents[-1], merge.parents[1:3], len(merge.parents)) == (parts[-1], parts[1:3], 601)


@pytest.mark.parametrize("seed", range(8))
def test_a_job_waits_for_exactly_its_unresolved_parents(local_cron, local_jobs, declare, monkeypatch, seed):
    monkeypatch.setattr(dependencies, "_CHUNK", 2 + seed % 2 * 500)
    dice, queued = random.Random(seed), []

    @declare()
    def node():
        if dice.random() < 0.3:
            raise Fail

    for _ in range(60):
        action = dice.choice(["enqueue"] * 5 + ["retry"] * 3 + ["cancel", "delete", "drain", "drain"])
        with suppress(WrongState, JobNotFound):
            if action == "drain":
                local_jobs.advance(dice.choice([0, 60]))
            elif action == "enqueue" or not queued:
                after = dice.sample(queued[-5:], min(len(queued), dice.randrange(4)))
                run_if, delay = dice.choice(["done", "failed", "ended"]), dice.choice([0, 60])
                queued += node.using(after=after, run_if=run_if, delay=delay).enqueue_many([{}] * 2)
            else:
                getattr(dice.choice(queued[-8:]), action)()
        if action == "drain":
            for job in local_jobs.enqueued():
                assert job.data.blockers == len(job.blocked_by)
                assert job.blocked_by or job.run_at > local_jobs.clock.now


def test_job_cancelled_is_sent_whoever_cancels(local_jobs, part, gather):
    heard = []
    with job_cancelled.connected_to(lambda _, job: heard.append((job.id, job.state))):
        by_hand = part.using(delay=60).enqueue(1).cancel()
        by_runner = gather.using(after=part.enqueue(2), run_if="failed").enqueue()
        local_jobs.drain()
    assert heard == [(by_hand.id, "cancelled"), (by_runner.id, "cancelled")]


@pytest.mark.parametrize("options", [{"run_if": "failed"}, {"run_if": "error", "after": []}])
def test_a_bad_run_if_is_refused(local_cron, options):
    with pytest.raises(InvalidInput, match="run_if"):
        task(name="a")(lambda: None).using(**options).enqueue()
