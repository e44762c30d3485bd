"""Quart's app context around a job."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import ContextVar, Token, copy_context
from typing import Any

from pseudocron.site.site import Site
from pseudocron.util.coroutines import run_to_end


class QuartContext:
    """A fresh app context, for `async with` on a loop or `with` in a thread.

    An error in the clean-up is logged and goes no further: the handler must not run again for it.
    """

    def __init__(self, site: Site, app: Any) -> None:
        self._site = site
        self._app_context = app.app_context()

    async def __aenter__(self) -> None:
        await self._app_context.push()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            await self._app_context.pop(error)
        except Exception as failure:
            self._site.log.clean_up_failed(failure)

    def __enter__(self) -> None:
        # Quart pushes and pops only in a task, so the variables that it sets there are copied to here.
        self._variables = copy_context()
        self._run(self.__aenter__())
        self._tokens: list[tuple[ContextVar[Any], Token[Any]]] = [
            (variable, variable.set(value))
            for variable, value in self._variables.items()
            if variable.get(None) is not value
        ]

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self._run(self.__aexit__(None, error, None))
        finally:
            for variable, token in self._tokens:
                variable.reset(token)

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """On the app's loop, where its teardown hooks have their clients, unless we are on that loop."""

        async def in_task() -> None:
            await asyncio.create_task(coroutine, context=self._variables)

        loop = self._site.loop
        with suppress(RuntimeError):  # no loop runs in this thread
            loop = None if asyncio.get_running_loop() is loop else loop
        if loop and loop.is_running():
            asyncio.run_coroutine_threadsafe(in_task(), loop).result()
        else:
            run_to_end(in_task())
