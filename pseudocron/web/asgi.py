"""The ASGI middleware, which every request and the lifespan pass through.

Our own pages are the WSGI ones, served from threads.
"""

from collections.abc import Callable, Iterable
from functools import partial
from math import inf
from string import punctuation
from time import monotonic
from typing import Any
from urllib.parse import quote
from wsgiref.types import StartResponse, WSGIEnvironment

from pseudocron.context import chosen, serving
from pseudocron.jobs.requests import Request
from pseudocron.model.errors import InvalidInput
from pseudocron.util.coroutines import in_own_thread
from pseudocron.util.per_process import PerProcess
from pseudocron.web import middleware as wsgi_middleware
from pseudocron.web.interfaces import ASGIApplication, Message, Receive, Scope, Send, is_quart, is_starlette
from pseudocron.web.lifespan import Lifespan, note_loop
from pseudocron.web.loopback import PREFIX, TOKEN_HEADER
from pseudocron.web.middleware import ServedSite

_TOKEN = TOKEN_HEADER.lower().encode()


def check_installable(app: Any) -> None:
    if not is_quart(app) and not is_starlette(app):
        raise InvalidInput(
            f"init_app takes a Flask, FastAPI, Starlette or Quart app, not {type(app).__name__}. "
            "Wrap any other: app = PseudoCron(app)"
        )
    if getattr(app, "middleware_stack", None) is not None:
        raise InvalidInput("This app has already started. Call PseudoCron(app) where the app is made")


def install(app: Any, site: ServedSite) -> None:
    """Serve a Quart, Starlette or FastAPI app in place."""
    if is_quart(app):
        app.asgi_app = wsgi_middleware.in_place_of(app.asgi_app, wrap(app.asgi_app, site))
        return
    from starlette.middleware import Middleware

    ours, build = Middleware(wrap, site=site), app.build_middleware_stack

    # With add_middleware, one that the app adds later would come before ours, and a host check or a login
    # there would refuse the request that starts jobs. Starlette has no other way to stay first, so we
    # extend this public method, on this app alone.
    def build_with_ours() -> Any:
        app.user_middleware.insert(0, ours)
        try:
            return build()
        finally:
            app.user_middleware.remove(ours)

    app.build_middleware_stack = build_with_ours


class _Request(Request, gc=True):
    """Watches the reply, since an app that streams or serves a WebSocket may not return for hours."""

    send_to_server: Any = None
    last_sent: Any = None

    async def send(self, message: Message) -> None:
        self.last_sent = message
        if not self.began_reply:
            self.began_reply = monotonic()
            if self.releasers:
                self.wake_releasers()
        await self.send_to_server(message)

    @property
    def ends_at(self) -> float:
        """After a complete reply, wait for the app to return: FastAPI's dependencies commit only then."""
        last = self.last_sent
        is_complete = last and last.get("type") == "http.response.body" and not last.get("more_body")
        return inf if is_complete and not self.ended else super().ends_at


def wrap(app: ASGIApplication, site: ServedSite) -> ASGIApplication:
    hint, lifespan = site.hint, Lifespan(app, site)
    bridge = PerProcess(partial(_bridge_to_pages, site))

    # Every request runs this, so it is a closure: local names are faster than attributes.
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        afterwards = None
        if monotonic() >= hint.at or PREFIX in scope.get("path", PREFIX):
            if await answer_own(scope, receive, send):
                return
            afterwards = await _visit(site, scope) if monotonic() >= hint.at else None
        request = _Request(site)
        request.send_to_server = send
        token = serving.set(request)
        try:
            await app(scope, receive, request.send)
        finally:
            serving.reset(token)
            request.ended = True
            if request.releasers:
                await _release(site, request)
            if afterwards:
                await in_own_thread(afterwards)

    async def answer_own(scope: Scope, receive: Receive, send: Send) -> bool:
        """Serve the lifespan and our own pages. False for a request to the app."""
        token = chosen.set(site)  # what Flask's app context does: says which app's queue a call means
        try:
            if scope["type"] == "lifespan":
                await lifespan(scope, receive, send)
                return True
            note_loop(site)
            if is_ours := scope["type"] == "http" and _is_ours(site, scope):
                await bridge.get()(_for_bridge(scope), partial(_as_coroutine, receive), send)
            return bool(is_ours)
        finally:
            chosen.reset(token)

    middleware.app = app  # type: ignore[attr-defined]
    return middleware


async def _release(site: ServedSite, request: Request) -> None:
    if site.trigger.frozen:
        await in_own_thread(request.end)  # this then makes the write itself
    else:
        request.end()


def _bridge_to_pages(site: ServedSite) -> Any:
    """Made at the first request for one of our own paths."""
    from a2wsgi import WSGIMiddleware
    from werkzeug.exceptions import NotFound

    pages = wsgi_middleware.wrap(NotFound(), site)

    def serve_page(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        environ["wsgi.input_terminated"] = True  # over HTTP/2, a form may come with no Content-Length
        return pages(environ, start_response)

    return WSGIMiddleware(serve_page)  # type: ignore[arg-type]


def _root(scope: Scope) -> str:
    return str(scope.get("root_path", "")).rstrip("/")


def _is_ours(site: ServedSite, scope: Scope) -> bool:
    path = wsgi_middleware.own_path(site, scope["path"].removeprefix(_root(scope)))
    has_token = any(name == _TOKEN for name, _ in scope["headers"])
    return wsgi_middleware.is_under_prefix(path) or wsgi_middleware.starts_run(path, has_token)


def _for_bridge(scope: Scope) -> Scope:
    # The bridge cannot read a query that is not ASCII.
    query = quote(scope["query_string"], safe=punctuation).encode()
    return {**scope, "root_path": _root(scope), "query_string": query}


async def _as_coroutine(receive: Receive) -> Message:
    """The bridge needs one, and granian's `receive` gives another kind of awaitable."""
    return await receive()


async def _visit(site: ServedSite, scope: Scope) -> Callable[[], None] | None:
    def visit() -> Callable[[], None] | None:
        return wsgi_middleware.visit(site, {"asgi.scope": scope})

    if site.trigger.mode:
        return visit()
    try:
        return await in_own_thread(visit)  # the first one starts things, and in a test waits for them
    except RuntimeError:  # the page must be served even on a host that allows no more threads
        return visit()
