"""Where a browser finds the site, with its login."""

from django.conf import settings
from django.urls import get_script_prefix


def login_path() -> str:
    """The path outside which a browser does not send the session's cookie, with no final slash."""
    return str(settings.SESSION_COOKIE_PATH or "").rstrip("/")


def site_path() -> str:
    """The site's mount prefix, or `login_path` if that is deeper."""
    mount = str(get_script_prefix()).rstrip("/")
    return login_path() if login_path().startswith(f"{mount}/") else mount
