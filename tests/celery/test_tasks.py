import math
import sys
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from celery import Celery, Task, chord, exceptions, signals
from celery.worker.request import Request
from flask import Flask
from kombu import Exchange, Queue
from kombu.common import Broadcast
from kombu.exceptions import ContentDisallowed, EncodeError, OperationalError

from pseudocron import (
    InvalidInput,
    NeedsReview,
    PseudoCron,
    StoreError,
    WrongState,
    add_filter,
    current_job,
    find_jobs,
    task,
)
from pseudocron.celery import NotSupported, install
from pseudocron.monitor.display import masked_json
from pseudocron.testing import Harness
from tests.support.spying import all_records


def test_a_task_is_a_job_with_readable_args_and_its_result_is_celerys(cron, app, add):
    result = add.delay(1, b=2)
    [job] = cron.find_jobs()
    assert (job.name, job.queue, job.args, result.state) == ("add", "celery", {"a": 1, "b": 2}, "PENDING")
    assert cron.find_jobs(text="add") == [job]
    assert Harness(cron).drain() == 1
    assert (result.get(timeout=0), job.refresh().result, job.max_attempts) == (3, 3, 1)
    assert app.AsyncResult(result.id).date_done


def test_a_task_can_be_queued_by_its_name_from_either_side(jobs, local_cron, app, add):
    job, result = local_cron.add_task_to_queue("add", {"*args": [1], "b": 2}), app.send_task("add", (3, 4))
    bad = local_cron.add_task_to_queue("add", [1, 2])
    jobs.drain()
    assert (job.refresh().result, app.AsyncResult(job.id).get(), result.get()) == (3, 3, 7)
    assert "as a dict" in bad.refresh().error


@pytest.mark.parametrize(
    "value",
    [
        [datetime(2027, 1, 2, 3, 4), Decimal("1.50"), uuid.UUID(int=7), b"\xff", 2**70],
        {"$pseudocron": 1, "*args": 2},
        math.inf,
        "\ud800",
    ],
    ids=["tagged", "our keys", "infinity", "surrogate"],
)
def test_whatever_celerys_json_takes_arrives_equal(jobs, app, ran, value):
    @app.task(bind=True)
    def keep(self, *args, **kwargs):
        ran.append((args, kwargs, self.request.headers["mine"]))

    keep.apply_async((value,), {"*args": 1, "one": value}, headers={"mine": "x" * 9000})
    keep.apply_async((value,), headers={"mine": uuid.UUID(int=1)})
    jobs.drain(raise_errors=True)
    assert ran == [((value,), {"*args": 1, "one": value}, "x" * 9000), ((value,), {}, uuid.UUID(int=1))]


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_an_unknown_option_is_dropped_if_json_cannot_hold_it(jobs, app, define, serializer):
    app.conf.accept_content = [serializer, "json"]
    read = define("read", lambda self: self.request.properties, bind=True, serializer=serializer)
    circle = []
    circle.append(circle)
    result = read.apply_async(app_id="till", tags=["a"], session=object(), circle=circle)
    jobs.drain(raise_errors=True)
    properties = result.get()
    assert (properties["app_id"], properties["tags"]) == ("till", ["a"])
    assert properties.keys().isdisjoint({"session", "circle"})


def test_a_message_that_comes_twice_runs_twice_and_leaves_its_chord_whole(jobs, app, add, total, connect):
    def repeat(body, exchange, routing_key, headers, signal, **_):
        if not headers["parent_id"]:
            with app.producer_or_acquire() as producer:
                producer.publish(body, routing_key, exchange=exchange, headers=headers, signal=signal)

    connect(signals.before_task_publish, repeat)
    result = (add.s(1, 1) | chord([add.s(1), add.s(2)], total.s()))()
    jobs.drain(raise_errors=True)
    assert (result.get(), len(find_jobs(name="add"))) == (7, 6)


def test_args_over_the_limit_are_refused_unless_compressed(jobs, define):
    size = define("size", lambda text: len(text))
    with pytest.raises(InvalidInput, match="over 1 MB"):
        size.delay("x" * 2_000_000)
    result = size.apply_async(("x" * 2_000_000,), compression="gzip")
    jobs.drain()
    assert result.get() == 2_000_000


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.parametrize("call", [((), {"user": "ada", "password": "hunter2"}), (("ada", "hunter2"), {})])
def test_a_secret_is_masked_in_all_that_is_shown(jobs, define, serializer, call):
    login = define("login", lambda user, password: None)
    login.apply_async(*call, serializer=serializer)
    [job] = find_jobs(text="login")
    shown = masked_json([job.args, job.meta])
    assert "hunter2" not in shown and "gAS" not in shown


