"""pytest fixtures, found through the `pytest11` entry point.

pytest loads this in every project that has pseudocron installed, so it imports little until it is used.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

import pytest

from pseudocron import context

if TYPE_CHECKING:
    from pseudocron.testing import Clock, Harness


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    context.under_pytest = True


@pytest.fixture(autouse=True)
def _cron_django_store() -> Iterator[None]:
    """In a Django project, each test starts with an empty store and a running clock."""
    if context.django_project is None:
        yield
        return
    with import_module("pseudocron.django.isolation").fresh_store():
        yield


@pytest.fixture(autouse=True)
def _cron_asgi_store() -> Iterator[None]:
    """An ASGI app is often made at import, so each test leaves it an empty store and a running clock."""
    yield
    for runtime in context.live_runtimes():
        from pseudocron.runtime import AsgiRuntime

        if isinstance(runtime, AsgiRuntime) and runtime.has_temporary_store:
            runtime.clock = runtime.settings.clock
            runtime.drop_store()


@pytest.fixture
def cron_harness(request: pytest.FixtureRequest) -> "Harness":
    """A Harness on the app of the test's `app` fixture or, without one, on the current instance."""
    from pseudocron.testing import Harness

    app = request.getfixturevalue("app") if "app" in request.fixturenames else None
    return Harness(None if context.django_project else app)  # there, `app` is often WebTest's


@pytest.fixture
def cron_clock(cron_harness: "Harness") -> "Clock":
    """The instance's clock, stopped."""
    return cron_harness.clock
