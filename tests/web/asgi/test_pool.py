"""With default settings, slow async jobs leave connections of SQLAlchemy's pool for pages."""

import asyncio

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from pseudocron import PseudoCron, task
from pseudocron.runner.executors import ASYNC_JOBS_WITH
from tests.support.waiting import wait_for


def test_a_page_gets_a_connection_while_every_job_holds_one(tmp_path, sqlite_address):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/shop.db", pool_timeout=5)
    may_end = asyncio.Event()

    async def hold():
        async with engine.connect():
            await may_end.wait()

    async def page(request):
        async with engine.connect() as connection:
            return PlainTextResponse(str(await connection.scalar(sa.text("SELECT 1"))))

    app = Starlette(routes=[Route("/", page)])
    cron = PseudoCron(app, trigger="thread", **sqlite_address.settings)
    cron.testing = False
    tasks = [task(name=f"hold {number}")(hold) for number in range(12)]
    with TestClient(app) as client:
        jobs = [job for one in tasks for job in one.enqueue_many([{}] * 10)]
        most = ASYNC_JOBS_WITH["sqlalchemy.orm"] + cron.runtime.settings.threads  # with the spare threads
        wait_for(lambda: engine.pool.checkedout() == most)
        assert client.get("/").text == "1"
        client.portal.call(may_end.set)
        assert {job.wait(30).state for job in jobs} == {"done"}
        client.portal.call(engine.dispose)
