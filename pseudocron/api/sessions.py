"""Tying an enqueue to the caller's transaction. Django's side of this is in django/transactions.py."""

import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from pseudocron import context
from pseudocron.api import eager
from pseudocron.jobs import enqueue
from pseudocron.jobs.job import Job
from pseudocron.model.errors import InvalidInput, PseudoCronError
from pseudocron.model.job import JobData
from pseudocron.model.record import Record
from pseudocron.runtime import Runtime
from pseudocron.site import signals
from pseudocron.site.settings import in_memory
from pseudocron.stores.preview import Preview, Unwritten
from pseudocron.stores.protocol import Store

_PENDING = "pseudocron.pending"


class Pending(Protocol):
    """What is to happen once a transaction commits."""

    # During the commit: for the key that an enqueue gave, that of the job which it has turned out to be.
    promised: dict[str, str]

    @property
    def unwritten(self) -> Unwritten:
        """What the calls that no rollback has discarded are expected to write."""

    def add(self, call: Callable[[], None]) -> None:
        """Put what the call is expected to write in `unwritten` first."""


class AsyncSessionInThread(NamedTuple):
    """What async_sessions.py makes of an `AsyncSession`, for the thread that enqueues."""

    session: Any  # its `sync_session`
    connection: Any  # for the store to join
    off_loop: Callable[[Callable[[], None]], None]  # makes a call in a thread, during `await commit()`


def insert_now(runtime: Runtime, data: JobData, drafts: list[Record], parents: list[str]) -> list[Job]:
    stored, cancelled = enqueue.insert(runtime.store, data, drafts, parents)
    jobs = _as_jobs(runtime, stored, drafts)
    _announce(runtime, data, jobs, cancelled)
    return jobs


def _release_after_request(runtime: Runtime, data: JobData, jobs: list[Job]) -> None:
    runtime.process.releaser.add([job.record for job in jobs if data.debounced or not job.duplicate], data)


def _announce(runtime: Runtime, data: JobData, jobs: list[Job], cancelled: list[Record]) -> None:
    """Call this once others can see the jobs."""
    if data.request_until:
        _release_after_request(runtime, data, jobs)
    else:
        runtime.notifier.notify()
    if signals.job_enqueued.receivers:
        for job in jobs:
            if not job.duplicate:
                runtime.process.reporter.signals.send(signals.job_enqueued, inline=True, job=job)
    if cancelled:
        runtime.announce_cancelled(cancelled)
    if runtime.test_eager:
        eager.run(runtime, jobs)


def insert_within(
    runtime: Runtime, given: object, data: JobData, drafts: list[Record], parents: list[str]
) -> list[Job]:
    session = _session(given, "session")
    if runtime.has_temporary_store or (runtime.testing and _is_in_memory(session)):
        return insert_at_commit(runtime, _pending(session), data, drafts, parents, as_joined=True)
    joined = given.connection if isinstance(given, AsyncSessionInThread) else session
    with runtime.store.join(joined) as store:
        return insert_joined(runtime, store, _pending(session), data, drafts, parents)


def insert_joined(
    runtime: Runtime, store: Store, pending: Pending, data: JobData, drafts: list[Record], parents: list[str]
) -> list[Job]:
    """`store` writes in the transaction that `pending` follows."""
    stored, cancelled = enqueue.insert(store, data, drafts, parents)
    jobs = _as_jobs(runtime, stored, drafts)
    pending.add(partial(_announce, runtime, data, jobs, cancelled))
    if data.request_until:
        _release_after_request(runtime, data, jobs)  # Django drops our callback if an earlier one raises
    return jobs


def _is_in_memory(session: Any) -> bool:
    from sqlalchemy.exc import UnboundExecutionError

    try:
        return in_memory(session.get_bind().engine)
    except UnboundExecutionError:
        return False


def insert_after(
    runtime: Runtime, given: object, data: JobData, drafts: list[Record], parents: list[str]
) -> list[Job]:
    if given is False:  # now, even inside one of Django's transactions
        return insert_now(runtime, data, drafts, parents)
    return insert_at_commit(runtime, _pending(_session(given, "on_commit")), data, drafts, parents)


def _as_jobs(runtime: Runtime, stored: list[Record], drafts: list[Record]) -> list[Job]:
    if len(stored) == 1:
        return [Job(runtime, stored[0], stored[0].key != drafts[0].key)]
    return [
        Job(runtime, record, record.key != draft.key) for record, draft in zip(stored, drafts, strict=True)
    ]


