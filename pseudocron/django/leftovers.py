"""Refusing to start while unfinished jobs wait in a store that the project used before."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from pseudocron.admin.copying import RECEIPTS, UNFINISHED, receipt_mark
from pseudocron.model.errors import SettingsError, StoreError, StoreMissing
from pseudocron.runtime import Runtime
from pseudocron.site import hosts
from pseudocron.site.site import instance_folder
from pseudocron.stores import open_store
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import each_record


def refuse(runtime: Runtime, named: Any) -> None:
    """Raise if an earlier default store holds unfinished jobs that were not copied to the present one.

    `named` is the `store` setting. If it is a relative path, it has moved with the instance folder.
    """
    folders = list(dict.fromkeys([instance_folder(None), runtime.instance]))
    if named and not str(named).startswith(("sqlite:", "file:")):
        return
    target = runtime.settings.store or hosts.default_store(runtime.instance, False)
    with closing(_for_reading(runtime, target, runtime.instance)) as current:
        for folder in folders:
            if earlier := named or _default_in(folder):
                with closing(_for_reading(runtime, earlier, folder)) as old:
                    _refuse_one(runtime, old, current, str(target))


def _refuse_one(runtime: Runtime, old: Store, current: Store, target: str) -> None:
    try:
        if _same_place(old, current) or not (keys := list(_unfinished(old))):
            return
        copied = _copied_to(current)
    except StoreError as error:  # a database that is not up yet must not keep the site down
        runtime.log(logging.WARNING, "Cannot look for jobs left behind in %s: %s", old.location, error)
        return
    if left := sum(receipt_mark(key) not in copied for key in keys):
        to = target if target.startswith("django://") else current.location
        raise SettingsError(
            f"pseudocron now keeps its jobs in {current.location}, and {left:,} unfinished would be left "
            f"behind in {old.location}. Stop the site, then run: python manage.py cron copy-store "
            f"{shlex.quote(old.location)} {shlex.quote(to)}\nTo go on using the old store, name it as "
            '"store" in PSEUDOCRON.'
        )


def _same_place(old: Store, current: Store) -> bool:
    """A deploy's folder is often reached through a link."""
    one, other = (Path(store.location.partition("://")[2]).resolve() for store in (old, current))
    return one == other


def _default_in(folder: Path) -> str | None:
    return hosts.default_store(folder, False) if (folder / "pseudocron").is_dir() else None


def _for_reading(runtime: Runtime, target: Any, folder: Path) -> Store:
    store = open_store(target, runtime.settings.namespace, folder)
    store.create = False
    store.read_older_format()
    return store


def _unfinished(store: Store) -> Iterator[str]:
    try:
        names = [name for prefix in UNFINISHED for name in store.lanes(prefix)]
    except StoreMissing:
        return
    for record in each_record(store, names, payloads=False):
        yield record.key


def _copied_to(store: Store) -> set[str]:
    """`copy-store` leaves its source as it is, so only its receipts tell that it has run."""
    try:
        receipts = list(each_record(store, [RECEIPTS]))
    except StoreMissing:
        return set()
    return {mark for one in receipts for mark in msgspec.json.decode(one.body, type=list[str])}
