"""Asking the host app who the visitor is, and signing them out of it."""

import copy
import io
import logging
from collections.abc import Callable
from functools import partial
from wsgiref.types import WSGIEnvironment

from flask import Flask, after_this_request, request
from werkzeug.exceptions import HTTPException
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.wrappers import Response

from pseudocron.dashboard import DashboardUser
from pseudocron.runtime import Runtime
from pseudocron.util.coroutines import call_to_end
from pseudocron.web.middleware import WHOLE_PATH_KEY, inner_app

# None: not signed in. A response is the host's own way of saying no, such as a redirect to its login page.
Answer = DashboardUser | bool | Response | None


class HostLogin:
    """Calls `dashboard_auth` inside a request context of the host app, as one of its views would run."""

    def __init__(self, runtime: Runtime, callback: Callable[[], object]) -> None:
        self._runtime = runtime
        # Flask can await a function only if asgiref is installed, and never a lambda's coroutine.
        self._callback = partial(call_to_end, callback)
        self._app = runtime.app or Flask(__name__, static_folder=None)
        # Without the app's ProxyFix, a callback that checks `request.remote_addr` would see the proxy.
        self._fix = copy.copy(_proxy_fix(runtime))
        if self._fix:
            self._fix.app = lambda environ, start_response: ()

    def ask(self) -> Answer:
        try:
            return self._as_view(self._callback)
        except Exception as error:
            self._runtime.log.seldom(
                "dashboard_auth",
                logging.ERROR,
                "dashboard_auth failed, so the visitor was refused",
                error=error,
            )
            return False

    def sign_out(self) -> Response | None:
        """The host's own reply, if it has one."""

        def leave() -> object:
            # Asked again, since a `sign_out` such as `session.clear` is bound to the context that made it.
            answer = self._callback()
            if isinstance(answer, DashboardUser) and answer.sign_out:
                answer = call_to_end(answer.sign_out)
            return answer if isinstance(answer, Response | tuple) else None

        if not isinstance(reply := self._as_view(leave), Response):
            return None
        pass_on_cookies(reply)  # or those from `ask` would come last, and bring the session back
        return reply

    def _as_view(self, view: Callable[[], object]) -> Answer:
        with self._app.request_context(self._environ()) as context:
            # A catch-all route must not make the host's hooks treat this as one of its own views.
            context.request.url_rule = context.request.view_args = None
            if isinstance(answer := self._verdict(view), Response):
                return answer
            # A hook may fail on a request with no endpoint. That must not lock an admitted visitor out.
            end = partial(self._app.process_response, self._app.response_class())
            ended = self._runtime.log.guard("run the app's after_request hooks for the dashboard", end)
        if ended is not None:
            pass_on_cookies(ended)
        return answer

    def _environ(self) -> WSGIEnvironment:
        """The request as the host's own views would see it, less the body, which is the dashboard's."""
        environ = {**request.environ, "wsgi.input": io.BytesIO(), "CONTENT_LENGTH": "0"}
        environ["PATH_INFO"] = environ.get(WHOLE_PATH_KEY, environ["PATH_INFO"])
        if self._fix and "werkzeug.proxy_fix.orig" not in environ:
            self._fix(environ, lambda *_: lambda _: None)
        return environ

    def _verdict(self, view: Callable[[], object]) -> Answer:
        app = self._app
        answer: object
        try:
            # Many apps load their user in a before_request hook. One that answers has said no.
            if (early := app.preprocess_request()) is not None:
                return app.finalize_request(early)
            answer = app.ensure_sync(view)()
        except HTTPException as error:
            return app.finalize_request(app.handle_user_exception(error))
        if isinstance(answer, Response | tuple):
            return app.finalize_request(answer)
        if answer is None or isinstance(answer, DashboardUser):
            return answer
        # An anonymous user, an uncalled method and the text "Forbidden" are all truthy, so only True admits.
        # So does 1, which is how SQLite and MySQL give a boolean column.
        if (yes := isinstance(answer, int) and answer == 1) or not answer:
            return yes
        self._runtime.log.seldom(
            "dashboard_auth",
            logging.WARNING,
            "dashboard_auth returned a %s, so the visitor was refused. Return True to let one in, "
            "as in `return bool(user.is_admin)`.",
            answer.__class__.__name__,  # which sees through a proxy such as current_user
        )
        return False


def pass_on_cookies(source: Response) -> None:
    """Add a response's cookies to the one that is sent, or a sliding session would end while it is in use."""
    cookies = source.headers.getlist("Set-Cookie")

    @after_this_request
    def add(response: Response) -> Response:
        for cookie in cookies:
            response.headers.add("Set-Cookie", cookie.strip())  # Django puts a space first
        return response


def _proxy_fix(runtime: Runtime) -> ProxyFix | None:
    """The app's ProxyFix, if it lies inside our middleware and so never sees the dashboard's requests."""
    layer: object
    for layer in runtime.owner, runtime.app and runtime.app.wsgi_app:
        for _ in range(20):
            if isinstance(layer, ProxyFix):
                return layer
            layer = inner_app(layer)
    return None
