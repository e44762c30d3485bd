"""The states of a job, and the one function that moves it between them.

`move` writes the job and notes what follows from the move. `changes.change_jobs` then carries that out for
all the jobs of a transaction together. Only a claim goes around this: the store moves jobs to a runner's
lane by itself, and nothing follows from it.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

from pseudocron.model import lanes
from pseudocron.model.errors import WrongState
from pseudocron.model.job import ON_ABORT, Children, JobData, job_id
from pseudocron.model.record import FOREVER, Record, to_body
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import Transaction

ParentNews = Literal["done", "failed", "deleted", "retried"]
_LANES = {
    "done": lanes.DONE,
    "failed": lanes.FAILED,
    "review": lanes.REVIEW,
    "cancelled": lanes.CANCELLED,
    "deleted": lanes.CANCELLED,  # never written
}
_ABORTED = "failed", "cancelled", "deleted"
ENDED = "done", "failed", "cancelled"
_NEWS: dict[str, ParentNews] = {
    "done": "done",
    "deleted": "deleted",
    "failed": "failed",
    "cancelled": "failed",
}


class Transition(NamedTuple):
    sources: tuple[str, ...]
    target: str


TRANSITIONS = {
    # By a runner.
    "block": Transition(("running",), "waiting"),
    "unblock": Transition(("waiting",), "waiting"),
    "requeue": Transition(("running",), "waiting"),
    "suspend": Transition(("running",), "waiting"),
    "succeed": Transition(("running",), "done"),
    "ask": Transition(("running",), "review"),
    "fail": Transition(("waiting", "running"), "failed"),
    # By a runner or a person.
    "cancel": Transition(("waiting", "running", "review"), "cancelled"),
    # By a schedule that has too many of these.
    "discard": Transition(("failed", "review"), "cancelled"),
    # By a person.
    "run": Transition(("waiting",), "waiting"),
    "retry": Transition(("failed", "cancelled"), "waiting"),
    "approve": Transition(("review",), "waiting"),
    "reject": Transition(("review",), "cancelled"),
    "delete": Transition(("waiting", "done", "failed", "review", "cancelled"), "deleted"),
}


class FreedSlot(NamedTuple):
    """A job has left its place under a concurrency limit, or its place at the front of the line for one."""

    hook: str
    slot: str
    holder: str  # the job's key, if it held the place or had room kept for it
    queue: str
    priority: int


class Change(Transaction):
    """A transaction on jobs, with what their moves have left to do."""

    def __init__(self, store: Store, now: int, known: Iterable[Record] = (), *, repeat: bool = False) -> None:
        super().__init__(store, known, repeat=repeat)
        self.now = now
        self.freed_slots: list[FreedSlot] = []
        self.freed_keys: list[tuple[Record, JobData]] = []  # jobs with a unique key that have ended
        self.expiries: dict[str, int] = {}  # by job key: its new expiry, or 0 for none
        self.parent_news: dict[str, ParentNews] = {}  # by job key
        # By their parent's key: each one's key, with 1 if it has ended and -1 if it was retried.
        self.ended_children: dict[str, list[tuple[str, int]]] = {}
        self.orphans: dict[str, Children] = {}  # those to be cancelled, by their parent's key
        self.moved_edges = False  # a read of the store would miss those
        self.requeued_debounced: list[str] = []
        self.cancelled: list[Record] = []
        self.aborted: dict[str, tuple[Record, JobData, str]] = {}  # by job key, with the state that it got


class ExtraWrite(Protocol):
    """What is stored with a new job or with an outcome, in the same write or not at all."""

    adds_jobs: bool  # so runners are to be woken

    @property
    def keys(self) -> Sequence[str]:
        """The records that `apply` reads."""

    @property
    def expected(self) -> Sequence[Record]:
        """Some of those as they probably are, which `apply` writes. A wrong one only repeats the write."""

    def apply(self, change: Change, record: Record, data: JobData) -> None:
        """Called again if the write is repeated. It must not raise, since other jobs share the write."""


def check(name: str, record: Record) -> None:
    sources = TRANSITIONS[name].sources
    if (state := lanes.state_of(record.lane)) not in sources:
        allowed = " or ".join(sources)
        raise WrongState(f"Cannot {name} job {job_id(record.key)}: its state is {state}, not {allowed}")


def move(change: Change, name: str, record: Record, data: JobData, at: int, *, slot: str = "") -> Record:
    """Apply one of `TRANSITIONS`, and return the job's new record.

    `at` is when it is next due or, if it does not wait, when it ended. `slot` is the one that blocks it.
    """
    sources, state = TRANSITIONS[name]
    if lanes.state_of(record.lane) not in sources:
        check(name, record)
    if state == "waiting" or state == "review":
        state, at = _unless_stopped(change, state, data, at)
    if state != "done" and record.lane.startswith(lanes.RUNNING):
        data.claims += 1
    if data.reserves and state != "waiting":
        data.holds, data.reserves = data.holds + data.reserves, ()
    if data.holds:
        change.freed_slots += [FreedSlot(data.hook, held, record.key, "", 0) for held in data.holds]
        data.holds = ()
    if data.slot and (slot or state != "waiting"):
        leave_line(change, data)
    if state == "waiting":
        data.started, data.doomed = 0, False
        if data.request_until > change.now:
            at = max(at, data.request_until)
        lane = blocked_lane(data, slot) if slot else waiting_lane(data, at, change.now)
        if has_expired(data, change.now):
            change.expiries[record.key] = data.expires  # its entry may have been dropped while it ran
    else:
        lane = lanes.name(_LANES[state], data.hook)
    data.cancel = data.at_most_once = data.started_as_suspect = data.schedule_stopped = False
    data.deadline = 0
    if state == "cancelled":
        # Cancelling revokes approvals, so a retried job must ask again.
        data.approval, data.approved_steps = "", ()
    moved = change.put(record.key, lane, at, to_body(data))
    if state == "deleted":
        change.delete(record.key)
    if state == "cancelled":
        change.cancelled.append(moved)
    if ON_ABORT in data.meta and state in _ABORTED and lanes.state_of(record.lane) not in ENDED:
        change.aborted[record.key] = moved, data, state
    if data.parent or data.children:
        _note_for_family(change, state, record, data)
    if state != "waiting" and (data.expires or data.unique or data.dependants):
        _note_end(change, state, record, moved, data)
    elif name == "retry" and data.dependants:
        change.parent_news[record.key] = "retried"
    return moved


def _unless_stopped(change: Change, state: str, data: JobData, at: int) -> tuple[str, int]:
    """A job that must not run again ends, instead of waiting."""
    if data.cancel:
        data.error = data.error or "Cancelled"
        return "cancelled", change.now
    if state == "waiting" and data.schedule_stopped:
        data.error = f"Its schedule was paused or deleted. {data.error}".strip()
        return "cancelled", change.now
    return state, at


def _note_for_family(change: Change, state: str, before: Record, data: JobData) -> None:
    ended = (state in (*ENDED, "deleted")) - (lanes.state_of(before.lane) in ENDED)
    if data.parent and ended:
        change.ended_children.setdefault(data.parent, []).append((before.key, ended))
    if data.children and state in ("cancelled", "deleted"):
        change.orphans[before.key] = data.children


def _note_end(change: Change, state: str, before: Record, moved: Record, data: JobData) -> None:
    if data.expires:
        change.expiries[moved.key] = 0
    if data.unique and state != "review":
        change.freed_keys.append((moved, data))
    if data.dependants and state in _NEWS and not before.lane.startswith(lanes.DONE):
        change.parent_news[moved.key] = _NEWS[state]


def amend(change: Change, record: Record, data: JobData) -> Record:
    """Write a job's data, and leave it in its state."""
    return change.put(record.key, record.lane, record.at, to_body(data))


