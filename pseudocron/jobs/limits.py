"""The write that lets claimed jobs in under their limits: all of a job's limits, or none.

A limit without a key closes its tasks' lanes while it is full, so a claim never reads them. A limit on one
key cannot, so that key's jobs are blocked in a lane of their own. Each job that leaves a concurrency slot
then unblocks one other, and a rate unblocks as many as its window has room for.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pseudocron.jobs.outcomes import allowed_attempts, read_or_fail
from pseudocron.jobs.snapshot import pause_lanes
from pseudocron.jobs.transitions import Change, amend, due_time, leave_line, move
from pseudocron.jobs.usage import GRACE, Line, Need, Reservation, Usage, read_usage, usage_key
from pseudocron.model import lanes
from pseudocron.model.job import JobData, read_job
from pseudocron.model.limit import SHARED
from pseudocron.model.record import FOREVER, SECOND, Record, to_body

_DEEPEST = 50_000
_CHUNK = 500
ASKS_AGAIN = 60 * SECOND  # at the latest, where a deploy or a pause may have made room unnoticed
_RESERVATION_KEPT = 60 * SECOND  # on a limit that nothing else uses


@dataclass
class _Vacancy:
    """Room for the jobs of one task in one queue. Each of those gets it, since one may be paused."""

    usage: Usage
    hook: str  # as a `Line` has it
    queue: str
    wanted: int


class Unblocker:
    def __init__(self, change: Change) -> None:
        self._change = change
        self._not_due: set[str] = set()  # lanes whose jobs were queued for later
        self._just_blocked: set[str] = set()  # lanes whose new jobs a read of the store cannot see

    def note_blocked(self, lane: str) -> None:
        self._just_blocked.add(lane)

    def unblock(self, counts: list[tuple[Usage, int]]) -> None:
        """Unblock this many jobs of each limit, or as many as it has room for."""
        for usage, _ in counts:
            self._unblock_reserved(usage)
        vacancies = [
            _Vacancy(usage, hook, queue, min(count, usage.room_for_other_jobs))
            for usage, count in counts
            for hook, queue in {(line.hook, line.queue) for line in usage.lines}
        ]
        depth = max([one.wanted for one in vacancies], default=0)
        while vacancies := [one for one in vacancies if one.wanted]:
            vacancies = self._unblock_best_lanes(vacancies, depth)
            # The read may have given only jobs that this transaction has moved already, so look deeper.
            depth = min(depth * 4, _DEEPEST)

    def _unblock_reserved(self, usage: Usage) -> None:
        """The job that room is kept for goes first once it fits, wherever it is in line."""
        change, kept = self._change, usage.reservation
        if kept is None or usage.room < kept.cost:
            return
        usage.start_grace(change.now)
        record = change.get(kept.job)
        if record and record.lane in map(usage.lane_of, usage.lines):
            self._unblock_heads(_Vacancy(usage, "", "", 1), record.lane, [record])

    def _unblock_best_lanes(self, vacancies: list[_Vacancy], depth: int) -> list[_Vacancy]:
        """One read for all the vacancies. Returns those whose lanes may have more to give."""
        best = {one.usage.lane_of(line): (one, line) for one in vacancies if (line := self._best_line(one))}
        heads = defaultdict(list)
        for head in self._change.remember(self._change.store.heads(list(best), depth)):
            heads[head.lane].append(head)
        left = []
        for lane, (vacancy, line) in best.items():
            self._unblock_heads(vacancy, lane, heads[lane])
            if vacancy.wanted and len(heads[lane]) < depth and lane not in self._not_due:  # it is empty
                if lane in self._just_blocked:
                    continue
                vacancy.usage.blocked.remove(line.stored)
            left.append(vacancy)
        return left

    def _best_line(self, vacancy: _Vacancy) -> Line | None:
        usage = vacancy.usage
        lines = [
            line
            for line in usage.lines
            if (line.hook, line.queue) == (vacancy.hook, vacancy.queue)
            and usage.lane_of(line) not in self._not_due
        ]
        return min(lines, key=lambda line: line.priority, default=None)

    def _unblock_heads(self, vacancy: _Vacancy, lane: str, heads: list[Record]) -> None:
        change, usage = self._change, vacancy.usage
        for head in sorted(heads, key=lambda one: (one.at, one.key)):
            record = change.get(head.key)
            if vacancy.wanted and record and record.lane == lane and (data := read_or_fail(change, record)):
                data.slot = usage.slot_for(data.hook)
                at = due_time(record, data, change.now)
                move(change, "unblock", record, data, at)
                if at > change.now:
                    # This job is not due yet. It will be first of its lane then; for now, try the next lane.
                    self._not_due.add(lane)
                    return
                vacancy.wanted -= 1
                if usage.is_timed:
                    usage.unblocked += 1


class Limits:
    """The limits that one transaction touches. Each is read once, and written by `save`."""

    def __init__(self, change: Change) -> None:
        self._change = change
        self._open: dict[str, Usage] = {}  # by record key, as is the next
        self._vacancies: Counter[str] = Counter()  # how many jobs to unblock
        self._unblocker = Unblocker(change)

    def load(self, needs: Iterable[Need]) -> None:
        self._change.load(
            {
                usage_key(owner, need.key)
                for need in needs
                for owner in (need.limit.owner, *need.limit.earlier_owners)
            }
        )

    def get(self, hook: str, slot: str) -> Usage:
        """As it is stored."""
        if (usage := self._open.get(key := usage_key(hook, slot))) is None:
            record = self._change.get(key)
            blank = Usage("" if slot.startswith("@") else hook, slot)
            usage = self._open[key] = read_usage(record.body) if record else blank
        return usage

    def of(self, need: Need) -> Usage:
        """As this process's code has the limit, since a deploy may have changed that."""
        if (usage := self._open.get(need.record_key)) is not None:
            return usage
        usage = self.get(need.limit.owner, need.key)
        for owner in need.limit.earlier_owners:
            # The task was renamed, and its latest starts still count.
            if record := self._change.get(usage_key(owner, need.key)):
                usage.add_starts_of(read_usage(record.body))
        if usage.tag != need.limit.tag:
            usage.adopt(need.limit)
            if usage.blocked:
                self._vacancies[need.record_key] = min(usage.concurrency, _DEEPEST)
        if usage.starts:
            usage.forget_old_starts(self._change.now)
        if usage.reservation and self._has_lapsed(usage.reservation):
            usage.reservation = None
        return usage

    def _has_lapsed(self, reservation: Reservation) -> bool:
        if 0 < reservation.until <= self._change.now:
            return True
        job = self._change.get(reservation.job)
        if job is None or lanes.state_of(job.lane) != "waiting":
            return job is None or lanes.state_of(job.lane) != "running"
        hook, queue, *_ = lanes.waiting(job.lane)
        return not self._paused.isdisjoint(pause_lanes(hook, queue))

    @cached_property
    def _paused(self) -> set[str]:
        return set(self._change.store.lanes(lanes.PAUSED))

    def note_costs(self, needs: list[Need]) -> None:
        """So that the next claim takes about as many jobs as will fit."""
        for need in sorted([one for one in needs if one.limit.cost], key=lambda one: one.cost):
            self.of(need).usual_cost = max(need.cost, 1)

    def turn_away(self, record: Record, data: JobData, full: list[Need]) -> Record:
        """Block a job that these limits have no room for, or hand it back."""
        change = self._change
        taken = [need for need in full if (kept := self.of(need).reservation) and kept.job != record.key]
        keyed = next((need for need in taken + full if need.key), None)
        if taken:
            # Two jobs that each had room kept in one limit would wait for each other's.
            self._end_reservations(record.key, data)
            for need in taken:
                self.of(need).start_grace(change.now)
        else:
            for need in [keyed] if keyed else full:
                self._reserve(record.key, data, need)
        if keyed is None:
            return move(change, "requeue", record, data, due_time(record, data, change.now))
        usage, slot = self.of(keyed), keyed.slot_for(data.hook)
        if data.slot == slot:
            # It was first in line, and another job took the slot. That one unblocks the next as it ends.
            self._take_turn(usage, data)
        elif data.slot and change.now < usage.opens < FOREVER:
            # It is first in line for another key. If we blocked it on this rate, the next job would be
            # unblocked and blocked in turn, and so on. So it only waits for the rate.
            return move(change, "requeue", record, data, min(usage.opens, change.now + ASKS_AGAIN))
        blocked = move(change, "block", record, data, record.at, slot=slot)
        self._unblocker.note_blocked(blocked.lane)
        usage.add_line(data.hook, data.queue, data.priority)
        return blocked

    def _reserve(self, job_key: str, data: JobData, need: Need) -> None:
        if need.limit.cost:
            self.of(need).reservation = Reservation(job_key, need.cost)
            data.reserves = tuple(sorted({*data.reserves, need.slot_for(data.hook)}))

    def _end_reservations(self, job_key: str, data: JobData) -> None:
        for slot in data.reserves:
            self.get(data.hook, slot).end_reservation(job_key)
        data.reserves = ()

    def enter(self, key: str, data: JobData, needs: list[Need], starts_at: int, *, exact: bool) -> None:
        """Let a job in. Call this once all of its needs fit. Unless `exact`, a rate adds its margin."""
        for need in needs:
            usage, slot = self.of(need), need.slot_for(data.hook)
            if slot and slot == data.slot:
                self._take_turn(usage, data)
            usage.enter(key, need.cost, starts_at if exact else starts_at + usage.margin)
            if usage.concurrency:
                data.holds += (slot,)
        self._end_reservations(key, data)  # also in a limit that a deploy has taken its task out of
        if data.slot:
            leave_line(self._change, data)  # its task's key has changed

    def reopen(self, usage: Usage) -> None:
        """Unblock as many jobs as a key now has room for."""
        usage.forget_old_starts(self._change.now)
        usage.unblocked, self._vacancies[usage.record_key] = 0, _CHUNK
        if usage.reservation and self._has_lapsed(usage.reservation):
            usage.reservation = None

    def _take_turn(self, usage: Usage, data: JobData) -> None:
        data.slot, usage.unblocked = "", max(usage.unblocked - 1, 0)
        # A bulk enqueue blocks jobs without writing their limit, so the first of their key adds their lane.
        if usage.add_line(data.hook, data.queue, data.priority):
            self._vacancies[usage.record_key] = min(usage.concurrency, _DEEPEST)

    def save(self) -> None:
        """Apply the slots that jobs have left, unblock as many others, and write the limits."""
        change = self._change
        freed, change.freed_slots = change.freed_slots, []
        change.load({usage_key(one.hook, one.slot) for one in freed})
        for hook, slot, holder, queue, priority in freed:
            usage = self.get(hook, slot)
            if holder:
                usage.leave(holder)
            else:
                usage.unblocked = max(usage.unblocked - 1, 0)
                usage.add_line(hook, queue, priority)
            if usage.blocked:
                self._vacancies[usage.record_key] += 1
        self._unblocker.unblock([(self._open[key], count) for key, count in self._vacancies.items()])
        for usage in self._open.values():
            self._write(usage)

    def _reopens_at(self, usage: Usage) -> int:
        if not usage.is_timed:
            return FOREVER
        if usage.reservation and usage.reservation.until > self._change.now:
            return usage.reservation.until
        # The unblocked jobs set the real time as they start. This one is in case they never do.
        if usage.unblocked:
            return self._change.now + (usage.span or GRACE)
        return max(self._opens(usage), usage.reservation.until if usage.reservation else 0)

    def _opens(self, usage: Usage) -> int:
        """If only a reservation keeps it closed, its job may be paused meanwhile."""
        if usage.reservation and usage.room:
            return min(usage.opens, self._change.now + ASKS_AGAIN)
        return usage.opens

    def _write(self, usage: Usage) -> None:
        change, key, opens = self._change, usage.record_key, self._opens(usage)
        if usage.key and not usage.tag:
            # No job of this key has started, so its limit is not known. The first to start will write it.
            return
        if usage.blocked:
            hooks = sorted({line.hook for line in usage.lines}) if usage.owner.startswith(SHARED) else []
            lane, at = lanes.name(lanes.KEY_LIMITS, usage.owner, usage.tag, *hooks), self._reopens_at(usage)
        elif opens and not usage.key:
            lane, at = lanes.name(lanes.CLOSED_LIMITS, usage.owner, usage.tag), opens
        elif usage.reservation and usage.reservation.until > change.now and not usage.key:
            lane, at = lanes.name(lanes.RESERVED_LIMITS, usage.owner, usage.tag), usage.reservation.until
        elif usage.holders:
            lane, at = lanes.KEPT, 0
        elif usage.starts or usage.reservation:
            last_start = usage.starts[-1][0] if usage.starts else 0
            lane, at = (
                lanes.EXPIRING,
                max(last_start, change.now + _RESERVATION_KEPT * bool(usage.reservation)),
            )
        else:
            change.delete(key)
            return
        change.put(key, lane, at, to_body(usage))


