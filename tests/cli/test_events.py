"""event and schedule."""

import pytest

from pseudocron import add_action, add_filter, recurring, remove_action
from pseudocron.admin import schedules
from pseudocron.log import logger
from pseudocron.model.errors import WrongState
from pseudocron.site.registry import registry


@pytest.fixture
def calls():
    seen = []
    for hook in ("ping", "pong", "my_execute_task_greet"):
        add_action(hook, lambda *args, hook=hook: seen.append((hook, *args)))
    recurring(600, name="digest")(lambda: seen.append(("digest",)))
    return seen


pytestmark = pytest.mark.usefixtures("calls")


def test_schedule_and_list(cli, clock):
    assert "(in 5 minutes), then hourly" in cli("event", "schedule", "ping", "+5m", "hourly").stdout
    cli("event", "schedule", "nobody", clock() - 5, "--args", '[1, "a"]')
    rows = cli.json("event", "list", "--fields", "hook,time,recurrence,args,status")
    assert [tuple(row.values()) for row in rows] == [
        ("nobody", clock() - 5, "Once", [1, "a"], "unhandled"),
        ("ping", clock() + 300, "Every hour", [], "ok"),
        ("digest", clock() + 600, "Every 10 minutes", [], "ok"),
    ]
    assert cli("event", "list", "--hook", "ping", "--field", "schedule").stdout == "hourly\n"
    assert "already recurs" in cli.error("event", "schedule", "ping", "now", "hourly", code=1)
    assert "within ten minutes" in cli.error("event", "schedule", "ping", code=1)
    assert "Did you mean 'daily'?" in cli.error("event", "schedule", "ping", "now", "dayly", code=2)
    assert "must be a list" in cli.error("event", "schedule", "ping", "--args", "{}", code=2)


def test_run_runs_only_what_was_named(cli, local_cron, clock, calls):
    local_cron.schedule_event(clock() + 60, "hourly", "ping", [1])
    local_cron.schedule_single_event(clock() + 60, "ping", [2])
    local_cron.schedule_single_event(clock(), "pong")
    local_cron.add_task_to_queue("greet")
    lines = cli("event", "run", "ping").stdout.splitlines()
    assert sorted(calls) == [("ping", 1), ("ping", 2)]
    assert lines == ["Ran ping in 0 ms.", "Ran ping in 0 ms.", "2 of 2 runs succeeded."]
    assert local_cron.next_scheduled("ping", [1]) == clock() + 60
    assert local_cron.next_scheduled("ping", [2]) is None
    assert "Did you mean 'ping'?" in cli.error("event", "run", "pingg", code=1)
    assert "Give hooks" in cli.error("event", "run", code=2)


def test_what_is_due_runs_once_and_moves_on(cli, local_cron, clock, calls):
    recurring(600, name="other")(lambda: calls.append(("other",)))
    local_cron.run_due()
    local_cron.schedule_event(clock() + 60, "hourly", "ping")
    local_cron.schedule_event(clock() + 7200, "daily", "pong")
    clock.advance(700)
    assert cli("event", "list", "--due-now", "--format", "count").stdout == "3\n"
    cli("event", "run", "--due-now", "--exclude", "other")
    assert sorted(calls) == [("digest",), ("ping",)]
    assert cli("event", "run", "--due-now").stdout == "Ran other in 0 ms.\n"
    assert cli("event", "run", "--due-now").stdout == "Nothing to run.\n"
    assert local_cron.run_due() == 0


def test_a_run_that_fails_or_cannot_start_is_told(cli, local_cron, clock, calls):
    add_action("broken", lambda: 1 / 0)
    for hook in ("broken", "nobody", "ping"):
        local_cron.schedule_event(clock() + 60, "hourly", hook)
    local_cron.pause("ping")
    assert "ZeroDivisionError" in cli("event", "run", "broken", code=1).stdout
    assert "unhandled" in cli.error("event", "run", "nobody", code=1)
    assert "paused" in cli.error("event", "run", "ping", code=1)
    assert "Skipped ping" in cli("event", "run", "--all", "--exclude", "broken").stderr
    assert calls == [("digest",)]


def test_delete_and_unschedule(cli, local_cron, clock):
    for args in ([1], ["1"], [2]):
        local_cron.schedule_event(clock() + 60, "hourly", "ping", args)
    for n in range(20):
        local_cron.schedule_single_event(clock() + n * 3600, "pong")
    assert cli("event", "delete", "ping", "--args", "[1]").stdout == "Deleted 1 event.\n"
    assert local_cron.next_scheduled("ping", ["1"])
    assert cli("event", "delete", "--due-now").stdout == "Deleted 1 event.\n"
    assert cli("event", "unschedule", "ping").stdout == "Unscheduled 2 events of ping.\n"
    assert "no event" in cli.error("event", "unschedule", "ping", code=1)
    assert cli("event", "delete", "--all").stdout == "Deleted 19 events.\n"
    assert cli("event", "list", "--format", "ids").stdout == "digest\n"


