import dataclasses
import threading
from contextlib import contextmanager

import pytest

from pseudocron import PseudoCron
from pseudocron.runner.runner import Worker
from pseudocron.site.registry import registry


@pytest.fixture
def deploy(sqlite_address, clock):
    """Start again on the same store with no declarations, as a new process would."""
    started = []

    def start(**settings):
        while started:
            started.pop().close()
        registry.handlers.clear()
        registry.schedules.clear()
        started.append(PseudoCron(clock=clock, **sqlite_address.settings, **settings))
        return started[0]

    return start


@pytest.fixture
def working():
    """Keep a worker going in the background, with a lease that outlasts jumps of the clock."""

    @contextmanager
    def work(cron):
        cron.runtime.settings = dataclasses.replace(cron.runtime.settings, lock_ttl=86_400)
        worker = Worker(cron.runtime.services)
        thread = threading.Thread(target=worker.serve)
        thread.start()
        try:
            yield
        finally:
            worker.stop(5)
            thread.join()

    return work
