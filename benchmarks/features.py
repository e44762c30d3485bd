"""Every feature, timed through the public API, to find the worst gap."""

import logging
import random
import time

from benchmarks.measure import apart, available, flask_cron, heading, row, seconds
from pseudocron import add_task_to_queue, current_job, on, recurring, run_due, schedule_single_event, task
from pseudocron.testing import Harness

CASES = {}


def case(label, count):
    """A case declares its handlers, and returns the function that adds its nth job."""
    return lambda function: CASES.setdefault(label, (function, count)) and function


def idle(name="job", **options):
    on(f"my_execute_task_{name}", **options)(lambda args: None)


@case("args of 100 B", 5000)
def small(count):
    idle()
    return lambda n: add_task_to_queue("job", {"text": "x" * 90})


@case("args of 500 kB", 200)
def large(count):
    idle()
    return lambda n: add_task_to_queue("job", {"text": "x" * 500_000})


@case("@task, with a result", 5000)
def typed(count):
    @task
    def add(a: int, b: int) -> int:
        return a + b

    return lambda n: add.enqueue(n, b=1)


@case("async handler", 2000)
def asynchronous(count):
    @task
    async def job():
        pass

    return lambda n: job.enqueue()


@case("500 hooks", 5000)
def many_hooks(count):
    for n in range(500):
        idle(f"job{n}")
    return lambda n: add_task_to_queue(f"job{n % 500}")


@case("20 priorities", 5000)
def priorities(count):
    idle()
    return lambda n: add_task_to_queue("job", priority=random.randrange(20))


@case("a priority for each job", 2000)
def distinct_priorities(count):
    idle()
    return lambda n: add_task_to_queue("job", priority=n)


@case("unique keys", 3000)
def unique(count):
    idle()
    return lambda n: add_task_to_queue("job", unique=f"key {n}")


@case("at most once", 2000)
def once(count):
    idle(max_attempts=1)
    return lambda n: add_task_to_queue("job")


@case("concurrency of 2", 1000)
def concurrency(count):
    idle(concurrency=2)
    return lambda n: add_task_to_queue("job")


@case("concurrency for each of 100 keys", 1000)
def keyed(count):
    idle(concurrency_key="key")
    return lambda n: add_task_to_queue("job", {"key": n * 100 // count})


@case("a rate that is not reached", 1000)
def rated(count):
    idle(rate=(10**6, 60))
    return lambda n: add_task_to_queue("job")


@case("one failure, then success", 2000)
def retries(count):
    logging.disable()
    on("my_execute_task_job", backoff=0)(lambda args: 1 / (current_job().attempt - 1) and None)
    return lambda n: add_task_to_queue("job")


@case("three steps", 500)
def steps(count):
    on("my_execute_task_job")(lambda args: [current_job().step(name, int) for name in "abc"])
    return lambda n: add_task_to_queue("job")


@case("a chain of dependencies", 500)
def chain(count):
    idle()
    jobs = []
    return lambda n: jobs.append(add_task_to_queue("job", after=jobs[-1:]))


@case("dependants of one job", 2000)
def fan_out(count):
    idle()
    parent = add_task_to_queue("job")
    return lambda n: add_task_to_queue("job", after=parent)


@case("single events", 2000)
def events(count):
    on("event")(lambda n: None)
    return lambda n: schedule_single_event(time.time() - 1, "event", [n])


@case("10,000 schedules, due at once", 10_000)
def schedules(count):
    def declare(n):
        recurring("hourly", name=f"schedule {n}")(lambda: None)
        if n == count - 1:
            Harness().clock.advance(3600)

    return declare


def measure(label, kind):
    function, count = CASES[label]
    with flask_cron(kind) as cron:
        add = function(count)
        added = count / seconds(lambda: [add(n) for n in range(count)])
        drained = count / seconds(run_due)
        assert len(cron.find_jobs(state="done", limit=count)) == count
    return f"{added:,.0f} / {drained:,.0f}"


def main(rounds):
    kinds = [kind for kind in ("sqlite", "postgres", "mysql", "redis", "files") if available(kind)]
    heading("Added / drained per second", *kinds)
    for label in CASES:
        row(label, *(apart(measure, label, kind) for kind in kinds))
