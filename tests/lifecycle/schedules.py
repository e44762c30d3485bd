"""What the manual says a schedule or a recurring event does at each tick."""

from dataclasses import dataclass, field
from math import inf

from tests.lifecycle.job import Job
from tests.lifecycle.model import Model

KEPT_FAILURES = 1  # the product's 100 would take too many ticks to reach


@dataclass
class Schedule:
    model: Model
    task: str
    interval: int
    due: float
    paused: bool = False
    last: Job | None = None
    runs: list = field(default_factory=list)

    def tick(self):
        """Move on to the next tick. True if this one gives a run."""
        now = self.model.clock()
        assert self.due <= now, f"{self.task} ticked early"
        self.due = now + self.interval - (now - self.due) % self.interval
        return not self.paused and self.make_way(is_tick=True)

    def add_run(self, job_id):
        next_tick = -inf if self.paused else self.due
        self.last = Job(job_id, self.task, self.model.clock(), next_tick=next_tick, is_run=True)
        self.model.jobs[job_id] = self.last
        self.runs.append(self.last)

    def stop_runs(self):
        for run in self.runs:
            if run.id in self.model.jobs and run.state == "waiting":
                self.model.move(run, "cancelled")
            elif run.state == "running":
                run.schedule_stopped = True

    def _count(self, state):
        return sum(job.task == self.task for job in self.model.having(state))

    def make_way(self, *, is_tick):
        """Whether a new run may be added."""
        last, model = self.last, self.model
        if not last or last.id not in model.jobs or last.state in ("done", "cancelled"):
            return True
        if last.state in ("failed", "review"):
            if self._count(last.state) > KEPT_FAILURES:
                model.move(last, "cancelled")
            return True
        if last.next_tick == inf:  # a person has retried or approved it
            return last.state == "waiting" and last.due > model.clock()
        if last.state == "waiting" and last.has_run and not last.was_interrupted and not last.wait:
            model.move(last, "failed" if self._count("failed") < KEPT_FAILURES else "cancelled")
            return True
        if is_tick:
            last.next_tick = self.due
        return False
