"""Real runners whose jobs do what the test says, when it says so.

The test's thread and a runner's take turns, so that a seed always gives the same run.
"""

import threading
from itertools import count
from math import inf
from queue import Empty, SimpleQueue

from pseudocron import ChildFailed, current_job
from pseudocron.runner.runner import one_off

PATIENCE = 30  # seconds
SLEEP, TIMED_OUT = "nap", "timed out"
_receipts = count(1)


class Runner(threading.Thread):
    def __init__(self, cron, queues):
        super().__init__(daemon=True)
        self.queues = queues
        self.began = cron.runtime.clock()
        self.stopping = False
        self.current = None  # the `CurrentJob`, or None once the runner has left
        self.job = None  # the same in the model
        self.args = None
        self.steps_taken = 0
        self.failed = set()  # the items whose step has raised in this attempt
        self._runner = one_off(cron.runtime.services, threads=0, queues=queues)
        self._orders, self._replies = SimpleQueue(), SimpleQueue()

    # In the test's thread. Each returns once the runner stands still again.

    def begin(self):
        self.start()
        self._wait()

    def step(self, item, fails, changed):
        """Whether the step's function was called, and what the step returned. None if the job was stopped."""
        self._orders.put(("step", (item, fails, changed)))
        return self._wait()

    def suspend(self, name, seconds):
        """Sleep, or wait for a message. What that gave, in a list. None if the job left instead."""
        self._orders.put(("suspend", (name, seconds)))
        return self._wait()

    def map(self, name, task, many, catches):
        """The results or, if it `catches`, the ids of the children that failed. None if the job left."""
        self._orders.put(("map", (name, task, many, catches)))
        return self._wait()

    def end_job(self, outcome):
        """Have the handler return this or, if it is an exception, raise it."""
        self._orders.put(("end", outcome))
        self._wait()

    def stop(self):
        self.stopping = True
        self._runner.stop(grace=3600)

    def cut_off(self):
        """Do as when a shutdown's grace is over. This runner's one thread is in the job, so it cannot."""
        self.stop()
        self._runner._dispatcher._upkeep.hand_back_running()

    def abandon(self):
        self.stop()
        if self.current:
            self.end_job("the result of a runner that was given up")

    def _wait(self):
        try:
            kind, value = self._replies.get(timeout=PATIENCE)
        except Empty:
            self.current = None
            raise AssertionError("A runner neither starts a job nor leaves") from None
        if kind == "step":
            return value
        self.current, self.steps_taken, self.failed = value if kind == "job" else None, 0, set()
        if kind == "error":
            raise value
        return None

    # In the runner's thread.

    def run(self):
        try:
            self._runner.drain()
        except BaseException as error:
            self._replies.put(("error", error))
        else:
            self._replies.put(("left", None))

    def obey(self, args):
        self.args = args
        self._replies.put(("job", current_job()))
        while True:
            kind, value = self._orders.get()
            self._notice_cancellation()
            if kind == "step":
                self._replies.put(("step", self._step(*value)))
            elif kind == "suspend":
                self._replies.put(("step", [self._suspend(*value)]))
            elif kind == "map":
                self._replies.put(("step", self._map(*value)))
            elif isinstance(value, Exception):
                raise value
            else:
                return value

    def _notice_cancellation(self):
        """A runner watches for one that comes from a parent. This runner's one thread is in the job."""
        if self.job and self.job.mapped_by and self.job.cancel_asked:
            attempt = current_job()._attempt
            attempt.holder.refresh(attempt.claim)

    def _map(self, name, task, many, catches):
        try:
            return "results", current_job().map(name, task, many)
        except ChildFailed as error:
            if not catches:
                raise
            return "failed", [job.id for job in error.jobs]

    def _step(self, item, fails, changed):
        self._called, self._fails = False, fails
        try:
            result = current_job().step("send", self._send, item, changed)
        except ConnectionError:
            result = None
        return self._called, result

    def _suspend(self, name, seconds):
        if name == SLEEP:
            return current_job().sleep(name, seconds)
        names, timeout = name.split(" or "), None if seconds == inf else seconds
        try:
            wait = current_job().wait_for_any if len(names) > 1 else current_job().wait_for
            return wait(*names, timeout=timeout)
        except TimeoutError:
            return TIMED_OUT

    def _send(self, item, _changed):
        self._called = True
        if self._fails:
            raise ConnectionError
        return f"item {item}, receipt {next(_receipts)}"


def handler(*args):
    return threading.current_thread().obey(args)


def task_handler(account, cost):
    return handler({"account": account, "cost": cost})
