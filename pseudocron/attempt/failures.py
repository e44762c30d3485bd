"""A job's exceptions: which are failures, their text, and a step's in a form that can be raised again."""

import signal
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType
from typing import Any

from pseudocron.args.values import decode, encode
from pseudocron.attempt.claim import RunningAttempt
from pseudocron.jobs.steps import StoredError
from pseudocron.model.errors import leaves
from pseudocron.model.job import storable

_KEPT_STACKS = 500
_LONGEST_VALUE = 4000  # characters of JSON, for an exception's args and for each attribute
_MOST_PARTS = 100  # of an exception group
_BUILT_IN_ATTRIBUTES = ("errno", "strerror", "filename", "filename2", "name", "path")  # `vars` lacks these

# Formatting a stack reads and parses source lines, which costs ten times the rest of a failed attempt.
_stacks: dict[tuple[tuple[str, CodeType, int], ...], str] = {}


def is_clean_exit(attempt: RunningAttempt, error: SystemExit) -> bool:
    """Whether a handler or step has ended itself with `sys.exit(0)`, as a command does when it succeeds."""
    if error.code not in (0, None) or attempt.forked:
        return False
    # A server's signal handler may also exit with 0, in the middle of whatever the main thread is doing.
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return not any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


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
    """Its class, and those of its args and attributes that can be stored."""
    stored = StoredError([_name_of(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)])
    if isinstance(error, BaseExceptionGroup):
        stored.args = encode([storable(error.message, 500)])
        stored.parts = [to_stored(one) for one in error.exceptions[:_MOST_PARTS]]
    else:
        message = storable(summary(error).partition(": ")[2].strip(), 2000)
        stored.args = _if_storable(error.args) or encode([message])
    attributes = {name: getattr(error, name, None) for name in _BUILT_IN_ATTRIBUTES}
    attributes = {name: value for name, value in attributes.items() if value is not None} | vars(error)
    stored.attributes = {name: text for name, value in attributes.items() if (text := _if_storable(value))}
    return stored


def _if_storable(value: object) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        value = int(value)  # a status code is often an IntEnum, which compares equal to this
    with suppress(Exception):
        if len(text := encode(value)) <= _LONGEST_VALUE:
            return text
    return ""


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


class Rebuilder:
    """Makes stored errors into exceptions. It imports nothing, so the store cannot choose code to run."""

    @cached_property
    def _loaded(self) -> dict[str, type[BaseException]]:
        found, unseen = {}, [BaseException]
        for kind in unseen:
            found[_name_of(kind)] = kind  # of two with one name, the later was defined last
            unseen += type.__subclasses__(kind)
        return found

    def rebuild(self, stored: StoredError) -> tuple[BaseException, bool]:
        """The exception, and whether it has its own class. If that is not loaded, it has the nearest base."""
        args = decode(stored.args)
        if stored.parts:
            args.append([self.rebuild(part)[0] for part in stored.parts])
        if stored.classes[0] not in self._loaded:
            del self._loaded  # the job may have imported it since we looked
        for name in stored.classes:
            with suppress(KeyError, TypeError):  # a class that is written in C may refuse these args
                return self._make(self._loaded[name], args, stored), name == stored.classes[0]
        return Exception(*args), False

    @staticmethod
    def _make(kind: type[BaseException], args: list[Any], stored: StoredError) -> BaseException:
        # Without __init__, which often takes other arguments than the exception keeps as its args.
        error = kind.__new__(kind, *args)
        object.__setattr__(error, "args", tuple(args))
        for name, text in stored.attributes.items():
            with suppress(AttributeError):
                object.__setattr__(error, name, decode(text))
        return error
