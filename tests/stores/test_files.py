"""What is particular to the file store: its files, crashes, damage, a full disk, the lock, and growth."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import pytest
from filelock import FileLock
from msgspec.structs import replace

from pseudocron.model.errors import SettingsError, StoreError
from pseudocron.model.record import FOREVER, Record
from pseudocron.stores import open_store
from pseudocron.stores.files import disk, folder, index, lock
from tests.support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
WAIT, RUN, DONE = "live|wait|mail", "live|run|token", "done|mail"


@pytest.fixture
def home(tmp_path):
    return tmp_path / "site"


@pytest.fixture
def store(home):
    return reopen(home)


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(index, "PAGE_ROWS", 4)


def reopen(home):
    return open_store(f"file://{home.parent}", home.name)


def job(number, lane=WAIT):
    return Record(f"job:{number:06x}", lane, number, '{"h":"mail"}', f'{{"n":{number}}}', 1)


def add(store, *records):
    assert store.write(records, [], [], 1)
    return list(records)


def add_to_pages(store, *records):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder, "JOURNAL_BYTES", 0)
        return add(store, *records)


def everything(store):
    return store.scan(list(store.lanes("")), 100_000)


def task_files(home):
    return {task["key"]: task["args"] for task in map(json.loads, map(disk.read_file, home.glob("tasks/*")))}


def assert_sound(home, expected):
    store = reopen(home)
    assert everything(store) == expected
    assert store.get([each.key for each in expected]) == {each.key: each for each in expected}
    assert store.count([WAIT, RUN, DONE], 9999) == len(expected)
    assert task_files(home) == {each.key: json.loads(each.payload) for each in expected if each.lane != DONE}


def start(work):
    child = FORK.Process(target=work, daemon=True)
    child.start()
    return child


def exit_code(work):
    child = start(work)
    child.join()
    return child.exitcode


def break_at(step, patch, fail):
    """Call `fail` at the numbered system call that changes a file. A write gets half way first."""
    steps = itertools.count()

    def wrap(name, real):
        def call(*args, **options):
            if (name != "open" or "lock" not in os.path.basename(args[0])) and next(steps) == step:
                if name == "pwrite":
                    real(args[0], args[1][: len(args[1]) // 2], args[2])
                fail()
            return real(*args, **options)

        return call

    for name in "open", "pwrite", "fsync", "ftruncate", "replace", "unlink", "mkdir":
        patch.setattr(os, name, wrap(name, getattr(os, name)))
    return lambda: next(steps) > step


def killed_at(step, work):
    def doomed():
        break_at(step, pytest.MonkeyPatch(), lambda: os.kill(os.getpid(), signal.SIGKILL))
        work()

    code = exit_code(doomed)
    assert code in (0, -signal.SIGKILL)
    return code != 0


class TestFiles:
    def test_a_task_is_one_readable_file_until_it_is_done(self, store, home):
        add(store, job(1), Record("option:a", "option", 0, "1"))
        [path] = home.glob("tasks/*")
        assert path.name == "000001.json"
        assert '"job": {"h":"mail"},\n "args": {"n":1}\n' in path.read_text()
        [record] = store.claim([WAIT], FOREVER, 9, RUN, 1)
        for lane in "failed|mail", DONE, WAIT:
            assert store.write([], [replace(record, lane=lane)], [], 1)
            assert task_files(home) == ({} if lane == DONE else {record.key: {"n": 1}})
            assert store.get([record.key])[record.key].payload == record.payload
        assert store.write([], [], [record], 1)
        assert task_files(home) == {}

    def test_only_the_owner_can_read_it(self, store, home):
        add_to_pages(store, job(1))
        assert {path.stat().st_mode & 0o777 for path in [home, *home.rglob("*")]} == {0o700, 0o600}

    def test_odd_names_and_texts_come_back_from_task_files_alone(self, store, home):
        ids = ["a", "A", "../up", "x" * 890, "", "é", "CON.", "a/b"]
        texts = ["", " {}", "{} ", "{broken", '1,"key":"other"', "[" * 5000, '"\\ud800"', "null"]
        stored = add(store, *(Record(f"job:{id}", WAIT, 1, t, t) for id, t in zip(ids, texts, strict=True)))
        assert len({name.lower() for name in os.listdir(home / "tasks")}) == len(ids)
        assert {json.loads(path.read_text())["key"] for path in home.glob("tasks/*")} == {
            r.key for r in stored
        }
        (home / "journal").unlink()
        assert [replace(each, rev=0) for each in everything(store)] == sorted(stored, key=lambda r: r.key)

    def test_a_relative_folder_starts_at_the_base(self, tmp_path):
        for namespace in "site", "Site", "../site":
            add(open_store("file://my%20queue/jobs", namespace, tmp_path), job(1))
        assert len({path.parent.name.lower() for path in tmp_path.glob("my queue/jobs/*/journal")}) == 3

    def test_an_unusable_folder_is_refused_at_once(self, tmp_path, monkeypatch):
        (tmp_path / "file").touch()
        with pytest.raises(SettingsError, match="is not a folder"):
            open_store(f"file://{tmp_path}/file/jobs")
        with pytest.raises(SettingsError, match="needs a folder"):
            open_store("file://")
        monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
        with pytest.raises(SettingsError, match="cannot write"):
            open_store(f"file://{tmp_path}/jobs")

    def test_a_newer_format_is_refused_and_left_alone(self, store, home):
        add(store, job(1))
        newer = b'{"format":7}\nsomething else\n'
        (home / "journal").write_bytes(newer)
        for each in store, reopen(home):
            with pytest.raises(StoreError, match="format version 7"):
                add(each, job(2))
        assert (home / "journal").read_bytes() == newer

    def test_a_deleted_store_starts_afresh(self, store, home):
        add(store, job(1))
        shutil.rmtree(home)
        assert_sound(home, add(store, job(2)))

    def test_each_write_syncs_the_journal_once(self, store, home, monkeypatch):
        add(store, job(0))
        synced = []
        monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
        add(store, job(1))
        add(store, *map(job, range(2, 256)))
        claimed = store.claim([WAIT], FOREVER, 256, RUN, 2)
        assert store.write([], [replace(each, lane=DONE) for each in claimed], [], 3)
        assert synced == [(home / "journal").stat().st_ino] * 4

    def test_pages_are_synced_before_the_journal_that_lists_them(self, store, home, monkeypatch):
        add(store, job(0))
        events, rename = [], os.replace
        monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
        monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), rename(*paths)))
        add_to_pages(store, job(1))
        needed = [home / "journal", home / "pages", *home.glob("pages/*")]
        assert {path.stat().st_ino for path in needed} <= set(events[:-2])
        assert events[-2:] == ["rename", home.stat().st_ino]


@pytest.mark.parametrize("seed", range(3))
def test_random_work_by_several_users_agrees_with_a_dict(home, seed, small_pages, monkeypatch):
    monkeypatch.setattr(folder, "JOURNAL_BYTES", 3000)
    monkeypatch.setattr(index, "CACHE_BYTES", 2000)
    rng, users, model = random.Random(seed), [reopen(home) for _ in range(3)], {}

    def first(lanes):
        return sorted((each for each in model.values() if each.lane in lanes), key=lambda r: (r.at, r.key))

    for rev in range(2, 200):
        lanes, limit, due = rng.sample([WAIT, RUN, DONE], 2), rng.randrange(9), rng.randrange(20)
        if rng.random() < 0.3:
            moved = [replace(each, lane=RUN, rev=rev) for each in first(lanes)[:limit] if each.at <= due]
            assert rng.choice(users).claim(lanes, due, limit, RUN, rev) == moved
        else:
            picked = [
                replace(job(n, rng.choice(lanes)), at=rng.randrange(20)) for n in rng.sample(range(90), limit)
            ]
            creates = [each for each in picked if each.key not in model]
            known = [replace(each, rev=model[each.key].rev) for each in picked if each.key in model]
            assert rng.choice(users).write(creates, known[::2], known[1::2], rev)
            moved = [replace(each, rev=rev) for each in creates + known[::2]]
            for each in known[1::2]:
                del model[each.key]
        model.update((each.key, each) for each in moved)
        user, after, ordered = rng.choice(users), (due, job(rng.randrange(90)).key), first(lanes)
        assert user.lanes("") == {each.lane: each.at for each in reversed(first([WAIT, RUN, DONE]))}
        assert user.scan(lanes, 9, after=after) == [r for r in ordered if (r.at, r.key) > after][:9]
        earlier = [r for r in reversed(ordered) if (r.at, r.key) < after]
        assert user.scan(lanes, 9, after=after, newest=True) == earlier[:9]
    assert_sound(home, first([WAIT, RUN, DONE]))
    assert not users[0].risks()


BEFORE = [job(0), job(1), job(2), job(3, DONE)]
CHANGES = {
    "write": (
        lambda store: store.write([job(4), job(5)], [job(1, DONE), job(3)], [job(0)], 1),
        [job(1, DONE), job(2), job(3), job(4), job(5)],
    ),
    "claim": (lambda store: store.claim([WAIT], 1, 9, RUN, 1), [job(0, RUN), job(1, RUN), *BEFORE[2:]]),
}


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("name", CHANGES)
class TestEveryStep:
    @pytest.fixture(autouse=True)
    def settings(self, checkpoint, small_pages, monkeypatch):
        if checkpoint:
            monkeypatch.setattr(folder, "JOURNAL_BYTES", 0)

    def test_a_kill_leaves_all_or_nothing(self, tmp_path, name):
        change, after = CHANGES[name]
        outcomes = []
        for step in itertools.count():
            home = tmp_path / f"s{step}"
            survivor = reopen(home)
            add_to_pages(survivor, *BEFORE)
            killed = killed_at(step, lambda store=survivor: change(store))
            # The process that tidies up may die as well.
            killed_at(step % 5, lambda store=survivor: store.lanes(""))
            found = everything(survivor)
            assert found in (BEFORE, after)
            outcomes.append(found == after)
            assert_sound(home, found + add(survivor, job(9)))
            assert not survivor.risks()
            if not killed:
                break
        assert outcomes == sorted(outcomes)
        assert (outcomes[0], outcomes[-1]) == (False, True)

    def test_a_write_that_meets_a_full_disk_tells_the_truth(self, tmp_path, name):
        def full():
            raise OSError(errno.ENOSPC, "No space left on device")

        change, after = CHANGES[name]
        for step in itertools.count():
            home = tmp_path / f"s{step}"
            store = reopen(home)
            add_to_pages(store, *BEFORE)
            with pytest.MonkeyPatch.context() as patch:
                reached = break_at(step, patch, full)
                try:
                    assert change(store)
                    expected = after
                except StoreError as error:
                    assert "No space left" in str(error)
                    expected = BEFORE
            assert everything(store) == expected
            assert_sound(home, expected + add(store, job(9)))
            assert not store.risks()
            if not reached():
                break


class TestCrashes:
    def test_a_kill_while_the_store_is_created(self, tmp_path):
        for step in itertools.count():
            home = tmp_path / f"s{step}"
            store = reopen(home)
            killed = killed_at(step, lambda store=store: add(store, job(1)))
            found = everything(store)
            assert found == [job(1)] or (killed and not found)
            assert_sound(home, found + add(store, job(2)))
            assert not store.risks()
            if not killed:
                break

    def test_a_kill_during_a_repair(self, tmp_path):
        for step in itertools.count():
            home = tmp_path / f"s{step}"
            add_to_pages(reopen(home), *BEFORE)
            next(home.glob("pages/order-*")).write_bytes(b"junk")
            killed = killed_at(step, lambda home=home: everything(reopen(home)))
            assert_sound(home, BEFORE)
            assert len(os.listdir(home / "damaged")) == 1
            if not killed:
                break

    def test_a_real_size_limit_fails_the_write_and_nothing_else(self, store, home):
        add(store, job(1))

        def fill_up():
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, ((home / "journal").stat().st_size + 20, limits[1]))
            with pytest.raises(StoreError, match="too large"):
                add(store, job(2))
            assert everything(store) == [job(1)]
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            add(store, job(3))

        assert exit_code(fill_up) == 0
        assert_sound(home, [job(1), job(3)])

    def test_task_files_that_cannot_be_written_are_reported_and_catch_up(self, store, home):
        store.lanes("")
        (home / "tasks").rmdir()
        (home / "tasks").touch()
        add(store, job(1))
        assert "lag behind" in store.risks()[0].problem
        (home / "tasks").unlink()
        assert not store.risks()
        assert_sound(home, [job(1)])


def flip_a_bit(path, near=b""):
    data = bytearray(path.read_bytes())
    data[data.index(near) if near else len(data) // 2] ^= 1
    path.write_bytes(data)


HARM = pytest.mark.parametrize(
    "harm", [flip_a_bit, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(b"\xff\n" * 9)]
)


class TestDamage:
    @HARM
    def test_a_damaged_task_file_is_set_aside_and_its_job_still_runs(self, store, home, harm):
        add(store, *map(job, range(3)))
        harm(path := home / "tasks" / "000001.json")
        damaged = path.read_bytes()
        claimed = store.claim([WAIT], FOREVER, 9, RUN, 2)
        assert sorted(each.payload for each in claimed) == sorted(job(n).payload for n in range(3))
        assert store.write([], [replace(each, lane=DONE) for each in claimed], [], 3)
        assert not task_files(home)
        [risk], [kept] = reopen(home).risks(), home.glob("damaged/*")
        assert "000001.json" in risk.problem
        assert kept.read_bytes() == damaged
        kept.unlink()
        assert not store.risks()

    @pytest.mark.parametrize("harm", [flip_a_bit, os.unlink])
    @pytest.mark.parametrize("table", ["keys", "order", "payloads", "lanes"])
    def test_a_damaged_page_is_rebuilt(self, store, home, table, harm, small_pages):
        stored = add_to_pages(store, *map(job, range(20))) + add(store, job(20))
        harm(page := min(home.glob(f"pages/{table}-*")))
        assert_sound(home, stored)
        assert page.name in store.risks()[0].problem
        assert everything(store) == stored

    def test_history_whose_args_are_lost_is_dropped_and_listed(self, store, home):
        add_to_pages(store, job(1), job(2, DONE))
        flip_a_bit(next(home.glob("pages/payloads-*")))
        assert_sound(home, [job(1)])
        assert job(2).key in next(home.glob("damaged/lost-*")).read_text()
        assert len(store.risks()) == 2

    @HARM
    def test_a_damaged_journal_loses_no_waiting_job(self, store, home, harm):
        stored = add_to_pages(store, job(0, DONE), job(1)) + add(store, job(2)) + add(store, job(3))
        harm(home / "journal")
        assert [replace(each, rev=1) for each in everything(reopen(home))] == stored
        assert "journal" in store.risks()[0].problem

    def test_writes_after_a_damaged_line_are_kept(self, store, home):
        add(store, job(1), job(2))
        add(store, Record("option:a", "option", 0, '"harmed"'))
        assert store.write([], [job(1, DONE)], [job(2)], 1)
        flip_a_bit(home / "journal", b"harmed")
        assert_sound(home, [job(1, DONE)])


class TestLock:
    def test_waiting_ends_in_an_error_for_every_thread(self, store, home, monkeypatch):
        add(store, job(1))
        errors = []

        def wait():
            with pytest.raises(StoreError, match="stayed locked") as caught:
                store.lanes("")
            errors.append(caught.value)

        with monkeypatch.context() as patch, FileLock(home / "lock"):
            patch.setattr(lock, "PATIENCE", 0.1)
            threads = [threading.Thread(target=wait) for _ in range(3)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        assert len(errors) == 3
        assert everything(store) == [job(1)]

    def test_a_child_forked_mid_write_does_not_keep_a_dead_parents_lock(self, store, home):
        add(store, job(1))
        leave, tell_to_leave = os.pipe()

        def die_holding_the_lock():
            writing = threading.Event()
            os.fsync = lambda _, sync=os.fsync, pid=os.getpid(): (  # noqa: B008
                (writing.set(), time.sleep(100)) if os.getpid() == pid else sync(_)
            )
            threading.Thread(target=add, args=(store, job(2))).start()
            writing.wait()
            if os.fork():
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                add(store, job(3))
                os.read(leave, 1)
            finally:
                os._exit(0)

        try:
            assert exit_code(die_holding_the_lock) == -signal.SIGKILL
            wait_for(lambda: store.get([job(3).key]))
        finally:
            os.write(tell_to_leave, b"x")
            os.close(tell_to_leave)
            os.close(leave)

    def test_busy_processes_and_threads_starve_nobody(self, store):
        add(store, job(0))

        def hog():
            def spin():
                while True:
                    store.get([job(0).key] * 20_000)

            threading.Thread(target=spin, daemon=True).start()
            add(store, job(os.getpid() + 100))
            spin()

        hogs = [start(hog) for _ in range(2)]
        try:
            wait_for(lambda: store.count([WAIT], 9) == 3)
            for number in range(1, 6):
                time.sleep(0.02)  # so that a hog has the lock again
                add(store, job(number))
        finally:
            for child in hogs:
                child.kill()
                child.join()
        assert store.count([WAIT], 99) == 8

    def test_greenlets_run_while_one_waits(self, store, home):
        pytest.importorskip("gevent")
        add(store, job(1))
        script = f"""
