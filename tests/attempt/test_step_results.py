"""What a step may return, and what a replay costs."""

from contextlib import suppress
from dataclasses import dataclass

import pytest
from flask import Flask

from pseudocron import Job, PseudoCron, current_job, task
from tests.dashboard.visitor import Visitor


@dataclass
class Receipt:
    number: int


@dataclass
class NewReceipt:
    number: int
    currency: str


def test_a_result_that_no_longer_fits_its_annotation_fails_the_job_at_once(flow):
    def charge() -> Receipt:
        return Receipt(7)

    def charge_after_a_deploy() -> NewReceipt:
        raise AssertionError

    versions, seen = [charge, charge, charge_after_a_deploy], []

    async def program():
        seen.append(await flow.step("charge", versions.pop(0)))
        await flow.sleep()
        await flow.sleep()

    job = flow.resume(flow.resume(flow.run(program), 60), 60)
    assert (job.state, job.attempts, seen) == ("failed", 1, [Receipt(7)] * 2)
    assert "'charge' does not fit its function's return annotation" in job.error


def test_changing_a_result_does_not_change_the_next_replay(flow):
    async def program():
        (found := await flow.step("list", list)).append(current_job().attempt)
        assert current_job().attempt == 2
        return found

    assert flow.run(program).result == [2]


@pytest.mark.parametrize("shape", ["alone", "many", "in a dict", "annotated", "annotated list"])
def test_a_step_that_queues_jobs_does_so_once(flow, shape):
    @task(name="child")
    def child(number):
        return number * 2

    def annotated() -> Job:
        return child.enqueue(21)

    def annotated_list() -> list[Job[int]]:
        return [child.enqueue(21)]

    async def program():
        if shape == "alone":
            queued = await flow.step("queue", child.enqueue, 21)
        elif shape == "many":
            (queued,) = await flow.step("queue", child.enqueue_many, [{"number": 21}])
        elif shape == "in a dict":
            queued = (await flow.step("queue", lambda: {"jobs": (child.enqueue(21),)}))["jobs"][0]
        elif shape == "annotated":
            queued = await flow.step("queue", annotated)
        else:
            (queued,) = await flow.step("queue", annotated_list)
        await flow.step("note", repr, queued)
        await flow.sleep()
        return [queued.args, queued.refresh().result]

    job = flow.resume(flow.run(program), 60)
    (queued,) = flow.cron.find_jobs(name="child")
    assert job.result == [{"number": 21}, 42]
    assert queued.id in repr(job.steps[0])


def test_a_job_in_a_result_outlasts_its_deletion(sync_flow):
    child = task(name="child")(lambda: None)

    async def program():
        queued = await sync_flow.step("queue", child.enqueue)
        await sync_flow.sleep()
        return queued.id

    job = sync_flow.run(program)
    (queued,) = sync_flow.cron.find_jobs(name="child")
    queued.delete()
    assert (sync_flow.resume(job, 60).result, sync_flow.cron.find_jobs(name="child")) == (queued.id, [])


def test_the_dashboard_and_the_command_show_jobs_in_results(sqlite_address):
    app = Flask("shop")
    app.secret_key = "test"
    cron = PseudoCron(app, trigger="off", **sqlite_address.settings)
    child = task(name="child")(lambda password: None)

    @task
    def parent():
        with pytest.raises(ZeroDivisionError):
            current_job().step("divide", divmod, 1, 0)
        current_job().step("queue", lambda: {"jobs": [child.enqueue("hunter2")]})

    job = parent.enqueue()
    cron.run_due()
    (queued,) = cron.find_jobs(name="child")
    page = Visitor(app).sign_in(cron).open(f"job?id={job.id}")
    shown = app.test_cli_runner().invoke(args=["cron", "task", "show", job.id])
    assert (page.status, shown.exit_code) == (200, 0)
    for text in page.html, shown.output:
        assert queued.id in text and "hunter2" not in text


def test_a_wake_reads_all_its_steps_in_two_store_calls(flow, monkeypatch):
    async def program():
        for number in range(100):
            with suppress(ZeroDivisionError):
                await flow.step("divide", divmod, 1, number % 10)
            await flow.sleep(span=0)
        await flow.sleep()
        await flow.sleep()

    def counted(read):
        def counting(*args, **options):
            found = read(*args, **options)
            records = found.values() if isinstance(found, dict) else found
            reads.append(any(record.key.startswith("step:") for record in records))
            return found

        return counting

    job, store, reads = flow.run(program), flow.cron.runtime.store, []
    for name in "get", "scan":
        monkeypatch.setattr(store, name, counted(getattr(store, name)))
    flow.resume(job, 60)
    assert (sum(reads), len(reads) < 40) == (2, True)
    assert (job.state, len(job.steps)) == ("waiting", 191)
