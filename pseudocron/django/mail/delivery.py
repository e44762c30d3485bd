"""The job that sends a mail with the real backend, and what each failure means for it.

An error or its traceback may quote the mail. So none leaves `_deliver`, and the job raises one of its own.
"""

import logging
import smtplib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.conf import settings
from django.core import mail
from django.utils.module_loading import import_string

from pseudocron.api.task import task
from pseudocron.attempt.current import current_job
from pseudocron.context import current_runtime
from pseudocron.django import MAIL_TASK
from pseudocron.django.mail import content
from pseudocron.model.errors import Fail

Addresses = Sequence[str | None]  # Django leaves out the empty ones

_ANYMAIL_REFUSALS = "invalid", "rejected", "failed"
_TEMPORARY_HTTP = 408, 429


class DeliveryError(Exception):
    """The mail did not reach everyone, and a later attempt may."""


@dataclass
class Report:
    """What has become of a mail so far. Each attempt stores one, as a step."""

    accepted: list[str] = field(default_factory=list)  # by an SMTP server
    refused: dict[str, str] = field(default_factory=dict)  # by an SMTP server, for good; with its reply
    dropped: dict[str, str] = field(default_factory=dict)  # by a provider that took the mail for the others
    error: str = ""
    permanent: bool = False


def options_of(alias: str | None) -> dict[str, Any]:
    """Only a mailer of Django 6.1's MAILERS has an alias."""
    return dict(settings.MAILERS[alias].get("OPTIONS", {})) if alias else {}


def configuration(alias: str | None) -> tuple[str, dict[str, Any]]:
    """The path of the real backend, and its options."""
    options = options_of(alias)
    return options.pop("email_backend", current_runtime().settings.email_backend), options


def real_backend(alias: str | None, fail_silently: bool = False) -> Any:
    path, options = configuration(alias)
    if fail_silently:
        options["fail_silently"] = True
    return import_string(path)(alias=alias, **options) if alias else mail.get_connection(path, **options)


@task(name=MAIL_TASK)
def send_mail(
    message_id: str,
    subject: object = "",
    to: Addresses = (),
    cc: Addresses = (),
    bcc: Addresses = (),
    from_email: str | None = None,
    mailer: str | None = None,
) -> Any:
    """The args win over the stored mail, since an operator may have corrected them."""
    job = current_job()
    fields = {"subject": subject, "to": to, "cc": cc, "bcc": bcc, "from_email": from_email}
    earlier = [Report(**stored) for _, stored in job.steps]
    report = earlier[-1] if earlier else Report()
    if not earlier or report.error or report.refused:
        # When a person retries the job, its attempts start again, and refused addresses get another try.
        refused = report.refused if job.attempt > 1 else {}
        report = job.step(
            f"delivery {len(earlier) + 1}", _deliver, mailer, message_id, fields, report.accepted, refused
        )
    if report.error or report.refused:
        text = "; ".join(filter(None, [report.error, _listed(report.refused)]))
        if report.accepted:
            text += f". The other {len(report.accepted)} will not get it again"
        raise DeliveryError(text) if report.error and not report.permanent else Fail(text)
    if report.dropped:
        job.site.log(logging.WARNING, "Job %s sent its mail, but not to %s", job.id, _listed(report.dropped))
        return {"not_sent_to": report.dropped}
    return None


def _listed(reasons: dict[str, str]) -> str:
    return "; ".join(f"{address}: {reason}" for address, reason in reasons.items())


def _deliver(
    mailer: str | None, message_id: str, fields: dict[str, Any], accepted: list[str], refused: dict[str, str]
) -> Report:
    report, backend = Report(list(accepted), dict(refused)), None
    try:
        message = content.read(current_job(), message_id, fields)
        backend = real_backend(mailer)
        backend.open()
    except Exception as error:
        report.error, report.permanent = _describe(error, in_full=True), _is_permanent(error)
    else:
        _send(backend, message, report)
    finally:
        with suppress(Exception):  # the mail may be sent by now, and must not be again
            if backend is not None:
                backend.close()
    return report


def _send(backend: Any, message: content.QueuedMessage, report: Report) -> None:
    if is_smtp := isinstance(getattr(backend, "connection", None), smtplib.SMTP):
        backend.connection = _RecordingConnection(backend.connection, report)
    try:
        if backend.send_messages([message]) == 0:
            raise Fail("The backend did not send it, and gave no reason")
    except Exception as error:
        report.error = _describe(error, in_full=is_smtp and _is_about_the_envelope(error))
        # A backend raises these for a mail that it cannot build, and will do so each time.
        is_malformed = isinstance(error, ValueError | TypeError) and not isinstance(error, OSError)
        report.permanent = is_malformed or _is_permanent(error)
    if status := vars(message).get("anymail_status"):
        recipients = status.recipients.items()
        dropped = {address: one.status for address, one in recipients if one.status in _ANYMAIL_REFUSALS}
        if len(dropped) < len(recipients):  # the provider has it, even if a receiver of `post_send` raised
            report.dropped, report.error = dropped, ""
        elif dropped:
            report.error, report.permanent = _listed(dropped), True


class _RecordingConnection:
    """Stands for the SMTP connection of a backend that this attempt has made for itself.

    If a server takes a mail for some recipients and refuses others, Django's backend reports a success.
    """

    def __init__(self, connection: smtplib.SMTP, report: Report) -> None:
        self._connection, self._report = connection, report
        self._settled = {*report.accepted, *report.refused}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def sendmail(self, from_addr: str, to_addrs: list[str], *args: Any, **options: Any) -> Any:
        report, wanted = self._report, [one for one in to_addrs if one not in self._settled]
        if not wanted:
            return {}
        try:
            refusals = self._connection.sendmail(from_addr, wanted, *args, **options)
            report.accepted += [one for one in wanted if one not in refusals]
        except smtplib.SMTPRecipientsRefused as error:
            refusals = error.recipients
        deferred: dict[str, str] = {}
        for address, (code, reply) in refusals.items():
            reasons = report.refused if code >= 500 else deferred
            reasons[address] = f"{code} {reply.decode(errors='replace')}"
        report.error = _listed(deferred)
        return refusals


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        return all(code >= 500 for code, _ in error.recipients.values())
    if isinstance(error, smtplib.SMTPResponseException):
        return error.smtp_code >= 500
    if isinstance(status := getattr(error, "status_code", None), int):  # of HTTP, from a provider's API
        return 400 <= status < 500 and status not in _TEMPORARY_HTTP
    return isinstance(error, Fail)


def _is_about_the_envelope(error: Exception) -> bool:
    """For an SMTP backend. Its server has not seen the mail before the reply to DATA."""
    if isinstance(error, OSError):  # as all of smtplib's errors are
        return not isinstance(error, smtplib.SMTPDataError)
    return isinstance(error, ValueError) and str(error).startswith("Invalid address")


def _describe(error: Exception, *, in_full: bool) -> str:
    if isinstance(error, Fail):
        return str(error)
    if in_full:
        return f"{type(error).__name__}: {error}"
    code = getattr(error, "smtp_code", None) or getattr(error, "status_code", None)
    kind = f"{type(error).__name__} {code or ''}".strip()
    return f"{kind} (its text is left out, since it may quote the mail)"
