"""Converters between a value of an annotated type and its stored form, which `values.encode` accepts.

Only the annotation decides what is built. Stored data never names a class to import.
"""

import dataclasses
import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import NoneType
from typing import Any
from uuid import UUID

import msgspec

from pseudocron.args.values import (
    IS_ROW,
    MAX_BYTES,
    TOO_BIG,
    as_dict,
    decode,
    encode,
    is_lazy_text,
    is_row_class,
)

# How a union says which of its members a stored value is, where the value alone would not tell.
_MEMBER, _VALUE = "$type", "$value"
_NUMBERS = frozenset({int, float, bool, NoneType})


class Mismatch(Exception):
    """A value does not fit its annotation. Collects the path on its way up, and never holds the content."""

    def __init__(self, reason: str, path: str = "") -> None:
        self.reason = reason
        self.path = path

    def __str__(self) -> str:
        return f"{self.path.removeprefix('.')} {self.reason}"

    def under(self, step: str) -> "Mismatch":
        self.path = step + self.path
        return self


class Converter:
    """Takes any value, and leaves it as it is. The base of those that do more."""

    kind: Any = object  # the class of the values
    name = "Any"
    converts = False  # whether the stored form differs from the value
    as_is: frozenset[type] = frozenset()  # types that fit and need no conversion, so a caller may skip it

    def checked_dump(self, value: Any) -> Any:
        """`dump` for a whole arg or result, with a check of its size first.

        A small value can refer to one list many times, and a dump would copy it each time.
        """
        _room_after((value,), MAX_BYTES)
        return self.dump(value)

    def dump(self, value: Any) -> Any:
        return value

    def load(self, stored: Any) -> Any:
        return stored

    def wrong(self, value: object) -> Mismatch:
        kind = value.__class__  # `type` would give the proxy, for Django's `request.user`
        return Mismatch(IS_ROW if is_row_class(kind) else f"must be {self.name}, not {kind.__name__}")


ANY = Converter()


@lru_cache(maxsize=1024)
def field_names(kind: Any) -> tuple[str, ...]:
    """The fields of a dataclass, a msgspec struct or a pydantic model. Other classes have none."""
    if is_row_class(kind):
        return ()  # to read a row's fields may run queries
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return tuple(getattr(kind, "__struct_fields__", None) or getattr(kind, "__pydantic_fields__", ()))


def _room_after(values: Iterable[Any], room: int) -> int:
    """Takes a lower bound of the values' size as JSON from `room`. Raises as soon as none is left."""
    for value in values:
        kind: Any = type(value)
        room -= 1
        if kind in _NUMBERS:
            continue
        if isinstance(value, (str, bytes, bytearray)):
            room -= len(value)
        elif isinstance(value, Enum):
            continue
        elif isinstance(value, (list, tuple, set, frozenset, deque)):
            room = _room_after(value, room)
        elif (names := field_names(kind)) or hasattr(kind, "__pydantic_extra__"):
            extra = getattr(value, "__pydantic_extra__", None) or {}
            room = _room_after([*[getattr(value, name, None) for name in names], *extra.values()], room)
        elif isinstance(value, Mapping):
            room = _room_after(value.values(), _room_after(value, room))
        if room < 0:
            break
    if room < 0:
        raise Mismatch(TOO_BIG)
    return room


class Plain(Converter):
    """A type that is stored as it is."""

    def __init__(self, kind: type, *also: type) -> None:
        self.kind, self.name, self._accepted = kind, kind.__name__, (kind, *also)
        self.as_is = frozenset(self._accepted)

    def dump(self, value: Any) -> Any:
        if isinstance(value, self._accepted):
            return value
        if self.kind is str and is_lazy_text(value):
            return str(value)
        raise self.wrong(value)

    checked_dump = dump  # it copies nothing

    def load(self, stored: Any) -> Any:
        if isinstance(stored, self._accepted):
            return stored
        if not issubclass(self.kind, date | UUID | Decimal):
            raise self.wrong(stored)
        return _parse(self, stored)  # JSON from the command line or a broker has these as text


class Text(Converter):
    """A type that msgspec writes as text: bytes in base64, times and durations in ISO 8601."""

    converts = True

    def __init__(self, kind: type) -> None:
        self.kind, self.name = kind, kind.__name__

    def dump(self, value: Any) -> Any:
        if not isinstance(value, self.kind):
            raise self.wrong(value)
        if isinstance(value, time) and value.tzinfo and value.utcoffset() is None:
            raise Mismatch("is a time whose zone has no offset without a date. Pass the zone's name apart")
        try:
            return msgspec.to_builtins(value)
        except TypeError:  # a subclass
            raise self.wrong(value) from None

    def load(self, stored: Any) -> Any:
        return _parse(self, stored)


