"""Random lives of jobs must go as a small model says.

For a longer search: LIFECYCLE_SEED=7 LIFECYCLE_EXAMPLES=1000 pytest tests/lifecycle -k sqlite --timeout 0
LIFECYCLE_SHRINK=1 cuts a failing example down to its shortest form, which takes minutes.
"""

import logging
import os
import tempfile
from itertools import permutations

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from pseudocron.jobs import pruning
from pseudocron.schedules import schedule
from tests.lifecycle.machine import Lifecycle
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


RARE_STEPS = [
    ("enqueue_beside_a_retried_dependant", TASKS[0]),
    ("prune_behind_needed_jobs",),
    ("cut_off", 5, []),
    ("cut_off", 5, [True, False]),
    *(("change_a_steps_argument", [fails], "raise", "approve") for fails in (False, True)),
    ("run_schedule_now", True, 4),
    *(
        ("revive_a_run_and_stop_its_schedule", number, ending, order)
        for number, ending in enumerate(["Fail", "NeedsReview", "Fail"])
        for order in permutations(range(3))
    ),
]


@pytest.mark.parametrize("step", RARE_STEPS, ids=str)
def test_steps_that_a_short_search_may_miss(step, tmp_path):
    rule, *args = step
    machine = Lifecycle(lambda: throwaway("sqlite", str(tmp_path)))
    try:
        machine.first_deploy({name: {} for name in [*TASKS, DECLARED, EVENT, SCHEDULED]}, declare=True)
        machine.add_or_delete_event()
        machine.change_task_schedule([60])
        if rule in ("cut_off", "change_a_steps_argument"):
            machine.enqueue(TASKS[0], "a", {}, {}, [])
        getattr(machine, rule)(*args)
        machine.agrees_with_the_model()
    finally:
        machine.teardown()
