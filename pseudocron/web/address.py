"""Where the site can reach itself. This comes from a setting or our own sockets, never from a header."""

import http.client
import os
import socket
import ssl
import stat
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlsplit
from wsgiref.types import WSGIEnvironment

Endpoint: TypeAlias = tuple[str, int] | str  # a host and port, or the path of a unix socket


class Address(NamedTuple):
    endpoint: Endpoint
    tls: bool
    configured: str | None = None  # the `loopback_url` that it came from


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
                # Our own socket, by a name that its certificate lacks. The proof tells who answered.
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection.default_port = 443
            connection.sock = context.wrap_socket(connection.sock, server_hostname=connection.host)
    except BaseException:
        connection.close()
        raise
    return connection
