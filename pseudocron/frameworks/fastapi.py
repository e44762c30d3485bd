"""A handler's `Depends` parameters, resolved by FastAPI. Imported only once the app has imported FastAPI.

Each such handler gets a route that no app serves, and a job calls that route. So FastAPI itself nests,
caches, overrides and cleans up the dependencies. It is a WebSocket route, which needs no body or response.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager, suppress
from functools import partial
from inspect import (
    Parameter,
    Signature,
    isasyncgenfunction,
    isclass,
    iscoroutinefunction,
    isgeneratorfunction,
    isroutine,
    unwrap,
)
from typing import Annotated, Any, ForwardRef, NoReturn, get_args, get_origin

from anyio import CapacityLimiter, to_thread
from fastapi import WebSocket, params
from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_typed_signature
from fastapi.routing import APIWebSocketRoute

from pseudocron.args.annotations import UNDEFINED, is_alias, resolve_in
from pseudocron.context import running
from pseudocron.model.errors import InvalidInput

_CONNECTION = "pseudocron_connection"
_CALL = "pseudocron.call"
# The attributes of a `Dependant` that name a parameter for one of the request's own objects.
_REQUEST_OBJECTS = "request", "websocket", "http_connection", "response", "background_tasks"


def dependencies_of(function: Callable[..., Any], signature: Signature, name: str) -> "Route | None":
    """None if the handler has none. Raises `InvalidInput` for one that a job cannot resolve."""
    found = []
    for one in signature.parameters.values():
        # Only text is evaluated. A quoted name inside a type may be defined later, and `typing` caches it.
        is_text = isinstance(one.annotation, str | ForwardRef)
        kind, notes = _split(resolve_in(function, one.annotation) if is_text else one.annotation)
        if markers := [note for note in (*notes, one.default) if isinstance(note, params.Depends)]:
            marker = markers[-1]
            dependency = marker.dependency or resolve_in(function, kind)  # `Depends()` means the type
            if dependency is UNDEFINED or isinstance(dependency, ForwardRef):
                raise InvalidInput(
                    f"The dependency of {one.name!r} in {name}() is not defined yet, or not at module level. "
                    f"Define it first, or write it as a default: {one.name}=Depends(...)"
                )
            kind = Any if marker.dependency else dependency
            found.append(Parameter(one.name, Parameter.KEYWORD_ONLY, default=marker, annotation=kind))
    return Route(found, name) if found else None


def _split(annotation: Any) -> tuple[Any, list[object]]:
    """The type and the notes of an `Annotated`, also behind `type` statements."""
    if is_alias(annotation):
        with suppress(NameError, AttributeError):  # it names something that is defined later
            return _split(annotation.__value__)
    if get_origin(annotation) is not Annotated:
        return annotation, []
    inner, *outer_notes = get_args(annotation)
    kind, notes = _split(inner)
    return kind, notes + outer_notes


class _Overrides:
    """A route's provider of overrides, and the mapping that it provides."""

    def __init__(self) -> None:
        self.has_sync = False
        self.dependency_overrides = self

    def __bool__(self) -> bool:
        """While this is true, FastAPI reads each dependency's signature anew for each job."""
        return self.has_sync or bool(_apps_overrides())

    def get(self, call: Any, _default: object) -> Any:
        return _in_own_threads(_apps_overrides().get(call, call))


def _apps_overrides() -> Any:
    """Handlers belong to the process, and overrides to the app whose job is running."""
    return getattr(running.get().site.starlette_app, "dependency_overrides", {})


def _in_own_threads(call: Any) -> Any:
    """An async stand-in for a sync dependency, and any other as it is.

    FastAPI would call it in one of the 40 threads that pages share. Slow jobs would then stall pages, and
    pages that wait for jobs would leave those none.
    """
    inner: Any = call.func if isinstance(call, partial) else call
    inner = inner if isroutine(inner) or isclass(inner) else inner.__call__
    layers = inner, unwrap(inner), unwrap(call)
    if any(iscoroutinefunction(one) or isasyncgenfunction(one) for one in layers):
        return call

    async def plain(**values: Any) -> Any:
        return await _in_thread(partial(call, **values))

    async def with_yield(**values: Any) -> AsyncIterator[Any]:
        made = call(**values)
        manager = made if isinstance(made, AbstractContextManager) else contextmanager(lambda: made)()
        async with AsyncExitStack() as stack:
            value = await _in_thread(manager.__enter__)
            stack.push_async_exit(partial(_in_thread, manager.__exit__))
            yield value

    stand_in = with_yield if any(map(isgeneratorfunction, layers)) else plain
    stand_in.__signature__ = get_typed_signature(call)  # type: ignore[union-attr]
    return stand_in


async def _in_thread(function: Callable[..., Any], *args: object) -> Any:
    return await to_thread.run_sync(function, *args, limiter=CapacityLimiter(1))


class Route:
    """What `Signature.dependencies` holds."""

    def __init__(self, parameters: list[Parameter], name: str) -> None:
        async def endpoint(**values: Any) -> None:
            await values.pop(_CONNECTION).scope[_CALL](values)

        connection = Parameter(_CONNECTION, Parameter.KEYWORD_ONLY, annotation=WebSocket)
        endpoint.__signature__ = Signature([connection, *parameters])  # type: ignore[attr-defined]
        self.names = frozenset(one.name for one in parameters)
        overrides = _Overrides()
        self._route = APIWebSocketRoute("/", endpoint, name=name, dependency_overrides_provider=overrides)
        for dependant in _nested(self._route.dependant):
            overrides.has_sync |= _in_own_threads(dependant.call) is not dependant.call
            if needed := ", ".join(map(repr, _from_request(dependant))):
                label = getattr(dependant.call, "__name__", type(dependant.call).__name__)
                raise InvalidInput(
                    f"{name}() depends on {label}, which takes {needed} from the request, and a job has no "
                    "request. Pass the value as an argument of the job, or use a dependency that needs none"
                )

    async def call(self, inner: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
        errors: list[BaseException] = []

        async def call_inner(values: dict[str, Any]) -> None:
            try:
                await inner(values)
            except BaseException as error:
                errors.append(error)
                raise

        site = running.get().site
        scope = {
            "type": "websocket",
            "path": "/",
            "query_string": b"",
            "headers": [],
            "app": site.starlette_app,
            "state": dict(site.lifespan_state),  # has the dependencies with scope="lifespan"
            _CALL: call_inner,
        }
        await self._route.handle(scope, _no_client, _no_client)
        if errors:  # a dependency swallowed it, which does not make a request a success either
            raise errors[0]


def _nested(dependant: Dependant) -> Iterator[Dependant]:
    for one in dependant.dependencies:
        yield one
        yield from _nested(one)


def _from_request(one: Dependant) -> list[str]:
    """The parameters that only a request can fill."""
    fields = *one.path_params, *one.query_params, *one.header_params, *one.cookie_params, *one.body_params
    objects = (getattr(one, f"{kind}_param_name") for kind in _REQUEST_OBJECTS)
    return [*filter(None, objects), *(field.name for field in fields if field.field_info.is_required())]


async def _no_client(*_message: object) -> NoReturn:
    raise RuntimeError("A job has no client to talk to")
