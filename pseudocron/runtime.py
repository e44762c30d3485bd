"""Where the parts are put together: a site with its framework, and what it runs in each process."""

import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from wsgiref.types import WSGIApplication

from pseudocron import context
from pseudocron.attempt.chain import Link
from pseudocron.attempt.claim import RunningAttempt
from pseudocron.frameworks import django
from pseudocron.frameworks.quart import QuartContext
from pseudocron.integrations import tracing
from pseudocron.isolation.launcher import Launcher
from pseudocron.jobs.job import Job
from pseudocron.jobs.requests import Releaser
from pseudocron.model.job import JobData
from pseudocron.model.record import Record
from pseudocron.runner.reporting import Reporter
from pseudocron.runner.rescuer import Rescuer
from pseudocron.runner.services import Services
from pseudocron.schedules.declared import DeclaredSchedules
from pseudocron.site.settings import Settings
from pseudocron.util.per_process import PerProcess
from pseudocron.web.interfaces import is_quart
from pseudocron.web.middleware import ServedSite
from pseudocron.web.trigger import Trigger

if TYPE_CHECKING:
    from flask import Flask

    from pseudocron.integrations.rabbitmq.consumer import Consumer
    from pseudocron.integrations.rabbitmq.publisher import Publisher


@cache
def _sqlalchemy() -> Any:
    return import_module("pseudocron.frameworks.sqlalchemy")


class Process:
    """What a site runs in one process. Threads do not survive a fork, so a child builds its own.

    Building it does no I/O and starts no thread.
    """

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.schedules = DeclaredSchedules(runtime)
        self.reporter = Reporter(runtime)
        rescuer = Rescuer(runtime, self.reporter)
        self.launcher = Launcher(runtime, self.schedules, rescuer)
        self.releaser = Releaser(runtime, lambda: not self.trigger.frozen)
        self.services = Services(
            runtime, self.schedules, self.reporter, rescuer, self.releaser, self.launcher, runtime.links
        )
        self.trigger = Trigger(self.services, self._on_timer_start)
        self._consumer: Consumer | None = None

    @cached_property
    def dashboard(self) -> WSGIApplication:
        return cast(WSGIApplication, import_module("pseudocron.dashboard.app").create_app(self._runtime))

    @cached_property
    def publisher(self) -> "Publisher":
        from pseudocron.integrations.rabbitmq.publisher import Publisher

        return Publisher(self._runtime)

    def start_consumer(self, queues: Collection[str] | None = None) -> None:
        """Move RabbitMQ's messages to the store, at the pace at which this process runs `queues`."""
        runtime, settings = self._runtime, self._runtime.settings
        if settings.broker and not settings.produce_only and not runtime.closed and not self._consumer:
            from pseudocron.integrations.rabbitmq.consumer import Consumer

            self._consumer = Consumer(runtime)
            self._consumer.start(queues or settings.queues)

    def _on_timer_start(self) -> None:
        self._runtime.links(False)  # connects Sentry, since a timer too can fail a dead runner's jobs
        self.start_consumer()

    def close(self) -> None:
        self.releaser.close()
        if self._consumer:
            self._consumer.close()
        if "publisher" in vars(self):
            self.publisher.close()
        self.trigger.close()
        self.services.close()


