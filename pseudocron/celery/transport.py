"""The kombu transport that Celery publishes to. It routes as a broker would, and nothing consumes from it."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import kombu
from celery.app import amqp
from kombu.exceptions import OperationalError
from kombu.transport import virtual

from pseudocron.celery import delivery
from pseudocron.celery.errors import NotSupported, command
from pseudocron.celery.messages import Outgoing
from pseudocron.celery.publishing import publish
from pseudocron.context import current_runtime
from pseudocron.model.checks import to_datetime
from pseudocron.model.errors import StoreError


class Channel(virtual.Channel):
    _has_bindings = False

    def prepare_message(
        self,
        body: str | bytes,
        priority: int | None,
        content_type: str,
        content_encoding: str,
        headers: dict[str, Any],
        properties: dict[str, Any],
    ) -> Outgoing:
        return Outgoing(body, content_type, content_encoding, headers, properties | {"priority": priority})

    def basic_publish(self, message: Outgoing, exchange: str, routing_key: str, **_: object) -> None:
        app = self.connection.app
        if exchange and exchange == app.conf.event_exchange:
            # These come after the task is stored or during its work, so an error would harm the task.
            words = (
                "Celery's events are dropped, since nothing can receive them. Turn off task_send_sent_event"
            )
            current_runtime().log.seldom("celery events", logging.WARNING, words)
            return
        try:
            publish(app, message, self._route(exchange, routing_key), exchange, routing_key)
        except StoreError as error:
            raise OperationalError(str(error)) from error  # what callers catch for a broker that is down

    def _route(self, exchange: str, routing_key: str) -> str:
        if not exchange:
            return routing_key
        if not self._has_bindings:  # a worker would have declared them all
            for queue in list(self.connection.app.amqp.queues.values()):
                queue(self).declare()
            self._has_bindings = True
        kind = self.typeof(exchange)
        if kind.type == "fanout":
            raise NotSupported(f"pseudocron cannot broadcast a task, as the exchange {exchange!r} would")
        table = self.state.exchanges.get(exchange, {}).get("table", [])
        queues = kind.lookup(table, exchange, routing_key, None)
        if len(queues) != 1:
            raise NotSupported(
                f"The exchange {exchange!r} routes {routing_key!r} to {len(queues)} queues, and a job needs "
                "exactly one. Bind one in task_queues, or give queue="
            )
        return str(*queues)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotSupported(
            "Celery's queues are pseudocron's jobs, which cannot be consumed or purged as messages. "
            f"Use find_jobs, the dashboard or `{command()} task`"
        )

    basic_consume = basic_get = queue_purge = queue_delete = _refuse

    def queue_declare(self, queue: str | None = None, passive: bool = False, **options: object) -> Any:
        """A passive one is how callers read a queue's length, which would always seem to be 0."""
        return self._refuse() if passive else super().queue_declare(queue, **options)


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "pseudocron"
    app: Any


class Producer(kombu.Producer):
    """It holds no socket, so one serves all threads, and is its own pool."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection, auto_declare=False)
        self._declared: set[tuple[str, str, str]] = set()
        self.revive(connection.default_channel)

    @property
    def connections(self) -> "Producer":
        """Celery asks a pool for `connections.connection`."""
        return self

    def acquire(self, *_: object, **__: object) -> "Producer":
        return self

    def release(self) -> None:
        delivery.write_unsent()

    def maybe_declare(self, entity: Any, *_: object, **__: object) -> None:
        """kombu would copy the queue for each message, only to find that it is declared."""
        key = (
            entity.name,
            getattr(getattr(entity, "exchange", None), "name", ""),
            getattr(entity, "routing_key", ""),
        )
        if key not in self._declared:
            entity(self.channel).declare()
            self._declared.add(key)


class AMQP(amqp.AMQP):
    def __init__(self, app: Any) -> None:
        super().__init__(app)
        self._transport = type("Transport", (Transport,), {"app": app})

    def Connection(self, *_: object, **__: object) -> Any:
        """The broker's settings are passed over, since the environment would win over any that we set."""
        return kombu.Connection(transport=self._transport)

    @cached_property
    def producer_pool(self) -> Producer:
        return Producer(self.Connection())

    def as_task_v2(
        self,
        task_id: str,
        name: str,
        args: object = None,
        kwargs: object = None,
        countdown: object = None,
        eta: object = None,
        group_id: object = None,
        group_index: object = None,
        expires: object = None,
        *others: object,
        **options: object,
    ) -> Any:
        """Spans count from the site's clock, which is the store's or a test's."""
        if countdown or expires is not None:
            options.setdefault("now", to_datetime(current_runtime().now()).astimezone(self.app.timezone))
        first = task_id, name, args, kwargs, countdown, eta, group_id, group_index, expires
        return super().as_task_v2(*first, *others, **options)

    def _retry_publish(self, send: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Celery sends a task's callbacks through this, its first sign that the function has ended."""
        current = delivery.current.get()
        # A task that another has called with `apply` has callbacks too.
        if current and (task := self.app.current_task) and task.request.id == current.headers.get("id"):
            current.finishing = True
        return send(*args, **kwargs)
