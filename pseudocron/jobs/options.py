"""Checking what an enqueue is given: the task's name, and the options of one job."""

import logging
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, TypedDict, get_args
from uuid import UUID

from pseudocron.args.values import encode
from pseudocron.jobs import enqueue, indexes
from pseudocron.jobs.job import Job
from pseudocron.model.checks import Span, Time, check_name, nearest, to_span, to_time
from pseudocron.model.errors import InvalidInput, UnknownHook
from pseudocron.model.job import KEY, TASK_PREFIX, JobData, RunIf
from pseudocron.model.policy import (
    Attempts,
    PolicyOptions,
    check_attempts,
    check_priority,
    check_queue,
    check_unique,
    check_unique_for,
)
from pseudocron.model.record import SECOND
from pseudocron.site.registry import registry
from pseudocron.site.site import Site

MAX_META = 8000  # bytes; every list of jobs reads it
_EXCLUSIVE = [("delay", "run_at"), ("session", "on_commit")]
_EXCLUSIVE += [("debounce", other) for other in ("delay", "run_at", "after", "unique_for")]
_SURELY_A_TIME = 1e9  # a larger number is a Unix time, since as a span it would be over 31 years


class JobOptions(TypedDict, total=False):
    """The options of one job, which win over its task's. A span is seconds or a timedelta."""

    priority: int | None
    """Lower runs first, from -1,000,000 to 1,000,000. By default the task's, or 0."""
    delay: Span | None
    """Start no sooner than this span from now. Not with `run_at`."""
    run_at: Time | None
    """Start no sooner than this time: Unix seconds or an aware datetime. By default, now."""
    queue: str | None
    """A name by which to pause jobs, or give them to certain processes. By default, the task's."""
    max_attempts: Attempts | None
    """A number, or "forever". 1 means at most once. By default the task's, or 20."""
    timeout: Span | None
    """The time limit of each attempt, as a span. By default the task's, or 1 hour."""
    expires: Span | datetime | None
    """Fail the job if it is still waiting at this time, or this span after it is due."""
    unique: str | int | UUID | None
    """While an unfinished job of this task has this key, return that job and add none."""
    after: Job | str | Iterable[Job | str] | None
    """Wait for these jobs or ids, which must exist. The job reads them as `parents`."""
    run_if: RunIf | None
    """When a job with `after` runs.

    "done" (the default): once all its parents have succeeded. "failed": once all have ended, and one failed
    or was cancelled. "ended": once all have ended, in any way.
    """
    debounce: Span | tuple[Span, Span] | None
    """With `unique`: run this span after the last enqueue, with the newest args.

    `(span, longest)` also bounds the wait from the first. Not with `delay`, `run_at`, `after` or
    `unique_for`.
    """
    meta: Mapping[str, object] | None
    """A dict of up to 8,000 bytes as JSON, read as `job.meta`."""
    tags: Collection[str] | None
    """Up to 10 strings of up to 200 characters, by which `find_jobs(tag=)` finds the job."""
    session: Any
    """A SQLAlchemy session on the store's database. The job commits or rolls back with it."""
    unique_for: Span | Literal["forever"] | None
    """Keep the `unique` key for this span after a success, or "forever". By default, the task's."""
    on_commit: Any
    """A SQLAlchemy session on any database. The job is written right after it commits."""


@lru_cache(maxsize=4096)
def hook_of(name: str) -> str:
    return TASK_PREFIX + check_name(name, "a task's name")


