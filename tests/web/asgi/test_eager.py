"""`test_eager` under ASGI."""

import asyncio

from fastapi import FastAPI
from fastapi.testclient import TestClient

from pseudocron import PseudoCron, task


def test_an_async_job_runs_on_the_apps_loop():
    api = FastAPI()
    PseudoCron(api, test_eager=True)

    @task
    async def which_loop():
        return id(asyncio.get_running_loop())

    @api.get("/async")
    async def from_the_loop():
        return [(await which_loop.aenqueue()).result, await which_loop()]

    @api.get("/sync")
    def from_a_thread():
        return which_loop.enqueue().result

    with TestClient(api) as client:
        assert client.get("/async").json() == [client.get("/sync").json()] * 2
