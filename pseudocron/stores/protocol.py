"""What a store must do. Every rule about jobs is built above this, once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Literal, NamedTuple

from pseudocron.model.errors import InvalidInput, StoreError
from pseudocron.model.record import Record

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

FORMAT_VERSION = 2  # version 1 has the same layout; only the bodies of its records differ
AWAKE_SECONDS = 12.0  # for how long after a notification its listeners go on polling

Position = tuple[int, str]  # a record's (at, key)


class Risk(NamedTuple):
    """A way in which this store, as it is set up, could lose or has lost accepted work."""

    problem: str
    advice: str


def refuse_newer(version: int, location: object) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The store at {location} has format version {version}, and this pseudocron reads up to "
            f"version {FORMAT_VERSION}. Upgrade pseudocron."
        )


class OlderFormat(StoreError):
    """The store would have to be upgraded, and the caller may not do that."""


class Store(ABC):
    """Records by key, with one index on `(lane, at, key)`.

    A store is safe to share between threads and to use on both sides of a fork. Building one does no
    I/O and starts no thread: the first call connects, creates the store if `create` allows it (else
    `StoreMissing`), and checks its format version with `must_upgrade`. Every failure is a `StoreError`,
    raised within seconds, and the next call tries afresh. Argument lists may be of any length, empty too.
    Keys and lanes that start with "!" are the store's own.
    """

    location: str  # where the data lives, without credentials, for logs and health
    create: bool = True
    if_older: Literal["upgrade", "refuse", "read"] = "upgrade"  # without `create`, it never upgrades
    is_older = False  # it has an older format, and is being read as it is

    def read_older_format(self) -> None:
        """Open a store of an older format as it is. For a caller that knows that format, and only reads."""
        self.if_older = "read"

    def must_upgrade(self, version: int) -> bool:
        """Whether to raise the stored version, which locks older code out. Raises if we cannot go on."""
        refuse_newer(version, self.location)
        self.is_older = version < FORMAT_VERSION and self.if_older == "read"
        if version == FORMAT_VERSION or self.is_older:
            return False
        if self.if_older == "refuse" or not self.create:
            raise OlderFormat(
                f"The store at {self.location} has format version {version}. This command does not upgrade "
                "it, since that would lock out a site on the older release. Use that release's command, or "
                "first start the site or a worker on this one."
            )
        return True

    @abstractmethod
    def now(self) -> int:
        """Microseconds since 1970, by the clock that all users of the store share. Almost never does I/O."""

    @abstractmethod
    def get(self, keys: Sequence[str], *, payloads: bool = True) -> dict[str, Record]:
        """The records that exist, by key. Without `payloads`, each payload reads as empty."""

    @abstractmethod
    def lanes(self, prefix: str) -> dict[str, int]:
        """Each non-empty lane that starts with `prefix`, and its lowest `at`, from one consistent view.

        The cost follows the number of such lanes, not the number of records.
        """

    @abstractmethod
    def scan(
        self,
        lanes: Sequence[str],
        limit: int,
        *,
        after: Position | None = None,
        newest: bool = False,
        payloads: bool = True,
    ) -> list[Record]:
        """The first `limit` records of these lanes together, by `(at, key)`; descending if `newest`.

        `after` skips everything up to and including that position, in the direction of the scan.
        The cost does not depend on how many records the lanes hold.
        """

    @abstractmethod
    def count(self, lanes: Sequence[str], limit: int) -> int:
        """How many records these lanes hold together, counting no further than `limit`."""

    @abstractmethod
    def write(
        self, creates: Sequence[Record], updates: Sequence[Record], deletes: Sequence[Record], rev: int
    ) -> bool:
        """Apply everything, durably, or nothing. No key appears twice.

        Returns False, with nothing changed, if a key in `creates` exists, if a record in `updates` or
        `deletes` is not stored with the `rev` that it carries, or if the server gave up on a deadlock.
        An update sets lane, at and body. Created and updated records are stored with the new `rev`.
        The given records are left as they are. A store that locks single records heeds `locks.lock_wait`.
        """

    @abstractmethod
    def claim(self, lanes: Sequence[str], due: int, limit: int, into: str, rev: int) -> list[Record]:
        """Atomically move the first `limit` records of these lanes with `at <= due` to the lane `into`.

        "First" is by `(at, key)` across the lanes. Each gets the new `rev` and keeps its `at`, and is
        returned as now stored, with its payload, in any order. No two callers get the same record. The
        cost does not depend on how many records are in these or other lanes.
        """

    @abstractmethod
    def notify(self) -> None:
        """Wake the listeners in every process, this one too. A hint: it may be lost, and never raises."""

    @abstractmethod
    def listen(self, callback: Callable[[], None], connected: Event | None = None) -> Callable[[], None]:
        """Call `callback` from a daemon thread after each `notify`. Returns a function that stops it.

        Never raises and never waits: the thread connects, reconnects, and calls back after each
        connection, since it may have missed a notification. Notifications may merge. An idle listener
        uses no CPU. A store that cannot push does nothing, because callers poll as well.

        A store whose notifications reach every host keeps `connected` set while it listens, and calls back
        when it stops being so. Callers may then poll seldom, so it also notifies before it creates records.
        """

    @abstractmethod
    def close(self) -> None:
        """Let go of connections and files. A later call opens them again."""

    def heads(self, lanes: Sequence[str], each: int) -> list[Record]:
        """The first `each` records of every one of these lanes, without payloads, in any order."""
        return [record for lane in dict.fromkeys(lanes) for record in self.scan([lane], each, payloads=False)]

    def hold(self, token: str) -> Callable[[], None]:
        """Show that `token` (letters and digits) lives, until the returned function is called or we die."""
        return lambda: None

    def is_gone(self, token: str) -> bool:
        """True only if it is certain that nobody holds `token`. A store that cannot tell says False."""
        return False

    def is_held(self, token: str) -> bool:
        """True only if it is certain that a live process holds `token`."""
        return False

    def locked_by_caller(self) -> bool:
        """Whether a write would wait for a transaction that this thread has open. Never waits."""
        return False

    def tidy(self) -> None:  # noqa: B027
        """Upkeep for a quiet moment. Almost free when there is none to do."""

    def back_up(self, target: Path) -> None:
        """Write a consistent copy to a new path, while others go on using the store."""
        raise InvalidInput(
            f"The store is on a server, {self.location}. Back it up with that server's own tool, "
            "such as pg_dump, mysqldump or redis-cli --rdb."
        )

    def risks(self) -> list[Risk]:
        """What health should report about durability."""
        return []

    def join(self, session: "Session") -> AbstractContextManager["Store"]:
        """A view of this store whose `get`, `scan` and `write` run inside the session's transaction.

        Its writes commit or roll back with the session; a write that returns False leaves the session
        usable, and reads then see what it collided with. Raises `InvalidInput` if the session is on
        another database.
        """
        raise InvalidInput(
            f"session= needs a session on the store's own SQL database, and the store is {self.location}. "
            "Pass on_commit=session to enqueue right after the commit instead."
        )
