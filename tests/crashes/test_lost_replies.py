"""A write that got through, though its reply did not."""

import pytest

from pseudocron import StoreError, on
from pseudocron.attempt.claim import Execution
from pseudocron.jobs.outcomes import Outcome
from pseudocron.model import lanes
from pseudocron.model.record import FOREVER, new_rev
from pseudocron.runner.completer import Completer

LANE = lanes.RUNNING + "token"


@pytest.mark.parametrize("ending", ["handed back", "failed"])
def test_its_repeat_leaves_alone_a_job_that_was_claimed_again_meanwhile(cron, monkeypatch, ending):
    on("my_execute_task_send")(print)
    job, runtime = cron.add_task_to_queue("send"), cron.runtime
    store, completer = runtime.store, Completer(runtime, LANE)

    def claim():
        [record] = store.claim([job.refresh().record.lane], FOREVER, 1, LANE, new_rev())
        completer.hold([execution := Execution(runtime, None, record, 0)])
        return execution

    def write_and_lose_the_reply(*args, write=store.write, **kwargs):
        write(*args, **kwargs)
        raise StoreError("The connection was cut")

    first = claim()
    if ending == "failed":
        first.outcome = Outcome("error", runtime.now(), runtime.now(), error="No route", wait=0)
    completer.add(first)
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(store, "write", write_and_lose_the_reply)
        completer.flush()

    second = claim()
    completer.flush()
    assert job.refresh().state == "running" and completer.held == {second}
    assert len(job.history) == (ending == "failed")
