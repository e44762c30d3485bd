"""A handler's `Depends` parameters."""

import asyncio
import sys
import threading
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Annotated

import anyio
import pytest
import sqlalchemy as sa
from fastapi import BackgroundTasks, Body, Depends, FastAPI, Header, HTTPException, Request, Security
from fastapi.security import OAuth2PasswordBearer, SecurityScopes
from fastapi.testclient import TestClient
from sqlalchemy.orm import sessionmaker
from starlette.middleware.gzip import GZipMiddleware
from typing_extensions import TypeAliasType

from pseudocron import InvalidInput, PseudoCron, add_action, current_job, recurring, task
from pseudocron.testing import Harness
from tests.support.waiting import wait_for


@pytest.fixture
def cron():
    return PseudoCron(FastAPI())


@pytest.fixture(params=["harness", "client", "background"])
def finish(request, sqlite_address):
    """Gives a job once its attempt has ended: with no loop, on a test client's, or run as on a server."""
    app = FastAPI()
    cron = PseudoCron(
        app, trigger="thread" if request.param == "background" else "off", **sqlite_address.settings
    )
    cron.testing = request.param != "background"

    def ended(job):
        if cron.testing:
            Harness(cron).drain()
        wait_for(lambda: job.refresh().history)
        return job

    with nullcontext() if request.param == "harness" else TestClient(app):
        yield ended


def sync_session(log):
    def session():
        log.append("open")
        try:
            yield "session"
            log.append("commit")
        except OSError as error:
            log.append(f"rollback for {error}")
            raise
        finally:
            log.append("close")

    return session


def async_session(log):
    async def session():
        with contextmanager(sync_session(log))() as value:
            yield value

    return session


@pytest.mark.parametrize("make_session", [sync_session, async_session])
@pytest.mark.parametrize("is_async", [False, True])
def test_dependencies_nest_are_cached_and_see_the_jobs_error(finish, ran, make_session, is_async):
    session = make_session(ran)

    async def repository(db: Annotated[str, Depends(session)], echo: bool = False):
        return f"repository on {db}, echo {echo}"

    def save(db: Annotated[str, Depends(session)], n: int, orders=Depends(repository)) -> list[str]:  # noqa: B008
        ran.append(n)
        if n == 2:
            raise OSError("no disk")
        return [db, orders]

    async def asave(db: Annotated[str, Depends(session)], n: int, orders=Depends(repository)) -> list[str]:  # noqa: B008
        return save(db, n, orders)

    work = task(asave if is_async else save, max_attempts=1)
    job = finish(work.enqueue(1))
    assert (job.args, job.result) == ({"n": 1}, ["session", "repository on session, echo False"])
    assert finish(work.enqueue(n=2)).error == "OSError: no disk"
    assert ran == ["open", 1, "commit", "close", "open", 2, "rollback for no disk", "close"]


def test_a_sync_job_keeps_its_thread_and_gets_the_variables_of_an_async_dependency(finish):
    tenant = ContextVar("tenant")

    async def choose_tenant():
        token = tenant.set(current_job().meta["tenant"])
        yield threading.get_ident()
        tenant.reset(token)

    @task
    def read(loop_thread: Annotated[int, Depends(choose_tenant)]):
        asyncio.run(asyncio.sleep(0))
        return [tenant.get(), loop_thread == threading.get_ident()]

    assert finish(read.using(meta={"tenant": 7}).enqueue()).result == [7, False]


def test_async_dependencies_run_on_the_loop_of_an_async_handler_behind_a_sync_decorator(finish):
    async def loop():
        return asyncio.get_running_loop()

    async def handler(theirs: Annotated[object, Depends(loop)]):
        return theirs is asyncio.get_running_loop()

    hidden = wraps(handler)(lambda **kwargs: handler(**kwargs))
    assert finish(task(hidden).enqueue()).result is True


