"""The one way to wrap a job.

A link is a function from the attempt to a context manager, which is entered around the links after it and
the handler. On an event loop, one that offers `async with` is entered that way. To add a link, list it in
`Runtime.links`.

Innermost, each callback gets its dependencies. Those and async `around_job` functions run on a loop, also
for a job that runs in a thread.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from inspect import isawaitable
from itertools import takewhile
from typing import Any, TypeAlias

from pseudocron.args.values import decode
from pseudocron.attempt.claim import Chain, RunningAttempt
from pseudocron.attempt.current import current_job
from pseudocron.attempt.failures import is_clean_exit
from pseudocron.attempt.loops import (
    ExplainCancellation,
    InDjangosThread,
    InThread,
    await_in_thread,
    wrap_thread,
)
from pseudocron.attempt.steps import steps_of
from pseudocron.jobs.job import Job
from pseudocron.site import signals
from pseudocron.site.actions import Around, arounds
from pseudocron.site.registry import Callback, Handler, registry

Link: TypeAlias = Callable[[RunningAttempt], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]
_Call: TypeAlias = Callable[[RunningAttempt], None]
_CallOnLoop: TypeAlias = Callable[[RunningAttempt], Awaitable[None]]


class Chains:
    """Composes each hook's chain once, and again only if its handler or the links change."""

    def __init__(self, links: Callable[[bool], Sequence[Link]]) -> None:
        """`links(on_loop)` gives the site's links, outermost first."""
        self._links = links
        self._made_from: object = None
        self._in_thread: list[Link] = []
        self._on_loop: list[Link] = []
        self._from_first_async: list[Around] = []  # for a thread, these follow `_in_thread`
        self._chains: dict[str, tuple[Handler, Chain]] = {}

    def update(self) -> None:
        """Notice receivers, `around_job` functions and tracers that the app has added or removed."""
        in_thread, announces = list(self._links(False)), bool(signals.job_started.receivers)
        made_from = in_thread, announces, list(arounds)
        if made_from == self._made_from:
            return
        inner: list[Link] = [_AnnounceStart] if announces else []
        leading = list(takewhile(lambda around: not around.is_async, arounds))
        inner += map(_link_of, leading)
        self._in_thread, self._from_first_async = in_thread + inner, arounds[len(leading) :]
        self._on_loop = [*self._links(True), ExplainCancellation, *map(_sync_on_loop, inner)]
        self._made_from, self._chains = made_from, {}

    def of(self, hook: str) -> Chain | None:
        handler, known = registry.handlers.get(hook), self._chains.get(hook)
        if handler is None:
            return None
        if known is None or known[0] is not handler:
            known = self._chains[hook] = handler, self._compose(handler)
        return known[1]

    def _compose(self, handler: Handler) -> Chain:
        callbacks = handler.callbacks
        resolves = any(one.signature.dependencies for one in callbacks)
        call: _Call = partial(_call_with_dependencies if resolves else _call_handler, callbacks)
        on_loop: _CallOnLoop = partial(_await_with_dependencies if resolves else _await_handler, callbacks)
        for around in reversed(self._from_first_async):
            link = _link_of(around)
            call = partial(_inside_async if around.is_async else _inside, link, call)
            on_loop = partial(_inside_on_loop, link if around.is_async else _sync_on_loop(link), on_loop)
        if handler.is_async and (resolves or self._from_first_async):
            # In one task with what wraps it, so that a time-out or a cancellation there reaches it.
            call = partial(_move_to_loop, on_loop)
        for link in reversed(self._in_thread):
            call = partial(_inside, link, call)
        for link in reversed(self._on_loop):
            on_loop = partial(_inside_on_loop, link, on_loop)
        if handler.is_async:
            call = partial(_as_in_a_web_process, call, on_loop)
        return Chain(handler.policy, call, on_loop)


def needs_loop(hook: str) -> bool:
    """Whether any part of this hook's jobs runs on an event loop."""
    handler = registry.handlers.get(hook)
    callbacks = handler.callbacks if handler else ()
    wrapped = any(around.is_async for around in arounds)
    return any(wrapped or one.signature.is_async or one.signature.dependencies for one in callbacks)


def _inside(link: Any, inner: _Call, attempt: RunningAttempt) -> None:
    with link(attempt):
        inner(attempt)


def _inside_async(link: Any, inner: _Call, attempt: RunningAttempt) -> None:
    async def wrap(in_thread: InThread) -> None:
        async with link(attempt):
            await in_thread(partial(inner, attempt))

    wrap_thread(attempt, wrap)


def _move_to_loop(inner: _CallOnLoop, attempt: RunningAttempt) -> None:
    await_in_thread(attempt, inner(attempt))


