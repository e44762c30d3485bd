"""The helpers for an application's own tests."""

import asyncio
import threading
from uuid import uuid4

import pytest
from flask import Flask
from sqlalchemy import create_engine
from werkzeug.datastructures import MultiDict

from pseudocron import (
    PseudoCron,
    add_filter,
    apply_filters,
    current_job,
    find_jobs,
    publish_task,
    recurring,
    task,
)
from pseudocron.testing import Harness


@pytest.fixture
def app():
    app = Flask(__name__)
    PseudoCron(app)
    app.testing = True

    @task(backoff=60)
    def remind(user: int):
        assert user, "no such user"
        return threading.current_thread().name

    @app.post("/signup/<int:user>")
    def signup(user):
        return remind.using(delay=3600, queue="mail").enqueue(user).id

    return app


def test_asserting_what_was_enqueued(app, cron_harness):
    cron_harness.assert_not_enqueued("remind")
    app.test_client().post("/signup/7")
    cron_harness.assert_enqueued("remind", {"user": 7}, queue="mail")
    with pytest.raises(AssertionError, match=r"(?s)found 0.*remind \{'user': 7\}"):
        cron_harness.assert_enqueued("remind", {"user": 8})
    with pytest.raises(AssertionError, match="Expected 0"):
        cron_harness.assert_not_enqueued("remind")


def test_draining_in_the_test_and_moving_the_clock(app, cron_harness, cron_clock):
    app.test_client().post("/signup/7")
    (job,) = cron_harness.enqueued()
    assert cron_harness.advance(3599) == 0
    cron_clock.advance(1)
    assert cron_harness.drain() == 1
    assert job.refresh().result == threading.current_thread().name


def test_a_jobs_exception_can_fail_the_test(app, cron_harness, cron_clock):
    app.test_client().post("/signup/0")
    cron_clock.advance(3600)
    with pytest.raises(AssertionError, match="no such user"):
        cron_harness.drain(raise_errors=True)


def test_schedules_follow_the_clock(app, cron_harness):
    runs = []
    recurring("hourly")(lambda: runs.append(True))
    assert [cron_harness.advance(1800) for _ in range(4)] == [0, 1, 0, 1]
    assert len(runs) == 2


def shop(tmp_path, keywords=(), **config):
    app = Flask(__name__, instance_path=str(tmp_path))
    app.config.update(config)
    return app, PseudoCron(app, **dict(keywords))


@pytest.mark.parametrize("source", ["config", "environment", "file"])
def test_an_inherited_store_and_broker_are_not_used(source, tmp_path, monkeypatch):
    real = {"store": "sqlite:///real.db", "broker": "amqp://broker.invalid"}
    prefixed = {f"PSEUDOCRON_{name.upper()}": value for name, value in real.items()}
    if source == "environment":
        for name, value in prefixed.items():
            monkeypatch.setenv(name, value)
    if source == "file":
        (tmp_path / "pseudocron.toml").write_text("".join(f"{k} = '{v}'\n" for k, v in real.items()))
    app, cron = shop(tmp_path, **(prefixed if source == "config" else {}))
    app.testing = True
    cron.update_option("seen", True)
    assert not (tmp_path / "real.db").exists()
    assert cron.runtime.settings.broker is None


@pytest.mark.parametrize(
    ("keywords", "config", "file"),
    [
        ({"store": "sqlite:///keyword.db"}, {}, "keyword.db"),
        ({}, {"PSEUDOCRON_TEST_STORE": "sqlite:///test.db"}, "test.db"),
        ({"store": "sqlite:///keyword.db"}, {"PSEUDOCRON_TEST_STORE": "sqlite:///test.db"}, "test.db"),
        ({"store": "sqlite:///keyword.db"}, {"PSEUDOCRON_TEST_STORE": "sqlite://"}, None),
        ({"store": "sqlite:///:memory:"}, {}, None),
        ({"store": "sqlite:///file:a?mode=memory&uri=true"}, {}, None),
        ({"store": create_engine("sqlite:///:memory:")}, {}, None),
        ({"store": "sqlite:///real.db", "test_store": "sqlite:///test.db"}, {"TESTING": False}, "real.db"),
    ],
)
def test_what_names_a_lasting_store(keywords, config, file, tmp_path):
    _, cron = shop(tmp_path, keywords, **{"TESTING": True, **config})
    cron.update_option("seen", True)
    assert [path.name for path in tmp_path.glob("*.db")] == ([file] if file else [])


@pytest.mark.parametrize("name", ["broker", "test_broker"])
def test_what_names_a_broker(name, tmp_path):
    _, cron = shop(tmp_path, {name: "amqp://broker.invalid"}, TESTING=True)
    assert cron.runtime.settings.broker == "amqp://broker.invalid"


def test_an_app_that_used_the_real_store_leaves_it_once_it_is_tested(sqlite_address, tmp_path):
    runs = []
    recurring("hourly")(lambda: runs.append(True))
    mail = task(name="mail")(lambda: None)
    app, cron = shop(tmp_path, **sqlite_address.environ)
    cron.run_due()
    app.testing = True
    mail.enqueue()
    assert (Harness(app).advance(3600), runs) == (2, [True])
    assert PseudoCron(**sqlite_address.settings).find_jobs() == []


def test_with_no_broker_a_published_task_goes_to_the_store(app, cron_harness):
    for _ in range(2):
        publish_task("remind", {"user": 7}, message_id="once")
    cron_harness.assert_enqueued("remind", {"user": 7})


def test_each_of_many_forms_keeps_its_repeated_values(app):
    invite = task(name="invite")(lambda to: None)
    (job,) = invite.enqueue_many([MultiDict([("to", "ann"), ("to", "bob")])])
    assert job.args == {"to": ["ann", "bob"]}


def test_an_async_test_can_drain_an_async_handler_that_applies_an_async_filter(local_cron):
    async def with_attempt(value):
        return [value, current_job().attempt]

    @task
    async def work():
        return apply_filters("label", "attempt")

    async def drain():
        return Harness().drain(raise_errors=True)

    add_filter("label", with_attempt)
    job = work.enqueue()
    assert (asyncio.run(drain()), job.refresh().result) == (1, ["attempt", 1])


def test_the_harness_takes_a_task_and_a_key_may_be_a_uuid(local_cron):
    work, key = task(name="work")(lambda: None), uuid4()
    Harness().assert_not_enqueued(work)
    work.using(unique=key).enqueue()
    assert Harness().assert_enqueued(work) == find_jobs(unique=key) == find_jobs(unique=str(key))


def test_the_harness_takes_a_celery_task_and_positional_args(local_cron):
    class CeleryTask:
        name = "mail.send"

        def apply_async(self): ...

        def run(self, to, subject=""): ...

    task(name="mail.send")(lambda **_: None)
    local_cron.add_task_to_queue("mail.send", {"*args": ["ada"], "subject": "Hi"})
    local_cron.add_task_to_queue("mail.send", {"*args": ["bob"]})
    harness = Harness()
    harness.assert_enqueued(CeleryTask(), ("ada", "Hi"))
    harness.assert_enqueued(CeleryTask(), {"to": "ada", "subject": "Hi"})
    harness.assert_not_enqueued(CeleryTask(), ["ada"])
    harness.assert_enqueued("mail.send", ["bob"])
