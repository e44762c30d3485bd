"""Converting the result of a job or step by its function's return annotation.

The work is done by then, so `convert_result` keeps a result that does not fit as it is.
"""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache
from typing import Any, get_args, get_origin

from pseudocron.args.annotations import converter_for, namespace_of, resolve, source_of, type_params_of
from pseudocron.args.classes import annotations_of
from pseudocron.args.converters import ANY, Converter


def result_converter(function: Callable[..., Any]) -> Converter:
    """The converter for a function's return annotation."""
    source = source_of(function)
    annotation = annotations_of(source).get("return") if callable(source) else None
    if annotation is None:
        return ANY
    key = annotation, _Globals(namespace_of(source)), type_params_of(source), repr(annotation)
    try:
        return _read(*key)
    except TypeError:  # an annotation that cannot be hashed
        return _read.__wrapped__(*key)


class _Globals:
    """A module's names as a cache key. A step's function is often new at each call, so it cannot be one."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names

    def __hash__(self) -> int:
        return id(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Globals) and other.names is self.names


@lru_cache(maxsize=1024)
def _read(annotation: Any, namespace: _Globals, type_params: tuple[Any, ...], spelling: str) -> Converter:
    """`spelling` is only for the cache: `A | B` equals `B | A`, but the two store a value differently."""
    annotation = resolve(annotation, namespace.names, type_params)
    if get_origin(annotation) in (Awaitable, Coroutine) and get_args(annotation):
        annotation = get_args(annotation)[-1]
    return converter_for(annotation)


def convert_result(convert: Callable[[Any], Any], result: Any) -> Any:
    if result is None:
        return None
    if inspect.isawaitable(result):
        return _convert_awaited(convert, result)
    try:
        return convert(result)
    except Exception:
        return result


async def _convert_awaited(convert: Callable[[Any], Any], pending: Awaitable[Any]) -> Any:
    return convert_result(convert, await pending)
