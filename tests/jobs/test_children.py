"""`job.map`: children, their failures, and what becomes of them when their parent ends."""

import asyncio
import threading
from collections import Counter
from dataclasses import dataclass

import pytest

from pseudocron import (
    ChildFailed,
    Fail,
    NeedsReview,
    WrongState,
    add_filter,
    current_job,
    find_jobs,
    get_job,
    task,
)
from pseudocron.attempt import maps
from pseudocron.jobs.pruning import prune
from pseudocron.model.errors import StoreError
from tests.support.background import draining
from tests.support.spying import all_records, watch
from tests.support.waiting import wait_for


@dataclass
class Page:
    number: int
    text: str


def numbers(count):
    return [{"n": n} for n in range(count)]


def parent_of(child, **options):
    @task(name=options.pop("name", "parent"), **options)
    def parent(count):
        return current_job().map("parts", child, numbers(count))

    return parent


def states(jobs):
    return [job.state for job in jobs]


@pytest.fixture
def delayed():
    """A child that waits a minute, so that a test can act while its parent waits."""
    return task(name="part")(lambda n: n).using(delay=60)


def test_results_are_typed_and_in_order(jobs):
    @task
    def read(n: int) -> Page:
        if n % 2:
            current_job().sleep("slow", 10 - n)
        return Page(n, "é" * n * 2000)

    @task
    def book():
        pages = current_job().map("pages", read, numbers(6))
        assert all(type(page) is Page for page in pages)
        return [(page.number, len(page.text)) for page in pages]

    job = book.enqueue()
    jobs.drain(raise_errors=True)
    assert (job.refresh().waiting_for.kind, job.progress[:2]) == ("children", (3, 6))
    jobs.advance(10)
    assert job.refresh().result == [[n, n * 2000] for n in range(6)]
    assert (job.attempts, [child.args["n"] for child in job.children]) == (1, list(range(6)))
    assert {child.parent_id for child in job.children} == {job.id}


def test_an_async_parent_maps_an_async_task(local_jobs):
    @task
    async def double(n):
        return 2 * n

    @task
    async def parent():
        job = current_job()
        doubled = await job.amap("once", double, numbers(3))
        return await job.amap("twice", double, ({"n": n} for n in doubled))

    job = parent.enqueue()
    local_jobs.drain(raise_errors=True)
    assert (job.refresh().result, len(job.children)) == ([0, 4, 8], 6)
    assert asyncio.run(job.achildren()) == job.children


def test_a_child_may_have_a_map_of_its_own(local_jobs):
    leaf = task(name="leaf")(lambda n: n)
    middle = task(name="middle")(lambda n: current_job().map("leaves", leaf, numbers(n)))
    job = parent_of(middle).enqueue(3)
    local_jobs.drain(raise_errors=True)
    assert job.refresh().result == [[], [0], [0, 1]]


def test_a_map_of_nothing_goes_on_at_once(local_jobs, delayed):
    job = parent_of(delayed).enqueue(0)
    assert local_jobs.drain() == 1
    assert (job.refresh().result, job.children) == ([], [])


def test_a_loop_may_use_one_name_for_its_maps(local_jobs):
    part = task(name="part")(lambda n: n)

    @task
    def parent():
        return [current_job().map("parts", part, numbers(count)) for count in (1, 2, 2)]

    job = parent.enqueue()
    local_jobs.drain(raise_errors=True)
    assert (job.refresh().result, len(job.children)) == ([[0], [0, 1], [0, 1]], 5)


@pytest.mark.parametrize("is_stored", [False, True], ids=["refused", "its reply is lost"])
def test_a_failed_write_of_the_children_queues_each_once(jobs, cron, ran, is_stored):
    job = parent_of(task(name="part")(lambda n: ran.append(n))).enqueue(30)
    store, failures = cron.runtime.store, [StoreError("The connection was reset")]
    write = store.write

    def unreliable(*args):
        if failures and sum(len(part) for part in args[:3]) > 30:
            if is_stored:
                write(*args)
            raise failures.pop()
        return write(*args)

    store.write = unreliable
    jobs.drain()
    assert (failures, job.refresh().state, sorted(ran)) == ([], "done", list(range(30)))
    assert len(find_jobs(name="part")) == 30


