"""Bringing what format 1 stored up to format 2.

A process on format 1 may go on writing during a deploy. Whatever it writes that matters lands in lanes that
format 2 does not use, and runners move it from there whenever they see it. One pass over the other jobs
does the rest. Each chunk is one conditional write, so a kill loses nothing and no chunk is applied twice.
"""

from functools import partial
from time import monotonic
from typing import Any

import msgspec

from pseudocron.jobs import attachments, dependencies
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.outcomes import read_or_fail
from pseudocron.jobs.snapshot import Snapshot
from pseudocron.jobs.transitions import Change, amend, move
from pseudocron.jobs.usage import Usage, usage_key
from pseudocron.model import lanes
from pseudocron.model.job import JobData
from pseudocron.model.record import Body, Record, digest, reader, to_body
from pseudocron.schedules.events import Events
from pseudocron.site.registry import registry
from pseudocron.site.site import Site

_PROGRESS = "migration:2"
_CHUNK = 500
_CHUNK_OF_ENDED = 50  # each may hold a result of a megabyte
_PASS = (lanes.HELD, lanes.CANCELLED, lanes.REVIEW, lanes.FAILED, lanes.DONE)


class _Progress(Body):
    """Every chunk of the pass rewrites this record, which makes it the pass's lock too."""

    stage: int = 0  # an index into _PASS
    after: tuple[int, str] | None = None
    until: int = 0  # what ended later is in format 2


_read_progress = reader(_Progress)


class Migration:
    """What a process has yet to do, once, before its runners claim anything."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._rates_moved = self._pass_done = False
        self._look_for_events_at = 0.0

    def move_events_seldom(self) -> None:
        """For callers that add events. One that an old process added just now is checked as it is moved."""
        if monotonic() >= self._look_for_events_at:
            move_events(self._site)
            self._look_for_events_at = monotonic() + 1

    def continue_pass(self) -> bool:
        """Do one chunk of the pass, and first move the rates of this process's tasks. False if it is over."""
        if not self._rates_moved:
            hooks = [hook for hook, handler in list(registry.handlers.items()) if handler.policy.rate]
            change_jobs(self._site, partial(_move_rates, hooks))
            self._rates_moved = True
        if not self._pass_done:
            self._pass_done = change_jobs(self._site, _pass_some)
        return not self._pass_done


def finish(site: Site) -> None:
    """Do all that is left."""
    migration = Migration(site)
    while migration.continue_pass():
        pass
    while names := movable(Snapshot(site)):
        move_some(site, names)


def move_events(site: Site) -> None:
    """For callers that read events, and cannot wait for a runner."""
    while names := list(site.store.lanes(lanes.OLD_EVENTS)):
        move_some(site, names)


def move_some(site: Site, names: list[str]) -> None:
    change_jobs(site, partial(_move_some, names))


def movable(snapshot: Snapshot) -> list[str]:
    """The lanes of format 1, less those that one of its runners is at work on."""
    if not snapshot.old_lanes:
        return []
    busy = {lanes.OLD_RUNNING + token for token in snapshot.live_tokens}.intersection(snapshot.old_lanes)
    return [
        lane
        for lane in snapshot.old_lanes
        if lane not in busy and not (busy and lane.startswith(lanes.OLD_LIMITS))
    ]


def _move_some(names: list[str], change: Change) -> bool:
    records = change.scan(names, _CHUNK)
    for record in records:
        if record.lane.startswith(lanes.OLD_LIMITS):
            _move_limit(change, record.key)
        elif data := read_or_fail(change, record):
            _move_job(change, record, data)
        elif record.lane.startswith(lanes.OLD_EVENTS):
            change.delete(record.key)
    return bool(records)


