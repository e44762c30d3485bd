"""How each setting is checked. A reader takes the value itself or its text, and never quotes a URL."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import tzinfo
from functools import partial
from os import PathLike, fsencode
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

from pseudocron.model.checks import check_int, check_name, nearest, to_span, to_zone, zone_name
from pseudocron.model.errors import InvalidInput
from pseudocron.model.record import SECOND
from pseudocron.settings.fields import Trigger
from pseudocron.settings.file import read_schedules

_NOT_IN_LOCALE = "holds a character that is not in the locale's encoding. Use UTF-8, and set PYTHONUTF8=1."
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def _text(value: object, what: str, limit: int = 191) -> str:
    if isinstance(value, str) and re.search("[\udc80-\udcff]", value):  # how Python keeps undecoded bytes
        raise InvalidInput(f"{what} {_NOT_IN_LOCALE}")
    return check_name(value, what, limit).strip()


def _file_name(name: str, what: str) -> str:
    try:
        fsencode(name)
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} {_NOT_IN_LOCALE}") from None
    return name


def _store(value: object, what: str) -> object:
    if isinstance(value, str):
        url = _text(value, what, 10_000)
        return _file_name(url, what) if url.startswith(("sqlite", "file")) else url
    from sqlalchemy import Engine  # slow to import, and a site on Redis or files has no use for it

    if not isinstance(value, Engine):
        raise InvalidInput(
            f"{what} must be a URL as a str, or a SQLAlchemy Engine, not {type(value).__name__}."
        )
    return value


def _url(scheme: str, value: object, what: str) -> str:
    url = _text(value, what, 10_000)
    with suppress(ValueError):  # its message can quote a part of the password
        parts = urlsplit(url)
        spaced = scheme == "http" and re.search(r"\s", url)
        if parts.scheme in (scheme, f"{scheme}s") and parts.hostname and parts.port != 0 and not spaced:
            return url
    raise InvalidInput(
        f"{what} must be a URL of the form {scheme}://host[:port] or {scheme}s://host[:port], "
        "with special characters percent-encoded."
    )


def _amqp_name(value: object, what: str) -> str:
    name = _text(value, what, 255)
    if len(name.encode()) > 255:
        raise InvalidInput(f"{what} is too long: the limit is 255 bytes.")
    return name


def _namespace(value: object, what: str) -> str:
    name = _text(value, what, 40)
    if not re.fullmatch(r"[a-z0-9_-]+", name):
        raise InvalidInput(f"{what} may hold only lower-case letters, digits, _ and -.")
    return name


def _trigger(value: object, what: str) -> str:
    choices = get_args(Trigger)
    name = value.strip().lower() if isinstance(value, str) else ""
    if name not in choices:
        raise InvalidInput(f"{what} must be one of {', '.join(choices)}.{nearest(name, choices)}")
    return name


def _switch(value: object, what: str) -> bool:
    word = str(value).strip().lower()
    if word not in _SWITCHES:
        raise InvalidInput(f"{what} must be true or false.")
    return _SWITCHES[word]


def _number(kind: type, value: object, what: str, expected: str) -> object:
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return kind(value)
    raise InvalidInput(f"{what} must be {expected}.")


def _count(low: int, high: int, value: object, what: str) -> int:
    return check_int(_number(int, value, what, "a whole number"), what, low, high)


def _seconds(value: object, what: str, zero: bool = False) -> float:
    number = _number(float, value, what, "a number of seconds, such as 30 or 2.5")
    return to_span(number, what, zero=zero) / SECOND


def _queues(value: object, what: str) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [name for name in value.split(",") if name.strip()]
    if not isinstance(value, (list, tuple, set, frozenset)) or not value:
        raise InvalidInput(f"{what} must name at least one queue, in a list or with commas between them.")
    return tuple(dict.fromkeys(_text(name, f"{what}: a queue's name") for name in value))


def _timezone(value: object, what: str) -> str:
    return zone_name(to_zone(zone_name(value) if isinstance(value, tzinfo) else value, what))


def _function(value: object, what: str) -> object:
    if not callable(value):
        raise InvalidInput(f"{what} must be a function, not {type(value).__name__}.")
    return value


def _path(value: object, what: str) -> Path:
    return Path(
        value if isinstance(value, PathLike) else _file_name(_text(value, what, 4096), what)
    ).absolute()


READERS: dict[str, Callable[[Any, str], Any]] = {
    "store": _store,
    "broker": partial(_url, "amqp"),
    "broker_exchange": _amqp_name,
    "broker_queue": _amqp_name,
    "broker_routing_key": _amqp_name,
    "test_store": _store,
    "test_broker": partial(_url, "amqp"),
    "namespace": _namespace,
    "trigger": _trigger,
    "loopback_url": partial(_url, "http"),
    "timer": _switch,
    "threads": partial(_count, 1, 1000),
    "runners": partial(_count, 1, 1000),
    "async_jobs": partial(_count, 1, 100_000),
    "processes": partial(_count, 0, 1000),
    "app": partial(_text, limit=4096),
    "queues": _queues,
    "lock_ttl": _seconds,
    "inline_budget": _seconds,
    "timezone": _timezone,
    "base_url": partial(_url, "http"),
    "produce_only": _switch,
    "history_age": partial(_seconds, zero=True),
    "history_count": partial(_count, 0, 1_000_000_000),
    "dashboard_auth": _function,
    "sentry_checkins": _switch,
    "config_file": _path,
    "clock": _function,
    "schedules": read_schedules,
}
