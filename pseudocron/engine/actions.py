"""What a person or a program may do to a stored job. Each raises, and changes nothing, if it may not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pseudocron import signals
from pseudocron.engine import decisions, dependencies, pruning, steps, unique
from pseudocron.engine.changes import change_jobs
from pseudocron.engine.outcomes import read_or_fail
from pseudocron.engine.transitions import Change, amend, check, move
from pseudocron.model import lanes
from pseudocron.model.body import Body, reader, to_body
from pseudocron.model.errors import JobNotFound, WrongState
from pseudocron.model.ids import new_id
from pseudocron.model.job import NO_RETRY, JobData, attempt_key, job_id, read_attempt, storable
from pseudocron.model.record import Record
from pseudocron.model.values import decode
from pseudocron.runtime import Runtime

# Gets the job, and an encoded approval or a rejection's reason. It refuses before it writes.
Action = Callable[[Change, Record, JobData, str], Record | None]
Refusal = JobNotFound | WrongState


@dataclass(frozen=True)
class Request:
    action: str  # retry, run, cancel, approve, reject or delete
    detail: str = ""  # an encoded approval, or a rejection's reason
    who: str = ""  # empty for the app's own code
    id: str = field(default_factory=new_id)

    @property
    def note(self) -> str:
        if self.action != "approve":
            return self.detail
        approval = decode(self.detail)
        if approval is True:
            return ""
        return approval if isinstance(approval, str) else self.detail


@dataclass
class Results:
    changed: list[Record] = field(default_factory=list)  # as they are afterwards
    deleted: int = 0
    refusals: list[Refusal] = field(default_factory=list)


def apply(runtime: Runtime, name: str, key: str, detail: str = "") -> Record | None:
    """Retry, run, cancel, approve, reject or delete a job, and return it as it is afterwards."""
    request = Request(name, detail)
    changed = change_jobs(runtime, lambda change: _apply(change, request, key, None))
    follow_up(runtime, name, [key])
    return changed


def apply_each(runtime: Runtime, request: Request, versions: Mapping[str, str | None]) -> Results:
    """The same for several jobs in one write. A refusal does not stop the others."""
    results = change_jobs(runtime, lambda change: stage(change, request, versions))
    follow_up(runtime, request.action, [record.key for record in results.changed])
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


def follow_up(runtime: Runtime, name: str, keys: list[str]) -> None:
    if name == "cancel":
        signals.cancel_requested.send(runtime, keys=keys)
    if name == "delete":
        pruning.settle_dependencies(runtime)  # now, so that jobs that can no longer run free their keys
    runtime.notifier.notify()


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
    if change.repeat and any(one.request == request.id for one in decisions.of_job(change, key, data)):
        return record  # done by a try whose reply was lost
    if version is not None and version != decisions.version(record, data):
        changes = decisions.changes_since(change, record, data, version)
        raise WrongState(f"Did not {name} job {job_id(key)}, which has changed since you saw it: {changes}")
    check(name, record)
    if name == "delete":
        _delete(change, record, data)
        return None
    state, note = lanes.state_of(record.lane), storable(request.note, 1000)
    decision = decisions.Decision(
        name, change.now, state, data.attempt_records, request.id, request.who, note
    )
    data.decisions += 1
    changed = _ACTIONS[name](change, record, data, request.detail)
    decisions.add(change, key, data, decision)
    return changed


def _requeue(change: Change, name: str, record: Record, data: JobData) -> Record:
    data.expires = data.next_tick = 0  # the person's word outranks both
    if data.schedule_key:
        _rejoin_schedule(change, record.key, data)
    return move(change, name, record, data, change.now)


class _ScheduleState(Body):
    """The fields of `ScheduleData` that a retry needs. The others are kept as they are."""

    paused: bool = False
    requeued: tuple[str, ...] = ()


_read_schedule_state = reader(_ScheduleState)


def _rejoin_schedule(change: Change, key: str, data: JobData) -> None:
    """List a run with its schedule, so that a pause or a deletion finds it. After one, it runs only once."""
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


def _retry(change: Change, record: Record, data: JobData, _: str) -> Record:
    if data.run_if == "failed" and not data.blockers and not data.failed_parents:
        raise WrongState(f"Cannot retry job {job_id(record.key)}: {dependencies.NOTHING_FAILED}")
    if data.unique:
        if holder := unique.holder(change, data, change.now):
            raise WrongState(f"Cannot retry: job {job_id(holder.key)} now holds its unique key")
        unique.take(change, record.key, data)
    data.attempts = data.deaths = data.retries = 0
    steps.forget_uncaught_timeout(change, record.key, data)
    return _requeue(change, "retry", record, data)


def _run(change: Change, record: Record, data: JobData, _: str) -> Record:
    if data.blockers:
        raise WrongState(f"Cannot run job {job_id(record.key)} now: it waits for other jobs")
    if data.wait:
        data.wait.until = min(data.wait.until, change.now)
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
        data.approval = approval
    data.error = ""
    return _requeue(change, "approve", record, data)


def _reject(change: Change, record: Record, data: JobData, reason: str) -> Record:
    data.error = storable(f"Rejected: {reason}" if reason else "Rejected", 1000)
    return move(change, "reject", record, data, change.now)


def _delete(change: Change, record: Record, data: JobData) -> None:
    move(change, "delete", record, data, change.now)
    pruning.erase(change, [(record, data)], keep_unique_for=False)


_ACTIONS: dict[str, Action] = {
    "retry": _retry,
    "run": _run,
    "cancel": _cancel,
    "approve": _approve,
    "reject": _reject,
}
