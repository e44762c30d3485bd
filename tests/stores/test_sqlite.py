"""SQLite's files and locks, and the notifications and presence beside them."""

import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from filelock import FileLock, Timeout

from pseudocron.model.errors import SettingsError, StoreError
from pseudocron.model.record import Record
from pseudocron.stores import local, open_store
from pseudocron.stores.sql import sqlite_link
from tests.support.needs import program
from tests.support.sql import add, keys
from tests.support.waiting import wait_for

PRELUDE = """
import os, signal, sys
from pseudocron.stores import open_store
from tests.support.sql import add, keys
store = open_store(os.environ["STORE"], "site")
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "folder" / "jobs.db"


@pytest.fixture
def store(path, opened):
    return opened(f"sqlite:///{path}", "site")


@pytest.fixture
def start(store):
    """Starts a script that has `store`, and ends it by closing its input."""
    children = []

    def start(script, before="", command=(sys.executable, "-c")):
        child = subprocess.Popen(
            [*command, before + PRELUDE + textwrap.dedent(script)],
            env=os.environ | {"STORE": store.location, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        children.append(child)
        return child

    yield start
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def locker(store, path):
    """Another connection, which holds the write lock."""
    add(store, "a")
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield connection


def test_a_relative_path_starts_at_base_in_private_folders(tmp_path):
    with closing(open_store("sqlite:///a/b/jobs.db", base=tmp_path)) as store:
        add(store, "a")
    assert (tmp_path / "a/b/jobs.db").is_file()
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("a", "a/b")] == [0o700, 0o700]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("sqlite://", "in-memory"),
        ("sqlite:///:memory:", "in-memory"),
        ("sqlite:///file:jobs?mode=memory&uri=true", "in-memory"),
        ("sqlite://jobs.db", "names a host"),
        ("sqlite:///.", "is a folder"),
        ("sqlite:///plain/deep/jobs.db", "plain is not a folder"),
    ],
)
def test_a_place_that_cannot_hold_a_store_is_refused(tmp_path, url, cause):
    (tmp_path / "plain").touch()
    with pytest.raises(SettingsError, match=cause):
        open_store(url, base=tmp_path)


def test_a_read_only_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "fixed").mkdir(0o500)
    if os.geteuid() == 0:  # root may write anywhere, so answer as for the owner
        monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & stat.S_IWUSR))
    with pytest.raises(SettingsError, match=r"no permission to write to .*fixed"):
        open_store("sqlite:///fixed/deep/jobs.db", base=tmp_path)


def test_a_file_that_is_no_database_is_left_alone(store, path):
    path.parent.mkdir(parents=True)
    path.write_text("notes " * 100)
    with pytest.raises(StoreError, match="not a database"):
        add(store, "a")
    assert path.read_text() == "notes " * 100


def test_a_locked_store_opens_and_reads_and_a_write_waits(store, locker, opened):
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(add, store, "b")
        assert keys(store) == keys(opened(store.location, "site")) == {"a"}
        assert not writing.done()
        locker.rollback()
        writing.result()
    assert keys(store) == {"a", "b"}


def test_a_lock_that_lasts_is_an_error_and_then_forgotten(store, locker, monkeypatch):
    monkeypatch.setattr(sqlite_link, "PATIENCE_SECONDS", 0.05)
    for call in (
        lambda: add(store, "b"),
        lambda: add(store, "b", "c"),
        lambda: store.claim(["lane"], 1, 1, "out", 2),
    ):
        with pytest.raises(StoreError, match="locked"):
            call()
    locker.rollback()
    add(store, "d")
    assert keys(store) == {"a", "d"}


def test_writes_are_synced_also_after_a_claim(store):
    add(store, "a")
    assert store.claim(["lane"], 1, 1, "out", 2)
    query = "SELECT * FROM pragma_synchronous, pragma_journal_mode"
    assert store._change(lambda cursor: cursor.execute(query).fetchall()) == [(2, "wal")]


def test_a_full_disk_is_an_error_and_loses_nothing(store, start):
    child = start("""
        import itertools, resource
        from pseudocron.model.errors import StoreError
        add(store, "first")
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, most))
        try:
            for pairs in itertools.count():
                add(store, f"a{pairs}", f"b{pairs}")
        except StoreError:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        add(store, "last")
        print(pairs)
    """)
    pairs = int(child.stdout.read())
    assert keys(store) == {"first", "last", *(f"{side}{n}" for side in "ab" for n in range(pairs))}


def test_a_deleted_file_is_a_risk(store, path):
    add(store, "a")
    assert store.risks() == []
    shutil.rmtree(path.parent)
    assert "deleted" in store.risks()[0].problem


def test_after_its_folder_is_deleted_a_store_moves_to_the_new_file(store, path, opened):
    add(store, "lost")
    shutil.rmtree(path.parent)
    newcomer = opened(f"sqlite:///{path}", "site")
    add(newcomer, "theirs")

    store.lanes("")
    add(store, "ours")

    assert keys(store) == keys(newcomer) == {"theirs", "ours"}
    assert "deleted" in store.risks()[0].problem


def test_greenlets_run_while_one_waits_for_the_lock_or_a_notification(store, locker, start):
    script = """
        import gevent, threading
        heard = threading.Semaphore(0)
        store.listen(heard.release)
        heard.acquire()
        writing = gevent.spawn(add, store, "b")
        gevent.sleep(0.05)
        print(*keys(store), writing.ready())
        heard.acquire()
        writing.get()
    """
    child = start(script, before="from gevent import monkey; monkey.patch_all()")
    assert child.stdout.readline() == "a False\n"
    locker.rollback()
    store.notify()
    assert child.wait(60) == 0
    assert keys(store) == {"a", "b"}


def test_the_uwsgi_master_keeps_no_connection_for_its_workers_to_inherit(start, path, tmp_path):
    script = f"""
        add(store, "a")
        log_exists = os.path.exists("{path}-wal")  # SQLite removes it with the last connection
        os.write(1, f"{{keys(store)}} {{log_exists}}".encode())
        os._exit(0)
    """
    options = ["--socket", tmp_path / "s", "--master", "--home", sys.prefix, "--pythonpath", os.getcwd()]
    assert start(script, command=[program("uwsgi"), *options, "--eval"]).stdout.read() == "{'a'} False"


def test_a_killed_holder_is_gone_though_its_child_lives(store, start):
    child = start("""
        store.hold("runner1")
        if not os.fork():
            print("held")
        sys.stdin.read()
    """)
    assert child.stdout.readline() == "held\n"
    assert not store.is_gone("runner1")
    child.kill()
    child.wait()
    assert [store.is_gone("runner1"), store.is_gone("runner1")] == [True, True]


def test_only_an_ended_hold_is_gone(store, path):
    release = store.hold("runner1")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(release).result()
    assert store.is_gone("runner1")
    assert not store.is_gone("stranger")
    release = store.hold("runner1")
    assert not store.is_gone("runner1")
    shutil.rmtree(path.parent)
    assert not store.is_gone("runner1")
    release()


def test_a_child_that_releases_a_hold_leaves_it_to_its_parent(store, start):
    parent = start("""
        release = store.hold("runner1")
        if not (child := os.fork()):
            release()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
        sys.stdin.read()
    """)
    assert parent.stdout.readline() == "0\n"
    assert store.is_held("runner1")


def test_holds_agree_with_those_of_0_2_which_used_filelock(tmp_path):
    presence = local.Presence(tmp_path)
    with FileLock(tmp_path / "old.held"):
        assert presence.is_held("old")
    assert presence.is_gone("old")
    release = presence.hold("new")
    with pytest.raises(Timeout):
        FileLock(tmp_path / "new.held").acquire(blocking=False)
    release()
    assert sorted(os.listdir(tmp_path)) == ["new.gone", "old.gone"]


def test_on_windows_nobody_is_known_to_be_alive_or_dead(tmp_path, monkeypatch):
    (tmp_path / "other.held").touch()
    monkeypatch.setattr(local, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delattr(local, "fcntl")
    presence = local.Presence(tmp_path)
    presence.hold("own")()
    for token in ("own", "other"):
        assert not presence.is_gone(token) and not presence.is_held(token)


def test_the_default_store_leaves_the_sites_own_forks_alone(project):
    """From Python 3.12, importing filelock makes one of two simultaneous forks raise."""
    project.python("""
        import os, sys
        from concurrent.futures import ThreadPoolExecutor
        from flask import Flask
        from pseudocron import PseudoCron, task

        def fork(_):
            return os.waitpid(os.fork() or os._exit(0), 0)[1]

        @task
        def forks():
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(fork, range(20)))

        cron = PseudoCron(Flask("shop", instance_path=os.path.abspath("instance")))
        job = forks.enqueue()
        cron.run_due()
        assert job.refresh().result == [0] * 20
        assert "filelock" not in sys.modules
    """)


def test_old_presence_files_are_swept_but_not_held_ones(tmp_path):
    release = local.Presence(tmp_path).hold("alive")
    local.Presence(tmp_path).hold("ended")()
    (tmp_path / "killed.held").touch()
    for each in tmp_path.iterdir():
        os.utime(each, (0, time.time() - 3600))
    local.Presence(tmp_path).hold("new")()
    assert sorted(os.listdir(tmp_path)) == ["alive.held", "killed.gone", "new.gone"]
    release()


def test_a_listener_mends_its_deleted_file_and_clears_away_old_fifos(tmp_path):
    os.mkfifo(tmp_path / "old.bell")
    heard, notifications = [], local.FileNotifications(tmp_path)
    stop = notifications.listen(lambda: heard.append(1))
    wait_for(lambda: heard)
    [file] = tmp_path.iterdir()
    file.unlink()
    wait_for(file.exists)
    # The two starts and the deletion account for three calls at most.
    wait_for(lambda: notifications.notify() or len(heard) > 3)
    stop()


@pytest.mark.parametrize("payload", ["x" * 50_000, "!"], ids=["large", "like the marker"])
def test_a_payload_kept_apart_comes_and_goes_with_its_record(store, path, payload):
    assert store.write([Record("taken", "lane", 1, "{}", "small")], [], [], 1)
    assert not store.write([Record("taken", "lane", 1, "{}", payload)], [], [], 2)
    assert store.write([Record("new", "lane", 2, "{}", payload)], [], [], 3)

    claimed = store.claim(["lane"], 2, 2, "running", 4)
    assert {record.key: record.payload for record in claimed} == {"taken": "small", "new": payload}
    assert list(store.lanes("")) == ["running"]

    assert store.write([], [], claimed, 5)
    store.close()
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT key FROM site_records").fetchall() == [("!format",)]


def test_commits_are_synced_fully_on_macos(store):
    add(store, "a")
    for run in store._read, store._change:
        assert run(lambda cursor: cursor.execute("PRAGMA fullfsync").fetchall()) == [(1,)]
