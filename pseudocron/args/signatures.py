"""A handler's signature: how its args are stored, and how a job calls it."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property, wraps
from importlib import import_module
from itertools import pairwise
from typing import Any, Protocol
from uuid import UUID

import msgspec

from pseudocron.args.annotations import converter_for, resolve_in, source_of
from pseudocron.args.classes import allow_default, signature_of
from pseudocron.args.converters import ANY, Converter, Mismatch, Plain
from pseudocron.args.results import convert_result, result_converter
from pseudocron.args.values import Unstorable, decode, encode
from pseudocron.model.errors import Fail, InvalidInput
from pseudocron.model.limit import FromArgs
from pseudocron.util.coroutines import call_to_end


class Dependencies(Protocol):
    """The parameters of a handler that a framework fills, and that a job's args leave out."""

    names: frozenset[str]

    async def call(self, inner: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
        """Resolve them for the running job, await `inner` with their values, and clean them up."""


def _read_signature(function: Callable[..., Any]) -> tuple[inspect.Signature, bool]:
    """A function's signature, and whether a decorator around it may supply some of the arguments."""
    if not hasattr(function, "__wrapped__") or hasattr(function, "__signature__"):
        return signature_of(function), False
    if inspect.isfunction(function):
        own = signature_of(function, follow_wrapped=False)
        if not any(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in own.parameters.values()):
            return own, False
    return signature_of(function), True


class Signature:
    """Of a handler that takes its args by position: a task's as one value, an event's one by one.

    Annotations are read at the first use, when the names in them are defined.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self.is_async = inspect.iscoroutinefunction(function)
        whole, self._decorated = self._read()
        self.dependencies: Dependencies | None = None
        if "fastapi" in sys.modules:
            fastapi = import_module("pseudocron.frameworks.fastapi")
            self.dependencies = fastapi.dependencies_of(function, whole, name)
        self._filled = self.dependencies.names if self.dependencies else frozenset()
        self._signature = whole.replace(
            parameters=[one for one in whole.parameters.values() if one.name not in self._filled]
        )
        self._check_parameters(list(whole.parameters.values()))

    def _read(self) -> tuple[inspect.Signature, bool]:
        try:
            return _read_signature(self._function)
        except ValueError:  # some built-in functions have none
            return signature_of(lambda *args: None), False

    def _check_parameters(self, parameters: list[inspect.Parameter]) -> None:
        for one, following in pairwise(parameters):
            by_position = following.kind <= following.VAR_POSITIONAL and following.name not in self._filled
            if one.name in self._filled and by_position:
                raise InvalidInput(
                    f"{self._name}() gets its args by position, so the dependency {one.name!r} must come last"
                )

    def check_takes_no_args(self) -> None:
        """Raises `TypeError` if a job must give it some."""
        if not self._decorated:
            self._signature.bind()

    @cached_property
    def result(self) -> Converter:
        return result_converter(self._function)

    @cached_property
    def converters(self) -> dict[str, Converter]:
        """By parameter, for those whose annotation says something."""
        return {
            name: allow_default(converter, one.default)
            for name, one in self._read()[0].parameters.items()  # again, as more names are defined by now
            if name not in self._filled
            and self._says_something(converter := converter_for(resolve_in(self._function, one.annotation)))
        }

    def _says_something(self, converter: Converter) -> bool:
        # `args: dict` is how handlers say "some JSON".
        return converter is not ANY and not (type(converter) is Plain and converter.kind in (dict, list))

    @cached_property
    def _positional(self) -> tuple[list[str], str]:
        """The names of the positional parameters, and of the one that takes the rest."""
        parameters = self._signature.parameters.values()
        names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
        return names, next((one.name for one in parameters if one.kind == one.VAR_POSITIONAL), "")

    def _convert(self, convert: Callable[[Converter, Any], Any], args: Sequence[Any]) -> Sequence[Any]:
        if self._decorated:
            try:
                self._signature.bind(*args)
            except TypeError:
                return args  # the decorator adds or takes some, so their names are unknown
        (names, rest), converted = self._positional, []
        for place, value in enumerate(args):
            name = names[place] if place < len(names) else rest
            try:
                converted.append(convert(self.converters.get(name, ANY), value))
            except Mismatch as mismatch:
                raise mismatch.under(name) from None
        return converted

    def dump(self, args: Sequence[Any]) -> Sequence[Any]:
        """The stored form of what a job will call the handler with. Raises `InvalidInput`."""
        try:
            return self._convert(_dump_or_keep, args)
        except (Mismatch, RecursionError) as error:
            raise self._refusal(error) from None

    def _refusal(self, error: Exception) -> InvalidInput:
        reason = (
            error if isinstance(error, Mismatch) else "an argument is nested too deep, or contains itself"
        )
        return InvalidInput(f"{self._name}(): {reason}")

    def _load(self, args: Sequence[Any]) -> Sequence[Any]:
        return self._convert(lambda converter, stored: converter.load(stored), args)

    def run(self, /, *args: Any, **dependencies: Any) -> Any:
        """Call the handler with a job's stored args, and give the stored form of its result."""
        if self.converters:
            try:
                args = tuple(self._load(args))
            except Mismatch as mismatch:
                raise self._misfit(mismatch) from None
        try:
            result = self._function(*args, **dependencies)
        except TypeError as error:
            self._fail_if_never_entered(error)
            raise
        return convert_result(self._dump_result, result) if self.result.converts else result

    def check(self, *args: Any) -> None:
        """Raise `Fail`, as `run` would, if these stored args do not fit. The handler is not called."""
        try:
            self._load(args)
            if not self._decorated:
                self._bind_stored(args)
        except (Mismatch, TypeError) as error:
            raise self._misfit(error) from None

    def _bind_stored(self, args: Sequence[Any]) -> None:
        self._signature.bind(*args)

    def _dump_result(self, result: Any) -> Any:
        """The work is done by now, so a result that does not fit is kept as it is, if it can be."""
        try:
            return self.result.checked_dump(result)
        except Mismatch as mismatch:
            with suppress(InvalidInput):
                encode(result)
                return result
            return Unstorable(f"{mismatch.path and f'at {mismatch.path} '}{mismatch.reason}")

    def _misfit(self, reason: object) -> Fail:
        return Fail(f"Its args do not fit the signature of {self._name}(): {reason}")

    def _fail_if_never_entered(self, error: TypeError) -> None:
        """Python refuses a call before the function has a frame. A TypeError from its body has one."""
        source = source_of(self._function)
        if not inspect.isfunction(source := getattr(source, "__func__", source)):
            return
        traceback = error.__traceback__
        while traceback:
            if traceback.tb_frame.f_code is source.__code__:
                return
            traceback = traceback.tb_next
        name, _, reason = str(error).partition("() ")
        if name == source.__qualname__:  # or else it is a decorator's own error
            raise self._misfit(f"it {reason}" if reason.startswith(("takes", "got")) else reason) from None

    def reader(self, option: str, given: FromArgs) -> FromArgs:
        """What reads a key or a cost from a job's stored args, as `option` has named it."""
        return self._typed(given) if callable(given) else given

    def _typed(self, key: Callable[..., object]) -> Callable[..., object]:
        """`key`, given the args as the handler gets them, with an answer that is alike in every process."""

        @wraps(key)
        def typed_key(*args: Any) -> object:
            if not any(converter.converts for converter in self.converters.values()):
                return key(*args)
            try:
                loaded = self._load(args)
            except Mismatch:
                return None  # the job starts, and fails with the reason
            return msgspec.to_builtins(
                call_to_end(key, *loaded),
                builtin_types=(datetime, date, UUID, Decimal),
                order="deterministic",
                enc_hook=_key_part,
            )

        return typed_key


def _key_part(value: object) -> object:
    converter = converter_for(type(value))
    return converter.dump(value) if converter.converts else ascii(value)


def _dump_or_keep(converter: Converter, value: object) -> Any:
    """A caller who names the hook may give the stored form too, as the command line does."""
    if converter is ANY or type(value) in converter.as_is:
        return value
    try:
        return converter.checked_dump(value)
    except Mismatch:
        with suppress(Mismatch, InvalidInput):
            converter.load(decode(encode(value)))
            return value
        raise
