"""Writes starts, steps and outcomes, in groups.

It has no thread of its own. A job that needs a start or a step written writes everything that is pending,
for all threads, and the dispatcher does the same for outcomes that nobody has taken along.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from time import monotonic
from typing import TypeVar

from msgspec.structs import replace

from pseudocron.attempt.claim import Claim, Edit, RunningAttempt
from pseudocron.jobs import attachments
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.outcomes import Outcome, finish, hand_back
from pseudocron.jobs.transitions import Change, ExtraWrite, FreedSlot, amend
from pseudocron.model import lanes
from pseudocron.model.errors import LeaseLost, StoreError
from pseudocron.model.job import JobData, read_job
from pseudocron.model.record import SECOND, Record
from pseudocron.schedules import events
from pseudocron.site.site import Site

Result = TypeVar("Result")

_SLOW = SECOND // 20  # a job that has run this long has its start written down
_LONGEST_GATHERING = 0.002  # seconds
_SHARED_READ = 40  # jobs
_LOG_EVERY = 1.0  # seconds between writes of a running job's log
KEY_OF_CLAIM = attrgetter("record.key")
_KEY_OF_REQUEST = attrgetter("claim.record.key")
LOCKED = "An open transaction has locked a record that a job needs"


class _Checkpoint:
    """A write to a running job, for which its thread waits."""

    __slots__ = ("claim", "edit", "error", "taken", "written")

    def __init__(self, claim: Claim, edit: Edit | None) -> None:
        self.claim = claim
        self.edit = edit
        self.error: Exception | None = None
        self.taken = False
        self.written = threading.Lock()  # released once it is written or has failed
        self.written.acquire()


_Saved = dict[_Checkpoint, tuple[Record | None, JobData | None]]


class Completer:
    def __init__(self, site: Site, lane: str) -> None:
        self._site = site
        self._lane = lane
        self._lock = threading.RLock()  # for every write to a job that this runner holds
        self._finished: deque[Claim] = deque()
        self._checkpoints: deque[_Checkpoint] = deque()
        self._written: deque[Claim] = deque()
        self._stuck = 0  # how many of the finished jobs the latest write had to leave
        self._group_size = 1  # how many threads have lately needed a write at the same time
        self._gathering = 0.0  # seconds for which a thread waits for those others
        self.held: set[Claim] = set()  # claimed, until the outcome is written
        self.write_time = 0.0  # of the latest write
        self._logs_saved: dict[Claim, tuple[int, float]] = {}  # how many lines there had been, and when
        # Its outcome is to be written or, if it has none, it is to be handed back.
        self.add: Callable[[Claim], None] = self._finished.append

    @property
    def pending(self) -> bool:
        return bool(self._finished or self._written)

    @property
    def only_waits_for_locks(self) -> bool:
        return 0 < self._stuck == len(self.held)

    def hold(self, claims: Iterable[Claim]) -> None:
        self.held.update(claims)

    def let_go(self, claims: Iterable[Claim]) -> None:
        """For jobs that the caller has itself moved out of our lane."""
        self.held.difference_update(claims)

    def running(self) -> list[RunningAttempt]:
        return [attempt for claim in list(self.held) if (attempt := claim.attempt)]

    def exclusively(self, work: Callable[[Change], Result], known: Iterable[Record] = ()) -> Result:
        with self._lock:
            return change_jobs(self._site, work, known)

    def with_outcomes(self, work: Callable[[Change], Result]) -> Result:
        """Like `exclusively`, and the pending outcomes share the write."""
        with self._lock:
            return self._write(_take(self._finished), [], work)

    def checkpoint(self, claim: Claim, edit: Edit) -> None:
        """Write to a running job, and return once that is durable or `claim.stop` says why not."""
        request = _Checkpoint(claim, edit)
        self._checkpoints.append(request)
        # The last thread to come writes for all. If one stays away, the next group is smaller.
        if len(self._checkpoints) >= self._group_size or not request.written.acquire(True, self._gathering):
            with self._lock:
                if not request.taken:
                    self._write_group()
        if request.error:
            raise request.error

    def flush(self) -> list[Claim]:
        """Write the pending outcomes. Returns every claim that was written since the last call."""
        if self._finished:
            with self._lock:
                self._write(_take(self._finished), [], _nothing)
        return _take(self._written)

    def _write_group(self) -> None:
        requests = _take(self._checkpoints)
        for request in requests:
            request.taken = True
        try:
            self._write(_take(self._finished), list(requests), _nothing)
        except Exception as error:
            for request in requests:
                request.error = error
        except BaseException:
            for request in requests:
                request.error = StoreError("The write was interrupted")
            raise
        finally:
            self._group_size = len(requests) + len(self._checkpoints)
            # The threads come one after the other, since each needs the GIL for its work in between.
            self._gathering = min(self.write_time * self._group_size, _LONGEST_GATHERING)
            for request in requests:
                request.written.release()

    def _write(
        self, finished: list[Claim], requests: list[_Checkpoint], work: Callable[[Change], Result]
    ) -> Result:
        """Outcomes that wait for a lock stay pending, and such checkpoints fail."""
        try:
            before = len(finished) + len(requests)
            result = self._write_some(finished, requests, work)
            while 0 < len(finished) + len(requests) < before:
                before = len(finished) + len(requests)
                self._write_some(finished, requests, _nothing)
        finally:
            self._finished.extendleft(reversed(finished))
        self._stuck = len(finished)
        for request in requests:
            request.error = StoreError(LOCKED)
        return result

    def _write_some(
        self, finished: list[Claim], requests: list[_Checkpoint], work: Callable[[Change], Result]
    ) -> Result:
        """Removes from the two lists what it has written."""
        began = monotonic()
        known = [one.record for one in finished] + [request.claim.record for request in requests]
        known += [record for extra in _extras(finished) for record in extra.expected]

        def write(change: Change) -> tuple[Sequence[Claim], _Saved, Result]:
            ended, asked = change.pick(finished, KEY_OF_CLAIM), change.pick(requests, _KEY_OF_REQUEST)
            return ended, _apply(ended, asked, known, change), work(change)

        ended, saved, result = change_jobs(self._site, write, known)
        now = monotonic()
        self.write_time = now - began
        for request, (record, data) in saved.items():
            request.claim.update(record, now, data)
        self._written.extend(ended)
        self.held.difference_update(ended)
        _remove(finished, ended)
        _remove(requests, saved)
        return result

    def sync(self) -> None:
        """Learn of cancellations, and write down the start, progress and log of slow jobs."""
        site, now = self._site, self._site.now()
        slow = [
            one for one in self.running() if one.progress or not 0 <= now - one.started < _SLOW or site.clock
        ]
        if not slow:
            self._logs_saved.clear()
            return
        with self._lock:
            slow = [one for one in slow if one.claim.attempt]
            self._read([one.claim for one in slow], [])
            saved = {one.claim: self._logs_saved.get(one.claim, (0, 0.0)) for one in slow}
            unsaved = [one for one in slow if _has_news(one, *saved[one.claim])]
            saved.update((one.claim, (one.log.count, monotonic())) for one in unsaved if one.log)
            self._write([], [_Checkpoint(one.claim, None) for one in unsaved], _nothing)
            self._logs_saved = saved

    def refresh(self, claim: Claim) -> None:
        """Read a job's record. Those that wait for a thread will soon ask too, and share the read."""
        waiting = [one for one in list(self.held) if not one.attempt and not one.outcome]
        self._read([claim], waiting if len(waiting) <= _SHARED_READ else [])

    def _read(self, claims: list[Claim], others: list[Claim]) -> None:
        asked = monotonic()
        found = self._site.store.get([one.record.key for one in claims + others], payloads=False)
        for other in others:
            if (record := found.get(other.record.key)) and record.rev == other.record.rev:
                other.read_at = asked
        for claim in claims:
            claim.update(found.get(claim.record.key), asked)

    def hand_back_strays(self) -> bool:
        """Hand back each job in our lane that we do not hold, as after a claim whose reply was lost."""

        def work(change: Change) -> bool:
            known = {claim.record.key for claim in list(self.held)}
            strays = [record for record in change.scan([self._lane], 100_000) if record.key not in known]
            for record in change.pick(strays):
                hand_back(change, record)
            return bool(strays)

        return self.exclusively(work)

    def stop_all(self) -> None:
        for claim in list(self.held):
            claim.stop = LeaseLost("This runner no longer holds the job")

    def finish_all(self, outcomes: dict[Claim, Outcome]) -> dict[Claim, Record]:
        """Write outcomes for jobs that are still running, and return those jobs."""

        jobs: dict[Claim, Record] = {}

        def work(change: Change) -> dict[Claim, Record]:
            change.load(claim.record.key for claim in outcomes)
            owned = {claim: record for claim in outcomes if (record := _owned(change, claim))}
            picked = change.pick(list(owned), KEY_OF_CLAIM)
            return {claim: finish(change, owned[claim], outcomes[claim]) for claim in picked}

        while len(jobs) < len(outcomes) and (more := self.exclusively(work)):
            jobs |= more
        return jobs


