"""What processes on one host can tell each other through a folder: notifications, and who is alive.

A notification is the touch of a file, which listeners watch with inotify on Linux and kqueue on macOS and
BSD. A process shows that it is alive by holding a lock on a file.
"""

import ctypes
import os
import select
import selectors
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from io import FileIO
from pathlib import Path

from pseudocron.log import logger
from pseudocron.stores.notifications import Notifications, start_listener

if sys.platform != "win32":
    import fcntl

Wait = Callable[[float], bool]  # takes seconds, and says whether the file was touched

RECHECK_SECONDS = 10  # how soon a listener notices that its folder was moved
SWEEP_SECONDS = 60
KEEP_GONE_SECONDS = 120  # by then a dead runner's lease has expired, so its marker is not needed

if sys.platform == "linux":
    IN_ATTRIB = 4

    @contextmanager
    def watch(path: Path) -> Iterator[Wait]:
        libc = ctypes.CDLL(None, use_errno=True)
        descriptor = _checked(libc.inotify_init1(os.O_CLOEXEC))
        with open(descriptor, "rb", buffering=0) as events, selectors.DefaultSelector() as selector:
            _checked(libc.inotify_add_watch(descriptor, os.fsencode(path), IN_ATTRIB))
            selector.register(events, selectors.EVENT_READ)
            yield lambda seconds: bool(selector.select(seconds) and events.read(65536))

    def _checked(result: int) -> int:
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

else:

    @contextmanager
    def watch(path: Path) -> Iterator[Wait]:
        with open(path, "rb") as file, closing(select.kqueue()) as queue:
            flags, changes = (
                select.KQ_EV_ADD | select.KQ_EV_CLEAR,
                select.KQ_NOTE_ATTRIB | select.KQ_NOTE_DELETE,
            )
            queue.control([select.kevent(file, select.KQ_FILTER_VNODE, flags, changes)], 0)
            yield lambda seconds: bool(queue.control(None, 1, seconds))


def make_private_folder(folder: Path) -> None:
    """Like `mkdir -p`, with mode 0700 for the missing parents too."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


class FileNotifications:
    """`Store.notify` and `Store.listen`, by touching a file. A FIFO would break copies of the folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "notifications"

    def notify(self) -> None:
        with suppress(OSError):  # nobody has listened yet
            os.utime(self._path)

    def listen(self, callback: Callable[[], None]) -> Callable[[], None]:
        if os.name != "posix":
            return lambda: None
        return start_listener(self._subscribe, callback, interrupt=self.notify)

    def _subscribe(self, stopped: threading.Event) -> Notifications:
        """Listen until told to stop, or until the file is deleted or replaced."""
        path = self._path
        make_private_folder(path.parent)
        for fifo in path.parent.glob("*.bell"):  # 0.1.0 left these FIFOs, which break copies of the folder
            fifo.unlink(missing_ok=True)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        with open(path, "rb") as file, watch(path) as wait:  # while it is open, no other file gets its inode
            watched = os.fstat(file.fileno())
            yield
            while not stopped.is_set() and os.path.samestat(watched, path.stat()):
                if wait(RECHECK_SECONDS):
                    yield


class Presence:
    """`Store.hold` and `Store.is_gone`, with one locked file for each token.

    The system drops a dead process's lock. A missing file proves nothing, as someone may have deleted it
    under its holder, so an ended hold leaves a marker. Windows has no flock, and relies on leases alone.

    This does not use filelock: from Python 3.12, importing that makes simultaneous forks raise.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sweep_at = 0.0

    def hold(self, token: str) -> Callable[[], None]:
        if sys.platform == "win32":
            return lambda: None
        path = self._folder / f"{token}.held"
        try:
            make_private_folder(self._folder)
            self._sweep()
            path.with_suffix(".gone").unlink(missing_ok=True)
            file = _locks.take(path)
        except OSError:
            logger.debug("Cannot show presence in %s", self._folder, exc_info=True)
            return lambda: None

        def release() -> None:
            if _locks.drop(file):
                _mark_gone(path)

        return release

    def is_gone(self, token: str) -> bool:
        if sys.platform == "win32":
            return False
        path = self._folder / f"{token}.held"
        try:
            if not path.exists():
                return path.with_suffix(".gone").exists()
            with FileIO(path) as file:
                # A shared lock, so that two processes that ask at once do not take each other for the holder.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
        except OSError:
            return False
        _mark_gone(path)
        return True

    def is_held(self, token: str) -> bool:
        path = self._folder / f"{token}.held"
        return sys.platform != "win32" and not self.is_gone(token) and path.exists()

    def _sweep(self) -> None:
        if time.monotonic() < self._sweep_at:
            return
        self._sweep_at = time.monotonic() + SWEEP_SECONDS
        for path in self._folder.iterdir():
            with suppress(OSError):
                if time.time() - path.stat().st_mtime < KEEP_GONE_SECONDS:
                    continue
                if path.suffix in (".gone", ".new"):
                    path.unlink()
                elif path.suffix == ".held":
                    self.is_gone(path.stem)


class _Locks:
    """The files that this process has locked.

    A lock lasts while any process has its file open, so a forked child closes its copies.
    """

    def __init__(self) -> None:
        self._owners: dict[FileIO, int] = {}  # process ids, since uWSGI forks without running these hooks
        self._guard = threading.RLock()  # keeps a fork from copying a file that is not listed yet
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lambda: self._guard.acquire(),
                after_in_parent=lambda: self._guard.release(),
                after_in_child=self._close_copies,
            )

    def take(self, path: Path) -> FileIO:
        """Lock a draft, and then rename it. An unlocked file under the final name would mean that we died."""
        with self._guard:
            file = FileIO(draft := path.with_suffix(".new"), "w")
            self._owners[file] = os.getpid()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.replace(path)
        except OSError:
            self.drop(file)
            raise
        return file

    def drop(self, file: FileIO) -> bool:
        """False if this process does not hold it."""
        with self._guard:
            if self._owners.pop(file, None) != os.getpid():
                return False
            with suppress(OSError), file:
                fcntl.flock(file, fcntl.LOCK_UN)  # a child that has just been forked may still have it open
            return True

    def _close_copies(self) -> None:
        self._guard = threading.RLock()
        while self._owners:
            with suppress(OSError):
                self._owners.popitem()[0].close()


_locks = _Locks()


def _mark_gone(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)
        path.replace(path.with_suffix(".gone"))
