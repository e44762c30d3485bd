import ssl
import threading

import pytest
import trustme
from flask import Flask

from pseudocron import Fail, NeedsReview, PseudoCron, current_job, on, recurring, task
from pseudocron.admin import schedules
from pseudocron.jobs import status
from pseudocron.model import lanes
from pseudocron.model.errors import LeaseLost
from pseudocron.model.record import Record, new_rev
from pseudocron.monitor.health import check
from pseudocron.runner.lease import Lease
from pseudocron.runner.runner import one_off
from pseudocron.site.registry import registry
from pseudocron.stores.transaction import transact
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for


def handle(name, function=lambda args: None, **policy):
    on(f"my_execute_task_{name}", **policy)(function)


def raising(error):
    def job(args):
        raise error

    return job


def problems(cron):
    """Levels by check. The test servers' own durability is not ours to judge."""
    found = [one for one in check(cron.runtime).findings if one.level != "ok"]
    assert all(one.advice for one in found)
    return {one.check: one.level for one in found if one.check != "durability"}


def finding(cron, name):
    return next((one for one in check(cron.runtime).findings if one.check == name), None)


@pytest.fixture
def slow_job(local_cron):
    """Runs the task `slow` in a real runner with one thread, until the test ends."""
    started, release = threading.Event(), threading.Event()
    handle("slow", lambda args: (started.set(), release.wait(60))[1], timeout=3600)
    cron = PseudoCron(
        clock=local_cron.runtime.clock,
        store=local_cron.runtime.settings.store,
        lock_ttl=3600,
        namespace=local_cron.runtime.settings.namespace,
    )
    job = cron.add_task_to_queue("slow")
    runner = threading.Thread(target=one_off(cron.runtime.services, threads=1).drain)
    runner.start()
    assert started.wait(30)
    yield job
    release.set()
    runner.join()


def test_new_and_quiet_sites_are_healthy(local_cron, clock):
    assert problems(local_cron) == {}
    handle("mail")
    local_cron.add_task_to_queue("mail")
    local_cron.add_task_to_queue("mail", delay=40 * 86_400)
    local_cron.run_due()
    clock.advance(30 * 86_400)
    assert check(local_cron.runtime).ok
    assert problems(local_cron) == {}
    assert "30 days ago" in finding(local_cron, "runner").message


def test_a_stall_is_an_error_until_the_work_runs(local_cron, clock):
    handle("mail")
    local_cron.add_task_to_queue("mail")
    clock.advance(599)
    assert problems(local_cron) == {}
    clock.advance(1)
    health = check(local_cron.runtime)
    assert not health.ok
    assert health.summary == "Nothing is running mail, due 10 minutes ago."
    local_cron.run_due()
    assert problems(local_cron) == {}


def test_everything_that_waits_for_a_person_is_a_warning_and_nothing_is_written(cron, monkeypatch):
    handle("broken", raising(Fail("hunter2")))
    handle("flaky", raising(OSError("hunter2")))
    handle("refund", raising(NeedsReview("hunter2")))
    recurring(3600, name="old")(lambda: None)
    for name in "broken", "flaky", "refund":
        cron.add_task_to_queue(name, {"password": "hunter2"})
    cron.run_due()
    registry.set("old", [])
    cron.pause("flaky")
    monkeypatch.setattr(cron.runtime.store, "write", lambda *_: pytest.fail("health wrote"))
    assert problems(cron) == dict.fromkeys(
        ["failures", "retrying", "reviews", "orphans", "pauses"], "warning"
    )
    assert check(cron.runtime).ok
    assert "1 job (broken) failed" in finding(cron, "failures").message
    assert "hunter2" not in repr(check(cron.runtime))


