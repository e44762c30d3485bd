"""What a person or a program may do to a stored job, and the record of each such decision.

An action raises, and changes nothing, if the job's state or version does not allow it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pseudocron.args.arguments import OPAQUE
from pseudocron.args.values import decode
from pseudocron.jobs import attachments, children, dependencies, pruning, steps, unique
from pseudocron.jobs.changes import change_for_app, change_jobs
from pseudocron.jobs.outcomes import read_or_fail
from pseudocron.jobs.transitions import Change, amend, check, move
from pseudocron.model import lanes
from pseudocron.model.errors import JobNotFound, WrongState
from pseudocron.model.job import (
    KEPT_DECISIONS,
    NO_RETRY,
    JobData,
    attempt_key,
    decision_key,
    decision_keys,
    job_id,
    read_attempt,
    storable,
)
from pseudocron.model.record import Body, Record, digest, new_id, reader, to_body
from pseudocron.site import signals
from pseudocron.site.site import Site
from pseudocron.stores.transaction import Transaction

PAST = {
    "retry": "retried",
    "run": "made due",
    "cancel": "cancelled",
    "delete": "deleted",
    "approve": "approved",
    "reject": "rejected",
}


class Decision(Body):
    action: str
    at: int
    state: str  # the job's, before the decision
    after_attempts: int  # how many attempts had ended
    request: str  # the id of the call that made it
    who: str = ""  # empty if the app's code made the call
    note: str = ""
    old_args: str = ""  # encoded, if a retry gave the job new ones
    message: str = ""  # the name of one that was sent; its action is "run", which 0.2.0 can show

    @property
    def words(self) -> str:
        """Such as "approved by ada"."""
        if self.message:
            return f"sent the message {self.message!r} by {self.who}"
        verb = "asked to stop" if self.state == "running" else PAST[self.action]
        if self.old_args:
            verb = f"edited and {verb}"
        return f"{verb} by {self.who or 'the application'}"


_read = reader(Decision)


def add_decision(transaction: Transaction, job_key: str, data: JobData, decision: Decision) -> None:
    """Store a decision that `data.decisions` already counts."""
    key = decision_key(job_key, data.decisions - 1)
    if data.decisions > KEPT_DECISIONS:
        transaction.get(key)  # it replaces the oldest one
    transaction.put(key, lanes.KEPT, decision.at, to_body(decision))


def decisions_of(transaction: Transaction, job_key: str, data: JobData) -> list[Decision]:
    """Oldest first."""
    wanted = decision_keys(job_key, data)
    transaction.load(wanted)
    return [_read(record.body) for record in map(transaction.get, wanted) if record]


def version_of(record: Record, data: JobData) -> str:
    """Changes with the job's state and args, and with each attempt and decision; not with its progress."""
    counts = f"{lanes.state_of(record.lane)}-{data.attempt_records}-{data.decisions}"
    return f"{counts}-{_new_args(data)}" if _new_args(data) else counts


def _new_args(data: JobData) -> str:
    """Stands for the args that a debounce or an edit has put in place of the first ones."""
    return digest(data.args, data.args_key)[:8] if data.args or data.args_key else ""


def changes_since(transaction: Transaction, record: Record, data: JobData, seen: str) -> str:
    """What has happened to a job since the version `seen`, in words."""
    _, attempts, decisions, *args = seen.split("-")
    changes = []
    if "".join(args) != _new_args(data):
        changes.append("its args were replaced")
    if data.decisions > int(decisions):
        changes += [f"it was {last.words}" for last in decisions_of(transaction, record.key, data)[-1:]]
    if data.attempt_records > int(attempts):
        changes.append("it has run again" if int(attempts) else "it has run")
    state = lanes.state_of(record.lane)
    changes.append("it is now in review, for a new reason" if state == "review" else f"it is now {state}")
    return "; ".join(changes)


# Gets the job, and the request's detail. It refuses before it writes.
Action = Callable[[Change, Record, JobData, str], Record | None]
Refusal = JobNotFound | WrongState


