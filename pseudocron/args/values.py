"""Args, results and options as JSON text, and back.

A type that JSON lacks travels as `{"$pseudocron": [kind, ...]}`. So does a user's dict with that key.
"""

import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from hashlib import blake2b
from math import isfinite
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from pseudocron.model.checks import from_datetime
from pseudocron.model.errors import InvalidInput

MAX_BYTES = 1_000_000
MAX_DEPTH = 100
TOO_BIG = f"is over 1 MB ({MAX_BYTES:,} bytes) as JSON. Keep the data elsewhere and pass its id"
IS_ROW = "is a database row, which may change before the job runs. Pass its primary key, and load it there"

_TAG = "$pseudocron"
_MAX_INT_BITS = 14_000  # Python turns no more than 4,300 digits into text
_SMALL = 2**63
_ANNOTATED_TYPES = (Enum, set, frozenset, deque, bytes, bytearray, time, timedelta, PurePath, msgspec.Struct)
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)

_dumps = msgspec.json.Encoder().encode
_dumps_sorted = msgspec.json.Encoder(order="sorted").encode
_loads = msgspec.json.Decoder().decode


def encode(value: object, what: str = "args") -> str:
    """The JSON text of `value`. A refusal calls it `what`, and gives the place but never the content."""
    try:
        data = _dumps(_plain(value, MAX_DEPTH, [MAX_BYTES]))
    except _Refused as refused:
        raise InvalidInput(refused.explain(what)) from None
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{what} {TOO_BIG}.")
    return data.decode()


def decode(text: str) -> Any:
    """The value that `encode` was given, with lists for tuples."""
    # A search for one character is many times faster than one for a word.
    if "$" in text and _TAG in text:
        return _revive(_loads(text))
    return _loads(text)


def fingerprint(value: object) -> str:
    """32 hex digits, the same for values that are equal and of the same types."""
    return blake2b(_dumps_sorted(_canonical(decode(encode(value)))), digest_size=16).hexdigest()


