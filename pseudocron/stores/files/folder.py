"""One process's view of a store's folder: the order in which its files change, and their repair."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from pseudocron.model.errors import StoreMissing
from pseudocron.model.record import new_rev
from pseudocron.stores.files import disk
from pseudocron.stores.files.index import Change, Entry, Index, Page, Pages
from pseudocron.stores.files.journal import Journal, check_heading, read_tables
from pseudocron.stores.files.tasks import Tasks, has_file
from pseudocron.stores.protocol import Store

# Together these bound a process's memory, and what a new process has to read.
JOURNAL_BYTES = 1024 * 1024
CHANGED_PAGES = 640


def missing(path: Path) -> StoreMissing:
    return StoreMissing(f"There is no store at {path}")


class Folder:
    """Use it under the lock, and throw it away after any exception: it may be ahead of the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged = path / "damaged"
        self.journal = Journal(path / "journal")
        self._pages = Pages(path / "pages")
        self._tasks = Tasks(path / "tasks", self.damaged)
        self.index = Index(self._pages, {})
        self._unfiled: set[str] = set()  # keys whose task files may not agree with the journal
        self.trouble: OSError | None = None  # what last went wrong after a write was safe

    def catch_up(self, store: Store) -> None:
        """Open the journal, and take in what other processes wrote."""
        try:
            tables, lines = self.journal.open(store)
        except FileNotFoundError:
            if disk.names_in(self._pages.folder) or disk.names_in(self._tasks.folder):
                raise disk.Damaged from None
            if not store.create:
                raise missing(self.path) from None
            self.index = Index(self._pages, {})
            self._checkpoint()
            tables, lines = self.journal.open(store)
        if tables is not None:
            self.index = Index(self._pages, tables)
            self._unfiled.clear()
        for line in lines:
            if line:
                change = disk.unseal(line, Change)
                self.index.apply(change)
                self._unfiled.update(change.touched())
            else:
                self._unfiled.clear()
        if self._unfiled:
            try:
                disk.make_folder(self._tasks.folder)
                self._file()
                self.trouble = None
            except OSError as error:
                self.trouble = error

    def commit(self, change: Change) -> None:
        """Make the change durable."""
        before = self.index.apply(change)  # first, since it may find a damaged page
        self.journal.append(disk.seal(msgspec.json.encode(change)))
        # The write has happened, so nothing below may fail it. The next call finishes what is left.
        self.trouble = None
        self._unfiled.update(new.key for new in change.put if has_file(new) != has_file(before[new.key]))
        self._unfiled.update(key for key in change.delete if has_file(before[key]))
        try:
            self._file()  # before a checkpoint, which would forget what is left to do
            changed_pages = sum(len(table.changed) for table in self.index.tables)
            if self.journal.size > JOURNAL_BYTES or changed_pages > CHANGED_PAGES:
                self._checkpoint()
        except OSError as error:
            self.trouble = error
        except disk.Damaged:
            pass  # the next call meets it again, and repairs it

    def repair(self) -> None:
        """Rebuild the pages and the journal from whatever is sound."""
        everything = _salvage(self.journal.path, self._pages.folder, self._tasks, self.damaged)
        self.index = Index(self._pages, {})
        self.index.apply(everything)
        disk.make_folder(self._tasks.folder)
        for key in everything.touched():
            if not has_file(self.index.keys.get(key)) or not self._tasks.check(key):
                self._file_one(key)
        self._checkpoint(tidy_on_failure=False)

    def _file(self) -> None:
        keys = sorted(self._unfiled)
        if len(keys) > 1:
            self._tasks.read_ahead(key for key in keys if not has_file(self.index.keys.get(key)))
        for key in keys:
            self._file_one(key)
            self._unfiled.remove(key)
        self.journal.mark_filed()

    def _file_one(self, key: str) -> None:
        entry = self.index.keys.get(key)
        if entry and has_file(entry):
            self._tasks.write(self.index.record(entry))
        else:
            self._tasks.remove(key)

    def _checkpoint(self, tidy_on_failure: bool = True) -> None:
        """Save the changed pages, and start an empty journal that lists them."""
        disk.make_folder(self._pages.folder)
        disk.make_folder(self._tasks.folder)
        try:
            tables = {table.name: table.save() for table in self.index.tables}
            disk.sync_folder(self._pages.folder)
            disk.sync_folder(self._tasks.folder)  # so that a power cut brings back no removed file
            self.journal.draft(tables)
        except OSError:
            if tidy_on_failure:  # a full disk needs the room back
                with suppress(OSError):
                    self._pages.keep_only({table.name: table.contents for table in self.index.tables})
            raise
        self.journal.adopt_draft()
        self._pages.keep_only(tables)


def _salvage(journal: Path, pages: Path, tasks: Tasks, damaged: Path) -> Change:
    """Set aside what is damaged, and return one change that creates every record that some file still holds.

    This is the only step that reads the whole store.
    """
    names, changes = _salvage_journal(journal, pages, damaged)
    entries, payloads = _salvage_pages(pages, names, damaged)
    deleted: set[str] = set()
    for change in changes:
        entries.update((entry.key, entry) for entry in change.put)
        payloads.update(change.payloads)
        deleted.update(change.delete)
        for key in change.delete:
            entries.pop(key, None)
            payloads.pop(key, None)
    for task in tasks.records():
        payloads.setdefault(task.key, task.payload)
        if task.key not in entries and task.key not in deleted:
            entries[task.key] = Entry(task.key, task.lane, task.at, task.body, new_rev(), bool(task.payload))
    if lost := [
        entries.pop(key) for key in list(entries) if entries[key].has_payload and key not in payloads
    ]:
        disk.set_aside(damaged, "lost-records", msgspec.json.encode(lost))
    kept = {key: payloads[key] for key, entry in entries.items() if entry.has_payload}
    return Change(list(entries.values()), kept, list(deleted - entries.keys()))


def _salvage_journal(journal: Path, pages: Path, damaged: Path) -> tuple[list[str], list[Change]]:
    data = disk.read_file(journal)
    lines = data.split(b"\n")
    sound = True
    try:
        check_heading(lines[0], journal)
        tables = read_tables(lines[1] if len(lines) > 2 else b"")
        names = [name for contents in tables.values() for name in contents.names]
    except disk.Damaged:
        sound = False
        names = sorted(disk.names_in(pages), key=lambda name: (pages / name).stat().st_mtime_ns)
    changes = []
    for line in filter(None, lines[2:-1] if sound else lines[:-1]):
        try:
            changes.append(disk.unseal(line, Change))
        except disk.Damaged:
            sound = False
    if not sound:
        disk.set_aside(damaged, "journal", data)
    return names, changes


def _salvage_pages(pages: Path, names: list[str], damaged: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    entries: dict[str, Entry] = {}
    payloads: dict[str, str] = {}
    for name in names:
        data = disk.read_file(pages / name)
        try:
            if name.startswith(("keys-", "order-")):
                entries.update((entry.key, entry) for entry in disk.unseal(data, Page[Entry]).rows.values())
            elif name.startswith("payloads-"):
                payloads.update(disk.unseal(data, Page[str]).rows)
            elif name.startswith("lanes-"):
                disk.unseal(data, Page[Any])
        except disk.Damaged:
            disk.set_aside(damaged, f"page-{name}", data)
    return entries, payloads
