"""One readable file for each job that is not done: a second copy, as the job was when it was queued.

The journal makes a write durable, so these files need no sync of their own.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Raw, json

from pseudocron.model.lanes import DONE
from pseudocron.model.record import Record
from pseudocron.stores.files import disk
from pseudocron.stores.files.index import Entry

_JOB = "job:"


class _Task(msgspec.Struct):
    key: str
    queued_in: str
    at: int
    job: Raw = Raw()
    args: Raw = Raw()
    job_text: str = ""
    args_text: str = ""


def has_file(entry: Entry | None) -> bool:
    return entry is not None and entry.key.startswith(_JOB) and not entry.lane.startswith(DONE)


def _field(name: bytes, text: str) -> bytes:
    """A field that holds `text` as plain JSON or, if that would not read back byte for byte, as a string."""
    data = text.encode()
    with suppress(msgspec.DecodeError, RecursionError):
        if len(json.decode(data, type=Raw)) == len(data):
            return b'"%s": %s' % (name, data)
    return b'"%s_text": %s' % (name, json.encode(text))


class Tasks:
    def __init__(self, folder: Path, damaged: Path) -> None:
        self.folder, self._damaged = folder, damaged

    def _path(self, key: str) -> str:
        return f"{self.folder}/{disk.safe_name(key[len(_JOB) :])}.json"

    def write(self, record: Record) -> None:
        data = b'{\n "key": %s,\n "queued_in": %s,\n "at": %d,\n %s,\n %s\n}\n' % (
            json.encode(record.key),
            json.encode(record.lane),
            record.at,
            _field(b"job", record.body),
            _field(b"args", record.payload),
        )
        disk.write_file(self._path(record.key), disk.seal(data), sync=False)

    def remove(self, key: str) -> None:
        """Delete the job's file, or set it aside if it is damaged.

        A claim does not check the file, since reading one for each job would slow a backlog down.
        """
        if key.startswith(_JOB) and self.check(key):
            disk.remove(self._path(key))

    def read_ahead(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key.startswith(_JOB):
                disk.read_ahead(self._path(key))

    def check(self, key: str) -> bool:
        """Whether the job's file is there and sound. A damaged one is set aside."""
        return self._read(self._path(key)) is not None

    def records(self) -> Iterator[Record]:
        for path in list(self.folder.glob("*.json")):
            if data := self._read(str(path)):
                task = json.decode(data, type=_Task)
                body, payload = bytes(task.job).decode(), bytes(task.args).decode()
                yield Record(
                    task.key, task.queued_in, task.at, body or task.job_text, payload or task.args_text
                )

    def _read(self, path: str) -> bytes | None:
        data = disk.read_file(path)
        if disk.is_intact(data):
            return data
        if Path(path).exists():
            disk.set_aside(self._damaged, f"task-{Path(path).name}", data)
            disk.remove(path)
        return None
