"""Async jobs under gevent, where every job and request shares one OS thread."""

import pytest

from pseudocron import PseudoCron
from tests.support.waiting import wait_for

WEB = """
    import asyncio
    from flask import Flask, current_app
    from sqlalchemy.util import greenlet_spawn
    from pseudocron import PseudoCron, add_filter, apply_filters, current_job, task

    app = Flask(__name__)
    cron = PseudoCron(app, threads=4)
    started, visits = set(), []

    async def double(n):
        await asyncio.sleep(0.01)
        return 2 * n

    add_filter("double", double)

    @task
    def child(): ...

    @task(max_attempts=1)
    async def fetch(n):
        job, loop, me = current_job(), asyncio.get_running_loop(), asyncio.current_task()
        started.add(n)
        while len(started) < 4 or not visits:  # all four at once, and a page in between
            await asyncio.sleep(0.01)
        job.progress(1, 2)
        child.enqueue()
        await asyncio.to_thread(job.progress, 2, 2)
        assert await greenlet_spawn(asyncio.get_running_loop) is loop
        found = [await job.step("double", double, n), apply_filters("double", n)]
        assert (asyncio.get_running_loop(), asyncio.current_task()) == (loop, me)
        return [*found, await asyncio.to_thread(lambda: current_app.name)]

    @app.get("/")
    async def home():
        running = len(started)
        await asyncio.sleep(0.05)
        if running == 4:
            visits.append(True)
        return str(running)
"""


def check(address, project, *options):
    project.environ.update(address.environ)
    project.write("web.py", WEB)
    jobs = PseudoCron(produce_only=True, **address.settings).add_tasks_to_queue(
        "fetch", [{"n": n} for n in range(4)]
    )
    server = project.gunicorn("-k", "gevent", *options)

    def all_four_run():
        status, text = server.request()
        assert status == 200, server.output
        return text == "4"

    wait_for(all_four_run)
    assert [(job.wait(30).error, job.result) for job in jobs] == [
        (None, [2 * n, 2 * n, "web"]) for n in range(4)
    ]
    assert server.request()[0] == 200


def test_async_jobs_overlap_each_other_and_an_async_view(address, project):
    check(address, project)


def test_the_same_when_the_app_is_loaded_before_gevent_patches(sqlite_address, project):
    check(sqlite_address, project, "--preload")


@pytest.mark.parametrize("call", ["cron.run_due()", "Harness().drain()"])
def test_a_loop_that_the_site_keeps_running_is_left_alone(project, call):
    output = project.python(f"""
        from gevent import monkey; monkey.patch_all()
        import asyncio, gevent, greenlet
        from pseudocron import PseudoCron, task
        from pseudocron.testing import Harness

        cron, loop = PseudoCron(store="sqlite:///jobs.db"), asyncio.new_event_loop()
        gevent.spawn(loop.run_forever)
        gevent.sleep(0)

        async def on_the_sites_loop():
            await asyncio.sleep(0.01)
            return asyncio.get_running_loop() is loop

        @task
        async def ask():
            theirs = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(on_the_sites_loop(), loop))
            return [theirs, asyncio.get_running_loop() is loop]

        job = ask.enqueue()
        {call}
        print("RESULT", job.refresh().result, asyncio.get_running_loop() is loop, greenlet.gettrace())
    """)
    assert "RESULT [True, False] True None" in output


def test_a_page_may_use_djangos_orm_while_a_job_waits_in_the_middle_of_a_task(project):
    output = project.python("""
        from gevent import monkey; monkey.patch_all()
        import asyncio, gevent, gevent.event
        from django.utils.asyncio import async_unsafe
        from pseudocron import PseudoCron, task

        cron = PseudoCron(store="sqlite:///jobs.db")
        waiting, served = gevent.event.Event(), gevent.event.Event()

        @task
        async def wait():
            me = asyncio.current_task()
            waiting.set()
            served.wait(30)
            return asyncio.current_task() is me

        job, run = wait.enqueue(), gevent.spawn(cron.run_due)
        assert waiting.wait(30)
        page = async_unsafe(lambda: "queried")(), asyncio.run(asyncio.sleep(0, "awaited"))
        served.set()
        run.join()
        print("RESULT", *page, job.refresh().result)
    """)
    assert "RESULT queried awaited True" in output
