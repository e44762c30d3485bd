"""Writes the stores. It runs only against commit a328fdf: see ../README.md."""

import os
import signal
import threading
import time
from unittest.mock import patch

import shop
from pseudocron.engine import isolation
from pseudocron.runner.processes.launcher import Launcher
from shop import CUSTOMERS, FROZEN_AT, LONG, PARCEL, VALUES, Speed

from pseudocron import recurring
from pseudocron.model import lanes
from pseudocron.runner import shutdown
from tests.data import reading, writing

DAY = 86400
TYPED = {"parcel": PARCEL, "speed": Speed.SLOW, "route": ("A", 1), "to": CUSTOMERS[0]}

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


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def shut_down():
    with patch.object(Launcher, "can_move", return_value=True):  # no job moves under a test's clock
        shutdown._stop_all()
    kill()


def run_until(cron, ending, hanging):
    """End a runner once all of this work has begun."""

    def runner():
        shop.calls.clear()
        shop.during = lambda label: label in hanging and time.sleep(600)
        threading.Thread(target=cron.run_due, daemon=True).start()
        deadline = time.monotonic() + 60
        while not set(hanging) <= set(shop.calls):
            assert time.monotonic() < deadline, set(hanging) - set(shop.calls)
            time.sleep(0.01)
        time.sleep(1.5)  # for the runner to note the starts, and turn away the jobs over a limit
        ending()

    assert writing.in_another_process(runner) == -signal.SIGKILL


def earlier_crashes(cron):
    def crash(hanging):
        run_until(cron, kill, hanging)
        shop.clock.advance(60)  # its lease ends

    add(shop.plain, "blamed", queue="risky")
    crash(["blamed"])
    crash(["blamed"])
    cron.pause(queue="risky")
    twice = ["crashed twice 0", "crashed twice 1"]
    for label in twice:
        add(shop.plain, label, queue="bulk")
    crash(twice)
    add(shop.plain, "crashed once", queue="bulk")
    add(shop.once, "crashed at most once")
    crash([*twice, "crashed once", "crashed at most once"])
    cron.pause(queue="bulk")
    cron.pause("held_back")
    reading.command("schedule", "pause", "report")


def earlier_waits(cron):
    add(shop.drip, "asleep again")
    add(shop.checkout, "timed out")
    cron.run_due()


def jobs_that_have_run(cron):
    add(shop.plain, "done", meta={"user": 7})
    add(shop.echo, "done values", {"value": VALUES})
    add(shop.echo, "done long", {"value": LONG})
    add(shop.ship, "done typed", TYPED)
    add(shop.plain, "failed", max_attempts=1, unique="failed")
    add(shop.plain, "failed again", max_attempts=1)
    add(shop.plain, "cancelled").cancel()
    add(shop.chatty, "retrying", max_attempts=5, timeout=900)
    add(shop.poll, "polling")
    add(shop.plain, "key freed", unique="freed")
    add(shop.plain, "key kept", unique="kept", unique_for=1800)
    add(shop.plain, "key kept forever", unique=7, unique_for="forever")
    for label in ("review", "approved", "rejected"):
        add(shop.refund, label, unique=label)
    add(shop.order, "order")
    add(shop.bill_by_lambda, "lambda")
    add(shop.bill_models, "models")
    add(shop.dispatch, "dispatch")
    add(shop.fetch, "fetch")
    add(shop.drip, "asleep")
    add(shop.checkout, "unpaid")
    add(shop.checkout, "paid").send("paid", {"amount": VALUES[3]})
    add(shop.checkout, "just paid")
    cron.add_task_to_queue("signup", {"user": 7})
    for number in range(4):
        add(shop.rated, f"rated {number}")
    for number in range(2):
        add(shop.metered, f"metered {number}", {"account": "a"})
    delayed = add(shop.plain, "delayed", delay=1800, unique="delayed", max_attempts="forever")
    add(shop.plain, "after failed", after=jobs["failed"])
    add(shop.plain, "after two", after=[jobs["done"], delayed])
    add(shop.plain, "after any end", after=[jobs["failed"], delayed], run_if="ended")
    add(shop.plain, "on failure", after=delayed, run_if="failed")
    head = add(shop.plain, "deleted head", delay=DAY)
    add(shop.plain, "third link", after=add(shop.plain, "second link", after=head))
    cron.schedule_event(FROZEN_AT, "hourly", "remind", ["hourly event"])
    cron.schedule_single_event(FROZEN_AT, "remind", ["past event"])
    failing = ["failed", "failed again", "retrying", "dispatch/post", "fetch/parse", "signup/profile"]
    run(cron, [*failing, "order/cy", "lambda/cy", "models/cy"])
    reading.command("task", "reject", jobs["rejected"].id, "--reason", "A duplicate")
    jobs["failed again"].retry()
    run(cron, failing)


