"""Pages are served while the store hangs, and work resumes by itself."""

import sqlite3
import time
from contextlib import closing

import pytest

from pseudocron import PseudoCron
from pseudocron.web.timer import FRESH
from tests.support.proxy import Proxy
from tests.support.stores import NETWORKED
from tests.support.waiting import wait_for
from tests.web.sites import WEB, finished


def keep_visiting(server, seconds):
    """A worker that waited for the store would be killed at its time-out, and the next has another id."""
    end, replies = time.monotonic() + seconds, set()
    while time.monotonic() < end:
        replies.add(server.request("/pid"))
        time.sleep(0.05)
    assert [status for status, _ in replies] == [200]
    assert "WORKER TIMEOUT" not in server.output


@pytest.mark.parametrize("worker", ["sync", "gevent"])
def test_a_locked_store(queue, project, worker):
    job = queue.add_task_to_queue("note", "once")
    with closing(sqlite3.connect(project.folder / "store/jobs.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        server = project.gunicorn("--preload", "-k", worker)
        server.request()
        keep_visiting(server, FRESH + 0.1)
        assert project.notes() == []
    finished(queue, job)
    # The store waits 15 s for a lock and then fails, so a page that had waited would have left this.
    assert "database is locked" not in server.output


@pytest.mark.parametrize(
    ("networked_address", "worker"),
    [("postgres", "sync"), *((kind, "gevent --preload") for kind in NETWORKED)],  # each driver must yield
    indirect=["networked_address"],
)
def test_a_store_that_hangs_and_then_is_down(networked_address, project, worker):
    queue = PseudoCron(produce_only=True, **networked_address.settings)
    project.write("web.py", WEB)
    token = queue.runtime.signer.sign("ping", 600)
    with Proxy(networked_address.url) as proxy:
        environ = {**networked_address.environ, "PSEUDOCRON_STORE": proxy.url}
        server = project.gunicorn("-k", *worker.split(), environ=environ)
        first = queue.add_task_to_queue("note", "before")
        server.request()
        finished(queue, first)
        proxy.freeze()
        job = queue.add_task_to_queue("note", "during")
        keep_visiting(server, FRESH + 0.1)
        assert server.request(f"/_pseudocron/ping?token={token}")[0] == 202
        assert (
            "cannot" not in server.output.lower()
        )  # the pages came while the store was still being waited for
        proxy.cut()
        wait_for(lambda: server.request()[0] == 200 and "cannot" in server.output.lower())
        proxy.restore()
        finished(queue, job)
    assert project.notes() == ["before", "during"]
