"""The page of tasks."""

from pseudocron import Fail, task
from pseudocron.testing import Harness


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