def apply_options(data: JobData, options: JobOptions) -> list[str]:
    """Check the options and set them on `data`. Returns the keys of the jobs to wait for."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() - JobOptions.__optional_keys__:
        if name in PolicyOptions.__optional_keys__:
            raise InvalidInput(f"{name} is an option of a task and not of one job. Give it to @task or @on")
        raise InvalidInput(f"Unknown option {name!r}.{nearest(name, JobOptions.__optional_keys__)}")
    for one, other in _EXCLUSIVE:
        if one in given and other in given:
            raise InvalidInput(f"Give {one} or {other}, not both")
    if "priority" in given:
        data.priority = check_priority(given["priority"])
    if "queue" in given:
        data.queue = check_queue(given["queue"])
    if "delay" in given:
        if (delay := to_span(given["delay"], "delay")) > _SURELY_A_TIME * SECOND:
            raise InvalidInput("delay is over 31 years, and looks like a Unix time. Give a time as run_at=")
        enqueue.set_due(data, data.created + delay)
    if "run_at" in given:
        enqueue.set_due(data, to_time(given["run_at"], "run_at"))
    if "debounce" in given:
        _debounce(data, given["debounce"])
    if "max_attempts" in given:
        data.max_attempts = check_attempts(given["max_attempts"])
    if "timeout" in given:
        data.timeout = to_span(given["timeout"], "timeout", zero=False)
    if "expires" in given:
        data.expires, data.expires_after = _expiry(given["expires"], data.due or data.created)
    if "unique" in given:
        data.unique = check_unique(given["unique"])
    if "unique_for" in given:
        if not data.unique:
            raise InvalidInput("unique_for needs a unique key")
        data.unique_for = check_unique_for(given["unique_for"])
    if data.debounced and not data.unique:
        raise InvalidInput("debounce needs a unique key, which says what is debounced")
    if "meta" in given:
        data.meta = encode_meta(given["meta"], "meta")
    if "tags" in given:
        data.tags = indexes.check_tags(given["tags"])
    if "run_if" in given:
        if given["run_if"] not in get_args(RunIf) or "after" not in given:
            raise InvalidInput('run_if must be "done", "failed" or "ended", and needs after=')
        data.run_if = given["run_if"]
    return _parents(given["after"]) if "after" in given else []


def _debounce(data: JobData, value: object) -> None:
    wait, *longest = value if isinstance(value, tuple | list) and len(value) == 2 else [value]
    data.debounced = True
    enqueue.set_due(data, data.created + to_span(wait, "debounce"))
    if longest:
        data.debounce_until = data.created + to_span(longest[0], "debounce's longest wait")
        if data.debounce_until < data.due:
            raise InvalidInput("debounce=(wait, longest) needs a longest wait that is no less than the wait")


def encode_meta(value: object, what: str) -> str:
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{what} must be a dict, not {type(value).__name__}")
    text = encode(dict(value), "meta") if value else ""
    if len(text.encode()) > MAX_META:
        raise InvalidInput(f"{what} is over {MAX_META:,} bytes as JSON. Put large values in the args")
    return text


def _expiry(value: object, due: int) -> tuple[int, int]:
    """The time, and the span if that is what was given."""
    if isinstance(value, datetime) or (isinstance(value, int | float) and value > _SURELY_A_TIME):
        return to_time(value, "expires") or 1, 0
    span = to_span(value, "expires", zero=False)
    return due + span, span


def _parents(after: object) -> list[str]:
    jobs = after if isinstance(after, Iterable) and not isinstance(after, str | bytes) else [after]
    jobs = [job for job in jobs if not (isinstance(job, Job) and _was_pruned(job))]
    ids = (job.id if isinstance(job, Job) else check_name(job, "a job id in after=") for job in jobs)
    return [KEY + job_id for job_id in dict.fromkeys(ids)]


def _was_pruned(job: Job) -> bool:
    """Under `unique_for`, an enqueue can return a done job that has since been pruned. That needs no wait."""
    return job.duplicate and job.state == "done" and not job.site.store.get([job.record.key])


def warn_unhandled(site: Site, hook: str, *, strict: bool) -> None:
    """Say that nothing here handles a hook. With `strict`, that is an error while testing or debugging."""
    if site.settings.produce_only or registry.discover(hook):
        return
    strict = strict and bool(site.testing or (site.app and site.app.debug))
    if not strict and site.log.said_lately(f"hook {hook}"):
        return
    known = [other.removeprefix(TASK_PREFIX) for other in registry.handlers]
    name = hook.removeprefix(TASK_PREFIX)
    advice = f" The handler of {name!r} must be on {hook!r}." if name in known else nearest(name, known)
    if name in registry.handlers and name.startswith(TASK_PREFIX):
        advice = f" Queue the task by its own name, {name.removeprefix(TASK_PREFIX)!r}."
    message = f"Nothing in this process handles {hook!r}.{advice}"
    if strict:
        raise UnknownHook(f"{message} If another program runs it, set produce_only=True.")
    site.log.seldom(f"hook {hook}", logging.WARNING, "%s Its jobs wait until something does.", message)
