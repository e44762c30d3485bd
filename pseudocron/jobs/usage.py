"""The record that counts one limit, or one key of a limit, and what a job needs of it.

A job names such a record by a slot. For a limit of the job's own hook, that is the digest of the key, or
empty if there is none. For a shared limit, or a job under an alias, it is "@" and the record's id.
"""

import math
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from pseudocron.args.values import decode
from pseudocron.model import lanes
from pseudocron.model.errors import Fail
from pseudocron.model.limit import FromArgs, TaskLimit
from pseudocron.model.policy import UNLIMITED, Policy
from pseudocron.model.record import FOREVER, SECOND, Body, digest, reader
from pseudocron.util.coroutines import call_to_end

GRACE = 2 * SECOND  # for which room is kept for a job that fits by now, but may be paused or far away
_LONGEST_MARGIN = SECOND
_RATE_ENTRIES = 64  # starts this close together share an entry, so a record stays small at any rate


@lru_cache(maxsize=4096)
def usage_key(hook: str, slot: str) -> str:
    return f"limit:{slot[1:] if slot.startswith('@') else digest(hook, slot)}"


def _slot_for(hook: str, owner: str, key: str) -> str:
    return key if hook == owner else "@" + usage_key(owner, key).removeprefix("limit:")


class Line(NamedTuple):
    """A lane of jobs that a limit has blocked."""

    queue: str
    priority: int
    hook: str = ""  # unless it is the limit's owner

    @property
    def stored(self) -> tuple[Any, ...]:
        """0.2.0 reads a task's own limits too, and expects pairs."""
        return tuple(self) if self.hook else self[:2]


class Reservation(Body):
    """Room that is kept for a costly job, which cheap ones would otherwise take as it comes free."""

    job: str
    cost: int
    until: int = 0  # set once it fits


