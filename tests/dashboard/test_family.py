"""A parent's children, a callback's parents, tags, and what an action does to a job's relatives."""

import pytest

from pseudocron import Fail, current_job, task
from pseudocron.admin import family
from pseudocron.testing import Harness


@pytest.fixture
def part():
    @task
    def part(n):
        if n == 3:
            raise Fail("unreadable")
        if n >= 40:
            current_job().wait_for("go")

    return part


@pytest.fixture
def parent_of(shop, part):
    @task
    def split(maps):
        for place, (start, stop) in enumerate(maps):
            current_job().map(f"pages {place}", part, [{"n": n} for n in range(start, stop)])

    def parent_of(*maps):
        job = split.using(tags=["user:<7>"]).enqueue(maps)
        Harness(shop).drain()
        return job.refresh()

    return parent_of


@pytest.mark.parametrize("read_whole", [2000, 5])
def test_children_are_counted_by_state_and_listed(admin, parent_of, monkeypatch, read_whole):
    monkeypatch.setattr(family, "READ_WHOLE", read_whole)
    parent_of((3, 4))
    parent = parent_of((10, 20), (0, 42))
    ids = [child.id for child in parent.children]
    page = admin.open(f"job?id={parent.id}")
    assert "Children 1 failed 2 waiting 49 done List all 52 part Failed" in page.text
    assert "Map pages 0 10 children of part; all succeeded" in page.text
    assert not {"Step", "Run now"} & {*page.text.split(), *page.forms[1]["buttons"]}
    assert admin.click("1 failed").job_ids == [ids[13]]
    assert "Retry 1 job?" in admin.press("Retry all matching…").text
    assert f"children_of={parent.id}" in admin.press("Yes, retry").url
    seen = admin.open(f"jobs?children_of={parent.id}").job_ids
    while "Older" in admin.page.links:
        seen += admin.click("Older").job_ids
    assert seen == ids[::-1]
    assert admin.open(f"jobs?children_of={parent.id}&q={parent.id}").job_ids == []
    admin.open(f"job?id={ids[0]}")
    assert parent.id in admin.click("split").url
    assert len(admin.click("user:<7>").job_ids) == 25


def test_a_count_that_was_cut_short_says_so(admin, parent_of, monkeypatch):
    monkeypatch.setattr(family, "READ_WHOLE", 5)
    monkeypatch.setattr(family, "SEARCHED", 2)
    parent = parent_of((40, 50)).cancel()
    assert "2+ cancelled done: not counted List all 10" in admin.open(f"job?id={parent.id}").text


@pytest.mark.parametrize("read_whole", [2000, 5])
@pytest.mark.parametrize("run_if", ["done", "ended"])
def test_parents_are_counted_by_state(shop, admin, part, monkeypatch, read_whole, run_if):
    monkeypatch.setattr(family, "READ_WHOLE", read_whole)
    parts, _ = [part.enqueue(n) for n in (1, 2, 3, 4, 40, 41)], part.enqueue(3)
    merge = part.using(after=parts, run_if=run_if).enqueue(0)
    Harness(shop).drain()
    assert "Runs after 1 failed 2 waiting 3 done" in admin.open(f"job?id={merge.id}").text
    assert admin.click("1 failed").job_ids == [parts[2].id]


@pytest.mark.parametrize("linked", [True, False])
def test_a_delete_names_the_dependants_that_it_cancels(shop, admin, part, linked):
    parts = [part.using(delay=60, tags=["a"]).enqueue(n) for n in range(3)]
    merge = part.using(after=parts).enqueue(0)
    if linked:
        Harness(shop).drain()
    admin.open(f"job?id={parts[0].id}")
    assert "1 job will go on waiting until the cancelled one" in admin.press("Cancel").text
    admin.open("jobs?state=waiting&tag=a")
    assert "waits for a deleted job to succeed: 1 job," in admin.press("Delete all matching…").text
    assert (
        "2 jobs deleted. Also cancelled what waited for a deleted job: 1 job."
        in admin.press("Yes, delete").text
    )
    assert merge.refresh().state == "cancelled"
    admin.open(f"job?id={merge.id}")
    assert "will run although a job that it was to follow can never succeed" in admin.press("Retry").text


def test_actions_on_a_parent_and_on_a_child_say_what_follows(admin, parent_of):
    parent = parent_of((40, 44))
    first, second, *_ = parent.children
    admin.open("jobs")
    assert "will go back to waiting, since a map" in admin.press("Run now", id=parent.id).text
    admin.open(f"job?id={first.id}")
    assert f"its parent {parent.id} still needs it" in admin.press("Delete").text
    assert "will get ChildFailed" in admin.press("Cancel").text
    admin.press("Yes, cancel")
    admin.open(f"job?id={parent.id}")
    assert "This also cancels unfinished children: 3 jobs" in admin.press("Cancel").text
    assert "Also cancelled unfinished children: 3 jobs." in admin.press("Yes, cancel").text
    admin.open(f"job?id={second.id}")
    assert "will fail if it is retried" in admin.press("Delete").text


def test_bad_filters(admin, parent_of):
    job = parent_of((0, 2))
    assert admin.open("jobs?children_of=gone").status == 404
    assert admin.open(f"jobs?children_of={job.id}&parents_of={job.id}").status == 400
    assert admin.open("jobs?tag=%00").status == 400
    assert len(admin.open(f"jobs?children_of={job.id}&cursor={10**15}-x").job_ids) == 2
