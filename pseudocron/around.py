"""Code that runs around every job."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

from pseudocron.model.errors import InvalidInput
from pseudocron.origins import Origin, origins

Function = TypeVar("Function", bound=Callable[[Any], Iterator[Any]])


class Around(NamedTuple):
    enter: Callable[[Any], AbstractContextManager[Any]]
    origin: Origin
    function: Callable[[Any], Iterator[Any]]


arounds: list[Around] = []  # outermost first


def around_job(function: Function) -> Function:
    """Run a generator around each attempt of every job, inside its app context. It yields once."""
    is_generator: bool = inspect.isgeneratorfunction(function)
    if not is_generator:
        raise InvalidInput(
            "around_job takes a function with one `yield`, at which the job runs. Not an async one"
        )
    origin = origins.of(function)
    kept = origins.remaining((old for old in arounds if old.function != function), origin)
    arounds[:] = [*kept, Around(contextmanager(function), origin, function)]
    return function


def settle() -> None:
    """Drop the functions that a factory has registered again for the second app."""
    arounds[:] = origins.settle(arounds)
