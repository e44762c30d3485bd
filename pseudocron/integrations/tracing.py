"""Continuing, in a job, the trace of the request that queued it. The trace's headers travel in its meta.

A library's part is imported only once the app has imported that library.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from pseudocron.args.values import decode, encode
from pseudocron.attempt.chain import Link
from pseudocron.attempt.claim import RunningAttempt
from pseudocron.jobs.job import Job
from pseudocron.model.errors import is_failure
from pseudocron.model.job import JobData

Headers = dict[str, str]

# Each part has `META_KEY`, `is_on()`, `headers()`, and the context managers `sending` and `processing`.
_PARTS = {
    "opentelemetry.trace": "pseudocron.integrations.otel",
    "sentry_sdk": "pseudocron.integrations.sentry",
}
_MAX_HEADERS = 2000  # characters, since a visitor can send any baggage

_part = cache(import_module)


class Report(NamedTuple):
    """How to tell an open span what is known only later."""

    on_failure: Callable[[BaseException], None] = lambda _error: None
    set_attribute: Callable[[str, str], None] = lambda _name, _value: None


def links() -> list[Link]:
    return [_Processing(part) for part in _parts_in_use()]


def sending_spans(data: JobData, payloads: list[str]) -> "list[_Sending]":
    """What wraps an enqueue of jobs with these args. Entering one adds its headers to `data`."""
    if "opentelemetry.trace" not in sys.modules and "sentry_sdk" not in sys.modules:
        return []
    return [_Sending(part, data, payloads) for part in _parts_in_use()]


def _parts_in_use() -> list[Any]:
    """Those that the app has set up. An import is not enough, since Redis's client imports OpenTelemetry."""
    return [_part(name) for library, name in _PARTS.items() if library in sys.modules and _part(name).is_on()]


@dataclass
class _Processing:
    part: Any

    def __call__(self, attempt: RunningAttempt) -> AbstractContextManager[object]:
        claim = attempt.claim
        stored = decode(claim.data.meta or "{}").get(self.part.META_KEY)
        headers = {key: str(value) for key, value in stored.items()} if isinstance(stored, dict) else {}
        return _Span(self.part.processing(attempt, headers), claim.data.retries)


class _Span:
    """Tells a span only of real failures. Left to itself, it would take any exception for one."""

    def __init__(self, span: AbstractContextManager[Report], retries: int = 0) -> None:
        self._span, self._retries = span, retries

    def __enter__(self) -> None:
        self._report = self._span.__enter__()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None and is_failure(error, self._retries):
                self._report.on_failure(error)
        finally:
            self._span.__exit__(None, None, None)


class _Sending(_Span):
    def __init__(self, part: Any, data: JobData, payloads: list[str]) -> None:
        super().__init__(part.sending(data, payloads))
        self._part, self._data = part, data

    def __enter__(self) -> None:
        super().__enter__()
        headers, kept, size = self._part.headers(), {}, 0
        for name in sorted(headers, key=lambda name: len(headers[name])):
            size += len(name) + len(headers[name])
            if size <= _MAX_HEADERS and headers[name].isascii():
                kept[name] = headers[name]
        if kept:
            self._data.meta = encode({**decode(self._data.meta or "{}"), self._part.META_KEY: kept})

    def note_stored(self, jobs: list[Job]) -> None:
        """Only now is the id known, since a unique key may have given an earlier job."""
        if len(jobs) == 1:
            self._report.set_attribute("messaging.message.id", jobs[0].id)