def as_dict(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A plain dict. A repeated field of a form, as in a MultiDict or a QueryDict, gives a list."""
    # Asked of the class, because some dicts make up any attribute.
    getlist = getattr(type(mapping), "getlist", None)
    if getlist is None:
        return dict(mapping.items())
    lists = {key: getlist(mapping, key) for key in mapping}
    return {key: values[0] if len(values) == 1 else values for key, values in lists.items()}


def is_lazy_text(value: object) -> bool:
    """Whether this is one of Django's lazy strings, as from `gettext_lazy` or `reverse_lazy`."""
    functional = sys.modules.get("django.utils.functional")
    # A lazy value has the methods of the type that it stands for.
    return functional is not None and isinstance(value, functional.Promise) and hasattr(value, "casefold")


def is_row_class(kind: type) -> bool:
    """Whether this is a Django model, or a class that SQLAlchemy maps to a table."""
    if (django := sys.modules.get("django.db.models")) and issubclass(kind, django.Model):
        return True
    sqlalchemy = sys.modules.get("sqlalchemy")
    return sqlalchemy is not None and sqlalchemy.inspect(kind, raiseerr=False) is not None


class Unstorable:
    """Stands for a result that could not be converted. `encode` refuses it, with the reason."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class _Refused(Exception):
    """Collects the path to a bad value on its way up, so that good values pay nothing for it."""

    def __init__(self, reason: str, *, located: bool = True) -> None:
        self.reason = reason
        self.located = located
        self.trail: list[tuple[int, str | int]] = []  # a container's id and the step into it, inmost first

    def explain(self, what: str) -> str:
        path, seen = what, set()
        for container, step in reversed(self.trail):
            if container in seen:
                return f"{path} refers back to a value that contains it, and a cycle cannot be stored."
            seen.add(container)
            path += f"[{_dumps(step[:40] if isinstance(step, str) else step).decode()}]"
        return f"{path if self.located else what} {self.reason}."


def _plain(value: Any, depth: int, room: list[int]) -> Any:
    """A checked copy in JSON's own types.

    `room` counts down a lower bound of the size, which stops a value that repeats shared parts.
    The commonest items are tested in line, since a call costs more than the test.
    """
    copy: Any
    size = 1
    if isinstance(value, dict):
        if not depth or room[0] < len(value):
            raise _out_of_bounds(depth)
        copy = {}
        for key, item in (value if type(value) is dict else as_dict(value)).items():
            if type(key) is not str or not key.isascii():
                key = _key(key)
            kind = type(item)
            if kind is str and item.isascii():
                size += len(item)
            elif not (kind is int and -_SMALL < item < _SMALL):
                try:
                    item = _plain(item, depth - 1, room)
                except _Refused as refused:
                    refused.trail.append((id(value), key))
                    raise
            size += len(key) + 4
            copy[key] = item
        if _TAG in copy:
            copy = {_TAG: ["dict", copy]}
    elif isinstance(value, (list, tuple)):
        if not depth or room[0] < len(value):
            raise _out_of_bounds(depth)
        copy = []
        for item in value:
            kind = type(item)
            if kind is str and item.isascii():
                size += len(item) + 2
            elif kind is int and -_SMALL < item < _SMALL:
                size += 1
            else:
                try:
                    item = _plain(item, depth - 1, room)
                except _Refused as refused:
                    refused.trail.append((id(value), len(copy)))
                    raise
            copy.append(item)
        size += len(copy)
    elif value is None or value is True or value is False or (type(value) is float and isfinite(value)):
        copy, size = value, 3
    else:
        copy, size = _scalar(value)
    room[0] -= size
    if room[0] < 0:
        raise _Refused(TOO_BIG, located=False)
    return copy


def _out_of_bounds(depth: int) -> _Refused:
    return _Refused(TOO_BIG if depth else f"is nested deeper than {MAX_DEPTH} levels", located=False)


def _key(key: object) -> str:
    if is_lazy_text(key):
        key = str(key)
    if not isinstance(key, str):
        raise _Refused(f"has a key of type {type(key).__name__}, and keys must be str")
    return _text(key, "has a key with")


def _text(text: str, verb: str) -> str:
    text = str.__str__(text)  # a plain copy of a subclass, whatever its own __str__ does
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _Refused(f"{verb} a lone surrogate, which is not valid Unicode") from None
    return text


def _scalar(value: object) -> tuple[object, int]:
    """The JSON form of anything but a container, and a lower bound of its size."""
    if isinstance(value, str):
        return _text(value, "holds"), len(value)
    if isinstance(value, int):
        if value.bit_length() > _MAX_INT_BITS:
            raise _Refused("is an integer of more than 4,200 digits")
        return int(value), value.bit_length() // 4
    if isinstance(value, float) and isfinite(value):
        return float(value), 3
    if not isinstance(value, (date, UUID, Decimal)) and is_lazy_text(value):
        return _scalar(str(value))
    tagged = _tagged(value)
    return {_TAG: tagged}, len(_TAG) + len(tagged[1])


def _tagged(value: object) -> list[Any]:
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise _Refused("is a naive datetime. Give it a time zone, as in datetime.now(timezone.utc)")
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        return ["datetime", datetime.isoformat(value), zone, value.fold]
    if isinstance(value, date):
        return ["date", date.isoformat(value)]
    if isinstance(value, UUID):
        return ["uuid", str(value)]
    if isinstance(value, Decimal) and value.is_finite():
        return ["decimal", str(value)]
    if isinstance(value, (float, Decimal)):
        raise _Refused("is NaN or infinity, which cannot be stored")
    if isinstance(value, Unstorable):
        raise _Refused(value.reason)
    raise _Refused(_why_not(value.__class__))  # `type` would give the proxy, for Django's `request.user`


def _why_not(kind: type) -> str:
    if is_row_class(kind):
        return IS_ROW
    if (django := sys.modules.get("django.db.models")) and issubclass(kind, django.QuerySet):
        return "is a QuerySet. Pass a list of its primary keys, and load the rows in the job"
    name = f"an enum ({kind.__name__})" if issubclass(kind, Enum) else f"of type {kind.__name__}"
    marks = "__dataclass_fields__", "__get_pydantic_core_schema__"
    if issubclass(kind, _ANNOTATED_TYPES) or any(hasattr(kind, mark) for mark in marks):
        return f"is {name}, which is stored only where the function's annotation names that type"
    return f"is {name}, which cannot be stored. Use JSON values, datetime, date, UUID or Decimal"


def _revive(value: Any) -> Any:
    if type(value) is list:
        return [_revive(item) for item in value]
    if type(value) is not dict:
        return value
    if _TAG in value:
        kind, *parts = value[_TAG]
        if kind != "dict":
            return _READERS[kind](*parts)
        value = parts[0]
    return {key: _revive(item) for key, item in value.items()}


def _read_datetime(text: str, zone: str | None, fold: int) -> datetime:
    moment = datetime.fromisoformat(text).replace(fold=fold)
    if zone:
        # A host that lacks the zone still gets the right instant, from the offset.
        with suppress(ZoneInfoNotFoundError):
            return moment.replace(tzinfo=ZoneInfo(zone))
    return moment


_READERS: dict[str, Any] = {
    "datetime": _read_datetime,
    "date": date.fromisoformat,
    "uuid": UUID,
    "decimal": Decimal,
}


def _canonical(value: Any) -> Any:
    """One spelling for equal values: an instant in any zone, 1.5 and 1.50, 0.0 and -0.0."""
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return ["list", *map(_canonical, value)]
    if isinstance(value, float):
        return value + 0.0
    if isinstance(value, datetime):
        return ["datetime", from_datetime(value)]
    if isinstance(value, Decimal):
        return ["decimal", str(_EXACT.normalize(value) or 0)]
    if isinstance(value, (date, UUID)):
        return _tagged(value)
    return value
