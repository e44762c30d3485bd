"""A task's schedules after it is renamed."""

import pytest

from pseudocron import current_job, task
from pseudocron.admin import schedules
from pseudocron.site.registry import registry


@pytest.fixture
def declare(ran):
    def digest(n):
        current_job().sleep("rest", 90 if n == "sleepy" else 0)
        ran.append(n)

    def declare(name, *aliases):
        for hook in list(registry.handlers):
            registry.set(hook, [])
        task(name=name, aliases=aliases)(digest)

    declare("old")
    return declare


def listed(cron, text=""):
    return [(one.name, one.args["n"]) for one in schedules.list_schedules(cron.runtime, text=text).items]


def test_one_is_found_replaced_and_deleted_under_the_new_name(cron, clock, declare):
    due = [cron.schedule_task("old", 60, {"n": 1}, key=key) for key in "ab"]
    declare("new", "old")
    assert listed(cron, "new:a") == listed(cron, "A") == [("new:a", 1)]
    clock.advance(10)
    assert cron.schedule_task("new", 60, {"n": 2}, key="a") == due[0]
    assert sorted(listed(cron, "new")) == [("new:a", 2), ("new:b", 1)]
    assert cron.unschedule_task("new", key="b")
    cron.schedule_task("old", 60, {"n": 3}, key="a")
    declare("new")
    assert listed(cron) == [("new:a", 3)]


def test_a_run_that_sleeps_and_a_pause_go_with_it(local_cron, clock, declare, ran):
    local_cron.schedule_task("old", 60, {"n": "sleepy"}, key="a")
    local_cron.schedule_task("old", 60, {"n": "paused"}, key="b")
    (paused,) = schedules.list_schedules(local_cron.runtime, text="old:b").items
    schedules.set_paused(local_cron.runtime, paused.ref, True)
    clock.advance(60)
    local_cron.run_due()
    declare("new", "old")
    local_cron.schedule_task("new", 60, {"n": "sleepy"}, key="a")
    local_cron.schedule_task("new", 60, {"n": "paused"}, key="b")
    for seconds in 60, 30:
        clock.advance(seconds)
        local_cron.run_due()
    assert ran == ["sleepy"]


@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
@pytest.mark.parametrize("then", ["tick", "put", "delete"])
def test_of_two_that_other_code_stored_the_later_stays(local_cron, clock, declare, ran, first, second, then):
    for name in first, second:
        declare(name)
        local_cron.schedule_task(name, 60, {"n": name}, key="a")
        clock.advance(1)
    declare("new", "old")
    if then == "put":
        local_cron.schedule_task("new", 60, {"n": second}, key="a")
    elif then == "delete":
        assert local_cron.unschedule_task("new", key="a")
    clock.advance(60)
    local_cron.run_due()
    expected = [] if then == "delete" else [second]
    assert (ran, [n for _, n in listed(local_cron)]) == (expected, expected)
