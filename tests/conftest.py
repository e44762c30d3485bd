import gc
import signal

import pytest

from pseudocron import PseudoCron, context
from pseudocron.site.actions import arounds
from pseudocron.site.registry import registry
from pseudocron.testing import Clock
from tests.support.endpoint import recording_server
from tests.support.project import Project
from tests.support.stores import KINDS, NETWORKED, throwaway

# Under nohup or `&` these are ignored, and children would inherit that. They do not inherit a handler.
for number in signal.SIGHUP, signal.SIGINT:
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_collection_finish():
    """What the test modules import lasts for the whole run, so no later collection need look through it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """Each test starts with no handlers and no instances, and leaves no threads."""
    monkeypatch.setattr(registry, "handlers", {})
    monkeypatch.setattr(registry, "schedules", {})
    yield
    arounds.clear()
    for site in context.live_runtimes():
        site.close()
        context.unregister(site)


@pytest.fixture(params=KINDS)
def address(request, tmp_path):
    """A fresh store of each kind in turn."""
    with throwaway(request.param, tmp_path) as found:
        yield found


@pytest.fixture(params=NETWORKED)
def networked_address(request, tmp_path):
    with throwaway(request.param, tmp_path) as found:
        yield found


@pytest.fixture
def sqlite_address(tmp_path):
    with throwaway("sqlite", tmp_path) as found:
        yield found


@pytest.fixture
def clock():
    return Clock(1_800_000_000)


@pytest.fixture
def cron(address, clock):
    """An instance with no app and a stopped clock, on each kind of store in turn."""
    instance = PseudoCron(clock=clock, **address.settings)
    yield instance
    instance.close()


@pytest.fixture
def local_cron(sqlite_address, clock):
    """The same on SQLite alone, for rules that never reach the store."""
    return PseudoCron(clock=clock, **sqlite_address.settings)


@pytest.fixture
def project(tmp_path):
    """A folder for a user's files and processes, which end with the test. Name it after `address`."""
    found = Project(tmp_path)
    yield found
    found.close()


@pytest.fixture
def endpoint():
    with recording_server() as server:
        yield server


@pytest.fixture
def ran():
    """A list for handlers to append to."""
    return []
