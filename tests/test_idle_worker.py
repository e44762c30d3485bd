"""An idle worker leaves a store that can push alone, and is as quick to start and to be missed."""

import signal

import pytest

from pseudocron import PseudoCron
from pseudocron.jobs.snapshot import Snapshot, read_lease
from pseudocron.model.record import SECOND
from tests.support.stores import throwaway
from tests.support.waiting import wait_for

WEB = """
import os
from pseudocron import PseudoCron, notifier, on
from pseudocron.runner import dispatcher

notifier.AWAKE_SECONDS, dispatcher.IDLE_POLL = 0.2, 0.05
cron = PseudoCron(lock_ttl=1)
on("my_execute_task_note")(note)
on("my_execute_task_die")(lambda _: os.kill(os.getpid(), 9))
"""


def start_worker(project, address):
    project.write("web.py", WEB)
    return project.start("python", "-m", "pseudocron", "--app", "web", "worker", environ=address.environ)


def lease_seconds(cron):
    return [read_lease(record.body).ttl / SECOND for record in Snapshot(cron.runtime).leases[0]]


@pytest.mark.parametrize("kind", ["postgres", "redis"])
def test_a_resting_worker_starts_jobs_and_does_so_on_a_short_lease(kind, tmp_path, project):
    with throwaway(kind, tmp_path) as address:
        worker, cron = start_worker(project, address), PseudoCron(produce_only=True, **address.settings)
        wait_for(lambda: lease_seconds(cron) == [180])
        cron.add_task_to_queue("note", "heard")
        wait_for(project.notes)
        cron.add_task_to_queue("die", delay=1)  # falls due while it rests again
        assert worker.wait(30) == -signal.SIGKILL
        wait_for(lambda: lease_seconds(cron) == [])
        cron.close()


def test_an_idle_worker_leaves_sqlites_file_whole(sqlite_address, project, tmp_path):
    cron = PseudoCron(produce_only=True, **sqlite_address.settings)
    cron.add_task_to_queue("note", "find-me", delay=3600)
    start_worker(project, sqlite_address)
    wait_for(lambda: project.start("grep", "-q", "find-me", tmp_path / "store/jobs.db").wait() == 0)
