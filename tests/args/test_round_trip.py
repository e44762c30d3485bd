"""For random annotations: a value of that type is refused at the enqueue, or arrives equal."""

import dataclasses
import enum
import random
from collections import Counter, deque
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from typing_extensions import TypedDict

from pseudocron import InvalidInput, run_due, task

Size = enum.Enum("Size", {"SMALL": "a", "NONE": None, "ONE": 1})
Colour = enum.StrEnum("Colour", {"RED": "a"})
LEAVES = {
    str: ["", "a", "1", "aGk=", "2027-01-01", "é\0", "$type"],
    int: [0, 1, -(2**70)],
    float: [1.0, -0.5, float("inf")],
    bool: [True, False],
    bytes: [b"", b"hi", b"\xff"],
    date: [date(2027, 1, 1)],
    datetime: [datetime(2027, 1, 1, tzinfo=zone) for zone in (UTC, ZoneInfo("Asia/Tokyo"), None)],
    time: [time(9), time(9, tzinfo=UTC)],
    timedelta: [timedelta(0), timedelta(-400, 1, 1)],
    Decimal: [Decimal("1.50"), Decimal(1)],
    UUID: [UUID(int=1)],
    Path: [Path("a"), Path("/")],
    Size: list(Size),
    Colour: list(Colour),
    Literal["a", 1]: ["a", 1],
    pydantic.SecretStr: [pydantic.SecretStr("a")],
    pydantic.HttpUrl: [pydantic.HttpUrl("https://example.com")],
    dict: [{}, {"$type": "int", "$value": 1}, {"$pseudocron": 1}, {"secret": "a"}, {"a": 1}],
}
CLASSES = [
    lambda fields: dataclasses.make_dataclass("Data", fields.items()),
    lambda fields: NamedTuple("Named", fields.items()),
    lambda fields: TypedDict("Keys", fields),
    lambda fields: msgspec.defstruct("Struct", fields.items()),
    lambda fields: pydantic.dataclasses.dataclass(dataclasses.make_dataclass("Checked", fields.items())),
    lambda fields: pydantic.create_model("Model", **{name: (one, ...) for name, one in fields.items()}),
]


def random_type(rng, depth):
    """An annotation, and a function that makes values of it."""
    if not depth:
        leaf = rng.choice(list(LEAVES))
        return leaf, lambda: rng.choice(LEAVES[leaf])
    (a, make_a), (b, make_b) = random_type(rng, depth - 1), random_type(rng, rng.randrange(depth))
    key, make_key = random_type(rng, 0)
    match rng.randrange(8):
        case 0:
            kind = rng.choice([list, deque, set, frozenset])
            return kind[a], lambda: kind(make_a() for _ in range(rng.randrange(3)))
        case 1:
            return tuple[a, b], lambda: (make_a(), make_b())
        case 2:
            return dict[key, a], lambda: {make_key(): make_a() for _ in range(rng.randrange(3))}
        case 3:
            return a | None, lambda: rng.choice([make_a(), None])
        case 4 | 5:
            return a | b, lambda: rng.choice([make_a, make_b])()
        case _:
            kind = rng.choice(CLASSES)({"a": a, "b": b})
            return kind, lambda: kind(a=make_a(), b=make_b())


@pytest.mark.parametrize("seed", range(2))
def test_a_value_is_refused_or_arrives_equal(local_cron, seed):
    rng, outcomes = random.Random(seed), Counter()
    for number in range(120):
        try:
            annotation, make = random_type(rng, rng.randint(1, 3))
            given = make()
        except (TypeError, pydantic.PydanticUserError, pydantic.ValidationError):
            continue  # such as a set of lists, or a struct in a model
        received = []

        @task(name=f"work{number}")
        def work(value: annotation):
            received.append(value)  # noqa: B023

        try:
            job = work.enqueue(given)
        except InvalidInput:
            outcomes["refused"] += 1
            continue
        run_due()
        assert received == [given], (annotation, job.refresh().error)
        outcomes["equal"] += 1
    assert outcomes["equal"] > max(80, 10 * outcomes["refused"])
