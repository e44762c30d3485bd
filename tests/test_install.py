"""The package works when it is installed, far from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[1]

FLASK = """
from flask import Flask
from pseudocron import PseudoCron, add_task_to_queue, on, recurring

app = Flask(__name__)
cron = PseudoCron(app)

@recurring("0 9 * * 1-5", tz="Europe/Berlin")
def digest(): ...

@app.post("/signup")
def signup():
    add_task_to_queue("send_email", {"to": "ada@example.com"})
    return "welcome"
"""

DJANGO = """
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
from pseudocron import PseudoCron, add_task_to_queue, on

def signup(request):
    add_task_to_queue("send_email", {"to": "ada@example.com"})
    return HttpResponse("welcome")

urlpatterns = [path("signup", signup)]
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"])
app = PseudoCron(get_wsgi_application())
"""

BARE = """
from pseudocron import PseudoCron, add_task_to_queue, on

@PseudoCron
def app(environ, start_response):
    add_task_to_queue("send_email", {"to": "ada@example.com"})
    start_response("200 OK", [])
    return [b"welcome"]
"""

HOOK = """
@on("my_execute_task_send_email")
def send_email(args):
    note(f"{args['to']} {__import__('pseudocron').__file__}")
"""


def run(*command, cwd):
    environ = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def install(way, folder):
    source = folder / "source"
    shutil.copytree(ROOT / "pseudocron", source / "pseudocron", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        (wanted,) = source.glob("dist/*.whl")
    else:
        for command in "init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all":
            run("git", *command.split(), cwd=source)
        wanted = f"git+{source.as_uri()}"
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    run(sys.executable, "-m", "pip", "install", *options, "--target", "installed", wanted, cwd=folder)
    return source / "pseudocron", folder / "installed"


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("way", "apps"), [("wheel", [FLASK, DJANGO, BARE]), ("git", [FLASK])], ids=["wheel", "git"]
)
def test_an_installed_copy_runs_a_task(project, tmp_path_factory, way, apps):
    source, installed = install(way, tmp_path_factory.mktemp(way))
    assert files(installed / "pseudocron") == files(source)
    assert (installed / "bin/pseudocron").exists()
    for number, app in enumerate(apps):
        project.write(f"web{number}.py", app + HOOK)
        environ = {"PYTHONPATH": str(installed), "PSEUDOCRON_NAMESPACE": f"site{number}"}
        server = project.gunicorn(app=f"web{number}:app", environ=environ)
        assert server.request("/signup", b"") == (200, "welcome")
        notes = wait_for(lambda number=number: project.notes()[number:])
        assert notes == [f"ada@example.com {installed}/pseudocron/__init__.py"]
    assert (project.folder / "instance/pseudocron/store.db").exists()
