"""Run locks and leases between processes, also when the wall clock steps."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

from pseudocron import PseudoCron, task
from pseudocron.jobs.snapshot import Snapshot, read_lease
from pseudocron.runner.lease import Lease
from pseudocron.runner.upkeep import Upkeep
from tests.runner.parts import drain, holders, note, only_on, outcomes
from tests.support.background import draining
from tests.support.crew import forks, work
from tests.support.waiting import wait_for


def runners(queue):
    return {read_lease(record.body).pid for record in Snapshot(queue.runtime).leases[0]}


@only_on("redis")  # where a lease ends by time alone
def test_a_job_that_runs_for_three_leases_is_not_stolen(crew, queue):
    job = queue.add_task_to_queue("hold", "a")
    for _ in range(2):
        crew.start(work, lock_ttl=1.5)
    holders(crew, "a")
    time.sleep(4.5)
    (crew.folder / "a").touch()
    assert outcomes(job.wait(30)) == ["done"]
    assert len(holders(crew, "a")) == 1


def drain_and_freeze(cron):
    step = Upkeep.step

    def freeze(*args, **options):
        """Called between the runner's writes, so that it is not frozen with the store locked."""
        if Path("freeze").exists():
            Path("freeze").unlink()
            os.kill(os.getpid(), signal.SIGSTOP)
        return step(*args, **options)

    Upkeep.step = freeze
    cron.run_due()


def drain_once_free(cron):
    wait_for(cron.run_due)


def test_a_runner_frozen_past_its_lease_can_write_nothing(crew, queue):
    job = queue.add_task_to_queue("hold", "a")
    old = crew.start(drain_and_freeze, lock_ttl=1)
    holders(crew, "a")
    (crew.folder / "freeze").touch()
    wait_for(lambda: not (crew.folder / "freeze").exists())
    new = crew.start(drain_once_free)
    holders(crew, "a", 2)

    (crew.folder / f"a-{old.pid}").touch()
    os.kill(old.pid, signal.SIGCONT)
    old.join(30)
    assert old.exitcode == 0
    assert "this outcome is dropped" in crew.output
    assert job.refresh().state == "running"
    assert runners(queue) == {new.pid}

    (crew.folder / "a").touch()
    assert job.wait(30).result == new.pid
    assert outcomes(job) == ["lost", "done"]


def race(cron, barrier, rounds):
    site = cron.runtime
    cron.get_option("connect")
    for number in range(rounds):
        # The last winner's lease ended long ago. One that ended during a slow write would get time to renew.
        site.clock = lambda number=number: 1_800_000_000 + number * 3600
        barrier.wait(60)
        note(f"{number} {Lease(site, 'call', 1, 30).acquire(site.services.poller.lock_keys(None))}")
    barrier.wait(60)


def test_eight_processes_race_for_a_free_lock_and_then_expired_ones(crew):
    barrier = forks.Barrier(8)
    for process in [crew.start(race, barrier, 4) for _ in range(8)]:
        process.join(90)
    assert len(crew.notes()) == 32
    assert sorted(line for line in crew.notes() if "True" in line) == [f"{n} True" for n in range(4)]


def first_write(cron, barrier):
    barrier.wait(60)
    cron.add_task_to_queue("note", "x")


def test_eight_processes_open_a_new_store_at_once(crew, queue):
    barrier = forks.Barrier(8)
    for process in [crew.start(first_write, barrier) for _ in range(8)]:
        process.join(90)
        assert process.exitcode == 0
    assert len(queue.find_jobs(state="waiting")) == 8


@only_on("sqlite", "postgres")
def test_the_runners_setting_bounds_how_many_drain_at_once(crew, queue):
    crew.settings |= {"runners": 2, "threads": 1}
    jobs = queue.add_tasks_to_queue("hold", ["a"] * 3)
    two = {crew.start(drain).pid for _ in range(2)}
    assert set(holders(crew, "a", 2)) == two
    third = crew.start(drain)
    third.join(30)
    assert (third.exitcode, runners(queue)) == (0, two)
    (crew.folder / "a").touch()
    assert {job.wait(30).result for job in jobs} == two
    assert len(crew.notes()) == 3


@pytest.fixture
def step_clock(monkeypatch):
    """Moves this process's wall clock, as `date -s` would, and leaves its monotonic clock alone."""
    real = time.time_ns

    def step(seconds):
        monkeypatch.setattr(time, "time_ns", lambda: real() + seconds * 10**9)
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)

    return step


@only_on("sqlite", "files")  # a server has a clock of its own
@pytest.mark.parametrize("seconds", [35, 7200, -3600])
def test_a_running_job_is_not_taken_over(address, step_clock, seconds):
    owner, other = (PseudoCron(**address.settings) for _ in range(2))
    release, runs = threading.Event(), []

    @task
    def bill():
        runs.append(1)
        if len(runs) == 1:
            release.wait(30)

    other.run_due()
    job = owner.add_task_to_queue("bill")
    with draining(owner, release):
        wait_for(lambda: runs)
        step_clock(seconds)
        assert [other.run_due() for _ in range(2)] == [0, 0]
    assert (outcomes(job), len(runs)) == (["done"], 1)


@only_on("sqlite")
def test_a_process_that_starts_after_the_step_sees_that_the_runner_lives(crew, queue, step_clock):
    job = queue.add_task_to_queue("hold", "a")
    crew.start(drain)
    holders(crew, "a")
    step_clock(35)
    PseudoCron(**crew.settings).run_due()
    (crew.folder / "a").touch()
    assert outcomes(job.wait(30)) == ["done"]


@only_on("sqlite")
def test_a_dead_runners_job_runs_at_once_after_a_step_back(crew, queue, step_clock):
    job = queue.add_task_to_queue("hold", "a")
    process = crew.start(drain)
    holders(crew, "a")
    process.kill()
    process.join()
    step_clock(-3600)
    cron = PseudoCron(**crew.settings)
    cron.add_action("my_execute_task_hold", lambda _: None)
    cron.run_due()
    assert outcomes(job) == ["lost", "done"]
