"""Pauses: records that keep runners from claiming the jobs of a hook or a queue.

The end of a pause is noted too, so that health does not count the time spent paused as overdue.
"""

from collections.abc import Collection
from typing import Literal

from pseudocron.jobs.changes import change_for_app
from pseudocron.jobs.outcomes import hold_key
from pseudocron.model import lanes
from pseudocron.model.record import SECOND, to_body
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import Transaction

_KEPT_FOR = 7 * 86_400 * SECOND


def set_paused(site: Site, kind: Literal["hook", "queue"], name: str, paused: bool) -> bool:
    """False if it was that way already."""
    names = registry.names_of(name) if kind == "hook" else [name]
    keys = [f"paused:{kind}:{one}" for one in names]

    def change(transaction: Transaction) -> bool:
        transaction.load(keys)
        if any(map(transaction.get, keys)) == paused:
            return False
        if paused:
            transaction.put(keys[0], lanes.name(lanes.PAUSED, kind, names[0]), site.now(), "{}")
            return True
        for key, one in zip(keys, names, strict=True):
            transaction.delete(key)
            _note_resume(transaction, kind, one, site.now())
        return True

    return change_for_app(site, change)


def end_hold(site: Site, limit: str) -> bool:
    """End what `Retry(hold=)` began. False if the limit was not held."""

    names = next((one.names for _, one in registry.limits() if limit in one.names), [limit])

    def change(transaction: Transaction) -> bool:
        holds = [one for one in map(transaction.get, map(hold_key, names)) if one and one.at > site.now()]
        for hold in holds:
            transaction.put(hold.key, hold.lane, site.now(), hold.body)
        return bool(holds)

    return change_for_app(site, change)


def _key(kind: str, name: str) -> str:
    return f"resumed:{kind}:{name}"


def _note_resume(transaction: Transaction, kind: str, name: str, now: int) -> None:
    transaction.get(_key(kind, name))
    transaction.put(_key(kind, name), lanes.EXPIRING, now + _KEPT_FOR, to_body(now))


def last_resumes(store: Store, subjects: Collection[tuple[str, str]]) -> dict[tuple[str, str], int]:
    """For each ("hook" or "queue", name) that was resumed lately: when."""
    by_key = {_key(*subject): subject for subject in subjects}
    return {by_key[key]: int(record.body) for key, record in store.get(list(by_key)).items()}
