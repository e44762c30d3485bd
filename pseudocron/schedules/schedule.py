"""One schedule or event: its record, and how its runs follow each other."""

from collections.abc import Sequence
from dataclasses import dataclass

from pseudocron.jobs import enqueue
from pseudocron.jobs.outcomes import read_or_fail
from pseudocron.jobs.transitions import Change, amend, move
from pseudocron.model import lanes
from pseudocron.model.errors import WrongState
from pseudocron.model.job import NO_RETRY, TASK_PREFIX, JobData
from pseudocron.model.record import FOREVER, Body, Record, digest, reader, to_body
from pseudocron.recurrence import Recurrence, from_interval
from pseudocron.recurrence.parsing import from_text
from pseudocron.site.registry import registry

DECLARED = "schedule:"  # starts the key of a declared schedule; its name follows
FOR_TASK = "task-schedule:"  # starts the key of one that was made at run time for a task
INDEX = "index:"  # starts the key of an event's entry in the index; the event's key follows
# For each hook, and as many in review. A schedule that fails each second must not fill the store.
KEPT_FAILURES = 100

_REPLACED = "Replaced by the schedule's next run."


class ScheduleData(Body):
    """The body of a schedule's record, whose `at` is its next tick."""

    hook: str
    fingerprint: str  # of its recurrence, as are the words
    words: str
    anchor: int  # where an interval counts from
    since: int  # when it last ticked or was defined
    previous: str = ""  # key of the job of its last run
    requeued: tuple[str, ...] = ()  # keys of other runs that may be going, as after a retry by hand
    paused: bool = False
    # Only for an event.
    index: str = ""  # the lane that lists the events of its hook and args
    recurrence: str = ""  # a name such as "hourly"
    interval: int = 0
    # Only for a task's schedule.
    key: str = ""
    rule: str = ""  # its recurrence, as recurrence/parsing.py stores it
    args: str = ""  # not the payload, since they may change


read_schedule = reader(ScheduleData)


@dataclass(slots=True)
class Schedule:
    key: str
    at: int
    data: ScheduleData
    payload: str  # the args
    recurrence: Recurrence | None  # None for a single event, or where this process has no declaration

    @classmethod
    def of(cls, record: Record) -> "Schedule":
        data = read_schedule(record.body)
        if data.rule:
            return cls(record.key, record.at, data, data.args, from_text(data.rule))
        recurrence = from_interval(data.interval) if data.interval else None
        return cls(record.key, record.at, data, record.payload, recurrence)

    @property
    def declared(self) -> bool:
        return self.key.startswith(DECLARED)

    @property
    def name(self) -> str:
        if self.data.key:
            return name_for_task(self.data.hook, self.data.key)
        return self.key.removeprefix(DECLARED) if self.declared else self.data.hook

    @property
    def runs(self) -> list[str]:
        """The keys of its runs that may be waiting or running."""
        return [key for key in dict.fromkeys([self.data.previous, *self.data.requeued]) if key]

    @property
    def is_over(self) -> bool:
        """Whether its record is to be removed, since no tick follows."""
        return not self.declared and not (self.recurrence and self.at < FOREVER)

    def next_after(self, after: int) -> int:
        return (self.recurrence and self.recurrence.next_after(after, self.data.anchor)) or FOREVER


def name_for_task(hook: str, key: str) -> str:
    return f"{registry.own_hook(hook).removeprefix(TASK_PREFIX)}:{key}"


def keys_for_task(hook: str, key: str) -> list[str]:
    """Where a task's schedule may be stored: under the task's name, and then under each alias."""
    return [FOR_TASK + digest(one, key) for one in registry.hooks_of(hook)]


def find_for_task(change: Change, hook: str, key: str) -> list[Schedule]:
    """The latest first. There are several only if code that lacks the alias has stored one."""
    change.load(keys := keys_for_task(hook, key))
    found = [Schedule.of(record) for record in map(change.get, keys) if record]
    return sorted(found, key=lambda one: -one.data.anchor)


def is_replaced(change: Change, schedule: Schedule) -> bool:
    """Whether a later schedule has its key, under another name of its task."""
    data = schedule.data
    if not data.rule or len(registry.hooks_of(data.hook)) == 1:
        return False
    return any(latest.key != schedule.key for latest in find_for_task(change, data.hook, data.key)[:1])


def load(change: Change, schedules: list[Schedule]) -> None:
    """Read in one call what changing these schedules needs."""
    keys = [key for one in schedules for key in one.runs]
    keys += [key for one in schedules if one.data.rule for key in keys_for_task(one.data.hook, one.data.key)]
    change.load(keys + [INDEX + one.key for one in schedules if one.data.index])


def save(change: Change, schedule: Schedule) -> None:
    data = schedule.data
    if schedule.declared:
        change.put(schedule.key, lanes.DECLARED, schedule.at, to_body(data))
        return
    if data.rule:
        change.put(schedule.key, lanes.name(lanes.TASK_SCHEDULES, data.hook), schedule.at, to_body(data))
        return
    change.load([schedule.key, INDEX + schedule.key])
    change.put(
        schedule.key, lanes.name(lanes.EVENTS, data.hook), schedule.at, to_body(data), schedule.payload
    )
    change.put(INDEX + schedule.key, data.index, schedule.at, "null")


def remove(change: Change, schedule: Schedule) -> None:
    """Take out the schedule, and leave its runs as they are."""
    change.delete(schedule.key)
    if schedule.data.index:
        change.delete(INDEX + schedule.key)


def delete(change: Change, schedule: Schedule) -> None:
    remove(change, schedule)
    stop_runs(change, schedule, "Its schedule was deleted.")


