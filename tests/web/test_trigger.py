"""The middleware, the timer and the loopback, inside one process."""

import sys
import threading
import time

import pytest
from flask import Flask
from werkzeug.serving import make_server
from werkzeug.test import Client, create_environ

from pseudocron import PseudoCron, on
from pseudocron.jobs import status
from pseudocron.model.errors import StoreError
from pseudocron.web import loopback
from pseudocron.web.timer import REST
from tests.support.project import free_port
from tests.support.proxy import Proxy
from tests.support.stores import throwaway
from tests.support.waiting import wait_for
from tests.web.sites import finished

BODY = [b"home"]


def bare(environ, start_response):
    start_response("200 OK", [])
    return BODY


def visit(app):
    return app(create_environ(), lambda *_: None)


@pytest.fixture
def ran():
    found = []
    on("my_execute_task_note")(lambda args: found.append(args))
    return found


@pytest.fixture
def served():
    """Serves a WSGI app from a thread, and returns its URL."""
    servers = []

    def start(app):
        servers.append(server := make_server("127.0.0.1", 0, app, threaded=True))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.port}"

    yield start
    for server in servers:
        server.shutdown()


@pytest.mark.parametrize("trigger", ["auto", "thread", "off"])
def test_the_response_iterable_is_untouched(sqlite_address, ran, trigger):
    cron = PseudoCron(bare, trigger=trigger, **sqlite_address.settings)
    cron.add_task_to_queue("note")
    assert visit(cron) is BODY
    assert visit(cron) is BODY


def test_an_idle_request_only_reads_the_clock(sqlite_address):
    cron = PseudoCron(lambda environ, start_response: BODY, **sqlite_address.settings)
    cron.runtime.hint.set(float("inf"))
    environ, calls = create_environ(), []
    sys.setprofile(lambda frame, event, what: calls.append((event, frame.f_code.co_name, what)))
    cron(environ, None)
    sys.setprofile(None)
    assert [name for event, name, _ in calls if event == "call"] == ["middleware", "<lambda>"]
    assert [what.__name__ for event, _, what in calls if event == "c_call"] == [
        "monotonic",
        "get",
        "set",
        "reset",
        "setprofile",
    ]


