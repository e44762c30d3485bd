"""Fixtures that declare a job with `@task` or with `@on`, and that drain it."""

import inspect

import pytest

from pseudocron import add_task_to_queue, add_tasks_to_queue, on, schedule_task, task, unschedule_task
from pseudocron.testing import Harness


class WithOn:
    """A handler of `@on`, behind the methods of a task, so that one test serves both."""

    def __init__(self, function, options):
        self.name, self._function, self._options = function.__name__, function, options

    def using(self, **options):
        return WithOn(self._function, self._options | options)

    def enqueue(self, *args, **kwargs):
        by_name = inspect.signature(self._function).bind(*args, **kwargs).arguments
        return add_task_to_queue(self.name, dict(by_name), **self._options)

    def enqueue_many(self, many):
        return add_tasks_to_queue(self.name, many, **self._options)

    def schedule(self, when, kwargs=None, **options):
        return schedule_task(self.name, when, kwargs, **options)

    def unschedule(self, key):
        return unschedule_task(self.name, key)


def with_on(**options):
    def declare(function):
        on(f"my_execute_task_{function.__name__}", **options)(lambda args: function(**args))
        return WithOn(function, {})

    return declare


both_ways = pytest.mark.parametrize("declare", [task, with_on], indirect=True)


@pytest.fixture
def declare(request):
    """`@task` or `@on`. Stores take turns with them, since every pair would double the time."""
    if hasattr(request, "param"):
        return request.param
    kind = getattr(request.node, "callspec", None) and request.node.callspec.params.get("address")
    return with_on if kind in ("files", "redis") else task


@pytest.fixture
def jobs(cron):
    return Harness(cron)


@pytest.fixture
def local_jobs(local_cron):
    return Harness(local_cron)