def test_an_edit_reaches_the_task_or_is_refused(jobs, app, define):
    app.conf.accept_content = ["json", "pickle"]
    invert = define("invert", lambda n: 1 / n)
    invert.delay(0)
    invert.apply_async((0,), serializer="pickle")
    jobs.drain()
    plain, pickled = sorted(find_jobs(state="failed"), key=lambda job: job.id)
    with pytest.raises(WrongState, match="only describe"):
        pickled.retry(args=pickled.args | {"*args": "(4,)"})
    plain.retry(args={"n": 4})
    jobs.drain()
    assert plain.refresh().state == "done"


def test_args_that_the_sender_describes_stay_hidden_through_a_retry(jobs, app):
    @app.task(bind=True)
    def login(self, words):
        return words if self.request.retries else self.retry(countdown=1)

    result = login.apply_async(("hunter2",), argsrepr="(<hidden>)")
    [job] = find_jobs(text=result.id)
    for _ in range(2):
        shown = masked_json([job.refresh().args, job.meta])
        assert "<hidden>" in shown and "hunter2" not in shown
        jobs.drain()
    jobs.advance(1)
    assert result.get(timeout=0) == "hunter2"


def test_an_extended_result_describes_args_that_it_cannot_hold(jobs, app, define):
    app.conf.update(result_extended=True, task_track_started=True, accept_content=["json", "pickle"])
    size = define("size", lambda items: len(items), serializer="pickle")
    plain, other = size.delay([1]), size.delay(range(3))
    jobs.drain()
    assert [(one.get(timeout=0), one.args) for one in (plain, other)] == [(1, [[1]]), (3, "(range(0, 3),)")]


def test_positional_args_are_stored_by_name_and_arrive_by_position(jobs, define):
    echo = define("echo", lambda self, a, b=0, *more: [self.request.args, self.request.kwargs], bind=True)
    results = [echo.delay(1), echo.delay(1, b=2), echo.delay(1, 2, 3)]
    assert [job.args for job in reversed(find_jobs())] == [{"a": 1}, {"a": 1, "b": 2}, {"*args": [1, 2, 3]}]
    jobs.drain()
    assert [one.get() for one in results] == [[[1], {}], [[1], {"b": 2}], [[1, 2, 3], {}]]


@pytest.mark.parametrize("accepted", [True, False])
def test_pickle_works_only_where_it_is_accepted(jobs, app, define, ran, accepted):
    app.conf.accept_content = ["json", "pickle"] if accepted else ["json"]
    result = define("keep", lambda value: ran.append(value)).apply_async(({1},), serializer="pickle")
    jobs.drain()
    assert ran == [{1}] * accepted
    if not accepted:
        assert "ContentDisallowed" in find_jobs(state="failed")[0].error
        with pytest.raises(ContentDisallowed):
            result.get()


def test_a_failure_is_not_retried_until_a_person_does(jobs, app, ran):
    @app.task
    def flaky():
        ran.append(1)
        return 1 / (len(ran) - 1)

    result = flaky.delay()
    assert (jobs.drain(), jobs.advance(86_399)) == (1, 0)
    with pytest.raises(ZeroDivisionError):
        result.get()
    [job] = find_jobs()
    assert job.state == "failed" and "in flaky" in job.history[0].traceback
    job.retry()
    jobs.drain()
    assert app.AsyncResult(result.id).get() == 1


def test_retries_are_one_jobs_history_with_celerys_settings(jobs, app, ran):
    @app.task(bind=True, autoretry_for=(KeyError,), max_retries=2, retry_backoff=10, retry_jitter=False)
    def fetch(self):
        ran.append(self.request.retries)
        raise KeyError("down")

    result = fetch.delay()
    assert (jobs.drain(), result.state) == (1, "RETRY")
    assert [jobs.advance(span) for span in (9, 1, 19, 1, 1000)] == [0, 1, 0, 1, 0]
    [job] = find_jobs()
    assert [one.outcome for one in job.history] == ["retry", "retry", "error"]
    assert (job.history[0].error, result.state) == ("KeyError('down')", "FAILURE")
    job.retry()
    assert (jobs.drain(), ran) == (1, [0, 1, 2, 0])


def test_a_retry_may_change_args_and_queue_and_keeps_the_jobs_meta(jobs, app):
    add_filter("job_meta", lambda meta: meta | {"tenant": 7})

    @app.task(bind=True)
    def count(self, n):
        if n < 2:
            self.retry(args=(n + 1,), queue="slow", countdown=0, throw=bool(n))
            raise exceptions.Ignore
        return self.request.delivery_info["routing_key"], current_job().meta["tenant"]

    result = count.delay(0)
    assert jobs.drain() == 3
    [job] = find_jobs()
    assert (result.get(), job.queue, job.args) == (["slow", 7], "slow", {"n": 2})


