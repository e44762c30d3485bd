"""What the manual says a limit lets start. A task's own limits and shared ones follow the same rules."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

SHARED = ["partner", "tokens"]


class Limit(NamedTuple):
    name: str  # a task's own limits are named after it
    concurrency: float = inf
    rate: tuple = (inf, 0)
    key: str | None = None
    cost: str | None = None

    def cost_of(self, job):
        return job.cost if self.cost else 1

    def groups(self, one, other):
        return not self.key or one.account == other.account


@dataclass
class Start:
    account: str
    at: float
    costs: dict  # by the name of each limit that may have counted it
    counted_by: set  # the limits that must have, as no deploy has changed them since


class Limits:
    def __init__(self, model):
        self._model = model
        self._by_task = {}
        self._starts = []
        self._holds = {}  # name: until when

    def deploy(self, tasks):
        self._by_task = {task: _limits_of(task, options) for task, options in tasks.items()}
        rates = {_as_rate(limit) for limits in self._by_task.values() for limit in limits}
        for start in self._starts:
            start.counted_by &= rates

    def of(self, job):
        return self._by_task[job.task]

    def note_start(self, job, *, for_sure=True):
        costs = {job.task: 1} | {limit.name: limit.cost_of(job) for limit in self.of(job)}
        counted_by = set(map(_as_rate, self.of(job))) if for_sure else set()
        self._starts.append(Start(job.account, self._model.clock(), costs, counted_by))

    def hold(self, name, seconds):
        self._holds[name] = max(self._holds.get(name, 0), self._model.clock() + seconds)

    def keyed(self, job):
        return [limit for limit in self.of(job) if limit.key]

    def is_held(self, job):
        return any(self._holds.get(limit.name, 0) > self._model.clock() for limit in self.of(job))

    def can_never_fit(self, job):
        return any(limit.cost_of(job) > min(limit.concurrency, limit.rate[0]) for limit in self.of(job))

    def is_full(self, job, *, generously=False):
        """A rate may round its window up by a 64th, and may count what started before a deploy."""
        return any(limit.cost_of(job) > self._room(limit, job, generously) for limit in self.of(job))

    def rivals(self, job):
        """The waiting jobs that a limit with a cost may keep room for, at this one's expense."""
        return [
            other
            for limit in self.of(job)
            if limit.cost
            for other in self._under(limit, job, "waiting")
            if other is not job and job.cost + other.cost > self._room(limit, job, generously=True)
        ]

    def _under(self, limit, job, state):
        return [one for one in self._model.having(state) if limit in self.of(one) and limit.groups(one, job)]

    def _room(self, limit, job, generously):
        allowed, span = limit.rate
        since = self._model.clock() - (span * 65 / 64 if generously else span)
        started = sum(
            start.costs.get(limit.name, 0)
            for start in self._starts
            if start.at > since
            and limit.groups(start, job)
            and (generously or _as_rate(limit) in start.counted_by)
        )
        running = sum(map(limit.cost_of, self._under(limit, job, "running")))
        return min(limit.concurrency - running, allowed - started)


def _as_rate(limit):
    return limit._replace(concurrency=inf)


def _limits_of(task, options):
    limits = [Limit(name, **shared) for name, shared in options.get("limits", {}).items()]
    if (key := options.get("concurrency_key")) or "concurrency" in options:
        limits.append(Limit(task, concurrency=options.get("concurrency", 1), key=key))
    if "rate" in options:
        limits.append(Limit(task, rate=options["rate"], key=options.get("rate_key")))
    return limits
