"""A job in the model."""

from dataclasses import dataclass, field, fields
from math import inf


@dataclass(eq=False)
class Job:
    id: str
    task: str
    due: float
    account: str = ""  # the concurrency key and the rate key, if its task has those
    queue: str = "default"
    priority: int = 0
    max_attempts: int | None = None
    expires: float = inf
    unique: str | None = None
    unique_for: float = 0
    parents: list = field(default_factory=list)
    run_if: str = "done"
    debounced: bool = False
    debounce_until: float = inf
    next_tick: float = inf  # for the run of a schedule, until a person takes it over
    is_run: bool = False  # of the schedule or event that is named as its task

    state: str = "waiting"
    attempts: int = 0
    steps: dict = field(default_factory=dict)
    caught: set = field(default_factory=set)  # items whose step's failure is stored
    unmatched: tuple | None = None  # it is in review for this item's step, and whether that had finished
    approved_steps: set = field(default_factory=set)  # of the same
    cut_offs: int = 0
    result: object = None
    asked: bool = False  # it is in review because it raised NeedsReview
    approval: object = None
    started: float = 0
    ended: float = 0
    cancel_asked: bool = False
    schedule_stopped: bool = False
    has_run: bool = False
    was_interrupted: bool = False
    suspect: bool = False
    deaths: int = 0
    retries: int = 0
    released: bool = False  # its parents have all ended, and what they do next no longer counts
    parent_failed: bool = False
    doomed: bool = False  # it was cancelled because it can never run
    wait: str | None = None  # the name of its unfinished sleep or wait_for
    wait_until: float = inf
    messages: list = field(default_factory=list)  # name and value

    def __repr__(self):
        details = {one.name: getattr(self, one.name) for one in fields(self) if one.name != "parents"}
        return str({name: value for name, value in details.items() if value and value != inf})

    @property
    def blocked(self):
        if self.run_if == "done":
            return any(parent.state != "done" for parent in self.parents)
        return not self.released

    @property
    def needless(self):
        return self.run_if == "failed" and self.released and not self.parent_failed
