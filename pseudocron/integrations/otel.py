"""Spans for OpenTelemetry, by its conventions for messaging. A task is a destination, and a job a message."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from pseudocron.attempt.claim import RunningAttempt
from pseudocron.integrations.tracing import Headers, Report
from pseudocron.model.job import JobData

META_KEY = "opentelemetry"

_NO_PROVIDER = trace.ProxyTracerProvider, trace.NoOpTracerProvider
_tracer = trace.get_tracer("pseudocron")


def is_on() -> bool:
    """Other libraries import the API too, so only an app that has set a provider is traced."""
    return not isinstance(trace.get_tracer_provider(), _NO_PROVIDER)


def headers() -> Headers:
    found: Headers = {}
    propagate.inject(found)
    return found


@contextmanager
def sending(data: JobData, payloads: list[str]) -> Iterator[Report]:
    attributes = _attributes("send", data)
    if len(payloads) != 1:
        attributes["messaging.batch.message_count"] = len(payloads)
    with _tracer.start_as_current_span(
        f"send {data.name}", kind=SpanKind.PRODUCER, attributes=attributes
    ) as span:
        yield Report(partial(_fail, span), span.set_attribute)


@contextmanager
def processing(attempt: RunningAttempt, headers: Headers) -> Iterator[Report]:
    data, sent = attempt.claim.data, propagate.extract(headers)
    attributes = _attributes("process", data)
    attributes["messaging.message.id"] = attempt.claim.id
    attributes["messaging.pseudocron.attempt"] = data.attempts + 1
    # The conventions ask for a link to the sender. It is the parent too, so that there is one trace.
    sender = trace.get_current_span(sent).get_span_context()
    links = [Link(sender)] if sender.is_valid else []
    token = context.attach(sent)  # with its baggage
    try:
        with _tracer.start_as_current_span(
            f"process {data.name}", kind=SpanKind.CONSUMER, attributes=attributes, links=links
        ) as span:
            yield Report(partial(_fail, span), span.set_attribute)
    finally:
        context.detach(token)


def _attributes(operation: str, data: JobData) -> dict[str, str | int]:
    return {
        "messaging.system": "pseudocron",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": data.name,
        "messaging.pseudocron.queue": data.queue,
    }


def _fail(span: Span, error: BaseException) -> None:
    kind = type(error)
    span.set_attribute("error.type", f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
    span.record_exception(error)
    span.set_status(StatusCode.ERROR)
