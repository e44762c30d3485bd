"""What tells one use of a step's name from another: its arguments, in their stored form.

Whatever the function carries counts as an argument too: a partial's arguments, a method's object, and the
variables that a lambda captures. What the handler itself has from outside, such as a global, does not.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from uuid import UUID

from pseudocron.args.annotations import converter_for
from pseudocron.args.converters import Converter
from pseudocron.args.values import fingerprint
from pseudocron.jobs.job import Job
from pseudocron.model.record import digest
from pseudocron.site.registry import registry

_PLAIN = frozenset[type]({str, int, float, bool, bytes, type(None)})
_SCALARS: tuple[type, ...] = (*_PLAIN, date, Decimal, UUID, PurePath, Enum)
_FUNCTIONS = FunctionType, MethodType, BuiltinMethodType, partial
_MOST_VALUES = 500_000  # about as many as fit in a job's args; a larger argument has no stored form

_converter_for: Callable[[Any], Converter] = lru_cache(maxsize=256)(converter_for)


class Call(NamedTuple):
    digest: str  # of all that has a stored form; the same in every process
    objects: list[object]  # the rest, which can be compared only within one attempt
    partial_digest: str  # see `_PartialDigest`

    def has_objects(self, others: list[object]) -> bool:
        return list(map(id, self.objects)) == list(map(id, others))


NO_CALL = Call("none", [], digest()[:16])  # for a sleep or a wait


class Surroundings:
    """What a handler has from outside itself: the variables of an app factory or a test, and its globals."""

    def __init__(self, hook: str, label: str) -> None:
        self._hook, self._label = hook, label

    @cached_property
    def _handler(self) -> Callable[..., Any]:
        callbacks = registry.callbacks(registry.own_hook(self._hook))
        return next((one.function for one in callbacks if one.label == self._label), print)

    @cached_property
    def cells(self) -> dict[int, CellType]:
        found: dict[int, CellType] = {}
        functions = [self._handler]
        for function in functions:
            if wrapped := getattr(function, "__wrapped__", None):
                functions.append(wrapped)
            for cell, value in _closure(function):
                if id(cell) not in found and type(value) is FunctionType:
                    functions.append(value)
                found[id(cell)] = cell
        return found

    @cached_property
    def objects(self) -> set[int]:
        module = getattr(inspect.unwrap(self._handler), "__globals__", {})
        values = [*(cell.cell_contents for cell in self.cells.values()), *list(module.values())]
        return {id(value) for value in values if not issubclass(type(value), _SCALARS)}


def describe(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    outside: Surroundings,
    converts_result: bool,
) -> Call:
    reader = _Reader(outside)
    form = [reader.argument(function), [*map(reader.argument, args)]]
    if kwargs:
        form += [(name, reader.argument(kwargs[name])) for name in sorted(kwargs)]
    as_seen = partial(function) if converts_result else function  # as 0.2.0 saw such a function
    return Call(digest(ascii(form)), reader.objects, _PartialDigest(as_seen, args, kwargs).digest)


class _TooLarge(Exception):
    pass


class _Reader:
    """Turns values into nested lists of plain ones. It goes by `type`, since asking a proxy may do work."""

    def __init__(self, outside: Surroundings) -> None:
        self._outside = outside
        self._room = _MOST_VALUES
        self._functions: set[FunctionType] = set()
        self.objects: list[object] = []

    def argument(self, value: object) -> object:
        if type(value) in _PLAIN:
            return value
        known, self._room = len(self.objects), _MOST_VALUES
        try:
            return self._read(value)
        except (_TooLarge, RecursionError):
            del self.objects[known:]
            return self._no_stored_form(value)

    def _no_stored_form(self, value: object) -> tuple[()]:
        self.objects.append(value)
        return ()

    def _each(self, values: Any) -> list[object]:
        self._room -= len(values) + 1
        if self._room < 0:
            raise _TooLarge
        return [value if type(value) in _PLAIN else self._read(value) for value in values]

    def _read(self, value: Any) -> object:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if issubclass(kind, _FUNCTIONS):
            return self._carried_by(value)
        if issubclass(kind, (list, tuple)):
            return self._each(value)
        if issubclass(kind, (type, ModuleType)):
            return self._no_stored_form(value)
        if issubclass(kind, Mapping):
            pairs = zip(map(ascii, self._each(value)), self._each(value.values()), strict=True)
            return "dict", sorted(pairs, key=lambda pair: pair[0])
        if issubclass(kind, set | frozenset):
            return "set", sorted(map(ascii, self._each(value)))
        if issubclass(kind, Job):
            return "job", value.id
        if key := _row_key(value):
            return "row", kind.__name__, key
        if hasattr(kind, "__dataclass_fields__"):
            return "fields", self._read({one.name: getattr(value, one.name, None) for one in fields(value)})
        if hasattr(kind, "model_fields") and hasattr(kind, "__iter__"):  # pydantic's
            return "fields", self._read(dict(iter(value)))
        with suppress(Exception):
            converter = _converter_for(kind)
            return "stored", fingerprint(converter.checked_dump(value) if converter.converts else value)
        if issubclass(kind, (*_SCALARS, time, timedelta)):  # such as a datetime that has no time zone
            return "text", ascii(value)
        if issubclass(kind, Sequence):  # such as a row of a query's result
            return self._each(value)
        return self._no_stored_form(value)

    def _carried_by(self, function: Any) -> object:
        """A function has no stored form of its own, and a deploy may rename it."""
        if isinstance(function, partial):
            return self._each([function.func, function.args, function.keywords])
        if isinstance(function, MethodType):
            self.objects.append(function.__func__)
            owner = function.__self__
            return self._no_stored_form(owner) if id(owner) in self._outside.objects else self._read(owner)
        if isinstance(function, BuiltinMethodType):
            # As `sent.append`, whose list is what the step changes and not what it works on.
            self.objects.append(sys.intern(function.__name__))
            owner = function.__self__
            return self._read(owner) if type(owner) in _PLAIN - {type(None)} else self._no_stored_form(owner)
        if "<locals>" not in function.__qualname__ or function in self._functions:
            return self._no_stored_form(function)
        self._functions.add(function)
        self.objects.append(function.__code__)  # a lambda in a loop is a new function each time
        captured = [value for cell, value in _closure(function) if id(cell) not in self._outside.cells]
        return self._each([*_defaults(function), *captured]) or ()


def _row_key(value: object) -> object:
    """The primary key of a SQLAlchemy or Django object that has been saved."""
    kind = type(value)
    if hasattr(kind, "__mapper__"):
        return sys.modules["sqlalchemy"].inspect(value).identity
    return getattr(value, "pk", None) if hasattr(kind, "_meta") and hasattr(kind, "pk") else None


def _closure(function: object) -> Iterator[tuple[CellType, object]]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell, cell.cell_contents


def _defaults(function: FunctionType) -> list[object]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


class _PartialDigest:
    """`StepData.call`, which covers only scalars, rows and small containers.

    Steps that 0.2.0 stored have no other digest, and 0.2.0 reads no other, so this must not change.
    """

    _MOST_WORDS = 200

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._words: list[str] = []
        self._add_function(function)
        for value in (*args, kwargs) if kwargs else args:
            self._add(value)
        self.digest = digest(*self._words)[:16]

    def _add_function(self, function: object, depth: int = 2) -> None:
        if isinstance(function, partial):
            self._add_function(function.func, depth)
            self._add(function.args)
            self._add(function.keywords)
        elif isinstance(function, MethodType):
            self._add(function.__self__)
        elif isinstance(function, FunctionType) and "<locals>" in function.__qualname__:
            for value in *_defaults(function), *(value for _, value in _closure(function)):
                if isinstance(value, _SCALARS) or _row_key(value):
                    self._add(value)
                elif isinstance(value, FunctionType) and depth:
                    self._add_function(value, depth - 1)

    def _add(self, value: object) -> None:
        words = self._words
        if isinstance(value, _SCALARS):
            words.append(ascii(value))
        elif key := _row_key(value):
            words.append(ascii(key))
        elif is_dataclass(value) and not isinstance(value, type) and len(words) < self._MOST_WORDS:
            self._add([getattr(value, field.name, None) for field in fields(value)])
        elif isinstance(value, list | tuple | dict) and len(words) + len(value) <= self._MOST_WORDS:
            words.append("[")
            for item in value.items() if isinstance(value, dict) else value:
                self._add(item)
            words.append("]")
