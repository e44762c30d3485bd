"""Taking a job's steps: replaying what an earlier attempt stored, or else calling and storing.

A sleep and a wait are steps too. They end the attempt, and finish in a later one.
"""

import asyncio
import inspect
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, TypeVar

from pseudocron.args.converters import Converter
from pseudocron.args.results import result_converter
from pseudocron.attempt.calls import NO_CALL, Call, Surroundings, describe
from pseudocron.attempt.claim import Edit, RunningAttempt
from pseudocron.attempt.failures import causes, is_clean_exit
from pseudocron.attempt.order import StoredOrder
from pseudocron.attempt.replay import Replay, Use
from pseudocron.attempt.stored_errors import Rebuilder, raise_missing
from pseudocron.context import running
from pseudocron.jobs import steps
from pseudocron.jobs.job import decode_step_result, encode_step_result
from pseudocron.jobs.outcomes import Outcome
from pseudocron.jobs.steps import NO_MESSAGE, StepData
from pseudocron.jobs.transitions import Change, ExtraWrite
from pseudocron.model.errors import (
    Fail,
    InvalidInput,
    JobCancelled,
    JobStopped,
    JobTimedOut,
    LeaseLost,
    StepFailure,
    StepUnmatched,
    StoreError,
    Suspended,
    leaves,
)
from pseudocron.model.job import JobData, Wait
from pseudocron.model.record import FOREVER, Record
from pseudocron.site.registry import registry

Result = TypeVar("Result")

_PATIENCE = 600  # seconds for which a step waits for a store that is down
# Seconds for which a reading of the job's record counts as current. Python may hold a thread up for as
# long between a reading and the work that follows it.
_CURRENT = 0.005
_READ_AHEAD = 4_000_000  # characters of stored results that one read brings in
_UNKNOWN_SIZE = 20_000

_enclosing: ContextVar[Use | None] = ContextVar("pseudocron.step", default=None)  # whose function is running


class WaitTimedOut(TimeoutError, Fail):
    """Unless it is caught, the job fails at once: each further attempt would get the same answer."""


def steps_of(attempt: RunningAttempt) -> "Steps":
    attempt.steps = attempt.steps or Steps(attempt)
    found: Steps = attempt.steps
    return found


