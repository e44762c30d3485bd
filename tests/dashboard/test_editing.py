"""Editing a job's args for its retry."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from pseudocron import Fail, InvalidInput, on, task
from pseudocron.admin import editing
from pseudocron.monitor.display import MASK
from pseudocron.testing import Harness

SAVE = "Retry with these args"
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
A, B = ({"host": host, "token": f"secret-{host}"} for host in "ab")
SHOWN_A, SHOWN_B = ({"host": host, "token": MASK} for host in "ab")


@pytest.fixture
def failed(shop):
    @task
    def mail(to: str, on: date | None = None, extra=None):
        raise Fail("no such address")

    def failed(**args):
        job = mail.enqueue(**{"to": "ada@exmaple.com"} | args)
        Harness(shop).drain()
        return job.refresh()

    return failed


@pytest.mark.parametrize(
    ("old", "typed", "new"),
    [
        ({"a": [A], "n": 1}, {"a": [SHOWN_A], "n": True}, {"a": [A], "n": True}),
        ([A, B], [SHOWN_B, SHOWN_A], [B, A]),
        ([A, B], [SHOWN_B], [B]),
        ([A, B], [SHOWN_A, SHOWN_B | {"host": "c"}], [A, B | {"host": "c"}]),
        (A, {"host": "a", "token": "new"}, {"host": "a", "token": "new"}),
        ({"auth": A, "n": 1}, {"auth": MASK}, {"auth": A}),
        (["db://u:pw@h", 1], [f"db://u:{MASK}@h", 2], ["db://u:pw@h", 2]),
        ([["Cookie", "c"], 1], [["Cookie", MASK]], [["Cookie", "c"]]),
        ([NOON, NOON, 1], [NOON.isoformat()] * 2, [NOON, NOON]),
        ({"sum": Decimal("1.50")}, {"sum": "2.50"}, {"sum": Decimal("2.50")}),
    ],
)
def test_what_was_not_edited_keeps_its_secret_and_its_type(shop, failed, old, typed, new):
    job = failed(extra=old)
    assert editing.retry(shop.runtime, job, {"to": "ada", "extra": typed}, "bo").done
    assert repr(job.refresh().args["extra"]) == repr(new)


@pytest.mark.parametrize(
    ("old", "typed"),
    [
        (A, {"host": "a", "note": MASK}),
        (A, {"host": "a", "token": MASK[1:]}),
        ("db://u:pw@h", f"db://u:{MASK}@other"),
        ([{"token": "1"}, {"token": "2"}], [{"token": MASK}]),
        ([A, B], [SHOWN_B | {"host": "c"}]),
        (["Cookie", "c"], ["Note", MASK]),
        (None, {"deep": [MASK]}),
    ],
)
def test_a_mask_that_was_changed_or_moved_is_refused(shop, failed, old, typed):
    job = failed(extra=old)
    with pytest.raises(InvalidInput, match=r'args\["extra"\].* holds a mask'):
        editing.retry(shop.runtime, job, {"to": "ada", "extra": typed}, "bo")
    assert job.refresh().state == "failed"


def test_the_form_keeps_what_was_typed_and_the_history_has_the_old_args(shop, admin, failed):
    job = failed(on=date(2030, 1, 1), extra=A)
    admin.open(f"job?id={job.id}")
    assert "secret-a" not in admin.click("Edit and retry").html
    for typed, why in {
        "<b>": "not JSON",
        '{"to": 7}': "must be str",
        '{"to": "a", "cc": 1}': "unexpected keyword argument 'cc'",
        '{"to": "a", "on": "soon"}': "mail()",
        "[]": "takes its args by name",
    }.items():
        page = admin.press(SAVE, args=typed)
        assert (page.status, typed in page.text, why in page.text) == (400, True, True), page.text
    typed = json.dumps({"to": "ada@example.com", "on": "2030-02-02", "extra": SHOWN_A})
    form, page = admin.page, admin.press(SAVE, args=typed)
    assert job.refresh().args == {"to": "ada@example.com", "on": date(2030, 2, 2), "extra": A}
    assert all(words in page.text for words in ("Edited and retried by someone", "Old args", "exmaple"))
    assert "secret-a" not in page.html
    assert "changed since you saw it" in admin.press(SAVE, on=form, args=typed).text
    Harness(shop).drain()
    page = admin.press(SAVE, on=form, args='{"to": "cy"}')
    assert (page.status, '{"to": "cy"}' in page.text, job.refresh().state) == (409, True, "failed")


def test_args_that_were_left_alone_are_no_edit(admin, failed):
    job = failed(extra=[A, "\u202e"])
    admin.open(f"job?id={job.id}&edit=1")
    assert "Edited" not in admin.press(SAVE, args=editing.editable(job)).text
    assert ("\u202e" in editing.editable(job), job.refresh().state) == (False, "waiting")


def test_args_that_no_form_can_hold(admin, failed):
    assert "too large for this form" in admin.open(f"job?id={failed(extra='é' * 20_000).id}&edit=1").text


def test_the_run_of_an_event_takes_a_list(shop, clock):
    @on("sweep")
    def sweep(days: int):
        raise Fail("no")

    shop.schedule_single_event(1_800_000_000, "sweep", [1])
    Harness(shop).drain()
    (job,) = shop.find_jobs()
    for typed in {"days": 2}, [1, 2]:
        with pytest.raises(InvalidInput):
            editing.retry(shop.runtime, job, typed, "bo")
    editing.retry(shop.runtime, job, [2], "bo")
    assert job.refresh().args == [2]
