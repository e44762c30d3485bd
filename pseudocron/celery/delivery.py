"""The state of a job that runs Celery's code, and when that code's writes reach the store.

While the task's function runs, each write is made at once. What Celery does after that, which is the result,
callbacks, the next link of a chain and the count of a chord, is stored in one write with the job's outcome.
So a crash or a lost lease leaves all of that or none, and a repeat doubles none of it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pseudocron.attempt.claim import RunningAttempt
from pseudocron.celery.records import key_of
from pseudocron.context import current_runtime, running
from pseudocron.jobs.changes import change_for_app, change_jobs
from pseudocron.jobs.transitions import Change
from pseudocron.model.job import JobData, OutcomeKind
from pseudocron.model.record import Record

Step = Callable[[Change], bool | None]  # true if it has added a job


class Writes:
    """Changes to the store that are made together. It is an `ExtraWrite`."""

    __slots__ = ("adds_jobs", "edit", "expected", "keys", "steps")

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.expected: list[Record] = []
        self.steps: list[Step] = []
        self.adds_jobs = False
        self.edit: Callable[[Change, Record, JobData], None] | None = None  # of the job itself

    def add(self, keys: Iterable[str], step: Step) -> None:
        self.keys += keys
        self.steps.append(step)

    def extend(self, other: "Writes") -> None:
        self.keys += other.keys
        self.steps += other.steps

    def run_steps(self, change: Change) -> bool:
        added = [step(change) for step in self.steps]
        return any(added)

    def apply(self, change: Change, record: Record, data: JobData) -> None:
        self.adds_jobs = self.run_steps(change)
        if self.edit:
            self.edit(change, record, data)


@dataclass(slots=True)
class Delivery:
    """One attempt of a job that runs a task, joins a chord or sends a scheduled task."""

    attempt: RunningAttempt
    headers: dict[str, Any] = field(default_factory=dict)  # of the task's message, as is the next
    content_type: str = ""
    described: dict[str, str] = field(default_factory=dict)  # what its sender gave to hide its args
    finishing: bool = False  # the task's function has ended, so writes wait for the outcome
    has_written: bool = False  # before that
    writes: Writes = field(default_factory=Writes)
    results: dict[str, tuple[str, str | bytes]] = field(
        default_factory=dict
    )  # in `writes`, for handlers to read
    retry_after: float | None = None  # seconds, once the task has asked for a retry

    @property
    def key(self) -> str:
        """Of the task's record."""
        return key_of("task", self.headers["id"])

    def keep(self, kind: OutcomeKind) -> None:
        """Have the writes made if the attempt ends in this way."""
        self.writes.extend(take_unsent())
        self.attempt.extra = kind, self.writes

    def discard(self) -> None:
        self.writes, self.results, self.retry_after = Writes(), {}, None


# Each attempt has a context of its own, so nothing has to reset this.
current: ContextVar[Delivery | None] = ContextVar("pseudocron.celery.delivery", default=None)
_unsent: ContextVar[Writes | None] = ContextVar("pseudocron.celery.unsent", default=None)


def begin(app: Any) -> Delivery:
    app.set_current()  # for this thread
    current.set(delivery := Delivery(running.get()))
    return delivery


@contextmanager
def all_with_outcome(app: Any) -> Iterator[None]:
    """For a job of our own, which runs no task's function."""
    delivery = begin(app)
    delivery.finishing = True
    yield
    delivery.keep("done")


def finishing() -> Delivery | None:
    delivery = current.get()
    return delivery if delivery and delivery.finishing else None


def write(keys: list[str], step: Step, *, follows_app: bool = False) -> None:
    """With `follows_app`, it follows the caller's transaction. A task's state must be seen at once."""
    if delivery := finishing():
        delivery.writes.add(keys, step)
        return

    def work(change: Change) -> bool | None:
        change.load(keys)
        return step(change)

    runtime = current_runtime()
    if delivery := current.get():
        delivery.has_written = True
    if follows_app:
        change_for_app(runtime, work)
    elif change_jobs(runtime, work):
        runtime.notifier.notify()


def write_with_next_task(keys: list[str], step: Step) -> None:
    """For facts about tasks that are about to be sent. They then follow the caller's transaction too."""
    unsent = _unsent.get() or Writes()
    unsent.add(keys, step)
    _unsent.set(unsent)


def write_unsent() -> None:
    """For when no task has followed, as when the last part of a chord is empty."""
    if _unsent.get():
        unsent = take_unsent()
        write(unsent.keys, unsent.run_steps, follows_app=True)


def take_unsent() -> Writes:
    if (unsent := _unsent.get()) is None:
        return Writes()
    _unsent.set(None)
    return unsent
