"""The default `dashboard_auth` of a Django project: its own login, and two permissions."""

from functools import cache, partial
from typing import Any

import flask
from django.conf import global_settings, settings
from django.contrib import auth
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.urls import (
    NoReverseMatch,
    ResolverMatch,
    get_resolver,
    is_valid_path,
    re_path,
    reverse,
    set_urlconf,
)
from werkzeug.wrappers import Response

from pseudocron.dashboard import DashboardUser
from pseudocron.dashboard.host_login import pass_on_cookies
from pseudocron.django.paths import site_path
from pseudocron.web.loopback import PREFIX

VIEW = "pseudocron.view_dashboard"
CHANGE = "pseudocron.change_dashboard"

_ADMITTED = "pseudocron.admitted"
_SIGNING_OUT = "pseudocron.signing_out"


def may_use_dashboard(*, signing_out: bool = False) -> DashboardUser | Response | None:
    """Sends the request through the project's middleware, so that it is judged as for any other view."""
    verdict: list[DashboardUser | None] = []
    environ = {**flask.request.environ, _ADMITTED: verdict, _SIGNING_OUT: signing_out}
    response = Response.from_app(_handler(), environ, buffered=True)
    if verdict and response.status_code == 200:  # middleware may refuse after the view, too
        pass_on_cookies(response)
        return verdict[0]
    return response


def _view(request: Any) -> Any:
    user, verdict = getattr(request, "user", None), None
    if request.environ[_SIGNING_OUT]:
        auth.logout(request)
    elif user is not None and user.is_authenticated:
        verdict = _dashboard_user(request)
    elif user is not None and (login_url := _login_url()):
        from django.contrib.auth.views import redirect_to_login  # imports models

        # Not the request's own path, which may be one that the session's cookie never reaches.
        page = request.get_full_path_info().partition(PREFIX)[2]
        return redirect_to_login(f"{site_path()}{PREFIX}{page}", login_url)
    request.environ[_ADMITTED].append(verdict)
    return HttpResponse()


_view.csrf_exempt = True  # type: ignore[attr-defined]  # the dashboard's forms have their own token
_view.login_required = False  # type: ignore[attr-defined]  # it finds the login page itself


def _dashboard_user(request: Any) -> DashboardUser:
    user = request.user
    may_change = user.has_perm(CHANGE)
    admin = _admin_url("index") if getattr(user, "is_staff", False) else None
    by_session = auth.SESSION_KEY in getattr(request, "session", ())  # a token or a header cannot be ended
    return DashboardUser(
        user.get_username(),
        allowed=may_change or user.has_perm(VIEW),
        read_only=not may_change,
        back_url=admin or f"{site_path()}/",
        back_label="Back to the admin" if admin else "Back to the site",
        sign_out=partial(may_use_dashboard, signing_out=True) if by_session else None,
    )


def _login_url() -> str | None:
    """A new project has no page at the default LOGIN_URL, but it has the admin's."""
    if settings.LOGIN_URL != global_settings.LOGIN_URL or is_valid_path(settings.LOGIN_URL):
        return str(settings.LOGIN_URL)
    return _admin_url("login")


def _admin_url(page: str) -> str | None:
    try:
        return str(reverse(f"admin:{page}"))
    except NoReverseMatch:
        return None


class _Handler(WSGIHandler):
    def resolve_request(self, request: Any) -> Any:
        # Middleware may resolve the path itself. Django resets this for each request.
        set_urlconf(_with_dashboard(getattr(request, "urlconf", None) or settings.ROOT_URLCONF))
        request.resolver_match = ResolverMatch(_view, (), {})
        return request.resolver_match


@cache
def _with_dashboard(urlconf: Any) -> type:
    patterns = [re_path(f"^(?:.*/)?{PREFIX[1:]}", _view), *get_resolver(urlconf).url_patterns]
    return type("URLConf", (), {"urlpatterns": patterns})


@cache
def _handler() -> Any:
    return _Handler()
