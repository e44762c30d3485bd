"""Concurrency, rates and pauses."""

import logging
import random
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from pseudocron import (
    InvalidInput,
    PseudoCron,
    add_action,
    add_task_to_queue,
    add_tasks_to_queue,
    find_jobs,
    on,
    pause,
    resume,
    run_due,
    task,
)
from pseudocron.testing import Harness
from tests.support.background import draining
from tests.support.crew import Crew, note, work
from tests.support.waiting import wait_for


def test_a_full_task_blocks_no_other(local_cron):
    release, inside = threading.Event(), []

    @task(concurrency=2)
    def slow(n):
        inside.append(n)
        release.wait(30)

    on("my_execute_task_quick")(lambda args: None)
    slow.enqueue_many({"n": n} for n in range(20))
    quick = add_tasks_to_queue("quick", range(20), priority=5)
    with draining(local_cron, release):
        assert all(job.wait(30).state == "done" for job in quick)
        assert sorted(inside) == [0, 1]
    assert sorted(inside) == list(range(20))


@pytest.mark.parametrize("key", ["account", lambda args: args["account"]])
def test_concurrency_per_key(cron, key):
    release, order = threading.Event(), []

    @task(concurrency_key=key)
    def sync(account, n):
        order.append((account, n))
        if account == "busy":
            release.wait(30)

    sync.enqueue_many({"account": "busy", "n": n} for n in range(10))
    others = sync.enqueue_many({"account": f"other {n}", "n": n} for n in range(5))
    with draining(cron, release):
        assert all(job.wait(30).state == "done" for job in others)
        assert [n for account, n in order if account == "busy"] == [0]
        sync.enqueue("busy", 10)
    assert [n for account, n in order if account == "busy"] == list(range(11))


def test_a_job_whose_key_cannot_be_read_fails_alone(local_cron):
    on("my_execute_task_sync", concurrency_key="account")(lambda args: None)
    bad, good = add_tasks_to_queue("sync", [{}, {"account": 1}])
    run_due()
    assert (bad.refresh().state, good.refresh().state) == ("failed", "done")
    assert "concurrency_key" in bad.error


def test_a_rate_holds_in_every_window_and_blocks_no_other(local_cron, clock):
    starts, rng = [], random.Random(2)
    on("my_execute_task_call", rate=(5, 60))(lambda args: starts.append(clock()))
    on("my_execute_task_other")(lambda args: None)
    add_tasks_to_queue("call", range(7))
    add_task_to_queue("other")
    assert run_due() == 6
    for _ in range(40):
        add_tasks_to_queue("call", range(rng.randint(0, 2)))
        clock.advance(rng.randint(1, 25))
        run_due()
    while find_jobs(state="waiting"):
        clock.advance(60)
        assert run_due()
    assert min(later - earlier for earlier, later in zip(starts, starts[5:], strict=False)) == 60
    assert {job.attempts for job in find_jobs(limit=1000)} == {1}


def test_a_rate_and_a_keyed_concurrency_together(local_cron, clock):
    starts = Counter()
    on("my_execute_task_call", rate=(3, 10), concurrency_key="k")(lambda args: starts.update([clock()]))
    add_tasks_to_queue("call", [{"k": n % 2} for n in range(8)])
    while run_due():
        clock.advance(10)
    assert list(starts.values()) == [3, 3, 2]


@pytest.mark.parametrize("what", [{"name": "mail"}, {"name": "my_execute_task_mail"}, {"queue": "outgoing"}])
def test_pause_and_resume(local_cron, what):
    on("my_execute_task_mail", queue="outgoing")(lambda args: None)
    on("my_execute_task_other")(lambda args: None)
    assert (pause(**what), pause(**what)) == (True, False)
    mail = add_task_to_queue("mail")
    add_task_to_queue("other")
    assert (run_due(), mail.refresh().state) == (1, "waiting")
    assert (resume(**what), resume(**what)) == (True, False)
    assert (run_due(), mail.refresh().state) == (1, "done")


def test_pause_needs_one_target(local_cron):
    with pytest.raises(InvalidInput, match="either"):
        pause()


