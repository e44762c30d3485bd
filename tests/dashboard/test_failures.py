"""Which errors share a group, and the page that lists the groups."""

from types import SimpleNamespace

import pytest

from pseudocron import Fail, task
from pseudocron.admin.jobs import error_pattern
from pseudocron.testing import Harness
from tests.dashboard.visitor import Visitor


def patterns(form, values):
    return {error_pattern(SimpleNamespace(data=SimpleNamespace(error=form % one))) for one in values}


@pytest.mark.parametrize(
    "form",
    [
        "SMTPRecipientsRefused: {'ada@example.com': (%s, b'4.2.1 refused')}",
        "SMTPDataError %s (its text is left out)",
        "ada@example.com: %s refused",
        "SMTP %s-5.1.1 refused",
        "HTTPStatusError: Error '%s' for url 'https://example.com/orders/7'",
        "RuntimeError: the partner answered %s.",
        "ApiError: status_code=%s, invalid",
        "ValueError: invalid %s",
        'ApiError: {"status":%s,"id":7}',
        "RuntimeError: " + "a long story " * 30 + "%s",
    ],
)
def test_codes_tell_errors_apart(form):
    assert len(patterns(form, [450, 550, 503, 400])) == 4


def test_named_codes_and_classes_tell_errors_apart():
    for form in ("OSError: [Errno %s] no", "CalledProcessError: exit status %s.", "S%sError: no"):
        assert len(patterns(form, [2, 3, 111])) == 3


@pytest.mark.parametrize(
    "form",
    [
        "No order #%s",
        "HTTP 404 for https://example.com/orders/%s",
        "No order with id %s",
        "DoesNotExist: order_id=%s",
        "KeyError: {'id': %s}",
        "SMTP 550 for %s@example.com",
        "No file report-%s.pdf",
        "Took %s.25 s, for 1,450 rows",
        "Order #%s " + "is a long story " * 30,
    ],
)
def test_ids_do_not(form):
    assert len(patterns(form, [7, 450, 503, 12_345])) == 1


def test_bare_ids_do_not_unless_they_look_like_codes():
    assert patterns("No order %s", [7, 123, 999, 4500, "ab12-450", "1,450"]) == {"No order …"}


@pytest.fixture
def fail(_isolated, clock, monkeypatch):
    monkeypatch.setattr("pseudocron.admin.failures.BATCH", 5)
    monkeypatch.setattr("pseudocron.dashboard.jobs.SEARCH_TIME", 0)

    def broken(why, to=""):
        raise Fail(why)

    task(name="mail")(broken), task(name="sync")(lambda why: broken(why))

    def fail(cron, why, count=1, name="mail", **args):
        added = cron.add_tasks_to_queue(name, [{"why": why, **args}] * count)
        Harness(cron).drain()
        clock.advance(1)
        return added

    return fail


def counted(visitor):
    while "Go on" in visitor.page.links:
        visitor.click("Go on")
    return visitor.page.text


def test_a_large_group_hides_no_other(any_shop, fail):
    fail(any_shop, "Disk full", name="sync")
    fail(any_shop, "SMTP 450", 26)
    fail(any_shop, "SMTP 550", 2)
    fail(any_shop, "SMTP 450", 10)
    admin = Visitor(any_shop).sign_in(any_shop)
    assert all(row in admin.open("failures").text for row in ("SMTP 450 mail 5+", "Disk full sync 1+"))
    text = counted(admin)
    assert all(row in text for row in ("SMTP 450 mail 36 ", "SMTP 550 mail 2 ", "Disk full sync 1 "))


def test_a_full_page_leads_to_the_other_groups(shop, admin, fail, monkeypatch):
    monkeypatch.setattr("pseudocron.dashboard.jobs.GROUPS", 2)
    for why in ("third", "second", "first"):
        fail(shop, why)
    assert "third" not in admin.open("failures").text
    older = admin.click("Older").text
    assert ("third mail 1+" in older, "second mail" in older) == (True, False)


def test_a_count_starts_again_if_a_job_that_it_stands_on_goes(shop, admin, fail):
    *_, newest = fail(shop, "SMTP 450", 12)
    admin.open("failures")
    newest.delete()
    assert "SMTP 450 mail 11 " in counted(admin)


def test_a_search_inside_a_group_stays_there(shop, admin, fail):
    (inside,), (outside,) = fail(shop, "SMTP 550", to="ada"), fail(shop, "SMTP 450", to="ada")
    fail(shop, "SMTP 550", to="bob")
    admin.open("failures")
    group = admin.open(
        next(attrs["href"] for _, attrs in admin.page.tags if "error=" in attrs.get("href", ""))
    )
    (form,) = (form for form in group.forms if "Search" in form["buttons"])
    kept = "&".join(f"{name}={value}" for name, value in form["fields"])
    assert admin.open(f"jobs?{kept}&q={outside.id}").job_ids == []
    assert admin.open(f"jobs?{kept}&q=ada").job_ids == [inside.id]
    assert len(admin.click("Any error").job_ids) == 2
