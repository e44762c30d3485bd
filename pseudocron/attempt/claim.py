"""What a runner and an attempt share: the claim, the attempt in progress, and what it may ask for."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from pseudocron.jobs.attachments import LogBuffer
from pseudocron.jobs.job import Job
from pseudocron.jobs.outcomes import Outcome
from pseudocron.jobs.transitions import Change, ExtraWrite
from pseudocron.jobs.usage import Need
from pseudocron.model.errors import Fail, Interrupted, JobCancelled, JobStopped, JobTimedOut, LeaseLost
from pseudocron.model.job import JobData, OutcomeKind, Progress, job_id, read_job
from pseudocron.model.policy import Policy
from pseudocron.model.record import SECOND, Record
from pseudocron.site.site import Site
from pseudocron.util.coroutines import uncancelled

Result = TypeVar("Result")
Edit = Callable[[Change, JobData], None]  # a change to a running job, as part of a runner's write

_SYNC_EVERY = 0.05  # seconds; a job may report progress in a tight loop
_STORE_THREADS = 32  # they only wait for the store, where their writes are grouped


class Chain(NamedTuple):
    """A hook's callbacks inside all that wraps them. chain.py composes it."""

    policy: Policy
    call: "Callable[[RunningAttempt], None]"
    call_on_loop: "Callable[[RunningAttempt], Awaitable[None]]"


class Claim(msgspec.Struct, eq=False):
    """A job that a runner holds, until its outcome is written. An attempt only reads this."""

    record: Record
    data: JobData
    args: str
    chain: Chain | None  # None if the hook lost its handler after the claim was planned
    read_at: float  # when, by time.monotonic, `record` was last known to be current
    clock_offset: int  # the site's time less time.monotonic, so that an attempt never asks the store
    event: Record | None = None  # the event whose tick made this job
    needs: Sequence[Need] = ()  # what it takes of its limits
    refusal: Fail | None = None  # it can never start under one of those, so the attempt fails with this
    on_loop: bool = False  # it runs as a task of an event loop, and takes no thread
    stop: JobStopped | None = None  # raised in the job at its next check
    cancelled_at: float = 0.0  # by time.monotonic
    attempt: "RunningAttempt | None" = None  # only while it runs
    outcome: Outcome | None = None  # if this stays None, the job did not start and is handed back
    stored: Record | None = None  # the job once its outcome is written

    @property
    def id(self) -> str:
        return job_id(self.record.key)

    @property
    def log_fields(self) -> dict[str, Any]:
        return {"job_id": self.id, "hook": self.data.hook, "attempt": self.data.attempts + 1}

    def covers(self, record: Record) -> bool:
        """Whether the stored job is still held under this claim."""
        if record.lane != self.record.lane:
            return False
        # After a write whose reply was lost, the same runner may have claimed the job a second time.
        return record.rev == self.record.rev or read_job(record.body).claims <= self.data.claims

    def update(self, record: Record | None, read_at: float, data: JobData | None = None) -> None:
        """Take in the job's record as it is now stored, and so learn of a cancellation or a lost lease.

        `data` is its body, from a runner that has just written it under this claim.
        """
        if record is None or not (data or self.covers(record)):
            self.stop = LeaseLost("Another runner has taken over this job")
            return
        if record.rev != self.record.rev:
            self.record, self.data = record, data or read_job(record.body)
        self.read_at = read_at
        if self.data.cancel:
            self.cancel()

    def cancel(self) -> None:
        self.cancelled_at = self.cancelled_at or monotonic()
        if not isinstance(self.stop, JobCancelled | LeaseLost):
            self.stop = JobCancelled("Cancelled while running")


class JobLoop:
    """An event loop that jobs share, and the threads on which they use the store without blocking it."""

    def __init__(self, get: Callable[[], asyncio.AbstractEventLoop]) -> None:
        self.get = get  # the loop may not be started until it is first needed
        self._store_threads = ThreadPoolExecutor(_STORE_THREADS, "pseudocron-async")

    @property
    def is_current(self) -> bool:
        """Whether the caller runs on this loop."""
        with suppress(RuntimeError):
            return asyncio.get_running_loop() is self.get()
        return False

    async def off_loop(self, call: Callable[..., Result], *args: Any) -> Result:
        """Make the call in a thread. It runs to its end even if the job is cancelled meanwhile."""
        future = self._submit(call, *args)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            await asyncio.wait([future])
            future.exception()  # or asyncio would log it as never retrieved
            raise

    async def off_loop_uncancelled(self, call: Callable[..., Result], *args: Any) -> Result:
        """The same, but as with a plain call, a cancellation arrives only at the caller's next await."""
        return await uncancelled(self._submit(call, *args))

    def _submit(self, call: Callable[..., Result], *args: Any) -> "asyncio.Future[Result]":
        return asyncio.wrap_future(self._store_threads.submit(copy_context().run, call, *args))

    def close(self) -> None:
        self._store_threads.shutdown(wait=False)


