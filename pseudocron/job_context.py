"""What a web framework sets up and cleans up around a request, done around a job.

An error in the clean-up is logged and goes no further: the handler has run, and must not run again for it.
"""

import logging
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from pseudocron.log import Log

if TYPE_CHECKING:
    from flask import Flask


def _report(log: Log, error: BaseException) -> None:
    message = "The app's clean-up around a job raised. The job's outcome is not affected"
    log.seldom(f"teardown {type(error).__name__}", logging.ERROR, message, error=error)


@cache
def _active_context_getter() -> Callable[[], Any]:
    """Flask is imported only for a Flask app, and an import statement would slow each job."""
    from flask.globals import app_ctx

    # Despite the underscore, this is Flask's documented way to the object behind a proxy.
    return app_ctx._get_current_object  # type: ignore[attr-defined,no-any-return]


class FlaskContext:
    """A fresh app context, and with `base_url` a request context too.

    Flask calls the teardown hooks, as after a request. Before 3.2, it stops at the first that raises.
    """

    __slots__ = ("_app_context", "_log", "_request_context")

    def __init__(self, app: "Flask", base_url: str | None, log: Log) -> None:
        self._log = log
        self._app_context = app.app_context()
        self._request_context = None
        if base_url:
            from flask.ctx import AppContext

            context = app.test_request_context(base_url=base_url)
            if isinstance(context, AppContext):  # from Flask 3.2, one context is both
                self._app_context = context
            else:  # alone, it would share an app context that the caller has pushed
                self._request_context = context

    def __enter__(self) -> None:
        # Flask runs the app's code once a context is in place, so a push that raises needs its pop too.
        request_context, self._request_context = self._request_context, None
        try:
            self._app_context.push()
            if request_context:
                self._request_context = request_context
                request_context.push()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            try:
                if self._request_context or _active_context_getter()() is not self._app_context:
                    self._pop_inner(error)
            finally:
                self._app_context.pop(error)
        except* (Exception, SystemExit) as group:  # Flask 3.2 raises the hooks' errors as a group
            for failure in group.exceptions:
                _report(self._log, failure)

    def _pop_inner(self, error: BaseException | None) -> None:
        try:
            self._pop_leftovers(error)
        finally:
            if self._request_context:
                self._request_context.pop(error)

    def _pop_leftovers(self, error: BaseException | None) -> None:
        """A handler may have pushed app contexts of its own and left them there."""
        active = _active_context_getter()
        if (leftover := active()) is not self._app_context:
            try:
                leftover.pop(error)
            finally:
                if active() is not leftover:
                    self._pop_leftovers(error)


class DjangoContext:
    """Django drops old and broken connections around each request, and a job needs the same."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def __enter__(self) -> None:
        self._drop_connections()

    def __exit__(self, *_: object) -> None:
        self._drop_connections()

    def _drop_connections(self) -> None:
        if not sys.modules["django.conf"].settings.configured:
            return
        for connection in sys.modules["django.db"].connections.all(initialized_only=True):
            if connection.in_atomic_block:  # as in a TestCase that drains the queue
                continue
            try:
                connection.close_if_unusable_or_obsolete()
            except Exception as error:
                _report(self._log, error)