def test_overrides_are_those_of_the_jobs_own_app_also_behind_middleware():
    def mailer():
        return "smtp"

    @task
    def send(via: Annotated[str, Depends(mailer)]):
        return via

    inner, other = FastAPI(), FastAPI()
    crons = PseudoCron(GZipMiddleware(inner)), PseudoCron(other)

    def result(cron):
        job = cron.add_task_to_queue("send")
        Harness(cron).drain(raise_errors=True)
        return job.refresh().result

    inner.dependency_overrides[mailer] = lambda: "fake"
    assert list(map(result, crons)) == ["fake", "smtp"]
    inner.dependency_overrides = {}
    assert result(crons[0]) == "smtp"


class Settings:
    def __init__(self, region: str = "eu", trace: Annotated[str | None, Header()] = None, note=Body("none")):  # noqa: B008
        self.values = [region, trace, note]


def scopes(asked: SecurityScopes):
    return asked.scopes


Scopes = TypeAliasType("Scopes", Annotated[list, Security(scopes, scopes=["orders"])])


def test_each_spelling_works_with_no_app(local_cron):
    numbers = iter(range(9))

    def number():
        return next(numbers)

    @task
    def read(
        settings: "Annotated[Settings, Depends()]",
        asked: Scopes,
        first: Annotated[int, Depends(number)],
        cached: Annotated[int, "a note", Depends(number)],
        fresh: Annotated[int, Depends(number, use_cache=False)],
    ):
        return [settings.values, asked, first, cached, fresh]

    job = read.enqueue()
    Harness(local_cron).drain(raise_errors=True)
    assert job.refresh().result == [["eu", None, "none"], ["orders"], 0, 0, 1]


def test_a_lifespan_dependency_is_the_one_that_routes_get(ran):
    async def connect():
        ran.append("connect")
        yield "client"

    client = Depends(connect, scope="lifespan")
    app = FastAPI(dependencies=[client])
    cron = PseudoCron(app)
    call = task(name="call")(lambda client=client: client)
    with TestClient(app):
        jobs = call.enqueue_many([{}, {}])
        Harness(cron).drain(raise_errors=True)
    assert ([job.refresh().result for job in jobs], ran) == (["client", "client"], ["connect"])


def test_an_enqueue_neither_needs_nor_takes_a_dependency(cron):
    @task(max_attempts=1)
    def save(db: Annotated[str, Depends(lambda: "session")], n: int, **extra):
        return db

    with pytest.raises(InvalidInput, match="leave out 'db'"):
        save.enqueue(1, db="mine")
    with pytest.raises(InvalidInput, match="missing a required argument: 'n'"):
        save.enqueue()
    assert save("mine", 1) == "mine"
    by_name = cron.add_task_to_queue("save", {"n": 1, "db": "mine"})
    Harness(cron).drain()
    assert (by_name.refresh().state, "'db'" in by_name.error) == ("failed", True)


def by_request(request: Request): ...
def by_header(token: Annotated[str, Header()]): ...
def by_query(page: int): ...
def by_background_tasks(later: BackgroundTasks): ...


@pytest.mark.parametrize(
    ("dependency", "words"),
    [
        (by_request, "by_request, which takes 'request'"),
        (by_header, "by_header, which takes 'token'"),
        (by_query, "by_query, which takes 'page'"),
        (by_background_tasks, "by_background_tasks, which takes 'later'"),
        (OAuth2PasswordBearer("token"), "OAuth2PasswordBearer, which takes 'request'"),
    ],
)
def test_a_dependency_that_needs_the_request_is_refused_where_the_task_is_declared(dependency, words):
    def user(found: Annotated[object, Depends(dependency)]): ...
    def greet(who: Annotated[object, Depends(user)]): ...

    with pytest.raises(InvalidInput, match=rf"greet\(\) depends on {words} from the request"):
        task(greet)


