import threading
import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from pseudocron import on
from pseudocron.integrations.rabbitmq import consumer
from pseudocron.integrations.rabbitmq.consumer import WIDEST, Window
from pseudocron.integrations.rabbitmq.message import REMEMBER
from pseudocron.jobs import status
from pseudocron.jobs.pruning import prune
from pseudocron.model import lanes
from tests.support.proxy import Proxy
from tests.support.stores import throwaway
from tests.support.waiting import wait_for


def stored(cron, count):
    wait_for(lambda: len(cron.find_jobs(limit=1000)) >= count)
    return sorted(cron.find_jobs(limit=1000), key=lambda job: job.id)


def broker_error(cron):
    report = status.latest(cron.runtime.store, "broker")
    return report and report.facts["error"]


def task(args, name="mail", **fields):
    return {"task_name": name, "task_args": args, **fields}


@pytest.fixture
def ran():
    found = []
    on("my_execute_task_mail")(found.append)
    return found


def test_a_published_task_and_a_foreign_one_run(rabbit, ran):
    cron = rabbit.cron(trigger="thread")
    args = {"at": datetime(2030, 1, 1, tzinfo=UTC), "sum": Decimal("1.10"), "big": 2**80, "$pseudocron": []}
    cron.publish_task("mail", args, queue="never-heard-of")
    cron.start()
    wait_for(lambda: ran == [args])
    rabbit.send(task({"to": "ada"}))
    wait_for(lambda: ran == [args, {"to": "ada"}])


def test_the_message_decides_and_then_the_routing_key_and_then_the_handler(rabbit, clock):
    cron = rabbit.cron(clock=clock)
    cron.task(name="mail", queue="post", priority=5, expires=60)(lambda: None)
    cron.task(name="other", queue="bulk")(lambda: None)
    cron.runtime.process.start_consumer()
    wait_for(rabbit.consumers)
    rabbit.send({"task_name": "mail", "sender": "php"}, "default")
    rabbit.send(task(None, run_at="2030-01-01T01:00:00+01:00"), "bulk")
    rabbit.send(task([], queue="own", priority=0, run_at=1_900_000_000), "bulk")
    jobs = stored(cron, 3)
    assert [(job.queue, job.priority, job.args, job.run_at.timestamp()) for job in jobs] == [
        ("post", 5, {}, clock()),
        ("bulk", 5, {}, 1_893_456_000),
        ("own", 0, [], 1_900_000_000),
    ]
    assert all(job.data.expires == job.record.at + 60_000_000 for job in jobs)


def test_sites_that_share_an_exchange_get_only_their_own(rabbit):
    ours = rabbit.cron(broker_exchange=rabbit.name, broker_routing_key="a")
    theirs = rabbit.cron(broker_exchange=rabbit.name, broker_queue=rabbit.other, namespace="elsewhere")
    for cron, name in (ours, "ours"), (theirs, "theirs"):
        cron.publish_task(name)
        cron.runtime.process.start_consumer()
    rabbit.send(task(1, "ours"), "a")
    rabbit.send(task(1, "theirs"), rabbit.other)
    assert [job.name for job in stored(ours, 2) + stored(theirs, 2)] == ["ours"] * 2 + ["theirs"] * 2


def test_a_site_that_only_produces_does_not_consume(rabbit):
    rabbit.cron(produce_only=True).runtime.process.start_consumer()
    assert "pseudocron-rabbitmq" not in [thread.name for thread in threading.enumerate()]