@dataclass(frozen=True)
class Request:
    action: str  # retry, run, cancel, approve, reject or delete
    detail: str = ""  # an encoded approval, a rejection's reason, or the encoded args for a retry
    who: str = ""  # empty for the app's own code
    id: str = field(default_factory=new_id)

    @property
    def note(self) -> str:
        if self.action != "approve":
            return "" if self.action == "retry" else self.detail
        approval = decode(self.detail)
        if approval is True:
            return ""
        return approval if isinstance(approval, str) else self.detail


@dataclass
class Results:
    changed: list[Record] = field(default_factory=list)  # as they are afterwards
    deleted: int = 0
    refusals: list[Refusal] = field(default_factory=list)


def apply(site: Site, name: str, key: str, detail: str = "") -> Record | None:
    """Retry, run, cancel, approve, reject or delete a job, and return it as it is afterwards."""
    request = Request(name, detail)
    return change_for_app(
        site, lambda change: _apply(change, request, key, None), lambda: follow_up(site, name, [key])
    )


def apply_each(site: Site, request: Request, versions: Mapping[str, str | None]) -> Results:
    """The same for several jobs in one write. A refusal does not stop the others."""
    results = change_jobs(site, lambda change: stage(change, request, versions))
    follow_up(site, request.action, [record.key for record in results.changed])
    return results


def stage(change: Change, request: Request, versions: Mapping[str, str | None]) -> Results:
    """Act on jobs, by key, unless they have changed from the version given. Call `follow_up` afterwards."""
    change.load(versions)
    results = Results()
    for key, version in versions.items():
        try:
            if record := _apply(change, request, key, version):
                results.changed.append(record)
            else:
                results.deleted += 1
        except (JobNotFound, WrongState) as refusal:
            results.refusals.append(refusal)
    return results


def follow_up(site: Site, name: str, keys: list[str]) -> None:
    if name == "cancel":
        signals.cancel_requested.send(site, keys=keys)
    if name in ("cancel", "reject", "delete"):
        pruning.cancel_orphans(site)
    if name == "delete":
        pruning.settle_dependencies(site)  # now, so that jobs that can no longer run free their keys
    site.notifier.notify()


def _apply(change: Change, request: Request, key: str, version: str | None) -> Record | None:
    name, record = request.action, change.get(key)
    if record is None and name == "delete" and change.repeat:
        return None  # deleted by a try whose reply was lost
    if record is None:
        raise JobNotFound(f"There is no job {job_id(key)}")
    data = read_or_fail(change, record)
    if data is None:
        check(name, record)
        if name == "delete":
            _delete(change, record, JobData("", 0, dependants=True))
        return change.get(key)
    if change.repeat and any(one.request == request.id for one in decisions_of(change, key, data)):
        return record  # done by a try whose reply was lost
    if version is not None and version != version_of(record, data):
        changes = changes_since(change, record, data, version)
        raise WrongState(f"Did not {name} job {job_id(key)}, which has changed since you saw it: {changes}")
    check(name, record)
    if name == "delete":
        _delete(change, record, data)
        return None
    state, note = lanes.state_of(record.lane), storable(request.note, 1000)
    decision = Decision(name, change.now, state, data.attempt_records, request.id, request.who, note)
    if name == "retry" and request.detail:
        decision.old_args = attachments.read_args(change.store, record, data)
        if isinstance(old := decode(decision.old_args), dict) and OPAQUE in old:
            raise WrongState(
                f"Cannot edit job {job_id(key)}: its args only describe a message that is not JSON"
            )
    data.decisions += 1
    changed = _ACTIONS[name](change, record, data, request.detail)
    add_decision(change, key, data, decision)
    return changed


def _requeue(change: Change, name: str, record: Record, data: JobData) -> Record:
    data.expires = data.next_tick = 0  # a person asked for this run, so neither deadline holds
    data.request_until = 0
    if data.schedule_key:
        _rejoin_schedule(change, record.key, data)
    return move(change, name, record, data, change.now)


class _ScheduleState(Body):
    """The fields of `ScheduleData` that a retry needs. The others are kept as they are."""

    paused: bool = False
    requeued: tuple[str, ...] = ()


_read_schedule_state = reader(_ScheduleState)


