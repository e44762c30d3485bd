import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from flask import Flask
from sqlalchemy import make_url

from pseudocron import PseudoCron
from pseudocron.model.errors import SettingsError
from pseudocron.site import hosts
from tests.support.needs import give_up, program


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """An ordinary host, wherever the tests run."""
    for name in [*(platform.variable for platform in hosts._PLATFORMS), "KUBERNETES_SERVICE_HOST"]:
        monkeypatch.delenv(name, raising=False)


def test_an_ordinary_host():
    assert hosts.threads_freeze({"wsgi.run_once": False, "wsgi.multithread": False}) is None
    assert not hosts.freezes_after_response()
    assert hosts.request_limit() is None


def test_cgi():
    assert hosts.threads_freeze({"wsgi.run_once": True}) == "CGI"


@pytest.mark.parametrize(
    ("variable", "reason", "after_response", "limit"),
    [
        ("PYTHONANYWHERE_DOMAIN", "PythonAnywhere", False, 300),
        ("AWS_LAMBDA_FUNCTION_NAME", "Lambda", True, 900),
        ("K_SERVICE", "Cloud Run", True, 3600),
        ("VERCEL", "Vercel", True, 1800),
        ("DYNO", None, False, None),
    ],
)
def test_platforms(monkeypatch, variable, reason, after_response, limit):
    monkeypatch.setenv(variable, "1")
    assert hosts.threads_freeze({}) == reason
    assert hosts.freezes_after_response() is after_response
    assert hosts.request_limit() == limit


def test_vercels_variables_on_a_developers_machine_change_nothing(monkeypatch):
    monkeypatch.setenv("VERCEL", "1")
    monkeypatch.setenv("VERCEL_ENV", "development")
    assert hosts.threads_freeze({}) is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--enable-threads"], [None, None]),
        (["--enable-threads", "--harakiri", "7"], [None, 7]),
        (["--enable-threads", "-t", "7", "-t", "9"], [None, 9]),
    ],
)
def test_uwsgi(tmp_path, options, expected):
    uwsgi = program("uwsgi")
    script, answer = tmp_path / "probe.py", tmp_path / "answer.json"
    script.write_text(
        "import json, pathlib\nfrom pseudocron.site import hosts\n"
        "found = [hosts.threads_freeze({}), hosts.request_limit()]\n"
        f"pathlib.Path({str(answer)!r}).write_text(json.dumps(found))"
    )
    command = [uwsgi, "--home", sys.prefix, "--pythonpath", Path(__file__).parents[2], "--pyrun", script]
    subprocess.run([*command, *options], timeout=60, check=False)
    assert json.loads(answer.read_text()) == expected


def test_uwsgi_without_threads(monkeypatch):
    # Since 2.0.27 uWSGI always has threads, so this sets the flag as an older one does.
    monkeypatch.setitem(sys.modules, "uwsgi", SimpleNamespace(has_threads=0))
    assert hosts.threads_freeze({}) == "uWSGI without threads"


def test_the_default_store_is_sqlite_at_an_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = make_url(hosts.default_store(Path("my site 100%25 é"), installed=False))
    assert (url.drivername, url.database) == ("sqlite", f"{tmp_path}/my site 100%25 é/pseudocron/store.db")


def test_pythonanywhere_gets_the_file_store(monkeypatch):
    monkeypatch.setenv("PYTHONANYWHERE_DOMAIN", "example.com")
    assert hosts.default_store(Path("/srv/instance"), False) == "file:///srv/instance/pseudocron/files"


@pytest.mark.parametrize(
    ("variable", "name"),
    [
        ("DYNO", "Heroku"),
        ("K_SERVICE", "Cloud Run"),
        ("AWS_LAMBDA_FUNCTION_NAME", "Lambda"),
        ("VERCEL", "Vercel"),
    ],
)
def test_no_default_where_files_vanish(tmp_path, monkeypatch, variable, name):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(SettingsError, match=f"{name}.*PSEUDOCRON_STORE"):
        hosts.default_store(tmp_path, installed=False)


def test_no_default_for_an_installed_app(tmp_path):
    with pytest.raises(SettingsError, match=r"Python environment.*PSEUDOCRON_STORE"):
        hosts.default_store(tmp_path, installed=True)


