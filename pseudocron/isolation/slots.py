"""A machine's places for job processes. Each is the key of a lease.

A web worker reserves one before it starts a process, so that the others see that process while it loads the
app. A reservation is short and renewed, so one that a stop leaves behind is soon free.
"""

import socket

from pseudocron.jobs.snapshot import LeaseData, read_lease
from pseudocron.model import lanes
from pseudocron.model.record import SECOND, to_body
from pseudocron.site.site import Site
from pseudocron.stores.transaction import Transaction, transact

RESERVED_SECONDS = 5.0


def slot_keys(pool: str, processes: int) -> list[str]:
    return [f"process:{pool}:{number}" for number in range(processes)]


def store_address(site: Site) -> list[str]:
    return [site.store.location, site.settings.namespace]


def reserve(site: Site, keys: list[str], token: str, pool: str, *, has_loaded: bool = False) -> str:
    """The key that is now reserved for this token, or nothing if all are taken.

    A process that `has_loaded` the app may take the place of one that has not.
    """

    def change(transaction: Transaction) -> str:
        transaction.load(keys)
        leases = {key: read_lease(record.body) for key in keys if (record := transaction.get(key))}
        choices = [key for key, lease in leases.items() if lease.token == token]
        choices += [key for key in keys if key not in leases]
        choices += [key for key, lease in leases.items() if has_loaded and lease.starting_in]
        if not choices:
            return ""
        now = site.now()
        data = LeaseData(token, "process", socket.gethostname(), 0, now, 1, starting_in=pool)
        transaction.put(choices[0], lanes.RUNNERS, now + int(RESERVED_SECONDS * SECOND), to_body(data))
        return choices[0]

    return transact(site.store, change)


def renew(site: Site, key: str, token: str) -> bool:
    """False if the store has no such reservation, as once the process has made it its lease."""

    def change(transaction: Transaction) -> bool:
        record = transaction.get(key)
        if not record or (lease := read_lease(record.body)).token != token or not lease.starting_in:
            return False
        transaction.put(key, record.lane, site.now() + int(RESERVED_SECONDS * SECOND), record.body)
        return True

    return transact(site.store, change)
