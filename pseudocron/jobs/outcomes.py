"""Which transition a job makes when an attempt ends, however it ends, or when it expires without one."""

import logging
from collections.abc import Sequence

import msgspec

from pseudocron.jobs import attachments, steps
from pseudocron.jobs.transitions import Change, ExtraWrite, FreedSlot, due_time, has_expired, move
from pseudocron.model import lanes
from pseudocron.model.job import (
    KEPT_ATTEMPTS,
    AttemptData,
    JobData,
    OutcomeKind,
    Progress,
    Wait,
    attempt_key,
    job_id,
    read_job,
    storable,
)
from pseudocron.model.policy import FREE_CUT_OFFS, MAX_DEATHS, default_backoff
from pseudocron.model.record import SECOND, Record, digest, to_body
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.stores.transaction import Transaction

DAMAGED = "(damaged)"  # the hook of a job whose record cannot be read
EXPIRED = "Expired before"  # starts the error of such a job, as does the next
TIMED_OUT = "Passed its time limit"
_EXPIRY_KEY = "expiry:"
_CHUNK = 200


class Outcome(msgspec.Struct):
    """How an attempt ended."""

    kind: OutcomeKind
    started: int
    ended: int
    result: str = ""
    error: str = ""
    traceback: str = ""
    wait: int | None = None  # before the next attempt; None if there is to be none
    passed: tuple[str, ...] = ()
    progress: Progress | None = None
    log: list[attachments.Line] | None = None
    suspension: Wait | None = None
    messages_seen: int = 0  # how many it had been sent when it found none to take
    blamed: bool = False  # for the death of its runner
    cut_off: bool = False  # a shutdown stopped it in a thread
    unfinished_steps: Sequence[steps.StepData] = ()
    unmatched_step: str = ""
    failed_step: str = ""
    hold: tuple[str, int] | None = None  # a limit's name, and until when nothing under it is to start
    extra: ExtraWrite | None = None
    # Not stored.
    new_children: Sequence[Record] = ()  # which `extra` adds
    raised: BaseException | None = None
    duration: float = 0.0  # seconds


def allowed_attempts(data: JobData) -> int:
    return data.max_attempts or registry.policy(data.hook).max_attempts


def finish(change: Change, record: Record, outcome: Outcome, known: JobData | None = None) -> Record:
    """Record an attempt, and move its job to where the outcome puts it. `known` is the record's body."""
    data = msgspec.structs.replace(known) if known else read_job(record.body)
    data.started, data.error = outcome.started, outcome.error
    if outcome.progress:
        data.progress = outcome.progress
    if outcome.result:
        attachments.keep_result(change, data, outcome.result)
    if outcome.log:
        attachments.save_log(change, record.key, data, outcome.log)
    if outcome.extra:
        outcome.extra.apply(change, record, data)
    if outcome.kind == "done":
        data.attempts += 1
        data.ready = record.at
        if data.messages:
            steps.delete_messages(change, record.key)
        return move(change, "succeed", record, data, outcome.ended)
    if outcome.hold:
        _hold(change, *outcome.hold)
    if outcome.unfinished_steps:
        steps.save_unfinished(change, record.key, data, list(outcome.unfinished_steps))
    _add_to_history(change, record, data, outcome)
    data.passed = outcome.passed or data.passed
    name, at = _transition(record, data, outcome)
    if name == "suspend" and data.expires:
        change.expiries[record.key] = data.expires = 0  # it has started in time
    if name == "requeue" and data.debounced:
        change.requeued_debounced.append(record.key)
    moved = move(change, name, record, data, at)
    if outcome.extra and outcome.kind == "error":
        change.aborted.pop(record.key, None)  # its handler has dealt with the failure
    return moved


def hold_key(limit: str) -> str:
    return f"hold:{digest(limit)}"


def _hold(change: Change, limit: str, until: int) -> None:
    earlier = change.get(key := hold_key(limit))
    if earlier is None or earlier.at < until:
        change.put(key, lanes.name(lanes.HOLDS, limit), until, "null")


def _add_to_history(change: Change, record: Record, data: JobData, outcome: Outcome) -> None:
    number, key = data.attempts + 1, attempt_key(record.key, data.attempt_records)
    attempt = AttemptData(
        job_id(record.key), number, outcome.started, outcome.kind, outcome.error, outcome.traceback
    )
    attempt.step = outcome.failed_step
    if data.attempt_records >= KEPT_ATTEMPTS:
        change.get(key)  # it replaces the oldest one
    change.put(key, lanes.name(lanes.ATTEMPTS, data.hook), outcome.ended, to_body(attempt))
    data.attempt_records += 1


