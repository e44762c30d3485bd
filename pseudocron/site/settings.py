"""The settings: their defaults, how each is checked, and the four places that they come from."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import partial
from os import PathLike, fsencode
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict, get_args
from urllib.parse import unquote, urlsplit

from pseudocron.model.checks import Span, check_int, check_name, nearest, to_span, to_zone, zone_name
from pseudocron.model.errors import InvalidInput, SettingsError
from pseudocron.model.record import SECOND
from pseudocron.site.settings_file import ScheduleEntry, read_file, read_schedules

if TYPE_CHECKING:
    from sqlalchemy import Engine

Trigger: TypeAlias = Literal["auto", "loopback", "thread", "inline", "off"]

_NOT_IN_LOCALE = "holds a character that is not in the locale's encoding. Use UTF-8, and set PYTHONUTF8=1."
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)

log = logging.getLogger("pseudocron")

_PREFIX = "PSEUDOCRON_"
_FILE_NAME = "pseudocron.toml"
_HOMES = {
    "schedules": f"[[schedules]] tables in {_FILE_NAME}",
    "clock": "a keyword argument",
    "dashboard_auth": "a keyword argument, Flask's config or Django's PSEUDOCRON",
    "config_file": "a keyword argument, Flask's config or the environment",
}

_IN_MEMORY = re.compile(
    r"""sqlite(\+\w+)?://
    ( (/ (file:)? (:memory:)? )? (\?.*)?          # no file
    | .* [?&] (mode=memory|vfs=memdb) (&.*)?     # a name that is not a file's
    )""",
    re.VERBOSE,
)


class _Source(NamedTuple):
    name: str
    spell: Callable[[str], str]  # a setting's name as it is written here
    barred: tuple[str, ...]  # settings that cannot come from here
    strict: bool = True


def _prefixed(name: str) -> str:
    return _PREFIX + name.upper()


_KEYWORDS = _Source("the keyword arguments", str, ("schedules",))

_CONFIG = _Source("Flask's config", _prefixed, ("schedules", "clock"))

_DJANGO = _Source("Django's PSEUDOCRON", str, ("schedules",))

# Platforms set variables of their own: Kubernetes makes PSEUDOCRON_PORT for a service of that name.
_ENVIRONMENT = _Source("the environment", _prefixed, ("schedules", "clock", "dashboard_auth"), strict=False)


class SettingsKeywords(TypedDict, total=False):
    """What `PseudoCron` takes. None leaves a setting to the app's config, the environment or the file."""

    store: "str | Engine | None"
    """Where jobs are kept: a URL, or a SQLAlchemy engine. By default, SQLite in the instance folder."""
    broker: str | None
    """The `amqp://` URL of a RabbitMQ server, for `publish_task`."""
    broker_exchange: str | None
    """The RabbitMQ exchange to publish to. By default, the namespace."""
    broker_queue: str | None
    """The RabbitMQ queue to consume from. By default, the namespace."""
    broker_routing_key: str | None
    """The key that binds `broker_queue` to the exchange. By default, that queue's name."""
    test_store: "str | Engine | None"
    """The store under test. By default, a temporary one."""
    test_broker: str | None
    """The broker under test. By default, none."""
    test_eager: bool | None
    """Whether, under test, a job that is due runs when it is queued. False by default."""
    email_backend: str | None
    """The backend that sends what `pseudocron.django.EmailBackend` queues. By default, Django's SMTP one."""
    namespace: str | None
    """Keeps sites apart that share a store. Up to 40 of `a-z0-9_-`; "pseudocron" by default."""
    trigger: Trigger | None
    """How a visit starts jobs. "auto" by default. With "off", only a worker or a ping does."""
    loopback_url: str | None
    """Where the site reaches itself. By default, the socket that it listens on."""
    timer: bool | None
    """Whether jobs start on time when nobody visits. True by default."""
    threads: int | None
    """How many jobs a runner runs at once. 4 by default."""
    runners: int | None
    """How many web processes may run jobs at the same time. 1 by default."""
    async_jobs: int | None
    """How many async jobs share one event loop. Under ASGI 100, or with an ORM, what its pool can spare."""
    processes: int | None
    """How many job processes a machine may have for tasks with `isolate=True`. 2 by default."""
    queues: str | Sequence[str] | set[str] | frozenset[str] | None
    """The only queues whose jobs this process runs. By default, all."""
    lock_ttl: Span | None
    """How long a runner's lease lasts, and so how soon a dead runner's jobs run again. 30 s by default."""
    inline_budget: Span | None
    """For how long a request starts jobs, on a host without threads. 20 s by default."""
    timezone: str | tzinfo | None
    """The zone of crontab strings that name none. UTC by default."""
    base_url: str | None
    """The site's public address, for links and for `url_for` in jobs."""
    produce_only: bool | None
    """Whether another program runs the jobs, so that a task with no handler here is no mistake."""
    history_age: Span | None
    """How long done and cancelled jobs are kept. 7 days by default."""
    history_count: int | None
    """How many done and cancelled jobs are kept at most. 100,000 by default."""
    dashboard_auth: Callable[[], object] | None
    """Called for each dashboard request, to say whether the visitor may come in."""
    sentry_checkins: bool | None
    """Whether the runs of schedules check in to Sentry's monitors."""
    config_file: str | PathLike[str] | None
    """The settings file, in place of pseudocron.toml."""
    clock: Callable[[], float] | None
    """Gives Unix seconds in place of the store's clock, for tests."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked settings, with spans in seconds. URLs may hold passwords, so `repr` leaves them out."""

    store: "str | Engine | None" = field(default=None, repr=False)
    broker: str | None = field(default=None, repr=False)
    broker_exchange: str | None = None
    broker_queue: str | None = None
    broker_routing_key: str | None = None
    test_store: "str | Engine | None" = field(default=None, repr=False)
    test_broker: str | None = field(default=None, repr=False)
    test_eager: bool = False
    email_backend: str = "django.core.mail.backends.smtp.EmailBackend"
    namespace: str = "pseudocron"
    trigger: Trigger = "auto"
    loopback_url: str | None = field(default=None, repr=False)
    timer: bool = True
    threads: int = 4
    runners: int = 1
    async_jobs: int | None = None
    processes: int = 2
    app: str | None = None
    queues: tuple[str, ...] | None = None
    lock_ttl: float = 30.0
    inline_budget: float = 20.0
    timezone: str = "UTC"
    base_url: str | None = field(default=None, repr=False)
    produce_only: bool = False
    history_age: float = 7 * 86_400.0
    history_count: int = 100_000
    dashboard_auth: Callable[[], object] | None = field(default=None, repr=False)
    sentry_checkins: bool = False
    config_file: Path | None = None  # the file that was read, whether it was named or found
    clock: Callable[[], float] | None = field(default=None, repr=False)
    schedules: tuple[ScheduleEntry, ...] = ()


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
    "test_eager": _switch,
    "email_backend": _text,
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
    "schedules": lambda tables, what: read_schedules(tables, what, READERS),
}


