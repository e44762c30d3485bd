"""Registering an app's tasks and schedules, once something is to run or list them.

`install` comes before the app's settings and tasks, and under Django even before its apps are loaded.
"""

import logging
import sys
import threading
from functools import partial
from typing import Any

from celery import signals
from celery.fixups.django import DjangoFixup
from celery.utils.time import rate

from pseudocron import context
from pseudocron.celery import chords
from pseudocron.celery.beat import Beat, watch_rows
from pseudocron.celery.publishing import ABORT_TASK, LIMITED
from pseudocron.celery.worker import TaskRunner, report_abort
from pseudocron.jobs.options import hook_of
from pseudocron.log import Log
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import TASK_PREFIX
from pseudocron.site.registry import registry

# These belong to the life of a worker or of beat, and a web process must not act as one.
_NEVER_SENT = (
    *("celeryd_init", "celeryd_after_setup", "worker_init", "worker_ready", "worker_shutting_down"),
    *("worker_shutdown", "worker_process_shutdown", "heartbeat_sent", "beat_init", "task_unknown"),
    *("task_rejected", "setup_logging", "after_setup_logger", "after_setup_task_logger"),
)
# An app may rely on these for more than speed.
_UNUSED_SETTINGS = "worker_concurrency", "worker_max_tasks_per_child", "worker_max_memory_per_child"
_RATE_WINDOWS = 10  # a second has at most this many, since each costs a write


class Discovery:
    """A source of the registry. It is asked at each look for work, so it is quick while nothing is new."""

    def __init__(self, app: Any) -> None:
        self._app, self._log = app, Log(None)
        self._fixups = [one for one in app._fixups if isinstance(one, DjangoFixup)]
        for fixup in self._fixups:
            # That receiver sets Django up again, which would reset the logging of a process that is serving.
            signals.import_modules.disconnect(fixup.on_import_modules, sender=app)
        if self._fixups or "django.conf" in sys.modules:
            watch_rows()
        self._lock = threading.RLock()
        self._beat: Beat | None = None
        self._tasks: dict[str, Any] = {}

    def __call__(self, hook: str) -> None:
        if self._beat is None:
            if self._fixups and not getattr(context.django_apps(), "ready", False):
                return
            # Outside the lock, since a module may send a task while another thread waits to import it.
            self._import_tasks()
        tasks = self._app.tasks
        with self._lock:
            if self._beat is None:
                self._beat = Beat(self._app, self._log)
                self._begin()
            if self._tasks != tasks:
                known, self._tasks = self._tasks, dict(tasks)
                for name, task in self._tasks.items():
                    if known.get(name) is not task:
                        self._register(name, task)
            name = hook.removeprefix(TASK_PREFIX)
            if name.endswith(LIMITED) and (task := self._tasks.get(name.removesuffix(LIMITED))):
                self._register(name, task)
            self._beat.update()

    def _import_tasks(self) -> None:
        try:
            self._app.loader.init_worker()
        except (Exception, SystemExit) as error:
            self._log(logging.ERROR, "Cannot import the Celery app's tasks, so their jobs wait", error=error)

    def _begin(self) -> None:
        for name, handler, attempts in (chords.JOIN_TASK, chords.join, 20), (ABORT_TASK, report_abort, 1):
            registry.set(hook_of(name), [])
            registry.add(hook_of(name), partial(handler, self._app), options={"max_attempts": attempts})
        for name in _NEVER_SENT:
            if any(map(_is_the_apps, getattr(signals, name)._live_receivers(None))):
                words = (
                    "Celery's signal %s has a receiver, and is never sent. Do that work at the app's start"
                )
                self._log(logging.WARNING, words, name)
        for name in filter(self._app.conf.get, _UNUSED_SETTINGS):
            words = "Celery's setting %s has no effect. Tasks run in pseudocron's `threads`"
            self._log(logging.WARNING, words, name)

    def _register(self, name: str, task: Any) -> None:
        try:
            hook = hook_of(name)
            if not all(isinstance(one.function, TaskRunner) for one in registry.callbacks(hook)):
                raise InvalidInput("Another task has that name")
            options = self._options(task) | ({"isolate": True} if name.endswith(LIMITED) else {})
            registry.set(hook, [])
            registry.add(hook, TaskRunner(self._app, task), options=options)
        except (ValueError, KeyError) as error:  # the second is for a rate's unknown unit
            self._log(logging.ERROR, "Cannot run the Celery task %r", name, error=error)

    def _options(self, task: Any) -> dict[str, object]:
        conf = self._app.conf
        # Celery's own retries spend no attempt, and nothing else is retried. So attempts are for crashes.
        attempts: object = 1
        if task.acks_late or (task.retry_on_worker_lost and task.max_retries is None):
            attempts = "forever"
        elif task.retry_on_worker_lost and task.max_retries:
            attempts = task.max_retries + 1
        options = {"max_attempts": attempts, "retry_on": (), "backoff": 0, "timeout": task.time_limit or None}
        options["queue"] = conf.task_default_queue
        if task.time_limit or task.soft_time_limit:
            options["isolate"] = True
        if not conf.worker_disable_rate_limits and (per_second := rate(task.rate_limit)):
            starts = max(int(per_second / _RATE_WINDOWS), 1)  # Celery spaces starts evenly
            options["rate"] = starts, starts / per_second
        return options


def _is_the_apps(receiver: Any) -> bool:
    return not getattr(receiver, "__module__", "").startswith(("celery.", "sentry_sdk."))
