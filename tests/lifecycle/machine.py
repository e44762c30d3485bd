"""What may happen next, as rules for Hypothesis.

A new option joins `task_options` or `job_options` in choices.py, and gets its meaning in `Model`: most often
one more reason in `obstacle`. A new way for a job to end an attempt is a case in attempts.py. Anything else
is a rule here that does it to the product and to the model.
"""

import sys
from contextlib import ExitStack
from itertools import count
from math import ceil, inf

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from pseudocron import WrongState
from tests.lifecycle.attempts import EITHER, end_attempt, take_step, take_wait
from tests.lifecycle.choices import (
    accounts,
    conditions,
    costs,
    debounces,
    deploys,
    endings,
    job_options,
    parent_picks,
    pauses,
    picks,
    step_failures,
    tasks,
    unique_options,
)
from tests.lifecycle.enqueues import enqueue_debounced
from tests.lifecycle.job import args_and_options, modelled
from tests.lifecycle.map_rules import MapRules
from tests.lifecycle.model import ACTIONS
from tests.lifecycle.schedule_rules import ScheduleRules
from tests.lifecycle.world import INTERVAL, RUNNERS, TASKS, World

a_job_runs = precondition(lambda self: self.world.runners)


def pick(items, number):
    """Counts from the newest."""
    return items[-1 - number % len(items)]


