import asyncio
import functools
import os
import socket
import threading
from contextlib import asynccontextmanager

import flask
import pytest
import quart
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.testclient import TestClient

from pseudocron import InvalidInput, PseudoCron, context, current_job, task
from pseudocron.testing import Harness
from pseudocron.web.loopback import Address, from_scope, listening_endpoints
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(context, "under_pytest", False)


async def bare(scope, receive, send):
    assert scope["type"] == "http"
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"bare"})


def passes_on(scope, receive, send):
    return bare(scope, receive, send)


async def takes_two(environ, start_response):
    pass


@pytest.mark.parametrize("app", [FastAPI, flask.Flask, lambda: FastAPI(), lambda scope: bare, takes_two, "a"])
def test_what_is_neither_wsgi_nor_asgi_is_refused(app):
    with pytest.raises(InvalidInput, match="ASGI app"):
        PseudoCron(app)
    assert not context.live_runtimes()


@pytest.mark.parametrize("app", [bare, passes_on, functools.partial(bare)])
def test_an_app_with_no_lifespan_gets_one(app):
    cron = PseudoCron(app)
    job = task(name="job")(lambda: "ran").enqueue()
    with TestClient(cron) as client:
        assert job.wait(30).result == "ran"
        assert client.get("/").text == "bare"


def test_an_app_is_served_once_and_before_it_starts():
    app = FastAPI()
    PseudoCron(app)
    with pytest.raises(InvalidInput, match="already has"):
        PseudoCron(app)
    started = Starlette()
    TestClient(started).get("/")
    with pytest.raises(InvalidInput, match="already started"):
        PseudoCron(started)
    with pytest.raises(InvalidInput, match="Wrap any other"):
        PseudoCron().init_app(bare)


def test_jobs_run_only_between_the_apps_startup_and_shutdown_each_time():
    events = []

    @asynccontextmanager
    async def lifespan(app):
        await work.aenqueue()
        await asyncio.sleep(0.05)
        events.append("startup")
        yield
        events.append("shutdown")

    @task
    async def work():
        events.append("began")
        await asyncio.sleep(0.2)
        events.append("ended")

    app = FastAPI(lifespan=lifespan)
    PseudoCron(app)
    for _ in range(2):
        with TestClient(app):
            wait_for(lambda: "began" in events)
        assert events == ["startup", "began", "ended", "shutdown"]
        assert not [one for one in threading.enumerate() if one.name == "pseudocron-timer"]
        events.clear()


def test_a_failed_startup_starts_nothing():
    @asynccontextmanager
    async def lifespan(app):
        raise OSError("no database")
        yield

    app = FastAPI(lifespan=lifespan)
    PseudoCron(app)
    with pytest.raises(OSError, match="no database"), TestClient(app):
        pass
    assert not [one for one in threading.enumerate() if one.name == "pseudocron-timer"]


def test_the_dashboard_comes_before_the_apps_middleware_and_takes_forms():
    app = FastAPI()
    cron = PseudoCron(app, trigger="off", dashboard_auth=lambda: flask.request.cookies.get("who") == "admin")
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["example.com"])
    job = task(name="job")(lambda: None).enqueue()
    client = TestClient(app)
    assert client.get("/_pseudocronies").status_code == 400
    assert client.get("/_pseudocron/jobs").status_code == 403
    assert job.id in TestClient(app, cookies={"who": "admin"}).get("/_pseudocron/jobs?q=").text
    client.post(cron.dashboard_link())
    page = client.get(f"/_pseudocron/job?id={job.id}").text
    token = page.partition('name="csrf" value="')[2].partition('"')[0]
    assert client.post("/_pseudocron/sign-out", data={"csrf": token}).status_code == 200
    assert client.get("/_pseudocron/jobs").status_code == 403


def test_each_apps_views_use_its_own_store(tmp_path):
    job, cron, apps = task(name="job")(lambda: None), {}, {}
    for name in "ab":
        apps[name] = FastAPI()
        apps[name].get("/")(lambda: job.enqueue().id)
        cron[name] = PseudoCron(apps[name], store=f"sqlite:///{tmp_path}/{name}.db", trigger="off")
    TestClient(apps["a"]).get("/")
    assert [len(cron[name].find_jobs()) for name in "ab"] == [1, 0]


@pytest.mark.parametrize("how", ["pytest", "flag"])
def test_a_test_gets_a_temporary_store_and_no_background_runs(how, tmp_path, monkeypatch):
    monkeypatch.setattr(context, "under_pytest", how == "pytest")
    app = FastAPI()
    cron = PseudoCron(app, store=f"sqlite:///{tmp_path}/real.db")
    if how == "flag":
        cron.testing = True

    @task
    async def job():
        return "ran"

    @app.get("/")
    async def view():
        return (await job.aenqueue()).id

    with TestClient(app) as client:
        found = cron.get_job(client.get("/").json())
        Harness(cron).assert_enqueued(job)
    assert Harness(cron).drain() == 1
    assert found.refresh().result == "ran"
    assert not (tmp_path / "real.db").exists()


