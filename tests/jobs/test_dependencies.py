"""A job runs after its parents."""

import random

import pytest

from pseudocron import Fail, JobNotFound, WrongState, current_job, find_jobs, run_due, task
from pseudocron.jobs.pruning import prune


@pytest.fixture
def work():
    @task
    def work(label=None):
        if label in work.broken:
            raise Fail("broken")
        work.order.append(label)

    work.order, work.broken = [], set()
    return work


def test_every_job_of_a_random_graph_runs_once_after_its_parents(local_cron, work):
    rng, jobs, parents = random.Random(3), [], []
    for n in range(60):
        parents.append(rng.sample(range(n), min(n, rng.randint(0, 4))))
        jobs.append(work.using(after=[jobs[p] for p in parents[n]], priority=-n).enqueue(n))
    assert run_due() == 60
    assert all(work.order.index(p) < work.order.index(n) for n in range(60) for p in parents[n])


def test_a_dependant_keeps_its_own_delay(local_cron, clock, work):
    work.using(after=work.enqueue("parent").id, delay=60).enqueue("child")
    assert run_due() == 1
    clock.advance(60)
    assert (run_due(), work.order) == (1, ["parent", "child"])


@pytest.mark.parametrize("state", ["failed", "cancelled"])
def test_dependants_show_why_they_wait_and_run_after_a_retry(local_cron, work, state):
    work.broken.add("bad")
    good, bad = work.enqueue("good"), work.enqueue("bad")
    child = work.using(after=[good, bad]).enqueue("child")
    if state == "cancelled":
        bad.cancel()
    run_due()
    assert sum(prune(local_cron.runtime, keep=0)) == 0
    assert (child.refresh().state, [(job.id, job.state) for job in child.blocked_by]) == (
        "waiting",
        [(bad.id, state)],
    )
    with pytest.raises(WrongState, match="waits for other jobs"):
        child.run_now()

    work.broken.clear()
    bad.retry()
    assert (run_due(), work.order) == (2, ["good", "bad", "child"])


def test_a_parent_that_is_done_holds_nobody(local_cron, work):
    parent = work.enqueue()
    run_due()
    work.using(after=parent).enqueue()
    assert run_due() == 1


def test_a_job_may_add_its_own_dependant_while_it_runs(cron, work):
    task(name="parent")(lambda: work.using(after=current_job()).enqueue("child").id).enqueue()
    assert (run_due(), work.order) == (2, ["child"])


def test_deleting_a_parent_cancels_its_dependants_visibly(local_cron, work):
    parent = work.enqueue("parent")
    child = work.using(after=parent).enqueue("child")
    parent.delete()
    assert (run_due(), child.refresh().state) == (0, "cancelled")
    assert parent.id in child.error
    child.retry()
    assert (run_due(), work.order) == (1, ["child"])


def test_a_cancelled_dependant_stays_cancelled_and_a_retried_one_still_waits(local_cron, clock, work):
    parent = work.using(delay=5).enqueue("parent")
    gone, back = (work.using(after=parent).enqueue(label).cancel() for label in ("gone", "back"))
    back.retry()
    assert run_due() == 0
    clock.advance(5)
    assert (run_due(), work.order, gone.refresh().state) == (2, ["parent", "back"], "cancelled")


def test_wide_fan_out_and_fan_in(cron, work):
    middle = work.using(after=work.enqueue("first")).enqueue_many([{}] * 700)
    work.using(after=middle).enqueue("last")
    assert (run_due(), work.order[0], work.order[-1]) == (702, "first", "last")


def test_an_unknown_parent_is_refused(local_cron, work):
    parent = work.enqueue()
    with pytest.raises(JobNotFound, match="nobody"):
        work.using(after=[parent, "nobody"]).enqueue()
    assert find_jobs() == [parent]


def test_a_retried_dependant_survives_the_first_run_on_a_store(cron):
    link = task(name="link")(lambda: None)
    head = link.enqueue()
    middle = link.using(after=head).enqueue()
    tail = link.using(after=middle).enqueue()
    head.delete()
    tail.retry()
    run_due()
    assert tail.refresh().state == "waiting"
    middle.retry()
    run_due()
    assert tail.refresh().state == "done"


def test_an_enqueue_after_a_job_that_can_never_run_cancels_only_itself(local_cron, work):
    head = work.using(delay=60).enqueue()
    middle = work.using(after=head).enqueue()
    last = work.using(after=middle).enqueue()
    run_due()
    head.delete()
    last.retry()
    new = work.using(after=middle).enqueue()
    follower = work.using(after=new).enqueue()
    callback = work.using(after=middle, run_if="ended").enqueue()
    run_due()
    states = [job.refresh().state for job in (last, new, follower, callback)]
    assert states == ["waiting", "cancelled", "cancelled", "done"]
    middle.retry()
    run_due()
    assert last.refresh().state == "done"
