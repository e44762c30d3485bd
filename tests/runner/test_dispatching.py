"""A runner finds all the work that is meant for it, and its own errors take no job from it."""

import random
import threading
import time
from queue import SimpleQueue

import pytest
from flask import Flask

from pseudocron import PseudoCron, on, task
from pseudocron.runner.lease import Lease
from pseudocron.runner.runner import Worker, one_off
from pseudocron.web import timer
from tests.runner.parts import holders, only_on
from tests.support.crew import work
from tests.support.waiting import wait_for


def test_a_runner_looks_again_after_letting_go(local_cron, monkeypatch):
    ran, release = [], Lease.release
    on("my_execute_task_note")(ran.append)

    def enqueue_while_it_holds_the_lock(lease):
        if len(ran) < 50:
            local_cron.add_task_to_queue("note", len(ran))
        release(lease)

    local_cron.add_task_to_queue("note", 0)
    monkeypatch.setattr(Lease, "release", enqueue_while_it_holds_the_lock)
    assert local_cron.run_due() == 50
    assert ran == list(range(50))


@pytest.mark.parametrize("has_timer", [True, False])
def test_no_job_is_stranded(sqlite_address, monkeypatch, has_timer):
    # With no polling to cover for it, one lost wake-up strands a job.
    monkeypatch.setattr(timer, "FRESH", 600)
    monkeypatch.setattr(timer, "ATTENTIVE", 600)
    monkeypatch.setattr(timer, "LINGER", 0)
    app, ran, dice = Flask(__name__), SimpleQueue(), random.Random(3)
    app.get("/")(lambda: "home")
    on("my_execute_task_note")(ran.put)
    cron = PseudoCron(app, trigger="thread", timer=has_timer, **sqlite_address.settings)
    client = app.test_client()
    client.get("/")
    for number in range(200):
        time.sleep(dice.uniform(0, 0.002))  # about as long as recording and letting go take
        cron.add_task_to_queue("note", number)
        if not has_timer:
            client.get("/")
        assert ran.get(timeout=30) == number


def test_a_runner_runs_each_named_job_that_may_start_once_and_no_other(local_cron):
    site, ran = local_cron.runtime, []
    on("my_execute_task_note", concurrency=1)(ran.append)
    on("my_execute_task_fail", backoff=0)(lambda args: 1 / 0)
    _, second, third = local_cron.add_tasks_to_queue("note", [1, 2, 3])
    early, failing = local_cron.add_task_to_queue("note", 4, delay=60), local_cron.add_task_to_queue("fail")
    assert Lease(site, "call", 1, 30).acquire(site.services.poller.lock_keys(None))
    keys = [job.record.key for job in (early, third, second, failing)]
    assert one_off(site.services, only=keys).drain() == 3
    assert (ran, failing.refresh().attempts) == ([3, 2], 1)


@pytest.mark.parametrize("refused_thread", ["pseudocron-job", "pseudocron-loop"])
def test_a_thread_that_cannot_start_repeats_and_strands_no_job(sqlite_address, monkeypatch, refused_thread):
    cron = PseudoCron(async_jobs=5, **sqlite_address.settings)
    runs, refused, release, start = [], [], threading.Event(), threading.Thread.start

    @task
    def export():
        runs.append("export")
        release.wait(30)

    @task
    def mail():
        pass

    @task
    async def fetch():
        pass

    def start_unless_at_the_limit(thread):
        if runs and not refused and thread.name == refused_thread:
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_at_the_limit)
    worker, long = Worker(cron.runtime.services), export.enqueue()
    serving = threading.Thread(target=worker.serve, daemon=True)
    serving.start()
    try:
        wait_for(lambda: runs)
        for job in mail.enqueue(), fetch.enqueue():
            assert job.wait(10).state == "done"
    finally:
        release.set()
        worker.stop(5)
        serving.join(10)
    assert (len(refused), runs) == (1, ["export"])
    assert [attempt.outcome for attempt in long.refresh().history] == ["done"]


@only_on("sqlite")
def test_an_outcome_does_not_wait_for_a_slow_job_of_its_batch(crew, queue):
    jobs = queue.add_tasks_to_queue("note", range(200))
    slow = queue.add_task_to_queue("hold", "a")
    jobs += queue.add_tasks_to_queue("note", range(200, 400))
    crew.start(work, threads=2)
    assert {job.wait(30).state for job in jobs} == {"done"}
    assert slow.refresh().state == "running"


@only_on("sqlite")
def test_jobs_behind_slow_ones_go_back_for_other_runners(crew, queue):
    queue.add_tasks_to_queue("note", range(200))
    queue.add_task_to_queue("hold", "a")
    behind = queue.add_tasks_to_queue("note", range(200, 400))
    crew.start(work, threads=1)
    holders(crew, "a")
    wait_for(lambda: len(queue.find_jobs(state="running")) == 1)
    assert {(job.refresh().state, job.attempts, len(job.history)) for job in behind} == {("waiting", 0, 0)}
