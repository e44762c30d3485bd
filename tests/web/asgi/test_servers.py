import signal
import socket
import urllib.request
from types import SimpleNamespace

import httpx
import pytest
from websockets.sync.client import connect

from pseudocron import PseudoCron
from pseudocron.jobs import status
from pseudocron.jobs.snapshot import Snapshot
from pseudocron.web import tokens
from tests.support.project import free_port
from tests.support.waiting import wait_for

WEB = """
    import asyncio, os, time
    from contextlib import asynccontextmanager
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse, StreamingResponse
    from starlette.routing import Mount, Route, WebSocketRoute
    from pseudocron import PseudoCron, aget_job, current_job, task

    shared = {}

    @asynccontextmanager
    async def lifespan(app):
        shared.update(loop=asyncio.get_running_loop(), go_on=asyncio.Event())
        note(os.getpid(), "started")
        yield
        note("shutdown")

    @task
    async def on_loop():
        return await current_job().step("same loop", same_loop)

    async def same_loop():
        return asyncio.get_running_loop() is shared["loop"]

    @task
    async def slow():
        note("began")
        await asyncio.sleep(0.7)
        note("ended")

    @task(timeout=0.2, max_attempts=1)
    async def endless():
        await asyncio.Event().wait()

    @task
    async def long():
        note("began")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            note("cleaned up")

    @task
    async def parent():
        job = current_job()
        child = await job.step("child", queue_child)
        await job.asleep("nap", 0.05)
        return [(await (await aget_job(child)).await_()).result, await job.await_for("go")]

    async def queue_child():
        return (await on_loop.using(delay=0.3).aenqueue()).id

    @task
    async def blocks():
        time.sleep(1)

    @task(isolate=True)
    def apart():
        return os.getpid()

    async def queue(request):
        return PlainTextResponse((await on_loop.aenqueue()).id)

    async def stream(request):
        async def lines():
            yield "first\\n"
            await shared["go_on"].wait()
            yield "second\\n"
        return StreamingResponse(lines())

    async def echo(socket):
        await socket.accept()
        await socket.send_text(await socket.receive_text())
        shared["go_on"].set()
        await socket.close()

    routes = [Route("/queue", queue), Route("/stream", stream), WebSocketRoute("/echo", echo)]
    app = Starlette(routes=routes, lifespan=lifespan)
    cron = PseudoCron(app)
    outer = Starlette(routes=[Mount("/shop", app)], lifespan=lifespan)
"""


@pytest.fixture
def cron(sqlite_address, project):
    """Another program on the site's store."""
    project.environ |= sqlite_address.environ
    project.write("web.py", WEB)
    return PseudoCron(produce_only=True, **sqlite_address.settings)


def page(server, cron, name, root=""):
    token = tokens.issue(cron.runtime, "ping" if name == "ping" else "monitor", 60)
    return server.request(f"{root}/_pseudocron/{name}?token={token}")


def assert_loopback_works(server, cron, root=""):
    def reported():
        job = cron.get_job(server.request(f"{root}/queue")[1])
        assert job.wait(30).result is True, job.error
        wait_for(lambda: not Snapshot(cron.runtime).leases[0])  # while a runner stays, none is called for
        return status.latest(cron.runtime.store, "loopback")

    assert wait_for(reported).facts["cause"] == "ok", server.output


@pytest.mark.parametrize("name", ["uvicorn", "hypercorn", "granian"])
def test_a_site_from_start_to_stop(name, cron, project, serve):
    before_any_visit = cron.add_task_to_queue("on_loop")
    server = serve(name)
    assert before_any_visit.wait(30).result is True
    assert_loopback_works(server, cron)

    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/stream") as reply:
        assert reply.readline() == b"first\n"
        with connect(f"ws{server.url[4:]}/echo", proxy=None) as websocket:
            websocket.send("hello")
            assert websocket.recv(30) == "hello"
        assert reply.read() == b"second\n"

    assert page(server, cron, "ping")[0] == 202
    assert page(server, cron, "health")[0] == 200
    assert "pseudocron_" in page(server, cron, "metrics")[1]
    assert server.request("/_pseudocron/")[0] == server.request("/_pseudocron/run", b"")[0] == 403
    with httpx.Client(base_url=server.url, follow_redirects=True, trust_env=False) as browser:
        assert browser.post(cron.dashboard_link(), data={"name": "Ada"}).status_code == 200
        assert before_any_visit.id in browser.get("/_pseudocron/jobs").text

    job = cron.add_task_to_queue("slow")
    wait_for(project.notes)
    server.send_signal(signal.SIGTERM)
    server.wait(30)
    assert project.notes() == ["began", "ended", "shutdown"]
    assert job.refresh().state == "done"
    assert "Traceback" not in server.output


def test_limits_health_and_isolation(cron, project, serve):
    server = serve("uvicorn")
    apart, endless = cron.add_task_to_queue("apart"), cron.add_task_to_queue("endless")
    assert "time limit" in endless.wait(30).error
    assert apart.wait(30).result not in (None, server.pid)
    cron.add_task_to_queue("blocks").wait(30)
    wait_for(lambda: "blocked the event loop" in page(server, cron, "health")[1])


