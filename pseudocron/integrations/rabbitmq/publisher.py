"""Confirmed publishing over a small pool of connections."""

import threading
import time
from contextlib import suppress

from pseudocron.integrations.rabbitmq.link import (
    PATIENCE,
    Link,
    Lost,
    Refused,
    Topology,
    name_of,
    require_pika,
)
from pseudocron.model.errors import BrokerError
from pseudocron.site.site import Site

CONNECTIONS = 8
# No thread could answer heartbeats on an idle connection, so it has none. It is replaced after this many
# seconds, before a firewall or a load balancer would forget it.
FRESH = 30.0


class Publisher:
    def __init__(self, site: Site) -> None:
        require_pika()
        self._url = site.settings.broker or ""
        self._topology = Topology(site.settings)
        self._turns = threading.Semaphore(CONNECTIONS)
        self._idle: list[tuple[Link, float]] = []

    def publish(self, body: bytes, message_id: str) -> None:
        if not self._turns.acquire(timeout=PATIENCE):
            raise BrokerError(f"{name_of(self._url)} has yet to confirm earlier messages")
        try:
            if link := self._take():
                # The broker may have restarted or lost the queue since. The id makes a repeat harmless.
                with suppress(Lost, Refused):
                    return self._send(link, body, message_id, declare=False)
            self._send(Link(self._url, heartbeats=False), body, message_id, declare=True)
        finally:
            self._turns.release()

    def _send(self, link: Link, body: bytes, message_id: str, *, declare: bool) -> None:
        topology = self._topology
        try:
            if declare:
                topology.declare(link)
            link.publish(
                topology.exchange, topology.key, body, message_id=message_id, content_type="application/json"
            )
        except BaseException as error:
            link.close(politely=isinstance(error, Refused))
            raise
        self._idle.append((link, time.monotonic() + FRESH))

    def _take(self) -> Link | None:
        with suppress(IndexError):
            while True:
                link, fresh_until = self._idle.pop()
                if time.monotonic() < fresh_until:
                    return link
                link.close(politely=True)
        return None

    def close(self) -> None:
        while link := self._take():
            link.close(politely=True)
