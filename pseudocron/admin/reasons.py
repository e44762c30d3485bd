"""Why a waiting job has not started."""

from collections import Counter
from functools import cache

from pseudocron.admin.jobs import current_wait
from pseudocron.admin.limit_reasons import LimitReasons
from pseudocron.jobs.job import Job
from pseudocron.jobs.snapshot import LeaseData
from pseudocron.model import lanes
from pseudocron.model.job import Wait
from pseudocron.model.record import SECOND
from pseudocron.monitor.display import plural
from pseudocron.monitor.reading import Reading, name_of
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry

_PICK_UP_TIME = 5 * SECOND  # a runner that can take a job has done so by then


def _wait_words(job: Job, wait: Wait) -> str:
    if wait.children and (children := job.data.children):
        total = children.latest.count
        noun = "child" if total == 1 else "children"
        return f"Waits for {min(children.unended, total):,} of {total:,} {noun}: {wait.name}"
    if len(wait.messages) > 1:
        return f"Waits for any of the messages {', '.join(wait.messages)}"
    return f"Waits for the message {wait.messages[0]}" if wait.messages else f"Sleeps: {wait.name}"


class Reasons:
    """Says why waiting jobs have not started, from one reading of the store."""

    def __init__(self, runtime: Runtime) -> None:
        self._settings = runtime.settings
        self._reading = reading = Reading(runtime)
        self._taken_lately = cache(lambda hook: bool(reading.taken_lately([hook])))
        self._limits = LimitReasons(reading)
        self._held = cache(lambda: Counter(job.record.lane for job in reading.running_jobs))

    def of(self, job: Job) -> str:
        """Empty if it is not waiting, or waits only for its time."""
        if job.state != "waiting":
            return ""
        if job.data.blockers:
            verb = "succeed" if job.data.run_if == "done" else "end"
            return f"Waits for {plural(job.data.blockers, 'other job')} to {verb}"
        if job.data.wait and current_wait(job, self._reading.now):
            return _wait_words(job, job.data.wait)
        if job.record.at == job.data.request_until > self._reading.now:
            return "Waits for the request that queued it to end"
        return self._paused(job) or self._unserved(job) or self._limits.of(job) or self._in_line(job)

    def _paused(self, job: Job) -> str:
        snapshot = self._reading.snapshot
        if snapshot.is_task_paused(job.hook):
            return f"The task {name_of(job.hook)} is paused"
        return f"The queue {job.queue} is paused" if ("queue", job.queue) in snapshot.paused else ""

    def _unserved(self, job: Job) -> str:
        if job.hook not in registry.handlers and not self._taken_lately(job.hook):
            return "This app has no handler for it, and no other app is known to have one"
        queues = self._settings.queues
        if queues and job.queue not in queues and not self._candidates(job):
            return f"No process serves the queue {job.queue}"
        return ""

    def _in_line(self, job: Job) -> str:
        why = self._no_thread(job)
        if not lanes.is_fair_line(job.record.lane):
            return why
        return ". ".join(filter(None, ["Waits for its fair key's turn", why]))

    def _no_thread(self, job: Job) -> str:
        waited = self._reading.now - max(job.record.at, job.data.created)
        if waited < 0:
            return ""
        runners = self._candidates(job)
        if registry.policy(job.hook).isolate:
            if sum(one.kind == "process" for one in self._reading.runners) >= self._settings.processes > 0:
                return "No job process is free"
            if runners:
                return "Waits for a job process to start" if waited >= _PICK_UP_TIME else ""
        full = [one for one in runners if self._held()[lanes.RUNNING + one.token] >= max(one.threads, 1)]
        if full and (full == runners or waited >= _PICK_UP_TIME):
            return "No thread is free"
        if not runners and self._settings.trigger == "off":
            return "No worker is running, and visits start no runner"
        if waited < _PICK_UP_TIME:
            return ""
        if job.data.suspect:
            return "Its runner died, and such jobs start one at a time"
        if any(one.queue == job.queue for one in self._reading.running_jobs):
            return "Waits behind other jobs of its queue"
        return f"No live runner is taking it from the queue {job.queue}"

    def _candidates(self, job: Job) -> list[LeaseData]:
        """The live runners that may serve its queue, as far as we can tell: a lease names no queues."""
        queues = self._settings.queues
        runners = [one for one in self._reading.runners if one.kind != "process"]
        if not queues or job.queue in queues:
            return runners
        serving = {one.record.lane for one in self._reading.running_jobs if one.queue == job.queue}
        return [one for one in runners if one.kind == "worker" or lanes.RUNNING + one.token in serving]
