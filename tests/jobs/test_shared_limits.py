"""`Limit`: shared by tasks, taken all or none, with costs and holds."""

import random
import threading
from collections import Counter
from decimal import Decimal

import pytest

from pseudocron import (
    InvalidInput,
    Limit,
    PseudoCron,
    Retry,
    current_job,
    find_jobs,
    pause,
    resume,
    run_due,
    task,
)
from pseudocron.jobs.pruning import prune
from pseudocron.model import lanes
from pseudocron.site.registry import registry
from pseudocron.testing import Harness
from tests.support.background import draining
from tests.support.spying import all_records, watch
from tests.support.waiting import wait_for


def run_all(jobs, step, at_most=500):
    jobs.drain()
    for _ in range(at_most):
        if not find_jobs(state="waiting", limit=1):
            return
        jobs.advance(step)
    raise AssertionError("Jobs are still waiting")


def busiest_window(starts, span):
    """The highest cost in any window. `starts` are pairs of a time and a cost."""
    return max(sum(cost for at, cost in starts if first <= at < first + span) for first, _ in starts)


def test_tasks_share_a_rate(jobs, clock, declare, ran):
    partner = Limit("partner", rate=(4, 60))

    @declare(limits=[partner])
    def first(n):
        ran.append((clock(), 1))

    @declare(limits=[partner])
    def second(n):
        ran.append((clock(), 1))

    for one in first, second:
        one.enqueue_many({"n": n} for n in range(5))
    assert [jobs.drain(), jobs.advance(59), jobs.advance(1), jobs.advance(60)] == [4, 0, 4, 2]
    assert busiest_window(ran, 60) == 4


def test_tasks_share_a_concurrency_and_block_no_other(cron, ran):
    release, partner = threading.Event(), Limit("partner", concurrency=2)

    def call(n):
        ran.append(n)
        release.wait(30)

    for name in "first", "second":
        task(name=name, limits=[partner])(call).enqueue_many({"n": n} for n in range(5))
    others = task(name="other", priority=5)(lambda n: n).enqueue_many({"n": n} for n in range(5))
    with draining(cron, release):
        assert all(job.wait(30).state == "done" for job in others)
        assert len(ran) == 2
    assert len(ran) == 10


def test_a_job_takes_all_of_its_limits_or_none(local_jobs, ran):
    narrow, wide = Limit("narrow", rate=(1, 60)), Limit("wide", rate=(4, 60))
    task(name="both", limits=[wide, narrow])(lambda n: ran.append("both")).enqueue_many([{"n": 1}] * 9)
    task(name="one", limits=[wide], priority=1)(lambda n: ran.append("one")).enqueue_many([{"n": 1}] * 9)
    local_jobs.drain()
    assert Counter(ran) == {"both": 1, "one": 3}


def test_a_key_is_shared_by_tasks(local_jobs, ran):
    each = Limit("customer", rate=(2, 60), key="customer")
    for name in "first", "second":
        one = task(name=name, limits=[each])(lambda customer: ran.append(customer))
        one.enqueue_many({"customer": customer} for customer in "aaab")
    local_jobs.drain()
    assert Counter(ran) == {"a": 2, "b": 2}
    assert [local_jobs.advance(60), local_jobs.advance(60)] == [2, 2]


@pytest.mark.parametrize("key", [None, "customer"])
def test_cheap_jobs_do_not_starve_a_costly_one(local_jobs, clock, ran, key):
    tokens = Limit("tokens", rate=(10, 10), cost="tokens", key=key)
    cheap, costly = (
        task(name=name, limits=[tokens])(lambda customer, tokens: ran.append((clock(), tokens)))
        for name in ("cheap", "costly")
    )
    for second in range(40):
        cheap.enqueue_many([{"customer": "a", "tokens": 1}] * 2 if second > 9 else [])
        cheap.enqueue("a", 1)
        if second == 9:
            job = costly.enqueue("a", 10)
        local_jobs.advance(1)
    assert (job.refresh().finished_at - job.created_at).seconds <= 11
    assert busiest_window(ran, 10) == 10


