"""Jobs that wait for other jobs.

A dependant counts its unresolved parents, and has an edge to each. An enqueue only creates records, so it
neither races with a parent's runner nor locks the parent in a caller's transaction. A runner then links
each new edge: it marks the parent, whose end looks for edges only if it has that mark. An edge stays once
it is resolved, and keeps the parent from being pruned.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from pseudocron.jobs import unique
from pseudocron.jobs.outcomes import read_or_fail
from pseudocron.jobs.transitions import Change, ParentNews, amend, due_time, move
from pseudocron.model import lanes
from pseudocron.model.errors import JobNotFound
from pseudocron.model.job import JobData, job_id
from pseudocron.model.record import SECOND, Body, Record, reader, to_body
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import Transaction

EDGE_LANES = (lanes.AWAIT_SUCCESS, lanes.AWAIT_END, lanes.SAW_FAILURE, lanes.RESOLVED)
_DEPTH = 20  # how many edges of one lane a pruning looks at
_LONGEST_TRANSACTION = 24 * 3600 * SECOND
_CHUNK = 500  # so that no single write grows with the fan-out
_CONTENDED_CHUNK = 20  # parents that another runner is at work on keep changing
NOTHING_FAILED = 'it has run_if="failed", and none of the jobs that it waited for failed'
# The lanes of a parent's edges that each piece of news concerns.
_CONCERNED: dict[ParentNews, tuple[str, ...]] = {
    "done": (lanes.AWAIT_SUCCESS, lanes.AWAIT_END, lanes.SAW_FAILURE),
    "deleted": (lanes.AWAIT_SUCCESS, lanes.AWAIT_END),
    "failed": (lanes.AWAIT_END,),
    "retried": (lanes.SAW_FAILURE,),
}
Item = TypeVar("Item")
_PAGE = 500


class Edge(Body):
    parent: str
    child: str
    any_end: bool = False  # a failure resolves it too
    counted: bool = False  # the parent was done at the enqueue


read_edge = reader(Edge)


def parents_key(child: str) -> str:
    return f"parents:{child}"


def edge_key(parent: str, child: str) -> str:
    return f"after:{parent}:{child}"


def deletion_key(job_key: str) -> str:
    return f"deleted:{job_key}"


def succeeded(transaction: Transaction, parents: Sequence[str]) -> set[str]:
    """Those of the parents that are done. Raises if one does not exist."""
    transaction.load(parents)
    found = set()
    for key in parents:
        record = transaction.get(key)
        if record is None:
            raise JobNotFound(f"after= names the job {job_id(key)!r}, which does not exist")
        if record.lane.startswith(lanes.DONE):
            found.add(key)
    return found


def add_edges(
    transaction: Transaction, child: str, data: JobData, parents: Sequence[str], done: set[str]
) -> None:
    transaction.put(parents_key(child), lanes.KEPT, 0, to_body(parents))
    for parent in parents:
        edge = Edge(parent, child, any_end=data.run_if != "done", counted=parent in done)
        transaction.put(edge_key(parent, child), lanes.NEW_EDGES, 0, to_body(edge))


def parents_of(transaction: Transaction, child: str) -> list[str]:
    record = transaction.get(parents_key(child))
    return msgspec.json.decode(record.body, type=list[str]) if record else []


def remove_edges(transaction: Transaction, children: list[str]) -> None:
    transaction.load(map(parents_key, children))
    keys = [edge_key(parent, child) for child in children for parent in parents_of(transaction, child)]
    transaction.load(keys)
    for key in [*keys, *map(parents_key, children)]:
        transaction.delete(key)


def file_under(transaction: Transaction, edge: Edge, prefix: str) -> None:
    """Put an edge in one of its parent's lanes."""
    transaction.put(edge_key(edge.parent, edge.child), prefix + edge.parent, 0, to_body(edge))


def still_needed(transaction: Transaction, parents: list[str]) -> set[str]:
    """Those of these ended jobs that a dependant may yet wait for or read."""
    names = [prefix + parent for parent in parents for prefix in EDGE_LANES]
    records = transaction.remember(transaction.store.heads(names, _DEPTH))
    edges = [read_edge(record.body) for record in records]
    transaction.load(edge.child for edge in edges)
    needed, sizes = set[str](), Counter(record.lane for record in records)
    for record, edge in zip(records, edges, strict=True):
        child = transaction.get(edge.child)
        if not child or child.lane.startswith(lanes.DONE):
            transaction.delete(record.key)  # so that the next look reaches the others
        elif not (child.lane.startswith(lanes.CANCELLED) and record.lane.startswith(lanes.RESOLVED)):
            needed.add(edge.parent)
        if sizes[record.lane] == _DEPTH:
            needed.add(edge.parent)  # there may be more
    return needed


def note_deletion(transaction: Transaction, job_key: str, now: int) -> None:
    """For a job that goes without having succeeded: an open transaction may be adding an edge to it."""
    transaction.put(deletion_key(job_key), lanes.EXPIRING, now + _LONGEST_TRANSACTION, "null")


