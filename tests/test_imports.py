"""A site imports only what it uses, and the package's modules import each other in one direction."""

import graphlib
import json
import re
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]

# What no site below has a use for.
UNUSED = [
    *("pseudocron.cli", "pseudocron.integrations.rabbitmq", "pika", "apscheduler"),
    *("celery", "sentry_sdk", "prometheus_client", "psycopg", "pymysql", "redis"),
]

# Each defines `cron`, and `get(path)`, which gives the status of a request. Visiting / queues `greet`.
SITES = {
    "flask": """
        from flask import Flask
        from pseudocron import PseudoCron, add_task_to_queue

        app = Flask(__name__)
        app.get("/")(lambda: add_task_to_queue("greet").id)
        cron = PseudoCron(app)

        def get(path):
            with app.test_client().get(path) as response:
                return response.status_code
    """,
    "django": """
        from wsgiref.util import setup_testing_defaults
        from django.conf import settings
        from django.core.wsgi import get_wsgi_application
        from django.http import HttpResponse
        from django.urls import path
        from pseudocron import PseudoCron, add_task_to_queue

        settings.configure(
            BASE_DIR=".",
            SECRET_KEY="test",
            ALLOWED_HOSTS=["*"],
            ROOT_URLCONF=__name__,
            INSTALLED_APPS=["pseudocron.django"],
        )
        urlpatterns = [path("", lambda request: HttpResponse(add_task_to_queue("greet").id))]
        cron = PseudoCron(get_wsgi_application())

        def get(path):
            environ, statuses = {"PATH_INFO": path, "SCRIPT_NAME": ""}, []
            setup_testing_defaults(environ)
            body = cron(environ, lambda status, *_: statuses.append(status))
            list(body)
            body.close()
            return int(statuses[0][:3])
    """,
    "fastapi": """
        from fastapi import FastAPI
        from fastapi.testclient import TestClient
        from pseudocron import PseudoCron, add_task_to_queue

        app = FastAPI()
        app.get("/")(lambda: add_task_to_queue("greet").id)
        cron = PseudoCron(app)
        client = TestClient(app).__enter__()

        def get(path):
            return client.get(path).status_code
    """,
}

VISITS = """
    import os, sys
    from pseudocron import task
    from web import cron, get

    task(name="greet")(lambda: "hello")
    assert get("/") == 200
    assert cron.find_jobs()[0].wait(60).result == "hello"
    note(" ".join(sys.modules))
    assert get("/_pseudocron/") == 403
    note(" ".join(sys.modules))
    os._exit(0)  # FastAPI's client is still open
"""


@pytest.mark.parametrize("framework", SITES)
def test_a_site_that_runs_a_job_imports_only_what_it_uses(sqlite_address, project, framework):
    project.write("web.py", SITES[framework])
    project.write("visits.py", VISITS)
    project.python("import visits", {**sqlite_address.environ, "PSEUDOCRON_TRIGGER": "thread"})
    after_a_job, after_the_dashboard = (set(line.split()) for line in project.notes())
    assert after_a_job & {"flask", "django", "fastapi", "pseudocron.dashboard"} == {framework}
    assert after_the_dashboard >= {"flask", "pseudocron.dashboard"}
    assert after_the_dashboard.intersection(UNUSED) == set()
    assert ("pseudocron.django" in after_a_job) == (framework == "django")


def test_any_other_wsgi_app_gets_no_framework_and_a_failing_job_loads_no_more(sqlite_address, project):
    code = """
        import sys
        from pseudocron import PseudoCron, task

        cron = PseudoCron(lambda environ, start_response: [])
        task(name="fail")(lambda: 1 / 0).enqueue()
        assert cron.run_due() == 1
        print(*sys.modules)
    """
    loaded = set(project.python(code, sqlite_address.environ).splitlines()[-1].split())
    assert "pseudocron.cron" in loaded
    assert loaded & {"flask", "django", "pseudocron.django", *UNUSED} == set()


SCHEDULES = """
    import sys
    from flask import Flask
    from pseudocron import PseudoCron, crontab, recurring, task

    app = Flask(__name__)
    cron = PseudoCron(app)
    report = task(lambda: None, name="report")
    for number, when in enumerate([60, "hourly", "0 7 * * *", crontab("0 7 * * *", "Europe/Berlin")]):
        recurring(when, name=f"declared{number}")(lambda: None)
        cron.schedule_task("report", when, key=number)
    cron.run_due()
    listed = app.test_cli_runner().invoke(args=["cron", "schedule", "list", "--format", "count"])
    print(listed.output.strip(), "apscheduler" in sys.modules)
"""


def test_apscheduler_is_imported_only_for_its_own_triggers(sqlite_address, project):
    project.environ |= sqlite_address.environ
    project.write("pseudocron.toml", '[[schedules]]\nhook = "declared0"\nwhen = "@daily"')
    assert project.python(SCHEDULES).split() == ["8", "False"]
    project.python("""
        from apscheduler.triggers.cron import CronTrigger
        from pseudocron import PseudoCron

        PseudoCron(produce_only=True).schedule_task("report", CronTrigger(hour=7, timezone="UTC"), key="own")
    """)
    assert project.python(SCHEDULES).split() == ["9", "True"]


def modules_of_extras():
    """The top-level modules of all that pyproject.toml lists as optional, development tools included."""

    def plain(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    optional = {plain(one) for extra in extras.values() for one in extra} - {"pseudocron"}
    optional |= {"alembic", "asgiref", "greenlet", "hiredis", "starlette"}  # these come with one of those
    return [name for name, owners in packages_distributions().items() if optional & set(map(plain, owners))]


WITHOUT_EXTRAS = """
    import json, sys
    from importlib.machinery import PathFinder

    class Finder(PathFinder):
        hidden = json.load(open("extras.json"))

        @classmethod
        def find_spec(cls, name, *args):
            return None if name in cls.hidden else super().find_spec(name, *args)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
    assert not set(Finder.hidden) & set(sys.modules)

    from pseudocron import *
    from web import app, cron, get

    @task
    def greet():
        return current_job().step("word", lambda: "hello")

    @recurring("0 7 * * *")
    async def digest(): ...

    assert get("/") == 200
    assert find_jobs()[0].wait(60).result == "hello"

    def command(*words):
        result = app.test_cli_runner().invoke(args=["cron", *words], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "copy-store" in command("--help")  # this loads every command
    for words in "status", "doctor", "task list", "schedule run bare.digest", "history", "prune":
        command(*words.split())
    token = command("monitor-token").strip()
    assert [get(f"/_pseudocron/{path}?token={token}") for path in ("health", "metrics")] == [200, 501]

    client = app.test_client()
    assert client.post(dashboard_link()).status_code == 303
    for page in "", "jobs", f"job?id={find_jobs()[0].id}", "tasks", "schedules":
        assert client.get(f"/_pseudocron/{page}").status_code == 200, page
"""


def test_a_flask_site_with_its_dashboard_and_commands_needs_no_extra(sqlite_address, project):
    blocked = modules_of_extras()
    assert {"django", "pika", "psycopg", "pydantic", "redis", "sentry_sdk"} <= set(blocked)
    project.write("extras.json", json.dumps(blocked))
    project.write("web.py", SITES["flask"])
    project.write("bare.py", WITHOUT_EXTRAS)
    output = project.python("import bare", {**sqlite_address.environ, "PSEUDOCRON_TRIGGER": "thread"})
    assert "Traceback" not in output


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. Those that only type checkers see do not."""
    graph = grimp.build_graph("pseudocron", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError, with the circle
    assert order.index("pseudocron.model.record") < order.index("pseudocron.cron")
