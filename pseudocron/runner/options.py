"""How a runner is to work, and what it needs to know of job processes and of the web server."""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, Protocol

from pseudocron.jobs.snapshot import DueLane, Snapshot
from pseudocron.model.record import FOREVER
from pseudocron.site.notifier import Waker

NEVER = float("inf")


class Server(Protocol):
    """The web server whose worker this process is."""

    @property
    def replaces_workers(self) -> bool: ...

    def retire_worker(self) -> None: ...


@dataclass
class Options:
    threads: int  # 0: jobs run one at a time in the caller
    queues: Collection[str] | None
    linger: float = 0.0  # seconds to wait for more work before letting go
    horizon: int = FOREVER  # ticks after this are left for the next run
    patient: bool = False  # wait out any outage while there are outcomes to write
    only: list[str] | None = None  # keys of the only jobs to run, once each; nothing ticks
    is_job_process: bool = False  # jobs run on the main thread, where a signal can stop them
    server: Server | None = None
    loop: AbstractEventLoop | None = None  # for async jobs, from a caller who leaves it free
    shares_loop: bool = False  # async jobs run on one loop even where each takes a thread
    stop_by: float = NEVER  # by time.monotonic: claim nothing after this
    give_up_at: float = NEVER  # hand back running jobs after this
    shutting_down: bool = False
    waker: Waker = field(default_factory=Waker)

    @property
    def stopping(self) -> bool:
        return monotonic() >= self.stop_by

    @property
    def isolates(self) -> bool:
        """Whether isolated jobs are left to job processes."""
        return self.threads > 0 and self.only is None

    def stop_claiming(self) -> None:
        """Running jobs go on to their end. Safe in any thread and in a signal handler, as is `shut_down`."""
        self.stop_by = min(self.stop_by, monotonic())
        self.waker.wake()

    def shut_down(self, grace: float) -> None:
        """Hand back what still runs after `grace` seconds."""
        self.shutting_down = True
        self.give_up_at = min(self.give_up_at, monotonic() + grace)
        self.stop_claiming()


@dataclass
class Role:
    """What this process does about isolation. Commands and job processes change it before they run."""

    processes: int
    is_job_process: bool = False
    everything: bool = False  # every job is isolated, as under `worker --processes`
    max_jobs: int = 0  # after which a job process is renewed
    serves_pages: bool = False
    stays: bool = False  # it serves pages or is a worker, so its job processes stay warm
    grace: float = 8.0  # seconds that a job has after SIGTERM
    logs_on_stderr: bool = False  # as a command does
    verbose: bool = False
    horizon: int = FOREVER  # this and `stop_by` are those of a run that is to end
    stop_by: float = NEVER


class Division(NamedTuple):
    """The due lanes, less those whose jobs are for job processes."""

    here: list[DueLane]
    write: Callable[[], None] | None = None  # starts a process, or notes why none can be
    watch: bool = False  # jobs wait for a process that is free or starting, and may soon need another


class JobProcesses(Protocol):
    """isolation/launcher.py says what each of these does."""

    role: Role
    attempts: int

    @property
    def has_children(self) -> bool: ...

    def divide(
        self, snapshot: Snapshot, due_lanes: list[DueLane], queues: Collection[str] | None
    ) -> Division: ...

    def note_inline_run(self) -> None: ...

    def close(self, *, at_once: bool = False) -> None: ...

    def terminate(self) -> None: ...