class _Release(Body):
    """A parent whose dependants are still to be told. They are told its state at that later time."""

    parent: str
    deleted: bool
    doomed: bool = False  # it was cancelled because it can never run, and so are its dependants
    after: tuple[int, str] | None = None  # for a doomed one, whose edges stay: the last that was told


_read_release = reader(_Release)


def _news_of(parent: Record | None, *, deleted: bool) -> ParentNews:
    if parent is None:
        # A parent that is gone with no note of a deletion has succeeded and been pruned.
        return "deleted" if deleted else "done"
    state = lanes.state_of(parent.lane)
    if state == "done":
        return "done"
    return "failed" if state in ("failed", "cancelled") else "retried"


def link_some(change: Change) -> bool:
    """Link one chunk of new edges. False if there were none."""
    records = change.pick_first([lanes.NEW_EDGES], _CONTENDED_CHUNK if change.repeat else _CHUNK)
    edges = [read_edge(record.body) for record in records]
    parents = {edge.parent for edge in edges}
    change.load(parents)
    change.load(deletion_key(key) for key in parents if not change.get(key))
    dependants = {edge.child for edge in edges}
    marked = {key: _mark_parent(change, key, dependants) for key in parents}
    too_late: list[Edge] = []
    ended: list[tuple[Edge, ParentNews]] = []
    for edge in edges:
        what, doomed = marked[edge.parent]
        if edge.counted:
            file_under(change, edge, lanes.RESOLVED)
        elif what in ("done", "deleted") or (what == "failed" and edge.any_end):
            ended.append((edge, what))
        else:
            file_under(change, edge, lanes.AWAIT_END if edge.any_end else lanes.AWAIT_SUCCESS)
            if doomed:
                too_late.append(edge)
    _apply_news(change, ended)
    _cancel_children(change, too_late)  # only these: a person may have retried the parent's other dependants
    return bool(records)


def _mark_parent(change: Change, key: str, dependants: set[str]) -> tuple[ParentNews, bool]:
    """Returns how the parent stands, and whether it was cancelled because it can never run."""
    parent = change.get(key)
    if parent is None:
        return _news_of(None, deleted=change.get(deletion_key(key)) is not None), False
    if data := read_or_fail(change, parent):
        data.dependants = True
        # Write even if nothing changes. If the parent is ending right now, that write has not seen the
        # edge, and must conflict with ours.
        amend(change, parent, data)
        if data.debounced and data.attempt_records and not data.wait:
            newer = unique.holder_of(change, data, change.now)
            if newer and newer.key in dependants:
                change.requeued_debounced.append(key)  # it may have failed before that job was committed
    return _news_of(parent, deleted=False), bool(data and data.doomed)


def tell_dependants(change: Change, news: dict[str, ParentNews]) -> bool:
    """Returns whether all of the parents' dependants now know."""
    names = [prefix + parent for parent, what in news.items() for prefix in _CONCERNED[what]]
    records = change.scan(names, _CHUNK)
    edges: list[tuple[Edge, ParentNews]] = []
    for record in records:
        if change.is_unchanged(record.key):
            edge = read_edge(record.body)
            if news[edge.parent] == "done" and record.lane.startswith(lanes.SAW_FAILURE):
                # The dependant last heard of a failure, so it must first hear of the retry.
                edges.append((edge, "retried"))
            edges.append((edge, news[edge.parent]))
    _apply_news(change, edges)
    if len(records) < _CHUNK:
        return True
    tell_later(change, news)
    return False


def tell_later(change: Change, news: dict[str, ParentNews]) -> None:
    _store_releases(change, [_Release(parent, what == "deleted") for parent, what in news.items()])


def cancel_dependants(change: Change, parent: str) -> None:
    """Cancel a parent's dependants. They keep their edges, so a retried chain still runs in order."""
    _store_releases(change, [_Release(parent, deleted=False, doomed=True)])


def _store_releases(change: Change, releases: Iterable[_Release]) -> None:
    by_key = {f"{'doomed' if one.doomed else 'release'}:{one.parent}": one for one in releases}
    change.load(by_key)
    for key, release in by_key.items():
        change.put(key, lanes.RELEASES, change.now, to_body(release))


def release_some(change: Change) -> bool:
    """Tell one chunk of the dependants that are still to be told. False if there were none."""
    records = change.pick_first([lanes.RELEASES, lanes.OLD_RELEASES], 100)
    releases = {record.key: _read_release(record.body) for record in records}
    change.load(release.parent for release in releases.values())
    if to_tell := {key: release for key, release in releases.items() if not release.doomed}:
        _tell_some(change, to_tell)
        return True
    room = _CHUNK
    for key, release in releases.items():
        if room > 0:
            room -= _cancel_some(change, key, release)
    return bool(records)


