"""History stays within its bound while jobs keep ending."""

import pytest

from pseudocron import (
    PseudoCron,
    add_task_to_queue,
    find_jobs,
    task,
)
from pseudocron.jobs import pruning
from pseudocron.runner.runner import one_off

KEEP, NEEDED = 40, 60


@pytest.fixture
def site(sqlite_address, clock, monkeypatch):
    monkeypatch.setattr(pruning, "_CHUNK", 10)
    return PseudoCron(clock=clock, history_count=KEEP, **sqlite_address.settings)


@pytest.fixture
def part(site):
    return task(lambda: None, name="part")


@pytest.fixture
def dependant(site, clock, part):
    """It needs the oldest jobs in history, which are more than the bound."""
    job = part.using(after=part.enqueue_many([{}] * NEEDED), delay=86_400).enqueue()
    site.run_due()
    clock.advance(1)
    return job


def history(site):
    return len(site.find_jobs(state="done", limit=1000))


def test_needed_parents_do_not_stall_pruning(site, dependant):
    peaks = []
    task(lambda: peaks.append(history(site)), name="sample").enqueue_many([{}] * 200)
    one_off(site.runtime.services, threads=0).drain()  # one job at a time, so that the samples are exact
    assert len(peaks) == 200
    assert max(peaks) <= NEEDED + KEEP + 10


def test_needed_parents_do_not_count_against_newer_history(site, part, dependant):
    part.enqueue_many([{}] * 200)
    site.run_due()
    assert NEEDED + KEEP - KEEP // 20 <= history(site) <= NEEDED + KEEP


def test_parents_are_pruned_once_they_are_no_longer_needed(site, clock, part, dependant):
    dependant.run_now()
    site.run_due()
    clock.advance(60)
    part.enqueue_many([{}] * 5)
    site.run_due()
    assert history(site) <= KEEP


def test_a_delete_whose_reply_was_lost_succeeds(local_cron, monkeypatch):
    job, store = add_task_to_queue("work"), local_cron.runtime.store
    write = store.write
    monkeypatch.setattr(store, "write", lambda *changes: write(*changes) and write(*changes))
    job.delete()
    assert find_jobs() == []
