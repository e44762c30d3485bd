"""The journal: a heading, the list of pages, and then one line for each write.

An empty line says that the task files agree with every line above it.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import msgspec

from pseudocron.stores.files import disk
from pseudocron.stores.files.index import Contents
from pseudocron.stores.protocol import FORMAT_VERSION, Store, refuse_newer


class _Heading(msgspec.Struct):
    format: int


class _Tables(msgspec.Struct):
    tables: dict[str, Contents]


def check_heading(line: bytes, path: Path) -> int:
    """The format version, if this code can read it."""
    try:
        version = msgspec.json.decode(line, type=_Heading).format
    except ValueError:
        raise disk.Damaged from None
    refuse_newer(version, path.parent)
    return version


def read_tables(line: bytes) -> dict[str, Contents]:
    return disk.unseal(line, _Tables).tables


class Journal:
    """Use it under the lock. It is opened afresh each time, which makes a network disk show what is new."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._draft = path.with_suffix(".new")
        self._descriptor = -1
        self._heading = b""
        self._start = self._end = 0

    @property
    def size(self) -> int:
        """The bytes that writes take up."""
        return self._end - self._start

    def open(self, store: Store) -> tuple[dict[str, Contents] | None, list[bytes]]:
        """The tables, if the journal is not the one that was read last, and the lines not yet seen."""
        self.close()
        self._descriptor = descriptor = os.open(self.path, os.O_RDWR)
        size = os.fstat(descriptor).st_size
        known = 0 < self._end <= size and os.pread(descriptor, len(self._heading), 0) == self._heading
        if known and size == self._end:
            return None, []
        with open(descriptor, "rb", closefd=False) as file:
            tables = None
            if not known:
                self._heading = file.readline()
                if store.must_upgrade(version := check_heading(self._heading, self.path)):
                    self._upgrade(version)
                line = file.readline()
                if not line.endswith(b"\n"):
                    raise disk.Damaged
                tables = read_tables(line[:-1])
                self._start = self._end = file.tell()
            file.seek(self._end)
            *lines, unfinished = file.read().split(b"\n")
            self._end = file.tell() - len(unfinished)
        if unfinished:  # its writer died, so it was never confirmed
            os.ftruncate(descriptor, self._end)
        return tables, lines

    def _upgrade(self, version: int) -> None:
        """One digit changes in place, which needs no free space and cannot be left half done."""
        self._heading = self._heading.replace(b'"format":%d' % version, b'"format":%d' % FORMAT_VERSION)
        disk.write_at(self._descriptor, self._heading, 0)
        disk.sync_file(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            # Every write has been synced. An error now would report one as failed although it is stored.
            with suppress(OSError):
                os.close(descriptor)

    def append(self, line: bytes) -> None:
        if not self.size:  # whoever put this journal in place may have died before syncing its name
            disk.sync_folder(self.path.parent)
        try:
            disk.write_at(self._descriptor, line + b"\n", self._end)
            disk.sync_file(self._descriptor)
        except OSError:
            os.ftruncate(self._descriptor, self._end)
            raise
        self._end += len(line) + 1

    def mark_filed(self) -> None:
        disk.write_at(self._descriptor, b"\n", self._end)
        self._end += 1

    def draft(self, tables: dict[str, Contents]) -> None:
        heading = msgspec.json.encode({"format": FORMAT_VERSION, "id": secrets.token_hex(8)})
        disk.write_file(self._draft, b"%s\n%s\n" % (heading, disk.seal(msgspec.json.encode(_Tables(tables)))))

    def adopt_draft(self) -> None:
        self.close()  # NFS keeps a replaced file alive while it is open
        os.replace(self._draft, self.path)
        disk.sync_folder(self.path.parent)
