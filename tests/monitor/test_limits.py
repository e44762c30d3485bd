"""Limits and fair keys, as the reasons for waiting, health and metrics see them."""

import threading
from contextlib import contextmanager

import pytest

from pseudocron import Limit, Retry, current_job, task
from pseudocron.admin.limits import list_limits
from pseudocron.admin.reasons import Reasons
from pseudocron.monitor import metrics
from pseudocron.monitor import reading as reading_module
from pseudocron.monitor.health import check
from pseudocron.monitor.reading import Reading
from pseudocron.runner.runner import one_off
from pseudocron.site.registry import registry
from tests.support.waiting import wait_for

IN_A_MINUTE = "until 2027-01-15 08:01:00 UTC"


def why(cron, job):
    return Reasons(cron.runtime).of(job.refresh())


def uses(cron):
    return [(one.name, *one.use, one.status_words) for one in list_limits(Reading(cron.runtime))]


def problems(cron):
    found = check(cron.runtime).findings
    return {one.check: one.level for one in found if one.level != "ok" and one.check != "durability"}


def oldest_due(cron):
    lines = metrics.render(cron.runtime).decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith("pseudocron_oldest_due"))


@contextmanager
def running(cron, **options):
    """Yields a task, whose jobs run until the block ends."""
    release = threading.Event()
    runner = threading.Thread(target=one_off(cron.runtime.services, threads=4).drain)

    @task(**options)
    def call(user=1, tokens=1):
        release.wait(30)

    try:
        yield call, runner.start
    finally:
        release.set()
        runner.join()


def test_a_shared_rate_is_named_with_its_end_and_raises_no_alarm_until_then(local_cron, clock):
    partner = Limit("partner", rate=(2, 3600))
    read, write = (task(name=name, limits=[partner])(lambda: None) for name in ("read", "write"))
    read.enqueue_many([{}] * 2)
    local_cron.run_due()
    job, later = write.enqueue(), write.using(delay=7200).enqueue()
    until = "until 2027-01-15 09:00:00 UTC"
    assert why(local_cron, job) == f"Held back by the rate limit partner (2 in 1 hour), {until}"
    assert why(local_cron, later) == ""
    assert uses(local_cron) == [("partner", "2 of 2 started within 1 hour", f"full {until}")]
    clock.advance(3599)
    assert (problems(local_cron), oldest_due(local_cron)) == ({}, 0)
    clock.advance(601)
    assert (problems(local_cron), oldest_due(local_cron)) == ({"overdue": "error"}, 600)
    assert uses(local_cron) == [("partner", "0 of 2 started within 1 hour", "open")]


def test_a_hold_is_named_for_every_task_under_the_limit(local_cron, clock):
    partner = Limit("partner", concurrency=5, key="user")

    @task(limits=[partner])
    def refused(user):
        raise Retry(after=3600, hold=partner)

    first = refused.enqueue(1)
    local_cron.run_due()
    other = task(name="other", limits=[partner])(lambda user: None).enqueue(2)
    until = "until 2027-01-15 09:00:00 UTC"
    for job in first, other:
        assert why(local_cron, job) == f"A job's retry has put a hold on the limit partner, {until}"
    assert uses(local_cron) == [("partner", "5 at a time for each key", f"held {until}")]
    clock.advance(3599)
    assert "overdue" not in problems(local_cron)
    clock.advance(601)
    assert problems(local_cron)["overdue"] == "error"


def test_a_full_concurrency_is_named(local_cron):
    with running(local_cron, concurrency=2, limits=[Limit("partner", concurrency=9)]) as (call, start):
        *_, job = call.enqueue_many([{}] * 3)
        start()
        wait_for(lambda: why(local_cron, job) == "Held back by its task's concurrency limit (2 at a time)")
        assert uses(local_cron) == [("call", "2 of 2 running", "full"), ("partner", "2 of 9 running", "open")]


def test_a_full_key_is_named_and_counted(local_cron):
    each = Limit("each", concurrency=1, key="user")
    with running(local_cron, limits=[each]) as (call, start):
        *_, job = call.enqueue_many([{"user": 1}, {"user": 2}, {"user": 1}])
        assert why(local_cron, job) == "Waits in line for its key under the limit each"
        start()
        words = "Held back by the concurrency limit each (1 at a time for its key)"
        wait_for(lambda: why(local_cron, job) == words)
        assert uses(local_cron) == [("each", "1 at a time for each key", "1 key full", "open")]


