import asyncio
import socket

import pytest

from pseudocron.stores.networked import reconnecting
from tests.support.project import free_port
from tests.support.waiting import wait_for


@pytest.fixture
def serve(project):
    """Start an ASGI server on the project's `web:app`, and wait until it listens. Makes no visit."""

    def start(name, *options, app="web:app"):
        port = free_port()
        bind = ["--bind", f"127.0.0.1:{port}"] if name == "hypercorn" else ["--port", port]
        interface = ["--interface", "asgi"] if name == "granian" else []
        server = project.start("python", "-m", name, *bind, *interface, *options, app)
        server.url = f"http://127.0.0.1:{port}"

        def listens():
            assert server.poll() is None, server.output
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_for(listens)
        return server

    return start


@pytest.fixture(autouse=True)
def no_store_calls_on_a_loop(monkeypatch):
    """Fails a test in which a store is used from a thread whose event loop is running."""
    found = []

    def watched(name, method):
        def call(*args, **kwargs):
            if asyncio._get_running_loop():
                found.append(name)
            return method(*args, **kwargs)

        return call

    def watch(store):
        store = reconnecting(store)
        for name in "get", "scan", "write", "count", "lanes", "notify", "now", "join":
            setattr(store, name, watched(name, getattr(store, name)))
        return store

    monkeypatch.setattr("pseudocron.site.site.reconnecting", watch)
    yield found
    assert not found
