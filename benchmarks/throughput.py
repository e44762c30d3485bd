"""Enqueue and drain rates for jobs that do nothing, beside the peers."""

import gc
import os
import threading
import uuid

from benchmarks import peers
from benchmarks.measure import available, flask_cron, heading, in_turn, rate, row, seconds
from pseudocron import add_task_to_queue, add_tasks_to_queue, on, publish_task, run_due
from tests.support.stores import SERVERS

JOBS = 5000
FILE_JOBS = 1000  # Huey's file queue slows down as it grows, so a larger number would flatter us

# store, peer, drain target, enqueue target
RACES = [
    ("sqlite", peers.huey, "6x", "1.3x"),
    ("redis", peers.huey, "8x", "0.9x"),
    ("postgres", peers.pgqueuer, "2x", "1.5x"),
    ("postgres", peers.huey, "2x", "1.5x"),
    ("files", peers.huey, "1x", "none"),
    ("rabbitmq", peers.dramatiq, "2x", "1x"),
]


def ours(kind, count):
    """The drain is the whole of `run_due`, from taking the lock to the last outcome."""
    on("my_execute_task_job")(lambda args: None)
    with flask_cron(kind):
        enqueue = rate(count, lambda n: add_task_to_queue("job", {"n": n}))
        attempts = []
        drain = count / seconds(lambda: attempts.append(run_due()))
        assert attempts == [count]
        bulk = count / seconds(add_tasks_to_queue, "job", ({"n": n} for n in range(count)))
    return {"enqueue": enqueue, "drain": drain, "bulk": bulk}


def ours_on_rabbitmq(kind, count):
    """From the broker, through the SQLite store, to the hook; timed as the peers are."""
    import pika

    from pseudocron.runner.runner import Worker

    name, starts, url = f"bench{uuid.uuid4().hex[:8]}", peers.Starts(count), os.environ[SERVERS[kind]]
    on("my_execute_task_job")(lambda args: starts.mark())
    with flask_cron(broker=url, broker_exchange=name, broker_queue=name) as cron:
        enqueue = rate(count, lambda n: publish_task("job", {"n": n}))
        gc.collect()
        worker = Worker(cron.runtime.services)
        threading.Thread(target=worker.serve, daemon=True).start()
        cron.runtime.process.start_consumer()
        drain = starts.rate()
        worker.shut_down()
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        for suffix in ("", ".dead"):
            channel.queue_delete(name + suffix)
            channel.exchange_delete(name + suffix)
    return {"enqueue": enqueue, "drain": drain}


def main(rounds):
    contenders = {}
    races = [race for race in RACES if available(race[0])]
    for kind, peer, *_ in races:
        count = FILE_JOBS if kind == "files" else JOBS
        contenders[kind] = (ours_on_rabbitmq if kind == "rabbitmq" else ours, kind, count)
        contenders[kind, peer] = (peer, kind, count)
    if "postgres" in contenders and available("mysql"):
        contenders["mysql"] = (ours, "mysql", JOBS)
    found = in_turn(contenders, rounds)

    def compare(label, figure, beside, other, target):
        row(label, figure, beside, other, f"{figure / other:.2f}x", target)

    for index, figure in enumerate(("drain", "enqueue")):
        heading(f"{figure.title()}, jobs/s", "pseudocron", "Beside", "Its figure", "Ratio", "Target")
        for kind, peer, *targets in races:
            compare(kind, found[kind][figure], peer.__name__, found[kind, peer][figure], targets[index])
        if "mysql" in found:
            target = ("0.7x", "none")[index]
            compare("mysql", found["mysql"][figure], "our postgres", found["postgres"][figure], target)
    compare("sqlite, in bulk", found["sqlite"]["bulk"], "huey", found["sqlite", peers.huey]["enqueue"], "10x")