def test_a_store_that_is_down_is_named_and_recovers(networked_address):
    with Proxy(networked_address.url) as proxy:
        cron = PseudoCron(store=proxy.url, namespace=networked_address.namespace)
        assert check(cron.runtime).ok
        proxy.cut()
        assert problems(cron) == {"store": "error"}
        assert check(cron.runtime).summary.startswith("The store cannot be used")
        proxy.restore()
        wait_for(lambda: check(cron.runtime).ok)
        cron.close()


def test_a_store_that_does_not_exist_is_not_created(local_cron, tmp_path):
    local_cron.runtime.create = False
    assert problems(local_cron) == {"store": "warning"}
    assert not list(tmp_path.rglob("*.db"))


def test_a_damaged_record_is_a_finding(local_cron):
    local_cron.runtime.store.write([Record("schedule:x", lanes.DECLARED, 1, "[]")], [], [], new_rev())
    assert problems(local_cron) == {"health": "error"}


def test_a_risk_to_the_store_is_reported(local_cron, tmp_path):
    local_cron.add_option("a", 1)
    assert check(local_cron.runtime).summary == "Everything is working."
    (tmp_path / "store/jobs.db").unlink()
    assert "deleted or replaced" in finding(local_cron, "durability").message


def test_a_container_without_a_volume_is_reported(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pseudocron.site.hosts.container_without_volume", lambda folder: True)
    assert "Mount a volume" in finding(PseudoCron(), "durability").advice


def test_a_job_added_with_a_past_time_is_not_overdue(local_cron, clock):
    handle("mail")
    on("event")(lambda: None)
    local_cron.add_task_to_queue("mail", run_at=clock() - 86_400)
    local_cron.schedule_single_event(clock() - 86_400, "event")
    assert problems(local_cron) == {}
    clock.advance(600)
    assert "event" in finding(local_cron, "overdue").message


def test_paused_and_limited_jobs_are_not_overdue(local_cron, clock):
    handle("mail")
    handle("limited", rate=(1, 7200))
    local_cron.pause("mail")
    local_cron.add_task_to_queue("mail")
    local_cron.add_tasks_to_queue("limited", [1, 2])
    assert local_cron.run_due() == 1
    clock.advance(7200 + 400)
    assert problems(local_cron) == {"pauses": "warning"}
    clock.advance(600)
    assert finding(local_cron, "overdue").message.startswith("Nothing is running limited,")


def test_work_behind_a_busy_runner_is_a_backlog(local_cron, clock, slow_job):
    handle("mail")
    local_cron.add_task_to_queue("mail")
    clock.advance(900)
    assert problems(local_cron) == {"overdue": "warning"}
    assert "backlog of mail" in finding(local_cron, "overdue").message


def test_a_job_past_its_time_limit_is_named(local_cron, clock, slow_job):
    for _ in range(2):
        clock.advance(1801)
        # The lease is renewed by real time, which has not moved.
        [lock] = local_cron.runtime.store.scan([lanes.RUNNERS], 1)
        lock.at += 1801 * 10**6
        assert local_cron.runtime.store.write([], [lock], [], new_rev())
    wait_for(lambda: problems(local_cron) == {"time-limit": "warning"})
    assert slow_job.id in finding(local_cron, "time-limit").message


def test_an_idle_runner_does_not_hide_a_stall(local_cron, clock):
    handle("mail")
    local_cron.add_task_to_queue("mail")
    clock.advance(900)
    lease = Lease(local_cron.runtime, "worker", 1, 30)
    lease.acquire(["worker:idle"])
    assert problems(local_cron) == {"overdue": "error"}
    assert "A runner is alive" in finding(local_cron, "overdue").advice
    lease.release()


def test_jobs_of_a_dead_runner_become_an_error_if_nobody_takes_them_back(local_cron, clock):
    runtime = local_cron.runtime
    handle("mail")
    lane = local_cron.add_task_to_queue("mail").record.lane
    lease = Lease(runtime, "worker", 1, 30)
    lease.acquire(["worker:doomed"])
    runtime.store.claim([lane], runtime.now(), 1, lease.lane, new_rev())
    clock.advance(31)
    assert problems(local_cron) == {"runner": "warning"}
    clock.advance(600)
    assert problems(local_cron) == {"runner": "error"}
    local_cron.run_due()
    assert problems(local_cron) == {}
    lease.release()


def test_a_queue_that_nobody_serves_is_named(sqlite_address, clock):
    cron = PseudoCron(clock=clock, queues=["default"], **sqlite_address.settings)
    handle("mail")
    handle("video")
    cron.add_task_to_queue("video", queue="heavy")
    clock.advance(600)
    cron.add_task_to_queue("mail")
    assert cron.run_due() == 1
    assert check(cron.runtime).summary.startswith("No runner serves the queue heavy")


def test_a_schedule_that_does_not_tick_is_an_error_unless_paused(local_cron, clock):
    recurring(60, name="digest")(lambda: None)
    local_cron.run_due()
    clock.advance(660)
    assert check(local_cron.runtime).summary == "Nothing has started the schedule digest, due 10 minutes ago."
    schedules.set_paused(local_cron.runtime, "schedule:digest", True)
    assert problems(local_cron) == {"pauses": "warning"}


def test_an_unhandled_hook_degrades_after_ten_minutes(local_cron, clock):
    handle("send_email")
    local_cron.add_task_to_queue("send_emial")
    assert problems(local_cron) == {"unhandled": "warning"}
    assert "send_email" in finding(local_cron, "unhandled").advice
    clock.advance(600)
    assert problems(local_cron) == {"unhandled": "error"}


def test_a_producer_does_not_degrade(sqlite_address, clock):
    cron = PseudoCron(clock=clock, produce_only=True, **sqlite_address.settings)
    cron.add_task_to_queue("elsewhere")
    assert problems(cron) == {}
    clock.advance(600)
    assert problems(cron) == {"unhandled": "warning"}


def test_a_hook_that_another_process_takes_is_not_unhandled(sqlite_address, clock, project):
    cron = PseudoCron(clock=clock, **sqlite_address.settings)
    cron.add_task_to_queue("elsewhere", queue="first")
    cron.add_task_to_queue("elsewhere", queue="second")
    clock.advance(900)
    project.python(
        f"""
        from pseudocron import PseudoCron, on
        on("my_execute_task_elsewhere")(lambda args: None)
        assert PseudoCron(clock=lambda: {clock()}, queues=["first"]).run_due() == 1
        """,
        sqlite_address.environ,
    )
    assert problems(cron) == {"overdue": "warning"}
    clock.advance(600)
    assert problems(cron) == {"unhandled": "error"}


def test_a_job_that_is_often_interrupted_is_named(local_cron):
    seen = []

    def job(args):
        seen.append(problems(local_cron))
        if len(seen) <= 3:
            raise LeaseLost("recycled")

    handle("long", job)
    local_cron.add_task_to_queue("long")
    local_cron.run_due()
    assert seen == [{}, {}, {}, {"interrupted": "warning"}]
    assert problems(local_cron) == {}


def test_the_consumers_last_word_is_reported(sqlite_address, clock):
    cron = PseudoCron(clock=clock, broker="amqp://broker.invalid", **sqlite_address.settings)
    runtime = cron.runtime
    assert problems(cron) == {"broker": "warning"}
    transact(runtime.store, lambda change: status.report(change, "broker", runtime.now(), error="refused"))
    assert check(runtime).summary == "The RabbitMQ consumer reports: refused"
    transact(runtime.store, lambda change: status.report(change, "broker", runtime.now(), error=""))
    assert problems(cron) == {}
    clock.advance(600)
    assert finding(cron, "broker").message == "No RabbitMQ consumer has been seen for 10 minutes."


@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
def test_a_job_that_waits_for_one_that_ended_badly_is_seen(local_cron, ending):
    mended = []

    @task
    def fetch():
        if not mended:
            raise Fail("no")

    parent = fetch.enqueue()
    children = task(name="merge")(lambda: None).using(after=parent).enqueue_many([{}] * 3)
    assert finding(local_cron, "dependants") is None
    if ending == "is cancelled":
        parent.cancel()
    local_cron.run_due()
    children[0].cancel()
    found = finding(local_cron, "dependants")
    assert found.message.startswith("2 jobs (merge) cannot run")
    assert (found.level, found.page) == ("warning", f"job?id={parent.id}")
    mended.append(True)
    parent.retry()
    assert finding(local_cron, "dependants") is None


def test_a_job_that_runs_on_a_failure_is_not_stranded_by_it(local_cron):
    fetch = task(name="fetch")(lambda: None)
    parents = [fetch.enqueue().cancel(), fetch.using(delay=60).enqueue()]
    fetch.using(after=parents, run_if="ended").enqueue()
    local_cron.run_due()
    assert finding(local_cron, "dependants") is None


def test_later_failures_do_not_hide_such_a_job(local_cron, clock, monkeypatch):
    monkeypatch.setattr("pseudocron.monitor.backlog._SAMPLE", 3)
    fetch = task(name="fetch")(lambda: None)
    parent = fetch.enqueue().cancel()
    fetch.using(after=parent).enqueue()
    local_cron.run_due()
    clock.advance(1)
    for job in fetch.enqueue_many([{}] * 5):
        job.cancel()
    assert parent.id in finding(local_cron, "dependants").message


def test_other_errors_do_not_hide_a_failing_schedule(local_cron, clock):
    @recurring("daily", name="digest", backoff=3600)
    def digest():
        raise OSError("no route")

    @task(backoff=1)
    def flaky():
        if current_job().attempt == 1:
            raise OSError("once")

    local_cron.run_due()
    clock.advance(86_400)
    local_cron.run_due()
    flaky.enqueue_many([{}] * 201)
    for _ in range(2):
        clock.advance(2)
        local_cron.run_due()
    assert finding(local_cron, "retrying").message == "Being retried after an error: digest."


def test_a_schedule_with_no_handler_is_seen_before_it_is_due(sqlite_address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pseudocron.toml").write_text('[[schedules]]\nname = "sync"\nhook = "typo"\nwhen = "daily"')
    found = finding(PseudoCron(**sqlite_address.settings), "unhandled")
    assert (found.message, found.page) == ("There is no handler for the schedule sync.", "schedules?q=sync")


def test_a_resume_from_code_does_not_make_jobs_overdue(local_cron, clock):
    task(name="mail")(lambda: None).enqueue()
    local_cron.pause("mail")
    clock.advance(3600)
    local_cron.resume("mail")
    assert finding(local_cron, "overdue").level == "ok"


@pytest.mark.parametrize(
    ("scheme", "status", "words"),
    [
        ("http", 401, "was refused (HTTP 401)"),
        ("http", 301, "was redirected (HTTP 301)"),
        ("http", 200, "something other than this site's runner (HTTP 200)"),
        ("https", 200, "failed at TLS"),
    ],
)
def test_a_failed_loopback_is_named_and_the_job_still_runs(sqlite_address, endpoint, scheme, status, words):
    endpoint.status = status
    if scheme == "https":
        untrusted(endpoint)
    app = Flask(__name__)
    cron = PseudoCron(
        app, loopback_url=f"{scheme}://me:hunter2@{endpoint.address}", **sqlite_address.settings
    )
    on("my_execute_task_mail")(lambda args: None)
    job = cron.add_task_to_queue("mail")
    app.test_client().get("/")
    assert job.wait(30).state == "done"
    [found] = wait_for(lambda: [one for one in check(cron.runtime).findings if one.check == "loopback"])
    assert words in found.message
    assert found.level == "warning"
    assert "loopback_url" in found.advice
    assert "hunter2" not in repr(found)


def untrusted(server):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    server.socket = context.wrap_socket(server.socket, server_side=True)