def insert_at_commit(
    runtime: Runtime,
    pending: Pending,
    data: JobData,
    drafts: list[Record],
    parents: list[str],
    *,
    as_joined: bool = False,
) -> list[Job]:
    """Returns the jobs that an enqueue would give now. The commit makes the enqueue, and updates them.

    `as_joined`: the store is a test's, and stands for one in the transaction's database.
    """
    unwritten, promised = pending.unwritten, pending.promised
    mark = unwritten.mark
    expected, _ = enqueue.insert(cast(Store, Preview(runtime.store, unwritten)), data, drafts, parents)
    jobs = _as_jobs(runtime, expected, drafts)

    def insert() -> None:
        awaited = list(dict.fromkeys(promised.get(key, key) for key in parents))
        stored, cancelled = enqueue.insert(runtime.store, data, drafts, awaited)
        for job, draft, record in zip(jobs, drafts, stored, strict=True):
            promised[job.record.key] = record.key
            Job.__init__(job, runtime, record, record.key != draft.key)
        _announce(runtime, data, jobs, cancelled)

    # A job that holds the unique key now may end before the commit, so a duplicate too is tried again.
    if unwritten.mark > mark or not as_joined:
        pending.add(insert)
    return jobs


def _session(given: object, option: str) -> Any:
    from sqlalchemy.orm import Session, scoped_session  # slow to import, and most apps never need it

    if isinstance(given, AsyncSessionInThread):
        _pending(given.session).make_call = given.off_loop
        return given.session
    session = given() if isinstance(given, scoped_session) else given
    if hasattr(session, "stream_scalars"):
        raise InvalidInput(f"{option}= has an AsyncSession, which needs `await`: use aenqueue or its like")
    if not isinstance(session, Session):
        raise InvalidInput(
            f"{option}= takes a SQLAlchemy Session, such as db.session, not {type(given).__name__}"
        )
    return session


def _pending(session: Any) -> "_Pending":
    if _PENDING not in session.info:
        session.info[_PENDING] = _Pending(session)
    return session.info[_PENDING]  # type: ignore[no-any-return]


class _Action(NamedTuple):
    transaction: Any  # the session's transaction or savepoint, whose rollback discards the action
    call: Callable[[], None]
    mark: int  # of `unwritten`, with what the call is expected to write


class _Pending:
    """What is to happen once a session's outermost transaction commits."""

    def __init__(self, session: Any) -> None:
        from sqlalchemy import event

        self.actions: list[_Action] = []
        self._session = weakref.proxy(session)  # which holds this
        self.promised: dict[str, str] = {}
        self.unwritten = Unwritten()
        self.make_call: Callable[[Callable[[], None]], None] = operator.call
        self._committed = False
        event.listen(session, "after_commit", self._commit)
        event.listen(session, "after_transaction_end", self._end)

    def add(self, call: Callable[[], None]) -> None:
        session: Any = self._session
        transaction = session.get_nested_transaction() or session.get_transaction() or session.begin()
        self.actions.append(_Action(transaction, call, self.unwritten.mark))
        if context.running.get():  # the import adds listeners to every session, which only a job needs
            from pseudocron.frameworks.sqlalchemy import note_enqueue

            note_enqueue(session)

    def _commit(self, session: Any) -> None:
        self._committed = True  # a savepoint's release counts too; `_end` follows at once and tells which

    def _end(self, session: Any, transaction: Any) -> None:
        if transaction.parent and not transaction.nested:
            return  # a flush
        committed, self._committed = self._committed, False
        own = [action for action in self.actions if action.transaction is transaction and committed]
        self.actions = [action for action in self.actions if action.transaction is not transaction]
        if transaction.parent:
            self.actions += [action._replace(transaction=transaction.parent) for action in own]
        self.unwritten.roll_back(max((action.mark for action in self.actions), default=0))
        if transaction.parent:
            return
        self.promised = {}
        errors = []
        for action in own:
            try:
                self.make_call(action.call)
            except PseudoCronError as error:  # the other jobs are still owed
                errors.append(error)
        if errors:
            errors[0].add_note("The session has committed, but a job given with on_commit= was not added.")
            raise errors[0]
