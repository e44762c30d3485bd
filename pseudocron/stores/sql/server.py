"""What PostgreSQL and MySQL have in common, above all the merging of lanes."""

import sys
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from pseudocron.model.record import FOREVER, Record
from pseudocron.stores.protocol import Risk
from pseudocron.stores.sql.dialect import Cursor, Dialect, Page

CONNECT_SECONDS = 5
LOCK_SECONDS = 10  # how long the server lets a statement wait
REPLY_SECONDS = 15  # how long we wait for a server that says nothing


def psycopg_blocks_greenlets() -> bool:
    """Under `gunicorn -k gevent --preload`, psycopg is imported before gevent patches anything.

    It then waits for the server in C, which stops every greenlet, so a silent database would hold up pages.
    """
    monkey, waiting = sys.modules.get("gevent.monkey"), sys.modules.get("psycopg.waiting")
    return bool(
        monkey and waiting and monkey.is_module_patched("select") and waiting.wait.__name__ == "wait_c"
    )


class ServerDialect(Dialect):
    driver: str  # the default one, as SQLAlchemy names it
    extra: str  # of this package, which installs that driver
    connect_defaults: ClassVar[dict[str, Any]]
    read_clock: str  # microseconds since 1970
    read_identity: str  # equal on two connections only if they see the same table
    idle_seconds = float("inf")  # how long the server is sure to keep an unused connection

    @abstractmethod
    def set_up(self, connection: Any) -> Cursor:
        """Make a new connection ours: autocommit, READ COMMITTED and time limits."""

    @abstractmethod
    def risks(self, cursor: Cursor) -> list[Risk]: ...

    @abstractmethod
    def read_shares(self, cursor: Cursor, page: Page, share: int, due: int, whole: bool) -> list[Record]:
        """The page, made from at most `share` records of each lane. Unless `whole`, only their places."""

    @abstractmethod
    def take(
        self, cursor: Cursor, keys: list[str], lanes: set[str], due: int, into: str, rev: int
    ) -> list[Record]:
        """Claim those of the keys that are still due in these lanes, and that nobody else has locked."""

    def scan(self, cursor: Cursor, page: Page) -> list[Record]:
        return self._merge(cursor, page, FOREVER, whole=True)

    def heads(self, cursor: Cursor, lanes: Sequence[str], each: int) -> list[Record]:
        page = Page(lanes, sys.maxsize, payloads=False)
        return self.read_shares(cursor, page, each, FOREVER, whole=True)

    def claim(
        self, cursor: Cursor, lanes: Sequence[str], due: int, limit: int, into: str, rev: int
    ) -> list[Record]:
        page = Page(lanes, limit)
        while first := self.next_due(cursor, page, due):
            keys, their_lanes = [each.key for each in first], {each.lane for each in first}
            try:
                if taken := self.take(cursor, keys, their_lanes, due, into, rev):
                    return taken
            except Exception as error:
                if self.is_deadlock(error):
                    break  # nothing was taken, and the runner looks again
                raise
            page = page._replace(after=(first[-1].at, first[-1].key))  # another runner got them all
        return []

    def next_due(self, cursor: Cursor, page: Page, due: int) -> list[Record]:
        """The places of the records that a claim should try to take."""
        return self._merge(cursor, page, due, whole=False)

    def _merge(self, cursor: Cursor, page: Page, due: int, whole: bool) -> list[Record]:
        """Read a small share of each lane, then more of the lanes that made the page, until it is exact.

        Reading `limit` records from each of 500 lanes would make the cost depend on the backlog.
        """
        share = 1
        while True:
            share = min(max(share * 4, 3 * page.limit // len(page.lanes)), page.limit)
            found = self.read_shares(cursor, page, share, due, whole)
            used = Counter([each.lane for each in found])
            if share == page.limit or share not in used.values():
                return found
            page = page._replace(lanes=list(used))