def test_an_id_makes_one_job_until_it_is_forgotten(rabbit, address, clock):
    if address.kind in ("sqlite", "files"):
        address = address._replace(namespace=rabbit.name)
    names = {"broker_exchange": rabbit.name, "broker_queue": rabbit.name}
    cron = rabbit.cron(clock=clock, **names, **address.settings)
    rabbit.declare()
    ids = ["a", "a", "A", b"\xff\0" * 127, b"\xff\0" * 127, None, None]
    for n, message_id in enumerate(ids):
        rabbit.send(task(n), message_id=message_id)
    cron.runtime.process.start_consumer()
    stored(cron, 5)
    rabbit.send(task("repeat"), message_id="a")
    rabbit.send(task("new"), message_id="b")
    assert [job.args for job in stored(cron, 6)] == [0, 2, 3, 5, 6, "new"]

    clock.advance(REMEMBER / 1e6 + 1)
    list(prune(cron.runtime))
    assert cron.runtime.store.count([lanes.EXPIRING], 10) == 0
    rabbit.send(task("forgotten"), message_id="a")
    assert stored(cron, 7)[-1].args == "forgotten"
    cron.close()


MALFORMED = [
    (b"", "not a task in JSON"),
    (b"secret", "not a task in JSON"),
    (b'["secret"]', "Expected `object`"),
    (b'{"task_args": "secret"}', "task_name"),
    (b'{"task_name": " "}', "task_name must not be empty"),
    (b'{"task_name": "\xff"}', "not a task in JSON"),
    (b'{"task_name": "a\\u0000"}', "NUL"),
    (b'{"task_name": "mail", "priority": "secret"}', "priority"),
    (b'{"task_name": "mail", "priority": 10000000}', "priority must be from"),
    (b'{"task_name": "mail", "queue": ""}', "queue must not be empty"),
    (b'{"task_name": "mail", "run_at": 1900000000000}', "milliseconds"),
    (b'{"task_name": "mail", "run_at": "2030-01-01T00:00:00"}', "time zone"),
    (b'{"task_name": "mail", "task_args": "\xff"}', "task_args"),
    (b'{"task_name": "mail", "task_args": {"$pseudocron": ["uuid", "secret"]}}', "type tag"),
    (b'{"task_name": "mail", "task_args": %s}' % (b"[" * 200 + b"]" * 200), "nested deeper"),
    (b'{"task_name": "mail", "task_args": %s' % (b"[" * 100_000), "not a task in JSON"),
    (b'{"task_name": "mail", "task_args": "%s"}' % (b"secret" * 200_000), "over 1 MB"),
]


def test_malformed_messages_become_dead_letters_and_stop_nothing(rabbit, caplog):
    cron, dead = rabbit.cron(), f"{rabbit.name}.dead"
    rabbit.declare()
    for n, (body, _) in enumerate(MALFORMED):
        rabbit.send(body, message_id=str(n), expiration="600000")
        rabbit.send(task(n))
    cron.runtime.process.start_consumer()
    assert [job.args for job in stored(cron, len(MALFORMED))] == list(range(len(MALFORMED)))
    cron.close()
    assert (rabbit.ready(), rabbit.ready(dead)) == (0, len(MALFORMED))
    for n, (body, words) in enumerate(MALFORMED):
        properties, kept = rabbit.take(dead)
        assert (kept, properties.message_id, properties.expiration) == (body, str(n), None)
        assert words in properties.headers["x-pseudocron-reason"]
        assert properties.headers["x-pseudocron-reason"] in caplog.text
    assert "secret" not in caplog.text


