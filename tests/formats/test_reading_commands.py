"""A command that only reads leaves a store of format 1 as it is, so that the old site keeps running."""

import shutil
import sys

import pytest
from click.testing import CliRunner

from pseudocron import PseudoCron
from pseudocron.cli import main
from tests.data import reading, saving
from tests.formats.site import FORMAT_1, Site, on_sqlite
from tests.formats.test_format_1 import DUE
from tests.support.stores import KINDS, Address, throwaway

REFUSED = [
    *("status", "doctor", "history", "task list", f"task show {24 * '0'}", "event list", "schedule list"),
    *("task retry --all", "prune --keep 0", "resume --all", "revoke --yes"),
    *("pause plain", "task add other", "monitor-token", "dashboard-link"),
]
local = pytest.mark.parametrize("address", saving.LOCAL, indirect=True)


@pytest.fixture
def folder():
    return FORMAT_1


@pytest.fixture
def untouched(restored):
    before = saving.contents(restored)
    yield restored
    assert saving.contents(restored) == before


def call(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def bare(address):
    return "--store", address.url, "--namespace", address.namespace


def copy(source, target):
    namespaces = "--from-namespace", source.namespace, "--to-namespace", target.namespace
    return call("copy-store", source.url, target.url, *namespaces)


@pytest.mark.parametrize(
    ("address", "with_app"), [("sqlite", True), *((kind, False) for kind in KINDS)], indirect=["address"]
)
def test_commands_refuse_it(untouched, site, with_app):
    target = ("--app", "shop:app") if with_app else bare(untouched)
    for words in REFUSED:
        result = call(*target, *words.split())
        assert result.exit_code and "format version 1. This command does not upgrade" in result.output, words


@on_sqlite
@pytest.mark.parametrize("words", ["status", "backup copy", "schedule preview hourly"])
def test_so_does_an_app_that_reads_its_events_as_it_loads(untouched, project, words):
    project.write("web.py", "from pseudocron import PseudoCron\nPseudoCron().next_scheduled('remind')")
    command = project.start(
        sys.executable, "-m", "pseudocron", "-A", "web", *words.split(), environ=untouched.environ
    )
    assert command.wait(60) == 3
    assert "format version 1" in command.output


@on_sqlite
def test_a_command_that_runs_the_apps_jobs_upgrades_it(site):
    assert call("--app", "shop:app", "task", "list").exit_code == 3
    reading.command("run")
    assert sorted(site.shop.calls) == sorted(DUE)
    assert "due typed" in reading.command("task", "list", "--fields", "args", "--limit", "100")


@local
def test_a_backup_is_of_format_1_too(untouched, tmp_path):
    target = tmp_path / "backup"
    assert call(*bare(untouched), "backup", target).exit_code == 0
    backup = untouched._replace(url=f"{'sqlite:///' if untouched.kind == 'sqlite' else 'file://'}{target}")
    assert "format version 1" in call(*bare(backup), "status").output
    assert len(PseudoCron(**backup.settings).find_jobs(limit=1000)) > 60


@pytest.mark.parametrize("address", ["files"], indirect=True)
def test_a_damaged_file_store_is_left_for_its_own_release_to_repair(restored, tmp_path):
    shutil.rmtree(tmp_path / "store/format1/pages")
    before = saving.contents(restored)
    with throwaway("sqlite", tmp_path / "new") as target:
        assert "is damaged" in copy(restored, target).output
    assert saving.contents(restored) == before


def test_a_copy_has_all_of_its_work(untouched, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "shop", None)
    with throwaway("sqlite", tmp_path / "new") as target:
        assert "15 events" in copy(untouched, target).output
        assert "Copied nothing new" in copy(untouched, target).output
        moved = Site(FORMAT_1, target)
        work = moved.run_at(60)
    # The copy goes by the real time, so delayed jobs have become due, and one has expired.
    assert set(work) >= set(DUE) - {"expires later"}
    assert len(work) == len(set(work)) and "held order/charge" not in work


@on_sqlite
def test_a_copy_onto_itself_is_refused(untouched):
    assert copy(untouched, untouched).exit_code


def test_djangos_check_finds_the_work_left_in_it_until_that_is_copied(project):
    old = saving.restore(FORMAT_1, Address("sqlite", f"sqlite:///{project.folder}/instance/jobs.db", ""))
    before = saving.contents(old)
    project.write(
        "settings.py",
        """
        BASE_DIR = "elsewhere"
        INSTALLED_APPS = ["pseudocron.django"]
        PSEUDOCRON = {"store": "sqlite:///jobs.db", "namespace": "format1"}
        """,
    )

    def manage(*words):
        command = project.start(sys.executable, "-m", "django", *words, "--settings", "settings")
        return command.wait(60), command.output

    code, output = manage("check")
    assert code == 1 and "pseudocron.E002" in output
    assert manage(*output.partition("python manage.py ")[2].splitlines()[0].split())[0] == 0
    assert manage("check")[0] == 0
    assert saving.contents(old) == before
