"""The health checks about waiting work: overdue jobs, missing handlers, and jobs behind a failed parent."""

from collections.abc import Iterator
from itertools import chain, islice

from pseudocron.jobs import dependencies, search
from pseudocron.jobs.job import Job
from pseudocron.model import lanes
from pseudocron.model.checks import nearest
from pseudocron.model.job import TASK_PREFIX, job_id
from pseudocron.model.record import SECOND
from pseudocron.monitor.display import link
from pseudocron.monitor.reading import PATIENCE, Finding, Level, Reading, WaitingLane, count, listing, span
from pseudocron.runner import stats
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry
from pseudocron.stores.transaction import Transaction

_BETWEEN_JOBS = 10 * SECOND  # a runner that holds nothing, and ended nothing for this long, is idle

_ENDED = ("failed", "cancelled")
_SAMPLE = 200  # records of each kind, so that the cost does not follow the size of the store
_OLDEST_OF_A_TASK = 10


def overdue(reading: Reading) -> Iterator[Finding]:
    """Work that has been due for longer than `PATIENCE`, and whether anything is running it."""
    late = [lane for lane in reading.waiting_lanes if lane.waited >= PATIENCE]
    moving, queues = reading.taken_lately({lane.hook for lane in late}), reading.runtime.settings.queues
    busy = bool(late) and _busy(reading)
    behind, stalled, unserved = list[WaitingLane](), list[WaitingLane](), list[WaitingLane]()
    for lane in late:
        if lane.hook in moving:
            behind.append(lane)
        elif lane.hook in registry.handlers:
            (unserved if queues and lane.queue not in queues else behind if busy else stalled).append(lane)
    if stalled:
        message = f"Nothing is running {_waiting_words(stalled)}."
        yield Finding("overdue", "error", message, _stall_advice(reading), _page_link(stalled))
    if unserved:
        names = listing(one.queue for one in unserved)
        message = f"No runner serves the queue {names}: {_waiting_words(unserved)}."
        advice = f"Start `{reading.command} worker` for that queue, or add it to the `queues` setting."
        yield Finding("overdue", "error", message, advice, _page_link(unserved))
    if behind:
        advice = f"If it does not catch up, raise `threads` or `runners`, or add `{reading.command} worker`."
        message = f"Jobs are running, but there is a backlog of {_waiting_words(behind)}."
        yield Finding("overdue", "warning", message, advice, _page_link(behind))
    missed = [
        WaitingLane(one.name, "", one.late) for one in reading.schedules if not (one.paused or one.orphaned)
    ]
    if missed:
        level: Level = "warning" if reading.running else "error"
        message = f"Nothing has started the schedule {_waiting_words(missed)}."
        yield Finding("overdue", level, message, _stall_advice(reading), "schedules")
    if not (late or missed):
        yield Finding("overdue", "ok", "No work is overdue.")


def _page_link(waiting: list[WaitingLane]) -> str:
    first = waiting[0]
    return link("schedules", q=first.name) if first.events else link("jobs", state="waiting", name=first.name)


def _busy(reading: Reading) -> bool:
    # With no live runner, work may still be going on in turns, as under a pinger.
    lately = _BETWEEN_JOBS if reading.runners else PATIENCE
    return bool(reading.running) or reading.now - stats.last_activity(reading.runtime) < lately


def _waiting_words(waiting: list[WaitingLane]) -> str:
    return f"{listing(lane.name for lane in waiting)}, due {span(waiting[0].waited)} ago"


def _stall_advice(reading: Reading) -> str:
    settings, command = reading.runtime.settings, reading.command
    if reading.runners:
        return (
            "A runner is alive but does not take this work. Check that it has this code and serves this "
            "queue, and that its jobs are not stuck; then restart it."
        )
    if settings.trigger == "off":
        return f"`trigger` is off, so start `{command} worker`, or call `{command} run` from cron."
    if not settings.timer:
        return "`timer` is off, so only visits start a run. Turn it on, or set up a pinger."
    return (
        "Check that the site is up and has had a visit since it started, and look in its log for store "
        f"errors. A host that stops idle processes needs a pinger. `{command} run` runs the work now."
    )


