"""Logging that reaches both the `pseudocron` logger and the handlers on a Flask app's logger."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from pseudocron.context import running
from pseudocron.model.errors import StoreError

if TYPE_CHECKING:
    from flask import Flask

Result = TypeVar("Result")

# Report a failure through `Log`. A direct call on these is silent once `dictConfig` has disabled them.
logger = logging.getLogger("pseudocron")
job_logger = logging.getLogger("pseudocron.job")


class JobFields(logging.Filter):
    """A logging filter that gives every record `job_id`, `hook` and `attempt` (None outside a job).

    Add it to a handler: `handler.addFilter(JobFields())`.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        """Add the fields that the record lacks. No record is dropped."""
        run = running.get()
        for name, value in (run.log_fields if run else dict.fromkeys(("job_id", "hook", "attempt"))).items():
            record.__dict__.setdefault(name, value)
        return True


def lineage(first: logging.Logger) -> Iterator[logging.Logger]:
    """A logger, and those that it passes records on to."""
    yield first
    if first.propagate and first.parent:
        yield from lineage(first.parent)


def _passes_level(source: logging.Logger, level: int) -> bool:
    """`isEnabledFor`, without its look at `disabled`."""
    return level >= source.getEffectiveLevel() and level > source.manager.disable


def _handle(source: logging.Logger, record: logging.LogRecord) -> None:
    """`handle`, without its look at `disabled`."""
    if passed := source.filter(record):  # from Python 3.12, a filter may return a replacement
        source.callHandlers(passed if isinstance(passed, logging.LogRecord) else record)


class Log:
    """Logs even if our loggers are `disabled`. A level, a filter or `logging.disable` still silences them.

    By default, `dictConfig` and `fileConfig` disable each logger that exists and that they do not name.
    """

    def __init__(self, app: "Flask | None") -> None:
        self._app = app
        self._said: dict[str, float] = {}

    def __call__(
        self,
        level: int,
        message: str,
        *args: object,
        error: BaseException | None = None,
        job: dict[str, Any] | None = None,
    ) -> None:
        source = job_logger if job else logger
        ours = _passes_level(source, level)
        theirs = self._app_handlers(source, level)
        if not ours and not theirs:
            return
        info = (type(error), error, error.__traceback__) if error is not None else None
        record = source.makeRecord(source.name, level, __file__, 0, message, args, info, extra=job)
        # With no handler of its own, a logger prints to stderr, which would repeat Flask's handler.
        if ours and (source.hasHandlers() or not theirs):
            _handle(source, record)
        served = {handler for one in lineage(source) for handler in one.handlers} if ours else ()
        for handler in theirs:
            if level >= handler.level and handler not in served:
                handler.handle(record)

    def _app_handlers(self, source: logging.Logger, level: int) -> list[logging.Handler]:
        if not (app := self._app):
            return []
        # Flask configures `app.logger` at its first use. A notice at start must not cause that, since the
        # app may not have set up its logging yet.
        serious = level >= (logging.WARNING if source is job_logger else logging.ERROR)
        theirs = app.logger if serious or app.debug else logging.getLogger(app.name)
        has_level = source.level or logger.level
        if not (_passes_level(source, level) if has_level else theirs.isEnabledFor(level)):
            return []
        loggers = list(lineage(theirs))
        if logging.root not in lineage(source):  # the app has turned `propagate` off for our records
            loggers = [one for one in loggers if one is not logging.root]
        return [handler for one in loggers for handler in one.handlers]

    def guard(self, doing: str, work: Callable[[], Result]) -> Result | None:
        """Call `work` where there is no caller to raise to. If it fails, log that and return None."""
        try:
            return work()
        except StoreError as error:
            self.seldom("store", logging.ERROR, "Cannot %s: %s", doing, error)
        except Exception as error:
            self.seldom(doing, logging.ERROR, "Cannot %s", doing, error=error)
        return None

    def clean_up_failed(self, error: BaseException) -> None:
        """Only log an error from the app's teardown: the handler has run, and must not run again for it."""
        message = "The app's clean-up around a job raised. The job's outcome is not affected"
        self.seldom(f"teardown {type(error).__name__}", logging.ERROR, message, error=error)

    def said_lately(self, topic: str) -> bool:
        return time.monotonic() < self._said.get(topic, 0)

    def seldom(
        self, topic: str, level: int, message: str, *args: object, error: BaseException | None = None
    ) -> None:
        """Log at most once a minute on a topic, for troubles that repeat."""
        if not self.said_lately(topic):
            if len(self._said) > 1000:
                self._said.clear()
            self._said[topic] = time.monotonic() + 60
            self(level, message, *args, error=error)
