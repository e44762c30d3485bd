"""Stores that release 0.2.0 wrote open whole, and their work gets done.

tests/data/format2/write.py says what each label stands for.
"""

import pytest

from tests.data import reading
from tests.formats.site import FORMAT_2, on_sqlite

DAY = 86400

# The work that is due when the store is opened.
DUE = [
    *("due", "due values", "due typed", "due event", "after due", "approved/pay", "isolated"),
    *("priority -5", "priority 0", "priority 5"),
    *("held plain", "after held", "held order/bob", "held order/cy", "held hourly event"),
    *("limited 0", "limited 1", "limited 2", "limited 3"),
    *("keyed a 0", "keyed a 1", "keyed a 2", "keyed b 0", "keyed b 1"),
    *("moved job/bob", "moved job/cy", "moved task 0", "moved task 1", "moved task 2"),
]


@pytest.fixture
def folder():
    return FORMAT_2


def did(label, *parts):
    return [f"did {label}/{part}" for part in parts]


def test_everything_reads_back_whole(site):
    cron, shop = site.cron, site.shop
    assert reading.jobs(cron, since_format_2=True) == site.saved["jobs"]
    states = {job.state for job in cron.find_jobs(limit=1000)}
    assert states == {"waiting", "running", "done", "failed", "review", "cancelled"}
    assert site["done long"].result == site["debounced long"].args["value"] == shop.LONG
    assert site["done values"].result == site["due values"].args["value"] == shop.VALUES
    assert site["done typed"].result == shop.PARCEL
    assert [line.message for line in site["retrying"].logs] == ["attempt 1"]
    assert cron.find_jobs(name="plain", unique="delayed") == [site["delayed"]]
    assert len(cron.find_jobs(queue="ranked")) == 3

    assert reading.events(cron) == site.saved["events"]
    assert cron.next_scheduled("remind", ["later event"]) == shop.FROZEN_AT + DAY
    statuses = {row["name"]: row["status"] for row in reading.listing("schedule", "name,status")}
    assert statuses == {
        **dict.fromkeys(["digest", "shop.nightly", "ship:7"], "ok"),
        "report": "paused",
        "retired": "orphaned",
    }

    assert cron.get_option("settings") == {"values": shop.VALUES}
    transients = [cron.get_transient(name) for name in ("rates", "lasting", "stale")]
    assert transients == [{"EUR": 1.08}, "kept", None]
    assert not cron.acquire_lock("import")
    # The old token opens the metrics, so the secret is the same.
    assert reading.totals(shop.app, site.token).items() >= site.totals.items()

    shop.clock.advance(600)
    assert [cron.get_transient(name) for name in ("rates", "lasting")] == [None, "kept"]
    assert cron.acquire_lock("import")


def test_each_piece_of_work_is_done_once_and_on_time(site):
    cron, shop = site.cron, site.shop
    site["models"].cancel()  # it has a test of its own
    assert site.run_at(60) == sorted(DUE)
    assert [attempt.outcome for attempt in site["held plain"].history] == ["lost", "done"]
    assert shop.shipped == [(shop.PARCEL, shop.Speed.SLOW, ("A", 1), shop.CUSTOMERS[0])]
    assert site["approved"].result == {"by": "finance"}
    assert site["just paid"].result == ["by card", "by post"]

    # Retries, which skip their finished steps and callbacks, and still get their results.
    assert site.run_at(299) == []
    assert site.run_at(300) == [
        *("debounced", "debounced long", "dispatch/post", "fetch/parse", "lambda/cy", "order/cy"),
        *("polling", "retrying", "signup/profile"),
    ]
    for label in ("order", "held order", "moved job"):
        assert site[label].result == did(label, "charge", *shop.PEOPLE)
    assert site["lambda"].result == did("lambda", *shop.PEOPLE)
    assert site["fetch"].result == did("fetch", "download", "parse")
    assert site["dispatch"].result is True
    assert site["signup"].result == "did signup/save profile"
    assert [site["debounced"].result, site["debounced long"].result] == ["last", shop.LONG]

    # The starts that were spent still count against their rates.
    assert site.run_at(599) == []
    assert site.run_at(600) == ["metered 1", "rated 2", "rated 3"]

    assert site.run_at(1799) == []
    assert site.run_at(1800) == ["after any end", "after two", "delayed", "unpaid/remind"]

    # What waits for a person.
    assert cron.resume("held_back") and cron.resume(queue="bulk") and cron.resume(queue="risky")
    for label in ("failed", "failed again", "cancelled"):
        site[label].retry()
    site["review"].approve("yes")
    site["crashed at most once"].approve()
    site["held once"].reject()
    for label in ("paid", "unpaid", "timed out"):
        site[label].send("shipped", "by van")
    cron.add_action("my_execute_task_unknown", lambda args: shop.work(args["label"]))
    assert site.run_at(1801) == [
        *("after failed", "blamed", "cancelled", "crashed at most once", "crashed once"),
        *("crashed twice 0", "crashed twice 1", "failed", "failed again", "paused task"),
        *("review/pay", "unhandled"),
    ]
    assert site["paid"].result == [{"amount": shop.VALUES[3]}, "by van"]
    assert site["timed out"].result == ["did timed out/remind", "by van"]

    ended = {label: site[label].state for label in site.saved["jobs"]}
    assert {label: state for label, state in ended.items() if state != "done"} == {
        **dict.fromkeys(["asleep", "asleep again"], "waiting"),
        **dict.fromkeys(["expired", "expires paused"], "failed"),
        **dict.fromkeys(["rejected", "held once", "held cancelled", "models"], "cancelled"),
        **dict.fromkeys(["second link", "third link", "on failure"], "cancelled"),
    }


