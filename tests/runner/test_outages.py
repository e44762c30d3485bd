"""The store is locked, full or out of reach."""

import os
import signal
import time

import pytest

from pseudocron import PseudoCron, job_finished
from pseudocron.jobs.snapshot import Snapshot, read_lease
from pseudocron.model import lanes
from pseudocron.model.errors import StoreError
from pseudocron.model.record import FOREVER, new_rev
from tests.runner.parts import holders, only_on, outcomes, serve, visit
from tests.support.crew import note, work
from tests.support.locking import locked
from tests.support.proxy import Proxy
from tests.support.stores import NETWORKED
from tests.support.waiting import wait_for


@pytest.fixture
def proxy(address):
    with Proxy(address.url) as found:
        yield found


def site_mid_job(crew, queue, **settings):
    job, behind = queue.add_task_to_queue("hold", "a"), queue.add_task_to_queue("note", "behind")
    site = crew.start(serve, threads=1, **settings)
    visit(crew, site)
    holders(crew, "a")
    return site, job, behind


def assert_nothing_was_lost_or_charged(crew, job, behind):
    assert [(outcomes(one.wait(60)), one.attempts) for one in (job, behind)] == [(["done"], 1)] * 2
    assert len(crew.notes()) == 2


@only_on("sqlite")
def test_a_locked_store_holds_up_no_page(crew, queue, address):
    site, job, behind = site_mid_job(crew, queue, lock_ttl=4)  # so that a renewal waits too
    with locked(address):
        (crew.folder / "a").touch()
        # A page that waited for the store would wait until it gave up, since the lock outlasts them all.
        for _ in range(30):
            assert visit(crew, site) == "home"
            time.sleep(0.05)
        assert job.refresh().state == "running"
    assert_nothing_was_lost_or_charged(crew, job, behind)


@only_on("sqlite")
def test_a_lock_that_outlasts_the_lease_gets_no_job_stolen(crew, queue, address):
    site, job, behind = site_mid_job(crew, queue, lock_ttl=2)
    visit(crew, crew.start(serve))
    wait_for(lambda: job.refresh().started_at)
    with locked(address):
        wait_for(lambda: Snapshot(queue.runtime).leases[0][0].at < queue.runtime.now())
        time.sleep(2)  # the other site sees the expired lease, and waits for the lock
        os.kill(site.pid, signal.SIGSTOP)  # so that the other site is sure to write first
    time.sleep(0.1)
    os.kill(site.pid, signal.SIGCONT)
    (crew.folder / "a").touch()
    assert_nothing_was_lost_or_charged(crew, job, behind)


@only_on("sqlite", "files")
def test_a_full_disk_fails_no_page_and_costs_no_attempt(crew, queue):
    site, job, behind = site_mid_job(crew, queue)
    visit(crew, site, "/disk/full")
    (crew.folder / "a").touch()
    wait_for(lambda: visit(crew, site, "/troubled"))
    assert {visit(crew, site) for _ in range(20)} == {"home"}
    visit(crew, site, "/disk/free")
    assert_nothing_was_lost_or_charged(crew, job, behind)


@only_on(*NETWORKED)
def test_an_outage_longer_than_the_lease_repeats_nothing_on_a_lone_site(crew, queue, proxy):
    site, job, behind = site_mid_job(crew, queue, store=proxy.url, lock_ttl=1)
    proxy.cut()
    (crew.folder / "a").touch()
    wait_for(lambda: not Snapshot(queue.runtime).leases[0])
    proxy.restore()
    assert_nothing_was_lost_or_charged(crew, job, behind)
    assert visit(crew, site) == "home"


@only_on("postgres")
def test_the_first_host_back_from_an_outage_steals_no_job(crew, queue, address, proxy):
    job = queue.add_task_to_queue("hold", "a")
    crew.start(work, store=proxy.url, lock_ttl=1)
    holders(crew, "a")
    with Proxy(address.url) as ours:
        ours.cut()
        first = PseudoCron(store=ours.url, namespace=address.namespace, lock_ttl=6)
        with pytest.raises(StoreError):
            first.get_option("x")
        proxy.cut()
        time.sleep(2.1)  # more than a third of our lease, and more than all of theirs
        ours.restore()
        first.run_due()
        assert job.refresh().state == "running"
        wait_for(lambda: first.run_due() or job.refresh().state == "waiting")  # the reprieve has an end
        first.close()


@only_on(*NETWORKED)
def test_cutting_the_connection_mid_drain_loses_and_repeats_nothing(crew, queue, proxy):
    jobs = queue.add_tasks_to_queue("note", range(1600))
    site = crew.start(serve, store=proxy.url)
    visit(crew, site)
    for mark, fault in enumerate([proxy.lose_next_reply, proxy.cut, proxy.freeze, proxy.lose_next_reply]):
        wait_for(lambda mark=mark: len(crew.notes()) > mark * 300)
        fault()
        for _ in range(10):
            assert visit(crew, site) == "home"
            time.sleep(0.02)
        proxy.restore()
    wait_for(lambda: not queue.find_jobs(state=["waiting", "running"], limit=1), 60)
    assert sorted(map(int, crew.notes())) == list(range(len(jobs)))
    assert {job.attempts for job in queue.find_jobs(state="done", limit=5000)} == {1}


@only_on(*NETWORKED)
def test_a_worker_waits_for_a_store_that_is_down_at_its_start(crew, queue, proxy):
    proxy.cut()
    job = queue.add_task_to_queue("note", "x")
    crew.start(work, store=proxy.url)
    wait_for(lambda: "Cannot run due jobs" in crew.output)
    proxy.restore()
    assert job.wait(30).state == "done"


def work_and_say_when_recorded(cron):
    with job_finished.connected_to(lambda _, job: note(job.id, "recorded")):
        work(cron, 600)


@only_on("redis")
def test_an_idle_worker_stops_without_waiting_for_the_store(crew, queue, proxy):
    worker = crew.start(work_and_say_when_recorded, store=proxy.url, lock_ttl=600)
    queue.add_task_to_queue("note", "x")
    wait_for(lambda: crew.notes("recorded"))  # until the worker has the store's reply, it is not idle
    proxy.cut()
    wait_for(lambda: "cannot use the store" in crew.output.lower())
    worker.terminate()
    worker.join(30)
    assert worker.exitcode == 0


@only_on("sqlite")
def test_a_worker_finds_a_claim_that_it_never_heard_of(crew, queue):
    job = queue.add_task_to_queue("note", "x", delay=3600)
    crew.start(work, lock_ttl=3)
    (runner,) = wait_for(lambda: Snapshot(queue.runtime).leases[0])
    lane = lanes.RUNNING + read_lease(runner.body).token
    assert queue.runtime.store.claim([job.record.lane], FOREVER, 1, lane, new_rev())
    wait_for(lambda: job.refresh().state == "waiting")
    assert job.history == []
