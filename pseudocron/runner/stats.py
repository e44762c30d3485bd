"""Counts and times of attempts, added up in the store so that every process sees the same figures."""

import logging
import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import islice, zip_longest
from typing import NamedTuple, Self, TypeVar

import msgspec

from pseudocron.attempt.claim import Claim
from pseudocron.model import lanes
from pseudocron.model.checks import to_datetime
from pseudocron.model.errors import StoreError
from pseudocron.model.record import SECOND, Record, to_body
from pseudocron.site.site import Site
from pseudocron.stores.transaction import Transaction, each_record, transact

# Upper bounds in seconds. Stored counts go by position, so these must never change.
BOUNDS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600)
FAILURES = ("error", "expired", "lost")

_TOTALS = "stats"  # a lane with one record per hook; at = when an attempt of it last ended
_HOOK_KEY = "stats:hook:"
_AT_A_TIME = 200  # hooks to a write, so that no job's outcome waits long behind it
_DAY = 86_400
_FORGET = 90 * _DAY * SECOND
_KEPT = {60: 3 * 3600, 300: 2 * _DAY, 3600: 8 * _DAY}  # a period's width: how long it is kept


class Point(NamedTuple):
    at: datetime  # the start of its period
    done: int
    failed: int  # attempts, so a job that is retried counts each time
    mean_lateness: float  # seconds from due to started; 0 if nothing ran
    max_lateness: float


class Histogram(msgspec.Struct):
    counts: list[int] = []  # of values up to each of BOUNDS, and then of all
    total: float = 0.0

    def observe(self, ordered: Sequence[float], unit: int = 1) -> None:
        counts = [*(bisect_right(ordered, bound * unit) for bound in BOUNDS), len(ordered)]
        self.add(Histogram(counts, sum(ordered) / unit))

    def add(self, other: "Histogram") -> None:
        self.counts = [ours + theirs for ours, theirs in zip_longest(self.counts, other.counts, fillvalue=0)]
        self.total += other.total

    def mean(self) -> float | None:
        return self.total / self.counts[-1] if any(self.counts) else None

    def bound_of(self, share: float) -> float | None:
        """The lowest of `BOUNDS` that this share of the values do not exceed."""
        reached = zip(BOUNDS, self.counts, strict=False)
        return next((bound for bound, count in reached if count and count >= share * self.counts[-1]), None)


class Totals(msgspec.Struct):
    """Everything that one hook has done."""

    outcomes: dict[str, int] = {}
    duration: Histogram = msgspec.field(default_factory=Histogram)
    lateness: Histogram = msgspec.field(default_factory=Histogram)

    @property
    def succeeded(self) -> int:
        return self.outcomes.get("done", 0)

    @property
    def failure_rate(self) -> float | None:
        failed = sum(self.outcomes.get(one, 0) for one in FAILURES)
        return failed / (failed + self.succeeded) if failed or self.succeeded else None

    def add(self, other: "Totals") -> Self:
        for outcome, number in other.outcomes.items():
            self.outcomes[outcome] = self.outcomes.get(outcome, 0) + number
        self.duration.add(other.duration)
        self.lateness.add(other.lateness)
        return self


class Period(msgspec.Struct, array_like=True):
    """What all hooks did in one stretch of time."""

    done: int = 0
    failed: int = 0
    started: int = 0
    lateness: float = 0.0
    max_lateness: float = 0.0

    def add(self, other: "Period") -> Self:
        self.done += other.done
        self.failed += other.failed
        self.started += other.started
        self.lateness += other.lateness
        self.max_lateness = max(self.max_lateness, other.max_lateness)
        return self


Figures = TypeVar("Figures", Totals, Period)


def _read(record: Record | None, kind: type[Figures]) -> Figures:
    """A damaged record starts again from nothing, or it would block all counting."""
    try:
        return msgspec.json.decode(record.body, type=kind) if record else kind()
    except msgspec.DecodeError:
        return kind()


def _period_key(width: int, start: int) -> str:
    return f"stats:{width}:{start}"


