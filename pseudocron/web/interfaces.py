"""Telling a WSGI app from an ASGI app, and both from anything else."""

import inspect
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import TYPE_CHECKING, Any, Literal, TypeGuard

from pseudocron.args.classes import signature_of
from pseudocron.model.errors import InvalidInput

if TYPE_CHECKING:
    from flask import Flask

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
ASGIApplication = Callable[[Any, Any, Any], Awaitable[None]]  # each framework has its own types for the three


def is_flask(app: object) -> "TypeGuard[Flask]":
    module = sys.modules.get("flask.app")
    return module is not None and isinstance(app, module.Flask)


def is_starlette(app: object) -> bool:
    """FastAPI is one too."""
    module = sys.modules.get("starlette.applications")
    return module is not None and isinstance(app, module.Starlette)


def is_quart(app: object) -> bool:
    module = sys.modules.get("quart.app")
    return module is not None and isinstance(app, module.Quart)


def is_litestar(app: object) -> bool:
    module = sys.modules.get("litestar.app")
    return module is not None and isinstance(app, module.Litestar)


def is_asgi(app: object) -> TypeGuard[ASGIApplication]:
    try:
        return interface_of(app) == "asgi"
    except InvalidInput:
        return False


def interface_of(app: object) -> Literal["wsgi", "asgi"]:
    if not callable(app):
        raise InvalidInput(
            f"PseudoCron wraps a Flask, WSGI or ASGI app, not {type(app).__name__}; a URL goes in store="
        )
    if inspect.isclass(app):  # calling it must give a response to iterate over, or something to await
        wsgi, asgi = hasattr(app, "__iter__"), hasattr(app, "__await__")
    elif _is_async(app):
        wsgi, asgi = False, _takes(app, 3)
    else:
        # A plain function may pass on an ASGI app's coroutine.
        asgi = _takes(app, 3) and (not _takes(app, 2) or _is_async(inspect.unwrap(app)))
        wsgi = _takes(app, 2)
    if not wsgi and not asgi:
        raise InvalidInput(
            f"{getattr(app, '__name__', type(app).__name__)} is neither a WSGI app, called with (environ, "
            "start_response), nor an ASGI app, awaited with (scope, receive, send). If it is a class or a "
            "factory, give PseudoCron the app that it makes"
        )
    return "asgi" if asgi else "wsgi"


def _is_async(app: Any) -> bool:
    return inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(app.__call__)


def _takes(app: Callable[..., object], arguments: int) -> bool:
    try:
        signature_of(app, follow_wrapped=False).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # written in C, with no signature to read
        pass
    return True
