"""The records of a job's steps and messages. A message stays until a wait takes it or its job is done."""

from collections.abc import Sequence
from typing import TypeAlias

import msgspec

from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.job import Batch, JobData, job_id
from pseudocron.model.record import Body, Record, digest, new_id, reader, to_body
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import each_record

UNFINISHED = ":unfinished"  # follows a step's key, for the record of a use that has no result
MAP_START, MAP_END = "map ", "children "  # the two steps of a map have its name after these
NO_MESSAGE = "No message came in time for"  # starts the error of a job that did not catch a time-out


class StoredError(msgspec.Struct, omit_defaults=True):
    """An exception that a step raised."""

    classes: list[str]  # its class and that one's bases, each as "module:qualified name"
    text: str = ""  # what `str` gave
    args: "list[StoredValue]" = []
    attributes: "dict[str, StoredValue]" = {}
    parts: "list[StoredError]" = []  # of an exception group


StoredValue: TypeAlias = str | StoredError | None  # JSON, another exception, or None if it cannot be stored


class StepData(Body):
    """The body of a step's record. The payload holds its result."""

    name: str
    awaited: bool = False
    callback: str = ""  # which of the hook's callbacks took it, if there are several
    only_callback: str = ""  # or else its only one, which is not in the key, so that renaming it is safe
    turn: int = 0  # which use of the name this was
    timed_out: bool = False  # for a `wait_for`
    message: str = ""  # for a `wait_for_any`: the name of the one that it took
    batch: Batch | None = None  # for a map: the children that it queued
    args: str = ""  # digest of the function's arguments
    call: str = ""  # the same, as far as they are scalars, rows or small containers
    inner: list[str] = []  # noqa: RUF012 (msgspec copies it; the keys of the steps that were taken inside it)
    at: int = 0  # when it was stored; 0 for a step that format 1 stored
    after_attempts: int = 0  # how many attempts had ended by then

    # About its result.
    size: int = 0  # in characters; 0 if unknown
    untyped: bool = False  # it did not fit the function's return annotation, and is kept as it was
    has_jobs: bool = False

    # For a use with no result. With neither an error nor `cancelled`, the next attempt tries it again.
    unfinished: bool = False
    error: StoredError | None = None  # which the job caught
    cancelled: bool = False  # by the job itself

    @property
    def is_replayed(self) -> bool:
        return not self.unfinished or self.error is not None or self.cancelled


read_step = reader(StepData)


def step_key(job_key: str, callback: str, name: str, turn: int) -> str:
    return f"step:{job_id(job_key)}:{digest(callback, name, str(turn))}"


def key_of(job_key: str, step: StepData) -> str:
    return step_key(job_key, step.callback, step.name, step.turn)


def add(change: Change, job_key: str, data: JobData, step: StepData, result: str) -> None:
    key = key_of(job_key, step)
    if change.repeat and change.get(key):
        return  # stored by a try whose reply was lost
    data.steps, data.cut_offs = data.steps + 1, 0
    step.at, step.after_attempts, step.size = change.now, data.attempt_records, len(result)
    change.put(key, lanes.STEPS + job_key, data.steps, to_body(step), result)


def save_unfinished(change: Change, job_key: str, data: JobData, steps: list[StepData]) -> None:
    by_key = {key_of(job_key, step) + UNFINISHED: step for step in steps}
    change.load(by_key)
    for key, step in by_key.items():
        if not (old := change.get(key)):
            data.steps += 1
        step.at, step.after_attempts = change.now, data.attempt_records
        change.put(key, lanes.STEPS + job_key, old.at if old else data.steps, to_body(step), "null")


def forget_uncaught_timeout(change: Change, job_key: str, data: JobData) -> None:
    """So that a retried job waits again. Replayed, the time-out could only fail it once more."""
    if data.error.startswith(NO_MESSAGE):
        for record in change.remember(change.store.scan([lanes.STEPS + job_key], 1, newest=True)):
            if read_step(record.body).timed_out:
                change.delete(record.key)
                data.steps -= 1


def stored(store: Store, job_key: str, *, results: bool) -> list[tuple[Record, StepData]]:
    """In the order in which they were stored, the unfinished ones too."""
    records = each_record(store, [lanes.STEPS + job_key], payloads=results, page=200 if results else 2000)
    return [(record, read_step(record.body)) for record in records]


def batches(store: Store, job_key: str) -> list[Batch]:
    """Of all the job's maps, in order."""
    return [step.batch for _, step in stored(store, job_key, results=False) if step.batch]


def child_keys(store: Store, job_key: str, data: JobData) -> list[str]:
    return [key for batch in batches(store, job_key) for key in batch.job_keys()] if data.children else []


def new_message_key() -> str:
    return f"sent:{new_id()}"


def new_message(job_key: str, number: int, name: str, value: str) -> Record:
    return Record(new_message_key(), lanes.name(lanes.MESSAGES, job_key, name), number, "null", value)


def read_messages(store: Store, job_key: str, name: str) -> list[str]:
    """The values of those with this name, oldest first. They stay where they are."""
    return [one.payload for one in each_record(store, [lanes.name(lanes.MESSAGES, job_key, name)], page=8)]


def delete_messages(change: Change, job_key: str) -> None:
    found = each_record(change.store, message_lanes(change.store, job_key), payloads=False)
    for record in change.remember(list(found)):
        change.delete(record.key)


def first_message(store: Store, job_key: str, names: Sequence[str]) -> tuple[str, Record] | None:
    """The oldest that has one of these names, and its name."""
    by_lane = {lanes.name(lanes.MESSAGES, job_key, name): name for name in names}
    return next(((by_lane[one.lane], one) for one in store.scan(list(by_lane), 1)), None)


def message_lanes(store: Store, job_key: str) -> list[str]:
    return list(store.lanes(lanes.name(lanes.MESSAGES, job_key, "")))
