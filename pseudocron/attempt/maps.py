"""`job.map`: queueing a job's children, and reading their results once all have ended.

A map is two steps. The first is stored with the children, in the write that suspends the job, so a crash
leaves both or neither. The second notes which children had failed, so that a replay takes the same path.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from pseudocron.args.values import decode, fingerprint
from pseudocron.attempt.calls import NO_CALL, Call
from pseudocron.attempt.claim import RunningAttempt
from pseudocron.attempt.steps import steps_of
from pseudocron.jobs import actions, attachments, children, enqueue, steps
from pseudocron.jobs.job import ChildFailed, Job
from pseudocron.jobs.steps import StepData
from pseudocron.jobs.transitions import Change, ExtraWrite
from pseudocron.model import lanes
from pseudocron.model.errors import InvalidInput, StepFailure
from pseudocron.model.job import Batch, Children, JobData, Wait, job_id, read_job
from pseudocron.model.record import FOREVER, Record, digest, to_body
from pseudocron.site.registry import registry

# A map's children are stored in one write, for which the runner's other outcomes wait.
MAX_CHILDREN = 50_000
MAX_CHARACTERS = 50_000_000

Returned = TypeVar("Returned", covariant=True)


class Work(NamedTuple):
    """What a map was given. `Task` makes it."""

    payloads: list[str]
    # Given the parent: the data that the children share, and their records, with consecutive ids.
    draft: Callable[[Job], tuple[JobData, list[Record]]]


class Mappable(Protocol[Returned]):
    """A `Task`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Returned: ...

    def _as_children(self, many_kwargs: Iterable[Mapping[str, Any]]) -> Work: ...


def check_size(count: int, characters: int) -> None:
    if count > MAX_CHILDREN or characters > MAX_CHARACTERS:
        raise InvalidInput(
            f"A map takes up to {MAX_CHILDREN:,} children, with {MAX_CHARACTERS // 10**6} MB of args in all. "
            "Give each child more to do, or let the children have maps of their own"
        )


class _ParentsWrite:
    """An `ExtraWrite` that is stored with a parent's outcome."""

    keys, expected, adds_jobs = (), (), True


@dataclass
class _Start(_ParentsWrite):
    step: StepData
    batch: Batch
    records: list[Record]

    def apply(self, change: Change, record: Record, data: JobData) -> None:
        self.step.batch = self.batch
        steps.add(change, record.key, data, self.step, "null")
        change.put_all(self.records)
        data.children = Children(self.batch, self.batch.count, has_others=data.children is not None)


@dataclass
class _WaitAgain(_ParentsWrite):
    """For a map that was started earlier. It counts the children that are to end afresh."""

    batch: Batch
    unended: list[str]
    to_retry: list[str] | None = None  # after the parent's own retry

    def apply(self, change: Change, record: Record, data: JobData) -> None:
        assert data.children
        if self.to_retry is not None:
            actions.retry_children(change, self.to_retry)
            data.children.run_again = False
        change.load(awaited := self.unended + (self.to_retry or []))
        change.ended_children.pop(record.key, None)  # the new count has those
        found = filter(None, map(change.get, awaited))
        data.children.latest = self.batch
        data.children.unended = sum(not children.has_ended(child) for child in found)


@dataclass
class _Forget(_ParentsWrite):
    """For a `ChildFailed` that ended the attempt. The next attempt runs the failed children again."""

    step_key: str

    def apply(self, change: Change, record: Record, data: JobData) -> None:
        change.delete(self.step_key)
        if data.children:
            data.children.run_again = True


class Map:
    """One call of `map`."""

    def __init__(self, attempt: RunningAttempt, parent: Job, name: str) -> None:
        self._attempt, self._parent, self._name = attempt, parent, name
        self._steps, self._store = steps_of(attempt), attempt.site.store

    def run(self, work: Work) -> list[Any]:
        # Not by the task's name, which a deploy may change.
        args = digest(*[fingerprint(decode(payload)) for payload in work.payloads])
        start = self._steps.use(steps.MAP_START + self._name, Call(args, [], args))
        if not start.key:
            self._steps.refuse_open_transaction(start, "was not started")
            if work.payloads:
                self._start(start.step, work)
            self._steps.store(start, "null")
        return self._results(start.step.batch) if start.step.batch else []

    def _start(self, step: StepData, work: Work) -> NoReturn:
        child, drafts = work.draft(self._parent)
        batch = Batch(child.hook, job_id(drafts[0].key), len(drafts))
        self._wait(_Start(step, batch, drafts + enqueue.entries(child, drafts)), drafts)

    def _wait(self, write: ExtraWrite, new_children: Sequence[Record] = ()) -> NoReturn:
        self._steps.suspend(Wait(self._name, FOREVER, children=True), write, new_children)

    def _results(self, batch: Batch) -> list[Any]:
        end, records = self._steps.use(steps.MAP_END + self._name, NO_CALL), self._read(batch)
        if end.key:
            failed = decode(self._steps.stored_result(end.key)) or []
        else:
            failed = self._wait_until_ended(batch, records)
            self._steps.store(end, to_body(failed or None), _end_wait)
        if failed:
            error = _error(self._name, [Job(self._attempt.site, records[place]) for place in failed], batch)
            key = end.key or steps.key_of(self._parent.record.key, end.step)
            self._steps.if_uncaught(error, end, _Forget(key))
            raise error
        jobs = [read_job(record.body) for record in records]
        stored = self._steps.patiently(partial(attachments.read_results, self._store, jobs))
        load = registry.result_converter(batch.hook).load
        try:
            return [None if (value := decode(text or "null")) is None else load(value) for text in stored]
        except Exception as error:
            reason = f"does not fit its task's return annotation: {error}"
        self._steps.end_with(StepFailure(f"The result of a child of the map {self._name!r} {reason}"))

    def _read(self, batch: Batch) -> list[Record]:
        found = self._steps.patiently(
            lambda: list(filter(None, children.read(self._store, batch.job_keys())))
        )
        if len(found) < batch.count:
            gone = f"{batch.count - len(found):,} of the children of the map {self._name!r} were deleted"
            self._steps.end_with(StepFailure(f"{gone}, so it cannot go on. Queue the job anew"))
        return found

    def _wait_until_ended(self, batch: Batch, records: list[Record]) -> list[int]:
        """Returns the places of those that did not succeed."""
        unended = [one for one in records if not children.has_ended(one)]
        failed = [
            place
            for place, one in enumerate(records)
            if children.has_ended(one) and not one.lane.startswith(lanes.DONE)
        ]
        awaited, known = [one.key for one in unended], self._attempt.claim.data.children
        # A child that is still being cancelled is to run again too, so the retry first waits for its end.
        if (
            known
            and known.run_again
            and (failed or unended)
            and not any(read_job(one.body).cancel for one in unended)
        ):
            self._wait(_WaitAgain(batch, awaited, [records[place].key for place in failed]))
        if unended:
            self._wait(_WaitAgain(batch, awaited))
        return failed


def _end_wait(_change: Change, data: JobData) -> None:
    data.wait = None
    if data.children:
        data.children.run_again = False


def _error(name: str, failed: list[Job], batch: Batch) -> ChildFailed:
    first = failed[0]
    summary = f"{len(failed):,} of {batch.count:,} children of the map {name!r} did not succeed"
    return ChildFailed(f"{summary}. The first, {first.id}, is {first.state}: {first.error}", failed)
