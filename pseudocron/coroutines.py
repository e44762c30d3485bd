"""Running an async function from code that is not async."""

import asyncio
import sys
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any


def run_to_end(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """`asyncio.run`, also for a caller that is itself async: a thread can run only one loop."""
    if under_gevent() or not in_loop():
        with new_runner() as runner:
            return runner.run(coroutine)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, asyncio.run, coroutine).result()


def new_runner() -> AbstractContextManager[asyncio.Runner]:
    if under_gevent():
        from pseudocron import greenlets  # needs gevent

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
