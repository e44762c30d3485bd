"""What every SQL database has to do beyond the conformance suite."""

import multiprocessing
import random
import subprocess
import sys
import textwrap
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from pseudocron.model.errors import ConnectionLost, SettingsError, StoreError
from pseudocron.model.record import FOREVER, Record
from pseudocron.stores import open_store
from pseudocron.stores.protocol import FORMAT_VERSION
from pseudocron.stores.sql import mysql, postgres, server_store
from pseudocron.stores.sql.connections import MAX_CONNECTIONS
from tests.support.proxy import Proxy
from tests.support.sql import SERVERS, SQL_KINDS, add, engine_for, keys
from tests.support.stores import server_url, throwaway
from tests.support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
on_servers = pytest.mark.parametrize("address", SERVERS, indirect=True)
on_postgres = pytest.mark.parametrize("address", ["postgres"], indirect=True)


@pytest.fixture(params=SQL_KINDS)
def address(request, tmp_path):
    with throwaway(request.param, tmp_path) as found:
        yield found


@pytest.fixture
def engine(address):
    with engine_for(address) as engine:
        yield engine


def execute(engine, statement):
    with engine.begin() as connection:
        connection.exec_driver_sql(statement)


def whole_story(caught):
    """The error as a log shows it, less the lines of source, and whatever it holds on to."""
    assert caught.value.__context__ is None
    return "".join(traceback.format_exception_only(caught.value))