class Tally:
    """What this process has yet to add to the store."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        # Raw outcomes, durations and lateness by minute and hook. Sorting them into buckets is far
        # cheaper once a second than once a job.
        self._raw: dict[tuple[int, str], tuple[list[str], list[float], list[int]]] = {}
        self._totals: defaultdict[str, Totals] = defaultdict(Totals)
        self._periods: defaultdict[tuple[int, int], Period] = defaultdict(Period)
        self._ended: dict[str, int] = {}

    def note(self, claims: list[Claim]) -> None:
        if not claims or not (last := claims[-1].outcome):
            return
        minute, hook = last.ended // (60 * SECOND) * 60, None
        with self._lock:
            for claim in claims:
                data, outcome = claim.data, claim.outcome
                assert outcome
                if data.hook != hook:
                    hook = data.hook
                    outcomes, durations, lateness = self._raw.setdefault((minute, hook), ([], [], []))
                    self._ended[hook] = last.ended
                outcomes.append(outcome.kind)
                if started := outcome.started:
                    durations.append(outcome.duration)
                    due = claim.record.at  # a job added with a time in the past is not late for that
                    lateness.append(started - (due if due > data.created else data.created))

    def note_ended(self, hook: str, outcome: str, now: int) -> None:
        with self._lock:
            self._raw.setdefault((now // (60 * SECOND) * 60, hook), ([], [], []))[0].append(outcome)
            self._ended[hook] = now

    def flush(self, *, everything: bool = True) -> None:
        """Add to the store's figures. If it refuses, the counts are kept for the next time."""
        with self._flushing:
            self._fold(everything)
            if not self._totals:
                return
            try:
                transact(self._site.store, self._write)
            except StoreError as error:
                self._site.log.seldom("stats", logging.WARNING, "Cannot save job statistics yet: %s", error)
            else:
                self._totals.clear()
                self._periods.clear()

    def _fold(self, everything: bool) -> None:
        with self._lock:
            # The share grows with the backlog, which bounds it.
            share = None if everything else max(_AT_A_TIME, len(self._raw) // 10)
            raw = {key: self._raw.pop(key) for key in list(islice(self._raw, share))}
        for (minute, hook), (outcomes, durations, lateness) in raw.items():
            counts = Counter(outcomes)
            lateness.sort()
            early = bisect_right(lateness, 0)  # clocks differ a little
            lateness[:early] = [0] * early
            new = Totals(counts)
            new.duration.observe(sorted(durations))
            new.lateness.observe(lateness, SECOND)
            self._totals[hook].add(new)
            failed = sum(counts[outcome] for outcome in FAILURES)
            worst = lateness[-1] / SECOND if lateness else 0.0
            period = Period(counts["done"], failed, len(lateness), new.lateness.total, worst)
            for width in _KEPT:
                self._periods[width, minute - minute % width].add(period)

    def _write(self, transaction: Transaction) -> None:
        keys = [_HOOK_KEY + hook for hook in self._totals]
        transaction.load([*keys, *(_period_key(*period) for period in self._periods)])
        if not all(map(transaction.get, keys)):
            # The lane grows only here, so this is the time to drop hooks that are long gone.
            for record in transaction.scan([_TOTALS], len(keys) + 1):
                if record.at < self._site.now() - _FORGET and record.key not in keys:
                    transaction.delete(record.key)
        for key, (hook, new) in zip(keys, self._totals.items(), strict=True):
            old = transaction.get(key)
            body = to_body(_read(old, Totals).add(new))
            transaction.put(key, _TOTALS, max(self._ended[hook], old.at if old else 0), body)
        for (width, start), period in self._periods.items():
            key = _period_key(width, start)
            body = to_body(_read(transaction.get(key), Period).add(period))
            transaction.put(key, lanes.EXPIRING, (start + width + _KEPT[width]) * SECOND, body)


def totals(site: Site) -> dict[str, Totals]:
    records = each_record(site.store, [_TOTALS], page=20_000)
    return {record.key.removeprefix(_HOOK_KEY): _read(record, Totals) for record in records}


def totals_of(site: Site, hooks: Collection[str]) -> dict[str, Totals]:
    found = site.store.get([_HOOK_KEY + hook for hook in hooks])
    return {hook: _read(found.get(_HOOK_KEY + hook), Totals) for hook in hooks}


def last_ended(site: Site, hooks: Collection[str]) -> dict[str, int]:
    """When an attempt last ended, in any process, for each of these hooks that has had one."""
    found = site.store.get([_HOOK_KEY + hook for hook in hooks])
    return {key.removeprefix(_HOOK_KEY): record.at for key, record in found.items()}


def last_activity(site: Site) -> int:
    """When an attempt of any hook last ended, or 0."""
    return next((record.at for record in site.store.scan([_TOTALS], 1, newest=True)), 0)


def series(site: Site, span_seconds: float, points: int) -> list[Point]:
    """`points` equal periods, oldest first, the last of which holds the present.

    A period is rounded to whole minutes; to five minutes in a span over 3 hours, and to hours beyond 2 days.
    """
    wanted = span_seconds / points
    usable = [width for width, kept in _KEPT.items() if kept >= span_seconds] or [max(_KEPT)]
    width = max((width for width in usable if wanted % width == 0), default=usable[0])
    step = max(1, round(wanted / width)) * width
    first = (site.now() // SECOND // step - points + 1) * step
    starts = {_period_key(width, start): start for start in range(first, first + points * step, width)}
    periods = [Period() for _ in range(points)]
    for key, record in site.store.get(list(starts)).items():
        periods[(starts[key] - first) // step].add(_read(record, Period))
    return [
        Point(
            to_datetime((first + index * step) * SECOND),
            one.done,
            one.failed,
            one.lateness / (one.started or 1),
            one.max_lateness,
        )
        for index, one in enumerate(periods)
    ]
