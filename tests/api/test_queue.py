"""Queueing jobs by name, and finding them."""

import inspect
import logging
import math
import random
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from flask import Flask

from pseudocron import (
    InvalidInput,
    PseudoCron,
    UnknownHook,
    add_task_to_queue,
    add_tasks_to_queue,
    find_jobs,
    get_job,
    on,
    run_due,
    task,
)
from pseudocron.testing import Harness


def collect(name="note", **options):
    seen = []
    on(f"my_execute_task_{name}", **options)(seen.append)
    return seen


def test_a_task_fires_its_hook_and_leaves_a_record(cron, clock):
    on("my_execute_task_double")(lambda args: args["n"] * 2)
    job = add_task_to_queue("double", {"n": 21})
    assert (job.name, job.state, job.attempts, job.args) == ("double", "waiting", 0, {"n": 21})
    clock.advance(5)

    assert run_due() == 1

    job = get_job(job.id)
    assert (job.state, job.attempts, job.result, job.error, job.args) == ("done", 1, 42, None, {"n": 21})
    assert job.created_at + timedelta(seconds=5) == job.started_at == job.finished_at == clock.now
    assert [(one.number, one.outcome) for one in job.history] == [(1, "done")]
    assert run_due() == 0


def test_args_come_back_as_they_went_in(cron):
    seen = collect()
    args = {
        "at": datetime.now(UTC),
        "day": date.today(),
        "id": uuid4(),
        "sum": Decimal("1.10"),
        "l": [[], {}],
    }
    many = [args, None, [], 0, "", "\0 ☃", 2**70, {"text": "x" * 900_000}]
    add_tasks_to_queue("note", many)
    Harness().drain()
    assert seen == [args, {}, *many[2:]]


def test_lower_priority_numbers_run_first_then_the_order_of_becoming_due(address, clock):
    PseudoCron(threads=1, clock=clock, **address.settings)
    seen, rng = [], random.Random(1)
    for name in "abc":
        on(f"my_execute_task_{name}")(seen.append)
    plan = [(rng.randint(-2, 2), rng.randint(0, 5), index) for index in range(150)]
    for entry in plan:
        add_task_to_queue(rng.choice("abc"), entry, priority=entry[0], delay=entry[1], queue=rng.choice("xy"))
    clock.advance(5)
    assert run_due() == 150
    assert seen == [list(entry) for entry in sorted(plan)]


