"""Runs an app's Celery tasks as jobs. pseudocron is its transport, result backend, worker and beat."""

from typing import Any, NoReturn

from celery import VERSION, Celery

from pseudocron.celery.backend import Backend
from pseudocron.celery.control import Control
from pseudocron.celery.discovery import Discovery
from pseudocron.celery.errors import NotSupported, command
from pseudocron.celery.transport import AMQP
from pseudocron.model.errors import InvalidInput
from pseudocron.site.registry import registry

__all__ = ["NotSupported", "install"]


def install(app: Any) -> None:
    """Have a Celery app store its tasks, results and schedules with pseudocron, which also runs them.

    Call it right after `Celery(...)`. It reads no settings and opens no store, so the app's configuration,
    its tasks and `PseudoCron(...)` may all come later. It makes this app Celery's default one.

    Raises `InvalidInput` if the app has already used its broker or backend, and `NotSupported` if it has an
    `amqp` or `control` class of its own.
    """
    if not isinstance(app, Celery):
        raise InvalidInput(f"install takes a Celery app, not {type(app).__name__}")
    if VERSION < (5, 7):  # before that, nothing tells a task's callbacks from what its function sends
        raise NotSupported(
            f"install needs Celery 5.7 or later, and {VERSION[0]}.{VERSION[1]} is installed. "
            "Run: pip install 'pseudocron[celery]'"
        )
    if app.amqp_cls is AMQP:
        return
    if (app.amqp_cls, app.control_cls) != (Celery.amqp_cls, Celery.control_cls):
        raise NotSupported("This Celery app has its own amqp or control class, which install would replace")
    if vars(app).keys() & {"amqp", "control"} or app._backend:
        raise InvalidInput(
            "This Celery app has already set up its broker or result backend, and would go on using them. "
            "Call install right after Celery(...)"
        )
    app.amqp_cls, app.control_cls, app.backend_cls = AMQP, Control, Backend
    app.Worker = app.Beat = _refuse_command
    app.set_default()  # in any other thread, a shared task would find a new app, with a broker
    registry.sources[f"celery {app.main}"] = Discovery(app)


def _refuse_command(*_: object, **__: object) -> NoReturn:
    raise NotSupported(
        "pseudocron runs this app's tasks and schedules, so it needs no Celery worker or beat. "
        f"For a process of their own, run `{command()} worker`"
    )
