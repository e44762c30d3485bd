"""The email backend that queues each message as a job."""

import logging
from collections.abc import Iterable
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.module_loading import import_string

from pseudocron.api import queue
from pseudocron.args.values import encode
from pseudocron.context import current_runtime
from pseudocron.django import APP, MAIL_TASK
from pseudocron.django.mail import content, delivery
from pseudocron.jobs.enqueue import FirstMessages
from pseudocron.model.errors import InvalidInput, PseudoCronError


class EmailBackend(BaseEmailBackend):
    """Queues each message. A job then sends it with the backend that `email_backend` names."""

    def __init__(self, fail_silently: bool = False, *, alias: str | None = None, **options: Any) -> None:
        super().__init__(alias=alias)
        self.fail_silently, self.alias = fail_silently, alias
        if not apps.is_installed(APP):
            raise ImproperlyConfigured(f'pseudocron\'s EmailBackend needs "{APP}" in INSTALLED_APPS.')
        if issubclass(import_string(delivery.configuration(alias)[0]), EmailBackend):
            raise ImproperlyConfigured("email_backend must name the backend that really sends the mail.")
        configured = delivery.options_of(alias)
        if given := [
            name
            for name, value in options.items()
            if value is not None and value != configured.get(name) and not name.startswith("_")
        ]:
            raise InvalidInput(
                f"A queued mail is sent with the project's settings, so it cannot have its own "
                f"{', '.join(given)}. {content.SEND_DIRECTLY}"
            )

    def send_messages(self, email_messages: Iterable[Any]) -> int:
        """Returns how many were queued."""
        return sum(self._send(message) for message in email_messages if message.recipients())

    def _send(self, message: Any) -> int:
        if _is_for_admins(message):
            # It may report that the database is down or that a mail has failed. Queued, the first would be
            # lost, and the second could fail in turn and be reported for ever.
            return delivery.real_backend(self.alias, self.fail_silently).send_messages([message]) or 0
        runtime = current_runtime()
        try:
            shown, chunks = content.pack(message)
            args = encode(shown | ({"mailer": self.alias} if self.alias else {}))
            queue.add(
                runtime, MAIL_TASK, [args], {}, FirstMessages([(content.MESSAGE, one) for one in chunks])
            )
        except PseudoCronError as error:
            if not self.fail_silently:
                raise
            runtime.log(logging.ERROR, "A mail was not queued: %s", str(error))
            return 0
        return 1


def _is_for_admins(message: Any) -> bool:
    """Whether it is addressed as `mail_admins` does it. Before Django 6.0, each admin is a pair."""
    admins = [one if isinstance(one, str) or len(one) != 2 else one[1] for one in settings.ADMINS]
    return bool(message.from_email == settings.SERVER_EMAIL and message.recipients() == admins)
