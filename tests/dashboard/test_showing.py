"""Search, the page of tasks, and what pages say about waiting and failing work."""

from datetime import UTC, datetime
from urllib.parse import quote

from pseudocron import Fail, current_job, recurring, task
from pseudocron.runner.lease import Lease
from pseudocron.testing import Harness
from tests.dashboard.visitor import Visitor, flask_site


def test_text_is_found_as_the_page_shows_it(any_shop):
    @task
    def mail(**args):
        if args:
            raise Fail("no route\n  to D:\\out")

    args = {"to": "ada@example.com", "path": "C:\\temp", "say": 'a "big" Café', "ids": [1, 2]}
    job = mail.enqueue(**args, at=datetime(2030, 1, 2, tzinfo=UTC))
    mail.enqueue()
    Harness(any_shop).drain()
    admin = Visitor(any_shop).sign_in(any_shop)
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


def test_a_job_links_to_its_parents_and_dependants(shop, admin):
    @task
    def fetch():
        raise Fail("no")

    parent = fetch.enqueue()
    child = task(name="merge")(lambda: None).using(after=parent).enqueue()
    Harness(shop).drain()
    assert "Followed by merge Waiting" in admin.open(f"job?id={parent.id}").text
    assert "Runs after fetch Failed" in admin.click("merge").text
    assert child.id in admin.page.url


def test_a_job_waits_for_a_process_or_for_a_thread(sqlite_address, clock):
    cron = flask_site(clock=clock, queues=["default"], **sqlite_address.settings)
    admin = Visitor(cron).sign_in(cron)

    @task
    def look():
        return admin.open(f"job?id={behind.id}").text if current_job().id != behind.id else ""

    first, behind, heavy = look.enqueue(), look.enqueue(), look.using(queue="heavy").enqueue()
    assert "No worker is running" in admin.open(f"job?id={behind.id}").text
    assert "No process serves the queue heavy" in admin.open(f"job?id={heavy.id}").text
    Harness(cron).drain()
    assert "No thread is free" in first.refresh().result
    clock.advance(10)
    idle = Lease(cron.runtime, "worker", 1, 30)
    idle.acquire()
    assert "No live runner is taking it from the queue heavy" in admin.open(f"job?id={heavy.id}").text
    idle.release()


def test_a_failing_schedule_is_shown_as_failing_in_its_own_zone(shop, admin):
    @recurring("0 9 * * *", tz="America/New_York", name="digest")
    def digest():
        raise OSError("no route")

    Harness(shop).advance(86_400)
    page = admin.open("schedules").text
    assert all(
        words in page for words in ("Failing 1 attempt failed", "no route", "09:00 in America/New_York")
    )


def test_a_job_shows_its_waits_log_and_meta(shop, admin):
    @task
    def trial():
        current_job().log.warning("<b>Charging</b> with password=hunter2")
        current_job().sleep("grace", 60)
        current_job().wait_for("paid")

    job = trial.using(meta={"tenant": 7}).enqueue()
    Harness(shop).drain()
    assert "Sleeps: grace ends in 1 minute" in admin.open(f"job?id={job.id}").text
    Harness(shop).advance(60)
    page = admin.open(f"job?id={job.id}").text
    shown = ["paid with no time limit", "Step sleep grace", "WARNING <b>Charging</b>", '"tenant": 7']
    assert [words for words in shown if words not in page] == []
    assert "hunter2" not in page
    assert page.index("Attempt 2") < page.index("Step sleep grace") < page.index("Attempt 1")
    assert "Waits for the message paid" in admin.open("jobs").text
    assert "Delete 1 job?" in admin.press("Delete", id=job.id).text


def test_the_page_of_tasks_says_where_each_runs(admin):
    task(name="resize", isolate=True)(lambda: None)
    assert "runs in processes" in admin.open("tasks").text


def test_a_debounced_job_goes_by_its_latest_args(shop, admin):
    reindex = task(name="reindex")(lambda text: None).using(unique="page", debounce=30)
    job = reindex.enqueue("first")
    seen = admin.open(f"job?id={job.id}")
    reindex.enqueue("second " * 50)
    assert "its args were replaced" in admin.press("Cancel", on=seen).text
    assert [admin.open(f"jobs?q={text}").job_ids for text in ("first", "second")] == [[], [job.id]]


def test_a_tasks_schedule_is_found_paused_and_deleted_alone(shop, admin):
    digest = task(name="digest")(lambda user: None)
    for user in (7, 8):
        digest.schedule("0 8 * * *", key=user, kwargs={"user": user})
    admin.open("schedules?q=digest:7")
    assert "digest:8" not in admin.page.text
    admin.press("Pause: digest:7")
    admin.press("Yes, pause")
    assert Harness(shop).advance(86_400) == 1
    assert '{"user": 7}' in admin.press("Delete: digest:7").text
    admin.press("Yes, delete")
    assert [name for name in admin.open("schedules").links if "digest" in name] == ["digest:8"]


def test_time_spent_paused_is_not_overdue(shop, admin, clock):
    task(name="mail")(lambda: None).enqueue()
    shop.pause(queue="default")
    clock.advance(3600)
    admin.open()
    assert "Everything is working" in admin.press("Resume: default").text
    clock.advance(600)
    assert "Nothing is running mail, due 10 minutes ago" in admin.open().text
    assert len(admin.click("Show").job_ids) == 1
