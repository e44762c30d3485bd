import logging
from functools import partial

import pytest
from celery import Celery, _state

from pseudocron.celery import install
from pseudocron.site.registry import registry
from pseudocron.testing import Harness


@pytest.fixture
def app(monkeypatch):
    """An installed Celery app. Its tasks are its own, and it is nobody's default after the test."""
    monkeypatch.setattr(registry, "sources", {})
    monkeypatch.setattr(_state, "default_app", None)
    monkeypatch.setattr(_state._tls, "current_app", None)
    app = Celery("shop", backend="redis://127.0.0.1:1", fixups=[])
    app.task = partial(app.task, shared=False)
    app.gen_task_name = lambda name, module: name
    install(app)
    return app


@pytest.fixture
def define(app):
    """Makes a task of a lambda, which Celery takes only under another name."""

    def define(name, function, **options):
        function.__name__ = name
        return app.task(function, **options)

    return define


@pytest.fixture
def jobs(local_cron):
    return Harness(local_cron)


@pytest.fixture
def add(app):
    @app.task
    def add(a, b):
        return a + b

    return add


@pytest.fixture
def total(app, ran):
    @app.task
    def total(numbers):
        ran.append(numbers)
        return sum(numbers)

    return total


@pytest.fixture
def alarm(app, ran):
    @app.task
    def alarm(request, error, traceback):
        ran.append(type(error).__name__)

    return alarm


@pytest.fixture
def connect():
    """Connects a receiver to one of Celery's signals until the test ends."""
    connected = []

    def connect(signal, receiver):
        signal.connect(receiver, weak=False)
        connected.append((signal, receiver))

    yield connect
    for signal, receiver in connected:
        signal.disconnect(receiver)


@pytest.fixture
def said(caplog):
    """What pseudocron has logged as a warning or worse."""

    def said():
        ours = (one for one in caplog.records if one.name.startswith("pseudocron"))
        return "\n".join(logging.Formatter().format(one) for one in ours if one.levelno >= logging.WARNING)

    return said