def _move_job(change: Change, record: Record, data: JobData) -> None:
    old = data.unknown or {}
    event, slots = old.pop("event", ""), data.holds
    data.unknown, data.holds = old or None, ()
    for slot in slots:
        _move_limit(change, f"gate:{digest(data.hook, slot)}")
    if event:
        _move_event(change, record, data.hook, event)
        return
    _upgrade(change, record, data)
    if record.lane.startswith(lanes.OLD_RUNNING):
        # Only a dead runner's lane is moved. In the new lane, a rescuer finds the job and takes it back.
        lane = lanes.RUNNING + record.lane.removeprefix(lanes.OLD_RUNNING)
        change.put(record.key, lane, record.at, to_body(data))
    else:
        move(change, "unblock", record, data, record.at)


def _upgrade(change: Change, record: Record, data: JobData) -> bool:
    """Whether this changed the job's data."""
    if data.expires and lanes.state_of(record.lane) in ("waiting", "running"):
        change.expiries[record.key] = data.expires
    cancelled = record.lane.startswith(lanes.CANCELLED)
    if cancelled and data.dependants and data.error.startswith("Cancelled: it waited for"):
        dependencies.cancel_dependants(change, record.key)
    if len(data.result) <= attachments.SHORT:
        return False
    attachments.keep_result(change, data, data.result)
    return True


def _move_event(change: Change, job: Record, hook: str, list_key: str) -> None:
    """Format 1 kept an event as its next job, and an entry in a list or, past eight, in a record apart."""
    listing, apart = change.get(list_key), change.get(f"spilled|{job.key}")
    head: dict[str, Any] = msgspec.json.decode(listing.body) if listing else {}
    entries = head.get("entries", [])
    entry = next((one for one in entries if one["job"] == job.key), None)
    if entry:
        entries.remove(entry)
    elif apart:
        entry, head["spilled"] = {"at": apart.at}, head.get("spilled", 1) - 1
        change.delete(apart.key)
    if listing and (entries or head.get("spilled")):
        change.put(list_key, listing.lane, listing.at, to_body(head))
    else:
        change.delete(list_key)
    change.delete(job.key)
    if entry and (stored := change.store.get([job.key]).get(job.key)):
        events, recurrence = Events(change, hook, stored.payload), entry.get("schedule", "")
        if not events.has(entry["at"], recurrence):
            events.add(entry["at"], recurrence, entry.get("interval", 0), entry.get("previous", ""))


def _move_rates(hooks: list[str], change: Change) -> None:
    keys = [f"gate:{digest(hook, '')}" for hook in hooks]
    change.load(keys)
    for key in keys:
        if (record := change.get(key)) and not msgspec.json.decode(record.body).get("holders"):
            _move_limit(change, key)


def _move_limit(change: Change, key: str) -> None:
    """Only a rate's starts carry over, since whatever held a slot is dead."""
    if not (record := change.get(key)):
        return
    change.delete(key)
    old = msgspec.json.decode(record.body)
    if starts := [(end, count) for end, count in old.get("starts", ()) if end > change.now]:
        new_key = usage_key(old["hook"], "")
        if not change.get(new_key):
            change.put(new_key, lanes.EXPIRING, starts[-1][0], to_body(Usage(old["hook"], "", starts=starts)))


def _pass_some(change: Change) -> bool:
    """True once the pass is over."""
    stored = change.get(_PROGRESS)
    progress = _read_progress(stored.body) if stored else _Progress(until=change.now)
    if progress.stage == len(_PASS):
        return True
    records: list[Record] = []
    while not records and progress.stage < len(_PASS):
        prefix = _PASS[progress.stage]
        size = _CHUNK if prefix == lanes.HELD else _CHUNK_OF_ENDED
        records = change.scan(list(change.store.lanes(prefix)), size, progress.after)
        if prefix != lanes.HELD:
            records = [record for record in records if record.at <= progress.until]
        if records:
            progress.after = records[-1].at, records[-1].key
        else:
            progress.stage, progress.after = progress.stage + 1, None
    for record in records:
        if (data := read_or_fail(change, record)) and _upgrade(change, record, data):
            amend(change, record, data)
    change.put(_PROGRESS, lanes.KEPT, 0, to_body(progress))
    return not records
