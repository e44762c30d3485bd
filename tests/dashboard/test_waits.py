"""Actions on jobs that sleep or wait for a message, and sending that message."""

import pytest

from pseudocron import current_job, task
from pseudocron.testing import Harness


@pytest.fixture
def add(shop):
    @task
    def order(timeout):
        try:
            return [current_job().wait_for("paid", timeout=timeout), current_job().sleep("ship", 60)][0]
        except TimeoutError:
            return "closed"

    task(name="trial")(lambda: current_job().sleep("grace", 3600))

    def add(name, **args):
        job = shop.add_task_to_queue(name, args)
        Harness(shop).drain()
        return job.refresh()

    return add


def test_run_all_says_what_it_will_do_and_what_it_did(shop, admin, add, clock, monkeypatch):
    timed = [add("order", timeout=3600) for _ in range(3)]
    endless, _ = add("order", timeout=None), add("trial")
    shop.add_task_to_queue("trial", after=endless)
    admin.open("jobs?state=waiting")
    question = admin.press("Run all matching…").text
    forecast = [
        "times out the wait of 3 jobs",
        "sleep of 1 job early",
        "1 job will go back",
        "1 job will be refused",
    ]
    assert [words for words in forecast if words not in question] == []
    now = shop.runtime.now
    monkeypatch.setattr(shop.runtime, "now", lambda: (clock.advance(0.001), now())[1])  # as a real clock
    report = admin.press("Yes, run").text
    assert "5 jobs made due, 1 refused. Timed out the wait of 3 jobs. Ended the sleep of 1 job." in report
    assert "cannot start yet. Waits for the message" not in report
    assert "cannot start yet. Sleeps" not in report
    Harness(shop).drain()
    assert [job.refresh().result for job in timed] == ["closed"] * 3
    assert endless.refresh().waiting_for.name == "paid"


@pytest.mark.parametrize(
    ("button", "yes", "forecast", "report"),
    [
        ("Run now", "Yes, run", "This times out the wait of 1 job", "Timed out the wait of 1 job."),
        ("Cancel", "Yes, cancel", "This ends the wait of 1 job", "Ended the wait of 1 job"),
    ],
)
def test_it_asks_before_it_ends_one_wait(admin, add, button, yes, forecast, report):
    job = add("order", timeout=3600)
    body = job.record.body
    admin.open(f"job?id={job.id}")
    assert forecast in admin.press(button).text
    assert job.refresh().record.body == body
    assert report in admin.press(yes).text


def test_a_message_that_comes_while_the_question_is_open_is_no_time_out(admin, add):
    job = add("order", timeout=3600)
    admin.open(f"job?id={job.id}")
    admin.press("Run now")
    job.send("paid")
    assert "Timed out" not in admin.press("Yes, run").text


def test_the_message_is_sent_once(shop, admin, add):
    job = add("order", timeout=None)
    form = admin.open(f"job?id={job.id}")
    refused = admin.press("Send", value="<b>yes")
    assert (refused.status, "This is not JSON" in refused.text, "<b>yes" in refused.text) == (400, True, True)
    sent = admin.press("Send", value='{"amount": 5}').text
    assert "Sent the message paid, which ends the wait." in sent
    assert "Send the message" not in sent
    assert "no longer waits for the message paid" in admin.press("Send", on=form, value="1").text
    Harness(shop).drain()
    stale = admin.press("Send", on=form).text
    assert "since you saw it: it was sent the message 'paid' by someone" in stale
    assert "it has run again" in stale
    Harness(shop).advance(60)
    assert (job.refresh().result, job.data.messages) == ({"amount": 5}, 1)


def test_a_message_whose_reply_was_lost_is_reported_as_sent(shop, admin, add, monkeypatch):
    job = add("order", timeout=None)
    admin.open(f"job?id={job.id}")
    write, replies = shop.runtime.store.write, iter([False])
    monkeypatch.setattr(shop.runtime.store, "write", lambda *args: write(*args) and next(replies, True))
    assert "Sent the message paid" in admin.press("Send").text
    assert job.refresh().data.messages == 1
