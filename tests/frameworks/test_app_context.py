"""Jobs, and the app's functions that a runner calls, have an app context."""

import asyncio
import contextvars

import pytest
from flask import Flask, current_app, g, render_template_string

import pseudocron
from pseudocron import (
    Fail,
    NeedsReview,
    PseudoCron,
    Retry,
    task,
)
from pseudocron.testing import Harness


@pytest.fixture
def app():
    app = Flask(__name__)
    app.testing = True
    app.add_url_rule("/orders/<int:n>", "order")
    return app


def test_each_job_has_a_fresh_app_context_that_is_torn_down(app):
    cron, torn_down, variable = PseudoCron(app, threads=1), [], contextvars.ContextVar("variable")
    app.teardown_appcontext(torn_down.append)

    @task(max_attempts=1)
    def look(n):
        leftovers = [g.get("n"), variable.get(None)]
        g.n = variable.set(n)
        assert n != 2
        return [current_app.name, *leftovers]

    jobs = look.enqueue_many({"n": n} for n in range(3))
    cron.run_due()
    assert [job.refresh().result for job in jobs] == [[app.name, None, None]] * 2 + [None]
    assert [type(error) for error in torn_down[:3]] == [type(None), type(None), AssertionError]


def test_base_url_makes_url_for_work_in_templates(app):
    cron = PseudoCron(app, base_url="https://shop.example/en")
    link = task(name="link")(lambda: render_template_string("{{ url_for('order', n=7, _external=True) }}"))
    job = link.enqueue()
    cron.run_due()
    assert job.refresh().result == "https://shop.example/en/orders/7"


@pytest.fixture
def site(sqlite_address, clock):
    return PseudoCron(Flask("shop"), clock=clock, trigger="off", **sqlite_address.settings)


@pytest.mark.parametrize("how", ["threads", "inline"])
@pytest.mark.parametrize("name", ["job_started", "job_finished", "job_failed", "job_needs_review"])
def test_an_async_receiver_is_awaited_in_the_app_context(site, name, how):
    heard = []

    async def receiver(_sender, job, **_):
        await asyncio.sleep(0)
        heard.append((job.id, current_app.name))

    @task
    def work():
        if error := {"job_failed": Fail, "job_needs_review": NeedsReview}.get(name):
            raise error("no")

    job = work.enqueue()
    with getattr(pseudocron, name).connected_to(receiver):
        site.run_due() if how == "threads" else Harness(site).drain()
    assert heard == [(job.id, "shop")]


def setting(_):
    return current_app.config["SETTING"]


async def async_setting(_):
    await asyncio.sleep(0)
    return current_app.config["SETTING"]


@pytest.mark.parametrize("function", [setting, async_setting])
@pytest.mark.parametrize("error", [OSError, Retry])
def test_backoff_has_the_app_context(site, clock, function, error):
    site.runtime.app.config["SETTING"] = 777

    @task(backoff=function)
    def work():
        raise error

    job = work.enqueue()
    site.run_due()
    assert job.refresh().run_at.timestamp() == clock() + 777


@pytest.mark.parametrize("function", [setting, async_setting])
def test_concurrency_key_has_the_app_context(site, function):
    site.runtime.app.config["SETTING"] = "tenant"

    @task(concurrency_key=function)
    def work(n): ...

    jobs = [work.enqueue(0), *work.enqueue_many([{"n": 1}, {"n": 2}])]
    site.run_due()
    assert [job.refresh().state for job in jobs] == ["done"] * 3


def test_a_bulk_enqueue_in_async_code_works_with_an_async_concurrency_key(site):
    site.runtime.app.config["SETTING"] = "tenant"

    @task(concurrency_key=async_setting)
    def part(n): ...

    @task
    async def fan_out():
        part.enqueue_many([{"n": 1}, {"n": 2}])

    fan_out.enqueue()
    assert site.run_due() == 3
    assert len(site.find_jobs(state="done")) == 3
