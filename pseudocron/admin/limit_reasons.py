"""Which limit holds a waiting job back, in what way, and until when."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from pseudocron.admin.limits import current_usage
from pseudocron.jobs.job import Job
from pseudocron.jobs.usage import Usage, key_of, needs_of, read_usage, usage_key
from pseudocron.model import lanes
from pseudocron.model.checks import to_datetime
from pseudocron.model.errors import Fail
from pseudocron.model.limit import SHARED, TaskLimit
from pseudocron.model.record import FOREVER
from pseudocron.monitor.display import exact_time
from pseudocron.monitor.reading import Reading, span
from pseudocron.site.registry import registry

_MOST_JOBS_KEYED = 200  # whose keys are read from their args, since an action may ask about thousands


class _Obstacle(NamedTuple):
    until: int  # FOREVER if a job must end first
    words: str


class LimitReasons:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._record = cache(lambda key: reading.runtime.store.get([key]).get(key))
        self._keyed = 0

    def of(self, job: Job) -> str:
        """Of several limits, the one that is known to last longest. Empty if none holds it past its time."""
        if error := self._misfit(job):
            return f"It will fail when its turn comes. {error}"
        now, at = self._reading.now, job.record.at
        is_due = at <= now or job.record.lane.startswith(lanes.READY)
        found = list(self._obstacles(job))
        if timed := [one for one in found if now < one.until < FOREVER and (is_due or one.until >= at)]:
            until, words = max(timed)
            return f"{words}, until {exact_time(to_datetime(until))}"
        if not is_due:
            return ""
        if untimed := [one.words for one in found if one.until == FOREVER]:
            return untimed[0]
        return self._behind_its_key(job) if _blocking_slot(job) else ""

    def _misfit(self, job: Job) -> Fail | None:
        policy = registry.policy(job.hook)
        if any(limit.key or limit.cost for limit in policy.limits):
            self._keyed += 1
            try:
                if self._keyed <= _MOST_JOBS_KEYED:
                    needs_of(policy, job.encoded_args, job.data.spread)
            except Fail as error:
                return error
        return None

    def _obstacles(self, job: Job) -> Iterator[_Obstacle]:
        for limit in registry.policy(job.hook).limits:
            if until := self._reading.snapshot.held_until(limit):
                yield _Obstacle(until, f"A job's retry has put a hold on {_title(limit.owner)}")
        for limit, key in self._needs(job):
            if record := self._record(usage_key(limit.owner, key)):
                yield from _lack_of_room(job, limit, current_usage(limit, record, self._reading.now))

    def _needs(self, job: Job) -> Iterator[tuple[TaskLimit, str]]:
        """Each of its limits, with its key's digest."""
        limits = registry.policy(job.hook).limits
        for limit in limits:
            if not limit.key:
                yield limit, ""
                continue
            usage = self._blocker(job)
            if usage and (usage.owner, usage.concurrency) == (limit.owner, limit.concurrency):
                yield limit, usage.key
            elif self._keyed <= _MOST_JOBS_KEYED:
                yield limit, key_of(limit, job.encoded_args, job.data.spread)

    def _blocker(self, job: Job) -> Usage | None:
        """The key in whose line it is. That has no record until a job of the key has started."""
        record = self._record(usage_key(job.hook, slot)) if (slot := _blocking_slot(job)) else None
        return read_usage(record.body) if record else None

    def _behind_its_key(self, job: Job) -> str:
        """For a key that has room, or whose limit this process does not have."""
        first = next((limit for limit in registry.policy(job.hook).limits if limit.key), None)
        # A bulk enqueue lines jobs up by the first limit with a key.
        known = self._blocker(job) or first
        return f"Waits in line for its key under {_title(known.owner) if known else 'a limit'}"


def _blocking_slot(job: Job) -> str:
    lane = job.record.lane
    return lanes.waiting(lane).mode if lane.startswith(lanes.BLOCKED) and not lanes.is_fair_line(lane) else ""


def _title(owner: str, kind: str = "") -> str:
    noun = f"{kind} limit".lstrip()
    return f"the {noun} {owner.removeprefix(SHARED)}" if owner.startswith(SHARED) else f"its task's {noun}"


def _lack_of_room(job: Job, limit: TaskLimit, usage: Usage) -> Iterator[_Obstacle]:
    if not (opens := usage.opens):
        return
    cost = "a cost of " if limit.cost else ""
    if opens == FOREVER:
        title, size = _title(limit.owner, "concurrency"), f"{cost}{usage.concurrency:,} at a time"
    else:
        title, size = _title(limit.owner, "rate"), f"{cost}{usage.allowed:,} in {span(usage.span)}"
    words = f"Held back by {title} ({size}{' for its key' if limit.key else ''})"
    if (kept := usage.reservation) and kept.job == job.record.key:
        words += f", which has no room for its cost of {kept.cost:,}"
    elif kept and usage.room:
        words += f", which keeps room for an earlier job that costs {kept.cost:,}"
    yield _Obstacle(opens, words)
