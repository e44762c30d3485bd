"""A write got through, although its reply did not."""

import threading

import pytest

from pseudocron import PseudoCron, StoreError, current_job, on, task
from pseudocron.attempt.claim import Claim
from pseudocron.jobs.outcomes import Outcome
from pseudocron.model import lanes
from pseudocron.model.errors import ConnectionLost
from pseudocron.model.job import read_job
from pseudocron.model.record import FOREVER, new_rev
from pseudocron.runner.completer import Completer
from pseudocron.site import signals
from tests.runner.parts import only_on, outcomes
from tests.support.waiting import wait_for

LANE = lanes.RUNNING + "token"


@pytest.mark.parametrize("ending", ["handed back", "failed"])
def test_its_repeat_leaves_alone_a_job_that_was_claimed_again_meanwhile(cron, monkeypatch, ending):
    on("my_execute_task_send")(print)
    job, runtime = cron.add_task_to_queue("send"), cron.runtime
    store, completer = runtime.store, Completer(runtime, LANE)

    def claim():
        [record] = store.claim([job.refresh().record.lane], FOREVER, 1, LANE, new_rev())
        completer.hold([held := Claim(record, read_job(record.body), "", None, read_at=0, clock_offset=0)])
        return held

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


def test_an_outcome_that_a_steps_write_took_along_is_recorded_once(sqlite_address, monkeypatch):
    cron = PseudoCron(**sqlite_address.settings)
    store, write, flush = cron.runtime.store, cron.runtime.store.write, Completer.flush
    attempts, pending, committed, stepped = [], threading.Event(), threading.Event(), threading.Event()

    @task(backoff=0)
    def flaky():
        attempts.append(current_job().attempt)
        if len(attempts) == 1:
            raise ValueError
        stepped.wait(10)

    @task
    def other():
        pending.wait(10)
        current_job().step("one", int)
        stepped.set()

    def let_the_step_come_first(completer):
        if not committed.is_set() and any(one.outcome for one in list(completer.held)):
            pending.set()
            committed.wait(10)
        return flush(completer)

    def time_out_after_the_commit(creates, *rest):
        reply = write(creates, *rest)
        if reply and not committed.is_set() and any(one.lane.startswith(lanes.ATTEMPTS) for one in creates):
            committed.set()
            wait_for(lambda: len(attempts) == 2, 10)
            raise StoreError("timed out")
        return reply

    job, _ = flaky.enqueue(), other.enqueue()
    monkeypatch.setattr(Completer, "flush", let_the_step_come_first)
    monkeypatch.setattr(store, "write", time_out_after_the_commit)
    cron.run_due()
    assert attempts == [1, 2]
    assert [attempt.outcome for attempt in job.refresh().history] == ["error", "done"]


@only_on("sqlite")
@pytest.mark.parametrize("verb", ["claim", "write"])
def test_a_lost_reply_neither_repeats_a_job_nor_hides_its_outcome(address, monkeypatch, verb):
    cron = PseudoCron(**address.settings)
    ran, finished, lost = [], [], []
    on("my_execute_task_note")(ran.append)
    real = getattr(cron.runtime.store, verb)

    def lose_the_reply(*args):
        reply = real(*args)
        if not lost and (verb == "claim" or any(one.lane.startswith(lanes.DONE) for one in args[1])):
            lost.append(reply)
            raise ConnectionLost("lost")
        return reply

    job = cron.add_task_to_queue("note", "x")
    monkeypatch.setattr(cron.runtime.store, verb, lose_the_reply)
    with signals.job_finished.connected_to(lambda _, job: finished.append(job)):
        assert cron.run_due() == 1
    assert (len(lost), ran, finished, outcomes(job)) == (1, ["x"], [job], ["done"])
