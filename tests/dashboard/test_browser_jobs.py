"""A job's page in Chromium, on SQLite and on a networked store."""

import pytest
from playwright.sync_api import expect

from pseudocron import Fail, current_job, task
from pseudocron.admin import messages
from pseudocron.testing import Harness
from tests.dashboard.test_browser_tasks import OVERFLOWING, browser, page, shop  # noqa: F401

pytestmark = pytest.mark.timeout(240)


def test_a_failed_part_is_mended_and_its_parent_followed_to_the_end(shop, page):  # noqa: F811
    @task
    def mail(to: str, token: str):
        if "@" not in to:
            raise Fail("No such address")
        return token

    @task
    def campaign():
        tokens = current_job().map("mails", mail, [{"to": to, "token": "hunter2"} for to in ("a@b", "ada")])
        current_job().log.info("x" * 300)
        return tokens, current_job().wait_for_any("publish", "discard")

    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    job = campaign.using(tags=["user:7"]).enqueue()
    Harness(shop).drain()
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_role("link", name="campaign").click()
    page.get_by_role("link", name="1 failed").click()
    page.get_by_role("link", name="mail", exact=True).click()
    page.get_by_role("link", name="Edit and retry").click()
    args = page.get_by_label("Args")
    args.fill(typed := args.input_value().replace('"ada"', "7"))
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
    expect(args).to_have_value(typed)
    args.fill(typed.replace("7", '"ada@b"'))
    page.get_by_role("button", name="Retry with").click()
    expect(page.get_by_text("Edited and retried")).to_be_visible()
    page.get_by_role("link", name="campaign").press("Enter")
    page.get_by_role("button", name="Retry").press("Enter")
    expect(page.get_by_text("1 job retried")).to_be_visible()
    Harness(shop).drain()

    # From here on, the page is not loaded again.
    page.get_by_label("discard").check()
    traceback = page.locator("details:has(pre.unwrapped)")
    was_open = traceback.evaluate("one => one.open = !one.open")
    value = page.get_by_label("Its value")
    value.fill('"too ')
    messages.send(shop.runtime, job.refresh(), "other", None, "bo")
    expect(page.get_by_text("Sent the message 'other' by bo")).to_be_visible()
    expect(value).to_be_focused()
    page.keyboard.type('late"')
    assert traceback.evaluate("one => one.open") == was_open
    for width in 390, 844, 1280:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OVERFLOWING) == [], width
    page.get_by_role("button", name="Send").press("Enter")
    expect(page.get_by_text("Sent the message discard")).to_be_visible()
    Harness(shop).drain()
    expect(page.locator("h1 + .badge")).to_have_text("Done")
    assert (job.refresh().result, errors) == ([["hunter2"] * 2, ["discard", "too late"]], [])
    page.get_by_role("link", name="user:7").press("Enter")
    expect(page.locator("tbody tr")).to_have_count(3)


def test_a_reason_has_room_in_the_list_and_shows_local_time(shop, page):  # noqa: F811
    task(name="call", rate=(1, 3600))(lambda: None).enqueue_many([{}] * 2)
    task(name="wait")(lambda: current_job().wait_for("paid", timeout=86_400 * 300)).enqueue()
    Harness(shop).drain()
    page.set_viewport_size({"width": 768, "height": 800})
    page.get_by_role("link", name="Jobs", exact=True).click()
    reason = page.locator("td.detail", has_text="Held back")
    expect(reason).to_contain_text("02:30:00 PM GMT+5:30")
    assert reason.bounding_box()["width"] > 150
