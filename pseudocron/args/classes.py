"""Converters for classes with named fields. Each is stored as a dict, where a secret is masked by its key."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import msgspec

from pseudocron.args.converters import ANY, Converter, Mismatch
from pseudocron.args.values import IS_ROW, as_dict, is_row_class

Fields = dict[str, Converter]

# From Python 3.14 an annotation is evaluated when it is read, and may hold a name that is not defined.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    annotations_of = partial(inspect.get_annotations, format=Format.FORWARDREF)
else:
    signature_of, annotations_of = inspect.signature, inspect.get_annotations


class WithDefault(Converter):
    """A default may be of another type than its annotation, as in `limit: int = None`."""

    def __init__(self, inner: Converter, default: object) -> None:
        self.kind, self.name, self.converts = inner.kind, inner.name, inner.converts
        self._inner, self._default, self.as_is = inner, default, inner.as_is

    def dump(self, value: Any) -> Any:
        return value if self._is_default(value) else self._inner.dump(value)

    def load(self, stored: Any) -> Any:
        return stored if self._is_default(stored) else self._inner.load(stored)

    def _is_default(self, value: object) -> bool:
        return type(value) is type(self._default) and value == self._default


def allow_default(converter: Converter, default: object) -> Converter:
    if default is None or type(default) in (str, int, float, bool):
        try:
            converter.dump(default)
        except Mismatch:
            return WithDefault(converter, default)
    return converter


def dump_fields(fields: Fields, values: Mapping[str, Any]) -> dict[str, Any]:
    stored = {}
    try:
        for name, value in values.items():
            field = fields.get(name, ANY)
            stored[name] = value if type(value) in field.as_is else field.dump(value)
    except Mismatch as mismatch:
        raise mismatch.under(f".{name}") from None
    return stored


def load_fields(fields: Fields, stored: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    try:
        for name, value in stored.items():
            field = fields.get(name, ANY)
            values[name] = value if field is ANY or type(value) in field.as_is else field.load(value)
    except Mismatch as mismatch:
        raise mismatch.under(f".{name}") from None
    return values


def _has_own_code(kind: type) -> bool:
    """Whether building an instance runs more than the methods that Python generates, which have no file."""
    methods = (getattr(kind, name, None) for name in ("__new__", "__init__", "__setattr__"))
    return any(inspect.isfunction(one) and one.__code__.co_filename != "<string>" for one in methods)


class Class(Converter):
    """A dataclass, and the base for other classes whose constructor takes their fields by name."""

    converts = True

    def __init__(self, kind: Any, read_fields: Callable[[], Fields]) -> None:
        self.kind, self.name = kind, kind.__name__
        self._read_fields = read_fields
        self._runs_own_code = hasattr(kind, "__post_init__") or _has_own_code(kind)
        self._is_row = is_row_class(kind)

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return signature_of(self.kind).parameters

    @cached_property
    def _fields(self) -> Fields:
        """Read at the first use, since a class may refer to itself."""
        annotated = self._read_fields()
        fields = {name: annotated.get(name, ANY) for name in self._names()}
        for name in fields.keys() & self._parameters.keys():
            fields[name] = allow_default(fields[name], self._parameters[name].default)
        return fields

    @cached_property
    def _required(self) -> frozenset[str]:
        return frozenset(name for name, one in self._parameters.items() if one.default is one.empty)

    @cached_property
    def _set_later(self) -> frozenset[str]:
        return frozenset(self._fields.keys() - self._parameters.keys())

    def _names(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self.kind)]

    def dump(self, value: Any) -> Any:
        if self._is_row:
            raise Mismatch(IS_ROW)
        if type(value) is self.kind:
            stored = self._dump_instance(value)
            if self._runs_own_code and self._dump_instance(self.load(stored)) != stored:
                raise Mismatch(f"would arrive changed, since {self.name} alters its fields when it is built")
            return stored
        if not isinstance(value, Mapping):
            raise self.wrong(value)  # also a subclass, which would arrive without its own fields
        stored = dump_fields(self._fields, as_dict(value))
        self.load(stored)
        return stored

    def _dump_instance(self, value: Any) -> Any:
        unset = msgspec.UNSET
        values = {name: one for name in self._fields if (one := getattr(value, name, unset)) is not unset}
        return dump_fields(self._fields, values)

    def load(self, stored: Any) -> Any:
        if not isinstance(stored, dict):
            raise self.wrong(stored)
        if not stored.keys() <= self._fields.keys():
            raise Mismatch(
                f"is not a field of {self.name}", f".{min(map(str, stored.keys() - self._fields))}"
            )
        if not self._required <= stored.keys():
            raise Mismatch("is missing", f".{min(self._required - stored.keys())}")
        values = load_fields(self._fields, stored)
        try:
            return self._build(values)
        except (ValueError, TypeError, AssertionError) as error:
            # The class's own message may quote the value, so only the error's type is given.
            raise Mismatch(f"was refused by {self.name}, with {type(error).__name__}") from None

    def _build(self, values: dict[str, Any]) -> Any:
        if not self._set_later:
            return self.kind(**values)
        later = {name: values.pop(name) for name in self._set_later & values.keys()}
        built = self.kind(**values)
        for name, value in later.items():
            object.__setattr__(built, name, value)  # the class may be frozen
        return built


class NamedTupleClass(Class):
    def _names(self) -> list[str]:
        return list(self.kind._fields)

    def dump(self, value: Any) -> Any:
        return super().dump(self._by_name(value))

    def load(self, stored: Any) -> Any:
        return super().load(self._by_name(stored))

    def _by_name(self, value: Any) -> Any:
        if type(value) in (list, tuple) and len(value) <= len(self._fields):
            return dict(zip(self._fields, value, strict=False))
        return value


class StructClass(Class):
    """Also reads the JSON that msgspec itself writes, with its renamed fields and its tag."""

    def _names(self) -> list[str]:
        return list(self.kind.__struct_fields__)

    @cached_property
    def _renamed(self) -> dict[str, str]:
        pairs = zip(self.kind.__struct_encode_fields__, self._fields, strict=True)
        return {outside: name for outside, name in pairs if outside not in self._fields}

    def _dump_instance(self, value: Any) -> Any:
        config, stored = self.kind.__struct_config__, super()._dump_instance(value)
        return {config.tag_field: config.tag, **stored} if config.tag_field else stored

    def load(self, stored: Any) -> Any:
        config = self.kind.__struct_config__
        if isinstance(stored, dict) and (self._renamed or config.tag_field):
            stored = {self._renamed.get(name, name): value for name, value in stored.items()}
            if stored.pop(config.tag_field, config.tag) != config.tag:
                raise Mismatch(f"must be {self.name}, and has the tag of another type")
        return super().load(stored)


class TypedDictClass(Class):
    """Keys that it does not declare are kept, as they are in a direct call."""

    def __init__(
        self, kind: Any, read_fields: Callable[[], Fields], read_required: Callable[[], frozenset[str]]
    ) -> None:
        super().__init__(kind, read_fields)
        self.kind, self._read_required = dict, read_required

    @cached_property
    def _required(self) -> frozenset[str]:
        return self._read_required()

    @cached_property
    def _fields(self) -> Fields:
        return self._read_fields()

    def dump(self, value: Any) -> Any:
        return dump_fields(self._fields, self._checked(value))

    def load(self, stored: Any) -> Any:
        return load_fields(self._fields, self._checked(stored))

    def _checked(self, value: object) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise self.wrong(value)
        if missing := self._required - value.keys():
            raise Mismatch("is missing", f".{min(missing)}")
        return as_dict(value)
