import os

from pseudocron import Fail, task
from pseudocron.testing import Harness


def test_charts_add_up_what_ran_in_the_chosen_span(shop, admin):
    @task
    def mail(fails=False):
        if fails:
            raise Fail("bad address")

    mail.enqueue_many([{}] * 5)
    Harness(shop).advance(40)
    Harness(shop).advance(2 * 3600)
    mail.enqueue_many([{}, {}, {"fails": True}])
    Harness(shop).advance(3)
    page = admin.open()
    assert all(words in page.text for words in ("2 done", "1 failed attempt", "3 seconds at worst", "Done 7"))
    assert all(words in admin.click("24 hours").text for words in ("7 done", "40 seconds at worst"))
    assert "bad address" in admin.click("Show").text


def test_overdue_work_is_the_headline(shop, admin, clock):
    task(name="mail")(lambda: None).enqueue()
    clock.advance(3600)
    assert "Work is not getting done" in admin.open().text
    Harness(shop).drain()
    assert "Everything is working" in admin.open().text


def test_a_live_runner_is_listed(shop, admin):
    job = task(name="look")(lambda: admin.open().text).enqueue()
    Harness(shop).drain()
    assert f"pid {os.getpid()} call" in job.refresh().result
    assert "None right now" in admin.open().text


def test_a_paused_queue_or_task_can_be_resumed(shop, admin):
    task(name="mail")(lambda: None).using(queue="slow").enqueue()
    shop.pause("mail")
    shop.pause(queue="slow")
    admin.open()
    for name, runs in (("mail", 0), ("slow", 1)):
        admin.press(f"Resume: {name}")
        assert Harness(shop).drain() == runs


def test_time_spent_paused_is_not_overdue(shop, admin, clock):
    task(name="mail")(lambda: None).enqueue()
    shop.pause(queue="default")
    clock.advance(3600)
    admin.open()
    assert "Everything is working" in admin.press("Resume: default").text
    clock.advance(600)
    assert "Nothing is running mail, due 10 minutes ago" in admin.open().text
    assert len(admin.click("Show").job_ids) == 1
