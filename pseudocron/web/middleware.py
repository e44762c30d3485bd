"""What every request passes through."""

from collections.abc import Callable, Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.wsgi import ClosingIterator

from pseudocron.runtime import Runtime
from pseudocron.web.endpoints import PING_PATH, TOKEN_KEY, answer
from pseudocron.web.loopback import PREFIX, RUN_PATH
from pseudocron.web.trigger import Trigger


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


def in_place_of(app: object, middleware: Callable[..., Any]) -> Any:
    """`middleware`, with the attributes of `app`."""

    class Middleware(Wrapper):
        __call__ = staticmethod(middleware)  # a method that called it would cost each request a frame

    wrapper = Middleware()
    wrapper._wrapped = app
    return wrapper


def wrap(
    app: WSGIApplication, runtime: Runtime, dashboard: Callable[[Runtime], WSGIApplication]
) -> WSGIApplication:
    """`dashboard` builds the app that answers everything else under `PREFIX`."""
    hint = runtime.hint

    # A closure, since this is the one function whose every nanosecond a visitor pays for.
    def middleware(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if monotonic() < hint.at and PREFIX not in environ.get("PATH_INFO", ""):
            return app(environ, start_response)
        return attend(environ, start_response)

    def attend(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "")
        if starts_run(path, TOKEN_KEY in environ):
            reply = answer(runtime, environ, start_response, ping=path == PING_PATH)
            return [] if environ["REQUEST_METHOD"] == "HEAD" else reply
        afterwards = visit(runtime, environ) if monotonic() >= hint.at else None
        response = (runtime.per_process(dashboard) if is_under_prefix(path) else app)(environ, start_response)
        return ClosingIterator(response, afterwards) if afterwards else response

    return middleware


def starts_run(path: str, has_token: bool) -> bool:
    # A prefix that a proxy would have stripped is still on a request sent straight to the socket.
    return path in (RUN_PATH, PING_PATH) or (path.endswith(RUN_PATH) and has_token)


def is_under_prefix(path: str) -> bool:
    return path == PREFIX or path.startswith(f"{PREFIX}/")


def visit(runtime: Runtime, environ: WSGIEnvironment) -> Callable[[], None] | None:
    """Raises nothing: the page must be served even on a host that allows no more threads."""
    return runtime.log.guard("look for due jobs", lambda: runtime.per_process(Trigger).visit(environ))
