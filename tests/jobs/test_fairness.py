"""Nothing waits behind unrelated work."""

import threading

import pytest
from sqlalchemy.orm import Session

from pseudocron import Fail, PseudoCron, add_action, job_failed, task
from pseudocron.testing import Harness
from tests.support.background import draining
from tests.support.spying import watch
from tests.support.sql import SERVERS, engine_for
from tests.support.waiting import wait_for


@pytest.fixture
def release():
    return threading.Event()


@pytest.fixture
def started():
    return []


@pytest.fixture
def hold(release, started):
    def hold(label):
        started.append(label)
        release.wait(30)

    return hold


@pytest.fixture
def mail():
    @task
    def mail(): ...

    return mail


def test_jobs_behind_a_full_key_are_not_read_for_another_keys_job(cron, hold, release, started):
    add_action("my_execute_task_sync", lambda args: hold(args["tenant"]), concurrency_key="tenant")
    cron.add_tasks_to_queue("sync", [{"tenant": "big"}] * 500)
    cron.add_task_to_queue("sync", {"tenant": "small"})
    traffic = watch(cron)
    with draining(cron, release):
        wait_for(lambda: len(started) == 2)
        characters = traffic.characters
        cron.pause("sync")
    assert sorted(started) == ["big", "small"]
    assert characters < 500 * 20  # a job's record is four times that


def test_jobs_that_came_one_by_one_leave_the_way_in_a_few_claims(local_cron, hold, release, started):
    add_action("my_execute_task_sync", lambda args: hold(args["tenant"]), concurrency_key="tenant")
    for tenant in ["big"] * 300 + ["small"]:
        local_cron.add_task_to_queue("sync", {"tenant": tenant})
    traffic = watch(local_cron)
    with draining(local_cron, release):
        wait_for(lambda: len(started) == 2)
        claims = traffic.calls.count("claim")
        local_cron.pause("sync")
    assert claims < 15


def test_many_distinct_keys_cost_no_more_a_job_than_few(local_cron):
    add_action("my_execute_task_sync", lambda _: None, concurrency_key="tenant")
    traffic, rows = watch(local_cron), []
    for keys in 4, 80:
        local_cron.add_tasks_to_queue("sync", [{"tenant": n % keys} for n in range(80)])
        traffic.clear()
        assert Harness(local_cron).drain() == 80
        rows.append(traffic.rows)
    assert rows[1] <= rows[0]


def test_a_task_with_nothing_running_gets_a_spare_thread(local_cron, hold, release, started, mail):
    add_action("my_execute_task_export", hold)
    local_cron.add_tasks_to_queue("export", range(30))
    job = mail.enqueue()
    with draining(local_cron, release):
        assert job.wait(20).state == "done"
        assert sorted(started) == [0, 1, 2, 3]


def test_there_are_no_more_spare_threads_than_threads(sqlite_address, hold, release, started):
    cron = PseudoCron(threads=2, **sqlite_address.settings)
    for name in "abcde":
        add_action(f"my_execute_task_{name}", hold)
        cron.add_tasks_to_queue(name, [name] * 3)
    traffic = watch(cron)
    with draining(cron, release):
        wait_for(lambda: len(started) >= 4)
        traffic.clear()
        wait_for(lambda: traffic.calls.count("lanes") >= 2)  # it has looked for work again
        assert sorted(started) == ["a", "a", "b", "c"]


def test_one_thread_means_one_job_at_a_time(sqlite_address, hold, release, started):
    cron = PseudoCron(threads=1, **sqlite_address.settings)
    for name in "ab":
        add_action(f"my_execute_task_{name}", hold)
        cron.add_task_to_queue(name, name)
    traffic = watch(cron)
    with draining(cron, release):
        wait_for(lambda: started)
        traffic.clear()
        wait_for(lambda: traffic.calls.count("lanes") >= 4)
        assert started == ["a"]


