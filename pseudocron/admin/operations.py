"""The store as a whole, for the dashboard and the CLI: counts, live runners, and pauses."""

from datetime import datetime
from typing import NamedTuple

from pseudocron.api import jobs
from pseudocron.jobs import pauses, search
from pseudocron.jobs.pruning import prune as prune
from pseudocron.jobs.snapshot import Snapshot, read_lease
from pseudocron.model import lanes
from pseudocron.model.checks import check_name, nearest, to_datetime
from pseudocron.model.errors import InvalidInput, WrongState
from pseudocron.model.job import TASK_PREFIX
from pseudocron.monitor.reading import name_of
from pseudocron.runner.stats import Point as Point
from pseudocron.runner.stats import series as series
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry

COUNT_CAP = 100_000


class LiveRunner(NamedTuple):
    kind: str
    host: str
    pid: int
    started_at: datetime
    threads: int
    jobs: int
    overdue: list[str]  # ids of its jobs that are past their time limit


def now(runtime: Runtime) -> datetime:
    return to_datetime(runtime.now())


def counts(runtime: Runtime, cap: int = COUNT_CAP, *, name: str | None = None) -> dict[str, int]:
    """Jobs by state. A count that equals `cap` means "at least"."""
    return {state: search.count_jobs(runtime, state, name=name, limit=cap) for state in lanes.STATES}


def runners(runtime: Runtime) -> list[LiveRunner]:
    """The runners that are alive, oldest first."""
    found = [read_lease(record.body) for record in Snapshot(runtime).leases[0]]
    return [
        LiveRunner(
            one.kind,
            one.host,
            one.pid,
            to_datetime(one.started),
            one.threads,
            runtime.store.count([lanes.RUNNING + one.token], COUNT_CAP),
            one.overdue,
        )
        for one in sorted(found, key=lambda one: one.started)
    ]


class Pause(NamedTuple):
    kind: str  # "hook", "queue" or "schedule"
    name: str  # a task goes by its short name

    @classmethod
    def of(cls, kind: str, name: str) -> "Pause":
        """A task has one pause, whether it is given by its name, its hook or an alias."""
        return cls(kind, name_of(TASK_PREFIX + name.removeprefix(TASK_PREFIX)) if kind == "hook" else name)


class Reach(NamedTuple):
    """What the pause of a hook holds back. A task and a hook of the same name are paused together."""

    is_task: bool
    waiting: int
    events: int
    task_schedules: int
    schedules: list[str]


def paused(runtime: Runtime) -> dict[Pause, str]:
    """The paused hooks and queues, each with a version that differs from one pause of it to the next."""
    found = sorted(runtime.store.lanes(lanes.PAUSED).items())
    return {Pause.of(*lanes.parts(lanes.PAUSED, lane)): str(since) for lane, since in found}


def reach(runtime: Runtime, name: str, cap: int) -> Reach:
    hooks = name, *registry.hooks_of(TASK_PREFIX + name)
    definitions = runtime.schedules.definitions
    return Reach(
        TASK_PREFIX + name in registry.handlers,
        search.count_jobs(runtime, "waiting", name=name, limit=cap),
        runtime.store.count([lanes.name(lanes.EVENTS, hook) for hook in hooks], cap),
        runtime.store.count([lanes.name(lanes.TASK_SCHEDULES, hook) for hook in hooks], cap),
        [schedule for schedule, definition in definitions.items() if definition.hook in hooks],
    )


def pause(runtime: Runtime, kind: str, name: str) -> bool:
    """False if it was paused already."""
    return jobs.pause(runtime, queue=name) if kind == "queue" else jobs.pause(runtime, name)


def end_hold(runtime: Runtime, limit: str) -> str:
    """Returns what came of it, in words."""
    if pauses.end_hold(runtime, check_name(limit, "a limit's name")):
        return f"Ended the hold on {limit}. The job that asked for it still waits for its own retry."
    known = registry.limit_names()
    if known and limit not in known:
        raise InvalidInput(f"This app has no limit named {limit!r}.{nearest(limit, known)}")
    return f"The limit {limit} is not held."


def resume(runtime: Runtime, kind: str, name: str, version: str | None = None) -> bool:
    """False if it was not paused. Raises if the pause is not the one of this `version`."""
    present = paused(runtime).get(Pause.of(kind, name))
    if present and version not in (None, present):
        raise WrongState(f"{name} was resumed and paused again since you looked, so it stays paused")
    return jobs.resume(runtime, queue=name) if kind == "queue" else jobs.resume(runtime, name)
