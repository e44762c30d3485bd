"""A Celery message as a job's args and meta, and back.

Args are stored by name, where a person can read them and secrets are masked. The rest of the message is its
envelope, which is in the meta unless it is large. A body that is not plain JSON is stored whole.
"""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from kombu import compression, serialization
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.utils import json as kombu_json

from pseudocron.args.arguments import OPAQUE, POSITIONAL
from pseudocron.args.classes import signature_of
from pseudocron.args.values import encode
from pseudocron.model.errors import Fail, InvalidInput
from pseudocron.model.job import storable
from pseudocron.monitor.display import MASK, is_secret

META_KEY = "celery"
JSON = "application/json"
DESCRIPTIONS = "argsrepr", "kwargsrepr"
UNREADABLE = ContentDisallowed, DecodeError

_ENVELOPE = "*celery"  # the key in the args of one that is too large for the meta
_KWARGS = "*kwargs"
_RESERVED = frozenset((POSITIONAL, _ENVELOPE, OPAQUE))
_LARGEST_IN_META = 2000  # characters

# These are left out of the envelope while they have these values.
_USUAL_HEADERS = {
    **dict.fromkeys(("shadow", "eta", "expires", "group", "group_index", "parent_id", "stamped_headers")),
    "lang": "py",
    "retries": 0,
    "replaced_task_nesting": 0,
    "timelimit": [None, None],
}
_NO_CANVAS = dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))
_DERIVED = frozenset(("task", "argsrepr", "kwargsrepr", "correlation_id", "expiration", "delivery_mode"))


@dataclass(slots=True)
class Outgoing:
    """What kombu gives a transport."""

    body: str | bytes
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]


@dataclass(slots=True)
class Incoming:
    """What Celery's `Request` takes, as a message that is already decoded."""

    headers: dict[str, Any]
    properties: dict[str, Any]
    delivery_info: dict[str, Any]
    content_type: str
    payload: tuple[list[Any], dict[str, Any], dict[str, Any]]  # args, kwargs and canvas


def pack(message: Outgoing, task: Any, exchange: str, routing_key: str) -> tuple[str, dict[str, Any]]:
    """The job's encoded args, and what its meta is to hold under `META_KEY`. `task` may be None."""
    headers, properties = message.headers, message.properties
    envelope: dict[str, Any] = {
        "headers": {
            name: value
            for name, value in headers.items()
            if name not in _DERIVED and _USUAL_HEADERS.get(name, ...) != value
        },
        "properties": {
            name: value
            for name, value in properties.items()
            if value is not None and name not in _DERIVED and _fits_json(value)
        },
        "route": [exchange, routing_key],
    }
    # The caller's own description of the args is there to hide them, so it is shown in their place.
    described = {name: properties[name] for name in DESCRIPTIONS if properties.get(name) is not None}
    envelope["headers"].update(described)
    if headers.get("root_id") == headers["id"]:
        del envelope["headers"]["root_id"]
    if message.content_type == JSON and "compression" not in headers and not described:
        args, kwargs, canvas = json.loads(message.body)
        if _RESERVED.isdisjoint(kwargs):
            stored, names = _by_name(task, args, kwargs)
            used = {name: value for name, value in canvas.items() if value is not None}
            more = {name: value for name, value in (("by_position", names), ("canvas", used)) if value}
            with suppress(InvalidInput):  # for NaN, which Celery's JSON allows
                return _with_envelope(stored, envelope | more)
    body = to_text(message.body, message.content_type, message.content_encoding)
    texts = headers | described
    shown = {POSITIONAL: texts.get("argsrepr"), _KWARGS: texts.get("kwargsrepr")}
    if task and "argsrepr" not in described and any(map(is_secret, _parameters(task))):
        shown[POSITIONAL] = MASK  # in that text, positional args have no names
    return _with_envelope(
        {key: storable(str(text)) for key, text in shown.items()} | {OPAQUE: body}, envelope
    )


