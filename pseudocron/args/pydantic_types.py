"""Converters for pydantic's types. Imported only once an annotation names one.

Pydantic dumps the value, and pydantic builds it again. `dump` tries that round trip, and refuses a value
that does not come back equal.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property
from typing import Any, get_args
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from pydantic_core import PydanticSerializationError, to_jsonable_python

from pseudocron.args.classes import Fields, dump_fields, load_fields
from pseudocron.args.converters import ANY, Converter, Mismatch, Text, field_names, set_order
from pseudocron.args.values import IS_ROW, as_dict, decode, encode, is_row_class
from pseudocron.model.errors import InvalidInput

_IS_RECENT = tuple(map(int, pydantic.VERSION.split(".")[:2])) >= (2, 11)  # 2.11 can validate by field name
_TEXTS = bytes, time, timedelta  # written as they are outside a model
_SECRET = "secret"  # a key that gets its value masked wherever it is shown
_UNSET = "$unset"  # lists the fields of a model that are stored although they were not given


def converter_for_class(
    annotation: Any, kind: Any, read_fields: Callable[[], Fields], converter_for: Callable[[Any], Converter]
) -> Converter:
    """`read_fields` reads the annotations of a dataclass. A model has read its own."""

    def read_model_fields() -> Fields:
        kind.model_rebuild(raise_errors=False)
        return {name: converter_for(field.annotation) for name, field in kind.model_fields.items()}

    if issubclass(kind, pydantic.RootModel):
        return Root(kind, kind, read_model_fields)
    if issubclass(kind, pydantic.BaseModel):
        return Model(kind, kind, read_model_fields)
    if hasattr(kind, "__pydantic_validator__"):
        return Model(annotation, kind, read_fields)
    if hasattr(kind, "get_secret_value"):
        content, *_ = *get_args(annotation), bytes if issubclass(kind, pydantic.SecretBytes) else Any
        return Secret(annotation, kind, converter_for(content))
    return Validated(annotation, kind)


class Validated(Converter):
    """A type such as `HttpUrl`, and the base for pydantic's other types."""

    converts = True

    def __init__(self, annotation: Any, kind: Any) -> None:
        self.kind, self.name, self._annotation = kind, kind.__name__, annotation

    @cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        if not _IS_RECENT:
            raise Mismatch(f"needs pydantic 2.11 or later, and {pydantic.VERSION} is installed")
        return pydantic.TypeAdapter(self._annotation)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, self.kind):
            value = self.load(value)
        with suppress(Mismatch):
            return self._verified(value, self._dumped(value))
        return self._verified(value, self._dumped(value, "json"))  # some serializers run only for JSON

    def load(self, stored: Any) -> Any:
        try:
            return self._adapter.validate_python(stored, strict=False, by_name=True)
        except pydantic.ValidationError as error:
            first = error.errors()[0]  # its message may quote the value, so only its code is given
            path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
            raise Mismatch(f"was refused by pydantic: {first['type']}", path) from None
        except (TypeError, AttributeError, LookupError, pydantic.PydanticUserError) as error:
            # Pydantic lets these through, as from a validator that expects other input.
            raise Mismatch(f"could not be built by pydantic, which raised {type(error).__name__}") from None

    def _dumped(self, value: Any, mode: Any = "python") -> Any:
        """Python mode by default, since JSON mode drops secrets and time zones, and fails on some bytes."""
        try:
            dumped = self._adapter.dump_python(
                value, mode=mode, by_alias=False, exclude_unset=True, round_trip=True, warnings=False
            )
        except (ValueError, TypeError, pydantic.PydanticUserError) as error:
            raise Mismatch(f"could not be dumped by pydantic, which raised {type(error).__name__}") from None
        return _storable(dumped)

    def _arriving(self, stored: Any) -> Any:
        """What a job would get."""
        try:
            return self.load(decode(encode(stored, "")))
        except InvalidInput as error:
            path, _, reason = str(error).removesuffix(".").partition(" ")
            raise Mismatch(reason, path) from None

    def _verified(self, value: Any, stored: Any) -> Any:
        _compare(value, self._arriving(stored))
        return stored


class Secret(Validated):
    def __init__(self, annotation: Any, kind: Any, content: Converter) -> None:
        super().__init__(annotation, kind)
        self._content = _Lenient(content)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, self.kind):
            value = self.load(value) if isinstance(value, dict) else super().load(value)
        return self._verified(value, {_SECRET: _storable(self._content.dump(value.get_secret_value()))})

    def load(self, stored: Any) -> Any:
        if isinstance(stored, dict) and stored.keys() == {_SECRET}:
            stored = self._content.load(stored[_SECRET])
        return super().load(stored)


