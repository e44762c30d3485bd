"""An ASGI app's lifespan. Jobs start once the app has started, and stop before it does."""

import asyncio
import logging
import queue
from collections.abc import Iterator
from contextlib import contextmanager

from pseudocron.model.errors import PseudoCronError
from pseudocron.runner.executors import SharedLoop
from pseudocron.util.coroutines import in_own_thread, uninterrupted
from pseudocron.web.interfaces import ASGIApplication, Message, Receive, Scope, Send, is_asgi
from pseudocron.web.middleware import ServedSite, inner_app

_NO_SERVER = "pseudocron.no_server"  # in the scope, if a command or a job process runs the lifespan


class Lifespan:
    """Starts the timer after the app's start-up, and stops the jobs before its shutdown."""

    def __init__(self, app: ASGIApplication, site: ServedSite) -> None:
        self._app = app
        self._site = site
        self._stopped = False  # a shutdown closed the site, and not `close()`, so it may start again

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = answered = False

        async def receive_for_app() -> Message:
            nonlocal asked
            asked = True
            return await self._receive(scope, receive)

        async def send_for_app(message: Message) -> None:
            nonlocal answered
            if message["type"] == "lifespan.startup.complete":
                self._site.lifespan_state = scope.get("state", {})
                if _NO_SERVER not in scope:
                    await self._start()
            await send(message)
            answered = True

        try:
            await self._app(scope, receive_for_app, send_for_app)
        except Exception:
            # Raising at once is how an app, such as Django, says that it has no lifespan.
            if asked:
                raise
        if not answered:
            if not asked:
                await receive()
            await send_for_app({"type": "lifespan.startup.complete"})
            await self._receive(scope, receive)
            await send({"type": "lifespan.shutdown.complete"})

    async def _receive(self, scope: Scope, receive: Receive) -> Message:
        message = await receive()
        if message["type"] == "lifespan.shutdown" and _NO_SERVER not in scope:
            await self._stop()
        return message

    async def _start(self) -> None:
        site = self._site
        if self._stopped:  # tests, and adapters for serverless hosts, start one app many times
            site.closed = self._stopped = False
            site.hint.set(0)
        note_loop(site)
        trigger = site.trigger
        await in_own_thread(lambda: site.log.guard("start the timer", lambda: trigger.start({})))

    async def _stop(self) -> None:
        """In a thread, since the jobs that are given time to end need the loop."""
        site = self._site
        self._stopped = self._stopped or not site.closed
        try:
            await uninterrupted(in_own_thread(lambda: site.log.guard("stop the jobs", site.close)))
        finally:
            site.loop = None


def note_loop(site: ServedSite) -> None:
    """From now on, async jobs run on the app's loop. Of several, as under granian, the first stays."""
    if not site.closed and (site.loop is None or not site.loop.is_running()):
        site.loop = asyncio.get_running_loop()


@contextmanager
def app_started(site: ServedSite) -> Iterator[None]:
    """Do a server's part of the lifespan, on a loop that async jobs then share. This starts no timer.

    Raises `PseudoCronError` if the start-up fails.
    """
    apps = site.outer_app, site.served_in_place, inner_app(site.owner)
    app = next(filter(is_asgi, apps), None)
    if app is None or (site.loop and site.loop.is_running()):  # a server or a test has started it
        yield
        return
    shared, events = SharedLoop(), asyncio.Queue[Message]()
    loop = shared.get()
    replies: queue.SimpleQueue[str] = queue.SimpleQueue()  # what went wrong, or nothing

    async def send(message: Message) -> None:
        reason = message.get("message", "").strip() or "It gave no reason"
        replies.put(reason if message["type"].endswith(".failed") else "")

    async def serve() -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": {}, _NO_SERVER: True}
        try:
            await Lifespan(app, site)(scope, events.get, send)
        except BaseException as error:
            replies.put(f"{type(error).__name__}: {error}")
        replies.put("")  # an app may return without waiting for the shutdown

    def ask(event: str) -> str:
        loop.call_soon_threadsafe(events.put_nowait, {"type": f"lifespan.{event}"})
        return replies.get()

    _serving = asyncio.run_coroutine_threadsafe(serve(), loop)  # a loop holds its tasks only weakly
    try:
        if failure := ask("startup"):
            site.log(logging.ERROR, "The app's start-up failed: %s", failure)
            raise PseudoCronError(f"The app's start-up failed: {failure.splitlines()[-1]}")
        site.loop = loop
        try:
            yield
        finally:
            site.loop = None
            if failure := ask("shutdown"):
                site.log(logging.ERROR, "The app's shutdown failed: %s", failure)
    finally:
        shared.close()
