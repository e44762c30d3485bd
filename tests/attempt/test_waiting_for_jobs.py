"""A job never waits for a thread, a slot or a lock that it holds itself."""

import threading

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from pseudocron import PseudoCron, current_job, task
from pseudocron.runner.runner import one_off
from pseudocron.testing import Harness
from tests.support.background import draining
from tests.support.waiting import wait_for


def test_jobs_that_fill_every_thread_can_each_wait_for_a_child(cron):
    all_started = threading.Barrier(4, timeout=30)

    @task
    def child(n):
        return n * 2

    @task
    def parent(n):
        all_started.wait()
        return child.enqueue(n).wait(30).result

    jobs = [parent.enqueue(n) for n in range(4)]
    cron.run_due()
    assert [job.refresh().result for job in jobs] == [0, 2, 4, 6]


@pytest.mark.parametrize("how", ["one thread", "inline"])
def test_waits_may_nest_and_follow_dependencies(sqlite_address, how):
    cron = PseudoCron(threads=1, **sqlite_address.settings)

    @task
    def count(n):
        if not n:
            return 0
        return count.using(after=count.enqueue(0)).enqueue(n - 1).wait(10).result + 1

    job = count.enqueue(2)
    cron.run_due() if how == "one thread" else Harness(cron).drain()
    assert job.refresh().result == 2


def test_a_job_that_waits_can_be_cancelled(local_cron, sqlite_address, clock):
    @task
    def child(): ...

    @task
    def parent():
        child.using(delay=3600).enqueue().wait(30)

    job = parent.enqueue()
    with draining(local_cron):
        wait_for(lambda: local_cron.find_jobs(name="child"))
        job.cancel()
    assert job.refresh().state == "cancelled"


def test_a_job_that_waits_keeps_its_time_limit(local_cron, clock):
    @task(timeout=5, max_attempts=1)
    def parent():
        child = local_cron.add_task_to_queue("unknown")
        clock.advance(6)
        child.wait(30)

    job = parent.enqueue()
    local_cron.run_due()
    assert "time limit" in job.refresh().error


@pytest.mark.parametrize("what", ["itself", "its dependant"])
def test_a_wait_that_could_never_end_fails_at_once(local_cron, what):
    @task(timeout=None)
    def selfish():
        job = current_job()
        (job if what == "itself" else selfish.using(after=job).enqueue()).wait()

    job = selfish.enqueue()
    local_cron.run_due()
    assert (job.refresh().state, job.attempts) == ("failed", 1)
    assert "cannot end before it does" in job.error


@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"concurrency_key": "account"}], ids=str)
def test_so_does_a_wait_for_a_job_that_needs_its_slot(local_cron, limit):
    @task(**limit)
    def sync(account, nested):
        if nested:
            sync.enqueue(account, False).wait()

    job = sync.enqueue("a", True)
    assert local_cron.run_due() == 2
    assert "concurrency slot" in job.refresh().error


def test_so_does_one_of_two_jobs_that_wait_for_each_other(sqlite_address):
    cron, both_started, jobs = PseudoCron(**sqlite_address.settings), threading.Barrier(2, timeout=30), []

    @task(timeout=10, max_attempts=1)
    def stubborn(other):
        both_started.wait()
        cron.get_job(jobs[other].id).wait()

    jobs += [stubborn.enqueue(1), stubborn.enqueue(0)]
    cron.run_due()
    assert "cannot end before it does" in cron.find_jobs(state="failed")[0].error


@pytest.fixture
def engine(tmp_path):
    """The app's own SQLite file."""
    found = sa.create_engine(f"sqlite:///{tmp_path}/app.db")
    with found.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE notes (text)")
    yield found
    found.dispose()


INSERT, DELETE = sa.text("INSERT INTO notes VALUES ('x')"), sa.text("DELETE FROM notes WHERE text = 'none'")
WRITES = pytest.mark.parametrize("write", [INSERT, DELETE], ids=["insert", "delete of nothing"])


@WRITES
@pytest.mark.parametrize("when", ["before", "inside"])
def test_a_step_in_the_jobs_own_sqlite_transaction_fails_at_once(engine, write, when):
    cron = PseudoCron(store=engine)

    @task
    def load():
        with Session(engine) as session:
            if when == "before":
                session.execute(write)
            current_job().step("load", lambda: session.execute(write).rowcount)

    job = load.enqueue()
    cron.run_due()
    assert (job.refresh().state, job.attempts) == ("failed", 1)
    assert "open transaction" in job.error


def test_a_step_that_commits_or_follows_a_read_works(engine):
    cron = PseudoCron(store=engine)

    @task
    def load():
        with Session(engine) as session:
            session.execute(sa.text("SELECT * FROM notes")).all()
            current_job().step("write", lambda: [session.execute(INSERT).rowcount, session.commit()])
            return current_job().step("count", session.scalar, sa.text("SELECT count(*) FROM notes"))

    job = load.enqueue()
    cron.run_due()
    assert job.refresh().result == 1


@WRITES
@pytest.mark.parametrize("how", ["threads", "inline"])
def test_progress_does_not_use_the_store_in_the_jobs_thread(engine, write, how):
    cron, writers = PseudoCron(store=engine, clock=lambda: 1_800_000_000), []
    store_write = cron.runtime.store.write

    def noting(*args):
        writers.append(threading.current_thread())
        return store_write(*args)

    @task
    def load():
        with Session(engine) as session:
            session.execute(write)
            cron.runtime.store.write = noting
            current_job().progress(1, 2)
            wait_for(lambda: writers)
            session.commit()
        return threading.current_thread() in writers

    job = load.enqueue()
    cron.run_due() if how == "threads" else Harness(cron).drain()
    assert (job.refresh().result, job.progress.done) == (False, 1)


@pytest.mark.parametrize("how", ["past its budget", "inline, past its budget", "only one job"])
def test_the_awaited_job_runs_and_no_other(sqlite_address, how):
    cron, others = PseudoCron(**sqlite_address.settings), []

    @task
    def child():
        return 7

    @task(timeout=3, max_attempts=1)
    def parent():
        if "budget" in how:
            runner.options.stop_claiming()
        awaited = child.enqueue()
        others.append(child.enqueue())
        return awaited.wait().result

    job = parent.enqueue()
    only = [job.record.key] if how == "only one job" else None
    runner = one_off(cron.runtime.services, threads=0 if "inline" in how else 2, only=only)
    runner.drain()
    assert (job.refresh().error, job.result, others[0].refresh().state) == (None, 7, "waiting")
