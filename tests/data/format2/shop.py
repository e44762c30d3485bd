"""The app whose stores these are. Load it as `shop`: the stored names of its callbacks start with that."""

import logging
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

from flask import Flask
from pydantic import BaseModel

from pseudocron import NeedsReview, PseudoCron, Retry, current_job, on, recurring, task
from pseudocron.testing import Clock

FROZEN_AT = 1_767_574_800  # 2026-01-05 01:00 UTC, the time of the last write
OPENED_AT = FROZEN_AT + 60  # the dead runner's lease has ended
LONG = "Too long to be kept in its job's own record. " * 10
VALUES = [datetime(2026, 1, 2, tzinfo=UTC), date(2026, 1, 2), UUID(int=7), Decimal("1.50"), "é'\\%😀", None]
PEOPLE = ("ann", "bob", "cy")

clock = Clock(OPENED_AT)
app = Flask(__name__)
calls = []  # the label of each piece of work that has begun
shipped = []  # the args that `ship` was given


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclass
class Parcel:
    size: tuple[int, int]
    speed: Speed


class Customer(BaseModel):
    name: str
    since: date
    note: str | None = None


PARCEL = Parcel((2, 3), Speed.FAST)
CUSTOMERS = [Customer(name=name, since=date(2020, 1, 2)) for name in PEOPLE]


def connect(store, namespace):
    return PseudoCron(app, store=store, namespace=namespace, clock=clock, trigger="off", threads=16)


def during(label):
    """Replace this to watch a piece of work, or to make it fail or hang."""


def work(label):
    calls.append(label)
    during(label)
    return f"did {label}"


async def async_work(label):
    return work(label)


def _simple(name, **options):
    return task(name=name, **options)(lambda label: work(label))


plain = _simple("plain", backoff=300)
held_back = _simple("held_back")
once = _simple("once", max_attempts=1)
limited = _simple("limited", concurrency=2)
rated = _simple("rated", rate=(2, 600))
apart = _simple("apart", isolate=True)
slow = _simple("slow")  # shutdowns cut it off, so the whole task was moved to processes


@task(concurrency_key="account")
def keyed(label, account):
    return work(label)


@task(rate=(1, 600), rate_key="account")
def metered(label, account):
    return work(label)


@task
def echo(label, value):
    work(label)
    return value


@task
def ship(label: str, parcel: Parcel, speed: Speed, route: tuple[str, int], to: Customer) -> Parcel:
    shipped.append((parcel, speed, route, to))
    work(label)
    return parcel


@task
def poll(label):
    if not current_job().retries:
        raise Retry(after=300)
    return work(label)


@task(backoff=300)
def chatty(label):
    logging.getLogger("chatty").warning("attempt %d", current_job().attempt)
    return work(label)


@task
def refund(label):
    job = current_job()
    job.step("check", work, f"{label}/check")
    if job.approval is None:
        raise NeedsReview("Over the limit")
    work(f"{label}/pay")
    return job.approval


@task(backoff=300)
def order(label):
    job = current_job()
    results = [job.step("charge", work, f"{label}/charge")]
    job.progress(1, 4, "charged")
    for who in PEOPLE:
        results.append(job.step("send", work, f"{label}/{who}"))
    return results


@task(backoff=300)
def bill_by_lambda(label):
    return [current_job().step("bill", lambda who=who: work(f"{label}/{who}")) for who in PEOPLE]


def bill(label, customer):
    return work(f"{label}/{customer.name}")


@task(backoff=300)
def bill_models(label):
    return [current_job().step("bill", bill, label, customer) for customer in CUSTOMERS]


def pack(label: str, parcel: Parcel) -> Parcel:
    work(label)
    return parcel


@task(backoff=300)
def dispatch(label):
    parcel = current_job().step("pack", pack, f"{label}/pack", PARCEL)
    work(f"{label}/post")
    return parcel == PARCEL


@task(backoff=300)
async def fetch(label):
    page = await current_job().step("download", async_work, f"{label}/download")
    return [page, work(f"{label}/parse")]


@task
def drip(label):
    job, results = current_job(), []
    for who in PEOPLE:
        results.append(job.step("send", work, f"{label}/{who}"))
        job.sleep("pause", 2400)
    return results


@task
def checkout(label):
    job = current_job()
    job.step("reserve", work, f"{label}/reserve")
    try:
        paid = job.wait_for("paid", timeout=1800)
    except TimeoutError:
        paid = job.step("remind", work, f"{label}/remind")
    return [paid, job.wait_for("shipped")]


@on("my_execute_task_signup", backoff=300)
def create_account(args):
    work("signup/account")
    return current_job().step("save", work, "signup/save account")


@on("my_execute_task_signup", priority=20)
def create_profile(args):
    saved = current_job().step("save", work, "signup/save profile")
    work("signup/profile")
    return saved


@on("remind")
def remind(label):
    work(label)


@recurring("hourly", name="digest")
def digest():
    work("digest")


@recurring("0 3 * * *", tz="Europe/Berlin")
def nightly():
    work("nightly")


@recurring(3600, name="report")
def report():
    work("report")
