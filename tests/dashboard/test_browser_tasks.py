"""The pages of tasks and schedules in Chromium, on SQLite and on a networked store."""

import threading

import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

from pseudocron import task
from tests.dashboard.visitor import flask_site
from tests.support.browser import chromium
from tests.support.stores import throwaway

pytestmark = pytest.mark.timeout(240)


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture(params=["sqlite", "postgres"])
def shop(request, tmp_path, clock):
    with throwaway(request.param, tmp_path) as address:
        cron = flask_site(clock=clock, **address.settings)
        yield cron
        cron.close()


@pytest.fixture
def page(shop, browser):
    """Signed in."""
    server = make_server("127.0.0.1", 0, shop, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    with browser.new_context(locale="en-US", timezone_id="Asia/Kolkata") as context:
        page = context.new_page()
        page.goto(shop.dashboard_link(f"http://127.0.0.1:{server.server_port}"))
        page.get_by_role("button", name="Sign in").click()
        yield page
    server.shutdown()
    thread.join()
    server.server_close()


def test_queueing_a_job_and_pausing_one_user(shop, page, monkeypatch):
    @task
    def digest(to: str): ...

    page.get_by_role("link", name="Tasks").click()
    page.get_by_role("button", name="Queue a job: digest").click()
    args, send = page.get_by_label("Args"), page.get_by_role("button", name="Queue the job")
    args.fill('\n{"to": 7}')
    send.click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was queued")
    expect(args).to_have_value('\n{"to": 7}')
    args.fill('{"to": "ada"}')
    send.dblclick()
    expect(page.get_by_role("link", name="See the job")).to_be_visible()
    assert [job.args for job in shop.find_jobs()] == [{"to": "ada"}]

    monkeypatch.setattr("pseudocron.admin.schedules.SEARCHED", 1)
    for hour, key in enumerate(["Ada", "Bob", "Cy@Example.com"], 9):
        digest.schedule(f"0 {hour} * * *", tz="America/Argentina/Buenos_Aires", key=key, kwargs={"to": key})
    shop.pause("digest")
    page.get_by_role("link", name="Schedules").click()
    page.get_by_role("searchbox").fill("cy@")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)  # the search has gone on by itself
    page.get_by_role("button", name="Pause: digest:Cy").click()
    page.get_by_role("button", name="Yes, pause").click()
    expect(page.get_by_role("button", name="Resume: digest:Cy")).to_be_visible()

    shop.resume("digest")
    page.get_by_role("link", name="Schedules").click()
    page.get_by_role("button", name="Run now: digest:Ada").click()
    expect(page.get_by_role("link", name="See the job")).to_be_visible()
    for width in 390, 768, 844, 1024, 1280:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OVERFLOWING) == [], width


OVERFLOWING = """[...document.querySelectorAll("html, .card, .line:has(time)")]
    .filter((one) => one.scrollWidth > one.clientWidth).map((one) => one.className || one.tagName)"""
