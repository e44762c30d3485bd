"""Random lives of jobs must go as a small model says.

For a longer search: LIFECYCLE_SEED=7 LIFECYCLE_EXAMPLES=1000 pytest tests/lifecycle -k sqlite --timeout 0
LIFECYCLE_SHRINK=1 cuts a failing example down to its shortest form, which takes minutes.
"""

import logging
import os
import tempfile
from contextlib import contextmanager
from itertools import permutations

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from pseudocron.jobs import pruning
from pseudocron.schedules import schedule
from tests.lifecycle.machine import Lifecycle
from tests.lifecycle.maps import Map
from tests.lifecycle.schedules import KEPT_FAILURES
from tests.lifecycle.world import DECLARED, EVENT, SCHEDULED, TASKS
from tests.support.stores import KINDS, throwaway


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, caplog):
    monkeypatch.setattr(schedule, "KEPT_FAILURES", KEPT_FAILURES)
    monkeypatch.setattr(pruning, "_CHUNK", 1)  # so that one needed job fills a chunk
    caplog.set_level(logging.CRITICAL, "pseudocron")


@pytest.mark.parametrize("kind", KINDS)
def test_jobs_live_as_the_model_says(kind, tmp_path):
    examples = int(os.environ.get("LIFECYCLE_EXAMPLES", 16 if kind == "sqlite" else 2))

    @seed(int(os.environ.get("LIFECYCLE_SEED", 1)))
    def machine():
        return Lifecycle(lambda: throwaway(kind, tempfile.mkdtemp(dir=tmp_path)))

    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=examples,
            stateful_step_count=40,
            phases=[Phase.generate, Phase.shrink] if os.environ.get("LIFECYCLE_SHRINK") else [Phase.generate],
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )


PAGES = Map("pages", TASKS[1], "aab", {"priority": -1}, catches=False)
RARE_STEPS = [
    ("enqueue_beside_a_retried_dependant", TASKS[0]),
    ("prune_behind_needed_jobs",),
    ("work_for_a_while", 10, [True, False], "raise"),
    ("cut_off", 5, []),
    ("cut_off", 5, [True, False]),
    *(("change_a_steps_argument", [fails], "raise", "approve") for fails in (False, True)),
    ("run_schedule_now", True, 4),
    *(("fan_out", PAGES._replace(catches=one), ["Fail", "return"], True) for one in (False, True)),
    *(("stop_a_family", PAGES, action, True) for action in ("cancel", "delete")),
    *(("wait_for_either_message", ["reply", "paid"], early) for early in (False, True)),
    *(
        ("revive_a_run_and_stop_its_schedule", number, ending, order)
        for number, ending in enumerate(["Fail", "NeedsReview", "Fail"])
        for order in permutations(range(3))
    ),
]


@contextmanager
def deployed(folder, **options):
    """A machine whose tasks all have these options."""
    machine = Lifecycle(lambda: throwaway("sqlite", str(folder)))
    try:
        tasks = dict.fromkeys(TASKS, options) | {name: {} for name in (DECLARED, EVENT, SCHEDULED)}
        machine.first_deploy(tasks, declare=not options)
        yield machine
        machine.agrees_with_the_model()
    finally:
        machine.teardown()


@pytest.mark.parametrize("step", RARE_STEPS, ids=str)
def test_steps_that_a_short_search_may_miss(step, tmp_path):
    rule, *args = step
    with deployed(tmp_path) as machine:
        machine.add_or_delete_event()
        machine.change_task_schedule([60])
        if rule in ("work_for_a_while", "cut_off", "change_a_steps_argument", "wait_for_either_message"):
            machine.enqueue(TASKS[0], "a", {}, {}, [])
        getattr(machine, rule)(*args)


@pytest.mark.parametrize("option", ["renamed", "fair_key", "limits"])
@pytest.mark.parametrize("key", [None, "account"])
def test_a_deploy_and_its_rollback_meet_jobs_that_are_held_back(option, key, tmp_path):
    limits = {"partner": {"rate": (4, 1000), "cost": "cost", "key": key}}
    with deployed(tmp_path, limits=limits, rate=(3, 50), fair_key="account") as machine:
        for ending, cost in ("Retry", 2), ("hold", 1), ("return", 3):
            machine.enqueue_behind_a_crowd(TASKS[0], {"cost": cost}, in_bulk=cost < 3, ending=ending)
            machine.deploy_one_change(TASKS[0], option, gracefully=True)


@pytest.mark.parametrize("key", [None, "account"])
def test_cheap_jobs_that_keep_coming_do_not_starve_a_costly_one(key, tmp_path):
    with deployed(tmp_path, limits={"partner": {"concurrency": 2, "cost": "cost", "key": key}}) as machine:
        for cost in 1, 1, 2:
            machine.enqueue(TASKS[0], "a", {"cost": cost}, {}, [])
            machine.add_runner(None)
        costly = machine.model.having("waiting")[0]
        for _ in range(4):
            machine.enqueue(TASKS[1], "a", {}, {}, [])
            machine.work(0, [], "return")
            machine.add_runner(None)
        assert costly.has_run


def test_a_hold_reaches_other_runners_and_tasks(tmp_path):
    with deployed(tmp_path, limits={"partner": {"concurrency": 2}}) as machine:
        for task in TASKS:
            machine.enqueue_behind_a_crowd(task, {}, in_bulk=True, ending="hold")
