"""Searching the jobs for a text."""

from datetime import UTC, datetime
from urllib.parse import quote

from pseudocron import Fail, task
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
