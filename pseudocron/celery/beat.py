"""`beat_schedule` as declared schedules. Celery says when each is due, and sends its task."""

import logging
from copy import copy
from datetime import timedelta
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from celery import schedules
from celery.beat import Scheduler

from pseudocron import context
from pseudocron.celery import delivery
from pseudocron.celery.errors import NotSupported
from pseudocron.log import Log
from pseudocron.model.checks import from_datetime, to_datetime, to_span
from pseudocron.model.record import FOREVER, SECOND, digest
from pseudocron.recurrence import Recurrence, from_interval
from pseudocron.site.registry import Declaration, registry

PREFIX = "beat:"

_DATABASE_APP = "django_celery_beat"
_ROWS = "pseudocron.celery.django_beat"
_KNOWN_SCHEDULERS = ("celery.beat:", "celery.beat.", f"{_DATABASE_APP}.", "django")
_KNOWN_RULES = (schedules.schedule.is_due, schedules.crontab.is_due, schedules.solar.is_due)
_LONGEST_NAME = 150
_MINUTE = 60 * SECOND


def watch_rows() -> None:
    """Hear of edits to django-celery-beat's rows. Django may not have loaded that model yet, or ever."""
    if find_spec(_DATABASE_APP):
        import_module("django.db.models.signals").post_save.connect(_after_save)


def _after_save(sender: Any, **_: object) -> None:
    if sender._meta.label == f"{_DATABASE_APP}.PeriodicTasks":  # any edit saves its one row
        runtime, rows = context.current_runtime(), import_module(_ROWS)
        runtime.log.guard("look at an edited periodic task", partial(rows.look, runtime, "edit", 0))


class Beat:
    def __init__(self, app: Any, log: Log) -> None:
        self._app, self._log = app, log
        self._entries: dict[str, Any] | None = None
        self._declared: set[str] = set()

    def update(self) -> None:
        if self._entries == (entries := self._app.conf.beat_schedule or {}):
            return
        is_first, self._entries = self._entries is None, dict(entries)
        if is_first and not str(name := self._app.conf.beat_scheduler).startswith(_KNOWN_SCHEDULERS):
            words = "The beat_scheduler %r is not used. Only beat_schedule and django-celery-beat's rows run"
            self._log(logging.ERROR, words, name)
        for hook in self._declared:
            registry.set(hook, [])
        self._declared = set()
        if (apps := context.django_apps()) and apps.is_installed(_DATABASE_APP):
            import_module(_ROWS).register(self._app)
            return
        scheduler = Scheduler(self._app, lazy=True)
        scheduler.install_default_entries(entries)
        for name, fields in {**scheduler.data, **entries}.items():
            try:
                self._declare(scheduler, scheduler.Entry(**{**dict(fields), "name": name, "app": self._app}))
            except Exception as error:
                self._log(logging.ERROR, "The entry %r of beat_schedule never runs", name, error=error)

    def _declare(self, scheduler: Any, entry: Any) -> None:
        name, conf = str(entry.name), self._app.conf
        # `add_periodic_task` names an entry after its whole call.
        hook = PREFIX + (name if len(name) <= _LONGEST_NAME else f"{entry.task[:100]}:{digest(name)}")
        options = {"queue": conf.task_default_queue}
        if conf.beat_cron_starting_deadline and isinstance(entry.schedule, schedules.crontab):
            options["expires"] = conf.beat_cron_starting_deadline
        declare(hook, _recurrence(entry.schedule), partial(_send, scheduler, entry), options)
        self._declared.add(hook)


def declare(hook: str, recurrence: Recurrence, handler: Any, options: dict[str, Any]) -> None:
    registry.set(hook, [])
    registry.add(hook, handler, options=options)
    registry.schedules[hook] = Declaration(recurrence, None)
    registry.version += 1


def _send(scheduler: Any, entry: Any) -> None:
    with delivery.all_with_outcome(scheduler.app):
        scheduler.apply_async(entry, advance=False)


def _recurrence(schedule: Any) -> Recurrence:
    if type(schedule).is_due not in _KNOWN_RULES:
        raise NotSupported(
            f"{type(schedule).__name__} has its own is_due, so its times cannot be known ahead"
        )
    if type(schedule) is schedules.schedule and not schedule.relative:
        return from_interval(to_span(schedule.run_every, "Its interval", zero=False))
    words = f"{schedule!r} ({schedule.tz})"
    if getattr(schedule, "relative", False):
        words += ", relative"
    # The sun's times are found by iteration, so the same event can seem to come again a moment later.
    tolerance = _MINUTE if isinstance(schedule, schedules.solar) else 0
    return Recurrence(digest(words), words, partial(_tick_after, schedule), tolerance=tolerance)


def _tick_after(schedule: Any, after: int, _anchor: int) -> int:
    """Ask a copy whose clock stands at `after` how long it would wait, had it last run then."""
    stopped = copy(schedule)
    stopped.app, stopped.tz = schedule.app, schedule.tz
    # In the hour that is repeated when the clocks go back, the answer can lie in the past.
    for moment in range(after, after + 180 * _MINUTE, _MINUTE):
        now = to_datetime(moment).astimezone(schedule.tz)
        stopped.nowfun = partial(lambda now: now, now)
        if (wait := stopped.remaining_estimate(now)) > timedelta(0):
            return from_datetime(to_datetime(moment) + wait)
    return FOREVER
