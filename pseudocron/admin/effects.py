"""What an action does to jobs, in words: as a forecast before it is confirmed, and in its report."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec

from pseudocron.admin.jobs import Job, current_wait, get_jobs
from pseudocron.jobs import dependencies
from pseudocron.jobs.transitions import ENDED, TRANSITIONS
from pseudocron.model import lanes
from pseudocron.model.job import job_id
from pseudocron.monitor.display import plural
from pseudocron.runtime import Runtime

MAX_DEPENDANTS = 1000  # a forecast counts no further
_LANES_PER_READ = 200

SUMMARIES = {
    "retry": "A retried job runs again with all its attempts. Its finished steps are not repeated.",
    "run": "A job becomes due now, whatever its delay. Pauses and limits still hold.",
    "cancel": (
        "A running job stops at its next progress or step call, and may finish before that. "
        "You can retry a cancelled job."
    ),
    "delete": (
        "Args and history go too, and jobs that wait for a deleted job are cancelled. This cannot be undone."
    ),
    "approve": "An approved job runs again. Its finished steps are not repeated.",
    "reject": "A rejected job ends as cancelled. You can retry it.",
}


class Effect(NamedTuple):
    """What an action does to some jobs, beyond its summary. `{}` stands for their number, as in "3 jobs"."""

    forecast: str
    report: str = ""  # none for a refusal, which gives its own reason
    asks: bool = True  # it is more than an operator would expect of the action


EFFECTS = {
    "time-out": Effect(
        "This times out the wait of {}, as if no message had come: the code for a time-out runs, "
        "or the job fails if it has none.",
        "Timed out the wait of {}.",
    ),
    "wake": Effect("This ends the sleep of {} early, and the code after it runs.", "Ended the sleep of {}."),
    "wait again": Effect(
        "{} will go back to waiting for a message, since that wait has no time limit.",
        "{} will go back to waiting for a message, since that wait has no time limit.",
    ),
    "drop wait": Effect(
        "This ends the wait of {} for a message, and the code after it does not run.",
        "Ended the wait of {} for a message.",
    ),
    "wait for children": Effect(
        "{} will go back to waiting, since a map ends only when all its children have.",
        "{} will go back to waiting, since a map ends only when all its children have.",
    ),
    "cancel children": Effect(
        "This also cancels unfinished children: {}, and any children of those.",
        "Also cancelled unfinished children: {}.",
    ),
    "cancel dependants": Effect(
        "This also cancels what waits for a deleted job to succeed: {}, and any that wait for those.",
        "Also cancelled what waited for a deleted job: {}.",
    ),
    "hold dependants": Effect(
        "{} will go on waiting until the cancelled one is retried or deleted.",
        "{} will go on waiting until the cancelled one is retried or deleted.",
        asks=False,
    ),
    "fail map": Effect(
        "The parent of {} will get ChildFailed, once all its children have ended.",
        "The parent of {} will get ChildFailed, once all its children have ended.",
        asks=False,
    ),
    "break map": Effect(
        "The cancelled parent of {} will fail if it is retried, since its map needs every child.",
        "The cancelled parent of {} will fail if it is retried, since its map needs every child.",
    ),
    "skip parent": Effect(
        "{} will run although a job that it was to follow can never succeed.",
        "{} will run although a job that it was to follow can never succeed.",
    ),
    "needed": Effect(
        "{} will be refused, since a child is kept for its parent until that is done, cancelled or deleted.",
        asks=False,
    ),
    "held": Effect("{} will be refused, as still waiting for other jobs.", asks=False),
    "wrong state": Effect("{} will be refused, as in a state that does not allow it.", asks=False),
}


class Forecast(msgspec.Struct):
    """What an action will do to some jobs, and to others through them."""

    counts: dict[str, int] = {}  # by key of `EFFECTS`
    dependants: set[str] = set()  # their ids, since many parents may share one

    def add(self, others: Iterable["Forecast"], action: str) -> "Forecast":
        for other in others:
            for effect, number in other.counts.items():
                self.counts[effect] = self.counts.get(effect, 0) + number
            self.dependants.update(list(other.dependants)[: MAX_DEPENDANTS - len(self.dependants)])
        if self.dependants:
            self.counts["cancel dependants" if action == "delete" else "hold dependants"] = len(
                self.dependants
            )
        return self

    @property
    def must_ask(self) -> bool:
        return any(EFFECTS[effect].asks for effect in self.counts)

    @property
    def refused(self) -> int:
        return sum(number for effect, number in self.counts.items() if not EFFECTS[effect].report)

    @property
    def times_out(self) -> bool:
        return "time-out" in self.counts

    @property
    def sentences(self) -> list[str]:
        return [one.forecast.format(jobs) for one, jobs in _counted(self.counts)]

    @property
    def reported(self) -> list[str]:
        """The same, once it has happened."""
        return [one.report.format(jobs) for one, jobs in _counted(self.counts) if one.report]


def foresee(runtime: Runtime, jobs: Collection[Job], action: str) -> dict[str, Forecast]:
    """For each job, by id. `Forecast.add` sums them."""
    found, able, now = {}, [], runtime.now()
    for job in jobs:
        found[job.id] = Forecast()
        if job.state not in TRANSITIONS[action].sources:
            found[job.id].counts["wrong state"] = 1
        elif _is_readable(job):
            able.append(job)
            if effect := _on_its_wait(job, action, now):
                found[job.id].counts[effect] = 1
    if action not in ("cancel", "reject", "delete"):
        return found
    parents = get_jobs(runtime, list({job.parent_id for job in able if job.parent_id}))
    dependants = _dependants(runtime, [job for job in able if job.state != "done"])
    for job in able:
        forecast, effect = found[job.id], _on_its_parent(parents.get(job.parent_id or ""), action)
        if effect == "needed":
            forecast.counts = {effect: 1}
            continue
        if effect:
            forecast.counts[effect] = 1
        if job.data.children and job.data.children.unended:
            forecast.counts["cancel children"] = job.data.children.unended
        forecast.dependants = {one for one in dependants[job.id] if one not in found}
    return found


def _is_readable(job: Job) -> bool:
    """A damaged job can still be deleted."""
    try:
        return job.data is not None
    except msgspec.DecodeError:
        return False


def _on_its_wait(job: Job, action: str, now: int) -> str:
    wait = current_wait(job, now)
    if action == "retry":
        return "skip parent" if job.data.doomed and job.data.run_if == "done" else ""
    if action != "run":
        return "drop wait" if wait and wait.kind == "message" else ""
    if not wait:
        return "held" if job.data.blockers else ""
    if wait.kind == "message":
        return "time-out" if wait.until else "wait again"
    return "wake" if wait.kind == "sleep" else "wait for children"


def _on_its_parent(parent: Job | None, action: str) -> str:
    if parent is None or parent.state == "done":
        return ""
    if action == "delete":
        return "break map" if parent.state == "cancelled" else "needed"
    return "" if parent.state in ENDED else "fail map"


def _dependants(runtime: Runtime, jobs: list[Job]) -> Mapping[str, list[str]]:
    """By the id of each job, those of the jobs that wait for it to succeed."""
    # Until a runner has linked an edge, its parent does not know of it.
    reads, keys = [[lanes.NEW_EDGES]] * bool(jobs), {job.record.key for job in jobs}
    linked = [lanes.AWAIT_SUCCESS + job.record.key for job in jobs if job.data.dependants]
    reads += [linked[start : start + _LANES_PER_READ] for start in range(0, len(linked), _LANES_PER_READ)]
    records = (one for names in reads for one in runtime.store.scan(names, MAX_DEPENDANTS, payloads=False))
    edges = [dependencies.read_edge(record.body) for record in records]
    edges = [edge for edge in edges if edge.parent in keys and not edge.any_end]
    waiting, found = get_jobs(runtime, list({job_id(edge.child) for edge in edges})), defaultdict(list)
    for edge in edges:
        if (dependant := waiting.get(job_id(edge.child))) and dependant.state == "waiting":
            found[job_id(edge.parent)].append(dependant.id)
    return found


def _counted(counts: Mapping[str, int]) -> list[tuple[Effect, str]]:
    found = []
    for key, effect in EFFECTS.items():
        if number := counts.get(key):
            is_capped = key.endswith("dependants") and number >= MAX_DEPENDANTS
            found.append((effect, plural(number, "job") + " or more" * is_capped))
    return found
