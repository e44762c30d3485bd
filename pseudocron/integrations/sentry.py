"""Failures, check-ins and spans for Sentry. Imported only once the app has imported sentry-sdk."""

import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any

import sentry_sdk
from sentry_sdk.crons import capture_checkin

from pseudocron.attempt.chain import Link
from pseudocron.attempt.claim import Claim, RunningAttempt
from pseudocron.integrations.tracing import Headers, Report
from pseudocron.jobs.job import Job
from pseudocron.log import job_logger
from pseudocron.model.errors import is_failure
from pseudocron.model.job import JobData
from pseudocron.model.record import SECOND, digest
from pseudocron.schedules.declared import DeclaredSchedules
from pseudocron.site import signals
from pseudocron.site.registry import registry

if TYPE_CHECKING:
    from sentry_sdk.types import Event, Hint, MonitorConfig

_MINUTE = 60 * SECOND
_LONGEST_RUNTIME = 10_080 * _MINUTE  # Sentry refuses more, and with none it allows 30 minutes
_SLUG_LIMIT = 50

META_KEY = "sentry"

_sdk: Any = sentry_sdk

is_on = sentry_sdk.is_initialized


def links(schedules: DeclaredSchedules) -> list[Link]:
    return [_Watching(schedules)] if sentry_sdk.is_initialized() else []


@dataclass
class _Watching:
    """The link of the chain that puts a `_Watch` around each attempt."""

    schedules: DeclaredSchedules

    def __call__(self, attempt: RunningAttempt) -> AbstractContextManager[object]:
        return _Watch(attempt.claim, self.schedules)


@signals.job_failed.connect
def on_failed(_cron: object, job: Job, error: BaseException | None) -> None:
    """A job that expired, or kept killing its process, raised nothing for `_Watch` to see."""

    def report() -> None:
        scope = _scope(job.data, {"job_id": job.id, "hook": job.hook, "attempt": job.attempts})
        scope.fingerprint = ["pseudocron", job.hook, job.data.error]
        sentry_sdk.capture_message(f"The job {job.name} failed: {job.error}", "error")

    if error is None and sentry_sdk.is_initialized():
        Context().run(report)


def _scope(data: JobData, fields: dict[str, Any]) -> sentry_sdk.Scope:
    scope = sentry_sdk.get_isolation_scope()
    scope.set_tags({"job_id": fields["job_id"], "hook": data.hook, "queue": data.queue})
    scope.set_context("job", {**fields, "name": data.name, "queue": data.queue})
    return scope


class _Watch:
    """Tags one attempt's events, reports its failure, and checks in to its schedule's monitor.

    This is a class because `contextmanager` sets `__traceback__` on the error, which a frozen one refuses.
    """

    def __init__(self, claim: Claim, schedules: DeclaredSchedules) -> None:
        self._claim, self._schedules = claim, schedules
        self._reported: BaseException | None = None
        self._check_in: dict[str, Any] = {}
        self._began = time.monotonic()

    def __enter__(self) -> None:
        claim = self._claim
        # An attempt has a fresh Context, so this scope is new, and it lasts until the failure is logged.
        _scope(claim.data, claim.log_fields).add_event_processor(self._process)
        if claim.data.schedule and self._schedules.site.settings.sentry_checkins:
            self._check_in = _monitor(claim, self._schedules)
        if self._check_in:
            self._check_in["check_in_id"] = capture_checkin(status="in_progress", **self._check_in)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and is_failure(error, self._claim.data.retries):
            self._reported = error
            sentry_sdk.capture_exception(error)
        if self._check_in:
            status = "ok" if self._reported is None else "error"
            capture_checkin(status=status, duration=time.monotonic() - self._began, **self._check_in)

    def _process(self, event: "Event", hint: "Hint") -> "Event | None":
        record = hint.get("log_record")
        if (
            record
            and record.name == job_logger.name
            and record.exc_info
            and record.exc_info[1] is self._reported
        ):
            return None  # the logging integration's copy
        event.setdefault("transaction", self._claim.data.name)
        # Local variables would give the args away.
        for part in event.get("exception"), event.get("threads"):
            for value in (part or {}).get("values", ()):
                for frame in (value.get("stacktrace") or {}).get("frames", ()):
                    frame.pop("vars", None)
        return event


