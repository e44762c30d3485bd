"""What each attempt did, in the order of one clock."""

from contextlib import suppress

from pseudocron import ChildFailed, Fail, current_job, task
from pseudocron.testing import Harness


def in_order(text, *parts):
    for part in parts:
        assert part in text
        text = text.partition(part)[2]
    return True


def test_each_attempt_has_its_own_steps_log_and_failure(shop, admin, clock):
    failing = ["charge", "ship"]

    def work(name):
        clock.advance(1)
        current_job().log.info("about to %s %s end", name, "." * 3000)
        if failing and failing[0] == name:
            raise Fail(f"{failing.pop(0)} is down")

    @task
    def order():
        with suppress(ZeroDivisionError):
            current_job().step("coupon", lambda: 1 / 0)
        for name in "reserve", "charge", "ship":
            current_job().step(name, work, name)

    job = order.enqueue()
    for _ in range(2):
        Harness(shop).drain()
        job.retry()  # which starts `job.attempts` again
    Harness(shop).drain()
    assert in_order(
        admin.open(f"job?id={job.id}").text,
        *("Attempt 3 Done", "about to ship", "Step ship", "Retried by"),
        *("Attempt 2 Error", "about to charge", "Step charge", "about to ship", "In the step ship: "),
        *(
            "Attempt 1 Error",
            "Step coupon raised ZeroDivisionError",
            "08:00:01.000",
            "about to reserve",
            ". end",
        ),
        *("Step reserve", "08:00:02.000", "about to charge", "In the step charge: ", "charge is down"),
    )


def test_a_map_is_one_entry(shop, admin):
    @task
    def part():
        raise Fail("no")

    @task
    def split():
        with suppress(ChildFailed):
            current_job().map("caught", part, [{}])
        current_job().map("pages", part, [{}, {}])

    job = split.enqueue()
    Harness(shop).drain()
    text = admin.open(f"job?id={job.id}").text
    assert in_order(
        text, "In the map pages:", "Map pages 2 children", "Map caught 1 child of part; 1 did not"
    )
    assert "Step " not in text


def test_one_of_several_messages_is_sent_and_kept_in_the_history(shop, admin):
    job = task(name="order")(lambda: current_job().wait_for_any("paid", "refused")).enqueue()
    Harness(shop).drain()
    assert "Waits for the message paid or refused" in admin.open(f"job?id={job.id}").text
    assert admin.press("Send").status == 400
    assert "no longer waits for the message other" in admin.press("Send", message="other").text
    admin.press("Send", message="refused", value='{"pin": "4711"}')
    Harness(shop).drain()
    assert job.refresh().result == ["refused", {"pin": "4711"}]
    timeline = admin.open(f"job?id={job.id}").text.partition("Timeline")[2]
    assert in_order(
        timeline, "paid or refused got refused", "Sent the message 'refused' by someone", "Attempt 1"
    )
    assert '"4711"' not in timeline
