"""Giving a job the language, time zone and script prefix that were active when it was queued.

Only what differs from the project's default is stored, so most jobs carry nothing.
"""

from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime, timedelta, tzinfo
from urllib.parse import urlsplit

from django.conf import settings
from django.urls import get_script_prefix, set_script_prefix
from django.utils import timezone, translation

from pseudocron.attempt.claim import RunningAttempt

_NOTHING_TO_UNDO = nullcontext()


def active() -> dict[str, str] | None:
    found = {}
    if (language := translation.get_language()) and language != settings.LANGUAGE_CODE:
        found["language"] = language
    if (zone := timezone.get_current_timezone()) is not timezone.get_default_timezone():
        found |= _stored_zone(zone)
    # A thread that no request has passed through has "/", whatever the site's prefix is.
    if (prefix := get_script_prefix()) != "/" and prefix[:-1] != (settings.FORCE_SCRIPT_NAME or "").rstrip(
        "/"
    ):
        found["prefix"] = prefix
    return found or None


def _stored_zone(zone: tzinfo) -> dict[str, str]:
    """A zone that has no name to be found by is kept as its present offset."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo's and pytz's
        return {"zone": name}
    offset = datetime.now(UTC).astimezone(zone).utcoffset() or timedelta()
    return {"minutes": str(offset // timedelta(minutes=1))}


def activate(attempt: RunningAttempt) -> AbstractContextManager[None]:
    """A link. Django keeps these in context variables, and each attempt has a fresh context."""
    stored, base_url = attempt.claim.data.context or {}, attempt.site.settings.base_url
    if prefix := stored.get("prefix") or settings.FORCE_SCRIPT_NAME or (base_url and urlsplit(base_url).path):
        set_script_prefix(prefix)
    if "language" in stored:
        translation.activate(stored["language"])
    if "zone" in stored:
        timezone.activate(stored["zone"])
    if "minutes" in stored:
        timezone.activate(timezone.get_fixed_timezone(int(stored["minutes"])))
    return _NOTHING_TO_UNDO
