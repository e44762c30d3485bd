import asyncio

import pytest

from pseudocron import InvalidInput, task
from tests.support.spying import watch


def test_a_tag_combines_with_the_other_filters_and_with_paging(cron, clock):
    @task
    def export(n: int): ...

    mine = []
    for n in range(5):
        clock.advance(1)
        mine.insert(0, export.using(tags=["user:7", f"n:{n}"], unique=f"u{n}").enqueue(n * 111))
        export.using(tags=["user:70"]).enqueue(n * 111)
    mine[1].cancel()

    first = cron.find_jobs(tag="user:7", limit=3)
    rest = cron.find_jobs(tag="user:7", limit=3, cursor=first.cursor)
    assert (first + rest, first.searched + rest.searched, rest.cursor) == (mine, 5, None)
    assert cron.find_jobs(tag="user:7", state="cancelled", name="export") == [mine[1]]
    assert cron.find_jobs(tag="user:7", text="222") == cron.find_jobs(tag="n:2", unique="u2") == [mine[2]]
    assert cron.find_jobs(tag="n:2", unique="u3") == cron.find_jobs(tag="n:2", text=mine[0].id) == []
    assert cron.find_jobs(tag="user:7", queue="other") == []
    assert asyncio.run(cron.afind_jobs(tag="n:4"))[0].args == {"n": 444}


@pytest.mark.parametrize("tag", ["", 7, ["a"], "x" * 201])
def test_a_tag_that_no_job_can_have_is_refused(local_cron, tag):
    with pytest.raises(InvalidInput, match="tag"):
        local_cron.find_jobs(tag=tag)


def test_a_name_finds_the_jobs_under_an_alias(local_cron):
    old = local_cron.add_task_to_queue("old", {})

    @task(aliases=["old"])
    def new(): ...

    both = {old, new.enqueue()}
    assert set(local_cron.find_jobs(name="new")) == set(local_cron.find_jobs(name="old")) == both


def test_a_search_by_tag_and_name_reads_no_other_task(local_cron):
    parent = task(name="parent")(lambda: None).using(tags=["user:7"]).enqueue()
    task(name="part")(lambda: None).using(tags=["user:7"]).enqueue_many([{}] * 500)
    traffic = watch(local_cron)
    assert local_cron.find_jobs(name="parent", tag="user:7") == [parent]
    assert traffic.rows < 10
