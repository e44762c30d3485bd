"""Features used together, and the corners between them."""

import asyncio
import inspect
import logging
from datetime import timedelta

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from pseudocron import (
    Fail,
    InvalidInput,
    NeedsReview,
    PseudoCron,
    Retry,
    WrongState,
    add_task_to_queue,
    current_job,
    find_jobs,
    on,
    recurring,
    remove_action,
    run_due,
    task,
)
from pseudocron.admin import schedules
from pseudocron.jobs import actions
from pseudocron.jobs.pruning import prune
from tests.support.schedules import list_schedules

pytestmark = pytest.mark.usefixtures("local_cron")

HOOK = "my_execute_task_work"


def test_the_signature_names_the_options(local_cron):
    for function in add_task_to_queue, local_cron.add_task_to_queue:
        shown = inspect.signature(function).parameters
        assert list(shown)[:5] == ["name", "args", "priority", "delay", "run_at"]
        assert (shown["queue"].default, shown["session"].kind) == ("default", inspect.Parameter.KEYWORD_ONLY)


def test_a_search_for_an_id_obeys_the_other_filters():
    job = add_task_to_queue("work", unique="key")
    assert find_jobs(text=job.id, name="work", state="waiting", queue="default", unique="key") == [job]
    for other in ("name", "queue", "unique"):
        assert find_jobs(text=job.id, **{other: "other"}) == []
    assert find_jobs(text=job.id, state="failed") == []


@pytest.mark.parametrize("bad", [{"state": 5}, {"state": [[]]}, {"text": 5}])
def test_a_search_refuses_filters_of_the_wrong_type(bad):
    with pytest.raises(InvalidInput, match=next(iter(bad))):
        find_jobs(**bad)


def test_a_search_finds_a_job_that_moves_on_meanwhile(local_cron, monkeypatch):
    job, store = add_task_to_queue("work"), local_cron.runtime.store
    scan = store.scan

    def cancel_first(*args, **options):
        monkeypatch.setattr(store, "scan", scan)
        job.cancel()
        return scan(*args, **options)

    monkeypatch.setattr(store, "scan", cancel_first)
    assert find_jobs() == [job]


def test_a_pruned_holder_of_a_key_can_be_waited_for(local_cron):
    on(HOOK)(lambda args: "kept")
    add_task_to_queue("work", unique="key", unique_for="forever")
    run_due()
    assert sum(prune(local_cron.runtime, keep=0)) == 1
    holder = add_task_to_queue("work", unique="key")
    add_task_to_queue("work", after=holder)
    assert (holder.wait(0).result, run_due()) == ("kept", 1)


def test_on_commit_dependants_wait_for_the_holder_of_their_parents_key():
    holder = add_task_to_queue("work", unique="key")
    with Session(sa.create_engine("sqlite://", poolclass=sa.NullPool)) as session:
        parent = add_task_to_queue("work", unique="key", on_commit=session)
        child = add_task_to_queue("work", after=parent, on_commit=session)
        session.commit()
    assert child.blocked_by == [holder]


def test_renaming_a_handler_repeats_no_step(clock):
    charged = []

    @on(HOOK)
    def old(args):
        current_job().step("charge", charged.append, "old")
        raise Retry(timedelta(hours=1))

    job = add_task_to_queue("work")
    run_due()
    assert job.refresh().run_at == clock.now + timedelta(hours=1)
    remove_action(HOOK, old)
    on(HOOK)(lambda args: current_job().step("charge", charged.append, "new"))
    job.run_now()
    assert (run_due(), job.refresh().state, charged) == (1, "done", ["old"])


def test_the_result_of_a_skipped_callback_survives_the_retry():
    on(HOOK, max_attempts=1)(lambda args: "receipt")
    errors = [OSError()]

    @on(HOOK, 20)
    def notify(args):
        if errors:
            raise errors.pop()

    job = add_task_to_queue("work")
    run_due()
    assert (job.refresh().state, job.result) == ("failed", None)
    job.retry()
    run_due()
    assert job.refresh().result == "receipt"


