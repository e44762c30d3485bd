"""Fair keys: the jobs of each key wait in a line of their own, and the lines take turns.

An enqueue reads nothing, and any process may make one. So a job arrives in an ordinary lane, and a runner
sorts it into its key's line. A line with jobs has a turn record, and those are in the order of their turns.
A bulk enqueue sorts its own jobs. It cannot read the turn records, so it adds its own, which a claim merges.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice, zip_longest

import msgspec

from pseudocron.jobs.transitions import Change, blocked_lane
from pseudocron.jobs.usage import read_from_args
from pseudocron.model import lanes
from pseudocron.model.errors import Fail
from pseudocron.model.job import JobData, job_id
from pseudocron.model.policy import Policy
from pseudocron.model.record import FOREVER, Record, digest, to_body
from pseudocron.stores.protocol import Store

_CHUNK = 500
_NEWEST = 50  # arrivals that are looked at ahead of the rest
_SPARE_LINES = 8  # a claim reads more lines than it needs, since some may be empty by now


def slot_of(policy: Policy, args: str, spread: bool, refused: Callable[[Fail], None] | None = None) -> str:
    """Jobs whose args give no key share one line."""
    assert policy.fair_key
    try:
        return lanes.FAIR_SLOT + digest(ascii(read_from_args("fair_key", policy.fair_key, args, spread)))
    except Fail as error:
        if refused:
            refused(error)
        return lanes.FAIR_SLOT


@lru_cache(maxsize=4096)
def _turn_key(line: str) -> str:
    return f"turn:{digest(line)}"


def line_of(turn: Record) -> str:
    return msgspec.json.decode(turn.body, type=str)


def _turns_lane(prefix: str, lane: str) -> str:
    """For the task, queue and priority of any lane of jobs or turns."""
    return lanes.name(prefix, *lanes.waiting(lane)[:3], "")


def first_turns_lane(lane: str) -> str:
    return _turns_lane(lanes.FIRST_TURNS, lane)


def sort_drafts(data: JobData, drafts: list[Record], policy: Policy) -> None:
    lines: dict[str, str] = {}
    for record in drafts:
        slot = slot_of(policy, record.payload, data.spread)
        record.lane = lines.get(slot) or lines.setdefault(slot, blocked_lane(data, slot))


def turns_for(drafts: list[Record]) -> list[Record]:
    """What is stored with drafts that `sort_drafts` has sorted."""
    firsts = {one.lane: one for one in reversed(drafts)}.values()
    lane = first_turns_lane(drafts[0].lane)
    return [Record(f"new-turn:{job_id(one.key)}", lane, one.at, to_body(one.lane)) for one in firsts]


def arrivals(store: Store, lane: str, now: int) -> tuple[list[Record], list[Record]]:
    """The first due jobs of a lane. If there are more, also the last, where a newcomer's would be."""
    due = FOREVER if lane.startswith(lanes.READY) else now
    first = [record for record in store.scan([lane], _CHUNK) if record.at <= due]
    if len(first) < _CHUNK:
        return first, []
    last = store.scan([lane], _NEWEST, after=(due, "~"), newest=True)  # "~" sorts after every key
    return first, [one for one in reversed(last) if (one.at, one.key) > (first[-1].at, first[-1].key)]


def sort(change: Change, first: list[Record], last: list[Record], lines: dict[str, str]) -> None:
    """Move arrivals to their `lines`, which are by job key. Of the `last`, only those of a new key."""
    change.load([*lines, *map(_turn_key, set(lines.values()))])
    first, last = ([one for one in some if one.key in lines] for some in (first, last))
    known = {lines[one.key] for one in first}
    new = [one for one in last if lines[one.key] not in known and not change.get(_turn_key(lines[one.key]))]
    since: dict[str, int] = {}
    for record in change.pick([one for one in first + new if _is_as_read(change, one)]):
        change.put(record.key, lines[record.key], record.at, record.body)
        since.setdefault(lines[record.key], record.at)
    for line, at in since.items():
        if turn := change.get(_turn_key(line)):
            change.touch(turn)  # a claim that has found the line empty must not delete this
        else:
            change.put(_turn_key(line), first_turns_lane(line), at, to_body(line))


