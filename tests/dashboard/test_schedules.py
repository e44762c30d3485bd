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


def users(*keys, name="digest"):
    """Each is due a minute after the one before."""
    found = task(name=name)(lambda: None)
    for place, key in enumerate(keys, 1):
        found.schedule(60 * place, key=key)
    return found


def listed(page):
    return [text for text, href in page.links.items() if href.startswith("jobs?")]


def test_a_users_schedule_is_found_by_its_key_in_any_case(admin):
    users(17, "Ada@Example.com", 7, "di")
    users(7, name="bill")
    searches = {
        "7": ["bill:7", "digest:7", "digest:17"],
        "ada@example.COM": ["digest:Ada@Example.com"],
        "DIGEST:ada": ["digest:Ada@Example.com"],
        "di": ["digest:di", "digest:17", "digest:Ada@Example.com", "digest:7"],
        "execute": [],
        "%00": [],
    }
    assert {text: listed(admin.open(f"schedules?q={text}")) for text in searches} == searches
    assert admin.open("schedules?q=17").links["digest:17"] == "jobs?schedule=digest%3A17"


def test_a_search_reads_a_bounded_number_and_says_that_there_are_more(any_shop, monkeypatch):
    monkeypatch.setattr("pseudocron.admin.schedules.SEARCHED", 2)
    admin = Visitor(any_shop).sign_in(any_shop)
    users("Ada", "Bob", "Cy", "Adam", "ada")
    assert listed(admin.open("schedules?q=ada")) == ["digest:Ada", "digest:ada"]
    assert listed(admin.click("Search further")) == ["digest:Adam"]
    assert "No more schedules match" in admin.click("Search further").text
    assert "Search further" not in admin.page.links
    assert "No match so far" in admin.open("schedules?q=CY").text
    assert len(listed(admin.open("schedules?q=digest"))) == 5
    assert admin.open("schedules?q=a&after=9999999999999999-x").status == 200


def test_one_user_is_paused_and_resumed_while_the_task_is_paused(shop, admin):
    users(7, 8, 9)
    shop.pause("digest")
    assert "digest:7 Task paused" in admin.open("schedules").text
    for key in 7, 8:
        admin.press(f"Pause: digest:{key}")
        admin.press("Yes, pause")
    assert listed(admin.click("Paused")) == ["digest:7", "digest:8"]
    assert "Resumed digest:8. The task 'digest' is paused" in admin.press("Resume: digest:8").text
    assert Harness(shop).advance(180) == 0
    shop.resume("digest")
    Harness(shop).drain()
    assert {job.data.schedule for job in shop.find_jobs()} == {"digest:8", "digest:9"}


def test_the_paused_filter_covers_every_kind(shop, admin, clock):
    for name in "held", "free":
        recurring(60, name=name)(lambda: None)
        shop.schedule_single_event(clock() + 90, f"{name}_event")
    users(7)
    shop.pause("held_event")
    admin.open("schedules")
    admin.press("Pause: held")
    admin.press("Yes, pause")
    assert listed(admin.open("schedules?paused=1")) == ["held", "held_event"]
    assert listed(admin.open("schedules?paused=1&q=event")) == ["held_event"]
    assert "Resumed held_event." in admin.press("Resume: held_event").text
