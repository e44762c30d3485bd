"""The Django app. Django imports this before its apps are loaded, so it imports nothing itself."""

from importlib import import_module
from typing import Any

APP = __name__
MAIL_TASK = "pseudocron.send_mail"

_BACKENDS = {"TaskBackend": "backend", "EmailBackend": "mail.backend"}


def __getattr__(name: str) -> Any:
    if name in _BACKENDS:
        return getattr(import_module(f"{APP}.{_BACKENDS[name]}"), name)
    raise AttributeError(f"module {APP!r} has no attribute {name!r}")
