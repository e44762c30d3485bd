"""A step's record must not outlive its work, so a step inside the job's own transaction fails the job."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from pseudocron import current_job, task


class Base(orm.DeclarativeBase): ...


class Order(Base):
    __tablename__ = "orders"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    state = orm.mapped_column(sa.String, default="new")


@pytest.fixture
def engine(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/shop.db", poolclass=sa.NullPool)
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(sa.insert(Order).values(id=1))
    return engine


@pytest.fixture
def async_engine(engine):
    return create_async_engine(engine.url.set(drivername="sqlite+aiosqlite"), poolclass=sa.NullPool)


def flushed(session):
    session.add(Order())
    session.flush()


def in_a_savepoint(session):
    with session.begin_nested():
        session.add(Order())


def rolled_back(session):
    flushed(session)
    session.rollback()


def committed_and_read(session):
    flushed(session)
    session.commit()
    session.get(Order, 1)


def text(statement):
    return lambda session: session.execute(sa.text(statement))


WRITES = {
    "added": lambda session: session.add(Order()),
    "changed": lambda session: setattr(session.get(Order, 1), "state", "paid"),
    "deleted": lambda session: session.delete(session.get(Order, 1)),
    "flushed": flushed,
    "savepoint": in_a_savepoint,
    "core": lambda session: session.execute(sa.update(Order).values(state="paid")),
    "bulk": lambda session: session.execute(sa.insert(Order), [{"state": "a"}, {"state": "b"}]),
    "connection": lambda session: session.connection().exec_driver_sql("delete from orders"),
    "text": text("\n  UPDATE orders SET state = 'paid'"),
    "text after a comment": text("-- paid\nUPDATE orders SET state = 'paid'"),
    "text after WITH": text("WITH due AS (SELECT 1 AS id) UPDATE orders SET state = 'paid' WHERE id IN due"),
}
HARMLESS = {
    "read": lambda session: session.get(Order, 1),
    "text": text("SELECT 'update' FROM orders"),
    "set to the same value": lambda session: setattr(session.get(Order, 1), "state", "new"),
    "rolled back": rolled_back,
    "committed": committed_and_read,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("when", ["was not started", "ran, but was not stored"])
def test_uncommitted_writes_fail_the_job_at_once(sync_flow, engine, write, when):
    calls = []

    async def program():
        with orm.Session(engine) as session, suppress(BaseException):
            if when == "was not started":
                WRITES[write](session)
                await sync_flow.step("charge", calls.append, "charge")
            else:
                await sync_flow.step("charge", lambda: WRITES[write](session) and None)

    job = sync_flow.run(program)
    assert (job.state, job.attempts, job.steps, calls) == ("failed", 1, [], [])
    assert f"'charge' {when}: the job has a session with uncommitted writes" in job.error


@pytest.mark.parametrize("use", HARMLESS)
def test_a_session_with_nothing_to_lose_is_no_obstacle(sync_flow, engine, use):
    async def program():
        with orm.Session(engine) as session:
            HARMLESS[use](session)
            return await sync_flow.step("charge", lambda: 7)

    assert sync_flow.run(program).result == 7


def test_nor_is_one_that_commits_each_statement(sync_flow, engine):
    async def program():
        with orm.Session(engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
            flushed(session)
            return await sync_flow.step("charge", lambda: 7)

    assert sync_flow.run(program).result == 7


@pytest.mark.parametrize("commits", [False, True])
def test_a_job_that_waits_for_the_sessions_commit_counts_as_a_write(sync_flow, engine, commits):
    notify = task(name="notify")(lambda: None)

    def place(session):
        notify.using(on_commit=session).enqueue()
        if commits:
            session.commit()

    async def program():
        with orm.Session(engine) as session:
            await sync_flow.step("place", place, session)

    job = sync_flow.run(program)
    assert job.state == "done" if commits else "uncommitted writes" in job.error


@pytest.mark.parametrize("commits", [False, True])
def test_so_does_one_that_waits_for_an_async_session(async_flow, async_engine, commits):
    notify = task(name="notify")(lambda: None)

    async def place(session):
        await notify.using(on_commit=session).aenqueue()
        if commits:
            await session.commit()

    async def program():
        async with AsyncSession(async_engine) as session:
            await current_job().step("place", place, session)

    job = async_flow.run(program)
    assert job.state == "done" if commits else "uncommitted writes" in job.error


def test_a_step_may_have_a_transaction_of_its_own(flow, engine):
    def place():
        with orm.Session(engine) as session, session.begin():
            flushed(session)

    async def program():
        await flow.step("place", place)
        assert current_job().attempt == 2

    assert flow.run(program).state == "done"
    with orm.Session(engine) as session:
        assert session.query(Order).count() == 2


def test_a_step_in_a_thread_of_the_jobs_is_checked_too(sync_flow, engine):
    def place(job):
        with orm.Session(engine) as session:
            job.step("place", flushed, session)

    async def program():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(place, current_job()).result()

    job = sync_flow.run(program)
    assert (job.state, job.steps) == ("failed", [])


@pytest.mark.parametrize("write", ["added", "flushed", "text"])
@pytest.mark.parametrize("where", ["before", "inside", "before a gather", "in a task before"])
def test_an_async_session_is_checked(async_flow, async_engine, write, where):
    async def program():
        job = current_job()
        async with AsyncSession(async_engine) as session:
            if where == "inside":
                return await job.astep(
                    "charge", lambda: session.run_sync(lambda one: WRITES[write](one) and 0)
                )
            writing = session.run_sync(WRITES[write])
            await (asyncio.create_task(writing) if where == "in a task before" else writing)
            step = job.step("charge", asyncio.sleep, 0)
            return await (asyncio.gather(step) if where == "before a gather" else step)

    job = async_flow.run(program)
    assert (job.state, job.attempts, job.steps) == ("failed", 1, [])
    assert "uncommitted writes" in job.error


def test_steps_side_by_side_may_each_have_a_session(async_flow, async_engine):
    written, other_is_stored = asyncio.Event(), asyncio.Event()

    async def place():
        async with AsyncSession(async_engine) as session, session.begin():
            await session.run_sync(flushed)
            written.set()
            await other_is_stored.wait()

    async def look():
        async with AsyncSession(async_engine) as session:
            return (await session.get(Order, 1)).state

    async def other():
        await written.wait()
        try:
            return await current_job().step("look", look)
        finally:
            other_is_stored.set()

    async def program():
        return await asyncio.gather(current_job().step("place", place), other())

    assert async_flow.run(program).result == [None, "new"]


DJANGO_JOBS = """
    import json
    from contextlib import suppress

    import django
    from asgiref.sync import sync_to_async
    from django.conf import settings

    database = {"ENGINE": "django.db.backends.sqlite3"}
    settings.configure(DATABASES={name: {**database, "NAME": f"{name}.db"} for name in ("default", "other")})
    django.setup()

    from django.db import transaction
    from pseudocron import PseudoCron, current_job, task

    cron, calls = PseudoCron(store="sqlite:///jobs.db"), []

    def charge():
        calls.append(current_job().name)

    @task(name="block")
    def block():
        with transaction.atomic(), suppress(BaseException):
            current_job().step("charge", charge)

    @task(name="decorator")
    @transaction.atomic(using="other")
    def decorator():
        current_job().step("charge", charge)

    @task(name="async")
    async def from_async():
        await sync_to_async(transaction.atomic(current_job().step))("charge", charge)

    @task(name="inside")
    def inside():
        with transaction.atomic():
            pass
        current_job().step("charge", transaction.atomic(charge))

    jobs = [one.enqueue() for one in (block, decorator, from_async, inside)]
    cron.run_due()
    print(json.dumps([calls, {job.name: [job.refresh().state, job.attempts, job.error] for job in jobs}]))
"""


def test_djangos_atomic_may_be_inside_a_step_but_not_around_it(project):
    project.write("jobs.py", DJANGO_JOBS)
    process = project.start("python", "jobs.py")
    assert process.wait(60) == 0, process.output
    calls, jobs = json.loads(process.output.splitlines()[-1])
    assert (calls, jobs.pop("inside")) == (["inside"], ["done", 1, None])
    for state, attempts, error in jobs.values():
        assert (state, attempts) == ("failed", 1)
        assert "'charge' was not started: the job has an atomic() block open" in error


def test_an_enqueue_outside_a_job_adds_no_listener_to_other_sessions(project):
    output = project.python("""
        import sqlalchemy as sa
        from sqlalchemy import orm
        from pseudocron import PseudoCron, task

        cron = PseudoCron(store="sqlite:///jobs.db")
        with orm.Session(sa.create_engine("sqlite://")) as session:
            job = task(name="notify")(lambda: None).using(on_commit=session).enqueue()
            session.commit()
        other = orm.Session().dispatch
        print(job.refresh().state, len(other.after_begin), len(other.after_transaction_create))
    """)
    assert output.split() == ["waiting", "0", "0"]
