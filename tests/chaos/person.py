"""What a person does to jobs between the faults of a chaos run."""

from contextlib import suppress
from itertools import cycle

from pseudocron import WrongState
from tests.chaos.players import MESSAGES


class Person:
    def __init__(self, cron):
        self._cron = cron
        self._answered = set()
        self._ways_to_stop = cycle(["cancel", "delete"])
        self.stopped = {}  # by the id of a parent: how

    def attend(self):
        for job in self._to_retry("mistyped"):
            job.retry(args=job.args | {"mended": True})
        for job in self._to_retry("unlucky parent"):
            job.retry()
        for job in self._find("chooser", "waiting", "running"):
            self._answer(job)
        for job in self._find("unwanted parent", "waiting", "running"):
            self._stop(job)

    def is_needed(self):
        return bool(self._to_retry("mistyped") or self._to_retry("unlucky parent"))

    def _to_retry(self, name):
        """One retry must be enough."""
        return [job for job in self._find(name, "failed") if not job.data.decisions]

    def _find(self, name, *states):
        return self._cron.find_jobs(name=name, state=states)

    def _answer(self, job):
        if job.id not in self._answered:
            self._answered.add(job.id)
            for name in MESSAGES:
                job.send(name, f"{name} {job.id}")

    def _stop(self, job):
        """Once it has children, unless it is running and so may be about to have them."""
        if job.id not in self.stopped and (job.waiting_for or job.state == "running"):
            way = next(self._ways_to_stop)
            with suppress(WrongState):
                getattr(job, way)()
                self.stopped[job.id] = way
