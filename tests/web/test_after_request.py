"""A job that is queued in a request starts after that request."""

import asyncio
import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from wsgiref.util import FileWrapper

import pytest
from werkzeug.test import create_environ

from pseudocron import PseudoCron, task
from pseudocron.admin.reasons import Reasons
from pseudocron.jobs import requests
from pseudocron.model import lanes
from tests.support.spying import watch
from tests.support.waiting import wait_for


class Site:
    """A WSGI site with a stopped clock, whose jobs run only when the test says so."""

    def __init__(self, settings, clock, **more):
        self.cron = PseudoCron(self._app, clock=clock, **{"trigger": "off", **settings, **more})
        self.other = PseudoCron(clock=clock, **settings)  # stands for another process

    def _app(self, environ, start_response):
        return environ["view"]() or [b""]

    def visit(self, view):
        return self.cron(create_environ() | {"view": view}, None)

    def run_elsewhere(self):
        return Context().run(self.other.run_due)

    def is_due(self, job):
        return self.other.get_job(job.id).record.lane.startswith(lanes.READY)


@pytest.fixture
def site(sqlite_address, clock):
    return Site(sqlite_address.settings, clock)


@pytest.fixture
def note(ran):
    @task
    def note(name: str = "", account: int = 0):
        ran.append(name)

    return note


def test_no_process_starts_it_before_the_app_returns_and_it_keeps_its_place(address, clock, note, ran):
    site, jobs = Site(address.settings, clock), []

    def view():
        jobs.append(note.enqueue("in the request"))
        assert site.run_elsewhere() == 0
        assert jobs[0].run_at == jobs[0].created_at
        assert Reasons(site.other.runtime).of(jobs[0]) == "Waits for the request that queued it to end"
        clock.advance(1)
        Context().run(site.other.add_task_to_queue, "note", {"name": "later"})

    site.visit(view)
    wait_for(lambda: site.is_due(jobs[0]))
    PseudoCron(clock=clock, threads=1, **address.settings).run_due()
    assert ran == ["in the request", "later"]


def test_the_visitor_waits_for_one_write(site, note):
    store, writers = site.cron.runtime.store, []
    site.visit(lambda: None)
    write = store.write
    store.write = lambda *args: writers.append(threading.current_thread().name) or write(*args)
    site.visit(lambda: note.enqueue() and None)
    wait_for(lambda: len(writers) == 2)
    assert writers == [threading.current_thread().name, "pseudocron-releaser"]


def test_a_view_that_raises_releases_its_job(site, note):
    jobs = []
    with pytest.raises(ZeroDivisionError):
        site.visit(lambda: jobs.append(note.enqueue()) or 1 / 0)
    wait_for(lambda: site.is_due(jobs[0]))


def test_a_request_that_never_ends_holds_it_for_under_30_seconds(site, clock, note):
    def view():
        note.enqueue()
        clock.advance(28)
        assert site.run_elsewhere() == 0
        clock.advance(1.5)
        assert site.run_elsewhere() == 1

    site.visit(view)


def wait_briefly(site, job):
    with pytest.raises(TimeoutError):
        job.wait(0)


@pytest.mark.parametrize(
    "ask",
    [
        lambda site, job: job.refresh(),
        lambda site, job: ThreadPoolExecutor().submit(job.refresh).result(),
        wait_briefly,
        lambda site, job: site.cron.get_job(job.id),
        lambda site, job: job.run_now(),
    ],
)
def test_asking_after_a_job_lets_that_one_start(site, note, ask):
    def view():
        job, other = note.enqueue(), note.enqueue()
        ask(site, job)
        wait_for(lambda: site.is_due(job))
        assert not site.is_due(other)

    site.visit(view)


def test_waiting_for_a_dependant_lets_its_parents_start(site, note, ran):
    def view():
        parent = note.enqueue("parent")
        note.using(after=parent).enqueue("child").refresh()
        wait_for(lambda: site.run_elsewhere() and len(ran) == 2)

    site.visit(view)