def _stored_in(limits: Limits, records: Iterable[Record]) -> list[Usage]:
    return [limits.get(one.owner, one.key) for one in (read_usage(record.body) for record in records)]


def reopen_some(change: Change, lane: str) -> None:
    """Unblock the jobs of a chunk of the keys that have room again."""
    limits = Limits(change)
    for usage in _stored_in(limits, change.pick_first([lane], 100, change.now)):
        limits.reopen(usage)
    limits.save()


def unblock_some(change: Change, lane: str) -> bool:
    """Unblock a chunk of the jobs that other limits than ours have blocked. False if there are no more."""
    limits = Limits(change)
    found = _stored_in(limits, change.pick_first([lane], 50))
    jobs = change.scan([usage.lane_of(line) for usage in found for line in usage.lines], _CHUNK)
    for record in jobs:
        if data := read_or_fail(change, record):
            move(change, "unblock", record, data, due_time(record, data, change.now))
    if len(jobs) < _CHUNK:
        for usage in found:
            usage.blocked = []
    limits.save()
    return bool(found)


class Applicant(NamedTuple):
    record: Record
    needs: list[Need]


class Admission(NamedTuple):
    admitted: dict[str, tuple[Record, JobData]]  # by key
    moved_on: int  # how many of the others are no longer due, and so in no other job's way


