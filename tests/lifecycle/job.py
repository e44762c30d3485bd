"""A job in the model."""

from dataclasses import dataclass, field, fields
from math import inf

ENDED = ("done", "failed", "cancelled")
_RELATIVES = ("parents", "mapped_by", "children")


@dataclass(eq=False)
class Job:
    id: str
    task: str
    due: float
    account: str = ""  # its key, for each option that takes one
    cost: int = 1
    tags: tuple = ()
    meta: dict = field(default_factory=dict)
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
    wait: str | None = None  # the name of its unfinished sleep, wait or map
    wait_until: float = inf
    messages: list = field(default_factory=list)  # name and value
    mapped_by: "Job | None" = None
    maps: dict = field(default_factory=dict)  # by name: how it called each
    children: dict = field(default_factory=dict)  # by the same
    failed_map: str | None = None  # whose `ChildFailed` it did not catch
    run_again: bool = False  # it was retried, and its failed children have yet to be
    was_keyed: bool = False  # before a deploy, so it may still be in that key's line
    asks_again_by: float = 0  # the old rate may delay it until then
    passed_over: int = 0  # turns that another fair key has had since this one's last

    def __repr__(self):
        details = {one.name: getattr(self, one.name) for one in fields(self) if one.name not in _RELATIVES}
        return str({name: value for name, value in details.items() if value and value != inf})

    def finish_step(self, name, result, failed):
        """The failures that it has caught so far are stored with the step."""
        self.steps[name], self.cut_offs = result, 0
        self.caught |= failed

    @property
    def has_ended(self):
        return self.state in ENDED

    @property
    def all_children(self):
        return [child for children in self.children.values() for child in children]

    @property
    def blocked(self):
        if self.run_if == "done":
            return any(parent.state != "done" for parent in self.parents)
        return not self.released

    @property
    def needless(self):
        return self.run_if == "failed" and self.released and not self.parent_failed


def args_and_options(account, options):
    """A job's cost is drawn with its options, and is one of its args."""
    options = dict(options)
    return {"account": account, "cost": options.pop("cost", 1)}, options


def modelled(model, job_id, task, account, options, parents=()):
    """The model's job for one that the product has just stored."""
    options = dict(options)
    due = model.clock() + options.pop("delay", 0)
    options["expires"] = due + options.get("expires", model.tasks[task].get("expires", inf))
    return Job(job_id, task, due, account, parents=[*parents], **options)
