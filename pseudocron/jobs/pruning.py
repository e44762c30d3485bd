"""Keeping history, transients and other short-lived records within bounds."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

import msgspec

from pseudocron.jobs import attachments, children, dependencies, indexes, steps, unique
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.job import JobData, attempt_keys, decision_keys, read_job
from pseudocron.model.record import SECOND, Record
from pseudocron.site.site import Site
from pseudocron.stores.locks import stuck_count
from pseudocron.stores.protocol import Position
from pseudocron.stores.transaction import Transaction, each_record, transact

_CHUNK = 500  # about two batches of outcomes: pruning keeps up, and holds none of them up for long
_EXPIRED_CHUNK = 200
_RECOUNT = 12  # chunks; another process may be pruning too
_EVERY = 60 * SECOND


@dataclass
class Bookmark:
    """Lets one pruning start behind the jobs that the one before had to keep for their dependants."""

    kept: tuple[Position | None, int] = None, 0  # the last such job, and how many there are


def prune(site: Site, *, age: float | None = None, keep: int | None = None) -> Iterator[int]:
    """Prune history and then all expired records, yielding how many jobs each chunk deleted."""
    yield from prune_history(site, Bookmark(), age=age, keep=keep)
    while prune_expired(site):
        yield 0


def prune_history(
    site: Site, bookmark: Bookmark, *, age: float | None = None, keep: int | None = None
) -> Iterator[int]:
    """Delete done and cancelled jobs past the age or the count, yielding how many each chunk deleted.

    Failed jobs stay. So does a job that another still needs, and it does not count towards `keep`.
    """
    store, now = site.store, site.now()
    before = now - int((site.settings.history_age if age is None else age) * SECOND)
    history = [*store.lanes(lanes.DONE), *store.lanes(lanes.CANCELLED)]
    keep = site.settings.history_count if keep is None else keep
    (after, kept), excess, aged = bookmark.kept, 0, False
    for chunk in count():
        if chunk % _RECOUNT == 0:
            excess = store.count(history, 2**31) - keep - kept
        size = _CHUNK if aged else min(max(excess, 1), _CHUNK)
        found = store.scan(history, size, after=after, payloads=False)
        old = [record for index, record in enumerate(found) if index < excess or record.at < before]
        if not old:
            break
        if store.count([lanes.NEW_EDGES], 1):
            # A parent learns of a new dependant only when its edge is linked, and must not be pruned before.
            settle_dependencies(site)
            if stuck_count():
                break
        erased, needed = change_jobs(site, partial(_erase_history, old), old)
        if needed:
            kept += len(needed)
            bookmark.kept = (needed[-1].at, needed[-1].key), kept
        after, excess, aged = (old[-1].at, old[-1].key), excess - len(old), found[-1].at < before
        prune_expired(site)
        yield erased


def settle_dependencies(site: Site) -> None:
    """Link every new edge, and tell every dependant what it has yet to be told."""
    for work in dependencies.link_some, dependencies.release_some:
        while change_jobs(site, work):
            pass


def cancel_orphans(site: Site) -> None:
    """Cancel the children of every cancelled or deleted parent, at any depth."""
    while names := list(site.store.lanes(lanes.ORPHANS)):
        change_jobs(site, partial(children.cancel_some, names=names))
        if stuck_count():
            return  # a runner does the rest


def prune_expired(site: Site) -> bool:
    """True if there may be more. Each job from a broker leaves such a record, so this must keep up too."""
    return all(transact(site.store, partial(delete_expired, site.now())) for _ in range(3))


def delete_expired(now: int, transaction: Transaction) -> bool:
    """Delete one chunk of the records whose time has passed. False if there were none."""
    if transaction.store.lanes(lanes.EXPIRING).get(lanes.EXPIRING, now + 1) > now:
        return False
    expired = transaction.pick_first([lanes.EXPIRING], _EXPIRED_CHUNK, now)
    for record in expired:
        transaction.delete(record.key)
    return bool(expired)


def _erase_history(records: list[Record], change: Change) -> tuple[int, list[Record]]:
    """Returns how many of these jobs it deleted, and those that another still needs."""
    change.load(record.key for record in records)
    jobs = []
    for record in change.pick(records):
        if change.repeat and change.get(record.key) != record:
            continue
        try:
            jobs.append((record, read_job(record.body)))
        except msgspec.DecodeError:
            jobs.append((record, JobData("", 0)))  # damaged, and about to go anyway
    if needed := still_needed(change, jobs):
        jobs = [(record, data) for record, data in jobs if record.key not in needed]
    erase(change, jobs, keep_unique_for=True)
    return len(jobs), [record for record in records if record.key in needed]


def still_needed(transaction: Transaction, jobs: list[tuple[Record, JobData]]) -> set[str]:
    """The keys of those of these ended jobs that a dependant or a parent may yet read."""
    transaction.load({data.parent for _, data in jobs if data.parent})
    needed = {record.key for record, data in jobs if data.parent and children.needed_by(transaction, data)}
    awaited = [record.key for record, data in jobs if data.dependants]
    return needed | dependencies.still_needed(transaction, awaited) if awaited else needed


def erase(change: Change, jobs: list[tuple[Record, JobData]], *, keep_unique_for: bool) -> None:
    """Delete jobs that hold nothing any more, and every record that exists only for them."""
    keys, related, own_lanes = [], [], []
    for record, data in jobs:
        keys.append(record.key)
        if data.attempt_records:
            keys += attempt_keys(record.key, data)
        if data.decisions:
            keys += decision_keys(record.key, data)
        if data.unique or data.tags:
            keys += indexes.keys(record.key, data)
        if data.unique:
            related.append(unique.key_of(data))
        if data.logs:
            keys += attachments.log_keys(record.key, data)
        if data.args_key:
            keys.append(data.args_key)
        if data.messages:
            own_lanes += steps.message_lanes(change.store, record.key)
        if data.result_key:
            related.append(data.result_key)
        if data.steps:
            own_lanes.append(lanes.STEPS + record.key)
        if not record.lane.startswith(lanes.DONE):
            dependencies.note_deletion(change, record.key, change.now)
    if own_lanes:
        own = change.remember(list(each_record(change.store, own_lanes, payloads=False, page=2000)))
        keys += [one.key for one in own]
    change.load(keys + related)
    for key in keys:
        change.delete(key)
    dependencies.remove_edges(change, [record.key for record, data in jobs if data.parents])
    if related:
        for record, data in jobs:
            _erase_related(change, record, data, keep_unique_for)


def _erase_related(change: Change, record: Record, data: JobData, keep_unique_for: bool) -> None:
    held_until = unique.held_until(change, record.key, data) if keep_unique_for else 0
    if data.unique and not held_until:
        unique.forget(change, record.key, data)
    if data.result_key and (result := change.get(data.result_key)):
        if held_until:  # a duplicate enqueue still returns this job
            change.put(result.key, lanes.EXPIRING, held_until, result.body)
        else:
            change.delete(result.key)


class Pruner:
    """One per process.

    History is cut to a twentieth below its bound each time that it has grown by as much. A chunk is
    larger than a batch of outcomes, and one is deleted between batches, so pruning keeps up.
    Old jobs that dependants still need are looked at again only once a minute, since there may be many.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._slack = site.settings.history_count // 20
        self._due = 0
        self._chunks: Iterator[int] | None = None
        self._bookmark = Bookmark()
        self._more_expired = False
        self._grown = 0

    def history_grew(self, count: int) -> None:
        self._grown += count

    def step(self, *, idle: bool) -> bool:
        """Prune one chunk if that is called for. True if there may be more."""
        # Taken out while in use, since a timer and a runner may both come here.
        chunks, self._chunks = self._chunks, None
        if chunks and next(chunks, None) is not None:
            self._chunks = chunks
        elif (fresh := self._start(idle=idle)) and next(fresh, None) is not None:
            self._chunks = fresh
        elif chunks or fresh or self._more_expired:
            self._more_expired = prune_expired(self._site)
        else:
            return False
        time.sleep(0)  # under gevent, lets visitors in between chunks
        return self._chunks is not None or self._more_expired or self._grown > self._slack

    def _start(self, *, idle: bool) -> Iterator[int] | None:
        site = self._site
        if self._grown <= self._slack and not (idle and site.now() >= self._due):
            return None
        if site.now() >= self._due:
            self._due, self._bookmark = site.now() + _EVERY, Bookmark()
        self._grown = 0
        return prune_history(site, self._bookmark, keep=site.settings.history_count - self._slack)
