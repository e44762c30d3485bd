"""The WSGI middleware, which every request passes through. It also answers the loopback and pings."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import parse_qs
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from pseudocron.context import serving
from pseudocron.jobs.requests import Request
from pseudocron.model.errors import StoreError
from pseudocron.site import hosts
from pseudocron.site.site import Site
from pseudocron.web import tokens
from pseudocron.web.loopback import PREFIX, PROOF_HEADER, RUN_PATH, WAKE
from pseudocron.web.trigger import Trigger

PING_PATH = f"{PREFIX}/ping"
TOKEN_KEY = "HTTP_X_PSEUDOCRON_TOKEN"
WHOLE_PATH_KEY = "pseudocron.path_info"  # as the request had it, before `own_path`
LOCK_WAIT = 0.05  # seconds; the request must not hold a worker while the store is slow


class ServedSite(Site):
    """A site as the middleware sees it. Each process has its own `trigger` and `dashboard`."""

    login_path = ""
    """The path to which the app keeps its login cookie, with no final slash. Our pages are under it too."""

    @property
    @abstractmethod
    def trigger(self) -> Trigger: ...

    @property
    @abstractmethod
    def dashboard(self) -> WSGIApplication:
        """The app that answers everything else under `PREFIX`."""


def wrap(app: WSGIApplication, site: ServedSite) -> WSGIApplication:
    hint, enter, leave = site.hint, serving.set, serving.reset

    # Every request runs this, so it is one closure: local names are faster than attributes and calls.
    def middleware(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        serve, afterwards = app, None
        if monotonic() >= hint.at or PREFIX in environ.get("PATH_INFO", ""):
            path = own_path(site, whole := environ.get("PATH_INFO", ""))
            if starts_run(path, TOKEN_KEY in environ):
                reply = _answer_run_or_ping(site, environ, start_response, ping=path == PING_PATH)
                return [] if environ["REQUEST_METHOD"] == "HEAD" else reply
            afterwards = visit(site, environ) if monotonic() >= hint.at else None
            if is_under_prefix(path):
                serve, environ = site.dashboard, {**environ, "PATH_INFO": path, WHOLE_PATH_KEY: whole}
        token = enter(request := Request(site))
        try:
            response = serve(environ, start_response)
        except BaseException:
            request.end()
            raise
        finally:
            leave(token)
        if request.releasers:
            response = _end_with(response, request)
        else:
            request.ended = True
            if request.releasers:  # a thread that the view started has queued a job just now
                request.end()
        return _Then(response, afterwards) if afterwards else response

    return middleware


def own_path(site: ServedSite, path: str) -> str:
    """One of our paths without the site's `login_path`. Any other is unchanged."""
    before = path.partition(PREFIX)[0]
    rest = path.removeprefix(before)
    # Only the end is compared, since the server or a proxy may have taken off a mount prefix.
    return rest if is_under_prefix(rest) and site.login_path.endswith(before) else path


def starts_run(path: str, has_token: bool) -> bool:
    # A loopback goes straight to our socket, so it may still have a prefix that a proxy would strip.
    return path in (RUN_PATH, PING_PATH) or (path.endswith(RUN_PATH) and has_token)


def is_under_prefix(path: str) -> bool:
    return path == PREFIX or path.startswith(f"{PREFIX}/")


def visit(site: ServedSite, environ: WSGIEnvironment) -> Callable[[], None] | None:
    """Raises nothing: the page must be served even on a host that allows no more threads."""
    return site.log.guard("look for due jobs", lambda: site.trigger.visit(environ))


def _end_with(response: Iterable[bytes], request: Request) -> Iterable[bytes]:
    """End a request that has queued jobs once its response is sent, or has streamed for long enough."""
    # Wrapped, a list would lose the Content-Length that servers give it, and a file their use of sendfile.
    if isinstance(response, list | tuple) or hasattr(response, "filelike") or hasattr(response, "read"):
        request.end()
        return response
    request.began_reply = monotonic()
    request.wake_releasers()
    return _Then(response, request.end)


class _Then:
    """Makes the call once the response has been sent. Werkzeug has such a class, but is slow to import."""

    def __init__(self, response: Iterable[bytes], call: Callable[[], None]) -> None:
        self._response, self._call = response, call

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._response)

    def close(self) -> None:
        try:
            if hasattr(self._response, "close"):
                self._response.close()
        finally:
            self._call()


def _reply(start_response: StartResponse, status: str, text: str, *extra: tuple[str, str]) -> list[bytes]:
    body = f"{text}\n".encode()
    headers = [
        ("Content-Type", "text/plain"),
        ("Content-Length", str(len(body))),
        ("Cache-Control", "no-store"),
    ]
    start_response(status, [*headers, *extra])
    return [body]


