"""The signed request that a site sends to itself to start a run, and the address that it goes to.

The address comes from a setting or from our own sockets, never from a header that a visitor could forge.
"""

import base64
import hmac
import http.client
import logging
import os
import secrets
import socket
import ssl
import stat
import sys
import time
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from ipaddress import ip_address
from typing import Any, Literal, NamedTuple, TypeAlias
from urllib.parse import quote, unquote, urlsplit
from wsgiref.types import WSGIEnvironment

from pseudocron.jobs import status
from pseudocron.schedules.declared import DeclaredSchedules
from pseudocron.site import hosts
from pseudocron.site.site import Site
from pseudocron.stores.transaction import transact

Endpoint: TypeAlias = tuple[str, int] | str  # a host and port, or the path of a unix socket

PREFIX = "/_pseudocron"
RUN_PATH = f"{PREFIX}/run"
TOKEN_HEADER = "X-Pseudocron-Token"
PROOF_HEADER = "X-Pseudocron-Proof"

TIMEOUT = 2.0  # seconds
TOKEN_LIFETIME = 60  # seconds
REST = 60.0  # seconds without loopbacks after one fails, so that jobs do not wait for each to fail again
WAKE = "relief"  # the data of a token that only asks a new worker to start its timer
SHORT_LIFE = 1.0  # seconds; a worker that was woken and ends sooner than this wakes no successor
_FAILURES = (OSError, ValueError, http.client.HTTPException)

Cause = Literal[
    "ok",
    "no-address",  # the server shows no socket of this process, and `loopback_url` is not set
    "unauthorized",
    "redirect",
    "tls",
    "timeout",
    "unreachable",
    "other-code",  # pseudocron answered, from a process with other hooks, as during a deploy
    "wrong-responder",
]


class Address(NamedTuple):
    endpoint: Endpoint
    tls: bool
    configured: str | None = None  # the `loopback_url` that it came from


class Loopback:
    """Learns this process's address from requests, and sends run requests to it."""

    def __init__(self, site: Site, schedules: DeclaredSchedules) -> None:
        self._site, self._schedules = site, schedules
        url = site.settings.loopback_url
        self._address = from_url(url) if url else None
        self._mount: str | None = None  # None until the first request
        self._listening: set[Endpoint] | None = None  # read once, since a busy server has many sockets
        self._born = time.monotonic()
        self.woken_by_predecessor = False  # the last run request came from a worker that was leaving
        self._rest_until = 0.0
        self._result: tuple[Cause, str] | None = None
        self._reported: tuple[Cause | None, float] = None, 0.0

    def learn(self, environ: WSGIEnvironment) -> None:
        if scope := environ.get("asgi.scope"):
            self._learn_from_scope(scope)
            return
        self._address = self._address or from_request(environ)
        # Read at every visit: gunicorn lets a local request set it, and a wrong one must not stick.
        self._mount = environ.get("SCRIPT_NAME", "")

    def _learn_from_scope(self, scope: Mapping[str, Any]) -> None:
        if not self._site.settings.loopback_url:
            if self._listening is None:
                self._listening = listening_endpoints()
            # Read at every visit: a visitor's header can give a wrong scheme, which must not stick.
            self._address = from_scope(scope, self._listening) or self._address
        # In a mounted Starlette app, `app_root_path` is the part that the server puts in front by itself.
        mount = scope.get("root_path", "").removeprefix(scope.get("app_root_path", ""))
        self._mount = mount.encode().decode("latin-1")  # as WSGI has it

    def spawn(self) -> bool:
        """True only if the reply proves that this site's code took the run."""
        if time.monotonic() < self._rest_until or (self._mount is None and not self._address):
            return False
        self._result = self._send(self._address) if self._address else ("no-address", "")
        if self._result[0] not in ("ok", "no-address"):
            self._rest_until = time.monotonic() + REST
            message = "The loopback request failed (%s: %s), so jobs run in this process instead"
            self._site.log.seldom("loopback", logging.WARNING, message, *self._result)
        return self._result[0] == "ok"

    def report(self) -> None:
        """Leave the last result for health. Apart from `spawn`, so that no job waits for this write."""
        site, now = self._site, time.monotonic()
        result, self._result = self._result, None
        if result and (result[0] != self._reported[0] or now - self._reported[1] > REST):
            facts = {"cause": result[0], "detail": result[1]}
            transact(
                site.store,
                lambda transaction: status.report(transaction, "loopback", site.now(), **facts),
            )

            self._reported = result[0], now

    def wake_successor(self) -> None:
        """At exit, leave a request in the server's queue, so that the next worker starts its timer.

        It cannot wait for a reply or a TLS handshake, since that worker may start only once we have gone.
        """
        address, signer = self._address, self._site.signer
        if not address or address.tls or not signer.ready:
            return
        if address.configured or hosts.starts_on_demand():  # a URL may lead to a host that scales to zero
            return
        if self.woken_by_predecessor and time.monotonic() - self._born < SHORT_LIFE:
            return  # a server that replaces its worker after every request would be kept at it for ever
        with suppress(*_FAILURES), closing(connect(address, TIMEOUT / 10)) as connection:
            self._post(connection, address, signer.sign("run", TOKEN_LIFETIME, WAKE))

    def _post(self, connection: http.client.HTTPConnection, address: Address, token: str) -> None:
        headers = {TOKEN_HEADER: token, "Connection": "close", "User-Agent": "pseudocron"}
        mount = quote(self._mount or "", encoding="latin-1", errors="replace")
        if address.configured:
            url = urlsplit(address.configured)
            mount = url.path.removesuffix(RUN_PATH)
            if url.username:
                login = unquote(f"{url.username}:{url.password or ''}")
                headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        connection.request("POST", mount.rstrip("/") + RUN_PATH, b"", headers)

    def _send(self, address: Address) -> tuple[Cause, str]:
        site, signer = self._site, self._site.signer
        data = f"{self._schedules.signature(site.settings.queues)}-{secrets.token_hex(8)}"
        token = signer.sign("run", TOKEN_LIFETIME, data)
        try:
            # The reply is read and the socket closed: some servers drop a request whose sender has left.
            with closing(connect(address, TIMEOUT)) as connection:
                self._post(connection, address, token)
                with connection.getresponse() as reply:
                    code, proof = reply.status, reply.getheader(PROOF_HEADER, "")
                    reply.read(1000 if proof else 0)
        except ssl.SSLError as error:
            return "tls", str(error)
        except TimeoutError:
            return "timeout", f"no reply within {TIMEOUT:g} s"
        except _FAILURES as error:
            return "unreachable", type(error).__name__
        if hmac.compare_digest(proof.encode(), signer.mac("proof", token).encode()):
            return "ok" if code == 202 else "other-code", f"HTTP {code}"
        if code in (401, 403, 407):
            return "unauthorized", f"HTTP {code}"
        return "redirect" if 300 <= code < 400 else "wrong-responder", f"HTTP {code}"


