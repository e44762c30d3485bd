"""The signed request that a site sends to itself to start a run."""

import base64
import hmac
import http.client
import logging
import secrets
import ssl
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, Literal
from urllib.parse import quote, unquote, urlsplit
from wsgiref.types import WSGIEnvironment

from pseudocron import hosts
from pseudocron.engine import status
from pseudocron.engine.transaction import transact
from pseudocron.runner.lease import signature
from pseudocron.runtime import Runtime
from pseudocron.signing import Signer
from pseudocron.web.address import (
    Address,
    Endpoint,
    connect,
    from_request,
    from_scope,
    from_url,
    listening_endpoints,
)

PREFIX = "/_pseudocron"
RUN_PATH = f"{PREFIX}/run"
TOKEN_HEADER = "X-Pseudocron-Token"
PROOF_HEADER = "X-Pseudocron-Proof"

TIMEOUT = 2.0
TOKEN_LIFETIME = 60
REST = 60.0  # seconds without loopbacks after one fails, so that jobs do not wait for each to fail again
RELIEF = "relief"  # the data of a token that only asks a new worker to start its timer
SHORT_LIFE = 1.0  # seconds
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


class Loopback:
    """Get it with `runtime.per_process(Loopback)`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        url = runtime.settings.loopback_url
        self._address = from_url(url) if url else None
        self._mount: str | None = None  # None until the first request
        self._listening: set[Endpoint] | None = None  # read once, since a busy server has many sockets
        self._born = time.monotonic()
        self.relieved = False  # the last run request came from a worker that was leaving
        self._rest_until = 0.0
        self._result: tuple[Cause, str] | None = None
        self._reported: tuple[Cause | None, float] = None, 0.0

    def learn(self, environ: WSGIEnvironment) -> None:
        if scope := environ.get("asgi.scope"):
            self._learn_from_scope(scope)
            return
        self._address = self._address or from_request(environ)
        # Not kept for good: gunicorn lets a local request set it.
        self._mount = environ.get("SCRIPT_NAME", "")

    def _learn_from_scope(self, scope: Mapping[str, Any]) -> None:
        if not self._runtime.settings.loopback_url:
            if self._listening is None:
                self._listening = listening_endpoints()
            # Not kept for good: a visitor's header can make us mistake the scheme.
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
            self._runtime.log.seldom("loopback", logging.WARNING, message, *self._result)
        return self._result[0] == "ok"

    def report(self) -> None:
        """Leave the last result for health. Apart from `spawn`, so that no job waits for this write."""
        runtime, now = self._runtime, time.monotonic()
        result, self._result = self._result, None
        if result and (result[0] != self._reported[0] or now - self._reported[1] > REST):
            facts = {"cause": result[0], "detail": result[1]}
            transact(
                runtime.store,
                lambda transaction: status.report(transaction, "loopback", runtime.now(), **facts),
            )

            self._reported = result[0], now

    def call_relief(self) -> None:
        """At exit, leave a request in the server's queue, so that the next worker starts its timer.

        It cannot wait for a reply or a TLS handshake, since that worker may start only once we have gone.
        """
        address, signer = self._address, self._runtime.per_process(Signer)
        if not address or address.tls or not signer.ready:
            return
        if address.configured or hosts.starts_on_demand():  # a URL may lead to a host that scales to zero
            return
        if self.relieved and time.monotonic() - self._born < SHORT_LIFE:
            return  # a server that replaces its worker after every request would be kept at it for ever
        with suppress(*_FAILURES), closing(connect(address, TIMEOUT / 10)) as connection:
            self._post(connection, address, signer.sign("run", TOKEN_LIFETIME, RELIEF))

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
        runtime, signer = self._runtime, self._runtime.per_process(Signer)
        data = f"{signature(runtime, runtime.settings.queues)}-{secrets.token_hex(8)}"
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
