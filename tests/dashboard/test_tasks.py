"""The page of tasks."""

from datetime import date

import pytest
from flask import before_render_template, g
from markupsafe import escape

from pseudocron import Fail, Limit, Retry, on, task
from pseudocron.monitor import metrics
from pseudocron.runner import stats
from pseudocron.runner.stats import Histogram, Totals
from pseudocron.site.registry import registry
from pseudocron.testing import Harness
from tests.dashboard.visitor import Visitor


def test_a_task_shows_its_figures_and_limits_and_can_be_paused(shop, admin):
    @task(concurrency=2, rate=(100, 60), max_attempts=3, queue="slow")
    def mail(fails=False):
        if fails:
            raise Fail("bad address")

    mail.enqueue_many([{}, {}, {}, {"fails": True}])
    Harness(shop).drain()
    mail.enqueue()
    page = admin.open("tasks").text
    assert (
        "Queue slow · runs in threads 2 at a time · 100 in 1 minute · 3 attempts · time limit 1 hour" in page
    )
    assert all(words in page for words in ("1 waiting 1 failed 3 25%", "on average"))
    assert "1 waiting job, and any that are added" in admin.press("Pause: mail").text
    assert "Paused mail." in admin.press("Yes, pause").text
    assert Harness(shop).drain() == 0


def test_the_page_of_tasks_says_where_each_runs(admin):
    task(name="resize", isolate=True)(lambda: None)
    assert "runs in processes" in admin.open("tasks").text
    task(name="fetch")(fetch)
    assert "fetch Queue default · runs on an event loop for each job" in admin.open("tasks").text


async def fetch(): ...


@pytest.fixture
def mail():
    @task
    def mail(to: str, day: date | None = None, api_key="hunter2"):
        if to == "nobody":
            raise Fail("bad address")
        return f"{to} {day and day.year}"

    return mail


def test_a_job_is_queued_with_the_values_that_its_signature_asks_for(shop, admin, mail):
    form = admin.open("tasks?q=ma&add=mail")
    assert all(words in form.text for words in ("to: str", "api_key optional", '{ "to": }'))
    assert "hunter2" not in form.html
    page = admin.press("Queue the job", args='{"to": "ada", "day": "2030-01-31"}')
    assert ("A job of mail was added" in page.text, page.url.rpartition("/")[2]) == (True, "tasks?q=ma")
    Harness(shop).drain()
    assert [job.result for job in shop.find_jobs()] == ["ada 2030"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("{'to': </textarea>}", "not JSON: Expecting property name enclosed in double quotes: line 1"),
        ("", "missing a required argument: 'to'"),
        ('{"to": "ada", "cc": 1}', "unexpected keyword argument 'cc'"),
        ('{"to": "ada", "\\ud800": 1}', "unexpected keyword argument"),
        ('{"to": 7}', "mail(): to "),
        ('{"to": "ada", "day": "soon"}', "mail(): day "),
        ('{"to": "ada", "api_key": NaN}', "api_key"),
        ('["ada"]', "takes its args by name"),
        pytest.param("[" * 20_000, "not JSON", id="deep"),
    ],
)
def test_args_that_do_not_fit_are_refused_and_kept(shop, admin, mail, typed, words):
    admin.open("tasks?add=mail")
    page = admin.press("Queue the job", args=typed)
    assert (page.status, shop.find_jobs()) == (400, [])
    assert words in page.text.partition("Nothing was queued.")[2]
    assert f"\n{escape(typed)}</textarea>" in page.html


def test_a_form_that_is_sent_again_queues_nothing_unless_its_args_differ(any_shop, mail):
    admin = Visitor(any_shop).sign_in(any_shop)
    form, args = admin.open("tasks?add=mail"), '{"to": "nobody"}'
    admin.press("Queue the job", args=args)
    Harness(any_shop).drain()
    (failed,) = any_shop.find_jobs(state="failed")
    page = admin.press("Queue the job", on=form, args=args)
    assert "queued already" in page.text
    assert page.links["See the job"] == f"job?id={failed.id}"
    admin.press("Queue the job", on=form, args='{"to": "ada"}')
    admin.press("Queue the job", on=admin.open("tasks?add=mail"), args=args)
    assert len(any_shop.find_jobs()) == 3


