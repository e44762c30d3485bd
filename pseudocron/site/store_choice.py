"""Which store an app uses, and whether the host would keep the one that it gets by default."""

import logging
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from pseudocron import context
from pseudocron.log import Log
from pseudocron.model.errors import SettingsError
from pseudocron.site import hosts
from pseudocron.site.settings import Settings
from pseudocron.stores import open_store
from pseudocron.stores.protocol import Store

_SERVERS = {
    *("gunicorn", "uwsgi", "waitress", "waitress-serve", "granian", "cheroot"),
    *("uvicorn", "hypercorn", "daphne", "apache2", "httpd", "mod_wsgi-express"),
}
_SERVING_COMMANDS = {"flask": {"run", "worker"}, "pseudocron": {"worker"}, "manage.py": {"runserver"}}
_OTHER_TOOLS = {"pytest", "py.test", "unittest", "tox", "nox", "alembic", "celery", "ipython", "-c", ""}
_SHELLS = {"sh", "bash", "dash", "ash", "zsh"}
_LAUNCHERS = {
    *("tini", "tini-static", "docker-init", "podman-init", "dumb-init", "catatonit"),
    *("supervisord", "s6-svscan", "s6-supervise", "runsvdir", "runsv", "uv", "poetry", "pipenv", "pdm"),
}

# Most commands must not upgrade an older store. They clear this before they load the app, since an app
# may use its store as it loads.
may_upgrade = ContextVar("pseudocron.may_upgrade", default=True)


class StoreChoice(NamedTuple):
    """Builds a site's store from its settings, and refuses a default one that a deploy would discard."""

    settings: Settings
    instance: Path
    testing: bool
    has_flask_app: bool
    log: Log

    def location(self) -> str:
        """Raises if the address cannot work. Leaves nothing on disk."""
        return self._build(tempfile.gettempdir()).location

    def build(self, owner: object) -> tuple[Store, Callable[[], object]]:
        """The store, and a function that removes it if it is a test's. So does the end of `owner`."""
        if self.settings.store or not self.testing:
            return self._build(""), lambda: None
        folder, pid = tempfile.mkdtemp(prefix="pseudocron-"), os.getpid()

        def remove() -> None:
            if os.getpid() == pid:
                shutil.rmtree(folder, ignore_errors=True)

        return self._build(folder), weakref.finalize(owner, remove)

    def _build(self, scratch: str) -> Store:
        target, instance = self.settings.store, self.instance
        if not target and self.testing:
            target = f"sqlite:///{scratch}/store.db"
        installed = self.has_flask_app and instance.resolve().is_relative_to(
            Path(sys.prefix).resolve() / "var"
        )
        store = open_store(
            target or hosts.default_store(instance, installed), self.settings.namespace, instance
        )
        if not may_upgrade.get():
            store.if_older = "refuse"
        return store

    @property
    def is_ephemeral(self) -> bool:
        if self.settings.store or self.testing:
            return False
        return hosts.container_without_volume(self.instance / "pseudocron")

    @property
    def release_folder(self) -> Path | None:
        """The one that holds the default store, if the next deploy would leave that behind."""
        if self.settings.store or self.testing:
            return None
        return hosts.release_folder(self.instance / "pseudocron")

    @property
    def release_advice(self) -> str:
        return (
            f"Make {self.instance} a link to a folder that all releases share, and move any store that "
            "the last release has there. Or set PSEUDOCRON_STORE to a lasting place, such as "
            "sqlite:////var/lib/mysite/jobs.db."
        )

    def refuse_if_ephemeral(self, *, at_start: bool) -> None:
        """Raise if a deployed site would lose its jobs. A container that someone works in is let through.

        At start only a server is refused, since builds and migrations load the app without its volume.
        """
        release = self.release_folder
        if not (release or self.is_ephemeral):
            return
        platform, serves = hosts.platform_name(), _may_serve(has_app=at_start)
        if at_start and not serves:
            return
        if release:
            raise SettingsError(
                f"The setting 'store' is required in the release folder {release}: the next deploy would "
                f"leave queued jobs behind there. {self.release_advice}"
            )
        if platform or (serves and _is_containers_main()):
            place = f"on {platform}" if platform else "in this container"
            raise SettingsError(
                f"The setting 'store' is required {place}: "
                f"{self.instance.resolve()} is not on a volume, so a deploy would lose queued jobs. "
                "Mount a volume there, or set PSEUDOCRON_STORE to a postgresql://, mysql:// or redis:// URL. "
                "If the jobs may be lost, set it to sqlite:///pseudocron/store.db."
            )

    def announce(self, location: str) -> None:
        if not context.in_job_process:  # the site has said it already
            self.log(logging.INFO, "pseudocron keeps its jobs in %s", location)
        click = sys.modules.get("click")
        if not (click and click.get_current_context(silent=True)):  # a command may only read
            self.warn_if_ephemeral()

    def warn_if_ephemeral(self) -> None:
        if self.is_ephemeral and not context.in_job_process:
            self.log.seldom(
                "volume",
                logging.WARNING,
                "pseudocron's store is inside a container and not on a volume, so waiting jobs vanish "
                "with the container. Mount a volume at %s, or set PSEUDOCRON_STORE.",
                self.instance.resolve(),
            )


class _Process(NamedTuple):
    pid: int
    parent: int
    session: int
    program: str  # for Python, its script or module
    arguments: list[str]

    @property
    def is_server(self) -> bool:
        commands = _SERVING_COMMANDS.get(self.program, set())
        return self.program in _SERVERS or not commands.isdisjoint(self.arguments)

    @property
    def only_launches(self) -> bool:
        if self.program in _SHELLS:  # with nothing but options, someone is typing into it
            return not all(word.startswith("-") for word in self.arguments)
        return self.program in _LAUNCHERS


def _may_serve(*, has_app: bool) -> bool:
    """True for a known server, and for a script that builds an app, as `python app.py` does."""
    lineage = _lineage()
    if any(process.is_server for process in lineage):
        return True
    return has_app and bool(lineage) and lineage[0].program not in {*_OTHER_TOOLS, *_SERVING_COMMANDS}


def _is_containers_main() -> bool:
    """Whether the container exists to run this program, as opposed to someone working in it.

    That is so if process 1 is this program, or leads to it through nothing but launchers and servers.
    """
    lineage = _lineage()
    if not lineage or lineage[-1].pid != 1:  # as under `docker exec`
        return False
    own, first = lineage[0], lineage[-1]
    if own.session != first.session and own.session not in [process.pid for process in lineage]:
        return False  # process 1 adopted it, when the terminal that started it was closed
    return all(
        process.only_launches
        or process.is_server
        or (process.program, process.arguments) == (own.program, own.arguments)  # a reloader's parent
        for process in lineage
    )


def _lineage() -> list[_Process]:
    """This process, its parent and so on, as far as they can be read."""
    found, pid = [], os.getpid()
    while pid:
        try:
            found.append(_read_process(pid))
        except OSError:
            break
        pid = found[-1].parent
    return found


def _read_process(pid: int) -> _Process:
    _state, parent, _group, session, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).rstrip("\0").split("\0")
    if re.fullmatch(r"(python|pypy)[\d.]*", os.path.basename(words[0])):
        words = list(dropwhile(lambda word: word.startswith("-") and word != "-c", words[1:])) or [""]
    program = os.path.basename(words[0].partition(": ")[0])  # a title such as "gunicorn: worker [app]"
    return _Process(pid, int(parent), int(session), program, words[1:])
