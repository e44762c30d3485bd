"""The dashboard in Chromium: an operator's round, double clicks, Enter, Back and a lost connection."""

import threading

import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

from pseudocron import Fail, NeedsReview, PseudoCron, current_job, recurring, task
from pseudocron.admin import actions
from pseudocron.testing import Harness
from pseudocron.web import tokens
from tests.dashboard.visitor import flask_site
from tests.support.browser import chromium
from tests.support.stores import throwaway
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(240)

WEB = """
import os, time
from flask import Flask
from pseudocron import Fail, NeedsReview, PseudoCron, current_job, recurring, task

app = Flask(__name__)
PseudoCron(app)

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)

@task
def export():
    if not os.path.exists("mended"):
        raise Fail("The disk is full")
    current_job().progress(1, 4, "Reading")
    wait_for_file("read")
    current_job().progress(3, 4, "Writing")
    wait_for_file("written")

@task
def refund():
    if not current_job().approval:
        raise NeedsReview("Over the limit")
    note(f"refund {current_job().approval}")

@recurring("weekly", name="digest")
def digest():
    note("digest")
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture
def page(browser):
    with browser.new_context(timezone_id="Asia/Tokyo", locale="en-GB") as context:
        yield context.new_page()


def test_an_operators_round(sqlite_address, project, page):
    """On a real server, under a mount prefix, with jobs run by the site's own runner."""
    project.write("web.py", WEB)
    server = project.gunicorn("--threads", "4", environ=sqlite_address.environ | {"SCRIPT_NAME": "/shop"})
    cron, root = PseudoCron(produce_only=True, **sqlite_address.settings), f"{server.url}/shop/_pseudocron/"
    export, refund = cron.add_task_to_queue("export"), cron.add_task_to_queue("refund")
    later = cron.add_tasks_to_queue("refund", [{}] * 3, delay=3600)

    assert page.goto(root).status == 403
    assert (export.wait(60).state, refund.wait(60).state) == ("failed", "review")
    complaints = []  # such as a breach of the content security policy, or a missing file
    page.on("console", lambda message: root in message.location["url"] and complaints.append(message.text))
    page.on("pageerror", complaints.append)
    arguments = ["--app", "web:app", "dashboard-link", "--base-url", f"{server.url}/shop"]
    command = project.start("python", "-m", "pseudocron", *arguments, environ=sqlite_address.environ)
    assert command.wait(60) == 0
    page.goto(next(word for word in command.output.split() if word.startswith(root)))
    page.get_by_role("button", name="Sign in").click()
    expect(page).to_have_url(root)
    assert [cookie["path"] for cookie in page.context.cookies()] == ["/shop/_pseudocron"]

    page.get_by_role("link", name="Failed 1").click()
    page.get_by_role("link", name="export").click()
    expect(page.get_by_text("The disk is full").first).to_be_visible()
    project.write("mended", "")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_text("1 of 4 · Reading")).to_be_visible()
    project.write("read", "")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.75")
    project.write("written", "")
    expect(page.locator("h1 + .badge")).to_have_text("Done")

    page.get_by_role("link", name="Review").click()
    page.get_by_label("Note").fill("check")
    page.keyboard.press("Enter")  # decides nothing
    page.keyboard.type("ed")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("1 job approved.")
    wait_for(lambda: project.notes() == ["refund checked"])

    page.get_by_role("link", name="Schedules").click()
    page.get_by_role("button", name="Run now: digest").click()
    wait_for(lambda: project.notes() == ["refund checked", "digest"])

    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("", "schedules", f"job?id={export.id}", "jobs?state=waiting"):
        page.goto(root + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    page.get_by_label("Select all").check()
    expect(page.get_by_text("3 selected")).to_be_visible()
    page.get_by_role("button", name="Delete", exact=True).click()
    page.get_by_role("button", name="Yes, delete").click()
    expect(page.get_by_role("status")).to_have_text("3 jobs deleted.")
    assert not any(cron.get_job(job.id) for job in later)

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("You have signed out")).to_be_visible()
    assert complaints == []
    assert page.goto(root).status == 403


