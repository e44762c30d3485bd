"""The jobs that a map has queued, and their parent.

A child has no edge, as a dependant has. It names its parent, and its end lowers a count in that parent, in
the same write. The parent finds its children by their ids, which are consecutive.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from pseudocron.jobs import steps
from pseudocron.jobs.outcomes import read_or_fail
from pseudocron.jobs.transitions import ENDED, Change, amend, move
from pseudocron.model import lanes
from pseudocron.model.job import Batch, Children, JobData, job_id
from pseudocron.model.record import Body, Record, reader, to_body
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import Transaction

_PAGE = 2000
_CHUNK = 500  # so that no single write grows with the fan-out
_CONTENDED_CHUNK = 50  # children that a runner is at work on keep changing


def read(store: Store, keys: Sequence[str]) -> Iterator[Record | None]:
    """In order, without their args. None for one that was deleted or pruned."""
    for start in range(0, len(keys), _PAGE):
        found = store.get(page := keys[start : start + _PAGE], payloads=False)
        yield from map(found.get, page)


def has_ended(child: Record) -> bool:
    return lanes.state_of(child.lane) in ENDED


def first_unended(store: Store, parent: JobData, limit: int = 10) -> list[Record]:
    keys = parent.children.latest.job_keys() if parent.awaits_children and parent.children else []
    return list(islice((child for child in read(store, keys) if child and not has_ended(child)), limit))


def tell_parents(change: Change, ended: dict[str, list[tuple[str, int]]]) -> None:
    """Count the children that have ended, less those that were retried, and wake a parent at its last."""
    change.load(ended)
    for key, news in ended.items():
        parent = change.get(key)
        if not (parent and (data := read_or_fail(change, parent)) and data.children):
            continue
        # The parent is written even for a child of another map, since it may be about to count those.
        count = sum([one for child, one in news if data.children.latest.has(child)])
        data.children.unended = max(data.children.unended - count, 0)
        if not data.children.unended and data.awaits_children and lanes.state_of(parent.lane) == "waiting":
            # At the time of its enqueue, so that work that is nearly done does not queue behind newer work.
            move(change, "run", parent, data, min(data.due or data.created, change.now))
        else:
            amend(change, parent, data)


def needed_by(transaction: Transaction, child: JobData) -> Record | None:
    """The child's parent, if that may run again and so read the child's result."""
    parent = transaction.get(child.parent) if child.parent else None
    return parent if parent and not parent.lane.startswith(lanes.DONE) else None


class _Orphans(Body):
    parent: str
    batch: Batch
    seen: int = 0  # how many of the children have been looked at


_read_orphans = reader(_Orphans)


def cancel_later(change: Change, parents: dict[str, Children]) -> None:
    """No job of the children's task is claimed until `cancel_some` has been through them."""
    found: dict[str, _Orphans] = {}
    for parent, known in parents.items():
        others = steps.batches(change.store, parent) if known.has_others else []
        found |= {f"orphans:{batch.first}": _Orphans(parent, batch) for batch in (known.latest, *others)}
    change.load(found)
    for key, orphans in found.items():
        change.put(key, lanes.name(lanes.ORPHANS, orphans.batch.hook), change.now, to_body(orphans))


def cancel_some(change: Change, names: list[str]) -> bool:
    """Cancel one chunk of the children of cancelled and deleted parents. False if there were none."""
    room = _CONTENDED_CHUNK if change.repeat else _CHUNK
    records = change.scan(names, room)
    work = []
    for record in records:
        orphans = _read_orphans(record.body)
        keys = orphans.batch.job_keys(orphans.seen, orphans.seen + room)
        work.append((record, orphans, keys))
        if (room := room - len(keys)) <= 0:
            break
    change.load(key for _, orphans, keys in work for key in (orphans.parent, *keys))
    for record, orphans, keys in change.pick(work, lambda one: one[0].key):
        parent = change.get(orphans.parent)
        is_retried = parent is not None and not has_ended(parent)
        for child in () if is_retried else filter(None, map(change.get, keys)):
            _cancel(change, child, _reason(orphans.parent, parent))
        orphans.seen += len(keys)
        if is_retried or orphans.seen == orphans.batch.count:
            change.delete(record.key)
        else:
            change.put(record.key, record.lane, record.at, to_body(orphans))
    return bool(records)


def _reason(parent_key: str, parent: Record | None) -> str:
    if parent and not parent.lane.startswith(lanes.CANCELLED):
        return f"a job above its parent {job_id(parent_key)} was cancelled or deleted"
    return f"its parent {job_id(parent_key)} was {'cancelled' if parent else 'deleted'}"


def _cancel(change: Change, child: Record, reason: str) -> None:
    if not (data := read_or_fail(change, child)):
        return
    if has_ended(child):
        if data.children:  # a person may have retried one of those since
            change.orphans[child.key] = data.children
    elif lanes.state_of(child.lane) == "running":
        data.cancel = True  # only its runner may move it
        amend(change, child, data)
    else:
        data.error = f"Cancelled, since {reason}"
        move(change, "cancel", child, data, change.now)
