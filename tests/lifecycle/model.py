"""What the manual says becomes of a job, with no store. Times are Unix seconds."""

from math import inf

BACKOFF = 10
MAX_DEATHS = 5
FREE_CUT_OFFS = 3
ENDED = ("done", "failed", "cancelled")
# The states from which a person may take each action.
ACTIONS = {
    "cancel": ("waiting", "running", "review"),
    "delete": ("waiting", "done", "failed", "review", "cancelled"),
    "retry": ("failed", "cancelled"),
    "run_now": ("waiting",),
    "approve": ("review",),
    "reject": ("review",),
    "send": ("waiting", "running", "review", "failed"),
}


class Model:
    def __init__(self, clock):
        self.clock = clock
        self.tasks = {}  # name: options
        self.jobs = {}
        self.keys = {}  # (task, unique): the last job to take it, even if that has been pruned
        self.paused = set()  # ("task" or "queue", name)
        self.schedules = {}  # by task
        self.starts = []  # task, account, time, and whether the present rate has counted it

    def having(self, *states):
        return [job for job in self.jobs.values() if job.state in states]

    def option(self, job, name, default=None):
        return self.tasks[job.task].get(name, default)

    def allowed_attempts(self, job):
        return job.max_attempts or self.option(job, "max_attempts", 20)

    def expired(self, job):
        return job.state == "waiting" and job.expires <= self.clock()

    def holder(self, task, unique):
        if job := self.keys.get((task, unique)):
            if job.state not in ENDED and not self.expired(job):
                return job
            if job.state == "done" and self.clock() < job.ended + job.unique_for:
                return job
        if unique:  # a debounced job whose follow-up was dropped
            going = (job for job in self.having("waiting", "running", "review") if not self.expired(job))
            return next((job for job in going if (job.task, job.unique) == (task, unique)), None)
        return None

    def add(self, job):
        self.jobs[job.id] = job
        self._take_key(job)
        self._release(job)
        if job.run_if == "done" and any(parent.doomed for parent in job.parents):
            self._doom(job)

    def _take_key(self, job):
        if job.unique:
            self.keys[job.task, job.unique] = job

    # Starting.

    def obstacle(self, job):
        """Why the job must not start now, or None."""
        reasons = {
            f"it is {job.state}": job.state != "waiting",
            "it is not due": job.due > self.clock(),
            "it has expired": self.expired(job),
            "it waits for a parent": job.blocked,
            "it is paused": self.paused & {("task", job.task), ("queue", job.queue)},
            "its concurrency limit is reached": self._is_full(job),
            "its rate is reached": self._rate_reached(job),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def must_start(self, job):
        """Whether a runner with a free thread has no excuse for leaving the job."""
        return not self.obstacle(job) and not self._rate_reached(job, generously=True)

    def _is_full(self, job):
        keyed = self.option(job, "concurrency_key")
        rivals = [
            other
            for other in self.having("running")
            if other.task == job.task and (not keyed or other.account == job.account)
        ]
        return len(rivals) >= self.option(job, "concurrency", 1 if keyed else inf)

    def _rate_reached(self, job, generously=False):
        """A rate may round its window up by a 64th, and may count what started before a deploy."""
        allowed, span = self.option(job, "rate", (inf, 0))
        since = self.clock() - (span * 65 / 64 if generously else span)
        keyed = self.option(job, "rate_key")
        starts = [
            counts
            for task, account, at, counts in self.starts
            if task == job.task and at > since and (not keyed or account == job.account)
        ]
        return (len(starts) if generously else sum(starts)) >= allowed

    def deploy(self, tasks):
        def same_rate(task):
            return all(self.tasks[task].get(name) == tasks[task].get(name) for name in ("rate", "rate_key"))

        self.starts = [(task, *rest, counts and same_rate(task)) for task, *rest, counts in self.starts]
        self.tasks = tasks

    def start(self, job):
        job.state, job.started, job.has_run = "running", self.clock(), True
        self.starts.append((job.task, job.account, job.started, True))

    def fail_unstarted(self, job):
        """A runner may do this to a waiting job at any look. False if it has no reason to."""
        if job.state == "waiting" and not self.expired(job) and job.attempts >= self.allowed_attempts(job):
            job.attempts += 1
            job.suspect = False
            self.starts.append((job.task, job.account, self.clock(), False))
        elif not self.expired(job):
            return False
        job.has_run = True  # its history shows this as an attempt
        self.move(job, "failed")
        return True

    # The end of an attempt.

    def move(self, job, state):
        if state in ("waiting", "review") and job.cancel_asked:
            state = "cancelled"
        if state == "waiting" and job.schedule_stopped:
            state = "cancelled"
        if state == "cancelled":
            job.approval, job.approved_steps = None, set()
        job.state, job.ended, job.unmatched = state, self.clock(), None
        job.asked = job.cancel_asked = job.schedule_stopped = job.doomed = False
        for child in self.dependants(job):
            self._release(child)

    def _requeue(self, job):
        """A debounced job is not tried again if one with newer args waits for it."""
        superseded = job.debounced and self.holder(job.task, job.unique) not in (None, job)
        self.move(job, "cancelled" if superseded else "waiting")

    def succeed(self, job, result):
        job.attempts += 1
        job.result = result
        self.move(job, "done")

    def fail(self, job, *, for_good=False):
        job.attempts += 1
        job.suspect = False
        self._again(job, BACKOFF, not for_good and job.attempts < self.allowed_attempts(job))

    def postpone(self, job, seconds, limit=inf):
        if job.retries >= limit:
            self.fail(job, for_good=True)
        else:
            job.retries += 1
            job.suspect = False
            self._again(job, seconds, True)

    def suspend(self, job, name, until):
        job.wait, job.wait_until = name, until
        job.due, job.expires, job.suspect = until, inf, False
        self.move(job, "waiting")

    def _again(self, job, wait, allowed):
        job.due = self.clock() + wait
        if job.cancel_asked:
            self.move(job, "cancelled")
        elif allowed and not job.schedule_stopped and job.due < min(job.expires, job.next_tick):
            self._requeue(job)
        else:
            self.move(job, "failed")

    def ask(self, job):
        self.move(job, "review")
        job.asked, job.approval = True, None

    def ask_about_step(self, job, step):
        self.move(job, "review")
        job.unmatched = step

    def cut_off(self, job):
        """A shutdown has stopped waiting for it."""
        if self.clock() > job.started + self.option(job, "timeout", inf):
            self.fail(job)
        elif self.allowed_attempts(job) == 1:
            self.interrupt(job)
        elif job.cut_offs < FREE_CUT_OFFS:
            job.cut_offs += 1
            self.interrupt(job)
        else:
            job.attempts += 1
            self._again(job, BACKOFF, job.attempts < self.allowed_attempts(job))

    def interrupt(self, job):
        if self.allowed_attempts(job) == 1:
            self.move(job, "review")
        else:
            job.was_interrupted = True
            self._requeue(job)

    def lose(self, job, due):
        """Its runner died. A back-off after that has jitter, so `due` says what the product chose."""
        if self.allowed_attempts(job) == 1:
            self.move(job, "review")
        elif job.suspect:
            job.attempts += 1
            job.deaths += 1
            longest = 10 * 2 ** (job.deaths - 1)
            wait = min(max(due - self.clock(), 0.85 * longest), longest) if due else longest
            self._again(job, wait, job.deaths < MAX_DEATHS and job.attempts < self.allowed_attempts(job))
        else:
            job.suspect = True
            self.interrupt(job)

    # What a person does. Each is named as in ACTIONS.

    def allows(self, action, job):
        if action == "retry" and (job.needless or self.holder(job.task, job.unique)):
            return False
        if action == "run_now" and job.blocked:
            return False
        return job.state in ACTIONS[action]

    def cancel(self, job):
        if job.state == "running":
            job.cancel_asked = True
        else:
            self.move(job, "cancelled")

    def reject(self, job):
        self.move(job, "cancelled")

    def run_now(self, job):
        job.due, job.wait_until = min(job.due, self.clock()), min(job.wait_until, self.clock())

    def send(self, job, name, value):
        job.messages.append((name, value))
        if job.state == "waiting" and job.wait == name:
            job.due = min(job.due, self.clock())

    def retry(self, job):
        job.attempts = job.deaths = job.retries = job.cut_offs = 0
        self._take_key(job)
        self._take_over(job)

    def approve(self, job, answer):
        if job.asked:
            job.approval = answer
        elif job.unmatched:
            job.approved_steps.add(job.unmatched)
        self._take_over(job)

    def _take_over(self, job):
        job.due, job.expires, job.next_tick = self.clock(), inf, inf
        if job.is_run:
            schedule = self.schedules.get(job.task)
            if schedule:
                schedule.runs.append(job)
            if not schedule or schedule.paused:
                job.next_tick = -inf  # it gets the one attempt that was asked for
        self.move(job, "waiting")

    def delete(self, job):
        del self.jobs[job.id]
        if self.keys.get((job.task, job.unique)) is job:
            del self.keys[job.task, job.unique]
        if job.state != "done":
            self.move(job, "cancelled")
            self._cancel_dependants(job)
        for child in self.dependants(job):
            child.parents.remove(job)
            if not child.released and job.state != "done":
                child.parent_failed = True

    # Dependants.

    def dependants(self, job):
        return [other for other in self.jobs.values() if job in other.parents]

    def _cancel_dependants(self, job):
        for child in self.dependants(job):
            if child.state == "waiting" and child.run_if == "done":
                self._doom(child)

    def _doom(self, job):
        self.move(job, "cancelled")
        job.doomed = True
        self._cancel_dependants(job)

    def _release(self, job):
        if job.run_if != "done" and not job.released and all(one.state in ENDED for one in job.parents):
            job.released = True
            job.parent_failed |= any(one.state != "done" for one in job.parents)
            if job.needless and job.state == "waiting":
                self._doom(job)
