import pytest

from pseudocron import Fail, NeedsReview, current_job, task
from pseudocron.dashboard import jobs
from pseudocron.runner.lease import Lease
from pseudocron.testing import Harness
from tests.dashboard.visitor import Visitor, flask_site

MARKUP = """<img src=x onerror="alert('x')">&amp;"""


@pytest.fixture(autouse=True)
def _tasks(_isolated):
    @task
    def mail(**args):
        return {"sent": True}

    @task(max_attempts=8)
    def flaky(**args):
        current_job().step("fetch", lambda: {"rows": 7})
        raise OSError(f"no route on try {current_job().attempt}")

    @task
    def broken(why="bad address", **args):
        raise Fail(why)

    @task
    def refund(why="over the limit", **args):
        if not current_job().approval:
            raise NeedsReview(why)
        return current_job().approval


def ended(cron, name, many_args):
    added = cron.add_tasks_to_queue(name, many_args)
    Harness(cron).drain()
    return [job.refresh() for job in added]


def test_every_page_on_every_store(address):
    cron = flask_site(**address.settings)
    failed, parked = (ended(cron, name, [{}])[0] for name in ("broken", "refund"))
    cron.schedule_event(4e9, "daily", "sweep")
    admin = Visitor(cron).sign_in(cron)
    assert all(words in admin.open().text for words in ("Failed 1", "Review 1", "1 failed attempt"))
    assert admin.open("jobs").job_ids == [parked.id, failed.id]
    assert "over the limit" in admin.open("review").text
    assert "sweep" in admin.open("schedules").text
    for path in (
        "jobs?q=%00%ff",
        "tasks",
        "failures?name=%00",
        "jobs?q=a&found=x&path=y",
        "jobs?name=%00&queue=|",
        "schedules?q=%00",
        f"schedules?start={10**30}",
    ):
        assert admin.open(path).status == 200
    admin.open(f"job?id={failed.id}")
    assert "1 job retried" in admin.press("Retry").text


def test_filters_and_search(shop, admin):
    done, failed = ended(shop, "mail", [{"to": "Ada"}])[0], ended(shop, "broken", [{}])[0]
    waiting = shop.add_task_to_queue("mail", queue="slow", delay=60)
    for query, expected in {
        "state=failed": [failed],
        "name=mail": [waiting, done],
        "name=mail&state=done": [done],
        "queue=slow": [waiting],
        "q=ada": [done],
        "q=bad+address": [failed],
        f"q=+{done.id}": [done],
        "q=nowhere": [],
    }.items():
        assert admin.open(f"jobs?{query}").job_ids == [job.id for job in expected], query
    assert "No jobs match" in admin.page.text


def test_paging_keeps_the_filter_and_shows_each_job_once(shop, admin):
    added = shop.add_tasks_to_queue("mail", [{}] * 60)
    shop.add_task_to_queue("broken")
    seen = admin.open("jobs?name=mail").job_ids
    while "Older" in admin.page.links:
        seen += admin.click("Older").job_ids
    assert seen == [job.id for job in reversed(added)]


def test_a_search_that_runs_out_of_effort_offers_to_go_on(shop, admin, monkeypatch):
    monkeypatch.setattr("pseudocron.admin.jobs.EFFORT", 10)
    monkeypatch.setattr(jobs, "SEARCH_TIME", 0)
    needle, *_ = shop.add_tasks_to_queue("mail", [{"to": "needle"}] + [{}] * 40)
    assert "No match yet" in admin.open("jobs?q=needle").text
    assert admin.click("Go on").job_ids == [needle.id]
    monkeypatch.setattr(jobs, "SEARCH_TIME", 3600)
    assert admin.open("jobs?q=needle").job_ids == [needle.id]


def test_a_job_shows_its_steps_and_every_attempt(shop, admin):
    job = shop.add_task_to_queue("flaky", {"invoice": 41})
    for _ in range(8):
        Harness(shop).advance(86_400)
    page = admin.open(f"job?id={job.id}")
    assert all(words in page.text for words in ('"invoice": 41', 'fetch {"rows": 7}', "8 of 8"))
    assert all(f"Attempt {n} Error" in page.text and f"on try {n}" in page.text for n in range(1, 9))
    assert page.text.count("most recent call last") == 5
    assert admin.click("Show it in full").text.count("most recent call last") == 6


def test_a_waiting_job_says_why(shop, admin):
    parent = ended(shop, "broken", [{}])[0]
    shop.pause(queue="slow")
    for job, why in {
        shop.add_task_to_queue("unknown"): "This app has no handler for it",
        shop.add_task_to_queue("mail", queue="slow"): "is paused",
        shop.add_task_to_queue("mail", after=[parent]): "Waits for 1 other job",
    }.items():
        assert why in admin.open("jobs").text
        assert why in admin.open(f"job?id={job.id}").text
    assert "Run now" not in admin.page.text
    assert parent.id in admin.click("broken").url


def test_run_now_cancel_and_delete_one_job(shop, admin):
    job = shop.add_task_to_queue("mail", delay=600)
    admin.open(f"job?id={job.id}")
    admin.press("Run now")
    assert job.refresh().run_at == job.created_at
    assert "1 job cancelled" in admin.press("Cancel").text
    assert "1 job cancelled" not in admin.open(admin.page.url).text
    assert "Delete 1 job?" in admin.press("Delete").text
    assert job.refresh().state == "cancelled"
    assert "1 job deleted" in admin.press("Yes, delete").text
    assert admin.open(f"job?id={job.id}").status == 404


