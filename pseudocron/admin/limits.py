"""Each limit of this app with its use: shared ones, and those that a task's own options make."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from pseudocron.jobs.usage import Usage, read_usage, usage_key
from pseudocron.model import lanes
from pseudocron.model.checks import to_datetime
from pseudocron.model.limit import SHARED, TaskLimit
from pseudocron.model.record import FOREVER, Record
from pseudocron.monitor.display import exact_time, plural
from pseudocron.monitor.reading import Reading, name_of, span
from pseudocron.site.registry import registry

_KEYS_READ = 2000  # shared between the limits that have jobs waiting for a key


class LimitUse(NamedTuple):
    """With `by_cost`, its figures are sums of costs. With `by_key`, each key has the whole limit."""

    name: str
    shared: bool
    tasks: list[str]
    concurrency: int | None
    rate: int | None  # starts in each span
    rate_span: str | None  # in words
    by_key: bool
    by_cost: bool
    running: int | None  # this and the next only for a limit without a key
    started: int | None  # within the rate's span
    full: bool
    full_until: datetime | None  # None also if a job must end first
    kept_for: int | None  # the cost of a waiting job that it keeps room for
    full_keys: int | None  # of those that jobs have had to wait for
    more_keys: bool  # not all of those were read
    held_until: datetime | None

    @property
    def status(self) -> str:
        return "held" if self.held_until else "full" if self.full else "open"

    @property
    def use(self) -> list[str]:
        """Such as "3 of 5 running"."""
        cost, found = "a cost of " * self.by_cost, []
        if self.concurrency and self.by_key:
            found.append(f"{cost}{self.concurrency:,} at a time for each key")
        elif self.concurrency:
            found.append(f"{cost}{self.running:,} of {self.concurrency:,} running")
        if self.rate and self.by_key:
            found.append(f"{cost}{self.rate:,} in {self.rate_span} for each key")
        elif self.rate:
            found.append(f"{cost}{self.started:,} of {self.rate:,} started within {self.rate_span}")
        if self.full_keys:
            found.append(f"{'at least ' * self.more_keys}{plural(self.full_keys, 'key')} full")
        if self.kept_for:
            found.append(f"keeps room for a job that costs {self.kept_for:,}")
        return found

    @property
    def status_words(self) -> str:
        until = self.held_until or self.full_until
        return f"{self.status} until {exact_time(until)}" if until else self.status


def current_usage(limit: TaskLimit, record: Record | None, now: int) -> Usage:
    """As a runner with this code would find it now. The record is written only as jobs start and end."""
    usage = read_usage(record.body) if record else Usage(limit.owner, "")
    if usage.tag != limit.tag:
        usage.adopt(limit)
    usage.forget_old_starts(now)
    if usage.reservation and 0 < usage.reservation.until <= now:
        usage.reservation = None
    return usage


def list_limits(reading: Reading, tasks: Collection[str] | None = None) -> list[LimitUse]:
    """The limits of these tasks, or of all. Those that hold jobs back come first, then those in use."""
    limits: dict[tuple[str, str], TaskLimit] = {}
    under = defaultdict(list)
    for handler, limit in registry.limits():
        identity = limit.owner, limit.key_option  # a task may have a limit without a key, and two with one
        limits[identity] = limit
        under[identity].append(name_of(handler.hook))
    limits = {one: limit for one, limit in limits.items() if tasks is None or set(under[one]) & set(tasks)}
    store = reading.runtime.store
    records = store.get([usage_key(limit.owner, "") for limit in limits.values() if not limit.key])
    wanted = {(limit.owner, limit.tag) for limit in limits.values()}
    with_waiting = [lane for lane in reading.snapshot.key_limits if _limit_of(lane) in wanted]
    each, keys = max(_KEYS_READ // max(len(with_waiting), 1), 2), defaultdict(list)
    for record in store.heads(with_waiting, each):
        keys[_limit_of(record.lane)].append(record)
    found = []
    for identity, limit in limits.items():
        use = _unused(reading, limit, sorted(under[identity]))
        if limit.key:
            read = keys[limit.owner, limit.tag]
            use = use._replace(full_keys=_full_keys(limit, read, reading.now), more_keys=len(read) >= each)
        else:
            use = _with_usage(use, current_usage(limit, records.get(usage_key(limit.owner, "")), reading.now))
        found.append(use)
    return sorted(found, key=_order)


def _limit_of(lane: str) -> tuple[str, ...]:
    """The owner and tag in a lane of keys."""
    return tuple(lanes.parts(lanes.KEY_LIMITS, lane)[:2])


def _unused(reading: Reading, limit: TaskLimit, tasks: list[str]) -> LimitUse:
    held = reading.snapshot.held_until(limit)
    return LimitUse(
        name=limit.name,
        shared=limit.owner.startswith(SHARED),
        tasks=tasks,
        concurrency=limit.concurrency or None,
        rate=limit.rate[0] if limit.rate else None,
        rate_span=span(limit.rate[1]) if limit.rate else None,
        by_key=bool(limit.key),
        by_cost=bool(limit.cost),
        running=None,
        started=None,
        full=False,
        full_until=None,
        kept_for=None,
        full_keys=None,
        more_keys=False,
        held_until=to_datetime(held) if held > reading.now else None,
    )


def _with_usage(use: LimitUse, usage: Usage) -> LimitUse:
    return use._replace(
        running=usage.running if use.concurrency else None,
        started=usage.started if use.rate else None,
        full=bool(usage.opens),
        full_until=to_datetime(usage.opens) if 0 < usage.opens < FOREVER else None,
        kept_for=usage.reservation.cost if usage.reservation and usage.opens else None,
    )


def _full_keys(limit: TaskLimit, records: list[Record], now: int) -> int:
    # A task's `concurrency_key` and `rate_key` share a lane, and only the first kind has a concurrency.
    ours = [one for one in records if read_usage(one.body).concurrency == limit.concurrency]
    return sum(bool(current_usage(limit, record, now).opens) for record in ours)


def _order(use: LimitUse) -> tuple[object, ...]:
    in_use = use.running or use.started
    return not use.held_until, not (use.full or use.full_keys), not in_use, not use.shared, use.name
