"""Signals, `around_job` and a job's meta."""

import pytest
from flask import Flask, current_app, g

from pseudocron import (
    InvalidInput,
    NeedsReview,
    PseudoCron,
    add_filter,
    add_task_to_queue,
    around_job,
    current_job,
    job_failed,
    job_finished,
    job_needs_review,
    job_started,
    task,
)
from tests.jobs.declaring import both_ways


@pytest.fixture
def app():
    app = Flask(__name__)
    app.testing = True
    app.add_url_rule("/orders/<int:n>", "order")
    return app


def test_signals_tell_of_each_turn_in_a_jobs_life(app):
    cron, heard = PseudoCron(app, threads=1), []

    def listener(label):
        def hear(sender, job, **extra):
            heard.append((label, job.args["n"], job.state, *map(type, extra.values())))
            assert (sender, current_app.name) == (cron, app.name)

        return hear

    @task(max_attempts=2, backoff=0)
    def work(n):
        if n:
            raise {1: OSError, 2: NeedsReview}[n]

    with (
        job_started.connected_to(listener("started")),
        job_finished.connected_to(listener("finished")),
        job_failed.connected_to(listener("failed")),
        job_needs_review.connected_to(listener("review")),
    ):
        work.enqueue_many({"n": n} for n in range(3))
        cron.run_due()
    assert sorted(entry[1] for entry in heard if entry[0] == "started") == [0, 1, 1, 2]
    assert sorted(entry for entry in heard if entry[0] != "started") == [
        ("failed", 1, "failed", OSError),
        ("failed", 1, "waiting", OSError),
        ("finished", 0, "done"),
        ("review", 2, "review"),
    ]


def test_a_broken_receiver_harms_no_job_and_a_receiver_may_add_work(app, caplog):
    cron = PseudoCron(app)
    first, follow_up = task(name="first")(lambda: 1), task(name="follow_up")(lambda: 2)

    def broken(sender, job):
        raise RuntimeError("receiver bug")

    def chain(sender, job):
        if job.name == first.name:
            add_task_to_queue(follow_up.name)

    with (
        job_started.connected_to(broken),
        job_finished.connected_to(broken),
        job_finished.connected_to(chain),
    ):
        job = first.enqueue()
        assert cron.run_due() == 2
    assert (job.refresh().state, job.attempts) == ("done", 1)
    assert "receiver bug" in caplog.text


@both_ways
def test_meta_goes_from_the_request_to_the_code_around_the_job(sqlite_address, declare):
    app, seen = Flask("shop"), []
    cron = PseudoCron(app, **sqlite_address.settings)
    add_filter("job_meta", lambda meta: {**meta, "request_id": g.request_id})

    @around_job
    def as_tenant(job):
        g.tenant = job.meta["tenant"]
        try:
            yield
        except OSError:
            seen.append("failed")
            raise

    @around_job
    def inner(job):
        seen.append(g.tenant)
        yield

    @declare(max_attempts=1)
    def resize():
        seen.append(current_job().meta)
        raise OSError

    with app.app_context():
        g.request_id = "r1"
        job = resize.using(meta={"tenant": 7}).enqueue()
    cron.run_due()
    assert seen == [7, {"tenant": 7, "request_id": "r1"}, "failed"]
    assert job.refresh().state == "failed"


@pytest.mark.parametrize("meta", [[1], {"a": object()}, {"a": "é" * 4001}])
def test_bad_meta_is_refused_from_the_caller_and_from_a_filter(local_cron, meta):
    idle = task(name="idle")(lambda: None)
    with pytest.raises(InvalidInput, match="meta"):
        idle.using(meta=meta).enqueue()
    add_filter("job_meta", lambda _: meta)
    with pytest.raises(InvalidInput, match="meta"):
        idle.enqueue()
    assert local_cron.find_jobs() == []


def test_around_job_needs_a_generator():
    with pytest.raises(InvalidInput, match="yield"):
        around_job(lambda job: None)
