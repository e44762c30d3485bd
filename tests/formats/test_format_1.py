"""Stores that commit 1117eaf wrote open whole, and their work gets done.

tests/data/format1/write.py says what each label stands for.
"""

import threading
import time
from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest

from pseudocron.testing import Harness
from tests.data import reading
from tests.formats.site import FORMAT_1, on_sqlite

TYPED = [
    datetime(2026, 1, 2, 3, 4, tzinfo=UTC),
    date(2026, 1, 2),
    UUID(int=7),
    Decimal("1.50"),
    "é'\\%😀",
    None,
]
DAY = 86400

# The work that is due when the store is opened.
DUE = [
    *("due", "due typed", "due large", "due event", "priority -5", "priority 0", "priority 5"),
    *("expires later", "release pending", "approved/pay", "crashed and approved"),
    *("held plain", "after held", "held order/bob", "held order/cy", "held event", "held hourly event"),
    *("limited 0", "limited 1", "limited 2", "limited 3"),
    *("keyed a 0", "keyed a 1", "keyed a 2", "keyed b 0", "keyed b 1"),
]


@pytest.fixture
def folder():
    return FORMAT_1


def test_everything_reads_back_whole(site):
    cron, saved = site.cron, site.saved
    jobs = reading.jobs(cron)
    assert jobs.keys() == saved["jobs"].keys()
    del jobs["third link"]  # it can never run, so it may have been ended already
    for label, job in jobs.items():
        if site[label].data.blockers:
            job["progress"] = None  # it now counts its parents
        assert job == saved["jobs"][label]
    states = {job.state for job in cron.find_jobs(limit=1000)}
    assert states == {"waiting", "running", "done", "failed", "review", "cancelled"}
    assert site["done large"].result == site["due large"].args["value"] == site.shop.LARGE
    assert site["done typed"].result == site["due typed"].args["value"] == TYPED
    assert [job.id for job in cron.find_jobs(name="plain", unique="delayed")] == [site["delayed"].id]
    assert len(cron.find_jobs(queue="ranked")) == 3

    assert reading.events(cron) == saved["events"]
    hourly = cron.get_scheduled_event("remind", ["hourly event"])
    assert (hourly.timestamp, hourly.schedule) == (site.shop.FROZEN_AT + 3600, "hourly")
    assert cron.get_job(hourly.last_job_id).state == "done"
    statuses = {row["name"]: row["status"] for row in reading.listing("schedule", "name,status")}
    assert statuses == {"digest": "ok", "shop.nightly": "ok", "report": "paused", "retired": "orphaned"}

    assert cron.get_option("settings") == {"typed": TYPED}
    assert [cron.get_transient(name) for name in ("rates", "lasting", "stale")] == [
        {"EUR": 1.08},
        "kept",
        None,
    ]
    assert not cron.acquire_lock("import")
    # The old token opens the metrics, so the secret is the same.
    assert reading.totals(site.shop.app, site.token).items() >= site.totals.items()

    site.shop.clock.advance(600)
    assert [cron.get_transient(name) for name in ("rates", "lasting")] == [None, "kept"]
    assert cron.acquire_lock("import")