def test_delay_0_and_run_due_do_not_wait(site, note, ran):
    def view():
        note.using(delay=0).enqueue("at once")
        note.enqueue("held")
        assert site.run_elsewhere() == 1
        assert site.cron.run_due() == 1

    site.visit(view)
    assert ran == ["at once", "held"]


def test_a_thread_that_outlives_the_request_queues_as_any_other(site, note):
    contexts = []
    site.visit(lambda: contexts.append(copy_context()))
    assert site.is_due(contexts[0].run(note.enqueue))


def test_a_unique_job_that_expires_soon_holds_its_key_meanwhile(site, note):
    def view():
        first, second = (note.using(unique="key", expires=5).enqueue() for _ in range(2))
        assert second.duplicate and second == first

    site.visit(view)


def test_a_debounced_job_waits_for_the_latest_request(site, clock, note):
    second_queued, may_end = threading.Event(), threading.Event()

    def second():
        note.using(unique="key", debounce=1).enqueue()
        second_queued.set()
        may_end.wait(30)

    def first():
        note.using(unique="key", debounce=1).enqueue()
        clock.advance(0.5)
        thread.start()
        second_queued.wait(30)

    thread = threading.Thread(target=site.visit, args=(second,))
    site.visit(first)
    clock.advance(5)
    assert site.cron.run_due() == 0
    may_end.set()
    thread.join()
    assert site.cron.run_due() == 1


def test_a_debounced_job_also_waits_for_an_earlier_request_that_ends_later(site, clock, note):
    def queue():
        note.using(unique="key", debounce=1).enqueue()

    def slow():
        queue()
        queue()
        Context().run(site.visit, queue)
        Context().run(site.cron.spawn_cron)  # writes that request's release
        clock.advance(5)
        assert site.run_elsewhere() == 0

    site.visit(slow)
    assert site.cron.run_due() == 1


@pytest.mark.parametrize(("idle", "state"), [(4, "done"), (6, "failed")])
def test_the_span_of_expires_counts_from_the_end_of_the_request(site, clock, note, idle, state):
    jobs = []

    def view():
        jobs.append(note.using(expires=5).enqueue())
        clock.advance(20)
        assert site.run_elsewhere() == 0

    site.visit(view)
    wait_for(lambda: site.is_due(jobs[0]))
    clock.advance(idle)
    site.cron.run_due()
    assert jobs[0].refresh().state == state


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_options_waits_for_the_request_and_then_runs_as_it_would_have(site, clock, ran, seed):
    dice = random.Random(seed)

    @task(concurrency=1, concurrency_key="account")
    def keyed(name: str, account: int):
        ran.append(name)

    earlier = [site.cron.add_task_to_queue("keyed", {"name": "earlier", "account": n}) for n in range(2)]
    due = {}

    def view():
        jobs = list(earlier)
        for number in range(8):
            delay = dice.choice([None, None, 2, 20, 60])
            options = {"delay": delay, "after": dice.sample(jobs, dice.choice([0, 0, 1]))}
            many = [
                {"name": f"{number}.{n}", "account": dice.randrange(2)} for n in range(dice.choice([1, 3]))
            ]
            new = keyed.using(**options).enqueue_many(many)
            parents = [due.get(parent.args["name"], 0) for parent in options["after"]]
            due.update((one["name"], max([delay or 0, *parents])) for one in many)
            jobs += new
        clock.advance(5)
        site.run_elsewhere()
        assert ran == ["earlier", "earlier"]

    site.visit(view)
    for now, step in (5, 0), (21, 16), (61, 40):
        clock.advance(step)
        site.cron.run_due()
        assert sorted(ran[2:]) == sorted(name for name, at in due.items() if at <= now)


def test_a_reply_releases_it_when_it_is_closed(site, note, monkeypatch):
    monkeypatch.setattr(requests, "STREAM", 1000)
    jobs, body = [], io.BytesIO(b"page")
    response = site.visit(lambda: jobs.append(note.enqueue()) or (line for line in body))
    assert list(response) == [b"page"] and site.run_elsewhere() == 0
    response.close()
    wait_for(lambda: site.is_due(jobs[0]))


