"""Schedules in pseudocron.toml."""

import pytest

from pseudocron import PseudoCron, SettingsError, add_action, add_filter, recurring, task
from pseudocron.testing import Harness

HOUR = 3600


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pseudocron.toml"


CLEAN = """timezone = "Europe/Berlin"
[[schedules]]
hook = "h"
when = "0 10 * * *"
args = ["berlin", 1]
[[schedules]]
name = "second"
hook = "h"
when = "0 10 * * *"
tz = "UTC"
args = ["utc", 2]
"""


@pytest.mark.parametrize("text", [CLEAN, "\ufeff" + CLEAN.replace("\n", " \r\n").replace("0 10", " 0  10")])
def test_hook_when_tz_and_args(deploy, file, ran, text):
    file.write_bytes(text.encode())
    harness = Harness(deploy())
    add_action("h", lambda *args: ran.append(args))
    assert [harness.advance(HOUR) for _ in range(3)] == [1, 1, 0]
    assert ran == [("berlin", 1), ("utc", 2)]


def test_an_entry_overrides_the_code_that_has_its_name(deploy, file, ran):
    file.write_text('[[schedules]]\nhook = "digest"\nwhen = 7200')
    harness = Harness(deploy())
    recurring("hourly", name="digest")(lambda: ran.append(1))
    assert [harness.advance(HOUR) for _ in range(4)] == [0, 1, 0, 1]


@pytest.mark.parametrize(("args", "expected"), [("", "all"), ('args = [{kind = "some"}]', "some")])
def test_an_entry_can_fire_a_task(deploy, file, ran, args, expected):
    file.write_text(f'[[schedules]]\nhook = "my_execute_task_tidy"\nwhen = "hourly"\n{args}')
    harness = Harness(deploy())
    task(lambda kind="all": ran.append(kind), name="tidy")
    harness.advance(HOUR)
    assert ran == [expected]


def test_a_name_from_the_filter(file, sqlite_address, clock, ran):
    file.write_text('[[schedules]]\nhook = "h"\nwhen = "quarter"')
    add_filter("cron_schedules", lambda known: {**known, "quarter": {"interval": 900}})
    add_action("h", lambda: ran.append(1))
    assert Harness(PseudoCron(clock=clock, **sqlite_address.settings)).advance(900) == 1


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ('when = "hourlly"', "'h' in pseudocron.toml.*Did you mean 'hourly'"),
        ('when = "0 0 30 2 *"', "never"),
        ('when = "0 25 * * *"', "hour"),
        ("when = 0", "when must be positive"),
        ("when = true", "when must be"),
        ('when = "@daily"\ntz = "Mars"', "tz names an unknown time zone"),
        ("", "'when' is missing"),
    ],
)
def test_a_bad_entry_is_an_error_at_start(deploy, file, lines, cause):
    file.write_text(f'[[schedules]]\nhook = "h"\n{lines}')
    with pytest.raises(SettingsError, match=cause):
        deploy()


@pytest.mark.parametrize("when", ["DAILY", " Daily ", "@DAILY", "0 8 * * MON-SUN"])
def test_when_may_be_in_any_case(deploy, file, when):
    file.write_text(f'[[schedules]]\nhook = "h"\nwhen = "{when}"')
    harness = Harness(deploy())
    add_action("h", lambda: None)
    assert sum(harness.advance(HOUR) for _ in range(24)) == 1


def test_names_that_differ_only_in_case_must_be_spelled_exactly(file, sqlite_address, clock):
    add_filter("cron_schedules", lambda known: {**known, "Daily": {"interval": 900}})
    add_action("h", lambda: None)
    file.write_text('[[schedules]]\nhook = "h"\nwhen = "DAILY"')
    with pytest.raises(SettingsError, match="could be 'daily' or 'Daily'"):
        PseudoCron(clock=clock, **sqlite_address.settings)
    file.write_text('[[schedules]]\nhook = "h"\nwhen = "Daily"')
    assert Harness(PseudoCron(clock=clock, **sqlite_address.settings)).advance(900) == 1
