from functools import partial

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from pseudocron import add_filter, around_job, current_job, find_jobs
from pseudocron.context import running
from pseudocron.model.errors import ConnectionLost, Interrupted
from pseudocron.testing import Harness
from tests.support.spying import all_records


def test_chains_groups_and_chords_leave_only_their_results(cron, add, total):
    result = chain(add.s(1, 1), group(add.s(n) for n in range(5)), total.s(), add.s(100))()
    assert Harness(cron).drain(raise_errors=True)
    assert result.get(timeout=0) == 120
    assert {one.key.split(":")[0] for one in all_records(cron) if one.key.startswith("celery")} == {
        "celery-task"
    }


def test_a_chords_results_keep_their_order_and_shape(jobs, app, define, add):
    same = define("same", lambda value: value)
    late = chord([add.s(1, 1).set(countdown=9), add.s(2, 2).set(ignore_result=True)], same.s())()
    nested = chord([add.s(0, 1), chain(add.s(1, 1), group(add.s(1), add.s(2)))], same.s())()
    parts = group(add.s(n, n) for n in range(3))()
    parts.save()
    jobs.drain()
    jobs.advance(9)
    assert (late.get(), nested.get()) == ([2, 4], [1, [3, 4]])
    assert app.GroupResult.restore(parts.id).get() == [0, 2, 4]


def test_a_chord_ends_although_its_last_part_is_empty_and_comes_late(jobs, add, total):
    def header():
        yield from (add.s(n, n) for n in range(3))
        yield chain(group())
        jobs.drain()

    result = chord(header(), total.s())()
    jobs.drain()
    assert result.get(timeout=0) == 6


def test_a_task_may_replace_itself_or_add_to_its_chord(jobs, app, add, total):
    @app.task(bind=True)
    def grow(self):
        self.add_to_chord(add.s(10, 10))
        return self.replace(add.s(1, 2) | add.s(3))

    result = chord([grow.s(), add.s(50, 50)], total.s())()
    jobs.drain(raise_errors=True)
    assert result.get() == 126


def test_a_failure_calls_the_error_callbacks_and_fails_the_rest_of_the_chain(jobs, add, alarm, ran):
    result = (add.s(1, "x") | add.s(1)).on_error(alarm.s())()
    jobs.drain()
    assert ran == ["TypeError"]
    with pytest.raises(TypeError):
        result.get()


def test_a_chord_fails_once_and_goes_on_when_its_parts_are_retried(jobs, app, define, add, total, alarm, ran):
    broken = [True]
    flaky = define("flaky", lambda n: n // (not broken))
    result = chord([flaky.s(1), add.s(1, 1), flaky.s(3)], total.s().on_error(alarm.s()))()
    jobs.drain()
    with pytest.raises(ChordError, match="ZeroDivisionError"):
        app.AsyncResult(result.id).get()
    failed = find_jobs(state="failed")
    failed[0].retry()
    jobs.drain()
    broken.clear()
    for job in failed:
        assert ran == ["ChordError"]
        job.retry()
        jobs.drain()
    assert (ran, app.AsyncResult(result.id).get()) == (["ChordError", [1, 2, 3]], 6)


@pytest.mark.parametrize("end", ["cancel", "delete", "expire"])
def test_a_part_that_never_runs_fails_its_chord(jobs, add, total, alarm, ran, end):
    result = chord([add.s(1, 1), add.s(2, 2).set(countdown=60, expires=30)], total.s().on_error(alarm.s()))()
    jobs.drain()
    if end != "expire":
        getattr(jobs.enqueued("add")[0], end)()
    jobs.advance(40)
    assert (result.state, ran) == ("FAILURE", ["ChordError"])


def test_nothing_follows_a_task_whose_outcome_was_not_stored(jobs, app, define, total, ran):
    """Each job is cut off once, after Celery has sent its callbacks and counted it."""
    seen = set()

    @around_job
    def cut_off(job):
        yield
        if job.id not in seen:
            seen.add(job.id)
            raise Interrupted("A shutdown")

    app.conf.task_acks_late = True
    one = define("one", lambda *_: 1)
    result = chord([one.s() | one.s(), one.s().set(link=one.s())], total.s())()
    jobs.drain()
    assert (result.get(), len(find_jobs(name="one")), len(find_jobs(name="total"))) == (2, 4, 1)


def test_a_write_whose_reply_is_lost_counts_once(jobs, local_cron, add, total, ran, monkeypatch):
    result = chord([add.s(n, 0) for n in range(3)], total.s())()
    store = local_cron.runtime.store
    write = store.write

    def lose_reply(creates, *others):
        if (written := write(creates, *others)) and any("celery-place" in one.key for one in creates):
            raise ConnectionLost("no reply")
        return written

    monkeypatch.setattr(store, "write", lose_reply)
    jobs.drain()
    assert (result.get(timeout=0), ran) == (3, [[0, 1, 2]])


def test_meta_that_a_filter_carries_on_reaches_every_callback(jobs, add, total):
    @partial(add_filter, "job_meta")
    def carry(meta):
        return meta | {"tenant": current_job().meta["tenant"] if running.get() else 7}

    (add.s(1, 1) | chord([add.s(1)], total.s()))()
    jobs.drain(raise_errors=True)
    assert [job.meta["tenant"] for job in find_jobs()] == [7] * 4
