"""Coming and going in Chromium, which shares cookies among ports and enforces the security policy."""

import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import make_server

from tests.dashboard.visitor import flask_site
from tests.support.browser import chromium
from tests.support.stores import throwaway


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture
def serve():
    def start(app):
        server = make_server("127.0.0.1", 0, app, threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.port}"

    with ExitStack() as stack:
        yield start


def expect_a_page(page, title):
    expect(page.get_by_role("heading")).to_have_text(title)
    expect(page.locator("main")).to_have_css("border-radius", "12px")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_sites_on_one_host_keep_their_own_sessions(browser, serve, shop, tmp_path):
    with (
        throwaway("redis", tmp_path) as address,
        browser.new_context(viewport={"width": 390, "height": 844}, is_mobile=True) as context,
    ):
        blog, wiki = flask_site(**address.settings), flask_site(store=f"sqlite:///{tmp_path}/wiki.db")
        first = serve(DispatcherMiddleware(shop, {"/wiki": wiki}))
        sites = {first: shop, f"{first}/wiki": wiki, serve(blog): blog}
        links = {url: cron.dashboard_link(url) for url, cron in sites.items()}
        page = context.new_page()
        for url, link in links.items():
            page.goto(link)
            page.get_by_role("button", name="Sign in").click()
            expect(page).to_have_url(f"{url}/_pseudocron/")

        for url, link in links.items():
            assert page.goto(f"{url}/_pseudocron/").status == 200
            page.get_by_role("button", name="Sign out").click()
            expect_a_page(page, "You have signed out")
            page.goto(link)
            expect_a_page(page, "This link does not work")
        page.goto(f"{first}/_pseudocron/no/such/page")
        expect_a_page(page, "You are not signed in to this dashboard")
