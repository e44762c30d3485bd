"""Concurrency and rate limits, and the write that lets claimed jobs in under them.

A limit on a whole task closes the task's lanes while it is full, so a claim never reads them. A limit on
one key cannot, so that key's jobs are blocked in a lane of their own. Each job that leaves a concurrency
slot then unblocks one other, and a rate unblocks as many as its window has room for.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from pseudocron.args.values import decode
from pseudocron.jobs.outcomes import allowed_attempts, read_or_fail
from pseudocron.jobs.transitions import Change, amend, due_time, leave_line, move
from pseudocron.model import lanes
from pseudocron.model.errors import Fail
from pseudocron.model.job import JobData, read_job
from pseudocron.model.policy import UNLIMITED, Policy
from pseudocron.model.record import FOREVER, Body, Record, digest, reader, to_body
from pseudocron.util.coroutines import call_to_end

RATE_SLOT = "rate-"  # starts the slot of a rate's key
_RATE_ENTRIES = 64  # starts this close together share an entry, so a record stays small at any rate
_DEEPEST = 50_000
_CHUNK = 500


class Slots(NamedTuple):
    """The digests of a job's keys. Empty where its task has none."""

    concurrency: str
    rate: str


class Limit(Body):
    hook: str
    slot: str  # the digest of a key; empty for the limits of the whole task
    policy: str = ""  # `policy_tag` of the code that last let a job in
    concurrency: int = 0
    holders: list[str] = []  # noqa: RUF012 (msgspec copies these)
    blocked: list[tuple[str, int]] = []  # noqa: RUF012 (the queue and priority of each lane of blocked jobs)
    allowed: int = 0  # starts in each span
    span: int = 0
    unblocked: int = 0  # jobs that a rate has unblocked, and that have yet to ask to start
    starts: list[tuple[int, int]] = []  # noqa: RUF012 (when they leave the rate's window, and how many)

    @property
    def room(self) -> int:
        """How many more jobs it lets start now."""
        room = self.concurrency - len(self.holders) if self.concurrency else UNLIMITED
        if self.allowed:
            room = min(room, self.allowed - sum([count for _, count in self.starts]))
        return max(room, 0)

    @property
    def opens(self) -> int:
        """When it next has room: 0 if now, FOREVER if a job must end first."""
        if self.room:
            return 0
        return FOREVER if 0 < self.concurrency <= len(self.holders) else self.starts[0][0]

    def lane_of(self, queue: str, priority: int) -> str:
        return lanes.name(lanes.BLOCKED, self.hook, queue, priority, self.slot)

    def add_lane(self, queue: str, priority: int) -> bool:
        """Note a lane of blocked jobs. False if it was known."""
        if (queue, priority) in self.blocked:
            return False
        self.blocked.append((queue, priority))
        return True

    def adopt(self, policy: Policy) -> None:
        """Take on the part of a task's limits that this record counts."""
        of_rate, old_span = self.slot.startswith(RATE_SLOT), self.span
        has_concurrency = not of_rate and bool(self.slot) == bool(policy.concurrency_key)
        has_rate = of_rate or not (self.slot or policy.rate_key)
        self.policy = policy_tag(policy)
        self.concurrency = policy.concurrency if has_concurrency else 0
        self.allowed, self.span = policy.rate if policy.rate and has_rate else (0, 0)
        if old_span:
            self.starts = [(end + self.span - old_span, count) for end, count in self.starts]

    def count_start(self, at: int) -> None:
        starts, end, width = self.starts, at + self.span, max(1, self.span // _RATE_ENTRIES)
        if starts and starts[-1][0] // width >= end // width:
            starts[-1] = max(end, starts[-1][0]), starts[-1][1] + 1
        else:
            starts.append((end, 1))

    def forget_old_starts(self, now: int) -> None:
        latest = now + self.span + self.span // _RATE_ENTRIES  # in case the clock has stepped back
        self.starts = [(min(end, latest), count) for end, count in self.starts if end > now and self.span]


read_limit = reader(Limit)


@lru_cache(maxsize=1024)
def limit_key(hook: str, slot: str) -> str:
    return f"limit:{digest(hook, slot)}"


def limits_task(policy: Policy) -> bool:
    return bool((policy.rate and not policy.rate_key) or (policy.concurrency and not policy.concurrency_key))


def policy_tag(policy: Policy) -> str:
    """The same in every process for the same limits, so that a deploy that changes them is noticed."""
    return _tag(policy.concurrency, policy.rate, _source(policy.concurrency_key), _source(policy.rate_key))


def _source(key: object) -> object:
    """A key's name, or its function's code."""
    return key if isinstance(key, str | None) else getattr(getattr(key, "__wrapped__", key), "__code__", "")


@lru_cache(maxsize=4096)
def _tag(*parts: object) -> str:
    def describe(code: CodeType) -> object:
        return code.co_code, code.co_names, [one for one in code.co_consts if isinstance(one, str | int)]

    return digest(ascii([describe(part) if isinstance(part, CodeType) else part for part in parts]))[:12]


@dataclass
class _Line:
    """The jobs of one key in one queue. Each queue gets its own turn, since one may be paused."""

    limit: Limit
    queue: str
    wanted: int


class Unblocker:
    def __init__(self, change: Change) -> None:
        self._change = change
        self._not_due: set[str] = set()  # lanes whose jobs were queued for later
        self._just_blocked: set[str] = set()  # lanes whose new jobs a read of the store cannot see

    def note_blocked(self, lane: str) -> None:
        self._just_blocked.add(lane)

    def unblock(self, vacancies: list[tuple[Limit, int]]) -> None:
        """Unblock this many jobs of each limit, or as many as it has room for."""
        lines = [
            _Line(limit, queue, min(count, limit.room))
            for limit, count in vacancies
            for queue in {queue for queue, _ in limit.blocked}
        ]
        depth = max([line.wanted for line in lines], default=0)
        while lines := [line for line in lines if line.wanted]:
            lines = self._unblock_best_lanes(lines, depth)
            # The read may have given only jobs that this transaction has moved already, so look deeper.
            depth = min(depth * 4, _DEEPEST)

    def _unblock_best_lanes(self, lines: list[_Line], depth: int) -> list[_Line]:
        """One read for all the lines. Returns those that may have more to give."""
        best = {}
        for line in lines:
            if (priority := self._best_priority(line)) is not None:
                best[line.limit.lane_of(line.queue, priority)] = line, priority
        heads = defaultdict(list)
        for head in self._change.remember(self._change.store.heads(list(best), depth)):
            heads[head.lane].append(head)
        left = []
        for lane, (line, priority) in best.items():
            self._unblock_heads(line, lane, heads[lane])
            if line.wanted and len(heads[lane]) < depth and lane not in self._not_due:  # the lane is empty
                if lane in self._just_blocked:
                    continue
                line.limit.blocked.remove((line.queue, priority))
            left.append(line)
        return left

    def _best_priority(self, line: _Line) -> int | None:
        priorities = [
            priority
            for queue, priority in line.limit.blocked
            if queue == line.queue and line.limit.lane_of(queue, priority) not in self._not_due
        ]
        return min(priorities, default=None)

    def _unblock_heads(self, line: _Line, lane: str, heads: list[Record]) -> None:
        change, limit = self._change, line.limit
        for head in sorted(heads, key=lambda one: (one.at, one.key)):
            record = change.get(head.key)
            if line.wanted and record and record.lane == lane and (data := read_or_fail(change, record)):
                data.slot = limit.slot
                at = due_time(record, data, change.now)
                move(change, "unblock", record, data, at)
                if at > change.now:
                    # This job is not due yet. It will be first of its lane then; for now, try the next lane.
                    self._not_due.add(lane)
                    return
                line.wanted -= 1
                if limit.allowed:
                    limit.unblocked += 1


class Limits:
    """The limits that one transaction touches. Each is read once, and written by `save`."""

    def __init__(self, change: Change) -> None:
        self._change = change
        self._open: dict[tuple[str, str], Limit] = {}
        self._vacancies: Counter[tuple[str, str]] = Counter()  # how many jobs to unblock
        self._unblocker = Unblocker(change)

    def load(self, places: set[tuple[str, str]]) -> None:
        self._change.load(limit_key(*place) for place in places)

    def get(self, hook: str, slot: str) -> Limit:
        if (limit := self._open.get((hook, slot))) is None:
            record = self._change.get(limit_key(hook, slot))
            limit = self._open[hook, slot] = read_limit(record.body) if record else Limit(hook, slot)
        return limit

    def room(self, hook: str, policy: Policy) -> int:
        """How many more jobs the limits of the whole task let start now."""
        return self._under(policy, hook, "").room

    def full_slot(self, hook: str, policy: Policy, slots: Slots) -> str:
        """The slot that keeps a job from starting, or nothing."""
        full = [slot for slot in slots if slot and not self._under(policy, hook, slot).room]
        return full[0] if full else ""

    def block(self, record: Record, data: JobData, slot: str) -> None:
        limit = self.get(data.hook, slot)
        if data.slot == slot:
            # It was first in line, and another job took the slot. That one unblocks the next as it ends.
            self._take_turn(limit, data)
        elif data.slot and slot.startswith(RATE_SLOT):
            # It is first in line for its concurrency key. If we blocked it on the rate, the next job
            # would be unblocked and blocked in turn, and so on. So it only waits for the rate.
            move(self._change, "requeue", record, data, limit.opens)
            return
        move(self._change, "block", record, data, record.at, slot=slot)
        self._unblocker.note_blocked(limit.lane_of(data.queue, data.priority))
        limit.add_lane(data.queue, data.priority)

    def enter(self, key: str, data: JobData, policy: Policy, slots: Slots, starts_at: int) -> None:
        """Let a job in. Call this once `room` and `full_slot` have allowed it."""
        if data.slot and data.slot in slots:
            self._take_turn(self.get(data.hook, data.slot), data)
        elif data.slot:
            leave_line(self._change, data)  # its task's key has changed
        if policy.concurrency:
            self._under(policy, data.hook, slots.concurrency).holders.append(key)
            data.holds = (slots.concurrency,)
        if policy.rate:
            self._under(policy, data.hook, slots.rate).count_start(starts_at)

    def reopen(self, hook: str, policy: Policy, slot: str) -> None:
        """Unblock as many jobs as a key's rate now has room for."""
        limit = self._under(policy, hook, slot)
        limit.unblocked, self._vacancies[hook, slot] = 0, _CHUNK

    def _take_turn(self, limit: Limit, data: JobData) -> None:
        data.slot, limit.unblocked = "", max(limit.unblocked - 1, 0)
        # A bulk enqueue blocks jobs without writing their limit, so the first of their key adds their lane.
        if limit.add_lane(data.queue, data.priority):
            self._vacancies[limit.hook, limit.slot] = limit.concurrency

    def _under(self, policy: Policy, hook: str, slot: str) -> Limit:
        """The limit as this policy has it, since a deploy may have changed that."""
        if (limit := self._open.get((hook, slot))) is not None:
            return limit
        limit = self.get(hook, slot)
        if limit.policy != policy_tag(policy):
            limit.adopt(policy)
            if limit.blocked:
                self._vacancies[hook, slot] = limit.concurrency
        if limit.starts:
            limit.forget_old_starts(self._change.now)
        return limit

    def save(self) -> None:
        """Apply the slots that jobs have left, unblock as many others, and write the limits."""
        change = self._change
        freed, change.freed_slots = change.freed_slots, []
        self.load({(one.hook, one.slot) for one in freed})
        for hook, slot, holder, queue, priority in freed:
            limit = self.get(hook, slot)
            if holder in limit.holders:
                limit.holders.remove(holder)
            if not holder:
                limit.unblocked = max(limit.unblocked - 1, 0)
                limit.add_lane(queue, priority)
            if limit.blocked:
                self._vacancies[hook, slot] += 1
        self._unblocker.unblock([(self._open[place], count) for place, count in self._vacancies.items()])
        for limit in self._open.values():
            self._write(limit)

    def _reopens_at(self, limit: Limit) -> int:
        if not limit.allowed:
            return FOREVER
        # The unblocked jobs set the real time as they start. This one is in case they never do.
        if limit.unblocked:
            return self._change.now + limit.span
        return limit.opens

    def _write(self, limit: Limit) -> None:
        change, key = self._change, limit_key(limit.hook, limit.slot)
        opens = limit.opens
        if limit.slot and not limit.policy:
            # No job of this key has started, so its limit is not known. The first to start will write it.
            return
        if limit.blocked:
            lane = lanes.name(lanes.KEY_LIMITS, limit.hook, limit.policy)
            change.put(key, lane, self._reopens_at(limit), to_body(limit))
        elif opens and not limit.slot:
            change.put(key, lanes.name(lanes.CLOSED_LIMITS, limit.hook, limit.policy), opens, to_body(limit))
        elif limit.holders:
            change.put(key, lanes.KEPT, 0, to_body(limit))
        elif limit.starts:
            change.put(key, lanes.EXPIRING, limit.starts[-1][0], to_body(limit))
        else:
            change.delete(key)


def reopen_some(change: Change, lane: str, policy: Policy) -> None:
    """Unblock the jobs of a chunk of the keys whose rates have room again."""
    limits = Limits(change)
    for record in change.pick_first([lane], 100, change.now):
        limit = read_limit(record.body)
        limits.reopen(limit.hook, policy, limit.slot)
    limits.save()


def unblock_some(change: Change, lane: str) -> bool:
    """Unblock a chunk of the jobs that other limits than ours have blocked. False if there are no more."""
    records = change.pick_first([lane], 50)
    limits = Limits(change)
    found = [limits.get(one.hook, one.slot) for one in map(read_limit, (record.body for record in records))]
    jobs = change.scan([limit.lane_of(*place) for limit in found for place in limit.blocked], _CHUNK)
    for record in jobs:
        if data := read_or_fail(change, record):
            move(change, "unblock", record, data, due_time(record, data, change.now))
    if len(jobs) < _CHUNK:
        for limit in found:
            limit.blocked = []
    limits.save()
    return bool(records)


class Applicant(NamedTuple):
    record: Record
    policy: Policy
    slots: Slots


def slots_of(policy: Policy, args: str, spread: bool) -> Slots:
    """Raises `Fail` if a job's args give no key."""
    concurrency = (
        _slot("concurrency_key", policy.concurrency_key, args, spread) if policy.concurrency_key else ""
    )
    rate = RATE_SLOT + _slot("rate_key", policy.rate_key, args, spread) if policy.rate_key else ""
    return Slots(concurrency, rate)


def _slot(option: str, key: str | Callable[..., object], text: str, spread: bool) -> str:
    args = decode(text)
    try:
        if isinstance(key, str):
            return digest(ascii(args[key]))
        return digest(ascii(call_to_end(key, *args) if spread else call_to_end(key, args)))
    except Exception as error:
        # The error's own message may quote the args.
        what = repr(key) if isinstance(key, str) else "function"
        raise Fail(f"Its {option} {what} raised {type(error).__name__} on its args") from None


def mark_start(data: JobData, now: int) -> None:
    """Note that the attempt has started, which a rescuer must know if the runner dies during it."""
    data.started = now
    data.at_most_once = allowed_attempts(data) == 1
    data.started_as_suspect = data.suspect


def admit(
    change: Change, applicants: list[Applicant], room: int, free: int, lead: int
) -> dict[str, tuple[Record, JobData]]:
    """Let in up to `room` jobs, and return them by key. The others are blocked or handed back.

    The first `free` start at once. The rest start within `lead`, and a rate counts them at that time.
    """
    limits = Limits(change)
    change.load(one.record.key for one in applicants)
    jobs = []
    for claimed, policy, slots in applicants:
        record = change.get(claimed.key)
        if record and record.lane == claimed.lane:
            jobs.append((record, read_job(record.body), policy, slots))
    places = {(data.hook, slot) for _, data, _, slots in jobs for slot in slots if slot}
    limits.load(places | {(data.hook, "") for _, data, policy, _ in jobs if limits_task(policy)})
    admitted: dict[str, tuple[Record, JobData]] = {}
    for record, data, policy, slots in jobs:
        if slot := limits.full_slot(data.hook, policy, slots):
            limits.block(record, data, slot)
        elif (
            data.cancel
            or len(admitted) >= room
            or (limits_task(policy) and not limits.room(data.hook, policy))
        ):
            move(change, "requeue", record, data, due_time(record, data, change.now))
        else:
            at_once = len(admitted) < free
            limits.enter(record.key, data, policy, slots, change.now if at_once else change.now + lead)
            if at_once:
                mark_start(data, change.now)
            admitted[record.key] = amend(change, record, data), data
    limits.save()
    return admitted
