"""What the manual says becomes of a job, with no store. Times are Unix seconds."""

from math import inf

from tests.lifecycle.job import ENDED
from tests.lifecycle.limits import Limits

BACKOFF = 10
ASKS_AGAIN = 60  # a job in line for one key that the rate of another has delayed
MAX_DEATHS = 5
FREE_CUT_OFFS = 3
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
        self.limits = Limits(self)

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
            "a limit has no room for it": self.limits.is_full(job),
            "a limit is on hold": self.limits.is_held(job),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def must_start(self, job):
        """Whether a runner with a free thread has no excuse for leaving the job."""
        rivals = self.limits.rivals(job)
        return self._is_free(job) and all(one.queue == job.queue and self._is_free(one) for one in rivals)

    def _is_free(self, job):
        has_room = not self.limits.is_full(job, generously=True)
        return has_room and not self.obstacle(job) and job.asks_again_by <= self.clock()

    def deploy(self, tasks):
        for job in self.having("waiting"):
            keyed = self.limits.keyed(job)
            job.was_keyed |= bool(keyed)
            if len(keyed) > 1 and any(limit.rate[1] for limit in keyed):
                job.asks_again_by = self.clock() + ASKS_AGAIN
        self.tasks = tasks
        self.limits.deploy(tasks)

    def start(self, job):
        job.state, job.started, job.has_run = "running", self.clock(), True
        job.was_keyed = False
        self.limits.note_start(job)

    def fail_unstarted(self, job):
        """A runner may do this to a waiting job at any look. False if it has no reason to."""
        is_hopeless = job.attempts >= self.allowed_attempts(job) or self.limits.can_never_fit(job)
        if job.state == "waiting" and not self.expired(job) and is_hopeless:
            job.attempts += 1
            job.suspect = False
        elif not self.expired(job):
            return False
        self.limits.note_start(job, for_sure=False)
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
        if state == "cancelled":
            self._cancel_children(job)
        if job.mapped_by and job.has_ended:
            self._wake_at_last_child(job.mapped_by)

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
        if action == "delete" and self.is_needed(job) and job.mapped_by.state != "cancelled":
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
        if job.state == "waiting" and name in (job.wait or "").split(" or "):
            job.due = min(job.due, self.clock())

    def retry(self, job, args=None):
        if args:
            job.account, job.cost = args["account"], args["cost"]
        job.run_again = True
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
        self._cancel_children(job)
        for child in self.dependants(job):
            child.parents.remove(job)
            if not child.released and job.state != "done":
                child.parent_failed = True

    # Children.

    def is_needed(self, child):
        """Whether its parent may yet read its result."""
        parent = child.mapped_by
        return bool(parent) and parent.id in self.jobs and parent.state != "done"

    def _cancel_children(self, job):
        for child in job.all_children:
            self._cancel_children(child) if child.has_ended else self.cancel(child)

    def _wake_at_last_child(self, job):
        children = job.children.get(job.wait)
        if job.state == "waiting" and children and all(child.has_ended for child in children):
            job.due = min(job.due, self.clock())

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
