"""Mailing `ADMINS` about a job that has failed for good, as Django does about a view that raises."""

import logging

from django.utils.log import AdminEmailHandler

from pseudocron.django import handlers
from pseudocron.jobs.job import Job
from pseudocron.log import job_logger, lineage

_MESSAGE = "The job %s (%s) has failed: %s"


def mail_admins(_: object, job: Job, error: BaseException | None = None) -> None:
    """A receiver of `job_failed`. It uses the project's own handlers, so their filters apply.

    The record goes to those alone, since the failure is in the log already.
    """
    if job.state != "failed" or handlers.is_logged_by_django(job):
        return
    if error and _mailers(job_logger):
        return  # they have had our line in the log
    info = (type(error), error, error.__traceback__) if error else None
    words = job.name, job.id, (job.error or "").partition("\n")[0][:200]
    record = job_logger.makeRecord(job_logger.name, logging.ERROR, __file__, 0, _MESSAGE, words, info)
    for handler in _mailers(logging.getLogger("django.request")):
        if record.levelno >= handler.level:
            handler.handle(record)


def _mailers(logger: logging.Logger) -> set[logging.Handler]:
    found = (handler for one in lineage(logger) for handler in one.handlers)
    return {handler for handler in found if isinstance(handler, AdminEmailHandler)}