@pytest.fixture
def root(shop, page):
    """The dashboard's address, with `page` signed in."""

    @task
    def refund(amount=0):
        raise NeedsReview("Over the limit")

    server = make_server("127.0.0.1", 0, shop, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    address, errors = f"http://127.0.0.1:{server.server_port}", []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(shop.dashboard_link(address))
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url(f"{address}/_pseudocron/")
    yield page.url
    server.shutdown()
    thread.join()
    server.server_close()
    assert errors == []


def in_review(shop, count):
    added = shop.add_tasks_to_queue("refund", [{"amount": n} for n in range(count)])
    Harness(shop).drain()
    return added[::-1]


def double_click(page, button, gap, between=lambda: None):
    """Two clicks at one spot, `gap` milliseconds apart."""
    button.hover()
    box = button.bounding_box()
    spot = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    # A slow machine stretches the gap. This stretches the page's guard too, which is an animation.
    page.context.new_cdp_session(page).send("Animation.setPlaybackRate", {"playbackRate": 0.25})
    page.mouse.click(*spot)
    page.wait_for_timeout(gap)
    between()
    page.mouse.click(*spot)
    page.wait_for_timeout(200)
    page.wait_for_load_state()


@pytest.mark.parametrize("gap", [0, 200, 400])
def test_a_double_click_approves_one_card(shop, root, page, gap):
    in_review(shop, 4)
    page.goto(root + "review")
    approve = page.get_by_role("button", name="Approve").first
    approve.click()  # so that the page has a notice, and the next card moves to exactly this spot
    expect(page.locator("article")).to_have_count(3)
    double_click(page, approve, gap)
    expect(page.locator("article")).to_have_count(2)
    expect(page.locator(".notice")).to_contain_text("1 job approved.")
    assert len(shop.find_jobs(state="review")) == 2


def test_a_double_click_runs_a_schedule_once(shop, root, page):
    recurring(3600, name="digest")(lambda: None)
    page.goto(root + "schedules")
    run_now = page.get_by_role("button", name="Run now")
    run_now.click()
    expect(page.locator(".notice")).to_be_visible()
    Harness(shop).drain()
    double_click(page, run_now, 300, Harness(shop).drain)
    assert len(shop.find_jobs(name="digest")) == 2


def test_all_matching_goes_on_by_itself_and_a_double_click_counts_true(shop, root, page, monkeypatch):
    monkeypatch.setattr("pseudocron.dashboard.jobs.BULK_TIME", 0)
    shop.add_tasks_to_queue("refund", [{}] * 1100)
    page.goto(root + "jobs?state=waiting")
    page.get_by_role("button", name="Delete all matching").click()
    expect(page.get_by_role("heading")).to_have_text("Delete 1,100 jobs?")
    late = shop.add_task_to_queue("refund")
    double_click(page, page.get_by_role("button", name="Yes, delete"), 200)
    expect(page.locator(".notice")).to_have_text("1,100 jobs deleted.")
    assert shop.find_jobs() == [late]


def test_enter_does_nothing_and_back_keeps_the_selection(shop, root, page):
    _, chosen, _ = in_review(shop, 3)
    page.goto(root + "jobs")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    box = page.get_by_label(chosen.id)
    box.check()
    box.press("Enter")
    for go_back in page.go_back, page.get_by_role("link", name="Go back").click:
        page.get_by_role("button", name="Delete", exact=True).click()
        expect(page.get_by_role("heading")).to_have_text("Delete 1 job?")
        in_review(shop, 1)  # which moves the rows
        go_back()
        expect(page.locator("[name=id]:checked")).to_have_value(chosen.id)
    assert len(posts) == 2
    assert chosen.refresh().state == "review"


def test_deciding_one_review_keeps_the_other_notes(shop, root, page):
    in_review(shop, 2)
    page.goto(root + "review")
    page.get_by_label("Note").first.fill("fine")
    page.get_by_label("Note").last.fill("ask finance")
    page.get_by_role("button", name="Approve").first.click()
    expect(page.locator("article")).to_have_count(1)
    expect(page.get_by_label("Note")).to_have_value("ask finance")


def test_a_search_goes_on_by_itself(shop, root, page, monkeypatch):
    monkeypatch.setattr("pseudocron.dashboard.jobs.SEARCH_TIME", 0)
    shop.add_tasks_to_queue("refund", [{"to": "bob" if n % 700 else "ada"} for n in range(1500)])
    page.goto(root + "jobs?q=ada")
    expect(page.locator("tbody tr")).to_have_count(3)
    expect(page.get_by_text("Searching")).to_have_count(0)


def test_a_live_page_is_in_local_time_and_says_when_it_is_not_live(shop, root, page):
    job = shop.add_task_to_queue("refund")
    page.goto(root + f"job?id={job.id}")
    expect(page.locator("[data-exact]").first).to_contain_text("17:00:00")  # 08:00 UTC, in Tokyo
    alert = page.get_by_role("alert")
    page.context.set_offline(True)
    expect(alert).to_contain_text("the server cannot be reached")
    page.context.set_offline(False)
    expect(alert).to_be_hidden()
    tokens.revoke_all(shop.runtime)
    expect(alert).to_contain_text("you are no longer signed in")


class TestOnTwoStores:
    @pytest.fixture(params=["sqlite", "postgres"])
    def shop(self, request, tmp_path, clock):
        with throwaway(request.param, tmp_path) as address:
            cron = flask_site(clock=clock, **address.settings)
            yield cron
            cron.close()

    def test_one_wait_gets_its_message_and_the_others_time_out(self, shop, root, page):
        order = task(name="order")(lambda: current_job().wait_for("paid", timeout=3600))
        paid, *_ = (order.enqueue() for _ in range(3))
        Harness(shop).drain()
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(root + f"job?id={paid.id}")
        cut_off = "all => all.filter(one => one.parentElement.scrollWidth > one.parentElement.clientWidth)"
        assert page.locator("[data-exact]").evaluate_all(cut_off) == []
        page.get_by_label("Its value").fill('{"amount": 5}')
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_text("Sent the message paid")).to_be_visible()
        Harness(shop).drain()
        assert paid.refresh().result == {"amount": 5}

        page.goto(root + "jobs?state=waiting")
        page.get_by_role("button", name="Run all matching").click()
        expect(page.get_by_text("This times out the wait of 2 jobs")).to_be_visible()
        page.get_by_role("button", name="Yes, run").press("Enter")
        expect(page.locator(".notice")).to_contain_text("2 jobs made due. Timed out the wait of 2 jobs.")

    def test_a_group_behind_a_large_one_is_searched_and_its_delete_stopped(
        self, shop, root, page, monkeypatch
    ):
        @task
        def mail(code, to):
            raise Fail(f"SMTP {code} for {to}@example.com")

        for name in ("dashboard.jobs.SEARCH_TIME", "dashboard.jobs.BULK_TIME"):
            monkeypatch.setattr(f"pseudocron.{name}", 0)
        monkeypatch.setattr("pseudocron.admin.failures.BATCH", 5)
        monkeypatch.setattr(actions, "PER_WRITE", 2)
        for code, to in [(550, "ada")] * 5 + [(550, "bob")] + [(450, "ada")] * 12:
            mail.enqueue(code, to)
        Harness(shop).drain()
        page.goto(root + "failures")
        expect(page.locator("[data-label=Jobs]")).to_have_text(["12", "6"])
        page.get_by_role("link", name="SMTP 550").click()
        page.get_by_role("searchbox").fill("ada")
        page.get_by_role("searchbox").press("Enter")
        page.wait_for_url("**q=ada**")
        page.get_by_role("button", name="Delete all matching").click()
        expect(page.get_by_role("heading")).to_have_text("Delete 5 jobs?")
        page.add_init_script("HTMLFormElement.prototype.submit = () => {}")  # so that it waits for Stop
        page.get_by_role("button", name="Yes, delete").press("Enter")
        expect(page.get_by_role("button", name="Stop")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator(".notice")).to_have_text("2 jobs deleted. Stopped, with 3 jobs left alone.")
        assert len(shop.find_jobs()) == 16

    def test_on_a_phone_several_are_decided_from_the_last_row_with_a_note(self, shop, root, page):
        first, *_, last = in_review(shop, 12)
        page.set_viewport_size({"width": 390, "height": 700})
        page.goto(root + "jobs?state=review")
        page.get_by_label(first.id).check()
        expect(page.get_by_role("button", name="Reject", exact=True)).to_be_in_viewport()
        page.get_by_label(last.id).check()
        for _ in range(2):
            page.keyboard.press("Tab")
        expect(page.locator("#actions button").first).to_be_focused()
        page.get_by_role("button", name="Reject", exact=True).click()
        page.get_by_label("Note").fill("fraud")
        page.get_by_label("Note").press("Enter")  # decides nothing
        page.get_by_role("button", name="Yes, reject").press("Enter")
        expect(page.get_by_role("status")).to_have_text("2 jobs rejected.")
        assert {first.refresh().error, last.refresh().error} == {"Rejected: fraud"}
