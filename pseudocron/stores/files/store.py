"""The `Store` protocol on a folder."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Event
from typing import TypeVar

from pseudocron.model.errors import StoreError
from pseudocron.model.record import Record
from pseudocron.stores.files import disk
from pseudocron.stores.files.folder import Folder, missing
from pseudocron.stores.files.index import Change, Entry
from pseudocron.stores.files.lock import Lock
from pseudocron.stores.local import FileNotifications
from pseudocron.stores.protocol import Position, Risk, Store
from pseudocron.util.per_process import PerProcess

Result = TypeVar("Result")

_DAMAGE = {
    "task": "Each job's other copy was sound, so nothing was lost.",
    "page": "The store was rebuilt from its other files.",
    "journal": "Recent changes may be lost. Jobs came back from their task files, and some may run twice.",
    "lost": "They list records that were dropped, since no copy of their args was left.",
}


class _Process:
    def __init__(self, path: Path) -> None:
        self.lock = Lock(path / "lock")
        self.folder: Folder | None = None


class FileStore(Store):
    def __init__(self, path: Path) -> None:
        self.location = f"file://{path}"
        self._path = path
        self._notifications = FileNotifications(path / "bells")
        self._process = PerProcess(lambda: _Process(path))

    def now(self) -> int:
        return time.time_ns() // 1000

    def get(self, keys: Sequence[str], *, payloads: bool = True) -> dict[str, Record]:
        def get(folder: Folder) -> dict[str, Record]:
            index = folder.index
            return {key: index.record(entry, payloads) for key in keys if (entry := index.keys.get(key))}

        return self._run(get)

    def lanes(self, prefix: str) -> dict[str, int]:
        return self._run(lambda folder: folder.index.lowest_times(prefix))

    def scan(
        self,
        lanes: Sequence[str],
        limit: int,
        *,
        after: Position | None = None,
        newest: bool = False,
        payloads: bool = True,
    ) -> list[Record]:
        def scan(folder: Folder) -> list[Record]:
            index = folder.index
            return [index.record(entry, payloads) for entry in index.first(lanes, limit, after, newest)]

        return self._run(scan)

    def heads(self, lanes: Sequence[str], each: int) -> list[Record]:
        def heads(folder: Folder) -> list[Record]:
            index = folder.index
            return [index.record(entry, False) for lane in set(lanes) for entry in index.first([lane], each)]

        return self._run(heads)

    def count(self, lanes: Sequence[str], limit: int) -> int:
        return min(self._run(lambda folder: folder.index.count(lanes)), limit)

    def write(
        self, creates: Sequence[Record], updates: Sequence[Record], deletes: Sequence[Record], rev: int
    ) -> bool:
        def write(folder: Folder) -> bool:
            stored = folder.index.keys.get
            if any(stored(new.key) for new in creates):
                return False
            put = [Entry(new.key, new.lane, new.at, new.body, rev, bool(new.payload)) for new in creates]
            for new in updates:
                if not (old := stored(new.key)) or old.rev != new.rev:
                    return False
                put.append(Entry(new.key, new.lane, new.at, new.body, rev, old.has_payload))
            if any(not (old := stored(each.key)) or old.rev != each.rev for each in deletes):
                return False
            if put or deletes:
                payloads = {new.key: new.payload for new in creates if new.payload}
                folder.commit(Change(put, payloads, [each.key for each in deletes]))
            return True

        return self._run(write)

    def claim(self, lanes: Sequence[str], due: int, limit: int, into: str, rev: int) -> list[Record]:
        def claim(folder: Folder) -> list[Record]:
            found = folder.index.first(lanes, limit, due=due)
            moved = [Entry(old.key, into, old.at, old.body, rev, old.has_payload) for old in found]
            records = [folder.index.record(entry) for entry in moved]
            if moved:
                folder.commit(Change(moved))
            return records

        return self._run(claim)

    def notify(self) -> None:
        self._notifications.notify()

    def listen(self, callback: Callable[[], None], connected: Event | None = None) -> Callable[[], None]:
        return self._notifications.listen(callback)

    def close(self) -> None:
        self._process.reset()  # no file stays open between calls

    def risks(self) -> list[Risk]:
        return self._run(_risks)

    def back_up(self, target: Path) -> None:
        target /= self._path.name

        def finish(_: Folder) -> None:
            disk.copy_bulk(self._path, target)
            disk.copy_journal(self._path, target)

        disk.copy_bulk(self._path, target)  # first without the lock, so that little is left to do under it
        self._run(finish)

    def _run(self, work: Callable[[Folder], Result]) -> Result:
        try:
            if not self._path.is_dir():
                if not self.create:
                    raise missing(self._path)
                disk.make_folder(self._path)
            process = self._process.get()
            with process.lock.held():
                try:
                    return self._attempt(process, work)
                except disk.Damaged:
                    if self.is_older:  # a repair writes the current format
                        message = "is damaged. Any command of the release that wrote it will repair it"
                        raise StoreError(f"The store at {self._path} {message}") from None
                    Folder(self._path).repair()
                    return self._attempt(process, work)
        except OSError as error:
            raise StoreError(f"Cannot use the store at {self._path}: {error}") from error
        except disk.Damaged:
            raise StoreError(f"The disk under {self._path} does not return what was written to it") from None

    def _attempt(self, process: _Process, work: Callable[[Folder], Result]) -> Result:
        folder, process.folder = process.folder or Folder(self._path), None
        try:
            folder.catch_up(self)
            result = work(folder)
        finally:
            folder.journal.close()
        process.folder = folder
        return result


def _risks(folder: Folder) -> list[Risk]:
    risks = []
    names = sorted(disk.names_in(folder.damaged))
    for kind, outcome in _DAMAGE.items():
        if found := [name for name in names if name.startswith(kind)]:
            listed = ", ".join(found[:3]) + (f" and {len(found) - 3} more" if found[3:] else "")
            problem = f"Damaged files were set aside in {folder.damaged}: {listed}. {outcome}"
            risks.append(Risk(problem, "Check the disk, then delete these files to clear this warning."))
    if folder.trouble:
        problem = f"Writes are safe in the journal, but other files lag behind it: {folder.trouble}"
        risks.append(Risk(problem, f"Check the free space, quota and permissions of {folder.path}."))
    return risks
