"""A write inside `atomic()` follows the transaction: an enqueue, an option, a cancellation and so on.

If the store is in the transaction's database, the write is a part of it. Otherwise the caller gets the answer
that the write would give now, and the write is made at the commit. Either way `on_commit` does the
bookkeeping, since Django discards its callbacks with their savepoints.

Django has no public view of a connection's blocks and callbacks. The functions at the end of this file are
the only ones that use its attributes, and only `_put_first` and `_watch_for_end_of_block` change one.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar, cast

from django.core.signals import request_finished
from django.db import connections

from pseudocron.api import sessions
from pseudocron.frameworks.django import own_blocks
from pseudocron.jobs.job import Job
from pseudocron.model.errors import InvalidInput, PseudoCronError
from pseudocron.model.job import JobData
from pseudocron.model.record import Record
from pseudocron.runtime import Runtime
from pseudocron.stores.preview import Preview, Unwritten
from pseudocron.stores.protocol import Store
from pseudocron.stores.sql.joined import DriverConnection

Result = TypeVar("Result")

# A TestCase never commits, so Django would never call these callbacks. We call each ourselves, once the
# outermost block that the code under test opened has ended.
_in_test_case: "list[_Callback]" = []


def insert(
    runtime: Runtime, in_database: bool, data: JobData, drafts: list[Record], parents: list[str]
) -> list[Job] | None:
    """None outside a transaction. `in_database`: outside tests, the store is one of `DATABASES`."""
    if not drafts or not (pending := _pending(runtime)):
        return None
    if runtime.testing and in_database:
        return pending.note(
            sessions.insert_at_commit(runtime, pending, data, drafts, parents, as_joined=True)
        )
    with ExitStack() as stack:
        if store := pending.join(stack):
            return pending.note(sessions.insert_joined(runtime, store, pending, data, drafts, parents))
    if not pending.will_commit:
        return None
    return pending.note(sessions.insert_at_commit(runtime, pending, data, drafts, parents))


def write(runtime: Runtime, work: Callable[[Store], Result], then: Callable[[Result], None]) -> Result:
    """`Site.write_for_app`. With the store elsewhere, `work` is called now and again at the commit."""
    if pending := _pending(runtime):
        with ExitStack() as stack:
            if store := pending.join(stack):
                result = work(store)
                pending.add(lambda: then(result))
                return result
    if not pending or not pending.will_commit:
        return Runtime.write_for_app(runtime, work, then)
    mark = pending.unwritten.mark
    result = work(cast(Store, Preview(runtime.store, pending.unwritten)))
    if pending.unwritten.mark > mark:
        pending.add(lambda: then(work(runtime.store)))
    return result


def read(runtime: Runtime, work: Callable[[Store], Result]) -> Result:
    """`Site.read_for_app`."""
    has_written = any(next(_callbacks(one), None) and not one.get_rollback() for one in _opened())
    if not has_written or not (pending := _pending(runtime)):
        return work(runtime.store)
    with ExitStack() as stack:
        return work(pending.join(stack) or cast(Store, Preview(runtime.store, pending.unwritten)))


def after_commit(runtime: Runtime, call: Callable[[], None]) -> None:
    """`Runtime.after_commit`."""
    if (pending := _pending(runtime)) and pending.will_commit:
        pending.add(call)
    else:
        call()


def uncommitted(job_id: str) -> Job | None:
    """A job that this thread's open transaction has queued."""
    for connection in connections.all(initialized_only=True):
        for callback in _callbacks(connection):
            for job in callback.action.jobs:
                if job.id == job_id:
                    return job
    return None


def commit_for_test_case(**_: object) -> None:
    """Django has no signal for the end of a block, so this is called whenever the store is used."""
    if not _in_test_case:
        return
    # Take them all first, since each call uses the store and so comes here again.
    ended = [one for one in _in_test_case if one.block_has_ended()]
    _in_test_case[:] = [one for one in _in_test_case if one not in ended]
    for callback in ended:
        if callback in _callbacks(callback.connection) and not callback.connection.get_rollback():
            callback()


def forget_test_case() -> None:
    for callback in _in_test_case:
        callback.called = True  # those of setUpTestData stay on the connection
    _in_test_case.clear()


def _opened() -> list[Any]:
    return [one for one in connections.all(initialized_only=True) if own_blocks(one)]


def _pending(runtime: Runtime) -> "_Pending | None":
    """None outside a transaction."""
    opened = _opened()
    for connection in opened:
        connection.validate_no_broken_transaction()
    return _Pending(runtime, opened) if opened else None


class _Transaction:
    """What the writes of one transaction share."""

    def __init__(self) -> None:
        self.unwritten = Unwritten()
        self.promised: dict[str, str] = {}
        self.errors: list[PseudoCronError] = []
        self.last: _Action | None = None


