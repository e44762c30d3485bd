"""Finding the app, and what a mistake looks like."""

import json

import pytest
from flask import Flask

from pseudocron import PseudoCron

HEAD = "from flask import Flask\nfrom pseudocron import PseudoCron\nSTORE = 'sqlite:///found.db'\n"
FLASK = "app = Flask(__name__)\ncron = PseudoCron(app, store=STORE)"
FACTORY = """
cron = PseudoCron()
def create_app(store=STORE):
    app = Flask(__name__)
    app.config["PSEUDOCRON_STORE"] = store
    cron.init_app(app)
    return app
"""
BARE = "def site(environ, start_response): ...\n"


@pytest.mark.parametrize(
    ("spec", "source"),
    [
        ("web", FLASK),
        ("web.py", FLASK),
        ("web:app", FLASK),
        ("web:cron", FLASK),
        ("web", FACTORY),
        ("web:create_app", FACTORY),
        ("web:create_app(store='sqlite:///found.db')", FACTORY.replace("=STORE", "")),
        ("web:application", BARE + "application = PseudoCron(site, store=STORE)"),
        ("web:outer", BARE + "inner = PseudoCron(site, store=STORE)\ndef outer(environ, start): ..."),
        ("web", "app = Flask(__name__)\napp.wsgi_app = PseudoCron(app.wsgi_app, store=STORE)"),
        ("web", "cron = PseudoCron(store=STORE)\nprint('noise')"),
    ],
)
def test_each_kind_of_app_is_found(shell, tmp_path, spec, source):
    (tmp_path / "web.py").write_text(HEAD + source)
    assert shell("--app", spec, "run").stdout == "Nothing is due.\n"
    assert (tmp_path / "instance/found.db").exists()


@pytest.mark.parametrize(
    "way", ["after", "PSEUDOCRON_APP", "FLASK_APP", "wsgi.py", "app.py", "app/__init__.py"]
)
def test_each_way_to_name_the_app(shell, tmp_path, monkeypatch, way):
    path = tmp_path / (way if way.endswith(".py") else "web.py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(HEAD + FLASK)
    if way.isupper():
        monkeypatch.setenv(way, "web:app")
    shell("run", *["--app", "web"] * (way == "after"))
    assert (tmp_path / "instance/found.db").exists()


@pytest.mark.parametrize(
    ("spec", "source", "words"),
    [
        ("nowhere", "", "no module 'nowhere'"),
        ("web:ap", FLASK, "Did you mean 'app'?"),
        ("web:a b", FLASK, "must be a name"),
        ("web", "app = Flask(__name__)", "sets up no PseudoCron"),
        ("web", "a, b = PseudoCron(store=STORE), PseudoCron(store=STORE)", "Name one"),
        ("web", "import not_installed", "web.py, line 4"),
        ("web", "def (", "SyntaxError"),
        ("web", "PseudoCron(thread=2)", "Did you mean 'threads'?"),
        ("web:create_app", FACTORY.replace("=STORE", ""), "missing 1 required"),
    ],
)
def test_a_bad_app_gets_one_line(shell, tmp_path, spec, source, words):
    (tmp_path / "web.py").write_text(HEAD + source)
    assert words in shell.error("--app", spec, "status", code=2)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("status", "no wsgi.py or app.py"),
        ("statsu", "Did you mean 'status'?"),
        ("--nope", "--nope"),
        ("task show", "Missing argument 'ID'"),
        ("status --app a --store b", "not both"),
        ("status --namespace a", "goes with --store"),
        ("status --store ftp://x", "unknown scheme"),
        ("worker --store sqlite:///x.db", "needs the app's code"),
        ("worker --threads 0", "--threads"),
        ("task list --format yaml", "'table'"),
        ("task list --fields id,nmae", "Did you mean 'name'?"),
        ("task add a {", "not JSON"),
        ("prune --older-than soon", "not a span"),
    ],
)
def test_bad_usage_gets_one_line(shell, words, expected):
    assert expected in shell.error(*words.split(), code=2)


