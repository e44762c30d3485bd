"""The thread that takes messages from RabbitMQ and stores them as jobs.

`Consumer` keeps a connection up and reports to health. `Feed` takes, stores and acknowledges messages over
one connection. `Window` limits how many it takes, so that waiting work stays where any host can get it.
`DeadLetters` moves the malformed ones to a queue of their own.
"""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pseudocron.integrations.rabbitmq import message
from pseudocron.integrations.rabbitmq.link import Delivery, Link, Topology, require_pika
from pseudocron.integrations.rabbitmq.message import Intake
from pseudocron.jobs import status
from pseudocron.jobs.snapshot import Snapshot
from pseudocron.model.errors import BrokerError, InvalidInput, PseudoCronError
from pseudocron.site.notifier import LONG_POLL
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.stores.transaction import transact

WIDEST = 1024  # messages; the largest that a `Window` gets
_GROWTH_PERIOD = 0.5  # seconds in which the runner must finish several windows' worth for the window to grow

RETRY = 30.0  # seconds between tries while dead letters are refused
# What a dead letter keeps of its message. Other properties could make the broker refuse it (user_id),
# drop it (expiration) or copy it (headers).
_KEPT_PROPERTIES = ("message_id", "correlation_id", "content_type", "content_encoding", "timestamp", "app_id")

Result = TypeVar("Result")

IDLE = 1.0  # seconds between looks at a quiet queue; a message ends the wait
HOLD = 0.2  # seconds for which messages wait here for room, and between looks for room after that
OUTAGE = 0.5  # seconds between tries of a store that is down
BATCH_BYTES = 4_000_000
MOST_MALFORMED = 1000  # up to this many stuck dead letters get extra prefetch, so good messages still come

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0  # seconds between tries to connect
REPORT_EVERY = 60.0  # seconds; consumers share one report, so a live one must overwrite a dead one's


class Consumer:
    """One process's consuming thread. It connects again after any failure, until it is closed."""

    def __init__(self, site: Site) -> None:
        require_pika()
        self._site = site
        self._started = threading.Lock()  # taken once, and never released
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._link: Link | None = None
        self._pause = FIRST_PAUSE
        self._reported, self._report_at = "", 0.0

    def start(self, queues: Collection[str] | None) -> None:
        if self._started.acquire(blocking=False):
            thread = threading.Thread(
                target=self._work, args=(queues,), name="pseudocron-rabbitmq", daemon=True
            )
            thread.start()
            self._thread = thread

    def _work(self, queues: Collection[str] | None) -> None:
        while not self._stop.is_set():
            try:
                self._consume(queues)
            except Exception as error:
                known = isinstance(error, PseudoCronError)
                cause = str(error) if known else f"unexpected {type(error).__name__}"
                words = "Cannot consume, and will keep trying: %s"
                self._site.log.seldom("broker", logging.ERROR, words, cause, error=None if known else error)
                self._report(cause)
            self._stop.wait(self._pause * random.uniform(0.5, 1))
            self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def _consume(self, queues: Collection[str] | None) -> None:
        self._link = link = Link(self._site.settings.broker or "", heartbeats=True)
        try:
            with suppress(Stopped):
                feed = Feed(self._site, link, queues, self._stop)
                while True:
                    feed.step()
                    trouble = feed.dead_letters.trouble
                    if not trouble and (self._reported or not self._report_at):
                        self._site.log(logging.INFO, "pseudocron is consuming from %s", link.name)
                    self._report(trouble)
                    self._pause = FIRST_PAUSE
        finally:
            self._link = None
            link.close(politely=True)

    def _report(self, error: str) -> None:
        if self._stop.is_set() or (error == self._reported and time.monotonic() < self._report_at):
            return
        site = self._site

        def write() -> None:
            transact(site.store, lambda change: status.report(change, "broker", site.now(), error=error))
            self._reported, self._report_at = error, time.monotonic() + REPORT_EVERY

        site.log.guard("record the RabbitMQ consumer's state", write)

    def close(self) -> None:
        self._stop.set()
        if link := self._link:
            link.wake()
        if self._thread:
            self._thread.join(5)


