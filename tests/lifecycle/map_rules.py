"""The rules of `Lifecycle` that take a parent and its children through their lives."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from tests.lifecycle.attempts import end_attempt
from tests.lifecycle.choices import maps, picks
from tests.lifecycle.model import ACTIONS
from tests.lifecycle.world import TAGS, TASKS

child_endings = st.lists(st.sampled_from(["return", "return", "Fail", "raise", "hold"]), max_size=3)


class MapRules(RuleBasedStateMachine):
    def _start_a_map(self, call):
        """Returns the parent, which is an urgent new job unless a runner has one already."""
        self.enqueue(TASKS[0], "a", {"priority": -2, "tags": TAGS[:1], "meta": {"user": 7}}, {}, [])
        if not (runner := self._some_runner(0)):
            return None
        parent = runner.job
        end_attempt(self.world, runner, call)
        return parent

    def _work_off(self, endings):
        for ending in endings:
            self.world.settle()
            self.work(0, [], ending)

    @rule(call=maps, endings=child_endings, retried=st.booleans())
    def fan_out(self, call, endings, retried):
        """Children end in some way, and their parent goes on. If it fails, a person may retry it."""
        rest = ["return"] * (len(call.accounts) + 2)
        if parent := self._start_a_map(call):
            self._work_off([*endings, *rest[len(endings) :]])
            if retried and parent.state == "failed":
                self._act("retry", parent)
                self._work_off(rest)

    @rule(call=maps, action=st.sampled_from(["cancel", "delete"]), retried=st.booleans())
    def stop_a_family(self, call, action, retried):
        """The first child has children of its own, and another may be running."""
        if parent := self._start_a_map(call):
            self._work_off([call])
            self._act(action, parent)
            if retried and parent.id in self.model.jobs:
                self._act("retry", parent)
                self._work_off(["return"] * 8)

    @precondition(lambda self: any(job.mapped_by for job in self.model.jobs.values()))
    @rule(action=st.sampled_from(list(ACTIONS)), number=picks)
    def act_within_a_family(self, action, number):
        family = [job for job in self.model.jobs.values() if job.mapped_by or job.children]
        jobs = [job for job in family if job.state in ACTIONS[action]] or family
        self._act(action, jobs[number % len(jobs)])
