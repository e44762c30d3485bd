import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import give_up


@contextmanager
def chromium():
    """Keep it for a module at most, since Playwright's event loop is in the way of async jobs."""
    path = shutil.which("chromium") or give_up("chromium is not installed")
    expect.set_options(timeout=30_000)
    options = ["--no-sandbox", "--disable-background-networking", "--disable-gpu"]
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=options, timeout=90_000)) as browser,
    ):
        yield browser