class Feed:
    """Takes messages over one connection, stores their jobs, and only then acknowledges them."""

    def __init__(self, site: Site, link: Link, queues: Collection[str] | None, stop: threading.Event) -> None:
        self._site = site
        self._link = link
        self._queues = queues
        self._stop = stop
        self._topology = Topology(site.settings)
        self._window = Window(site.settings.threads)
        self._tag = ""
        self._prefetch = 0
        handlers = list(registry.handlers.values())
        # "default" is left out: as a routing key it leaves the choice to the handler.
        self._named = {*(queues or ()), *(handler.policy.queue for handler in handlers)} - {"default"}
        self._topology.declare(link, self._named)
        self._topology.declare_dead(link)
        self.dead_letters = DeadLetters(site, link, self._topology)

    def step(self) -> None:
        """Store one batch, or wait a little. Raises `BrokerError` or `Stopped`."""
        link, window = self._link, self._window
        if self._wait_for_room():
            self._subscribe(window.size + min(len(self.dead_letters.waiting), MOST_MALFORMED))
            asleep = self._prefetch == window.narrowest and self._site.notifier.may_sleep
            link.wait(lambda: link.inbox or self._stop.is_set(), LONG_POLL if asleep else IDLE)
            self._gather()
        else:
            # Deliveries that are held too long hit the broker's time-out, and another host may be free.
            self._subscribe(0)
        window.took(self._store_inbox(), time.monotonic())
        self.dead_letters.move()
        self._rest(0 if self._tag else HOLD)

    def _wait_for_room(self) -> bool:
        deadline, pause = time.monotonic() + HOLD, 0.002
        while not self._patiently(partial(has_room, self._site, self._queues, self._window.size)):
            if not self._tag or time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause *= 1.5
        return True

    def _subscribe(self, prefetch: int) -> None:
        """A prefetch count holds for the life of a subscription. Zero ends it."""
        if prefetch != self._prefetch:
            if self._tag:
                self._link.call("basic_cancel", self._tag)
            self._tag = self._link.subscribe(self._topology.queue, prefetch) if prefetch else ""
            self._prefetch = prefetch

    def _gather(self) -> None:
        """Read what has already arrived, as each commit costs a sync."""
        inbox, seen, size = self._link.inbox, 0, 0
        while seen < len(inbox) < self._prefetch // 2 and size < BATCH_BYTES:
            size += sum(len(delivery.body) for delivery in inbox[seen:])
            seen = len(inbox)
            self._link.turn()

    def _store_inbox(self) -> int:
        link, site = self._link, self._site
        batch, link.inbox = link.inbox, []
        if not batch:
            return 0
        now, intake, good = self._patiently(site.now), Intake(), []
        for delivery in batch:
            queue = self._topology.job_queue(delivery.method.routing_key, self._named)
            try:
                intake.add(*message.read(delivery.body, now, queue), delivery.properties.message_id)
                good.append(delivery)
            except InvalidInput as error:
                self.dead_letters.waiting.append((delivery, str(error)))
        self._patiently(lambda: intake.commit(site.store))
        site.notifier.notify()
        if self.dead_letters.waiting:
            link.acknowledge_each(good)
        else:
            link.acknowledge(batch[-1])
        return len(batch)

    def _patiently(self, work: Callable[[], Result]) -> Result:
        """Wait out a store's failure, keeping the connection and its messages."""
        while not (done := self._site.log.guard("store tasks from RabbitMQ", lambda: [work()])):
            self._rest(OUTAGE)
        return done[0]

    def _rest(self, seconds: float) -> None:
        if self._stop.is_set():
            raise Stopped
        if seconds:
            self._link.wait(self._stop.is_set, seconds)
        else:
            time.sleep(0)  # under gevent, lets visitors in between batches


class Stopped(Exception):
    """The site is closing."""


class Window:
    """Both the prefetch count and the backlog that is allowed: wide for quick jobs, narrow for slow ones."""

    def __init__(self, threads: int) -> None:
        self.size = self.narrowest = min(max(16, 2 * threads), WIDEST)
        self._taken = 0
        self._since = 0.0

    def took(self, messages: int, now: float) -> None:
        self._taken += messages
        if now - self._since > _GROWTH_PERIOD:
            if self._taken < self.size or now - self._since > 2 * _GROWTH_PERIOD:
                self.size = self.narrowest
        elif self._taken >= 4 * self.size:
            self.size = min(8 * self.size, WIDEST)
        else:
            return
        self._taken, self._since = 0, now


def has_room(site: Site, queues: Collection[str] | None, limit: int) -> bool:
    """Whether fewer than `limit` jobs are waiting that this process could start now."""
    snapshot = Snapshot(site)
    lanes = [one.lane for one in snapshot.due_lanes(queues)[0]]
    if not lanes or site.store.count(lanes, limit) < limit:
        return True
    # A lane whose first job is due may hold delayed ones behind it.
    first = site.store.scan(lanes, limit, payloads=False)
    return len(first) < limit or first[-1].at > snapshot.now


class DeadLetters:
    """A malformed message stays unacknowledged until its dead letter is confirmed.

    Dead letters go over a connection of their own. A refusal may close the channel, which returns all of its
    messages to their queue, and a quorum queue drops a message that has been returned too often.
    """

    def __init__(self, site: Site, source: Link, topology: Topology) -> None:
        self._site = site
        self._source = source
        self._topology = topology
        self._retry_at = 0.0
        self.waiting: deque[tuple[Delivery, str]] = deque()  # each with what is wrong with it
        self.trouble = ""

    def move(self) -> None:
        if not self.waiting or time.monotonic() < self._retry_at:
            return
        moved: list[Delivery] = []
        try:
            self._publish_all(moved)
            self.trouble = ""
        except BrokerError as error:
            self.waiting.rotate(-1)  # the others may have better luck
            self._retry_at = time.monotonic() + RETRY
            self.trouble = f"Malformed messages cannot move to the queue {self._topology.dead!r}. {error}"
            self._site.log.seldom("dead letters", logging.ERROR, "%s", self.trouble)
        self._source.acknowledge_each(moved)

    def _publish_all(self, moved: list[Delivery]) -> None:
        link, dead = Link(self._site.settings.broker or "", heartbeats=False), self._topology.dead
        try:
            self._topology.declare_dead(link)
            while self.waiting:
                delivery, reason = self.waiting[0]
                kept = {name: getattr(delivery.properties, name) for name in _KEPT_PROPERTIES}
                # Not a rejection, which would drop it unless the queue was set up for that.
                link.publish("", dead, delivery.body, headers={"x-pseudocron-reason": reason}, **kept)
                moved.append(self.waiting.popleft()[0])
                words = "Moved a malformed message (id %r) to the RabbitMQ queue %r. %s"
                self._site.log(logging.ERROR, words, kept["message_id"], dead, reason)
        finally:
            link.close(politely=True)
