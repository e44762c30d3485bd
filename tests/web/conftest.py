import socket
import tempfile

import pytest

from pseudocron import PseudoCron
from tests.web.sites import WEB


@pytest.fixture
def queue(sqlite_address, project):
    """The test's own way into the store of the site in web.py."""
    project.environ.update(sqlite_address.environ)
    project.write("web.py", WEB)
    return PseudoCron(produce_only=True, **sqlite_address.settings)


@pytest.fixture
def unix_socket():
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders can be too long for a socket's name
        yield f"{folder}/web.sock"


@pytest.fixture
def listener():
    """A socket that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as found:
        found.setblocking(False)
        yield found
