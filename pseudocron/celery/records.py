"""The record that is kept under a Celery id: its job, its result, and whether it was revoked.

Celery chooses its ids itself, often long before it sends the task, so they cannot be the ids of jobs.
Each function here is a step of a write.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import TypeVar

import msgspec
from celery import states

from pseudocron.jobs import actions
from pseudocron.jobs.outcomes import read_or_fail
from pseudocron.jobs.transitions import Change, move
from pseudocron.model import lanes
from pseudocron.model.job import JobData
from pseudocron.model.record import FOREVER, SECOND, Body, Record, digest, reader, to_body

Kind = TypeVar("Kind", bound=Body)

# Every way in which a job ends shortens this. It only bounds what is left if a person deletes our own jobs.
UNFINISHED = 90 * 86_400 * SECOND

_LONGEST_ID = 100


class Entry(Body):
    job: str = ""  # the key of the latest job with this id
    delayed: bool = False  # that job was not ready when stored, so it may be waiting for its request
    state: str = ""
    text: str = ""  # the result, as Celery has encoded it
    binary: bool = False  # `text` is base64
    revoked: bool = False  # its job is to be cancelled when it is sent, or when it asks for a retry

    @property
    def value(self) -> str | bytes:
        return b64decode(self.text) if self.binary else self.text

    def set_value(self, state: str, value: str | bytes) -> None:
        self.state, self.binary = str(state or ""), isinstance(value, bytes)  # `update_state` needs no state
        self.text = b64encode(value).decode() if isinstance(value, bytes) else value


def key_of(kind: str, *ids: object) -> str:
    """The caller may choose any text as an id, and a key is limited."""
    name = ":".join(map(str, ids))
    return f"celery-{kind}:{name if len(name) <= _LONGEST_ID and name.isprintable() else digest(ascii(name))}"


def lenient_reader(kind: type[Kind]) -> Callable[[Record | None, int], Kind]:
    """A record that is missing, expired or damaged reads as new, so that it stops no other job's write."""
    read_body = reader(kind)

    def read(record: Record | None, now: int) -> Kind:
        if record and record.at > now:
            with suppress(msgspec.DecodeError):
                return read_body(record.body)
        return kind()

    return read


read_entry = lenient_reader(Entry)


def _get(change: Change, key: str) -> Entry:
    return read_entry(change.get(key), change.now)


def _save(change: Change, key: str, entry: Entry, until: int) -> None:
    """It is kept until then, or for as long as it already was to be."""
    old = change.get(key)
    change.put(key, lanes.EXPIRING, max(until, old.at if old else 0), to_body(entry))


def add_job(change: Change, key: str, record: Record, data: JobData) -> None:
    entry = _get(change, key)
    entry.job, entry.delayed = record.key, not record.lane.startswith(lanes.READY)
    _save(change, key, entry, record.at + UNFINISHED)
    if entry.revoked:
        data = copy(data)
        data.error = "Revoked before it was sent"
        move(change, "cancel", record, data, change.now)


def add_first_job(change: Change, key: str, record: Record, data: JobData) -> None:
    """`add_job`, in a write of its own. A new record gets a revision that its job can tell without a read."""
    if not change.repeat:
        change.rev = _first_rev(record.key)
    add_job(change, key, record, data)


def as_first_written(key: str, job_key: str) -> Record:
    return Record(key, lanes.EXPIRING, FOREVER, to_body(Entry(job_key)), rev=_first_rev(job_key))


def _first_rev(job_key: str) -> int:
    return int(digest(job_key)[:13], 16)


def set_result(change: Change, key: str, state: str, value: str | bytes, lifetime: int) -> None:
    entry = _get(change, key)
    if entry.state != states.SUCCESS:  # as in Celery's own backends, nothing replaces a success
        entry.set_value(state, value)
        _save(change, key, entry, change.now + lifetime)


def forget_result(change: Change, key: str) -> None:
    entry = _get(change, key)
    if entry.job or entry.revoked:
        entry.set_value("", "")
        _save(change, key, entry, 0)
    else:
        change.delete(key)


def end_job(change: Change, key: str, job_key: str, lifetime: int) -> None:
    """From now on the record is needed only for its result, unless another job has taken over its id."""
    entry = _get(change, key)
    if entry.job not in ("", job_key):
        return
    if entry.text:
        entry.revoked = False
        change.put(key, lanes.EXPIRING, change.now + lifetime, to_body(entry))
    else:
        change.delete(key)


def prepare_retry(change: Change, key: str, due: int) -> bool:
    """False if the task was revoked while it ran."""
    entry = _get(change, key)
    _save(change, key, entry, due + UNFINISHED)
    return not entry.revoked


def revoke(change: Change, key: str, result: str | bytes, lifetime: int, *, terminate: bool) -> str:
    """Returns the key of the job, if that has started and is now asked to stop."""
    entry = _get(change, key)
    job = change.get(entry.job) if entry.job else None
    state = lanes.state_of(job.lane) if job else ""
    is_live = state in ("waiting", "running", "review")
    if not is_live and entry.state in states.READY_STATES:
        return ""
    started = bool(job and state == "running" and (data := read_or_fail(change, job)) and data.started)
    if is_live and (terminate or not started):
        actions.stage(change, actions.Request("cancel"), {entry.job: None})
    if state != "running" and (
        entry.state in ("", states.RETRY) or (is_live and entry.state != states.SUCCESS)
    ):
        entry.set_value(states.REVOKED, result)
    entry.revoked = True
    _save(change, key, entry, change.now + lifetime)
    return entry.job if terminate and started else ""