def test_ignore_reject_and_review(jobs, app, ran):
    @app.task(bind=True, acks_late=True)
    def steer(self, how):
        ran.append(self.request.retries)
        if how == "ignore":
            self.update_state(state="SKIPPED")
            raise exceptions.Ignore
        if how == "review" and not current_job().approval:
            raise NeedsReview("Is this right?")
        if how != "review" and not self.request.delivery_info["redelivered"]:
            raise exceptions.Reject("no", requeue=how == "requeue")

    results = [steer.delay(how) for how in ("ignore", "reject", "requeue", "review")]
    jobs.drain()
    assert [one.state for one in results] == ["SKIPPED", "FAILURE", "SUCCESS", "PENDING"]
    find_jobs(state="review")[0].approve()
    jobs.drain()
    assert results[3].state == "SUCCESS" and set(ran) == {0}


def test_base_classes_request_classes_and_signals(jobs, define, ran, connect):
    class Noting(Request):
        def on_failure(self, *args, **kwargs):
            ran.append("request failed")

    class Base(Task):
        Request = Noting

        def __call__(self, *args):
            ran.append("called")
            return self.run(*args)

        def on_success(self, value, task_id, args, kwargs):
            ran.append(self.AsyncResult(task_id).state)

    for name in "after_task_publish", "task_received", "task_prerun", "task_success", "task_failure":
        connect(getattr(signals, name), lambda name=name, **_: ran.append(name))
    invert = define("invert", lambda n: 1 / n, base=Base)
    start = ["after_task_publish", "task_received", "task_prerun", "called"]
    for n, end in (1, ["SUCCESS", "task_success"]), (0, ["task_failure", "request failed"]):
        invert.delay(n)
        jobs.drain()
        assert ran == start + end
        ran.clear()


def test_states_are_seen_while_the_task_runs(jobs, app, ran):
    @app.task(bind=True, track_started=True)
    def work(self):
        ran.append(self.AsyncResult(self.request.id).state)
        self.update_state(meta={"done": 1})
        ran.append(self.AsyncResult(self.request.id).info)

    work.delay()
    jobs.drain()
    assert ran == ["STARTED", {"done": 1}]


def test_a_task_may_wait_for_one_that_it_sends(jobs, define, add):
    result = define("outer", lambda: add.delay(1, 2).get(timeout=30)).delay()
    jobs.drain()
    assert result.get() == 3


def test_a_task_that_exits_has_failed_as_in_a_worker(jobs, define):
    result = define("leave", lambda: sys.exit(0)).delay()
    jobs.drain()
    with pytest.raises(exceptions.WorkerLostError):
        result.get(timeout=0)


def test_a_task_that_nothing_here_knows_waits_and_can_expire(sqlite_address, clock, app):
    jobs = Harness(PseudoCron(clock=clock, produce_only=True, **sqlite_address.settings))
    result = app.send_task("elsewhere", expires=10)
    assert (jobs.drain(), result.state) == (0, "PENDING")
    jobs.advance(10)
    assert result.state == "REVOKED"


def test_the_harness_and_test_eager_take_celerys_tasks(app, add, total):
    web = Flask(__name__)
    web.testing = True
    jobs = Harness(PseudoCron(web, test_eager=True))
    add.apply_async((1,), {"b": 2}, countdown=60)
    jobs.assert_enqueued(add, [1, 2])
    jobs.assert_enqueued("add", [1, 2])
    assert chord([add.s(1, 1), add.s(2, 2)], total.s())().get(timeout=0) == 6


def test_a_success_that_someone_else_has_stored_stays(cron, app, add):
    plain, early = add.delay(1, 2), add.delay(1, 2)
    app.backend.mark_as_done(early.id, "first")
    Harness(cron).drain()
    assert (plain.get(), early.get()) == (3, "first")


def test_a_result_may_be_up_to_a_megabyte(cron, define):
    quotes = define("quotes", lambda count: '"' * count)
    large, too_large = quotes.delay(499_000), quotes.delay(501_000)
    Harness(cron).drain()
    assert (len(large.get()), too_large.state) == (499_000, "FAILURE")


def test_get_times_out(jobs, add):
    with pytest.raises(exceptions.TimeoutError):
        add.delay(1, 2).get(timeout=0.01)


def test_results_expire_and_leave_nothing(jobs, local_cron, app, add):
    app.conf.result_expires = 100
    kept, forgotten = add.delay(1, 2), add.delay(1, 2)
    add.apply_async((1, 2), ignore_result=True)
    jobs.drain()
    forgotten.forget()
    assert (app.AsyncResult(kept.id).state, forgotten.state) == ("SUCCESS", "PENDING")
    assert len([one for one in all_records(local_cron) if one.key.startswith("celery")]) == 2
    jobs.clock.advance(101)
    assert app.AsyncResult(kept.id).state == "PENDING"
    jobs.drain()
    assert [one for one in all_records(local_cron) if one.key.startswith("celery")] == []


