"""How long each dashboard page takes over a large history.

    python -m benchmarks.dashboard [--records N] [--store URL]

Exits with 1 if a page's median is 100 ms or more. The pages are timed again with 10,000 fair keys waiting.
It works in a throwaway namespace, and removes it.
"""

import argparse
import os
import statistics
import sys
import time

from benchmarks.measure import available, flask_cron, heading, row
from pseudocron import Limit, on, recurring, task
from pseudocron.jobs.pruning import settle_dependencies
from pseudocron.model import lanes
from pseudocron.model.job import KEY, TASK_PREFIX, AttemptData, JobData, attempt_key
from pseudocron.model.record import SECOND, Record, new_id, new_rev, to_body
from tests.support.stores import KINDS, NETWORKED, SERVERS

TARGET_MS = 100
NAMES = [f"task_{number}" for number in range(20)]
CHUNK = 5000
FAIR_KEYS = 10_000
WITH_KEYS = "overview", "tasks", "all jobs", "waiting jobs", "jobs of one name", "jobs of one tag"
TRACEBACK = '  File "app.py", line 12, in handler\n    deliver(message, retries=3)\n' * 30
WEEK = 7 * 86_400 * SECOND


def job_records(number, at, failures):
    """An ended job and its failed attempts. One job in 50 has failed, and one in 1,000 is in review."""
    hook, job_id = TASK_PREFIX + NAMES[number // 7 % len(NAMES)], new_id()
    state = lanes.REVIEW if number % 1000 == 1 else lanes.FAILED if failures else lanes.DONE
    error = "TimeoutError: no answer within 30 s" if failures else ""
    data = JobData(
        hook, at - SECOND, attempts=failures or 1, attempt_records=failures, started=at - 5000, error=error
    )
    args = {"to": f"user{number}@example.com", "subject": "Your order has shipped", "order": number}
    yield Record(KEY + job_id, lanes.name(state, hook), at, to_body(data), to_body(args))
    for index in range(failures):
        attempt = AttemptData(job_id, index + 1, at - 5000, "error", error, TRACEBACK)
        yield Record(attempt_key(job_id, index), lanes.name(lanes.ATTEMPTS, hook), at, to_body(attempt))


def fill(cron, count):
    """Returns the id of a job with the most attempts that are kept."""
    runtime = cron.runtime
    now = runtime.now()
    for start in range(0, count, CHUNK):
        records = [
            record
            for number in range(start, min(start + CHUNK, count))
            for record in job_records(number, now - WEEK + WEEK * number // count, int(number % 50 == 0))
        ]
        assert runtime.store.write(records, [], [], new_rev())
    troubled = list(job_records(0, now, 100))
    assert runtime.store.write(troubled, [], [], new_rev())
    partner = Limit("partner", concurrency=5, rate=(100, 60))
    for name in NAMES:
        on(TASK_PREFIX + name, limits=[partner], concurrency=10)(lambda args: None)
        cron.add_tasks_to_queue(name, [{"order": number} for number in range(1000)], delay=3600, tags=[name])
    for name in NAMES:  # jobs that wait for one that has failed
        cron.add_tasks_to_queue(name, [{}] * 100, after=[troubled[0].key.removeprefix(KEY)])
    settle_dependencies(runtime)
    for number in range(200):
        recurring(3600 + number, name=f"schedule_{number}")(lambda: None)
    runtime.schedules.sync()
    return troubled[0].key.removeprefix(KEY)


def add_keys(cron):
    """Jobs under 500 keys whose limits are full, and three under each fair key."""
    limited = task(name="limited", rate=(1, 3600), rate_key="customer")(lambda customer: None)
    limited.enqueue_many([{"customer": number % 500} for number in range(1500)])
    cron.run_due()
    fair = task(name="fair", fair_key="customer")(lambda customer: None)
    fair.enqueue_many([{"customer": number % FAIR_KEYS} for number in range(3 * FAIR_KEYS)])


def pages(runtime, job_id):
    middle = f"{runtime.now() - WEEK // 2}-job:0"
    return {
        "overview": "",
        "overview, 7 days": "?span=week",
        "all jobs": "jobs",
        "done jobs": "jobs?state=done",
        "done jobs, half way down": f"jobs?state=done&cursor={middle}",
        "failed jobs": "jobs?state=failed",
        "waiting jobs": "jobs?state=waiting",
        "jobs of one name": "jobs?name=task_3",
        "jobs of one tag": "jobs?tag=task_3",
        "search, many matches": "jobs?state=done&q=shipped",
        "search, no match": "jobs?q=nowhere",
        "search by id": f"jobs?q={job_id}",
        "queue, no match": "jobs?queue=nowhere",
        "a job with 100 attempts": f"job?id={job_id}",
        "tasks": "tasks",
        "tasks under one limit": "tasks?q=partner",
        "tasks by waiting jobs": "tasks?sort=waiting",
        "failures by error": "failures",
        "schedules": "schedules",
        "review": "review",
    }


def median_ms(client, path):
    """By the clock, and in this process's CPU time, which a busy machine changes less."""
    times, cpu_times = [], []
    for _ in range(11):
        start, cpu_start = time.perf_counter(), time.process_time()
        response = client.get(f"/_pseudocron/{path}")
        times.append((time.perf_counter() - start) * 1000)
        cpu_times.append((time.process_time() - cpu_start) * 1000)
        assert response.status_code == 200, f"{path}: {response.status}"
    return statistics.median(times), statistics.median(cpu_times)


def time_pages(client, title, paths):
    """Returns the slowest page's time."""
    heading(title, f"Median (target {TARGET_MS} ms)", "CPU")
    slowest = 0
    for name, path in paths.items():
        took, cpu = median_ms(client, path)
        slowest = max(slowest, took)
        row(name, f"{took:.1f} ms", f"{cpu:.1f} ms")
    return slowest


def kind_of(store):
    kind = {"postgresql": "postgres"}.get(scheme := store.partition("://")[0], scheme)
    if kind not in (NETWORKED if "://" in store else KINDS):
        raise argparse.ArgumentTypeError(f"give a server's URL, or one of {', '.join(KINDS)}")
    if "://" in store:
        os.environ[SERVERS[kind]] = store
    return kind


def main(rounds=None, kind="sqlite", records=1_000_000):
    """Returns the slowest page's time."""
    with flask_cron(kind, trigger="off", history_count=2 * records, history_age=30 * 86_400) as cron:
        client = cron.runtime.app.test_client()
        paths = pages(cron.runtime, fill(cron, records))
        client.post(cron.dashboard_link())
        slowest = time_pages(client, f"Page, with {records:,} ended jobs on {kind}", paths)
        add_keys(cron)
        paths = {name: paths[name] for name in WITH_KEYS} | {"tasks by waiting jobs": "tasks?sort=waiting"}
        return max(slowest, time_pages(client, f"Page, with {FAIR_KEYS:,} fair keys too", paths))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--records", type=int, default=1_000_000, help="ended jobs (default: a million)")
    parser.add_argument("--store", type=kind_of, default="sqlite", help="a server's URL, sqlite or files")
    options = parser.parse_args()
    sys.exit(not available(options.store) or main(kind=options.store, records=options.records) >= TARGET_MS)