class Usage(Body):
    owner: str = msgspec.field(name="hook")
    key: str = msgspec.field(name="slot")  # its digest; empty for a limit without one
    tag: str = msgspec.field(default="", name="policy")  # of the code that last let a job in
    concurrency: int = 0
    holders: list[str] = []  # noqa: RUF012 (msgspec copies these)
    blocked: list[tuple[Any, ...]] = []  # noqa: RUF012 (see `lines`)
    allowed: int = 0  # starts in each span
    span: int = 0
    unblocked: int = 0  # jobs that were unblocked, and have yet to ask to start; only if `is_timed`
    starts: list[tuple[int, int]] = []  # noqa: RUF012 (when they leave the rate's window, and how many)
    # Only for a limit with a cost.
    costs: dict[str, int] = {}  # noqa: RUF012 (of the holders)
    usual_cost: int = 0  # the highest of the jobs that last asked to start
    reservation: Reservation | None = None

    @property
    def record_key(self) -> str:
        return usage_key(self.owner, self.key)

    @property
    def lines(self) -> list[Line]:
        return [Line(*stored) for stored in self.blocked]

    @property
    def running(self) -> int:
        return len(self.holders) - len(self.costs) + sum(self.costs.values())

    @property
    def started(self) -> int:
        return sum([count for _, count in self.starts])

    @property
    def room(self) -> int:
        """The cost that it lets start now."""
        room = self.concurrency - self.running if self.concurrency else UNLIMITED
        return max(min(room, self.allowed - self.started) if self.allowed else room, 0)

    @property
    def margin(self) -> int:
        """For how much longer than its span a rate counts a start.

        A job's call reaches the provider a little after the start, and some take longer than others. If the
        next window opened exactly a span later, a quick call would land in one span with a slow one.
        """
        return min(self.span // 20, _LONGEST_MARGIN)

    @property
    def _next_cost(self) -> int:
        return self.reservation.cost if self.reservation else 1

    @property
    def room_for_jobs(self) -> int:
        """About how many more jobs it lets start now."""
        return self._jobs_in(self.room) if self.room >= self._next_cost else 0

    @property
    def room_for_other_jobs(self) -> int:
        """The same, beside the job that it keeps room for."""
        return self._jobs_in(self.room - (self.reservation.cost if self.reservation else 0))

    def _jobs_in(self, room: int) -> int:
        return max(room // (self.usual_cost or 1), 1) if room > 0 else 0

    @property
    def opens(self) -> int:
        """When it next has room: 0 if now, FOREVER if a job must end first."""
        cost, opens = self._next_cost, 0
        if 0 < self.concurrency < self.running + cost:
            return FOREVER
        excess = self.started + cost - self.allowed if self.allowed else 0
        for end, count in self.starts:
            if excess > 0:
                opens, excess = end, excess - count
        return opens

    @property
    def is_timed(self) -> bool:
        """Whether its blocked jobs are let in at set times, and not only one for each job that ends."""
        return bool(self.allowed or self.usual_cost)

    def fits(self, job_key: str, cost: int) -> bool:
        kept = self.reservation.cost if self.reservation and self.reservation.job != job_key else 0
        return cost <= max(self.room - kept, 0)

    def slot_for(self, hook: str) -> str:
        return _slot_for(hook, self.owner, self.key)

    def lane_of(self, line: Line) -> str:
        hook = line.hook or self.owner
        return lanes.name(lanes.BLOCKED, hook, line.queue, line.priority, self.slot_for(hook))

    def add_line(self, hook: str, queue: str, priority: int) -> bool:
        """False if it was known."""
        if (line := Line(queue, priority, "" if hook == self.owner else hook).stored) in self.blocked:
            return False
        self.blocked.append(line)
        return True

    def adopt(self, limit: TaskLimit) -> None:
        old_span, self.tag, self.concurrency = self.span, limit.tag, limit.concurrency
        self.allowed, self.span = limit.rate or (0, 0)
        self.usual_cost, self.reservation = 0, None
        if old_span:
            self.starts = [(end + self.span - old_span, count) for end, count in self.starts]

    def add_starts_of(self, earlier: "Usage") -> None:
        """Those from its own last start on, which it may not have yet."""
        self.span = self.span or earlier.span
        starts, last = dict(self.starts), self.starts[-1][0] if self.starts else 0
        for end, count in earlier.starts:
            if (end := end + self.span - earlier.span) >= last:
                starts[end] = max(count, starts.get(end, 0))
        self.starts = list(starts.items())

    def enter(self, job_key: str, cost: int, at: int) -> None:
        self.end_reservation(job_key)
        if self.concurrency:
            self.holders.append(job_key)
            if cost != 1:
                self.costs[job_key] = cost
        if self.allowed and cost:
            starts, end, width = self.starts, at + self.span, max(1, self.span // _RATE_ENTRIES)
            if starts and starts[-1][0] // width >= end // width:
                starts[-1] = max(end, starts[-1][0]), starts[-1][1] + cost
            else:
                starts.append((end, cost))

    def start_grace(self, now: int) -> None:
        """Once the job that room is kept for fits, it has only so long to take it."""
        if self.reservation and self.room >= self.reservation.cost and not self.reservation.until:
            self.reservation.until = now + GRACE

    def end_reservation(self, job_key: str) -> None:
        if self.reservation and self.reservation.job == job_key:
            self.reservation = None

    def leave(self, job_key: str) -> None:
        self.end_reservation(job_key)
        if job_key in self.holders:
            self.holders.remove(job_key)
            self.costs.pop(job_key, None)

    def forget_old_starts(self, now: int) -> None:
        # In case the clock has stepped back.
        latest = now + self.span + self.span // _RATE_ENTRIES + self.margin
        self.starts = [(min(end, latest), count) for end, count in self.starts if end > now and self.span]


read_usage = reader(Usage)


class Need(NamedTuple):
    """What one job takes of one limit."""

    limit: TaskLimit
    key: str = ""  # its digest
    cost: int = 1

    @property
    def record_key(self) -> str:
        return usage_key(self.limit.owner, self.key)

    def slot_for(self, hook: str) -> str:
        return _slot_for(hook, self.limit.owner, self.key)


def needs_of(policy: Policy, args: str, spread: bool) -> list[Need]:
    """Raises `Fail` if a job's args give no key, or a cost that can never fit."""
    return [Need(one, key_of(one, args, spread), _cost(one, args, spread)) for one in policy.limits]


def key_of(limit: TaskLimit, args: str, spread: bool) -> str:
    if not limit.key:
        return ""
    # A task's two keys may have the same value, and must not share a record.
    prefix = "rate-" if limit.key_option == "rate_key" else ""
    return prefix + digest(ascii(read_from_args(limit.key_option, limit.key, args, spread)))


def _cost(limit: TaskLimit, args: str, spread: bool) -> int:
    if not limit.cost:
        return 1
    what = f"cost for the limit {limit.name!r}"
    cost = read_from_args("cost", limit.cost, args, spread)
    if type(cost) not in (int, float, Decimal) or not float(cost) >= 0:
        raise Fail(f"Its {what} must be a number of 0 or more")
    if cost > limit.most:
        raise Fail(f"Its {what} is {cost:,}, and can never fit: the limit allows {limit.most:,}")
    return math.ceil(float(cost))


def read_from_args(option: str, source: FromArgs, text: str, spread: bool) -> Any:
    args = decode(text)
    try:
        if isinstance(source, str):
            return args[source]
        return call_to_end(source, *args) if spread else call_to_end(source, args)
    except Exception as error:
        # The error's own message may quote the args.
        what = repr(source) if isinstance(source, str) else "function"
        raise Fail(f"Its {option} {what} raised {type(error).__name__} on its args") from None
