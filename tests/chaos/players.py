"""What the processes of a chaos run do. Each writes down what it did, outside the store."""

import json
import os
import random
import signal
import time
from collections import deque
from functools import partial
from pathlib import Path

from flask import Flask

from pseudocron import Fail, Limit, PseudoCron, Retry, add_action, current_job, task
from pseudocron.model.errors import StoreError
from tests.support.crew import note

# The shared limits. One with a rate needs a concurrency too, by which the audit bounds late starts.
LIMITS = {
    "partner": {"concurrency": 4, "cost": "cost"},
    "customer": {"concurrency": 2, "key": "account"},
    "tokens": {"concurrency": 3, "rate": (8, 0.2), "cost": "cost"},
}
# name: share of the jobs, longest run in seconds, options
TASKS = {
    "quick": (64, 0, {}),
    "slow": (2, 0.2, {}),
    "flaky": (2, 0, {"backoff": 0.05}),
    "once": (2, 0.05, {"max_attempts": 1}),
    "limited": (3, 0.02, {"concurrency": 2}),
    "keyed": (4, 0.02, {"concurrency_key": "account"}),
    "stepped": (3, 0.01, {"backoff": 0.05}),
    "dependant": (4, 0.01, {}),
    "isolated": (2, 0.02, {"isolate": True}),
    "caller": (2, 0.02, {"limits": ["partner", "customer"]}),
    "metered": (3, 0, {"limits": ["tokens", "partner"]}),
    "refused": (0.7, 0, {"limits": ["customer", "tokens"]}),
    "fair": (2, 0.01, {"fair_key": "account"}),
    "renamed": (2, 0.02, {"limits": ["partner"], "concurrency": 1}),
    "chooser": (0.7, 0, {}),
    "mistyped": (0.7, 0, {}),
    "parent": (0.7, 0.01, {}),
    "async parent": (0.7, 0.01, {}),
    "unlucky parent": (0.7, 0.01, {}),
    "unwanted parent": (0.7, 0, {}),
    # Only a map queues these.
    "child": (0, 0, {"limits": ["partner"], "fair_key": "account"}),
    "unwanted child": (0, 0, {}),
    "unwanted grandchild": (0, 0, {"limits": ["customer"]}),
}
ACCOUNTS = 3
STEPS = ["reserve", "charge", "ship"]
MESSAGES = ["shipped", "paid"]  # in the order of sending
CHILDREN = 3
FAILING_CHILD = 1  # of an unlucky parent
NEW_NAME = "renamed anew"
_CHILD_TASKS = {"unwanted parent": "unwanted child", "unwanted child": "unwanted grandchild"}

_tasks = {}


def _stamp():
    """An outcome quotes this, which tells the run that was recorded from those that were not."""
    return f"{os.getpid()} {time.monotonic()!r}"


def _step(label, seconds):
    stamp = _stamp()
    note(f"{label} {stamp} {seconds}", "steps")
    time.sleep(seconds)
    return stamp


def _take_steps(job, names, seconds):
    for name in names:
        label = f"{job.id}/{name}"
        note(f"{label} {job.step(name, _step, label, seconds)}", "returned")


def _map_args(name, args):
    many = [
        args | {"place": place, "fails": name == "unlucky parent" and place == FAILING_CHILD}
        for place in range(CHILDREN)
    ]
    return "parts", _tasks[_CHILD_TASKS.get(name, "child")], many


def _wait(job, name, args):
    """What a job does before the run that it writes down."""
    if name in ("parent", "unlucky parent", *_CHILD_TASKS):
        note(f"{job.id} {','.join(job.map(*_map_args(name, args)))}", "returned")
    elif name == "chooser":
        first, value = job.wait_for_any(*sorted(MESSAGES))
        note(f"{job.id} {first},{value},{job.wait_for(MESSAGES[1])}", "returned")
    elif name == "unwanted grandchild":
        raise Retry(after=0.1)  # until it is cancelled


