"""The migration loses nothing to a kill, to a second process, or to old code that is still writing."""

import json
import os
import signal
from itertools import count
from pathlib import Path

import pytest

from pseudocron import current_job, migration, task
from pseudocron.model import lanes
from pseudocron.model.record import new_rev
from tests.data import reading
from tests.formats.site import FORMAT_1, load_shop, on_sqlite
from tests.formats.test_format_1 import DUE
from tests.support.crew import Crew, note
from tests.support.spying import all_records
from tests.support.waiting import wait_for

OLD_LANES = lanes.OLD_WAITING, lanes.OLD_RUNNING, lanes.OLD_EVENTS, lanes.OLD_LIMITS
CHUNK = 5  # so that these small stores take many writes


class Killed(BaseException):
    pass


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(migration, "_CHUNK", CHUNK)
    monkeypatch.setattr(migration, "_CHUNK_OF_ENDED", CHUNK)
    return FORMAT_1


def assert_whole(site):
    """Everything is there, and each piece of work is done once and on time."""
    assert reading.events(site.cron) == site.saved["events"]
    assert site.run_at(60) == sorted(DUE)
    assert site["done large"].result == site.shop.LARGE
    assert site.run_at(300) == ["fetch/parse", "order/cy", "retrying", "signup/profile"]
    assert site.run_at(599) == []  # the rate's starts have carried over
    assert len(site.run_at(600)) == 2
    ended = site.states("third link", "expires paused", "expires blocked")
    assert ended == ["cancelled", "failed", "failed"]
    assert not [record.key for record in all_records(site.cron) if record.lane.startswith(OLD_LANES)]


def test_a_kill_before_and_after_each_write(site):
    runtime, writes = site.cron.runtime, count()
    write = runtime.store.write

    def dying(*args):
        if next(writes) % 2:
            assert write(*args)
        raise Killed

    runtime.store.write = dying
    for kills in range(1000):  # noqa: B007
        try:
            migration.finish(runtime)  # with no memory, as in a new process
            break
        except Killed:
            pass
    runtime.store.write = write
    assert 20 < kills < 999
    assert_whole(site)


def migrate(_cron, address, fatal_write=None):
    migration._CHUNK = migration._CHUNK_OF_ENDED = CHUNK
    runtime, writes = load_shop(FORMAT_1).connect(address.url, address.namespace).runtime, count(1)
    write = runtime.store.write

    def writing(*args):
        number = next(writes)
        if number == fatal_write:
            os.kill(os.getpid(), signal.SIGKILL)
        if number == 1 and not fatal_write:  # both have read the same records by then
            note("ready")
            wait_for(lambda: Path("notes.log").read_text().count("ready") == 2)
        return write(*args)

    runtime.store.write = writing
    migration.finish(runtime)


def no_handlers():
    pass


@pytest.fixture
def crew(tmp_path):
    with Crew(tmp_path, no_handlers) as found:
        yield found
    print(found.output[-5000:])


@pytest.mark.parametrize("address", ["sqlite", "files"], indirect=True)
def test_a_real_kill_in_the_middle(site, crew, restored):
    process = crew.start(migrate, restored, 10)
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    assert_whole(site)


def test_two_processes_at_once(site, crew, restored):
    processes = [crew.start(migrate, restored) for _ in range(2)]
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0]
    assert_whole(site)


def withhold(site, wanted):
    """Take records out of the store. Returns a function that writes them again, as old code would."""
    store, records = site.cron.runtime.store, [one for one in all_records(site.cron) if wanted(one)]
    assert records and store.write([], [], records, new_rev())
    return lambda: store.write(records, [], [], new_rev())


@on_sqlite
def test_jobs_and_events_that_arrive_afterwards(site):
    write_again = withhold(site, lambda record: record.lane.startswith((lanes.OLD_WAITING, lanes.OLD_EVENTS)))
    migration.finish(site.cron.runtime)
    assert write_again()
    assert_whole(site)


@on_sqlite
def test_an_event_that_arrives_afterwards_can_be_found_and_removed_at_once(site):
    write_again = withhold(site, lambda record: record.lane.startswith(lanes.OLD_EVENTS))
    assert site.cron.next_scheduled("remind", ["due event"]) is None
    assert write_again()
    assert site.cron.clear_scheduled_hook("remind", ["due event"]) == 1
    assert "due event" not in site.run_at(60)


@on_sqlite
def test_a_dependant_that_arrives_afterwards_does_not_run_once_expired(site):
    key = site["expires blocked"].record.key
    write_again = withhold(site, lambda record: record.key == key)
    site.run_at(60)
    assert write_again()
    assert "expires blocked" not in site.run_at(1800)
    assert site["expires blocked"].state == "failed"


def test_a_slot_is_freed_although_old_code_cancelled_the_running_job(local_cron):
    @task(concurrency=1)
    def limited(first):
        if first:  # format 1 takes our running jobs for waiting ones, and knows nothing of our limits
            store, key = local_cron.runtime.store, current_job().record.key
            record = store.get([key])[key]
            fields = json.loads(record.body)
            record.body = json.dumps({"hook": fields["hook"], "created": fields["created"]})
            record.lane = lanes.name(lanes.CANCELLED, fields["hook"])
            assert store.write([], [record], [], new_rev())

    jobs = [limited.enqueue(True), limited.enqueue(False)]
    local_cron.run_due()
    assert [job.refresh().state for job in jobs] == ["cancelled", "done"]


def test_an_old_runner_is_shown_no_news_of_a_parent_that_can_never_run(local_cron, monkeypatch):
    """A runner on format 1 takes every record in its lane of releases for a parent's success."""
    task(name="link")(lambda: None)
    chain = [local_cron.add_task_to_queue("link", {}, delay=60)]
    for _ in range(2):
        chain.append(local_cron.add_task_to_queue("link", {}, after=chain[-1:]))
    local_cron.run_due()
    store, seen = local_cron.runtime.store, set()
    write = store.write

    def write_and_look(*args):
        written = write(*args)
        seen.update(record.lane for record in all_records(local_cron))
        return written

    monkeypatch.setattr(store, "write", write_and_look)
    chain[0].delete()
    assert chain[2].refresh().state == "cancelled"
    assert seen and "live|release" not in seen