def _transition(record: Record, data: JobData, outcome: Outcome) -> tuple[str, int]:
    now, wait = outcome.ended, outcome.wait
    match outcome.kind:
        case "cancelled":
            return "cancel", now
        case "expired":
            return "fail", now
        case "review":
            data.unmatched_step = outcome.unmatched_step
            if not outcome.unmatched_step:
                data.approval = ""  # it answered an earlier question
            return "ask", now
        case "suspended" if outcome.suspension:
            data.wait, data.error, data.suspect, data.repeat_suspect = outcome.suspension, "", False, False
            if data.wait.children and data.children and not data.children.unended:
                # The last one ended just now. Or the count is wrong, so the job must not come back at once.
                return "suspend", now + SECOND
            sent_meanwhile = data.wait.message and data.messages != outcome.messages_seen
            return "suspend", now if sent_meanwhile else data.wait.until
        case "interrupted" | "lost" if data.at_most_once:
            data.error += ". It may run at most once, and may have done its work: check before approving it"
            return "ask", now
        case "lost" if outcome.blamed:
            data.deaths += 1
            data.attempts += 1
            wait = default_backoff(data.deaths) if data.deaths < MAX_DEATHS else None
        case "interrupted" if outcome.cut_off and data.cut_offs >= FREE_CUT_OFFS:
            data.cut_offs += 1
            data.attempts += 1
        case "interrupted" | "lost":
            data.interruptions += 1
            data.cut_offs += outcome.cut_off
            if outcome.kind == "lost":
                data.suspect = True
                data.repeat_suspect = data.repeat_suspect or data.started_as_suspect
            return "requeue", due_time(record, data, now)
        case "error":
            data.attempts += 1
            data.suspect = data.repeat_suspect = False
        case "retry":
            data.retries += 1
            data.suspect = data.repeat_suspect = False
    if data.cancel:
        return "cancel", now
    if wait is None or (outcome.kind != "retry" and data.attempts >= allowed_attempts(data)):
        return "fail", now
    if has_expired(data, now + wait):
        data.error = f"{EXPIRED} its next attempt. {data.error}"
    return ("requeue", now + wait) if may_run_at(data, now + wait) else ("fail", now)


def timed_out(data: JobData, started: int, now: int, ending: str) -> Outcome:
    """For an attempt that never returned. `ending` says what became of it."""
    return Outcome("error", started, now, error=f"{TIMED_OUT}, and {ending}", wait=_backoff(data))


def cut_off(data: JobData, started: int, now: int) -> Outcome:
    """For an attempt that a shutdown stopped in a thread. It is free unless that keeps happening."""
    outcome = Outcome("interrupted", started, now, error="Interrupted by a shutdown", cut_off=True)
    if data.cut_offs >= FREE_CUT_OFFS:
        outcome.error += f", {data.cut_offs + 1} times in a row. Give its task isolate=True"
        outcome.wait = _backoff(data)
    return outcome


def _backoff(data: JobData) -> int:
    try:
        return registry.policy(data.hook).backoff(data.attempts + 1)
    except Exception:
        return default_backoff(data.attempts + 1)


def may_run_at(data: JobData, at: int) -> bool:
    """Whether a job's expiry and its schedule allow another attempt at this time."""
    return not (has_expired(data, at) or data.schedule_stopped or 0 < data.next_tick <= at)


def hand_back(change: Change, record: Record) -> None:
    """Return a claimed job that never started, as it was."""
    if data := read_or_fail(change, record):
        move(change, "requeue", record, data, due_time(record, data, change.now))


def read_or_fail(change: Change, record: Record) -> JobData | None:
    """The job's data. If its record is damaged it fails instead, with its args, and stops nothing else."""
    try:
        return read_job(record.body)
    except msgspec.DecodeError as error:
        text = storable(f"Its record is damaged ({error}). It read: {record.body}")
    if lanes.state_of(record.lane) in ("waiting", "running"):
        move(change, "fail", record, JobData(DAMAGED, change.now, error=text, dependants=True), change.now)
        _unblock_every_key(change)
    return None


def _unblock_every_key(change: Change) -> None:
    """A damaged job may have led the line for a concurrency key, and no longer says which."""
    for lane in change.store.lanes(lanes.BLOCKED):
        if not lanes.is_fair_line(lane):
            hook, queue, priority, slot = lanes.waiting(lane)
            change.freed_slots.append(FreedSlot(hook, slot, "", queue, priority))


def expiry_entry(job_key: str, at: int) -> Record:
    return Record(_EXPIRY_KEY + job_key, lanes.EXPIRIES, at, "null")


def update_expiries(transaction: Transaction, expiries: dict[str, int]) -> None:
    transaction.load(_EXPIRY_KEY + job_key for job_key in expiries)
    for job_key, at in expiries.items():
        if at:
            transaction.put(_EXPIRY_KEY + job_key, lanes.EXPIRIES, at, "null")
        else:
            transaction.delete(_EXPIRY_KEY + job_key)


def expired(now: int) -> Outcome:
    return Outcome("expired", 0, now, error=f"{EXPIRED} it could start")


def log_expired(site: Site, record: Record) -> None:
    data, name = read_job(record.body), job_id(record.key)
    fields = {"job_id": name, "hook": data.hook, "attempt": data.attempts + 1}
    site.log(logging.WARNING, "Job %s (%s) expired before it could start", name, data.name, job=fields)


def expire_some(change: Change) -> list[Record]:
    """Fail one chunk of the waiting jobs whose time has passed, and return them."""
    entries = change.pick_first([lanes.EXPIRIES], _CHUNK, change.now)
    keys = [entry.key.removeprefix(_EXPIRY_KEY) for entry in entries]
    change.load(keys)
    failed = []
    for key in keys:
        change.expiries[key] = 0
        record = change.get(key)
        if record is None or not (data := read_or_fail(change, record)):
            continue
        if lanes.state_of(record.lane) != "waiting":
            # If the job is going back to waiting right now, that write must conflict with ours and
            # look at its expiry again.
            change.touch(record)
        elif has_expired(data, change.now):
            failed.append(finish(change, record, expired(change.now)))
        else:
            change.expiries[key] = data.expires
    return failed
