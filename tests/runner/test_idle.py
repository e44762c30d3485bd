"""An idle site or worker leaves a store that can push alone, and misses nothing by it."""

import queue
import signal
import time

import pytest

from pseudocron import PseudoCron, on, recurring
from pseudocron.jobs.snapshot import Snapshot, read_lease
from pseudocron.model.record import SECOND
from pseudocron.site import notifier as notifiers
from pseudocron.stores.sql import server_store
from pseudocron.web import timer
from tests.runner.parts import only_on
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

can_push = only_on("postgres", "redis")


@pytest.fixture
def proxy(address):
    with Proxy(address.url) as found:
        yield found


class Site:
    """Its timer is quick, and once asleep it never looks by itself."""

    def __init__(self, url, address, monkeypatch):
        monkeypatch.setattr(timer, "FRESH", 0.02)
        monkeypatch.setattr(timer, "LONG_POLL", 3600)
        monkeypatch.setattr(notifiers, "AWAKE_SECONDS", 0.1)
        self._monkeypatch = monkeypatch
        self.ran, self.looks = queue.SimpleQueue(), 0
        on("my_execute_task_note")(self.ran.put)
        self.cron = PseudoCron(store=url, namespace=address.namespace, trigger="thread")
        store = self.cron.runtime.store
        lanes = store.lanes

        def counted(prefix):
            self.looks += 1
            return lanes(prefix)

        store.lanes = counted

    def falls_asleep(self):
        def makes_no_look():
            before = self.looks
            time.sleep(0.15)
            return self.cron.runtime.notifier.may_sleep and self.looks == before

        wait_for(makes_no_look)

    def stays_awake_once_woken(self):
        self._monkeypatch.setattr(notifiers.Notifier, "note_work", lambda _: self._stay_awake())

    def _stay_awake(self):
        self._monkeypatch.setattr(notifiers, "AWAKE_SECONDS", 3600)


@pytest.fixture
def site(address, proxy, monkeypatch):
    monkeypatch.setattr(server_store, "PING_SECONDS", 0)
    found = Site(proxy.url, address, monkeypatch)
    found.cron.start()
    found.falls_asleep()
    yield found
    found.cron.close()


@pytest.fixture
def producer(address):
    return PseudoCron(**address.settings)


@can_push
def test_a_sleeping_site_starts_new_and_delayed_jobs(site, producer):
    producer.add_task_to_queue("note", "later", delay=0.3)
    assert site.ran.get(timeout=30) == "later"
    site.falls_asleep()
    producer.add_task_to_queue("note", "now")
    assert site.ran.get(timeout=30) == "now"


@only_on("redis")
def test_a_sleeping_site_notices_what_is_registered_late(site):
    recurring(0.1, name="late")(lambda: site.ran.put("tick"))
    assert site.ran.get(timeout=30) == "tick"


@can_push
def test_a_site_whose_listener_is_cut_off_polls(site, proxy, producer, monkeypatch):
    monkeypatch.setattr("pseudocron.stores.notifications.LONGEST_PAUSE", 3600)
    monkeypatch.setattr("pseudocron.stores.notifications.SHORTEST_PAUSE", 3600)
    producer.runtime.notifier.notify()  # the listener takes up the new pause
    looks = site.looks
    wait_for(lambda: site.looks > looks)
    site.falls_asleep()
    proxy.cut()
    proxy.restore()
    producer.add_task_to_queue("note", "unheard")
    assert site.ran.get(timeout=30) == "unheard"
    assert not site.cron.runtime.notifier.may_sleep


@can_push
def test_a_producer_that_dies_before_it_notifies_strands_nothing(site, address, project):
    site.stays_awake_once_woken()
    code = """
import os
from pseudocron import PseudoCron
cron = PseudoCron(produce_only=True)
cron.runtime.notifier.notify = lambda: os.kill(os.getpid(), 9)
cron.add_task_to_queue("note", "last words")
"""
    assert project.start("python", "-c", code, environ=address.environ).wait() == -signal.SIGKILL
    assert site.ran.get(timeout=30) == "last words"


@only_on("redis")
def test_a_runner_that_starts_and_dies_while_others_sleep_is_noticed(site, address, producer, project):
    job = producer.add_task_to_queue("elsewhere")  # which the site cannot run
    site.falls_asleep()
    site.stays_awake_once_woken()
    code = """
import os
from pseudocron import PseudoCron, on
on("my_execute_task_elsewhere")(lambda _: os.kill(os.getpid(), 9))
PseudoCron(lock_ttl=1).run_due()
"""
    assert project.start("python", "-c", code, environ=address.environ).wait() == -signal.SIGKILL
    wait_for(lambda: producer.get_job(job.id).state != "running")


WEB = """
import os
from pseudocron import PseudoCron, on
from pseudocron.runner import dispatcher
from pseudocron.site import notifier

notifier.AWAKE_SECONDS, dispatcher.IDLE_POLL = 0.2, 0.05
cron = PseudoCron(lock_ttl=1)
on("my_execute_task_note")(note)
on("my_execute_task_die")(lambda _: os.kill(os.getpid(), 9))
"""


def start_worker(project, address):
    project.write("web.py", WEB)
    return project.start("python", "-m", "pseudocron", "--app", "web", "worker", environ=address.environ)


def lease_seconds(cron):
    return [read_lease(record.body).ttl / SECOND for record in Snapshot(cron.runtime).leases[0]]


def test_an_idle_worker_leaves_sqlites_file_whole(sqlite_address, project, tmp_path):
    cron = PseudoCron(produce_only=True, **sqlite_address.settings)
    cron.add_task_to_queue("note", "find-me", delay=3600)
    start_worker(project, sqlite_address)
    wait_for(lambda: project.start("grep", "-q", "find-me", tmp_path / "store/jobs.db").wait() == 0)


@can_push
def test_a_resting_worker_starts_jobs_and_does_so_on_a_short_lease(address, project):
    worker, cron = start_worker(project, address), PseudoCron(produce_only=True, **address.settings)
    wait_for(lambda: lease_seconds(cron) == [180])
    cron.add_task_to_queue("note", "heard")
    wait_for(project.notes)
    cron.add_task_to_queue("die", delay=1)  # falls due while it rests again
    assert worker.wait(30) == -signal.SIGKILL
    wait_for(lambda: lease_seconds(cron) == [])
    cron.close()
