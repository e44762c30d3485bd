"""Child jobs, shared limits and fair keys, alone and together in a pipeline that calls a provider."""

import threading
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from urllib.error import HTTPError

from benchmarks import drains, peers
from benchmarks.capped import SPAWN, capped
from benchmarks.measure import available, choices, flask_cron, heading, in_turn, row, seconds
from benchmarks.workflows import huey_chord
from pseudocron import Limit, Retry, current_job, run_due, task

CHILDREN = 10_000
JOBS = 5000
CALLS = 300
RATE, AT_ONCE, LATENCY = 30, 3, 0.05  # the provider's: calls a second, calls at once, and seconds for each


def children(count):
    """From the parent's enqueue until it has added up the results."""

    @task
    def part(n):
        return n

    @task
    def parent():
        return sum(current_job().map("parts", part, ({"n": n} for n in range(count))))

    def work():
        job = parent.enqueue()
        run_due()
        assert job.refresh().result == sum(range(count))

    with flask_cron():
        return {"rate": count / seconds(work)}


def two_limits(count):
    limits = [Limit("calls", rate=(10**6, 60)), Limit("tokens", rate=(10**9, 60), cost="n")]
    for name in "first", "second":
        task(name=name, limits=limits)(drains.nothing).enqueue_many({"n": n} for n in range(count // 2))


def rate_and_concurrency(count):
    limits = [
        Limit("calls", rate=(10**6, 60)),
        Limit("each", concurrency=1, key=lambda args: args["n"] % 100),
    ]
    for name in "first", "second":
        task(name=name, limits=limits)(drains.nothing).enqueue_many({"n": n} for n in range(count // 2))


def part(customer):
    pass


def fair_in_bulk(count):
    task(fair_key="customer")(part).enqueue_many({"customer": n % 100} for n in range(count))


def fair_singly(count):
    fair = task(fair_key="customer")(part)
    for n in range(count):
        fair.enqueue(n % 100)


def newcomer(cron, _store, count, keys, singly):
    """The median wait of a new key's first job, while the others' jobs of 5 ms keep every thread busy."""
    started = threading.Semaphore(0)

    @task(fair_key="customer")
    def part(customer):
        if isinstance(customer, str):
            started.release()
        time.sleep(0.005)

    many = [{"customer": n % keys} for n in range(count)]
    for args in many if singly else ():
        part.enqueue(**args)
    part.enqueue_many([] if singly else many)

    def measure():
        cron.start()
        waits = []
        for n in range(11):
            time.sleep(0.2)
            waits.append(seconds(lambda n=n: (part.enqueue(f"new {n}"), started.acquire())))
        return median(waits) * 1000

    return measure


def provider(port, refusals):
    """Refuses a call that would pass its rate in any second, or its concurrency."""
    lock, accepted, slots = threading.Lock(), [], threading.Semaphore(AT_ONCE)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with lock:
                now = time.monotonic()
                has_room = (len(accepted) < RATE or accepted[-RATE] <= now - 1) and slots.acquire(False)
                accepted.extend([now] * has_room)
                refusals.value += not has_room
            if has_room:
                time.sleep(LATENCY)
                slots.release()
            self.send_response(204 if has_room else 429)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    port.put(server.server_port)
    server.serve_forever()


def pipeline(kind, calls):
    """Three documents at once. Each has a task of its own for its pages, and the three share the limit."""
    port, refusals = SPAWN.Queue(), SPAWN.Value("i", 0)
    server = SPAWN.Process(target=provider, args=(port, refusals), daemon=True)
    server.start()
    url, limit = f"http://127.0.0.1:{port.get()}/", Limit("provider", concurrency=AT_ONCE, rate=(RATE, 1))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(customer, page):
        with suppress(HTTPError), opener.open(url):
            return page
        raise Retry(after=1, hold=limit)

    readers = [task(name=f"read{n}", limits=[limit], fair_key="customer")(call) for n in range(3)]

    @task
    def document(customer):
        pages = [{"customer": customer, "page": page} for page in range(calls // 3)]
        return len(current_job().map("pages", readers[customer], pages))

    def work():
        assert sum(job.wait(120).result for job in [document.enqueue(n) for n in range(3)]) == calls

    with flask_cron(kind, trigger="thread") as cron:
        cron.start()
        took = seconds(work)
    server.kill()
    return {"seconds": took, "refusals": refusals.value}


def map_rows(rounds, scale):
    count = CHILDREN // scale
    found = in_turn({"ours": (children, count), "huey": (huey_chord, count)}, rounds)
    ours, huey = found["ours"]["rate"], found["huey"]["rate"]
    row(
        f"Children/s of a map of {count:,}, sqlite",
        ours,
        f"Huey's chord: {huey:,.0f}",
        f"{ours / huey:.1f}x",
        "8x",
    )


def limit_rows(rounds, scale):
    count = JOBS // scale
    for label, ours, theirs in (
        ("two shared rates, one with a cost", two_limits, "rate"),
        ("a shared rate, and 100 keys' concurrency", rate_and_concurrency, "keys"),
    ):
        if available("postgres"):
            calls = {
                "ours": (drains.ours, ours, "postgres", count),
                "dbos": (peers.dbos, theirs, "postgres", count),
            }
            rate, dbos = (figures["drain"] for figures in in_turn(calls, rounds).values())
            row(
                f"Jobs/s under {label}, postgres",
                rate,
                f"DBOS, one limit: {dbos:,.0f}",
                f"{rate / dbos:.1f}x",
                "5x",
            )


def fair_rows(rounds, scale):
    for kind in filter(available, ("sqlite", "postgres")):
        fills = {"plain": drains.fill, "in bulk": fair_in_bulk, "singly": fair_singly}
        found = in_turn(
            {how: (drains.ours, fill, kind, JOBS // scale) for how, fill in fills.items()}, rounds
        )
        plain = found.pop("plain")["drain"]
        for how, figures in found.items():
            rate, label = figures["drain"], f"Fair jobs/s over 100 keys, queued {how}, {kind}"
            row(label, rate, f"plain: {plain:,.0f}", f"{rate / plain:.2f}x", "0.5x")


def newcomer_rows(_rounds, scale):
    count = 100_000 // scale
    for keys, singly in (1, False), (1, True), (10_000 // scale, False), (10_000 // scale, True):
        label = (
            f"{count:,} jobs of {keys:,} key{'s' * (keys > 1)}, queued {'singly' if singly else 'in bulk'}"
        )
        row(
            f"A new key's wait behind {label}, ms",
            capped(60, "sqlite", newcomer, count, keys, singly),
            "",
            "",
            "50",
        )


def pipeline_rows(rounds, scale):
    calls = CALLS if scale == 1 else 2 * RATE
    least = calls / RATE - 1 + RATE / AT_ONCE * LATENCY
    for kind in filter(available, ("sqlite", "postgres")):
        found = in_turn({kind: (pipeline, kind, calls)}, rounds)[kind]
        took, label = found["seconds"], f"Seconds for a pipeline of {calls} calls, {kind}"
        row(label, f"{took:.2f}", f"its limits allow: {least:.2f}", f"{took / least:.2f}x", "1.1x")
        row("Calls that the provider refused", found["refusals"], "", "", "0")


CASES = {
    "map": map_rows,
    "limits": limit_rows,
    "fair": fair_rows,
    "newcomer": newcomer_rows,
    "pipeline": pipeline_rows,
}


def main(rounds, cases=CASES, quick=False):
    heading("Pipelines", "pseudocron", "Against", "Ratio", "Target")
    for case in cases:
        CASES[case](rounds, 10 if quick else 1)


if __name__ == "__main__":
    given = choices(__doc__, CASES)
    given.pop("kinds", None)
    main(**given)