def test_a_job_waits_for_its_time(cron, clock):
    seen = collect()
    add_task_to_queue("note", "delay", delay=timedelta(minutes=1))
    add_task_to_queue("note", "datetime", run_at=clock.now + timedelta(minutes=2))
    add_task_to_queue("note", "seconds", run_at=clock() + 180)
    for expected in ("delay", "datetime", "seconds"):
        clock.advance(59)
        assert run_due() == 0
        clock.advance(1)
        assert (run_due(), seen[-1]) == (1, expected)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("name", "args", "options", "cause"),
    [
        ("note", {"a": {1}}, {}, "set"),
        ("note", {"a": object()}, {}, "object"),
        ("note", "x" * 1_100_000, {}, "MB"),
        ("note", nested(101), {}, "100"),
        ("note", [math.nan], {}, "NaN"),
        ("note", [datetime(2030, 1, 1)], {}, "naive"),
        ("", None, {}, "empty"),
        ("x" * 192, None, {}, "191"),
        (["note"], None, {}, "name"),
        ("note", None, {"run_at": datetime(2030, 1, 1)}, "naive"),
        ("note", None, {"delay": math.nan}, "delay"),
        ("note", None, {"delay": -1}, "delay"),
        ("note", None, {"delay": 1, "run_at": 1}, "not both"),
        ("note", None, {"priority": "high"}, "priority"),
        ("note", None, {"prority": 1}, "Did you mean 'priority'"),
        ("note", None, {"max_attempts": 0}, "max_attempts"),
        ("note", None, {"queue": ""}, "queue"),
        ("note", None, {"unique": ""}, "unique"),
        ("note", None, {"unique_for": 5}, "needs a unique key"),
        ("note", None, {"expires": 0}, "expires"),
        ("note", None, {"after": 7}, "after="),
        ("note", None, {"session": object()}, "SQLAlchemy Session"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_its_cause_and_stores_nothing(local_cron, name, args, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        add_task_to_queue(name, args, **options)
    assert find_jobs() == []


def test_a_batch_with_one_bad_item_stores_nothing(local_cron):
    with pytest.raises(InvalidInput, match=r"many_args\[2\]"):
        add_tasks_to_queue("note", [1, 2, {3}])
    with pytest.raises(InvalidInput, match="list"):
        add_tasks_to_queue("note", {"to": "ada"})
    assert add_tasks_to_queue("note", []) == find_jobs() == []


def test_names_compare_exactly(cron):
    names = ["mail", "Mail", "mail ", "maíl", "a|b", "a%7Cb", "邮件", "😀" * 191]
    seen = {name: collect(name) for name in names}
    for name in names:
        add_task_to_queue(name, name, queue=name[:64], unique=name)
    assert run_due() == len(names)
    assert seen == {name: [name] for name in names}
    assert all([job.name for job in find_jobs(name=name)] == [name] for name in names)


def test_an_unknown_task_waits_and_the_log_names_the_nearest(local_cron, caplog):
    collect("send_email")
    job = add_task_to_queue("send_emial")
    assert (run_due(), job.refresh().state) == (0, "waiting")
    assert caplog.record_tuples[-1][1] == logging.WARNING
    assert "Did you mean 'send_email'?" in caplog.text
    seen = collect("send_emial")
    assert (run_due(), seen) == (1, [{}])


def test_an_unknown_task_is_an_error_in_testing_unless_the_app_only_produces():
    app, producer = Flask("app"), Flask("producer")
    app.testing = producer.testing = True
    with pytest.raises(UnknownHook, match="produce_only"):
        PseudoCron(app).add_task_to_queue("elsewhere")
    assert PseudoCron(producer, produce_only=True).add_task_to_queue("elsewhere").state == "waiting"


def test_paging_visits_each_match_once(cron):
    collect("a")
    ran = add_tasks_to_queue("a", range(25))
    run_due()
    waiting = add_tasks_to_queue("a", range(12), queue="slow")
    add_tasks_to_queue("b", range(5))

    def everything(**filters):
        page = find_jobs(limit=6, **filters)
        found = list(page)
        while page.cursor:
            page = find_jobs(limit=6, cursor=page.cursor, **filters)
            found += page
        return found

    assert everything(name="a") == (ran + waiting)[::-1]
    assert everything(state="done") == ran[::-1]
    assert everything(queue="slow") == waiting[::-1]
    assert [job.args for job in everything(name="a", state=["done", "failed"], text=ran[7].id)] == [7]
    assert find_jobs(queue="slow", limit=12).cursor is None


def test_searching_text_and_bad_searches(local_cron):
    job = add_task_to_queue("a", {"to": "Zoë@example.com"})
    add_task_to_queue("a", {"to": "ada@example.com"})
    assert find_jobs(text="zoë@") == [job]
    assert get_job("no such id") is None
    with pytest.raises(InvalidInput, match="Did you mean 'failed'"):
        find_jobs(state="faild")
    with pytest.raises(InvalidInput, match="cursor"):
        find_jobs(cursor="2")


def test_the_signature_names_the_options(local_cron):
    for function in add_task_to_queue, local_cron.add_task_to_queue:
        shown = inspect.signature(function).parameters
        assert list(shown)[:5] == ["name", "args", "priority", "delay", "run_at"]
        assert (shown["queue"].default, shown["session"].kind) == ("default", inspect.Parameter.KEYWORD_ONLY)


def test_a_search_for_an_id_obeys_the_other_filters(local_cron):
    job = add_task_to_queue("work", unique="key")
    assert find_jobs(text=job.id, name="work", state="waiting", queue="default", unique="key") == [job]
    for other in ("name", "queue", "unique"):
        assert find_jobs(text=job.id, **{other: "other"}) == []
    assert find_jobs(text=job.id, state="failed") == []


@pytest.mark.parametrize("bad", [{"state": 5}, {"state": [[]]}, {"text": 5}])
def test_a_search_refuses_filters_of_the_wrong_type(local_cron, bad):
    with pytest.raises(InvalidInput, match=next(iter(bad))):
        find_jobs(**bad)


def test_a_search_finds_a_job_that_moves_on_meanwhile(local_cron, monkeypatch):
    job, store = add_task_to_queue("work"), local_cron.runtime.store
    scan = store.scan

    def cancel_first(*args, **options):
        monkeypatch.setattr(store, "scan", scan)
        job.cancel()
        return scan(*args, **options)

    monkeypatch.setattr(store, "scan", cancel_first)
    assert find_jobs() == [job]


def test_a_script_can_be_set_up_once_for_each_test(sqlite_address):
    calls = []
    for turn in range(2):
        cron = PseudoCron(**sqlite_address.settings)
        task(name="work")(lambda turn=turn: calls.append(turn))
    cron.add_task_to_queue("work")
    assert (cron.run_due(), calls) == (1, [1])


@pytest.mark.parametrize(("option", "advice"), [("delay", "run_at="), ("backoff", "@task or @on")])
def test_a_misplaced_option_gets_advice(local_cron, option, advice):
    with pytest.raises(InvalidInput, match=advice):
        add_task_to_queue("work", **{option: time.time()})


def test_queueing_a_hook_in_place_of_its_task_gets_advice(local_cron, caplog):
    task(name="work")(lambda: None)
    add_task_to_queue("my_execute_task_work")
    assert "by its own name, 'work'" in caplog.text
