"""A failure that a job caught is part of its past, so a replay takes the same path."""

import asyncio
import json
import logging
import sqlite3
import subprocess
from contextlib import suppress
from urllib.error import HTTPError

import pydantic
import pytest
import sqlalchemy as sa

from pseudocron import Fail, NeedsReview, Retry, current_job, task
from pseudocron.jobs import steps


class Declined(Exception):
    def __init__(self, code, *, response=None):
        super().__init__(f"declined with {code}")
        self.code, self.response = code, response


class Shop:
    """Each kind of work raises the errors that are listed for it, and then succeeds."""

    def __init__(self, **errors):
        self.errors, self.calls = errors, []

    def do(self, work):
        self.calls.append(work)
        if self.errors.get(work):
            raise self.errors[work].pop(0)
        return work

    async def hang_once(self, work):
        if self.do(work) and self.calls.count(work) == 1:
            await asyncio.Future()
        return work


async def pay(flow, shop):
    try:
        return await flow.step("card", shop.do, "card")
    except Declined:
        return await flow.step("invoice", shop.do, "invoice")


@pytest.mark.parametrize("pause", ["sleep", "wait", "review"])
def test_a_caught_failure_is_raised_again_after_a_pause(flow, pause):
    shop = Shop(card=[Declined(51)])

    async def program():
        paid_by = await pay(flow, shop)
        if pause != "review":
            await (flow.sleep() if pause == "sleep" else flow.wait_for("go"))
        elif not current_job().approval:
            raise NeedsReview
        return paid_by

    job = flow.run(program).send("go")
    flow.resume(job.approve() if pause == "review" else job, 60)
    assert (job.result, shop.calls) == ("invoice", ["card", "invoice"])


def test_a_caught_failure_is_stored_before_the_next_step_starts(flow):
    """The process may be killed in that step, and then writes nothing more."""
    shop = Shop(card=[Declined(51)])

    def invoice():
        job = current_job()
        found = steps.stored(flow.cron.runtime.store, f"job:{job.id}", results=False)
        return [step.name for _, step in found if step.error]

    async def program():
        with suppress(Declined):
            await flow.step("card", shop.do, "card")
        return await flow.step("invoice", invoice)

    assert flow.run(program).result == ["card"]


def test_a_failure_is_stored_on_each_store_by_a_sleep_alone(cron, clock):
    shop = Shop(card=[Declined(51)])

    @task
    def order():
        with suppress(Declined):
            current_job().step("card", shop.do, "card")
        current_job().sleep("nap", 60)

    job = order.enqueue()
    cron.run_due()
    clock.advance(60)
    cron.run_due()
    assert (job.refresh().state, shop.calls, job.steps) == ("done", ["card"], [("sleep nap", None)])


def wrapped(error):
    raise RuntimeError from error


def grouped(error):
    raise ExceptionGroup("several", [error]) from None


def postponed(_error):
    raise Retry(after=0)


def again(error):
    raise error


@pytest.mark.parametrize("escape", [again, wrapped, grouped, postponed])
def test_only_the_failure_that_ended_the_attempt_is_forgotten(flow, escape):
    shop = Shop(card=[Declined(51)], ship=[OSError()])

    async def program():
        paid_by = await pay(flow, shop)
        try:
            await flow.step("ship", shop.do, "ship")
        except OSError as error:
            escape(error)
        return paid_by

    assert (flow.run(program).result, shop.calls) == ("invoice", ["card", "invoice", "ship", "ship"])


def test_a_fallback_that_fails_is_retried_and_not_what_it_stood_in_for(flow):
    shop = Shop(card=[Declined(51)], invoice=[OSError()])

    async def program():
        return await pay(flow, shop)

    assert (flow.run(program).result, shop.calls) == ("invoice", ["card", "invoice", "invoice"])


def test_an_error_of_the_jobs_own_forgets_every_failure(flow):
    shop = Shop(a=[OSError()], c=[OSError()])

    async def program():
        done = []
        for work in "abc":
            with suppress(OSError):
                done.append(await flow.step("send", shop.do, work))
        assert len(done) == 3

    assert (flow.run(program).state, "".join(shop.calls)) == ("done", "abcac")


def test_a_time_limit_forgets_no_failure(flow, clock):
    shop = Shop(card=[Declined(51)])

    async def program():
        paid_by = await pay(flow, shop)
        clock.advance(11 if current_job().attempt == 1 else 0)
        await flow.step("ship", shop.do, "ship")
        return paid_by

    job = flow.run(program, timeout=10)
    assert (job.result, job.attempts, shop.calls) == ("invoice", 2, ["card", "invoice", "ship"])


def test_tries_in_a_loop_that_all_failed_are_all_made_again(flow):
    shop = Shop(card=[OSError() for _ in range(4)])

    async def program():
        for last in False, False, True:
            with suppress(() if last else OSError):
                return await flow.step("card", shop.do, "card")

    job = flow.run(program)
    assert (job.result, job.attempts, len(shop.calls)) == ("card", 2, 5)


