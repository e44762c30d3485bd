"""A runner that claims no more still runs the jobs that its own are waiting for."""

import pytest

from pseudocron import PseudoCron, task
from pseudocron.runner.runner import one_off


@pytest.mark.parametrize("how", ["past its budget", "inline, past its budget", "only one job"])
def test_the_awaited_job_runs_and_no_other(sqlite_address, how):
    cron, others = PseudoCron(**sqlite_address.settings), []

    @task
    def child():
        return 7

    @task(timeout=3, max_attempts=1)
    def parent():
        if "budget" in how:
            runner.options.stop_claiming()
        awaited = child.enqueue()
        others.append(child.enqueue())
        return awaited.wait().result

    job = parent.enqueue()
    only = [job.record.key] if how == "only one job" else None
    runner = one_off(cron.runtime.services, threads=0 if "inline" in how else 2, only=only)
    runner.drain()
    assert (job.refresh().error, job.result, others[0].refresh().state) == (None, 7, "waiting")
