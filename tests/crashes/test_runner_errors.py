"""An error in the runner itself takes no running job from it."""

import threading

import pytest

from pseudocron import PseudoCron, task
from pseudocron.runner.runner import Worker
from tests.support.waiting import wait_for


@pytest.mark.parametrize("refused_thread", ["pseudocron-job", "pseudocron-loop"])
def test_a_thread_that_cannot_start_repeats_and_strands_no_job(sqlite_address, monkeypatch, refused_thread):
    cron = PseudoCron(async_jobs=5, **sqlite_address.settings)
    runs, refused, release, start = [], [], threading.Event(), threading.Thread.start

    @task
    def export():
        runs.append("export")
        release.wait(30)

    @task
    def mail():
        pass

    @task
    async def fetch():
        pass

    def start_unless_at_the_limit(thread):
        if runs and not refused and thread.name == refused_thread:
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_at_the_limit)
    worker, long = Worker(cron.runtime.services), export.enqueue()
    serving = threading.Thread(target=worker.serve, daemon=True)
    serving.start()
    try:
        wait_for(lambda: runs)
        for job in mail.enqueue(), fetch.enqueue():
            assert job.wait(10).state == "done"
    finally:
        release.set()
        worker.stop(5)
        serving.join(10)
    assert (len(refused), runs) == (1, ["export"])
    assert [attempt.outcome for attempt in long.refresh().history] == ["done"]