def load_settings(
    keywords: Mapping[str, object], config: Mapping[str, object], folders: Sequence[Path]
) -> Settings:
    """Keywords win over `config`, that over the environment, and that over the first file in `folders`."""
    chosen = _add_environment_and_file(
        _read_source(_with_prefix(config), _CONFIG) | _read_source(keywords, _KEYWORDS), folders
    )
    # Tests use a store or broker that was given as a keyword. One from another source is likely to be
    # production's, which a test would inherit without anyone choosing so.
    for name in "store", "broker":
        if keywords.get(name) is not None:
            chosen.setdefault(f"test_{name}", chosen[name])
    return Settings(**chosen)


def load_django_settings(keywords: Mapping[str, object], config: object, folders: Sequence[Path]) -> Settings:
    """`config` is the PSEUDOCRON setting. Keywords are in wsgi.py, so tests do not inherit even those."""
    if not isinstance(config, Mapping) or not all(isinstance(key, str) for key in config):
        raise SettingsError('The setting PSEUDOCRON must be a dict, such as {"threads": 8}.')
    return Settings(
        **_add_environment_and_file(
            _read_source(config, _DJANGO) | _read_source(keywords, _KEYWORDS), folders
        )
    )


def _add_environment_and_file(given: dict[str, Any], folders: Sequence[Path]) -> dict[str, Any]:
    environment = {key: value for key, value in _with_prefix(os.environ).items() if str(value).strip()}
    chosen = _read_source(environment, _ENVIRONMENT) | given
    candidates = (folder.absolute() / _FILE_NAME for folder in folders)
    path = chosen.get("config_file") or next(filter(os.path.lexists, candidates), None)
    if path:
        source = _Source(str(path), str, ("clock", "dashboard_auth", "config_file"))
        chosen = _read_source(read_file(path), source) | chosen | {"config_file": path}
    return chosen


def _with_prefix(values: Mapping[str, object]) -> dict[str, object]:
    return {key: values[key] for key in values if isinstance(key, str) and key.startswith(_PREFIX)}


def _read_source(values: Mapping[str, object], source: _Source) -> dict[str, Any]:
    names = {source.spell(name): name for name in READERS}
    found = {}
    for key, value in values.items():
        what = f"The setting {key!r} in {source.name}"
        if key not in names:
            message = f"{what} is unknown.{nearest(key.lower() if source is _DJANGO else key, names)}"
            if isinstance(value, dict) and value.keys() & READERS.keys():
                message += " Settings go at the top level, under no heading."
            if source.strict:
                raise SettingsError(message)
            log.warning("%s It is ignored.", message)
        elif value is not None:
            name = names[key]
            if name in source.barred:
                raise SettingsError(f"{what} can only come from {_HOMES[name]}.")
            try:
                found[name] = READERS[name](value, what)
            except InvalidInput as error:
                raise SettingsError(str(error)) from None
    return found


def under_testing(settings: Settings) -> Settings:
    """An in-memory database cannot be a store, so the temporary store stands in for it."""
    store = settings.test_store
    return replace(settings, store=None if store and in_memory(store) else store, broker=settings.test_broker)


def in_memory(database: "str | Engine") -> bool:
    """Whether this is SQLite with no file. Reads the URL as text, since SQLAlchemy is slow to import."""
    url = database if isinstance(database, str) else unquote(str(database.url))
    return bool(_IN_MEMORY.fullmatch(url))
