"""Async jobs on one shared loop."""

import asyncio
import sys
import threading
import time

import pytest
import sqlalchemy as sa

from pseudocron import PseudoCron, around_job, current_job, on, task
from pseudocron.monitor import health
from tests.support.background import draining
from tests.support.waiting import wait_for


@pytest.fixture
def shared(address):
    return PseudoCron(async_jobs=50, **address.settings)


@pytest.fixture
def local(sqlite_address):
    return PseudoCron(async_jobs=50, **sqlite_address.settings)


def test_up_to_async_jobs_run_at_once_on_one_loop_and_sync_jobs_keep_their_threads(shared):
    inside, most, loops, full = set(), [], set(), asyncio.Event()

    @task
    async def fetch(n):
        inside.add(n)
        most.append(len(inside))
        loops.add(asyncio.get_running_loop())
        if len(inside) == 50:
            full.set()
        await full.wait()
        inside.remove(n)
        return current_job().args["n"]

    @task
    def plain():
        return threading.current_thread().name

    jobs, other = fetch.enqueue_many({"n": n} for n in range(120)), plain.enqueue()
    assert shared.run_due() == 121
    assert (max(most), len(loops), other.refresh().result) == (50, 1, "pseudocron-job")
    assert [job.refresh().result for job in jobs] == list(range(120))


def test_steps_starts_and_waits_use_the_store_only_off_the_loop(shared, monkeypatch):
    store, on_loop, calls = shared.runtime.store, [], []

    def spy(verb):
        call = getattr(store, verb)

        def spied(*args, **options):
            if threading.current_thread().name == "pseudocron-loop":
                on_loop.append(verb)
            return call(*args, **options)

        monkeypatch.setattr(store, verb, spied)

    for verb in "get", "scan", "write", "lanes", "now":
        spy(verb)

    async def send(who):
        calls.append(who)
        return who

    @task(max_attempts=1)
    async def order():
        job = current_job()
        sent = await asyncio.gather(*(job.step("send", send, who) for who in ("ann", "bob")))
        last = await job.astep("last", lambda: send("cy"))
        await job.asleep("none", 0)
        return [*sent, last, await job.await_for("paid")]

    job = order.enqueue()
    shared.run_due()
    job.send("paid", 5)
    shared.run_due()
    assert (job.refresh().result, sorted(calls)) == (["ann", "bob", "cy", 5], ["ann", "bob", "cy"])
    assert on_loop == []


@pytest.mark.parametrize(("how", "state"), [("timeout", "failed"), ("cancel", "cancelled")])
def test_a_time_limit_or_a_cancel_ends_it_through_its_finally(local, how, state):
    cleaned = []

    @task(timeout=0.05 if how == "timeout" else None, max_attempts=1)
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cleaned.append(True)

    job = hang.enqueue()
    with draining(local):
        if how == "cancel":
            wait_for(lambda: job.refresh().started_at)
            job.cancel()
    assert (job.refresh().state, cleaned) == (state, [True])


def test_a_job_that_exits_or_is_cancelled_from_inside_fails_and_the_loop_lives(local):
    @on("my_execute_task_bad", max_attempts=1)
    async def bad(how):
        if how == "exit":
            sys.exit(3)
        if how == "cancelled":
            raise asyncio.CancelledError

    jobs = local.add_tasks_to_queue("bad", ["exit", "cancelled", "fine"])
    local.run_due()
    assert [job.refresh().state for job in jobs] == ["failed", "failed", "done"]


def test_code_around_a_job_sees_that_job(local):
    seen = []

    @around_job
    def around(job):
        yield
        seen.append((job.id, current_job().id))

    @task
    async def pause():
        await asyncio.sleep(0)

    jobs = pause.enqueue_many([{}] * 5)
    local.run_due()
    assert sorted(seen) == [(job.id, job.id) for job in jobs]


def test_a_job_that_blocks_the_loop_is_named_in_health(local):
    def named():
        return [one.message for one in health.check(local.runtime).findings if one.check == "event-loop"]

    release = threading.Event()

    @task
    async def resize():
        while not release.is_set():
            time.sleep(0.01)

    job = resize.enqueue()
    with draining(local, release):
        (message,) = wait_for(named)
    assert f"resize ({job.id})" in message


def test_a_step_inside_the_jobs_own_sqlite_transaction_fails_at_once(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/app.db")
    cron = PseudoCron(store=engine, async_jobs=5)

    @task
    async def order():
        with engine.begin() as connection:
            connection.exec_driver_sql("INSERT INTO orders VALUES (1)")
            await current_job().astep("charge", asyncio.sleep, 0)

    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (id)")
    job = order.enqueue()
    cron.run_due()
    assert job.refresh().state == "failed" and "open transaction" in job.error
