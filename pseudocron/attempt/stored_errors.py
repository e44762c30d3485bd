"""A step's exception in a form that can be stored, and made into an exception again for a replay."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from types import MemberDescriptorType
from typing import Any, NoReturn, TypeAlias

from pseudocron.args.values import decode, encode
from pseudocron.jobs.steps import StoredError, StoredValue
from pseudocron.model.job import storable

_LONGEST_VALUE = 4000  # characters of JSON, for each arg and attribute
_MOST_PARTS = 100  # of an exception group
_DEPTH = 2  # of exceptions that hold others, as SQLAlchemy's hold the driver's

Refuse: TypeAlias = Callable[[str], NoReturn]  # is given words for a value that was not stored


def to_stored(error: BaseException, depth: int = _DEPTH) -> StoredError:
    stored = StoredError(_lineage(type(error)), _text_of(error))
    if isinstance(error, BaseExceptionGroup):
        stored.args = [encode(storable(error.message, 500))]
        stored.parts = [to_stored(one, depth) for one in error.exceptions[:_MOST_PARTS]]
    else:
        stored.args = [_value_to_store(value, depth) for value in error.args]
    for name, value in _attributes(error).items():
        kept = _value_to_store(value, depth)
        # Python reads some attributes to print a traceback, and does without them if they are missing.
        if kept is not None or not _is_pythons(error, name):
            stored.attributes[name] = kept
    return stored


def _text_of(error: BaseException) -> str:
    with suppress(Exception):
        return storable(str(error), _LONGEST_VALUE)
    return ""


def _attributes(error: BaseException) -> dict[str, object]:
    """With those that `vars` lacks, such as an OSError's `errno`."""
    members = (item for kind in type(error).__mro__ for item in vars(kind).items())
    slots = [name for name, one in members if isinstance(one, MemberDescriptorType) and name[:2] != "__"]
    values = {name: getattr(error, name, None) for name in [*slots, "__cause__"]}
    return {name: value for name, value in values.items() if value is not None} | vars(error)


def _is_pythons(error: BaseException, name: str) -> bool:
    builtins = [kind for kind in type(error).__mro__ if kind.__module__ == "builtins"]
    return name.startswith("__") or any(name in vars(kind) for kind in builtins)


def _value_to_store(value: object, depth: int) -> StoredValue:
    if type(value) is _NotStored:  # a step has raised an error that was itself replayed
        return None
    if isinstance(value, BaseException):
        return to_stored(value, depth - 1) if depth else None
    if isinstance(value, int) and not isinstance(value, bool):
        value = int(value)  # a status code is often an IntEnum, which compares equal to this
    with suppress(Exception):
        if len(text := encode(value)) <= _LONGEST_VALUE:
            return text
    return None


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _lineage(kind: type) -> list[str]:
    return [_name_of(base) for base in kind.__mro__ if issubclass(base, BaseException) and _is_real(base)]


def _is_real(kind: type) -> bool:
    return "_stands_in" not in vars(kind)


class _NotStored:
    """Takes the place of a value that could not be stored, and refuses any use.

    If the attribute were left out, `getattr(error, "response", None)` would send a replay another way.
    """

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self._refuse = refuse

    def __repr__(self) -> str:
        return "<not stored>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python only asks whether there is one
            raise AttributeError(name)
        self._refuse()

    def _use(self, *_args: object, **_kwargs: object) -> NoReturn:
        self._refuse()

    __bool__ = __eq__ = __hash__ = __lt__ = __gt__ = __le__ = __ge__ = __str__ = __format__ = _use
    __len__ = __iter__ = __contains__ = __getitem__ = __call__ = _use
    __class__ = property(_use)  # which `isinstance` reads


def raise_missing(what: str) -> NoReturn:
    raise AttributeError(f"A replayed error lacks {what}")


class Rebuilder:
    """Makes stored errors into exceptions. It imports nothing, so the store cannot choose code to run."""

    @cached_property
    def _loaded(self) -> dict[str, list[type[BaseException]]]:
        """By name, which two classes may share: botocore makes its classes anew for each session."""
        found: dict[str, list[type[BaseException]]] = {}
        unseen = [BaseException]
        for kind in unseen:
            if _is_real(kind) and kind not in found.setdefault(_name_of(kind), []):
                found[_name_of(kind)].insert(0, kind)  # so that a subclass comes before its base
                unseen += type.__subclasses__(kind)
        return found

    def rebuild(self, stored: StoredError, refuse: Refuse) -> tuple[BaseException, bool]:
        """The exception, and whether it has its own class. If that cannot be, it has the nearest base."""
        if stored.classes[0] not in self._loaded:
            del self._loaded  # the job may have imported it since we looked
        for name in stored.classes:
            with suppress(KeyError, TypeError):  # a class that is written in C may refuse these args
                return self._make_alike(self._loaded[name], stored, refuse), name == stored.classes[0]
        return Exception(stored.text), False

    def _make_alike(
        self, kinds: list[type[BaseException]], stored: StoredError, refuse: Refuse
    ) -> BaseException:
        """An error with the stored text, which an `except` for any of these classes catches."""
        if len(kinds) > 1 or _text_of(self._make(kinds[0], stored, raise_missing)) != stored.text:
            body = {"_stands_in": True, "__module__": kinds[0].__module__, "__str__": lambda _: stored.text}
            with suppress(TypeError):  # these classes allow no such subclass
                return self._make(type(kinds[0].__name__, tuple(kinds), body), stored, refuse)
        return self._make(kinds[0], stored, refuse)

    def _make(self, kind: type[BaseException], stored: StoredError, refuse: Refuse) -> BaseException:
        def load(value: StoredValue, what: str) -> Any:
            if value is None:
                return _NotStored(partial(refuse, f"{what}, which cannot be stored"))
            return decode(value) if isinstance(value, str) else self.rebuild(value, refuse)[0]

        args = [load(value, f"its args[{index}]") for index, value in enumerate(stored.args)]
        if stored.parts:
            args.append([self.rebuild(part, refuse)[0] for part in stored.parts])
        # Without __init__, which often takes other arguments than the exception keeps as its args.
        error = kind.__new__(kind, *args)
        object.__setattr__(error, "args", tuple(args))
        for name, value in stored.attributes.items():
            with suppress(AttributeError):
                object.__setattr__(error, name, load(value, f"its attribute {name!r}"))
        return error
