"""Each server and way of loading an app, and the places where no process can be started."""

import os
import shlex
import sys

import pytest

from tests.isolation.sites import APP, WEB, doctor, findings, gunicorn, result
from tests.support.needs import program
from tests.support.waiting import wait_for
from tests.web.sites import fetch, serve

GUNICORN = "python -m gunicorn --bind 127.0.0.1:{port}"
UWSGI = "uwsgi --master --enable-threads --need-app --http-socket 127.0.0.1:{port}"
SERVERS = {
    "gthread": f"{GUNICORN} --threads 4 web",
    "gevent": f"{GUNICORN} --worker-class gevent web:app",
    "preload": f"{GUNICORN} --preload --workers 2 web:app",
    "factory": f"{GUNICORN} factory:create_app()",
    "django": f"{GUNICORN} wsgi",
    "uwsgi": f"{UWSGI} --module web:app",
    "uwsgi-file": f"{UWSGI} --wsgi-file web.py",
    "waitress": "python -m waitress --listen 127.0.0.1:{port} --call factory:create_app",
    "flask": "python -m flask --app factory run --port {port}",
    "script": "python web.py {port}",
}
MAIN = """
application = app
if __name__ == "__main__":
    app.run(port=int(sys.argv[1]))
"""
DJANGO = {
    "wsgi.py": """
        import os
        from django.core.wsgi import get_wsgi_application
        from pseudocron import PseudoCron

        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
        application = PseudoCron(get_wsgi_application())
    """,
    "settings.py": "SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = 'test', ['*'], 'urls'",
    # Django imports this, and so the tasks, at the first request.
    "urls.py": """
        from django.http import HttpResponse
        from django.urls import path
        import tasks

        urlpatterns = [path("", lambda request: HttpResponse("home"))]
    """,
}


def sockets(pid):
    """Its TCP sockets. On SQLite it needs none."""
    with open("/proc/net/tcp") as table:
        tcp = {f"socket:[{line.split()[9]}]" for line in table}
    with os.scandir(f"/proc/{pid}/fd") as files:
        return tcp & {os.path.basename(os.path.realpath(file)) for file in files}


@pytest.mark.parametrize("name", SERVERS)
def test_an_isolated_job_gets_a_process_with_no_setting(project, add, name):
    for file, source in {"web.py": APP + MAIN, "factory.py": WEB, **DJANGO}.items():
        project.write(file, source)
    first, *rest = shlex.split(SERVERS[name])
    if first == "uwsgi":
        first, rest = program(first), ["--virtualenv", sys.prefix, *rest]
    server = serve(project, [first, *rest])
    assert fetch(server.address)[0] == 200
    found = result(add("isolated_where"))
    assert found["place"] == "process"
    assert found["nice"] == min(os.nice(0) + 10, 19)
    assert not sockets(found["pid"])


HIDDEN = WEB + "create_app().run(port=int(sys.argv[1]))"


def test_the_app_setting_names_an_app_that_cannot_be_found(project, add):
    project.write("hidden.py", HIDDEN)
    server = serve(project, ["python", "hidden.py", "{port}"])
    fetch(server.address)
    assert result(add("isolated_where"))["place"] == "thread"
    assert "Set `app`" in doctor(project)
    server.kill()
    server = serve(project, ["python", "hidden.py", "{port}"], environ={"PSEUDOCRON_APP": "web:app"})
    fetch(server.address)
    assert result(add("isolated_where"))["place"] == "process"


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("raise OSError('no disk')", "no disk"),
        ("import os\nos.environ['PSEUDOCRON_NAMESPACE'] = 'other'\nfrom web import app", "another store"),
        ("import flask, pseudocron\npseudocron.PseudoCron(app := flask.Flask('other'))", "no handler for"),
    ],
    ids=["raises", "store", "handler"],
)
def test_a_process_that_loads_the_wrong_app_takes_no_job(project, queue, add, source, advice):
    project.write("other.py", source)
    late = "\napp.before_request(lambda: task(name='late', isolate=True)(place) and None)"
    project.write("web.py", APP + late)
    gunicorn(project, PSEUDOCRON_APP="other:app")
    assert result(add("late")) == "thread"
    assert advice in findings(queue)


def test_an_inline_host_runs_an_isolated_job_in_the_request(project, queue, add):
    job = add("isolated_where")
    server = gunicorn(project, PSEUDOCRON_TRIGGER="inline")
    assert result(job)["pid"] == int(server.request()[1])
    wait_for(lambda: "inside requests" in findings(queue))


@pytest.mark.parametrize("words", ["", "-c python:named", "hidden"])
def test_gunicorn_may_get_the_app_from_its_config_or_from_a_bare_module(project, add, words):
    project.write("factory.py", WEB)
    project.write("hidden.py", "import factory\napplication = factory.create_app().wsgi_app")
    project.write("named.py" if words else "gunicorn.conf.py", "wsgi_app = 'factory:create_app()'")
    server = serve(project, ["python", "-m", "gunicorn", "--bind", "127.0.0.1:{port}", *words.split()])
    assert fetch(server.address)[0] == 200
    assert result(add("isolated_where"))["place"] == "process"
