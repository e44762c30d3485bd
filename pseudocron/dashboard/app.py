"""The dashboard's own Flask app: its routes, its gate, and its error pages.

Every page is directly under the prefix, and every link and redirect is relative. So the dashboard never
needs to know the scheme, host or mount point under which a browser sees it.
"""

import logging
from collections.abc import Callable
from functools import partial

from flask import Flask, g, redirect, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import Forbidden, HTTPException
from werkzeug.wrappers import Response

from pseudocron.context import EXTENSION
from pseudocron.dashboard import jobs, layout, outside, overview, schedules, tasks
from pseudocron.dashboard.access import Access
from pseudocron.model.errors import InvalidInput, JobNotFound, StoreError, WrongState
from pseudocron.monitor import endpoints
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry
from pseudocron.web.loopback import PREFIX

_View = Callable[[Runtime], ResponseReturnValue]
_PAGES: dict[str, tuple[_View, _View | None]] = {
    "": (overview.show, tasks.change),
    "tasks": (tasks.index, tasks.change),
    "jobs": (jobs.index, jobs.change),
    "job": (jobs.show, jobs.change),
    "progress": (jobs.live, None),
    "bulk": (jobs.show_bulk, jobs.continue_bulk),
    "failures": (jobs.failures, None),
    "review": (jobs.review, jobs.change),
    "schedules": (schedules.index, schedules.change),
}
_CHECK_THEIR_OWN_TOKEN = ("sign-in", "health", "metrics")
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src 'self' {outside.STYLE_SOURCE}; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "X-Robots-Tag": "noindex",
}


def create_app(runtime: Runtime) -> Flask:
    app = Flask(__name__, static_url_path=f"{PREFIX}/static")
    app.config["MAX_CONTENT_LENGTH"] = 100_000
    app.url_map.merge_slashes = False  # its redirect would be absolute
    app.extensions[EXTENSION] = runtime
    registry.discover()  # its pages list the tasks, perhaps before this process has looked for work
    access = Access(runtime)
    layout.install(app, runtime, access)

    route = partial(app.add_url_rule, provide_automatic_options=False)
    for path, (show, change) in _PAGES.items():
        route(f"{PREFIX}/{path}", path or "overview", partial(show, runtime))
        if change:
            route(f"{PREFIX}/{path}", f"change-{path}", partial(change, runtime), methods=["POST"])
    route(f"{PREFIX}/sign-in", "sign-in", access.sign_in, methods=["GET", "POST"])
    route(f"{PREFIX}/sign-out", "sign-out", access.sign_out, methods=["GET", "POST"])
    route(f"{PREFIX}/health", "health", lambda: endpoints.health(runtime, request))
    route(f"{PREFIX}/metrics", "metrics", lambda: endpoints.metrics(runtime, request))

    @app.before_request
    def gate() -> Response | None:
        if request.endpoint in _CHECK_THEIR_OWN_TOKEN:
            return None
        if request.path == PREFIX:  # without the slash, some browsers do not send our cookie
            return redirect(f".{PREFIX}/")
        if (refusal := access.refusal()) is None and request.method not in ("GET", "HEAD"):
            access.check_change()
        return refusal

    app.after_request(_protect)
    app.register_error_handler(Exception, partial(_explain, runtime))
    return app


def _protect(response: Response) -> Response:
    # Static files have their version in the address, so a browser may keep them.
    lasting = "admitted" in g and request.endpoint == "static" and response.status_code < 400
    response.headers["Cache-Control"] = "private, max-age=31536000" if lasting else "no-store"
    if "host_answered" not in g:  # the host's login page has its own scripts and styles
        response.headers.update(_HEADERS)
    return response


def _explain(runtime: Runtime, error: Exception) -> ResponseReturnValue:
    status, title, detail = 500, "Something went wrong", "The cause is in the application's log."
    if isinstance(error, StoreError):
        status, title, detail = 503, "The store is not answering", str(error)
        runtime.log.seldom("store", logging.ERROR, "The dashboard cannot use the store: %s", error)
    elif isinstance(error, JobNotFound):
        status, title, detail = 404, "No such job", "It may have been deleted, or pruned from history."
    elif isinstance(error, WrongState):
        status, title, detail = 409, "Nothing was changed", f"{error}."
    elif isinstance(error, InvalidInput):
        status, title, detail = 400, "Bad Request", str(error)
    elif isinstance(error, Forbidden):
        status, title, detail = 403, "Nothing was changed", error.description
    elif isinstance(error, HTTPException):
        status, title, detail = error.code or 500, error.name, error.description or ""
    else:
        runtime.log(logging.ERROR, "The dashboard failed on %r", request.path, error=error)
    if "admitted" not in g:
        if "may_see_errors" not in g or request.endpoint == "sign-in":
            return outside.page(status, title)
        detail = "The cause is in the application's log."  # no details, since the session may be revoked
    no_forms = not runtime.signer.ready  # a form's token would have to read the secret from the store
    return render_template("error.html", title=title, detail=detail, status=status, no_forms=no_forms), status
