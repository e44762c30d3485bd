"""Tokens with a purpose and an expiry, signed with a secret that the store keeps."""

import hashlib
import hmac
import re
import secrets
import threading
import time
from collections.abc import Callable

import msgspec

from pseudocron.log import Log
from pseudocron.model import lanes
from pseudocron.model.errors import StoreError
from pseudocron.model.record import Record, new_rev, to_body
from pseudocron.stores.protocol import Store

SECRET_KEY = "secret"
WAIT = 1.0  # seconds that requests wait for one try at reading the secret
REST = 5.0  # seconds between tries
_TOKEN = re.compile(r"([0-9]{1,12})\.([\w-]{0,200})\.([0-9a-f]{64})", re.ASCII)


class Signer:
    """Signs and checks tokens; one per process. Expiry follows this host's clock, so it needs no store."""

    def __init__(self, get_store: Callable[[], Store], log: Log) -> None:
        self._get_store, self._log = get_store, log
        self._secret = b""
        self._loading = threading.Lock()
        self._loaded = threading.Event()
        self._retry_at = self._wait_until = 0.0

    @property
    def ready(self) -> bool:
        """Whether signing and checking need no I/O."""
        return bool(self._secret)

    def load(self) -> bytes:
        store = self._get_store()
        while not self._secret:
            if found := store.get([SECRET_KEY]).get(SECRET_KEY):
                self._secret = msgspec.json.decode(found.body, type=str).encode()
            else:
                store.write(
                    [Record(SECRET_KEY, lanes.KEPT, 0, to_body(secrets.token_hex(32)))], [], [], new_rev()
                )
        self._loaded.set()
        return self._secret

    def mac(self, purpose: str, text: str) -> str:
        return hmac.new(self.load(), f"{purpose}\0{text}".encode(), hashlib.sha256).hexdigest()

    def sign(self, purpose: str, lifetime: float, data: str = "") -> str:
        """`data` travels in the clear: up to 200 letters, digits, `_` and `-`."""
        text = f"{int(time.time() + lifetime)}.{data}"
        return f"{text}.{self.mac(purpose, text)}"

    def verify(self, purpose: str, token: str, *, patient: bool = False) -> str | None:
        """The token's data, or None if it is not good.

        Only the first well-formed, unexpired token in a process can cause I/O. If the secret does not
        come soon this raises `StoreError`, unless it is `patient`, as a host without threads must be.
        """
        match = _TOKEN.fullmatch(token)
        if not match or int(match[1]) < time.time():
            return None
        if not self._secret:
            self.load() if patient else self._load_aside()
        return (
            match[2] if hmac.compare_digest(match[3], self.mac(purpose, f"{match[1]}.{match[2]}")) else None
        )

    def _load_aside(self) -> None:
        """On a thread, so that a store that hangs does not hold a worker."""
        if time.monotonic() >= self._retry_at and self._loading.acquire(blocking=False):
            self._wait_until = time.monotonic() + WAIT
            threading.Thread(target=self._try_load, name="pseudocron-secret", daemon=True).start()
        if not self._loaded.wait(self._wait_until - time.monotonic()):
            raise StoreError("The store is not answering, so signatures cannot be checked")

    def _try_load(self) -> None:
        self._log.guard("read the site's secret", self.load)
        self._retry_at = time.monotonic() + REST
        self._loading.release()
