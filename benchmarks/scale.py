"""Whether a backlog or an idle site costs anything. For another store: python -m benchmarks.scale postgres"""

import statistics
import sys
import time
import timeit

from flask import Flask

from benchmarks.measure import apart, folder, heading, in_turn, peak_megabytes, row, seconds
from pseudocron import PseudoCron, add_tasks_to_queue, on
from pseudocron.runner.runner import one_off
from tests.support.stores import throwaway

SAMPLE = 10_000
BACKLOGS = {"waiting": ("job", {}), "delayed": ("job", {"delay": 86400}), "unhandled": ("other", {})}


def fill(settings, backlog, count):
    cron, (name, options) = PseudoCron(produce_only=True, **settings), BACKLOGS[backlog]
    for _ in range(count // SAMPLE):
        cron.add_tasks_to_queue(name, ({"n": n} for n in range(SAMPLE)), **options)
    cron.close()


def drain_sample(settings):
    """Adds as many jobs as it runs, so the backlog stays as it is."""
    cron, ran = PseudoCron(Flask("bench"), **settings), []

    @on("my_execute_task_job")
    def job(args):
        ran.append(None)
        if len(ran) == SAMPLE:
            runner.stop(10)

    for _ in range(10):
        add_tasks_to_queue("job", ({"n": n} for n in range(SAMPLE // 10)))
    runner = one_off(cron.runtime.services)
    took = seconds(runner.drain)
    return {"rate": len(ran) / took, "memory": peak_megabytes()}


def idle_cost(settings):
    """Microseconds that the middleware adds to a request, with the timer running."""

    def bare(environ, start_response):
        return ()

    on("my_execute_task_job")(lambda args: None)
    wrapped, environ = PseudoCron(bare, trigger="thread", **settings), {"PATH_INFO": "/orders/17"}
    wrapped(environ, None)
    time.sleep(0.5)
    costs = [
        timeit.timeit(lambda: wrapped(environ, None), number=10**6)
        - timeit.timeit(lambda: bare(environ, None), number=10**6)
        for _ in range(5)
    ]
    time.sleep(1)
    before = time.process_time()
    time.sleep(10)
    return statistics.median(costs), (time.process_time() - before) * 10


def main(rounds, kind="sqlite"):
    idle = {}
    heading(
        f"Backlog on {kind}", "Jobs/s at 10,000", "at 1,000,000", "Change", "MB at 10,000", "at 1,000,000"
    )
    for backlog in BACKLOGS:
        with folder() as one, folder() as two, throwaway(kind, one) as small, throwaway(kind, two) as large:
            if backlog == "delayed":
                idle["0"] = apart(idle_cost, small.settings)
            apart(fill, small.settings, backlog, SAMPLE)
            apart(fill, large.settings, backlog, 1_000_000)
            found = in_turn(
                {"few": (drain_sample, small.settings), "many": (drain_sample, large.settings)}, rounds
            )
            few, many = found["few"], found["many"]
            change = f"{many['rate'] / few['rate'] - 1:+.0%}"
            row(backlog, few["rate"], many["rate"], change, few["memory"], many["memory"])
            if backlog == "delayed":
                idle["1,000,000"] = apart(idle_cost, large.settings)
    heading("Jobs scheduled", "Added to a request (target 0.5 µs)", "A quiet process (target 0.2% of a core)")
    for label, (cost, percent) in idle.items():
        row(label, f"{cost:.2f} µs", f"{percent:.3f}%")


if __name__ == "__main__":
    main(3, kind=sys.argv[1])
