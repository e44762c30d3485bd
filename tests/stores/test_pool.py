"""How many connections a process takes from a database server, as a user who may have only a few."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from pseudocron.model.errors import StoreError
from pseudocron.stores.sql import connections
from tests.support.sql import SERVERS, add, engine_for, keys
from tests.support.stores import throwaway
from tests.support.waiting import wait_for

STATEMENTS = {
    "postgres": {
        "create": [
            "CREATE ROLE {user} LOGIN PASSWORD 'secret'",
            "GRANT ALL ON {user}_records TO {user}",
            "CREATE POLICY {user} ON {user}_records TO {user} USING (true)",
        ],
        "limit": ["ALTER ROLE {user} CONNECTION LIMIT {limit}"],
        "count": ["SELECT count(*) FROM pg_stat_activity WHERE usename = '{user}'"],
        "drop": ["DROP OWNED BY {user}", "DROP ROLE {user}"],
    },
    "mysql": {
        "create": [
            "CREATE USER {user}@{host} IDENTIFIED BY 'secret'",
            "GRANT ALL ON {user}_records TO {user}@{host}",
        ],
        "limit": ["ALTER USER {user}@{host} WITH MAX_USER_CONNECTIONS {limit}"],
        "count": ["SELECT count(*) FROM information_schema.processlist WHERE user = '{user}'"],
        "drop": ["DROP USER {user}@{host}"],
    },
}


@pytest.fixture(params=SERVERS)
def address(request, tmp_path):
    with throwaway(request.param, tmp_path) as found:
        yield found


@pytest.fixture
def admin(address, store):
    """Runs one of the STATEMENTS, for a user who exists as long as the test."""
    store.lanes("")
    with engine_for(address) as engine, engine.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT")
        values = {"user": address.namespace}
        if address.kind == "mysql":
            values["host"] = repr(connection.scalar(sa.text("SELECT CURRENT_USER()")).partition("@")[2])

        def run(name, **more):
            for statement in STATEMENTS[address.kind][name]:
                result = connection.execute(sa.text(statement.format(**values, **more)))
            return result.scalar() if result.returns_rows else None

        run("create")
        yield run
        run("drop")


@pytest.fixture
def open_as_user(address, admin, opened):
    url = sa.make_url(address.url).set(username=address.namespace, password="secret")
    return lambda: opened(url.render_as_string(hide_password=False), address.namespace)


def burst(store):
    start = threading.Barrier(16)

    def work(thread):
        start.wait()
        for n in range(10):
            add(store, f"k{thread}-{n}")

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(work, range(16)))


def test_an_idle_process_goes_back_to_one_connection(admin, open_as_user, monkeypatch):
    idle_for = 0
    monkeypatch.setattr(connections, "monotonic", lambda: time.monotonic() + idle_for)
    store = open_as_user()
    burst(store)
    assert 1 < admin("count") <= connections.MAX_CONNECTIONS
    for idle_for in range(1, 30):  # noqa: B007 - the clock reads it
        store.lanes("")
    wait_for(lambda: admin("count") == 1)


@pytest.mark.parametrize("limit", [1, 3])
def test_a_process_that_is_refused_a_connection_waits_for_its_own(admin, open_as_user, limit):
    admin("limit", limit=limit)
    store = open_as_user()
    store.lanes("")
    burst(store)
    assert len(keys(store)) == 160


def test_the_applications_listeners_for_all_pools_get_the_drivers_connection(store):
    def ping(connection, *_):
        connection.cursor().execute("SELECT 1")

    for name in "connect", "checkout":
        sa.event.listen(sa.Pool, name, ping)
    try:
        add(store, "a")
        assert keys(store) == {"a"}
    finally:
        for name in "connect", "checkout":
            sa.event.remove(sa.Pool, name, ping)


def test_a_process_with_no_connection_is_told_why_and_recovers(admin, open_as_user):
    admin("limit", limit=1)
    first, second = open_as_user(), open_as_user()
    add(first, "a")
    with pytest.raises(StoreError, match="connections"):
        burst(second)
    first.close()
    wait_for(lambda: admin("count") == 0)
    assert keys(second) == {"a"}
