"""Reading an annotation, and choosing its converter. What cannot be read or is not known takes any value."""

import builtins
import collections
import dataclasses
import functools
import inspect
import re
import sys
import types
import typing
from collections import abc
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Annotated, Any, get_args, get_origin
from uuid import UUID

import msgspec

from pseudocron.args import classes
from pseudocron.args.classes import annotations_of
from pseudocron.args.converters import (
    ANY,
    Choice,
    Constrained,
    Converter,
    Entries,
    FilePath,
    FixedTuple,
    Items,
    Member,
    OneOf,
    Plain,
    Text,
)

Variables = dict[Any, Converter]  # what each TypeVar of a generic class stands for

_SIMPLE: dict[type, Converter] = {
    **{kind: Plain(kind) for kind in (str, int, bool, datetime, date, UUID, Decimal, types.NoneType)},
    **{kind: Text(kind) for kind in (bytes, bytearray, time, timedelta)},
    float: Plain(float, int),
}
_COLLECTIONS: dict[type, type] = {
    **{kind: kind for kind in (list, set, frozenset, collections.deque)},
    abc.Set: frozenset,
    abc.MutableSet: set,
}
_SEQUENCES = (abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, collections.defaultdict)
# By name, since `typing_extensions` has its own for the versions of Python that lack one.
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


class _Undefined(type):
    """Stands in for a name that is imported only for type checkers, also as `Name[int]` or `name.Inner`."""

    def __call__(cls, *_: object, **__: object) -> type:
        return cls

    def __getitem__(cls, _: object) -> type:
        return cls

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


UNDEFINED = _Undefined("Any", (), {})


def resolve(annotation: Any, namespace: dict[str, Any], type_params: tuple[Any, ...] = ()) -> Any:
    """An annotation with its strings evaluated. A name that is not defined takes any value."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    local = {one.__name__: one for one in type_params}
    while True:
        try:
            return typing.get_type_hints(holder, namespace, local, include_extras=True)["it"]
        except NameError as error:
            if not error.name or error.name in local:
                return Any
            local[error.name] = UNDEFINED
        except Exception:  # an annotation can be any text
            return Any


def resolve_in(function: Any, annotation: Any) -> Any:
    """`resolve`, for an annotation in this function's signature."""
    if annotation is inspect.Parameter.empty:
        return Any
    source = source_of(function)
    return resolve(annotation, namespace_of(source), type_params_of(source))


def is_alias(annotation: Any) -> bool:
    """Whether it is the name of a `type` statement."""
    return type(annotation).__name__ == "TypeAliasType"


def type_params_of(thing: object) -> tuple[Any, ...]:
    """The `T` of `class Box[T]` or `def first[T]`."""
    found = getattr(thing, "__type_params__", ())
    return found if isinstance(found, tuple) else ()


def source_of(function: Any) -> Any:
    """The function that holds a callable's annotations."""
    source = inspect.unwrap(function)
    if isinstance(source, functools.partial):
        return source_of(source.func)
    return source if inspect.isroutine(source) or not callable(source) else type(source).__call__


def namespace_of(thing: object) -> dict[str, Any]:
    module = sys.modules.get(getattr(thing, "__module__", ""))
    return getattr(thing, "__globals__", vars(module) if module else {})


def converter_for(annotation: Any, variables: Variables | None = None) -> Converter:
    """The converter for an annotation whose strings are resolved, or for a class."""
    variables = variables or {}
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if isinstance(annotation, typing.TypeVar) or annotation is typing.Self:
        return variables.get(annotation, ANY)
    if isinstance(annotation, typing.NewType):
        return converter_for(annotation.__supertype__)
    if origin is typing.Literal:
        return Choice(arguments)
    if origin is Annotated:
        return _annotated(annotation, converter_for(arguments[0], variables))
    if _qualifier(annotation):
        return converter_for(arguments[0], variables)
    if origin in (typing.Union, types.UnionType):
        return _union(arguments, variables)
    inner = [converter_for(argument, variables) for argument in arguments]
    if is_alias(origin):
        return _Alias(origin, _bind(origin.__type_params__, inner))
    if not isinstance(origin, type):
        return ANY
    if origin is tuple and arguments and arguments[-1] is not ...:
        return FixedTuple(inner)
    return _for_builtin(origin, inner) or _for_class(annotation, origin, inner)


def _for_builtin(kind: Any, inner: list[Converter]) -> Converter | None:
    first, second, *_ = *inner, ANY, ANY
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if kind is list and first is ANY:
        return Plain(list, tuple)
    if kind in _MAPPINGS:
        return Entries(first, second) if first is not ANY or second is not ANY else Plain(dict, abc.Mapping)
    if kind in (collections.OrderedDict, collections.Counter):
        return Entries(first, second, kind)
    if kind is tuple or kind in _COLLECTIONS:
        return Items(_COLLECTIONS.get(kind, tuple), first)
    if kind in _SEQUENCES:
        return Items(list, first, abstract=True)
    if issubclass(kind, Enum):
        return Member(kind)
    return FilePath(kind) if issubclass(kind, PurePath) else None


