"""A job's exceptions: which are failures, their text, and a step's in a form that can be raised again."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any

from pseudocron.args.values import decode, encode
from pseudocron.attempt.claim import RunningAttempt
from pseudocron.jobs.steps import StoredError
from pseudocron.model.errors import leaves
from pseudocron.model.job import storable

_KEPT_STACKS = 500
_LONGEST_VALUE = 4000  # characters of JSON, for an exception's args and for each attribute
_MOST_PARTS = 100  # of an exception group

# Formatting a stack reads and parses source lines, which costs ten times the rest of a failed attempt.
_stacks: dict[tuple[tuple[str, CodeType, int], ...], str] = {}


def is_clean_exit(attempt: RunningAttempt, error: SystemExit) -> bool:
    """Whether a handler or step has ended itself with `sys.exit(0)`, as a command does when it succeeds."""
    if error.code not in (0, None) or attempt.forked:
        return False
    # A server's signal handler may also exit with 0, in the middle of whatever the main thread is doing.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not any(_is_signal_handler(frame, caller) for caller, frame in pairwise(frames))


def _is_signal_handler(frame: FrameType, caller: FrameType) -> bool:
    """Python hands a signal handler the frame that it interrupted, as an argument or in `*args`."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]
    return any(value is caller for value in values)


def causes(error: BaseException | None) -> Iterator[list[BaseException]]:
    """An error with all that it groups, then the same for the error that led to it, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield [error, *leaves(error)]
        error = error.__cause__ or error.__context__


def summary(error: BaseException) -> str:
    """Its type and message. This survives an exception whose __str__ raises."""
    return "".join(traceback.format_exception_only(error))


def format_traceback(error: BaseException, its_summary: str) -> str:
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        return "".join(traceback.format_exception(error))
    places, entry = [], error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        places.append((code.co_filename, code, entry.tb_lasti))  # equal code may be in two files
        entry = entry.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _KEPT_STACKS:
            _stacks.clear()
        stack = _stacks[key] = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{stack}{its_summary}"


def to_stored(error: BaseException) -> StoredError:
    """Its class, its text, and those of its args and attributes that can be stored."""
    stored = StoredError(_lineage(type(error)), text=_text_of(error))
    if isinstance(error, BaseExceptionGroup):
        stored.args = encode([storable(error.message, 500)])
        stored.parts = [to_stored(one) for one in error.exceptions[:_MOST_PARTS]]
    else:
        stored.args = _if_storable(error.args) or encode([stored.text])
    attributes = _slots(error) | vars(error)
    stored.attributes = {name: text for name, value in attributes.items() if (text := _if_storable(value))}
    return stored


def _text_of(error: BaseException) -> str:
    with suppress(Exception):
        return storable(str(error), _LONGEST_VALUE)
    return ""


def _slots(error: BaseException) -> dict[str, object]:
    """The attributes that `vars` lacks, such as an OSError's `errno`."""
    members = (item for kind in type(error).__mro__ for item in vars(kind).items())
    names = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    values = {name: getattr(error, name, None) for name in names if not name.startswith("__")}
    return {name: value for name, value in values.items() if value is not None}


def _if_storable(value: object) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        value = int(value)  # a status code is often an IntEnum, which compares equal to this
    with suppress(Exception):
        if len(text := encode(value)) <= _LONGEST_VALUE:
            return text
    return ""


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _lineage(kind: type) -> list[str]:
    return [_name_of(base) for base in kind.__mro__ if issubclass(base, BaseException) and _is_real(base)]


def _is_real(kind: type) -> bool:
    return "_stands_in" not in vars(kind)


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

    def rebuild(self, stored: StoredError) -> tuple[BaseException, bool]:
        """The exception, and whether it has its own class. If that cannot be, it has the nearest base."""
        args = decode(stored.args)
        if stored.parts:
            args.append([self.rebuild(part)[0] for part in stored.parts])
        if stored.classes[0] not in self._loaded:
            del self._loaded  # the job may have imported it since we looked
        for name in stored.classes:
            with suppress(KeyError, TypeError):  # a class that is written in C may refuse these args
                return _make_alike(self._loaded[name], args, stored), name == stored.classes[0]
        return Exception(*args), False


def _make_alike(kinds: list[type[BaseException]], args: list[Any], stored: StoredError) -> BaseException:
    """An error with the stored text, which an `except` for any of these classes catches."""
    error = _make(kinds[0], args, stored)
    if len(kinds) == 1 and _text_of(error) == stored.text:
        return error
    body = {"_stands_in": True, "__module__": kinds[0].__module__, "__str__": lambda _: stored.text}
    with suppress(TypeError):  # these classes allow no such subclass
        return _make(type(kinds[0].__name__, tuple(kinds), body), args, stored)
    return error


def _make(kind: type[BaseException], args: list[Any], stored: StoredError) -> BaseException:
    # Without __init__, which often takes other arguments than the exception keeps as its args.
    error = kind.__new__(kind, *args)
    object.__setattr__(error, "args", tuple(args))
    for name, text in stored.attributes.items():
        with suppress(AttributeError):
            object.__setattr__(error, name, decode(text))
    return error
