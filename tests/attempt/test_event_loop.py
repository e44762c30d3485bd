"""Async jobs share one loop, and none may harm another there."""

import asyncio
import sys
import threading
import time

import pytest
import sqlalchemy as sa

from pseudocron import PseudoCron, around_job, current_job, on, task
from pseudocron.monitor import health
from pseudocron.runner import planner
from tests.support.background import draining
from tests.support.waiting import wait_for


@pytest.fixture
def shared(address):
    return PseudoCron(async_jobs=50, **address.settings)


@pytest.fixture
def local(sqlite_address):
    return PseudoCron(async_jobs=50, **sqlite_address.settings)


def test_up_to_async_jobs_run_at_once_on_one_loop_and_sync_jobs_keep_their_threads(local):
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
    assert local.run_due() == 121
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


def test_many_lanes_of_async_jobs_do_not_make_it_spin(sqlite_address, monkeypatch):
    monkeypatch.setattr(planner, "MANY_LANES", 3)
    cron, looks = PseudoCron(async_jobs=1, **sqlite_address.settings), []
    lanes = cron.runtime.store.lanes
    monkeypatch.setattr(cron.runtime.store, "lanes", lambda prefix: looks.append(prefix) or lanes(prefix))

    @task
    async def fetch(seconds):
        before = len(looks)
        await asyncio.sleep(seconds)
        return len(looks) - before

    first = cron.add_task_to_queue("fetch", {"seconds": 0.3}, priority=0)
    for priority in range(1, 8):
        cron.add_task_to_queue("fetch", {"seconds": 0}, priority=priority)
    cron.run_due()
    assert first.refresh().result < 20


def test_an_exit_in_a_task_that_a_job_made_fails_only_that_job(sqlite_address):
    cron, exited = PseudoCron(async_jobs=5, **sqlite_address.settings), asyncio.Event()

    async def leave():
        exited.set()
        sys.exit(3)

    @task(max_attempts=1)
    async def bad():
        await asyncio.gather(leave())

    @task(max_attempts=1)
    async def beside():
        await exited.wait()
        await asyncio.sleep(0.05)

    jobs = [beside.enqueue(), bad.enqueue()]
    cron.run_due()
    jobs.append(beside.enqueue())
    cron.run_due()
    assert [job.refresh().state for job in jobs] == ["done", "failed", "done"]


def test_a_child_that_an_async_job_forks_exits_when_it_leaves_the_handler(sqlite_address, project):
    code = """
    import os, signal
    from pseudocron import PseudoCron, task
    cron = PseudoCron(async_jobs=5)

    @task
    async def forks():
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.alarm(5)
        raise SystemExit(7)

    job = forks.enqueue()
    cron.run_due()
    print("status", job.refresh().result)
    """
    assert "status 7" in project.python(code, sqlite_address.environ)


@pytest.mark.parametrize("how", ["spare", "awaited"])
def test_a_job_that_starts_beside_a_full_loop_runs_on_that_loop(sqlite_address, how):
    cron, loops, mailed = PseudoCron(async_jobs=1, **sqlite_address.settings), set(), []

    @task
    async def mail():
        loops.add(asyncio.get_running_loop())
        mailed.append(True)

    @task(timeout=10)
    async def export():
        loops.add(asyncio.get_running_loop())
        job = mail.enqueue()
        if how == "awaited":
            await job.await_()
        while not mailed:
            await asyncio.sleep(0.01)

    export.enqueue()
    assert (cron.run_due(), len(loops)) == (2, 1)


def test_a_wait_that_blocks_the_loop_for_a_job_that_needs_it_fails_at_once(sqlite_address):
    cron = PseudoCron(async_jobs=5, **sqlite_address.settings)

    @task
    async def child():
        pass

    @task(timeout=3)
    async def parent():
        child.enqueue().wait()

    job = parent.enqueue()
    cron.run_due()
    assert job.refresh().state == "failed"
    assert "job.await_()" in job.error