def _tell_some(change: Change, releases: dict[str, _Release]) -> None:
    news = {}
    for release in releases.values():
        parent = change.get(release.parent)
        news[release.parent] = _news_of(parent, deleted=release.deleted)
        if parent and news[release.parent] != "done":
            change.touch(parent)  # it may be retried, or end, while we tell
    if tell_dependants(change, news):
        for key in releases:
            change.delete(key)


def _cancel_some(change: Change, key: str, release: _Release) -> int:
    parent = change.get(release.parent)
    records = []
    if parent and parent.lane.startswith(lanes.CANCELLED):
        records = change.scan([lanes.AWAIT_SUCCESS + release.parent], _CHUNK, release.after)
    _cancel_children(change, [read_edge(record.body) for record in records])
    if len(records) < _CHUNK:
        change.delete(key)
    else:
        release.after = records[-1].at, records[-1].key
        _store_releases(change, [release])
    return len(records)


def _cancel_children(change: Change, edges: list[Edge]) -> None:
    """Cancel the dependants that wait, on these edges, for a parent that can never run."""
    change.load(edge.child for edge in edges)
    for edge in edges:
        child = change.get(edge.child)
        if child and child.lane.startswith(lanes.HELD) and (data := read_or_fail(change, child)):
            reason = f"it waited for the job {job_id(edge.parent)}, which can no longer run"
            cancel_for_good(change, child, data, reason)


def _apply_news(change: Change, edges: list[tuple[Edge, ParentNews]]) -> None:
    change.moved_edges = True
    change.load(edge.child for edge, _ in edges)
    for edge, news in edges:
        child = change.get(edge.child)
        if child is None or not (data := read_or_fail(change, child)):
            change.delete(edge_key(edge.parent, edge.child))
        elif news == "retried":
            _reopen(change, edge, child, data)
        else:
            file_under(change, edge, lanes.SAW_FAILURE if news == "failed" else lanes.RESOLVED)
            _count_parent(change, edge, news, child, data)


def _reopen(change: Change, edge: Edge, child: Record, data: JobData) -> None:
    """A dependant that still waits for others must wait for this parent's new end too."""
    file_under(change, edge, lanes.AWAIT_END if data.blockers else lanes.RESOLVED)
    if data.blockers:
        data.blockers, data.failed_parents = data.blockers + 1, data.failed_parents - 1
        amend(change, child, data)


def _count_parent(change: Change, edge: Edge, news: ParentNews, child: Record, data: JobData) -> None:
    if not data.blockers:
        # The parent ended before, which released this job, and has since been retried.
        return
    data.blockers -= 1
    if news != "done":
        data.failed_parents += 1
    waiting = child.lane.startswith(lanes.HELD)
    if waiting and news == "deleted" and not edge.any_end:
        reason = f"it waited for the job {job_id(edge.parent)}, which was deleted"
        cancel_for_good(change, child, data, reason)
    elif not waiting or data.blockers:
        amend(change, child, data)
    elif data.run_if == "failed" and not data.failed_parents:
        cancel_for_good(change, child, data, NOTHING_FAILED)
    else:
        move(change, "unblock", child, data, max(due_time(child, data, change.now), change.now))


def cancel_for_good(change: Change, job: Record, data: JobData, reason: str) -> Record:
    """For a job whose condition can no longer hold. Those that wait for its success are cancelled too."""
    data.error, data.doomed = f"Cancelled, since {reason}", True
    if data.dependants:
        cancel_dependants(change, job.key)
    return move(change, "cancel", job, data, change.now)


def unresolved(store: Store, job_key: str, data: JobData) -> list[Record]:
    """The parents that a job still waits for."""
    keys = parents_of(Transaction(store), job_key) if data.blockers else []
    found = store.get(keys, payloads=False)
    ended = ("done",) if data.run_if == "done" else ("done", "failed", "cancelled")
    return [found[key] for key in keys if key in found and lanes.state_of(found[key].lane) not in ended]


class Parents(Sequence[Item], Generic[Item]):
    def __init__(self, store: Store, job_key: str, data: JobData, view: Callable[[Record], Item]) -> None:
        self._store, self._view = store, view
        self._keys = parents_of(Transaction(store), job_key) if data.parents else []
        if data.run_if != "done":  # deleting a parent is one way for it to end
            self._keys = [key for page in self._pages(self._keys) for key in page]

    def _pages(self, keys: list[str]) -> Iterator[dict[str, Record]]:
        for start in range(0, len(keys), _PAGE):
            found = self._store.get(page := keys[start : start + _PAGE], payloads=False)
            yield {key: found[key] for key in page if key in found}

    def _read(self, keys: list[str]) -> Iterator[Item]:
        for start, page in zip(range(0, len(keys), _PAGE), self._pages(keys), strict=True):
            for key in keys[start : start + _PAGE]:
                if key not in page:
                    raise JobNotFound(f"The parent {job_id(key)} has been deleted or pruned")
                yield self._view(page[key])

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Item]:
        return self._read(self._keys)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self._read(self._keys[index]))
        return next(self._read([self._keys[index]]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self)} parents>"
