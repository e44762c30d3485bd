"""Running a part of an attempt on an event loop, while the job's thread waits for it."""

import asyncio
import queue
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from pseudocron.attempt.claim import JobLoop, RunningAttempt
from pseudocron.attempt.perform import exit_child
from pseudocron.model.errors import Interrupted
from pseudocron.util.coroutines import run_to_end

InThread: TypeAlias = Callable[[Callable[[], None]], Awaitable[None]]

_CHECK_EVERY = 0.1  # seconds between looks at whether an async handler is to stop

# That of the async wrapper which this code runs inside. The clients that the wrapper made work only there.
_wrappers_loop: ContextVar[JobLoop | None] = ContextVar("pseudocron.wrappers_loop", default=None)


class _Ending(NamedTuple):
    """An error is passed as a value, since a SystemExit that left a task would stop the loop."""

    value: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


# The class is looked up at each use, since gevent may replace it after this import.
_Calls: TypeAlias = "queue.SimpleQueue[tuple[Callable[[], None], Future[_Ending]] | None]"


class ExplainCancellation:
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


def await_in_thread(attempt: RunningAttempt, pending: Awaitable[Any]) -> Any:
    """On the shared loop if there is one, since the clients that jobs share work only there."""
    loop = attempt.holder.loop or _wrappers_loop.get()
    if loop is None:
        return run_to_end(_supervise(attempt, pending)).unwrap()
    attempt.loop = loop
    try:
        return _wait(attempt, loop, _supervise(attempt, pending), queue.SimpleQueue())
    finally:
        attempt.loop = None


def wrap_thread(attempt: RunningAttempt, wrapper: Callable[[InThread], Awaitable[None]]) -> None:
    """Run an async wrapper of sync code, as one task.

    The wrapper is given a function that makes a call in this thread, with the wrapper's context variables.
    """
    loop = attempt.holder.shared_loop
    calls: _Calls = queue.SimpleQueue()

    async def in_thread(call: Callable[[], None]) -> None:
        ended = Future[_Ending]()
        calls.put((partial(copy_context().run, call), ended))
        (await asyncio.wrap_future(ended)).unwrap()

    async def wrap() -> None:
        _wrappers_loop.set(loop)
        with ExplainCancellation(attempt):
            await wrapper(in_thread)

    _wait(attempt, loop, _caught(attempt, wrap()), calls)


def _wait(
    attempt: RunningAttempt, loop: JobLoop, coroutine: Coroutine[Any, Any, _Ending], calls: _Calls
) -> Any:
    """Make the calls that the coroutine asks for, until it has ended."""
    task = asyncio.run_coroutine_threadsafe(coroutine, loop.get())
    task.add_done_callback(lambda _: calls.put(None))
    while asked := calls.get():
        call, ended = asked
        if not ended.set_running_or_notify_cancel():
            continue
        try:
            ending = _Ending(call())
        except BaseException as error:
            ending = _Ending(error=error)
        ended.set_result(_unless_forked(attempt, ending))
    return task.result().unwrap()


async def _caught(attempt: RunningAttempt, pending: Awaitable[Any]) -> _Ending:
    try:
        ending = _Ending(await pending)
    except BaseException as error:
        ending = _Ending(error=error)
    return _unless_forked(attempt, ending)


def _unless_forked(attempt: RunningAttempt, ending: _Ending) -> _Ending:
    """A process that the job forked has only this thread, so no other would take the ending."""
    if attempt.forked:
        exit_child(ending.error)
    return ending


async def _supervise(attempt: RunningAttempt, pending: Awaitable[Any]) -> _Ending:
    """Await a handler, and cancel it if its job is to stop."""
    task = asyncio.ensure_future(_caught(attempt, pending))
    while not (await asyncio.wait([task], timeout=_CHECK_EVERY))[0]:
        if stop := attempt.reason_to_stop():
            attempt.stop_raised = True
            task.cancel()
            value, error = await task
            return _Ending(value, error and stop)
    return task.result()