class Runtime(ServedSite):
    """A Flask app, any other WSGI app, or a script."""

    def __init__(self, owner: object, settings: Settings, app: "Flask | None") -> None:
        super().__init__(owner, settings, app)
        self.test_eager = settings.test_eager  # each enqueue reads it, and `self.settings` costs more
        self._process = PerProcess(partial(Process, self))
        self._flask_context: Callable[..., AbstractContextManager[object]] | None = None
        if app:
            from pseudocron.frameworks.flask import FlaskContext

            self._flask_context = partial(FlaskContext, app, settings.base_url, self.log)

    @property
    def process(self) -> Process:
        return self._process.get()

    @property
    def services(self) -> Services:
        return self.process.services

    @property
    def schedules(self) -> DeclaredSchedules:
        return self.process.schedules

    @property
    def trigger(self) -> Trigger:
        return self.process.trigger

    @property
    def dashboard(self) -> WSGIApplication:
        return self.process.dashboard

    def links(self, on_loop: bool) -> list[Link]:
        """What wraps each attempt, outermost first. `job_started` and `around_job` follow these."""
        if "sqlalchemy.orm" in sys.modules:
            _sqlalchemy()  # it must hear of a job's first transaction
        links = tracing.links()  # outermost, so that what the others report belongs to the span
        if "sentry_sdk" in sys.modules:
            links += import_module("pseudocron.integrations.sentry").links(self.schedules)
        if on_loop and self.uses_django and not self.testing:  # a test's jobs share the test's connection
            return [*links, django.async_job_context]
        return [*links, self._flask_context or self._in_job_context]

    @property
    def uses_django(self) -> bool:
        return "django.db" in sys.modules and not self._flask_context

    def _in_job_context(self, _attempt: RunningAttempt) -> AbstractContextManager[object]:
        return self.job_context()

    def job_context(self) -> AbstractContextManager[object]:
        if self._flask_context:
            return self._flask_context()
        return django.JobContext(self.log) if self.uses_django else nullcontext()

    def open_transaction(self) -> str:
        if self.store.locked_by_caller():
            return "an open transaction that holds the write lock of the SQLite file that the store is in"
        if "django.db" in sys.modules and django.in_transaction():
            return "an atomic() block open"
        if "sqlalchemy.orm" in sys.modules and _sqlalchemy().has_uncommitted_writes():
            return "a session with uncommitted writes"
        return ""

    def insert_in_transaction(
        self, data: JobData, drafts: list[Record], parents: list[str]
    ) -> list[Job] | None:
        """Store new jobs in the framework's open transaction. None if there is none."""
        return None

    def callers_context(self) -> dict[str, str] | None:
        """What the framework has active for the caller, and a job that it queues is to have too."""
        return None

    def after_commit(self, call: Callable[[], None]) -> None:
        """Make the call once the framework's open transaction has committed, or now if there is none."""
        call()

    def announce_cancelled(self, jobs: list[Record]) -> None:
        self.process.reporter.signals.announce_cancelled(jobs)

    def release_awaited(self, job: Record) -> None:
        self.process.releaser.release_awaited(job)

    def drop_store(self) -> None:
        super().drop_store()
        if process := self._process.peek():
            process.services.forget_store()
            process.trigger.forget_store()

    def close(self) -> None:
        self.closed = True
        if process := self._process.peek():
            process.close()
        self._process.reset()
        self._signer.reset()
        if self.store_in_use:
            self.store.close()


class AsgiRuntime(Runtime):
    """An ASGI app, which has no Flask app to take its test mode and its context from."""

    def __init__(self, owner: object, settings: Settings, asgi_app: Any) -> None:
        self.asgi_app = asgi_app
        self.quart = asgi_app if is_quart(asgi_app) else None
        self.said_testing: bool | None = None  # what `cron.testing` was set to
        super().__init__(owner, settings, None)
        self.testable = True
        if self.quart:
            self.instance = Path(self.quart.instance_path)

    @property
    def testing(self) -> bool:
        """Most ASGI frameworks have no flag for it, and a test must not reach the real store by default."""
        if self.said_testing is not None:
            return self.said_testing
        return context.under_pytest or bool(self.quart and self.quart.testing)

    @property
    def uses_django(self) -> bool:
        return not self.quart and super().uses_django

    def job_context(self) -> AbstractContextManager[object]:
        return QuartContext(self, self.quart) if self.quart else super().job_context()


def runtime_of(app: object) -> AsgiRuntime | None:
    ours = (runtime for runtime in context.live_runtimes() if isinstance(runtime, AsgiRuntime))
    return next((runtime for runtime in ours if runtime.asgi_app is app), None)
