"""Telling a registration that has run again from a different one.

A callback is known by where its function is written. It replaces those from the same place if their file
has been loaded again or, in a process that has set up two apps or more, if they were registered before the
latest set-up.

So a process with one app keeps every closure and bound method, whatever the order of its lines.
"""

import functools
import inspect
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeVar

from pseudocron.model.errors import InvalidInput


class Origin(NamedTuple):
    key: object  # where the function is written, and what else must match, such as its priority
    name: str
    codes: tuple[CodeType, ...]  # loading a file again makes new ones
    has_state: bool  # two such functions from one place may do different things
    setups: int  # how many there had been when it was registered
    serial: int  # orders all registrations


class Registration(Protocol):
    @property
    def origin(self) -> Origin: ...


Entry = TypeVar("Entry", bound=Registration)


class Origins:
    def __init__(self) -> None:
        self._setups = 0
        self._apps = 0  # a script's instance counts as an app
        self._reported: set[object] = set()
        self._serials = itertools.count()

    def note_setup(self, *, another_app: bool) -> bool:
        """True for the second app. Whatever was registered until now must then go through `settle`."""
        self._setups += 1
        self._apps += another_app
        return another_app and self._apps == 2

    def of(self, function: Callable[..., Any], scope: object = None) -> Origin:
        """Only registrations with an equal `scope` replace each other."""
        places, codes = _definition(function)
        source = inspect.unwrap(function, stop=inspect.ismethod)
        name = getattr(source, "__qualname__", type(source).__name__)
        has_state = not inspect.isfunction(source) or any(
            (source.__closure__, source.__defaults__, source.__kwdefaults__)
        )
        return Origin((places, scope), name, codes, has_state, self._setups, next(self._serials))

    def may_repeat(self, old: Origin, new: Origin) -> bool:
        """Whether `new` is from the same place as `old`, after a second import or a set-up."""
        return old.key == new.key and (new.setups > old.setups or _loaded_again(old, new))

    def remaining(self, entries: Iterable[Entry], new: Origin, *, named: bool = False) -> list[Entry]:
        """The entries that `new` does not replace.

        Tasks and schedules are `named`: two cannot share a name, so they do not wait for a second app.
        """
        kept = []
        for entry in entries:
            old = entry.origin
            if old.key == new.key and _loaded_again(old, new):
                continue
            if self.may_repeat(old, new) and (named or self.several_apps):
                self._report(old)
            else:
                kept.append(entry)
        return kept

    def settle(self, entries: Iterable[Entry]) -> list[Entry]:
        """The entries that stay when the second app is set up, in the order of their registration.

        A factory may register its callbacks first and set its app up last. Only now is it known that
        this was the factory's second call.
        """
        kept = sorted(entries, key=lambda entry: entry.origin.serial)
        by_key = defaultdict(list)
        for entry in kept:
            by_key[entry.origin.key].append(entry.origin)
        for group in by_key.values():
            latest = sum(one.setups == group[-1].setups for one in group)
            if 0 < len(group) - latest < latest:
                raise InvalidInput(
                    f"{group[-1].name} was registered before the first app was set up, and more often after "
                    "it, so it is not known which of those belong to this second app. Register them all "
                    "after PseudoCron(app) or init_app(app)"
                )
            kept = self.remaining(kept, group[-1])
        return kept

    @property
    def several_apps(self) -> bool:
        return self._apps > 1

    def _report(self, old: Origin) -> None:
        """A helper that is used on both sides of a set-up looks just like a factory, so say what was done."""
        if old.has_state and old.key not in self._reported:
            self._reported.add(old.key)
            logging.getLogger("pseudocron").warning(
                "%s was registered again after an app was set up, and replaces the earlier one, as it "
                "should in an app factory. To keep both, register them with no set-up in between.",
                old.name,
            )


def _loaded_again(old: Origin, new: Origin) -> bool:
    return any(before is not now for before, now in zip(old.codes, new.codes, strict=True))


def _definition(function: Callable[..., Any]) -> tuple[tuple[object, ...], tuple[CodeType, ...]]:
    """Where a callable and what it wraps are written, and their code."""
    places: list[object] = []
    seen: list[object] = []
    codes, pending = [], [function]
    while pending:
        layer = inspect.unwrap(pending.pop(), stop=inspect.ismethod)
        if any(layer is other for other in seen):
            continue
        seen.append(layer)
        if isinstance(layer, functools.partial):
            pending.append(layer.func)
        elif inspect.ismethod(layer):  # two classes may inherit one method
            owner = layer.__self__
            places.append((owner if inspect.isclass(owner) else type(owner)).__qualname__)
            pending.append(layer.__func__)
        elif inspect.isfunction(layer):
            code = layer.__code__
            columns = tuple(code.co_positions()) if code.co_name == "<lambda>" else ()  # may share a line
            places.append((code.co_filename, code.co_firstlineno, code.co_qualname, columns))
            codes.append(code)
            pending += hidden_functions(layer)
        elif inspect.ismethod(call := getattr(layer, "__call__", None)):  # noqa: B004
            pending.append(call)
        else:  # a class, or written in C
            places.append((getattr(layer, "__module__", None), getattr(layer, "__qualname__", type(layer))))
    return tuple(places), tuple(codes)


def hidden_functions(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """What a wrapper that takes `*args` holds in its closure. Without `functools.wraps`, only this tells."""
    found: list[Callable[..., Any]] = []
    if inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_VARARGS:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                if inspect.isfunction(cell.cell_contents):
                    found.append(cell.cell_contents)
    return found


origins = Origins()
