"""Keeping a project's tests away from its real store, and from each other's jobs.

Django has no public sign that tests are running, or that one starts. So this file reads one private name,
and wraps one method, the latter only in a process that runs tests without pytest.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pseudocron import context
from pseudocron.django import transactions

# Django loads the apps before it sets up for tests, and their `ready` may queue a job. So the command line
# is read too.
_MANAGERS = ("manage.py", "django-admin", "django/__main__.py")
_IS_TEST_COMMAND = sys.argv[1:2] == ["test"] and any(map(Path(sys.argv[0]).match, _MANAGERS))

_under_test = False


def under_test() -> bool:
    """Whether tests are running. It then stays true, so what runs after the last test gets no real store."""
    global _under_test
    if not _under_test and (_IS_TEST_COMMAND or context.under_pytest or _test_environment_is_set_up()):
        _under_test = True
        if not context.under_pytest:  # our plugin has a fixture for it
            _isolate_test_cases()
    return _under_test


def _test_environment_is_set_up() -> bool:
    # `mail.outbox` is public, but a site that uses the locmem mail backend has one too.
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def _isolate_test_cases() -> None:
    """Give each test a fresh store and clock, or it could pass on a job that an earlier one queued."""
    from django.test import SimpleTestCase

    run = SimpleTestCase.run

    @functools.wraps(run)
    def run_with_fresh_store(self: Any, result: Any = None) -> Any:
        with fresh_store():
            return run(self, result)

    SimpleTestCase.run = run_with_fresh_store


@contextmanager
def fresh_store() -> Iterator[None]:
    _reset()
    try:
        yield
    finally:
        _reset()


def _reset() -> None:
    transactions.forget_test_case()
    if runtime := context.django_project:
        runtime.clock = runtime.settings.clock
        if runtime.has_temporary_store:
            runtime.drop_store()