def test_an_error_after_the_map_runs_no_child_again(local_jobs, ran):
    part = task(name="part")(lambda n: ran.append(n))

    @task(backoff=0)
    def parent():
        current_job().map("parts", part, numbers(3))
        assert current_job().attempt == 2

    job = parent.enqueue()
    local_jobs.drain()
    assert (job.refresh().state, ran) == ("done", [0, 1, 2])


def test_a_retry_of_the_parent_runs_only_the_children_that_failed(jobs):
    runs, broken = Counter(), {1, 3}

    @task
    def part(n):
        runs[n] += 1
        if n in broken:
            raise Fail("unreadable")
        if n == 4:
            current_job().sleep("slow", 60)
        return n

    job = parent_of(part, max_attempts=5).enqueue(5)
    jobs.drain()
    assert job.refresh().state == "waiting"
    jobs.advance(60)
    assert (job.refresh().state, job.attempts) == ("failed", 1)
    assert "2 of 5 children" in job.error and job.children[1].id in job.error and "unreadable" in job.error

    broken.remove(1)
    job.retry()
    jobs.drain()
    assert (job.refresh().state, "1 of 5 children" in job.error) == ("failed", True)
    broken.clear()
    job.retry()
    jobs.drain()
    assert job.refresh().result == list(range(5))
    assert runs == {0: 1, 1: 2, 2: 1, 3: 3, 4: 2}


def test_a_caught_failure_is_raised_again_on_a_replay(local_jobs):
    broken = {1}

    @task
    def part(n):
        if n in broken:
            raise Fail("unreadable")

    @task
    def parent():
        try:
            current_job().map("parts", part, numbers(3))
        except ChildFailed as error:
            current_job().sleep("later", 60)
            return [child.args["n"] for child in error.jobs]

    job = parent.enqueue()
    local_jobs.drain()
    broken.clear()
    job.refresh().children[1].retry()
    local_jobs.advance(60)
    assert job.refresh().result == [1]


def test_a_parent_waits_for_a_child_in_review_and_for_one_that_is_retried(local_jobs):
    broken = {0}

    @task
    def part(n):
        if n in broken:
            raise Fail("unreadable")
        if n == 1 and not current_job().approval:
            raise NeedsReview("look at this")
        return n

    job = parent_of(part).enqueue(2)
    local_jobs.drain()
    first, second = job.refresh().children
    assert job.progress[:2] == (1, 2)
    broken.clear()
    first.retry()
    assert job.refresh().progress[:2] == (0, 2)
    second.approve()
    local_jobs.drain()
    assert job.refresh().result == [0, 1]


def test_a_cancelled_child_fails_the_map(local_jobs, delayed):
    job = parent_of(delayed).enqueue(2)
    local_jobs.drain()
    job.refresh().children[0].cancel()
    local_jobs.advance(60)
    assert (job.refresh().state, "is cancelled" in job.error) == ("failed", True)


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_the_end_of_a_parent_cancels_its_children_at_any_depth(jobs, delayed, action):
    middle = task(name="middle")(lambda n: current_job().map("leaves", delayed, numbers(3)))
    job = parent_of(middle).enqueue(2)
    jobs.drain()
    getattr(job, action)()
    family = find_jobs(name="middle") + find_jobs(name="part")
    assert states(family) == ["cancelled"] * 8
    assert job.id in family[0].error
    assert jobs.advance(60) == 0


def test_a_running_child_is_asked_to_stop_and_no_other_starts(local_cron, ran):
    release = threading.Event()

    @task(concurrency=1)
    def part(n):
        ran.append(n)
        while not release.wait(0.01):
            current_job().progress(0)

    job = parent_of(part).enqueue(1200)
    with draining(local_cron, release):
        wait_for(lambda: ran)
        job.cancel()
        wait_for(lambda: not find_jobs(state="running"))
    assert (ran, set(states(job.children))) == ([0], {"cancelled"})


