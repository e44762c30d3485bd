"""An enqueue that is tied to a SQLAlchemy session."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import Session

from pseudocron import (
    InvalidInput,
    JobNotFound,
    PseudoCron,
    StoreError,
    add_task_to_queue,
    find_jobs,
    get_job,
    on,
    run_due,
)
from tests.support.stores import throwaway

DRIVERS = {"sqlite": "sqlite", "postgres": "postgresql+psycopg", "mysql": "mysql+pymysql"}


@pytest.fixture(autouse=True)
def _handler(_isolated):
    on("my_execute_task_mail")(lambda args: None)


@pytest.fixture(params=DRIVERS)
def session(request, tmp_path):
    """A session on the store's own database."""
    with throwaway(request.param, tmp_path) as address:
        cron = PseudoCron(**address.settings)
        cron.find_jobs()
        engine = sa.create_engine(sa.make_url(address.url).set(drivername=DRIVERS[address.kind]))
        with Session(engine) as session:
            yield session
        engine.dispose()
        cron.close()


@pytest.fixture
def elsewhere(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/other.db")
    with Session(engine) as session:
        yield session
    engine.dispose()


def test_the_job_has_its_id_at_once_and_appears_with_the_commit(session):
    job = add_task_to_queue("mail", {"to": "ada"}, session=session)
    assert get_job(job.id) is None
    session.commit()
    assert (run_due(), get_job(job.id).args) == (1, {"to": "ada"})


def test_the_job_vanishes_with_a_rollback(session):
    add_task_to_queue("mail", session=session, unique="ada")
    session.rollback()
    assert find_jobs() == []
    assert not add_task_to_queue("mail", unique="ada").duplicate


def test_keys_and_dependencies_work_inside_the_transaction(session):
    first = add_task_to_queue("mail", session=session, unique="ada")
    again = add_task_to_queue("mail", session=session, unique="ada")
    add_task_to_queue("mail", session=session, after=first)
    session.commit()
    assert (again.duplicate, again.id, run_due()) == (True, first.id, 2)


def test_a_write_behind_the_callers_own_sqlite_lock_says_so_and_other_threads_wait(sqlite_address):
    cron, engine = PseudoCron(**sqlite_address.settings), sa.create_engine(sqlite_address.url)
    cron.find_jobs()
    with ThreadPoolExecutor() as pool, Session(engine) as session:
        add_task_to_queue("mail", session=session)
        other = pool.submit(cron.add_task_to_queue, "mail")
        for _ in range(2):  # long enough for the other thread to have looked too
            with pytest.raises(StoreError, match="own open transaction"):
                add_task_to_queue("mail")
        session.commit()
    assert (other.result().state, len(find_jobs())) == ("waiting", 2)
    engine.dispose()


def test_a_session_on_another_database_is_refused(cron, elsewhere):
    with pytest.raises(InvalidInput, match="on_commit=session"):
        add_task_to_queue("mail", session=elsewhere)
    assert find_jobs() == []


def test_on_commit_enqueues_after_the_commit_on_any_store(cron, elsewhere):
    add_task_to_queue("mail", "rolled back", on_commit=elsewhere)
    elsewhere.rollback()
    add_task_to_queue("mail", "closed", on_commit=elsewhere)
    elsewhere.close()
    job = add_task_to_queue("mail", "kept", on_commit=elsewhere)
    assert find_jobs() == []
    elsewhere.commit()
    elsewhere.commit()
    assert [(one.id, one.args) for one in find_jobs()] == [(job.id, "kept")]


def test_on_commit_follows_savepoints(local_cron, elsewhere):
    add_task_to_queue("mail", "outer", on_commit=elsewhere)
    with elsewhere.begin_nested():
        add_task_to_queue("mail", "released", on_commit=elsewhere)
    with pytest.raises(KeyError), elsewhere.begin_nested():
        with elsewhere.begin_nested():
            add_task_to_queue("mail", "rolled back", on_commit=elsewhere)
        raise KeyError
    assert find_jobs() == []
    elsewhere.commit()
    assert {job.args for job in find_jobs()} == {"outer", "released"}


def test_on_commit_reports_a_duplicate_and_checks_parents_at_once(local_cron, elsewhere):
    holder = add_task_to_queue("mail", unique="ada")
    job = add_task_to_queue("mail", unique="ada", on_commit=elsewhere)
    with pytest.raises(JobNotFound):
        add_task_to_queue("mail", after="nobody", on_commit=elsewhere)
    elsewhere.commit()
    assert (job.duplicate, job.id) == (True, holder.id)


def test_on_commit_jobs_may_depend_on_each_other(local_cron, elsewhere):
    parent = add_task_to_queue("mail", on_commit=elsewhere)
    child = add_task_to_queue("mail", after=parent, on_commit=elsewhere)
    elsewhere.commit()
    assert child.refresh().blocked_by == [parent]


def test_a_job_that_cannot_be_added_after_the_commit_raises_and_spares_the_rest(local_cron, elsewhere):
    parent = add_task_to_queue("mail")
    add_task_to_queue("mail", after=parent, on_commit=elsewhere)
    other = add_task_to_queue("mail", on_commit=elsewhere)
    parent.delete()
    with pytest.raises(JobNotFound, match="session has committed"):
        elsewhere.commit()
    assert find_jobs() == [other]
    assert elsewhere.scalar(sa.text("select 1")) == 1


def test_flask_sqlalchemy_commits_a_row_and_its_job_together_and_wakes_the_runner(tmp_path):
    app, db = Flask(__name__), SQLAlchemy()
    url = app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path}/site.db"

    class User(db.Model):
        id = db.Column(db.Integer, primary_key=True)

    db.init_app(app)
    PseudoCron(app, store=url).start()
    on("my_execute_task_greet")(lambda args: db.session.get(User, args["id"]).id)
    with app.app_context():
        db.create_all()
        db.session.add(user := User())
        db.session.flush()
        job = add_task_to_queue("greet", {"id": user.id}, session=db.session)
        db.session.commit()
        assert job.wait(30).result == 1
        db.engine.dispose()


