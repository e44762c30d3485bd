"""The one way to wrap a job.

A link is a function from the attempt to a context manager, which is entered around the links after it and
the handler. On an event loop, one that offers `async with` is entered that way. To add a link, list it in
`Runtime.links`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from inspect import isawaitable
from typing import Any, TypeAlias

from pseudocron.args.values import decode
from pseudocron.attempt.claim import Chain, RunningAttempt
from pseudocron.attempt.current import current_job
from pseudocron.attempt.failures import is_clean_exit
from pseudocron.attempt.steps import steps_of
from pseudocron.jobs.job import Job
from pseudocron.model.errors import Interrupted
from pseudocron.site import signals
from pseudocron.site.actions import Around, arounds
from pseudocron.site.registry import Callback, Handler, registry
from pseudocron.util.coroutines import run_to_end

Link: TypeAlias = Callable[[RunningAttempt], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]

_ASYNC_CHECK = 0.1  # seconds between looks at whether an async handler is to stop


class Chains:
    """Composes each hook's chain once, and again only if its handler or the links change."""

    def __init__(self, links: Callable[[bool], Sequence[Link]]) -> None:
        """`links(on_loop)` gives the site's links, outermost first."""
        self._links = links
        self._made_from: object = None
        self._in_thread: list[Link] = []
        self._on_loop: list[Link] = []
        self._chains: dict[str, tuple[Handler, Chain]] = {}

    def update(self) -> None:
        """Notice receivers, `around_job` functions and tracers that the app has added or removed."""
        in_thread, announces = list(self._links(False)), bool(signals.job_started.receivers)
        made_from = in_thread, announces, list(arounds)
        if made_from == self._made_from:
            return
        inner: list[Link] = [_AnnounceStart] if announces else []
        inner += [partial(_enter_around, around) for around in arounds]
        self._in_thread = in_thread + inner
        self._on_loop = [*self._links(True), _ExplainCancellation, *inner]
        self._made_from, self._chains = made_from, {}

    def of(self, hook: str) -> Chain | None:
        handler, known = registry.handlers.get(hook), self._chains.get(hook)
        if handler is None:
            return None
        if known is None or known[0] is not handler:
            known = self._chains[hook] = handler, self._compose(handler)
        return known[1]

    def _compose(self, handler: Handler) -> Chain:
        call: Callable[[RunningAttempt], None] = partial(_call_handler, handler.callbacks)
        for link in reversed(self._in_thread):
            call = partial(_inside, link, call)
        on_loop: Callable[[RunningAttempt], Awaitable[None]] = partial(_await_handler, handler.callbacks)
        for link in reversed(self._on_loop):
            on_loop = partial(_inside_on_loop, link, on_loop)
        return Chain(handler.policy, call, on_loop)


def _inside(link: Any, inner: Callable[[RunningAttempt], None], attempt: RunningAttempt) -> None:
    with link(attempt):
        inner(attempt)


async def _inside_on_loop(
    link: Any, inner: Callable[[RunningAttempt], Awaitable[None]], attempt: RunningAttempt
) -> None:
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


def _enter_around(around: Around, _attempt: RunningAttempt) -> AbstractContextManager[Any]:
    return around.enter(current_job())


class _ExplainCancellation:
    """A runner stops an async job by cancelling its task. This gives the outer links the real reason."""

    def __init__(self, attempt: RunningAttempt) -> None:
        self._attempt = attempt

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if not isinstance(error, asyncio.CancelledError):
            return
        if stop := self._attempt.reason_to_stop():
            raise stop from None
        if (task := asyncio.current_task()) and task.cancelling():
            raise Interrupted("Its event loop was closed") from None


def _call_handler(callbacks: tuple[Callback, ...], attempt: RunningAttempt) -> None:
    for callback in callbacks:
        if (args := _begin_callback(attempt, callback)) is None:
            continue
        try:
            value = callback.function(*args)
            if value is not None:
                _keep(attempt, _await_in_thread(attempt, value) if isawaitable(value) else value)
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
            _keep(attempt, await _with_its_steps(attempt, value) if isawaitable(value) else value)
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
        if attempt.steps:
            attempt.steps.raise_if_ending()  # the last callback may have swallowed its sleep
        attempt.passed += (attempt.callback,)
        attempt.stop_if_shutting_down()
    attempt.callback = callback.label
    args = decode(claim.args)  # afresh, so that no callback sees another's changes
    return args if claim.data.spread else (args,)


def _keep(attempt: RunningAttempt, value: object) -> None:
    if value is not None:
        attempt.result = value


async def _with_its_steps(attempt: RunningAttempt, pending: Awaitable[Any]) -> Any:
    attempt.task = asyncio.current_task()
    try:
        return await pending
    finally:
        attempt.task = None
        if attempt.steps:
            await attempt.steps.cancel_those_under_way()


def _await_in_thread(attempt: RunningAttempt, pending: Awaitable[Any]) -> Any:
    """On the shared loop if there is one, since the clients that jobs share work only there."""
    loop = attempt.holder.loop
    if loop is None:
        value, error = run_to_end(_supervise(attempt, pending))
    else:
        attempt.loop = loop
        try:
            value, error = asyncio.run_coroutine_threadsafe(_supervise(attempt, pending), loop.get()).result()
        finally:
            attempt.loop = None
    if error:
        raise error
    return value


async def _supervise(attempt: RunningAttempt, pending: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """Await a handler, and cancel it if its job is to stop.

    Its error is returned and not raised, since a SystemExit that left a task would stop the loop.
    """

    async def caught() -> tuple[Any, BaseException | None]:
        try:
            return await _with_its_steps(attempt, pending), None
        except BaseException as error:
            return None, error

    task = asyncio.ensure_future(caught())
    while not (await asyncio.wait([task], timeout=_ASYNC_CHECK))[0]:
        if stop := attempt.reason_to_stop():
            attempt.stop_raised = True
            task.cancel()
            value, error = await task
            return value, error and stop
    return task.result()
