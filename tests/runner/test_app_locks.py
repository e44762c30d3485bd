"""A record that an app's open transaction has locked delays only the work that needs it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from pseudocron import PseudoCron, StoreError, current_job, on, task
from pseudocron.jobs import unique
from pseudocron.runner.runner import Worker
from pseudocron.stores import locks
from pseudocron.stores.sql.connections import MAX_CONNECTIONS
from tests.support.sql import SERVERS, engine_for
from tests.support.waiting import wait_for

pytestmark = pytest.mark.parametrize("address", SERVERS, indirect=True)


@pytest.fixture(autouse=True)
def _nothing_stuck(monkeypatch):
    monkeypatch.setattr(locks, "_stuck", {})


@contextmanager
def working(cron):
    worker = Worker(cron.runtime.services)
    thread = threading.Thread(target=worker.serve)
    thread.start()
    try:
        yield
    finally:
        worker.stop(0)
        thread.join()


@contextmanager
def locking(address, *keys):
    with engine_for(address) as engine, engine.begin() as connection:
        table = sa.table(f"{address.namespace}_records", sa.column("key"))
        for key in keys:
            assert connection.execute(sa.select(table).where(table.c.key == key).with_for_update()).all()
        yield


def states(cron, *jobs):
    return [cron.get_job(job.id).state for job in jobs]


def test_each_kind_of_work_goes_on_around_its_locked_records(cron, address, clock, ran):
    """One piece of each kind needs a locked record, and comes before another that does not."""
    may_end, started = threading.Event(), threading.Semaphore(0)

    @task
    def slow(with_step: bool = False):
        started.release()
        may_end.wait(30)
        if with_step:
            current_job().step("step", lambda: None)

    @task
    def plain(): ...

    on("event")(ran.append)
    clock.advance(0)
    with working(cron):
        keyed, stepping, free = slow.using(unique="key").enqueue(), slow.enqueue(True), slow.enqueue(True)
        for _ in range(3):
            assert started.acquire(timeout=30)
        expiring = [plain.using(queue="paused", delay=5, expires=1).enqueue() for _ in range(2)]
        cron.pause(queue="paused")
        parent = plain.using(delay=5).enqueue()
        for name in "locked", "free":
            cron.schedule_single_event(clock() + 4 + (name == "free"), "event", [name])
        event = cron.runtime.store.scan(list(cron.runtime.store.lanes("live|schedule|")), 1)[0]

        locked = unique.key_of(keyed.data), stepping.record.key, expiring[0].record.key, parent.record.key
        with locking(address, event.key, *locked):
            may_end.set()
            child = plain.using(after=parent).enqueue()
            others = [free, plain.using(after=free).enqueue(), *plain.enqueue_many([{}] * 50)]
            clock.advance(7)
            cron.runtime.notifier.notify()
            wait_for(lambda: set(states(cron, *others)) == {"done"} and ran, timeout=9)
            wait_for(lambda: states(cron, expiring[1]) == ["failed"], timeout=9)
            assert ran == ["free"] and states(cron, keyed, stepping) == ["running"] * 2

        wait_for(lambda: set(states(cron, keyed, stepping, parent, child)) == {"done"} and len(ran) == 2)
        wait_for(lambda: states(cron, expiring[0]) == ["failed"])
        assert [len(job.refresh().history) for job in (keyed, stepping)] == [1, 1]


def test_callers_that_wait_for_a_key_leave_connections_for_the_others(address):
    cron = PseudoCron(**address.settings)

    @task
    def reindex(): ...

    debounced = reindex.using(unique="all", debounce=60)
    debounced.enqueue()
    with engine_for(address) as engine, ThreadPoolExecutor(MAX_CONNECTIONS + 1) as pool:
        with Session(engine) as session, session.begin():
            debounced.using(session=session).enqueue()
            waiting = [pool.submit(debounced.enqueue) for _ in range(MAX_CONNECTIONS + 1)]
            job = reindex.enqueue()
            assert cron.run_due() == 1 and job.refresh().state == "done"
            assert not any(one.done() for one in waiting)
        assert all(one.result().duplicate for one in waiting)


def test_a_caller_gives_up_with_the_reason(cron, address, monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE", 0)
    cron.update_option("name", 1)
    with locking(address, "option:name"), pytest.raises(StoreError, match="kept a record locked"):
        cron.update_option("name", 2)
    assert cron.get_option("name") == 1


def test_a_locked_event_holds_up_no_later_job(cron, address, clock):
    on("event")(lambda: None)
    cron.schedule_single_event(clock(), "event")
    event = cron.runtime.store.scan(list(cron.runtime.store.lanes("live|schedule|")), 1)[0]
    plain = task(name="plain")(lambda: None)
    delayed = plain.using(delay=1).enqueue()  # a spare thread tries only this one of its task
    clock.advance(2)
    job = plain.enqueue()
    with locking(address, event.key, delayed.record.key), working(cron):
        wait_for(lambda: states(cron, job) == ["done"], timeout=9)