def _parse(converter: Converter, stored: object) -> Any:
    try:
        return msgspec.convert(stored, converter.kind)
    except msgspec.ValidationError:
        raise converter.wrong(stored) from None


class FilePath(Text):
    def dump(self, value: Any) -> Any:
        if not (isinstance(value, str) or (isinstance(value, PurePath) and self.kind(value) == value)):
            raise self.wrong(value)
        return str(value)

    def load(self, stored: Any) -> Any:
        if not isinstance(stored, str):
            raise self.wrong(stored)
        return self.kind(stored)


class Member(Text):
    """An enum, stored as its value."""

    def dump(self, value: Any) -> Any:
        if isinstance(value, Enum) and not isinstance(value, self.kind):
            raise self.wrong(value)
        return self.load(value).value

    def load(self, stored: Any) -> Any:
        try:
            return self.kind(tuple(stored) if isinstance(stored, list) else stored)
        except (ValueError, TypeError):
            for member in self.kind:
                with suppress(ValueError):
                    if decode(encode(member.value)) == stored:
                        return member
        raise Mismatch(f"is not one of the values of {self.name}")


class Choice(Converter):
    """A `Literal`."""

    def __init__(self, choices: tuple[Any, ...]) -> None:
        self._pairs = [(one, one.value if isinstance(one, Enum) else one) for one in choices]
        self.name = " or ".join(map(repr, choices))
        self.converts = any(isinstance(one, Enum) for one in choices)

    def _find(self, value: object) -> tuple[Any, Any]:
        for choice, stored in self._pairs:
            if value is choice or (isinstance(value, type(stored)) and value == stored):
                return choice, stored
        raise Mismatch(f"must be {self.name}")

    def dump(self, value: Any) -> Any:
        return self._find(value)[1]

    def load(self, stored: Any) -> Any:
        return self._find(stored)[0]


class Constrained(Converter):
    """A type with limits, as in `Annotated[int, msgspec.Meta(gt=0)]`."""

    def __init__(self, inner: Converter, limits: Any) -> None:
        self.kind, self.name, self.converts = inner.kind, inner.name, inner.converts
        self._inner, self._limits = inner, limits

    def dump(self, value: Any) -> Any:
        stored = self._inner.dump(value)
        self.load(stored)
        return stored

    def load(self, stored: Any) -> Any:
        value = self._inner.load(stored)
        try:
            msgspec.convert(value, self._limits)
        except msgspec.ValidationError as error:
            raise Mismatch(f"is outside its limits: {error}") from None
        return value


def set_order(stored: object) -> tuple[int, Any]:
    """A sort key for a set's items, so that every process stores an equal set as the same text."""
    return (0, stored) if isinstance(stored, int | float) else (1, ascii(stored))


class Items(Converter):
    """A list, a set, or a tuple of any length."""

    def __init__(self, kind: type, item: Converter, *, abstract: bool = False) -> None:
        self.kind, self.name, self._item = kind, kind.__name__, item
        self.converts = kind is not list or abstract or item.converts
        self._accepted = (list, tuple, set, frozenset) if abstract else (list, tuple, kind)
        if kind in (set, frozenset):
            self._accepted = (list, tuple, set, frozenset)
        self._untouched = (str, dict) if abstract else ()  # these are iterables too

    def dump(self, value: Any) -> Any:
        if isinstance(value, self._untouched):
            return value
        stored = self._each(self._item.dump, value)
        if isinstance(value, set | frozenset):
            stored.sort(key=set_order)
        if self.kind in (set, frozenset) and self._item is ANY:
            self._collect([list(one) if isinstance(one, tuple) else one for one in stored])
        return stored

    def load(self, stored: Any) -> Any:
        if isinstance(stored, self._untouched):
            return stored
        return self._collect(self._each(self._item.load, stored))

    def _collect(self, items: list[Any]) -> Any:
        try:
            return items if self.kind is list else self.kind(items)
        except TypeError:
            raise Mismatch("needs the type of its items, as in set[tuple[int, int]]") from None

    def _each(self, convert: Callable[[Any], Any], items: Any) -> list[Any]:
        if not issubclass(type(items), self._accepted):
            raise self.wrong(items)
        done: list[Any] = []
        as_is = self._item.as_is
        try:
            for item in items:
                done.append(item if type(item) in as_is else convert(item))
        except Mismatch as mismatch:
            raise mismatch.under(f"[{len(done)}]") from None
        return done