@pytest.mark.parametrize("key", [None, "customer"])
def test_a_cancelled_costly_job_keeps_no_room(local_jobs, key):
    tokens = Limit("tokens", rate=(10, 60), cost="tokens", key=key)
    call = task(name="call", limits=[tokens])(lambda customer, tokens: None)
    _, costly = call.enqueue_many({"customer": "a", "tokens": tokens} for tokens in (5, 10))
    local_jobs.drain()
    cheap = call.enqueue("a", 1)
    assert local_jobs.drain() == 0
    costly.cancel()
    local_jobs.drain()
    assert cheap.refresh().state == "done"


def test_two_costly_jobs_do_not_wait_for_each_others_room(local_cron, clock):
    limits = [Limit(name, rate=(4, 60), cost=name) for name in ("read", "written")]
    call = task(name="call", limits=limits)(lambda read, written: None)
    call.enqueue_many({"read": read, "written": written} for read, written in [(2, 2), (4, 1), (1, 4)])
    for _ in range(3):
        assert run_due() == 1
        clock.advance(60)


def test_a_job_that_does_not_fit_rests_while_room_is_kept_in_its_other_limit(local_jobs):
    first, second = (Limit(name, rate=(4, 60), cost=name, key="customer") for name in ("read", "written"))
    call = task(name="call", limits=[first, second])(lambda customer, read, written: None)
    for read, written in (2, 2), (0, 4), (3, 0):
        job = call.enqueue("a", read, written)
        local_jobs.drain()
    assert (job.refresh().state, job.data.claims) == ("waiting", 1)


def test_a_job_that_was_let_in_is_not_handed_back_for_one_without_limits(local_jobs):
    call = task(name="call", limits=[Limit("each", rate=(1, 3600), key="customer")])(lambda customer: None)
    jobs = [
        call.enqueue("a"),
        call.enqueue("a"),
        task(name="plain")(lambda: None).enqueue(),
        call.enqueue("b"),
    ]
    local_jobs.drain()
    assert [job.refresh().state for job in jobs] == ["done", "waiting", "done", "done"]


def test_a_costly_job_behind_cheap_ones_of_its_key_gets_its_room(local_jobs, ran):
    limit = Limit("tokens", key="customer", cost="tokens", rate=(3, 60))
    call = task(name="call", limits=[limit])(lambda customer, tokens: ran.append(tokens))
    call.enqueue("a", 1)
    call.using(priority=1).enqueue("a", 3)
    local_jobs.drain()
    for _ in range(3):
        call.enqueue("a", 1)
    assert [local_jobs.drain(), local_jobs.advance(60), local_jobs.advance(60)] == [0, 1, 3]
    assert ran == [1, 3, 1, 1, 1]


@pytest.mark.parametrize("key", [None, "customer"])
@pytest.mark.parametrize("paused", [{"name": "costly"}, {"queue": "slow"}])
def test_a_paused_job_keeps_no_room(local_jobs, key, paused):
    tokens = Limit("tokens", rate=(1000, 86_400), cost="tokens", key=key)
    cheap, costly = (
        task(name=name, limits=[tokens])(lambda customer, tokens: None) for name in ("cheap", "costly")
    )
    cheap.enqueue("a", Decimal("299.5"))
    local_jobs.drain()
    costly.using(queue="slow").enqueue("a", 900)
    local_jobs.drain()
    cheap.enqueue("a", 1)
    assert local_jobs.advance(60) == 0
    pause(**paused)
    assert local_jobs.advance(60) == 1


def test_room_that_a_job_cannot_use_is_soon_given_up(local_jobs):
    tokens = Limit("tokens", rate=(3, 60), cost="tokens")
    call = task(name="call", limits=[tokens])(lambda tokens: None)
    call.enqueue(2)
    local_jobs.drain()
    call.using(queue="unserved").enqueue(2)
    local_jobs.drain()
    call.enqueue(2)
    started = []
    for seconds in 60, 2:
        local_jobs.clock.advance(seconds)
        started.append(run_due(queues=["default"]))
    assert started == [0, 1]


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [(11, "is 11, and can never fit: the limit allows 10"), (-1, "0 or more"), ("3", "a number")],
)
def test_a_cost_that_cannot_fit_fails_its_job_alone(local_jobs, tokens, cause):
    limit = Limit("tokens", rate=(10, 60), cost=lambda args: args["tokens"])
    call = task(name="call", limits=[limit])(lambda tokens: None)
    bad, good = call.enqueue_many([{"tokens": tokens}, {"tokens": 10}])
    local_jobs.drain()
    assert (bad.refresh().state, good.refresh().state) == ("failed", "done")
    assert cause in bad.error and "'tokens'" in bad.error