def test_only_a_task_of_this_app_can_be_queued(shop, admin):
    on("sweep")(lambda: None)
    on("my_execute_task_plain")(lambda args: None)
    shop.add_task_to_queue("gone")
    assert admin.open("tasks").html.count("Queue a job:") == 1
    assert [admin.open(f"tasks?add={name}").status for name in ("sweep", "gone", "%00")] == [404, 404, 400]
    assert "cannot be checked" in admin.open("tasks?add=plain").text
    admin.press("Queue the job", args="[1]")
    assert [job.args for job in shop.find_jobs(name="plain")] == [[1]]


def test_tasks_sort_by_each_figure_across_pages(shop, admin, monkeypatch):
    monkeypatch.setattr("pseudocron.dashboard.tasks.PAGE_SIZE", 2)
    figures = {"a": None, "b": (9, 1, 1.6), "c": (1, 1, 2.4)}
    for name, waiting in zip(figures, (0, 1, 2), strict=True):
        task(name=name)(lambda: None).enqueue_many([{}] * waiting)

    def totals(name):
        done, failed, mean = figures[name]
        return Totals({"done": done, "error": failed}, Histogram([1], mean))

    known = {f"my_execute_task_{name}": totals(name) for name in "bc"}
    monkeypatch.setattr(stats, "totals_of", lambda _, hooks: {one: known.get(one, Totals()) for one in hooks})
    admin.open("tasks")
    orders = {"Waiting": "cb", "Succeeded": "bc", "Failure rate": "cb", "Name": "ab", "Duration": "cb"}
    for label, order in orders.items():
        assert "".join(name for name in admin.click(label).links if name in figures) == order, label
    assert all(f"{mean} seconds on average" in admin.page.text for mean in (1.6, 2.4))
    assert [name for name in admin.click("Next").links if name in figures] == ["a"]
    assert admin.open("tasks?sort=nonsense").status == 200


def test_a_read_only_user_is_offered_no_change(shop, admin, mail):
    mail.schedule(60, key=7, kwargs={"to": "ada"})
    shop.pause("mail")

    def read_only(app, template, context):
        g.read_only = True

    with before_render_template.connected_to(read_only):
        for path in "", "tasks", "schedules":
            page = admin.open(path)
            assert "mail" in page.text
            assert "Queue a job" not in page.html
            assert {label for form in page.forms for label in form["buttons"]} <= {"", "Search", "Sign out"}


def test_a_renamed_task_is_one_row_with_one_pause(shop, admin):
    old = task(name="old")(lambda: None)
    old.enqueue()
    shop.run_due()
    job = old.enqueue()
    shop.schedule_task("old", 60, key=7)
    shop.pause("old")
    registry.set("my_execute_task_old", [])
    new = task(name="new", aliases=["old"])(lambda: None)
    new.enqueue()
    page = admin.open("tasks?q=old")
    assert [words for words in ("new Paused", "formerly old", "2 waiting 1 ") if words not in page.text] == []
    assert "old" not in page.links
    assert "The task new is paused" in admin.open(f"job?id={job.id}").text
    assert "new:7" in admin.open("schedules").links
    assert "paused" in admin.page.text.partition("new:7")[2].lower()
    assert "handler for" not in admin.open().text
    assert "Resumed new" in admin.press("Resume: new", on=page).text
    assert shop.run_due() == 2
    figures = metrics.render(shop.runtime).decode()
    assert 'pseudocron_attempts_total{hook="my_execute_task_new",outcome="done"} 3.0' in figures
    assert "task_old" not in figures


def test_limits_are_shown_with_their_use_and_their_tasks(shop, admin):
    partner = Limit("<i>partner", rate=(1, 60))
    for name in "read", "write":
        task(name=name, limits=[partner])(lambda: None).enqueue()
    task(name="other", concurrency=3)(lambda: None)
    shop.run_due()
    row = "<i>partner Shared by read, write 1 of 1 started within 1 minute Full for now; has room in 1 minute"
    assert row in admin.open("tasks").text
    assert f"{row}2027-01-15 08:01:00 UTC other The task's own 0 of 3 running Open" in admin.open().text
    assert "other" not in admin.click("<i>partner").links


def test_an_operator_ends_a_hold(shop, admin):
    partner = Limit("partner", concurrency=5)

    @task(limits=[partner])
    def refused():
        raise Retry(after=86_400, hold=partner)

    refused.enqueue()
    shop.run_due()
    task(name="other", limits=[partner])(lambda: None).enqueue()
    page = admin.open()
    assert "Ended the hold on partner" in admin.press("End the hold: partner", on=page).text
    assert "The limit partner is not held" in admin.press("End the hold: partner", on=page).text
    assert shop.run_due() == 1
