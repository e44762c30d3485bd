"""Writes the stores. It runs only against commit 1117eaf: see ../README.md."""

import os
import signal
import time
from datetime import UTC, date, datetime
from decimal import Decimal
from unittest.mock import patch
from uuid import UUID

import shop
from shop import FROZEN_AT, LARGE

from pseudocron import recurring
from tests.data import reading, writing

TYPED = [
    datetime(2026, 1, 2, 3, 4, tzinfo=UTC),
    date(2026, 1, 2),
    UUID(int=7),
    Decimal("1.50"),
    "é'\\%😀",
    None,
]
DAY = 86400

jobs = {}


@recurring("hourly", name="retired")
def retired():
    """The shop no longer declares this schedule."""


def add(task, label, args=None, **options):
    jobs[label] = task.using(**options).enqueue(label, **args or {})
    return jobs[label]


def run(cron, failing=()):
    def during(label):
        if label in failing:
            raise OSError(f"{label} is down")

    with patch.object(shop, "during", during):
        cron.run_due()


def run_and_die(cron, hanging):
    """Kill a runner that holds these jobs, between the success of a parent and the release of its child."""

    def during(label):
        if label in hanging:
            time.sleep(600)
        while label == "last parent" and not set(hanging) <= set(shop.calls):
            time.sleep(0.01)
        if label == "last parent":
            time.sleep(1.5)  # for the runner to note the starts, and turn away the jobs over a limit

    def runner():
        shop.calls.clear()
        shop.during = during
        with patch("pseudocron.runner.shift.release_some", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
            cron.run_due()

    parent = add(shop.plain, "last parent", priority=100)
    add(shop.plain, "release pending", after=parent)
    assert writing.in_another_process(runner) == -signal.SIGKILL


def an_earlier_crash(cron):
    add(shop.once, "crashed once")
    add(shop.once, "crashed and approved")
    add(shop.plain, "suspect", queue="bulk")
    run_and_die(cron, ["crashed once", "crashed and approved", "suspect"])
    cron.pause(queue="bulk")
    cron.pause("held_back")
    reading.command("schedule", "pause", "report")


def jobs_that_have_run(cron):
    add(shop.plain, "done")
    add(shop.echo, "done typed", {"value": TYPED})
    add(shop.echo, "done large", {"value": LARGE})
    add(shop.plain, "failed", max_attempts=1, unique="failed")
    add(shop.plain, "cancelled").cancel()
    add(shop.plain, "retrying", max_attempts=5)
    add(shop.plain, "key freed", unique="freed")
    add(shop.plain, "key kept", unique="kept", unique_for=1800)
    add(shop.plain, "key kept forever", unique=7, unique_for="forever")
    add(shop.refund, "review", unique="review")
    add(shop.refund, "approved")
    add(shop.refund, "rejected")
    add(shop.order, "done order")
    add(shop.order, "order")
    add(shop.fetch, "fetch")
    jobs["signup"] = cron.add_task_to_queue("signup", {"user": 7})
    for number in range(5):
        add(shop.rated, f"rated {number}")
    add(shop.plain, "after failed", after=jobs["failed"])
    head = add(shop.plain, "deleted head", delay=DAY)
    add(shop.plain, "third link", after=add(shop.plain, "second link", after=head), unique="third")
    jobs.pop("deleted head").delete()
    cron.schedule_event(FROZEN_AT, "hourly", "remind", ["hourly event"])
    cron.schedule_single_event(FROZEN_AT, "remind", ["past event"])
    run(cron, failing=["failed", "retrying", "order/cy", "fetch/parse", "signup/profile"])
    jobs["rejected"].reject("A duplicate")


def a_dead_runner(cron):
    add(shop.plain, "held plain")
    add(shop.once, "held once")
    add(shop.order, "held order")
    for number in range(4):
        add(shop.limited, f"limited {number}")
    for label in ("a 0", "b 0", "a 1", "a 2", "b 1"):
        add(shop.keyed, f"keyed {label}", {"account": label[0]})
    add(shop.plain, "after held", after=jobs["held plain"])
    cron.schedule_single_event(FROZEN_AT, "remind", ["held event"])
    cron.schedule_event(FROZEN_AT, "hourly", "remind", ["held hourly event"])
    limited = ["limited 0", "limited 1", "keyed a 0", "keyed b 0"]
    run_and_die(
        cron, ["held plain", "held once", "held order/bob", "held event", "held hourly event", *limited]
    )


def jobs_that_no_runner_has_seen(cron):
    jobs["approved"].approve({"by": "finance"})
    jobs["crashed and approved"].approve()
    add(shop.plain, "due")
    add(shop.echo, "due typed", {"value": TYPED})
    add(shop.echo, "due large", {"value": LARGE})
    for priority in (5, -5, 0):
        add(shop.plain, f"priority {priority}", priority=priority, queue="ranked")
    delayed = add(shop.plain, "delayed", delay=1800, unique="delayed", max_attempts="forever")
    add(shop.plain, "after three", after=[jobs["done"], jobs["due"], delayed])
    add(shop.plain, "after after three", after=jobs["after three"])
    add(shop.held_back, "paused task")
    add(shop.plain, "paused queue", queue="bulk")
    jobs["unhandled"] = cron.add_task_to_queue("unknown", {"label": "unhandled"})
    add(shop.plain, "expired", expires=30)
    add(shop.plain, "expires later", expires=600)
    add(shop.held_back, "expires paused", expires=600)
    add(shop.plain, "expires blocked", expires=600, after=delayed)
    add(shop.plain, "deletion pending", after=add(shop.plain, "deleted parent"))
    jobs.pop("deleted parent").delete()
    cron.schedule_single_event(FROZEN_AT, "remind", ["due event"])
    for number in range(12):
        assert cron.schedule_single_event(FROZEN_AT + DAY + number * 1000, "remind", ["one of twelve"])


def options_and_locks(cron):
    cron.update_option("settings", {"typed": TYPED})
    cron.set_transient("rates", {"EUR": 1.08}, 600)
    cron.set_transient("lasting", "kept")
    cron.set_transient("stale", "gone", 30)
    assert cron.acquire_lock("import", ttl=600)


def write(address):
    cron = shop.connect(address.url, address.namespace)
    shop.clock.set(FROZEN_AT - 3600)
    an_earlier_crash(cron)
    shop.clock.set(FROZEN_AT)
    # The file store then has pages as well as a journal.
    with patch("pseudocron.stores.files.folder.JOURNAL_BYTES", 10_000):
        jobs_that_have_run(cron)
    a_dead_runner(cron)
    jobs_that_no_runner_has_seen(cron)
    options_and_locks(cron)
    token = reading.command("monitor-token", "--expires", "36500 days").strip()

    shop.clock.set(shop.OPENED_AT)
    found = {
        "jobs": reading.jobs(cron),
        "events": reading.events(cron),
        "totals": reading.totals(shop.app, token),
    }
    cron.close()
    return token, found


if __name__ == "__main__":
    writing.main(__file__, write)
