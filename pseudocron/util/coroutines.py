"""Crossing between sync and async code.

Sync code runs a user's `async def` with `call_to_end`. Async code runs our blocking calls with `in_thread`,
and `twin` makes the async version of such a call, as `aget_job` is of `get_job`.
"""

import asyncio
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar, copy_context
from importlib import import_module
from typing import Any, ParamSpec, TypeVar, cast

from pseudocron.util.per_process import PerProcess

Params = ParamSpec("Params")
Result = TypeVar("Result")

THREADS = 16

# Not the loop's default pool: a slow store would fill that, and the app's DNS look-ups wait there too.
_pool = PerProcess(lambda: ThreadPoolExecutor(THREADS, "pseudocron-call"))
_awaiting: "ContextVar[asyncio.Task[Any] | None]" = ContextVar("pseudocron.awaiting", default=None)


def run_to_end(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """`asyncio.run`, also for a caller that is itself async: a thread can run only one loop."""
    if under_gevent() or not in_loop():
        with new_runner() as runner:
            return runner.run(coroutine)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, asyncio.run, coroutine).result()


def new_runner() -> AbstractContextManager[asyncio.Runner]:
    if under_gevent():
        from pseudocron.util import greenlets  # needs gevent

        return greenlets.new_runner()
    return asyncio.Runner()


def under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def in_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def call_to_end(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result, even if it is `async def`."""
    result = function(*args)
    return run_to_end(result) if inspect.iscoroutine(result) else result


def calling_task() -> "asyncio.Task[Any] | None":
    """The task that is running in this thread, or that awaits what this thread is doing."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return _awaiting.get()


def awaiting_loop() -> asyncio.AbstractEventLoop | None:
    """The loop that awaits what this thread is doing, and so is free to run coroutines for it."""
    task = _awaiting.get()
    return task.get_loop() if task and not task.done() and not in_loop() else None


def _submit(pool: Executor, call: Callable[[], Result]) -> "asyncio.Future[Result]":
    context = copy_context()
    context.run(_awaiting.set, asyncio.current_task())
    return asyncio.get_running_loop().run_in_executor(pool, context.run, call)


def in_thread(call: Callable[[], Result]) -> "asyncio.Future[Result]":
    """Make a blocking call in a shared thread, with the caller's context variables."""
    return _submit(_pool.get(), call)


def in_own_thread(call: Callable[[], Result]) -> "asyncio.Future[Result]":
    """For a call that may wait for other calls, and so must not take one of their threads."""
    pool = ThreadPoolExecutor(1, "pseudocron-call")
    try:
        return _submit(pool, call)
    finally:
        pool.shutdown(wait=False)


async def in_djangos_thread(call: Callable[[], Result]) -> Result:
    """Django keeps a transaction in one thread, and this is how its own async calls get there."""
    token = _awaiting.set(asyncio.current_task())
    try:
        return cast(Result, await import_module("asgiref.sync").sync_to_async(lambda: call())())
    finally:
        _awaiting.reset(token)


async def uninterrupted(future: "asyncio.Future[Result]") -> Result:
    """Await the future to its end. A cancellation that comes meanwhile is raised after that."""
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        raise


async def sleep_through(pauses: Iterator[float]) -> None:
    """`pauses` does I/O, and yields the seconds to wait before it goes on. Waiting takes no thread."""
    while (pause := await uninterrupted(in_thread(lambda: next(pauses, None)))) is not None:
        await asyncio.sleep(pause)


def twin(
    function: Callable[Params, Result],
    run: Callable[[Callable[[], Result]], Awaitable[Result]] = in_thread,
) -> Callable[Params, Coroutine[Any, Any, Result]]:
    """The async version of a blocking function. `run` says in which thread the call is made."""

    async def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        return await run(lambda: function(*args, **kwargs))

    return named_after(function, call)


def named_after(function: Callable[..., Any], call: Result) -> Result:
    """Give a twin its function's signature and docstring, and its name with an `a` in front."""
    named: Any = functools.update_wrapper(call, function)  # type: ignore[arg-type]
    named.__name__ = f"a{function.__name__}"
    named.__qualname__ = function.__qualname__.removesuffix(function.__name__) + named.__name__
    return call


async def uncancelled(future: "asyncio.Future[Result]") -> Result:
    """Wait for the future. As with a plain call, a cancellation arrives only at the caller's next await."""
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation and (task := asyncio.current_task()):
        task.get_loop().call_soon(_cancel_again, task, cancellation)
    return future.result()


def _cancel_again(task: "asyncio.Task[Any]", cancellation: asyncio.CancelledError) -> None:
    if task.cancelling():  # or else the task has left the `timeout` block, which withdrew its request
        task.uncancel()
        task.cancel(*cancellation.args)