def test_each_piece_of_work_is_done_once_and_on_time(site):
    cron = site.cron
    assert site.run_at(60) == sorted(DUE)
    assert site.states("expired", "deletion pending", "held once") == ["failed", "cancelled", "review"]
    assert [attempt.outcome for attempt in site["held plain"].history] == ["lost", "done"]
    assert site["due large"].result == site.shop.LARGE
    assert site["approved"].result == {"by": "finance"}

    # Retries, which skip their finished steps and callbacks, and still get their results.
    assert site.run_at(299) == []
    assert site.run_at(300) == ["fetch/parse", "order/cy", "retrying", "signup/profile"]
    for label in ("order", "held order"):
        assert site[label].result == [f"did {label}/{step}" for step in ("charge", "ann", "bob", "cy")]
    assert site["fetch"].result == ["did fetch/download", "did fetch/parse"]
    assert site["signup"].result == "did signup/save profile"
    assert site["retrying"].attempts == 2

    # Two starts in any ten minutes, and two were spent.
    assert site.run_at(599) == []
    second, third = site.run_at(600), site.run_at(1200)
    assert (len(second), sorted(second + third)) == (2, ["rated 2", "rated 3", "rated 4"])

    assert site.run_at(1799) == []
    assert site.run_at(1800) == ["after after three", "after three", "delayed"]

    # What waits for a person.
    assert cron.resume("held_back") and cron.resume(queue="bulk")
    site["failed"].retry()
    site["cancelled"].retry()
    site["review"].approve("yes")
    site["crashed once"].approve()
    site["held once"].reject()
    cron.add_action("my_execute_task_unknown", lambda args: site.shop.work(args["label"]))
    assert site.run_at(1801) == [
        *("after failed", "cancelled", "crashed once", "failed", "paused queue", "paused task"),
        *("review/pay", "suspect", "unhandled"),
    ]

    ended = {label: site[label].state for label in site.saved["jobs"] if label != "third link"}
    assert {label: state for label, state in ended.items() if state != "done"} == {
        **dict.fromkeys(["expired", "expires paused", "expires blocked"], "failed"),
        **dict.fromkeys(["rejected", "second link", "deletion pending", "held once"], "cancelled"),
    }


@on_sqlite
def test_events_and_schedules_keep_their_times(site):
    cron, first = site.cron, site.shop.FROZEN_AT + DAY
    hourly = ["digest", "held hourly event", "hourly event"]
    assert "digest" not in site.run_at(3599)
    assert [label for label in site.run_at(3600) if "rated" not in label] == [*hourly, "nightly"]
    reading.command("schedule", "resume", "report")
    assert [label for label in site.run_at(7200) if "rated" not in label] == [*hourly, "report"]

    assert not cron.schedule_event(first, "hourly", "remind", ["hourly event"])
    for number in range(12):
        assert not cron.schedule_single_event(first + number * 1000 + 1, "remind", ["one of twelve"])
    assert cron.unschedule_event(first + 10_000, "remind", ["one of twelve"])
    assert site.run_at(DAY + 8000).count("one of twelve") == 9
    assert cron.next_scheduled("remind", ["one of twelve"]) == first + 9000
    assert site.run_at(DAY + 11_000).count("one of twelve") == 2
    assert cron.next_scheduled("remind", ["one of twelve"]) is None


@on_sqlite
def test_limits_hold_and_no_slot_has_leaked(site):
    running, most, guard = Counter(), Counter(), threading.Lock()

    def count(label):
        group = label.rpartition(" ")[0]
        with guard:
            running[group] += 1
            most[group] = max(most[group], running[group])
        time.sleep(0.02)  # gives the others time to pass a limit that does not hold
        with guard:
            running[group] -= 1

    site.shop.during = count
    assert site.run_at(60) == sorted(DUE)
    assert most["limited"] <= 2
    assert most["keyed a"] == most["keyed b"] == 1

    together = threading.Barrier(4, timeout=20)
    site.shop.during = lambda label: together.wait()
    jobs = [site.shop.limited.enqueue("new") for _ in range(2)]
    jobs += [site.shop.keyed.enqueue("new", account) for account in "ab"]
    site.run_at(60)
    assert [job.refresh().state for job in jobs] == ["done"] * 4


@on_sqlite
def test_unique_keys_and_priorities_hold(site):
    def holder(key, task=site.shop.plain):
        job = task.using(unique=key, delay=DAY).enqueue("new")
        return job.id if job.duplicate else None

    assert holder("delayed") == site["delayed"].id
    assert holder("review", site.shop.refund) == site["review"].id
    assert holder("kept") == site["key kept"].id
    assert holder("freed") is None
    assert holder("failed") is None

    Harness(site.cron).drain()
    ranked = [label for label in site.shop.calls if label.startswith("priority")]
    assert ranked == ["priority -5", "priority 0", "priority 5"]

    site.run_at(1801)
    assert holder("delayed") is None
    assert holder("kept") is None
    assert holder(7) == site["key kept forever"].id


@on_sqlite
def test_jobs_that_can_never_run_are_ended(site):
    site.run_at(601)
    assert site.states("third link", "expires paused", "expires blocked") == ["cancelled", "failed", "failed"]
    assert not site.shop.plain.using(unique="third").enqueue("new").duplicate
