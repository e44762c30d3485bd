"""Adding jobs."""

from collections.abc import Callable, Sequence
from copy import copy

import msgspec

from pseudocron.jobs import dependencies, indexes, outcomes, steps, turns, unique
from pseudocron.jobs.changes import commit_change
from pseudocron.jobs.transitions import Change, ExtraWrite, blocked_lane, waiting_lane
from pseudocron.jobs.usage import Need, key_of
from pseudocron.model import lanes
from pseudocron.model.errors import Fail
from pseudocron.model.job import KEY, JobData
from pseudocron.model.limit import TaskLimit
from pseudocron.model.policy import Policy
from pseudocron.model.record import Record, ids_from, new_id, to_body
from pseudocron.stores.protocol import Store

Drafter = Callable[[JobData, Sequence[str]], list[Record]]

_FIRST_REV = 1  # a new id collides with nothing, so any revision will do


def new_job(hook: str, policy: Policy, now: int, due: int = 0) -> JobData:
    """A job with its task's defaults."""
    data = JobData(hook, now, policy.queue, policy.priority, due)
    if policy.expires:
        data.expires, data.expires_after = (due or now) + policy.expires, policy.expires
    return data


def set_due(data: JobData, due: int) -> None:
    """For a new job, whose task's `expires` counts from when it is due."""
    if data.expires:
        data.expires += due - (data.due or data.created)
    data.due = due or 1  # 0 would mean "at its creation"


def draft(data: JobData, payloads: Sequence[str]) -> list[Record]:
    """Records for jobs that differ only in their args. They have consecutive ids, and are not stored yet."""
    at = data.request_until or data.due or data.created
    lane, body = waiting_lane(data, at, data.created), to_body(data)
    if len(payloads) == 1:
        return [Record(KEY + new_id(), lane, at, body, payloads[0], _FIRST_REV)]
    ids = ids_from(new_id(spare=len(payloads)), range(len(payloads)))
    return [
        Record(KEY + one, lane, at, body, args, _FIRST_REV) for one, args in zip(ids, payloads, strict=True)
    ]


class _DraftWithExtra(Record, kw_only=True):
    extra: ExtraWrite


def draft_with(extra: ExtraWrite, data: JobData, payloads: Sequence[str]) -> list[Record]:
    """`draft`, for jobs that are each stored in one write with `extra`."""
    return [_DraftWithExtra(*msgspec.structs.astuple(one), extra=extra) for one in draft(data, payloads)]


class FirstMessages:
    """A `Drafter` of jobs that start with these messages, which are names and encoded values."""

    keys, expected, adds_jobs = (), (), False

    def __init__(self, messages: Sequence[tuple[str, str]]) -> None:
        self._messages = messages

    def __call__(self, data: JobData, payloads: Sequence[str]) -> list[Record]:
        data.messages = len(self._messages)
        return draft_with(self, data, payloads)

    def apply(self, change: Change, record: Record, data: JobData) -> None:
        numbered = enumerate(self._messages, 1)
        change.put_all(steps.new_message(record.key, number, *message) for number, message in numbered)


def sort_by_key(data: JobData, drafts: list[Record], policy: Policy) -> None:
    """Put many new jobs in the lanes of their keys, so that other keys do not queue behind them."""
    if len(drafts) < 2:
        return
    if limit := next((one for one in policy.limits if one.key), None):
        _block_behind_first(data, drafts, limit)
    elif policy.fair_key and drafts[0].lane.startswith(lanes.READY):
        turns.sort_drafts(data, drafts, policy)


def _block_behind_first(data: JobData, drafts: list[Record], limit: TaskLimit) -> None:
    first: dict[str, Record] = {}
    blocked: dict[str, str] = {}
    for record in drafts:
        try:
            slot = Need(limit, key_of(limit, record.payload, data.spread)).slot_for(data.hook)
        except Fail:
            continue  # a runner tries again, in the app's context
        if first.setdefault(slot, record) is not record:
            record.lane = blocked.get(slot) or blocked.setdefault(slot, blocked_lane(data, slot))
    for slot in blocked:
        first[slot].body = to_body(msgspec.structs.replace(data, slot=slot))


def entries(data: JobData, drafts: list[Record]) -> list[Record]:
    """The records that list new jobs elsewhere than in their lane."""
    found = []
    if data.expires:
        found += [outcomes.expiry_entry(one.key, data.expires) for one in drafts]
    if data.tags or data.unique:
        found += [entry for one in drafts for entry in indexes.entries(one.key, data)]
    if len(drafts) > 1 and lanes.is_fair_line(drafts[0].lane):
        found += turns.turns_for(drafts)
    return found


def insert(
    store: Store, data: JobData, drafts: list[Record], parents: Sequence[str] = ()
) -> tuple[list[Record], list[Record]]:
    """Store the drafts in one write. Returns their records, and those of the jobs that this cancelled.

    A draft whose unique key is held gives way to the holder's record.
    """
    plain = not parents and not data.unique and data.run_if == "done"
    plain = plain and not (drafts and isinstance(drafts[0], _DraftWithExtra))
    if plain and store.write(drafts + entries(data, drafts), (), (), _FIRST_REV):
        return drafts, []

    def work(change: Change) -> list[Record]:
        if drafts and (plain or change.repeat) and change.get(drafts[0].key):
            return drafts  # stored by a try whose reply was lost
        return stage(change, data, drafts, parents)

    return commit_change(store, lambda: data.created, work)


def stage(change: Change, data: JobData, drafts: list[Record], parents: Sequence[str] = ()) -> list[Record]:
    """Add the drafts to a transaction."""
    earlier = ""
    extras = {one.key: one.extra for one in drafts if isinstance(one, _DraftWithExtra)}
    if data.unique and drafts and (holder := unique.holder_of(change, data, data.created)):
        if not data.debounced:
            return [holder]
        if merged := unique.debounce(change, holder, data, drafts[0].payload):
            return [merged]
        if lanes.state_of((change.get(holder.key) or holder).lane) in ("waiting", "running", "review"):
            # It follows the holder, so that the older args are never the last to take effect.
            data, parents = msgspec.structs.replace(data, run_if="ended"), [holder.key]
            earlier = holder.key
    if parents:
        data, drafts = _wait_for_parents(change, data, drafts, parents)
    if data.unique and drafts:
        unique.take(change, drafts[0].key, data, earlier)
    change.put_all(entries(data, drafts))
    stored = []
    for one in drafts:
        record = change.put(one.key, one.lane, one.at, one.body, one.payload)
        if data.run_if == "failed" and not parents:
            record = dependencies.cancel_for_good(change, record, copy(data), dependencies.NOTHING_FAILED)
        if extra := extras.get(one.key):
            (change.load if change.repeat else change.assume_absent)(extra.keys)
            extra.apply(change, record, data)
        stored.append(record)
    return stored


def _wait_for_parents(
    change: Change, data: JobData, drafts: list[Record], parents: Sequence[str]
) -> tuple[JobData, list[Record]]:
    done = dependencies.succeeded(change, parents)
    if data.run_if == "failed":
        done = set()  # a runner counts them, and cancels the job if none has failed
    data = msgspec.structs.replace(data, parents=len(parents), blockers=len(parents) - len(done))
    for record in drafts:
        dependencies.add_edges(change, record.key, data, parents, done)
    body = to_body(data)
    return data, [
        Record(one.key, waiting_lane(data, one.at, data.created), one.at, body, one.payload) for one in drafts
    ]
