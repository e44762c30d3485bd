"""Where claimed jobs run: on threads, in the caller's thread, or as tasks of an event loop."""

import asyncio
import queue
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from time import monotonic, sleep, thread_time
from typing import NamedTuple

from pseudocron.attempt.claim import Claim, JobLoop
from pseudocron.runner.options import Options
from pseudocron.site.site import Site
from pseudocron.util.coroutines import new_runner

STALE = 0.04  # seconds that a claimed job waits for a thread before it goes back
STAND_INS = 4  # a thread cannot be stopped, so another replaces one that hangs: this many for each thread
# The default of `async_jobs`: each job may hold a database connection, and pages must still get one.
ASYNC_JOBS = 100
ASYNC_JOBS_WITH = {
    "sqlalchemy.orm": 6,  # its pool has 15, and `threads` and their spares may take 8
    "django.db": 20,  # PostgreSQL allows 100 for all processes
}
COMPUTING = 1.0  # seconds of CPU time in one job, from which pages feel it
BLOCKED_AFTER = 0.2  # seconds for which one task may keep the loop
_LONG_TURN = 0.001  # seconds
_SHORT_JOBS = 64  # between two readings of a thread's CPU time, which is a system call
_CANCEL_AGAIN = 5.0  # seconds that an async job has for its `finally` blocks
_CLEAN_UP = 2.0  # the same at a shutdown


class Work(NamedTuple):
    """What a dispatcher has its executors call."""

    run: Callable[[Claim], None]
    run_awaited: Callable[[Claim], None]  # a job that one of ours waits for
    run_on_loop: Callable[[Claim], Awaitable[None]]
    done: Callable[[Claim], None]  # for each job, started or not
    computed: Callable[[Claim, float], None]  # for one that took this many seconds of CPU time


class Executor(ABC):
    def __init__(self, size: int, work: Work) -> None:
        self.size = size  # how many jobs run at once
        self.jobs: set[Claim] = set()  # running, or waiting to
        self._work = work

    @property
    def free(self) -> int:
        """Negative while jobs are waiting for their turn."""
        return self.size - len(self.jobs)

    @abstractmethod
    def submit(self, claims: list[Claim]) -> None: ...

    def withdraw(self, *, only_stale: bool = False) -> bool:
        """Give up the jobs that have not started. True if there were any."""
        return False

    def close(self) -> None:
        """Running jobs go on."""
        self.withdraw()

    def _finish(self, claim: Claim) -> None:
        self._work.done(claim)
        self.jobs.discard(claim)


class InlineExecutor(Executor):
    """For tests, and for hosts that have no background threads."""

    def submit(self, claims: list[Claim]) -> None:
        for claim in claims:
            self.jobs.add(claim)
            try:
                self._work.run(claim)
            finally:
                self._finish(claim)