def test_a_bulk_action_reports_what_it_could_not_do(shop, admin):
    chosen = ended(shop, "broken", [{}] * 2) + ended(shop, "mail", [{}])
    admin.open("jobs")
    assert "Select at least one" in admin.press("Retry").text
    admin.press("Retry", id=[job.id for job in chosen])
    assert "2 jobs retried, 1 refused. Cannot retry" in admin.press("Yes, retry").text
    assert "Cancel 2 jobs?" in admin.press("Cancel", id=[job.id for job in chosen[:2]]).text
    assert [job.refresh().state for job in chosen] == ["waiting", "waiting", "done"]
    admin.press("Yes, cancel")
    assert [job.refresh().state for job in chosen] == ["cancelled", "cancelled", "done"]


def test_the_review_inbox(shop, admin):
    rejected, noted, approved = ended(shop, "refund", [{}] * 3)
    admin.open("review")
    admin.press("Approve", note="")
    admin.press("Approve", note="checked")
    assert "Nothing to review" in admin.press("Reject", note="fraud").text
    Harness(shop).drain()
    assert (approved.refresh().result, noted.refresh().result) == (True, "checked")
    assert (rejected.refresh().state, rejected.error) == ("cancelled", "Rejected: fraud")


def test_stored_text_stays_text_and_nothing_is_inline(shop, admin):
    failed, _ = (ended(shop, name, [{"why": MARKUP}])[0] for name in ("broken", "refund"))
    odd = shop.add_task_to_queue(MARKUP, {MARKUP: MARKUP}, unique=MARKUP)
    shop.schedule_event(4e9, "daily", MARKUP, [MARKUP])
    shop.pause(MARKUP)
    paths = [
        "",
        "tasks",
        "failures",
        "jobs",
        "review",
        "schedules",
        f"job?id={failed.id}",
        f"job?id={odd.id}",
    ]
    for page in [*map(admin.open, paths), admin.press("Delete")]:
        assert MARKUP in page.text
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert page.headers["Cache-Control"] == "no-store"
        for tag, attrs in page.tags:
            assert tag != "style"
            assert tag not in ("img", "script") or attrs["src"].startswith("./static/")
            assert not [name for name in attrs if name == "style" or name.startswith("on")]


def test_secrets_are_masked_everywhere(shop, admin):
    args = {"user": {"password": "hunter2"}, "why": "cannot reach postgres://shop:hunter2@db/shop"}
    failed, parked = (ended(shop, name, [args])[0] for name in ("broken", "refund"))
    shop.schedule_event(4e9, "daily", "sweep", [args])
    for path in ("jobs", "failures", "review", "schedules", f"job?id={failed.id}", f"job?id={parked.id}"):
        assert "••••••" in admin.open(path).text
        assert "hunter2" not in admin.page.html


@pytest.mark.parametrize(
    "args",
    [{"text": "word " * 150_000}, {"ids": list(range(90_000))}, {f"k{n}": n for n in range(40_000)}],
    ids=["text", "list", "dict"],
)
def test_big_args_are_cut_short(shop, admin, args):
    job = shop.add_task_to_queue("mail", args)
    assert "kB of args" in admin.open("jobs").text
    assert "Cut short" in admin.open(f"job?id={job.id}").text
    assert len(admin.page.text) < 10_000


def test_bad_requests_get_a_page_that_names_the_cause(admin):
    assert "A state is one of" in admin.open("jobs?state=lost").text
    assert (admin.open("jobs?cursor=x").status, admin.open("job?id=x").status) == (400, 404)
    assert admin.open("progress").status == 404
    csrf = dict(admin.open().forms[0]["fields"])
    for path in ("", "jobs", "schedules"):
        assert admin.open(path, data=csrf | {"action": "explode"}).status == 400
    form = csrf | {"action": "retry", "id": "gone"}
    assert "out of date" in admin.open("jobs", data=form).text
    assert "is not a job's version" in admin.open("jobs", data=form | {"version-gone": "x"}).text
    assert "There is no job gone" in admin.open("jobs", data=form | {"version-gone": "failed-1-0"}).text
    assert admin.open("bulk?id=%00").status == 409


def test_args_cannot_reverse_the_text_around_them(shop, admin):
    job = shop.add_task_to_queue("pay", {"amount": "\u202e0001"})
    assert r"\u202e0001" in admin.open(f"job?id={job.id}").text


def test_a_job_links_to_its_parents_and_dependants(shop, admin):
    @task
    def fetch():
        raise Fail("no")

    parent = fetch.enqueue()
    child = task(name="merge")(lambda: None).using(after=parent).enqueue()
    Harness(shop).drain()
    assert "Followed by merge Waiting" in admin.open(f"job?id={parent.id}").text
    assert "Runs after 1 failed List all 1 fetch Failed" in admin.click("merge").text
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


def test_a_debounced_job_goes_by_its_latest_args(shop, admin):
    reindex = task(name="reindex")(lambda text: None).using(unique="page", debounce=30)
    job = reindex.enqueue("first")
    seen = admin.open(f"job?id={job.id}")
    reindex.enqueue("second " * 50)
    assert "its args were replaced" in admin.press("Cancel", on=seen).text
    assert [admin.open(f"jobs?q={text}").job_ids for text in ("first", "second")] == [[], [job.id]]
