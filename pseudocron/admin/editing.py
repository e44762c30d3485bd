"""Retrying a job with args that an operator has edited. Secrets are masked for them, and put back after."""

import json
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from pseudocron.admin import actions, jobs, queueing
from pseudocron.admin.actions import Report
from pseudocron.admin.jobs import Job
from pseudocron.jobs.actions import Request
from pseudocron.model.errors import InvalidInput
from pseudocron.monitor.display import MASK, as_json, masked_json
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry

UNCHECKED = "This app has no handler for the job, so its args cannot be checked."

_PART_OF_MASK = MASK[:3]  # so that a mask that has lost a character is not taken for a new secret
# The stored types that JSON shows as text.
_READERS: dict[type, Any] = {
    datetime: datetime.fromisoformat,
    date: date.fromisoformat,
    UUID: UUID,
    Decimal: Decimal,
}


def can_check(job: Job) -> bool:
    return registry.find(job.hook) is not None


def editable(job: Job) -> str:
    """Its masked args as JSON, with what cannot be seen spelled out."""
    text = masked_json(job.args, indent=2)
    return "".join(one if one.isprintable() or one == "\n" else json.dumps(one)[1:-1] for one in text)


def retry(runtime: Runtime, job: Job, typed: object, who: str, version: str | None = None) -> Report:
    """`typed` was read from JSON. Raises `InvalidInput` if the job's handler could not take it."""
    version, encoded = jobs.version(job) if version is None else version, ""
    # Otherwise the retry is refused, and the masks may stand for other args than these.
    if version == jobs.version(job) and job.state in actions.STATES["retry"]:
        old = job.args
        try:
            args = _restore(typed, json.loads(masked_json(old)), old, "args")
        except RecursionError:
            raise InvalidInput("The args are nested too deep") from None
        encoded = registry.encode_args(
            job.data, args if job.data.spread else queueing.typed_args(job.hook, args)
        )
    asked = Request("retry", "" if encoded == job.encoded_args else encoded, who)
    return actions.act(runtime, asked, {job.id: version})


def _restore(typed: Any, shown: Any, old: Any, path: str) -> Any:
    """`typed`, with the `old` value wherever it is still as it was `shown`."""
    if _text(typed) == _text(shown):
        return old
    if isinstance(typed, dict) and isinstance(shown, dict):
        return {
            key: _restore(one, shown.get(key), old.get(key), f"{path}[{as_json(key)}]")
            for key, one in typed.items()
        }
    if isinstance(typed, list) and isinstance(shown, list):
        return _restore_items(typed, shown, old, path)
    if _PART_OF_MASK in _text(typed):
        raise _unknown_secret(path)
    if isinstance(typed, str) and type(old) in _READERS:
        with suppress(ValueError, ArithmeticError):
            return _READERS[type(old)](typed)
    return typed


def _restore_items(typed: list[Any], shown: list[Any], old: list[Any], path: str) -> list[Any]:
    """Items go by their place, unless some have moved. Then they go by their look, where that is unique."""
    places: dict[str, set[int]] = {}
    for place, one in enumerate(shown):
        places.setdefault(_text(one), set()).add(place)
    # Several that look alike may hold different secrets.
    unique = {text: min(same) for text, same in places.items() if len({repr(old[one]) for one in same}) == 1}
    texts = [_text(one) for one in typed]
    moved = len(typed) != len(shown) or any(
        text in places and place not in places[text] for place, text in enumerate(texts)
    )
    items = []
    for place, one in enumerate(typed):
        source = unique.get(texts[place]) if moved else place
        was_shown, was = (None, None) if source is None else (shown[source], old[source])
        items.append(_restore(one, was_shown, was, f"{path}[{place}]"))
    # A header's value is masked only beside its name. Elsewhere in the list, the next page would show it.
    for place, (one, masked) in enumerate(zip(typed, json.loads(masked_json(items)), strict=True)):
        if one == MASK != masked:
            raise _unknown_secret(f"{path}[{place}]")
    return items


def _text(value: object) -> str:
    """For comparing, since Python takes `true` and `1` as equal."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _unknown_secret(path: str) -> InvalidInput:
    return InvalidInput(
        f"{path} holds a mask, but was changed or moved, so it is not known which secret is meant. "
        "Leave it as it was, or type the whole value"
    )
