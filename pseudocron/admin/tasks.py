"""Each task or hook with its counts of jobs, its statistics and its limits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from pseudocron.admin import operations
from pseudocron.model import lanes
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.limit import SHARED
from pseudocron.model.policy import UNLIMITED, Policy
from pseudocron.model.record import SECOND
from pseudocron.monitor.display import span_words
from pseudocron.monitor.reading import Reading, by_task, name_of
from pseudocron.runner import stats
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry

COUNT_CAP = 1000  # a page makes three counts for each task
_COUNTED = ("waiting", "failed", "review")
_MOST_RANKED = 50  # tasks whose jobs are counted for a sort

_FIGURES: dict[str, Callable[[stats.Totals], float | None]] = {
    "succeeded": lambda totals: totals.succeeded,
    "failure-rate": lambda totals: totals.failure_rate,
    "duration": lambda totals: totals.duration.mean(),
}
SORTS = ("name", "waiting", "failed", *_FIGURES)

_Lanes = dict[str, dict[str, dict[str, int]]]  # by hook and state: each lane, and its lowest time


class TaskSummary(NamedTuple):
    name: str
    aliases: list[str]
    handled: bool  # by this process
    is_task: bool  # and not a hook, whose jobs come from events and schedules
    queue: str
    runs_in: str  # such as "in threads"
    limits: list[str]
    counts: dict[str, int]  # of unfinished jobs, by state
    succeeded: int  # this and the next three are about attempts, since statistics began
    failure_rate: float | None
    mean_duration: float | None
    usual_duration: float | None  # 95% took no longer; None if that is over the histogram's last bound
    pause: str | None  # its version, if the task is paused
    queue_paused: bool


def names() -> set[str]:
    """The tasks, aliases and hooks that this process handles."""
    return {hook.removeprefix(TASK_PREFIX) for hook in list(registry.handlers)}


def paused_queue(runtime: Runtime, name: str) -> str | None:
    """The queue of a task or hook, if it is paused."""
    queue = registry.policy(name if name in registry.handlers else TASK_PREFIX + name).queue
    return queue if operations.Pause("queue", queue) in operations.paused(runtime) else None


def list_tasks(
    reading: Reading, text: str, limit: int, offset: int, sort: str = "name"
) -> tuple[list[TaskSummary], int]:
    """A page of those that are handled here or have unfinished jobs, and how many there are.

    `text` is looked for in their names, their aliases and the names of their limits.
    `sort` is one of `SORTS`. A figure puts the largest first.
    """
    runtime, store = reading.runtime, reading.runtime.store
    stored: _Lanes = defaultdict(lambda: defaultdict(dict))
    for state in _COUNTED:
        for prefix in lanes.STATES[state]:
            for lane, at in store.lanes(prefix).items():
                stored[registry.own_hook(lanes.parts(prefix, lane)[0])][state][lane] = at
    running = Counter(registry.own_hook(job.hook) for job in reading.running_jobs)
    hooks = {*map(registry.own_hook, list(registry.handlers)), *stored, *running}
    named = sorted((name_of(hook), hook) for hook in hooks if not text or _has_text(hook, text))
    if sort != "name":
        figures = _figures(runtime, sort, [hook for _, hook in named], stored)
        named.sort(key=lambda one: -figures.get(one[1], -1))
    shown, paused = named[offset : offset + limit], operations.paused(runtime)
    totals, found = _totals(runtime, [hook for _, hook in shown]), []
    for name, hook in shown:
        policy, duration = registry.policy(hook), totals[hook].duration
        counts = {state: _count(runtime, held) for state, held in stored[hook].items()}
        handled = hook in registry.handlers
        found.append(
            TaskSummary(
                name=name,
                aliases=list(policy.aliases),
                handled=handled,
                is_task=hook.startswith(TASK_PREFIX),
                queue=policy.queue,
                runs_in=_runs_in(reading, hook, policy),
                limits=_limits(policy) if handled else [],
                counts=counts | {"running": running[hook]},
                succeeded=totals[hook].succeeded,
                failure_rate=totals[hook].failure_rate,
                mean_duration=duration.mean(),
                usual_duration=duration.bound_of(0.95),
                pause=paused.get(operations.Pause.of("hook", name)),
                queue_paused=operations.Pause("queue", policy.queue) in paused,
            )
        )
    return found, len(named)


def _count(runtime: Runtime, names: Collection[str]) -> int:
    """There may be a lane for each of many keys, and each has a job."""
    return COUNT_CAP if len(names) >= COUNT_CAP else runtime.store.count(list(names), COUNT_CAP)


def _has_text(hook: str, text: str) -> bool:
    policy = registry.policy(hook)
    names = name_of(hook), *policy.aliases, *(limit.name for limit in policy.limits)
    return any(text.lower() in name.lower() for name in names)


def _totals(runtime: Runtime, hooks: list[str]) -> dict[str, stats.Totals]:
    return by_task(stats.totals_of(runtime, [one for hook in hooks for one in registry.hooks_of(hook)]))


def _figures(runtime: Runtime, sort: str, hooks: list[str], stored: _Lanes) -> dict[str, float]:
    """What to sort by, for those of the hooks that have it."""
    if figure := _FIGURES.get(sort):
        found = {hook: figure(totals) for hook, totals in _totals(runtime, hooks).items()}
        return {hook: value for hook, value in found.items() if value is not None}
    held = {hook: stored[hook][sort] for hook in hooks if sort in stored.get(hook, ())}
    # Each count is a query, so only the tasks with the oldest jobs get one. The others follow those.
    oldest = sorted(held, key=lambda hook: min(held[hook].values()))[:_MOST_RANKED]
    return dict.fromkeys(held, 0) | {hook: _count(runtime, held[hook]) for hook in oldest}


def _runs_in(reading: Reading, hook: str, policy: Policy) -> str:
    unisolated = "in threads"
    if registry.is_async(hook):
        shares_loop = reading.runtime.loop or reading.runtime.settings.async_jobs
        unisolated = "on the event loop" if shares_loop else "on an event loop for each job"
    if not policy.isolate:
        return unisolated
    for lane, until in reading.snapshot.heads.items():
        failed = lane.startswith(lanes.NO_PROCESS) and until > reading.now
        if failed and lanes.parts(lanes.NO_PROCESS, lane)[1] in ("", hook):
            return f"{unisolated}, since no process could be started"
    return "in processes"


def _limits(policy: Policy) -> list[str]:
    found = []
    if policy.concurrency:
        found.append(f"{policy.concurrency:,} at a time{' for each key' if policy.concurrency_key else ''}")
    if policy.rate:
        each = " for each key" if policy.rate_key else ""
        found.append(f"{policy.rate[0]:,} in {span_words(policy.rate[1] / SECOND)}{each}")
    found += [f"under the limit {limit.name}" for limit in policy.limits if limit.owner.startswith(SHARED)]
    if policy.fair_key:
        found.append("keys take turns")
    if policy.max_attempts == UNLIMITED:
        found.append("retries for ever")
    else:
        found.append("1 attempt" if policy.max_attempts == 1 else f"{policy.max_attempts:,} attempts")
    found.append(f"time limit {span_words(policy.timeout / SECOND)}" if policy.timeout else "no time limit")
    if policy.expires:
        found.append(f"expires after {span_words(policy.expires / SECOND)}")
    return found
