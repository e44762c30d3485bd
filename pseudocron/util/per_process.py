"""State that must not cross a fork: locks, threads, connections."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """One value for each process, made at first use.

    It goes by process id, because uWSGI forks without running Python's fork hooks. It holds no lock, which
    a fork could strand, so threads that race may each call `make`; all of them get the same value.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_pid: dict[int, T] = {}
        # The values of our ancestors. They are kept because a finalizer might close a parent's connection.
        self.inherited: list[T] = []

    def get(self) -> T:
        try:
            return self._by_pid[os.getpid()]
        except KeyError:
            pass
        pid = os.getpid()
        for other, value in self._by_pid.copy().items():
            if other != pid:  # forget an ancestor's id, since a later child of ours may be given it
                self.inherited.append(value)
                self._by_pid.pop(other, None)
        return self._by_pid.setdefault(pid, self._make())

    def peek(self) -> T | None:
        """This process's value, if it has been made."""
        return self._by_pid.get(os.getpid())

    def reset(self) -> None:
        """Forget this process's value, so that the next `get` makes a new one."""
        self._by_pid.pop(os.getpid(), None)
