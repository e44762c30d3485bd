"""What the demo's forms share: their checks, and a key that tells a repeat from a new submission."""

import json
from uuid import NAMESPACE_URL, UUID, uuid4, uuid5

from flask import redirect, request, url_for
from werkzeug import Response


class FormError(Exception):
    """Bad input. The page shows the message under the form, and keeps what was typed."""


def field(name: str, limit: int = 200) -> str:
    value = request.form.get(name, "").strip()
    if not 0 < len(value) <= limit:
        raise FormError(f"The {name} needs 1 to {limit} characters.")
    return value


def page_reference() -> str:
    """Names one copy of the page. It is never in the URL, which several people may share."""
    return request.form.get("reference") or uuid4().hex


def submission_key(*values: str) -> UUID:
    """The same whenever one copy of the page sends the same values, as after a double click or Back."""
    return uuid5(NAMESPACE_URL, json.dumps([page_reference(), request.endpoint, *values]))


def back_to_page(*, repeated: bool) -> Response:
    """Go to a new copy of the page, from which the same values count as a new submission."""
    use = request.blueprint
    url = url_for("index", received=use, repeated="yes" if repeated else None, _anchor=use)
    return redirect(url, 303)