def test_eight_processes_create_the_store_at_once(address, store):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)

    def work(number):
        start.wait()
        add(open_store(address.url, address.namespace), f"k{number}")

    children = [context.Process(target=work, args=(number,)) for number in range(8)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 8
    assert len(keys(store)) == 8


@pytest.mark.parametrize("leaves_first", ["parent", "child"])
def test_a_fork_beside_a_writing_thread_loses_nothing(address, store, leaves_first):
    script = """
        import os, sys, threading
        from pseudocron.stores import open_store
        from tests.support.sql import add

        url, namespace, leaves_first = sys.argv[1:]
        store = open_store(url, namespace)
        add(store, "before")
        busy = threading.Thread(target=lambda: [add(store, f"thread{n}") for n in range(50)])
        busy.start()
        other_left, alive = os.pipe()
        side = "parent" if os.fork() else "child"
        add(store, side)
        if side == "parent":
            busy.join()
        if side != leaves_first:
            os.close(alive)
            os.read(other_left, 1)
            for n in range(10):
                add(store, f"last{n}")
        print(side)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), address.url, address.namespace, leaves_first]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert sorted(done.stdout.split()) == ["child", "parent"], done.stderr
    assert len(keys(store)) == 63


def test_a_newer_format_is_refused_by_name(address, store, engine):
    add(store, "a")
    store.close()
    execute(engine, f"UPDATE {address.namespace}_records SET at = 99 WHERE lane = '!format'")
    for call in lambda: keys(store), lambda: add(store, "b"):
        with pytest.raises(StoreError, match=f"format version 99.*version {FORMAT_VERSION}"):
            call()


def test_a_dropped_table_is_made_again(address, store, engine):
    add(store, "a")
    execute(engine, f"DROP TABLE {address.namespace}_records")
    with pytest.raises(StoreError):
        add(store, "b")
    add(store, "c")
    assert keys(store) == {"c"}


def test_an_engine_serves_as_the_store_and_keeps_its_own_connections(address, store, engine, opened):
    add(store, "a")
    execute(engine, "SELECT 1")
    ours = opened(engine, address.namespace)
    add(ours, "b")
    assert keys(ours) == keys(store) == {"a", "b"}
    assert (engine.pool.checkedin(), engine.pool.checkedout()) == (1, 0)


def test_a_namespace_may_be_long_and_start_with_a_digit_and_hold_dashes(address, opened, engine):
    store = opened(address.url, f"1-{address.namespace}".ljust(40, "-"))
    try:
        add(store, "a")
        assert store.claim(["lane"], 1, 1, "out", 2) == [Record("a", "out", 1, "{}", "", 2)]
        store.notify()
    finally:
        execute(engine, f"DROP TABLE {store.dialect.table}")


def test_lanes_and_claims_are_exact_when_lanes_are_uneven(store):
    records = [Record(f"k{n:03}", f"in|{n if n % 9 == 0 else n // 200}", n, "{}") for n in range(600)]
    assert store.write(records, [], [], 1)
    for start in range(0, 600, 100):
        lanes = store.lanes("in|")
        assert lanes == {each.lane: each.at for each in reversed(records[start:])}
        claimed = store.claim(list(lanes), FOREVER, 100, "out", 2)
        assert sorted(each.at for each in claimed) == list(range(start, start + 100))


@on_servers
@pytest.mark.parametrize("spread", [1, 40, 100_000])
def test_claims_from_many_lanes_keep_the_order(store, spread):
    chance = random.Random(spread)
    lanes = [f"in|{n}" for n in range(80)]
    records = [Record(f"k{n:03}", chance.choice(lanes), chance.randrange(spread), "{}") for n in range(400)]
    assert store.write(records, [], [], 1)
    due = spread * 3 // 4
    left = [key for at, key in sorted((each.at, each.key) for each in records) if at <= due]
    for limit in 1, 3, 20, 100, 2, 400, 1:
        assert {each.key for each in store.claim(lanes, due, limit, "out", 2)} == set(left[:limit])
        del left[:limit]


@on_servers
def test_rivals_for_a_key_that_comes_and_goes_get_no_error(store):
    lock = Record("lock", "lane", 1, "{}", "", 1)

    def take_and_release(_):
        return store.write([lock], [], [], 1) and store.write([], [], [lock], 1)

    with ThreadPoolExecutor(8) as pool:
        assert any(list(pool.map(take_and_release, range(800))))


@on_servers
def test_a_claim_skips_what_another_has_locked(address, store, engine):
    add(store, "a", "b", "c")
    with engine.begin() as connection:
        table = f"{address.namespace}_records"
        connection.exec_driver_sql(f"SELECT 1 FROM {table} WHERE {table}.key = 'a' FOR UPDATE")
        assert [each.key for each in store.claim(["lane"], 1, 1, "out", 2)] == ["b"]
        assert [each.key for each in store.claim(["lane", "other"], 1, 1, "out", 2)] == ["c"]


@on_servers
def test_many_threads_share_few_connections(store, engine, opened, address):
    connections = []
    sa.event.listen(engine, "connect", lambda connection, _: connections.append(connection))
    shared = opened(engine, address.namespace)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda n: add(shared, f"k{n}"), range(200)))
    assert len(keys(store)) == 200
    assert 0 < len(connections) <= MAX_CONNECTIONS


@on_servers
def test_a_write_whose_reply_is_lost_says_so(address, store, opened):
    with Proxy(address.url) as proxy:
        distant = opened(proxy.url, address.namespace)
        add(distant, "a")
        proxy.lose_next_reply()
        with pytest.raises(ConnectionLost, match=r"127\.0\.0\.1"):
            add(distant, "b")
        assert keys(distant) == keys(store)


@on_servers
def test_a_silent_server_does_not_hang_a_call(address, opened, monkeypatch):
    for dialect in postgres, mysql:
        monkeypatch.setattr(dialect, "REPLY_SECONDS", 2)
    with Proxy(address.url) as proxy, engine_for(address._replace(url=proxy.url)) as engine:
        store = opened(engine, address.namespace)
        add(store, "a")
        proxy.freeze()
        with pytest.raises(ConnectionLost):
            add(store, "b", "c")
        proxy.restore()
        assert keys(store) in ({"a"}, {"a", "b", "c"})


@pytest.mark.parametrize("kind", SERVERS)
def test_a_refused_login_names_the_host_and_not_the_password(kind):
    url = sa.make_url(server_url(kind)).set(username="pseudocron_nobody", password="p@ss€-hunter2")
    store = open_store(url.render_as_string(hide_password=False))
    with pytest.raises(StoreError, match=url.host) as caught:
        keys(store)
    assert "pseudocron_nobody" in str(caught.value)
    assert "hunter2" not in whole_story(caught) + store.location


@on_servers
def test_a_refused_row_is_not_quoted(address, store, engine):
    add(store, "a")
    execute(engine, f"ALTER TABLE {address.namespace}_records ADD CHECK (at < 5)")
    with pytest.raises(StoreError, match=r"(?i)constraint") as caught:
        store.write([Record("b", "lane", 9, "{}", '"private"')], [], [], 1)
    assert "private" not in whole_story(caught)


@on_postgres
@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize(
    "rival",
    [
        "INSERT INTO {} VALUES ('new', 'other', 1, 1, '', '')",
        "UPDATE {} SET rev = 7 WHERE key = 'a'",
        "UPDATE {} SET rev = 7 WHERE key = 'b'",
    ],
)
def test_a_small_write_that_waits_for_a_rival_is_all_or_nothing(address, store, engine, rival, commits):
    a, b = add(store, "a", "b")
    with ThreadPoolExecutor(1) as pool, engine.connect() as connection:
        connection.exec_driver_sql(rival.format(f"{address.namespace}_records"))
        moved = Record(a.key, "moved", 1, "{}", "", a.rev)
        writing = pool.submit(store.write, [Record("new", "lane", 1, "{}")], [moved], [b], 2)
        blocked = "SELECT count(*) FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        wait_for(lambda: connection.exec_driver_sql(blocked).scalar())
        connection.commit() if commits else connection.rollback()
        assert writing.result() is not commits
    assert keys(store) == ({"a", "b"} if commits else {"new"})


@on_servers
@pytest.mark.parametrize("longest", [1, 3000])
def test_many_new_lanes_are_found_beside_a_long_one(store, longest):
    records = [Record(f"k{n}", f"in|{n}", n, "{}") for n in range(1200)]
    long = [Record(f"long{n}", "in|0", 5, "{}") for n in range(longest)]
    assert store.write(records + long, [], [], 1)
    assert store.lanes("in|") == store.lanes("in|") == {each.lane: each.at for each in records}


@on_postgres
def test_unsynced_commits_are_a_risk(address, opened):
    store = opened(f"{address.url}?options=-c%20synchronous_commit%3Doff", address.namespace)
    assert any("synchronous_commit" in risk.problem for risk in store.risks())


@on_postgres
def test_a_long_drain_vacuums_the_table(address, store, engine, monkeypatch):
    monkeypatch.setattr(server_store, "JOBS_BETWEEN", 3)
    add(store, "a", "b", "c")
    assert store.claim(["lane"], 1, 3, "out", 2)

    def vacuums():
        with engine.connect() as connection:
            statement = f"SELECT pg_stat_get_vacuum_count('{address.namespace}_records'::regclass)"
            return connection.exec_driver_sql(statement).scalar()

    wait_for(vacuums)
    assert vacuums() == 1


@on_postgres
def test_a_claim_leaves_later_writes_synced(store):
    add(store, "a")
    before = store.risks()
    assert store.claim(["lane"], 1, 1, "out", 2)
    assert store.risks() == before


@on_servers
def test_the_clock_is_the_servers(store, monkeypatch):
    real = time.time()
    monkeypatch.setattr(time, "time", lambda: real + 3600)
    monkeypatch.setattr(time, "time_ns", lambda: int(real + 3600) * 10**9)
    assert abs(store.now() / 10**6 - real) < 600


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@db:port/name", "not a valid database URL"),
        ("postgresql://me:p@hunter2@db/name", "%40"),
        ("postgresql+asyncpg://me:hunter2@db/name", "asyncpg"),
        ("mysql://me:hunter2@db", "names no database"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        open_store(url)
    assert "hunter2" not in whole_story(caught)


@pytest.mark.parametrize(("scheme", "driver"), [("postgres", "psycopg"), ("mysql", "pymysql")])
def test_a_missing_driver_names_the_extra(scheme, driver, monkeypatch):
    monkeypatch.setitem(sys.modules, driver, None)
    with pytest.raises(SettingsError, match=rf"pseudocron\[{scheme}\]"):
        open_store(f"{scheme}://me@db/name")


def test_connecting_holds_up_no_greenlet_if_gevent_patched_after_psycopg_was_imported(project):
    """Another greenlet of the same process plays a server that takes the connection and then hangs up."""
    output = project.python("""
        import psycopg.waiting
        from gevent import monkey, spawn

        monkey.patch_all()
        import socket, pytest
        from pseudocron import PseudoCron, StoreError

        wait, server = psycopg.waiting.wait, socket.create_server(("127.0.0.1", 0))
        spawn(lambda: server.accept()[0].close())
        url = f"postgresql://ada:secret@127.0.0.1:{server.getsockname()[1]}/shop"
        with pytest.raises(StoreError, match="closed the connection|reset by peer"):
            PseudoCron(store=url).get_option("name")
        assert psycopg.waiting.wait is wait
    """)
    assert "Traceback" not in output
