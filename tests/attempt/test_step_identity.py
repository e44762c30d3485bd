"""A step is its name and its arguments: it returns its own result, and never repeats once it has finished."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from threading import Event
from types import SimpleNamespace
from uuid import UUID

import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from pseudocron import NeedsReview, add_task_to_queue, current_job, on, task

PEOPLE = ["ann", "bob", "cy"]
RECEIPTS = ["to ann", "to bob", "to cy"]


class Mailer:
    """Fails once for each name in `failing`."""

    def __init__(self, *failing):
        self.failing = list(failing)
        self.sent = []

    def send(self, who):
        if who in self.failing:
            self.failing.remove(who)
            raise OSError(who)
        self.sent.append(who)
        return f"to {who}"

    async def send_async(self, who):
        await asyncio.sleep(0)
        return self.send(who)


@dataclass
class Person:
    name: str

    def mail(self, send):
        return send(self.name)


class Customer(pydantic.BaseModel):
    name: str


def mail_everyone(take_step):
    @task(backoff=0)
    def mail():
        results = []
        for who in PEOPLE:
            with suppress(OSError):
                results.append(take_step(current_job(), who))
        if len(results) < len(PEOPLE):
            raise OSError("some were not sent")
        return results

    return mail.enqueue()


def test_the_use_that_failed_is_the_one_that_runs_again(cron):
    mailer = Mailer("ann")
    job = mail_everyone(lambda job, who: job.step("send", mailer.send, who))
    assert cron.run_due() == 2
    assert (mailer.sent, job.refresh().result) == (["bob", "cy", "ann"], RECEIPTS)


def through_a_lambda(send, job, person):
    return job.step("send", lambda: send(person.name))


def sqlalchemy_row(who):
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        return connection.execute(sa.select(sa.literal(who))).one()


def driver_row(who):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute("select ?", [who]).fetchone()


SPELLINGS = {
    "keyword": lambda send, job, who: job.step("send", send, who=who),
    "closure": lambda send, job, who: job.step("send", lambda: send(who)),
    "default": lambda send, job, who: job.step("send", lambda who=who: send(who)),
    "partial": lambda send, job, who: job.step("send", partial(send, who)),
    "dict": lambda send, job, who: job.step("send", lambda row: send(row["to"]), {"to": who}),
    "model": lambda send, job, who: job.step("send", lambda one: send(one.name), Customer(name=who)),
    "captured model": lambda send, job, who: through_a_lambda(send, job, Customer(name=who)),
    "result row": lambda send, job, who: job.step("send", lambda row: send(row[0]), sqlalchemy_row(who)),
    "driver's row": lambda send, job, who: job.step("send", lambda row: send(row[0]), driver_row(who)),
    "method": lambda send, job, who: job.step("send", Person(who).mail, send),
    "end of a long list": lambda send, job, who: job.step("send", lambda to: send(to[-1]), [0] * 900 + [who]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("failing", [["bob"], ["ann", "cy", "ann"]], ids=" ".join)
def test_however_the_call_is_spelt_and_whichever_uses_fail(local_cron, spelling, failing):
    mailer = Mailer(*failing)
    job = mail_everyone(partial(SPELLINGS[spelling], mailer.send))
    local_cron.run_due()
    assert (sorted(mailer.sent), job.refresh().result) == (PEOPLE, RECEIPTS)


class Login(pydantic.BaseModel):
    key: pydantic.SecretStr


class Open(pydantic.BaseModel, extra="allow"):
    pass


class Label(str):
    pass


PAIRS = {
    "number and text": (1, "1"),
    "decimals": (Decimal("1.10"), Decimal("1.20")),
    "dates": (date(2027, 1, 1), date(2027, 1, 2)),
    "naive times": (datetime(2027, 1, 1, 1), datetime(2027, 1, 1, 2)),
    "uuids": (UUID(int=1), UUID(int=2)),
    "sets": ({1, 2}, {1, 3}),
    "nesting": ([[1], 2], [1, [2]]),
    "keys": ({1: "a"}, {"1": "a"}),
    "long texts": ("x" * 100_000 + "a", "x" * 100_000 + "b"),
    "subclasses of str": (Label("a"), Label("b")),
    "extra fields": (Open(a=1), Open(a=2)),
    "secrets": (Login(key="a"), Login(key="b")),
    "urls": (pydantic.AnyUrl("http://a.test"), pydantic.AnyUrl("http://b.test")),
    "ranges": (range(100), range(100, 200)),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_two_values_are_told_apart_or_refused(sync_flow, pair):
    first, second = PAIRS[pair]

    async def program():
        order = [first, second] if current_job().attempt == 1 else [second, first]
        results = [await sync_flow.step("use", lambda one: one is first, one) for one in order]
        assert current_job().attempt == 2
        return results

    job = sync_flow.run(program)
    assert job.result == [False, True] or (job.attempts == 1 and "put an id in its name" in job.error)


def test_the_order_of_a_dict_or_of_keywords_does_not_matter(flow):
    calls = []

    def send(row, **options):
        calls.append(row)

    async def program():
        if current_job().attempt == 1:
            await flow.step("send", send, {"a": 1, "b": 2}, c=3, d=4)
            raise OSError
        await flow.step("send", send, {"b": 2, "a": 1}, d=4, c=3)

    assert (flow.run(program).state, len(calls)) == ("done", 1)


def test_a_handler_may_retry_one_step_in_a_loop(flow):
    mailer = Mailer("ann", "ann", "bob")

    async def mail():
        results = []
        for who in PEOPLE:
            for _ in range(5):
                with suppress(OSError):
                    results.append(await flow.step("send", mailer.send, who))
                    break
        if current_job().attempt == 1:
            raise OSError("afterwards")
        return results

    job = flow.run(mail)
    assert (mailer.sent, job.result, job.attempts) == (PEOPLE, RECEIPTS, 2)


def test_exact_repeats_count_in_order(flow):
    numbers = iter(range(100))

    async def draw():
        drawn = []
        for _ in range(3):
            drawn.append(await flow.step("draw", lambda: next(numbers)))
            await flow.sleep(span=0.001)
        return drawn

    job = flow.run(draw)
    assert [flow.resume(job, 1).result for _ in range(3)] == [None, None, [0, 1, 2]]


def run_twice(flow, mailer, first, second):
    """A job that mails one list and fails, and whose retry finds another."""

    async def mail():
        job, results = current_job(), []
        for who in first if job.attempt == 1 else second:
            with suppress(Exception):
                results.append(await flow.step("send", mailer.send, who))
        if job.attempt == 1:
            raise OSError("afterwards")
        assert job.approval is None
        return results

    return flow.run(mail)


@pytest.mark.parametrize(
    ("first", "second", "sent"),
    [("abc", "cab", "abc"), ("ab", "abc", "abc"), ("abc", "ac", "abc"), ("aab", "aaba", "aaba")],
)
def test_a_retry_may_find_its_items_in_another_order_or_number(flow, first, second, sent):
    mailer = Mailer()
    job = run_twice(flow, mailer, first, second)
    assert ("".join(mailer.sent), job.result) == (sent, [f"to {who}" for who in second])


@pytest.mark.parametrize(("first", "second"), [("ab", "cd"), ("a", "bc"), ("ac", "abc"), ("aab", "aaab")])
def test_a_new_use_before_the_earlier_ones_are_matched_goes_to_review(flow, first, second):
    mailer = Mailer()
    job = run_twice(flow, mailer, first, second)
    assert (job.state, job.attempts, mailer.sent) == ("review", 1, list(first))
    assert 'job.step(f"send {item.id}"' in job.error


def test_approving_gives_the_earlier_result_for_that_one_step(flow):
    mailer = Mailer()
    job = run_twice(flow, mailer, ["at 10:00", "at 10:01"], ["at 11:00", "at 11:01"])
    assert flow.resume(job.approve()).state == "review"
    assert flow.resume(job.approve()).result == ["to at 10:00", "to at 10:01"]
    assert mailer.sent == ["at 10:00", "at 10:01"]


def test_an_approved_step_stays_approved_and_leaves_the_jobs_own_approval(flow):
    mailer = Mailer()

    async def program():
        if current_job().approval is None:
            raise NeedsReview
        receipt = await flow.step("send", mailer.send, flow.jobs.clock())
        await flow.sleep()
        await flow.sleep()
        return [receipt, current_job().approval]

    start = flow.jobs.clock()
    job = flow.resume(flow.run(program).approve("mine"))
    assert flow.resume(job, 60).state == "review"
    assert flow.resume(job.approve("for the step")).state == "waiting"
    assert (flow.resume(job, 60).result, mailer.sent) == ([f"to {start}", "mine"], [start])


def test_cancelling_takes_back_the_approval_of_a_step(sync_flow):
    async def program():
        await sync_flow.step("send", str, sync_flow.jobs.clock())
        await sync_flow.sleep()

    job = sync_flow.resume(sync_flow.run(program), 60)
    assert sync_flow.resume(job.approve().cancel().retry()).state == "review"
    assert sync_flow.resume(job.approve()).state == "done"


@pytest.mark.parametrize("differing", ["argument", "captured", "function"])
def test_uses_that_differ_only_in_objects_fail_the_job_before_the_second_runs(flow, differing):
    mailer = Mailer()

    async def program():
        for user in [SimpleNamespace(name=who) for who in PEOPLE]:
            with suppress(BaseException):
                if differing == "argument":
                    await flow.step("send", lambda user: mailer.send(user.name), user)
                elif differing == "captured":
                    await flow.step("send", lambda: mailer.send(user.name))  # noqa: B023
                else:
                    await flow.step("send", mailer.send if user.name == "ann" else print, "ann")

    job = flow.run(program)
    assert (job.state, job.attempts, mailer.sent) == ("failed", 1, ["ann"])
    assert "put an id in its name" in job.error


def test_an_object_beside_an_id_does_no_harm(flow):
    mailer = Mailer("bob")

    async def program():
        return [await flow.step("send", lambda _, who: mailer.send(who), object(), who) for who in PEOPLE]

    assert (flow.run(program).result, mailer.sent) == (RECEIPTS, PEOPLE)


def test_a_loop_over_rows_that_shrinks_between_attempts_skips_none(local_cron):
    class Base(orm.DeclarativeBase): ...

    class User(Base):
        __tablename__ = "users"
        id = orm.mapped_column(sa.Integer, primary_key=True)
        mailed = orm.mapped_column(sa.Boolean, default=False)

    engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False})
    Base.metadata.create_all(engine)
    session, mailed = orm.Session(engine), []
    session.add_all([User(), User(), User()])
    session.commit()

    def send(user):
        if user.id == 3 and current_job().attempt == 1:
            raise OSError
        mailed.append(user.id)

    @task(backoff=0, max_attempts=2)
    def newsletter():
        for user in session.query(User).filter_by(mailed=False).all():
            current_job().step("send", send, user)
            user.mailed = True
            session.commit()

    job = newsletter.enqueue()
    local_cron.run_due()
    assert (job.refresh().state, mailed) == ("done", [1, 2, 3])


# Steps inside steps, and side by side.


def test_steps_inside_a_finished_step_are_skipped_with_it(local_cron):
    mailer = Mailer("bob")

    def greet(who):
        return [current_job().step("send", mailer.send, to) for to in ("boss", who)]

    @task(backoff=0)
    def mail():
        results = [current_job().step("greet", greet, who) for who in PEOPLE]
        return [results, current_job().step("send", mailer.send, "boss")]

    job = mail.enqueue()
    local_cron.run_due()
    assert mailer.sent == ["boss", "ann", "boss", "bob", "boss", "cy", "boss"]
    assert job.refresh().result == [[["to boss", receipt] for receipt in RECEIPTS], "to boss"]


@pytest.mark.parametrize("how", ["tasks", "threads"])
def test_so_are_those_that_it_took_side_by_side(async_flow, how):
    mailer = Mailer()

    async def greet():
        job = current_job()
        if how == "tasks":
            return await asyncio.gather(*(job.step("send", mailer.send_async, who) for who in PEOPLE))
        with ThreadPoolExecutor(1) as pool:
            sent = [pool.submit(copy_context().run, job.step, "send", mailer.send, who) for who in PEOPLE]
            return [one.result() for one in sent]

    async def program():
        await current_job().step("greet", greet)
        await async_flow.sleep()
        await async_flow.step("send", mailer.send, "ann")

    job = async_flow.resume(async_flow.run(program), 60)
    assert (job.state, sorted(mailer.sent)) == ("done", ["ann", *PEOPLE])


@pytest.mark.parametrize("winner", ["a", "b", "c"])
@pytest.mark.parametrize("wrap", [lambda step: step, partial(asyncio.wait_for, timeout=30)])
def test_a_race_has_the_same_winner_in_a_replay(async_flow, winner, wrap):
    decided, winners = asyncio.Event(), []

    async def quote(who):
        if who != winner:
            await decided.wait()
        return who

    async def program():
        job = current_job()
        tasks = [asyncio.ensure_future(wrap(job.step(f"quote {who}", quote, who))) for who in "abc"]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners.append([task.result() for task in done])
        decided.set()
        await asyncio.gather(*tasks)
        await async_flow.sleep()

    job = async_flow.resume(async_flow.run(program), 60)
    assert (job.state, winners) == ("done", [[winner], [winner]])


def test_a_step_may_sleep_and_take_a_step_of_its_own_name(sync_flow):
    calls = []

    def count_down(number):
        if number:
            current_job().step("count", count_down, number - 1)
        current_job().sleep(f"after {number}", 60)
        calls.append(number)

    async def program():
        await sync_flow.step("count", count_down, 2)

    job = sync_flow.run(program)
    assert [sync_flow.resume(job, 60).state for _ in range(3)] == ["waiting", "waiting", "done"]
    assert calls == [0, 1, 2]


def test_gathered_async_steps_keep_their_own_results(async_flow):
    mailer = Mailer("ann")

    async def mail():
        steps = [current_job().step("send", mailer.send_async, who) for who in PEOPLE]
        results = await asyncio.gather(*steps, return_exceptions=True)
        if isinstance(results[0], OSError):
            raise results[0]
        return results

    assert (async_flow.run(mail).result, sorted(mailer.sent)) == (RECEIPTS, PEOPLE)


def test_the_last_of_gathered_steps_may_be_the_only_one_that_finishes(async_flow):
    mailer = Mailer()

    async def send(who):
        if who != "cy" and current_job().attempt == 1:
            await asyncio.Future()
        return mailer.send(who)

    async def mail():
        steps = [asyncio.ensure_future(current_job().step("send", send, who)) for who in PEOPLE]
        await steps[-1]
        assert current_job().attempt == 2
        return await asyncio.gather(*steps)

    assert (async_flow.run(mail).result, sorted(mailer.sent)) == (RECEIPTS, PEOPLE)


def test_steps_in_threads_keep_their_own_results_in_any_order(local_cron):
    mailer, last_is_stored = Mailer("ann"), Event()

    def send(who):
        assert who == "cy" or last_is_stored.wait(30)
        return mailer.send(who)

    @task(backoff=0, max_attempts=2)
    def mail():
        with ThreadPoolExecutor(3) as pool:
            steps = [pool.submit(current_job().step, "send", send, who) for who in PEOPLE]
            steps[-1].add_done_callback(lambda _: last_is_stored.set())
        return [step.result() for step in steps]

    job = mail.enqueue()
    assert local_cron.run_due() == 2
    assert (job.refresh().result, sorted(mailer.sent)) == (RECEIPTS, PEOPLE)


# Hooks with several callbacks.


def test_callbacks_do_not_share_steps_on_a_replay(sync_flow):
    numbers, seen = iter(range(100)), []

    def draw(label):
        number = current_job().step("draw", lambda: next(numbers))
        current_job().sleep("nap", 60)
        seen.append((label, number))

    on("my_execute_task_a")(lambda args: draw("mail"))
    on("my_execute_task_a")(lambda args: draw("text"))
    job = add_task_to_queue("a")
    assert [sync_flow.resume(job, 60).state for _ in range(3)] == ["waiting", "waiting", "done"]
    assert seen == [("mail", 0), ("text", 1)]


def test_a_callback_that_a_deploy_adds_does_not_get_the_steps_of_the_first(sync_flow):
    sent = []

    @on("my_execute_task_a")
    def mail(args):
        current_job().step("send", lambda: sent.append("mail"))
        current_job().sleep("nap", 60)

    job = sync_flow.resume(add_task_to_queue("a"))

    @on("my_execute_task_a")
    def text(args):
        current_job().step("send", lambda: sent.append("text"))

    assert (sync_flow.resume(job, 60).state, sent) == ("done", ["mail", "text"])
