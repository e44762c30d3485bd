"""WP-Cron's functions give WordPress's answers."""

import json
import random
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from pseudocron import InvalidInput, add_action, add_filter, get_schedules, remove_action
from tests.support.schedules import list_events

SEQUENCES = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data/wp-cron-calls.jsonl").read_text().splitlines()
]
TIMED = ("schedule_event", "schedule_single_event", "unschedule_event")
INTERVALS = {"every_minute": 60, "hourly": 3600, "daily": 86_400}


def test_recorded_answers(local_cron, clock):
    now = clock()
    for number, sequence in enumerate(SEQUENCES, 1):
        for step in sequence:
            call, args, expected = step["call"], list(step["with"]), step["gives"]
            if call in TIMED:
                args[0] += now
            if call == "next_scheduled" and expected is not None:
                expected += int(now)
            answer = getattr(local_cron, call)(*args)
            assert (answer, type(answer)) == (expected, type(expected)), f"line {number}: {step}"
        local_cron.unschedule_hook("a")
        local_cron.unschedule_hook("b")
        assert set(local_cron.runtime.store.lanes("")) <= {"expiring"}  # which is pruned


class Model:
    """WordPress's rules over a plain list of (time, hook, args, schedule)."""

    def __init__(self, clock):
        self.clock, self.events = clock, []

    def like(self, hook, args):
        return sorted((one for one in self.events if one[1:3] == (hook, repr(args))), key=lambda one: one[0])

    def remove(self, doomed):
        self.events = [one for one in self.events if one not in doomed]
        return len(doomed)

    def schedule_single_event(self, at, hook, args):
        now = self.clock()
        low, high = 0 if at < now + 600 else at - 600, now + 600 if at < now else at + 600
        if any(low <= one[0] <= high for one in self.like(hook, args)):
            return False
        self.events.append((at, hook, repr(args), None))
        return True

    def schedule_event(self, at, schedule, hook, args):
        if any(one[3] == schedule for one in self.like(hook, args)):
            return False
        self.unschedule_event(at, hook, args)
        self.events.append((at, hook, repr(args), schedule))
        return True

    def unschedule_event(self, at, hook, args):
        return self.remove([one for one in self.like(hook, args) if one[0] == at]) > 0

    def clear_scheduled_hook(self, hook, args):
        return self.remove(self.like(hook, args))

    def unschedule_hook(self, hook):
        return self.remove([one for one in self.events if one[1] == hook])

    def next_scheduled(self, hook, args):
        return next((one[0] for one in self.like(hook, args)), None)

    def run(self):
        now = self.clock()
        due = [one for one in self.events if one[0] <= now]
        self.remove(due)
        for at, hook, args, schedule in due:
            if interval := INTERVALS.get(schedule):
                self.events.append((now + interval - (now - at) % interval, hook, args, schedule))
        return sorted(one[1:3] for one in due)


def test_random_calls_agree_with_a_model(cron, clock, address, ran):
    dice, model, longest = random.Random(address.kind), Model(clock), 0
    for hook in "ab":
        add_action(hook, lambda *args, hook=hook: ran.append((hook, repr(list(args)))))
    for _ in range(600 if address.kind == "sqlite" else 150):
        # Mostly one hook and args, so that its list grows long.
        hook, args = (
            ("a", []) if dice.random() < 0.7 else (dice.choice("ab"), dice.choice([[1], ["1"], [True]]))
        )
        at = int(clock()) + dice.randint(-3, dice.choice([4, 300])) * 300 + dice.choice([-1, 0, 0, 1])
        known = dice.choice([at, *(one[0] for one in model.like(hook, args))])
        calls = {
            "schedule_single_event": (50, [at, hook, args]),
            "schedule_event": (5, [known, dice.choice(list(INTERVALS)), hook, args]),
            "unschedule_event": (8, [known, hook, args]),
            "next_scheduled": (10, [hook, args]),
            "clear_scheduled_hook": (0.7, [hook, args]),
            "unschedule_hook": (0.3, [hook]),
            "run": (4, []),
        }
        [call] = dice.choices(list(calls), [weight for weight, _ in calls.values()])
        if call == "run":
            clock.advance(dice.choice([1, 700, 9000]))
            ran.clear()
            cron.run_due()
            assert sorted(ran) == model.run()
            listed = [(one.timestamp, one.hook, repr(one.args), one.schedule) for one in list_events(cron)]
            assert sorted(listed, key=hash) == sorted(model.events, key=hash)
        else:
            assert getattr(cron, call)(*calls[call][1]) == getattr(model, call)(*calls[call][1]), call
        longest = max(longest, len(model.like("a", [])))
    assert longest > 10  # past what the head of a list holds
    for hook in "ab":
        assert cron.unschedule_hook(hook) == model.unschedule_hook(hook)
    assert not any(map(cron.runtime.store.lanes, ("live|", "events|", "spilled|")))


