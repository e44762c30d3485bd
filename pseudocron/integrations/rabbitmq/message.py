"""A task as a RabbitMQ message: writing it, reading it, and storing one job for each message id."""

import time
from collections.abc import Callable
from datetime import datetime
from urllib.parse import quote

import msgspec

from pseudocron.args.values import decode, encode
from pseudocron.jobs import enqueue
from pseudocron.jobs.options import JobOptions, apply_options, hook_of
from pseudocron.model import lanes
from pseudocron.model.checks import check_name, to_time
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import TASK_PREFIX, JobData
from pseudocron.model.policy import check_priority, check_queue
from pseudocron.model.record import SECOND, Record, new_rev
from pseudocron.site.registry import registry
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import Transaction, transact

_NULL = msgspec.Raw(b"null")

_dumps = msgspec.json.Encoder().encode

REMEMBER = 24 * 3600 * SECOND  # for how long a repeat of a message id makes no second job


class _Body(msgspec.Struct, omit_defaults=True, gc=False):
    task_name: str
    task_args: msgspec.Raw = _NULL
    priority: int | None = None
    run_at: float | datetime | None = None
    queue: str | None = None


_loads = msgspec.json.Decoder(_Body).decode


def check_id(value: object) -> str:
    message_id = check_name(value, "message_id", 255)
    if len(message_id.encode()) > 255:
        raise InvalidInput("message_id is too long: the limit is 255 bytes.")
    return message_id


def write(
    name: str, args: object, options: JobOptions, clock: Callable[[], float] | None
) -> tuple[str, bytes]:
    """The task's hook and its message. What is not given is left to the consumer's handler."""
    name = check_name(name, "a task's name")
    data = JobData(hook_of(name), round((clock or time.time)() * SECOND))
    apply_options(data, options)
    body = _Body(
        name,
        msgspec.Raw(encode({} if args is None else args)),
        None if options["priority"] is None else data.priority,
        data.due / SECOND if data.due else None,
        None if options["queue"] is None else data.queue,
    )
    return data.hook, _dumps(body)


def read(text: bytes, now: int, queue: str | None) -> tuple[JobData, str]:
    """The job and the args that a message asks for. `queue` is the one that its routing key names.

    Raises `InvalidInput`, with a reason that quotes no args.
    """
    try:
        body = _loads(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(f"The body is not a task in JSON: {error}") from None
    try:
        args = decode(str(body.task_args, "utf-8"))
    except Exception:
        raise InvalidInput("task_args holds invalid text, a number out of range or a bad type tag.") from None
    hook = TASK_PREFIX + check_name(body.task_name, "task_name")
    data = enqueue.new_job(hook, registry.policy(hook), now)
    data.queue = queue or data.queue
    if body.priority is not None:
        data.priority = check_priority(body.priority)
    if body.queue is not None:
        data.queue = check_queue(body.queue)
    if body.run_at is not None:
        enqueue.set_due(data, to_time(body.run_at, "run_at"))
    return data, encode({} if args is None else args, "task_args")


class Intake:
    """The jobs of one batch. They get their ids here, so a commit that failed can be repeated."""

    def __init__(self) -> None:
        # Each message's records, by the key whose presence in the store shows that it was taken already:
        # that of its message id or, without one, that of its job.
        self._records: dict[str, list[Record]] = {}

    def add(self, data: JobData, payload: str, message_id: str | bytes | None) -> None:
        records = enqueue.draft(data, [payload])
        records += enqueue.entries(data, records)
        if message_id:
            key = f"message:{quote(message_id)}"
            records.append(Record(key, lanes.EXPIRING, data.created + REMEMBER, "null"))
        self._records.setdefault(records[-1].key, records)

    def commit(self, store: Store) -> None:
        # A repeat is rare, so the first try reads nothing.
        creates = [record for records in self._records.values() for record in records]
        if creates and not store.write(creates, (), (), new_rev()):
            transact(store, self._stage_new)

    def _stage_new(self, transaction: Transaction) -> None:
        transaction.load(self._records)
        for key, records in self._records.items():
            if not transaction.get(key):
                for record in records:
                    transaction.put(record.key, record.lane, record.at, record.body, record.payload)
