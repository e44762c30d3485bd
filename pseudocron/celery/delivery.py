"""The state of a job that runs Celery's code, and when that code's writes reach the store.

While the task's function runs, each write is made at once. What Celery does after that, which is the result,
callbacks, the next link of a chain and the count of a chord, is stored in one write with the job's outcome.
So a crash or a lost lease leaves all of that or none, and a repeat doubles none of it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pseudocron.attempt.claim import RunningAttempt
from pseudocron.context import current_runtime, running
from pseudocron.jobs.changes import change_for_app, change_jobs
from pseudocron.jobs.transitions import Change
from pseudocron.model.job import JobData, OutcomeKind
from pseudocron.model.record import Record

Step = Callable[[Change], bool | None]  # true if it has added a job


class Writes:
    """Changes to the store that are made together. It is an `ExtraWrite`."""

    __slots__ = ("adds_jobs", "edit", "keys", "steps")

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.steps: list[Step] = []
        self.adds_jobs = False
        self.edit: Callable[[Change, Record, JobData], None] | None = None  # of the job itself

    def add(self, keys: Iterable[str], step: Step) -> None:
        self.keys += keys
        self.steps.append(step)

    def extend(self, other: "Writes") -> None:
        self.keys += other.keys
        self.steps += other.steps

    def apply(self, change: Change, record: Record, data: JobData) -> None:
        added = [step(change) for step in self.steps]
        self.adds_jobs = any(added)
        if self.edit:
            self.edit(change, record, data)


class Delivery:
    """One attempt of a job that runs a task, joins a chord or sends a scheduled task."""

    __slots__ = ("attempt", "content_type", "finishing", "headers", "results", "retry_after", "writes")

    def __init__(self, attempt: RunningAttempt) -> None:
        self.attempt = attempt
        self.headers: dict[str, Any] = {}  # of the task's message, as is its content type
        self.content_type = ""
        self.finishing = False  # the task's function has ended, so writes wait for the outcome
        self.writes = Writes()
        self.results: dict[str, tuple[str, str | bytes]] = {}  # those in `writes`, for its handlers to read
        self.retry_after: float | None = None  # seconds, once the task has asked for a retry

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
    if follows_app:
        change_for_app(runtime, work)
    elif change_jobs(runtime, work):
        runtime.notifier.notify()


def write_with_next_task(keys: list[str], step: Step) -> None:
    """For facts about tasks that are about to be sent. They then follow the caller's transaction too."""
    unsent = _unsent.get() or Writes()
    unsent.add(keys, step)
    _unsent.set(unsent)


def take_unsent() -> Writes:
    if (unsent := _unsent.get()) is None:
        return Writes()
    _unsent.set(None)
    return unsent