class Model(Validated):
    """A model, or a pydantic dataclass. Stored by field name, so that a secret is masked by its key.

    A field that pydantic's dump leaves out or alters is stored as an arg of its type would be.
    """

    def __init__(self, annotation: Any, kind: Any, read_fields: Callable[[], Fields]) -> None:
        super().__init__(annotation, kind)
        self._read_fields, self._is_row = read_fields, is_row_class(kind)

    @cached_property
    def _fields(self) -> Fields:
        """Read at the first use, since a class may refer to itself."""
        return {name: _Lenient(field) for name, field in self._read_fields().items()}

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """A model with its own `__init__`, as every SQLModel has, takes its fields by alias only."""
        if not getattr(self.kind, "__pydantic_custom_init__", False):
            return {}
        aliases = {name: field.validation_alias for name, field in self.kind.model_fields.items()}
        return {name: alias for name, alias in aliases.items() if isinstance(alias, str)}

    def dump(self, value: Any) -> Any:
        if self._is_row:
            raise Mismatch(IS_ROW)
        if _class_of(type(value)) is _class_of(self.kind):
            return self._dump_instance(value)
        if not isinstance(value, Mapping):
            raise self.wrong(value)  # also a subclass, which would arrive without its own fields
        stored = dump_fields(self._fields, as_dict(value))
        self._arriving(stored)
        return stored

    def _dump_instance(self, value: Any) -> Any:
        unset = _unset_to_store(value)
        given = getattr(value, "model_fields_set", field_names(self.kind))
        fields = {name: one for name, one in _values_in(value).items() if name in given or name in unset}
        marks = {_UNSET: unset} if unset else {}

        @cache  # or else the time would multiply with each level of nested models
        def as_arg(name: str) -> Any:
            return _storable(self._fields.get(name, ANY).dump(fields[name]))

        with suppress(Mismatch):
            stored = self._dumped(value)
            if not isinstance(stored, dict):  # from a model's own serializer
                if not _dump_would_lose(value):
                    return self._verified(value, stored)
            else:
                lost = [name for name, one in fields.items() if name not in stored or _dump_would_lose(one)]
                stored |= {name: as_arg(name) for name in lost} | marks
                arrived = self._arriving(stored)
                if not _differs(value, arrived):
                    return stored
                lost = [name for name, one in fields.items() if _differs(one, getattr(arrived, name, None))]
                return self._verified(value, stored | {name: as_arg(name) for name in lost})
        return self._verified(value, {name: as_arg(name) for name in fields} | marks)

    def load(self, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return super().load(stored)
        values = load_fields(self._fields, stored)
        unset = values.pop(_UNSET, None)
        built = super().load({self._aliases.get(name, name): one for name, one in values.items()})
        if isinstance(unset, list) and isinstance(built, pydantic.BaseModel):
            built.model_fields_set.difference_update(map(str, unset))
        return built


class Root(Model):
    """A `RootModel`, which is stored as its content."""

    def dump(self, value: Any) -> Any:
        if not isinstance(value, pydantic.RootModel):
            return super().dump(value)
        if not _dump_would_lose(value):
            with suppress(Mismatch):
                return self._verified(value, self._dumped(value))
        return self._verified(value, _storable(self._fields["root"].dump(value.root)))

    def load(self, stored: Any) -> Any:
        return Validated.load(self, self._fields["root"].load(stored))


class _Lenient(Converter):
    """A model's field. What does not fit is left for pydantic to coerce or refuse."""

    def __init__(self, inner: Converter) -> None:
        self._inner, self.as_is = inner, inner.as_is

    def dump(self, value: Any) -> Any:
        with suppress(Mismatch):
            return self._inner.dump(value)
        return value

    def load(self, stored: Any) -> Any:
        with suppress(Mismatch):
            return self._inner.load(stored)
        return stored


def _storable(value: Any) -> Any:
    """A dump in the types that `encode` takes."""
    if isinstance(value, Enum):
        return _storable(value.value)
    if value is None or isinstance(value, str | int | float | UUID | Decimal):
        return value
    if isinstance(value, dict):
        texts = (_storable(key) if type(key) in _TEXTS else key for key in value)
        keys = to_jsonable_python(dict.fromkeys(texts), serialize_unknown=True)
        return dict(zip(keys, map(_storable, value.values()), strict=False))
    if isinstance(value, list | tuple | deque):
        return [_storable(one) for one in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_storable, value), key=set_order)
    if isinstance(value, date) and not (isinstance(value, datetime) and value.utcoffset() is None):
        return value
    if type(value) in _TEXTS:
        return Text(type(value)).dump(value)
    if hasattr(type(value), "get_secret_value"):
        return {_SECRET: _storable(value.get_secret_value())}
    if isinstance(value, pydantic.BaseModel) and not isinstance(value, pydantic.RootModel):
        # No converter took this model. Store its fields, so that `_compare` can say which one is at fault.
        return _storable({name: one for name, one in value if name in value.model_fields_set})
    if isinstance(value, Iterator):
        raise Mismatch("holds an iterator, which can be read only once. Use a list")
    try:
        return to_jsonable_python(value)
    except (PydanticSerializationError, ValueError):
        return str(value) if isinstance(value, ZoneInfo) else value  # `encode` refuses the rest, by its path


