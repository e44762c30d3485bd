"""Searching the jobs for a text."""

from datetime import UTC, datetime
from urllib.parse import quote

from pseudocron import Fail, on, recurring, task
from pseudocron.testing import Harness
from tests.dashboard.visitor import Visitor


def test_text_is_found_as_the_page_shows_it(shop):
    @task
    def mail(**args):
        if args:
            raise Fail("no route\n  to D:\\out")

    args = {"to": "ada@example.com", "path": "C:\\temp", "say": 'a "big" Café', "ids": [1, 2]}
    job = mail.enqueue(**args, at=datetime(2030, 1, 2, tzinfo=UTC))
    mail.enqueue()
    Harness(shop).drain()
    admin = Visitor(shop).sign_in(shop)
    copied = ['"to": "ada', "C:\\temp", "C:\\\\temp", '"big" café', '\\"big\\"', '"ids": [   1,   2 ]']
    copied += ['"at": "2030-01-02T00:00:00+00:00"', "route to D:\\out", '{"to": "ada@exa…', job.id[8:]]
    for text in copied:
        assert admin.open(f"jobs?q={quote(text)}").job_ids == [job.id], text
    for text in ("task", "execute", "pseudocron", job.id[:3], "ada @example"):
        assert admin.open(f"jobs?q={quote(text)}").job_ids == [], text
    assert len(admin.open("jobs?q=my_execute_task_mail").job_ids) == 2


def test_a_long_search_keeps_what_it_has_found(any_shop, monkeypatch):
    monkeypatch.setattr("pseudocron.admin.jobs.EFFORT", 1)
    monkeypatch.setattr("pseudocron.dashboard.jobs.SEARCH_TIME", 0)
    added = any_shop.add_tasks_to_queue("mail", [{"to": "bob" if n % 40 else "ada"} for n in range(100)])
    admin = Visitor(any_shop).sign_in(any_shop)
    assert "26 jobs read so far" in admin.open("jobs?q=ada").text
    while "Go on" in admin.page.links:
        admin.click("Go on")
    assert admin.page.job_ids == [added[n].id for n in (80, 40, 0)]


def test_the_runs_of_one_schedule(any_shop):
    digest = task(name="mail:digest")(lambda: None)
    for key in ("user:7", "user:77"):
        digest.schedule(3600, key=key)
    recurring(3600, name="report")(lambda: None)
    on("sweep")(lambda: None)
    any_shop.schedule_event(any_shop.runtime.now() / 1e6 + 3600, "daily", "sweep")
    digest.enqueue()
    Harness(any_shop).drain()
    Harness(any_shop).advance(3600)
    admin = Visitor(any_shop).sign_in(any_shop)

    def runs(name):
        return admin.open(f"jobs?schedule={quote(name)}").job_ids

    found = [runs(name) for name in ("mail:digest:user:7", "mail:digest:user:77", "report", "sweep")]
    assert [len(ids) for ids in found] == [1] * 4
    assert len({ids[0] for ids in found}) == 4
    assert [runs(name) for name in ("mail:digest", "user:7", "\0", "x:" * 150, "é" * 400)] == [[]] * 5
    digest.unschedule("user:7")
    assert runs("mail:digest:user:7") == found[0]

    admin.click("Done")
    assert ("schedule", "mail:digest:user:7") in next(
        form["fields"] for form in admin.page.forms if "Search" in form["buttons"]
    )
    assert "Delete 1 job?" in admin.press("Delete all matching…").text
    assert "Only runs of the schedule mail:digest:user:7" in admin.press("Yes, delete").text
