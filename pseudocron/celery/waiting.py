"""Waiting for results, by waiting for their jobs.

That lets a job start although the request that queued it goes on, and gives it a thread if a job is waiting.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from math import inf
from time import monotonic, sleep
from typing import Any

from celery import exceptions, states
from celery.result import ResultSet

from pseudocron.celery.records import Entry, key_of
from pseudocron.context import current_runtime
from pseudocron.frameworks import django
from pseudocron.jobs.job import Job
from pseudocron.model.errors import JobNotFound
from pseudocron.model.record import Record

_LONGEST_PAUSE = 0.25  # seconds


def _job(entry: Entry) -> Job:
    return Job(current_runtime(), Record(entry.job, "", 0, ""))


def let_start(entry: Entry) -> None:
    if entry.delayed and not entry.state:
        with suppress(JobNotFound):
            _job(entry).refresh()


def until_ready(
    backend: Any,
    ids: Iterable[str],
    earlier_ids: Iterable[str],
    timeout: float | None = None,
    interval: float | None = None,
    on_message: Callable[[dict[str, Any]], None] | None = None,
    on_interval: Callable[[], None] | None = None,
    no_ack: bool = True,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each id and its result once that is ready. The earlier tasks must run before these are sent."""
    backend._ensure_not_eager()
    pending, earlier = {key_of("task", one): one for one in ids}, [key_of("task", one) for one in earlier_ids]
    began, told, seen = monotonic(), dict[str, str](), set[str]()
    deadline, call_at = began + (inf if timeout is None else timeout), began + (interval or 0)
    while True:
        entries: dict[str, Entry] = backend.read([*earlier, *pending])
        # This call raises the error of an earlier task, and reads each of them by itself to find one.
        has_failed = any(entries[key].state in states.PROPAGATE_STATES for key in earlier)
        if on_interval and (has_failed or monotonic() >= call_at):
            on_interval()
            call_at = monotonic() + (interval or 0)
        for key, entry in entries.items():
            if entry.job not in seen:
                seen.add(entry.job)
                let_start(entry)
            if key in pending and on_message and entry.text != told.get(key, ""):
                told[key] = entry.text
                on_message(backend.meta_of(entry))
            if key in pending and entry.state in states.READY_STATES:
                yield pending.pop(key), backend.meta_of(entry)
        if not pending:
            return
        unknown = {key for key, entry in entries.items() if not (entry.job or entry.state)}
        if not unknown.isdisjoint(backend.sent_in_transaction) and django.in_transaction():
            raise exceptions.TimeoutError(
                "The task was sent inside atomic(), and runs only after the commit. Wait after the block"
            )
        if (now := monotonic()) >= deadline:
            raise exceptions.TimeoutError("The operation timed out.")
        earlier = [key for key in earlier if entries[key].state not in states.READY_STATES]
        unready = [one for one in entries.values() if one.job and one.state not in states.READY_STATES]
        left = min(deadline - now, _LONGEST_PAUSE)
        if not _wait_for_any(unready, left):
            sleep(min(0.002 + (now - began) / 10, left))


def _wait_for_any(entries: list[Entry], seconds: float) -> bool:
    """Wait for the latest of these jobs that has yet to end. False if there is none."""
    for job in map(_job, reversed(entries)):
        with suppress(JobNotFound):
            if not job.refresh().finished_at:
                with suppress(TimeoutError):
                    job.wait(seconds)
                return True
    return False


def ancestors(results: list[Any]) -> list[str]:
    """The ids of the tasks that lead to these results."""
    found: dict[int, Any] = {}  # by identity, since a group may have the id of a task
    nodes = [getattr(result, "parent", None) for result in results]
    for node in nodes:
        if node is not None and id(node) not in found:
            found[id(node)] = node
            nodes += [getattr(node, "parent", None), *(node.results if isinstance(node, ResultSet) else ())]
    return [node.id for node in found.values() if not isinstance(node, ResultSet)]