@pytest.mark.parametrize(
    ("error", "state"), [(Fail, "failed"), (NeedsReview, "review"), (OSError, "waiting")]
)
def test_a_job_can_steer_itself_from_inside_a_task_group(error, state):
    async def part():
        raise error("why")

    @task
    async def work():
        async with asyncio.TaskGroup() as group:
            group.create_task(part())

    job = work.enqueue()
    run_due()
    assert job.refresh().state == state


def test_a_rejection_withdraws_an_earlier_approval():
    seen = []

    @task
    def work():
        seen.append(current_job().approval)
        raise NeedsReview

    job = work.enqueue()
    for act in job.approve, lambda: job.reject().retry():
        run_due()
        act()
    run_due()
    assert seen == [None, True, None]


def test_progress_reads_inside_a_job_as_it_does_outside():
    @task(backoff=0)
    def work():
        job = current_job()
        with pytest.raises(InvalidInput):
            job.progress(1, "")
        job.progress(job.progress.done + 1, 2)
        if job.progress.done < 2:
            raise Retry

    job = work.enqueue()
    assert (run_due(), job.refresh().state, job.progress) == (2, "done", (2, 2, ""))


def test_a_concurrency_key_may_name_an_argument_with_a_default():
    def sync(account="main"): ...

    with pytest.raises(InvalidInput, match="Did you mean 'account'"):
        task(concurrency_key="acount")(sync)
    job = task(concurrency_key="account")(sync).enqueue()
    run_due()
    assert job.refresh().state == "done"


def test_a_failing_concurrency_key_quotes_no_args(caplog):
    on(HOOK, concurrency_key=lambda args: int(args["card"]))(print)
    job = add_task_to_queue("work", {"card": "private"})
    with caplog.at_level(logging.DEBUG):
        run_due()
    assert "ValueError" in job.refresh().error
    assert "private" not in caplog.text + job.error + job.history[0].traceback


@pytest.mark.parametrize("many", [{"n": 1}, [1], ["ab"], None])
def test_enqueue_many_refuses_anything_but_dicts(many):
    with pytest.raises(InvalidInput, match="many_args"):
        task(name="work")(lambda n: n).enqueue_many(many)


def test_a_script_can_be_set_up_once_for_each_test(sqlite_address):
    calls = []
    for turn in range(2):
        cron = PseudoCron(**sqlite_address.settings)
        task(name="work")(lambda turn=turn: calls.append(turn))
    cron.add_task_to_queue("work")
    assert (cron.run_due(), calls) == (1, [1])


def test_one_write_retries_many_jobs_but_only_one_for_each_key(local_cron):
    jobs = [add_task_to_queue("work", unique=key).cancel() for key in "aab"]
    versions = {job.record.key: None for job in jobs}
    [refusal] = actions.apply_each(local_cron.runtime, actions.Request("retry"), versions).refusals
    assert isinstance(refusal, WrongState)
    assert [job.refresh().state for job in jobs] == ["waiting", "cancelled", "waiting"]


def test_a_delete_whose_reply_was_lost_succeeds(local_cron, monkeypatch):
    job, store = add_task_to_queue("work"), local_cron.runtime.store
    write = store.write
    monkeypatch.setattr(store, "write", lambda *changes: write(*changes) and write(*changes))
    job.delete()
    assert find_jobs() == []


def test_the_first_schedules_are_the_same_before_and_after_they_are_stored(local_cron):
    for number in range(5):
        recurring(600 - number, name=f"every {number}")(lambda: None)
    listed = list_schedules(local_cron)
    assert schedules.list_schedules(local_cron.runtime, kinds=["schedule"], limit=2) == (listed[:2], 5)
    run_due()
    assert schedules.list_schedules(local_cron.runtime, kinds=["schedule"], limit=2) == (listed[:2], 5)
