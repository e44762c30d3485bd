"""The default `dashboard_auth` of a Django project: its own login, and two permissions."""

from functools import cache
from typing import Any

import flask
from django.conf import global_settings, settings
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
from pseudocron.web.loopback import PREFIX

VIEW = "pseudocron.view_dashboard"
CHANGE = "pseudocron.change_dashboard"

_ADMITTED = "pseudocron.admitted"


def may_use_dashboard() -> DashboardUser | Response | None:
    """Sends the request through the project's middleware, so that it is judged as for any other view."""
    verdict: list[DashboardUser | None] = []
    response = Response.from_app(_handler(), {**flask.request.environ, _ADMITTED: verdict}, buffered=True)
    if verdict and response.status_code == 200:  # middleware may refuse after the view, too
        return verdict[0]
    return response


def _view(request: Any) -> Any:
    user = getattr(request, "user", None)
    if user is not None and user.is_authenticated:
        enough = (VIEW, CHANGE) if request.method in ("GET", "HEAD") else (CHANGE,)
        allowed = any(user.has_perm(permission) for permission in enough)
        request.environ[_ADMITTED].append(DashboardUser(user.get_username(), allowed=allowed))
    elif user is not None and (login_url := _login_url()):
        from django.contrib.auth.views import redirect_to_login  # imports models

        return redirect_to_login(request.get_full_path(), login_url)
    else:
        request.environ[_ADMITTED].append(None)
    return HttpResponse()


_view.csrf_exempt = True  # type: ignore[attr-defined]  # the dashboard's forms have their own token
_view.login_required = False  # type: ignore[attr-defined]  # it finds the login page itself


def _login_url() -> str | None:
    """A new project has no page at the default LOGIN_URL, but it has the admin's."""
    if settings.LOGIN_URL != global_settings.LOGIN_URL or is_valid_path(settings.LOGIN_URL):
        return str(settings.LOGIN_URL)
    try:
        return str(reverse("admin:login"))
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
    patterns = [re_path(f"^{PREFIX[1:]}", _view), *get_resolver(urlconf).url_patterns]
    return type("URLConf", (), {"urlpatterns": patterns})


@cache
def _handler() -> Any:
    return _Handler()
