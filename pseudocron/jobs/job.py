"""The public view of a job."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, cast

from pseudocron.args.values import decode, encode
from pseudocron.context import running
from pseudocron.jobs import actions, attachments, steps
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.dependencies import Parents, unresolved
from pseudocron.jobs.outcomes import allowed_attempts
from pseudocron.model import lanes
from pseudocron.model.checks import Span, check_name, to_datetime, to_span
from pseudocron.model.errors import InvalidInput, JobNotFound
from pseudocron.model.job import KEY, JobData, State, attempt_keys, read_attempt, read_job
from pseudocron.model.policy import UNLIMITED
from pseudocron.model.record import FOREVER, SECOND, Record, new_id
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.util.coroutines import in_thread, sleep_through, twin

if TYPE_CHECKING:
    pass


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Result = TypeVar("Result", default=Any)  # so that a plain `Job` is a valid annotation
else:
    from typing import TypeVar

    Result = TypeVar("Result")

_JOB_TAG = "$pseudocron.job"


class Progress(NamedTuple):
    """How far a job has come, as it last reported. `total` is None if it gave none."""

    done: float
    total: float | None
    message: str


class WaitingFor(NamedTuple):
    """The sleep or wait that a job is in. `until` is None for a wait with no timeout."""

    kind: str  # "sleep" or "message"
    name: str
    until: datetime | None


class Attempt(NamedTuple):
    """One line of history."""

    job: "Job"
    number: int
    started_at: datetime | None  # unknown if its runner died at once
    ended_at: datetime
    outcome: str
    error: str
    traceback: str


def _moment(at: int) -> datetime | None:
    return to_datetime(at) if at else None


class Job(Generic[Result]):
    """A job as it was when it was read. Each of its methods brings it up to date.

    `Result` is the type that its task returns.
    """

    __slots__ = ("_data", "_result", "duplicate", "record", "site")

    def __init__(self, site: Site, record: Record, duplicate: bool = False) -> None:
        self.site = site
        self.record = record
        self.duplicate = duplicate  # the enqueue found this job holding the unique key, and added nothing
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
        self._data = self._data or read_job(self.record.body)
        return self._data

    @property
    def id(self) -> str:
        return self.record.key.removeprefix(KEY)

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def hook(self) -> str:
        return self.data.hook

    @property
    def args(self) -> Any:
        return decode(self.encoded_args or "null")

    @property
    def encoded_args(self) -> str:
        if newer := attachments.read_new_args(self.site.store, self.data):
            return newer
        if not self.record.payload and (
            stored := self.site.store.get([self.record.key]).get(self.record.key)
        ):
            self.record.payload = stored.payload
        return self.record.payload

    @property
    def meta(self) -> dict[str, Any]:
        return decode(self.data.meta or "{}")  # type: ignore[no-any-return]

    @property
    def state(self) -> State:
        return lanes.state_of(self.record.lane)

    @property
    def queue(self) -> str:
        return self.data.queue

    @property
    def priority(self) -> int:
        return self.data.priority

    @property
    def unique(self) -> str | None:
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
        """None if it retries for ever."""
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
        data = self.data
        if data.blockers and self.state == "waiting":
            return Progress(data.parents - data.blockers, data.parents, "")
        return Progress(*data.progress) if data.progress else None

    @property
    def waiting_for(self) -> WaitingFor | None:
        """The `sleep` or `wait_for` that it is in."""
        if not (wait := self.data.wait) or self.state != "waiting":
            return None
        until = to_datetime(wait.until) if wait.until < FOREVER else None
        return WaitingFor("message" if wait.message else "sleep", wait.name, until)

    @property
    def logs(self) -> list[attachments.LogLine]:
        """What it has written to `current_job().log` or a `JobLogHandler`, oldest first."""
        return attachments.read_log(self.site.store, self.record.key, self.data)

    @property
    def created_at(self) -> datetime:
        return to_datetime(self.data.created)

    @property
    def run_at(self) -> datetime:
        """When the next or current attempt is due; for a job that has ended, when it was first due."""
        return to_datetime(self.data.due or self.data.created if self.finished_at else self.record.at)

    @property
    def started_at(self) -> datetime | None:
        return _moment(self.data.started)

    @property
    def finished_at(self) -> datetime | None:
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
    def steps(self) -> list[tuple[str, Any]]:
        """The name and result of each finished step."""
        found = steps.stored(self.site.store, self.record.key, results=True) if self.data.steps else []
        finished = ((record, step) for record, step in found if not step.unfinished)
        return [(step.name, decode_step_result(self.site, step, one.payload)) for one, step in finished]

    @property
    def history(self) -> list[Attempt]:
        """The attempts that have ended, oldest first."""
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
        return self._become(self.site.store.get([self.record.key], payloads=False).get(self.record.key))

    def wait(self, timeout: Span | None = None) -> Self:
        """Return this job once it is done, failed, cancelled or in review. Raises `TimeoutError`.

        Inside a job, the awaited one gets a thread of its own, and the wait can be cancelled.
        """
        with closing(self._pauses_until_ended(timeout)) as pauses:
            for pause in pauses:
                time.sleep(pause)
        return self

    def retry(self) -> Self:
        """Queue a failed or cancelled job again, with all its attempts. Finished steps stay finished."""
        return self._become(actions.apply(self.site, "retry", self.record.key))

    def run_now(self) -> Self:
        """Make a waiting job due now."""
        return self._become(actions.apply(self.site, "run", self.record.key))

    def cancel(self) -> Self:
        """Cancel the job. A running one stops at its next progress or step call; an async one at once."""
        return self._become(actions.apply(self.site, "cancel", self.record.key))

    def approve(self, data: object = True) -> Self:
        """Run a job that is in review again, with `data` as `current_job().approval`."""
        approval = encode(True if data is None else data, "the approval")
        return self._become(actions.apply(self.site, "approve", self.record.key, approval))

    def reject(self, reason: str = "") -> Self:
        """End a job that is in review, as cancelled."""
        return self._become(actions.apply(self.site, "reject", self.record.key, reason))

    def send(self, name: str, value: object = None) -> Self:
        """Give the job a message for its `wait_for(name)`, before or during that wait."""
        message = f"sent:{new_id()}", check_name(name, "a message's name", 150), encode(value, "the message")
        record = change_jobs(
            self.site, lambda change: actions.send_message(change, self.record.key, *message)
        )
        self.site.notifier.notify()
        return self._become(record)

    def delete(self) -> None:
        """Remove a job that is not running, with its history. Jobs that wait for it are cancelled."""
        actions.apply(self.site, "delete", self.record.key)

    arefresh = twin(refresh)
    aretry = twin(retry)
    arun_now = twin(run_now)
    acancel = twin(cancel)
    aapprove = twin(approve)
    areject = twin(reject)
    asend = twin(send)
    adelete = twin(delete)

    async def await_(self, timeout: Span | None = None) -> Self:
        """`wait`, for async code."""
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


def encode_step_result(step: steps.StepData, result: object) -> str:
    """As `encode`, and the result may hold jobs. Each is kept as it is now, since it may be pruned later."""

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
    def with_jobs(value: Any) -> Any:
        if type(value) is dict and _JOB_TAG in value:
            key, lane, at, body, duplicate = value[_JOB_TAG]
            return Job(site, Record(key, lane, at, body), duplicate)
        if type(value) is dict:
            return {key: with_jobs(item) for key, item in value.items()}
        return [with_jobs(item) for item in value] if type(value) is list else value

    return with_jobs(decode(payload)) if step.has_jobs else decode(payload)
