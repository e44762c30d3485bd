import json
import uuid
from contextlib import contextmanager

import pika
import pytest

from pseudocron import PseudoCron
from tests.support.proxy import Proxy
from tests.support.stores import server_url


def pytest_collection_modifyitems(items):
    # The tests' own client is pika's simplest, whatever the product uses.
    for item in items:
        if "rabbit" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated"))


class Rabbit:
    """Throwaway names on the test server, and a client that is not pseudocron's."""

    def __init__(self, store):
        self.url = server_url("rabbitmq")
        self.name = f"t{uuid.uuid4().hex[:12]}"
        self.other = f"{self.name}-other"
        self.settings = {"broker": self.url, "namespace": self.name, "store": store}
        self.crons = []
        self._connection = pika.BlockingConnection(pika.URLParameters(self.url))
        self.channel = self._connection.channel()
        self.channel.confirm_delivery()

    @property
    def environ(self):
        return {f"PSEUDOCRON_{name.upper()}": value for name, value in self.settings.items()}

    def cron(self, **settings):
        self.crons.append(PseudoCron(**self.settings | settings))
        return self.crons[-1]

    def declare(self):
        """As a producer in another language would."""
        self.channel.exchange_declare(self.name, "direct", durable=True)
        self.channel.queue_declare(self.name, durable=True)
        self.channel.queue_bind(self.name, self.name, self.name)

    def send(self, body, key=None, **properties):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.channel.basic_publish(
            self.name, key or self.name, body, pika.BasicProperties(**properties), True
        )

    def _state(self, queue):
        with self._spare_channel() as channel:
            return channel.queue_declare(queue or self.name, passive=True).method
        return pika.spec.Queue.DeclareOk(queue, 0, 0)

    @contextmanager
    def _spare_channel(self):
        try:
            with self._connection.channel() as channel:
                yield channel
        except pika.exceptions.ChannelClosedByBroker as error:
            assert error.reply_code == 404

    def ready(self, queue=None):
        return self._state(queue).message_count

    def consumers(self):
        return self._state(None).consumer_count

    def take(self, queue=None):
        """The properties and body of the next message."""
        return self.channel.basic_get(queue or self.name, auto_ack=True)[1:]

    def close(self):
        for cron in self.crons:
            cron.close()
        with self._connection, self._connection.channel() as channel:
            for name in self.name, self.other:
                channel.exchange_delete(name)
                channel.queue_delete(name)
                channel.queue_delete(f"{name}.dead")


@pytest.fixture
def rabbit(sqlite_address):
    """Name it before `project`, so that processes end before their queues are deleted."""
    found = Rabbit(sqlite_address.url)
    yield found
    found.close()


@pytest.fixture
def proxy(rabbit):
    with Proxy(rabbit.url) as found:
        yield found
