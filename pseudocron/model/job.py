"""What is stored about a job and its attempts. Times are microseconds."""

from typing import Literal, TypeAlias

from msgspec import field

from pseudocron.model.record import Body, ids_from, is_from, reader

TASK_PREFIX = "my_execute_task_"
KEY = "job:"
ON_ABORT = "pseudocron.on_abort"  # a key of a job's meta; see jobs/aborts.py
MAX_ERROR = 16_000  # characters of error text or traceback that are kept
KEPT_ATTEMPTS = 100  # per job, so that one that retries for ever stays bounded
KEPT_DECISIONS = 100  # the same, for retries, approvals and so on
NO_RETRY = 1  # as a run's `next_tick`: a time that has always passed

OutcomeKind = Literal[
    "done",
    "error",  # an exception: costs an attempt
    "retry",  # the job raised Retry
    "review",
    "suspended",  # it sleeps, or waits for a message
    "cancelled",
    "expired",
    "interrupted",  # handed back at a shutdown
    "lost",  # its runner died
]
State: TypeAlias = Literal["waiting", "running", "done", "failed", "review", "cancelled"]
RunIf: TypeAlias = Literal["done", "failed", "ended"]
Progress: TypeAlias = tuple[float, float | None, str]


class Wait(Body):
    name: str
    until: int
    message: bool = False  # it waits for a message of this name, and does not just sleep
    any_of: tuple[str, ...] = ()  # or for one of several messages
    children: bool = False  # or for the children of a map

    @property
    def messages(self) -> tuple[str, ...]:
        """The names of those that end it."""
        return self.any_of or ((self.name,) if self.message else ())

    @property
    def words(self) -> str:
        if self.children:
            return f"Waits for its children: {self.name}"
        if self.any_of:
            return f"Waits for the message {' or '.join(map(repr, sorted(self.any_of)))}"
        return f"Waits for the message {self.name!r}" if self.message else f"Sleeps: {self.name}"


class Batch(Body):
    """The children of one map. Their ids are consecutive, so this is all that it takes to find them."""

    hook: str
    first: str
    count: int

    def job_keys(self, start: int = 0, stop: int | None = None) -> list[str]:
        return [KEY + one for one in ids_from(self.first, range(self.count)[start:stop])]

    def has(self, job_key: str) -> bool:
        return is_from(self.first, self.count, job_key.removeprefix(KEY))


class Children(Body):
    """What a parent knows of its children."""

    latest: Batch  # of the map that it last waited for
    unended: int = 0  # of that batch
    has_others: bool = False  # it has more batches, which its steps name
    run_again: bool = False  # its retry is to queue the failed and cancelled ones again