class Steps:
    """The steps of one attempt."""

    def __init__(self, attempt: RunningAttempt) -> None:
        self._attempt, self._claim = attempt, attempt.claim
        self._has_stored = attempt.claim.data.steps > 0
        self._labels = [one.label for one in registry.callbacks(registry.own_hook(attempt.claim.data.hook))]
        self._replay: Replay | None = None
        self._loading = threading.Lock()
        self._unread: dict[str, int] = {}  # the sizes of stored results by key, in the order of finishing
        self._results: dict[str, str] = {}
        self._positions: dict[str, int] = {}  # of the stored steps, by key
        self._orders: dict[asyncio.AbstractEventLoop, StoredOrder] = defaultdict(StoredOrder)
        self._rebuilder = Rebuilder()
        self._surroundings: dict[str, Surroundings] = {}  # by callback
        self._under_way = 0
        self._left_callback = ""  # the last to have returned or raised, after which it cancels nothing itself
        self._tasks: list[asyncio.Task[Any]] = []  # those that are in a step on a loop that others share
        self._ending: JobStopped | None = None  # how the attempt ends, whatever the handler catches
        self._has_ended = False
        self._waiter: object = None  # the task or thread that is in a sleep or a wait
        self._wait: Wait | None = None
        self._messages_seen = 0
        self._with_wait: ExtraWrite | None = None  # stored in the write that suspends the job
        self._new_children: Sequence[Record] = ()
        self._if_uncaught: list[tuple[BaseException, Use, ExtraWrite]] = []

    # What `CurrentJob` calls.

    def take(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if inspect.iscoroutinefunction(function):
            return self.take_async(name, function, args, kwargs)
        use, converter = self._match(name, function, args, kwargs)
        if use.key:
            return (
                self._replay_async(use, converter) if use.step.awaited else self._give_stored(use, converter)
            )
        self.refuse_open_transaction(use, "was not started")
        self._before_work()
        self._under_way += 1
        # A thread that the job starts has no context, so the function would not know its job.
        outer, job = _enclosing.set(use), running.set(self._attempt)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            if self._has_failed(use, error):
                raise
            result = None
        finally:
            running.reset(job)
            _enclosing.reset(outer)
            self._under_way -= 1
        if inspect.isawaitable(result):
            return self._run_async(use, converter, lambda: result)
        self.refuse_open_transaction(use, "ran, but was not stored")
        return self._keep(use, converter, result)

    def take_async(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        """The use is matched now and not when it is awaited, so that gathered steps keep their order."""
        use, converter = self._match(name, function, args, kwargs)
        if use.key:
            return self._replay_async(use, converter)
        return self._start_async(use, converter, partial(function, *args, **kwargs))

    def sleep(self, name: str, span: int) -> None:
        use = self.use(f"sleep {name}", NO_CALL)
        if not use.key:
            self._suspend_until_over(Wait(name, self._attempt.site.now() + span))
            self.store(use, "null", _end_wait)

    def wait_for(self, names: tuple[str, ...], timeout: int | None) -> tuple[str, Any]:
        """The name and value of the first message to come."""
        until = FOREVER if timeout is None else self._attempt.site.now() + timeout
        # Sorted, so that a deploy may list them in another order.
        wait = Wait(" or ".join(sorted(names)), until, True, names if len(names) > 1 else ())
        use = self.use(f"wait for {wait.name}", NO_CALL)
        payload = self.stored_result(use.key) if use.key else self._receive(use, wait)
        if use.step.timed_out:
            raise WaitTimedOut(f"{NO_MESSAGE} {wait.name!r}")
        return use.step.message or names[0], decode_step_result(self._attempt.site, use.step, payload)

    @contextmanager
    def only_wait(self, waiter: object) -> Iterator[None]:
        """A job stores one wait, so a second beside it would be ignored."""
        if self._waiter not in (None, waiter):
            self.end_with(
                StepFailure(
                    "A job cannot be in two sleeps, waits or maps at once. Await one after the other. For "
                    "the first of several messages, use await_for_any"
                )
            )
        self._waiter = waiter
        try:
            yield
        finally:
            if not self._ending:
                self._waiter = None

    # What a map calls, beside the other methods that have no underscore.

    def suspend(
        self, wait: Wait, write: ExtraWrite | None = None, children: Sequence[Record] = ()
    ) -> NoReturn:
        self.raise_if_ending()  # a second wait may have been refused meanwhile
        self._wait, self._with_wait, self._new_children = wait, write, children
        self.end_with(Suspended(wait.words))

    def if_uncaught(self, error: BaseException, use: Use, write: ExtraWrite) -> None:
        """Store `write` with the outcome if this error ends the attempt, or leads to the one that does."""
        self._if_uncaught.append((error, use, write))

    # What the chain and `perform` call.

    def load(self) -> Replay:
        """Read what earlier attempts stored, less the results."""
        if self._replay:
            return self._replay
        with self._loading:
            if self._replay is None:
                key, found = self._claim.record.key, []
                if self._has_stored:
                    found = self.patiently(
                        partial(steps.stored, self._attempt.site.store, key, results=False)
                    )
                stored = [(record.key, step) for record, step in found]
                self._unread = {
                    key: step.size or _UNKNOWN_SIZE for key, step in stored if not step.unfinished
                }
                self._positions = {record.key: record.at for record, _ in found}
                self._replay = Replay(key, stored, self._claim.data.approved_steps, self._labels or [""])
            return self._replay

    async def cancel_those_under_way(self) -> None:
        """`gather` leaves its other tasks running when one fails, and a shared loop outlives the attempt."""
        self._left_callback = self._attempt.callback
        if tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def raise_if_ending(self) -> None:
        """Raises at every call, so that neither a `finally` nor a bare `except` gets a job past a wait."""
        if self._ending:
            raise self._ending

    def real_ending(self, error: BaseException | None) -> BaseException | None:
        """What ends the attempt, given what the handler raised."""
        self._has_ended = True
        if isinstance(error, LeaseLost | JobCancelled):
            return error
        if self._ending and (error is None or not isinstance(self._ending, Suspended)):
            return self._ending
        # An `except` may have missed a replayed error for want of its class. A retry would rerun that step.
        if error and self._replay and (use := self._replay.replayed_failure(error)) and use.lost_class:
            return _incomplete_error(use, "its class, which is not loaded or cannot be made again")
        return error

    def add_to(self, outcome: Outcome, error: BaseException) -> None:
        """Complete the outcome of an attempt that did not succeed."""
        outcome.suspension, outcome.messages_seen = self._wait, self._messages_seen
        if isinstance(error, StepUnmatched):
            outcome.unmatched_step = error.key
        failed = bool(outcome.traceback) or outcome.kind == "retry"
        if outcome.kind == "suspended" and self._with_wait:
            outcome.extra, outcome.new_children = self._with_wait, self._new_children
        for raised, use, write in self._if_uncaught if failed else ():
            if any(raised is one for errors in causes(error) for one in errors):
                outcome.extra, outcome.failed_step = write, use.step.name
        if (replay := self._replay) is None:
            return
        # An error that comes in a group is itself what made a TaskGroup cancel its steps.
        if outcome.kind == "review" and not isinstance(error, BaseExceptionGroup):
            replay.keep_cancellations()
        raisers = replay.raisers_of(error)
        if raisers:
            outcome.failed_step = raisers[0].step.name  # of nested steps, the innermost
        if failed and not isinstance(error, StepFailure | WaitTimedOut | JobTimedOut):
            replay.forget(raisers or None)
        else:  # only a failure that the job did not catch, such as a NeedsReview from inside the step
            replay.forget([use for use in raisers if any(use.error is one for one in leaves(error))])
        outcome.unfinished_steps = replay.take_unsaved()

    # Matching.

    def _match(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Use, Converter]:
        label, converter = self._attempt.callback, result_converter(function)
        if label not in self._surroundings:
            self._surroundings[label] = Surroundings(self._claim.data.hook, label)
        call = describe(function, args, kwargs, self._surroundings[label], converter.converts)
        return self.use(name, call), converter

    def use(self, name: str, call: Call) -> Use:
        attempt = self._attempt
        self._raise_if_over()
        replay = self.load()
        attempt.raise_if_stopped()
        self.raise_if_ending()
        step = StepData(name, call=call.partial_digest, args=call.digest)
        if len(self._labels) > 1:
            step.callback = attempt.callback
        else:
            step.only_callback = attempt.callback
        try:
            use = replay.use(attempt.callback, step, call)
        except JobStopped as refusal:
            self.end_with(refusal)
        if outer := _enclosing.get():
            key = use.key.removesuffix(steps.UNFINISHED) or steps.key_of(self._claim.record.key, use.step)
            outer.step.inner.append(key)
        return use

    def _raise_if_over(self) -> None:
        """For a task or thread that the handler left behind."""
        if self._claim.outcome:
            raise LeaseLost("The attempt that this step belongs to has ended")

    def end_with(self, ending: JobStopped) -> NoReturn:
        self._ending = ending
        raise ending from None

    # Replaying.

    def _give_stored(self, use: Use, converter: Converter) -> Any:
        if use.step.error:
            error, has_own_class = self._rebuilder.rebuild(use.step.error, partial(self._refuse_use, use))
            use.lost_class = not has_own_class
            self.load().note_failure(use, error)
            raise error
        return self._typed(use, converter, self.stored_result(use.key))

    def _refuse_use(self, use: Use, lacking: str) -> NoReturn:
        """Something has used a part of a replayed error that was not stored."""
        if self._has_ended:  # so it is not the job, but a log handler or the receiver of a signal
            raise_missing(lacking)
        self.end_with(_incomplete_error(use, lacking))

    async def _replay_async(self, use: Use, converter: Converter) -> Any:
        if use.step.cancelled:
            try:
                await asyncio.Future()  # until the job cancels it again, and so takes the same path
            except asyncio.CancelledError as error:
                self.load().note_cancellation(use, error)
                if self._attempt.past_time_limit():  # the job no longer cancels it, and would wait again
                    self.load().forget([use])
                raise
        # The step did end, so a time-out must not hide that now.
        loop, is_alone = self._attempt.loop, asyncio.current_task() is self._attempt.task
        order = self._orders[asyncio.get_running_loop()]
        async with nullcontext() if is_alone else order.turn(self._positions[use.key]):
            if loop and use.key in self._unread:
                await loop.off_loop_uncancelled(self._read_results, use.key)
            return self._give_stored(use, converter)

    def stored_result(self, key: str) -> str:
        if key not in self._results:
            self._read_results(key)
        if key not in self._results:
            raise LeaseLost("The job has been deleted")
        return self._results.pop(key)

    def _read_results(self, wanted: str) -> None:
        """Read this result, and in the same call those that are likely to be asked for next."""
        with self._loading:
            keys, room = {wanted}, _READ_AHEAD
            for key, size in self._unread.items():
                if (room := room - size) < 0:
                    break
                keys.add(key)
            if wanted in self._unread:
                found = self.patiently(partial(self._attempt.site.store.get, list(keys)))
                self._results.update((key, record.payload) for key, record in found.items())
                for key in keys:
                    del self._unread[key]

    def _typed(self, use: Use, converter: Converter, payload: str) -> Any:
        """The same value on every attempt, as the function's return annotation says."""
        value = decode_step_result(self._attempt.site, use.step, payload)
        if value is None or not converter.converts or use.step.untyped:
            return value
        try:
            return converter.load(value)
        except Exception as error:
            reason = f"does not fit its function's return annotation: {error}"
        self.end_with(StepFailure(f"The stored result of the step {use.step.name!r} {reason}"))

    # Running.

    def refuse_open_transaction(self, use: Use, what: str) -> None:
        if transaction := self._attempt.site.open_transaction():
            self.end_with(
                StepFailure(
                    f"The step {use.step.name!r} {what}: the job has {transaction}. A rollback would "
                    "undo the step's work and leave it finished. Commit before a step, and at the end of "
                    "its function"
                )
            )

    def _before_work(self) -> None:
        attempt = self._attempt
        # After a crash in this step, the next attempt must come here by the same path.
        if failures := self.load().take_unsaved():
            self._checkpoint(failures)
        elif time.monotonic() > self._claim.read_at + _CURRENT:
            self.patiently(partial(attempt.holder.refresh, self._claim))
        attempt.raise_if_stopped()
        if not self._under_way:
            attempt.stop_if_shutting_down()

    async def _start_async(self, use: Use, converter: Converter, start: Callable[[], Any]) -> Any:
        attempt = self._attempt
        self.refuse_open_transaction(use, "was not started")
        # To stop for a shutdown now would cancel the steps that run beside this one, so wait for them.
        # Wait at most 1 s, since the running step may be our own parent.
        deadline = time.monotonic() + 1
        try:
            while attempt.should_stop_early and self._under_way and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            await attempt.off_loop(self._before_work)
        except asyncio.CancelledError as error:
            use.step.awaited = True
            self._note_cancellation(use, error)
            raise
        return await self._run_async(use, converter, start)

    async def _run_async(self, use: Use, converter: Converter, start: Callable[[], Any]) -> Any:
        self._raise_if_over()
        task, loop = asyncio.current_task(), self._attempt.loop
        if task and loop and loop.is_current:
            self._tasks.append(task)
        self._under_way += 1
        try:
            result = await self._call_async(use, start)
            self.refuse_open_transaction(use, "ran, but was not stored")
            if loop is None:
                return self._keep(use, converter, result)
            # The work is done and a replay will get its result, so a time-out must not hide it from the job.
            return await loop.off_loop_uncancelled(self._keep, use, converter, result)
        finally:
            self._under_way -= 1
            if task and task in self._tasks:
                self._tasks.remove(task)

    async def _call_async(self, use: Use, start: Callable[[], Any]) -> Any:
        outer = _enclosing.get()
        _enclosing.set(use)
        try:
            if inspect.isawaitable(result := start()):
                use.step.awaited = True
                return await result
            return result
        except BaseException as error:
            if self._has_failed(use, error):
                raise
            return None
        finally:
            _enclosing.set(outer)  # not a token: a coroutine that is dropped is closed in another Context

    def _has_failed(self, use: Use, error: BaseException) -> bool:
        """Note what a step's function raised. False if it was `sys.exit(0)`, which ends only the step."""
        if isinstance(error, Exception):
            self.load().note_failure(use, error)
        elif isinstance(error, asyncio.CancelledError) and use.step.awaited:
            self._note_cancellation(use, error)
        return not (isinstance(error, SystemExit) and is_clean_exit(self._attempt, error))

    def _note_cancellation(self, use: Use, error: asyncio.CancelledError) -> None:
        if self._left_callback != self._attempt.callback:
            self.load().note_cancellation(use, error)

    def _keep(self, use: Use, converter: Converter, result: object) -> Any:
        step = use.step
        if result is not None and converter.converts:
            try:
                result = converter.checked_dump(result)
            except Exception:
                # The work is done, so a result that does not fit its annotation is kept as it is.
                step.untyped = True
        try:
            payload = encode_step_result(step, result)
        except InvalidInput as error:
            # A retry would do the step again, which is what a step is there to prevent.
            self.end_with(
                StepFailure(f"The step {step.name!r} ran, but its result cannot be stored: {error}")
            )
        self.store(use, payload)
        return self._typed(use, converter, payload)

    def store(self, use: Use, payload: str, also: Edit | None = None) -> None:
        if use.step.args == NO_CALL.digest and self._attempt.site.store.locked_by_caller():
            self.refuse_open_transaction(use, "is over, but was not stored")  # the write would wait for us

        def add(change: Change, data: JobData) -> None:
            steps.add(change, self._claim.record.key, data, use.step, payload)
            if also:
                also(change, data)

        self._checkpoint(self.load().take_unsaved(use), add)

    def _checkpoint(self, unfinished: list[StepData], then: Edit | None = None) -> None:
        claim = self._claim

        def edit(change: Change, data: JobData) -> None:
            if unfinished:
                steps.save_unfinished(change, claim.record.key, data, unfinished)
            if then:
                then(change, data)

        self.patiently(partial(self._attempt.holder.checkpoint, claim, edit))
        if isinstance(claim.stop, LeaseLost):
            raise claim.stop

    def patiently(self, call: Callable[[], Result]) -> Result:
        """Wait out a store that is down, so that an outage neither costs an attempt nor repeats a step."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                return call()
            except StoreError:
                if isinstance(self._claim.stop, LeaseLost) or time.monotonic() > deadline:
                    raise
                time.sleep(0.25)

    # Sleeping and waiting.

    def _receive(self, use: Use, wait: Wait) -> str:
        """Take the oldest message that ends this wait, or wait for one until the time-out."""
        store, seen = self._attempt.site.store, self._claim.data.messages
        found = self.patiently(partial(steps.first_message, store, self._claim.record.key, wait.messages))
        if found is None:
            self._messages_seen = seen
            self._suspend_until_over(wait)
            use.step.timed_out = True
            self.store(use, "null", _end_wait)
            return "null"
        name, message = found
        use.step.message = name if wait.any_of else ""

        def take(change: Change, data: JobData) -> None:
            _end_wait(change, data)
            change.delete(message.key)

        self.store(use, message.payload, take)
        return message.payload

    def _suspend_until_over(self, wait: Wait) -> None:
        # Finished steps are skipped, so the first unfinished wait of this name is the one that was stored.
        stored = self._claim.data.wait
        if stored and stored.words == wait.words and wait.until < FOREVER:
            wait = stored
        if self._attempt.site.now() < wait.until:
            self.suspend(wait)


def _incomplete_error(use: Use, lacking: str) -> StepFailure:
    return StepFailure(
        f"The step {use.step.name!r} failed in an earlier attempt, and its error was raised again "
        f"without {lacking}. Catch the error inside the step's function, and return what the job needs"
    )


def _end_wait(_change: Change, data: JobData) -> None:
    data.wait = None
