"""Pydantic's types arrive equal, or are refused at the enqueue."""

import dataclasses
import functools
import itertools
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
import sqlmodel
from pydantic import BaseModel, ConfigDict, Field, SecretStr, create_model
from pydantic.alias_generators import to_camel

from pseudocron import InvalidInput, add_task_to_queue, find_jobs, run_due, task
from pseudocron.args import pydantic_types

Item = TypeVar("Item")
MOMENT = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))


class Note(sqlmodel.SQLModel):
    title: str = Field(alias="Title")


class NoteRow(sqlmodel.SQLModel, table=True):
    id: int = sqlmodel.Field(primary_key=True)


@pydantic.dataclasses.dataclass(config=ConfigDict(alias_generator=to_camel))
class Signup:
    first_name: str
    photo: bytes = b"\xff"


@dataclasses.dataclass
class Slot:
    at: datetime


class Point(NamedTuple):
    x: int


class Square(BaseModel):
    side: int

    @pydantic.computed_field
    @functools.cached_property
    def area(self) -> int:
        return self.side**2


class Cube(Square):
    pass


class Page(BaseModel, Generic[Item]):
    items: list[Item]


class Squares(Page[Square]):
    pass


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Open(BaseModel, extra="allow"):
    pass


class Private(BaseModel):
    _seen: int = 0


class Chain(BaseModel):
    next: "Chain | None" = None
    anything: Any = None


def holding(annotation, value, default=...):
    return create_model("Holder", it=(annotation, default))(it=value)


def trip(value, annotation=None):
    """What the handler gets, and the job's stored args."""
    received = []

    @task(name="work")
    def work(value: annotation or type(value)):
        received.append(value)

    job = work.enqueue(value)
    run_due()
    return received[0], job.args["value"]


@pytest.mark.parametrize(
    "value",
    [
        Note(Title="Hello"),
        Signup(firstName="Ada"),
        Squares(items=[{"side": 2}]),
        Open(anything=[1]),
        pydantic.RootModel[dict[int, bytes]]({1: b"\xff"}),
        pydantic.SecretBytes(b"\xff"),
        pydantic.HttpUrl("https://example.com"),
        holding(datetime, "2027-03-01T10:00"),
        holding(list[Slot], [{"at": "2027-03-01T10:00"}, {"at": MOMENT}]),
        holding(pydantic.AwareDatetime, MOMENT),
        holding(dict[IPv4Address, set[Fraction]], {"192.0.2.1": ["1/3"]}),
        holding(ZoneInfo, "Europe/Oslo"),
        holding(pydantic.Base64Bytes, "aGVsbG8="),
        holding(pydantic.Json[list[int]], "[1]"),
        holding(pydantic.Secret[date], "2000-01-01"),
        holding(list[pydantic.SecretBytes], [b"\xff"]),
        holding(tuple[Point, time, timedelta, Path], [[1], "09:00", 90, "a"]),
        holding(Square | Cube, Cube(side=1)),
        holding(Cat | Dog, Dog(), Field(discriminator="kind")),
        holding(int, 1, Field(exclude=True)),
        holding(Annotated[Decimal, pydantic.PlainSerializer(round)], "1.50"),
        holding(Annotated[datetime, pydantic.PlainSerializer(datetime.isoformat)], MOMENT),
        holding(Annotated[UUID, pydantic.Strict()], UUID(int=1)),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_value_arrives_equal(local_cron, value):
    arrived, _ = trip(value)
    assert arrived == value and repr(arrived) == repr(value)


def test_a_type_that_only_its_annotation_gives_to_pydantic(local_cron):
    address = IPv4Address("192.0.2.1")
    assert trip(address, Annotated[IPv4Address, pydantic.AfterValidator(IPv4Address)]) == (
        address,
        "192.0.2.1",
    )


def test_a_cached_computed_field_is_not_stored(local_cron):
    square = Square(side=2)
    assert square.area == 4
    assert trip(square) == (square, {"side": 2})


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: Page[type(one)](items=[one])])
def test_unset_fields_arrive_unset_and_with_their_values(local_cron, wrap):
    class Patch(BaseModel):
        name: str = ""
        tags: list[str] = Field(default_factory=list)
        notes: list[str] = []
        id: UUID = Field(default_factory=uuid4)
        day: int = Field(default_factory=lambda: today)

    today, received = 1, []
    patch = Patch(name="n")
    patch.notes.append("changed in place")
    given = wrap(patch)

    @task
    def work(value: type(given)):
        received.append(value)

    work.enqueue(given)
    today = 2
    run_due()
    assert received == [given]
    assert received[0].model_dump(exclude_unset=True) == given.model_dump(exclude_unset=True)


def test_a_secret_is_stored_under_a_masked_key_whatever_its_serializer_does(local_cron):
    value = holding(Annotated[SecretStr, pydantic.PlainSerializer(SecretStr.get_secret_value)], "hunter2")
    assert trip(value) == (value, {"it": {"secret": "hunter2"}})


def seen():
    value = Private()
    value._seen = 1
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (NoteRow(id=1), "value is a database row"),
        (seen(), "private attributes"),
        (holding(Square, Cube(side=1)), "value.it would arrive as Square, not Cube"),
        (holding(Any, SecretStr("hunter2")), "value.it would arrive changed"),
        (holding(float, "nan"), 'value["it"] is NaN'),
        (holding(Annotated[list[str], pydantic.BeforeValidator(str.split)], "hunter2"), "raised TypeError"),
        (Square.model_construct(side="hunter2"), "value.side was refused by pydantic"),
        (functools.reduce(lambda one, _: Chain(next=one), range(30), Chain(anything=b"")), "arrive changed"),
    ],
    ids=itertools.count(),
)
def test_a_value_that_would_not_is_refused(local_cron, value, message):
    with pytest.raises(InvalidInput) as refusal:
        trip(value)
    assert message in str(refusal.value) and "hunter2" not in str(refusal.value)
    assert find_jobs() == []


def test_an_old_pydantic_is_named(local_cron, monkeypatch):
    monkeypatch.setattr(pydantic_types, "_IS_RECENT", False)
    with pytest.raises(InvalidInput, match=r"needs pydantic 2\.11 or later"):
        trip(Square(side=1))


def test_what_the_last_release_stored_is_still_read_and_written(local_cron):
    class Account(BaseModel):
        user_id: int = Field(alias="userId")
        key: SecretStr
        photo: bytes
        since: datetime
        every: timedelta
        shape: Square | Cube
        seats: dict[int, set[Path]]

    given = Account(
        userId=1, key="k", photo=b"hi", since=MOMENT, every=90, shape=Cube(side=1), seats={1: {"b", "a"}}
    )
    stored = {
        "user_id": 1,
        "key": {"secret": "k"},
        "photo": "aGk=",
        "since": MOMENT,
        "every": "PT90S",
        "shape": {"$type": "Cube", "$value": {"side": 1}},
        "seats": {"1": ["a", "b"]},
    }
    job = add_task_to_queue("earlier", {"account": stored})

    @task
    def earlier(account: Account):
        return account == given

    assert trip(given) == (given, stored)
    assert job.refresh().result is True