class Lifecycle(ScheduleRules, MapRules):
    def __init__(self, new_store):
        super().__init__()
        self._stack = ExitStack()
        self.world = World(self._stack.enter_context(new_store()).settings)
        self._stack.callback(self.world.close)
        self.model = self.world.model
        self._answers = count(1)

    @property
    def cron(self):
        return self.world.cron

    @initialize(tasks=deploys, declare=st.sampled_from([False, False, True]))
    def first_deploy(self, tasks, declare):
        self.world.deploy(tasks, declare)

    @invariant()
    def agrees_with_the_model(self):
        self.world.settle()
        self.world.check_tags()

    def teardown(self):
        with self._stack:
            if self.cron and not sys.exception():
                self.world.check_nothing_leaks()

    # The app.

    @rule(task=tasks, account=accounts, options=job_options, unique=unique_options, after=parent_picks)
    def enqueue(self, task, account, options, unique, after):
        parents, holder = self._parents(after), self.model.holder(task, unique.get("unique"))
        ids = [parent.id for parent in parents]
        args, given = args_and_options(account, options)
        job = self.cron.add_task_to_queue(task, args, after=ids, **given, **unique)
        if holder:
            assert (job.duplicate, job.id) == (True, holder.id), f"The key was not held by {holder}"
        else:
            assert not job.duplicate, f"A key is held by {job}, which can no longer run"
            self.model.add(modelled(self.model, job.id, task, account, options | unique, parents))

    @rule(
        task=tasks, many=st.lists(accounts, min_size=2, max_size=4), options=job_options, after=parent_picks
    )
    def enqueue_many(self, task, many, options, after):
        parents, (args, given) = self._parents(after), args_and_options("", options)
        many_args = [args | {"account": account} for account in many]
        jobs = self.cron.add_tasks_to_queue(task, many_args, after=[one.id for one in parents], **given)
        for job, account in zip(jobs, many, strict=True):
            self.model.add(modelled(self.model, job.id, task, account, options, parents))

    @rule(task=tasks, options=job_options, in_bulk=st.booleans(), ending=endings)
    def enqueue_behind_a_crowd(self, task, options, in_bulk, ending):
        """One account has many jobs, and then another has one."""
        if in_bulk:
            self.enqueue_many(task, "aaaa", options, [])
        for account in "b" if in_bulk else "aaaab":
            self.enqueue(task, account, options, {}, [])
        for _ in range(4):
            self.work(0, [], ending)

    @rule(task=tasks, options=job_options, head=st.sampled_from([None, "cancel", "delete"]))
    def enqueue_chain(self, task, options, head):
        first = len(self.model.jobs)
        for after in [], [0], [0]:
            self.enqueue(task, "a", options, {}, after)
        if head:
            self.world.settle()
            self._act(head, list(self.model.jobs.values())[first])

    @rule(task=tasks)
    def enqueue_beside_a_retried_dependant(self, task):
        """A chain loses its head. Its last job is retried, and then the middle one gets another dependant."""
        self.enqueue_chain(task, {}, "delete")
        self._act("retry", pick(list(self.model.jobs.values()), 0))
        self.enqueue(task, "a", {}, {}, [1])

    @precondition(lambda self: self.model.jobs)
    @rule(task=tasks, options=job_options, after=parent_picks, run_if=conditions, follower=st.booleans())
    def enqueue_callback(self, task, options, after, run_if, follower):
        self.enqueue(task, "a", options | {"run_if": run_if}, {}, after or [0])
        if follower:
            self.enqueue(task, "a", {}, {}, [0])

    @rule(run_if=conditions, first=st.sampled_from(["return", "Fail"]), retried=st.booleans())
    def fan_in(self, run_if, first, retried):
        """Two urgent parts and their callback. One part ends, and may be retried before the other has."""
        for _ in range(2):
            self.enqueue(TASKS[1], "a", {"priority": -2}, {}, [])
        self.enqueue(TASKS[0], "a", {"run_if": run_if}, {}, [0, 1])
        self.world.settle()
        self.work(0, [], first)
        if retried and (failed := self.model.having("failed")):
            self._act("retry", failed[-1])
        self.work(0, [], "return")

    @rule(account=accounts, options=job_options, debounce=debounces, runs=st.booleans())
    def enqueue_debounced(self, account, options, debounce, runs):
        """With `runs`, a runner gets its chance before a second enqueue."""
        enqueue_debounced(self.world, account, options, debounce)
        if runs and len(self.world.runners) < RUNNERS:
            self.world.settle()
            self.world.advance(30)
            self.world.add_runner()
            self.world.settle()
            enqueue_debounced(self.world, "b", options, debounce)

    @precondition(lambda self: any(job.unique == "k" for job in self.model.jobs.values()))
    @rule(number=picks, options=job_options, late=st.booleans())
    def enqueue_again(self, number, options, late):
        """With the unique key of an earlier job and, if `late`, just as that job lets go of it."""
        job = pick([job for job in self.model.jobs.values() if job.unique == "k"], number)
        free_at = job.ended + job.unique_for if job.state == "done" else job.expires
        if late and self.world.clock() < free_at < inf:
            self.world.advance(ceil(free_at - self.world.clock()))
        self.enqueue(job.task, job.account, options, {"unique": job.unique}, [])

    def _parents(self, numbers):
        jobs = list(self.model.jobs.values())
        return list(dict.fromkeys(pick(jobs, number) for number in numbers if jobs))

    @rule(tasks=deploys, gracefully=st.booleans())
    def deploy(self, tasks, gracefully):
        if gracefully:
            for runner in self.world.runners:
                runner.stop()
            self.world.finish_all()
        elif self.world.runners:
            self.world.crash()
        self.world.settle()
        self.world.deploy(tasks, declare=False)

    @rule(task=tasks, option=st.sampled_from(["renamed", "fair_key", "limits"]), gracefully=st.booleans())
    def deploy_one_change(self, task, option, gracefully):
        """Everything else stays, so the limits must go on counting."""
        options = dict(self.model.tasks[task])
        if not options.pop(option, None):
            others = {name: one for each in TASKS for name, one in self._shared_limits(each).items()}
            options[option] = {"renamed": True, "fair_key": "account", "limits": others}[option]
        self.deploy(self.model.tasks | {task: options}, gracefully)

    def _shared_limits(self, task):
        return self.model.tasks[task].get("limits", {})

    # Runners and the clock.

    @precondition(lambda self: len(self.world.runners) < RUNNERS)
    @rule(queues=st.sampled_from([None, None, None, ["default"], ["bulk"]]))
    def add_runner(self, queues):
        self.world.add_runner(queues)

    @a_job_runs
    @rule(number=picks, failures=step_failures)
    def stop_runner(self, number, failures):
        runner = pick(self.world.runners, number)
        runner.stop()
        self._take_steps(runner, failures)

    @rule(times=st.sampled_from([1, 2, 5]), failures=step_failures)
    def cut_off(self, times, failures):
        """Shutdowns keep coming before the job has ended."""
        for _ in range(times):
            if (runner := self._some_runner(0)) and self._take_steps(runner, failures):
                self.world.cut_off(runner)
            self.world.settle()

    @rule(approve=st.booleans())
    def crash(self, approve):
        if not self.world.runners:
            self.world.add_runner()
        self.world.crash()
        self.world.settle()
        for job in self.model.having("review") if approve else []:
            self._act("approve", job)

    @rule(seconds=st.sampled_from([10, 10, 20, 60, 500]))
    def advance(self, seconds):
        self.world.advance(seconds)

    # A running job.

    @rule(number=picks, failures=step_failures, ending=endings)
    def work(self, number, failures, ending):
        """A job takes some steps of a loop, catching their errors, and then ends."""
        if (runner := self._some_runner(number)) and self._take_steps(runner, failures):
            end_attempt(self.world, runner, ending)

    def _some_runner(self, number):
        if not self.world.runners:
            self.world.add_runner()
        return pick(self.world.runners, number) if self.world.runners else None

    def _take_steps(self, runner, failures, changed=False):
        return all(take_step(self.world, runner, fails, changed) for fails in failures)

    @rule(failures=step_failures, ending=endings, answer=st.sampled_from(["approve", "approve", "reject"]))
    def change_a_steps_argument(self, failures, ending, answer):
        """A job takes steps and asks. Then it comes back twice, and gives them other arguments."""
        self.work(0, failures, "NeedsReview")
        for action in "approve", answer:
            for job in self.model.having("review"):
                self._act(action, job)
            runner = self._some_runner(0)
            if runner and self._take_steps(runner, failures, changed=True):
                end_attempt(self.world, runner, ending)

    @rule(seconds=st.sampled_from([0, 10, INTERVAL]), failures=step_failures, ending=endings)
    def work_for_a_while(self, seconds, failures, ending):
        for _ in range(4):
            self.work(0, failures, ending)
            self.world.advance(seconds)

    @a_job_runs
    @rule(number=picks, fails=st.booleans())
    def step(self, number, fails):
        take_step(self.world, pick(self.world.runners, number), fails)

    @rule(names=st.lists(st.sampled_from(["paid", "reply"]), min_size=1, max_size=3), early=st.booleans())
    def wait_for_either_message(self, names, early):
        """They come before or during the wait. The job then waits for each by its name."""
        if not (runner := self._some_runner(0)) or (job := runner.job).wait:
            return
        if not early:
            end_attempt(self.world, runner, EITHER)
        for name in names:
            self._act("send", job, name, f"message {next(self._answers)}")
        runner, waits = self._some_runner(0), (EITHER, "paid", "reply")
        if runner and runner.job is job and all(take_wait(self.world, runner, name) for name in waits):
            end_attempt(self.world, runner, "return")

    # A person.

    @precondition(lambda self: self.model.jobs)
    @rule(action=st.sampled_from(list(ACTIONS)), number=picks)
    def act(self, action, number):
        """On a job whose state allows it or, if there is none, on any."""
        jobs = self.model.having(*ACTIONS[action]) or list(self.model.jobs.values())
        self._act(action, pick(jobs, number))

    @precondition(lambda self: self.model.having("review", "failed", "cancelled"))
    @rule(number=picks, hesitates=st.booleans())
    def give_another_chance(self, number, hesitates):
        job = pick(self.model.having("review") or self.model.having("failed", "cancelled"), number)
        self._act("approve" if job.state == "review" else "retry", job)
        if hesitates:
            self._act("cancel", job)
            self._act("retry", job)

    @precondition(lambda self: any(job.task in TASKS for job in self.model.having("failed", "cancelled")))
    @rule(number=picks, account=accounts, cost=costs)
    def edit_and_retry(self, number, account, cost):
        jobs = [job for job in self.model.having("failed", "cancelled") if job.task in TASKS]
        self._act("retry", pick(jobs, number), {"account": account, "cost": cost})

    @precondition(lambda self: any(job.wait for job in self.model.jobs.values()))
    @rule(action=st.sampled_from(["send", "run_now"]), number=picks)
    def wake(self, action, number):
        self._act(action, pick([job for job in self.model.jobs.values() if job.wait], number))

    def _act(self, action, job, *args):
        self.world.settle()
        answer = f"answer {next(self._answers)}"
        usual = {"approve": [answer], "send": ["paid" if job.wait == "paid" else "reply", answer]}
        args = args or usual.get(action, [])
        method = getattr(self.world.seen[job.id], action)
        if self.model.allows(action, job):
            method(*args)
            getattr(self.model, action)(job, *args)
        else:
            with pytest.raises(WrongState):
                method(*args)

    @rule(what=pauses, number=picks)
    def pause_or_resume(self, what, number):
        """One pause at a time, or little would run."""
        if self.model.paused:
            change, (kind, name) = self.cron.resume, self.model.paused.pop()
        else:
            change, (kind, name) = self.cron.pause, what
            self.model.paused.add(what)
        name = pick(sorted(self.world.names.get(name, [name])), number)
        assert change(name) if kind == "task" else change(queue=name)

    @precondition(lambda self: self.model.having("done", "cancelled"))
    @rule(busy=st.booleans())
    def prune(self, busy):
        self.world.prune(busy)

    @rule()
    def prune_behind_needed_jobs(self):
        """The older two of three cancelled jobs have dependants."""
        for after in [], [0], [], [0], []:
            self.enqueue(TASKS[0], "a", {}, {}, after)
        for job in list(self.model.jobs.values())[-5::2]:
            self._act("cancel", job)
        self.world.prune(busy=True)
