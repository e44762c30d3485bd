import html
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from uuid import uuid4

import pytest

FORMS = {
    "/mail": {"to": "ada@example.com", "subject": "Hi", "body": "Hello"},
    "/notes": {"text": "Later"},
    "/orders": {"item": "Teapot"},
    "/profiles": {"name": "Ada", "licence": "2"},
}


def shown(demo, use):
    """The text of one list on the page."""
    part = re.search(rf'id="{use}-\w+" data-live>(.*?)</[ud]l>', demo.client.get("/").text, re.S)[1]
    return " ".join(re.sub(r"<.*?>", " ", part).split())


def finish(demo):
    demo.profiles.time = SimpleNamespace(sleep=lambda _: None)
    for _ in range(5):
        demo.harness.advance(5)


def test_every_use_works_on_every_store(address, load_demo):
    demo = load_demo(**address.environ)
    demo.harness.clock.advance(1)
    order = {"reference": "a", "item": "Teapot"}
    for path, form in [
        ("/mail", {"to": "ada@example.com", "subject": "Hi", "body": "Hello"}),
        ("/notes", {"text": "<i>Later</i>"}),
        ("/profiles", {"name": "Ada", "licence": "2"}),
        ("/profiles", {"name": "Bob", "licence": "3"}),
        ("/visitors", {"address": "203.0.113.7"}),
        ("/orders", order),
        ("/orders", order),
    ]:
        assert demo.client.post(path, data=form).status_code == 303
    assert shown(demo, "profiles") == "Bob, 3 waiting Ada, 2 waiting"
    assert shown(demo, "notes") == "&lt;i&gt;Later&lt;/i&gt; waiting"

    finish(demo)
    assert shown(demo, "mail") == "Hi → ada@example.com in the outbox Hello"
    assert shown(demo, "notes") == "&lt;i&gt;Later&lt;/i&gt; saved"
    assert shown(demo, "profiles") == "Bob, 3 unknown licence Ada, 2 verified"
    assert shown(demo, "orders") == "Teapot order no. 1 ✓ placed · ✓ paid · tries: 5"
    assert shown(demo, "visitors") == "127.0.0.1 trusted 203.0.113.7 needs review"
    with demo.app.app_context():
        assert [booking.kind for booking in demo.partner.Booking.query] == ["orders", "payments"]
        assert demo.partner.Call.query.count() == 6  # no call for a step that had finished


def test_the_event_runs_every_minute(demo):
    assert "Last run not yet" in shown(demo, "ticker")
    demo.harness.advance(1)
    assert re.match(r"Last run \d+ s ago", shown(demo, "ticker"))
    assert [demo.harness.advance(60) for _ in range(2)] == [1, 1]
    assert len(demo.cron.find_jobs(name="demo_tick", state="done")) == 3


def test_an_address_is_checked_once_whatever_the_verdict(demo):
    def visit_all():
        for address in ["198.51.100.1", "203.0.113.1", "2001:db8::2"] * 2:
            demo.client.get("/", environ_base={"REMOTE_ADDR": address})

    visit_all()
    demo.harness.drain()
    rejected, approved = sorted(demo.cron.find_jobs(state="review"), key=lambda job: job.args["address"])
    approved.approve()
    rejected.reject()
    demo.harness.advance(3600)
    visit_all()
    assert len(demo.cron.find_jobs(name="check_address")) == 3
    with demo.app.app_context():
        verdicts = {visitor.address: visitor.trusted for visitor in demo.visitors.Visitor.query}
    assert verdicts == {"198.51.100.1": True, "203.0.113.1": True, "2001:db8::2": False}
    assert "2001:db8::2 rejected" in shown(demo, "visitors")


