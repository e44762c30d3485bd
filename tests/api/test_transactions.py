"""`job_enqueued`, debounce and fan-in, in each way of tying an enqueue to a transaction."""

import pytest
import sqlalchemy as sa
from flask import Flask, g
from sqlalchemy.orm import Session

from pseudocron import PseudoCron, get_job, job_cancelled, job_enqueued, task
from pseudocron.testing import Harness
from tests.support.stores import throwaway

DAY = 86_400
DRIVERS = {"sqlite": "sqlite", "postgres": "postgresql+psycopg", "mysql": "mysql+pymysql"}


@pytest.fixture
def heard():
    found = []

    def enqueued(_cron, job):
        found.append(("enqueued", get_job(job.id)))

    def cancelled(_cron, job):
        found.append(("cancelled", job))

    with job_enqueued.connected_to(enqueued), job_cancelled.connected_to(cancelled):
        yield found


@pytest.fixture
def echo():
    return task(name="echo")(lambda text="": text)


@pytest.fixture(params=[*DRIVERS, "on_commit", "testing"])
def tied(request, tmp_path, clock):
    """A session, and the option that ties an enqueue to it."""
    with throwaway(request.param if request.param in DRIVERS else "sqlite", tmp_path) as address:
        app = Flask("shop", instance_path=str(tmp_path))
        app.testing = request.param == "testing"
        cron = PseudoCron(app, clock=clock, **({} if app.testing else address.settings))
        cron.find_jobs()
        url = sa.make_url(address.url).set(drivername=DRIVERS[address.kind])
        engine = sa.create_engine(url if request.param in DRIVERS else "sqlite://")
        with Session(engine) as session:
            yield session, {"on_commit" if request.param == "on_commit" else "session": session}
        engine.dispose()
        cron.close()


def test_signals_follow_the_commit_and_not_a_rollback(tied, echo, heard):
    session, option = tied
    echo.using(**option).enqueue()
    session.rollback()
    first = echo.using(unique=1, **option).enqueue()
    echo.using(unique=1, **option).enqueue()
    never = echo.using(after=[], run_if="failed", **option).enqueue()
    report = echo.using(after=first, run_if="ended", **option).enqueue()
    assert heard == []
    session.commit()
    assert heard == [("enqueued", first), ("enqueued", never), ("cancelled", never), ("enqueued", report)]
    assert Harness().drain() == 2


def test_a_debounce_takes_effect_only_with_the_commit(tied, echo):
    session, option = tied
    job = echo.using(unique=1, debounce=30).enqueue("first")
    edit = echo.using(unique=1, debounce=30, **option)
    edit.enqueue("second")
    edit.enqueue("third" * 100)
    session.commit()
    edit.enqueue("rolled back")
    session.rollback()
    assert Harness().advance(30) == 1
    assert job.refresh().result == "third" * 100


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_debounce_that_commits_after_the_run_has_failed_waits_for_no_retry(kind, tmp_path, clock):
    with throwaway(kind, tmp_path) as address:
        cron = PseudoCron(clock=clock, **address.settings)
        engine = sa.create_engine(sa.make_url(address.url).set(drivername=DRIVERS[kind]))

        @task(backoff=DAY)
        def reindex(text):
            if text == "old":
                reindex.using(unique=1, debounce=30, session=session).enqueue("new")
                raise OSError

        with Session(engine) as session:
            reindex.using(unique=1, debounce=0).enqueue("old")
            Harness().drain()
            session.commit()
        Harness().advance(30)
        assert {job.args["text"]: job.state for job in cron.find_jobs()} == {
            "old": "cancelled",
            "new": "done",
        }
        engine.dispose()
        cron.close()


def test_receivers_run_in_the_callers_request_and_cannot_fail_it(sqlite_address, echo, heard):
    app, users = Flask("shop"), []
    PseudoCron(app, **sqlite_address.settings)

    def broken(_cron, job):
        users.append(g.user)
        raise OSError

    with app.test_request_context(), job_enqueued.connected_to(broken):
        g.user = "ann"
        jobs = echo.enqueue_many([{}, {}])
    assert users == ["ann", "ann"]
    assert heard == [("enqueued", job) for job in jobs]
