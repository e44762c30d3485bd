"""The SQL store in a SQLite file, and the upkeep of that file: checkpoints, shrinking and backups."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

import sqlalchemy as sa

from pseudocron.model.errors import SettingsError, StoreMissing
from pseudocron.stores.local import FileNotifications, Presence, make_private_folder
from pseudocron.stores.protocol import Risk, Store
from pseudocron.stores.sql import store
from pseudocron.stores.sql.dialect import Cursor, one_row
from pseudocron.stores.sql.joined import join
from pseudocron.stores.sql.sqlite import Sqlite
from pseudocron.stores.sql.sqlite_link import Link, held_here, is_busy
from pseudocron.stores.sql.store import SqlStore

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

LEAST_WASTE = 2**20  # bytes
MOST_TO_REWRITE = 128 * 2**20  # bytes in use; writers wait for the rewrite, and this takes about a second

OLDEST_SQLITE = (3, 33)  # UPDATE ... FROM
CHECK_SECONDS = 0.5  # between looks at whether the file is still there
SHRINK_RETRY_SECONDS = 3600  # after a failure, as on a full disk
PRAGMAS = [
    "page_size = 2048",  # a commit writes whole pages, and has three to write. Ignored by an existing file
    "journal_mode = WAL",
    "synchronous = FULL",
    "journal_size_limit = 16777216",  # or the log stays as large as the largest write ever was
    "cache_size = -8192",
]


def database_path(url: sa.URL, base: Path) -> Path:
    """The file that the URL names, once it is clear that a store could live there."""
    name = url.database or ":memory:"
    if url.host or url.username:
        raise SettingsError("store names a host; use sqlite:///relative/path or sqlite:////absolute/path")
    if url.query.get("uri"):
        name = name.removeprefix("file:")
    if name == ":memory:" or url.query.get("mode") == "memory" or url.query.get("vfs") == "memdb":
        raise SettingsError("store is an in-memory SQLite database, which would lose its jobs; name a file")
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise SettingsError(f"store needs SQLite 3.33 or newer, and Python has {sqlite3.sqlite_version}")
    path = Path(os.path.realpath(base / name))  # every spelling must lead to the same side folder
    nearest = next(each for each in path.parents if os.path.exists(each))
    if os.path.isdir(path):
        raise SettingsError(f"store {path} is a folder; name a file in it")
    if not nearest.is_dir():
        raise SettingsError(f"store {path} cannot be written: {nearest} is not a folder")
    for each in nearest, path:
        if os.path.exists(each) and not os.access(each, os.W_OK):
            raise SettingsError(f"store {path} cannot be written: no permission to write to {each}")
    return path


class SqliteStore(SqlStore):
    def __init__(self, path: Path, namespace: str) -> None:
        location = f"sqlite:///{path}"
        self._path = path
        # Two connections, so that a read does not queue behind a write.
        reader = Link(location, path, lambda: self._connect(writes=False))
        writer = Link(location, path, lambda: self._connect(writes=True))
        self._links = reader, writer
        self._opened: dict[str, os.stat_result] = {}  # the database and its log
        self._check_at = self._shrink_at = 0.0
        self._moved_on = False
        super().__init__(location, Sqlite(namespace), reader.run, writer.run)
        beside = path.with_name(f"{path.name}-{namespace}")
        self._notifications = FileNotifications(beside / "doorbells")
        self._presence = Presence(beside / "presence")

    def now(self) -> int:
        return time.time_ns() // 1000

    def notify(self) -> None:
        self._notifications.notify()

    def listen(self, callback: Callable[[], None], connected: Event | None = None) -> Callable[[], None]:
        return self._notifications.listen(callback)

    def hold(self, token: str) -> Callable[[], None]:
        return self._presence.hold(token)

    def is_gone(self, token: str) -> bool:
        return self._presence.is_gone(token)

    def is_held(self, token: str) -> bool:
        return self._presence.is_held(token)

    def locked_by_caller(self) -> bool:
        return held_here(self._path)

    def close(self) -> None:
        for link in self._links:
            link.close()
        self._opened = {}

    def lanes(self, prefix: str) -> dict[str, int]:
        """Also checks whether the file has been deleted, since timers call this every second."""
        if (now := time.monotonic()) >= self._check_at:
            self._check_at = now + CHECK_SECONDS
            # Reopen only if its log has gone too, since SQLite would apply a leftover log to a new file.
            if len(self._gone()) == 2:
                self._moved_on = True
                self.close()
        return super().lanes(prefix)

    def tidy(self) -> None:
        """Leaves the file whole without its log, so that it can be copied, and no larger than it need be."""
        self._read(_checkpoint)
        if time.monotonic() >= self._shrink_at and self._read(should_shrink):
            self._shrink_at = time.monotonic() + SHRINK_RETRY_SECONDS
            self._change(shrink)
            self._shrink_at = 0.0

    def back_up(self, target: Path) -> None:
        target.touch(0o600, exist_ok=False)
        self._read(back_up, target)

    def _gone(self) -> list[str]:
        return [name for name, opened in self._opened.items() if not _is_there(name, opened)]

    def risks(self) -> list[Risk]:
        if not self._moved_on and str(self._path) not in self._gone():
            return []
        problem = f"{self._path} was deleted or replaced while in use, and its jobs went with it"
        return [Risk(problem, "Restart the app, and keep the store outside folders that a deploy replaces.")]

    def join(self, session: "Session") -> AbstractContextManager[Store]:
        return join(self, session, self._admit)

    def _admit(self, cursor: Cursor) -> bool:
        """Uses only the caller's connection: ours would wait for the write lock that it may hold."""
        theirs = one_row(cursor, "PRAGMA database_list")[2]
        if not (theirs and self._path.exists() and self._path.samefile(theirs)):
            return False
        if not cursor.connection.in_transaction:
            cursor.execute(self.dialect.begin())
        store.create_or_upgrade(self.dialect, cursor, self)
        return True

    def _connect(self, writes: bool) -> sqlite3.Connection:
        if self.create:
            make_private_folder(self._path.parent)
        elif not self._path.exists():
            raise StoreMissing(f"There is no store at {self.location}")
        connection = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            cursor = connection.cursor()
            cursor.execute("PRAGMA fullfsync = ON")  # on macOS, fsync alone stops at the drive's cache
            if marker := store.read_marker(self.dialect, cursor, self):
                self.must_upgrade(marker.at)  # may refuse, which must come before a pragma changes the file
            needs_lock = writes or not marker
            if needs_lock:  # the switch to WAL takes the write lock, which a reader should not wait for
                for pragma in PRAGMAS:
                    one_row(cursor, f"PRAGMA {pragma}")
            try:
                store.ensure(self.dialect, cursor, self)
            except sqlite3.OperationalError as error:
                if needs_lock or not is_busy(error):  # a reader leaves the upgrade to the first write
                    raise
            if str(self._path) not in self._gone():  # else the other connection may still have the old one
                names = str(self._path), f"{self._path}-wal"
                self._opened = {name: os.stat(name) for name in names if os.path.exists(name)}
        except BaseException:
            connection.close()
            raise
        return connection


