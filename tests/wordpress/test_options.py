"""Options, transients and locks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from pseudocron import InvalidInput, LockUnavailable, PseudoCron, StoreError, add_action
from pseudocron.model import lanes
from pseudocron.site.signing import SECRET_KEY
from pseudocron.testing import Harness
from pseudocron.wordpress import options
from tests.support.waiting import wait_for


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_options(cron):
    assert (cron.get_option("a"), cron.get_option("a", 5)) == (None, 5)
    assert [cron.add_option("a", 1), cron.add_option("a", 2), cron.get_option("a")] == [True, False, 1]
    assert [cron.update_option("a", value) for value in (1, True, None)] == [False, True, True]
    assert cron.get_option("a", 5) is None
    assert cron.get_option("A") is cron.get_option("a ") is cron.get_transient("a") is None
    value = {"when": datetime(2030, 1, 1, tzinfo=UTC), "sum": Decimal("1.50"), "text": "é\0🙂" * 50_000}
    assert cron.update_option("é|🙂", value)
    assert cron.get_option("é|🙂") == value
    assert [cron.delete_option("a"), cron.delete_option("a"), cron.get_option("a", 5)] == [True, False, 5]


def test_the_queue_reads_as_an_option_and_cannot_be_written(local_cron, clock):
    local_cron.add_task_to_queue("later", {"n": 1}, delay=60)
    first = local_cron.add_task_to_queue("first")
    local_cron.add_task_to_queue("urgent", [1], priority=-1)
    local_cron.add_task_to_queue("cancelled").cancel()
    local_cron.add_task_to_queue("child", after=[first], priority=1)
    local_cron.schedule_single_event(clock(), "event")
    assert local_cron.get_option("my_task_queue") == [
        {"task_name": "urgent", "task_args": [1]},
        {"task_name": "first", "task_args": {}},
        {"task_name": "later", "task_args": {"n": 1}},
        {"task_name": "child", "task_args": {}},
    ]
    for write in (
        local_cron.add_option,
        local_cron.update_option,
        lambda name, _: local_cron.delete_option(name),
    ):
        with pytest.raises(InvalidInput, match="add_task_to_queue"):
            write("my_task_queue", [])


def test_the_signing_secret_is_out_of_reach(local_cron, sqlite_address):
    secret = local_cron.runtime.signer.load()
    for name in (SECRET_KEY, f"../{SECRET_KEY}", f":{SECRET_KEY}"):
        assert local_cron.get_option(name) is local_cron.get_transient(name) is None
        assert local_cron.add_option(name, "x")
        assert local_cron.delete_option(name)
    assert PseudoCron(**sqlite_address.settings).runtime.signer.load() == secret


def test_transients_expire_and_a_run_prunes_them(cron, clock):
    cron.set_transient("short", 0, timedelta(minutes=5))
    cron.set_transient("kept", 1, 300)
    cron.set_transient("kept", 2)
    clock.advance(299)
    assert cron.get_transient("short") == 0
    clock.advance(1)
    assert (cron.get_transient("short", "gone"), cron.delete_transient("short")) == ("gone", False)
    cron.run_due()
    assert lanes.EXPIRING not in cron.runtime.store.lanes("")
    assert (cron.get_transient("kept"), cron.delete_transient("kept")) == (2, True)


def test_transients_are_pruned_on_a_site_that_runs_nothing(local_cron, clock, monkeypatch):
    monkeypatch.setattr(options, "_TIDY_ONE_IN", 1)
    for number in range(20):
        local_cron.set_transient(f"t{number}", number, 3)
        clock.advance(1)
    assert local_cron.runtime.store.count([lanes.EXPIRING], 100) == 3


@pytest.mark.parametrize(
    ("call", "args", "cause"),
    [
        ("get_option", [""], "name must not be empty"),
        ("update_option", ["a", {1, 2}], "value is of type set"),
        ("set_transient", ["a", 1, -1], "expiration must not be negative"),
        ("acquire_lock", ["a", 0], "ttl must be positive"),
    ],
)
def test_bad_input(local_cron, call, args, cause):
    with pytest.raises(InvalidInput, match=cause):
        getattr(local_cron, call)(*args)


def test_only_its_owner_frees_a_lock(cron, clock):
    assert [cron.acquire_lock("a", 60), cron.acquire_lock("a")] == [True, False]
    assert not elsewhere(cron.release_lock, "a")
    assert [cron.release_lock("a"), cron.release_lock("a"), cron.acquire_lock("a")] == [True, False, True]
    clock.advance(60)
    assert elsewhere(cron.acquire_lock, "a")
    assert [cron.release_lock("a"), cron.acquire_lock("a")] == [False, False]


def test_a_job_cannot_free_the_lock_of_an_earlier_job_on_its_thread(local_cron):
    add_action("my_execute_task_take", lambda _: local_cron.acquire_lock("a"))
    add_action("my_execute_task_free", lambda _: local_cron.release_lock("a"))
    jobs = [local_cron.add_task_to_queue(name) for name in ("take", "free")]
    Harness(local_cron).drain()
    assert [local_cron.get_job(job.id).result for job in jobs] == [True, False]


def test_a_lock_renews_itself_until_its_block_ends(local_cron, clock):
    def expiry():
        return local_cron.runtime.store.lanes(lanes.EXPIRING)[lanes.EXPIRING] / 1e6

    with pytest.raises(ZeroDivisionError), local_cron.lock("a", 0.1875) as held:
        for _ in range(3):
            clock.advance(0.125)
            wait_for(lambda: expiry() == clock() + 0.1875)
        with pytest.raises(LockUnavailable, match="'a'"), local_cron.lock("a", wait=0):
            pass
        raise ZeroDivisionError
    assert not held.lost
    assert local_cron.acquire_lock("a")


def test_a_lock_that_ran_out_says_so_and_leaves_the_next_owner_alone(local_cron, clock, caplog):
    with local_cron.lock("a", 0.06) as held:
        wait_for(lambda: clock.advance(1) or elsewhere(local_cron.acquire_lock, "a"))
        wait_for(lambda: held.lost)
    assert not local_cron.acquire_lock("a")
    assert "ran out while it was held" in caplog.text


def test_a_lock_is_lost_when_the_store_stays_down_and_the_block_still_ends(local_cron, monkeypatch):
    def down(*_):
        raise StoreError("down")

    with local_cron.lock("a", 0.06) as held:
        monkeypatch.setattr(options, "swap", down)
        assert wait_for(lambda: held.lost)


def test_lock_waits_for_its_turn(local_cron, ran):
    def second():
        with local_cron.lock("a"):
            ran.append("second")

    thread = threading.Thread(target=second)
    with local_cron.lock("a"):
        thread.start()
        thread.join(0.05)
        ran.append("first")
    thread.join()
    assert ran == ["first", "second"]