def test_args_are_compared_by_value_and_type(local_cron, clock):
    different = [
        [],
        [1],
        ["1"],
        [1.0],
        [True],
        [None],
        [[1]],
        [1, 2],
        [2, 1],
        [Decimal(1)],
        [{"a": 1, "b": 2}],
    ]
    assert all(local_cron.schedule_single_event(clock() + 60, "h", args) for args in different)
    assert not local_cron.schedule_single_event(clock() + 60, "h", ({"b": 2, "a": 1},))
    assert local_cron.clear_scheduled_hook("h") == 1
    assert local_cron.unschedule_hook("h") == len(different) - 1


def test_a_time_that_was_read_back_names_its_event(local_cron, clock):
    local_cron.schedule_event(clock() + 0.1234567, "hourly", "h", ["x"])
    event = local_cron.get_scheduled_event("h", ["x"])
    assert (event.hook, event.schedule, event.args, event.interval) == ("h", "hourly", ["x"], 3600)
    assert local_cron.get_scheduled_event("h", ["x"], datetime.fromtimestamp(event.timestamp, UTC)) == event
    assert local_cron.get_scheduled_event("h", ["x"], clock()) is None
    assert local_cron.unschedule_event(local_cron.next_scheduled("h", ["x"]), "h", ["x"])


@pytest.mark.parametrize(("offset", "expected"), [(-40, 3560), (-7300, 3500), (0, 3600), (500, 3600)])
def test_reschedule_keeps_a_late_events_phase(local_cron, clock, offset, expected):
    local_cron.schedule_event(clock() + offset, "hourly", "h")
    assert local_cron.reschedule_event(clock() + offset, "hourly", "h")
    assert local_cron.next_scheduled("h") == clock() + expected
    assert local_cron.clear_scheduled_hook("h") == 1


def test_an_event_keeps_its_interval_when_its_schedules_name_is_gone(local_cron, clock, ran):
    def add(schedules):
        return {**schedules, "five": {"interval": 300, "display": "Every five minutes"}}

    add_filter("cron_schedules", add)
    add_action("h", lambda: ran.append(1))
    assert set(get_schedules()) == {"five", "every_minute", "hourly", "twicedaily", "daily", "weekly"}
    local_cron.schedule_event(clock(), "five", "h")
    remove_action("cron_schedules", add)
    local_cron.run_due()
    assert ran == [1]
    assert local_cron.reschedule_event(clock(), "five", "h")
    assert (local_cron.next_scheduled("h"), local_cron.get_schedule("h")) == (clock() + 300, "five")


@pytest.mark.parametrize(
    ("added", "cause"),
    [(None, "must return"), ({"x": {"interval": 0}}, "'x' must be positive"), ({"x": 5}, "interval of")],
)
def test_a_bad_filter_is_named(added, cause):
    add_filter("cron_schedules", lambda _: added)
    with pytest.raises(InvalidInput, match=cause):
        get_schedules()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((0, "hourlly", "h"), "recurrence.*Did you mean 'hourly'"),
        ((0, 60, "h"), "recurrence must be a str"),
        ((-1, "hourly", "h"), "when must lie"),
        ((datetime(2030, 1, 1), "hourly", "h"), "when is a naive"),
        ((1.8e12, "hourly", "h"), "milliseconds"),
        ((0, "hourly", ""), "hook must not be empty"),
        ((0, "hourly", "h", "text"), "list or tuple"),
        ((0, "hourly", "h", [object()]), r"args\[0\]"),
    ],
)
def test_bad_input_raises(local_cron, args, cause):
    with pytest.raises(InvalidInput, match=cause):
        local_cron.schedule_event(*args)
    assert local_cron.next_scheduled("h") is None