def test_a_refused_dead_letter_costs_no_message(rabbit, monkeypatch):
    monkeypatch.setattr(consumer, "RETRY", 0.05)
    cron, dead, channel = rabbit.cron(), f"{rabbit.name}.dead", rabbit.channel
    channel.exchange_declare(rabbit.name, "direct", durable=True)
    # RabbitMQ 4 gives every quorum queue a delivery limit.
    channel.queue_declare(
        rabbit.name, durable=True, arguments={"x-queue-type": "quorum", "x-delivery-limit": 1}
    )
    channel.queue_bind(rabbit.name, rabbit.name, rabbit.name)
    channel.queue_declare(dead, durable=True, arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    for n in range(20):  # more than a consumer takes at once
        rabbit.send(b"malformed")
        rabbit.send(task(n))
    cron.runtime.process.start_consumer()
    assert [job.args for job in stored(cron, 20)] == list(range(20))
    assert dead in wait_for(lambda: broker_error(cron))

    channel.queue_delete(dead)  # so the consumer declares one that has room
    wait_for(lambda: not broker_error(cron))
    cron.close()
    assert (rabbit.ready(), rabbit.ready(dead), len(stored(cron, 20))) == (0, 20, 20)


def test_a_backlog_stays_in_the_broker_until_there_is_room(rabbit, ran):
    cron = rabbit.cron()
    rabbit.declare()
    for n in range(150):
        rabbit.send(task(n))
    cron.runtime.process.start_consumer()
    stored(cron, 1)
    wait_for(lambda: not rabbit.consumers() and rabbit.ready() + len(cron.find_jobs(limit=1000)) == 150)
    assert rabbit.ready() >= 100
    wait_for(lambda: cron.run_due() is not None and len(ran) == 150)
    assert sorted(ran) == list(range(150))


def test_jobs_that_cannot_run_here_and_now_are_no_backlog(rabbit, ran):
    cron = rabbit.cron()
    cron.pause(queue="paused")
    rabbit.declare()
    rabbit.send(task("due, and in the lane of the delayed"))
    kinds = [{"run_at": time.time() + 3600}, {"queue": "paused"}, {"name": "unhandled"}, {"queue": "others"}]
    for kind in kinds:
        for n in range(60):
            rabbit.send(task(n, **kind))
    cron.runtime.process.start_consumer(["default", "paused"])
    assert len(stored(cron, 241)) == 241


def test_the_window_follows_the_pace():
    window = Window(threads=4)
    for step in range(50):
        window.took(window.size, 100 + step / 100)
    assert window.size == WIDEST
    for step in range(3):
        window.took(0, 101 + step)
    assert window.size == 16
    for step in range(50):
        window.took(window.size, 104 + step / 2)
    assert window.size == 16


def test_the_consumer_reconnects_and_tells_health(rabbit, proxy, ran):
    cron = rabbit.cron(broker=proxy.url, trigger="thread")
    rabbit.declare()
    for n in range(200):
        rabbit.send(task(n), message_id=str(n))
    on("my_execute_task_mail")(lambda n: n == 20 and proxy.cut())
    cron.start()
    assert "No connection to RabbitMQ at 127.0.0.1" in wait_for(lambda: broker_error(cron))
    proxy.restore()
    wait_for(lambda: broker_error(cron) == "" and len(set(ran)) == 200)
    assert len(stored(cron, 200)) == len(ran) == 200


def test_a_deleted_queue_is_declared_again(rabbit):
    cron = rabbit.cron()
    cron.runtime.process.start_consumer()
    wait_for(rabbit.consumers)
    rabbit.channel.queue_delete(rabbit.name)
    wait_for(rabbit.consumers)
    rabbit.send(task(1))
    assert stored(cron, 1)[0].args == 1


def test_an_outage_of_the_store_loses_and_repeats_nothing(rabbit, tmp_path, caplog):
    with throwaway("postgres", tmp_path) as address, Proxy(address.url) as proxy:
        names = {"broker_exchange": rabbit.name, "broker_queue": rabbit.name}
        cron = rabbit.cron(store=proxy.url, namespace=address.namespace, **names)
        cron.runtime.process.start_consumer()
        wait_for(lambda: broker_error(cron) == "")
        proxy.cut()
        for n in range(40):
            rabbit.send(task(n))
        wait_for(lambda: "Cannot store tasks from RabbitMQ" in caplog.text)
        proxy.restore()
        stored(cron, 40)
        cron.close()
        assert [job.args for job in stored(cron, 40)] == list(range(40))
        assert rabbit.ready() == rabbit.ready(f"{rabbit.name}.dead") == 0
        cron.close()