def _rejoin_schedule(change: Change, key: str, data: JobData) -> None:
    """List a retried run with its schedule, so that pausing or deleting the schedule stops it.

    If the schedule is paused or deleted already, the run gets one attempt.
    """
    record = change.get(data.schedule_key)
    if record is None:
        data.next_tick = NO_RETRY
        return
    schedule = _read_schedule_state(record.body)
    if schedule.paused:
        data.next_tick = NO_RETRY
    if key not in schedule.requeued:
        schedule.requeued += (key,)
    change.put(record.key, record.lane, record.at, to_body(schedule))


def _retry(change: Change, record: Record, data: JobData, args: str) -> Record:
    if data.run_if == "failed" and not data.blockers and not data.failed_parents:
        raise WrongState(f"Cannot retry job {job_id(record.key)}: {dependencies.NOTHING_FAILED}")
    if data.unique:
        if holder := unique.holder_of(change, data, change.now):
            raise WrongState(f"Cannot retry: job {job_id(holder.key)} now holds its unique key")
        unique.take(change, record.key, data)
    if record.lane.startswith(lanes.CANCELLED):
        data.error = ""  # it said why the job was cancelled
    data.attempts = data.deaths = data.retries = data.cut_offs = 0
    steps.forget_uncaught_timeout(change, record.key, data)
    if args:
        attachments.keep_args(change, data, args)
    if data.children:
        data.children.run_again = True
    return _requeue(change, "retry", record, data)


def retry_children(change: Change, keys: list[str]) -> None:
    """For the retry of their parent. Those that a person has retried meanwhile are left as they are."""
    stage(change, Request("retry", who="its parent"), dict.fromkeys(keys))


def _run(change: Change, record: Record, data: JobData, _: str) -> Record:
    if data.blockers:
        raise WrongState(f"Cannot run job {job_id(record.key)} now: it waits for other jobs")
    if data.wait:
        data.wait.until = min(data.wait.until, change.now)
    data.request_until = 0
    return move(change, "run", record, data, min(record.at, change.now))


def _cancel(change: Change, record: Record, data: JobData, _: str) -> Record:
    if lanes.state_of(record.lane) == "running":
        data.cancel = True  # only its runner may move it
        return amend(change, record, data)
    data.error = "Cancelled"
    return move(change, "cancel", record, data, change.now)


def _approve(change: Change, record: Record, data: JobData, approval: str) -> Record:
    # A job that is in review after a crash has asked nothing, so approving it only lets it run again.
    last = change.get(attempt_key(record.key, data.attempt_records - 1))
    if last and read_attempt(last.body).outcome == "review":
        if data.unmatched_step:
            data.approved_steps += (data.unmatched_step,)
        else:
            data.approval = approval
    data.error = data.unmatched_step = ""
    return _requeue(change, "approve", record, data)


def _reject(change: Change, record: Record, data: JobData, reason: str) -> Record:
    data.error = storable(f"Rejected: {reason}" if reason else "Rejected", 1000)
    return move(change, "reject", record, data, change.now)


def _delete(change: Change, record: Record, data: JobData) -> None:
    if (parent := children.needed_by(change, data)) and not parent.lane.startswith(lanes.CANCELLED):
        raise WrongState(
            f"Cannot delete job {job_id(record.key)}: its parent {job_id(parent.key)} still needs it. "
            f"{'Delete' if children.has_ended(record) else 'Cancel it instead, or delete'} the parent first"
        )
    move(change, "delete", record, data, change.now)
    pruning.erase(change, [(record, data)], keep_unique_for=False)


_ACTIONS: dict[str, Action] = {
    "retry": _retry,
    "run": _run,
    "cancel": _cancel,
    "approve": _approve,
    "reject": _reject,
}


def send_message(change: Change, job_key: str, message_key: str, name: str, value: str) -> Record:
    record = change.get(job_key)
    if record is None:
        raise JobNotFound(f"There is no job {job_id(job_key)}")
    if change.repeat and change.get(message_key):
        return record  # stored by a try whose reply was lost
    state, data = lanes.state_of(record.lane), read_or_fail(change, record)
    if data is None or state in ("done", "cancelled"):
        raise WrongState(f"Cannot send to job {job_id(job_key)}: its state is {state}")
    data.messages += 1
    change.put(message_key, lanes.name(lanes.MESSAGES, job_key, name), data.messages, "null", value)
    if state == "waiting" and data.wait and name in data.wait.messages:
        return move(change, "run", record, data, min(record.at, change.now))
    return amend(change, record, data)
