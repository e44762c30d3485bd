import random
from collections import Counter

import pytest

from pseudocron import PseudoCron, Retry, on
from pseudocron.jobs.pruning import prune
from pseudocron.model import lanes
from pseudocron.runner import stats
from pseudocron.site import signals
from tests.support.proxy import Proxy

HOOK = "my_execute_task_work"
HOUR, DAY, WEEK = 3600, 86_400, 7 * 86_400


@pytest.fixture(autouse=True)
def _work(_isolated):
    @on(HOOK, max_attempts=1)
    def work(args):
        if args == "fail":
            raise OSError
        if args == "retry":
            raise Retry(after=365 * DAY)


def test_figures_add_up_across_instances_and_survive_pruning(cron, address, clock):
    other = PseudoCron(clock=clock, **address.settings)
    cron.add_tasks_to_queue("work", ["ok", "fail", "retry"])
    clock.advance(2)
    cron.run_due()
    other.add_task_to_queue("work", "ok")
    clock.advance(10)
    other.run_due()
    other.close()
    assert sum(prune(cron.runtime, keep=0)) == 2
    totals = stats.totals(cron.runtime)[HOOK]
    assert totals.outcomes == {"done": 2, "error": 1, "retry": 1}
    assert totals.lateness == stats.Histogram([0, 0, 0, 0, 0, 3, 4, 4, 4, 4, 4, 4], 16.0)
    assert totals.duration.counts[-1] == 4
    for span, points in (HOUR, 60), (DAY, 96), (WEEK, 84):
        *before, last = stats.series(cron.runtime, span, points)
        assert last[1:] == (2, 1, 4.0, 10.0)
        assert [point[1:] for point in before] == [(0, 0, 0, 0)] * (points - 1)


@pytest.mark.parametrize(("span", "points"), [(HOUR, 60), (HOUR, 7), (DAY, 48), (DAY, 60), (WEEK, 56)])
def test_each_attempt_falls_in_the_point_of_its_time(local_cron, clock, span, points):
    chance, times = random.Random(points), []
    for _ in range(20):
        clock.advance(chance.randrange(span // 8))
        local_cron.add_task_to_queue("work", "ok")
        local_cron.run_due()
        times.append(clock.now)
    list(prune(local_cron.runtime))
    found = stats.series(local_cron.runtime, span, points)
    step = found[1].at - found[0].at
    assert len(found) == points
    assert step.total_seconds() == pytest.approx(span / points, rel=0.1)
    assert found[-1].at <= clock.now < found[-1].at + step
    expected = Counter((time - found[0].at) // step for time in times)
    assert [point.done for point in found] == [expected[index] for index in range(points)]


def test_old_periods_and_hooks_are_dropped(local_cron, clock):
    on("my_execute_task_new")(lambda args: None)
    for name in "work", "new":
        clock.advance(91 * DAY)
        local_cron.add_task_to_queue(name, "ok")
        local_cron.run_due()
    list(prune(local_cron.runtime))
    assert list(stats.totals(local_cron.runtime)) == ["my_execute_task_new"]
    assert local_cron.runtime.store.count([lanes.EXPIRING], 100) == 3


def test_a_time_in_the_past_is_not_lateness_and_an_expiry_is_a_failure(local_cron, clock):
    local_cron.add_task_to_queue("work", "ok", expires=1)
    clock.advance(2)
    local_cron.add_task_to_queue("work", "ok", run_at=clock() - DAY)
    local_cron.run_due()
    assert stats.series(local_cron.runtime, HOUR, 60)[-1][1:] == (1, 1, 0, 0)


def test_counts_outlast_an_outage(networked_address):
    with Proxy(networked_address.url) as proxy:
        cron = PseudoCron(store=proxy.url, namespace=networked_address.namespace)

        def flush_during_an_outage(runtime, claims):
            proxy.cut()
            runtime.process.reporter.stats.flush()
            proxy.restore()
            during.append(stats.totals(runtime))

        during = []
        job = cron.add_task_to_queue("work", "ok")
        with signals.attempts_recorded.connected_to(flush_during_an_outage):
            cron.run_due()
        assert during == [{}]
        assert job.refresh().state == "done"
        assert stats.totals(cron.runtime)[HOOK].outcomes == {"done": 1}
        cron.close()


def test_damaged_figures_start_again(local_cron):
    store = local_cron.runtime.store
    for _ in range(2):
        for record in store.scan(["stats", lanes.EXPIRING], 10):
            record.body = '"junk"'
            assert store.write([], [record], [], 1)
        local_cron.add_task_to_queue("work", "ok")
        local_cron.run_due()
    assert stats.totals(local_cron.runtime)[HOOK].outcomes == {"done": 1}
    assert stats.series(local_cron.runtime, HOUR, 60)[-1].done == 1


def test_many_hooks_are_written_a_share_at_a_time(local_cron, monkeypatch):
    monkeypatch.setattr(stats, "_AT_A_TIME", 2)
    runtime = local_cron.runtime
    tally = stats.Tally(runtime)
    for number in range(5):
        tally.note_ended(f"hook {number}", "done", runtime.now())
    tally.flush(everything=False)
    assert len(stats.totals(runtime)) == 2
    tally.flush()
    assert [one.outcomes for one in stats.totals(runtime).values()] == [{"done": 1}] * 5


def test_a_dead_runners_jobs_are_counted_as_lost(local_cron):
    runtime, job = local_cron.runtime, local_cron.add_task_to_queue("work", "ok")
    runtime.store.claim([job.record.lane], runtime.now(), 1, lanes.RUNNING + "gone", 1)
    local_cron.run_due()
    assert stats.totals(runtime)[HOOK].outcomes == {"lost": 1, "done": 1}