def test_a_dependency_that_a_string_annotation_cannot_reach_is_refused():
    def local(): ...
    def save(db: "Annotated[str, Depends(local)]"): ...

    with pytest.raises(InvalidInput, match=r"'db' in save\(\) is not defined yet"):
        task(save)


@pytest.mark.parametrize("fault", ["set-up", "commit", "swallows"])
def test_an_error_in_or_hidden_by_a_dependency_fails_the_attempt(cron, fault):
    def session():
        if fault == "set-up":
            raise HTTPException(503, "set-up")
        try:
            yield
        except OSError:
            return
        raise OSError("commit")

    @task(max_attempts=1)
    def save(db: Annotated[None, Depends(session)]):
        if fault == "swallows":
            raise OSError("swallows")

    job = save.enqueue()
    Harness(cron).drain()
    assert (job.refresh().state, fault in job.error) == ("failed", True)


def test_a_sleep_closes_the_dependencies_and_a_clean_exit_commits(cron, ran):
    @task
    def wait(db: Annotated[str, Depends(sync_session(ran))]):
        current_job().sleep("nap", 60)
        sys.exit(0)

    harness, job = Harness(cron), wait.enqueue()
    assert (harness.drain(), harness.advance(61), job.refresh().state) == (1, 1, "done")
    assert ran == ["open", "close", "open", "commit", "close"]


def test_a_step_is_refused_inside_the_transaction_that_a_dependency_began(cron, tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/shop.db", poolclass=sa.NullPool)
    with engine.begin() as connection:
        connection.execute(sa.text("create table orders (id integer)"))

    def session():
        with sessionmaker(engine).begin() as db:
            yield db

    @task
    def save(db: Annotated[object, Depends(session)]):
        current_job().step("insert", lambda: db.execute(sa.text("insert into orders values (1)")).rowcount)

    job = save.enqueue()
    Harness(cron).drain()
    assert (job.refresh().state, "uncommitted writes" in job.error) == ("failed", True)


def test_schedules_and_each_callback_of_a_hook_get_dependencies_of_their_own(cron, ran):
    session, failures = Depends(sync_session(ran)), [OSError("once")]

    def second(args, db=session):
        if failures:
            raise failures.pop()

    add_action("my_execute_task_save", lambda args, db=session: ran.append("first"), backoff=0)
    add_action("my_execute_task_save", second)
    harness = Harness(cron)
    cron.add_task_to_queue("save")
    assert harness.drain() == 2
    assert [word for word in ran if word not in ("open", "close")] == [
        *("first", "commit", "rollback for once", "commit")
    ]
    recurring(60, name="tidy")(lambda db=session: ran.append(db))
    assert (harness.advance(61), ran[-3]) == (1, "session")
    with pytest.raises(InvalidInput, match="'db' must come last"):
        add_action("event", lambda db=session, n=1: None)


def test_a_time_limit_cancels_an_async_dependency_that_hangs(finish, ran):
    async def connect():
        try:
            await asyncio.Event().wait()
        finally:
            ran.append("cancelled")

    @task(timeout=0.05, max_attempts=1)
    async def call(client: Annotated[None, Depends(connect)]): ...

    assert "time limit" in finish(call.enqueue()).error
    assert ran == ["cancelled"]


def test_sync_dependencies_need_none_of_the_threads_that_pages_share(sqlite_address):
    app = FastAPI()
    cron = PseudoCron(app, trigger="thread", **sqlite_address.settings)

    class Settings:
        name = "shop"

    def get_cart(settings: Annotated[Settings, Depends()]):
        yield [settings.name]

    @task
    def read(cart: Annotated[list, Depends(get_cart)]):
        return cart

    @app.get("/")
    def page():
        return read.enqueue().wait(20).result

    async def leave_one_thread():
        anyio.to_thread.current_default_thread_limiter().total_tokens = 1

    with TestClient(app) as client:
        cron.testing = False
        client.portal.call(leave_one_thread)
        assert client.get("/").json() == ["shop"]
