"""A job's attempts, steps, waits and decisions, in the order in which they happened."""

from datetime import datetime
from typing import Any, NamedTuple

from pseudocron.jobs import actions, steps
from pseudocron.jobs.job import Job, decode_step_result
from pseudocron.model import lanes
from pseudocron.model.checks import to_datetime
from pseudocron.runtime import Runtime
from pseudocron.stores.transaction import Transaction

LATEST_STEPS = 50


class Entry(NamedTuple):
    kind: str  # "queued", "step", "attempt", "wait" or "decision"; the job's page has a macro for each
    after_attempts: int  # how many attempts had ended before it
    at: datetime | None  # unknown for an old step; for a wait, when it ends at the latest
    title: str
    outcome: str = ""
    text: str = ""  # an attempt's error, or a decision's note
    started_at: datetime | None = None
    traceback: str = ""
    result: Any = None  # a step's


def timeline(runtime: Runtime, job: Job) -> list[Entry]:
    """Oldest first. Attempts are numbered through manual retries, which start `job.attempts` again."""
    # The sort is stable, so entries between the same two attempts keep the order of this list.
    entries = [
        Entry("queued", 0, job.created_at, "Queued"),
        *_decisions(runtime, job, while_running=False),
        *_steps(runtime, job),
        *_decisions(runtime, job, while_running=True),
        *_attempts(job),
        *_present_wait(job),
    ]
    return sorted(entries, key=lambda entry: entry.after_attempts)


def _attempts(job: Job) -> list[Entry]:
    history, ended = job.history, job.data.attempt_records + (job.state == "done")
    found = [
        Entry(
            "attempt",
            index,
            one.ended_at,
            f"Attempt {index + 1}",
            one.outcome,
            one.error,
            one.started_at,
            one.traceback,
        )
        for index, one in enumerate(history, ended - len(history))
    ]
    if job.state == "running":
        found.append(Entry("attempt", ended, job.started_at, f"Attempt {ended + 1}", "running"))
    return found


def _present_wait(job: Job) -> list[Entry]:
    """The wait that the job is in. Earlier waits show as the attempt and the step around them."""
    if not (wait := job.waiting_for):
        return []
    title = f"Sleeps: {wait.name}" if wait.kind == "sleep" else f"Waits for the message {wait.name}"
    return [Entry("wait", job.data.attempt_records, wait.until, title)]


def _decisions(runtime: Runtime, job: Job, *, while_running: bool) -> list[Entry]:
    return [
        Entry(
            "decision",
            one.after_attempts,
            to_datetime(one.at),
            one.words[0].upper() + one.words[1:],
            text=one.note,
        )
        for one in actions.decisions_of(Transaction(runtime.store), job.record.key, job.data)
        if (one.state == "running") == while_running
    ]


def _steps(runtime: Runtime, job: Job) -> list[Entry]:
    """A step stored by format 1 does not say which attempt took it, so it is listed under the first."""
    if not job.data.steps:
        return []
    several = job.data.attempt_records + (job.state in ("done", "running")) > 1
    remark = "attempt not recorded" if several else ""
    records = runtime.store.scan([lanes.STEPS + job.record.key], LATEST_STEPS, newest=True)
    found = []
    for record in reversed(records):
        if (step := steps.read_step(record.body)).unfinished:
            continue
        result = decode_step_result(runtime, step, record.payload)
        title = f"{step.name}, timed out" if step.timed_out else step.name
        at, text = (to_datetime(step.at), "") if step.at else (None, remark)
        found.append(Entry("step", step.after_attempts, at, title, text=text, result=result))
    return found
