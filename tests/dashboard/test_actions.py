"""An action applies to what the operator saw, and its message says what happened."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from flask import g, render_template

from pseudocron import Fail, NeedsReview, current_job, on, recurring, task
from pseudocron.admin import actions
from pseudocron.admin.jobs import Filter
from pseudocron.model import lanes
from pseudocron.testing import Harness
from tests.dashboard.visitor import Visitor


@pytest.fixture(autouse=True)
def runs(_isolated):
    ran = []

    @task
    def broken(why="bad address", n=0):
        ran.append(n)
        raise Fail(why)

    @task
    def refund(amount=0):
        ran.append(current_job().approval)
        raise NeedsReview(f"Question {len(ran)}")

    return ran


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr("pseudocron.admin.actions.PER_WRITE", 4)
    monkeypatch.setattr("pseudocron.admin.jobs.EFFORT", 1)
    monkeypatch.setattr("pseudocron.dashboard.jobs.BULK_TIME", 0)


def ended(cron, name, many_args):
    added = cron.add_tasks_to_queue(name, many_args)
    Harness(cron).drain()
    return added


def go_on(visitor, between=lambda: None):
    while "Continue" in visitor.page.text:
        between()
        visitor.press("Continue")
    return visitor.page


def test_an_old_approval_does_not_answer_a_new_question(shop, runs):
    (job,) = ended(shop, "refund", [{}])
    ada, bob = (Visitor(shop).sign_in(shop, name) for name in ("Ada", "Bob"))
    ada.open("review"), bob.open("review")
    ada.press("Approve", note="checked")
    Harness(shop).drain()
    refusal = bob.press("Approve").text
    assert "it was approved by Ada (sign-in link); it has run again; it is now in review" in refusal
    assert "Question 2" in refusal
    assert (Harness(shop).drain(), runs, job.refresh().state) == (0, [None, "checked"], "review")
    assert "1 job approved" in bob.press("Approve").text


def test_a_job_that_changes_while_the_confirmation_is_open_is_left_alone(shop, admin):
    job = shop.add_task_to_queue("broken", {"n": 41}, delay=60)
    admin.open(f"job?id={job.id}")
    confirmation = admin.press("Delete").text
    assert all(words in confirmation for words in ('"n": 41', "due in"))
    Harness(shop).advance(60)
    assert "it has run; it is now failed" in admin.press("Yes, delete").text
    assert job.refresh().state == "failed"


def test_all_matching_covers_the_confirmed_set_once(shop, runs, small_steps):
    ended(shop, "broken", [{"why": "smtp", "n": n} for n in range(1, 111)] + [{}])
    admin = Visitor(shop).sign_in(shop)
    admin.open("jobs?state=failed&q=smtp")
    assert "Counting the jobs" in admin.press("Retry all matching…").text
    assert "Retry 110 jobs?" in go_on(admin).text
    ended(shop, "broken", [{"why": "smtp", "n": 99_999}])
    runs.clear()
    assert "4 of 110" in admin.press("Yes, retry").text
    assert "110 jobs retried." in go_on(admin, Harness(shop).drain).text  # they fail again meanwhile
    Harness(shop).drain()
    assert sorted(runs) == list(range(1, 111))


def test_all_matching_leaves_a_review_that_was_decided_meanwhile(shop):
    decided, *_ = ended(shop, "refund", [{}] * 3)
    admin = Visitor(shop).sign_in(shop)
    admin.open("jobs?state=review")
    admin.press("Approve all matching…")
    assert "Approve 3 jobs?" in go_on(admin).text
    decided.approve()
    (late,) = ended(shop, "refund", [{"amount": 99_999}])
    admin.press("Yes, approve")
    assert "2 jobs approved, 1 refused." in go_on(admin).text
    assert set(shop.find_jobs(state="review")) == {decided, late}


def test_requests_that_overlap_count_each_job_once(any_shop, small_steps):
    any_shop.add_tasks_to_queue("broken", [{}] * 30)
    runtime = any_shop.runtime
    listed = actions.begin(runtime, "delete", Filter(("waiting",)), 60)
    spared = any_shop.add_task_to_queue("broken")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: actions.carry_out(runtime, listed.id, "ada", 60), range(3)))
    assert actions.get(runtime, listed.id).report.outcome == "30 jobs deleted."
    assert any_shop.find_jobs() == [spared]


def test_a_group_of_failures_is_retried_and_no_other(shop):
    alike = ended(shop, "broken", [{"why": f"HTTP 503 for user{n}@example.com, order {n}"} for n in range(3)])
    ended(shop, "broken", [{"why": "HTTP 404 for ada@example.com, order 7"}])
    admin = Visitor(shop).sign_in(shop)
    page = admin.open("failures")
    assert "HTTP 503 for …, order … broken 3" in page.text
    assert "HTTP 404 for …, order … broken 1" in page.text
    admin.press("Retry all…")
    assert "Retry 3 jobs?" in go_on(admin).text
    admin.press("Yes, retry")
    assert set(shop.find_jobs(state="waiting")) == set(alike)


def test_decisions_are_on_the_timeline_and_go_with_the_job(shop):
    (job,) = ended(shop, "refund", [{}])
    admin = Visitor(shop).sign_in(shop, "Åsa")
    admin.open(f"job?id={job.id}")
    admin.press("Reject", note="fraud?")
    job.retry()
    Harness(shop).drain()
    timeline = admin.open(f"job?id={job.id}").text.partition("Timeline")[2]
    order = ["Attempt 2", "Retried by the application", "Rejected by Åsa", "fraud?", "Attempt 1", "Queued"]
    assert sorted(order, key=timeline.index) == order
    store = shop.runtime.store

    def stored():
        return [record for record in store.scan([lanes.KEPT], 100) if job.id in record.key]

    assert len(stored()) == 2
    job.delete()
    assert stored() == []


def test_a_decision_whose_reply_was_lost_is_reported_as_made(shop, admin, monkeypatch):
    (job,) = ended(shop, "refund", [{}])
    admin.open("review")
    write = shop.runtime.store.write
    replies = iter([False])
    monkeypatch.setattr(shop.runtime.store, "write", lambda *args: write(*args) and next(replies, True))
    assert "1 job approved" in admin.press("Approve").text
    assert job.refresh().data.decisions == 1


def test_cancelling_a_running_job_claims_only_to_have_asked(shop, admin):
    @task
    def stubborn():
        admin.open(f"job?id={current_job().id}")
        return admin.press("Cancel").text

    job = stubborn.enqueue()
    Harness(shop).drain()
    assert job.refresh().state == "done"
    assert "1 running job asked to stop." in job.result
    assert "job cancelled" not in job.result


def test_work_that_cannot_start_is_not_said_to_be_on_its_way(shop, admin):
    task(name="limited", rate=(1, 3600))(lambda: None).enqueue()
    Harness(shop).drain()
    shop.pause("broken")
    for name, why in {"broken": "is paused", "limited": "rate limit", "unknown": "no handler"}.items():
        admin.open(f"job?id={shop.add_task_to_queue(name, delay=60).id}")
        notice = admin.press("Run now").text.partition("1 cannot start yet.")[2].partition(".")[0]
        assert why in notice


def test_an_emptied_last_page_leads_back_to_the_jobs_that_wait(shop, admin):
    ended(shop, "refund", [{}] * 26)
    admin.open("review")
    admin.click("Older")
    page = admin.press("Reject")
    assert "1 job rejected" in page.text
    assert page.text.count("Question") == 25


def test_going_back_keeps_the_selection(shop, admin):
    chosen = [job.id for job in ended(shop, "broken", [{}] * 3)][:2]
    admin.open("jobs")
    admin.press("Delete", id=chosen)
    assert sorted(admin.click("Go back").ticked) == chosen


def test_the_same_run_now_form_runs_a_schedule_once(shop):
    ran = []
    recurring(3600, name="digest")(lambda: ran.append(1))
    admin = Visitor(shop).sign_in(shop)
    seen = admin.open("schedules")
    admin.press("Run now: digest")
    Harness(shop).drain()
    assert "was queued since you looked" in admin.press("Run now: digest", on=seen).text
    Harness(shop).drain()
    assert ran == [1]


def test_an_old_resume_does_not_lift_a_new_pause(shop, admin, clock):
    shop.pause("broken")
    admin.open("tasks")
    shop.resume("broken")
    clock.advance(1)
    shop.pause("broken")
    assert "so it stays paused" in admin.press("Resume: broken").text
    assert "Resumed broken." in admin.press("Resume: broken").text


def test_confirmations_name_the_event_and_the_reach_of_its_pause(shop, admin, clock):
    on("sweep")(lambda folder: None)
    for delay, folder in (60, "tmp"), (120, "logs"):
        shop.schedule_single_event(clock() + delay, "sweep", [folder])
    listed = admin.open("schedules")
    deletion = admin.press("Delete: sweep").text
    assert all(words in deletion for words in ('["tmp"]', "2027-01-15 08:01:00 UTC"))
    pause = admin.press("Pause: sweep", on=listed).text
    assert all(words in pause for words in ("Pause every event of sweep?", "2 events"))
    assert "Resumed sweep." in admin.press("Resume: sweep", on=admin.press("Yes, pause")).text


def test_stop_says_how_many_went_and_is_final(shop, admin, small_steps):
    shop.add_tasks_to_queue("broken", [{}] * 10)
    admin.open("jobs?state=waiting")
    admin.press("Delete all matching…")
    go_on(admin)
    working = admin.press("Yes, delete")
    assert "4 jobs deleted. Stopped, with 6 jobs left alone." in admin.press("Stop").text
    assert "4 jobs deleted. Stopped" in admin.press("Continue", on=working).text  # a request that came late
    assert len(shop.find_jobs()) == 6


def test_stop_while_counting_changes_nothing(shop, admin, small_steps):
    shop.add_tasks_to_queue("broken", [{}] * 110)
    admin.open("jobs?state=waiting")
    assert "Counting the jobs" in admin.press("Delete all matching…").text
    assert "Stopped. Nothing was changed." in admin.press("Stop").text


def test_a_note_goes_to_each_job_that_is_decided(shop, admin, runs, small_steps):
    first, *others = ended(shop, "refund", [{}] * 10)
    admin.open("jobs?state=review")
    assert "Reject 1 job?" in admin.press("Reject", id=first.id).text
    admin.press("Yes, reject", note="fraud")
    assert first.refresh().error == "Rejected: fraud"
    admin.press("Approve all matching…")
    admin.press("Yes, approve", note="checked")
    go_on(admin)
    runs.clear()
    Harness(shop).drain()
    assert runs == ["checked"] * len(others)


def test_a_read_only_user_sees_no_controls(shop, monkeypatch):
    (failed,), (parked, _) = ended(shop, "broken", [{}]), ended(shop, "refund", [{}] * 2)
    waits = task(name="order")(lambda: current_job().wait_for("paid")).enqueue()
    Harness(shop).drain()
    bulk = actions.begin(shop.runtime, "approve", Filter(), 60)
    admin = Visitor(shop).sign_in(shop)

    def render(*args, **context):
        g.read_only = True
        return render_template(*args, **context)

    monkeypatch.setattr("pseudocron.dashboard.jobs.render_template", render)
    paths = ["jobs", "jobs?state=failed", "failures", "review", f"bulk?id={bulk.id}"]
    for path in paths + [f"job?id={job.id}" for job in (failed, parked, waits)]:
        page = admin.open(path)
        assert {label for form in page.forms for label in form["buttons"]} <= {"", "Search", "Sign out"}, path
        assert not page.job_ids and 'name="note"' not in page.html and "Decide several" not in page.text
        assert "Edit and retry" not in page.text