def unhandled(reading: Reading) -> Iterator[Finding]:
    """Jobs and schedules that neither this process nor, lately, any other has a handler for."""
    waiting = [lane for lane in reading.waiting_lanes if lane.hook not in registry.handlers]
    moving, producer = (
        reading.taken_lately({lane.hook for lane in waiting}),
        reading.runtime.settings.produce_only,
    )
    waiting = [one for one in waiting if one.hook not in moving and (one.waited >= PATIENCE or not producer)]
    schedules = [] if producer else _unhandled_schedules(reading)
    if schedules:
        message = f"There is no handler for the schedule {listing(schedules)}."
        advice = "Import the module that registers its hook, or correct the hook's name in the schedule."
        yield Finding("unhandled", "warning", message, advice, link("schedules", q=schedules[0]))
    if not waiting:
        if not schedules:
            yield Finding("unhandled", "ok", "No job is waiting for a missing handler.")
        return
    first = waiting[0]
    what = _waiting_words(waiting) if first.waited > 0 else listing(lane.name for lane in waiting)
    if producer:
        advice = "Check that the site or worker that has their handlers is running."
        yield Finding("unhandled", "warning", f"No runner has taken {what}.", advice, _page_link(waiting))
        return
    known = [hook.removeprefix(TASK_PREFIX) for hook in list(registry.handlers)]
    advice = (
        f"Import the module that registers {first.hook!r}, or delete its jobs. If another app handles "
        f"them, set `produce_only`.{nearest(first.name, known)}"
    )
    # A hook that ran lately may be another app's, so it is not yet an error.
    ended = reading.ended_lately({lane.hook for lane in waiting})
    if first.hook in ended:
        ago = span(reading.now - ended[first.hook])
        advice = f"Its last job ran {ago} ago, so a deploy may have removed it. {advice}"
    stalled = any(lane.waited >= PATIENCE and lane.hook not in ended for lane in waiting)
    level: Level = "error" if stalled else "warning"
    yield Finding("unhandled", level, f"There is no handler for {what}.", advice, _page_link(waiting))


def _unhandled_schedules(reading: Reading) -> list[str]:
    definitions = reading.runtime.schedules.definitions
    hooks = {name: one.hook for name, one in definitions.items() if one.hook not in registry.handlers}
    elsewhere = reading.taken_lately(set(hooks.values()))
    return [name for name, hook in hooks.items() if hook not in elsewhere]


def stranded(reading: Reading) -> Iterator[Finding]:
    """Jobs that wait for a failed or cancelled parent, and so cannot run until a person acts."""
    runtime = reading.runtime
    held = list(runtime.store.lanes(lanes.HELD))
    if not held:
        return
    # Reading every job would cost too much, so take two samples. A parent that failed lately is among the
    # latest failures, and one that failed long ago has its dependants among the oldest waiting jobs.
    latest = search.find_jobs(runtime, states=_ENDED, limit=_SAMPLE)
    candidates = {*latest, *_parents_of_oldest(runtime, held)}
    parents = {job.id: job for job in candidates if job.state in _ENDED and job.data.dependants}
    found = search.dependants(runtime, parents, [lanes.AWAIT_SUCCESS], _SAMPLE)
    pairs = [(parent_id, child) for parent_id, child in found if child.state == "waiting"]
    if not pairs:
        return
    children = dict.fromkeys(child for _, child in pairs)
    awaited = [parents[parent_id] for parent_id, _ in pairs]
    yield Finding(
        "dependants",
        "warning",
        f"{count(len(children), 'job', at_least=len(found) == _SAMPLE)} "
        f"({listing(job.name for job in children)}) cannot run until a job that failed or was cancelled "
        f"succeeds: {listing(f'{job.name} ({job.id})' for job in awaited)}.",
        "Retry that job, or delete it, which cancels the jobs that wait for it.",
        link("job", id=awaited[0].id),
    )


def _parents_of_oldest(runtime: Runtime, held: list[str]) -> list[Job]:
    transaction = Transaction(runtime.store)
    oldest = runtime.store.heads(held[:_SAMPLE], _OLDEST_OF_A_TASK)
    oldest = sorted(oldest, key=lambda record: record.at)[:_SAMPLE]
    transaction.load(dependencies.parents_key(record.key) for record in oldest)
    parents = chain.from_iterable(dependencies.parents_of(transaction, record.key) for record in oldest)
    return list(search.get_jobs(runtime, [job_id(key) for key in islice(parents, _SAMPLE)]).values())
