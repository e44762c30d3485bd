"""`test_eager`, which runs a job when a test queues it."""

import pytest
from flask import Flask, current_app
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from pseudocron import PseudoCron, publish_task, recurring, task
from pseudocron.testing import Harness


@pytest.fixture
def app(tmp_path):
    app = Flask("shop", instance_path=str(tmp_path))
    app.config.update(TESTING=True, PSEUDOCRON_TEST_EAGER=True)
    PseudoCron(app)
    return app


@pytest.fixture
def note(ran):
    return task(name="note")(lambda what: ran.append(what))


def test_a_job_that_a_view_queues_runs_with_its_own_jobs(app, note, ran):
    @task
    def order():
        first = note.enqueue(current_app.name)
        note.using(after=first).enqueue("second")
        ran.append("order")
        return "placed"

    app.post("/")(lambda: order.enqueue().result)
    assert app.test_client().post("/").text == "placed"
    assert ran == ["order", "shop", "second"]


def test_delays_retries_and_schedules_wait_for_the_harness(app, note, ran, cron_harness, cron_clock):
    recurring(60, name="tick")(lambda: ran.append("tick"))
    failing = task(name="failing", backoff=600)(lambda: 1 / 0).enqueue()
    assert (failing.state, failing.attempts) == ("waiting", 1)
    note.using(delay=600).enqueue("later")
    cron_clock.advance(61)
    publish_task("note", {"what": "now"})
    assert ran == ["now"]
    assert cron_harness.advance(600) == 3


@pytest.mark.parametrize("option", ["session", "on_commit"])
def test_a_job_runs_when_its_session_commits(app, ran, option):
    session = scoped_session(sessionmaker(create_engine("sqlite://")))
    query = task(name="query")(lambda: ran.append(session.scalar(text("select 1"))))
    for end, expected in (Session.rollback, []), (Session.commit, [1]):
        query.using(**{option: session}).enqueue()
        assert ran == []
        end(session())
        assert ran == expected


def test_it_does_nothing_outside_tests(sqlite_address, note, ran):
    PseudoCron(test_eager=True, **sqlite_address.settings)
    assert note.enqueue("x").state == "waiting" and ran == []
    assert Harness().drain() == 1