def test_a_key_whose_rate_has_room_again_is_overdue_if_nothing_lets_its_jobs_in(local_cron, clock):
    call = task(name="call", rate=(1, 60), rate_key="user", concurrency_key="shop")(lambda user, shop: None)
    call.enqueue(1, 1)
    local_cron.run_due()
    job, words = call.enqueue(1, 2), "Held back by its task's rate limit (1 in 1 minute for its key)"
    assert why(local_cron, job) == f"{words}, {IN_A_MINUTE}"
    local_cron.run_due()
    assert why(local_cron, job) == f"{words}, {IN_A_MINUTE}"
    assert uses(local_cron) == [
        ("call", "1 in 1 minute for each key", "1 key full", "open"),
        ("call", "1 at a time for each key", "open"),
    ]
    clock.advance(659)
    assert problems(local_cron) == {}
    clock.advance(1)
    assert problems(local_cron) == {"overdue": "error"}


def test_a_cost_is_named(local_cron):
    call = task(name="call", limits=[Limit("tokens", rate=(100, 60), cost="size")])(lambda size: None)
    call.enqueue(70)
    local_cron.run_due()
    costly = call.enqueue(50)
    local_cron.run_due()
    limit = "Held back by the rate limit tokens (a cost of 100 in 1 minute)"
    assert why(local_cron, costly) == f"{limit}, which has no room for its cost of 50, {IN_A_MINUTE}"
    assert "keeps room for an earlier job that costs 50" in why(local_cron, call.enqueue(1))
    use = "a cost of 70 of 100 started within 1 minute", "keeps room for a job that costs 50"
    assert uses(local_cron) == [("tokens", *use, f"full {IN_A_MINUTE}")]


def test_children_and_several_messages_are_named(local_cron):
    part = task(name="part")(lambda n: n or current_job().wait_for_any("paid", "cancelled"))
    parent = task(name="whole")(lambda: current_job().map("pages", part, [{"n": n} for n in range(3)]))
    job = parent.enqueue()
    local_cron.run_due()
    assert why(local_cron, job) == "Waits for 1 of 3 children: pages"
    (child,) = local_cron.find_jobs(name="part", state="waiting")
    assert why(local_cron, child) == "Waits for any of the messages paid, cancelled"


@pytest.fixture
def fair():
    return task(name="fair", fair_key="user")(lambda user: None)


def test_jobs_in_fair_lines_are_due_work(cron, clock, fair):
    jobs = fair.using(run_at=clock() - 86_400).enqueue_many([{"user": 1}] * 3 + [{"user": 2}])
    assert why(cron, jobs[0]).startswith("Waits for its fair key's turn")
    assert (problems(cron), oldest_due(cron)) == ({}, 0)
    clock.advance(600)
    assert (problems(cron), oldest_due(cron)) == ({"overdue": "error"}, 600)
    assert 'pseudocron_queue_depth{queue="default"} 4.0' in metrics.render(cron.runtime).decode()
    cron.pause("fair")
    assert (problems(cron), oldest_due(cron)) == ({"pauses": "warning"}, 0)


def test_a_turn_does_not_hide_how_long_a_line_has_waited(local_cron, clock, ran):
    @task(fair_key="user")
    def flaky(user):
        if ran:
            runner.stop(30)
        else:
            ran.append(user)
            raise OSError

    flaky.enqueue_many([{"user": 1}] * 20)
    clock.advance(900)
    runner = one_off(local_cron.runtime.services, threads=1)
    runner.drain()
    assert oldest_due(local_cron) == 900
    assert problems(local_cron) == {"overdue": "warning", "retrying": "warning"}


def test_lines_that_were_emptied_raise_no_alarm_and_hide_none(local_cron, clock, fair, monkeypatch):
    monkeypatch.setattr(reading_module, "_MOST_FAIR_KEYS", 2)
    *others, last = fair.enqueue_many([{"user": user} for user in range(4)])
    for job in others:
        job.delete()
    clock.advance(600)
    assert problems(local_cron) == {"overdue": "error"}
    last.delete()
    assert problems(local_cron) == {}
    registry.set("my_execute_task_fair", [])
    assert problems(local_cron) == {}


def test_a_job_that_can_never_fit_is_given_no_time(local_cron):
    call = task(name="call", limits=[Limit("tokens", rate=(10, 60), cost="n")])(lambda n: None)
    call.enqueue(10)
    local_cron.run_due()
    assert why(local_cron, call.enqueue(11)).startswith("It will fail when its turn comes. Its cost")
