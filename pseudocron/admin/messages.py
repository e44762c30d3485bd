"""Sending a job a message as an operator, which its history keeps among the decisions."""

from pseudocron.admin import jobs
from pseudocron.admin.actions import check_version
from pseudocron.admin.jobs import Job
from pseudocron.admin.reasons import Reasons
from pseudocron.args.values import encode
from pseudocron.jobs import actions, steps
from pseudocron.jobs.actions import Decision
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.transitions import Change, amend
from pseudocron.model.checks import check_name
from pseudocron.model.errors import WrongState
from pseudocron.model.job import storable
from pseudocron.monitor.display import masked_json
from pseudocron.runtime import Runtime


def awaited(job: Job, now: int) -> tuple[str, ...]:
    """The names of the messages that would end its wait."""
    return job.data.wait.messages if job.data.wait and jobs.current_wait(job, now) else ()


def send(
    runtime: Runtime, job: Job, name: str, value: object, who: str, version: str | None = None
) -> list[str]:
    """Send a job a message. Returns what came of it, and then any caveat.

    With `version`, it is refused unless the job is still in that very wait, so a form sends only once.
    """
    check_version(version)
    key, message_key = job.record.key, steps.new_message_key()
    message = check_name(name, "a message's name", 150), encode(value, "the message")
    note = "" if value is None else storable(masked_json(value), 1000)

    def work(change: Change) -> Job:
        record, is_stored = change.get(key), change.repeat and change.get(message_key)
        if version is not None and record and not is_stored:
            _check_still_waits(change, Job(runtime, record), name, version)
        sent = Job(runtime, actions.send_message(change, key, message_key, *message))
        if is_stored:
            return sent
        data = sent.data
        data.decisions += 1
        decision = Decision(
            "run", change.now, sent.state, data.attempt_records, message_key, who, note, message=name
        )
        actions.add_decision(change, key, data, decision)
        return Job(runtime, amend(change, sent.record, sent.data))

    reasons, names = Reasons(runtime), awaited(job, runtime.now())
    after = change_jobs(runtime, work)
    runtime.notifier.notify()
    if name not in names:
        instead = (
            f"It waits for the message {' or '.join(names)}." if names else "It waits for no message now."
        )
        return [f"Stored the message {name}, until the job waits for it.", instead]
    why = reasons.of(after)
    return [f"Sent the message {name}, which ends the wait.", *[f"It cannot start yet. {why}."] * bool(why)]


def _check_still_waits(change: Change, job: Job, name: str, version: str) -> None:
    has_run = int(version.split("-")[1]) != job.data.attempt_records
    if not has_run and job.state == "waiting" and name not in awaited(job, change.now):
        raise WrongState(f"Sent nothing to job {job.id}, which no longer waits for the message {name}")
    if version != jobs.version(job) or name not in awaited(job, change.now):
        changes = actions.changes_since(change, job.record, job.data, version)
        raise WrongState(f"Sent nothing to job {job.id}, which has changed since you saw it: {changes}")
