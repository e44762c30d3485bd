"""What parts of the system leave in the store for health to report, so that every process can read it."""

import logging
from typing import Any, Literal, NamedTuple

import msgspec

from pseudocron.model import lanes
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.policy import FREE_CUT_OFFS
from pseudocron.model.record import SECOND, Body, reader, to_body
from pseudocron.site.site import Site
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import Transaction, each_record, transact

# runner: {"kind"} of the last runner that took a lock or let go.
# loopback: {"cause", "detail"} of the last loopback; see `web.loopback.Cause`.
# broker: {"error"} of the last RabbitMQ consumer, empty while it is connected.
Topic = Literal["runner", "loopback", "broker"]
_DAY = 24 * 3600 * SECOND
NEXT_TRY = 300 * SECOND  # after a process could not load the app
_NOTES = "isolation"  # a lane with one record for each kind and hook; at = when it last happened


class Report(NamedTuple):
    at: int
    facts: dict[str, Any]


def report(transaction: Transaction, topic: Topic, now: int, **facts: object) -> None:
    transaction.get(f"status:{topic}")
    transaction.put(f"status:{topic}", lanes.KEPT, now, to_body(facts))


def latest(store: Store, topic: Topic) -> Report | None:
    record = Transaction(store).get(f"status:{topic}")
    return Report(record.at, msgspec.json.decode(record.body)) if record else None


Kind = Literal["cut-off", "computes", "blocks-loop", "no-process"]


class _NoteData(Body):
    kind: str
    hook: str
    reason: str


class Note(NamedTuple):
    """Something that health should show."""

    kind: str  # a `Kind`, unless another version wrote it
    hook: str
    reason: str
    at: int


_read_note = reader(_NoteData)


def recent_notes(store: Store, now: int) -> list[Note]:
    found = ((_read_note(record.body), record.at) for record in each_record(store, [_NOTES]))
    return [Note(data.kind, data.hook, data.reason, at) for data, at in found if at > now - _DAY]


def _set(transaction: Transaction, key: str, lane: str, at: int, body: str = "null") -> None:
    transaction.get(key)
    transaction.put(key, lane, at, body)


def _note(transaction: Transaction, now: int, kind: Kind, hook: str, reason: str) -> None:
    _set(transaction, f"isolation:{kind}:{hook}", _NOTES, now, to_body(_NoteData(kind, hook, reason)))


def _write_note(site: Site, kind: Kind, hook: str, reason: str) -> None:
    transact(site.store, lambda transaction: _note(transaction, site.now(), kind, hook, reason))


def note_cut_off(site: Site, job_id: str, hook: str, times: int) -> None:
    """Says nothing until the job has used up its free cut-offs."""
    if times < FREE_CUT_OFFS:
        return
    message = (
        "Shutdowns have cut off job %s (%s) %d times in a row, and each further one spends an attempt. "
        "Give its task isolate=True, or split its work into steps"
    )
    site.log(logging.ERROR, message, job_id, hook.removeprefix(TASK_PREFIX), times)
    _write_note(site, "cut-off", hook, job_id)


def note_computing(site: Site, hook: str, seconds: float) -> None:
    _write_note(site, "computes", hook, f"{seconds:.1f} s")


def note_blocked_loop(site: Site, job_id: str, hook: str) -> None:
    if not site.log.said_lately(topic := f"blocks {hook}"):
        message = "Job %s (%s) blocks the event loop"
        site.log.seldom(topic, logging.WARNING, message, job_id, hook.removeprefix(TASK_PREFIX))
        _write_note(site, "blocks-loop", hook, job_id)


def note_no_process(site: Site, reason: str, pool: str = "", hooks: tuple[str, ...] = ("",)) -> None:
    """With a `pool`, its runners give up on processes for a while: for these hooks or, with "", for all."""

    def change(transaction: Transaction) -> None:
        now = site.now()
        _note(transaction, now, "no-process", "", reason)
        for hook in hooks if pool else ():
            _set(
                transaction,
                f"no-process:{pool}:{hook}",
                lanes.name(lanes.NO_PROCESS, pool, hook),
                now + NEXT_TRY,
            )

    transact(site.store, change)
    site.log.seldom("no process", logging.WARNING, "Isolated jobs run in threads. %s.", reason)


def note_process_works(site: Site) -> None:
    transact(site.store, lambda transaction: transaction.delete("isolation:no-process:"))


def delete_ended(names: list[str], now: int, transaction: Transaction) -> None:
    """Of the `MOVED`, `NO_PROCESS` and `HOLDS` lanes with these names."""
    for record in transaction.scan(names, 500):
        if record.at <= now:
            transaction.delete(record.key)