class _Pending:
    """One write's view of the open transactions, as `sessions.Pending`."""

    def __init__(self, runtime: Runtime, opened: list[Any]) -> None:
        self._runtime, self._opened = runtime, opened
        commit_for_test_case()
        earlier = next((callback for one in opened for callback in _callbacks(one)), None)
        self._transaction = earlier.action.transaction if earlier else _Transaction()
        self._action: _Action | None = None
        self.promised = self._transaction.promised
        self.unwritten = self._transaction.unwritten
        self.unwritten.roll_back(earlier.action.mark if earlier else 0)  # a savepoint may have been undone
        self._joined = False  # the write commits with the transaction, and its callback only announces it

    @property
    def will_commit(self) -> bool:
        return all(map(_will_commit, self._opened))

    def join(self, stack: ExitStack) -> Store | None:
        """The store inside the transaction, if it is in that database."""
        # Join only a lone transaction. With two, a job could commit and run before the other commits.
        if len(self._opened) > 1 or self._runtime.testing:
            return None
        [connection] = self._opened
        abandon = partial(connection.set_rollback, True)
        lent: Any = DriverConnection(
            connection.vendor, connection.connection, connection.Database.Error, abandon
        )
        try:
            store = stack.enter_context(self._runtime.store.join(lent))
        except InvalidInput:  # the store is elsewhere
            return None
        self._joined = True
        return store

    def add(self, call: Callable[[], None]) -> None:
        action = _Action(self._runtime, self._transaction, call, len(self._opened))
        self._action = self._transaction.last = action
        for connection in self._opened:
            callback = _Callback(action, connection)
            connection.on_commit(callback)
            if _is_in_test_case(connection):
                _in_test_case.append(callback)
                if self._runtime.test_eager:
                    _watch_for_end_of_block(connection)
            elif not self._joined:
                _put_first(connection, callback)

    def note(self, jobs: list[Job]) -> list[Job]:
        if self._action:
            self._action.jobs = jobs
        return jobs


class _Action:
    """A call that is made once each of the databases has committed."""

    def __init__(
        self, runtime: Runtime, transaction: _Transaction, call: Callable[[], None], databases: int
    ) -> None:
        self._runtime, self._call, self._databases = runtime, call, databases
        self.transaction, self.mark = transaction, transaction.unwritten.mark
        self.jobs: list[Job] = []

    def one_committed(self) -> None:
        self._databases -= 1
        if self._databases:
            return
        try:
            self._call()
        except PseudoCronError as error:
            # If this raised, Django would drop the later callbacks and their jobs. So the last one raises.
            lost = f"its job {self.jobs[0].name!r} was not added" if self.jobs else "one of its writes failed"
            error.add_note(f"The transaction has committed, but {lost}.")
            self._runtime.log(logging.ERROR, "The transaction has committed, but %s", lost, error=error)
            self.transaction.errors.append(error)

    def raise_errors(self) -> None:
        if self.transaction.errors and self is self.transaction.last and not self._databases:
            errors, self.transaction.errors = self.transaction.errors, []
            raise errors[0]


class _Callback:
    def __init__(self, action: _Action, connection: Any) -> None:
        self.action, self.connection = action, connection
        self.block = own_blocks(connection)[0]
        self.called = False

    def __call__(self) -> None:
        self.write()
        self.action.raise_errors()

    def write(self) -> None:
        if not self.called:  # a test's captureOnCommitCallbacks may call it too
            self.called = True
            self.action.one_committed()

    def block_has_ended(self) -> bool:
        return self.block not in own_blocks(self.connection)


def _is_in_test_case(connection: Any) -> bool:
    return bool(connection.atomic_blocks[0]._from_testcase)


def _watch_for_end_of_block(connection: Any) -> None:
    """Under `test_eager`, a job cannot wait for the next use of the store.

    Most blocks end with a statement, which releases their savepoint. One that has none is noticed at the next
    query, or at the end of the request.
    """
    request_finished.connect(commit_for_test_case)
    if _before_query not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _before_query)  # the app's own are popped from the end


def _before_query(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
    # Django discards a block's callbacks only after the statement that rolls it back.
    if _in_test_case and not _opened() and not str(sql).startswith("ROLLBACK TO"):
        commit_for_test_case()
    return execute(sql, params, many, context)


def _will_commit(connection: Any) -> bool:
    """With autocommit off, the outermost block does not commit, and Django may never call back."""
    return bool(connection.commit_on_exit)


def _callbacks(connection: Any) -> Iterator[_Callback]:
    """Ours that are still to be called, newest first."""
    for _, callback, _ in reversed(connection.run_on_commit):
        if isinstance(callback, _Callback) and not callback.called:
            yield callback


def _put_first(connection: Any, callback: _Callback) -> None:
    """Have a write to a store elsewhere made ahead of the app's callbacks, which keep their order.

    Django drops the callbacks that follow one that raises. It gives no other sign of a commit, so the write
    would be lost, and we could not tell that from a rollback.
    """

    def is_later(entry: tuple[set[str], Any, bool]) -> bool:
        return getattr(entry[1], "__func__", None) is not _Callback.write

    entries = connection.run_on_commit
    savepoints, _, robust = entries[-1]
    entries.insert(bisect_left(entries, True, key=is_later), (savepoints, callback.write, robust))
