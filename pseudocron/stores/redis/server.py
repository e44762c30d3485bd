"""What the store needs of its server: the Lua scripts in lua/, and settings under which it keeps our jobs.

lua/layout.lua describes the keys.
"""

from collections.abc import Callable
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from pseudocron.model.errors import StoreError, StoreMissing
from pseudocron.stores.protocol import FORMAT_VERSION, Risk, Store, refuse_newer
from pseudocron.stores.redis.connections import Command, Refused

_KEEP_KEYS = "Set maxmemory-policy to noeviction, or to a volatile-* policy."
_PERSIST = "Set appendonly yes, and appendfsync always to survive a power cut as well."


class Script(NamedTuple):
    source: str
    sha: str


def _join(*names: str) -> Script:
    source = "".join((files(__package__) / "lua" / f"{name}.lua").read_text("utf-8") for name in names)
    return Script(source, sha1(source.encode(), usedforsecurity=False).hexdigest())


CLAIM = _join("layout", "merge", "claim")
COUNT = _join("layout", "count")
CREATE = _join("create")
GET = _join("layout", "get")
HEADS = _join("layout", "heads")
LANES = _join("layout", "lanes")
SCAN = _join("layout", "merge", "scan")
UPGRADE = _join("upgrade")
WRITE = _join("layout", "write")


Call = Callable[[Command], Any]


class Inspector:
    def __init__(self, location: str, prefix: str) -> None:
        self._location = location
        self._marker = f"{prefix}format"
        self._existed = self._vanished = False

    def admit(self, call: Call, store: Store) -> None:
        """Run on each new connection, since it may reach a restarted or different server."""
        memory = _info(call, "memory")
        if _evicts(memory) and memory.get("maxmemory") != "0":
            raise StoreError(
                f"{self._location} has maxmemory-policy {memory['maxmemory_policy']}, "
                f"which deletes jobs when memory runs short. {_KEEP_KEYS}"
            )
        version = self._version(call)
        if version is None:
            if not store.create:
                raise StoreMissing(f"there is no store at {self._location}")
            call(("SET", self._marker, FORMAT_VERSION, "NX"))
            version = str(call(("GET", self._marker)))
        if not version.isdecimal():
            raise StoreError(f"{self._location} has no format version in its key {self._marker}")
        if store.must_upgrade(int(version)):
            stored = call(("EVAL", UPGRADE.source, 1, self._marker, FORMAT_VERSION))
            refuse_newer(int(stored), self._location)
        self._existed = True

    def risks(self, call: Call) -> list[Risk]:
        self._version(call)
        info = _info(call, "memory") | _info(call, "persistence")
        failing = "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status"))
        checks = [
            (
                self._vanished,
                "The store's keys vanished from Redis while this process ran, with any jobs in them.",
                f"Look for a restart without persistence, or a flush. {_PERSIST}",
            ),
            (
                info.get("aof_enabled") == "0",
                "Redis has no append-only file, so a crash loses every job since its last snapshot.",
                _PERSIST,
            ),
            (failing, "Redis failed to save its data to disk.", "Check the server's log and free space."),
            (_evicts(info), "Redis may evict jobs when it reaches a memory limit.", _KEEP_KEYS),
            (
                "aof_enabled" not in info,
                "Redis does not tell whether it persists or evicts keys.",
                "Allow the INFO command for this user.",
            ),
        ]
        return [Risk(problem, advice) for found, problem, advice in checks if found]

    def _version(self, call: Call) -> str | None:
        expected = self._existed  # read first: another thread may be creating the store right now
        version: str | None = call(("GET", self._marker))
        if version is None and expected:
            self._vanished = True
        return version


def _evicts(info: dict[str, str]) -> bool:
    # The volatile-* policies take only keys that expire, and ours never do.
    return info.get("maxmemory_policy", "").startswith("allkeys")


def _info(call: Call, section: str) -> dict[str, str]:
    """Hosted servers often disable CONFIG, but seldom INFO. Without it the answer is empty."""
    try:
        lines = call(("INFO", section)).splitlines()
    except (ResponseError, Refused):
        return {}
    return dict(line.split(":", 1) for line in lines if ":" in line)
