"""Running the rows of django-celery-beat, whose own entries say when each is due.

A job sends the rows that are due. One runs each minute and after each edit, and each queues another for
the next row that is due sooner than that.
"""

import logging
from functools import partial
from typing import Any

from celery.beat import Scheduler
from django.db import router, transaction
from django_celery_beat.models import PeriodicTask
from django_celery_beat.schedulers import ModelEntry

from pseudocron.api import queue
from pseudocron.celery import beat
from pseudocron.context import current_runtime
from pseudocron.jobs.options import hook_of
from pseudocron.model.errors import StoreError
from pseudocron.model.record import SECOND, digest
from pseudocron.recurrence import from_interval
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry
from pseudocron.wordpress.options import get_option, update_option

TASK = "pseudocron.celery.beat"

_EVERY = 60  # seconds
_STORED_ENTRIES = "pseudocron.celery.beat_schedule"  # an option, with a digest of each entry that has a row


def register(app: Any) -> None:
    options = {"queue": app.conf.task_default_queue}
    beat.declare(f"{beat.PREFIX}database", from_interval(_EVERY * SECOND), partial(_send_due, app), options)
    registry.set(hook_of(TASK), [])
    registry.add(hook_of(TASK), partial(_send_due, app), options=options)


def look(runtime: Runtime, key: str, seconds: float) -> None:
    queue.add(runtime, TASK, ["{}"], {"unique": key, "debounce": seconds})


def _send_due(app: Any, _args: object = None) -> None:
    runtime, scheduler, waits = current_runtime(), Scheduler(app, lazy=True), [float(_EVERY)]
    app.set_current()
    _store_entries(runtime, scheduler)
    for row in PeriodicTask.objects.enabled().select_related("interval", "crontab", "solar", "clocked"):
        try:
            waits.append(_send_if_due(scheduler, row))
        except StoreError:
            raise
        except Exception as error:  # one bad row must not stop the others
            words = "Cannot run the periodic task %r"
            runtime.log.seldom(f"periodic {row.name}", logging.ERROR, words, row.name, error=error)
    if min(waits) < _EVERY:
        look(runtime, "next", min(waits))


def _send_if_due(scheduler: Any, row: Any) -> float:
    """Returns the seconds until it is next due."""
    # Two jobs may have read this row, so only the one that is first to change it sends its task.
    unchanged = PeriodicTask.objects.filter(
        pk=row.pk, enabled=True, last_run_at=row.last_run_at, total_run_count=row.total_run_count
    )
    entry = ModelEntry(row, app=scheduler.app)
    is_due, wait = entry.is_due()
    if not is_due:
        return float(wait)
    following = next(entry)
    with transaction.atomic(router.db_for_write(PeriodicTask)):
        if not unchanged.update(last_run_at=row.last_run_at, total_run_count=row.total_run_count):
            return _EVERY
        scheduler.apply_async(entry, advance=False)
    return float(following.is_due().next)  # which also disables a row that was to run once


def _store_entries(runtime: Runtime, scheduler: Any) -> None:
    """Give each entry of `beat_schedule` a row, as that library's beat does when it starts.

    Web processes start far more often, so a row is written only when its entry has changed. Until then,
    an edit in the admin holds.
    """
    entries = dict(scheduler.app.conf.beat_schedule or {})
    scheduler.install_default_entries(entries)
    for name, entry in scheduler.data.items():
        entries[name] = {"task": entry.task, "schedule": entry.schedule}
    stored = get_option(runtime, _STORED_ENTRIES, {})
    wanted = {name: digest(repr(sorted(fields.items()))) for name, fields in entries.items()}
    rows = set(PeriodicTask.objects.filter(name__in=entries).values_list("name", flat=True))
    for name, fields in entries.items():
        if name not in rows or stored.get(name) != wanted[name]:
            try:
                ModelEntry.from_entry(name, app=scheduler.app, **fields)
            except Exception as error:
                words = "The entry %r of beat_schedule never runs"
                runtime.log.seldom(f"periodic {name}", logging.ERROR, words, name, error=error)
                del wanted[name]
    if wanted != stored:
        update_option(runtime, _STORED_ENTRIES, wanted)