def test_an_endless_stream_releases_it_after_a_while(site, note, monkeypatch):
    monkeypatch.setattr(requests, "STREAM", 0.05)
    jobs = []
    site.visit(lambda: jobs.append(note.enqueue()) or iter(lambda: b"tick", None))
    wait_for(lambda: site.is_due(jobs[0]))


@pytest.mark.parametrize("response", [[b"page"], FileWrapper(io.BytesIO(b"file"))])
def test_a_list_or_a_file_reaches_the_server_as_it_is(site, note, response):
    assert site.visit(lambda: note.enqueue() and response) is response


def test_without_threads_the_request_releases_it_and_runs_it(sqlite_address, clock, note, ran):
    site = Site(sqlite_address.settings, clock, trigger="inline")
    site.visit(lambda: note.enqueue("inline") and None).close()
    assert ran == ["inline"]
    assert "pseudocron-releaser" not in [thread.name for thread in threading.enumerate()]


def test_a_request_that_queues_nothing_does_not_use_the_store(site):
    site.visit(lambda: None)
    traffic = watch(site.cron)
    site.visit(lambda: None)
    assert traffic.calls == []


START, PART, LAST = (
    {"type": "http.response.start", "status": 200, "headers": []},
    {"type": "http.response.body", "body": b"part", "more_body": True},
    {"type": "http.response.body", "body": b""},
)


@pytest.mark.parametrize(
    ("sent", "is_released"),
    [([], False), ([START], True), ([START, PART], True), ([START, LAST], False)],
    ids=["no reply", "headers", "stream", "complete reply"],
)
def test_under_asgi_only_a_stream_releases_it_before_the_app_returns(
    site, sqlite_address, clock, note, monkeypatch, sent, is_released
):
    monkeypatch.setattr(requests, "STREAM", 0.05)
    jobs = []

    async def app(scope, receive, send):
        jobs.append(await note.aenqueue())
        for message in sent:
            await send(message)
        if is_released:
            await asyncio.to_thread(wait_for, lambda: site.is_due(jobs[0]))
        else:
            await asyncio.sleep(0.15)
            assert not site.is_due(jobs[0])

    cron = PseudoCron(app, clock=clock, trigger="off", **sqlite_address.settings)
    cron.testing = False
    scope = {"type": "http", "path": "/", "headers": []}
    asyncio.run(cron(scope, None, lambda message: asyncio.sleep(0)))
    wait_for(lambda: site.is_due(jobs[0]))


WEB = """
    import os, time
    from flask import Flask
    from pseudocron import PseudoCron, task

    app = Flask(__name__)
    PseudoCron(app, store="sqlite:///jobs.db")

    @task
    def follow():
        note("job")

    @app.get("/")
    def view():
        follow.enqueue()
        time.sleep(0.2)
        note("view")
        return "ok"

    @app.get("/die")
    def die():
        follow.enqueue()
        os.kill(os.getpid(), 9)
"""


def test_under_gunicorn_the_job_follows_even_if_the_worker_is_recycled_at_once(project):
    project.write("web.py", WEB)
    server = project.gunicorn("--max-requests", "4")
    assert [server.request(path)[0] for path in ("/no", "/no", "/no", "/")] == [404, 404, 404, 200]
    wait_for(lambda: len(project.notes()) == 2, timeout=20)
    assert project.notes() == ["view", "job"]


def test_a_job_outlives_a_worker_that_dies_in_its_request(project):
    project.write("web.py", WEB)
    with pytest.raises(OSError):
        project.gunicorn().request("/die")
    output = project.python("""
        import time, web
        from pseudocron import PseudoCron
        for ahead in -9, 30:
            print(PseudoCron(store="sqlite:///jobs.db", clock=lambda: time.time() + ahead).run_due())
    """)
    assert output.split()[-2:] == ["0", "1"]