def a_shutdown(cron):
    """One job that is cut off moves to a process. Two of one task move the task."""
    add(shop.order, "moved job", queue="moved")
    add(shop.slow, "moved task 0", queue="moved")
    add(shop.slow, "moved task 1", queue="moved")
    run_until(cron, shut_down, ["moved job/bob", "moved task 0", "moved task 1"])
    cron.pause(queue="moved")
    isolation.note_computing(cron.runtime, "my_execute_task_slow", 2.5)
    isolation.note_blocked_loop(cron.runtime, jobs["fetch"].id, "my_execute_task_fetch")
    isolation.note_no_process(cron.runtime, "A job process did not load the app in time", "pool")


def a_dead_runner(cron):
    add(shop.plain, "held plain")
    add(shop.plain, "held cancelled")
    add(shop.once, "held once")
    add(shop.order, "held order")
    for number in range(4):
        add(shop.limited, f"limited {number}")
    for label in ("a 0", "b 0", "a 1", "a 2", "b 1"):
        add(shop.keyed, f"keyed {label}", {"account": label[0]})
    add(shop.plain, "after held", after=jobs["held plain"])
    cron.schedule_event(FROZEN_AT, "hourly", "remind", ["held hourly event"])
    held = ["held plain", "held cancelled", "held once", "held order/bob", "held hourly event"]
    run_until(cron, kill, [*held, "limited 0", "limited 1", "keyed a 0", "keyed b 0"])
    jobs["held cancelled"].cancel()


def jobs_that_no_runner_has_seen(cron):
    cron.resume(queue="moved")
    jobs["approved"].approve({"by": "finance"})
    jobs["just paid"].send("paid", "by card")
    jobs["just paid"].send("shipped", "by post")
    with patch("pseudocron.engine.dependencies.release_some", return_value=False):  # as if killed half way
        jobs["deleted head"].delete()
    add(shop.plain, "due")
    add(shop.echo, "due values", {"value": VALUES})
    add(shop.ship, "due typed", TYPED)
    add(shop.apart, "isolated")
    add(shop.slow, "moved task 2")
    for priority in (5, -5, 0):
        add(shop.plain, f"priority {priority}", priority=priority, queue="ranked")
    for label, last in ("debounced", "last"), ("debounced long", LONG):
        for value in "first", last:
            add(shop.echo, label, {"value": value}, unique=label, debounce=(300, 900))
    add(shop.plain, "after due", after=jobs["due"])
    add(shop.held_back, "paused task")
    cron.add_task_to_queue("unknown", {"label": "unhandled"})
    add(shop.plain, "expired", expires=30)
    add(shop.held_back, "expires paused", expires=600)
    cron.schedule_single_event(FROZEN_AT, "remind", ["due event"])
    cron.schedule_single_event(FROZEN_AT + DAY, "remind", ["later event"])
    shop.ship.schedule("0 * * * *", key=7, kwargs={"label": "scheduled", **TYPED})


def options_and_locks(cron):
    cron.update_option("settings", {"values": VALUES})
    cron.set_transient("rates", {"EUR": 1.08}, 600)
    cron.set_transient("lasting", "kept")
    cron.set_transient("stale", "gone", 30)
    assert cron.acquire_lock("import", ttl=600)


def check_every_kind_of_lane(store):
    others = ("LIVE", "OLD_", "ISOLATED", "SUSPECT", "REPEAT_SUSPECT")
    kinds = {name: lane for name, lane in vars(lanes).items() if name.isupper() and isinstance(lane, str)}
    missing = [name for name, lane in kinds.items() if not name.startswith(others) and not store.lanes(lane)]
    assert not missing, missing
    modes = {lane.rpartition("|")[2] for lane in store.lanes(lanes.LIVE)}
    assert modes >= {"isolated,", "suspect", "isolated,suspect", "isolated,repeat-suspect"}, modes


def write(address):
    cron = shop.connect(address.url, address.namespace)
    shop.clock.set(FROZEN_AT - 3600)
    with patch("random.uniform", max):  # a back-off is then the same in every store
        earlier_crashes(cron)
    earlier_waits(cron)
    shop.clock.set(FROZEN_AT)
    # The file store then has pages as well as a journal.
    with patch("pseudocron.stores.files.folder.JOURNAL_BYTES", 10_000):
        jobs_that_have_run(cron)
    a_shutdown(cron)
    a_dead_runner(cron)
    jobs_that_no_runner_has_seen(cron)
    options_and_locks(cron)
    token = reading.command("monitor-token", "--expires", "36500 days").strip()
    check_every_kind_of_lane(cron.runtime.store)

    shop.clock.set(shop.OPENED_AT)
    found = {
        "jobs": reading.jobs(cron, since_format_2=True),
        "events": reading.events(cron),
        "totals": reading.totals(shop.app, token),
    }
    cron.close()
    return token, found


if __name__ == "__main__":
    writing.main(__file__, write)