def test_a_runner_with_no_thread_left_gives_up_the_run_lock(sqlite_address, hold, release, started, mail):
    busy, idle = (PseudoCron(threads=2, **sqlite_address.settings) for _ in range(2))
    for name in "abcd":
        add_action(f"my_execute_task_{name}", hold)
        busy.add_task_to_queue(name, name)
    with draining(busy, release):
        wait_for(lambda: len(started) == 4)
        job = idle.add_task_to_queue("mail")
        wait_for(idle.run_due, 20)
        assert job.refresh().state == "done"


def test_an_enqueue_after_many_running_parents_is_one_write(cron, address, clock, release):
    @task
    def part(n):
        if n < 4:
            release.wait(30)

    @task
    def total():
        return len(cron.find_jobs(name="part", state="done", limit=1000))

    parts = part.enqueue_many([{"n": n} for n in range(200)])
    producer = PseudoCron(clock=clock, **address.settings)
    store, writes = producer.runtime.store, []
    write = store.write

    def after_the_parents_have_moved(*args):
        release.set()
        parts[-1].wait(30)
        writes.append(write(*args))
        return writes[-1]

    store.write = after_the_parents_have_moved
    with draining(cron, release):
        job = producer.add_task_to_queue("total", after=parts)
    cron.run_due()
    assert (writes, job.refresh().result) == ([True], 200)


@pytest.mark.parametrize("address", SERVERS, indirect=True)
@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_an_open_transaction_that_names_a_parent_stops_no_job(address, hold, release, started, mail, end):
    add_action("my_execute_task_hold", hold)
    with engine_for(address) as engine:
        cron = PseudoCron(store=engine, namespace=address.namespace)
        parent = cron.add_task_to_queue("hold", "parent")
        with Session(engine) as session:
            with draining(cron, release):
                wait_for(lambda: started)
                cron.add_task_to_queue("hold", "child", after=parent, session=session)
            mail.enqueue()
            assert (cron.run_due(), parent.refresh().state) == (1, "done")
            getattr(session, end)()
        cron.run_due()
        assert started == (["parent", "child"] if end == "commit" else ["parent"])
        cron.close()


def test_a_slow_receiver_delays_no_job(local_cron, hold, release, started, mail):
    @task
    def broken():
        raise Fail("no")

    def receiver(_sender, job, **_):
        hold(job.id)

    failures = broken.enqueue_many([{}] * 10)
    add_action("my_execute_task_export", lambda _: release.wait(30))
    local_cron.add_task_to_queue("export")  # keeps the runner going
    with job_failed.connected_to(receiver), draining(local_cron, release):
        wait_for(lambda: started)
        assert (mail.enqueue().wait(20).state, len(started)) == ("done", 1)
    assert sorted(started) == sorted(job.id for job in failures)


def test_pruning_and_listing_read_no_result(address, clock, mail):
    cron = PseudoCron(clock=clock, history_age=60, **address.settings)

    @task
    def report():
        return "x" * 100_000

    jobs = report.enqueue_many([{}] * 3)
    cron.run_due()
    assert len(jobs[0].refresh().result) == 100_000
    clock.advance(61)
    cron = PseudoCron(clock=clock, history_age=60, **address.settings)
    traffic = watch(cron)
    assert len(cron.find_jobs()) == 3
    cron.add_task_to_queue("mail")
    cron.run_due()
    assert cron.find_jobs(name="report") == []
    assert traffic.characters < 100_000
    store = cron.runtime.store
    assert not [record for record in store.scan(list(store.lanes("kept")), 100) if record.payload]


@pytest.mark.parametrize("distinct", ["priority", "queue", "hook"])
def test_many_distinct_lanes_are_not_all_read_for_each_job(sqlite_address, distinct):
    cron, count, order = PseudoCron(threads=1, **sqlite_address.settings), 1000, []
    for n in range(count):
        name = f"t{n}" if distinct == "hook" else "t"
        if distinct == "hook" or not n:
            add_action(f"my_execute_task_{name}", order.append)
        options = {"priority": {"priority": n}, "queue": {"queue": f"q{n}"}, "hook": {}}[distinct]
        cron.add_task_to_queue(name, n, **options)
    traffic = watch(cron)
    assert cron.run_due() == count
    assert traffic.rows < count * count / 10  # a reading for each job would make it half of the square
    assert (order if distinct == "priority" else sorted(order)) == list(range(count))
