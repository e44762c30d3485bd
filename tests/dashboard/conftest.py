import pytest

from tests.dashboard.visitor import Visitor, flask_site


@pytest.fixture
def shop(sqlite_address, clock):
    """A Flask app's PseudoCron, which runs jobs only when a test says so."""
    return flask_site(clock=clock, **sqlite_address.settings)


@pytest.fixture
def admin(shop):
    return Visitor(shop).sign_in(shop)


@pytest.fixture
def any_shop(address, clock):
    """The same on each kind of store in turn."""
    return flask_site(clock=clock, **address.settings)