def test_the_retry_of_a_cancelled_parent_goes_on_with_its_children(local_jobs):
    @task
    def part(n):
        current_job().sleep("slow", 60 * n)
        return n

    job = parent_of(part).enqueue(3)
    local_jobs.drain()
    job.cancel()
    assert states(job.children) == ["done", "cancelled", "cancelled"]
    job.retry()
    local_jobs.advance(120)
    assert job.refresh().result == [0, 1, 2]


def test_a_child_that_its_parent_needs_cannot_be_deleted(local_jobs, delayed):
    job = parent_of(delayed).enqueue(1)
    local_jobs.drain()
    with pytest.raises(WrongState, match=f"its parent {job.id} still needs it"):
        job.refresh().children[0].delete()
    local_jobs.advance(60)
    job.refresh().children[0].delete()
    assert job.children == []


def test_running_a_parent_now_skips_no_child(local_jobs, delayed):
    job = parent_of(delayed).enqueue(2)
    local_jobs.drain()
    job.run_now()
    local_jobs.drain()
    assert job.refresh().waiting_for.kind == "children"
    local_jobs.advance(60)
    assert job.refresh().result == [0, 1]


def test_children_inherit_tags_and_meta_and_take_options(local_jobs, delayed):
    child = delayed.using(priority=3, queue="slow", tags=["part"], meta={"kind": "part"})
    job = parent_of(child).using(tags=["user:7"], meta={"tenant": "a", "kind": "book"}).enqueue(1)
    local_jobs.drain()
    (found,) = job.refresh().children
    assert (found.priority, found.queue, sorted(found.tags)) == (3, "slow", ["part", "user:7"])
    assert found.meta == {"tenant": "a", "kind": "part"}


def test_progress_takes_one_read(local_jobs, local_cron, delayed):
    job = parent_of(delayed).enqueue(300)
    local_jobs.drain()
    traffic = watch(local_cron)
    assert get_job(job.id).progress[:2] == (0, 300)
    assert (traffic.calls, traffic.rows) == (["get"], 1)


def test_children_are_kept_while_their_parent_may_need_them(local_jobs, local_cron):
    part = task(name="part")(lambda n: n)

    @task
    def parent():
        results = current_job().map("parts", part, numbers(3))
        current_job().wait_for("go")
        return results

    job = parent.enqueue()
    local_jobs.drain()
    local_jobs.advance(400 * 86_400)
    list(prune(local_cron.runtime))
    job.send("go")
    local_jobs.drain()
    assert job.refresh().result == [0, 1, 2]
    for _ in range(2):
        local_jobs.advance(400 * 86_400)
        list(prune(local_cron.runtime))
    assert [record.key for record in all_records(local_cron) if "job" in record.key] == []


@pytest.mark.parametrize(
    ("child", "many", "cause"),
    [
        (lambda part: part, [{"n": 1}, {"m": 2}], "[1]: part(): got an unexpected keyword argument 'm'"),
        (lambda part: part, [1], "must be a dict"),
        (lambda part: part, numbers(11), "up to 10 children"),
        (lambda part: part.using(unique="one"), numbers(2), "unique"),
        (lambda part: print, numbers(2), "@task"),
    ],
)
def test_a_bad_map_fails_the_job_and_queues_nothing(local_jobs, monkeypatch, child, many, cause):
    monkeypatch.setattr(maps, "MAX_CHILDREN", 10)
    part = task(name="part")(lambda n: n)
    job = task(name="parent")(lambda: current_job().map("parts", child(part), many)).enqueue()
    local_jobs.drain()
    assert (job.refresh().state, find_jobs(name="part")) == ("failed", [])
    assert cause in job.error


