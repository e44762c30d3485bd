"""What a deploy changes in a task's options holds from then on, for jobs that were queued before it too."""

import threading

import pytest

from pseudocron import PseudoCron, add_action
from pseudocron.site.registry import registry
from tests.support.background import draining
from tests.support.waiting import wait_for


@pytest.fixture
def deploy(sqlite_address, clock):
    def start(handler, **options):
        registry.handlers.clear()
        add_action("my_execute_task_t", handler, **options)
        return PseudoCron(clock=clock, **sqlite_address.settings)

    return start


def nothing(_):
    pass


def failing(_):
    raise OSError


@pytest.mark.parametrize(
    ("options", "runs"), [({}, 4), ({"rate": (3, 3600)}, 2), ({"rate": (1, 60)}, 1)], ids=str
)
def test_a_rate_that_was_used_up(deploy, clock, options, runs):
    cron = deploy(nothing, rate=(1, 3600))
    cron.add_tasks_to_queue("t", range(5))
    assert cron.run_due() == 1
    clock.advance(60)
    assert deploy(nothing, **options).run_due() == runs


@pytest.mark.parametrize(
    "options",
    [{}, {"concurrency": 3}, {"concurrency_key": "account", "concurrency": 3}, {"concurrency_key": "n"}],
    ids=str,
)
def test_jobs_behind_a_key_run_together_under_a_wider_limit(deploy, options):
    cron = deploy(nothing, concurrency_key="account")
    jobs = cron.add_tasks_to_queue("t", [{"account": "a", "n": n} for n in range(3)])
    together = threading.Barrier(3, timeout=10)
    deploy(lambda _: together.wait(), **options).run_due()
    assert [job.refresh().state for job in jobs] == ["done"] * 3


@pytest.mark.parametrize("key", [{}, {"concurrency_key": "account"}], ids=["task", "key"])
def test_a_limit_is_raised_while_old_code_holds_its_only_slot(deploy, key):
    entered, release = threading.Event(), threading.Event()
    old = deploy(lambda _: entered.set() or release.wait(30), concurrency=1, **key)
    first, second = [old.add_task_to_queue("t", {"account": "a"}) for _ in range(2)]
    with draining(old, release):
        wait_for(lambda: entered.is_set() and second.refresh().state == "waiting")
        deploy(nothing, concurrency=2, **key).run_due()
        assert (second.wait(10).state, first.refresh().state) == ("done", "running")


def test_fewer_attempts(deploy, clock):
    cron = deploy(failing, backoff=10)
    job = cron.add_task_to_queue("t")
    for _ in range(2):
        cron.run_due()
        clock.advance(10)
    assert deploy(nothing, max_attempts=2).run_due() == 0
    assert job.refresh().state == "failed"
    assert "max_attempts is now 2" in job.error


def test_more_attempts_and_another_backoff(deploy, clock):
    job = deploy(failing, max_attempts=1).add_task_to_queue("t")
    assert deploy(failing, max_attempts=3, backoff=0).run_due() == 3
    assert job.refresh().state == "failed"
