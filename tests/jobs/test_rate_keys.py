"""A rate for each key."""

import random
from collections import Counter

import pytest

from pseudocron import InvalidInput, on
from pseudocron.jobs.pruning import prune
from tests.jobs.declaring import both_ways
from tests.support.spying import all_records, watch


@pytest.fixture
def starts():
    return []


@pytest.fixture
def sync_with(declare, starts, clock):
    def make(**options):
        @declare(**{"rate": (3, 60), "rate_key": "customer", **options})
        def sync(customer, shop=0):
            starts.append((customer, clock()))

        return sync

    return make


@pytest.mark.parametrize("bulk", [False, True])
@both_ways
def test_a_big_customer_takes_only_its_own_starts(local_cron, local_jobs, sync_with, starts, bulk):
    sync, many = sync_with(), [{"customer": "big"}] * 8 + [{"customer": "small"}] * 2
    if bulk:
        sync.enqueue_many(many)
    else:
        for kwargs in many:
            sync.enqueue(**kwargs)
    local_jobs.drain()
    assert Counter(who for who, _ in starts) == {"big": 3, "small": 2}
    assert [local_jobs.advance(span) for span in (59, 1, 60, 60)] == [0, 3, 2, 0]
    list(prune(local_cron.runtime))
    assert [one.key for one in all_records(local_cron) if one.key.startswith("limit:")] == []


@pytest.mark.parametrize(
    ("seed", "options"), [*enumerate([{}, {"concurrency": 1}, {"concurrency_key": "shop"}])]
)
def test_every_job_runs_and_no_window_is_overfull(local_cron, local_jobs, sync_with, starts, options, seed):
    sync, dice, queued = sync_with(**options), random.Random(seed), []
    for _ in range(15):
        many = [{"customer": dice.randrange(3), "shop": dice.randrange(2)} for _ in range(dice.randrange(8))]
        using = sync.using(priority=dice.randrange(2), delay=dice.choice([None, 45]), queue=dice.choice("ab"))
        queued += using.enqueue_many(many)
        if queued and (job := dice.choice(queued).refresh()).state == "waiting":
            job.cancel()
        local_jobs.advance(dice.choice([0, 5, 30]))
    for _ in range(40):
        if local_jobs.enqueued():
            local_jobs.advance(61)
    assert local_jobs.enqueued() == []
    for customer in range(3):
        times = [at for who, at in starts if who == customer]
        assert all(later - at >= 60 for at, later in zip(times, times[3:], strict=False))


def test_spent_keys_are_not_read(local_cron, local_jobs, sync_with):
    sync_with(rate=(1, 60)).enqueue_many({"customer": n // 2} for n in range(200))
    assert local_cron.run_due() == 100
    traffic = watch(local_cron)
    local_jobs.drain()
    assert traffic.rows < 30
    local_jobs.clock.advance(60)
    assert local_cron.run_due() == 100


def test_a_deploy_that_drops_the_rate_frees_its_jobs(local_jobs, sync_with, monkeypatch):
    sync_with().enqueue_many([{"customer": 1}] * 5)
    assert local_jobs.drain() == 3
    monkeypatch.setattr("pseudocron.site.registry.registry.handlers", {})
    on("my_execute_task_sync")(lambda args: None)
    assert local_jobs.drain() == 2


def test_a_missing_key_or_rate_is_an_error(local_cron, local_jobs):
    with pytest.raises(InvalidInput, match="needs a rate"):
        on("a", rate_key="customer")
    on("my_execute_task_a", rate=(1, 1), rate_key="customer")(print)
    job = local_cron.add_task_to_queue("a")
    local_jobs.drain()
    assert (job.refresh().state, "rate_key 'customer'" in job.error) == ("failed", True)