@pytest.mark.parametrize(
    ("folder", "vanishes"),
    [
        ("/app/instance", True),
        ("/my data/x", False),
        ("/my data", False),
        ("/my data2", True),
        ("/my data/tmp/x", True),
    ],
)
def test_containers(tmp_path, monkeypatch, folder, vanishes):
    mark, mounts = tmp_path / ".dockerenv", tmp_path / "mounts"
    mounts.write_text(
        "overlay / overlay rw 0 0\n/dev/sda1 /my\\040data ext4 rw 0 0\ntmpfs /my\\040data/tmp tmpfs rw 0 0\n"
    )
    monkeypatch.setattr(hosts, "_CONTAINER_MARKS", [mark])
    monkeypatch.setattr(hosts, "_MOUNTS", mounts)
    assert not hosts.container_without_volume(Path(folder))
    mark.touch()
    assert hosts.container_without_volume(Path(folder)) is vanishes


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Makes the instance folder look like a mount of some type, or like a part of the root."""

    def mount(kind):
        line = f"disk {tmp_path}/instance {kind} rw 0 0" if kind else ""
        (tmp_path / "mounts").write_text(f"overlay / overlay rw 0 0\n{line}")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hosts, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(hosts, "_CONTAINER_MARKS", [])
    return mount


@pytest.mark.parametrize(
    ("variable", "value", "name"),
    [
        ("FLY_APP_NAME", "shop", "Fly"),
        ("RENDER", "true", "Render"),
        ("RAILWAY_PROJECT_ID", "1f", "Railway"),
        ("GAE_ENV", "standard", "App Engine"),
        ("AWS_EXECUTION_ENV", "AWS_ECS_FARGATE", "Fargate"),
        ("CLOUD_RUN_JOB", "shop", "Cloud Run jobs"),
        ("WEBSITE_SITE_NAME", "shop", "Azure"),
    ],
)
def test_a_platform_takes_jobs_only_on_a_volume(mount, monkeypatch, variable, value, name):
    monkeypatch.setenv(variable, value)
    mount(None)
    with pytest.raises(SettingsError, match=f"{name}.*volume.*PSEUDOCRON_STORE"):
        PseudoCron().update_option("name", "shop")
    assert not Path("instance").exists()
    mount("ext4")
    assert PseudoCron().update_option("name", "shop")


@pytest.mark.parametrize(
    ("variable", "value"), [("GAE_ENV", "localdev"), ("AWS_EXECUTION_ENV", "CloudShell")]
)
def test_other_values_of_a_platforms_variable_change_nothing(mount, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    mount(None)
    assert PseudoCron().update_option("name", "shop")


@pytest.mark.parametrize(
    ("first", "then", "scheme"),
    [("nfs4", "nfs4", "file"), ("cifs", "ext4", "file"), ("ext4", "nfs", "sqlite")],
)
def test_a_network_disk_gets_the_file_store_and_no_store_is_left_behind(mount, tmp_path, first, then, scheme):
    mount(first)
    PseudoCron().update_option("name", "shop")
    mount(then)
    cron = PseudoCron(Flask("shop", instance_path=str(tmp_path / "instance")))
    assert cron.runtime.location.startswith(scheme)
    assert cron.get_option("name") == "shop"


def test_azure_keeps_home_on_a_network_disk(mount, monkeypatch):
    mount(None)
    monkeypatch.setenv("WEBSITE_SITE_NAME", "shop")
    instance = Path("/home/site/wwwroot/instance")
    assert hosts.default_store(instance, installed=False).startswith("file://")
    assert not hosts.container_without_volume(instance)
    monkeypatch.setenv("WEBSITES_ENABLE_APP_SERVICE_STORAGE", "false")
    assert hosts.container_without_volume(instance)


@pytest.fixture
def deploy(tmp_path):
    """Two releases, of which `current` is the second. Returns a function that starts a site."""
    for name in ("releases/1", "releases/2", "shared", "www"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "current").symlink_to("releases/2")

    def start(instance, testing=False, **settings):
        app = Flask("shop", instance_path=str(tmp_path / instance))
        app.testing = testing
        return PseudoCron(app, **settings).update_option("name", "shop")

    return start


@pytest.mark.parametrize("instance", ["current/instance", "releases/2/src/instance", "releases/1/instance"])
def test_a_release_folder_needs_a_store(deploy, tmp_path, instance):
    with pytest.raises(SettingsError, match=r"release folder .*releases/\d:.*link.*PSEUDOCRON_STORE"):
        deploy(instance)
    assert not (tmp_path / instance).exists()
    assert deploy(instance, testing=True)
    assert deploy(instance, store="sqlite:///jobs.db")


@pytest.mark.parametrize("link", ["instance", "instance/pseudocron"])
def test_a_release_may_link_its_instance_folder_to_a_shared_one(deploy, tmp_path, link):
    (tmp_path / "current" / link).parent.mkdir(exist_ok=True)
    (tmp_path / "current" / link).symlink_to(tmp_path / "shared")
    assert deploy("current/instance")
    assert list((tmp_path / "shared").rglob("store.db"))


def test_a_folder_named_releases_counts_only_behind_a_link(deploy, tmp_path):
    (tmp_path / "current").unlink()
    (tmp_path / "other").symlink_to("shared")
    assert deploy("releases/2/instance")
    (tmp_path / "www/site").symlink_to(tmp_path / "releases/2")
    with pytest.raises(SettingsError, match="release folder"):
        deploy("www/site/instance")


SITE = """
import os
from flask import Flask
from pseudocron import PseudoCron, SettingsError