@pytest.mark.parametrize(("error", "action"), [(NeedsReview, "approve"), (Fail, "retry")])
def test_a_step_that_stopped_the_job_runs_again_when_a_person_says_so(flow, error, action):
    shop = Shop(card=[Declined(51)], ship=[error("no")])

    async def program():
        return [await pay(flow, shop), await flow.step("ship", shop.do, "ship")]

    job = flow.resume(getattr(flow.run(program), action)())
    assert (job.result, shop.calls) == (["invoice", "ship"], ["card", "invoice", "ship", "ship"])


def raised_by(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    raise AssertionError


ERRORS = {
    "own": lambda: Declined(51),
    "file": lambda: raised_by(open, "/no/such/file"),
    "key": lambda: KeyError("a"),
    "tuple key": lambda: KeyError(("a", 1)),
    "object": lambda: ValueError(range(3)),
    "json": lambda: raised_by(json.loads, "{"),
    "unicode": lambda: raised_by(b"\xff".decode),
    "process": lambda: subprocess.CalledProcessError(2, ["convert", "a.png"]),
    "http": lambda: HTTPError("http://a.test", 404, "Not Found", {}, None),
    "group": lambda: ExceptionGroup("several", [Declined(51), ExceptionGroup("inner", [KeyError(1)])]),
}


@pytest.mark.parametrize("kind", ERRORS)
def test_a_replayed_error_has_its_class_and_its_text(sync_flow, kind):
    """A job often hands the text to its next step, which would not match if the text changed."""
    shop = Shop(card=[error := ERRORS[kind]()])

    async def program():
        try:
            await sync_flow.step("card", shop.do, "card")
        except type(error) as caught:
            await sync_flow.step("tell", shop.do, str(caught))
        await sync_flow.sleep()

    job = sync_flow.resume(sync_flow.run(program), 60)
    assert (job.state, job.error, shop.calls) == ("done", None, ["card", str(error)])


def test_an_error_that_cannot_be_made_again_fails_the_job_and_repeats_nothing(sync_flow):
    shop = Shop(card=[raised_by(pydantic.TypeAdapter(int).validate_python, "a")])

    async def program():
        with suppress(pydantic.ValidationError):
            await sync_flow.step("card", shop.do, "card")
        await sync_flow.sleep()

    job = sync_flow.resume(sync_flow.run(program), 60)
    assert (job.state, job.attempts, shop.calls) == ("failed", 1, ["card"])
    assert "Catch the error inside the step's function" in job.error


def handled_twice(flow, error, read):
    """A job that reads a step's error before a sleep, and its replay after it."""
    shop, seen = Shop(card=[error]), []

    async def program():
        try:
            await flow.step("card", shop.do, "card")
        except Exception as caught:
            with suppress(Exception):
                seen.append(read(caught))
        await flow.sleep()

    job = flow.resume(flow.run(program), 60)
    assert (job.attempts, shop.calls) == (1, ["card"])
    return job, seen


class Response:
    status = 402


def failed_query():
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        return raised_by(connection.exec_driver_sql, "select * from nothing")


def with_response():
    return Declined(51, response=Response())


STORED_PARTS = {
    "attribute": (with_response, lambda error: (type(error), error.code)),
    "presence": (with_response, lambda error: (hasattr(error, "response"), error.response is None)),
    "inner error": (failed_query, lambda error: (type(error.orig), str(error.orig), str(error))),
    "cause": (failed_query, lambda error: error.__cause__.sqlite_errorcode == sqlite3.SQLITE_ERROR),
    "arg beside an object": (lambda: ValueError(7, Response()), lambda error: error.args[0]),
    "logged": (ERRORS["http"], lambda error: logging.getLogger("shop").error("No card", exc_info=error)),
    "logged with its object": (
        lambda: raised_by(getattr, Response(), "state"),
        lambda error: logging.getLogger("shop").error("No card", exc_info=error),
    ),
}


@pytest.mark.parametrize("part", STORED_PARTS)
def test_a_replay_reads_the_same_from_an_error(sync_flow, part):
    make, read = STORED_PARTS[part]
    job, (first, again) = handled_twice(sync_flow, make(), read)
    assert (job.state, again) == ("done", first)


LOST_PARTS = {
    "attribute": lambda error: error.response.status,
    "with a default": lambda error: getattr(getattr(error, "response", None), "status", 0),
    "truth": lambda error: bool(error.response),
    "class": lambda error: isinstance(error.response, Response),
    "comparison": lambda error: error.response == "",
    "text": lambda error: f"{error.response}",
}


@pytest.mark.parametrize("part", LOST_PARTS)
def test_a_replay_that_uses_what_could_not_be_stored_fails_at_once(flow, part):
    job, seen = handled_twice(flow, with_response(), LOST_PARTS[part])
    assert (job.state, len(seen)) == ("failed", 1)
    assert "its attribute 'response', which cannot be stored" in job.error


@pytest.mark.parametrize("catches", ["its base", "its class"])
def test_an_error_whose_class_is_gone_comes_as_its_nearest_base(sync_flow, catches):
    kinds, calls = [type("Vanishing", (LookupError,), {})], []

    def card():
        calls.append("card")
        raise kinds[0]

    async def program():
        with suppress(LookupError if catches == "its base" else kinds[0]):
            await sync_flow.step("card", card)
        await sync_flow.sleep()

    job = sync_flow.run(program)
    kinds[0].__qualname__, kinds[0] = "Renamed", type("Other", (LookupError,), {})
    sync_flow.resume(job, 60)
    assert (job.attempts, calls) == (1, ["card"])
    assert job.state == "done" if catches == "its base" else "its class, which is not loaded" in job.error


def test_a_class_that_shares_its_name_with_another_never_lets_the_step_repeat(sync_flow):
    """botocore makes its error classes anew for each session."""
    ours, _theirs = (type("NoSuchKey", (Exception,), {}) for _ in range(2))
    shop = Shop(card=[ours()])

    async def program():
        try:
            await sync_flow.step("card", shop.do, "card")
        except ours:
            await sync_flow.step("invoice", shop.do, "invoice")
        await sync_flow.sleep()

    sync_flow.resume(sync_flow.run(program), 60)
    assert shop.calls == ["card", "invoice"]


# Steps that the job itself cancels.


@pytest.mark.parametrize("then", ["step", "sleep", "review"])
def test_a_step_that_the_job_timed_out_times_out_again(async_flow, then):
    shop = Shop()

    async def card(limit):
        limit.reschedule(0)
        return await shop.hang_once("card")

    async def program():
        with suppress(TimeoutError):
            async with asyncio.timeout(0.02 if shop.calls else None) as limit:
                return await current_job().step("card", card, limit if not shop.calls else Unhurried())
        if then == "step":
            await async_flow.step("invoice", shop.do, "invoice")
        if then != "review":
            await async_flow.sleep()
        elif not current_job().approval:
            raise NeedsReview("Did the card go through?")
        return "timed out"

    job = async_flow.run(program)
    async_flow.resume(job.approve() if then == "review" else job, 60)
    assert (job.result, shop.calls.count("card")) == ("timed out", 1)


class Unhurried:
    def reschedule(self, when):
        pass


def test_a_time_out_that_the_job_no_longer_sets_costs_one_attempt(async_flow, clock):
    limits = [0]

    async def card():
        return await (asyncio.Future() if current_job().attempt == 1 else asyncio.sleep(0, "card"))

    async def program():
        if not limits and current_job().attempt == 1:
            asyncio.get_running_loop().call_soon(clock.advance, 11)
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.pop() if limits else None):
                return await current_job().step("card", card)
        await async_flow.sleep()

    job = async_flow.resume(async_flow.run(program, timeout=10), 60)
    assert (job.result, job.attempts) == ("card", 2)


