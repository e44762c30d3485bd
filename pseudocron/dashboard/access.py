"""Who may use the dashboard, and whether a form really came from it.

A visitor comes in with the session cookie that a sign-in link gave them, or because the host app's
`dashboard_auth` callback admits them.
"""

import copy
import hmac
import io
import logging
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from wsgiref.types import WSGIEnvironment

from flask import Flask, abort, after_this_request, g, redirect, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.wrappers import Response

from pseudocron.dashboard import DashboardUser
from pseudocron.model.job import storable
from pseudocron.runtime import Runtime
from pseudocron.util.coroutines import call_to_end
from pseudocron.web import tokens
from pseudocron.web.middleware import inner_app

# None: not signed in. A response is the host's own way of saying no, such as a redirect to its login page.
Answer = DashboardUser | bool | Response | None

SESSION_LIFETIME = 12 * 3600
_NAME_BYTES = 100  # a session's token holds the name

_HOW_TO_SIGN_IN = """To get a sign-in link, run this on the server:

    pseudocron --app MODULE:NAME dashboard-link
"""


def plain(text: str, status: int) -> Response:
    """A plain-text reply, for visitors who may load nothing, not even the stylesheet."""
    return Response(text, status, mimetype="text/plain")


class Access:
    """The dashboard's gate: sessions, sign-in links and form tokens."""

    def __init__(self, runtime: Runtime) -> None:
        callback = runtime.settings.dashboard_auth
        # Flask can await a function only if asgiref is installed, and never a lambda's coroutine.
        self._host = _HostLogin(runtime, lambda: call_to_end(callback)) if callback else None
        self._runtime = runtime

    def refusal(self) -> Response | None:
        """None if the visitor may come in. Then `g.who` names them, and `g.session` is set by a link."""
        g.session = None
        if request.endpoint == "static" and (self._signed_session() or self._signed_link()):
            # The store is not asked, since the page that says it is down needs the stylesheet too.
            g.admitted = True
            return None
        if session := self._live_session():
            name = urlsafe_b64decode(session.data + "==").decode(errors="ignore")
            g.session, g.who, g.admitted = session, f"{name or 'someone'} (sign-in link)", True
            return None
        answer = self._host.ask() if self._host else None
        if isinstance(answer, Response):
            g.host_answered = True
            return answer
        if not answer:
            return plain(_why_refused(answer), 403)
        g.who = _name(answer) if isinstance(answer, DashboardUser) else "someone (dashboard)"
        g.admitted = True
        return None

    def _signed_link(self) -> tokens.Token | None:
        return tokens.read(self._runtime, "sign-in", request.args.get("token", ""))

    def _signed_session(self) -> tokens.Token | None:
        return tokens.read(self._runtime, "session", read_cookie("session"))

    def _live_session(self) -> tokens.Token | None:
        if (session := self._signed_session()) is None:
            return None
        g.may_see_errors = True  # so that they are told if the store fails on the next line
        return session if tokens.is_live(self._runtime, session) else None

    def form_token(self) -> str:
        """The CSRF token. It is signed, so a sibling domain that plants our cookie cannot forge it."""
        if "browser" not in g:
            g.browser = read_cookie("session" if g.session else "browser")
            g.browser = g.browser or write_cookie("browser", secrets.token_hex(16))
        return tokens.mac(self._runtime, "form", g.browser)

    def check_form(self) -> None:
        given = request.form.get("csrf", "")
        if _is_foreign() or not hmac.compare_digest(given.encode(), self.form_token().encode()):
            abort(403, "That form is out of date or came from another site. Nothing was changed.")

    def sign_in(self) -> ResponseReturnValue:
        """Show a button that uses the link up. A GET does not, since chat and mail programs preview links."""
        link = self._signed_link()
        if link and request.method != "POST" and tokens.is_live(self._runtime, link):
            return render_template("sign_in.html")
        if link and request.method == "POST" and not _is_foreign():
            name = request.form.get("name", "").strip().encode()[:_NAME_BYTES]
            # Issued first, so that a revocation that comes after the link is checked ends the session too.
            session = tokens.issue(
                self._runtime, "session", SESSION_LIFETIME, urlsafe_b64encode(name).decode().rstrip("=")
            )
            if tokens.spend(self._runtime, link):
                write_cookie("session", session, SESSION_LIFETIME)
                return redirect("./", 303)
        if self._live_session():
            return redirect("./", 303)
        if link:
            return plain(
                f"This sign-in link has been used or revoked. A link works once.\n\n{_HOW_TO_SIGN_IN}", 403
            )
        return plain(f"This sign-in link has expired, or is not for this site.\n\n{_HOW_TO_SIGN_IN}", 403)

    def sign_out(self) -> Response:
        if not g.session:
            abort(400, "You came in by the app's own login, so sign out there.")
        tokens.spend(self._runtime, g.session)
        write_cookie("session", "", 0)
        return plain(f"You have signed out.\n\n{_HOW_TO_SIGN_IN}", 200)


