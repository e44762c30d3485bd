"""Signals whose receivers may be defined inside an app factory."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import blinker

from pseudocron.origins import Origin, origins

Receiver = TypeVar("Receiver", bound=Callable[..., Any])


class _Connection(NamedTuple):
    receiver: Callable[..., Any]
    origin: Origin


class Signal(blinker.NamedSignal):
    """Keeps a function until it is disconnected, or until a factory connects its next self.

    blinker holds receivers weakly, so one that a factory defines would be gone when the factory returns.
    """

    def __init__(self, name: str, doc: str | None = None) -> None:
        super().__init__(name, doc)
        self._origins: WeakKeyDictionary[Callable[..., Any], Origin] = WeakKeyDictionary()
        _signals.add(self)

    def connect(self, receiver: Receiver, sender: Any = blinker.ANY, weak: bool | None = None) -> Receiver:
        if not inspect.isfunction(receiver):  # a method lasts as long as its object, as blinker has it
            return super().connect(receiver, sender, weak=weak is not False)
        origin = origins.of(receiver, id(sender))
        self._origins[receiver] = origin
        self._keep_only(lambda connections: origins.remaining(connections, origin))
        return super().connect(receiver, sender, weak=bool(weak))

    def _keep_only(self, choose: Callable[[list[_Connection]], list[_Connection]]) -> None:
        connections = [_Connection(*pair) for pair in self._origins.items()]
        kept = choose(connections)
        for one in connections:
            if one not in kept:
                del self._origins[one.receiver]
                self.disconnect(one.receiver)


_signals: WeakSet[Signal] = WeakSet()


def settle() -> None:
    """Disconnect the functions that a factory has connected again for the second app."""
    for signal in _signals:
        signal._keep_only(origins.settle)