def _perform(name, args):
    job = current_job()
    _wait(job, name, args)
    stamp, seconds = _stamp(), args["seconds"]
    note(f"{job.id} {stamp} {seconds}", "runs")
    if args.get("victim"):
        note(f"{job.id} {os.getpid()}", "victims")
    time.sleep(seconds)
    if name == "stepped":
        _take_steps(job, STEPS[:2] if job.attempt == 1 else STEPS, seconds)
    if name in ("flaky", "stepped") and job.attempt == 1:
        raise RuntimeError(stamp)
    if name == "refused" and not job.retries:
        raise Retry(stamp, after=0.05, hold="tokens")
    if (name == "mistyped" and not args.get("mended")) or (args.get("fails") and not job.data.decisions):
        raise Fail(stamp)
    return stamp


async def _perform_async(name, args):
    job = current_job()
    note(f"{job.id} {','.join(await job.amap(*_map_args(name, args)))}", "returned")
    stamp = _stamp()
    note(f"{job.id} {stamp} 0", "runs")
    return stamp


def _declare(name, options):
    def perform(**args):
        return _perform(name, args)

    return task(name=name, **options)(perform)


def prepare(isolation, release=0):
    """Each release but the first has renamed a task, and every other one has no fair keys."""
    if isolation:
        os.environ["PSEUDOCRON_APP"] = f"{__name__}:create_app()"
    os.environ["PROJECT"] = os.getcwd()  # by which `job_processes` knows those of this run
    for name, (share, _, given) in TASKS.items():
        options = given | {"limits": [Limit(one, **LIMITS[one]) for one in given.get("limits", ())]}
        if release % 2:
            options.pop("fair_key", None)
        handler = partial(_perform_async if name == "async parent" else _perform, name)
        if name == "renamed" and release:
            add_action(f"my_execute_task_{NEW_NAME}", handler, aliases=[name], **options)
            note(os.getpid(), "renamers")
        elif share:
            add_action(f"my_execute_task_{name}", handler, **options)
        else:
            _tasks[name] = _declare(name, options)


def create_app():
    """What a job process loads."""
    prepare(isolation=True, release=2)
    note(os.getpid(), "job-processes")
    app = Flask("crew", root_path=os.getcwd(), instance_path=os.getcwd())
    PseudoCron(app, **json.loads(Path("settings.json").read_text()))
    return app


def produce(cron, seed, allowed, accepted):
    """Enqueue as far as `allowed`."""
    dice = random.Random(f"{seed} {accepted.value}")
    shares = [share for share, _, _ in TASKS.values()]
    latest = deque(maxlen=2)  # jobs that take a while, and that cannot end in review
    while True:
        if accepted.value >= allowed.value:
            time.sleep(0.005)
            continue
        (name,) = dice.choices(list(TASKS), shares)
        parents = list(latest) if name == "dependant" else []
        args = {
            "seconds": dice.uniform(0, TASKS[name][1]),
            "account": dice.randrange(ACCOUNTS),
            "cost": dice.choice([1, 1, 3]),
            "parents": parents,
        }
        options = {} if name == "quick" else {"tags": [tag_of(args["account"])], "meta": {"task": name}}
        try:
            if name in ("fair", "caller") and dice.random() < 0.3:
                many = [args | {"account": dice.randrange(ACCOUNTS)} for _ in range(4)]
                jobs = cron.add_tasks_to_queue(name, many, delay=dice.choice([None, 0.05]), **options)
            else:
                jobs = [cron.add_task_to_queue(name, args, after=parents, **options)]
        except StoreError:
            time.sleep(0.05)
        else:
            note("\n".join(job.id for job in jobs), "accepted")
            accepted.value += len(jobs)
            if name not in ("quick", "once", "unwanted parent"):
                latest.append(jobs[0].id)


def tag_of(account):
    return f"account:{account}"


def host(cron):
    """A web process: its timer starts runs under the run lock. SIGHUP ends it gracefully."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    cron.start()
    signal.sigwait([signal.SIGHUP])
    cron.close()