@pytest.mark.parametrize("by_name", [False, True])
def test_a_hold_stops_everything_under_its_limit_in_every_instance(address, clock, ran, by_name):
    partner = Limit("partner", concurrency=5)

    @task(limits=[partner], priority=-1)
    def refused():
        if not current_job().retries:
            raise Retry(after=30, hold="partner" if by_name else partner)

    refusing = Harness(PseudoCron(clock=clock, **address.settings))
    refused.enqueue()
    task(name="call", limits=[partner])(lambda n: ran.append(n)).enqueue_many({"n": n} for n in range(9))
    free = task(name="free")(lambda: None).enqueue()
    refusing.drain()
    another = Harness(PseudoCron(clock=clock, **address.settings))
    assert (free.refresh().state, another.advance(29), ran) == ("done", 0, [])
    assert another.advance(1) == 10


def test_a_shorter_hold_does_not_end_a_longer_one(local_cron, clock):
    partner, both = Limit("partner", concurrency=2), threading.Barrier(2)

    @task(limits=[partner])
    def call(after):
        if not current_job().retries:
            both.wait(30)
            raise Retry(after=after, hold=partner)

    call.enqueue_many([{"after": 60}, {"after": 5}])
    local_cron.run_due()
    jobs = Harness(local_cron)
    assert [jobs.advance(59), jobs.advance(1)] == [0, 2]


def test_a_hold_of_an_unknown_limit_says_so(local_jobs):
    @task(max_attempts=1)
    def call():
        raise Retry(after=30, hold="partnre")

    job = call.enqueue()
    local_jobs.drain()
    assert (job.refresh().state, "partnre" in job.error) == ("failed", True)


def test_a_paused_task_keeps_no_other_from_their_key(local_jobs):
    each = Limit("customer", rate=(1, 60), key="customer")
    first, second = (task(name=name, limits=[each])(lambda customer: None) for name in ("first", "second"))
    for one in first, second:
        one.enqueue_many([{"customer": "a"}] * 3)
    local_jobs.drain()
    pause("first")
    assert [local_jobs.advance(60) for _ in range(4)] == [1, 1, 1, 0]
    resume("first")
    run_all(local_jobs, 60, at_most=3)


@pytest.mark.parametrize("options", [{}, {"concurrency_key": "customer"}])
def test_a_task_that_leaves_a_limit_is_freed_while_another_keeps_it(local_jobs, options):
    each = Limit("customer", rate=(3, 3600), key="customer")
    task(name="keeps", limits=[each])(lambda customer: None)
    leaves = task(name="leaves", limits=[each], **options)(lambda customer: None)
    leaves.enqueue_many([{"customer": "a"}] * 5)
    assert local_jobs.drain() == 3
    del registry.handlers["my_execute_task_leaves"]
    task(name="leaves", **options)(lambda customer: None)
    assert local_jobs.advance(60) == 2


