"""Each verb of the protocol as one Lua script, so one round trip and one atomic step."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from threading import Event
from typing import Any

from redis.connection import Connection

from pseudocron.model.record import FOREVER, SECOND, Record
from pseudocron.stores.networked import ServerClock
from pseudocron.stores.notifications import Announcer
from pseudocron.stores.protocol import Position, Risk, Store
from pseudocron.stores.redis import connections, server
from pseudocron.stores.redis.connections import Address, RedisPool, Refused, ScriptMissing, ask
from pseudocron.stores.redis.server import Inspector

NO_LIMIT = 2**31 - 1  # more than one reply could hold, and exact in Lua


class RedisStore(Store):
    def __init__(self, address: Address, namespace: str) -> None:
        self.location = f"{address.location} (namespace {namespace})"
        self._address = address
        self._prefix = f"{{{namespace}}}:"
        self._channel = f"{self._prefix}ring:{address.db}"  # channels ignore the database number
        self._inspector = Inspector(self.location, self._prefix)
        self._pool = RedisPool(address, self._admit)
        self._clock = ServerClock(self._read_time)
        self._announcer = Announcer(self._publish)

    def now(self) -> int:
        return self._clock.now()

    def get(self, keys: Sequence[str], *, payloads: bool = True) -> dict[str, Record]:
        found = self._run(server.GET, *keys, int(payloads))
        return {record.key: record for record in _decode(keys, *found)}

    def lanes(self, prefix: str) -> dict[str, int]:
        names, times = self._run(server.LANES, prefix)
        return dict(zip(names, map(int, times), strict=True))

    def scan(
        self,
        lanes: Sequence[str],
        limit: int,
        *,
        after: Position | None = None,
        newest: bool = False,
        payloads: bool = True,
    ) -> list[Record]:
        if not lanes or limit <= 0:
            return []
        start = _bound(*after) if after else "+" if newest else "-"
        options = min(limit, NO_LIMIT), start, int(newest), int(payloads)
        return _decode(*self._run(server.SCAN, *options, *set(lanes)))

    def heads(self, lanes: Sequence[str], each: int) -> list[Record]:
        if not lanes or each <= 0:
            return []
        return _decode(*self._run(server.HEADS, min(each, NO_LIMIT), *set(lanes)))

    def count(self, lanes: Sequence[str], limit: int) -> int:
        total: int = self._run(server.COUNT, *set(lanes))
        return min(total, limit)

    def write(
        self, creates: Sequence[Record], updates: Sequence[Record], deletes: Sequence[Record], rev: int
    ) -> bool:
        if creates:
            self._announcer.before_create()
        new_rev = str(rev).zfill(16)
        if len(creates) == 1 and not updates and not deletes:
            new = creates[0]
            at = str(new.at).zfill(16)
            stored = f"{at}{new_rev}{new.lane}\0{new.body}"
            return bool(self._run(server.CREATE, new.key, stored, new.payload, new.lane, at + new.key))
        applied = self._run(
            server.WRITE,
            *[each.key for each in (*creates, *updates, *deletes)],
            *[f"{str(each.at).zfill(16)}{new_rev}{each.lane}\0{each.body}" for each in (*creates, *updates)],
            *[each.payload for each in creates],
            *[str(each.rev).zfill(16) for each in (*updates, *deletes)],
            *map(len, (creates, updates, deletes)),
        )
        return bool(applied)

    def claim(self, lanes: Sequence[str], due: int, limit: int, into: str, rev: int) -> list[Record]:
        if not lanes or limit <= 0:
            return []
        options = min(limit, NO_LIMIT), _bound(due + 1, ""), str(rev).zfill(16), into
        return _decode(*self._run(server.CLAIM, *options, *set(lanes)))

    def notify(self) -> None:
        self._announcer.notify()

    def listen(self, callback: Callable[[], None], connected: Event | None = None) -> Callable[[], None]:
        return connections.listen(self._address, self._channel, callback, connected)

    def close(self) -> None:
        self._pool.close()

    def risks(self) -> list[Risk]:
        return self._inspector.risks(self._pool.call)

    def _run(self, script: server.Script, *args: str | int) -> Any:
        try:
            return self._pool.call(("EVALSHA", script.sha, "1", self._prefix, *args))
        except ScriptMissing:
            pass
        return self._pool.call(("EVAL", script.source, "1", self._prefix, *args))

    def _publish(self) -> None:
        with suppress(Refused):  # by an ACL, or a full server
            self._pool.call(("PUBLISH", self._channel, ""))

    def _admit(self, connection: Connection) -> None:
        self._inspector.admit(partial(ask, connection), self)

    def _read_time(self) -> int:
        seconds, microseconds = self._pool.call(("TIME",))
        return int(seconds) * SECOND + int(microseconds)


def _bound(at: int, key: str) -> str:
    """A position as the end of a range that leaves it out."""
    return f"({min(at, FOREVER + 1):016}{key}"


def _decode(keys: Iterable[str], stored: list[str | None], payloads: list[str | None]) -> list[Record]:
    records = []
    for key, text, payload in zip_longest(keys, stored, payloads):
        if text:
            head, _, body = text.partition("\0")
            records.append(Record(key, head[32:], int(head[:16]), body, payload or "", int(head[16:32])))
    return records