@pytest.fixture(params=["temporary store", "sqlite://", "store=sqlite://", "store=engine", "store=file"])
def tested(request, tmp_path):
    """The session of an app under test, whose store cannot be in the app's database."""
    app = Flask(__name__)
    url = f"sqlite:///{tmp_path}/site.db" if request.param == "temporary store" else "sqlite://"
    app.config.update(TESTING=True, SQLALCHEMY_DATABASE_URI=url)
    db = SQLAlchemy(app)
    with app.app_context():
        stores = {
            "store=sqlite://": url,
            "store=engine": db.engine,
            "store=file": f"sqlite:///{tmp_path}/j.db",
        }
        PseudoCron(app, store=stores.get(request.param))
        yield db.session
        db.session.remove()
        db.engine.dispose()


def test_under_testing_a_job_follows_the_session(tested):
    add_task_to_queue("mail", "rolled back", session=tested, unique="ada")
    tested.rollback()
    with pytest.raises(KeyError), tested.begin_nested():
        add_task_to_queue("mail", "savepoint", session=tested, unique="ada")
        raise KeyError
    job = add_task_to_queue("mail", "kept", session=tested, unique="ada")
    assert (job.duplicate, find_jobs()) == (False, [])
    tested.commit()
    assert [(one.id, one.args) for one in find_jobs()] == [(job.id, "kept")]


def test_under_testing_keys_and_dependencies_answer_as_in_production(tested):
    first = add_task_to_queue("mail", session=tested, unique="ada")
    again = add_task_to_queue("mail", session=tested, unique="ada")
    add_task_to_queue("mail", session=tested, after=again)
    assert (again.duplicate, again.id) == (True, first.id)
    with pytest.raises(JobNotFound):
        add_task_to_queue("mail", session=tested, after="nobody")
    tested.commit()
    assert run_due() == 2


def test_under_testing_a_lasting_store_elsewhere_is_still_refused(sqlite_address, elsewhere):
    app = Flask(__name__)
    app.testing = True
    PseudoCron(app, **sqlite_address.settings)
    for session in elsewhere, Session():
        with pytest.raises(InvalidInput, match="on_commit=session"):
            add_task_to_queue("mail", session=session)


def test_on_commit_dependants_wait_for_the_holder_of_their_parents_key(local_cron):
    holder = add_task_to_queue("work", unique="key")
    with Session(sa.create_engine("sqlite://", poolclass=sa.NullPool)) as session:
        parent = add_task_to_queue("work", unique="key", on_commit=session)
        child = add_task_to_queue("work", after=parent, on_commit=session)
        session.commit()
    assert child.blocked_by == [holder]
