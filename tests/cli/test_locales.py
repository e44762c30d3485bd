"""The command line reads and writes any text, whatever the locale."""

import json
import subprocess
import sys

import pytest

APP = """
    from pseudocron import PseudoCron, task

    cron = PseudoCron()
    task(lambda **args: None, name="caf\\xe9")
"""
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
WINDOWS_PIPE = {"PYTHONIOENCODING": "cp1252"}
ARGS = {"to": "Zoë 李"}


@pytest.fixture
def run(sqlite_address, project):
    project.write("app.py", APP)

    def run(locale, *words, input=b"", code=0):
        environ = project.environ | sqlite_address.environ | locale
        command = [sys.executable, "-m", "pseudocron", *words]
        done = subprocess.run(command, input=input, env=environ, cwd=project.folder, capture_output=True)
        assert done.returncode == code, done.stderr
        return (done.stderr if code else done.stdout).decode()

    return run


@pytest.mark.parametrize("locale", [ASCII, WINDOWS_PIPE], ids=["ascii", "cp1252"])
def test_text_arrives_and_is_printed_unchanged(run, locale):
    text = json.dumps(ARGS, ensure_ascii=False)
    run(locale, "task", "add", "café", text)
    run(locale, "task", "add", "café", "-", input=text.encode("utf-8-sig"))
    jobs = json.loads(
        run(locale, "task", "list", "--name", "café", "--fields", "name,args", "--format", "json")
    )
    assert jobs == [{"name": "café", "args": ARGS}] * 2
    for form in "table", "csv":
        assert run(locale, "task", "list", "--fields", "args", "--format", form).count("Zoë 李") == 2


def test_a_path_with_an_accent_is_opened_as_it_was_typed(run, project):
    run(ASCII, "task", "add", "café")
    run(ASCII, "backup", "été.db")
    assert (project.folder / "été.db").exists()


def test_a_store_whose_path_the_locale_cannot_spell_is_refused(run, project):
    assert "PYTHONUTF8=1" in run(ASCII, "status", "--store", "sqlite:///été.db", code=2)
    project.write("pseudocron.toml", 'store = "sqlite:///\\u00e9t\\u00e9.db"')
    assert "PYTHONUTF8=1" in run(ASCII, "status", code=2)


def test_an_argument_that_is_not_text_is_refused(run):
    assert "neither UTF-8 nor" in run(ASCII, "task", "add", b"caf\xe9", code=2)