def _for_class(annotation: Any, kind: Any, inner: list[Converter]) -> Converter:
    def read_fields() -> classes.Fields:
        return {
            name: converter_for(hint, variables | {typing.Self: converter})
            for name, (hint, variables) in _hints(kind, inner).items()
        }

    converter = ANY
    if _is_pydantics(kind) or hasattr(kind, "__pydantic_validator__"):
        from pseudocron.args import pydantic_types

        converter = pydantic_types.converter_for_class(annotation, kind, read_fields, converter_for)
    elif dataclasses.is_dataclass(kind):
        converter = classes.Class(kind, read_fields)
    elif issubclass(kind, msgspec.Struct):
        converter = classes.StructClass(kind, read_fields)
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        converter = classes.NamedTupleClass(kind, read_fields)
    elif _is_typed_dict(kind):
        converter = classes.TypedDictClass(kind, read_fields, lambda: _required_keys(kind))
    return converter


def _is_pydantics(thing: object) -> bool:
    return hasattr(thing, "__get_pydantic_core_schema__") and "pydantic" in sys.modules


def _is_typed_dict(kind: type) -> bool:
    return issubclass(kind, dict) and hasattr(kind, "__required_keys__")


def _qualifier(annotation: Any) -> str | None:
    name = getattr(get_origin(annotation), "_name", None)
    return name if name in _QUALIFIERS else None


def _required_keys(kind: Any) -> frozenset[str]:
    """Python's own `__required_keys__` misses a `Required` or `NotRequired` that is written in a string."""
    required = set(kind.__required_keys__)
    for name, (hint, _) in _hints(kind, []).items():
        while (qualifier := _qualifier(hint)) or get_origin(hint) is Annotated:
            if qualifier == "Required":
                required.add(name)
            elif qualifier == "NotRequired":
                required.discard(name)
            hint = get_args(hint)[0]
    return frozenset(required)


def _bind(parameters: tuple[Any, ...], inner: list[Converter]) -> Variables:
    variables = dict(zip(parameters, inner, strict=False))
    for parameter in parameters[len(inner) :]:
        if getattr(parameter, "__default__", None) is not None:
            variables[parameter] = converter_for(parameter.__default__, variables)
    return variables


def _variables_by_class(kind: type, inner: list[Converter]) -> dict[type, Variables]:
    """For a class and then its bases, as in `class Pair(Box[tuple[int, int]])`."""
    found = {kind: _bind(getattr(kind, "__parameters__", ()), inner)}
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        origin = get_origin(base) or base
        if isinstance(origin, type) and origin not in (typing.Generic, object):
            arguments = (resolve(one, namespace_of(kind), type_params_of(kind)) for one in get_args(base))
            found |= _variables_by_class(origin, [converter_for(one, found[kind]) for one in arguments])
    return found


def _hints(kind: type, inner: list[Converter]) -> dict[str, tuple[Any, Variables]]:
    """Each field's annotation, resolved in the class that declares it, with that class's variables."""
    variables = _variables_by_class(kind, inner)
    declared = {
        name: (one, base) for base in kind.__mro__[::-1] for name, one in annotations_of(base).items()
    }
    if _is_typed_dict(kind):  # it copies the annotations of its bases, which are not in its MRO
        for base in variables:
            for name, one in annotations_of(base).items():
                if name in declared and declared[name][0] == one:
                    declared[name] = one, base
    return {
        name: (resolve(one, _names_in(base), type_params_of(base)), variables.get(base, {}))
        for name, (one, base) in declared.items()
    }


def _names_in(kind: type) -> dict[str, Any]:
    """The names that a class's annotations may use. A default, as in `date: date = None`, hides none."""
    own = {name: one for name, one in vars(kind).items() if isinstance(one, type) or get_origin(one)}
    return {**vars(kind), **vars(builtins), **namespace_of(kind), **own, kind.__name__: kind}


def _annotated(annotation: Any, converter: Converter) -> Converter:
    kind, *notes = get_args(annotation)
    if converter is ANY and kind not in (Any, UNDEFINED) and any(map(_is_pydantics, notes)):
        from pseudocron.args import pydantic_types

        return pydantic_types.Validated(annotation, get_origin(kind) or kind)
    for note in notes:
        if isinstance(note, msgspec.Meta) and converter.kind is not object:
            converter = Constrained(converter, Annotated[converter.kind, note])
    return converter


def _union(arguments: tuple[Any, ...], variables: Variables) -> Converter:
    members: dict[str, Converter] = {}
    for one in arguments:
        if one is not types.NoneType:
            # The label may be stored. It leaves out the module, so that a class can move while jobs wait.
            label = one.__name__ if isinstance(one, type) else re.sub(r"[\w<>]+\.", "", str(one))
            while label in members:
                label += "+"
            members[label] = converter_for(one, variables)
    if ANY in members.values() and not any(member.converts for member in members.values()):
        return ANY
    return OneOf(members, optional=types.NoneType in arguments)


class _Alias(Converter):
    """A `type` statement. It is read at the first use, since it may refer to itself."""

    converts = True

    def __init__(self, alias: Any, variables: Variables) -> None:
        self.name, self._alias, self._variables = alias.__name__, alias, variables

    @functools.cached_property
    def _inner(self) -> Converter:
        try:
            value = self._alias.__value__
        except NameError:  # a name that only a type checker sees
            return ANY
        return converter_for(resolve(value, namespace_of(self._alias)), self._variables)

    def dump(self, value: Any) -> Any:
        return self._inner.dump(value)

    def load(self, stored: Any) -> Any:
        return self._inner.load(stored)
