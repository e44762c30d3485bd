"""What a step may return, and what a replay costs."""

import json
from dataclasses import dataclass

import pytest
from flask import Flask

from pseudocron import Job, PseudoCron, current_job, task
from tests.support.spying import watch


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


def test_the_dashboard_and_the_command_show_jobs_in_results_and_no_caught_failure(sqlite_address):
    app = Flask("shop")
    app.secret_key = "test"
    cron = PseudoCron(app, **sqlite_address.settings)
    app.register_blueprint(cron.dashboard(allow=lambda: True), url_prefix="/jobs")
    child = task(name="child")(lambda password: None)

    @task
    def parent():
        with pytest.raises(ZeroDivisionError):
            current_job().step("divide", divmod, 1, 0)
        current_job().step("queue", lambda: {"jobs": [child.enqueue("hunter2")]})

    job = parent.enqueue()
    cron.run_due()
    (queued,) = cron.find_jobs(name="child")
    page = app.test_client().get(f"/jobs/jobs/{job.id}")
    shown = [
        app.test_cli_runner().invoke(args=["cron", "task", "show", job.id, *more])
        for more in ([], ["--json"])
    ]
    assert (page.status_code, [one.exit_code for one in shown]) == (200, [0, 0])
    assert json.loads(shown[1].output)
    for text in page.text, shown[0].output, shown[1].output:
        assert queued.id in text and "hunter2" not in text


def test_a_wake_reads_as_often_after_many_steps_as_after_few(flow):
    async def program():
        for number in range(3):
            await flow.step("few", str, number)
        await flow.sleep()
        await flow.sleep()
        for number in range(300):
            await flow.step("many", str, number)
        await flow.sleep()
        await flow.sleep()
        await flow.sleep()

    job, traffic, reads = flow.run(program), watch(flow.cron), []
    for _ in range(4):
        traffic.clear()
        flow.resume(job, 60)
        reads.append(sum(call in ("get", "scan") for call in traffic.calls))
    assert (job.state, len(job.steps)) == ("waiting", 307)
    assert reads[3] <= reads[0] + 3  # a runner's own reads vary a little
