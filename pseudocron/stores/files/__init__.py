"""A store made of plain files, for shared hosting and network disks.

    <folder>/<namespace>/
      tasks/<id>.json   a readable copy of each job that is not done
      journal           the format version, the list of pages, and every write since they were saved
      pages/            all records, in sorted pages that never change
      damaged/          whatever failed its checksum
      lock              held for the length of each call

A write happens when its line is in the journal. Everything else follows from that line.
"""

import os
import sys
from pathlib import Path
from urllib.parse import unquote

from pseudocron.model.errors import SettingsError
from pseudocron.stores.files.disk import safe_name
from pseudocron.stores.files.store import FileStore
from pseudocron.stores.protocol import Store


def build(target: str, namespace: str, base: Path) -> Store:
    if sys.platform == "win32":
        raise SettingsError("The file store does not work on Windows. Use sqlite:///, or leave store unset")
    path = unquote(target.partition("://")[2])
    if not path or "\0" in path:
        raise SettingsError("store needs a folder: file:///absolute/folder or file://relative/folder")
    folder = (base / path / safe_name(namespace)).absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not nearest.is_dir():
        raise SettingsError(f"store cannot use {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SettingsError(f"store cannot use {folder}: this user cannot write to {nearest}")
    return FileStore(folder)
