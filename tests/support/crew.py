"""Real processes that share a store. They are forked from one that has done the imports, which is cheap."""

import multiprocessing
import os
import signal

from flask import Flask

from pseudocron import PseudoCron
from pseudocron.runner.runner import Worker

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(
    [
        *("pytest", "psycopg", "pymysql", "redis", "sqlalchemy.dialects.mysql", "sqlalchemy.dialects.sqlite"),
        *("sqlalchemy.dialects.postgresql", "pseudocron.stores.sql", "pseudocron.stores.redis"),
        *("pseudocron.stores.files", "pseudocron.cli", "tests.support.crew"),
    ]
)


def note(text, name="notes"):
    """In a member of a crew: append a line that `Crew.notes` reads back."""
    with open(f"{name}.log", "a") as file:
        file.write(f"{text}\n")


def work(cron, grace=0.3):
    """A worker that stops gracefully on SIGTERM or SIGHUP."""
    worker = Worker(cron.runtime.services)
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: worker.stop(grace))
    note(os.getpid(), "ready")
    worker.serve()


def _main(folder, prepare, settings, part, args):
    os.chdir(folder)
    output = os.open("crew.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    prepare()
    part(PseudoCron(Flask("crew", root_path=str(folder), instance_path=str(folder)), **settings), *args)


class Crew:
    """Each process registers handlers with `prepare()`, builds an app, and plays a part."""

    def __init__(self, folder, prepare, **settings):
        self.folder = folder
        self.settings = settings
        self._prepare = prepare
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()

    def start(self, part, *args, prepare=None, **settings):
        """Call `part(cron, *args)` in a new process."""
        details = self.folder, prepare or self._prepare, self.settings | settings, part, args
        process = forks.Process(target=_main, args=details)
        process.start()
        self._processes = [*(one for one in self._processes if one.is_alive()), process]
        return process

    def notes(self, name="notes"):
        path = self.folder / f"{name}.log"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    @property
    def output(self):
        path = self.folder / "crew.out"
        return path.read_text(errors="replace") if path.exists() else ""
