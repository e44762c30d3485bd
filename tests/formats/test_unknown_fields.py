"""A newer version may share the store, so a rewrite keeps the fields that this one does not know."""

import json

import pytest

from pseudocron import NeedsReview, Retry, add_action, current_job, recurring, task
from pseudocron.admin import schedules
from pseudocron.model.record import new_rev
from pseudocron.testing import Harness
from tests.support.spying import all_records

NEWER = {"from": ["a newer version", 1.5, None]}


class NewerVersion:
    """Adds a field to stored records, and notes each rewrite that drops it."""

    def __init__(self, cron):
        self._cron, self._write = cron, cron.runtime.store.write
        self._marked = set()
        self.kept, self.dropped = set(), set()  # the kinds of record, by the start of their keys
        cron.runtime.store.write = self._checked_write

    def mark(self, *kinds):
        records = [one for one in all_records(self._cron) if one.key.partition(":")[0] in kinds]
        for record in records:
            record.body = json.dumps(json.loads(record.body) | {"newer": NEWER})
        assert self._write([], records, [], new_rev())
        self._marked |= {record.key for record in records}

    def _checked_write(self, creates, updates, deletes, rev):
        for record in updates:
            if record.key in self._marked:
                whole = json.loads(record.body).get("newer") == NEWER
                (self.kept if whole else self.dropped).add(record.key.partition(":")[0])
        self._marked -= {record.key for record in deletes}
        return self._write(creates, updates, deletes, rev)


@pytest.fixture
def newer(local_cron):
    return NewerVersion(local_cron)


def test_through_a_jobs_whole_life(local_cron, clock, newer):
    errors = [OSError, Retry, NeedsReview("?"), NeedsReview("?")]

    @task(backoff=10, concurrency_key="account")
    def work(account):
        job = current_job()
        job.progress(len(errors))
        job.step(f"step {len(errors)}", str)
        if errors:
            raise errors.pop(0)
        return "x" * 1000

    add_action("my_execute_task_plain", lambda _: None, max_attempts=1)
    job, blocked = work.using(delay=5).enqueue_many([{"account": "a"}] * 2)
    child = local_cron.add_task_to_queue("plain", after=job)
    expiring = local_cron.add_task_to_queue("plain", after=job, expires=15)
    orphan = local_cron.add_task_to_queue("plain", after=blocked)
    newer.mark("job")
    blocked.delete()
    job.run_now().cancel().retry()
    for _ in range(3):
        local_cron.run_due()
        clock.advance(10)
    job.reject().retry()
    local_cron.run_due()
    job.approve()
    local_cron.run_due()
    states = [one.refresh().state for one in (job, child, expiring, orphan)]
    assert states == ["done", "done", "failed", "cancelled"]
    assert (newer.kept, newer.dropped) == ({"job"}, set())


def test_in_limits_and_dependencies(local_cron, clock, newer):
    @task(rate=(2, 60))
    def rated(): ...

    rated.enqueue()
    local_cron.run_due()
    rated.using(after=rated.enqueue()).enqueue()
    newer.mark("limit", "after")
    assert local_cron.run_due() == 1
    assert (newer.kept, newer.dropped) == ({"limit", "after"}, set())


def test_in_a_unique_key_that_outlasts_its_job(local_cron, newer):
    @task(unique_for=60)
    def work(): ...

    work.using(unique="k").enqueue()
    newer.mark("unique")
    local_cron.run_due()
    assert (newer.kept, newer.dropped) == ({"unique"}, set())


def test_in_a_schedule(local_cron, newer):
    recurring("hourly", name="s")(lambda: None)
    harness = Harness(local_cron)
    harness.advance(1)
    newer.mark("schedule")
    harness.advance(3600)
    schedules.run_now(local_cron.runtime, "schedule:s")
    for paused in True, False:
        schedules.set_paused(local_cron.runtime, "schedule:s", paused)
    assert (newer.kept, newer.dropped) == ({"schedule"}, set())


def test_in_an_event(local_cron, clock, newer):
    add_action("h", lambda: None)
    local_cron.schedule_event(clock(), "hourly", "h")
    newer.mark("event")
    local_cron.run_due()
    assert (newer.kept, newer.dropped) == ({"event"}, set())
    local_cron.reschedule_event(clock() + 5, "hourly", "h")
    assert newer.dropped == set()
