"""A user's project in a temporary folder, run by real processes."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

from tests.support.processes import kill_all
from tests.support.waiting import wait_for

# Every written module may call note("text"), and the test reads the lines back with Project.notes().
NOTE = """
def note(text, name="notes"):
    with open(f"{__import__('os').environ['PROJECT']}/{name}.log", "a") as file:
        file.write(f"{text}\\n")
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None


_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)


class Process(subprocess.Popen):
    logs: list[Path]
    url = ""

    @property
    def output(self):
        """What it printed, and then its access log."""
        return "".join(log.read_text(errors="replace") for log in self.logs)

    def request(self, path="/", data=None, headers=None):
        """The status and text of one request."""
        try:
            reply = _opener.open(urllib.request.Request(self.url + path, data, headers or {}), timeout=30)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read().decode()


class Project:
    def __init__(self, folder):
        self.folder = folder
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PSEUDOCRON_")}
        self.environ = {**inherited, "PROJECT": str(folder), "PYTHONUNBUFFERED": "1", "HOME": str(folder)}
        # A project's own pytest would spend half its time on these plugins of our development tools.
        self.environ["PYTEST_ADDOPTS"] = "-p no:anyio -p no:faker -p no:hypothesispytest -p no:xdist"
        self._processes = []

    def write(self, name, source):
        text = textwrap.dedent(source)
        (self.folder / name).write_text(NOTE + text if name.endswith(".py") else text)

    def notes(self, name="notes"):
        path = self.folder / f"{name}.log"
        return path.read_text().splitlines() if path.exists() else []

    def start(self, *command, environ=None, **options):
        """Start a program in its own process group. `python` is this interpreter."""
        log = self.folder / f"process-{len(self._processes)}.out"
        with log.open("w") as output:
            process = Process(
                [sys.executable if word == "python" else str(word) for word in command],
                cwd=self.folder,
                env={**self.environ, **(environ or {})},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
        process.logs = [log]
        self._processes.append(process)
        return process

    def python(self, code, environ=None):
        """Run code to its end, and return what it printed."""
        process = self.start("python", "-c", textwrap.dedent(code), environ=environ)
        assert process.wait(90) == 0, process.output
        return process.output

    def gunicorn(self, *options, app="web:app", environ=None):
        """Serve on a socket that is bound first, so that no other test can take the port. Makes no visit."""
        # An unbuffered `print` writes each argument by itself. In a shared file, a request's line could
        # land between two of them.
        access_log = self.folder / f"process-{len(self._processes)}.access"
        access_log.touch()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd = listener.fileno()
            command = [
                "python",
                "-m",
                "gunicorn",
                "--bind",
                f"fd://{fd}",
                "--access-logfile",
                access_log,
                *options,
                app,
            ]
            server = self.start(*command, environ=environ, pass_fds=[fd])
            server.logs.append(access_log)
            server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        wait_for(lambda: "Booting worker" in server.output or server.poll() is not None)
        assert server.poll() is None, server.output
        return server

    def close(self):
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(f"--- {' '.join(process.args)[:200]}\n{process.output[-5000:]}")
        kill_all(self)
