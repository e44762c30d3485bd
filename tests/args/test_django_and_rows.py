"""Django's strings are strings, and a database row is refused with the advice to pass its key."""

import pytest
from django.db.models import IntegerChoices, TextChoices
from django.utils.functional import lazy
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column

from pseudocron import InvalidInput, run_due, task

Status = TextChoices("Status", {"PAID": "paid"})
Stars = IntegerChoices("Stars", {"ONE": 1})
WELCOME = lazy(lambda: "Welcome", str)()


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)


class Team(MappedAsDataclass, Base):
    __tablename__ = "teams"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (object, {WELCOME: [WELCOME, Status.PAID, Stars.ONE]}, {"Welcome": ["Welcome", "paid", 1]}),
        (tuple[str, str | None, int], (WELCOME, Status.PAID, Stars.ONE), ("Welcome", "paid", 1)),
        (dict[str, str | int], {WELCOME: WELCOME}, {"Welcome": "Welcome"}),
        (list[str | Status], [Status.PAID, "paid"], [Status.PAID, "paid"]),
    ],
)
def test_lazy_strings_and_choices(local_cron, annotation, value, expected):
    @task
    def work(value: annotation):
        return repr(value)

    job = work.enqueue(value)
    run_due()
    assert job.refresh().result == repr(expected)


def test_a_lazy_value_of_another_type_is_not_taken_for_a_string(local_cron):
    with pytest.raises(InvalidInput, match="cannot be stored"):
        task(name="work")(lambda value: None).enqueue(lazy(lambda: [1], list)())


@pytest.mark.parametrize("kind", [User, Team])
@pytest.mark.parametrize("annotation", [object, int, int | None, None])
def test_a_sqlalchemy_row_is_refused(local_cron, kind, annotation):
    @task
    def work(rows: list[annotation or kind]): ...

    with pytest.raises(InvalidInput, match=r"\[0\] is a database row.* Pass its primary key"):
        work.enqueue([kind(id=1)])
