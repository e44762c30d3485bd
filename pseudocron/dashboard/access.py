"""Who may use the dashboard, and whether a form really came from it.

A visitor comes in with the session cookie that a sign-in link gave them, or because the host app's
`dashboard_auth` callback admits them.
"""

import hmac
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode

from flask import abort, after_this_request, current_app, g, redirect, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.wrappers import Response

from pseudocron.context import EXTENSION
from pseudocron.dashboard import DashboardUser, outside
from pseudocron.dashboard.host_login import HostLogin
from pseudocron.model.job import storable
from pseudocron.runtime import Runtime
from pseudocron.web import tokens

SESSION_LIFETIME = 12 * 3600
_NAME_BYTES = 100  # a session's token holds the name


class Access:
    """The dashboard's gate: sessions, sign-in links and form tokens."""

    def __init__(self, runtime: Runtime) -> None:
        callback = runtime.settings.dashboard_auth
        self._host = HostLogin(runtime, callback) if callback else None
        self._runtime = runtime

    def refusal(self) -> Response | None:
        """None if the visitor may come in.

        Then `g.who` names them, and `g.read_only` says whether they may only view. A link sets `g.session`,
        and a `DashboardUser` is `g.user`.
        """
        g.session, g.user, g.read_only = None, None, False
        if request.endpoint == "static" and (self._signed_sessions() or self._signed_link()):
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
            return _refuse(answer)
        g.who, g.admitted = "someone (dashboard)", True
        if isinstance(answer, DashboardUser):
            g.user, g.who, g.read_only = answer, _name(answer), bool(answer.read_only)
        return None

    def _signed_link(self) -> tokens.Token | None:
        return tokens.read(self._runtime, "sign-in", request.args.get("token", ""))

    def _signed_sessions(self) -> list[tokens.Token]:
        # Every site's cookie is tried. The name of ours needs the secret, and a stranger must cause no read.
        texts = [text for name, text in request.cookies.items() if name.startswith("pseudocron_session")]
        return [session for text in texts if (session := tokens.read(self._runtime, "session", text))]

    def _live_session(self) -> tokens.Token | None:
        for session in self._signed_sessions():
            g.may_see_errors = True  # so that they are told if the store fails on the next line
            if tokens.is_live(self._runtime, session):
                return session
        return None

    def form_token(self) -> str:
        """The CSRF token. It is signed, so a sibling domain that plants our cookie cannot forge it."""
        if "browser" not in g:
            g.browser = g.session.spent_key if g.session else read_cookie("browser")
            g.browser = g.browser or write_cookie("browser", secrets.token_hex(16))
        return tokens.mac(self._runtime, "form", g.browser)

    def check_change(self) -> None:
        if g.read_only and request.endpoint != "sign-out":
            abort(403, f"You are signed in as {g.who}, who may only view this dashboard.")
        given = request.form.get("csrf", "")
        if _is_foreign() or not hmac.compare_digest(given.encode(), self.form_token().encode()):
            abort(403, "That form is out of date or came from another site.")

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
            why = "This sign-in link has been used or revoked. A link works once."
        else:
            why = "This sign-in link has expired, or is not for this site."
        return outside.page(403, "This link does not work", why, how_to_sign_in=True)

    def sign_out(self) -> Response:
        if request.method != "POST":  # a login page sends the visitor back here, if their session had ended
            return redirect("./", 303)
        if g.session:
            tokens.spend(self._runtime, g.session)
            write_cookie("session", "", 0)
            return outside.page(200, "You have signed out", how_to_sign_in=True)
        if not (self._host and g.user and g.user.sign_out):
            abort(400, "You came in by the app's own login, so sign out there.")
        if (reply := self._host.sign_out()) is not None:
            g.host_answered = True
            return reply
        return outside.page(200, "You have signed out", link=("Sign in again", "./"))


def _is_foreign() -> bool:
    # Origin is not compared with Host, which a proxy may have rewritten.
    return request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")


def _name(user: DashboardUser) -> str:
    return storable(str(user.name), 200) or "someone (dashboard)"


def _refuse(answer: DashboardUser | bool | None) -> Response:
    if answer is None:
        return outside.page(403, "You are not signed in to this dashboard", how_to_sign_in=True)
    right = "see this page" if request.method in ("GET", "HEAD") else "make changes here. Nothing was changed"
    if isinstance(answer, DashboardUser):
        why = f"You are signed in as {_name(answer)}, but do not have the right to {right}."
        back = (answer.back_label, answer.back_url) if answer.back_url else None
        return outside.page(403, "Not allowed", why, link=back)
    why = f"You do not have the right to {right}. Sign in to the app as someone who has it."
    return outside.page(403, "Not allowed", why, how_to_sign_in=True)


def _cookie_name(name: str) -> str:
    """A browser shares cookies among the ports of a host, so each site has its own names."""
    return f"pseudocron_{name}_{tokens.mac(current_app.extensions[EXTENSION], 'cookie', '')[:8]}"


def read_cookie(name: str) -> str:
    return request.cookies.get(_cookie_name(name), "")


def write_cookie(name: str, value: str, lifetime: int | None = None) -> str:
    name = _cookie_name(name)

    @after_this_request
    def send(response: Response) -> Response:
        # With no path, a browser keeps the cookie to the dashboard's folder, whatever prefix it sees.
        response.set_cookie(
            name, value, lifetime, path=None, secure=_over_tls(), httponly=True, samesite="Lax"
        )
        return response

    return value


def _over_tls() -> bool:
    # These headers need no trust: a visitor who fakes one only makes their own cookie stricter.
    proto = request.headers.get("X-Forwarded-Proto", "")
    forwarded = request.headers.get("Forwarded", "").replace('"', "")
    return request.is_secure or proto.lower().startswith("https") or "proto=https" in forwarded.lower()