def _checkpoint(cursor: Cursor) -> None:
    """Move what the log holds into the file. Waits for nobody, and does no I/O if there is nothing new."""
    one_row(cursor, "PRAGMA wal_checkpoint(PASSIVE)")


def should_shrink(cursor: Cursor) -> bool:
    free, pages, size = (
        one_row(cursor, f"PRAGMA {name}")[0] for name in ("freelist_count", "page_count", "page_size")
    )
    wasted, used = free * size, (pages - free) * size
    if wasted < max(used, LEAST_WASTE) or used > MOST_TO_REWRITE:
        return False
    # VACUUM may renumber rows, which an app's own tables may not expect.
    others = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name NOT GLOB '*_records'"
    return not one_row(cursor, f"{others} AND name NOT GLOB 'sqlite_*'")


def shrink(cursor: Cursor) -> None:
    """Does nothing while another connection is writing."""
    try:
        cursor.execute("VACUUM")
    except sqlite3.OperationalError as error:
        if is_busy(error):
            return
        raise
    one_row(cursor, "PRAGMA wal_checkpoint(TRUNCATE)")


def back_up(cursor: Cursor, target: Path) -> None:
    """Reads from one snapshot, so writers go on."""
    cursor.execute("VACUUM INTO ?", (str(target),))


def _is_there(name: str, opened: os.stat_result) -> bool:
    try:
        return os.path.samestat(opened, os.stat(name))
    except FileNotFoundError:
        return False
