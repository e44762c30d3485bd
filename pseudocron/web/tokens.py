"""Signed tokens that can end before they expire: one by being spent, and all by being revoked.

The time of the last revocation is the `at` of the secret's record, so that the two are copied together. A
token carries that time as it was when the token was issued. One that carries none was issued by an older
release, before any revocation.
"""

import secrets
import threading
import time
from typing import NamedTuple

from pseudocron.model import lanes
from pseudocron.model.record import SECOND, digest, new_id, to_body
from pseudocron.site.signing import SECRET_KEY
from pseudocron.site.site import Site
from pseudocron.stores.transaction import Transaction, transact

_CLOCK_MARGIN = 86_400  # seconds; a token expires by a host's clock, and its record by the store's


class Token(NamedTuple):
    """A token whose signature is good, and that has not expired."""

    spent_key: str
    expires: int  # Unix seconds
    revocation: int
    data: str


def issue(site: Site, purpose: str, lifetime: float, data: str = "") -> str:
    """`data` travels in the clear: up to 160 letters, digits, `_` and `-`."""
    signer = site.signer
    signer.load()
    return signer.sign(purpose, lifetime, f"{_last_revocation(site)}-{secrets.token_hex(8)}-{data}")


def read(site: Site, purpose: str, text: str, *, patient: bool = False) -> Token | None:
    """Checks only the signature and the expiry, so that a stranger causes no reads."""
    signed = site.signer.verify(purpose, text, patient=patient)
    if signed is None:
        return None
    revocation, _, data = signed.split("-", 2) if "-" in signed else ("0", "", "")
    return Token(f"spent:{digest(text)}", int(text.partition(".")[0]), int(revocation), data)


def is_live(site: Site, token: Token) -> bool:
    """False if it is spent or revoked."""
    return _is_live(Transaction(site.store), token)


def _is_live(transaction: Transaction, token: Token) -> bool:
    transaction.load([SECRET_KEY, token.spent_key])
    secret = transaction.get(SECRET_KEY)
    revoked = secret is not None and token.revocation < secret.at
    return not revoked and not transaction.get(token.spent_key)


def spend(site: Site, token: Token) -> bool:
    """End one token. True for exactly one caller, and only if it was live."""
    mark = to_body(new_id())

    def change(transaction: Transaction) -> bool:
        if not _is_live(transaction, token):
            spent = transaction.get(token.spent_key)
            return spent is not None and spent.body == mark  # by a try whose reply was lost
        if secret := transaction.get(SECRET_KEY):
            # Touching the secret makes this write conflict with a revocation at the same moment. It also
            # lets the write into a full Redis, which refuses one that only creates records.
            transaction.touch(secret)
        kept_for = int(token.expires - time.time() + _CLOCK_MARGIN) * SECOND
        transaction.put(token.spent_key, lanes.EXPIRING, site.now() + kept_for, mark)
        return True

    return transact(site.store, change)


def revoke_all(site: Site) -> None:
    """End every token that has been issued. Loopbacks sign their own, and go on working."""

    def change(transaction: Transaction) -> None:
        if secret := transaction.get(SECRET_KEY):
            transaction.put(SECRET_KEY, secret.lane, max(site.now(), secret.at + 1), secret.body)

    transact(site.store, change)


def _last_revocation(site: Site) -> int:
    secret = site.store.get([SECRET_KEY]).get(SECRET_KEY)
    return secret.at if secret else 0


class Revocations:
    """The last revocation that this process knows of, for requests that must not wait for the store."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._known = 0
        self._reading = threading.Lock()

    def has_ended(self, token: Token, wait: float | None) -> bool:
        """Whether the token is revoked.

        A thread asks the store. If that takes over `wait` seconds, the last answer counts. With None, this
        thread asks, however long it takes.
        """
        if token.revocation >= self._known and self._reading.acquire(blocking=False):
            if wait is None:
                self._read()
            else:
                thread = threading.Thread(target=self._read, name="pseudocron-revocations", daemon=True)
                thread.start()
                thread.join(wait)
        return token.revocation < self._known

    def _read(self) -> None:
        found = self._site.log.guard("look for revoked tokens", lambda: _last_revocation(self._site))
        self._known = found or self._known
        self._reading.release()


def mac(site: Site, purpose: str, text: str) -> str:
    return site.signer.mac(purpose, text)
