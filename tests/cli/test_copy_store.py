from itertools import islice

import pytest

from pseudocron import Fail, NeedsReview, PseudoCron, current_job, on, recurring
from pseudocron.admin import copying
from pseudocron.admin.copying import Copy
from pseudocron.jobs.pruning import prune
from pseudocron.model import lanes
from pseudocron.model.errors import WrongState
from pseudocron.model.job import read_job
from pseudocron.model.record import FOREVER, new_rev, to_body
from pseudocron.runner.lease import Lease
from tests.support.schedules import list_events, list_schedules
from tests.support.stores import KINDS, throwaway


@pytest.fixture
def calls():
    seen = []
    on("my_execute_task_note")(seen.append)
    on("ping")(lambda *args: seen.append(args))

    @on("my_execute_task_fail")
    def fail(args):
        current_job().step("charge", lambda: seen.append("charged") or 7)
        raise Fail("no")

    @on("my_execute_task_ask")
    def ask(args):
        raise NeedsReview("too large")

    return seen


pytestmark = pytest.mark.usefixtures("calls")


@pytest.fixture
def target(tmp_path, clock):
    return PseudoCron(store=f"sqlite:///{tmp_path}/target/jobs.db", clock=clock)


def copy(source, target, chunks=None):
    work = Copy(source.runtime, target.runtime)
    work.prepare()
    list(islice(work.run(), chunks))
    return work


def portrait(job):
    attempts = [(one.outcome, one.error) for one in job.history]
    return job.state, job.args, job.queue, job.priority, job.run_at, job.attempts, job.steps, attempts


@pytest.mark.parametrize(("old_kind", "new_kind"), list(zip(KINDS, [*KINDS[1:], KINDS[0]], strict=True)))
def test_a_site_moves_with_everything_that_is_unfinished(shell, tmp_path, calls, old_kind, new_kind):
    recurring("hourly", name="digest")(lambda: None)
    with throwaway(old_kind, tmp_path / "old") as here, throwaway(new_kind, tmp_path / "new") as there:
        old, new = PseudoCron(**here.settings), PseudoCron(**there.settings)
        failed, review = old.add_task_to_queue("fail", ["日本"]), old.add_task_to_queue("ask")
        done = old.add_task_to_queue("note", "done", unique="d", unique_for=3600)
        old.run_due()
        first = old.add_task_to_queue("note", "first", unique="f", queue="mail", priority=-2)
        second = old.add_task_to_queue("note", "second", after=first)
        cancelled = old.add_task_to_queue("note", "revived").cancel()
        third = old.add_task_to_queue("note", "third", after=[second, cancelled])
        old.pause(queue="mail")
        old.schedule_event(4_000_000_000, "daily", "ping", [1])
        old.update_option("colour", "red")
        old.set_transient("cache", [1], 3600)
        old.acquire_lock("import")
        token = old.runtime.signer.sign("ping", 3600)
        spaces = "--from-namespace", here.namespace, "--to-namespace", there.namespace
        said = shell("copy-store", here.url, there.url, *spaces).stdout
        assert said.startswith("Copied 1 pause, 1 option, 1 transient, 6 jobs, 1 event, 1 schedule to ")

        for job in (failed, review, first, second, cancelled, third):
            assert portrait(new.get_job(job.id)) == portrait(job.refresh())
        assert new.get_job(done.id) is None
        assert all(new.add_task_to_queue("note", unique=key).duplicate for key in "df")
        assert new.find_jobs(unique="f") == [first]
        assert new.get_scheduled_event("ping", [1]) == old.get_scheduled_event("ping", [1])
        assert [one[:8] for one in list_schedules(new)] == [one[:8] for one in list_schedules(old)]
        assert (new.get_option("colour"), new.get_transient("cache")) == ("red", [1])
        assert new.acquire_lock("import")
        assert new.runtime.signer.verify("ping", token) == ""
        calls.clear()
        assert new.run_due() == 0
        new.resume(queue="mail")
        new.get_job(failed.id).retry()
        new.run_due()
        new.get_job(cancelled.id).retry()
        new.run_due()
        assert calls == ["first", "second", "revived", "third"]
        assert "nothing new" in shell("copy-store", here.url, there.url, *spaces).stdout
        old.close()
        new.close()