class JobData(Body):
    """The body of a job's record. The record's payload holds the args."""

    # Set at the enqueue.
    hook: str
    created: int
    queue: str = "default"
    priority: int = 0
    due: int = 0  # when the job first became due, if not at its creation
    max_attempts: int = 0  # 0: the handler's policy decides
    timeout: int = 0  # the same
    expires: int = 0
    expires_after: int = 0  # if that was given as a span
    unique: str = ""
    unique_for: int = 0
    debounced: bool = False
    debounce_until: int = 0  # the latest that further enqueues can put it off to
    args: str = ""  # in place of the payload, from a debounced enqueue or an edit; only short ones
    args_key: str = ""  # the record that holds longer ones
    meta: str = ""  # encoded
    tags: tuple[str, ...] = ()
    request_until: int = 0  # the latest that it waits for the request that queued it; 0 once released
    requests: dict[str, int] | None = None  # for a unique job, that time for each request, by its id
    context: dict[str, str] | None = None  # what the framework had active then, such as a language
    spread: bool = False  # each of the args is one positional parameter, as for events

    # For the run of a schedule or an event.
    schedule: str = ""  # the name of its schedule, unless that is an event
    schedule_key: str = ""  # of its schedule's record, unless no tick was to follow this run
    next_tick: int = 0  # retries end here
    schedule_stopped: bool = False  # it was paused or deleted during this attempt, so no other follows

    # Dependencies.
    parents: int = 0
    run_if: RunIf = "done"
    blockers: int = 0  # parents that it still waits for
    failed_parents: int = 0
    dependants: bool = False
    doomed: bool = False  # cancelled, since its `run_if` can no longer hold

    # Maps.
    parent: str = ""  # the key of the job whose map queued it
    children: Children | None = None

    # Limits. jobs/usage.py says what a slot is.
    slot: str = ""  # while it is next in line there
    holds: tuple[str, ...] = field(default=(), name="gates")  # the slots where it counts as running
    reserves: tuple[str, ...] = ()  # the slots of the limits that keep room for it

    # Attempts.
    attempts: int = 0  # how many are spent
    retries: int = 0  # how often it has raised Retry
    attempt_records: int = field(default=0, name="noted")
    claims: int = 0  # how many have ended, which tells one claim by a runner from its next
    started: int = 0
    ready: int = 0  # when the attempt that succeeded was due
    passed: tuple[str, ...] = ()  # callbacks that a retry skips
    logs: tuple[int, ...] = ()  # the attempts that have a log, by their place in its history
    progress: Progress | None = None
    approval: str = ""  # encoded, as is `result`
    result: str = ""  # only a short one
    result_key: str = ""  # the record that holds a longer one
    error: str = ""
    cancel: bool = False  # asked of a running job
    at_most_once: bool = field(default=False, name="once")  # started, and only a person may start it again
    decisions: int = 0  # how many times it was retried, approved, cancelled and so on

    # Steps and waits.
    steps: int = 0  # how many have a record
    unmatched_step: str = ""  # the key of the stored step that it is in review for
    approved_steps: tuple[str, ...] = ()  # keys of those that a use with other arguments may take
    wait: Wait | None = None  # the sleep or wait_for that it is in
    messages: int = 0  # how many it has been sent

    # Crashes and shutdowns.
    suspect: bool = False  # its runner died while holding it
    repeat_suspect: bool = False  # and again, while it ran beside other suspects
    started_as_suspect: bool = field(default=False, name="on_trial")
    deaths: int = 0  # crashes that it was blamed for
    interruptions: int = 0
    cut_offs: int = 0  # shutdowns that stopped it in a thread since it last finished a step
    deadline: int = 0  # when the running attempt reaches a hard time limit

    @property
    def name(self) -> str:
        return self.hook if self.spread else self.hook.removeprefix(TASK_PREFIX)

    @property
    def awaits_children(self) -> bool:
        return self.wait is not None and self.wait.children


class AttemptData(Body):
    """An attempt that did not succeed. The one that does is the job's own record."""

    job: str
    number: int
    started: int
    outcome: OutcomeKind
    error: str = ""
    traceback: str = ""
    step: str = ""  # the name of the step that raised the error


read_job = reader(JobData)
read_attempt = reader(AttemptData)


def job_id(key: str) -> str:
    return key.removeprefix(KEY)


def attempt_key(key: str, index: int) -> str:
    return f"attempt:{job_id(key)}:{index % KEPT_ATTEMPTS}"


def attempt_keys(key: str, data: JobData) -> list[str]:
    count = data.attempt_records
    return [attempt_key(key, index) for index in range(max(0, count - KEPT_ATTEMPTS), count)]


def decision_key(key: str, index: int) -> str:
    return f"decision:{job_id(key)}:{index % KEPT_DECISIONS}"


def decision_keys(key: str, data: JobData) -> list[str]:
    count = data.decisions
    return [decision_key(key, index) for index in range(max(0, count - KEPT_DECISIONS), count)]


def storable(text: str, limit: int = MAX_ERROR) -> str:
    """Any text, cut in the middle to `limit`, since a traceback's two ends say the most."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} … [{len(text) - limit} characters cut] … {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