def test_a_bad_form_is_refused_and_queues_nothing(demo):
    for path, form, cause in [
        ("/notes", {"text": " "}, "The text needs"),
        ("/notes", {"text": "x" * 201}, "200 characters"),
        ("/profiles", {"name": "Ada", "licence": "²"}, "digits"),
        ("/orders", {"item": "<b>" * 30}, "60 characters"),
        ("/mail", FORMS["/mail"] | {"to": "ada"}, "one address"),
        ("/visitors", {"address": "example.com"}, "IP address"),
    ]:
        reply = demo.client.post(path, data=form)
        assert reply.status_code == 400
        (alert,) = re.findall(r'role="alert">(.*?)<', reply.text)
        assert cause in alert
        for name, value in form.items():
            assert f'name="{name}" value="{html.escape(value)}"' in reply.text
    foreign = demo.client.post("/notes", data={"text": "Hi"}, headers={"Sec-Fetch-Site": "cross-site"})
    assert foreign.status_code == 403
    assert demo.harness.enqueued() == []


@pytest.mark.parametrize("path", FORMS)
def test_only_the_same_values_from_the_same_page_are_a_repeat(demo, path):
    def repeated(reference, **changes):
        reply = demo.app.test_client().post(path, data=FORMS[path] | changes | {"reference": reference})
        assert reply.status_code == 303
        return "repeated=" in reply.location

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(repeated, "aaaa")) == [False, True, True, True]
    finish(demo)
    demo.harness.advance(400 * 86400)
    assert repeated("a")
    assert demo.harness.enqueued() == []

    assert not repeated("b")
    assert not repeated("a", **{list(FORMS[path])[-1]: "4"})
    assert len(demo.harness.enqueued()) == 2


def test_an_order_that_is_cancelled_halfway_and_sent_again_is_placed_once(demo):
    order = {"reference": "a", "item": "Teapot"}
    demo.client.post("/orders", data=order)
    demo.harness.advance(1)
    demo.harness.advance(1)
    demo.harness.assert_enqueued("forward_order")[0].cancel()
    demo.client.post("/orders", data=order)
    finish(demo)
    with demo.app.app_context():
        assert [booking.kind for booking in demo.partner.Booking.query] == ["orders", "payments"]


def test_an_order_that_the_partner_refuses_is_not_retried(demo):
    job = demo.orders.forward_order.enqueue(uuid4(), "Teapot")
    with demo.app.app_context():
        wrong = demo.partner.address() + "/wrong"
    demo.partner.address = lambda: wrong
    demo.harness.drain()
    assert (job.refresh().state, job.attempts) == ("failed", 1)
    assert "The partner refused it: 404" in shown(demo, "orders")


def test_the_lists_say_what_became_of_a_job_that_never_ran(demo):
    for path, form in [*FORMS.items(), ("/visitors", {"address": "203.0.113.7"})]:
        demo.client.post(path, data=form)
    for job in demo.harness.enqueued():
        job.cancel()
    assert shown(demo, "profiles") == "Ada, 2 not checked Job: cancelled"
    assert "203.0.113.7 cancelled" in shown(demo, "visitors")
    for use in ["mail", "notes", "orders"]:
        assert " cancelled" in shown(demo, use)
    demo.cron.find_jobs(name="verify_profile")[0].delete()
    assert shown(demo, "profiles") == "Ada, 2 not checked Job: missing"


def test_a_profile_says_checking_while_its_job_runs(demo):
    seen = []
    demo.profiles.time = SimpleNamespace(sleep=lambda _: seen.append(shown(demo, "profiles")))
    demo.client.post("/profiles", data=FORMS["/profiles"])
    demo.harness.drain(raise_errors=True)
    assert seen == ["Ada, 2 checking…"]


def test_the_ticker_does_not_promise_a_run_that_is_not_coming(demo):
    demo.cron.pause("demo_tick")
    demo.ticker.time = SimpleNamespace(time=lambda: now)
    now = int(time.time()) - 1
    shown(demo, "ticker")
    now += 150
    demo.harness.advance(150)
    assert shown(demo, "ticker").startswith("Last run not yet Next due 150 s ago It has not started.")
    demo.cron.unschedule_hook("demo_tick")
    assert shown(demo, "ticker") == "Last run not yet Next due never"
