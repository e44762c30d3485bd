"""The product and the model side by side, and the checks that they agree."""

from dataclasses import replace
from math import inf

from pseudocron import Limit, PseudoCron, add_action, recurring, task
from pseudocron.admin import schedules
from pseudocron.jobs.indexes import tag_prefix
from pseudocron.jobs.pruning import Pruner, prune
from pseudocron.site.registry import registry
from pseudocron.testing import Clock
from tests.lifecycle.attempts import end_attempt
from tests.lifecycle.maps import Map, call_map
from tests.lifecycle.model import BACKOFF, Model
from tests.lifecycle.runners import Runner, handler, task_handler
from tests.lifecycle.schedules import Schedule
from tests.support.leftovers import leftovers

RUNNERS = 3
LEASE = 300
TASKS = ["mail", "sync"]
DECLARED, EVENT, SCHEDULED = "digest", "feed", "report"  # the last gets its schedule at run time
INTERVAL = 60
TAGS = ("user:1", "user:2")
LONGEST_RUN_OF_TURNS = 2  # a newcomer may go ahead


class World:
    def __init__(self, settings):
        self._settings = settings
        self.clock = Clock(1_800_000_000)
        self.model = Model(self.clock)
        self.cron = None
        self.tasks = {}  # the product's, by the name that each has in the model
        self.names = {name: {name} for name in TASKS}  # all that each has had
        self.runners = []
        self.schedules = self.model.schedules
        self.seen = {}  # the product's jobs by id, as last read

    def deploy(self, tasks, declare):
        """Start again with these options, as a new process would."""
        self.close()
        registry.handlers.clear()
        registry.schedules.clear()
        self.model.deploy(tasks)
        # One place is spare, for `look`.
        self.cron = PseudoCron(clock=self.clock, runners=RUNNERS + 1, lock_ttl=LEASE, **self._settings)
        self.tasks = {name: self._declare(name, **tasks[name]) for name in TASKS}
        add_action(f"my_execute_task_{SCHEDULED}", handler, backoff=BACKOFF, **tasks[SCHEDULED])
        add_action(EVENT, handler, backoff=BACKOFF, **tasks[EVENT])
        if declare or DECLARED in self.schedules:
            recurring(INTERVAL, name=DECLARED, backoff=BACKOFF, **tasks[DECLARED])(handler)
            first = Schedule(self.model, DECLARED, INTERVAL, self.clock() + INTERVAL)
            self.schedules.setdefault(DECLARED, first)
            self.look()

    def _declare(self, first_name, renamed=False, limits=(), **options):
        name = f"new {first_name}" if renamed else first_name
        self.names[first_name].add(name)
        options["aliases"] = sorted(self.names[first_name] - {name})
        options["limits"] = [Limit(one, **limits[one]) for one in limits]
        return task(name=name, backoff=BACKOFF, **options)(task_handler)

    def close(self):
        while self.runners:
            self.runners.pop().abandon()
        if self.cron:
            self.cron.close()

    # Letting runners work.

    def look(self):
        """A runner does its chores, and starts nothing."""
        self.cron.run_due(queues=["unused"])
        self.compare()

    def settle(self):
        """Like `compare`. A new callback, or a job down a chain, learns of its parents only at a look."""
        jobs = self.model.jobs.values()
        told_late = any(
            job.run_if != "done" or job.doomed or (job.children and job.state == "cancelled") for job in jobs
        )
        self.look() if told_late else self.compare()

    def add_runner(self, queues=None):
        runner = Runner(self.cron, queues)
        self.runners.append(runner)
        runner.begin()
        self.follow(runner)

    def follow(self, runner):
        """The runner has started its next job, or has left. Was it right to?"""
        self._catch_up()
        if runner.current:
            self._check_start(runner)
        else:
            self.runners.remove(runner)
            if not runner.stopping:
                self._check_nothing_left(runner)

    def succeed(self, runner):
        result = f"attempt {runner.job.attempts + 1} at {self.clock()}"
        self.model.succeed(runner.job, result)
        runner.end_job(result)
        self.follow(runner)

    def finish_all(self):
        while self.runners:
            self.succeed(self.runners[0])

    def crash(self):
        """Every runner freezes past its lease. Another takes its job back, and then it wakes."""
        self.clock.advance(LEASE + 10)
        self.cron.run_due(queues=["unused"])
        for runner in self.runners:
            found = self.cron.get_job(runner.job.id)
            self.model.lose(runner.job, found.state == "waiting" and found.run_at.timestamp())
        while self.runners:
            self._abandon(self.runners[0])

    def _abandon(self, runner):
        """Its job goes on to a map, which must queue nothing."""
        self.runners.remove(runner)
        runner.stop()
        assert not call_map(self, runner, Map("late", TASKS[0], "ab", {}, catches=False))
        runner.abandon()

    def cut_off(self, runner):
        runner.cut_off()
        self.model.cut_off(runner.job)
        self._abandon(runner)

    def advance(self, seconds):
        if any(self.clock() + seconds >= runner.began + LEASE for runner in self.runners):
            self.crash()
        else:
            self.clock.advance(seconds)

    # Checks.

    def _may_take(self, runner):
        waiting = self.model.having("waiting")
        return [job for job in waiting if not runner.queues or job.queue in runner.queues]

    def _check_start(self, runner):
        model, current = self.model, runner.current
        job = runner.job = model.jobs[current.id]
        assert not runner.stopping, f"A runner that is stopping started {job}"
        assert not model.obstacle(job), f"A job started although {model.obstacle(job)}: {job}"
        assert job in self._may_take(runner), f"A runner of {runner.queues} started {job}"
        assert job.attempts < model.allowed_attempts(job), f"A job started with no attempt left: {job}"
        assert current.approval == job.approval, f"A job has the approval {current.approval!r}: {job}"
        assert current.retries == job.retries, f"A job has counted {current.retries} retries: {job}"
        if job.task in TASKS:
            args = {"account": job.account, "cost": job.cost}
            assert runner.args == (args,), f"A job has the args {runner.args}: {job}"
        self._check_order(job, self._may_take(runner))
        model.start(job)

    def _check_order(self, job, others):
        model = self.model
        for other in others:
            is_due = other.task in TASKS and not self._may_be_passed(other) and model.must_start(other)
            assert not (is_due and other.priority < job.priority), f"{job} started before {other}"
            if (other.task, other.queue, other.priority) == (job.task, job.queue, job.priority):
                # An interrupted job keeps its place, and a suspect starts apart from the others.
                is_turn = model.option(job, "fair_key") and not (job.was_interrupted or other.suspect)
                is_passed_over = is_due and is_turn and other.account != job.account
                is_passed_over = is_passed_over and self.seen[other.id].name == self.seen[job.id].name
                other.passed_over = other.passed_over + 1 if is_passed_over else 0
                assert other.passed_over <= LONGEST_RUN_OF_TURNS, f"{job} has taken the turn of {other}"

    def _may_be_passed(self, job):
        """The line for a limit's key has an order of its own, and room may be kept for a costly job.

        A dependant, or a parent whose child has expired, may have become ready after a runner's choice.
        """
        limits, has_expired_child = self.model.limits, any(one.expires < inf for one in job.all_children)
        return job.was_keyed or limits.keyed(job) or limits.rivals(job) or job.parents or has_expired_child

    def _check_nothing_left(self, runner):
        for job in self._may_take(runner):
            assert not self.model.must_start(job), f"A job is stranded: {job}"
        for job in self.model.jobs.values():
            assert not self.model.expired(job), f"An expired job still waits: {job}"
        for name, schedule in self.schedules.items():
            held_up = name != DECLARED and (runner.queues or self.model.paused)
            assert held_up or schedule.due > runner.began, f"A tick of {name} was left"

    def _catch_up(self):
        """Apply what runners may do whenever they look, where the product shows that they have."""
        self.seen = {job.id: job for job in self.cron.find_jobs(limit=10_000)}
        # A child that expires wakes its parent, which a tick then finds due.
        self._fail_unstarted([job for job in self.model.having("waiting") if job.mapped_by])
        for name, schedule in self.schedules.items():
            if (due := self._next_tick(name)) != schedule.due:
                new, last = [job for job in self._unknown() if job.name == name], schedule.last
                if new and last and last.id in self.seen and self.seen[last.id].attempts > last.attempts:
                    self.model.fail_unstarted(last)  # just before the tick
                if schedule.tick():
                    assert len(new) == 1, f"A tick of {name} gave the runs {new}"
                    schedule.add_run(new[0].id)
                assert due == schedule.due, f"{name} has lost its phase"
        self._fail_unstarted(self.model.having("waiting"))

    def _fail_unstarted(self, jobs):
        for job in jobs:
            if job.id in self.seen and self.seen[job.id].state == "failed":
                self.model.fail_unstarted(job)

    def _next_tick(self, name):
        if name == EVENT:
            return self.cron.next_scheduled(EVENT)
        kind = "schedule" if name == DECLARED else "task schedule"
        (listed,) = schedules.list_schedules(self.cron.runtime, kinds=[kind]).items
        return listed.next_at.timestamp()

    def _unknown(self):
        return [job for job in self.seen.values() if job.id not in self.model.jobs]

    def compare(self):
        self._catch_up()
        assert not self._unknown(), f"Jobs that should not exist: {self._unknown()}"
        for job in self.model.jobs.values():
            found = self.seen.get(job.id)
            assert found, f"A job is lost: {job}"
            assert found.state == job.state, f"A job is {found.state} ({found.error}), and should be {job}"
            attempts = job.attempts + (job.state == "running")
            assert found.attempts == attempts, f"A job has spent {found.attempts} attempts: {job}"
            assert found.result == job.result, f"A job has the result {found.result!r}: {job}"
            assert set(found.tags) == set(job.tags), f"A job has the tags {found.tags}: {job}"
            assert found.meta == job.meta, f"A job has the meta {found.meta}: {job}"
            assert found.parent_id == (job.mapped_by and job.mapped_by.id), f"A job has another parent: {job}"
            if job.state == "waiting" and not job.blocked and (children := job.children.get(job.wait)):
                progress = sum(child.has_ended for child in children), len(children), ""
                assert found.progress == progress, f"A job has {found.progress}, and not {progress}: {job}"

    def check_tags(self):
        for tag in TAGS:
            tagged = {job.id for job in self.model.jobs.values() if tag in job.tags}
            found = {job.id for job in self.cron.find_jobs(tag=tag, limit=10_000)}
            assert found == tagged, f"The tag {tag} finds {found}, and should find {tagged}"
            store = self.cron.runtime.store
            entries = store.count(list(store.lanes(tag_prefix(tag))), 10_000)
            assert entries == len(tagged), f"The tag {tag} has {entries} entries for the jobs {tagged}"

    def _prune_between_batches(self):
        """As a busy runner does: one chunk at a time, while more jobs keep ending."""
        runtime, settings = self.cron.runtime, self.cron.runtime.settings
        runtime.settings = replace(settings, history_count=0)
        pruner = Pruner(runtime)
        for _ in self.model.having("done", "cancelled"):
            pruner.history_grew(1)
            pruner.step(idle=False)
        runtime.settings = settings

    def prune(self, busy):
        self._prune_between_batches() if busy else list(prune(self.cron.runtime, keep=0))
        model, left = self.model, {job.id for job in self.cron.find_jobs(limit=10_000)}
        for job in model.having("done", "cancelled"):
            awaited = [
                child
                for child in model.dependants(job)
                if child.state not in ("done", "cancelled")
                or (child.run_if, job.state) == ("done", "cancelled")
            ]
            if job.id in left:
                assert model.dependants(job) or model.is_needed(job), f"Pruning left {job}"
            else:
                assert not (model.is_needed(job) and job.mapped_by.id in left), (
                    f"Pruning took the child {job}"
                )
                assert not any(child.id in left for child in awaited), f"Pruning strands after {job}"
        for job in model.having("done", "cancelled"):
            if job.id not in left:
                del model.jobs[job.id]

    def check_nothing_leaks(self):
        """Run what can run, and delete the rest. The store must then keep nothing of any job."""
        self.finish_all()
        while self.model.paused:
            kind, name = self.model.paused.pop()
            self.cron.resume(name) if kind == "task" else self.cron.resume(queue=name)
        self._check_every_job_ends()
        for job in list(self.model.jobs.values()):  # a parent before its children
            self.seen[job.id].delete()
            self.model.delete(job)
        # Limits and fair keys forget their jobs only when a runner next looks, and that may add runs.
        self._run_much_later()
        for job in self.cron.find_jobs():
            job.delete()
        self.clock.advance(2 * 86_400)
        list(prune(self.cron.runtime))
        leaked = leftovers(self.cron.runtime.store)
        assert not leaked, f"Records have leaked: {leaked}"

    def _check_every_job_ends(self):
        """No limit may keep room for ever. Only a job that depends on a person may be left."""
        left, idle_rounds = None, 0
        while left != []:
            self._run_much_later()
            before, waiting = left, self.model.having("waiting")
            left = [(job, job.due) for job in waiting if job.due < inf and not job.blocked and not job.is_run]
            idle_rounds = idle_rounds + 1 if left == before else 0
            assert idle_rounds < 2, f"Jobs never end: {left}"

    def _run_much_later(self):
        self.clock.advance(2000)
        self.add_runner()
        while self.runners:
            end_attempt(self, self.runners[0], "return")
        self.settle()
