"""The page for a visitor who is not let in. They may load no file, so it carries its own style."""

from base64 import b64encode
from hashlib import sha256
from pathlib import Path

from flask import current_app, render_template
from werkzeug.wrappers import Response

from pseudocron.context import EXTENSION

_STYLE = (Path(__file__).with_name("templates") / "outside.css").read_text()
STYLE_SOURCE = f"'sha256-{b64encode(sha256(_STYLE.encode()).digest()).decode()}'"  # for the security policy


def page(
    status: int,
    title: str,
    detail: str = "",
    *,
    how_to_sign_in: bool = False,
    link: tuple[str, str] | None = None,
) -> Response:
    """`link` is a label and an address."""
    html = render_template(
        "outside.html",
        style=_STYLE,
        title=title,
        detail=detail,
        how_to_sign_in=how_to_sign_in,
        command=current_app.extensions[EXTENSION].command,
        onward=link,
    )
    return Response(html, status, mimetype="text/html")
