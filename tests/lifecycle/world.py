"""The product and the model side by side, and the checks that they agree."""

from dataclasses import replace

from pseudocron import PseudoCron, add_action, recurring
from pseudocron.admin import schedules
from pseudocron.jobs.pruning import Pruner, prune
from pseudocron.model.lanes import CLOSED_LIMITS
from pseudocron.model.record import FOREVER
from pseudocron.site.registry import registry
from pseudocron.stores.transaction import each_record
from pseudocron.testing import Clock
from tests.lifecycle.model import BACKOFF, Model
from tests.lifecycle.runners import Runner, handler
from tests.lifecycle.schedules import Schedule

RUNNERS = 3
LEASE = 300
TASKS = ["mail", "sync"]
DECLARED, EVENT, SCHEDULED = "digest", "feed", "report"  # the last gets its schedule at run time
INTERVAL = 60


class World:
    def __init__(self, settings):
        self._settings = settings
        self.clock = Clock(1_800_000_000)
        self.model = Model(self.clock)
        self.cron = None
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
        for name in [*TASKS, SCHEDULED]:
            add_action(f"my_execute_task_{name}", handler, backoff=BACKOFF, **tasks[name])
        add_action(EVENT, handler, backoff=BACKOFF, **tasks[EVENT])
        if declare or DECLARED in self.schedules:
            recurring(INTERVAL, name=DECLARED, backoff=BACKOFF, **tasks[DECLARED])(handler)
            first = Schedule(self.model, DECLARED, INTERVAL, self.clock() + INTERVAL)
            self.schedules.setdefault(DECLARED, first)
            self.look()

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
        """Like `compare`. A new callback, or one down a chain, learns of its parents only at a look."""
        jobs = self.model.jobs.values()
        self.look() if any(job.run_if != "done" or job.doomed for job in jobs) else self.compare()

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
            self.runners.pop().abandon()

    def cut_off(self, runner):
        runner.cut_off()
        self.model.cut_off(runner.job)
        self.runners.remove(runner)
        runner.abandon()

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
            assert runner.args == ({"account": job.account},), f"A job has the args {runner.args}: {job}"
        for other in self._may_take(runner):
            # The line for a concurrency or rate key has an order of its own. A run or a dependant may
            # have become ready only after this runner made its choice.
            keyed = model.option(other, "concurrency_key") or model.option(other, "rate_key")
            plain = other.task in TASKS and not other.parents and not keyed
            if plain and other.priority < job.priority:
                assert not model.must_start(other), f"{job} started before {other}"
        model.start(job)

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
        for name, schedule in self.schedules.items():
            if (due := self._next_tick(name)) != schedule.due:
                new, last = [job for job in self._unknown() if job.name == name], schedule.last
                if new and last and last.id in self.seen and self.seen[last.id].attempts > last.attempts:
                    self.model.fail_unstarted(last)  # just before the tick
                if schedule.tick():
                    assert len(new) == 1, f"A tick of {name} gave the runs {new}"
                    schedule.add_run(new[0].id)
                assert due == schedule.due, f"{name} has lost its phase"
        for job in self.model.having("waiting"):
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
                assert model.dependants(job), f"Pruning left {job}"
            else:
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
        self.clock.advance(2000)
        self.add_runner()
        self.finish_all()
        self.settle()
        for job in self.seen.values():
            job.delete()
        # A rate's key forgets its blocked jobs at a look after its window. That look may add runs.
        self.clock.advance(2000)
        self.cron.run_due(queues=["unused"])
        for job in self.cron.find_jobs():
            job.delete()
        self.clock.advance(2 * 86_400)
        list(prune(self.cron.runtime))
        store = self.cron.runtime.store
        # A task whose rate was once reached keeps one record, with the time at which it opened again.
        kept = [
            lane
            for lane, at in store.lanes("").items()
            if at == FOREVER or not lane.startswith(CLOSED_LIMITS)
        ]
        lasting = ("schedule:", "event:", "index:event:", "event-lock:", "status:", "stats:", "migration:")
        lasting += ("task-schedule:",)
        lasting += ("isolation:cut-off:", "resumed:")  # one for each task or queue, not for each job
        leaked = [record for record in each_record(store, kept) if not record.key.startswith(lasting)]
        assert not leaked, f"Records have leaked: {leaked}"