@pytest.mark.parametrize("seed", range(3))
def test_random_rates_hold_and_leave_nothing_behind(local_jobs, local_cron, clock, seed):
    rng, starts = random.Random(seed), {}
    limits = {
        Limit("plain", rate=(6, 10)): (6, None, None),
        Limit("costly", rate=(12, 10), cost="cost"): (12, None, "cost"),
        Limit("keyed", rate=(3, 10), key="who"): (3, "who", None),
        Limit("both", rate=(7, 10), concurrency=7, key="where", cost="cost"): (7, "where", "cost"),
    }

    def declare(number):
        chosen = rng.sample(list(limits), rng.randint(1, 3))

        def call(**args):
            for limit in chosen:
                _, key, cost = limits[limit]
                starts.setdefault((limit, args.get(key)), []).append((clock(), args.get(cost, 1)))

        return task(name=f"call{number}", limits=chosen, **rng.choice([{}, {"fair_key": "who"}]))(call)

    tasks = [declare(number) for number in range(4)]
    for _ in range(30):
        many = [{"who": rng.choice("abc"), "where": rng.choice("xy"), "cost": rng.randint(0, 7)}]
        rng.choice(tasks).enqueue_many(many * rng.randint(1, 4))
        local_jobs.advance(rng.choice([0, 1, 5]))
    run_all(local_jobs, 5)
    assert {job.state for job in find_jobs(limit=1000)} == {"done"}
    for (limit, _), some in starts.items():
        assert busiest_window(some, 10) <= limits[limit][0]
    local_jobs.advance(3600)
    list(prune(local_cron.runtime))
    left = [one for one in all_records(local_cron) if one.key.startswith(("limit:", "turn:"))]
    assert [one for one in left if not one.lane.startswith(lanes.CLOSED_LIMITS)] == []  # one for each limit


def test_random_concurrencies_hold_and_never_deadlock(cron):
    rng, lock, inside, over = random.Random(1), threading.Lock(), Counter(), []
    limits = {
        Limit("plain", concurrency=3): (3, None, None),
        Limit("costly", concurrency=5, cost="cost"): (5, None, "cost"),
        Limit("who", concurrency=1, key="who"): (1, "who", None),
        Limit("where", concurrency=2, key="where"): (2, "where", None),
    }

    def declare(number):
        chosen = rng.sample(list(limits), 2 + number % 2)

        def call(**args):
            taken = {(one, args.get(limits[one][1])): args.get(limits[one][2], 1) for one in chosen}
            with lock:
                inside.update(taken)
                over.extend(place for place in taken if inside[place] > limits[place[0]][0])
            threading.Event().wait(0.001)
            with lock:
                inside.subtract(taken)

        return task(name=f"call{number}", limits=chosen)(call)

    cron.runtime.clock = None  # room that is kept for a costly job lapses by the clock
    for one in map(declare, range(4)):
        one.enqueue_many(
            {"who": rng.choice("abc"), "where": rng.choice("xy"), "cost": rng.randint(1, 5)}
            for _ in range(12)
        )
    wait_for(lambda: cron.run_due() is not None and not find_jobs(state="waiting", limit=1))
    assert (over, len(find_jobs(state="done", limit=100))) == ([], 48)
    assert cron.runtime.store.lanes(lanes.BLOCKED) == {}


def test_a_job_that_uses_none_of_this_pays_nothing(local_jobs, local_cron):
    plain = task(name="plain")(lambda: None)

    def calls():
        traffic.clear()
        plain.enqueue()
        local_jobs.drain()
        return traffic.calls

    traffic = watch(local_cron)
    calls()
    before = calls()
    task(name="other", limits=[Limit("partner", rate=(1, 1))], fair_key="n", aliases=["old"])(lambda n: n)
    assert calls() == before


@pytest.mark.parametrize(
    ("declare_it", "cause"),
    [
        (lambda: Limit("partner"), "needs a concurrency or a rate"),
        (lambda: Limit("", concurrency=1), "name"),
        (lambda: Limit("partner", concurrency=0), "concurrency"),
        (lambda: Limit("partner", rate=10), r"\(starts, span\)"),
        (lambda: task(name="call", limits=Limit("partner", concurrency=1))(lambda: 0), "a list of Limit"),
        (lambda: task(name="call", limits=[Limit("a", concurrency=1, key="m")])(lambda n: 0), "'m'"),
        (lambda: task(name="call", limits=[Limit("a", concurrency=1, cost="m")])(lambda n: 0), "'m'"),
        (lambda: Retry(hold=5), "must be a Limit"),
    ],
)
def test_a_bad_limit_is_refused(declare_it, cause):
    with pytest.raises(InvalidInput, match=cause):
        declare_it()


def test_one_name_cannot_mean_two_limits():
    task(name="first", limits=[Limit("partner", concurrency=1)])(lambda: None)
    task(name="same", limits=[Limit("partner", concurrency=1)])(lambda: None)
    with pytest.raises(InvalidInput, match="partner"):
        task(name="second", limits=[Limit("partner", concurrency=2)])(lambda: None)