def mark_start(data: JobData, now: int) -> None:
    """Note that the attempt has started, which a rescuer must know if the runner dies during it."""
    data.started = now
    data.at_most_once = allowed_attempts(data) == 1
    data.started_as_suspect = data.suspect


def admit(change: Change, applicants: list[Applicant], room: int, free: int, lead: int) -> Admission:
    """Let in up to `room` jobs. The others are blocked or handed back.

    The first `free` start at once. The rest start within `lead`, and a rate counts them at that time.
    A `lead` of 0 is for a clock that stands still.
    """
    limits, all_needs = Limits(change), [need for one in applicants for need in one.needs]
    change.load(one.record.key for one in applicants)
    limits.load(all_needs)
    limits.note_costs(all_needs)
    admitted: dict[str, tuple[Record, JobData]] = {}
    turned_away = []
    for claimed, needs in applicants:
        record = change.get(claimed.key)
        if not record or record.lane != claimed.lane:
            continue
        data = read_job(record.body)
        if full := [need for need in needs if not limits.of(need).fits(record.key, need.cost)]:
            turned_away.append(limits.turn_away(record, data, full))
        elif data.cancel or len(admitted) >= room:
            turned_away.append(move(change, "requeue", record, data, due_time(record, data, change.now)))
        else:
            at_once = len(admitted) < free
            limits.enter(
                record.key, data, needs, change.now if at_once else change.now + lead, exact=not lead
            )
            if at_once:
                mark_start(data, change.now)
            admitted[record.key] = amend(change, record, data), data
    limits.save()
    return Admission(admitted, sum(not one.lane.startswith(lanes.READY) for one in turned_away))
