"""`Job`, the public view of a stored job, and the stored form of a step's result that holds jobs."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, cast

from pseudocron.args.values import decode, encode
from pseudocron.context import in_transactions_thread, running
from pseudocron.jobs import actions, attachments, children, steps
from pseudocron.jobs.changes import change_for_app
from pseudocron.jobs.dependencies import Parents, unresolved
from pseudocron.jobs.outcomes import allowed_attempts
from pseudocron.jobs.transitions import own_time
from pseudocron.model import lanes
from pseudocron.model.checks import Span, check_name, to_datetime, to_span
from pseudocron.model.errors import Fail, InvalidInput, JobNotFound
from pseudocron.model.job import KEY, JobData, OutcomeKind, State, attempt_keys, read_attempt, read_job
from pseudocron.model.policy import UNLIMITED
from pseudocron.model.record import FOREVER, SECOND, Record
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.util.coroutines import in_thread, sleep_through, twin

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Result = TypeVar("Result", default=Any)  # so that a plain `Job` is a valid annotation
else:
    from typing import TypeVar

    Result = TypeVar("Result")

_JOB_TAG = "$pseudocron.job"


class Progress(NamedTuple):
    """How far a job has come, as it last reported."""

    done: float
    """How much of the work is done, in the job's own unit."""
    total: float | None
    """How much there is in all, or None if the job did not say."""
    message: str
    """What the job said that it is doing. May be empty."""


class WaitingFor(NamedTuple):
    """The `sleep`, `wait_for` or `map` that a job is in."""

    kind: str
    """One of "sleep", "message" or "children"."""
    name: str
    """The name that the call was given. For `wait_for_any`, such as "cancelled or paid"."""
    until: datetime | None
    """When it ends at the latest, in UTC. None for a wait with no timeout."""


class Attempt(NamedTuple):
    """One attempt of a job that has ended, as `job.history` lists it."""

    job: "Job"
    """The job that it belongs to."""
    number: int
    """Counts from 1. An attempt that costs nothing, such as a `Retry`, shares its number with the next."""
    started_at: datetime | None
    """When it started, in UTC. None if that was never recorded, as when its runner died at once."""
    ended_at: datetime
    """When it ended, in UTC."""
    outcome: OutcomeKind
    """How it ended.

    One of "done", "error", "retry", "review", "suspended" (to sleep or wait), "cancelled", "expired",
    "interrupted" (by a shutdown) or "lost" (with its runner).
    """
    error: str
    """The error or the reason, as text. Empty if there was none."""
    traceback: str
    """The traceback of what the handler raised. Empty if there was none."""


def _moment(at: int) -> datetime | None:
    return to_datetime(at) if at else None