def from_url(url: str) -> Address:
    parts = urlsplit(url)
    tls = parts.scheme == "https"
    return Address((parts.hostname or "", parts.port or (443 if tls else 80)), tls, url)


def from_request(environ: WSGIEnvironment) -> Address | None:
    try:
        if accepted := environ.get("gunicorn.socket") or environ.get("werkzeug.socket"):
            return _address(accepted.getsockname(), tls=isinstance(accepted, ssl.SSLSocket))
        if "uwsgi.version" in environ:
            return _from_uwsgi(sys.modules["uwsgi"])
    except OSError:
        pass  # the visitor has gone; the next request will tell
    return None


def from_scope(scope: Mapping[str, Any], listening: Collection[Endpoint]) -> Address | None:
    """The socket that the scope names, if it is one of `listening`.

    An ASGI server names its own, but middleware, an adapter or a test client may put any address there.
    """
    host, port = scope.get("server") or ("", None)
    # Servers take the scheme from these headers, and the proxy that sends them has usually ended the TLS.
    forwarded = any(name in (b"x-forwarded-proto", b"forwarded") for name, _ in scope.get("headers", ()))
    tls = scope.get("scheme") in ("https", "wss") and not forwarded
    try:
        if not (port := int(port or 0)):
            return Address(host, tls) if host in listening else None
        ip = ip_address(host)
    except ValueError:
        return None
    is_v4 = ip.version == 4 or getattr(ip, "ipv4_mapped", None)
    anywhere, local = ("0.0.0.0", "127.0.0.1") if is_v4 else ("::", "::1")
    if (anywhere, port) in listening:
        return Address((local, port), tls)
    return Address((host, port), tls) if (host, port) in listening else None


def listening_endpoints() -> set[Endpoint]:
    """Where an event loop of this process listens. Empty on a system that lists no open files."""
    found = set[Endpoint]()
    with suppress(OSError):
        for name in os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd"):
            with suppress(OSError):  # it may have been closed since
                found.update(_endpoints_of(int(name)))
    return found


def _endpoints_of(descriptor: int) -> list[Endpoint]:
    # A loop's sockets never block. Wrapping one that does could change its mode, under a default timeout.
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode) or os.get_blocking(descriptor):
        return []
    borrowed = socket.socket(fileno=descriptor)
    try:
        if borrowed.type != socket.SOCK_STREAM:
            return []
        with suppress(OSError):  # only a connection has a peer; macOS cannot be asked for SO_ACCEPTCONN
            borrowed.getpeername()
            return []
        endpoint = _address(borrowed.getsockname(), tls=False).endpoint
        on_any_v6 = isinstance(endpoint, tuple) and endpoint[0] == "::"
        if on_any_v6 and not borrowed.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
            return [endpoint, ("0.0.0.0", int(endpoint[1]))]
        return [endpoint]
    finally:
        borrowed.detach()


def _address(name: Any, *, tls: bool) -> Address:
    return Address((name[0], name[1]) if isinstance(name, tuple) else os.fsdecode(name), tls)


def _from_uwsgi(uwsgi: Any) -> Address | None:
    """Only an --http-socket speaks HTTP. The others, even the one behind --http, speak uWSGI's protocol."""
    with socket.socket(fileno=os.dup(uwsgi.connection_fd())) as accepted:
        address = _address(accepted.getsockname(), tls=False)
    ending = address.endpoint if isinstance(address.endpoint, str) else f":{address.endpoint[1]}"
    for option in ("http-socket", "http11-socket"):
        value = uwsgi.opt.get(option, [])
        if any(os.fsdecode(one).endswith(ending) for one in (value if isinstance(value, list) else [value])):
            return address
    return None


def connect(address: Address, timeout: float) -> http.client.HTTPConnection:
    if isinstance(address.endpoint, str):
        connection = http.client.HTTPConnection("localhost", timeout=timeout)
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(timeout)
    else:
        connection = http.client.HTTPConnection(*address.endpoint, timeout=timeout)
    try:
        connection.sock.connect(address.endpoint) if connection.sock else connection.connect()
        if address.tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if address.configured:
                context.load_default_certs()
            else:
                # This is our own socket, under a name that its certificate lacks. So the signed proof in
                # the reply is what shows who answered.
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection.default_port = 443
            connection.sock = context.wrap_socket(connection.sock, server_hostname=connection.host)
    except BaseException:
        connection.close()
        raise
    return connection
