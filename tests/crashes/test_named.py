"""A runner that is told which jobs to run."""

from pseudocron import on
from pseudocron.runner.lease import Lease
from pseudocron.runner.runner import one_off


def test_it_runs_each_named_job_that_may_start_once_and_no_other(cron):
    site, ran = cron.runtime, []
    on("my_execute_task_note", concurrency=1)(ran.append)
    on("my_execute_task_fail", backoff=0)(lambda args: 1 / 0)
    _, second, third = cron.add_tasks_to_queue("note", [1, 2, 3])
    early, failing = cron.add_task_to_queue("note", 4, delay=60), cron.add_task_to_queue("fail")
    assert Lease(site, "call", 1, 30).acquire(site.services.poller.lock_keys(None))
    keys = [job.record.key for job in (early, third, second, failing)]
    assert one_off(site.services, only=keys).drain() == 3
    assert (ran, failing.refresh().attempts) == ([3, 2], 1)