@pytest.mark.parametrize(("backend", "state"), [("redis://127.0.0.1:1", "failed"), (None, "done")])
def test_a_result_that_cannot_be_stored_fails_only_a_task_that_had_a_backend(
    jobs, app, define, backend, state
):
    app.conf.result_backend = backend
    result = define("odd", lambda: object()).delay()
    jobs.drain()
    assert find_jobs()[0].state == state
    with pytest.raises(EncodeError):
        result.get()


def test_countdown_eta_and_expires(jobs, app, add, connect, ran):
    connect(signals.task_revoked, lambda expired, **_: ran.append(expired))
    later = add.apply_async((1, 1), countdown=60)
    at = add.apply_async((2, 2), eta=datetime.fromtimestamp(jobs.clock() + 90, UTC))
    stale = add.apply_async((3, 3), countdown=20, expires=10)
    jobs.advance(59)
    assert (later.state, stale.state, ran) == ("PENDING", "REVOKED", [True])
    assert (jobs.advance(1), later.get(), jobs.advance(29), jobs.advance(1), at.get()) == (1, 2, 0, 1, 4)


def test_rate_limit(jobs, define):
    slow = define("slow", lambda: None, rate_limit="6/m")
    for _ in range(3):
        slow.delay()
    assert [jobs.drain(), jobs.advance(9), jobs.advance(1.5), jobs.advance(10.5)] == [1, 0, 1, 1]


@pytest.mark.parametrize(("broker", "order"), [("redis://old", [0, 5, 9]), ("amqp://old", [9, 5, 0])])
def test_priorities_have_the_old_brokers_order(jobs, app, define, ran, broker, order):
    app.conf.broker_url = broker
    keep = define("keep", lambda n: ran.append(n))
    for n in 5, 0, 9:
        keep.apply_async((n,), priority=n)
    jobs.drain()
    assert ran == order


def test_routes_choose_the_queue(jobs, app, add):
    media = Exchange("media", "topic")
    app.conf.task_queues = [Queue("celery"), Queue("video", media, "video.#"), Broadcast("everyone")]
    app.conf.task_routes = {"add": {"queue": "sums"}}
    add.delay(1, 2)
    app.send_task("celery.accumulate", exchange="media", routing_key="video.cut")
    assert [job.queue for job in jobs.enqueued()] == ["sums", "video"]
    with pytest.raises(NotSupported, match="to 0 queues"):
        app.send_task("celery.accumulate", exchange="media", routing_key="audio.cut")
    with pytest.raises(NotSupported, match="broadcast"):
        add.apply_async((1, 2), queue="everyone")


def test_a_store_that_is_down_raises_what_a_broker_would(jobs, local_cron, add, monkeypatch):
    def refuse(*_):
        raise StoreError("down")

    monkeypatch.setattr(local_cron.runtime.store, "write", refuse)
    with pytest.raises(OperationalError, match="down"):
        add.delay(1, 2)


def test_what_cannot_be_done_is_refused_or_logged(jobs, app, define, add, said, connect):
    connect(signals.worker_ready, lambda **_: None)
    app.conf.update(task_send_sent_event=True, worker_concurrency=1)
    task(name="taken")(lambda: None)
    define("taken", lambda: None)
    add.delay(1, 2)
    assert all(words in said() for words in ("worker_ready", "events are dropped", "Another task has"))
    assert "worker_concurrency has no effect" in said()
    for call in (
        lambda: app.control.broadcast("shutdown"),
        lambda: app.control.rate_limit("add", "1/s"),
        lambda: app.control.inspect().stats(),
        lambda: app.control.revoke("id", terminate=True, signal="SIGUSR1"),
        lambda: app.connection().SimpleQueue("celery").qsize(),
        app.control.purge,
        app.Worker,
        app.Beat,
    ):
        with pytest.raises(NotSupported):
            call()


def test_install_refuses_an_older_celery(monkeypatch):
    monkeypatch.setattr("pseudocron.celery.VERSION", (5, 6, 3))
    with pytest.raises(NotSupported, match=r"Celery 5\.7 or later, and 5\.6 is installed"):
        install(Celery(set_as_current=False))


def test_install_refuses_an_app_that_it_cannot_take_over(app):
    install(app)
    used = Celery(set_as_current=False)
    assert used.amqp
    for other, error in (used, InvalidInput), (None, InvalidInput), (Celery(amqp="a:B"), NotSupported):
        with pytest.raises(error):
            install(other)
