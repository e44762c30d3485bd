"""Telling whether a job's SQLAlchemy session has writes that it has not committed.

This is imported only once the app has imported SQLAlchemy's ORM. Its listeners do nothing outside a job.
"""

import asyncio
import re
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet, ref

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from pseudocron.context import running
from pseudocron.util.coroutines import in_loop

# For SQL that is given as text: after any comments, a statement that writes, or a WITH that holds one.
_WRITE = re.compile(
    r"""(?: \s | --[^\n]* | /\*.*?\*/ )*+
    (?: (insert|update|delete|replace|merge)\b
      | with\b .*? \b( (insert|merge)\s+into | delete\s+from | update(\s+\S+){1,3}\s+set )\b )""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)

# For each context and not for each job, so that steps which run side by side do not see each other's.
_begun: ContextVar[tuple[ref[SessionTransaction], ...]] = ContextVar("pseudocron.transactions", default=())
_written: WeakSet[SessionTransaction] = WeakSet()


def has_uncommitted_writes() -> bool:
    references = _begun.get()
    if (attempt := running.get()) and attempt.transactions:
        # A task has a context of its own. What it has left open on ending belongs to the whole job.
        references += tuple(reference for reference, task in attempt.transactions if not task or task.done())
    transactions = filter(None, map(_if_open, references))
    return any(one in _written or _has_unflushed_changes(one.session) for one in transactions)


def note_enqueue(session: Session) -> None:
    """A job that waits for the session's commit is lost with a rollback, as a write is."""
    if transaction := session.get_transaction():
        _written.add(transaction)


def _if_open(reference: ref[SessionTransaction]) -> SessionTransaction | None:
    transaction = reference()
    return transaction if transaction and transaction.session.get_transaction() is transaction else None


def _has_unflushed_changes(session: Session) -> bool:
    return bool(session.new or session.deleted) or any(map(session.is_modified, session.dirty))


@event.listens_for(Session, "after_transaction_create")
def _note_transaction(_session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent or not (attempt := running.get()):
        return
    _begun.set((*filter(_if_open, _begun.get()), ref(transaction)))
    task = asyncio.current_task() if in_loop() else None
    # Before the handler, as in a dependency, this may be another thread. Its transaction is the whole job's.
    if task or not attempt.callback:
        still_open = [pair for pair in attempt.transactions or () if _if_open(pair[0])]
        attempt.transactions = [*still_open, (ref(transaction), task)]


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