def _has_news(attempt: RunningAttempt, saved_lines: int, saved_at: float) -> bool:
    data = attempt.claim.data
    if attempt.log and attempt.log.count > saved_lines and monotonic() > saved_at + _LOG_EVERY:
        return True
    return not data.started or attempt.progress not in (None, data.progress)


def _owned(change: Change, claim: Claim) -> Record | None:
    """The job's record, only while this claim on it lasts. Every write to a held job checks this first."""
    record = change.get(claim.record.key)
    return record if record is claim.record or (record and claim.covers(record)) else None


def _extras(finished: Sequence[Claim]) -> list[ExtraWrite]:
    return [one.outcome.extra for one in finished if one.outcome and one.outcome.extra]


def _nothing(_: Change) -> None:
    pass


def _take(queue: deque[Result]) -> list[Result]:
    """Other threads may be appending."""
    return [queue.popleft() for _ in range(len(queue))]


def _remove(items: list[Result], done: Collection[Result]) -> None:
    gone = set(done) if len(done) < len(items) else None
    items[:] = [] if gone is None else [item for item in items if item not in gone]


def _apply(
    finished: Sequence[Claim], requests: Sequence[_Checkpoint], known: list[Record], change: Change
) -> _Saved:
    if change.repeat:
        change.load(record.key for record in known)
    change.load(key for extra in _extras(finished) for key in extra.keys)
    for claim in finished:
        record = _owned(change, claim)
        if record is None:
            # If it is as we left it, an earlier try got through and its reply was lost.
            if not _alike(claim.stored, change.get(claim.record.key)):
                claim.stored = None
                _free_slots(change, claim)
        elif claim.outcome:
            known_data = claim.data if record is claim.record else None
            claim.stored = finish(change, record, claim.outcome, known_data)
        elif not _put_event_back(change, claim, record):
            hand_back(change, record)
    return {request: _save(change, request) for request in requests}