from gevent import monkey; monkey.patch_all()
import filelock, gevent
from pseudocron.stores import open_store
store = open_store("file://{home.parent}", "site")
with filelock.FileLock("{home}/lock"):
    waiters = [gevent.spawn(store.count, [{WAIT!r}], 9) for _ in range(3)]
    gevent.sleep(0.05)
print([waiter.get() for waiter in waiters])
"""
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1, 1, 1]\n"


class TestGrowth:
    def test_a_new_process_reads_a_few_pages_however_large_the_store(self, tmp_path, monkeypatch):
        reads, peaks, read_file = [], [], disk.read_file
        monkeypatch.setattr(disk, "read_file", lambda path: (reads.append(path), read_file(path))[1])
        counts = []
        for size in 2048, 16384:
            home = tmp_path / f"s{size}"
            add_to_pages(reopen(home), *(replace(job(n), key=f"k{n:06}") for n in range(size)))
            reads.clear()
            tracemalloc.start()
            store = reopen(home)
            assert store.lanes("live|") == {WAIT: 0}
            assert store.count([WAIT], 10**9) == size
            assert len(store.scan([WAIT], 10, newest=True) + store.claim([WAIT], FOREVER, 10, RUN, 2)) == 20
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            counts.append(len(reads))
        assert counts[0] == counts[1] < 10
        assert peaks[1] - peaks[0] < 10 * (16384 - 2048)  # only the list of pages grows

    def test_room_is_given_back(self, store, home, small_pages, monkeypatch):
        monkeypatch.setattr(folder, "JOURNAL_BYTES", 0)
        add(store, *map(job, range(100)))
        while found := store.scan([WAIT], 7):
            assert store.write([], [], found, 2)
        assert not [*home.glob("pages/*"), *home.glob("tasks/*")]
        assert (home / "journal").stat().st_size < 500


def test_on_macos_a_sync_reaches_the_drive(tmp_path, opened, monkeypatch):
    store, commands = opened(f"file://{tmp_path}", "site"), []
    assert store.write([Record("a", "lane", 1, "{}")], [], [], 1)
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "darwin")
        patch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
        patch.setattr("fcntl.fcntl", lambda _, command: commands.append(command))
        assert store.write([Record("b", "lane", 1, "{}")], [], [], 1)
    assert commands == [51]
