"""Double clicks, Enter, Back and a lost connection, in Chromium."""

import threading

import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

from pseudocron import NeedsReview, recurring, task
from pseudocron.testing import Harness
from pseudocron.web import tokens

pytestmark = pytest.mark.timeout(240)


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