def _is_as_read(change: Change, record: Record) -> bool:
    return (current := change.get(record.key)) is not None and current.rev == record.rev


class Rotation:
    """One runner's turns among the keys of one task, queue and priority.

    The key that has waited longest is next. But a newcomer would then wait behind thousands of keys, so
    every other turn goes to the newest key that has had none.
    """

    def __init__(self, lane: str) -> None:
        self._first, self._next = first_turns_lane(lane), _turns_lane(lanes.NEXT_TURNS, lane)
        self._spare = _SPARE_LINES
        self._last_turn = 0  # a time, which grows with each turn even if the clock does not
        # Claims in a row that served only those. A runner may start just one job, so the oldest is first.
        self._newcomers = 2

    def take(self, change: Change, room: int, into: str) -> list[str] | None:
        """Move up to `room` jobs to the lane `into`, and return their keys. None if no line is left."""
        newest = self._newest(change, room)
        oldest = change.scan([self._first, self._next], room + self._spare)
        if not oldest:
            return None
        lines = _merged(change, [*newest, *oldest])
        depth = room // max(len(lines), 1) + 2
        heads = _heads(change, list(lines), depth)
        rounds = (job for jobs in zip_longest(*heads.values()) for job in jobs if job)
        jobs = change.pick(list(islice(rounds, room)))
        # A line's place is that of its last job, so a round that was cut short goes on where it stopped.
        latest = max(self._last_turn, change.now, oldest[-1].at)
        turns = {job.lane: latest + place for place, job in enumerate(jobs, 1)}
        for job in jobs:
            change.put(job.key, into, job.at, job.body)
        # An empty line keeps its place until its next turn comes. Or a key that queues one job at a time
        # would be a newcomer each time.
        last = max([place for place, line in enumerate(lines) if line in turns], default=0)
        for place, (line, turn) in enumerate(lines.items()):
            has_lost_place = len(jobs) < room or (place < last and line not in turns)
            is_empty = len(heads[line]) < depth and not any(
                change.is_unchanged(job.key) for job in heads[line]
            )
            if is_empty and has_lost_place:
                change.delete(turn.key)
            elif line in turns:
                change.put(turn.key, self._next, turns[line], turn.body)
        self._spare = _SPARE_LINES if jobs else min(4 * self._spare, _CHUNK)
        self._last_turn = max(turns.values(), default=self._last_turn)
        self._newcomers = self._newcomers + 1 if newest and len(jobs) <= len(newest) else 0
        return [job.key for job in jobs]

    def _newest(self, change: Change, room: int) -> list[Record]:
        found = change.store.scan([self._first], (room + 1) // 2, newest=True, payloads=False)
        # A key that has only just come does not wait for the other kind of turn, unless that keeps happening.
        in_a_row = 2 if found and found[0].at >= self._last_turn else 1
        return change.remember(found) if room > 1 or self._newcomers < in_a_row else []


def _merged(change: Change, turns: Sequence[Record]) -> dict[str, Record]:
    """The one turn record of each line, in this order. One that a bulk enqueue added gives way to it."""
    named = {turn.key: line_of(turn) for turn in turns}
    change.load(map(_turn_key, named.values()))
    lines: dict[str, Record] = {}
    for turn in {turn.key: turn for turn in turns}.values():
        line = named[turn.key]
        if turn.key == (key := _turn_key(line)):
            lines[line] = turn
            continue
        change.delete(turn.key)
        if own := change.get(key):
            change.touch(own)  # the line has its place already
        else:
            lines[line] = change.put(key, turn.lane, turn.at, turn.body)
    return lines


def _heads(change: Change, lines: list[str], depth: int) -> dict[str, list[Record]]:
    found = defaultdict(list)
    for head in sorted(change.store.heads(lines, depth), key=lambda one: (one.at, one.key)):
        found[head.lane].append(head)
    return {line: change.remember(found[line]) for line in lines}
