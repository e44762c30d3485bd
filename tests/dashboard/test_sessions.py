"""Links work once, signing out ends the session, and revoking ends everything."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from flask import Flask, redirect, request, session

from pseudocron import NeedsReview, task
from pseudocron.api.jobs import signed_link
from pseudocron.dashboard import DashboardUser
from pseudocron.testing import Harness
from pseudocron.web import tokens as access
from tests.dashboard.visitor import Visitor, flask_site, token
from tests.support.waiting import wait_for


def with_cookie(cron, value):
    visitor = Visitor(cron)
    visitor.client.set_cookie("pseudocron_session", value)
    return visitor


def test_a_link_works_once_and_a_preview_does_not_use_it(any_shop):
    link = any_shop.dashboard_link()
    preview = Visitor(any_shop)
    assert preview.open(link).status == preview.client.head(link).status_code == 200
    assert preview.open().status == 403
    assert Visitor(any_shop).open(link, data={}, headers={"Sec-Fetch-Site": "cross-site"}).status == 403
    with ThreadPoolExecutor(4) as pool:
        statuses = pool.map(lambda _: Visitor(any_shop).open(link, data={}).status, range(4))
    assert sorted(statuses) == [200, 403, 403, 403]
    assert "has been used" in Visitor(any_shop).open(link).text


def test_signing_out_ends_that_session_in_every_process(shop, sqlite_address):
    leaving, staying = Visitor(shop), Visitor(shop).sign_in(shop)
    cookie = leaving.open(shop.dashboard_link(), data={}, follow=False).headers["Set-Cookie"]
    copy = Visitor(flask_site(**sqlite_address.settings))
    copy.client.set_cookie(*cookie.partition(";")[0].split("="))
    assert copy.open().status == leaving.open().status == 200
    leaving.press("Sign out")
    assert "not signed in" in copy.open().text
    assert staying.open().status == 200


@pytest.mark.parametrize("released", [False, True], ids=["new", "as the first release signed them"])
def test_revoking_ends_everything_that_was_issued_before(shop, sqlite_address, released):
    runtime, other = shop.runtime, flask_site(**sqlite_address.settings)

    def issue(purpose):
        if released:
            return runtime.signer.sign(purpose, 600, "ab" * 16 if purpose == "session" else "")
        return access.issue(runtime, purpose, 600)

    def working(tokens):
        found = {"session": with_cookie(other, tokens["session"]).open().status}
        for purpose, path in {"sign-in": "sign-in", "monitor": "health", "ping": "ping"}.items():
            # A good ping is told that the method is wrong, and so starts no runner.
            method = "PUT" if purpose == "ping" else "GET"
            reply = Visitor(other).client.open(f"/_pseudocron/{path}?token={tokens[purpose]}", method=method)
            found[purpose] = reply.status_code
        return {purpose for purpose, status in found.items() if status in (200, 405)}

    purposes = {"session", "sign-in", "monitor", "ping"}
    before = {purpose: issue(purpose) for purpose in purposes}
    assert working(before) == purposes
    access.revoke_all(runtime)
    wait_for(lambda: working(before) == set())
    assert working({purpose: access.issue(runtime, purpose, 600) for purpose in purposes}) == purposes


def test_a_forged_token_causes_no_read(shop, monkeypatch):
    forged = signed_link(shop.runtime, "ping", None, 60).partition("token=")[2].replace(".0-", ".9-")
    monkeypatch.setattr(shop.runtime.store, "get", lambda *_, **__: pytest.fail("the store was read"))
    for path in ("ping", "health", "sign-in"):
        assert Visitor(shop).open(f"{path}?token={forged}").status in (401, 403)
    assert with_cookie(shop, token(shop, "ping")).open().status == 403


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (None, "You are not signed in"),
        (False, "You do not have the right to see this page"),
        (DashboardUser("ada", allowed=False), "signed in as ada, but do not have the right"),
        (DashboardUser("ada", allowed="no"), "signed in as ada, but do not have the right"),
    ],
)
def test_a_refusal_says_which_it_is(sqlite_address, answer, words):
    page = Visitor(flask_site(dashboard_auth=lambda: answer, **sqlite_address.settings)).open()
    assert (page.status, words in page.text) == (403, True)


def test_the_apps_user_is_named_in_a_decision_and_may_be_read_only(sqlite_address):
    def user():
        name = request.headers["User"]
        return DashboardUser(name, allowed=name == "ada" or request.method == "GET")

    @task
    def refund():
        raise NeedsReview("Over the limit")

    cron = flask_site(dashboard_auth=user, **sqlite_address.settings)
    job = refund.enqueue()
    Harness(cron).drain()
    for name, words in (("bob", "do not have the right to make changes"), ("ada", "Rejected by ada")):
        visitor = Visitor(cron, headers={"User": name})
        visitor.open(f"job?id={job.id}")
        assert words in visitor.press("Reject").text


def test_a_read_only_user_is_told_so_and_changes_nothing(sqlite_address):
    user = DashboardUser("<ada>", allowed=True, back_url="/home")
    cron = flask_site(dashboard_auth=lambda: user, **sqlite_address.settings)
    job, visitor = cron.add_task_to_queue("mail"), Visitor(cron)
    before = visitor.open(f"job?id={job.id}")
    assert "Signed in as <ada> Back to the app" in before.text
    assert before.links["Back to the app"] == "/home"

    user = DashboardUser("<ada>", allowed=True, read_only=True)
    assert "View only" in visitor.open().text
    refusal = visitor.press("Cancel", on=before)
    assert (refusal.status, job.refresh().state) == (403, "waiting")
    assert "Nothing was changed You are signed in as <ada>, who may only view" in refusal.text
    assert visitor.open("sign-out", data=dict(before.forms[0]["fields"])).status == 400  # there is no way


@pytest.fixture
def logged_in(sqlite_address):
    """A read-only visitor to an app with a sliding session, given what makes their `sign_out`."""

    def log_in(get_sign_out):
        app = Flask(__name__)
        app.secret_key = "test"
        app.add_url_rule("/in", "in", lambda: session.update(name="ada", _permanent=True) or "")

        def user():
            name = session.get("name")
            return name and DashboardUser(name, allowed=True, read_only=True, sign_out=get_sign_out())

        visitor = Visitor(flask_site(app, dashboard_auth=user, **sqlite_address.settings))
        visitor.open("/in")
        assert any(cookie.startswith("session=") for cookie in visitor.open().headers.getlist("Set-Cookie"))
        return visitor

    return log_in


@pytest.mark.parametrize(
    ("get_sign_out", "words"),
    [
        (lambda: session.clear, "You have signed out"),
        (lambda: lambda: session.clear() or redirect("./", 303), "You are not signed in"),
    ],
    ids=["our page", "the app's reply"],
)
def test_the_apps_session_slides_and_can_be_ended(logged_in, get_sign_out, words):
    visitor = logged_in(get_sign_out)
    assert visitor.open("sign-out", data={}).status == 403
    assert visitor.open("sign-out").url == visitor.root
    assert words in visitor.press("Sign out").text
    assert visitor.open().status == 403


def test_a_sign_out_that_fails_does_not_claim_to_have_worked(logged_in):
    assert "Something went wrong" in logged_in(lambda: lambda: 1 / 0).press("Sign out").text