def test_after_any_interruption_each_job_runs_once(local_cron, tmp_path, clock, calls, monkeypatch):
    monkeypatch.setattr(copying, "_CHUNK", 2)
    parents = local_cron.add_tasks_to_queue("note", range(3))
    children = [local_cron.add_task_to_queue("note", n, after=parents) for n in (3, 4, 5)]
    local_cron.add_task_to_queue("note", 6, after=children)
    local_cron.schedule_single_event(clock(), "ping", [7])
    local_cron.update_option("colour", "red")
    for chunks in range(1, 7):
        new = PseudoCron(store=f"sqlite:///{tmp_path}/{chunks}/jobs.db", clock=clock)
        calls.clear()
        copy(local_cron, new, chunks)
        new.run_due()
        new.delete_option("colour")
        list(prune(new.runtime, keep=0))
        copy(local_cron, new)
        new.run_due()
        assert sorted(calls, key=str) == [(7,), *range(7)]
        assert new.get_option("colour") is None


def test_a_later_run_brings_stragglers(local_cron, target, calls):
    ran, waits = local_cron.add_task_to_queue("note", 1), local_cron.add_task_to_queue("note", 2, delay=60)
    copy(local_cron, target)
    target.run_due()
    local_cron.add_task_to_queue("note", 3, after=ran, run_at=1)
    local_cron.add_task_to_queue("note", 4, after=waits)
    work = copy(local_cron, target)
    assert (work.copied, work.earlier) == ({"job": 2}, 2)
    target.run_due()
    target.get_job(waits.id).run_now()
    target.run_due()
    assert calls == [1, 3, 2, 4]


def test_a_dead_runners_jobs_wait_unless_they_may_run_only_once(local_cron, target, calls):
    store = local_cron.runtime.store
    plain, once = local_cron.add_tasks_to_queue("note", ["plain", "once"])
    _, record = sorted(
        store.claim([plain.record.lane], FOREVER, 2, lanes.RUNNING + "dead", new_rev()),
        key=lambda one: one.key,
    )
    data = read_job(record.body)
    data.at_most_once = True
    record.body = to_body(data)
    assert store.write([], [record], [], new_rev())
    copy(local_cron, target)
    assert (target.get_job(plain.id).attempts, target.get_job(once.id).state) == (0, "review")
    target.run_due()
    assert calls == ["plain"]


def test_what_the_target_has_wins_and_event_lists_merge(local_cron, target, clock):
    for cron, offset in ((local_cron, 10), (target, 20)):
        cron.update_option("colour", offset)
        cron.schedule_event(clock() + offset, "hourly", "ping")
    times = [clock() + n * 3600 for n in range(1, 30)]
    for at in times:
        assert local_cron.schedule_single_event(at, "ping")
    work = copy(local_cron, target)
    assert (work.copied, work.kept) == ({"event": 29}, {"option": 1, "event": 1})
    assert target.get_option("colour") == 20
    assert [event.timestamp for event in list_events(target)] == [clock() + 20, *times]


def test_a_runner_on_the_source_stops_the_copy(local_cron, target, clock):
    local_cron.add_task_to_queue("note")
    work = Copy(local_cron.runtime, target.runtime)
    work.prepare()
    lease = Lease(local_cron.runtime, "worker", 1, 30)
    assert lease.acquire(["worker:1"])
    with pytest.raises(WrongState, match="started on"):
        list(work.run())
    with pytest.raises(WrongState, match="live runner"):
        copy(local_cron, target)
    lease.release()
    assert target.find_jobs() == []


def test_a_named_app_gives_the_namespace(cli, local_cron, sqlite_address, tmp_path):
    local_cron.update_option("colour", "red")
    cli("copy-store", sqlite_address.url, url := f"file://{tmp_path}/new")
    assert PseudoCron(store=url, namespace=sqlite_address.namespace).get_option("colour") == "red"


def test_the_same_or_a_missing_source_is_refused(shell, tmp_path):
    url = f"sqlite:///{tmp_path}/real/jobs.db"
    assert "no store" in shell.error("copy-store", url, f"file://{tmp_path}/new", code=3)
    assert list(tmp_path.iterdir()) == []
    PseudoCron(store=url).update_option("colour", "red")
    (tmp_path / "alias").symlink_to("real")
    assert "same store" in shell.error("copy-store", url, url.replace("/real/", "/alias/"), code=2)
