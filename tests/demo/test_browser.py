"""Chromium against the demo. No job runs, so what is queued is what the forms asked for."""

import threading
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

from tests.support.browser import chromium

FORMS = {
    "mail": {"to": "r&d@example.com", "subject": "2+2=?", "body": "Four"},
    "notes": {"text": "Later"},
    "orders": {"item": "Kettle"},
    "profiles": {"name": "Bob", "licence": "2"},
}
REPEATED = "Received, thank you. It came more than once, and counts once."


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture
def visit(browser, demo):
    server = make_server("127.0.0.1", 0, demo.app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def open_page(**options):
        page = browser.new_page(**options)
        page.goto(f"http://127.0.0.1:{server.port}/")
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    server.shutdown()


def fill(page, use, **changes):
    for name, value in (FORMS[use] | changes).items():
        page.fill(f"#{use} [name={name}]", value)


def submit(page, use, **changes):
    fill(page, use, **changes)
    with page.expect_navigation():
        page.click(f"#{use} button")


def queued(demo):
    return len([job for job in demo.harness.enqueued() if job.name != "check_address"])


@pytest.mark.parametrize("cache", [True, False], ids=["cached, no script", "fetched again"])
def test_back_and_resubmit_adds_nothing(demo, visit, cache):
    page = visit(java_script_enabled=not cache)
    if not cache:
        page.route("**", lambda route: route.continue_())  # routing turns the browser's cache off
    for count, use in enumerate(FORMS, 1):
        submit(page, use)
        page.go_back()
        submit(page, use)
        assert REPEATED in page.inner_text(f"#{use}")
        assert queued(demo) == count
    submit(page, "profiles")  # typed into a new page, so it is meant
    assert queued(demo) == len(FORMS) + 1


def test_a_double_click_adds_one_job_wherever_its_second_click_lands(demo, visit):
    page = visit()
    for count, use in enumerate(FORMS, 1):
        fill(page, use)
        with page.expect_navigation():
            page.dblclick(f"#{use} button")
        expect(page.locator(f"#{use} [role=status]")).to_have_text("Received, thank you.")
        for button in page.locator("button").all():  # a slower second click, on the next page
            button.click()
        assert queued(demo) == count
    assert len(demo.harness.enqueued("check_address")) == 1  # the browser's own address


def test_a_late_second_click_brings_no_complaint_of_an_empty_form(visit):
    page = visit()
    page.evaluate("addEventListener('invalid', () => (window.complained = true), true)")
    page.hover("#orders button")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert not page.evaluate("window.complained")


def test_a_bookmark_is_a_new_copy_of_the_page(demo, visit):
    page = visit()
    submit(page, "orders")
    bookmark = page.url
    assert "?" not in bookmark
    for address in bookmark, urljoin(bookmark, "/?reference=old"):
        for _ in range(2):
            page.goto("about:blank")
            page.goto(address)
            submit(page, "orders")
    assert queued(demo) == 5


def test_bad_input_is_explained_beside_its_form_and_can_be_mended(demo, visit):
    page = visit(viewport={"width": 375, "height": 667})
    submit(page, "profiles", licence="12x")
    expect(page.locator("#profiles [role=alert]")).to_have_text("A licence number has only digits.")
    expect(page.locator("#profiles [role=alert]")).to_be_in_viewport()
    expect(page.locator("[name=name]")).to_have_value("Bob")

    demo.cron.add_task_to_queue("save_note", {"text": "Still live"})
    expect(page.locator("#notes-list")).to_contain_text("Still live")
    submit(page, "profiles")
    expect(page.locator("#profiles-list")).to_contain_text("Bob, 2")
