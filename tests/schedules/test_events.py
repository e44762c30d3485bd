"""Events as they run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from flask import Flask

from pseudocron import PseudoCron, WrongState, add_action, current_job, on, schedule_event
from pseudocron.admin import schedules
from pseudocron.testing import Harness
from tests.support.waiting import wait_for


def test_a_late_event_keeps_its_phase_and_merges_missed_ticks(local_cron, clock, ran):
    add_action("h", lambda *args: ran.append((args, current_job().due_at.timestamp())))
    start = clock()
    local_cron.schedule_event(start + 3600, "hourly", "h", ["a", 2])
    for hour in (1, 2, 14 * 24):
        clock.set(start + hour * 3600 + 40)
        assert (local_cron.run_due(), local_cron.run_due()) == (1, 0)
        assert local_cron.next_scheduled("h", ["a", 2]) == start + (hour + 1) * 3600
    assert ran == [(("a", 2), start + hour * 3600) for hour in (1, 2, 3)]
    clock.set(start + 3600)
    assert local_cron.run_due() == 0


def test_an_event_cancelled_while_others_drain_does_not_run(cron, address, clock, ran):
    @on("h")
    def handle(number):
        ran.append(number)
        if number == 30:  # by now the runner claims in batches, and holds the next ones
            assert all(cron.clear_scheduled_hook("h", [later]) for later in range(31, 40))

    for number in range(45):
        cron.schedule_single_event(clock() - 100 + number, "h", [number])
    one_thread = PseudoCron(clock=clock, threads=1, **address.settings)
    assert one_thread.run_due() == 36
    assert ran == [*range(31), *range(40, 45)]
    assert not cron.find_jobs(state=["waiting", "running", "failed"])


def test_a_handler_can_unschedule_itself(local_cron, clock):
    add_action("h", lambda: local_cron.clear_scheduled_hook("h"))
    local_cron.schedule_event(clock(), "hourly", "h")
    assert local_cron.run_due() == 1
    assert local_cron.find_jobs(name="h", state="done")[0].result == 1
    assert Harness(local_cron).advance(7200) == 0


def test_a_single_event_can_schedule_its_successor_within_ten_minutes(cron, clock, ran):
    add_action("h", lambda: ran.append(cron.schedule_single_event(clock() + 60, "h")))
    cron.schedule_single_event(clock(), "h")
    assert [Harness(cron).advance(span) for span in (0, 59, 1, 60)] == [1, 0, 1, 1]
    assert ran == [True] * 3


def test_a_handler_that_reschedules_itself_leaves_one_event(local_cron, clock):
    add_action("h", lambda: local_cron.reschedule_event(current_job().due_at, "hourly", "h"))
    start = clock()
    local_cron.schedule_event(start - 40, "hourly", "h")
    assert [Harness(local_cron).advance(3600) for _ in range(3)] == [1, 1, 1]
    assert local_cron.next_scheduled("h") == start - 40 + 4 * 3600
    assert local_cron.clear_scheduled_hook("h") == 1


def test_a_slow_recurring_event_neither_overlaps_nor_piles_up(local_cron, clock, ran, working):
    release = threading.Event()
    add_action("h", lambda: ran.append(clock()) or release.wait(30))
    start = clock()
    local_cron.schedule_event(start, "every_minute", "h")
    with working(local_cron):
        wait_for(lambda: ran)
        for minute in (1, 2, 3):
            clock.advance(60)
            local_cron.runtime.notifier.notify()
            wait_for(lambda due=start + 60 * minute + 60: local_cron.next_scheduled("h") == due)
        release.set()
        wait_for(lambda: local_cron.find_jobs(state="done"))
    assert ran == [start]
    assert local_cron.run_due() == 0
    assert Harness(local_cron).advance(60) == 1


def test_a_failing_event_is_retried_until_its_next_tick(local_cron, clock, ran):
    add_action("h", lambda: ran.append(current_job().attempt) or 1 / 0, backoff=1500)
    local_cron.schedule_event(clock(), "hourly", "h")
    for span in (0, 1500, 1500, 600, 1500):
        Harness(local_cron).advance(span)
    assert ran == [1, 2, 3, 1, 2]
    assert len(local_cron.find_jobs(state="failed")) == 1


def test_an_event_waits_for_a_paused_or_missing_handler_and_then_runs_once(local_cron, clock, ran, caplog):
    harness = Harness(local_cron)
    local_cron.schedule_event(clock(), "hourly", "h")
    assert "Nothing in this process handles 'h'" in caplog.text
    assert (harness.advance(7200), local_cron.spawn_cron()) == (0, False)
    add_action("h", lambda: ran.append(1))
    local_cron.pause("h")
    assert (harness.advance(7200), local_cron.spawn_cron()) == (0, False)
    local_cron.resume("h")
    assert (harness.drain(), ran) == (1, [1])


def test_expires_counts_from_an_events_latest_tick(local_cron, clock, ran):
    add_action("h", lambda: ran.append(1), expires=300)
    local_cron.schedule_event(clock(), "hourly", "h")
    assert [Harness(local_cron).advance(span) for span in (301, 10 * 3600 - 2)] == [0, 1]


def test_run_now_leaves_a_recurring_event_in_place_and_uses_up_a_single_one(local_cron, clock, ran):
    add_action("h", lambda kind: ran.append((kind, current_job().queue)), queue="slow")
    local_cron.schedule_event(clock() + 60, "hourly", "h", ["recurring"])
    local_cron.schedule_single_event(clock() + 90, "h", ["single"])
    refs = [item.ref for item in schedules.list_schedules(local_cron.runtime).items]
    for ref in refs:
        schedules.run_now(local_cron.runtime, ref)
        with pytest.raises(WrongState):
            schedules.run_now(local_cron.runtime, ref)
    Harness(local_cron).drain()
    assert ran == [("recurring", "slow"), ("single", "slow")]
    assert local_cron.next_scheduled("h", ["recurring"]) == clock() + 60
    assert local_cron.next_scheduled("h", ["single"]) is None


def test_the_duplicate_check_holds_in_a_long_list_under_a_race(cron, clock):
    add_action("h", print)
    times = [clock() + 1000 * number for number in range(1, 16)]
    with ThreadPoolExecutor(4) as pool:
        racing = [at + shift for at in times for shift in range(4)]
        assert sum(pool.map(lambda at: cron.schedule_single_event(at, "h"), racing)) == len(times)
    assert cron.clear_scheduled_hook("h") == len(times)


def test_a_long_list_does_not_make_its_records_grow(local_cron, clock):
    add_action("h", lambda: None)
    for number in range(60):
        local_cron.schedule_single_event(clock() + 1000 * number, "h")
    store = local_cron.runtime.store
    assert max(len(record.body) for record in store.scan(list(store.lanes("")), 1000)) < 1000
    clock.advance(60_000)
    assert local_cron.run_due() == 60
    assert not any(map(store.lanes, ("live|", "events|", "spilled|")))


def test_spawn_cron_starts_a_run_without_a_visit(sqlite_address, clock, ran):
    app = Flask(__name__)
    cron = PseudoCron(app, clock=clock, trigger="thread", timer=False, **sqlite_address.settings)
    add_action("h", lambda: ran.append(threading.current_thread()))
    cron.schedule_single_event(clock() + 60, "h")
    app.test_client().get("/")
    assert cron.spawn_cron() is False
    clock.advance(60)
    assert cron.spawn_cron() or wait_for(lambda: ran)  # the visit's own look may come late
    assert wait_for(lambda: ran) != [threading.current_thread()]


def test_the_wp_action_sets_up_an_event_at_the_first_request(clock, ran):
    app = Flask(__name__)
    app.testing = True
    cron = PseudoCron(app, clock=clock)
    add_action("h", lambda: None)
    add_action("wp", lambda: ran.append(schedule_event(clock(), "hourly", "h")))
    assert cron.next_scheduled("h") is None
    for _ in range(2):
        app.test_client().get("/")
    assert (ran, cron.get_schedule("h")) == ([True], "hourly")
