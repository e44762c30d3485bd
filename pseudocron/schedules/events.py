"""WP-Cron's events: schedules that are made at run time, and found by their hook and args."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from pseudocron.args.values import decode, fingerprint
from pseudocron.jobs.changes import change_for_app
from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.job import job_id
from pseudocron.model.record import FOREVER, SECOND, Record, digest
from pseudocron.recurrence import from_interval
from pseudocron.schedules import schedule
from pseudocron.schedules.schedule import INDEX, Schedule, ScheduleData
from pseudocron.site.site import Site

Result = TypeVar("Result")

DUPLICATE_WINDOW = 600 * SECOND
_LOCK_KEPT = 60 * SECOND  # longer than any writer takes between its read of the lock and its write
_CHUNK = 500
_LOOKS = 5


class Event(NamedTuple):
    """A scheduled event, as `get_scheduled_event` gives it."""

    hook: str
    """The hook that it fires."""
    timestamp: float
    """When it is next due, in Unix seconds."""
    schedule: str | None
    """The name of its recurrence. None for a single event."""
    args: list[Any]
    """The hook's positional args, in their stored form."""
    interval: float | None
    """The seconds between its runs. None for a single event."""
    last_job_id: str | None = None
    """The id of its latest run, for `get_job`. None if it has not run."""


def seconds(at: int) -> float:
    return at / SECOND if at % SECOND else at // SECOND


def view(event: Schedule) -> Event:
    data = event.data
    interval, last = seconds(data.interval) or None, job_id(data.previous) or None
    return Event(data.hook, seconds(event.at), data.recurrence or None, decode(event.payload), interval, last)


def following(at: int, interval: int, now: int) -> int:
    """A late event keeps its phase, and skips the ticks that it missed."""
    return now + interval - max(now - at, 0) % interval


class Events:
    """The events of one hook and args, inside a transaction."""

    def __init__(self, change: Change, hook: str, payload: str) -> None:
        self.change, self._hook, self._payload = change, hook, payload
        self._digest = digest(hook, fingerprint(decode(payload)))
        self._index = lanes.EVENT_INDEX + self._digest
        self._lock = f"event-lock:{self._digest}"

    def prepare_to_add(self, at: int, recurrence: str = "") -> None:
        """Call this before checking for duplicates. `add` then fails to commit if another got in first."""
        key = self._key(at, recurrence)
        self.change.load([self._lock, key, INDEX + key])

    def between(self, low: int = 0, high: int = FOREVER, limit: int = 2**31) -> list[Schedule]:
        """The first events from `low` to `high`, both included, as they are stored."""
        store, after = self.change.store, (low - 1, "~") if low else None  # "~" sorts after every key
        for _ in range(_LOOKS):
            entries = store.scan([self._index], limit, after=after, payloads=False)
            times = {entry.key.removeprefix(INDEX): entry.at for entry in entries if entry.at <= high}
            found = store.get(list(times), payloads=False)
            if times == {key: record.at for key, record in found.items()}:
                break  # or else one of them ticked between the two reads
        return [
            self._event(record) for record in self.change.remember([found[k] for k in times if k in found])
        ]

    def at(self, at: int) -> list[Schedule]:
        """There is more than one only where a recurring event has moved onto another."""
        return self.between(at, at, 100)

    def recurring(self, recurrence: str) -> Schedule | None:
        record = self.change.get(self._key(0, recurrence))
        return self._event(record) if record else None

    def has_near(self, at: int) -> bool:
        now = self.change.now
        low = 0 if at < now + DUPLICATE_WINDOW else at - DUPLICATE_WINDOW
        return bool(self.between(low, max(at, now) + DUPLICATE_WINDOW, 1))

    def has(self, at: int, recurrence: str) -> bool:
        return self.change.get(self._key(at, recurrence)) is not None

    def add(
        self,
        at: int,
        recurrence: str = "",
        interval: int = 0,
        previous: str = "",
        *,
        replaces: Sequence[Schedule] = (),
    ) -> None:
        """The new event takes over the runs of the removed events that it `replaces`."""
        words = from_interval(interval).words if interval else "Once"
        data = ScheduleData(self._hook, "", words, at - interval, self.change.now, previous)
        data.index, data.recurrence, data.interval = self._index, recurrence, interval
        event = Schedule(self._key(at, recurrence), at, data, self._payload, None)
        if replaces:
            schedule.inherit(self.change, event, replaces)
        schedule.save(self.change, event)
        self.change.get(self._lock)
        self.change.put(self._lock, lanes.EXPIRING, self.change.now + _LOCK_KEPT, "null")

    def delete(self, events: list[Schedule]) -> int:
        return _delete(self.change, events)

    def _key(self, at: int, recurrence: str) -> str:
        return f"event:{self._digest}:every:{recurrence}" if recurrence else f"event:{self._digest}:at:{at}"

    def _event(self, record: Record) -> Schedule:
        event = Schedule.of(record)
        event.payload = self._payload
        return event


def _delete(change: Change, events: list[Schedule]) -> int:
    schedule.load(change, events)
    for event in events:
        schedule.delete(change, event)
    return len(events)


def with_events(site: Site, hook: str, payload: str, work: Callable[[Events], Result]) -> Result:
    return change_for_app(site, lambda change: work(Events(change, hook, payload)))


def read_events(site: Site, hook: str, payload: str, read: Callable[[Events], Result]) -> Result:
    return site.read_for_app(lambda store: read(Events(Change(store, site.now()), hook, payload)))


def delete_hook(site: Site, hook: str) -> int:
    """Delete every event of a hook, and return how many."""

    def delete_some(change: Change) -> int:
        return _delete(change, list(map(Schedule.of, change.scan([lanes.name(lanes.EVENTS, hook)], _CHUNK))))

    return sum(iter(lambda: change_for_app(site, delete_some), 0))


def take_due(
    change: Change, names: list[str], due: int, limit: int, into: str
) -> list[tuple[Record, Record]]:
    """Tick the first due events of these lanes. Returns each run, in the lane `into`, with its event.

    Only a runner with room for the run ticks an event, so that it can be unscheduled until then.
    """
    records = change.pick_first(names, limit, due, payloads=True)
    events = list(map(Schedule.of, records))
    schedule.load(change, events)
    taken = []
    for event, record in zip(events, records, strict=True):
        if schedule.is_replaced(change, event):
            schedule.delete(change, event)
        elif run := schedule.tick(change, event, into):
            taken.append((run, record))
    return taken


def put_back(change: Change, run: Record, record: Record) -> bool:
    """Undo the tick of a single event whose run never started. False if the run has to stay a job."""
    event = Schedule.of(record)
    if event.recurrence or change.get(record.key):
        return False
    change.delete(run.key)
    change.expiries[run.key] = 0
    schedule.save(change, event)
    return True
