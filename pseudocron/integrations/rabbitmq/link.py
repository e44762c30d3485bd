"""One connection to RabbitMQ, on which every wait has a time limit, and the exchange and queues it declares.

pika's BlockingConnection has no such limits, logs the body of a returned message, and is deprecated. So the
calling thread runs the loop of a SelectConnection.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pseudocron.model.errors import BrokerError, SettingsError
from pseudocron.site.settings import Settings

PATIENCE = 10.0  # seconds for the broker to answer
PERSISTENT = 2
FORBIDDEN, NOT_FOUND = 403, 404


class Lost(BrokerError):
    """The connection broke, or could not be made."""


class Refused(BrokerError):
    """The broker closed the channel, or had no queue for a message. The connection is still good."""

    code = NOT_FOUND


class Delivery(NamedTuple):
    method: Any
    properties: Any
    body: bytes


def require_pika() -> None:
    if not find_spec("pika"):
        raise SettingsError("RabbitMQ needs the pika package: pip install 'pseudocron[rabbitmq]'")


def name_of(url: str) -> str:
    return f"RabbitMQ at {urlsplit(url).netloc.rpartition('@')[2]}"


def _parameters(url: str) -> Any:
    import pika

    if "@" in "".join(urlsplit(url)[2:]):  # the start of the password would be taken for the port
        raise SettingsError("The broker URL has an @ after its host; percent-encode any of / ? # @ in it")
    try:
        parameters = pika.URLParameters(url)
    except (ValueError, TypeError, SyntaxError, AttributeError, OSError) as error:
        # pika's own words quote the value, which may hold the password of a key.
        raise SettingsError(
            f"pika cannot use the options after ? in the broker URL ({type(error).__name__})"
        ) from None
    # pika drops the connection at a message over its limit, which the broker would then resend for ever.
    parameters.max_inbound_message_body_size = parameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT
    return parameters


def _cause(error: Any) -> str:
    """pika wraps a failure to connect in several layers."""
    while inner := (
        getattr(error, "exceptions", [None])[-1]
        or getattr(error, "exception", None)
        or next((one for one in error.args if isinstance(one, BaseException)), None)
    ):
        error = inner
    return getattr(error, "reply_text", None) or str(error) or type(error).__name__


def _nothing() -> None:
    pass


class Link:
    """A connection with one channel. Only `wake` may be called from a second thread.

    After any error other than `Refused`, it can only be closed.
    """

    def __init__(self, url: str, *, heartbeats: bool) -> None:
        import pika

        parameters = _parameters(url)
        if not heartbeats:
            parameters.heartbeat = 0
        self.name = name_of(url)
        self.inbox: list[Delivery] = []
        self._properties = pika.BasicProperties
        self._error: BrokerError | None = None
        self._blocked = ""
        self._returned = False
        self._confirms: list[Any] = []
        self._connection = pika.SelectConnection(parameters, None, self._on_lost, self._on_lost)
        self._loop = self._connection.ioloop
        self._loop.activate_poller()
        try:
            self._expect(lambda: self._connection.is_open)
            self._connection.add_on_connection_blocked_callback(self._on_blocked)
            self._connection.add_on_connection_unblocked_callback(self._on_blocked)
            self._open_channel()
        except BaseException:
            self.close(politely=False)
            raise

    def _open_channel(self) -> None:
        self._channel = self._connection.channel()
        self._channel.add_on_close_callback(self._on_channel_closed)
        self._channel.add_on_return_callback(self._on_returned)
        self._channel.add_on_cancel_callback(self._on_cancelled)
        self._expect(lambda: self._channel.is_open)
        self.call("confirm_delivery", self._confirms.append)

    def _on_lost(self, _: object, error: BaseException) -> None:
        self._error = Lost(f"No connection to {self.name}: {_cause(error)}")

    def _on_channel_closed(self, _: object, error: BaseException) -> None:
        if self._connection.is_open:
            self._error = refusal = Refused(f"{self.name} refused: {_cause(error)}")
            refusal.code = getattr(error, "reply_code", 0)

    def _on_cancelled(self, _: object) -> None:
        self._error = Lost(f"{self.name} stopped delivering: the queue was deleted, or its node is down")

    def _on_blocked(self, _: object, frame: Any) -> None:
        self._blocked = getattr(frame.method, "reason", "")

    def _on_returned(self, *_: object) -> None:
        self._returned = True

    def _on_delivery(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        self.inbox.append(Delivery(method, properties, body))

    def wait(self, ready: Callable[[], object], seconds: float) -> bool:
        """Send, receive and keep up heartbeats until `ready`, or for `seconds`."""
        loop, late = self._loop, list[bool]()
        timer = loop.call_later(seconds, lambda: late.append(True))
        try:
            while not (self._error or late or ready()):
                loop.poll()
                loop.process_timeouts()
            if self._error:
                raise self._error
            return bool(ready())
        finally:
            if not late:
                loop.remove_timeout(timer)

    def turn(self) -> None:
        """Send and receive what can be without waiting."""
        self.wait(_nothing, 0)

    def _expect(self, ready: Callable[[], object]) -> None:
        if not self.wait(ready, PATIENCE):
            why = f": it is blocking publishers ({self._blocked})" if self._blocked else ""
            raise BrokerError(f"{self.name} did not answer within {PATIENCE:g} s{why}")

    def wake(self) -> None:
        """Have a `wait` in another thread look at its condition."""
        with suppress(OSError, AssertionError):  # closed meanwhile
            self._loop.add_callback_threadsafe(_nothing)

    def _usable(self) -> Any:
        if isinstance(self._error, Refused):
            self._error = None
            self._open_channel()
        if self._error:
            raise self._error
        return self._channel

    def call(self, method: str, *args: object, **options: object) -> Any:
        """Call a method of pika's channel, and wait for the broker's reply."""
        replies: list[object] = []
        result = getattr(self._usable(), method)(*args, callback=replies.append, **options)
        self._expect(lambda: replies)
        return result

    def subscribe(self, queue: str, prefetch: int) -> str:
        """Have up to `prefetch` unacknowledged messages put in `inbox`. Returns the consumer's tag."""
        self.call("basic_qos", prefetch_count=prefetch)
        return str(self.call("basic_consume", queue, self._on_delivery))

    def acknowledge_each(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            self._channel.basic_ack(delivery.method.delivery_tag)
        self.turn()

    def acknowledge(self, last: Delivery) -> None:
        """Acknowledge every delivery up to this one."""
        self._channel.basic_ack(last.method.delivery_tag, multiple=True)
        self.turn()

    def publish(self, exchange: str, key: str, body: bytes, **properties: Any) -> None:
        """Return once the broker has the message on disk, in at least one queue."""
        self._returned = False
        self._usable().basic_publish(
            exchange, key, body, self._properties(delivery_mode=PERSISTENT, **properties), mandatory=True
        )
        self._expect(lambda: self._confirms)
        if self._confirms.pop().method.NAME != "Basic.Ack":
            raise BrokerError(f"{self.name} rejected the message: its queue is full or unavailable")
        if self._returned:  # a return always comes before the confirm
            raise Refused(f"{self.name} has no queue for the routing key {key!r} on {exchange!r}")

    def close(self, *, politely: bool) -> None:
        """Never raises. The broker puts unacknowledged messages back in their queue."""
        connection = self._connection
        with suppress(Exception):
            if politely and connection.is_open:
                connection.close()
                self._settle()
        with suppress(Exception):
            if not connection.is_closed:
                # pika has no public way to hang up on a broker that does not answer.
                connection._terminate_stream(ConnectionAbortedError())
                self._settle()
        self._loop.close()

    def _settle(self) -> None:
        with suppress(Lost):
            self._error = None
            self.wait(lambda: self._connection.is_closed, 1)


class Topology:
    """The names of a site's exchange and queues in RabbitMQ.

    A site has one RabbitMQ queue. A job's `queue` exists only in the store, so no RabbitMQ queue is left
    without a consumer.
    """

    def __init__(self, settings: Settings) -> None:
        self.exchange = settings.broker_exchange or settings.namespace
        self.queue = settings.broker_queue or settings.namespace
        self.key = settings.broker_routing_key or self.queue
        self.dead = f"{self.queue.encode()[:250].decode(errors='ignore')}.dead"
        # Once a name is set, other sites may share the exchange, and their keys are not ours to bind.
        self._ours = not (settings.broker_exchange or settings.broker_queue or settings.broker_routing_key)

    def job_queue(self, routing_key: str, known: Iterable[str]) -> str | None:
        """The named queue that a routing key stands for, if any."""
        return routing_key if routing_key != self.key and routing_key in known and self._ours else None

    def declare(self, link: Link, job_queues: Iterable[str] = ()) -> None:
        """Create what is missing. What exists is used as it is, whatever its type and arguments."""
        _ensure(link, "exchange_declare", self.exchange)
        _ensure(link, "queue_declare", self.queue)
        for key in {self.key, *(("default", *job_queues) if self._ours else ())}:
            _if_allowed(link, "queue_bind", self.queue, self.exchange, key)

    def declare_dead(self, link: Link) -> None:
        _ensure(link, "queue_declare", self.dead)


def _ensure(link: Link, method: str, name: str) -> None:
    try:
        _if_allowed(link, method, name, passive=True)
    except Refused as refusal:
        if refusal.code != NOT_FOUND:
            raise
        link.call(method, name, durable=True)


def _if_allowed(link: Link, method: str, *args: str, **options: bool) -> None:
    """A user who may only publish or only consume relies on what an administrator has declared."""
    try:
        link.call(method, *args, **options)
    except Refused as refusal:
        if refusal.code != FORBIDDEN:
            raise