def test_every_command_has_help(shell):
    for group in ([], ["task"], ["event"], ["schedule"]):
        listed = shell(*group, "--help").stdout.partition("Commands:\n")[2].partition("\n\n")[0]
        names = [line.split()[0] for line in listed.splitlines()]
        assert len(names) >= 5
        assert all(f"{name} [OPTIONS]" in shell(*group, name, "-h").stdout for name in names)


def test_a_missing_store_is_not_created(shell, address):
    where = "--store", address.url, "--namespace", address.namespace
    for words in ("doctor", "task add a", "dashboard-link", "status"):
        assert "no store" in shell.error(*words.split(), *where, code=3)


def test_reading_through_an_app_creates_nothing(cli, local_cron, tmp_path):
    local_cron.recurring("hourly", name="digest")(lambda: None)
    for words in ("status", "history", "task list", "task show 1", "prune", "task retry --all"):
        cli(*words.split(), code=1 if "show" in words else 3)
    assert "no store" in cli("doctor").stdout
    for group in "schedule", "event":
        assert cli(group, "list", "--field", "name").stdout == "digest\n"
    assert list(tmp_path.iterdir()) == []


def test_a_store_needs_no_app(shell, local_cron, sqlite_address, monkeypatch):
    local_cron.recurring("hourly", name="digest")(lambda: None)
    local_cron.run_due()
    monkeypatch.setattr("pseudocron.site.registry.registry.schedules", {})
    for name, value in sqlite_address.environ.items():
        monkeypatch.setenv(name, value)
    job_id = shell("task", "add", "elsewhere").stdout.strip()
    assert local_cron.get_job(job_id).name == "elsewhere"
    assert shell.json("schedule", "list")[0]["status"] != "orphaned"
    assert "--older-than or --keep" in shell.error("prune", code=2)
    local_cron.get_job(job_id).cancel()
    assert shell("prune", "--keep", 1).stdout == "Pruned 0 jobs; 1 left in history.\n"


@pytest.mark.parametrize("testing", [True, False])
def test_flask_cron_leaves_the_app_usable(tmp_path, testing):
    app = Flask("site", instance_path=str(tmp_path))
    app.testing = testing
    cron, calls = PseudoCron(app), []
    cron.add_action("my_execute_task_greet", calls.append)
    flask = app.test_cli_runner()
    assert flask.invoke(args="cron status").exit_code == (0 if testing else 3)
    cron.add_task_to_queue("greet", [1])
    assert flask.invoke(args="cron run").stdout == "Ran 1 attempt: 1 done.\n"
    assert json.loads(flask.invoke(args="cron status --format json").stdout)["jobs"]["done"] == 1
    assert calls == [[1]]


SCHEDULE = "\n@cron.recurring(60)\ndef digest(): ...\n"


@pytest.mark.parametrize(
    ("spec", "first_line", "name"),
    [
        ("web:app", "", "web.digest"),
        ("web.py", "import helpers", "web.digest"),
        ("web:app", "from . import helpers", "shop.web.digest"),
        ("web:app", "from shop import helpers", "shop.web.digest"),
    ],
)
def test_beside_an_init_file_the_app_is_named_as_its_server_would(
    shell, tmp_path, monkeypatch, spec, first_line, name
):
    folder = tmp_path / "shop"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "helpers.py").touch()
    (folder / "web.py").write_text(f"{first_line}\n{HEAD}{FLASK}{SCHEDULE}")
    monkeypatch.chdir(folder)
    assert shell("--app", spec, "schedule", "list", "--field", "name").stdout == f"{name}\n"


def test_the_flask_command_gives_a_schedule_the_same_name(project, sqlite_address):
    (project.folder / "__init__.py").touch()
    project.write("web.py", f"{HEAD}STORE = {sqlite_address.url!r}\n{FLASK}{SCHEDULE}")
    command = project.start(
        "python", "-m", "flask", "--app", "web", "cron", "schedule", "list", "--field", "name"
    )
    assert (command.wait(), command.output.splitlines()[-1]) == (0, "web.digest")
