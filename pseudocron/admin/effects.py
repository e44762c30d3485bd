"""What an action does to jobs, in words: as a forecast before it is confirmed, and in its report."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from pseudocron.admin.jobs import Job, current_wait
from pseudocron.jobs.transitions import TRANSITIONS
from pseudocron.monitor.display import plural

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
    "held": Effect("{} will be refused, as still waiting for other jobs."),
    "wrong state": Effect("{} will be refused, as in a state that does not allow it."),
}


def effect_on(job: Job, action: str, now: int) -> str:
    """A key of `EFFECTS`, or nothing if the action's summary says it all."""
    if job.state not in TRANSITIONS[action].sources:
        return "wrong state"
    try:
        wait = current_wait(job, now)
    except msgspec.DecodeError:  # a damaged job can still be deleted
        return ""
    if action != "run":
        return "drop wait" if wait and wait.kind == "message" else ""
    if not wait:
        return "held" if job.data.blockers else ""
    return "wake" if wait.kind == "sleep" else "time-out" if wait.until else "wait again"


class Forecast(msgspec.Struct):
    """What an action will do to the jobs that have been added."""

    counts: dict[str, int] = {}  # by key of `EFFECTS`

    def add(self, jobs: Iterable[Job], action: str, now: int) -> "Forecast":
        for job in jobs:
            if effect := effect_on(job, action, now):
                self.counts[effect] = self.counts.get(effect, 0) + 1
        return self

    @property
    def must_ask(self) -> bool:
        """Whether it breaks into a sleep or a wait."""
        return any(EFFECTS[effect].report for effect in self.counts)

    @property
    def times_out(self) -> bool:
        return "time-out" in self.counts

    @property
    def sentences(self) -> list[str]:
        return [one.forecast.format(jobs) for one, jobs in _counted(self.counts)]


def reported(counts: Mapping[str, int]) -> list[str]:
    return [one.report.format(jobs) for one, jobs in _counted(counts) if one.report]


def _counted(counts: Mapping[str, int]) -> list[tuple[Effect, str]]:
    return [(one, plural(counts[key], "job")) for key, one in EFFECTS.items() if key in counts]