def _free_slots(change: Change, claim: Claim) -> None:
    """For a job that was taken from us. A process on format 1 does that without freeing its slots."""
    key, current = claim.record.key, change.get(claim.record.key)
    if current is None or lanes.state_of(current.lane) != "running":
        change.freed_slots += [FreedSlot(claim.data.hook, slot, key, "", 0) for slot in claim.data.holds]


def _put_event_back(change: Change, claim: Claim, record: Record) -> bool:
    untouched = record.body == claim.record.body and not claim.data.holds
    return claim.event is not None and untouched and events.put_back(change, record, claim.event)


def _save(change: Change, request: _Checkpoint) -> tuple[Record | None, JobData | None]:
    claim = request.claim
    record = _owned(change, claim)
    if record is None:
        return None, None
    data = replace(claim.data) if record is claim.record else read_job(record.body)
    if attempt := claim.attempt:
        data.started, data.progress = attempt.started, attempt.progress or data.progress
        if attempt.has_hard_limit:
            data.deadline = attempt.started + attempt.time_limit
        if attempt.log and not request.edit:
            attachments.save_log(change, record.key, data, attempt.log.lines())
    if request.edit:
        request.edit(change, data)
    return amend(change, record, data), data


def _alike(one: Record | None, other: Record | None) -> bool:
    return bool(one and other and (one.lane, one.at, one.body) == (other.lane, other.at, other.body))
