from pseudocron import recurring, task
from pseudocron.site.registry import registry
from pseudocron.testing import Harness
from tests.dashboard.visitor import Visitor, flask_site


def test_run_now_leaves_the_next_tick_where_it_was(shop, admin):
    runs, harness = [], Harness(shop)
    recurring(3600, name="digest")(lambda: runs.append(1))
    harness.advance(600)
    assert "digest Every hour in 50 minutes" in admin.open("schedules").text
    assert "A run of digest was added" in admin.press("Run now: digest").text
    assert "already waiting or running" in admin.press("Run now: digest").text
    harness.drain()
    assert runs == [1]
    assert all(words in admin.open("schedules").text for words in ("in 50 minutes", "now Done"))


def test_pause_and_resume(shop, admin):
    recurring(60, name="digest")(lambda: None)
    admin.open("schedules")
    assert "Only this schedule is paused" in admin.press("Pause: digest").text
    assert "digest Paused" in admin.press("Yes, pause").text
    assert Harness(shop).advance(60) == 0
    admin.press("Resume: digest")
    assert Harness(shop).advance(60) == 1


def test_a_late_unhandled_event_is_marked_and_can_be_deleted(shop, admin, clock):
    shop.schedule_single_event(clock() + 60, "sweep", ["tmp"])
    clock.advance(960)
    assert all(words in admin.open("schedules").text for words in ("Unhandled", "15 minutes late", '["tmp"]'))
    assert "Delete sweep?" in admin.press("Delete: sweep").text
    assert shop.next_scheduled("sweep", ["tmp"])
    assert "No schedules yet" in admin.press("Yes, delete").text


def test_an_orphan_is_marked_and_can_only_be_deleted(shop, sqlite_address, clock):
    recurring(60, name="digest")(lambda: None)
    Harness(shop).advance(1)
    registry.schedules.clear()
    deployed = flask_site(clock=clock, **sqlite_address.settings)
    admin = Visitor(deployed).sign_in(deployed)
    assert "digest Orphaned" in admin.open("schedules").text
    assert "Run now" not in admin.page.text
    admin.press("Delete: digest")
    assert "No schedules yet" in admin.press("Yes, delete").text


def test_paging_and_search(shop, admin, clock):
    for number in range(60):
        shop.schedule_single_event(clock() + 60 + number, f"sweep_{number:02}")
    assert "sweep_50" not in admin.open("schedules").text
    assert "sweep_50" in admin.click("Later").text
    assert "51 to 60 of 60" in admin.page.text
    assert [name for name in admin.open("schedules?q=p_07").links if "sweep" in name] == ["sweep_07"]
    shop.schedule_single_event(clock() + 1, "other")
    assert all(words in admin.open("schedules?q=sweep&start=50").text for words in ("51 to 60 of 60", "p_50"))


def test_a_failing_schedule_is_shown_as_failing_in_its_own_zone(shop, admin):
    @recurring("0 9 * * *", tz="America/New_York", name="digest")
    def digest():
        raise OSError("no route")

    Harness(shop).advance(86_400)
    page = admin.open("schedules").text
    assert all(
        words in page for words in ("Failing 1 attempt failed", "no route", "09:00 in America/New_York")
    )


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