def _fits_json(value: object) -> bool:
    """Celery makes a property of any option that it does not know. AMQP drops those, whatever they hold."""
    if not isinstance(value, str | int):
        try:
            kombu_json.dumps(value)
        except (TypeError, ValueError):
            return False
    return True


def _by_name(task: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Also returns the names that stand for positional args. The task gets those by position again."""
    names = _parameters(task)[: len(args)] if task else ()
    if len(names) == len(args) and kwargs.keys().isdisjoint(names):
        return dict(zip(names, args, strict=True), **kwargs), names
    return {POSITIONAL: args, **kwargs}, ()


@lru_cache(maxsize=4096)
def _parameters(task: Any) -> tuple[str, ...]:
    parameters = signature_of(task.run).parameters.values()
    return tuple(one.name for one in takewhile(lambda one: one.kind == one.POSITIONAL_OR_KEYWORD, parameters))


def _with_envelope(args: dict[str, Any], envelope: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    text = kombu_json.dumps(envelope)
    envelope = json.loads(text)
    if len(text) <= _LARGEST_IN_META and "NaN" not in text and "Infinity" not in text:
        return encode(args), envelope
    return encode({**args, _ENVELOPE: envelope}), {"headers": {"id": envelope["headers"]["id"]}}


def unpack(
    name: str, job_id: str, queue: str, stored: Any, meta: dict[str, Any], *, tagged: bool
) -> Incoming:
    """A job that was queued by its name has no envelope, and its id serves as the task's.

    `tagged` says that the args or meta may hold values in kombu's tagged form, such as dates.
    A body that was stored whole is left for `open_body`.
    """
    if not isinstance(stored, dict):
        raise Fail(f"The task {name!r} takes its args as a dict of keyword arguments")
    envelope = stored.pop(_ENVELOPE, None) or meta.get(META_KEY, {})
    if tagged:
        stored, envelope = kombu_json.loads(kombu_json.dumps([stored, envelope]))
    headers = {**_USUAL_HEADERS, "task": name, "id": job_id, **envelope.get("headers", {})}
    headers.setdefault("root_id", headers["id"])
    exchange, routing_key = envelope.get("route", ("", queue))
    named = [stored.pop(name) for name in takewhile(stored.__contains__, envelope.get("by_position", ()))]
    return Incoming(
        headers,
        {"correlation_id": headers["id"], **envelope.get("properties", {})},
        {"exchange": exchange, "routing_key": routing_key},
        JSON if envelope else "",
        (stored.pop(POSITIONAL, named), stored, _NO_CANVAS | envelope.get("canvas", {})),
    )


def open_body(message: Incoming, accept: frozenset[str]) -> None:
    """If the app does not accept its type, this raises one of `UNREADABLE` and leaves it with no args."""
    args, kwargs, canvas = message.payload
    message.payload = [], {}, canvas
    if OPAQUE in kwargs:
        message.payload = from_text(kwargs[OPAQUE], accept, message.headers.get("compression"))
        message.content_type = kwargs[OPAQUE][0]
        return
    if message.content_type and JSON not in accept:
        serialization.loads("", JSON, "utf-8", accept=accept)
    message.payload = args, kwargs, canvas


def to_text(body: str | bytes, content_type: str, content_encoding: str) -> list[str]:
    return [
        content_type,
        content_encoding,
        b64encode(body.encode() if isinstance(body, str) else body).decode(),
    ]


def from_text(stored: list[str], accept: frozenset[str], compressed: str | None = None) -> Any:
    content_type, content_encoding, text = stored
    body = compression.decompress(b64decode(text), compressed) if compressed else b64decode(text)
    return serialization.loads(body, content_type, content_encoding, accept=accept)


@lru_cache(maxsize=16)
def accepted(app: Any) -> frozenset[str]:
    """The content types in the app's `accept_content`. As in a worker, it is read once."""
    return frozenset(serialization.prepare_accept_content(app.conf.accept_content))
