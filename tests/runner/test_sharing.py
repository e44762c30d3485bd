"""Two sites and a worker on one networked store."""

import time
from functools import partial

from pseudocron import PseudoCron, current_job, recurring
from tests.runner import parts
from tests.runner.parts import holders, note, only_on, outcomes, serve, visit
from tests.support.crew import work
from tests.support.stores import NETWORKED, throwaway
from tests.support.waiting import wait_for


def host(fast_by=0):
    real = time.time_ns
    time.time_ns = lambda: real() + fast_by * 10**9
    time.time = lambda: time.time_ns() / 10**9
    parts.prepare()
    recurring(0.25, name="tick")(lambda: note(current_job().due_at.timestamp(), "ticks"))


@only_on(*NETWORKED)
def test_each_job_and_tick_runs_once_though_one_clock_is_fast(crew, queue):
    crew.settings["runners"] = 2
    held, delayed = queue.add_task_to_queue("hold", "a"), queue.add_task_to_queue("note", "early", delay=55)
    crew.start(work, prepare=host)
    holders(crew, "a")  # under a lease of 30 s, which is over by the fast clock
    sites = [crew.start(serve, prepare=partial(host, fast_by)) for fast_by in (0, 60)]
    ids = [visit(crew, sites[number % 2], f"/add?name=note&args={number}") for number in range(40)]
    ids += [job.id for job in queue.add_tasks_to_queue("note", range(40, 400))]
    assert {tuple(outcomes(queue.get_job(one).wait(30))) for one in ids[:40]} == {("done",)}
    wait_for(lambda: len(crew.notes()) > 400 and len(crew.notes("ticks")) >= 4)
    (crew.folder / "a").touch()

    assert outcomes(held.wait(30)) == ["done"]
    assert delayed.refresh().state == "waiting"
    assert sorted(map(int, crew.notes()[1:])) == list(range(400))
    ticks = [float(line) for line in crew.notes("ticks")]
    assert len(set(ticks)) == len(ticks)
    assert max(ticks) <= queue.runtime.now() / 10**6


@only_on(*NETWORKED)
def test_two_namespaces_never_see_each_other(crew, queue, address):
    with throwaway(address.kind, crew.folder) as elsewhere:
        other = PseudoCron(produce_only=True, **elsewhere.settings)
        theirs = other.add_task_to_queue("note", "theirs", unique="key")
        other.update_option("colour", "red")
        ours = queue.add_task_to_queue("hold", "a", unique="key")
        crew.start(parts.drain)
        holders(crew, "a")
        assert (queue.find_jobs(), other.find_jobs(state="waiting")) == ([ours], [theirs])
        assert (queue.get_job(theirs.id), queue.get_option("colour")) == (None, None)

        crew.start(parts.drain, **elsewhere.settings).join(30)  # the same hooks, and another run lock
        assert (theirs.refresh().state, ours.refresh().state) == ("done", "running")
        other.close()