def leave_line(change: Change, data: JobData) -> None:
    """For a job that was next in line for a limit's key, and does not take its turn."""
    change.freed_slots.append(FreedSlot(data.hook, data.slot, "", data.queue, data.priority))
    data.slot = ""


def has_expired(data: JobData, at: int) -> bool:
    return 0 < data.expires <= at


def due_time(record: Record, data: JobData, now: int) -> int:
    """For a job that was claimed, blocked or held. A clock that has stepped back must not delay it."""
    was_delayed = data.due > data.created
    return record.at if was_delayed else min(record.at, now)


def own_time(record: Record, data: JobData, now: int) -> int:
    """When a waiting job is due, apart from its wait for the request that queued it."""
    if record.at != data.request_until:
        return record.at
    return data.due or min(data.created, now)


def wait_for_requests(data: JobData, requests: dict[str, int], now: int) -> None:
    """Set the requests that a job waits for. A debounce's longest wait bounds that wait too."""
    data.requests = {one: until for one, until in requests.items() if until > now} or None
    data.request_until = min(max(requests.values()), data.debounce_until or FOREVER) if data.requests else 0


def waiting_lane(data: JobData, at: int, now: int) -> str:
    if data.blockers:
        return lanes.name(lanes.HELD, data.hook)
    mode = lanes.RESERVED if data.reserves else ""
    if data.suspect:
        mode = lanes.REPEAT_SUSPECT if data.repeat_suspect else lanes.SUSPECT
    return lanes.name(lanes.DELAYED if at > now else lanes.READY, data.hook, data.queue, data.priority, mode)


def blocked_lane(data: JobData, slot: str) -> str:
    return lanes.name(lanes.BLOCKED, data.hook, data.queue, data.priority, slot)
