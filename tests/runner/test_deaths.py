"""A process is killed while it holds jobs."""

import pytest

from pseudocron.model import lanes
from tests.runner.parts import drain, holders, only_on, outcomes
from tests.support.crew import work


@pytest.fixture
def crew(crew, address):
    # On SQLite a death is seen at once, so a test that waited for this lease would time out.
    crew.settings["lock_ttl"] = 600 if address.kind == "sqlite" else 1
    return crew


def kill_mid_job(crew, name):
    first = crew.start(work)
    holders(crew, name)
    first.kill()
    first.join()
    return first


def test_a_killed_job_runs_again_uncharged(crew, queue):
    job = queue.add_task_to_queue("hold", "a")
    kill_mid_job(crew, "a")
    (crew.folder / "a").touch()
    second = crew.start(work)
    assert job.wait(30).result == second.pid
    assert (outcomes(job), job.attempts) == (["lost", "done"], 1)


@only_on("sqlite")
def test_a_job_that_kills_its_process_fails_alone(crew, queue):
    good = queue.add_tasks_to_queue("note", range(20))
    bad = queue.add_task_to_queue("die")
    good += queue.add_tasks_to_queue("note", range(20, 39))
    waits = []
    for _ in range(30):
        crew.start(drain).join()
        if bad.refresh().state == "failed":
            break
        if bad.state == "waiting":
            waits.append((bad.run_at - bad.history[-1].ended_at).total_seconds())
            assert {job.refresh().state for job in good} == {"done"}
            bad.run_now()
    assert (bad.state, bad.attempts, outcomes(bad)) == ("failed", 5, ["lost"] * 6)
    assert waits == pytest.approx([10, 20, 40, 80], rel=0.16)
    assert {(job.refresh().state, job.attempts) for job in good} == {("done", 1)}
    assert set(crew.notes()) == {str(number) for number in range(39)}


@only_on("sqlite")
def test_suspects_run_one_at_a_time_beside_other_work(crew, queue):
    first, second = queue.add_tasks_to_queue("hold", ["a", "b"])
    victim = crew.start(work)
    holders(crew, "a"), holders(crew, "b")
    victim.kill()
    crew.start(work)
    holders(crew, "a", 2)
    assert queue.add_task_to_queue("note", "other").wait(30).state == "done"
    assert (first.refresh().state, second.refresh().state) == ("running", "waiting")
    (crew.folder / "a").touch()
    assert len(holders(crew, "b", 2)) == 2


@only_on("sqlite")
def test_a_killed_at_most_once_job_waits_for_a_person(crew, queue):
    job = queue.add_task_to_queue("hold_once", "a")
    kill_mid_job(crew, "a")
    (crew.folder / "a").touch()
    crew.start(work)
    assert job.wait(30).state == "review"
    assert "at most once" in job.error
    assert len(holders(crew, "a")) == 1
    assert job.approve().wait(30).state == "done"


@only_on("sqlite")
def test_a_kill_among_short_at_most_once_jobs_sends_few_to_review(crew, queue):
    queue.add_tasks_to_queue("note", ["ordinary"] * 200)  # so that batches have grown
    once = queue.add_tasks_to_queue("note", list(range(60)), max_attempts=1)
    queue.add_task_to_queue("die", max_attempts=1)
    for _ in range(2):
        crew.start(drain).join()
    states = [job.refresh().state for job in once]
    assert set(states) <= {"done", "review"}
    assert states.count("review") < 2 * queue.runtime.settings.threads


@only_on("sqlite")
def test_a_death_frees_a_concurrency_slot(crew, queue):
    first, second = queue.add_tasks_to_queue("hold_alone", ["a", "b"])
    kill_mid_job(crew, "a")
    assert second.refresh().state == "waiting"
    (crew.folder / "a").touch()
    (crew.folder / "b").touch()
    crew.start(work)
    assert (first.wait(30).state, second.wait(30).state) == ("done", "done")
    assert queue.runtime.store.lanes(lanes.CLOSED_LIMITS) == {}


@only_on("sqlite")
def test_a_job_killed_after_two_steps_does_only_the_third(crew, queue):
    job = queue.add_task_to_queue("three_steps")
    first = crew.start(work)
    first.join(30)
    second = crew.start(work)
    assert job.wait(30).result == [first.pid, first.pid, second.pid]
    assert crew.notes() == ["one", "two", "three"]