class Job(Generic[Result]):
    """One stored call of a task, as it was when it was read. Each of its actions brings it up to date.

    `Result` is the type that its task returns. An action raises `WrongState` if the job's state does not
    allow it, and `JobNotFound` if the job was deleted or pruned.
    """

    __slots__ = ("_data", "_result", "duplicate", "record", "site")

    def __init__(self, site: Site, record: Record, duplicate: bool = False) -> None:
        self.site = site
        self.record = record
        self.duplicate = duplicate
        """True if the enqueue added nothing, because this job already held the `unique` key."""
        self._data: JobData | None = None
        self._result = ""

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.name!r} {self.state}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def data(self) -> JobData:
        """The decoded body of its record. For pseudocron's own use."""
        self._data = self._data or read_job(self.record.body)
        return self._data

    @property
    def id(self) -> str:
        """Its id, for `get_job` and `after=`. An id is never reused."""
        return self.record.key.removeprefix(KEY)

    @property
    def name(self) -> str:
        """The name of its task or, for a run of an event or schedule, of its hook."""
        return self.data.name

    @property
    def hook(self) -> str:
        """The hook that it fires. A task's is `my_execute_task_<name>`."""
        return self.data.hook

    @property
    def args(self) -> Any:
        """Its args in their stored form, so a model or dataclass is a dict. May read the store."""
        return decode(self.encoded_args or "null")

    @property
    def encoded_args(self) -> str:
        """Its args as the JSON text that is stored. May read the store."""
        if newer := attachments.read_new_args(self.site.store, self.data):
            return newer
        if not self.record.payload and (
            stored := self.site.store.get([self.record.key]).get(self.record.key)
        ):
            self.record.payload = stored.payload
        return self.record.payload

    @property
    def meta(self) -> dict[str, Any]:
        """The dict that was given as `meta=`, with what the `job_meta` filter and tracing added."""
        return decode(self.data.meta or "{}")  # type: ignore[no-any-return]

    @property
    def tags(self) -> list[str]:
        """Those that were given as `tags=`, and for a child those of its parent."""
        return list(self.data.tags)

    @property
    def state(self) -> State:
        """One of "waiting", "running", "done", "failed", "review" or "cancelled". `refresh` updates it."""
        return lanes.state_of(self.record.lane)

    @property
    def queue(self) -> str:
        """The name of its queue."""
        return self.data.queue

    @property
    def priority(self) -> int:
        """Its priority. Lower runs first."""
        return self.data.priority

    @property
    def unique(self) -> str | None:
        """Its `unique` key as a string, or None."""
        return self.data.unique or None

    @property
    def attempts(self) -> int:
        """Attempts spent, the running one included."""
        return self.data.attempts + (self.state == "running")

    @property
    def retries(self) -> int:
        """How often it has raised `Retry`."""
        return self.data.retries

    @property
    def max_attempts(self) -> int | None:
        """How many attempts it may spend. None if it retries for ever."""
        allowed = allowed_attempts(self.data)
        return None if allowed == UNLIMITED else allowed

    @property
    def result(self) -> Result | None:
        """What its handler returned, or None until it is done. Typed if this process has the handler."""
        return cast("Result | None", registry.load_result(self.hook, self.stored_result))

    @property
    def stored_result(self) -> Any:
        """The result as it is stored, without the classes that annotations name."""
        self._read_result()
        return decode(self._result or "null")

    def _read_result(self) -> None:
        if not self._result and self.state == "done":
            self._result = attachments.read_result(self.site.store, self.data)

    @property
    def error(self) -> str | None:
        """Why the last attempt failed, why the job is in review, or why it ended without running."""
        return self.data.error or None

    @property
    def progress(self) -> Progress | None:
        """What it last reported, or None. For parents that it waits for, or children, how many have ended."""
        data = self.data
        if data.blockers and self.state == "waiting":
            return Progress(data.parents - data.blockers, data.parents, "")
        if data.children and ((data.awaits_children and self.state == "waiting") or not data.progress):
            count = data.children.latest.count
            return Progress(max(count - data.children.unended, 0), count, "")
        return Progress(*data.progress) if data.progress else None

    @property
    def waiting_for(self) -> WaitingFor | None:
        """The `sleep`, `wait_for` or `map` that it is in, or None."""
        if not (wait := self.data.wait) or self.state != "waiting":
            return None
        until = to_datetime(wait.until) if wait.until < FOREVER else None
        return WaitingFor(
            "children" if wait.children else "message" if wait.message else "sleep", wait.name, until
        )

    @property
    def logs(self) -> list[attachments.LogLine]:
        """What it has written to `current_job().log` or a `JobLogHandler`, oldest first."""
        return attachments.read_log(self.site.store, self.record.key, self.data)

    @property
    def created_at(self) -> datetime:
        """When it was queued, in UTC."""
        return to_datetime(self.data.created)

    @property
    def run_at(self) -> datetime:
        """When the next or current attempt is due; for a job that has ended, when it was first due."""
        data = self.data
        return to_datetime(
            data.due or data.created if self.finished_at else own_time(self.record, data, FOREVER)
        )

    @property
    def started_at(self) -> datetime | None:
        """When its latest attempt started, in UTC. None if none has."""
        return _moment(self.data.started)

    @property
    def finished_at(self) -> datetime | None:
        """When it ended or went into review, in UTC. None while it is waiting or running."""
        return None if self.state in ("waiting", "running") else to_datetime(self.record.at)

    @property
    def parents(self) -> Sequence["Job"]:
        """The jobs named in `after=`, in that order. They are read in pages, as they are used."""
        return Parents(self.site.store, self.record.key, self.data, partial(Job, self.site))

    @property
    def blocked_by(self) -> list["Job"]:
        """The jobs named in `after=` that it still waits for, as they are now."""
        return [Job(self.site, one) for one in unresolved(self.site.store, self.record.key, self.data)]

    @property
    def children(self) -> list["Job"]:
        """The jobs that its maps have queued, in order, as they are now. Pruned ones are left out."""
        keys = steps.child_keys(self.site.store, self.record.key, self.data)
        return [Job(self.site, child) for child in children.read(self.site.store, keys) if child]

    @property
    def parent_id(self) -> str | None:
        """The id of the job whose `map` queued it, or None."""
        return self.data.parent.removeprefix(KEY) or None

    @property
    def steps(self) -> list[tuple[str, Any]]:
        """The name and result of each finished step."""
        found = steps.stored(self.site.store, self.record.key, results=True) if self.data.steps else []
        finished = ((record, step) for record, step in found if not step.unfinished)
        return [(step.name, decode_step_result(self.site, step, one.payload)) for one, step in finished]

    @property
    def history(self) -> list[Attempt]:
        """The last 100 attempts that have ended, oldest first."""
        keys = attempt_keys(self.record.key, self.data)
        found = self.site.store.get(keys)
        records = [found[key] for key in keys if key in found]
        return [self.as_attempt(record) for record in records + [self.record] * (self.state == "done")]

    def as_attempt(self, record: Record) -> Attempt:
        """One of this job's attempt records, or its own record once it is done, as a line of history."""
        ended = to_datetime(record.at)
        if record.key == self.record.key:
            return Attempt(self, self.attempts, self.started_at, ended, "done", self.data.error, "")
        one = read_attempt(record.body)
        return Attempt(self, one.number, _moment(one.started), ended, one.outcome, one.error, one.traceback)

    def _become(self, record: Record | None) -> Self:
        if record is None:
            raise JobNotFound(
                f"Job {self.id} is not in the store: it was deleted or pruned, or never committed"
            )
        record.payload = self.record.payload
        self.record, self._data = record, None
        self._read_result()  # now, since the job may be pruned before anyone asks
        return self

    def refresh(self) -> Self:
        """Read the job again, and return it. It then no longer waits for the request that queued it.

        Raises `JobNotFound` if it was deleted or pruned.
        """
        self._become(self.site.store.get([self.record.key], payloads=False).get(self.record.key))
        if self.state == "waiting":
            self.site.release_awaited(self.record)
        return self

    def wait(self, timeout: Span | None = None) -> Self:
        """Return this job once it is done, failed, cancelled or in review.

        Raises `TimeoutError` after `timeout`, which is seconds or a timedelta. By default it waits for ever.
        Inside a job, the awaited job gets a thread of its own, and the wait can be cancelled.
        """
        with closing(self._pauses_until_ended(timeout)) as pauses:
            for pause in pauses:
                time.sleep(pause)
        return self

    def retry(self, args: object = None) -> Self:
        """Queue a failed or cancelled job again, with all its attempts and no expiry.

        Its finished steps stay finished. `args` replace all that it had, which its history keeps. Raises
        `WrongState` in any other state, and `InvalidInput` if the args do not fit its handler.
        """
        encoded = "" if args is None else registry.encode_args(self.data, args)
        return self._become(actions.apply(self.site, "retry", self.record.key, encoded))

    def run_now(self) -> Self:
        """Make a waiting job due now, which also ends a sleep. Raises `WrongState` in any other state."""
        return self._become(actions.apply(self.site, "run", self.record.key))

    def cancel(self) -> Self:
        """Cancel the job and its children.

        A running one stops at its next progress or step call; an async one at once.
        """
        return self._become(actions.apply(self.site, "cancel", self.record.key))

    def approve(self, data: object = True) -> Self:
        """Run a job that is in review again, with `data` as `current_job().approval`.

        Raises `WrongState` if it is not in review.
        """
        approval = encode(True if data is None else data, "the approval")
        return self._become(actions.apply(self.site, "approve", self.record.key, approval))

    def reject(self, reason: str = "") -> Self:
        """Cancel a job that is in review, and record `reason`. Raises `WrongState` in any other state."""
        return self._become(actions.apply(self.site, "reject", self.record.key, reason))

    def send(self, name: str, value: object = None) -> Self:
        """Give the job a message for its `wait_for(name)`, before or during that wait.

        `value` may be anything that args can be. Raises `WrongState` once the job is done or cancelled.
        """
        message = (
            steps.new_message_key(),
            check_name(name, "a message's name", 150),
            encode(value, "the message"),
        )
        return self._become(
            change_for_app(self.site, lambda change: actions.send_message(change, self.record.key, *message))
        )

    def delete(self) -> None:
        """Remove the job with its history, and cancel its children and the jobs that need its success.

        Raises `WrongState` while it is running, or is a child that its parent still needs.
        """
        actions.apply(self.site, "delete", self.record.key)

    arefresh = twin(refresh)
    aretry = twin(retry, in_transactions_thread)
    arun_now = twin(run_now, in_transactions_thread)
    acancel = twin(cancel, in_transactions_thread)
    aapprove = twin(approve, in_transactions_thread)
    areject = twin(reject, in_transactions_thread)
    asend = twin(send, in_transactions_thread)
    adelete = twin(delete, in_transactions_thread)

    async def await_(self, timeout: Span | None = None) -> Self:
        """`wait`, without blocking the event loop."""
        with closing(self._pauses_until_ended(timeout)) as pauses:
            await sleep_through(pauses)
        return self

    async def aargs(self) -> Any:
        """`args`, read without blocking the event loop."""
        return await in_thread(lambda: self.args)

    async def aresult(self) -> Result | None:
        """`result`, read without blocking the event loop."""
        return await in_thread(lambda: self.result)

    async def alogs(self) -> list[attachments.LogLine]:
        """`logs`, read without blocking the event loop."""
        return await in_thread(lambda: self.logs)

    async def aparents(self) -> list["Job"]:
        """`parents`, all at once, since reading a page later would block the event loop."""
        return await in_thread(lambda: list(self.parents))

    async def ablocked_by(self) -> list["Job"]:
        """`blocked_by`, read without blocking the event loop."""
        return await in_thread(lambda: self.blocked_by)

    async def achildren(self) -> list["Job"]:
        """`children`, read without blocking the event loop."""
        return await in_thread(lambda: self.children)

    async def asteps(self) -> list[tuple[str, Any]]:
        """`steps`, read without blocking the event loop."""
        return await in_thread(lambda: self.steps)

    async def ahistory(self) -> list[Attempt]:
        """`history`, read without blocking the event loop."""
        return await in_thread(lambda: self.history)

    def _pauses_until_ended(self, timeout: Span | None) -> Generator[float, None, None]:
        """Refresh the job until it has ended, and yield the seconds to wait in between."""
        start = time.monotonic()
        limit = float("inf") if timeout is None else to_span(timeout, "timeout") / SECOND
        attempt = running.get()
        try:
            # A done job never changes, and may have been pruned.
            while self.state != "done" and self.refresh().state in ("waiting", "running"):
                waited = time.monotonic() - start
                if waited >= limit:
                    raise TimeoutError(f"Job {self.id} is still {self.state} after {limit:g} s")
                if attempt:
                    attempt.wait_on(self, forever=timeout is None)
                yield min(0.002 + waited / 10, 0.25, limit - waited)
        finally:
            if attempt:
                attempt.end_wait()


