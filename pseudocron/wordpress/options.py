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
_dice = random.SystemRandom()  # `random` itself would disturb an app that has seeded it

QUEUE_OPTION = "my_task_queue"


def _stored_text(site: Site, key: str) -> str | None:
    record = site.read_for_app(lambda store: store.get([key])).get(key)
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

    def tidy(changed: bool) -> None:
        # A site that runs no jobs has no runner to delete expired values, so now and then a writer does.
        if changed and ttl and not _dice.randrange(_TIDY_ONE_IN):
            with suppress(StoreError):
                transact(site.store, partial(delete_expired, site.now()))

    # A lock is there to keep others out now, so it never waits for the app's transaction.
    write = partial(Site.write_for_app, site) if key.startswith(LOCK) else site.write_for_app
    return write(lambda store: transact(store, change), tidy)


def _option_key(name: str) -> str:
    if name == QUEUE_OPTION:
        raise InvalidInput(
            f"{QUEUE_OPTION} can only be read, since rewriting it would lose tasks that others add "
            "meanwhile. Add a task with add_task_to_queue, and remove one with job.cancel()."
        )
    return OPTION + check_name(name, "an option's name")


def _transient_key(name: str) -> str:
    return TRANSIENT + check_name(name, "a transient's name")


def _read_value(site: Site, key: str, default: Any) -> Any:
    body = _stored_text(site, key)
    return default if body is None else decode(body)


def _waiting_tasks(site: Site) -> list[dict[str, Any]]:
    names = [lane for prefix in lanes.STATES["waiting"] for lane in site.store.lanes(prefix)]
    jobs = (Job(site, record) for record in each_record(site.store, names, page=1000))
    tasks = sorted((job for job in jobs if not job.data.spread), key=lambda job: job.priority)
    return [{"task_name": job.name, "task_args": job.args} for job in tasks]


def get_option(site: Site, name: str, default: Any = None) -> Any:
    """An option's value, or `default`. Every call reads the store.

    The name `my_task_queue` gives the waiting tasks, by priority and then due time.
    """
    return _waiting_tasks(site) if name == QUEUE_OPTION else _read_value(site, _option_key(name), default)


def add_option(site: Site, name: str, value: object = "") -> bool:
    """Set an option unless it exists. Of several callers at once, one gets True."""
    return swap(site, _option_key(name), lambda old: old is None, encode(value, "value"))


def update_option(site: Site, name: str, value: object) -> bool:
    """Set an option to any value that args can be. False if it had this value already."""
    body = encode(value, "value")
    return swap(site, _option_key(name), lambda old: old != body, body)


def delete_option(site: Site, name: str) -> bool:
    """Delete an option. False if there was none."""
    return swap(site, _option_key(name), lambda old: old is not None, None)


def get_transient(site: Site, name: str, default: Any = None) -> Any:
    """A transient's value, or `default` once it has expired."""
    return _read_value(site, _transient_key(name), default)


def set_transient(site: Site, name: str, value: object, expiration: Span = 0) -> bool:
    """Keep a value for `expiration` (seconds or a timedelta), or with 0 for good. Returns True."""
    return swap(
        site, _transient_key(name), lambda _: True, encode(value, "value"), to_span(expiration, "expiration")
    )


def delete_transient(site: Site, name: str) -> bool:
    """Delete a transient. False if there was none, or it had expired."""
    return swap(site, _transient_key(name), lambda old: old is not None, None)
