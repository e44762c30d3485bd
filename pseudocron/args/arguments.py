"""A task's arguments, which are stored by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pseudocron.args.classes import load_fields
from pseudocron.args.converters import ANY, Converter, Mismatch
from pseudocron.args.results import convert_result
from pseudocron.args.signatures import Signature
from pseudocron.args.values import as_dict
from pseudocron.model.checks import nearest
from pseudocron.model.errors import Fail, InvalidInput
from pseudocron.model.limit import FromArgs

POSITIONAL = "*args"  # the stored key for arguments whose names cannot be known
# The key for arguments that are not JSON. The others beside it only describe them. A key like this is masked.
OPAQUE = "*secret_body"


class Arguments(Signature):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function, name)
        parameters = self._signature.parameters.values()
        named = [one for one in parameters if one.kind != one.VAR_KEYWORD]
        self._order = [one.name for one in named]
        self._known = frozenset(self._order)
        self._required = frozenset(one.name for one in named if one.default is one.empty)
        self._rest = next((one.name for one in parameters if one.kind == one.VAR_KEYWORD), "")

    def _check_parameters(self, parameters: list[inspect.Parameter]) -> None:
        function = self._function
        for one in parameters:
            if one.kind in (one.POSITIONAL_ONLY, one.VAR_POSITIONAL):
                is_inner = inspect.isfunction(function) and function.__closure__ and not self._decorated
                hint = ". If this is a decorator's wrapper, it needs functools.wraps" if is_inner else ""
                raise InvalidInput(
                    f"A task's arguments are stored by name, so {self._name!r} cannot take {one}{hint}"
                )

    def _says_something(self, converter: Converter) -> bool:
        return converter is not ANY

    def _converters_for(self, kwargs: Mapping[str, Any]) -> dict[str, Converter]:
        if self._rest not in self.converters:
            return self.converters
        others = kwargs.keys() - self._known - {POSITIONAL}
        return self.converters | dict.fromkeys(others, self.converters[self._rest])

    def _convert(self, convert: Callable[[Converter, Any], Any], args: Sequence[Any]) -> Sequence[Any]:
        if len(args) != 1 or not isinstance(args[0], Mapping):
            return args
        kwargs = as_dict(args[0])
        for name, converter in self._converters_for(kwargs).items():
            if name in kwargs:
                try:
                    kwargs[name] = convert(converter, kwargs[name])
                except Mismatch as mismatch:
                    raise mismatch.under(name) from None
        return [kwargs]

    def call(self, kwargs: object, /, **dependencies: Any) -> Any:
        if not isinstance(kwargs, dict):
            raise Fail(f"The task {self._name!r} takes its args as a dict of keyword arguments")
        if POSITIONAL in kwargs:
            by_name = dict(kwargs)
            return self._function(*by_name.pop(POSITIONAL), **by_name, **dependencies)
        return self._function(**kwargs, **dependencies)

    def run(self, kwargs: object = None, /, *others: object, **dependencies: Any) -> Any:
        if others:
            kwargs = None
        try:
            if self.converters and isinstance(kwargs, dict):
                kwargs = load_fields(self._converters_for(kwargs) if self._rest else self.converters, kwargs)
        except Mismatch as mismatch:
            raise self._misfit(mismatch) from None
        try:
            if type(kwargs) is dict and POSITIONAL not in kwargs:
                result = self._function(**kwargs, **dependencies)
            else:
                result = self.call(kwargs, **dependencies)
        except TypeError as error:
            self._fail_if_never_entered(error)
            raise
        return convert_result(self._dump_result, result) if self.result.converts else result

    def _bind_stored(self, args: Sequence[Any]) -> None:
        if len(args) > 1 or not (args and isinstance(args[0], dict)):
            raise TypeError("it takes a dict of keyword arguments")
        self._signature.bind(**args[0])

    def reader(self, option: str, given: FromArgs) -> FromArgs:
        return super().reader(option, given if callable(given) else self._argument(option, given))

    def _argument(self, option: str, name: str) -> FromArgs:
        """Stored args leave out defaults, so for an argument that has one this is a function."""
        parameters = self._signature.parameters
        if name in self._known - self._required:
            return lambda args: args.get(name, parameters[name].default)
        if name not in self._known and len(parameters) == len(self._known):
            raise InvalidInput(
                f"{option}: {self._name}() has no argument {name!r}.{nearest(name, self._known)}"
            )
        return name

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The stored form of a call. Raises `InvalidInput` if the function could not take it."""
        if args or not self._required <= kwargs.keys() <= self._known:
            kwargs = self._bind(args, kwargs)
        if not self.converters:
            return kwargs
        converters = self._converters_for(kwargs) if self._rest else self.converters
        stored = dict(kwargs)
        for name, value in kwargs.items():
            if name in converters and type(value) not in converters[name].as_is:
                try:
                    stored[name] = converters[name].checked_dump(value)
                except Mismatch as mismatch:
                    raise self._refusal(mismatch.under(name)) from None
                except RecursionError as error:
                    raise self._refusal(error) from None
        return stored

    def _refuse_unknown(self, kwargs: dict[str, Any]) -> None:
        """Python would name only the argument that a mistyped name leaves missing."""
        if len(self._signature.parameters) == len(self._known) and (unknown := kwargs.keys() - self._known):
            name = min(unknown, key=str)
            hint = nearest(str(name), self._known)
            raise InvalidInput(
                f"{self._name}(): got an unexpected keyword argument {name!r}{hint and '.'}{hint}"
            ) from None

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if given := self._filled & kwargs.keys():
            raise InvalidInput(
                f"{self._name}(): leave out {min(given)!r}, which its Depends() fills in the job"
            )
        try:
            if self._decorated and len(args) + len(self._required & kwargs.keys()) < len(self._required):
                # The decorator may put the missing arguments before these, so their names are unknown.
                self._signature.bind_partial(**kwargs)
                return {POSITIONAL: list(args), **kwargs} if args else kwargs
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            self._refuse_unknown(kwargs)
            raise InvalidInput(f"{self._name}(): {error}") from None
        return dict(zip(self._order, args, strict=False)) | kwargs
