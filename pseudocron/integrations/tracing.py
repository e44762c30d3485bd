"""Continuing, in a job, the trace of the request that queued it. The trace's headers travel in its meta.

A library's part is imported only once the app has imported that library.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from pseudocron.args.values import decode, encode
from pseudocron.attempt.chain import Link
from pseudocron.attempt.claim import RunningAttempt
from pseudocron.model.errors import is_failure
from pseudocron.model.job import JobData

Headers = dict[str, str]
OnFailure = Callable[[BaseException], None]

# Each part has `META_KEY`, `is_on()`, `headers()`, and the context managers `sending` and `processing`.
_PARTS = {
    "opentelemetry.trace": "pseudocron.integrations.otel",
    "sentry_sdk": "pseudocron.integrations.sentry",
}
_MAX_HEADERS = 2000  # characters, since a visitor can send any baggage

_part = cache(import_module)


def links() -> list[Link]:
    return [_Processing(part) for part in _parts_in_use()]


def sending_spans(data: JobData, count: int) -> list[AbstractContextManager[object]]:
    """What wraps an enqueue of so many jobs. Entering one adds its headers to `data`."""
    if "opentelemetry.trace" not in sys.modules and "sentry_sdk" not in sys.modules:
        return []
    return [_Sending(part, data, count) for part in _parts_in_use()]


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
        return _Span(self.part.processing(claim, headers), claim.data.retries)


class _Span:
    """Tells a span only of real failures. Left to itself, it would take any exception for one."""

    def __init__(self, span: AbstractContextManager[OnFailure], retries: int = 0) -> None:
        self._span, self._retries = span, retries

    def __enter__(self) -> None:
        self._on_failure = self._span.__enter__()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None and is_failure(error, self._retries):
                self._on_failure(error)
        finally:
            self._span.__exit__(None, None, None)


class _Sending(_Span):
    def __init__(self, part: Any, data: JobData, count: int) -> None:
        super().__init__(part.sending(data, count))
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
