"""`aliases=`: a task keeps its jobs, pause, limits and unique keys through a rename."""

import pytest

from pseudocron import (
    InvalidInput,
    Retry,
    add_task_to_queue,
    current_job,
    on,
    pause,
    resume,
    schedule_single_event,
    task,
)
from pseudocron.site.registry import registry
from tests.support.spying import all_records


def deploy(function, name, **options):
    registry.handlers.clear()
    return task(name=name, **options)(function)


def test_a_sleeping_job_wakes_under_the_new_name(jobs, ran):
    def send(to: str):
        current_job().step("first", ran.append, to)
        current_job().sleep("later", 60)
        return to

    job = deploy(send, "old").enqueue("ada")
    jobs.drain()
    deploy(send, "new", aliases=["old"])
    jobs.advance(60)
    assert (job.refresh().result, ran) == ("ada", ["ada"])


def test_a_job_queued_by_the_old_name_is_stored_under_the_new(local_jobs):
    deploy(lambda n: n, "new", aliases=["old"])
    assert add_task_to_queue("old", {"n": 1}).name == "new"


@pytest.mark.parametrize("paused_before", [False, True])
def test_one_pause(local_jobs, paused_before):
    deploy(lambda: None, "old").enqueue()
    if paused_before:
        pause("old")
    deploy(lambda: None, "new", aliases=["old"]).enqueue()
    if not paused_before:
        pause("new")
    assert local_jobs.drain() == 0
    resume("new" if paused_before else "old")
    assert local_jobs.drain() == 2


@pytest.mark.parametrize("options", [{}, {"rate_key": "customer"}])
def test_one_limit(local_jobs, options):
    deploy(lambda customer: None, "old", rate=(2, 60), **options).enqueue_many([{"customer": "a"}] * 4)
    assert local_jobs.drain() == 2
    new = deploy(lambda customer: None, "new", rate=(2, 60), aliases=["old"], **options)
    new.enqueue_many([{"customer": "a"}] * 3)
    assert [local_jobs.drain(), *[local_jobs.advance(60) for _ in range(4)]] == [0, 2, 2, 1, 0]


def test_a_rename_that_is_undone_keeps_the_latest_starts(local_jobs):
    started = []
    for name, aliases in ("old", []), ("new", ["old"]), ("old", ["new"]):
        deploy(lambda: None, name, rate=(2, 60), aliases=aliases).enqueue()
        started.append(local_jobs.advance(5))
    assert started == [1, 1, 0]


def test_an_event_whose_hook_has_the_name_of_an_alias_can_be_paused(local_jobs, clock):
    deploy(lambda: None, "new", aliases=["old"])
    on("old")(lambda: None)
    schedule_single_event(clock(), "old")
    pause("old")
    assert local_jobs.drain() == 0


def test_one_set_of_unique_keys(local_jobs):
    first = deploy(lambda: None, "old").using(unique="order:1").enqueue()
    second = deploy(lambda: None, "new", aliases=["old"]).using(unique="order:1").enqueue()
    assert (second, second.duplicate) == (first, True)


def test_a_parent_gets_the_results_of_renamed_children(local_jobs):
    def parent():
        return current_job().map("parts", part.using(delay=60), [{"n": 1}, {"n": 2}])

    part = deploy(lambda n: n, "old")
    job = task(parent).enqueue()
    local_jobs.drain()
    part = deploy(lambda n: -n, "new", aliases=["old"])
    task(parent)
    local_jobs.advance(60)
    assert job.refresh().result == [-1, -2]


@pytest.mark.parametrize("options", [{"name": "old"}, {"name": "new"}, {"name": "third", "aliases": ["old"]}])
def test_a_name_means_one_task(options):
    def other():
        pass

    task(name="new", aliases=["old"])(lambda: None)
    with pytest.raises(InvalidInput, match=r"old|new"):
        task(**options)(other)


def test_aliases_are_a_list():
    with pytest.raises(InvalidInput, match="list"):
        task(name="new", aliases="old")(lambda: None)


def test_a_debounce_finds_the_newest_job_after_a_rename_is_undone(local_jobs):
    def index():
        current_job().sleep("slow", 60)

    deploy(index, "old").using(unique=1, debounce=5).enqueue()
    local_jobs.advance(5)
    newest = deploy(index, "new", aliases=["old"]).using(unique=1, debounce=5).enqueue()
    assert deploy(index, "old", aliases=["new"]).using(unique=1, debounce=5).enqueue() == newest


def test_a_hold_outlasts_a_rename(local_jobs):
    def call():
        raise Retry(after=30, hold="old")

    deploy(call, "old", concurrency=1).enqueue_many([{}] * 3)
    assert local_jobs.drain() == 1
    deploy(call, "new", concurrency=1, aliases=["old"])
    assert [local_jobs.advance(29), local_jobs.advance(1)] == [0, 1]


def test_a_debounced_key_is_freed_under_every_name(local_jobs, local_cron):
    def index():
        current_job().sleep("slow", 60)

    deploy(index, "old").using(unique=1, debounce=5).enqueue()
    local_jobs.advance(5)
    deploy(index, "new", aliases=["old"]).using(unique=1, debounce=5).enqueue().cancel()
    local_jobs.advance(60)
    assert [one.key for one in all_records(local_cron) if one.key.startswith("unique:")] == []