def _monitor(claim: Claim, schedules: DeclaredSchedules) -> dict[str, Any]:
    """What names and describes the schedule's monitor. Empty if it is not to check in."""
    definition = schedules.definitions.get(claim.data.schedule)
    if definition is None:
        return {}
    interval, cron = definition.recurrence.interval, definition.recurrence.cron
    config: MonitorConfig | None = None  # stays None for a recurrence that Sentry cannot express
    if interval and interval < _MINUTE:
        return {}
    if interval:
        config = {"schedule": {"type": "interval", "value": ceil(interval / _MINUTE), "unit": "minute"}}
    elif cron:
        config = {"schedule": {"type": "crontab", "value": cron[0]}, "timezone": cron[1]}
    if config:
        timeout = registry.policy(claim.data.hook).timeout or _LONGEST_RUNTIME
        config["max_runtime"] = ceil(min(timeout, _LONGEST_RUNTIME) / _MINUTE)
    return {"monitor_slug": _slug(claim.data.schedule), "monitor_config": config}


def _slug(name: str) -> str:
    """A name that had to be changed gets a digest, so that no two schedules share a monitor."""
    slug = re.sub("[^a-z0-9_]+", "-", name.lower()).strip("-_")
    if slug == name and len(slug) <= _SLUG_LIMIT and not slug.isdigit():
        return slug
    return f"{slug[: _SLUG_LIMIT - 7] or 'schedule'}-{digest(name)[:6]}"


# The rest is what tracing.py asks of each library, with `META_KEY` and `is_on`. The spans have the names
# that Sentry's view of queues reads.


def headers() -> Headers:
    found = {"sentry-trace": sentry_sdk.get_traceparent(), "baggage": sentry_sdk.get_baggage()}
    return {name: value for name, value in found.items() if value}


def _streaming_api() -> Any:
    """Version 3 streams spans, and version 2 does if told to, through another API. None for transactions."""
    options = sentry_sdk.get_client().options
    lifecycle = options.get("trace_lifecycle") or (options.get("_experiments") or {}).get("trace_lifecycle")
    if sentry_sdk.VERSION.startswith("2.") and lifecycle != "stream":
        return None
    return sys.modules.get("sentry_sdk.traces")


@contextmanager
def sending(data: JobData, payloads: list[str]) -> Iterator[Report]:
    api, op = _streaming_api(), "queue.publish"
    if (api or _sdk).get_current_span() is None:  # a span of its own would be a trace with nothing else in it
        yield Report()
        return
    if api:
        span = api.start_span(name=data.name, attributes={"sentry.op": op})
    else:
        span = _sdk.start_span(op=op, name=data.name)
    facts = {"messaging.message.body.size": sum(len(payload.encode()) for payload in payloads)}
    if len(payloads) != 1:
        facts["messaging.batch.message_count"] = len(payloads)
    with _entered(span, api is not None, data, facts) as report:
        yield report


@contextmanager
def processing(attempt: RunningAttempt, headers: Headers) -> Iterator[Report]:
    claim, data = attempt.claim, attempt.claim.data
    api, op = _streaming_api(), "queue.process"
    if api:
        api.continue_trace(headers)
        attributes = {"sentry.op": op, "sentry.segment.name.source": "task"}
        span = api.start_span(name=data.name, attributes=attributes, parent_span=None)
    else:
        span = _sdk.start_transaction(_sdk.continue_trace(headers, op=op, name=data.name, source="task"))
    waited = max(attempt.started - max(claim.record.at, data.created), 0)  # since it was due, not delayed
    facts = {
        "messaging.message.id": claim.id,
        "messaging.message.body.size": len(claim.args.encode()),
        "messaging.message.retry.count": data.attempts,
        "messaging.message.receive.latency": waited * 1000 / SECOND,
    }
    with _entered(span, api is not None, data, facts) as report:
        yield report


@contextmanager
def _entered(span: Any, is_streamed: bool, data: JobData, facts: Mapping[str, object]) -> Iterator[Report]:
    def on_failure(_error: BaseException) -> None:
        if is_streamed:
            span.status = "error"
        else:
            span.set_status("internal_error")

    record = span.set_attribute if is_streamed else span.set_data
    record("messaging.system", "pseudocron")
    record("messaging.destination.name", data.name)
    for name, value in facts.items():
        record(name, value)
    if not is_streamed:
        span.set_status("ok")
    with span:
        yield Report(on_failure, record)