try:
    PseudoCron(Flask(__name__))
    note("started")
except SettingsError as error:
    note(f"refused: {error}")
os._exit(3)  # gunicorn takes this for a worker that cannot boot, and stops too
"""
PYTHON = sys.executable
GUNICORN = f"{PYTHON} -m gunicorn --bind unix:socket app:app"


@pytest.mark.parametrize(
    ("command", "outcome"),
    [(GUNICORN, "refused"), (f"{PYTHON} -m flask routes", "started")],
    ids=["server", "build"],
)
def test_a_release_folder_refuses_a_server_but_lets_a_build_load_the_app(project, command, outcome):
    (project.folder / "releases/1").mkdir(parents=True)
    project.write("releases/1/app.py", SITE)
    (project.folder / "current").symlink_to("releases/1")
    project.start("sh", "-c", f"cd current && exec {command}").wait(60)
    assert project.notes()[0].startswith(outcome)


def test_doctor_tells_of_a_release_folder(project):
    (project.folder / "releases/1").mkdir(parents=True)
    project.write(
        "releases/1/app.py", "import flask, pseudocron; pseudocron.PseudoCron(app := flask.Flask('app'))"
    )
    (project.folder / "current").symlink_to("releases/1")
    process = project.start("sh", "-c", f"cd current && exec {PYTHON} -m pseudocron --app app:app doctor")
    assert process.wait(60) == 1
    assert "in the release folder" in process.output


@pytest.fixture
def container(project):
    """Runs a shell command as process 1 of a namespace of its own, and returns what the site noted."""
    unshare = [program("unshare"), "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], check=False).returncode:
        give_up("this user cannot make namespaces")
    project.write("app.py", SITE)
    project.write("typed", f"{GUNICORN}\n")
    (project.folder / "instance").mkdir()

    def run(command, **environ):
        script = f"mount -t tmpfs none instance && exec {command}"
        process = project.start(
            *unshare, "sh", "-c", script, environ={"KUBERNETES_SERVICE_HOST": "set", **environ}
        )
        process.wait(60)
        return project.notes()[0], process.output

    return run


@pytest.mark.parametrize(
    "command",
    [GUNICORN, f"sh -c '{GUNICORN}; true'", f"{PYTHON} -u app.py", f"{PYTHON} -m flask run --port 0"],
    ids=["gunicorn", "behind a shell", "a script", "flask run"],
)
def test_a_container_that_exists_for_the_site_refuses_to_start(container, command):
    assert container(command)[0].startswith("refused: The setting 'store' is required in this container")


@pytest.mark.parametrize(
    "command", ["sh < typed", f"timeout 60 {GUNICORN}"], ids=["typed into a shell", "under another program"]
)
def test_a_container_that_someone_works_in_only_warns(container, command):
    outcome, output = container(command)
    assert outcome == "started"
    assert "not on a volume" in output


@pytest.mark.parametrize(
    ("command", "outcome"), [(GUNICORN, "refused"), (f"{PYTHON} -m flask routes", "started")]
)
def test_a_platform_refuses_a_server_however_it_starts_but_lets_a_build_load_the_app(
    container, command, outcome
):
    assert container(f"timeout 60 {command}", RENDER="true")[0].startswith(outcome)