def stop_runs(change: Change, schedule: Schedule, why: str) -> None:
    """A run that waits is cancelled. One that is going may finish, but is not tried again."""
    change.load(schedule.runs)
    for key in schedule.runs:
        record, data = _unfinished_run(change, key)
        if record is None or data is None:
            continue
        state = lanes.state_of(record.lane)
        if state == "waiting":
            _end(change, "cancel", record, data, why)
        elif state == "running":
            data.schedule_stopped = True
            amend(change, record, data)


def inherit(change: Change, new: Schedule, old: Sequence[Schedule]) -> None:
    """Hand the runs of schedules to the one that replaces them, which may have another key."""
    new.data.previous, new.data.unknown = old[0].data.previous, old[0].data.unknown
    runs = dict.fromkeys(key for one in old for key in one.runs)
    new.data.requeued = tuple(runs)
    for record in filter(None, map(change.get, runs)):
        if (data := read_or_fail(change, record)) and data.schedule_key != new.key:
            data.schedule_key = new.key
            amend(change, record, data)


def tick(change: Change, schedule: Schedule, into: str = "") -> Record | None:
    """Advance a schedule that is due and create its run, in the lane `into` if a runner takes it at once.

    Missed ticks merge into one run. None if the schedule is paused or its last run is still going.
    """
    due = schedule.at
    schedule.data.since = max(change.now, due)  # the clock may have stepped back since it was found due
    schedule.at = schedule.next_after(schedule.data.since)
    run = None if schedule.data.paused else _add_run(change, schedule, due, into)
    _save_unless_over(change, schedule)
    return run


def run_now(change: Change, schedule: Schedule) -> Record:
    """Queue one run now. The schedule does not move, but a single event is used up.

    The run of a paused schedule is not retried.
    """
    run = _add_run(change, schedule, 0, "")
    if run is None:
        raise WrongState(f"A run of {schedule.name!r} is already waiting or running")
    _save_unless_over(change, schedule)
    return run


def _save_unless_over(change: Change, schedule: Schedule) -> None:
    if schedule.is_over:
        remove(change, schedule)
        return
    requeued = filter(None, map(change.get, schedule.data.requeued))
    schedule.data.requeued = tuple(
        run.key for run in requeued if lanes.state_of(run.lane) in ("waiting", "running")
    )
    save(change, schedule)


def _add_run(change: Change, schedule: Schedule, due: int, into: str) -> Record | None:
    """`due` is the time of the tick, or 0 for a run that was asked for."""
    now, policy = change.now, registry.policy(schedule.data.hook)
    data = enqueue.new_job(schedule.data.hook, policy, now, due or now)
    data.spread = not schedule.data.rule
    if not schedule.data.index:
        data.schedule = schedule.name
    if schedule.recurrence:
        data.next_tick = NO_RETRY if schedule.data.paused else schedule.at
    if not schedule.is_over:
        data.schedule_key = schedule.key
    if policy.expires and due:
        # Missed ticks merge, so the run has expired only if the latest of them has.
        recent = schedule.next_after(max(now - policy.expires, 0))
        if due < recent <= now:
            data.expires = recent + policy.expires
    if not _make_way(change, schedule, data, is_tick=bool(due)):
        return None
    (draft,) = enqueue.draft(data, [schedule.payload])
    draft.lane = into or draft.lane
    (run,) = enqueue.stage(change, data, [draft])
    schedule.data.previous = run.key
    return run


def _unfinished_run(change: Change, key: str) -> tuple[Record | None, JobData | None]:
    record = change.get(key) if key else None
    if record is None or record.lane.startswith((lanes.DONE, lanes.CANCELLED)):
        return None, None
    return record, read_or_fail(change, record)


def _make_way(change: Change, schedule: Schedule, new: JobData, *, is_tick: bool) -> bool:
    """Whether the run `new` may be created.

    A run that is going takes the tick as its own, and so does one that has yet to start. One that waits
    for a retry ends, since the new run takes its place.
    """
    record, old = _unfinished_run(change, schedule.data.previous)
    if record is None or old is None:
        return True
    state = lanes.state_of(record.lane)
    if state in ("failed", "review"):
        if change.store.count([record.lane], KEPT_FAILURES + 1) > KEPT_FAILURES:
            _end(change, "discard", record, old, _REPLACED)
        return True
    # A person has retried or approved it, so a tick never cancels it.
    if not old.next_tick:
        return record.lane.startswith(lanes.DELAYED) and record.at > change.now
    is_moved = registry.own_hook(old.hook) != registry.own_hook(new.hook) or old.queue != new.queue
    if state == "waiting" and is_moved:
        # A deploy has changed its hook or queue, so no runner may be left that takes the old run.
        _end(change, "cancel", record, old, _REPLACED)
        return True
    if state == "waiting" and old.attempt_records and not old.interruptions and not old.wait:
        failures = change.store.count([lanes.name(lanes.FAILED, old.hook)], KEPT_FAILURES)
        _end(change, "fail" if failures < KEPT_FAILURES else "cancel", record, old, _REPLACED)
        return True
    if is_tick:
        old.next_tick, old.schedule_key = new.next_tick, new.schedule_key
        if old.expires != new.expires and not old.wait:  # one that sleeps has started in time
            change.expiries[record.key] = old.expires = new.expires
        amend(change, record, old)
    return False


def _end(change: Change, transition: str, record: Record, data: JobData, why: str) -> None:
    data.error = f"{why} {data.error}".strip()
    move(change, transition, record, data, change.now)
