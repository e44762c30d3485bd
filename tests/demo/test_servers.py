import os
import re
import signal
import socket
import sqlite3
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlencode
from uuid import uuid4

import pytest
from flask import Flask
from sqlalchemy import Engine, event

from pseudocron import PseudoCron
from tests.support.waiting import wait_for


def bookings(project):
    with closing(sqlite3.connect(project.folder / "demo.db", timeout=30)) as connection:
        return connection.execute("SELECT kind, detail FROM booking").fetchall()


def test_python_m_app_prints_a_site_and_a_link_that_signs_in(demo_project):
    server = demo_project.start("python", "-m", "app", environ={"PORT": "0"})
    wait_for(lambda: "token=" in server.output or server.poll() is not None)
    site, link = re.findall(r"http://127\.0\.0\.1:\S+", server.output)[:2]
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor)
    with browser.open(site, timeout=30) as page:
        assert b"Send an e-mail" in page.read()
    with browser.open(link, data=b"", timeout=30) as page:  # as the "Sign in" button does
        assert page.url == f"{site}_pseudocron/"
    server.send_signal(signal.SIGINT)
    assert server.wait(30) == 0
    assert "Traceback" not in server.output


def test_a_taken_port_gets_one_line(demo_project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = demo_project.start("python", "-m", "app", environ={"PORT": str(port)})
        assert server.wait(60) == 1
    assert f"Cannot use port {port}: Address already in use" in server.output
    assert "Traceback" not in server.output


def test_an_order_is_placed_once_though_the_only_worker_is_killed(demo_project):
    server = demo_project.gunicorn("--preload", app="app:app")
    form = urlencode({"reference": uuid4(), "item": "Teapot"}).encode()
    assert server.request("/orders", form)[0] == 303
    wait_for(lambda: bookings(demo_project))  # the partner has acted, and has not said so
    os.kill(int(re.search(r"Booting worker with pid: (\d+)", server.output)[1]), signal.SIGKILL)
    wait_for(lambda: server.output.count("Booting worker") == 2)
    server.request()
    wait_for(lambda: len(bookings(demo_project)) > 1, timeout=60)
    wait_for(lambda: "order no. 1" in server.request()[1], timeout=60)
    assert bookings(demo_project) == [("orders", "Teapot"), ("payments", "order 1")]


@pytest.mark.parametrize("successor", ["site", "worker"])
def test_an_order_carries_on_once_the_site_has_left_its_port(demo_project, successor):
    cron = PseudoCron(store=f"sqlite:///{demo_project.folder}/pseudocron/store.db", produce_only=True)
    cron.pause("forward_order")
    first = demo_project.gunicorn(app="app:app")
    assert first.request("/orders", b"item=Teapot")[0] == 303
    if successor == "site":
        second = demo_project.gunicorn(app="app:app")  # while the first holds its port, so this is another
    first.terminate()
    first.wait(30)
    if successor == "site":
        second.request()
    else:
        demo_project.start("python", "-m", "pseudocron", "--app", "app:app", "worker")
    cron.resume("forward_order")
    wait_for(lambda: len(bookings(demo_project)) > 1, timeout=60)
    assert bookings(demo_project) == [("orders", "Teapot"), ("payments", "order 1")]


def test_a_worker_may_create_the_tables_while_another_is_about_to(demo, tmp_path):
    first, second = (Flask("worker", instance_path=str(tmp_path / "new")) for _ in range(2))
    rivals = [second]

    def overtake(connection, cursor, statement, *_):
        if "CREATE TABLE" in statement and rivals:
            with ThreadPoolExecutor() as pool:
                pool.submit(demo.database.init_app, rivals.pop()).result()

    event.listen(Engine, "before_cursor_execute", overtake)
    try:
        demo.database.init_app(first)
    finally:
        event.remove(Engine, "before_cursor_execute", overtake)
    assert not rivals
    with first.app_context():
        assert demo.notes.Note.query.count() == 0