def test_a_job_that_outlasts_the_grace_has_stopped_before_the_apps_shutdown(cron, project, serve):
    project.write("web.py", WEB + "    from pseudocron.runner import runner\n    runner.FIRST_GRACE = 0.1\n")
    server = serve("uvicorn")
    job = cron.add_task_to_queue("long")
    wait_for(project.notes)
    server.send_signal(signal.SIGTERM)
    server.wait(30)
    assert project.notes() == ["began", "cleaned up", "shutdown"]
    assert (job.refresh().state, job.attempts) == ("waiting", 0)


def test_a_job_that_has_the_only_slot_sleeps_and_waits_for_another(cron, project, serve):
    project.environ["PSEUDOCRON_ASYNC_JOBS"] = "1"
    serve("uvicorn")
    job = cron.add_task_to_queue("parent").send("go", 7)
    assert job.wait(30).result == [True, 7]


def test_several_workers_run_each_job_once(cron, project, serve):
    server = serve("uvicorn", "--workers", "2")
    wait_for(lambda: len(project.notes("started")) == 2)
    assert_loopback_works(server, cron)
    jobs = cron.add_tasks_to_queue("slow", [{}] * 50)
    assert {job.wait(30).state for job in jobs} == {"done"}
    assert project.notes().count("began") == 50


def test_a_reload_starts_the_new_code_with_no_visit(cron, project, serve):
    serve("uvicorn", "--reload")
    cron.add_task_to_queue("on_loop").wait(30)
    job = cron.add_task_to_queue("added")
    project.write("web.py", WEB + "    task(name='added')(lambda: 'new')\n")
    assert job.wait(30).result == "new"


@pytest.mark.parametrize(
    ("name", "options", "app", "root"),
    [
        ("uvicorn", ["--root-path", "/api"], "web:cron", ""),
        ("uvicorn", ["--root-path", "/api"], "web:outer", "/shop"),
        ("hypercorn", ["--root-path", "/api"], "web:cron", "/api"),
    ],
)
def test_under_a_root_path(name, options, app, root, cron, serve):
    server = serve(name, *options, app=app)
    assert_loopback_works(server, cron, root)
    assert page(server, cron, "health", root)[0] == 200


def test_the_loopback_reaches_a_unix_socket(cron, project):
    project.start("python", "-m", "uvicorn", "--uds", "site.sock", "web:app")
    wait_for((project.folder / "site.sock").exists)
    cron.add_task_to_queue("on_loop").wait(30)
    transport = httpx.HTTPTransport(uds=str(project.folder / "site.sock"))
    with httpx.Client(transport=transport, base_url="http://localhost") as client:
        site = SimpleNamespace(request=lambda path: (200, client.get(path).text), output="")
        assert_loopback_works(site, cron)


def test_middleware_that_rewrites_the_servers_address_does_not_redirect_the_loopback(cron, project, serve):
    with socket.create_server(("127.0.0.1", 0)) as other:
        rewriting = f"""
    async def rewriting(scope, receive, send):
        await app(scope | {{"server": {other.getsockname()}}}, receive, send)
    """
        project.write("web.py", WEB + rewriting)
        server = serve("uvicorn", app="web:rewriting")

        def reported():
            assert cron.get_job(server.request("/queue")[1]).wait(30).result is True
            wait_for(lambda: not Snapshot(cron.runtime).leases[0])
            return status.latest(cron.runtime.store, "loopback")

        assert wait_for(reported).facts["cause"] == "no-address"
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


def test_djangos_asgi_py(cron, project, serve):
    project.write(
        "site_settings.py",
        """
        SECRET_KEY, ROOT_URLCONF, ALLOWED_HOSTS = "key", "shop", ["*"]
        INSTALLED_APPS = ["pseudocron.django"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
        """,
    )
    project.write(
        "shop.py",
        """
        from asgiref.sync import async_to_sync, sync_to_async
        from django.db import connection, transaction
        from django.http import HttpResponse
        from django.urls import path
        from pseudocron import task

        @task(name="query")
        async def query():
            return await sync_to_async(lambda: connection.cursor().execute("SELECT 1").fetchone() == (1,))()

        async def queue(request):
            return HttpResponse((await query.aenqueue()).id)

        def undone(request):
            with transaction.atomic():
                job = async_to_sync(query.aenqueue)()
                transaction.set_rollback(True)
            return HttpResponse(job.id)

        urlpatterns = [path("queue", queue), path("undone", undone)]
        """,
    )
    project.write(
        "web.py",
        """
        from django.core.asgi import get_asgi_application
        from pseudocron import PseudoCron

        app = PseudoCron(get_asgi_application())
        """,
    )
    project.environ["DJANGO_SETTINGS_MODULE"] = "site_settings"
    server = serve("uvicorn", "--lifespan", "on")
    assert_loopback_works(server, cron)
    code, job_id = server.request("/undone")
    assert (code, cron.get_job(job_id)) == (200, None)


def test_a_job_process_finds_an_app_that_serves_itself(cron, project):
    serves_itself = f"""
    del cron
    if __name__ == "__main__":
        import uvicorn
        uvicorn.run(app, port={free_port()})
    """
    project.write("web.py", WEB + serves_itself)
    server = project.start("python", "web.py")
    assert cron.add_task_to_queue("apart").wait(30).result not in (None, server.pid)
