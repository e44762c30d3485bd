"""Telling whether a job's SQLAlchemy session has writes that it has not committed.

This is imported only once the app has imported SQLAlchemy's ORM. Its listeners do nothing outside a job.
"""

import re
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet, ref

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from pseudocron.context import running

_WRITE = re.compile(r"\s*(insert|update|delete|replace|merge)\b", re.IGNORECASE)  # for SQL given as text

# For each context and not for each job, so that steps which run side by side do not see each other's.
_begun: ContextVar[tuple[ref[SessionTransaction], ...]] = ContextVar("pseudocron.transactions", default=())
_written: WeakSet[SessionTransaction] = WeakSet()


def has_uncommitted_writes() -> bool:
    return bool(_begun.get()) and any(
        transaction in _written or _has_unflushed_changes(transaction.session)
        for transaction in _open_transactions()
    )


def _open_transactions() -> list[SessionTransaction]:
    known = (reference() for reference in _begun.get())
    return [one for one in known if one and one.session.get_transaction() is one]


def _has_unflushed_changes(session: Session) -> bool:
    return bool(session.new or session.deleted) or any(map(session.is_modified, session.dirty))


@event.listens_for(Session, "after_transaction_create")
def _note_transaction(_session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and running.get():
        _begun.set(tuple(map(ref, (*_open_transactions(), transaction))))


@event.listens_for(Session, "after_begin")
def _watch_connection(_session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.parent or not running.get():
        return
    if connection.get_execution_options().get("isolation_level", connection.default_isolation_level) == (
        "AUTOCOMMIT"
    ):
        return
    reference = ref(transaction)

    @event.listens_for(connection, "after_cursor_execute", named=True)
    def note_write(statement: str, context: Any, **_: object) -> None:
        writes = context is not None and (context.isinsert or context.isupdate or context.isdelete)
        if (writes or _WRITE.match(statement)) and (watched := reference()):
            _written.add(watched)
