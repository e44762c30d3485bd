from tests.chaos.audit import Execution, Fault, explain, most_at_once, most_within
from tests.chaos.players import LIMITS
from tests.chaos.storm import DECK, JOB_KILLS, run


def test_every_accepted_job_ends_and_every_repeat_has_a_fault(address, tmp_path):
    isolation = address.kind == "sqlite"  # job processes are slow to start
    faults = DECK + JOB_KILLS if isolation else DECK
    report = run(tmp_path, address, jobs=600, faults=len(faults), seed=1, isolation=isolation)
    assert report.problems == []
    assert report.accepted >= 600
    assert set(report.states) <= {"done", "review", "cancelled", "deleted"}
    assert set(report.checked) >= {f"{name} jobs" for name in ("limited", "keyed", "renamed", *LIMITS)}
    assert set(report.checked) >= {"steps", "dependants", "parents", "tags"}
    assert ("isolated jobs" in report.checked) == isolation


def test_only_runs_that_overlap_count_against_a_limit():
    runs = [Execution("", 7, began, ended) for began, ended in [(0, 2), (2, 5), (3, 4), (3.5, 6)]]
    assert [most_at_once(runs[:count]) for count in range(5)] == [0, 1, 1, 2, 3]
    assert [most_within(span, runs) for span in (0.5, 1, 2, 4)] == [1, 2, 3, 4]


def test_only_a_fault_that_could_cause_a_repeat_explains_it():
    execution = Execution("", pid=7, began=100, ended=100.1)
    assert explain(execution, [Fault("kill", 7, 100.2, 100.3)]) == "kill"
    assert explain(execution, [Fault("long lock", None, 100, 103)]) == "long lock"
    assert explain(execution, [Fault("kill", 8, 100, 100.1)]) is None
    assert explain(execution, [Fault("kill", 7, 105, 105.1)]) is None
    assert explain(execution, [Fault("long freeze", 7, 90, 93)]) is None
    assert explain(execution, [Fault("lock", None, 100, 100.3)]) is None
