"""What the programs that write the stores have in common. They run against old releases."""

import json
import logging
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests.data import reading, saving
from tests.support.stores import KINDS, throwaway


def in_another_process(function):
    """Returns the exit code."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode


def _hide_this_machine():
    format_frame = traceback.StackSummary.format_frame_summary
    os.environ["LOGNAME"] = "ada"
    socket.gethostname = lambda: "web1"
    traceback.StackSummary.format_frame_summary = lambda *args, **kwargs: re.sub(
        r'File "[^"]*/', 'File "', format_frame(*args, **kwargs)
    )


def _write_one(folder, write, kind):
    _hide_this_machine()
    logging.basicConfig(handlers=[logging.NullHandler()])
    with tempfile.TemporaryDirectory() as scratch, throwaway(kind, scratch) as address:
        address = address._replace(namespace=folder.name) if kind in saving.LOCAL else address
        token, found = write(address)
        saving.save(address, folder)
    path = folder / "reading.json"
    own = {"token": token, "totals": reading.take_durations(found["totals"])}
    saved = json.loads(path.read_text()) if path.exists() else {"stores": {}, **found}
    stores = saved.pop("stores") | {kind: own}
    assert saved == found, f"{kind} reads differently from the stores before it"
    path.write_text(reading.as_text({"stores": stores, **found}))


def main(program, write):
    """`write(address)` fills a store, and returns a monitoring token and what it then read."""
    folder = Path(program).parent
    if sys.argv[1:]:
        _write_one(folder, write, sys.argv[1])
        return
    (folder / "reading.json").unlink(missing_ok=True)
    for kind in KINDS:
        subprocess.run([sys.executable, program, kind], check=True)