@on_sqlite
def test_sleeps_in_a_loop_keep_their_times(site):
    def sent(seconds):
        return [label for label in site.run_at(seconds) if label.startswith("asleep")]

    assert sent(2399) == []
    assert sent(2400) == ["asleep again/cy", "asleep/bob"]
    assert sent(4799) == []
    assert sent(4800) == ["asleep/cy"]
    assert sent(7200) == []
    for label in ("asleep", "asleep again"):
        assert site[label].result == did(label, *site.shop.PEOPLE)


@on_sqlite
def test_a_loop_over_models_bills_each_customer_once(site):
    """0.2.0 did not record which model a step was for, so a person may have to confirm each."""
    work = site.run_at(300)
    for _ in site.shop.PEOPLE:
        if site["models"].state == "review":
            site["models"].approve()
            work += site.run_at(300)
    assert [label for label in work if label.startswith("models")] == ["models/cy"]
    assert site["models"].result == did("models", *site.shop.PEOPLE)


@on_sqlite
def test_events_and_schedules_keep_their_times(site):
    hourly, shop = ["digest", "held hourly event", "hourly event"], site.shop

    def ticks(seconds):
        timed = {*hourly, "nightly", "report", "scheduled", "later event"}
        return [label for label in site.run_at(seconds) if label in timed]

    site.run_at(60)
    assert ticks(3599) == []
    assert ticks(3600) == [*hourly, "nightly", "scheduled"]
    assert shop.shipped == [(shop.PARCEL, shop.Speed.SLOW, ("A", 1), shop.CUSTOMERS[0])] * 2
    reading.command("schedule", "resume", "report")
    assert ticks(7200) == [*hourly, "report", "scheduled"]
    assert "later event" in ticks(DAY)
    assert shop.ship.unschedule(7)


@on_sqlite
def test_unique_keys_hold(site):
    def holder(key, task=site.shop.plain):
        job = task.using(unique=key, delay=DAY).enqueue("new")
        return job if job.duplicate else None

    assert holder("delayed") == site["delayed"]
    assert holder("review", site.shop.refund) == site["review"]
    assert holder("kept") == site["key kept"]
    assert [holder("freed"), holder("failed")] == [None, None]
    assert site.shop.echo.using(unique="debounced", debounce=300).enqueue("new", 7) == site["debounced"]

    site.run_at(1801)
    assert site["debounced"].result == 7
    assert [holder("delayed"), holder("kept")] == [None, None]
    assert holder(7) == site["key kept forever"]


@on_sqlite
def test_a_task_that_was_moved_to_processes_takes_new_jobs(site):
    job = site.shop.slow.enqueue("new")
    assert "new" in site.run_at(60)
    assert job.refresh().result == "did new"
    assert "done" in reading.command("history", "slow")
