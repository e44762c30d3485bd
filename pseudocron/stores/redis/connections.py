"""Connections to Redis: made from a store's URL, kept for calls, and one that listens for notifications."""

import re
import socket
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from hiredis import pack_command
from redis import RedisError, exceptions
from redis.connection import Connection, parse_url

from pseudocron.model.errors import ConnectionLost, SettingsError, StoreError
from pseudocron.stores.notifications import Notifications, start_listener
from pseudocron.util.per_process import PerProcess

TIMEOUT = 5  # seconds; ?socket_timeout= and ?socket_connect_timeout= in the URL override it

_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss"}
# A peer that vanished is noticed in 16 s, at no cost in commands. Not every system has these options.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_DEFAULTS: dict[str, Any] = {
    "socket_timeout": TIMEOUT,
    "socket_connect_timeout": TIMEOUT,
    "socket_keepalive": True,
    "socket_keepalive_options": {
        getattr(socket, name): value for name, value in _KEEPALIVE.items() if hasattr(socket, name)
    },
}
_FIXED: dict[str, Any] = {"protocol": 2, "decode_responses": True, "encoding": "utf-8"}
ARGUMENTS_PER_SECOND = 20_000  # far below what a server manages: the extra time that a huge batch gets
QUIET_SECONDS = 55  # then ping: a proxy answers keepalives for a server that vanished, and drops idle clients


class Address:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        scheme = scheme.lower()
        if scheme not in _SCHEMES:
            raise SettingsError("store must start with redis://, rediss://, valkey:// or valkeys://")
        self._options = _DEFAULTS | _parse(f"{_SCHEMES[scheme]}://{rest}") | _FIXED
        self._class: type[Connection] = self._options.pop("connection_class", Connection)
        if self._class is not Connection:
            # redis-py before 6 does not check the name by default.
            self._options.setdefault("ssl_check_hostname", self._options.get("ssl_cert_reqs") != "none")
        try:
            sample = self.connection()
        except (TypeError, ValueError, RedisError) as error:
            raise SettingsError(f"store has an option that the Redis client refuses: {error}") from None
        host = f"[{sample.host}]" if ":" in sample.host else sample.host
        self.db = sample.db
        self.location = f"{scheme}://{host}:{sample.port}/{self.db}"

    def connection(self) -> Connection:
        """A connection that is not open yet. Unlike redis-py's client, it never sends a command again."""
        return self._class(**self._options)


def _parse(url: str) -> dict[str, Any]:
    # A bare / ? or # in a password makes the rest of it read as a port or a path, so quote nothing.
    try:
        parts = urlsplit(url)
        if re.fullmatch(r"/?[0-9]*", parts.path) and "@" not in parts.query + parts.fragment:
            return dict(parse_url(url))  # type: ignore[no-untyped-call]
    except ValueError:
        pass
    raise SettingsError(
        "store is not a valid Redis URL; write redis://user:password@host:port/number?option=value, "
        "with any of / ? # @ in the password percent-encoded"
    )


Command = tuple[str | int, ...]


class Refused(StoreError):
    """The server answered with an error."""


class ScriptMissing(Refused):
    """The server has not cached the script, and ran nothing."""


def ask(connection: Connection, command: Command) -> Any:
    # send_command() would first encode each argument in Python, which costs more than the rest of a batch.
    packed = pack_command(command)  # type: ignore[arg-type]
    connection.send_packed_command([packed], False)  # type: ignore[no-untyped-call]
    if len(command) > ARGUMENTS_PER_SECOND:
        connection.can_read(len(command) // ARGUMENTS_PER_SECOND)
    return connection.read_response()


class RedisPool:
    """Sends each command once, on a connection that `admit` has accepted.

    redis-py's own pool takes locks and probes the socket for every command. A list needs neither.
    """

    def __init__(self, address: Address, admit: Callable[[Connection], None]) -> None:
        self._address = address
        self._admit = admit
        self._idle = PerProcess(_new_idle)

    def call(self, command: Command) -> Any:
        idle = self._idle.get()
        try:
            connection = idle.connections.pop()
        except (IndexError, AttributeError):
            connection = self._connect()
        try:
            reply = ask(connection, command)
        except exceptions.NoScriptError:
            self._give_back(connection, idle)
            raise ScriptMissing(f"{self._address.location} has not cached a script") from None
        except BaseException as error:
            disconnect(connection)  # it may still owe a reply
            if isinstance(error, exceptions.RedisError | UnicodeError):
                raise self._explain(error) from None
            raise
        self._give_back(connection, idle)
        return reply

    def close(self) -> None:
        connections = getattr(self._idle.get(), "connections", [])
        self._idle.reset()
        while True:
            try:
                disconnect(connections.pop())
            except IndexError:
                return

    def _give_back(self, connection: Connection, idle: Any) -> None:
        if idle is self._idle.get():
            vars(idle).setdefault("connections", []).append(connection)
        else:
            disconnect(connection)  # the pool was closed meanwhile

    def _connect(self) -> Connection:
        connection = self._address.connection()
        try:
            connection.connect()  # type: ignore[no-untyped-call]
            self._admit(connection)
        except BaseException as error:
            disconnect(connection)
            if isinstance(error, exceptions.RedisError | OSError | UnicodeError):
                raise StoreError(f"cannot use {self._address.location}: {_cause(error)}") from None
            raise
        return connection

    def _explain(self, error: Exception) -> StoreError:
        location, cause = self._address.location, _cause(error)
        broken = isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError)
        # After a failover, only a new connection finds the new primary. Redis 6 wraps a script's error.
        demoted = isinstance(error, exceptions.ReadOnlyError) or "READONLY" in cause
        if broken or demoted:
            self.close()  # the idle connections share its fate, and the caller retries only once
            return ConnectionLost(
                f"{'cannot write' if demoted else 'lost the connection'} to {location}: {cause}"
            )
        return Refused(f"{location} refused the call: {cause}")


def _new_idle() -> Any:
    """Holds the idle connections. A gevent socket works only in its own OS thread, so each has its own."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("socket"):
        return monkey.get_original("threading", "local")()
    return SimpleNamespace()


def disconnect(connection: Connection) -> None:
    connection.disconnect()  # type: ignore[no-untyped-call]


def _cause(error: Exception) -> str:
    if re.search("self.signed certificate", str(error)):
        return (
            "its certificate is self-signed, or from an authority that is not known here. Add "
            "?ssl_ca_certs=FILE to the URL or, if the provider offers no such file, as on Heroku, "
            "?ssl_cert_reqs=none"
        )
    # The reply to a disabled command goes on to quote its arguments.
    return str(error).partition(", with args")[0].partition(" script: ")[0]


def listen(
    address: Address, channel: str, callback: Callable[[], None], connected: threading.Event | None
) -> Callable[[], None]:
    connection = address.connection()

    def subscribe(stopped: threading.Event) -> Notifications:
        try:
            ask(connection, ("SUBSCRIBE", channel))
            yield
            while not stopped.is_set():
                if not connection.can_read(QUIET_SECONDS):
                    connection.send_command("PING")  # type: ignore[no-untyped-call]
                if connection.read_response()[0] == "message":
                    yield
        finally:
            disconnect(connection)

    return start_listener(subscribe, callback, interrupt=lambda: disconnect(connection), connected=connected)
