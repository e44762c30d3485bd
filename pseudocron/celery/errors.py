"""The error for what Celery can do and pseudocron cannot."""

from pseudocron import context
from pseudocron.model.errors import PseudoCronError


class NotSupported(PseudoCronError, NotImplementedError):
    """The call needs a broker or a Celery worker. Nothing was done."""


def command() -> str:
    """What advice calls the command line. A Celery app may be used before there is a PseudoCron."""
    runtimes = context.candidates()
    return runtimes[-1].command if runtimes else "pseudocron"
