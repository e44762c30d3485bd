"""The one shape in which every store keeps everything, the JSON body inside it, and ids."""

import hashlib
import random
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from pseudocron.util.per_process import PerProcess

SECOND = 1_000_000
# Later than any accepted time, and below 2**53, so that a Redis score holds it exactly.
FOREVER = 9_000_000_000 * SECOND

MAX_KEY_BYTES = 900
MAX_LANE_BYTES = 1400


class Record(msgspec.Struct, array_like=True, gc=False):
    """A value under a key, filed in one lane and ordered there by `(at, key)`.

    Keys and lanes are non-empty text without NUL. They compare exactly, as their UTF-8 bytes do.
    """

    key: str
    lane: str
    at: int  # microseconds since 1970, from 0 to FOREVER
    body: str  # JSON text, opaque to a store
    payload: str = ""  # JSON text or empty. Set at creation and never changed; may be a megabyte or two
    rev: int = 0  # a random token below 2**52 that every write replaces


_encode = msgspec.json.Encoder().encode


class Body(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, kw_only=True, gc=False):
    """Keeps the fields that this version does not know, since a newer one may share the store."""

    unknown: dict[str, Any] | None = None


Kind = TypeVar("Kind", bound=Body)


def reader(kind: type[Kind]) -> Callable[[str], Kind]:
    """A function that reads such a body, and raises `msgspec.DecodeError` if it is damaged."""
    decode = msgspec.json.Decoder(kind).decode
    names = set(kind.__struct_encode_fields__)

    def read(text: str) -> Kind:
        try:
            return decode(text)
        except msgspec.ValidationError:
            fields = msgspec.json.decode(text, type=dict[str, Any])
        body = msgspec.convert({name: value for name, value in fields.items() if name in names}, kind)
        body.unknown = {name: value for name, value in fields.items() if name not in names}
        return body

    return read


def to_body(value: object) -> str:
    if isinstance(value, Body) and value.unknown is not None:
        fields = msgspec.to_builtins(value)
        unknown = fields.pop("unknown")
        value = fields | unknown
    return _encode(value).decode()


class _Source:
    def __init__(self) -> None:
        self.node = secrets.token_hex(5)
        self.last = 0
        self.lock = threading.Lock()
        # Seeded by the system. Asking that for each revision would give up the GIL just before a write, and
        # the write would then wait for a batch of jobs in place of running beside it.
        self.random = random.Random()


_source = PerProcess(_Source)


def new_id(spare: int = 0) -> str:
    """An id that is never reused, and that sorts after every earlier id from this process.

    The `spare` ids that follow it, by `ids_from`, are the caller's too.
    """
    source = _source.get()
    stamp = time.time_ns() // 1000
    with source.lock:
        stamp = stamp if stamp > source.last else source.last + 1
        source.last = stamp + spare
    return f"{stamp:014x}{source.node}"


def ids_from(first: str, places: range) -> list[str]:
    stamp, node = int(first[:14], 16), first[14:]
    return [f"{stamp + place:014x}{node}" for place in places]


def is_from(first: str, count: int, one: str) -> bool:
    """Whether `one` is among the first `count` of `ids_from`."""
    return one[14:] == first[14:] and 0 <= int(one[:14], 16) - int(first[:14], 16) < count


def new_rev() -> int:
    return _source.get().random.getrandbits(52)


def digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=16).hexdigest()
