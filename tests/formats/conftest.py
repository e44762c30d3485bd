import sys

import pytest

from tests.data import saving
from tests.formats.site import Site


@pytest.fixture
def restored(folder, address):
    """The address of a saved store. A test module says in its `folder` fixture of which format."""
    return saving.restore(folder, address)


@pytest.fixture
def site(folder, restored, monkeypatch):
    monkeypatch.setitem(sys.modules, "shop", None)
    monkeypatch.setattr(sys, "path", list(sys.path))  # the command line adds to it
    found = Site(folder, restored)
    yield found
    found.cron.close()
