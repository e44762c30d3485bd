"""`fair_key`: the keys of one task take turns."""

import threading

import pytest

from pseudocron import Limit, Retry, current_job, find_jobs, pause, resume, task
from pseudocron.model import lanes
from pseudocron.site.registry import registry
from tests.support.spying import all_records, watch


def many(customer, count):
    return [{"customer": customer, "n": n} for n in range(count)]


@pytest.fixture
def part(declare, ran):
    @declare(fair_key="customer")
    def part(customer, n):
        ran.append(f"{customer}{n}")

    return part


def assert_turns(ran, counts):
    """No key gets two turns more than another that still has jobs, and each key's jobs are in order."""
    for key, count in counts.items():
        assert [one for one in ran if one[0] == key] == [f"{key}{n}" for n in range(count)]
    for place in range(len(ran)):
        served = {key: sum(one[0] == key for one in ran[:place]) for key in counts}
        waiting = [served[key] for key in counts if served[key] < counts[key]]
        assert max(served.values()) - min(waiting) <= 2, ran


@pytest.mark.parametrize("in_bulk", [False, True])
def test_keys_take_turns(jobs, cron, part, ran, in_bulk):
    counts = {"a": 12, "b": 3, "c": 6}
    for customer, count in counts.items():
        if in_bulk:
            part.enqueue_many(many(customer, count))
        else:
            for args in many(customer, count):
                part.enqueue(**args)
    jobs.drain()
    assert_turns(ran, counts)
    assert [one.key for one in all_records(cron) if "turn:" in one.key] == []


def test_priority_comes_before_turns(local_jobs, part, ran):
    part.enqueue_many(many("a", 2))
    part.using(priority=-1).enqueue_many(many("b", 3))
    local_jobs.drain()
    assert ran == ["b0", "b1", "b2", "a0", "a1"]


def test_a_key_that_is_alone_gets_every_thread(local_cron):
    threads = local_cron.runtime.settings.threads
    together = threading.Barrier(threads)
    part = task(name="part", fair_key="customer", max_attempts=1)(lambda customer, n: together.wait(30))
    jobs = part.enqueue_many(many("a", threads))
    local_cron.run_due()
    assert {job.refresh().state for job in jobs} == {"done"}


@pytest.mark.parametrize("backlog", ["one key", "many keys", "queued singly"])
def test_a_newcomer_is_next_at_a_cost_that_ignores_the_backlog(local_jobs, local_cron, ran, backlog):
    traffic, rows = watch(local_cron), []

    @task(fair_key="customer", concurrency=1)
    def part(customer, n):
        ran.append(customer)
        if len(ran) == 3:
            local_jobs.clock.advance(1)
            part.enqueue("new", 0)
            traffic.clear()
        if customer == "new":
            rows.append(traffic.rows)
            pause("part")

    if backlog == "queued singly":
        for args in many("a", 4000):
            part.enqueue(**args)
    else:
        part.enqueue_many({"customer": n if backlog == "many keys" else "a", "n": n} for n in range(3000))
    local_jobs.drain()
    assert ran.index("new") <= 4
    assert rows[0] < (3000 if backlog == "queued singly" else 100)


def test_turns_hold_under_a_shared_rate(local_jobs, ran):
    part = task(name="part", fair_key="customer", limits=[Limit("partner", rate=(2, 60))])(
        lambda customer, n: ran.append(f"{customer}{n}")
    )
    part.enqueue_many(many("a", 20))
    local_jobs.drain()
    part.enqueue_many(many("b", 3))
    for _ in range(3):
        local_jobs.advance(60)
    assert sorted(ran) == ["a0", "a1", "a2", "a3", "a4", "b0", "b1", "b2"]


def test_keys_that_queue_one_job_at_a_time_get_no_extra_turns(local_jobs, ran):
    @task(fair_key="customer", concurrency=1)
    def part(customer, n):
        ran.append(customer)
        local_jobs.clock.advance(1)
        if customer != "bulk" and n < 20:
            part.enqueue(customer, n + 1)

    part.enqueue_many(many("bulk", 20) + many("a", 1) + many("b", 1))
    local_jobs.drain()
    assert all(9 <= ran[:30].count(customer) <= 11 for customer in ("bulk", "a", "b"))


def test_children_take_turns(local_jobs, ran):
    part = task(name="part", fair_key="customer")(lambda customer, n: ran.append(f"{customer}{n}"))
    parent = task(name="parent", priority=-1)(
        lambda *, c, count: current_job().map("p", part, many(c, count))
    )
    parent.enqueue_many([{"c": "a", "count": 10}, {"c": "b", "count": 3}])
    local_jobs.drain(raise_errors=True)
    assert_turns(ran, {"a": 10, "b": 3})


def test_delays_retries_pauses_and_cancels_hold_in_a_line(local_jobs, ran):
    @task(fair_key="customer")
    def part(customer, n):
        if customer == "b" and not current_job().retries:
            raise Retry(after=30)
        ran.append(f"{customer}{n}")

    part.using(delay=60).enqueue_many(many("a", 2))
    part.enqueue_many(many("b", 2) + many("c", 2))[-1].cancel()
    pause("part")
    assert local_jobs.drain() == 0
    resume("part")
    local_jobs.drain()
    assert ran == ["c0"]
    local_jobs.advance(30)
    local_jobs.advance(30)
    assert ran == ["c0", "b0", "b1", "a0", "a1"]


def test_a_job_without_its_key_still_runs(local_jobs, caplog):
    part = task(name="part", fair_key=lambda args: args["order"]["customer"])(lambda order: None)
    job = part.enqueue({})
    local_jobs.drain()
    assert (job.refresh().state, "fair_key function raised KeyError" in caplog.text) == ("done", True)


def test_a_deploy_that_drops_the_option_strands_nothing(local_jobs, local_cron):
    task(name="part", fair_key="customer")(lambda customer, n: None).enqueue_many(many("a", 3) + many("b", 3))
    registry.handlers.clear()
    task(name="part")(lambda customer, n: None)
    assert local_jobs.drain() == 6
    assert (find_jobs(state="waiting"), local_cron.runtime.store.lanes(lanes.BLOCKED)) == ([], {})