def _is_foreign() -> bool:
    # Origin is not compared with Host, which a proxy may have rewritten.
    return request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")


def _name(user: DashboardUser) -> str:
    return storable(str(user.name), 200) or "someone (dashboard)"


def _why_refused(answer: DashboardUser | bool | None) -> str:
    if answer is None:
        return f"You are not signed in to this dashboard.\n\n{_HOW_TO_SIGN_IN}"
    right = "see this page" if request.method in ("GET", "HEAD") else "make changes here. Nothing was changed"
    if isinstance(answer, DashboardUser):
        return f"You are signed in as {_name(answer)}, but do not have the right to {right}.\n"
    advice = f"Sign in to the app as someone who has it.\n{_HOW_TO_SIGN_IN}"
    return f"You do not have the right to {right}.\n\n{advice}"


class _HostLogin:
    """Calls `dashboard_auth` inside a request context of the host app, as one of its views would run."""

    def __init__(self, runtime: Runtime, callback: Callable[[], object]) -> None:
        self._runtime = runtime
        self._callback = callback
        self._app = runtime.app or Flask(__name__, static_folder=None)
        # Without the app's ProxyFix, a callback that checks `request.remote_addr` would see the proxy.
        self._fix = copy.copy(_proxy_fix(runtime))
        if self._fix:
            self._fix.app = lambda environ, start_response: ()

    def _environ(self) -> WSGIEnvironment:
        """The request as the host's own views would see it, less the body, which is the dashboard's."""
        environ = {**request.environ, "wsgi.input": io.BytesIO(), "CONTENT_LENGTH": "0"}
        if self._fix and "werkzeug.proxy_fix.orig" not in environ:
            self._fix(environ, lambda *_: lambda _: None)
        return environ

    def ask(self) -> Answer:
        try:
            with self._app.request_context(self._environ()) as context:
                # A catch-all route must not make the host's hooks treat this as one of its own views.
                context.request.url_rule = context.request.view_args = None
                return self._verdict()
        except Exception as error:
            self._runtime.log.seldom(
                "dashboard_auth",
                logging.ERROR,
                "dashboard_auth failed, so the visitor was refused",
                error=error,
            )
            return False

    def _verdict(self) -> Answer:
        app = self._app
        answer: object
        try:
            # Many apps load their user in a before_request hook. One that answers has said no.
            if (early := app.preprocess_request()) is not None:
                return app.finalize_request(early)
            answer = app.ensure_sync(self._callback)()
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


def _proxy_fix(runtime: Runtime) -> ProxyFix | None:
    """The app's ProxyFix, if it lies inside our middleware and so never sees the dashboard's requests."""
    layer: object
    for layer in runtime.owner, runtime.app and runtime.app.wsgi_app:
        for _ in range(20):
            if isinstance(layer, ProxyFix):
                return layer
            layer = inner_app(layer)
    return None


def read_cookie(name: str) -> str:
    return request.cookies.get(f"pseudocron_{name}", "")


def write_cookie(name: str, value: str, lifetime: int | None = None) -> str:
    @after_this_request
    def send(response: Response) -> Response:
        # With no path, a browser keeps the cookie to the dashboard's folder, whatever prefix it sees.
        response.set_cookie(
            f"pseudocron_{name}",
            value,
            lifetime,
            path=None,
            secure=_over_tls(),
            httponly=True,
            samesite="Lax",
        )
        return response

    return value


def _over_tls() -> bool:
    # These headers need no trust: a visitor who fakes one only makes their own cookie stricter.
    proto = request.headers.get("X-Forwarded-Proto", "")
    forwarded = request.headers.get("Forwarded", "").replace('"', "")
    return request.is_secure or proto.lower().startswith("https") or "proto=https" in forwarded.lower()