@pytest.mark.parametrize("moment", ["before it starts", "as it is stored"])
def test_a_time_out_at_the_edge_of_a_step_gives_one_path(async_flow, moment):
    paths, ran = [], []

    async def card(limit):
        ran.append(True)
        if not paths:
            limit.reschedule(0)

    async def program():
        try:
            async with asyncio.timeout(
                0.2 if paths else 0 if moment == "before it starts" else None
            ) as limit:
                await current_job().step("card", card, limit)
            paths.append("card")
        except TimeoutError:
            paths.append("invoice")
        await async_flow.sleep()

    job = async_flow.resume(async_flow.run(program), 60)
    assert (job.state, len(paths), len(set(paths))) == ("done", 2, 1)
    assert len(ran) <= 1


def test_a_time_out_that_ends_the_attempt_is_forgotten(async_flow):
    shop = Shop()

    async def card(limit):
        if current_job().attempt == 1:
            limit.reschedule(0)
        return await shop.hang_once("card")

    async def program():
        try:
            async with asyncio.timeout(2) as limit:
                return await current_job().step("card", card, limit)
        finally:
            await async_flow.step("note", shop.do, "note")

    assert (async_flow.run(program).result, shop.calls) == ("card", ["card", "note", "card"])


@pytest.mark.parametrize("cleans_up", [False, True])
def test_a_step_that_was_cancelled_for_anothers_failure_is_retried_with_it(async_flow, cleans_up):
    shop = Shop(mail=[OSError()])

    async def mail():
        while "card" not in shop.calls:
            await asyncio.sleep(0)
        shop.do("mail")

    async def program():
        job = current_job()
        try:
            async with asyncio.timeout(1), asyncio.TaskGroup() as group:
                group.create_task(job.step("card", shop.hang_once, "card"))
                group.create_task(job.step("mail", mail))
        finally:
            if cleans_up:
                await async_flow.step("note", shop.do, "note")

    job = async_flow.run(program)
    assert (job.state, job.attempts) == ("done", 2)