def test_a_page_is_served_when_no_thread_can_start(sqlite_address, ran, monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    cron = PseudoCron(bare, **sqlite_address.settings)
    job = cron.add_task_to_queue("note")
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert visit(cron) is BODY
    assert "can't start new thread" in caplog.text
    wait_for(lambda: visit(cron) and ran)
    finished(cron, job)


def test_nothing_starts_in_a_script(sqlite_address, ran):
    before = set(threading.enumerate())
    cron = PseudoCron(Flask("shop"), **sqlite_address.settings)
    job = cron.add_task_to_queue("note")
    cron.schedule_single_event(time.time(), "tick")
    assert cron.spawn_cron()
    assert set(threading.enumerate()) <= before
    assert cron.get_job(job.id).state == "waiting"


def test_nothing_runs_or_lingers_under_testing(ran):
    before, greeted = set(threading.enumerate()), []
    on("wp")(lambda: greeted.append(1))
    app = Flask("shop")
    cron = PseudoCron(app)
    app.testing = True
    job = cron.add_task_to_queue("note")
    app.test_client().get("/")
    assert greeted == [1]
    cron.start()
    app.test_client().get("/")
    assert set(threading.enumerate()) <= before
    assert (cron.get_job(job.id).state, greeted) == ("waiting", [1])


def test_close_ends_every_thread_for_good(sqlite_address, ran):
    before = set(threading.enumerate())
    cron = PseudoCron(bare, **sqlite_address.settings)
    cron.start()
    cron.start()
    finished(cron, cron.add_task_to_queue("note"))
    assert [one.name for one in set(threading.enumerate()) - before].count("pseudocron-timer") == 1
    cron.close()
    cron.runtime.hint.set(0)
    assert visit(cron) is BODY
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_with_the_timer_off_only_visits_start_a_run(sqlite_address, ran, clock):
    cron = PseudoCron(bare, timer=False, clock=clock, **sqlite_address.settings)
    first, second = cron.add_task_to_queue("note", 1), cron.add_task_to_queue("note", 2, delay=60)
    visit(cron)
    finished(cron, first)
    wait_for(lambda: "pseudocron-runner" not in [one.name for one in threading.enumerate()])
    clock.advance(61)
    third = cron.add_task_to_queue("note", 3)
    time.sleep(1.2)  # longer than a timer ever sleeps
    assert ran == [1]
    visit(cron)
    finished(cron, second)
    finished(cron, third)


def test_a_failing_wp_callback_is_logged_and_jobs_still_run(sqlite_address, ran, caplog):
    on("wp")(lambda: 1 / 0)
    cron = PseudoCron(bare, **sqlite_address.settings)
    assert visit(cron) is BODY
    finished(cron, cron.add_task_to_queue("note"))
    wait_for(lambda: "ZeroDivisionError" in caplog.text)


def test_a_store_that_reads_but_cannot_write_causes_no_busy_loop(sqlite_address, ran, monkeypatch):
    cron, tries = PseudoCron(bare, trigger="thread", **sqlite_address.settings), []
    job = cron.add_task_to_queue("note")

    def full(*_):
        tries.append(time.monotonic())
        raise StoreError("database or disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(cron.runtime.store, "write", full)
        visit(cron)
        wait_for(lambda: len(tries) >= 4)
    assert tries[3] - tries[0] >= REST
    finished(cron, job)


def fallback_cause(url, address):
    cron = PseudoCron(bare, loopback_url=url, **address.settings)
    job = cron.add_task_to_queue("note")
    visit(cron)
    finished(cron, job)
    return wait_for(lambda: status.latest(cron.runtime.store, "loopback")).facts["cause"]


def test_a_loopback_that_is_refused_falls_back(sqlite_address, ran):
    assert fallback_cause(f"http://127.0.0.1:{free_port()}", sqlite_address) == "unreachable"


def test_a_loopback_that_gets_no_reply_falls_back(sqlite_address, ran, listener, monkeypatch):
    monkeypatch.setattr(loopback, "TIMEOUT", 0.1)
    assert fallback_cause("http://{}:{}".format(*listener.getsockname()), sqlite_address) == "timeout"


def test_a_202_without_the_proof_falls_back(sqlite_address, ran, served):
    def canned(environ, start_response):
        start_response("202 Accepted", [("X-Pseudocron-Proof", "0" * 64)])
        return []

    assert fallback_cause(served(canned), sqlite_address) == "wrong-responder"


def test_a_loopback_that_reaches_other_code_falls_back(sqlite_address, ran, served):
    other = PseudoCron(bare, queues=["reports"], **sqlite_address.settings)
    assert fallback_cause(served(other), sqlite_address) == "other-code"


def test_a_loopback_url_may_carry_a_login_and_a_prefix(sqlite_address, ran, served):
    # With no loopback of its own, which would reach the proxy without the login.
    other, seen = PseudoCron(bare, trigger="thread", timer=False, **sqlite_address.settings), []

    def proxy(environ, start_response):
        seen.append((environ["PATH_INFO"], environ["HTTP_AUTHORIZATION"]))
        return other(environ, start_response)

    url = served(proxy).replace("//", "//ada:p%40ss@") + "/shop/"
    assert fallback_cause(url, sqlite_address) == "ok"
    assert seen[0] == ("/shop/_pseudocron/run", "Basic YWRhOnBAc3M=")


def test_once_the_timer_runs_a_bad_signature_costs_no_io(sqlite_address, monkeypatch):
    cron, readers = PseudoCron(bare, **sqlite_address.settings), []
    visit(cron)
    wait_for(lambda: cron.runtime.signer.ready)
    get = cron.runtime.store.get
    monkeypatch.setattr(
        cron.runtime.store, "get", lambda keys, **more: readers.extend(keys) or get(keys, **more)
    )
    headers = {"X-Pseudocron-Token": f"99999999999.x.{'0' * 64}"}
    assert Client(cron).post("/_pseudocron/run", headers=headers).status_code == 403
    assert "secret" not in readers


def test_a_ping_does_not_wait_for_a_store_that_hangs(tmp_path, caplog):
    with throwaway("redis", tmp_path) as address, Proxy(address.url) as proxy:
        signer = PseudoCron(**address.settings).runtime.signer
        path = f"/_pseudocron/ping?token={signer.sign('ping', 600)}"
        cron = PseudoCron(bare, store=proxy.url, namespace=address.namespace, trigger="off")
        proxy.freeze()
        assert Client(cron).get(path).status_code == 503
        assert "Cannot read" not in caplog.text  # the read is still waiting
        proxy.restore()
        wait_for(lambda: Client(cron).get(path).status_code == 202)
        cron.close()


@pytest.mark.parametrize("trigger", ["thread", "inline"])
def test_the_wp_action_waits_for_a_store_that_starts_after_the_site(tmp_path, caplog, trigger):
    with throwaway("redis", tmp_path) as address, Proxy(address.url) as proxy:
        cron, added = PseudoCron(bare, store=proxy.url, namespace=address.namespace, trigger=trigger), []
        on("wp")(lambda: added.append(cron.add_option("greeted", True)))
        proxy.cut()
        Client(cron).get("/").close()
        wait_for(lambda: "Cannot" in caplog.text)
        proxy.restore()
        wait_for(lambda: Client(cron).get("/").close() or added)
        cron.close()
    assert added == [True]