class ThreadExecutor(Executor):
    """Its threads share one buffer, so no job waits while a thread is free."""

    def __init__(self, size: int, work: Work, on_empty: Callable[[], None]) -> None:
        super().__init__(size, work)
        self._on_empty = on_empty
        self._buffer: queue.SimpleQueue[Claim | None] = queue.SimpleQueue()  # None ends a thread
        self._threads = 0
        self._stale_at = 0.0
        self._too_slow = False  # the rest of the batch goes back

    def submit(self, claims: list[Claim]) -> None:
        self._stale_at, self._too_slow = monotonic() + STALE, False
        self.jobs.update(claims)
        wanted = min(len(self.jobs), self.size)
        for claim in claims:
            self._buffer.put(claim)
        try:
            while self._threads < wanted:
                self._start_thread()
                self._threads += 1
        except RuntimeError:  # the host allows no more threads
            self.withdraw()
            raise

    def _start_thread(self) -> None:
        threading.Thread(target=self.serve, name="pseudocron-job", daemon=True).start()

    def resize(self, size: int) -> None:
        self.size = size
        while self._threads > size:
            self._threads -= 1
            self._buffer.put(None)

    def withdraw(self, *, only_stale: bool = False) -> bool:
        if self._buffer.empty() or (only_stale and monotonic() <= self._stale_at):
            return False
        with suppress(queue.Empty):
            while True:
                if claim := self._buffer.get_nowait():
                    self._finish(claim)
                else:
                    self._threads += 1  # that thread was to go, and now stays
        self.resize(self.size)
        return True

    def close(self) -> None:
        self.withdraw()
        self.resize(0)

    def serve(self) -> None:
        """Run jobs in this thread until it is told to end."""
        buffer, jobs, (run, _, _, done, computed) = self._buffer, self.jobs, self._work
        cpu, short_jobs = thread_time(), 0
        while (claim := buffer.get()) is not None:
            try:
                if not self._too_slow or claim.data.started:
                    run(claim)
                duration = claim.outcome.duration if claim.outcome else 0
                short_jobs += 1
                if duration > _LONG_TURN or short_jobs == _SHORT_JOBS:
                    before, cpu, short_jobs = cpu, thread_time(), 0
                    if duration > COMPUTING and cpu - before > COMPUTING:
                        computed(claim, cpu - before)
            finally:
                done(claim)
                jobs.discard(claim)
            if buffer.empty():
                self._on_empty()
            elif duration > _LONG_TURN:
                # Jobs that compute starve the dispatcher, and under gevent everything else too.
                self._too_slow = monotonic() > self._stale_at
                sleep(0)


class MainThreadExecutor(ThreadExecutor):
    """One job at a time, on the thread that calls `serve`."""

    def _start_thread(self) -> None:
        pass

    def resize(self, size: int) -> None:
        pass  # a job that hangs in a job process is killed, and needs no stand-in

    def close(self) -> None:
        self.withdraw()
        self._buffer.put(None)


class LoopExecutor(Executor):
    """Runs async jobs on the app's own loop under ASGI, or else on one that jobs share."""

    def __init__(self, size: int, work: Work, loop: JobLoop, on_finish: Callable[[], None]) -> None:
        super().__init__(size, work)
        self.loop, self._on_finish = loop, on_finish
        self._tasks: dict[Claim, asyncio.Task[None]] = {}
        self._cancel_again_at: dict[Claim, float] = {}
        self._pinged_at = 0.0  # 0 once the loop has answered
        self._on_loop_since: tuple[Claim | None, float] = None, 0.0

    def submit(self, claims: list[Claim]) -> None:
        if not claims:
            return
        self.jobs.update(claims)
        try:
            self.loop.get().call_soon_threadsafe(self._start, claims)
        except BaseException:
            for claim in claims:
                self._finish(claim)
            raise

    def _start(self, claims: list[Claim]) -> None:
        loop = asyncio.get_running_loop()
        for claim in claims:
            claim.on_loop = True
            self._tasks[claim] = loop.create_task(self._run(claim), context=Context())

    async def _run(self, claim: Claim) -> None:
        try:
            await self._work.run_on_loop(claim)
        finally:
            self._tasks.pop(claim, None)  # an eager task may end before it is listed
            self._cancel_again_at.pop(claim, None)
            self._finish(claim)
            self._on_finish()

    def cancel_stopped(self) -> None:
        """Cancel the jobs that are to stop, or are past their time limit."""
        for claim, task in list(self._tasks.items()):
            attempt = claim.attempt
            if attempt and attempt.reason_to_stop() and monotonic() > self._cancel_again_at.get(claim, 0):
                self._cancel_again_at[claim] = monotonic() + _CANCEL_AGAIN
                with suppress(RuntimeError):  # the loop has closed
                    self.loop.get().call_soon_threadsafe(task.cancel)

    def wait_for_cancelled(self) -> None:
        """Their `finally` blocks may use clients that the app closes as soon as the runner has stopped."""
        deadline = monotonic() + _CLEAN_UP
        while self._tasks and self.loop.get().is_running() and monotonic() < deadline:
            sleep(0.01)

    def blocker(self) -> Claim | None:
        """The job that keeps the loop from all else, if there is one. Call this a few times a second."""
        if not self._tasks:
            return None
        loop, now = self.loop.get(), monotonic()
        if not self._pinged_at:
            self._pinged_at, self._on_loop_since = now, (None, now)
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(setattr, self, "_pinged_at", 0.0)
        task = asyncio.current_task(loop)
        current = next((claim for claim, its_task in list(self._tasks.items()) if its_task is task), None)
        if current is not self._on_loop_since[0]:
            self._on_loop_since = current, now
        return current if self._pinged_at and now > self._on_loop_since[1] + BLOCKED_AFTER else None

    def close(self) -> None:
        self.loop.close()