def _started(site: ServedSite, environ: WSGIEnvironment) -> Trigger:
    trigger = site.trigger
    trigger.learn(environ)
    trigger.start(environ)
    return trigger


def _answer_run_or_ping(
    site: ServedSite, environ: WSGIEnvironment, start_response: StartResponse, *, ping: bool
) -> Iterable[bytes]:
    methods = ("GET", "HEAD", "POST") if ping else ("POST",)
    token = environ.get(TOKEN_KEY, "")
    if ping:
        token = token or parse_qs(environ.get("QUERY_STRING", "")[:1000]).get("token", [""])[0]
    patient = site.settings.trigger == "inline" or bool(hosts.threads_freeze(environ))
    try:
        if ping:
            data = "" if _is_live_ping(site, token, patient) else None
        else:
            data = site.signer.verify("run", token, patient=patient)
        if data is None:
            return _reply(start_response, "403 Forbidden", "This needs a valid, unexpired token.")
        if environ["REQUEST_METHOD"] not in methods:
            return _reply(
                start_response, "405 Method Not Allowed", "Use POST.", ("Allow", ", ".join(methods))
            )
        return (
            _ping(site, environ, start_response) if ping else _run(site, environ, start_response, token, data)
        )
    except StoreError as error:
        site.log.seldom("store", logging.ERROR, "Cannot start a run: %s", error)
        return _reply(start_response, "503 Service Unavailable", "The store is not available.")


def _is_live_ping(site: ServedSite, text: str, patient: bool) -> bool:
    token = tokens.read(site, "ping", text, patient=patient)
    wait = None if patient or site.testing else LOCK_WAIT
    return token is not None and not site.trigger.revocations.has_ended(token, wait)


def _run(
    site: ServedSite, environ: WSGIEnvironment, start_response: StartResponse, token: str, data: str
) -> Iterable[bytes]:
    proof = PROOF_HEADER, site.signer.mac("proof", token)
    site.trigger.loopback.woken_by_predecessor = data == WAKE
    trigger = _started(site, environ)
    if data == WAKE:
        return _reply(start_response, "202 Accepted", "The timer is running.", proof)
    if trigger.mode == "off" or data.partition("-")[0] != trigger.signature:
        return _reply(start_response, "409 Conflict", "This process runs other hooks.", proof)
    if not trigger.frozen:
        trigger.background.start("loopback", LOCK_WAIT)
    body = _reply(start_response, "202 Accepted", "Running.", proof)
    if trigger.frozen:
        return _Then(body, lambda: trigger.after_loopback(environ))
    return body


def _ping(site: ServedSite, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    trigger = _started(site, environ)
    if trigger.frozen or site.testing:
        # Before the reply, since some hosts freeze the process as soon as it is sent.
        trigger.fire_wp_once()
        return _reply(start_response, "200 OK", f"Ran {trigger.drain_inline('pinger')}.")
    trigger.background.start("pinger", LOCK_WAIT)
    return _reply(start_response, "202 Accepted", "Running.")


class Wrapper:
    """Takes an app's place, and passes on the attributes that it does not have itself.

    Programs reach their own middleware through the name that now holds ours, as in `app.wsgi_app.prefix`.
    """

    _wrapped: Any = None
    _deleted: frozenset[str] = frozenset()  # mock.patch deletes an attribute before it sets the old value

    def _passes_on(self, name: str) -> bool:
        # Servers and `inspect` read the other special names to learn how to call us.
        is_special = name.startswith("__") and name not in ("__self__", "__name__")
        is_ours = hasattr(type(self), name) or name in vars(self)
        return not is_special and not is_ours and (hasattr(self._wrapped, name) or name in self._deleted)

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt method of PseudoCron

        def __getattr__(self, name):
            return getattr(self._wrapped, name) if self._passes_on(name) else super().__getattribute__(name)

        def __setattr__(self, name, value):
            if self._passes_on(name):
                setattr(self._wrapped, name, value)
            else:
                super().__setattr__(name, value)

        def __delattr__(self, name):
            if self._passes_on(name):
                delattr(self._wrapped, name)
                self._deleted |= {name}
            else:
                super().__delattr__(name)


def inner_app(middleware: object) -> object:
    """What ours or another middleware wraps. By convention, they keep that under one of these names."""
    if issubclass(type(middleware), Wrapper):
        return cast(Wrapper, middleware)._wrapped
    return getattr(middleware, "app", None) or getattr(middleware, "application", None)


def in_place_of(app: object, middleware: Callable[..., Any]) -> Any:
    """`middleware`, with the attributes of `app`."""

    class Middleware(Wrapper):
        __call__ = staticmethod(middleware)  # a method that called it would cost each request a frame

    wrapper = Middleware()
    wrapper._wrapped = app
    return wrapper
