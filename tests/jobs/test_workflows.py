"""Workflows that pass to another process or another store."""

import os
import signal
from pathlib import Path

from pseudocron import Fail, Limit, PseudoCron, add_action, add_task_to_queue, current_job, task
from pseudocron.admin.copying import Copy
from pseudocron.testing import Harness
from tests.support.crew import Crew, note
from tests.support.waiting import wait_for


def die_once(name):
    if not Path(name).exists():
        Path(name).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def order(_):
    job = current_job()
    job.step("reserve", note, "reserved")
    job.sleep("cool off", 600)
    paid = job.wait_for("paid")
    if not Path("order").exists():
        job.log.warning("before the crash")
        wait_for(lambda: job.progress(1) or job.site.owner.get_job(job.id).logs)
    die_once("order")
    raise Fail(f"paid {paid}, then {job.wait_for('paid')}")


def undo(_):
    die_once("undo")
    return [[parent.error for parent in current_job().parents], current_job().meta]


def reindex(text):
    if text == "old":
        add_task_to_queue("reindex", "new", unique=1, debounce=0)
        die_once("reindex")
    note(text)


def prepare():
    for handler in order, undo, reindex:
        add_action(f"my_execute_task_{handler.__name__}", handler, isolate=False)


def drain_at(cron, hours):
    now = cron.runtime.now() / 1e6 + hours * 3600
    cron.runtime.clock = lambda: now
    cron.run_due()


def test_workflows_survive_kills(address, tmp_path):
    with Crew(tmp_path, prepare, **address.settings) as crew:
        queue = PseudoCron(produce_only=True, **address.settings)
        job = queue.add_task_to_queue("order")
        callback = queue.add_task_to_queue("undo", after=job, run_if="failed", meta={"tenant": 7})
        queue.add_task_to_queue("reindex", "old", unique=1, debounce=5400)
        job.send("paid", 1).send("paid", 2)
        for hours in range(9):
            crew.start(drain_at, hours).join(30)
            if callback.refresh().state == "done" and not queue.find_jobs(state="waiting"):
                break
        assert callback.result == [["paid 1, then 2"], {"tenant": 7}], crew.output
        assert crew.notes() == ["reserved", "new"]
        assert [line.message for line in job.refresh().logs] == ["before the crash"]


def test_an_isolated_job_sleeps_waits_and_logs(project, sqlite_address):
    project.write(
        "shop.py",
        """
        import os
        from flask import Flask
        from pseudocron import PseudoCron, around_job, current_job, task

        app = Flask("shop")
        cron = PseudoCron(app)

        @around_job
        def tenant(job):
            job.log.warning("tenant %s", job.meta["tenant"])
            yield

        @task(isolate=True)
        def render(text):
            current_job().sleep("nap", 0.05)
            return [text, current_job().wait_for("go"), os.getpid()]
        """,
    )
    project.python(
        """
        from shop import *
        for text in "old", "new":
            job = render.using(unique=1, debounce=0, meta={"tenant": 7}).enqueue(text)
        while (job.refresh().waiting_for or [""])[0] != "message":
            cron.run_due()
        job.send("go", 1)
        cron.run_due()
        *found, pid = job.wait(30).result
        assert found == ["new", 1] and pid != os.getpid()
        assert [line.message for line in job.logs] == ["tenant 7"] * 3, job.logs
        """,
        {**sqlite_address.environ, "PSEUDOCRON_APP": "shop:app"},
    )


def test_a_copied_store_goes_on_where_it_was(cron, jobs, declare, clock, tmp_path):
    seen = []

    @declare(rate=(1, 60), rate_key="text")
    def echo(text):
        seen.append(text)
        if text == "bad":
            raise Fail
        return text

    @declare()
    def waiter():
        current_job().log.warning("waiting")
        return [current_job().wait_for("b"), current_job().wait_for("a")]

    @declare()
    def gather():
        return [parent.result for parent in current_job().parents]

    parts = [echo.enqueue("y" * 300), echo.enqueue("bad"), waiter.enqueue().send("a", 1)]
    report = gather.using(after=parts, run_if="ended").enqueue()
    echo.enqueue_many([{"text": "limited"}] * 2)
    for text in "old", "x" * 300:
        echo.using(unique=1, debounce=30).enqueue(text)
    echo.schedule(3600, key=1, kwargs={"text": "tick"})
    jobs.drain()
    target = PseudoCron(store=f"sqlite:///{tmp_path}/target/jobs.db", clock=clock)
    copy = Copy(cron.runtime, target.runtime)
    copy.prepare()
    list(copy.run())
    seen.clear()
    waiting = target.get_job(parts[2].id).send("b", 2)
    Harness(target).advance(3600)
    assert sorted(seen) == ["limited", "tick", "x" * 300]
    assert target.get_job(report.id).result == ["y" * 300, None, [2, 1]]
    assert len(waiting.refresh().logs) == 2


def test_a_copied_store_keeps_children_turns_limits_and_tags(jobs, cron, clock, tmp_path):
    part = task(name="part", fair_key="n", limits=[Limit("partner", rate=(2, 60))])(lambda n: n)
    parent = task(name="parent")(lambda: current_job().map("parts", part, [{"n": n} for n in range(5)]))
    job = parent.using(tags=["user:7"]).enqueue()
    jobs.drain()
    target = PseudoCron(store=f"sqlite:///{tmp_path}/target/jobs.db", clock=clock)
    copy = Copy(cron.runtime, target.runtime)
    copy.prepare()
    list(copy.run())
    assert [Harness(target).advance(span) for span in (0, 60)] == [2, 2]  # limits count afresh
    assert target.get_job(job.id).result == list(range(5))
    assert len(target.find_jobs(tag="user:7")) == 6
