"""Making a job's writes to a Django project's SQLite database give way to pages.

With Django's default settings, a transaction that has read cannot wait for the write lock. If a job is
waiting for that lock too, the page fails at once with "database is locked". So a job does not queue for the
lock: it asks again and again, until no other connection has a transaction open.
"""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

_PAUSE = 0.01  # seconds


def is_needed(database: dict[str, Any]) -> bool:
    """A project that has chosen a `transaction_mode` has seen to this itself."""
    return "sqlite" in database["ENGINE"] and not database["OPTIONS"].get("transaction_mode")


def give_way(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    """For a connection's `execute_wrapper`."""
    driver, verb = context["connection"].connection, sql.lstrip()[:6].upper()
    if driver.in_transaction or verb not in ("BEGIN", "INSERT", "UPDATE", "DELETE") or not _lock(driver):
        return execute(sql, params, many, context)
    if verb == "BEGIN":  # a job's transaction may be long, so it must not keep readers out
        driver.execute("ROLLBACK")
        return execute(sql, params, many, context)
    # This keeps the lock to the end of the next statement, so that no page begins in between.
    for statement in "PRAGMA locking_mode = EXCLUSIVE", "COMMIT", "PRAGMA locking_mode = NORMAL":
        driver.execute(statement).fetchall()
    try:
        return execute(sql, params, many, context)
    except BaseException:
        with suppress(sqlite3.Error):  # the statement may not have reached the file
            driver.execute("PRAGMA schema_version").fetchall()
        raise


def _lock(driver: sqlite3.Connection) -> bool:
    """Begin an exclusive transaction. False if that took longer than the connection's own time limit."""
    [(milliseconds,)] = driver.execute("PRAGMA busy_timeout").fetchall()
    deadline = monotonic() + milliseconds / 1000
    driver.execute("PRAGMA busy_timeout = 0")
    try:
        while True:
            try:
                driver.execute("BEGIN EXCLUSIVE")
                return True
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                    return False
            sleep(_PAUSE)
    finally:
        driver.execute(f"PRAGMA busy_timeout = {milliseconds}")