class SharedLoop:
    """The loop of a WSGI process that has `async_jobs` set. It starts with its first job."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: Future[asyncio.AbstractEventLoop] | None = None
        self._closed = False

    def get(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                started: Future[asyncio.AbstractEventLoop] = Future()
                threading.Thread(
                    target=self._serve, args=(started,), name="pseudocron-loop", daemon=True
                ).start()
                self._loop = started  # only now, since the thread may fail to start
        return self._loop.result()

    def _serve(self, started: "Future[asyncio.AbstractEventLoop]") -> None:
        with new_runner() as runner:
            started.set_result(loop := runner.get_loop())
            while not self._closed:
                # asyncio lets these out of the loop from any task, besides giving them to whoever awaits it.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

    def _stop(self) -> None:
        self._closed = True
        asyncio.get_running_loop().stop()

    def close(self) -> None:
        if self._loop:
            self._loop.result().call_soon_threadsafe(self._stop)


class Executors:
    """Those of one runner."""

    def __init__(self, site: Site, options: Options, shared_loop: SharedLoop, work: Work) -> None:
        def make(size: int, work: Work, kind: type[ThreadExecutor] = ThreadExecutor) -> Executor:
            return kind(size, work, options.waker.wake) if options.threads else InlineExecutor(size, work)

        threads = self._threads = options.threads
        self._hanging: set[Claim] = set()
        self.main = make(threads or 1, work, MainThreadExecutor if options.is_job_process else ThreadExecutor)
        self.spare = make(threads if threads > 1 else 0, work)  # for tasks that have nothing running
        # At most one for each job that is in `wait`.
        self.for_awaited = make(1000, work._replace(run=work.run_awaited))
        self.loop: LoopExecutor | None = None
        if get_loop := _loop_for(site, options, shared_loop):
            defaults = [jobs for module, jobs in ASYNC_JOBS_WITH.items() if module in sys.modules]
            size = site.settings.async_jobs or min(defaults, default=ASYNC_JOBS)
            self.loop = LoopExecutor(size, work, JobLoop(get_loop), options.waker.wake)

    @property
    def _all(self) -> list[Executor]:
        return [one for one in (self.main, self.spare, self.for_awaited, self.loop) if one]

    @property
    def busy(self) -> bool:
        return any(executor.jobs for executor in self._all)

    @property
    def full(self) -> bool:
        """Whether no job of any task could start. Without spare threads, only jobs that hang count."""
        if self.main.free > 0 or (self.loop and self.loop.jobs and self.loop.free > 0):
            return False
        return self._hanging.issuperset(list(self.main.jobs)) or (
            self.spare.size > 0 and self.spare.free <= 0
        )

    def stand_in_for(self, hanging: set[Claim]) -> bool:
        """Add a thread for each of these jobs. False if there are more of them than stand-ins."""
        self._hanging = hanging
        wanted, most = len(self.main.jobs & hanging), self._threads * STAND_INS
        if isinstance(self.main, ThreadExecutor):
            self.main.resize(self._threads + min(wanted, most))
        return wanted <= most

    def close(self) -> None:
        for executor in self._all:
            executor.close()


def _loop_for(
    site: Site, options: Options, shared_loop: SharedLoop
) -> Callable[[], asyncio.AbstractEventLoop] | None:
    if callers := options.loop:
        return lambda: callers
    if not options.threads or options.is_job_process:
        return None
    # Only a runner in the background: whoever calls `run_due` may be blocking the app's loop.
    if (loop := site.loop) and options.patient:
        return lambda: loop
    return shared_loop.get if site.settings.async_jobs else None