class Holder(Protocol):
    """What an attempt may ask of the runner that holds its job."""

    site: Site
    shared_loop: JobLoop  # for what is async around a sync job
    loop: JobLoop | None  # the same, unless each async job gets a loop of its own
    is_job_process: bool

    @property
    def shutting_down(self) -> bool: ...

    def checkpoint(self, claim: Claim, edit: Edit) -> None:
        """Write to the running job. Returns once that is durable, or once `claim.stop` says why it is not."""

    def refresh(self, claim: Claim) -> None:
        """Read the job's record now."""

    def sync_soon(self) -> None:
        """Have the job's progress written and its record read, without waiting for either."""

    def hold(self, limit: str, until: int) -> None:
        """Start none of the jobs under the limit of this name that are claimed already."""

    def begin_wait(self, claim: Claim, job: Job, forever: bool) -> None:
        """See that `job` gets to run although the claimed one, which waits for it, keeps its thread."""

    def end_wait(self, claim: Claim) -> None: ...


class RunningAttempt(msgspec.Struct, eq=False):
    """An attempt in progress, as the links of a chain are given it. A runner only reads this."""

    claim: Claim
    holder: Holder
    chain: Chain
    started: int  # by the site's clock
    began: float  # the same moment by time.monotonic
    loop: JobLoop | None = None  # while the handler runs on a loop that others share
    task: "asyncio.Task[Any] | None" = None  # in which an async handler runs
    callback: str = ""  # the label of the hook's callback that is running
    passed: tuple[str, ...] = ()  # and of those that have succeeded in this attempt
    result: object = None  # the last one that was not None
    stop_raised: bool = False
    forked: bool = False  # this is a copy, in a process that the job forked
    # Only for a job that asks for them.
    job: Any = None  # its CurrentJob
    steps: Any = None  # its Steps
    transactions: Any = None  # those that its SQLAlchemy sessions began in asyncio tasks, or around it
    log: LogBuffer | None = None
    progress: Progress | None = None
    synced_at: float = 0.0
    extra: tuple[OutcomeKind, ExtraWrite] | None = None  # stored with the outcome, if that is of this kind

    @property
    def site(self) -> Site:
        return self.holder.site

    @property
    def log_fields(self) -> dict[str, Any]:
        return self.claim.log_fields

    def now(self) -> int:
        # Asking a networked store for the time can fail, and nothing may come between a job and its outcome.
        if self.site.clock:
            return self.site.now()
        return self.claim.clock_offset + int(monotonic() * SECOND)

    async def off_loop(self, call: Callable[..., Result], *args: Any) -> Result:
        """Call something that uses the store: in a thread, unless the job has its loop to itself."""
        return await self.loop.off_loop(call, *args) if self.loop else call(*args)

    @property
    def time_limit(self) -> int:
        """In microseconds, or 0 for none."""
        return self.claim.data.timeout or self.chain.policy.timeout

    @property
    def has_own_limit(self) -> bool:
        """Whether its task or its enqueue has set the time limit."""
        return self.chain.policy.own_timeout or self.claim.data.timeout > 0

    @property
    def has_hard_limit(self) -> bool:
        """Whether its process is killed if it runs on past its time limit."""
        enforced = self.has_own_limit or self.chain.policy.isolate
        return self.holder.is_job_process and self.time_limit > 0 and enforced

    def past_time_limit(self, times: int = 1) -> bool:
        return 0 < self.time_limit * times < self.now() - self.started

    def reason_to_stop(self) -> JobStopped | None:
        if not self.claim.stop and self.past_time_limit():
            return JobTimedOut(f"Passed its time limit of {self.time_limit / SECOND:g} s")
        return self.claim.stop

    def raise_if_stopped(self) -> None:
        if stop := self.reason_to_stop():
            self.stop_raised = True
            raise stop

    def check(self) -> None:
        """Raise if the job is to stop. Never waits for the store, which the runner reads meanwhile."""
        if (now := monotonic()) >= self.synced_at + _SYNC_EVERY:
            self.synced_at = now
            self.holder.sync_soon()
        self.raise_if_stopped()

    @property
    def should_stop_early(self) -> bool:
        """An at-most-once job runs on through a shutdown, since stopping would send it to review."""
        return self.holder.shutting_down and not self.claim.data.at_most_once

    def stop_if_shutting_down(self) -> None:
        """Call this where the next attempt can go on without repeating work."""
        if self.should_stop_early:
            raise Interrupted("Stopped between two steps by a shutdown")

    def wait_on(self, job: Job, *, forever: bool) -> None:
        """Called by `Job.wait`, again and again, while this job waits for another."""
        self.check()
        if job.site is self.site and not self.forked:
            self.holder.begin_wait(self.claim, job, forever)

    def end_wait(self) -> None:
        self.holder.end_wait(self.claim)