class FixedTuple(Converter):
    kind, name, converts = tuple, "tuple", True

    def __init__(self, items: list[Converter]) -> None:
        self._items = items

    def dump(self, value: Any) -> Any:
        return self._each([item.dump for item in self._items], value)

    def load(self, stored: Any) -> Any:
        return tuple(self._each([item.load for item in self._items], stored))

    def _each(self, converts: list[Callable[[Any], Any]], items: Any) -> list[Any]:
        if not isinstance(items, list | tuple):
            raise self.wrong(items)
        if len(items) != len(converts):
            raise Mismatch(f"must have {len(converts)} items, not {len(items)}")
        done: list[Any] = []
        try:
            for convert, item in zip(converts, items, strict=True):
                done.append(convert(item))
        except Mismatch as mismatch:
            raise mismatch.under(f"[{len(done)}]") from None
        return done


class Entries(Converter):
    """A dict. JSON's keys are text, so a key of another type is written as text and read back."""

    def __init__(self, key: Converter, item: Converter, kind: type = dict) -> None:
        self.kind, self.name, self._key, self._item = kind, kind.__name__, key, item
        self._text_keys = key is ANY or (type(key) is Plain and key.kind is str)
        self.converts = item.converts or not self._text_keys or kind is not dict

    def dump(self, value: Any) -> Any:
        return self._each(self._dump_key, self._item.dump, value)

    def load(self, stored: Any) -> Any:
        entries = self._each(self._load_key, self._item.load, stored)
        return entries if self.kind is dict else self.kind(entries)

    def _dump_key(self, key: object) -> str:
        try:
            plain = msgspec.to_builtins(self._key.dump(key))
        except Mismatch:
            if not isinstance(key, str):
                raise
            self._load_key(key)
            return key
        text = plain if isinstance(plain, str) else json.dumps(plain)
        if not isinstance(key, str) and self._load_key(text) != key:
            raise Mismatch("would arrive as another")
        return text

    def _load_key(self, text: Any) -> Any:
        try:
            return self._key.load(text)
        except Mismatch:
            with suppress(ValueError, TypeError):
                return self._key.load(json.loads(text))
            raise

    def _each(self, convert_key: Callable[[Any], Any], convert: Callable[[Any], Any], entries: Any) -> Any:
        if not isinstance(entries, Mapping):
            raise self.wrong(entries)
        done = {}
        for key, item in as_dict(entries).items():
            try:
                new_key = key if self._text_keys else convert_key(key)
            except Mismatch as mismatch:
                raise Mismatch(f"has a key that {mismatch.reason}") from None
            if new_key in done:
                raise Mismatch("has two keys that would arrive as one")
            try:
                done[new_key] = convert(item)
            except Mismatch as mismatch:
                raise mismatch.under(f"[{json.dumps(str(key)[:40])}]") from None
        return done


class OneOf(Converter):
    """A union. A value that would be read back as another member is stored with its member's name."""

    def __init__(self, members: dict[str, Converter], *, optional: bool) -> None:
        # A str stays a str, although it might also be read as a date or a path.
        self._members = dict(sorted(members.items(), key=lambda pair: pair[1].converts))
        self._optional = optional
        self.name = " or ".join(dict.fromkeys(member.name for member in members.values()))
        self.converts = any(member.converts for member in members.values())
        self.as_is = frozenset([NoneType] if optional else [])
        if len(members) == 1:
            self.as_is |= next(iter(members.values())).as_is - {dict}  # a dict may be a `$type` wrapper

    def dump(self, value: Any) -> Any:
        if value is None and self._optional:
            return None
        label, stored = self._first("dump", value)
        if (
            (stored is None and self._optional)
            or _names_member(stored)
            or (len(self._members) > 1 and self._first("load", stored)[0] != label)
        ):
            return {_MEMBER: label, _VALUE: stored}
        return stored

    def load(self, stored: Any) -> Any:
        if stored is None and self._optional:
            return None
        if _names_member(stored):
            if (member := self._members.get(str(stored[_MEMBER]))) is None:
                raise Mismatch(f"must be {self.name}, and was stored as another type")
            return member.load(stored[_VALUE])
        return self._first("load", stored)[1]

    def _first(self, method: str, value: object) -> tuple[str, Any]:
        """The first member that takes the value, and what it makes of it. Its own class is tried first."""
        members: Iterable[tuple[str, Converter]] = self._members.items()
        if len(self._members) > 1:
            members = sorted(members, key=lambda pair: _distance(value, pair[1].kind))
        inner = None
        for label, member in members:
            try:
                return label, getattr(member, method)(value)
            except Mismatch as mismatch:
                if inner is None and (mismatch.path or len(self._members) == 1):
                    inner = mismatch
        raise inner or self.wrong(value)


def _names_member(stored: object) -> bool:
    return isinstance(stored, dict) and stored.keys() == {_MEMBER, _VALUE}


def _distance(value: object, kind: type) -> int:
    # An enum that is also a str must match its own class before `str`, or it would arrive as a str.
    return 0 if type(value) is kind and isinstance(value, Enum) else 1 if isinstance(value, kind) else 2
