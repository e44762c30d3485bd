"""The rules of `Lifecycle` that change schedules and events."""

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from pseudocron import WrongState
from pseudocron.admin import schedules
from tests.lifecycle.choices import picks
from tests.lifecycle.schedules import Schedule
from tests.lifecycle.world import DECLARED, EVENT, INTERVAL, SCHEDULED


class ScheduleRules(RuleBasedStateMachine):
    @precondition(lambda self: DECLARED in self.world.schedules)
    @rule()
    def pause_or_resume_schedule(self):
        schedule = self.world.schedules[DECLARED]
        if schedule.paused and ("task", DECLARED) not in self.model.paused:
            if ("queue", "default") in self.model.paused:
                return  # resuming would raise, to say that this pause still holds
            assert schedules.set_paused(self.cron.runtime, f"schedule:{DECLARED}", False)
            self.world.compare()  # a tick that is due passes first
            schedule.paused = False
        elif not schedule.paused:
            assert schedules.set_paused(self.cron.runtime, f"schedule:{DECLARED}", True)
            schedule.paused = True
            self._stop_runs(schedule)

    @precondition(lambda self: DECLARED in self.world.schedules)
    @rule(pause=st.sampled_from([True, True, False]), failures=st.sampled_from([4, 1, 0]))
    def run_schedule_now(self, pause, failures):
        self.world.look()
        schedule, ref = self.world.schedules[DECLARED], f"schedule:{DECLARED}"
        if pause and not schedule.paused:
            self.pause_or_resume_schedule()
        if schedule.make_way(is_tick=False):
            schedule.add_run(schedules.run_now(self.cron.runtime, ref).id)
        else:
            with pytest.raises(WrongState):
                schedules.run_now(self.cron.runtime, ref)
        for _ in range(failures):
            self.work(0, [], "raise")

    @precondition(lambda self: self.world.schedules)
    @rule(number=picks, ending=st.sampled_from(["Fail", "NeedsReview"]), order=st.permutations(range(3)))
    def revive_a_run_and_stop_its_schedule(self, number, ending, order):
        """A run ends badly. Then, in any order, a person revives it, a tick passes and the schedule stops."""
        name = list(self.world.schedules)[number % len(self.world.schedules)]
        self.world.advance(INTERVAL)
        for _ in self.world.schedules:
            self.work(0, [], ending)
        runs = [job for job in self.model.having("failed", "review", "cancelled") if job.task == name]

        def revive():
            for run in runs[:1]:
                self._act("approve" if run.state == "review" else "retry", run)

        def fail_some():
            for _ in range(4):
                self.work(0, [], "raise")

        def tick():
            self.world.advance(INTERVAL)
            fail_some()

        stops = {
            DECLARED: self.pause_or_resume_schedule,
            EVENT: self.add_or_delete_event,
            SCHEDULED: self._unschedule_task,
        }
        for index in order:
            self.world.settle()
            (revive, tick, stops[name])[index]()
        fail_some()

    @rule(intervals=st.lists(st.sampled_from([INTERVAL, INTERVAL, 100, None]), min_size=1, max_size=3))
    def change_task_schedule(self, intervals):
        """A user saves their settings a few times. None turns the schedule off."""
        for interval in intervals:
            self._schedule_task(interval) if interval else self._unschedule_task()
            self.world.advance(40)
            self.world.look()

    def _schedule_task(self, interval):
        now = self.world.clock()
        first = Schedule(self.model, SCHEDULED, interval, now + interval)
        schedule = self.world.schedules.setdefault(SCHEDULED, first)
        if schedule.interval != interval:
            schedule.interval, schedule.due = interval, first.due
        due = self.cron.schedule_task(SCHEDULED, interval, {"saved": now}, key=7).timestamp()
        assert due == schedule.due, f"A schedule is due at {due}, and should be at {schedule.due}"

    def _unschedule_task(self):
        schedule = self.world.schedules.pop(SCHEDULED, None)
        assert self.cron.unschedule_task(SCHEDULED, 7) == bool(schedule)
        if schedule:
            self._stop_runs(schedule)

    def _stop_runs(self, schedule):
        schedule.stop_runs()
        self.world.settle()  # a runner cancels their children

    @rule()
    def add_or_delete_event(self):
        if schedule := self.world.schedules.pop(EVENT, None):
            assert self.cron.clear_scheduled_hook(EVENT) == 1
            self._stop_runs(schedule)
        else:
            assert self.cron.schedule_event(self.world.clock(), "every_minute", EVENT)
            self.world.schedules[EVENT] = Schedule(self.model, EVENT, INTERVAL, self.world.clock())
