"""Running a part of an attempt on an event loop, while the job's thread waits for it."""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias, cast

from pseudocron.attempt.claim import JobLoop, RunningAttempt
from pseudocron.attempt.perform import exit_child
from pseudocron.model.errors import Interrupted
from pseudocron.util.coroutines import in_loop, run_to_end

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


_Part: TypeAlias = Coroutine[Any, Any, _Ending]


class _JobsThread(Executor):
    """The thread that makes this, which serves while it waits for a task."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._calls.put((partial(function, *args, **kwargs), future := Future[Any]()))
        return future

    def serve_until(self, task: Future[_Ending]) -> Any:
        task.add_done_callback(lambda _: self._calls.put(None))
        while asked := self._calls.get():
            _settle(*asked)
        return task.result().unwrap()


def _settle(call: Callable[[], Any], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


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


class InDjangosThread:
    """On a loop, enters a sync wrapper in the thread of the job's queries, as Django does its middleware."""

    def __init__(self, manager: AbstractContextManager[Any]) -> None:
        self._manager = manager

    async def __aenter__(self) -> None:
        await _asgiref().sync_to_async(self._enter)()

    async def __aexit__(self, *error: Any) -> Any:
        return await _asgiref().sync_to_async(lambda: self._variables.run(self._manager.__exit__, *error))()

    def _enter(self) -> None:
        # Each call gets a context of its own, and a variable can be reset only in the one that set it.
        self._variables = copy_context()
        self._variables.run(self._manager.__enter__)
        for variable, value in self._variables.items():
            variable.set(value)


def await_in_thread(attempt: RunningAttempt, pending: Awaitable[Any]) -> Any:
    """On the shared loop if there is one, since the clients that jobs share work only there."""
    loop = attempt.holder.loop or _wrappers_loop.get()
    if loop is None and not _serves_django(attempt):
        return run_to_end(_supervise(attempt, pending)).unwrap()
    attempt.loop = loop
    try:
        return _wait(attempt, loop, _supervise(attempt, pending), _JobsThread())
    finally:
        attempt.loop = None


def wrap_thread(attempt: RunningAttempt, wrapper: Callable[[InThread], Awaitable[None]]) -> None:
    """Run an async wrapper of sync code, as one task.

    The wrapper is given a function that makes a call in this thread, with the wrapper's context variables.
    """
    loop, thread, serves_django = attempt.holder.shared_loop, _JobsThread(), _serves_django(attempt)

    async def in_thread(call: Callable[[], None]) -> None:
        if serves_django:
            ending = await _asgiref().sync_to_async(_ending_of)(attempt, call)
        else:
            ending = await asyncio.wrap_future(thread.submit(copy_context().run, _ending_of, attempt, call))
        ending.unwrap()

    async def wrap() -> None:
        _wrappers_loop.set(loop)
        with ExplainCancellation(attempt):
            await wrapper(in_thread)

    _wait(attempt, loop, _caught(attempt, wrap()), thread)


def _wait(attempt: RunningAttempt, loop: JobLoop | None, coroutine: _Part, thread: _JobsThread) -> Any:
    """With no `loop`, the coroutine gets one of its own, in another thread."""
    if _serves_django(attempt):
        coroutine = _with_queries_in(thread, coroutine)
    if loop:
        return thread.serve_until(asyncio.run_coroutine_threadsafe(coroutine, loop.get()))
    task, run = Future[_Ending](), partial(copy_context().run, run_to_end, coroutine)
    threading.Thread(target=_settle, args=(run, task), name="pseudocron-loop", daemon=True).start()
    return thread.serve_until(task)


def _serves_django(attempt: RunningAttempt) -> bool:
    """Whether this thread is to make the job's queries. Django allows none beside a running loop."""
    return attempt.site.uses_django and not in_loop()


async def _with_queries_in(thread: _JobsThread, coroutine: _Part) -> _Ending:
    """Django keeps connections for each thread, and the job's links have prepared those of this one.

    asgiref sends async queries to the thread that is in `async_to_sync`, which runs its coroutine on the loop
    that called it. So the thread is called from here, only to call back.
    """
    asgiref = _asgiref()

    async def inner() -> _Ending:
        return await coroutine

    call_back = asgiref.sync_to_async(
        lambda: asgiref.async_to_sync(inner)(), thread_sensitive=False, executor=thread
    )
    return cast(_Ending, await call_back())


def _asgiref() -> Any:
    return import_module("asgiref.sync")


def _ending_of(attempt: RunningAttempt, call: Callable[[], None]) -> _Ending:
    try:
        call()
        ending = _Ending()
    except BaseException as error:
        ending = _Ending(error=error)
    return _unless_forked(attempt, ending)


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
