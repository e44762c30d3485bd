import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import scoped_session, sessionmaker

from pseudocron import InvalidInput, PseudoCron, task
from tests.support.stores import throwaway

DRIVERS = [
    ("sqlite", "sqlite+aiosqlite"),
    ("postgres", "postgresql+asyncpg"),
    ("postgres", "postgresql+psycopg"),
    ("mysql", "mysql+aiomysql"),
]


@pytest.fixture
def ship():
    return task(name="ship")(lambda order: None)


def run(url, main):
    async def with_engine():
        engine = create_async_engine(url)
        try:
            await main(engine)
        finally:
            await engine.dispose()

    asyncio.run(with_engine())


async def orders(cron):
    return sorted([(await job.aargs())["order"] for job in await cron.afind_jobs()])


@pytest.mark.parametrize("option", ["session", "on_commit"])
@pytest.mark.parametrize(("kind", "driver"), DRIVERS)
def test_a_job_follows_the_transaction(kind, driver, option, tmp_path, ship):
    async def main(engine):
        async with AsyncSession(engine) as session:
            within = ship.using(**{option: session})
            await within.aenqueue("rolled back")
            await session.rollback()
            first = await within.using(unique="k").aenqueue("100% %s %(x)s $1 'é'")
            await within.using(unique="k").aenqueue("duplicate")
            await within.using(after=first).aenqueue_many([{"order": "a"}, {"order": "b"}])
            savepoint = await session.begin_nested()
            await cron.aadd_task_to_queue("ship", {"order": "undone"}, **{option: session})
            await savepoint.rollback()
            assert await orders(cron) == []
            await session.commit()
        assert await orders(cron) == ["100% %s %(x)s $1 'é'", "a", "b"]
        assert await cron.arun_due() == 3

    with throwaway(kind, tmp_path) as address:
        cron = PseudoCron(**address.settings)
        cron.find_jobs()
        run(sa.make_url(address.settings["store"]).set(drivername=driver), main)
        cron.close()


def test_more_transactions_than_threads_wait_for_one_unique_key(tmp_path, ship):
    async def main(_):
        engine = create_async_engine(url, poolclass=sa.NullPool)

        async def place(number):
            async with AsyncSession(engine) as session, session.begin():
                await ship.using(session=session, unique="k").aenqueue("once")
                await cron.aget_option("anything")

        await asyncio.gather(*map(place, range(20)))
        assert await orders(cron) == ["once"]

    with throwaway("postgres", tmp_path) as address:
        cron = PseudoCron(**address.settings)
        url = sa.make_url(address.settings["store"]).set(drivername="postgresql+asyncpg")
        run(url, main)
        cron.close()


def test_scoped_sessions_are_the_callers(local_cron, ship, no_store_calls_on_a_loop):
    plain = scoped_session(sessionmaker(sa.create_engine("sqlite://")))

    async def main(engine):
        scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
        await ship.using(on_commit=scoped).aenqueue("async")
        await ship.using(on_commit=plain).aenqueue("plain")
        await scoped.commit()

    run("sqlite+aiosqlite://", main)
    plain.commit()
    assert len(local_cron.find_jobs()) == 2


def test_sessions_that_cannot_work_are_refused(local_cron, ship, tmp_path, no_store_calls_on_a_loop):
    async def main(engine):
        async with AsyncSession(engine) as session:
            with pytest.raises(InvalidInput, match="on_commit=session"):
                await ship.using(session=session).aenqueue(1)
            with pytest.raises(InvalidInput, match="on_commit=session"):
                await ship.using(session=AsyncSession()).aenqueue(1)
            with pytest.raises(InvalidInput, match="takes a SQLAlchemy Session"):
                await ship.using(session=engine).aenqueue(1)

    run(f"sqlite+aiosqlite:///{tmp_path}/other.db", main)
    with pytest.raises(InvalidInput, match="use aenqueue"):
        ship.using(session=AsyncSession()).enqueue(1)
    assert local_cron.find_jobs() == []
