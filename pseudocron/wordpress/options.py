"""Options and transients: values under a name, some of which expire. Named locks are kept the same way."""

import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pseudocron.args.values import decode, encode
from pseudocron.jobs.job import Job
from pseudocron.jobs.pruning import delete_expired
from pseudocron.model import lanes
from pseudocron.model.checks import Span, check_name, to_span
from pseudocron.model.errors import InvalidInput, StoreError
from pseudocron.model.record import FOREVER
from pseudocron.site.site import Site
from pseudocron.stores.transaction import Transaction, each_record, transact

OPTION = "option:"
TRANSIENT = "transient:"
LOCK = "lock:"

_TIDY_ONE_IN = 50
_dice = random.SystemRandom()  # leaves the app's seeded sequence alone


def read(site: Site, key: str) -> str | None:
    record = site.store.get([key]).get(key)
    return record.body if record and record.at > site.now() else None


def swap(site: Site, key: str, when: Callable[[str | None], bool], body: str | None, ttl: int = 0) -> bool:
    """If `when` accepts the present value (None if absent or expired), replace it; with None, delete it."""

    def change(transaction: Transaction) -> bool:
        record, now = transaction.get(key), site.now()
        if not when(record.body if record and record.at > now else None):
            return False
        if body is None:
            transaction.delete(key)
        elif ttl:
            transaction.put(key, lanes.EXPIRING, now + ttl, body)
        else:
            transaction.put(key, lanes.OPTIONS, FOREVER, body)
        return True

    changed = transact(site.store, change)
    # Writers pay for pruning, as a site that runs no jobs has no runner to do it.
    if changed and ttl and not _dice.randrange(_TIDY_ONE_IN):
        with suppress(StoreError):
            transact(site.store, partial(delete_expired, site.now()))
    return changed


QUEUE_OPTION = "my_task_queue"


def _option(name: str) -> str:
    if name == QUEUE_OPTION:
        raise InvalidInput(
            f"{QUEUE_OPTION} can only be read, since rewriting it would lose tasks that others add "
            "meanwhile. Add a task with add_task_to_queue, and remove one with job.cancel()."
        )
    return OPTION + check_name(name, "an option's name")


def _transient(name: str) -> str:
    return TRANSIENT + check_name(name, "a transient's name")


def _read(site: Site, key: str, default: Any) -> Any:
    body = read(site, key)
    return default if body is None else decode(body)


def _waiting_tasks(site: Site) -> list[dict[str, Any]]:
    names = [lane for prefix in lanes.STATES["waiting"] for lane in site.store.lanes(prefix)]
    jobs = (Job(site, record) for record in each_record(site.store, names, page=1000))
    tasks = sorted((job for job in jobs if not job.data.spread), key=lambda job: job.priority)
    return [{"task_name": job.name, "task_args": job.args} for job in tasks]


def get_option(site: Site, name: str, default: Any = None) -> Any:
    """An option's value. `my_task_queue` reads as the waiting tasks, by priority and then due time."""
    return _waiting_tasks(site) if name == QUEUE_OPTION else _read(site, _option(name), default)


def add_option(site: Site, name: str, value: object = "") -> bool:
    """Set an option unless it exists. Of several callers at once, one gets True."""
    return swap(site, _option(name), lambda old: old is None, encode(value, "value"))


def update_option(site: Site, name: str, value: object) -> bool:
    """Set an option. False if it had this value already."""
    body = encode(value, "value")
    return swap(site, _option(name), lambda old: old != body, body)


def delete_option(site: Site, name: str) -> bool:
    """False if there was no such option."""
    return swap(site, _option(name), lambda old: old is not None, None)


def get_transient(site: Site, name: str, default: Any = None) -> Any:
    """A transient's value, or `default` once it has expired."""
    return _read(site, _transient(name), default)


def set_transient(site: Site, name: str, value: object, expiration: Span = 0) -> bool:
    """Keep a value for a span of time; with 0, for good."""
    return swap(
        site, _transient(name), lambda _: True, encode(value, "value"), to_span(expiration, "expiration")
    )


def delete_transient(site: Site, name: str) -> bool:
    """False if there was no such transient, or it had expired."""
    return swap(site, _transient(name), lambda old: old is not None, None)