def _class_of(kind: type) -> type:
    """`Page` for `Page[int]`, which pydantic compares as one class."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def _has_fields(value: Any) -> bool:
    return isinstance(value, pydantic.BaseModel) or bool(field_names(value.__class__))


def _values_in(value: Any) -> dict[str, Any]:
    """The fields of a model or a dataclass, with a model's extra ones."""
    values = {name: getattr(value, name) for name in field_names(value.__class__) if hasattr(value, name)}
    return values | (getattr(value, "__pydantic_extra__", None) or {})


def _unset_to_store(value: Any) -> list[str]:
    """The fields that were not given and that the job's default would not restore, such as a new id."""
    if not isinstance(value, pydantic.BaseModel):
        return []
    names = []
    for name, field in type(value).model_fields.items():
        if name not in value.model_fields_set and hasattr(value, name):
            is_fixed = field.default_factory in (None, list, dict, set, frozenset, tuple)
            if not is_fixed or _differs(getattr(value, name), field.get_default(call_default_factory=True)):
                names.append(name)
    return names


def _dump_would_lose(value: Any) -> bool:
    """Whether pydantic's dump of this would lose something that a round trip does not show.

    There are two such losses. An unset field with a default such as `date.today` comes back equal today, but
    not tomorrow. And a secret is masked by its key, which a serializer may drop, as a NamedTuple's does.
    """
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return True
    if isinstance(value, list | tuple | set | frozenset | deque | dict):
        return any(map(_dump_would_lose, value.values() if isinstance(value, dict) else value))
    if _has_fields(value):
        return bool(_unset_to_store(value)) or _dump_would_lose(_values_in(value))
    return hasattr(type(value), "get_secret_value")


def _differs(given: Any, arrived: Any) -> bool:
    with suppress(Mismatch):
        _compare(given, arrived)
        return False
    return True


def _compare(given: Any, arrived: Any) -> None:
    """Raises where the two differ. Unlike `==` it gives the place, and sees which fields were set."""
    parts: Iterable[tuple[str, Any, Any]] = ()
    if _has_fields(given):
        if _class_of(type(given)) is not _class_of(type(arrived)):
            raise Mismatch(f"would arrive as {type(arrived).__name__}, not {type(given).__name__}")
        if getattr(given, "__pydantic_private__", None) != getattr(arrived, "__pydantic_private__", None):
            raise Mismatch("would arrive without the values of its private attributes. Make them fields")
        ours, theirs = _values_in(given), _values_in(arrived)
        if ours.keys() != theirs.keys() or _set_in(given) != _set_in(arrived):
            raise Mismatch("would arrive with other fields set")
        parts = ((f".{name}", one, theirs[name]) for name, one in ours.items())
    elif isinstance(given, list | tuple) and isinstance(arrived, list | tuple) and len(given) == len(arrived):
        parts = ((f"[{place}]", one, arrived[place]) for place, one in enumerate(given))
    elif isinstance(given, dict) and isinstance(arrived, dict) and given.keys() == arrived.keys():
        parts = ((f'["{str(key)[:40]}"]', one, arrived[key]) for key, one in given.items())
    elif type(given) is type(arrived) and _has_no_equality(type(given)) and hasattr(given, "__dict__"):
        _compare(vars(given), vars(arrived))
    elif given != arrived or _zone_of(given) != _zone_of(arrived):
        raise Mismatch("would arrive changed, since pydantic builds another value from what is stored")
    for step, one, other in parts:
        if one is not other:
            try:
                _compare(one, other)
            except Mismatch as mismatch:
                raise mismatch.under(step) from None


def _has_no_equality(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__


def _set_in(value: object) -> object:
    return getattr(value, "model_fields_set", None)


def _zone_of(value: object) -> str | None:
    return getattr(value.tzinfo, "key", None) if isinstance(value, datetime) else None
