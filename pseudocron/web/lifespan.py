"""An ASGI app's lifespan. Jobs start once the app has started, and stop before it does."""

import asyncio

from pseudocron.util.coroutines import in_own_thread, uninterrupted
from pseudocron.web.interfaces import ASGIApplication, Message, Receive, Scope, Send
from pseudocron.web.middleware import ServedSite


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
            return await self._receive(receive)

        async def send_for_app(message: Message) -> None:
            nonlocal answered
            if message["type"] == "lifespan.startup.complete":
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
            await self._receive(receive)
            await send({"type": "lifespan.shutdown.complete"})

    async def _receive(self, receive: Receive) -> Message:
        message = await receive()
        if message["type"] == "lifespan.shutdown":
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
