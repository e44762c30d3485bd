"""PostgreSQL as providers run it: behind a pooler, with an anonymous role, and without fsync."""

import signal
import subprocess
import threading
import uuid
from contextlib import suppress

import psycopg
import pytest

from pseudocron import PseudoCron, on
from pseudocron.model.errors import StoreError
from pseudocron.model.record import Record
from pseudocron.stores.sql import postgres, server_store
from tests.support.project import free_port
from tests.support.servers import USER, running, server_folder, server_program
from tests.support.sql import add, keys
from tests.support.waiting import wait_for

ROLES = """
    CREATE ROLE site LOGIN; CREATE ROLE worker LOGIN; CREATE ROLE anon;
    GRANT ALL ON SCHEMA public TO site;
    ALTER DEFAULT PRIVILEGES FOR ROLE site GRANT ALL ON TABLES TO anon, worker"""


def connects(url):
    with suppress(psycopg.OperationalError):
        return psycopg.connect(url, autocommit=True)


@pytest.fixture(scope="module")
def port():
    port = free_port()
    with server_folder() as folder:
        initdb = [server_program("initdb"), "--no-sync", "-A", "trust", "-U", "admin", "-E", "UTF8", "data"]
        subprocess.run([*initdb, "--no-locale"], user=USER, cwd=folder, check=True, capture_output=True)
        options = "-D", "data", "-p", port, "-h", "127.0.0.1", "-k", folder, "-c", "fsync=off"
        with running("postgres", *options, port=port, folder=folder, stop=signal.SIGQUIT):
            with wait_for(lambda: connects(url_of(port, "admin"))) as admin:
                admin.execute(ROLES)
            yield port


def url_of(port, user="site"):
    return f"postgresql://{user}@127.0.0.1:{port}/postgres"


@pytest.fixture
def admin(port):
    with connects(url_of(port, "admin")) as connection:
        yield connection


@pytest.fixture
def name():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def pooler(port):
    """The URL of a PgBouncer whose clients all share one session."""
    own = free_port()
    with server_folder() as folder:
        (folder / "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={port} user=site\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {own}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        with running("pgbouncer", "ini", port=own, folder=folder):
            yield url_of(own)


def test_behind_a_pooler_jobs_run_and_the_apps_session_is_left_as_it_was(pooler, name):
    ran, args = [], ["it's 100% \\ %s %(a)s; --", -1]
    on("my_execute_task_note")(ran.append)
    worker = PseudoCron(store=f"{pooler}?pgbouncer=true", namespace=name, trigger="thread")
    worker.start()
    producer = PseudoCron(store=pooler, namespace=name)
    for count in 1, 2:
        producer.add_task_to_queue("note", args, unique=str(count))
        wait_for(lambda count=count: ran == [args] * count)
    with connects(pooler) as app:
        assert app.execute("SELECT pg_listening_channels()").fetchall() == []
        assert (
            app.execute(
                "SELECT name FROM pg_settings WHERE source = 'session' AND name ~ '_timeout|^enable'"
            ).fetchall()
            == []
        )
    worker.close()
    producer.close()


def test_a_notification_passes_a_pooler_to_those_who_connect_directly(port, pooler, name, opened):
    heard = threading.Semaphore(0)
    stop = opened(url_of(port), name).listen(heard.release)
    assert heard.acquire(timeout=30)
    opened(pooler, name).notify()
    assert heard.acquire(timeout=30)
    stop()


@pytest.mark.parametrize("lock", ["LOCK TABLE {}", "SELECT FROM {} FOR UPDATE"])
@pytest.mark.parametrize("count", [1, 2, 50])  # each is written in another way
def test_behind_a_pooler_a_wait_for_a_lock_ends(pooler, admin, name, opened, monkeypatch, lock, count):
    store = opened(pooler, name)
    records = add(store, *map(str, range(count)))
    store.close()
    monkeypatch.setitem(postgres.SETTINGS, "lock_timeout", "20ms")
    with admin.transaction(), pytest.raises(StoreError, match="lock timeout"):
        admin.execute(lock.format(f"{name}_records"))
        store.write([], records, [], 2)
    assert store.write([], [*records, Record("missing", "lane", 1, "{}")], [], 2) is False
    assert store.write([], records, [], 2)


def test_behind_a_pooler_the_table_is_vacuumed(pooler, admin, name, opened, monkeypatch):
    monkeypatch.setattr(server_store, "JOBS_BETWEEN", 1)
    store = opened(pooler, name)
    add(store, "a")
    assert store.claim(["lane"], 1, 1, "out", 2)
    wait_for(
        lambda: admin.execute(f"SELECT pg_stat_get_vacuum_count('{name}_records'::regclass)").fetchone()[0]
    )


def seen_by_anon(admin, name):
    with admin.transaction():
        admin.execute("SET LOCAL ROLE anon")
        return admin.execute(f"SELECT count(*) FROM {name}_records").fetchone()[0]


def test_only_the_owner_sees_a_new_table_and_others_are_told_how_to(port, admin, name, opened):
    add(opened(url_of(port), name), "a")
    assert seen_by_anon(admin, name) == 0
    other = opened(url_of(port, "worker"), name)
    with pytest.raises(StoreError, match="Row-level security") as caught:
        keys(other)
    admin.execute(str(caught.value).partition("run: ")[2])
    assert keys(other) == {"a"}


def test_an_older_table_is_closed_to_all_but_those_who_log_in(port, admin, name, opened):
    add(opened(url_of(port), name), "a")
    admin.execute(f"ALTER TABLE {name}_records DISABLE ROW LEVEL SECURITY")
    admin.execute(f"UPDATE {name}_records SET at = 1 WHERE key = '!format'")
    assert seen_by_anon(admin, name) == 2
    add(opened(url_of(port), name), "b")
    assert seen_by_anon(admin, name) == 0
    add(other := opened(url_of(port, "worker"), name), "c")
    assert keys(other) == {"a", "b", "c"}


def test_fsync_being_off_is_a_risk_except_on_neon(port, name, opened):
    [risk] = opened(url_of(port), name).risks()
    assert "fsync" in risk.problem
    assert opened(f"{url_of(port)}?options=-c%20neon.tenant_id%3D1f", name).risks() == []
