"""A job's attempts, each with its own steps and log, and the waits and decisions between them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from pseudocron.admin.jobs import current_wait
from pseudocron.args.values import decode
from pseudocron.jobs import attachments, steps
from pseudocron.jobs.actions import decisions_of
from pseudocron.jobs.job import Job, decode_step_result
from pseudocron.jobs.steps import StepData
from pseudocron.model import lanes
from pseudocron.model.checks import to_datetime
from pseudocron.model.job import TASK_PREFIX, attempt_keys, read_attempt
from pseudocron.runtime import Runtime
from pseudocron.stores.transaction import Transaction, each_record

LATEST_STEPS = 100
_LARGE_RESULT = 50_000  # characters; a quick timeline gives only the size of a larger one


class Entry(NamedTuple):
    kind: str  # "queued", "attempt", "wait" or "decision", or within an attempt "step", "map" or "log"
    after_attempts: int  # how many attempts had ended before it
    at: datetime | None  # unknown for an old step; for a wait, when it ends at the latest
    title: str  # for a line of a log, its level
    outcome: str = ""
    text: str = ""  # an attempt's error, a decision's note, a remark on a step, or a line of a log
    value: Any = None  # a step's result, or the args that an edit replaced

    # For an attempt.
    ended_at: datetime | None = None
    failed_in: str = ""  # such as "the step charge"
    traceback: str = ""
    parts: Sequence["Entry"] = ()  # its steps and its log, by their time


class Timeline(NamedTuple):
    entries: list[Entry]  # oldest first
    earlier_steps: int  # how many were left out


def timeline(runtime: Runtime, job: Job, *, quick: bool = True) -> Timeline:
    """Attempts are numbered through manual retries, which start `job.attempts` again."""
    stored = _stored_steps(runtime, job, quick)
    attempts, parts, loose = _attempts(runtime, job), defaultdict(list), []
    known = {attempt.after_attempts for attempt in attempts}
    for part in *_log(runtime, job), *_steps(runtime, job, stored):
        if part.after_attempts in known and (part.at or len(known) == 1):
            parts[part.after_attempts].append(part)
        else:
            loose.append(part if part.at else part._replace(text="attempt not recorded"))
    decisions = _decisions(runtime, job)
    # The sort is stable, so entries between the same two attempts keep the order of this list.
    entries = [
        Entry("queued", 0, job.created_at, "Queued"),
        *[entry for entry, during_attempt in decisions if not during_attempt],
        *loose,
        *[_with_parts(job, one, parts[one.after_attempts]) for one in attempts],
        *[entry for entry, during_attempt in decisions if during_attempt],
        *_present_wait(runtime, job),
    ]
    earlier = job.data.steps - len(stored) if quick and len(stored) == LATEST_STEPS else 0
    return Timeline(sorted(entries, key=lambda entry: entry.after_attempts), earlier)


def _with_parts(job: Job, attempt: Entry, parts: list[Entry]) -> Entry:
    return attempt._replace(parts=sorted(parts, key=lambda part: part.at or job.created_at))


def _attempts(runtime: Runtime, job: Job) -> list[Entry]:
    keys, count = attempt_keys(job.record.key, job.data), job.data.attempt_records
    records, found = runtime.store.get(keys), []
    for index, key in enumerate(keys, count - len(keys)):
        if record := records.get(key):
            one = read_attempt(record.body)
            found.append(
                Entry(
                    "attempt",
                    index,
                    to_datetime(one.started or record.at),
                    f"Attempt {index + 1}",
                    one.outcome,
                    one.error,
                    ended_at=to_datetime(record.at) if one.started else None,
                    failed_in=_step_words(job, one.step),
                    traceback=one.traceback,
                )
            )
    if job.state in ("running", "done"):
        error = job.data.error if job.state == "done" else ""  # a running job has that of the attempt before
        title = f"Attempt {count + 1}"
        found.append(Entry("attempt", count, job.started_at, title, job.state, error, None, job.finished_at))
    return found


def _step_words(job: Job, name: str) -> str:
    if job.data.children and name.startswith(steps.MAP_END):
        return f"the map {name.removeprefix(steps.MAP_END)}"
    return name and f"the step {name}"


def _log(runtime: Runtime, job: Job) -> list[Entry]:
    """Read for one attempt at a time, since a line's own number starts again at a manual retry."""
    return [
        Entry("log", index, line.at, line.level, text=line.message)
        for index in job.data.logs
        for line in attachments.read_log(runtime.store, job.record.key, replace(job.data, logs=(index,)))
    ]