def test_a_replay_with_other_args_queues_nothing_without_a_person(local_jobs, ran):
    part, count = task(name="part")(lambda n: ran.append(n)), iter([2, 3, 3])
    job = task(name="parent")(lambda: current_job().map("parts", part, numbers(next(count)))).enqueue()
    local_jobs.drain()
    assert (job.refresh().state, ran) == ("review", [0, 1])


def failing_once(ran):
    """A child that fails, and after a retry sleeps for an hour."""

    @task
    def flaky(n):
        ran.append(n)
        if len(ran) == 1:
            raise Fail("unreadable")
        current_job().sleep("slow", 3600)

    return flaky


def test_a_cancel_reaches_a_retried_job_below_a_child_that_has_failed(local_jobs, ran):
    flaky = failing_once(ran)

    @task
    def middle(n):
        return current_job().sleep("slow", 3600) if n else current_job().map("leaves", flaky, numbers(1))

    job = parent_of(middle).enqueue(2)
    local_jobs.drain()
    leaf = job.refresh().children[0].children[0].retry()
    job.cancel()
    assert leaf.refresh().state == "cancelled"


@pytest.mark.parametrize("cancels", [False, True])
def test_a_retried_child_of_an_earlier_map_is_cancelled_but_not_awaited(local_jobs, ran, delayed, cancels):
    flaky = failing_once(ran)

    @task
    def parent():
        with pytest.raises(ChildFailed):
            current_job().map("first", flaky, numbers(1))
        return current_job().map("second", delayed, numbers(2))

    job = parent.enqueue()
    local_jobs.drain()
    earlier = job.refresh().children[0].retry()
    assert job.refresh().progress[:2] == (0, 2)
    if cancels:
        job.cancel()
    local_jobs.advance(60)
    assert states([job.refresh(), earlier.refresh()]) == (
        ["cancelled"] * 2 if cancels else ["done", "waiting"]
    )


def test_a_retry_goes_back_to_a_map_whose_failure_was_raised_after_another(local_jobs, ran, delayed):
    flaky = failing_once(ran)

    @task
    def parent():
        try:
            return current_job().map("first", flaky, numbers(1))
        except ChildFailed:
            current_job().map("apologies", delayed, numbers(2))
            raise

    job = parent.enqueue()
    local_jobs.drain()
    local_jobs.advance(60)
    job.retry()
    local_jobs.drain()
    assert job.refresh().progress[:2] == (0, 1)
    local_jobs.advance(3600)
    assert job.refresh().result == [None]


def test_a_child_whose_result_cannot_be_stored_fails(local_jobs):
    job = parent_of(task(name="part")(lambda n: "x" * 2_000_000 * n)).enqueue(2)
    local_jobs.drain()
    assert states([job.refresh(), *job.children]) == ["failed", "done", "failed"]
    assert "cannot be stored" in job.error


def test_a_result_that_no_longer_fits_fails_the_parent(local_jobs):
    @task
    def part(n) -> Page:
        return {"number": n}

    job = parent_of(part).enqueue(1)
    local_jobs.drain()
    assert (job.refresh().state, "return annotation" in job.error) == ("failed", True)


def test_the_meta_filter_does_not_undo_what_children_inherit(local_jobs, delayed):
    tenants = iter(["acme", None])
    add_filter("job_meta", lambda meta: {**meta, "tenant": next(tenants)})
    job = parent_of(delayed).enqueue(1)
    local_jobs.drain()
    assert job.refresh().children[0].meta == {"tenant": "acme"}


def test_a_retry_runs_the_failed_children_beside_one_that_a_person_retried(local_jobs):
    broken = {0, 1}

    @task
    def part(n):
        if n in broken:
            raise Fail("unreadable")
        current_job().sleep("slow", 60)

    job = parent_of(part).enqueue(2)
    local_jobs.drain()
    broken.clear()
    job.refresh().children[0].retry()
    job.retry()
    local_jobs.drain()
    local_jobs.advance(60)
    assert (job.refresh().state, job.progress[:2]) == ("done", (2, 2))
