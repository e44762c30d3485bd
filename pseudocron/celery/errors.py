"""The error for what Celery can do and pseudocron cannot."""

from pseudocron.model.errors import PseudoCronError


class NotSupported(PseudoCronError, NotImplementedError):
    """The call needs a broker or a Celery worker. Nothing was done."""
