"""Args and results arrive as their annotations say."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from flask import Flask

from pseudocron import (
    InvalidInput,
    PseudoCron,
    add_task_to_queue,
    clear_scheduled_hook,
    current_job,
    do_action,
    find_jobs,
    next_scheduled,
    on,
    run_due,
    schedule_single_event,
    task,
)
from pseudocron.jobs.usage import needs_of
from pseudocron.site.registry import registry
from pseudocron.testing import Harness

Item = TypeVar("Item")
Size = enum.Enum("Size", {"SMALL": "s", "LARGE": "l"})
MOMENT = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))


class Point(NamedTuple):
    x: int
    y: int = 0


@dataclass(frozen=True)
class Line:
    size: Size
    count: int = None


@dataclass(frozen=True)
class Refund(Line):
    pass


@dataclass
class Order:
    lines: list[Line]
    parent: "Order | None" = None
    seen: int = field(default=0, init=False)


@dataclass
class Page(Generic[Item]):
    items: list[Item]


class Parcel(msgspec.Struct, rename="camel", tag=True):
    sent_at: datetime
    grams: Annotated[int, msgspec.Meta(gt=0)] = 1
    note: str | msgspec.UnsetType = msgspec.UNSET


class Account(pydantic.BaseModel):
    user_id: int = pydantic.Field(alias="userId", gt=0)
    key: pydantic.SecretStr | None = None
    site: pydantic.HttpUrl | None = None
    photo: bytes = b""
    since: datetime | None = None


class Doubling(pydantic.BaseModel):
    n: Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)]


class Options(TypedDict):
    folder: Path


def declare(annotation):
    received = []

    @task(name="work")
    def work(value: annotation) -> annotation:
        received.append(value)
        return value

    return work, received


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Order, Order([Line(Size.SMALL)], Order([Line(Size.LARGE, 2)]))),
        (Page[Point], Page([Point(1, 2)])),
        (Parcel, Parcel(MOMENT)),
        (Account, Account(userId=1, key="k", site="https://example.com", photo=b"\xff", since=MOMENT)),
        (pydantic.RootModel[list[Point]], pydantic.RootModel[list[Point]]([Point(1)])),
        (Options, {"folder": Path("a"), "other": 1}),
        (tuple[bytes, timedelta, time, Decimal], (b"\0\xff", timedelta(-1, 0, 5), time(9), Decimal("1.50"))),
        (dict[Size, frozenset[tuple[int, ...]]], {Size.SMALL: frozenset({(1, 2)})}),
        (dict[int, dict[UUID, set[int]]], {1: {UUID(int=1): {2, 1}}}),
        (list[str | Path], ["a", Path("a")]),
        (list[Line | Refund], [Refund(Size.SMALL), Line(Size.SMALL)]),
        (list[date] | list[str], ["2027-01-01"]),
        (Sequence[Literal[Size.SMALL, 1]], [Size.SMALL, 1]),
        ("list[Point]", [Point(1)]),
        ("tuple[Size, Unimported]", (Size.SMALL, {"a": 1})),
        ("not an annotation", [1]),
        (complex, "anything"),
        (float, 1),
        (dict, {"at": MOMENT}),
        (Any, [Decimal("1.0")]),
    ],
)
def test_a_value_arrives_and_returns_as_it_was_given(local_cron, annotation, value):
    work, received = declare(annotation)
    jobs = [work.enqueue(value), *work.enqueue_many([{"value": value}])]
    jobs.append(add_task_to_queue("work", {"value": value}))
    jobs.append(add_task_to_queue("work", jobs[0].args))
    Harness(local_cron).assert_enqueued(work, {"value": value}, count=4)
    run_due()
    results = [job.refresh().result for job in jobs]
    assert received == results == [value] * 4
    assert repr(received) == repr(results) == repr([value] * 4)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Order, Order([Line(Size.SMALL, "hunter2")]), "value.lines[0].count must be int, not str"),
        (Order, {"lines": [{"size": "hunter2"}]}, "value.lines[0].size is not one of the values of Size"),
        (Order, {}, "value.lines is missing"),
        (Line, Refund(Size.SMALL), "value must be Line, not Refund"),
        (dict[str, bytes], {"a": "hunter2="}, 'value["a"] must be bytes, not str'),
        (Parcel, Parcel(MOMENT, 0), "value.grams is outside its limits"),
        (Parcel, Parcel(datetime(2027, 1, 1)), '["sent_at"] is a naive datetime'),
        (Account, {"userId": "hunter2"}, "value.userId was refused by pydantic"),
        (Doubling, Doubling(n=1), "would arrive changed"),
        (tuple[int, int], (1,), "must have 2 items"),
        (set, {(1, 2)}, "needs the type of its items"),
        (Any, Size.SMALL, "enum"),
    ],
)
def test_a_wrong_value_is_refused_with_its_path_alone(local_cron, annotation, value, message):
    with pytest.raises(InvalidInput) as refusal:
        declare(annotation)[0].enqueue(value)
    assert message in str(refusal.value) and "hunter2" not in str(refusal.value)
    assert find_jobs() == []


def test_a_cycle_is_refused(local_cron):
    order = Order([])
    order.parent = order
    with pytest.raises(InvalidInput, match="contains itself"):
        declare(Order)[0].enqueue(order)


def passing_through(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize("decorate", [lambda function: function, passing_through])
@pytest.mark.parametrize(
    ("args", "cause"),
    [({"n": 1, "old": 1}, "'old'"), ({}, "missing"), ({"n": "1"}, "n must be int, not str"), ({"n": 1}, "")],
)
def test_a_job_that_no_longer_fits_fails_at_once(local_cron, decorate, args, cause):
    job = add_task_to_queue("work", args)

    @task
    @decorate
    def work(n: int):
        return len(n)

    run_due()
    if cause:
        assert (job.refresh().state, job.attempts) == ("failed", 1)
        assert "do not fit the signature of work()" in job.error and cause in job.error
    else:
        assert job.refresh().state == "waiting" and "TypeError" in job.error


def test_on_handlers_are_typed_for_jobs_and_not_for_actions(local_cron):
    received = []

    @on("my_execute_task_ship")
    async def ship(line: Line) -> Point:
        received.append(line)
        return Point(1)

    job = add_task_to_queue("ship", Line(Size.SMALL))
    with pytest.raises(InvalidInput, match=r"line\.size"):
        add_task_to_queue("ship", {"size": 7})
    run_due()
    do_action("my_execute_task_ship", "as it is")
    assert received == [Line(Size.SMALL), "as it is"]
    assert type(job.refresh().result) is Point
    registry.set("my_execute_task_ship", [])
    assert (job.args, job.result) == ({"size": "s", "count": None}, {"x": 1, "y": 0})


def test_loose_annotations_stop_nothing(local_cron):
    @on("my_execute_task_work")
    def work(args: dict) -> Point:
        return "no point"

    job = add_task_to_queue("work", [1])
    run_due()
    assert job.refresh().result == "no point"


def test_steps_give_their_type_on_every_attempt(local_cron):
    calls, seen = [], []

    def locate(n) -> Point:
        calls.append(n)
        return Point(n)

    async def measure() -> set[Size]:
        calls.append("measure")
        return {Size.SMALL}

    @task(backoff=0)
    async def work():
        job = current_job()
        seen.append([job.step("at", locate, n).x for n in (1, 2)] + [await job.step("size", measure)])
        assert job.attempt == 2

    work.enqueue()
    run_due()
    assert (calls, seen) == ([1, 2, "measure"], [[1, 2, {Size.SMALL}]] * 2)


@pytest.mark.parametrize("key", ["size", lambda args: args.get("size", Size.SMALL).name])
def test_a_concurrency_key_is_made_from_typed_args(local_cron, key):
    @task(concurrency_key=key)
    def work(size: Size = Size.SMALL): ...

    jobs = work.enqueue_many([{}, {"size": Size.SMALL}, {"size": Size.LARGE}])
    policy = registry.policy("my_execute_task_work")
    default, small, large = (needs_of(policy, job.record.payload, False) for job in jobs)
    assert default == small != large
    assert run_due() == 3


def test_a_set_is_stored_in_one_order(local_cron):
    assert declare(set[str])[0].enqueue(set("hgfedcba")).args == {"value": list("abcdefgh")}


GRID = [[[0] * 1000] * 1000] * 1000


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list[list[list[int]]], GRID),
        (Page[list[list[int]]], Page(GRID)),
        (pydantic.RootModel[Any], pydantic.RootModel[Any](GRID)),
        (list[bytes], [b"x" * 100_000] * 100_000),
    ],
    ids=["lists", "a dataclass", "a model", "bytes"],
)
def test_the_size_limit_comes_before_the_conversion(local_cron, annotation, value):
    work, _ = declare(annotation)
    with pytest.raises(InvalidInput, match="value is over 1 MB"):
        work.enqueue(value)
    with pytest.raises(InvalidInput, match="value is over 1 MB"):
        add_task_to_queue("work", {"value": value})


def test_a_result_that_is_not_kept_gives_the_true_reason(local_cron):
    @task
    def work() -> Line:
        return Line(Size.SMALL, "many")

    job = work.enqueue()
    run_due()
    assert job.refresh().state == "done" and "result at .count must be int, not str" in job.error


def test_a_class_whose_own_constructor_would_change_it_is_refused(local_cron):
    @dataclass(init=False)
    class Price:
        cents: int

        def __init__(self, cents):
            self.cents = cents + 1

    with pytest.raises(InvalidInput, match="would arrive changed"):
        declare(Price)[0].enqueue(Price(1))


@dataclass
class Login:
    user: str
    password: str


def test_an_event_has_typed_args(local_cron, clock):
    received = []
    schedule_single_event(clock.now, "sync", [7])

    @on("sync")
    def sync(login: Login, *folders: Path):
        received.append((login, *folders))

    args = Login("ada", "x"), Path("a")
    assert schedule_single_event(clock.now, "sync", args) and next_scheduled("sync", args)
    with pytest.raises(InvalidInput, match="login must be Login, not int"):
        schedule_single_event(clock.now, "sync", [8])
    assert clear_scheduled_hook("sync", [7]) == 1
    run_due()
    assert received == [args]


def test_a_typed_result_is_masked(sqlite_address):
    app = Flask(__name__)
    app.testing = True
    PseudoCron(app, **sqlite_address.settings)

    @task
    def sign_up() -> Login:
        return Login("ada", "hunter2")

    job = sign_up.enqueue()
    run_due()
    shown = app.test_cli_runner().invoke(args=["cron", "task", "show", job.id]).output
    assert '"ada"' in shown and "hunter2" not in shown