def test_where_threads_freeze_jobs_run_after_the_response():
    cron = PseudoCron(bare, trigger="inline")
    job = task(name="job")(lambda: "ran").enqueue()
    assert TestClient(cron).get("/").text == "bare"
    assert job.refresh().result == "ran"


@pytest.mark.parametrize("served", [True, False])
def test_quart_jobs_have_an_app_context_whose_clean_up_cannot_fail_them(served, tmp_path):
    app = quart.Quart("shop", instance_path=str(tmp_path / "own"))
    app.config["PSEUDOCRON_THREADS"] = 2
    cron, ended = PseudoCron(app), []

    @app.teardown_appcontext
    async def clean_up(error):
        if "job" in quart.g:
            ended.append(quart.g.job)
            raise OSError

    @task
    def plain():
        quart.g.job = "plain"
        return quart.current_app.name

    @task
    async def awaited():
        quart.g.job = "awaited"
        return quart.current_app.name

    jobs = [plain.enqueue(), awaited.enqueue()]

    async def serve():
        async with app.test_app():
            await asyncio.gather(*(job.await_(30) for job in jobs))

    asyncio.run(serve()) if served else cron.run_due()
    assert [job.refresh().result for job in jobs] == ["shop", "shop"]
    assert sorted(ended) == ["awaited", "plain"]
    assert not quart.has_app_context()
    assert (cron.runtime.settings.threads, (tmp_path / "own").is_dir()) == (2, True)


@pytest.mark.parametrize(
    ("scope", "address"),
    [
        ({"server": ("0.0.0.0", "8000")}, Address(("127.0.0.1", 8000), False)),
        ({"server": ("127.0.0.1", 1), "scheme": "https"}, Address(("127.0.0.1", 1), True)),
        (
            {"server": ("127.0.0.1", 1), "scheme": "https", "headers": [(b"x-forwarded-proto", b"https")]},
            Address(("127.0.0.1", 1), False),
        ),
        ({"server": ("::ffff:192.0.2.1", 8000)}, Address(("127.0.0.1", 8000), False)),
        ({"server": ("site.sock", None)}, Address("site.sock", False)),
        ({"server": ("127.0.0.1", 2)}, None),
        ({"server": ("127.0.0.2", 1)}, None),
        ({"server": ("::1", 8000)}, None),
        ({"server": ("testserver", 80)}, None),
        ({"server": ("192.0.2.1", 80)}, None),
        ({"server": ("no-such-socket", None)}, None),
        ({"server": None}, None),
    ],
)
def test_the_loopback_goes_only_to_a_socket_of_this_process(scope, address):
    assert from_scope(scope, {("0.0.0.0", 8000), ("127.0.0.1", 1), "site.sock"}) == address


def test_finding_our_sockets_skips_connections_and_changes_none():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_server(("127.0.0.1", 0)) as blocking,
        socket.create_connection(listener.getsockname()) as client,
    ):
        listener.setblocking(False)
        client.setblocking(False)
        socket.setdefaulttimeout(5)
        try:
            found = listening_endpoints()
        finally:
            socket.setdefaulttimeout(None)
        assert found & {one.getsockname() for one in (listener, blocking, client)} == {listener.getsockname()}
        assert os.get_blocking(blocking.fileno())


@pytest.mark.parametrize("how", ["drain", "adrain", "arun_due"])
def test_a_run_that_leaves_the_loop_free_has_async_jobs_on_it(how):
    app, loops = FastAPI(), []
    cron = PseudoCron(app)
    cron.testing = True

    @task
    async def job():
        await current_job().step("note", note_loop)

    async def note_loop():
        loops.append(asyncio.get_running_loop())

    async def main():
        await note_loop()
        await (Harness(app).adrain() if how == "adrain" else cron.arun_due())

    job.enqueue()
    if how == "drain":
        with TestClient(app) as client:
            client.portal.call(note_loop)
            Harness(app).drain()
    else:
        asyncio.run(main())
    assert loops[0] is loops[1]


def test_each_test_of_a_project_has_an_empty_store(project):
    project.write(
        "test_shop.py",
        """
        import pytest
        from fastapi import FastAPI
        from pseudocron import PseudoCron, task

        shop = FastAPI()
        PseudoCron(shop, store="sqlite:///real.db")
        job = task(name="job")(lambda: None)

        @pytest.fixture
        def app():
            return shop

        @pytest.mark.parametrize("turn", [1, 2])
        def test_one_job(turn, app, cron_harness):
            job.enqueue()
            cron_harness.assert_enqueued(job, count=1)
        """,
    )
    only_our_plugin = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p pseudocron"}
    run = project.start("python", "-m", "pytest", environ=only_our_plugin)
    assert run.wait(60) == 0, run.output
    assert not list(project.folder.rglob("real.db"))


def test_the_attributes_of_a_quart_apps_own_middleware_stay_within_reach():
    app = quart.Quart(__name__)
    app.asgi_app = TrustedHostMiddleware(app.asgi_app, ["example.com"])
    PseudoCron(app)
    assert app.asgi_app.allowed_hosts == ["example.com"]
