"""The app's clean-up around a job never changes how the job ends."""

import flask
import pytest
from flask import Flask, g, has_app_context, has_request_context
from flask_sqlalchemy import SQLAlchemy

from pseudocron import PseudoCron, job_finished, task
from pseudocron.testing import Harness

PLACES = {
    "teardown_request": lambda app, hook: app.teardown_request(hook),
    "request_tearing_down": lambda app, hook: flask.request_tearing_down.connect(hook, app),
    "teardown_appcontext": lambda app, hook: app.teardown_appcontext(hook),
    "appcontext_tearing_down": lambda app, hook: flask.appcontext_tearing_down.connect(hook, app),
    "appcontext_popped": lambda app, hook: flask.appcontext_popped.connect(hook, app),
}


def broken(*_, **__):
    raise OSError("teardown broke")


async def broken_async(*_, **__):
    raise OSError("teardown broke")


def exits(*_, **__):
    raise SystemExit("teardown broke")


@pytest.fixture
def app():
    app = Flask(__name__)
    app.testing = True
    PseudoCron(app, base_url="https://shop.test")
    return app


@pytest.fixture
def db(app, tmp_path):
    app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path}/site.db"
    db = SQLAlchemy(app)
    yield db
    with app.app_context():
        db.engine.dispose()


def run(app, handler):
    job = task(name="job")(handler).enqueue()
    assert Harness(app).drain() == 1
    return job.refresh()


@pytest.mark.parametrize("hook", [broken, broken_async, exits])
@pytest.mark.parametrize("place", PLACES)
def test_a_handler_that_returned_is_done_and_the_error_is_logged(app, place, hook, caplog):
    PLACES[place](app, hook)
    job = run(app, lambda: "sent")
    assert (job.state, job.result, job.attempts) == ("done", "sent", 1)
    assert "teardown broke" in caplog.text


@pytest.mark.parametrize("place", PLACES)
def test_the_handlers_own_error_is_kept_and_given_to_the_hooks(app, place):
    given = []
    PLACES[place](app, broken)
    app.teardown_appcontext(given.append)
    assert run(app, lambda: 1 / 0).error.startswith("ZeroDivisionError")
    assert type(given[0]) is ZeroDivisionError  # receivers of job_failed get a context of their own


def note_teardowns(app):
    """The list that the places add their names to, and the receivers, which signals hold only weakly."""
    ran = []
    hooks = {place: lambda *_, place=place, **__: ran.append(place) for place in PLACES}
    for place, hook in hooks.items():
        PLACES[place](app, hook)
    return ran, hooks


def test_each_teardown_runs_once_in_flasks_order(app, caplog):
    ran, _hooks = note_teardowns(app)
    run(app, lambda: None)
    assert (ran, caplog.text) == (list(PLACES), "")


@pytest.mark.parametrize("place", PLACES)
def test_after_a_hook_that_raises_a_job_gets_the_teardowns_of_a_request(app, place):
    ran, _hooks = note_teardowns(app)
    PLACES[place](app, broken)
    with pytest.raises((OSError, ExceptionGroup)), app.test_request_context():
        pass
    of_request = sorted(ran)
    ran.clear()
    run(app, lambda: None)
    assert (sorted(ran), has_app_context()) == (of_request, False)


def test_the_apps_methods_stay_its_own(app):
    run(app, lambda: None)
    assert {name for name in vars(app) if callable(getattr(Flask, name, None))} <= {"wsgi_app"}


@pytest.mark.parametrize("base_url", [None, "https://shop.test"])
@pytest.mark.parametrize("left", [0, 1, 2])
@pytest.mark.parametrize("hook", [broken, exits, lambda _: None])
def test_each_context_is_torn_down_once_and_the_callers_stays(base_url, left, hook):
    app, ended = Flask(__name__), []
    app.testing = True
    PseudoCron(app, base_url=base_url)

    def leave_contexts():
        g.name = "job"
        for number in range(left):
            app.app_context().push()
            g.name = number

    with app.app_context():
        g.name = "caller"
        app.teardown_appcontext(hook)
        app.teardown_appcontext(lambda _: ended.append(g.name))
        assert run(app, leave_contexts).state == "done"
        assert (ended, g.name, has_request_context()) == ([*reversed(range(left)), "job"], "caller", False)
        app.teardown_appcontext_funcs.clear()


@pytest.mark.parametrize("leaves_a_context", [False, True])
def test_flask_sqlalchemy_gets_its_connections_back(app, db, leaves_a_context):
    with app.app_context():
        pool = db.engine.pool
    app.teardown_request(broken)

    def query():
        db.session.scalar(db.select(1))
        if leaves_a_context:
            app.app_context().push()
            db.session.scalar(db.select(1))

    assert (run(app, query).state, pool.checkedout()) == ("done", 0)


def test_a_receiver_has_a_context_of_its_own_and_leaves_none(app):
    seen = []
    app.teardown_request(broken)
    with job_finished.connected_to(lambda *_, **__: seen.append(g.get("user"))), app.app_context():
        g.user = "ada"
        run(app, lambda: None)
        assert (seen, g.user, has_request_context()) == ([None], "ada", False)
    assert not has_app_context()


def test_a_context_that_cannot_be_pushed_fails_the_attempt_and_is_torn_down(app):
    given = []
    app.teardown_appcontext(given.append)
    app.session_interface = type("Down", (flask.sessions.SessionInterface,), {"open_session": broken})()
    assert run(app, lambda: None).error.startswith("OSError")
    assert type(given[0]) is OSError


def test_so_it_is_when_a_receiver_of_the_push_raises(app, caplog):
    with flask.appcontext_pushed.connected_to(broken, app):
        assert run(app, lambda: None).error.startswith("OSError")
    assert ("clean-up" in caplog.text, has_app_context()) == (False, False)


def test_a_requests_teardown_still_raises(app):
    app.get("/")(lambda: "home")
    app.teardown_request(broken)
    with pytest.raises((OSError, ExceptionGroup)):  # a group from Flask 3.2
        app.test_client().get("/")


def test_a_django_connection_that_cannot_be_closed_spares_the_job_and_the_others(project):
    output = project.python("""
        import django
        from django.conf import settings
        from django.db import connections
        from pseudocron import PseudoCron, task

        engine = "django.db.backends.sqlite3"
        settings.configure(DATABASES={name: {"ENGINE": engine, "NAME": name} for name in ("default", "b")})
        django.setup()
        cron = PseudoCron(store="sqlite:///jobs.db")

        @task
        def query():
            for connection in connections.all():
                connection.cursor().execute("SELECT 1")
            connections["default"].close = lambda: 1 / 0

        from pseudocron.testing import Harness
        jobs = [query.enqueue(), query.enqueue()]
        Harness().drain()
        print("RESULT", *(job.refresh().state for job in jobs), connections["b"].connection)
    """)
    assert "RESULT done done None" in output
    assert "ZeroDivisionError" in output
