"""Hosts where background threads freeze, and the pinger."""

import threading

import pytest
from flask import Flask

from pseudocron import PseudoCron, on
from pseudocron.jobs import status
from tests.support.waiting import wait_for
from tests.web.sites import LOOPBACK, WEB, finished, serve, uwsgi


@pytest.fixture
def build(sqlite_address):
    def site(**settings):
        app, ran = Flask("shop"), []
        app.get("/")(lambda: "home")
        on("my_execute_task_note")(lambda args: ran.append((args, threading.current_thread())))
        return app.test_client(), PseudoCron(app, **sqlite_address.settings, **settings), ran

    return site


def ping_path(cron, lifetime=600):
    return f"/_pseudocron/ping?token={cron.runtime.signer.sign('ping', lifetime)}"


@pytest.mark.parametrize("variable", ["PYTHONANYWHERE_DOMAIN", "K_SERVICE", "AWS_LAMBDA_FUNCTION_NAME"])
def test_the_visit_that_finds_work_drains_after_its_response(build, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    client, cron, ran = build()
    on("wp")(lambda: cron.add_task_to_queue("note", "from wp"))
    cron.add_task_to_queue("note", "first")
    before, here = set(threading.enumerate()), threading.current_thread()
    with client.get("/") as response:
        assert (response.text, ran) == ("home", [])
    assert ran == [("first", here), ("from wp", here)]
    assert set(threading.enumerate()) <= before

    cron.add_task_to_queue("note", "next")
    client.get("/").close()
    assert ran[2:] == [("next", here)]


def test_an_inline_run_stops_at_its_budget_and_the_next_visit_goes_on(build):
    client, cron, ran = build(trigger="inline", inline_budget=0.3)
    on("my_execute_task_note")(lambda args: threading.Event().wait(0.31))
    cron.add_tasks_to_queue("note", ["a", "b"])

    def visit():
        before = len(ran)
        client.get("/").close()
        assert len(ran) - before <= 1
        return len(ran) == 2

    wait_for(visit)
    assert [args for args, _ in ran] == ["a", "b"]


def test_an_inline_visit_survives_a_broken_store(build, tmp_path, caplog):
    client, _, _ = build(trigger="inline")
    (tmp_path / "store").mkdir()
    (tmp_path / "store/jobs.db").write_text("this is no database" * 100)
    with client.get("/") as response:
        assert response.text == "home"
    assert "Cannot run due jobs" in caplog.text


def test_the_visitor_has_the_page_while_an_inline_job_runs_in_another_worker(queue, project):
    job = queue.add_task_to_queue("gated")
    server = project.gunicorn("--workers", "2", "--preload", environ={"PSEUDOCRON_TRIGGER": "inline"})
    wait_for(lambda: server.output.count("Booting worker") == 2)
    assert server.request() == (200, "home")
    wait_for(project.notes)
    assert server.request("/threads") == (200, "MainThread")
    (project.folder / "gate").touch()
    finished(queue, job)
    wait_for(lambda: LOOPBACK in server.output)
    assert project.notes() == ["start", "end"]


def test_a_lone_uwsgi_worker_without_threads_sends_the_page_before_it_runs_a_job(queue, project):
    job = queue.add_task_to_queue("gated")
    server = serve(project, uwsgi("--http-socket 127.0.0.1:{port}"))
    server.url = "http://{}:{}".format(*server.address)
    assert server.request() == (200, "home")
    (project.folder / "gate").touch()
    finished(queue, job)
    assert LOOPBACK not in server.output


def test_cgi(queue, project):
    project.write("cgi_site.py", WEB + "import wsgiref.handlers\nwsgiref.handlers.CGIHandler().run(app)")
    job = queue.add_task_to_queue("gated")
    request = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "SERVER_NAME": "localhost", "SERVER_PORT": "80"}
    script = project.start("python", "cgi_site.py", environ={**request, "SERVER_PROTOCOL": "HTTP/1.1"})
    wait_for(lambda: script.output.endswith("home"))
    (project.folder / "gate").touch()
    assert script.wait(60) == 0
    assert queue.get_job(job.id).state == "done"
    assert status.latest(queue.runtime.store, "runner").facts["kind"] == "inline"


@pytest.mark.parametrize("trigger", ["auto", "off"])
def test_a_ping_drains_before_it_replies_where_the_process_then_freezes(build, monkeypatch, trigger):
    monkeypatch.setenv("K_SERVICE", "shop")
    client, cron, ran = build(trigger=trigger)
    cron.add_tasks_to_queue("note", ["a", "b"])
    reply = client.get(ping_path(cron))
    assert (reply.status_code, reply.text, len(ran)) == (200, "Ran 2.\n", 2)
    assert reply.headers["Cache-Control"] == "no-store"


def test_with_the_trigger_off_only_a_ping_starts_a_run(queue, project):
    job = queue.add_task_to_queue("note", "once")
    server = project.gunicorn(environ={"PSEUDOCRON_TRIGGER": "off"})
    assert server.request("/threads") == (200, "MainThread")
    assert server.request(ping_path(queue)) == (202, "Running.\n")
    finished(queue, job)
    assert status.latest(queue.runtime.store, "runner").facts["kind"] == "pinger"


def test_the_forms_of_a_ping(build):
    client, cron, _ = build(trigger="inline")
    signer = cron.runtime.signer
    header = {"X-Pseudocron-Token": signer.sign("ping", 600)}
    assert client.post("/_pseudocron/ping", headers=header).status_code == 200
    head = client.head(ping_path(cron))
    assert (head.status_code, head.data) == (200, b"")
    assert client.delete(ping_path(cron)).status_code == 405


def test_a_token_must_be_whole_unexpired_and_for_its_purpose(build, tmp_path):
    client, cron, ran = build(trigger="inline")
    cron.add_task_to_queue("note")
    signer = cron.runtime.signer
    good = signer.sign("ping", 600)
    stranger = PseudoCron(store=f"sqlite:///{tmp_path}/other.db").runtime.signer.sign("ping", 600)
    for token in "", "é", good[:-1], f"9{good}", signer.sign("ping", -5), signer.sign("run", 600), stranger:
        assert client.get("/_pseudocron/ping", query_string={"token": token}).status_code == 403
    assert client.post("/_pseudocron/run", headers={"X-Pseudocron-Token": good}).status_code == 403
    assert ran == []
