"""Unique keys, and debouncing by them.

A key points at its latest job, and is held while that job may still run. With a debounce the newest args
win, and the job runs once they stop coming.
"""

import msgspec

from pseudocron.jobs import attachments, indexes
from pseudocron.jobs.outcomes import read_or_fail
from pseudocron.jobs.transitions import Change, has_expired, leave_line, move, own_time, wait_for_requests
from pseudocron.model import lanes
from pseudocron.model.job import JobData, read_job
from pseudocron.model.record import FOREVER, Body, Record, digest, reader, to_body
from pseudocron.site.registry import registry
from pseudocron.stores.transaction import Transaction

_SUPERSEDED = "Superseded by a debounced enqueue with newer args."


class _Pointer(Body):
    job: str
    done: Record | None = None  # a copy, since `unique_for` may outlast the job's history
    earlier: str = ""  # the debounced job that `job` follows, which holds the key again if it outlasts `job`


_read_pointer = reader(_Pointer)


def key_of(data: JobData, hook: str = "") -> str:
    return f"unique:{digest(hook or data.hook, data.unique)}"


def holder_of(transaction: Transaction, data: JobData, now: int) -> Record | None:
    """The job that has this one's key, under any of its task's names."""
    keys = [key_of(data, hook) for hook in registry.hooks_of(data.hook)]
    transaction.load(keys)
    holders = (_holder(transaction, record, now) for record in map(transaction.get, keys) if record)
    return max(filter(None, holders), key=lambda job: job.key, default=None)  # the newest


def _holder(transaction: Transaction, record: Record, now: int) -> Record | None:
    pointer = _read_pointer(record.body)
    if pointer.done:
        return pointer.done if now < record.at else None
    for key in filter(None, (pointer.job, pointer.earlier)):
        if (job := transaction.get(key)) and _may_run(job, now):
            return job
    return None


def _may_run(job: Record, now: int) -> bool:
    state = lanes.state_of(job.lane)
    if state not in ("waiting", "running"):
        return state == "review"
    try:
        data = read_job(job.body)
    except msgspec.DecodeError:
        return False
    return bool(data.started) or not has_expired(data, max(now, own_time(job, data, now)))


def take(transaction: Transaction, job_key: str, data: JobData, earlier: str = "") -> None:
    """Call this after `holder` found nobody, or found the job `earlier`, which this one will follow."""
    transaction.put(key_of(data), lanes.KEPT, 0, to_body(_Pointer(job_key, earlier=earlier)))


def free(transaction: Transaction, ended: list[tuple[Record, JobData]]) -> None:
    """Free the keys of jobs that have ended, except while `unique_for` holds one after a success."""
    keys = [key_of(data) for _, data in ended]
    transaction.load(keys)
    for key, (job, data) in zip(keys, ended, strict=True):
        for hook in registry.hooks_of(data.hook):
            if hook != data.hook:  # a debounced job under that name may have handed the key back to this one
                _forget(transaction, key_of(data, hook), job.key)
        pointer = _forget(transaction, key, job.key)
        if pointer and data.unique_for and job.lane.startswith(lanes.DONE):
            pointer.done = job
            transaction.put(key, lanes.EXPIRING, job.at + data.unique_for, to_body(pointer))


def forget(transaction: Transaction, job_key: str, data: JobData) -> None:
    """Free a job's key, unless another job has it by now."""
    _forget(transaction, key_of(data), job_key)


def _forget(transaction: Transaction, key: str, job_key: str) -> _Pointer | None:
    """Returns the pointer if the key is now free."""
    record = transaction.get(key)
    pointer = _read_pointer(record.body) if record else _Pointer(job_key)
    if pointer.job != job_key:
        return None
    earlier = transaction.get(pointer.earlier) if pointer.earlier else None
    if earlier and lanes.state_of(earlier.lane) in ("waiting", "running", "review"):
        transaction.put(key, lanes.KEPT, 0, to_body(_Pointer(earlier.key)))
        return None
    transaction.delete(key)
    return pointer


def held_until(transaction: Transaction, job_key: str, data: JobData) -> int:
    """When `unique_for` stops holding the key for this job, or 0."""
    record = transaction.get(key_of(data)) if data.unique_for else None
    if record and (pointer := _read_pointer(record.body)).job == job_key and pointer.done:
        return record.at
    return 0


def debounce(change: Change, holder: Record, new: JobData, args: str) -> Record | None:
    """Give the key's holder these args and a later time. None if it has started, and a new job is needed."""
    data = read_or_fail(change, holder)
    if data is None or lanes.state_of(holder.lane) != "waiting" or data.wait:
        return None
    if data.attempt_records:  # its finished steps are those of the old args
        _supersede(change, holder, data)
        return None
    data.debounce_until = data.debounce_until or new.debounce_until
    data.due = max(min(new.due, data.debounce_until or FOREVER), 1)
    if new.requests:
        wait_for_requests(data, ((data.request_until and data.requests) or {}) | new.requests, change.now)
    data.queue, data.priority, data.meta, data.context = new.queue, new.priority, new.meta, new.context
    data.max_attempts, data.timeout, data.expires_after = new.max_attempts, new.timeout, new.expires_after
    if data.expires != new.expires:
        change.expiries[holder.key] = data.expires = new.expires
    if data.tags != new.tags:
        indexes.set_tags(change, holder.key, data, new.tags)
    if data.slot:
        leave_line(change, data)  # the new args may give another key
    attachments.keep_args(change, data, args)
    return move(change, "run", holder, data, data.due)


def drop_superseded(change: Change, keys: list[str]) -> None:
    """Cancel each debounced job that waits for a retry while a newer one would have to wait behind it."""
    for record in filter(None, map(change.get, keys)):
        data = read_or_fail(change, record)
        if data and lanes.state_of(record.lane) == "waiting":
            holder = holder_of(change, data, change.now)
            if holder and holder.key != record.key:
                _supersede(change, record, data)


def _supersede(change: Change, record: Record, data: JobData) -> None:
    data.error = f"{_SUPERSEDED} {data.error}".strip()
    move(change, "cancel", record, data, change.now)
