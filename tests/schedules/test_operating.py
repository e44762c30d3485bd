"""Pausing, running now, and deploys."""

import pytest

from pseudocron import InvalidInput, PseudoCron, WrongState, add_action, recurring
from pseudocron.admin import schedules
from pseudocron.testing import Harness
from tests.support.schedules import list_schedules

HOUR, DAY = 3600, 86_400


def test_a_paused_schedule_lets_its_ticks_pass(deploy, clock, ran):
    def start():
        cron = deploy()
        recurring("hourly", name="s")(lambda: ran.append(1))
        return cron, Harness(cron)

    cron, harness = start()
    assert [schedules.set_paused(cron.runtime, "schedule:s", True) for _ in range(2)] == [True, False]
    cron, harness = start()
    assert harness.advance(HOUR) == 0
    clock.advance(2.5 * HOUR)  # with no runner about
    assert schedules.set_paused(cron.runtime, "schedule:s", False)
    assert [harness.drain(), harness.advance(0.5 * HOUR)] == [0, 1]


def test_a_paused_hook_holds_one_run_back(local_cron, ran):
    recurring("hourly", name="s")(lambda: ran.append(1))
    harness = Harness(local_cron)
    local_cron.pause("s")
    assert [harness.advance(HOUR) for _ in range(4)] == [0] * 4
    assert (len(local_cron.find_jobs()), local_cron.spawn_cron()) == (1, False)
    local_cron.resume("s")
    assert [harness.drain(), harness.advance(HOUR)] == [1, 1]


def test_run_now_does_not_move_the_schedule(local_cron, clock, ran):
    recurring("hourly", name="s")(lambda: ran.append(clock() - start))
    start, harness = clock(), Harness(local_cron)
    harness.advance(100)
    schedules.run_now(local_cron.runtime, "schedule:s")
    with pytest.raises(WrongState, match="already waiting or running"):
        schedules.run_now(local_cron.runtime, "schedule:s")
    with pytest.raises(InvalidInput, match="no schedule 'other'"):
        schedules.run_now(local_cron.runtime, "schedule:other")
    harness.drain()
    harness.advance(HOUR - 100)
    assert ran == [100, HOUR]


def test_only_an_orphan_can_be_forgotten_and_its_waiting_run_goes_with_it(deploy):
    cron = deploy()
    recurring("hourly", name="s")(lambda: None)
    schedules.run_now(cron.runtime, "schedule:s")
    with pytest.raises(WrongState, match="still declared"):
        schedules.delete(cron.runtime, "schedule:s")
    cron = deploy()
    with pytest.raises(WrongState, match="not declared"):
        schedules.run_now(cron.runtime, "schedule:s")
    schedules.delete(cron.runtime, "schedule:s")
    assert list_schedules(cron) == []
    assert [job.state for job in cron.find_jobs()] == ["cancelled"]


@pytest.fixture
def version(sqlite_address, clock, tmp_path, ran):
    """Start one more instance on the same store, with its own definition of one schedule."""
    add_action("h", ran.append)

    def start(label, when, hook="h"):
        path = tmp_path / f"{label}.toml"
        path.write_text(f'[[schedules]]\nname = "s"\nhook = "{hook}"\nwhen = "{when}"\nargs = ["{label}"]')
        local_cron = PseudoCron(clock=clock, config_file=path, **sqlite_address.settings)
        local_cron.run_due()
        return local_cron

    return start


def test_old_and_new_code_share_each_tick(version, clock, ran):
    both = [version("old", "0 * * * *"), version("new", "*/30 * * * *")]
    for _ in range(4):
        clock.advance(1800)
        assert sum(cron.run_due() for cron in both) == 1
    assert ran == ["new", "old", "new", "old"]


def test_old_code_that_starts_last_does_not_silence_the_new(version, clock, ran):
    new = version("new", "hourly")
    clock.advance(10)
    version("old", "@yearly").close()
    assert [Harness(new).advance(HOUR) for _ in range(3)] == [1, 1, 1]


def test_a_lengthened_interval_holds_once_the_old_code_is_gone(version, clock, ran):
    old, new = version("old", "every_minute"), version("new", "daily")
    clock.advance(60)
    assert (new.run_due(), old.run_due()) == (0, 1)
    old.close()
    assert [Harness(new).advance(span) for span in (HOUR, DAY - HOUR - 1, 1, HOUR)] == [0, 0, 1, 0]
    assert ran == ["old", "new"]


def test_a_run_that_nothing_handles_does_not_block_the_corrected_schedule(version, ran, caplog):
    assert Harness(version("typo", "hourly", hook="hh")).advance(HOUR) == 0
    assert "fires 'hh', which nothing in this process handles" in caplog.text
    fixed = version("fixed", "hourly")
    assert Harness(fixed).advance(HOUR) == 1
    assert not fixed.find_jobs(state="waiting")
