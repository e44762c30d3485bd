import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from pseudocron import BrokerError, InvalidInput, SettingsError
from pseudocron.integrations.rabbitmq import link, publisher


def test_a_message_is_kept_though_no_consumer_has_ever_run(rabbit, clock):
    cron = rabbit.cron(clock=clock)
    first = cron.publish_task("mail", {"to": "é"})
    cron.publish_task("mail", priority=0, delay=1.5, queue="slow", message_id="mine")

    properties, body = rabbit.take()
    assert json.loads(body) == {"task_name": "mail", "task_args": {"to": "é"}}
    assert (properties.message_id, properties.delivery_mode) == (first, 2)
    properties, body = rabbit.take()
    assert properties.message_id == "mine"
    assert json.loads(body) == {
        "task_name": "mail",
        "task_args": {},
        "priority": 0,
        "run_at": clock() + 1.5,
        "queue": "slow",
    }
    rabbit.declare()  # would be refused if pseudocron's were not durable, or had arguments


def test_publishing_needs_no_store(rabbit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cron = rabbit.cron(store=None)
    cron.publish_task("mail", delay=5)
    assert rabbit.ready() == 1
    assert not cron.runtime.store_in_use
    assert not (tmp_path / "instance").exists()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"name": ""}, "name must not be empty"),
        ({"name": ["mail"]}, "must be a str"),
        ({"args": {"when": object()}}, 'args\\["when"\\]'),
        ({"args": "x" * 1_000_001}, "over 1 MB"),
        ({"priority": "high"}, "priority"),
        ({"delay": -1}, "negative"),
        ({"delay": 1, "run_at": 1}, "not both"),
        ({"queue": ""}, "queue"),
        ({"message_id": ""}, "message_id"),
        ({"message_id": "é" * 200}, "255 bytes"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_sent(rabbit, call, words):
    with pytest.raises(InvalidInput, match=words):
        rabbit.cron().publish_task(**{"name": "mail"} | call)
    assert rabbit.ready() == 0


def test_without_a_broker_publishing_is_an_error_and_consuming_does_nothing(local_cron):
    with pytest.raises(SettingsError, match="broker setting"):
        local_cron.publish_task("mail")
    local_cron.runtime.process.start_consumer()


def test_a_missing_pika_names_the_extra(rabbit, monkeypatch):
    cron = rabbit.cron()
    monkeypatch.setitem(sys.modules, "pika", None)
    for call in lambda: cron.publish_task("mail"), lambda: cron.runtime.process.start_consumer():
        with pytest.raises(SettingsError, match=r"pseudocron\[rabbitmq\]"):
            call()
    monkeypatch.undo()


def test_errors_name_the_host_and_never_the_password(rabbit, proxy, caplog):
    caplog.set_level("INFO")
    password = "hunter" + "2"
    host = urlsplit(proxy.url).netloc.rpartition("@")[2]
    cron = rabbit.cron(broker=f"amqp://{rabbit.name}:{password}@{host}/")
    with pytest.raises(BrokerError, match=f"{host}.*ACCESS_REFUSED") as refused:
        cron.publish_task("mail")
    proxy.cut()
    with pytest.raises(BrokerError, match=host) as down:
        cron.publish_task("mail")
    with pytest.raises(SettingsError, match="broker URL") as odd:
        rabbit.cron(broker=f"{proxy.url}?ssl_options={{'password':'{password}'").publish_task("mail")
    with pytest.raises(SettingsError, match="percent-encode") as bare:
        rabbit.cron(broker=f"amqp://{host}/{password}@{host}/").publish_task("mail")
    for caught in refused, down, odd, bare:
        assert password not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize("connected", [False, True])
def test_a_silent_broker_is_an_error_and_not_a_hang(rabbit, proxy, monkeypatch, connected):
    cron = rabbit.cron(broker=proxy.url)
    if connected:
        cron.publish_task("mail")
    proxy.freeze()
    with monkeypatch.context() as patch, pytest.raises(BrokerError, match="did not answer"):
        patch.setattr(link, "PATIENCE", 0.2)
        cron.publish_task("mail")
    proxy.restore()
    assert cron.publish_task("mail")


def test_a_lost_confirm_is_repeated_under_the_same_id(rabbit, proxy):
    cron = rabbit.cron(broker=proxy.url)
    cron.publish_task("mail")
    rabbit.take()
    proxy.lose_next_reply()
    sent = cron.publish_task("mail")
    assert [rabbit.take()[0].message_id for _ in range(2)] == [sent, sent]


def test_an_old_connection_is_not_trusted(rabbit, proxy, monkeypatch):
    monkeypatch.setattr(publisher, "FRESH", 0)
    cron = rabbit.cron(broker=proxy.url)
    cron.publish_task("mail")
    proxy.lose_next_reply()  # falls on the old connection's goodbye, and not on a confirm
    cron.publish_task("mail")
    assert rabbit.ready() == 2


@pytest.mark.parametrize("kind", ["queue", "exchange"])
def test_what_was_deleted_is_declared_again(rabbit, kind, caplog):
    cron = rabbit.cron()
    cron.publish_task("mail")
    rabbit.take()
    getattr(rabbit.channel, f"{kind}_delete")(rabbit.name)
    cron.publish_task("mail", {"card": "4111"})
    assert b"4111" in rabbit.take()[1]
    assert "card" not in caplog.text


def test_an_existing_queue_is_used_as_it_is_and_may_refuse(rabbit):
    limit = {"x-max-length": 1, "x-overflow": "reject-publish"}
    rabbit.channel.queue_declare(rabbit.name, durable=True, arguments=limit)
    cron = rabbit.cron()
    cron.publish_task("mail")
    with pytest.raises(BrokerError, match="rejected"):
        cron.publish_task("mail")


def test_threads_share_a_few_connections(rabbit):
    cron = rabbit.cron()
    with ThreadPoolExecutor(20) as executor:
        ids = set(executor.map(lambda n: cron.publish_task("mail", n), range(100)))
    assert len(ids) == rabbit.ready() == 100
    assert len(cron.runtime.process.publisher._idle) <= publisher.CONNECTIONS


def test_pika_is_imported_at_first_use_and_both_sides_of_a_fork_publish(rabbit, project):
    code = """
        import os, sys
        from pseudocron import PseudoCron
        cron = PseudoCron(produce_only=True)
        assert "pika" not in sys.modules
        cron.publish_task("mail")
        child = os.fork()
        for n in range(20):
            cron.publish_task("mail", n)
        if not child:
            cron.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        cron.publish_task("mail")
    """
    project.python(code, rabbit.environ)
    assert rabbit.ready() == 42
