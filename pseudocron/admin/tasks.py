"""Each task or hook with its counts of jobs, its statistics and its limits."""

from collections import Counter, defaultdict
from typing import NamedTuple

from pseudocron.admin import operations
from pseudocron.model import lanes
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.policy import UNLIMITED, Policy
from pseudocron.model.record import SECOND
from pseudocron.monitor.display import span_words
from pseudocron.monitor.reading import Reading
from pseudocron.runner import stats
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry

COUNT_CAP = 1000  # a page makes three counts for each task
_COUNTED = ("waiting", "failed", "review")


class TaskSummary(NamedTuple):
    name: str
    handled: bool  # by this process
    queue: str
    runs_in: str
    limits: list[str]
    counts: dict[str, int]  # of unfinished jobs, by state
    succeeded: int  # this and the next three are about attempts, since statistics began
    failure_rate: float | None
    mean_duration: float | None
    usual_duration: float | None  # 95% took no longer; None if that is over the histogram's last bound
    pause: str | None  # its version, if the task is paused
    queue_paused: bool


def names() -> set[str]:
    """The tasks and hooks that this process handles."""
    return {hook.removeprefix(TASK_PREFIX) for hook in list(registry.handlers)}


def paused_queue(runtime: Runtime, name: str) -> str | None:
    """The queue of a task or hook, if it is paused."""
    queue = registry.policy(name if name in registry.handlers else TASK_PREFIX + name).queue
    return queue if operations.Pause("queue", queue) in operations.paused(runtime) else None


def list_tasks(runtime: Runtime, text: str, limit: int, offset: int) -> tuple[list[TaskSummary], int]:
    """A page of those that are handled here or have unfinished jobs, by name; and how many there are."""
    store, stored = runtime.store, defaultdict[str, dict[str, list[str]]](lambda: defaultdict(list))
    for state in _COUNTED:
        for prefix in lanes.STATES[state]:
            for lane in store.lanes(prefix):
                stored[lanes.parts(prefix, lane)[0]][state].append(lane)
    reading = Reading(runtime)
    running = Counter(job.hook for job in reading.running_jobs)
    named = sorted((hook.removeprefix(TASK_PREFIX), hook) for hook in {*registry.handlers, *stored, *running})
    named = [(name, hook) for name, hook in named if text.lower() in name.lower()]
    shown, paused = named[offset : offset + limit], operations.paused(runtime)
    totals, found = stats.totals_of(runtime, [hook for _, hook in shown]), []
    for name, hook in shown:
        policy, outcomes, duration = registry.policy(hook), totals[hook].outcomes, totals[hook].duration
        counts = {state: store.count(held, COUNT_CAP) for state, held in stored[hook].items()}
        succeeded, failed = outcomes.get("done", 0), sum(outcomes.get(one, 0) for one in stats.FAILURES)
        handled = hook in registry.handlers
        found.append(
            TaskSummary(
                name=name,
                handled=handled,
                queue=policy.queue,
                runs_in=_runs_in(reading, hook, policy),
                limits=_limits(policy) if handled else [],
                counts=counts | {"running": running[hook]},
                succeeded=succeeded,
                failure_rate=failed / (failed + succeeded) if failed + succeeded else None,
                mean_duration=duration.mean(),
                usual_duration=duration.bound_of(0.95),
                pause=paused.get(operations.Pause("hook", name)),
                queue_paused=operations.Pause("queue", policy.queue) in paused,
            )
        )
    return found, len(named)


def _runs_in(reading: Reading, hook: str, policy: Policy) -> str:
    if not policy.isolate:
        return "threads"
    for lane, until in reading.snapshot.heads.items():
        failed = lane.startswith(lanes.NO_PROCESS) and until > reading.now
        if failed and lanes.parts(lanes.NO_PROCESS, lane)[1] in ("", hook):
            return "threads, since no process could be started"
    return "processes"


def _limits(policy: Policy) -> list[str]:
    found = []
    if policy.concurrency:
        found.append(f"{policy.concurrency:,} at a time{' for each key' if policy.concurrency_key else ''}")
    if policy.rate:
        each = " for each key" if policy.rate_key else ""
        found.append(f"{policy.rate[0]:,} in {span_words(policy.rate[1] / SECOND)}{each}")
    if policy.max_attempts == UNLIMITED:
        found.append("retries for ever")
    else:
        found.append("1 attempt" if policy.max_attempts == 1 else f"{policy.max_attempts:,} attempts")
    found.append(f"time limit {span_words(policy.timeout / SECOND)}" if policy.timeout else "no time limit")
    if policy.expires:
        found.append(f"expires after {span_words(policy.expires / SECOND)}")
    return found
