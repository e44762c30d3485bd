"""Flask's contexts around a job, and the `flask cron` command. This is imported only for a Flask app."""

from importlib import import_module
from typing import Any

import click
from flask import Flask
from flask.ctx import AppContext
from flask.globals import app_ctx

from pseudocron.log import Log

# Despite the underscore, this is Flask's documented way to the object behind a proxy.
_active_context = app_ctx._get_current_object  # type: ignore[attr-defined]


class FlaskContext:
    """A fresh app context, and with `base_url` a request context too.

    Flask calls the teardown hooks, as after a request. Before 3.2, it stops at the first that raises.
    With its first three arguments given, this class is a link of a job's chain.
    """

    __slots__ = ("_app_context", "_log", "_request_context")

    def __init__(self, app: Flask, base_url: str | None, log: Log, _attempt: object = None) -> None:
        self._log = log
        self._app_context = app.app_context()
        self._request_context = None
        if base_url:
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
                if self._request_context or _active_context() is not self._app_context:
                    self._pop_inner(error)
            finally:
                self._app_context.pop(error)
        except* (Exception, SystemExit) as group:  # Flask 3.2 raises the hooks' errors as a group
            for failure in group.exceptions:
                self._log.clean_up_failed(failure)

    def _pop_inner(self, error: BaseException | None) -> None:
        try:
            self._pop_leftovers(error)
        finally:
            if self._request_context:
                self._request_context.pop(error)

    def _pop_leftovers(self, error: BaseException | None) -> None:
        """A handler may have pushed app contexts of its own and left them there."""
        active = _active_context
        if (leftover := active()) is not self._app_context:
            try:
                leftover.pop(error)
            finally:
                if active() is not leftover:
                    self._pop_leftovers(error)


class CronCommand(click.Command):
    """Stands for the command line until it is called, so that a site that serves pages never loads that."""

    def __init__(self) -> None:
        super().__init__("cron", help="Inspect and run background jobs and schedules.")

    def make_context(self, *args: Any, **options: Any) -> click.Context:
        group: click.Group = import_module("pseudocron.cli").flask_group
        return group.make_context(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        return ctx.command.invoke(ctx)