def _as_in_a_web_process(in_thread: _Call, on_loop: _CallOnLoop, attempt: RunningAttempt) -> None:
    """If the site runs async jobs on a loop, one that has a thread, as in a job process, gets those links."""
    site = attempt.site
    if attempt.holder.loop and (site.loop or site.settings.async_jobs):
        _move_to_loop(on_loop, attempt)
    else:
        in_thread(attempt)


async def _inside_on_loop(link: Any, inner: _CallOnLoop, attempt: RunningAttempt) -> None:
    manager = link(attempt)
    if hasattr(manager, "__aenter__"):
        async with manager:
            await inner(attempt)
    else:
        with manager:
            await inner(attempt)


class _AnnounceStart:
    """Sends `job_started`. Its receivers may block, so on a loop they get a thread."""

    def __init__(self, attempt: RunningAttempt) -> None:
        self._attempt = attempt

    def __enter__(self) -> None:
        site = self._attempt.site
        signals.send(signals.job_started, site.owner, site.log, job=Job(site, self._attempt.claim.record))

    def __exit__(self, *_: object) -> None:
        pass

    async def __aenter__(self) -> None:
        await self._attempt.off_loop(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        pass


def _link_of(around: Around) -> Link:
    return lambda _attempt: around.enter(current_job())


def _sync_on_loop(link: Any) -> Link:
    """For a link that calls the app's sync code."""
    return lambda attempt: InDjangosThread(link(attempt)) if attempt.site.uses_django else link(attempt)


def _call_with_dependencies(callbacks: tuple[Callback, ...], attempt: RunningAttempt) -> None:
    def wrap(in_thread: InThread) -> Awaitable[None]:
        return _each_resolved(callbacks, attempt, lambda one: in_thread(partial(_call_handler, one, attempt)))

    wrap_thread(attempt, wrap)


def _await_with_dependencies(callbacks: tuple[Callback, ...], attempt: RunningAttempt) -> Awaitable[None]:
    return _each_resolved(callbacks, attempt, lambda one: _await_handler(one, attempt))


async def _each_resolved(
    callbacks: tuple[Callback, ...],
    attempt: RunningAttempt,
    call: Callable[[tuple[Callback]], Awaitable[None]],
) -> None:
    """Each callback has dependencies of its own, so that a later one's error rolls back none of its work."""

    def call_with(callback: Callback, values: dict[str, Any]) -> Awaitable[None]:
        return call((callback._replace(function=partial(callback.function, **values)),))

    for callback in callbacks:
        if callback.label in attempt.claim.data.passed:
            continue
        if attempt.callback:
            _end_callback(attempt)
        if dependencies := callback.signature.dependencies:
            await dependencies.call(partial(call_with, callback))
        else:
            await call((callback,))


def _call_handler(callbacks: tuple[Callback, ...], attempt: RunningAttempt) -> None:
    for callback in callbacks:
        if (args := _begin_callback(attempt, callback)) is None:
            continue
        try:
            value = callback.function(*args)
            if value is not None and isawaitable(value):
                value = await_in_thread(attempt, _with_its_steps(attempt, value))
            if value is not None:
                attempt.result = value
        except SystemExit as error:
            if not is_clean_exit(attempt, error):
                raise


async def _await_handler(callbacks: tuple[Callback, ...], attempt: RunningAttempt) -> None:
    if attempt.claim.data.steps:
        await attempt.off_loop(steps_of(attempt).load)  # now, since `step` is called on the loop
    for callback in callbacks:
        if (args := _begin_callback(attempt, callback)) is None:
            continue
        try:
            value = callback.function(*args)
            if isawaitable(value):
                value = await _with_its_steps(attempt, value)
            if value is not None:
                attempt.result = value
        except SystemExit as error:
            if not is_clean_exit(attempt, error):
                raise


def _begin_callback(attempt: RunningAttempt, callback: Callback) -> Any:
    """The args for the hook's next callback. None if that passed in an earlier attempt."""
    claim = attempt.claim
    if claim.refusal:
        raise claim.refusal
    if callback.label in claim.data.passed:
        return None
    if attempt.callback:
        _end_callback(attempt)
    attempt.callback = callback.label
    args = decode(claim.args)  # afresh, so that no callback sees another's changes
    return args if claim.data.spread else (args,)


def _end_callback(attempt: RunningAttempt) -> None:
    if attempt.steps:
        attempt.steps.raise_if_ending()  # the callback may have swallowed its sleep
    attempt.passed += (attempt.callback,)
    attempt.callback = ""
    attempt.stop_if_shutting_down()


async def _with_its_steps(attempt: RunningAttempt, pending: Awaitable[Any]) -> Any:
    attempt.task = asyncio.current_task()
    try:
        return await pending
    finally:
        attempt.task = None
        if attempt.steps:
            await attempt.steps.cancel_those_under_way()
