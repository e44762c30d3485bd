"""The names of lanes. A record's lane says what it is and what state it is in.

Everything that decides what runs next is under `LIVE`, so that one query reads it all.
"""

from functools import lru_cache
from typing import NamedTuple, cast
from urllib.parse import unquote

from pseudocron.model.job import State

LIVE = "live|"

# Jobs that have yet to end; `at` is when they are due.
READY = "live|ready|"  # hook, queue, priority, mode; due whatever the clock says
DELAYED = "live|delayed|"  # hook, queue, priority, mode; due at their time
BLOCKED = "blocked|"  # hook, queue, priority, slot; they wait for room under a key's limit, or for its turn
HELD = "held|"  # hook; they wait for other jobs
RUNNING = "live|running|"  # the runner's token

# Jobs that have ended or wait for a person, and attempts that did not succeed; `at` is when.
DONE = "done|"  # hook, as in the next four
FAILED = "failed|"
REVIEW = "review|"
CANCELLED = "cancelled|"
ATTEMPTS = "attempt|"

# What a runner must know or act on.
RUNNERS = "live|runner"  # at = when the lease ends
PAUSED = "live|paused|"  # "hook" or "queue", name
CLOSED_LIMITS = "live|limit|"  # owner, tag; at = when a limit without a key lets the next job start
RESERVED_LIMITS = "live|reservedlimit|"  # the same, while its room is kept for one job
# The keys that have blocked jobs. Owner, tag and, for a shared limit, the hooks of those jobs.
KEY_LIMITS = "live|keylimit|"  # at = when to let some in
HOLDS = "live|hold|"  # a limit's name; at = until when nothing under it starts
NEXT_TURNS = "live|turn|"  # hook, queue, priority, ""; fair keys with waiting jobs; at = their last turn
FIRST_TURNS = "live|first-turn|"  # the same, for keys that have had none; at = when their first job was due
TURNS = (NEXT_TURNS, FIRST_TURNS)
ORPHANS = "live|orphans|"  # the children's hook; cancelled parents whose children have yet to be cancelled
EXPIRIES = "live|expiry"  # at = when a job expires
NEW_EDGES = "live|edge"  # dependencies that their parents do not know of yet
RELEASES = "live|news"  # parents whose dependants have yet to be told
NO_PROCESS = "live|no-process|"  # a pool of processes, hook or nothing; at = until when none is started
EVENTS = "live|schedule|"  # hook; at = the next tick
TASK_SCHEDULES = "live|task-schedule|"  # the same
SCHEDULED = (EVENTS, TASK_SCHEDULES)

DECLARED = "schedule"  # schedules that the code or the settings file declares; at = the next tick
EVENT_INDEX = "event-index|"  # digest of a hook and args
STEPS = "step|"  # job key; at = the step's number
MESSAGES = "message|"  # job key, name; at = the message's number
AWAIT_SUCCESS = "after|"  # the parent's key, as in the next three: edges to its dependants
AWAIT_END = "after-end|"
SAW_FAILURE = "after-failed|"
RESOLVED = "after-done|"
BY_UNIQUE_KEY = "tag|"  # its digest, as in the next: entries that list jobs; at = the job's creation
BY_TAG = "tagged|"
OPTIONS = "option"
EXPIRING = "expiring"  # anything that may be deleted once `at` has passed
KEPT = "kept"  # anything that is only ever read by key

# What format 1 writes, until `migration` has moved it.
OLD_WAITING = "live|wait|"  # hook, queue, priority, mode
OLD_RUNNING = "live|run|"
OLD_EVENTS = "live|event|"
OLD_LIMITS = "live|gate|"
OLD_RELEASES = "live|release"  # apart from ours, which format 1 would take for successes

# What 0.2.0 writes when it moves work to job processes. Both are ignored.
MOVED = "live|moved|"  # hook; at = when the record may be deleted
MOVED_MODE = "isolated,"  # stands before a lane's mode

# A mode is nothing, or one of these for jobs that start one by one after a crash.
SUSPECT = "suspect"
REPEAT_SUSPECT = "repeat-suspect"
RESERVED = "reserved"  # or this, for a job that a limit keeps room for
FAIR_SLOT = "turn-"  # in a `BLOCKED` lane, starts the slot of a fair key

STATES: dict[str, tuple[str, ...]] = {
    "waiting": (READY, DELAYED, BLOCKED, HELD, OLD_WAITING),
    "running": (RUNNING, OLD_RUNNING),
    "done": (DONE,),
    "failed": (FAILED,),
    "review": (REVIEW,),
    "cancelled": (CANCELLED,),
}


class Waiting(NamedTuple):
    """What the jobs in a `READY`, `DELAYED` or `BLOCKED` lane have in common."""

    hook: str
    queue: str
    priority: int
    mode: str


@lru_cache(maxsize=4096)
def name(prefix: str, *parts: str | int) -> str:
    return prefix + "|".join([str(part).replace("%", "%25").replace("|", "%7C") for part in parts])


def parts(prefix: str, lane: str) -> list[str]:
    found = lane[len(prefix) :].split("|")
    return [unquote(part) for part in found] if "%" in lane else found


def waiting(lane: str) -> Waiting:
    hook, queue, priority, mode = parts("", lane)[-4:]
    return Waiting(hook, queue, int(priority), mode.removeprefix(MOVED_MODE))


def is_fair_line(lane: str) -> bool:
    return lane.startswith(BLOCKED) and lane.rpartition("|")[2].startswith(FAIR_SLOT)


@lru_cache(maxsize=4096)
def state_of(lane: str) -> State:
    return cast(
        State, next((state for state, prefixes in STATES.items() if lane.startswith(prefixes)), "waiting")
    )