def test_a_process_runs_only_its_queues(sqlite_address):
    cron, seen = PseudoCron(queues=["fast"], **sqlite_address.settings), []
    on("my_execute_task_note")(seen.append)
    for queue in ("fast", "slow"):
        add_task_to_queue("note", queue, queue=queue)
    assert (cron.run_due(), seen) == (1, ["fast"])
    assert (cron.run_due(queues=["slow"]), seen) == (1, ["fast", "slow"])


def limited(_):
    note("+")
    time.sleep(0.005)
    note("-")


def with_a_limit():
    add_action("my_execute_task_limited", limited, concurrency=2)


def race(cron):
    note("ready", "ready")
    while not Path("go").exists():
        time.sleep(0.001)
    job = cron.add_task_to_queue("limited", unique="one", delay=3600)
    note(f"{job.id} {job.duplicate}", "jobs")


def test_eight_processes_racing_for_one_key_add_one_job(address, tmp_path):
    with Crew(tmp_path, with_a_limit, **address.settings) as crew:
        for _ in range(8):
            crew.start(race)
        wait_for(lambda: len(crew.notes("ready")) == 8)
        (tmp_path / "go").touch()
        wait_for(lambda: len(crew.notes("jobs")) == 8)
    ids, duplicates = zip(*(line.split() for line in crew.notes("jobs")), strict=True)
    assert (len(set(ids)), duplicates.count("False")) == (1, 1)


def test_a_concurrency_of_two_holds_across_processes(address, tmp_path):
    cron = PseudoCron(produce_only=True, **address.settings)
    with Crew(tmp_path, with_a_limit, **address.settings) as crew:
        for _ in range(3):
            crew.start(work)
        wait_for(lambda: len(crew.notes("ready")) == 3)
        jobs = cron.add_tasks_to_queue("limited", [{}] * 40)
        assert all(job.wait(60).state == "done" for job in jobs)
    marks = crew.notes()
    assert len(marks) == 80
    assert max(marks[:end].count("+") - marks[:end].count("-") for end in range(80)) == 2


def test_expired_jobs_use_up_none_of_the_rate(local_cron, clock):
    call = task(name="call", rate=(1, 60))(lambda: None)
    stale = call.using(expires=5).enqueue_many([{}] * 3)
    fresh = call.enqueue()
    clock.advance(10)
    run_due()
    assert [job.refresh().state for job in [*stale, fresh]] == ["failed"] * 3 + ["done"]


def test_delayed_jobs_hold_up_no_due_job_of_their_key(local_cron, clock):
    on("my_execute_task_sync", concurrency_key="account")(lambda args: None)
    later = add_tasks_to_queue("sync", [{"account": 1}] * 5, delay=3600, priority=-1)
    due = add_tasks_to_queue("sync", [{"account": 1}] * 2)
    later[0].run_now()
    run_due()
    assert [job.refresh().state for job in due] == ["done", "done"]
    clock.advance(3600)
    assert run_due() == 4


def test_a_runner_without_threads_holds_only_the_job_that_it_runs(sqlite_address, clock):
    cron, held = PseudoCron(clock=clock, runners=2, **sqlite_address.settings), []

    @on("my_execute_task_sync", concurrency_key="account")
    def sync(args):
        if args["first"]:
            add_task_to_queue("sync", {"account": 1, "first": False}, priority=-1)
            add_tasks_to_queue("mail", range(3))
            Harness(cron).drain()  # a second runner, which finds the key taken

    on("my_execute_task_mail")(lambda args: held.append(len(find_jobs(name="mail", state="running"))))
    add_task_to_queue("sync", {"account": 1, "first": True})
    Harness(cron).drain()
    assert held == [1, 1, 1]


HOOK = "my_execute_task_work"


def test_a_concurrency_key_may_name_an_argument_with_a_default(local_cron):
    def sync(account="main"): ...

    with pytest.raises(InvalidInput, match="Did you mean 'account'"):
        task(concurrency_key="acount")(sync)
    job = task(concurrency_key="account")(sync).enqueue()
    run_due()
    assert job.refresh().state == "done"


def test_a_failing_concurrency_key_quotes_no_args(local_cron, caplog):
    on(HOOK, concurrency_key=lambda args: int(args["card"]))(print)
    job = add_task_to_queue("work", {"card": "private"})
    with caplog.at_level(logging.DEBUG):
        run_due()
    assert "ValueError" in job.refresh().error
    assert "private" not in caplog.text + job.error + job.history[0].traceback