def test_a_schedule_is_run_paused_and_at_last_deleted(cli, local_cron, clock, calls):
    def row():
        (found,) = cli.json("schedule", "list", "--fields", "time,last_state,status")
        return tuple(found.values())

    cli("schedule", "run", "digest")
    assert row() == (clock() + 600, "done", "ok")
    cli("schedule", "pause", "digest")
    clock.advance(700)
    assert (row()[2], local_cron.run_due()) == ("paused", 0)
    assert cli("resume", "digest").stdout == "Resumed the schedule digest.\n"
    assert cli("schedule", "resume", "digest").stdout == "Not paused: digest.\n"
    clock.advance(700)
    assert row()[2] == "late"
    assert "still declared" in cli.error("schedule", "delete", "digest", code=1)
    remove_action("digest", registry.callbacks("digest")[0].function)
    assert row()[2] == "orphaned"
    assert cli("schedule", "delete", "--orphaned").stdout == "Deleted digest.\n"
    assert cli.json("schedule", "list") == []


def test_recurrences_include_those_that_a_filter_adds(cli):
    add_filter("cron_schedules", lambda known: {**known, "often": {"interval": 5, "display": "Often"}})
    assert cli.json("schedule", "recurrences")[0] == {"name": "often", "display": "Often", "interval": 5}


def test_preview_needs_no_app(shell, tmp_path):
    def times(expression, *more):
        words = "schedule", "preview", expression, "--from", "2027-03-27", "-n", 2, "--field", "local", *more
        return shell(*words).stdout.split()

    assert times("0 9 * * *", "--tz", "Europe/Berlin") == [
        "2027-03-27T09:00:00+01:00",
        "2027-03-28T09:00:00+02:00",
    ]
    assert times("90m") == ["2027-03-27T01:30:00+00:00", "2027-03-27T03:00:00+00:00"]
    assert times("twicedaily")[0] == "2027-03-27T12:00:00+00:00"
    assert shell("schedule", "preview", "0 9 * * 1-5").stdout.startswith("At 09:00 on Monday through Friday")
    assert "61" in shell.error("schedule", "preview", "61 * * * *", code=2)
    assert "Mars" in shell.error("schedule", "preview", "@daily", "--tz", "Mars", code=2)
    assert list(tmp_path.iterdir()) == []


def test_the_list_pages_and_its_refs_outlive_a_tick(local_cron, clock):
    runtime = local_cron.runtime
    for n in range(12):
        local_cron.schedule_event(clock() + 1 + n * 100, "hourly", "ping", [n])
    whole = schedules.list_schedules(runtime, limit=None).items
    pages = [schedules.list_schedules(runtime, limit=5, offset=start) for start in (0, 5, 10)]
    assert [item for page in pages for item in page.items] == whole
    assert {page.total for page in pages} == {13}
    clock.advance(2)
    local_cron.run_due()
    schedules.delete(runtime, whole[0].ref)
    assert local_cron.next_scheduled("ping", [0]) is None
    for ref in (whole[0].ref, "secret", "events:\0", ""):
        with pytest.raises(WrongState):
            schedules.run_now(runtime, ref)


def test_resuming_a_schedule_lifts_no_wider_pause(cli, local_cron, calls):
    cli("schedule", "pause", "digest")
    cli("pause", "digest")
    assert cli.json("status")["paused"] == [{"kind": kind, "name": "digest"} for kind in ("hook", "schedule")]
    assert "hook 'digest' is paused" in cli.error("schedule", "resume", "digest", code=1)
    assert cli.json("status")["paused"] == [{"kind": "hook", "name": "digest"}]


def test_mistakes_of_habit_get_a_pointer(cli, local_cron, calls):
    assert "now hourly" in cli.error("event", "schedule", "ping", "hourly", code=2)
    local_cron.run_due()
    for verb in "delete", "unschedule":
        assert "declared schedule" in cli.error("event", verb, "digest", code=1)


def test_run_names_what_it_cannot_run_and_keeps_errors_as_text(cli, local_cron, monkeypatch):
    monkeypatch.setattr(logger, "propagate", False)
    local_cron.add_task_to_queue("stranger")

    @local_cron.on("my_execute_task_shout")
    def shout(args):
        raise OSError("\x1b]0;title\x07")

    local_cron.add_task_to_queue("shout")
    log = cli("run").stderr
    assert "no handler: stranger." in log
    assert r"OSError: \x1b]0;title\x07" in log