def _present_wait(runtime: Runtime, job: Job) -> list[Entry]:
    """The wait that the job is in. Earlier waits show as steps."""
    if not (wait := current_wait(job, runtime.now())):
        return []
    verb = {"sleep": "Sleeps:", "message": "Waits for the message", "children": "Waits for its children:"}
    return [Entry("wait", job.data.attempt_records, wait.until, f"{verb[wait.kind]} {wait.name}")]


def _decisions(runtime: Runtime, job: Job) -> list[tuple[Entry, bool]]:
    """Each with whether it was made during an attempt."""
    return [
        (
            Entry(
                "decision",
                one.after_attempts,
                to_datetime(one.at),
                one.words[0].upper() + one.words[1:],
                text=one.note,
                value=decode(one.old_args or "null"),
            ),
            one.state == "running",
        )
        for one in decisions_of(Transaction(runtime.store), job.record.key, job.data)
    ]


def _stored_steps(runtime: Runtime, job: Job, quick: bool) -> list[tuple[StepData, str | None]]:
    """Oldest first, each with its encoded result unless that is too large to read."""
    if not job.data.steps:
        return []
    lane = [lanes.STEPS + job.record.key]
    if not quick:
        return [(steps.read_step(one.body), one.payload) for one in each_record(runtime.store, lane)]
    latest = runtime.store.scan(lane, LATEST_STEPS, newest=True, payloads=False)
    found = {one.key: steps.read_step(one.body) for one in reversed(latest)}
    results = runtime.store.get([key for key, step in found.items() if step.size <= _LARGE_RESULT])
    return [(step, results[key].payload if key in results else None) for key, step in found.items()]


def _steps(runtime: Runtime, job: Job, stored: list[tuple[StepData, str | None]]) -> list[Entry]:
    results = {(step.name, step.turn): result for step, result in stored}
    ends = {_end_of(step) for step, _ in stored if step.batch}
    found = []
    for step, result in stored:
        if (step.name, step.turn) in ends or not step.is_replayed:
            continue  # the attempt names a step that failed it
        entry = Entry("step", step.after_attempts, to_datetime(step.at) if step.at else None, step.name)
        if step.batch:
            count, task = step.batch.count, step.batch.hook.removeprefix(TASK_PREFIX)
            text = f"{count:,} {'child' if count == 1 else 'children'} of {task}"
            if _end_of(step) in results:
                text += f"; {_map_ending(results[_end_of(step)])}"
            entry = entry._replace(kind="map", title=step.name.removeprefix(steps.MAP_START), text=text)
        elif step.error:
            kind = step.error.classes[0].rpartition(":")[2]
            entry = entry._replace(outcome="error", text=f"raised {kind}: {step.error.text}")
        elif step.cancelled or step.timed_out:
            entry = entry._replace(text="cancelled" if step.cancelled else "timed out")
        elif result is None:
            entry = entry._replace(text=f"{step.size // 1000:,} kB of result")
        else:
            value = decode_step_result(runtime, step, result)
            entry = entry._replace(value=value, text=step.message and f"got {step.message}")
        found.append(entry)
    return found


def _end_of(start: StepData) -> tuple[str, int]:
    return steps.MAP_END + start.name.removeprefix(steps.MAP_START), start.turn


def _map_ending(failed: str | None) -> str:
    """`failed` is the result of a map's second step."""
    if failed is None:
        return "many did not succeed"
    return f"{len(places):,} did not succeed" if (places := decode(failed)) else "all succeeded"