class ChildFailed(Fail):
    """`map` raises this once all its children have ended, if any failed or was cancelled.

    Unless it is caught, the job fails at once. Its `retry()` then runs only those children again.
    """

    def __init__(self, message: str, jobs: Sequence[Job] = ()) -> None:
        super().__init__(message)
        self.jobs = list(jobs)
        """The children that did not succeed, in order."""


def encode_step_result(step: steps.StepData, result: object) -> str:
    """`encode`, for a result that may hold `Job`s. Their records are copied in, as they may be pruned."""

    def without_jobs(value: object) -> object:
        if isinstance(value, Job):
            step.has_jobs, record = True, value.record
            return {_JOB_TAG: [record.key, record.lane, record.at, record.body, value.duplicate]}
        if type(value) is dict:
            return {key: without_jobs(item) for key, item in value.items()}
        return [without_jobs(item) for item in value] if isinstance(value, list | tuple) else value

    try:
        return encode(result, "result")
    except InvalidInput as error:
        if "is of type" not in str(error):  # too large or too deep, so it must not be walked
            raise
    return encode(without_jobs(result), "result")


def decode_step_result(site: Site, step: steps.StepData, payload: str) -> Any:
    """Undo `encode_step_result`."""

    def with_jobs(value: Any) -> Any:
        if type(value) is dict and _JOB_TAG in value:
            key, lane, at, body, duplicate = value[_JOB_TAG]
            return Job(site, Record(key, lane, at, body), duplicate)
        if type(value) is dict:
            return {key: with_jobs(item) for key, item in value.items()}
        return [with_jobs(item) for item in value] if type(value) is list else value

    return with_jobs(decode(payload)) if step.has_jobs else decode(payload)
