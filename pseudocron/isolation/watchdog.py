"""Starts a job process, and kills it with its subprocesses when its time is up.

This runs as a script, and forks before it imports anything. The parent stays small, and acts even if the job
holds the GIL or the web worker has gone. The child loads the app.
"""

import ctypes
import io
import json
import mmap
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

LOAD_SECONDS = 60.0  # for loading and starting the app
KILL_AFTER = 5.0  # seconds for a job's `finally` blocks, for the app's shutdown, and for the exit
STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
_NICE = 10
_TICK = 0.05
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # uWSGI blocks signals in its threads
    os.setpgid(0, 0)  # out of the server's group, whose signals are not meant for jobs
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.setblocking(True)
    channel.set_inheritable(False)
    with channel.makefile("rb") as stream:
        orders = json.loads(stream.readline())
    # Two times, by time.monotonic, that the child keeps moving: its heartbeat, and its job's time limit.
    deadlines = memoryview(mmap.mmap(-1, 16)).cast("d")
    deadlines[0], deadlines[1] = time.monotonic() + LOAD_SECONDS, float("inf")
    if sys.platform == "linux":  # so that subprocesses which leave the group still become our children
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if child := os.fork():
        facts = _watch(child, deadlines)
        with suppress(OSError):  # whoever started us has gone
            channel.sendall(json.dumps(facts).encode() + b"\n")
        return  # always with 0: a server that is process 1 may take another status for its own worker's
    os.setpgid(0, 0)
    os.nice(_NICE)
    if isinstance(sys.stdout, io.TextIOWrapper):  # or what a job printed would wait, and be lost at a kill
        sys.stdout.reconfigure(line_buffering=True)
    with suppress(OSError):  # when memory runs out, Linux should end this process and not the site's
        Path("/proc/self/oom_score_adj").write_text("500")
    sys.path[:] = orders["path"]
    import_module("pseudocron.cli.job_process").main(orders, channel, deadlines)


def _watch(child: int, deadlines: "memoryview[float]") -> dict[str, object]:
    """Wait for the child, and say how it ended, and whether somebody had told it to stop."""
    stopped = False

    def forward(number: int, _frame: object) -> None:
        nonlocal stopped
        stopped = True
        with suppress(ProcessLookupError):  # the same signal has just ended it
            os.kill(child, number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    overdue = threading.Event()
    threading.Thread(target=_kill_when_overdue, args=(child, deadlines, overdue), daemon=True).start()
    pid = status = 0
    while pid != child:  # the others are subprocesses whose parents have gone
        pid, status = os.wait()
    deadlines[0] = deadlines[1] = float("inf")
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if code := os.waitstatus_to_exitcode(status):
        _kill_all(child)
    ending = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    if code and overdue.is_set():
        ending = "was killed, since it did not stop or answer in time"
    return {"ending": ending, "stopped": stopped or -code in STOP_SIGNALS}


def _kill_when_overdue(child: int, deadlines: "memoryview[float]", overdue: threading.Event) -> None:
    while time.monotonic() <= min(deadlines):
        time.sleep(_TICK)
    overdue.set()
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)


def _kill_all(group: int) -> None:
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    with suppress(ChildProcessError):  # none is left
        while True:
            with suppress(OSError):  # only Linux lists them
                for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
                    os.kill(int(pid), signal.SIGKILL)
            os.wait()


if __name__ == "__main__":
    main()
