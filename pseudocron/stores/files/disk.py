"""The file store's use of the disk: checksums, file names, synced writes, and copies for a backup."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from zlib import crc32

import msgspec

from pseudocron.model.record import digest

Shape = TypeVar("Shape")

_SEAL = b'{"crc": "%08x",'
_SEAL_SIZE = len(_SEAL % 0)
_PLAIN_NAME = re.compile(r"[a-z0-9_-]{1,100}")


class Damaged(Exception):
    """A file is missing, or is not as it was written."""


def seal(json_object: bytes) -> bytes:
    """Add a first field that holds the checksum of the rest."""
    rest = json_object[1:]
    return _SEAL % crc32(rest) + rest


def is_intact(data: bytes) -> bool:
    return data.startswith(_SEAL % crc32(data[_SEAL_SIZE:]))


def unseal(data: bytes, shape: type[Shape]) -> Shape:
    if not is_intact(data):
        raise Damaged
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError:
        raise Damaged from None


def safe_name(text: str) -> str:
    """A file name that no other text gets, even on a disk that ignores letter case."""
    return text if _PLAIN_NAME.fullmatch(text) else "~" + digest(text)


def read_file(path: str | Path) -> bytes:
    """A missing file reads as empty, which fails its checksum."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except FileNotFoundError:
        return b""


def read_ahead(path: str) -> None:
    """Have the disk start on a file, so that it can fetch many at once."""
    if sys.platform == "linux":
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    while data:  # a disk that is nearly full takes a part
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        import fcntl  # Windows has none, and must get as far as the store's refusal

        with suppress(OSError):  # some network disks have only fsync
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def write_file(path: str | Path, data: bytes, *, sync: bool = True) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        write_at(descriptor, data, 0)
        if sync:
            sync_file(descriptor)
    except OSError:
        remove(path)
        raise
    finally:
        os.close(descriptor)


def remove(path: str | Path) -> None:
    try:  # noqa: SIM105 - once per job, and `suppress` is slower
        os.unlink(path)
    except FileNotFoundError:
        pass


def names_in(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        sync_folder(folder.parent)


def set_aside(damaged: Path, name: str, data: bytes) -> None:
    """Keep a copy, named by its content so that a repair that starts again adds no second one."""
    make_folder(damaged)
    write_file(damaged / f"{name}.{crc32(data):08x}", data)
    sync_folder(damaged)


def copy_bulk(source: Path, target: Path) -> None:
    """Bring the copy's pages and task files up to date. Exact only under the lock."""
    for part in "pages", "tasks":
        make_folder(target / part)
        names = set(names_in(source / part))
        for name in set(names_in(target / part)) - names:
            remove(target / part / name)
        for name in names:
            with suppress(FileNotFoundError):
                _copy_if_changed(source / part / name, target / part / name)


def copy_journal(source: Path, target: Path) -> None:
    write_file(target / "journal", (source / "journal").read_bytes(), sync=False)


def _copy_if_changed(source: Path, target: Path) -> None:
    old = source.stat()
    if target.exists():
        new = target.stat()
        if (new.st_size, new.st_mtime_ns) == (old.st_size, old.st_mtime_ns):
            return
    write_file(target, source.read_bytes(), sync=False)
    os.utime(target, ns=(old.st_atime_ns, old.st_mtime_ns))
