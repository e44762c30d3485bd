"""An attempt: it calls a claimed job's chain, and returns the outcome for the runner to write."""

import logging
import os
import sys
import threading
import traceback
from contextlib import nullcontext, suppress
from time import monotonic
from typing import NoReturn

from pseudocron.args.values import encode
from pseudocron.attempt import failures
from pseudocron.attempt.claim import RunningAttempt
from pseudocron.attempt.steps import Steps
from pseudocron.context import running
from pseudocron.jobs.limits import mark_start
from pseudocron.jobs.outcomes import Outcome, allowed_attempts, cut_off, may_run_at
from pseudocron.model.checks import nearest, to_span
from pseudocron.model.errors import (
    STEERING,
    Fail,
    Interrupted,
    InvalidInput,
    JobCancelled,
    JobTimedOut,
    LeaseLost,
    NeedsReview,
    Retry,
    StepFailure,
    StepUnmatched,
    StoreError,
    Suspended,
    leaves,
    unwrap_steering,
)
from pseudocron.model.job import storable
from pseudocron.model.policy import CustomBackoff, Policy, default_backoff
from pseudocron.model.record import SECOND
from pseudocron.site.registry import registry


def perform(attempt: RunningAttempt) -> Outcome | None:
    """Run the job in this thread. Call it in a fresh Context. None if the job could not start."""
    if _start_must_be_stored(attempt) and not _store_start(attempt):
        return None
    running.set(attempt)
    try:
        attempt.chain.call(attempt)
    except BaseException as error:
        return _outcome(attempt, error)
    return _outcome(attempt, None)


async def perform_on_loop(attempt: RunningAttempt) -> Outcome | None:
    """The same, as a task of an event loop."""
    if _start_must_be_stored(attempt) and not await attempt.off_loop(_store_start, attempt):
        return None
    running.set(attempt)
    try:
        await attempt.chain.call_on_loop(attempt)
    except BaseException as error:
        return _outcome(attempt, error)
    return _outcome(attempt, None)


def _start_must_be_stored(attempt: RunningAttempt) -> bool:
    """Most jobs start with no write. For these, others need to know of the start even after a crash."""
    data = attempt.claim.data
    if attempt.holder.is_job_process and attempt.has_hard_limit and attempt.has_own_limit:
        return True  # a process that is killed at the limit cannot say why it died
    at_most_once = (data.max_attempts or attempt.chain.policy.max_attempts) == 1
    # A job that expires before it starts frees its unique key.
    return (at_most_once or bool(data.expires and data.unique)) and not data.started


def _store_start(attempt: RunningAttempt) -> bool:
    try:
        attempt.holder.checkpoint(attempt.claim, lambda _, data: mark_start(data, attempt.started))
    except StoreError:
        return False
    return not attempt.claim.stop


def _outcome(attempt: RunningAttempt, error: BaseException | None) -> Outcome:
    if attempt.forked:
        exit_child(error)
    steps: Steps | None = attempt.steps
    if steps:
        error = steps.real_ending(error)
    if error is None:
        outcome = Outcome("done", attempt.started, 0)
        if attempt.result is not None:
            error = _keep_result(attempt, outcome)
    if error is not None:
        outcome = _outcome_of_error(attempt, unwrap_steering(error))
        outcome.passed = attempt.claim.data.passed + attempt.passed
        if attempt.passed and attempt.result is not None:
            with suppress(Exception):  # the attempt's own error matters more
                outcome.result = encode(attempt.result, "result")
        if steps:
            steps.add_to(outcome, error)
    if attempt.extra and attempt.extra[0] == outcome.kind:
        outcome.extra = attempt.extra[1]
    if attempt.job or attempt.log:
        outcome.progress, outcome.log = attempt.progress, attempt.log.lines() if attempt.log else None
    outcome.duration = duration = monotonic() - attempt.began
    outcome.ended = attempt.now() if attempt.holder.site.clock else attempt.started + int(duration * SECOND)
    return outcome


def _keep_result(attempt: RunningAttempt, outcome: Outcome) -> Fail | None:
    """Returns what the job fails with instead, if its result is needed and cannot be stored."""
    claim, result, attempt.result = attempt.claim, attempt.result, None
    try:
        outcome.result = encode(result, "result")
    except Exception as error:
        if claim.data.parent:
            return Fail(f"It ran, but its parent's map needs its result, which cannot be stored: {error}")
        outcome.error = storable(f"It succeeded, but its result was not kept: {error}")
        words = claim.id, claim.data.name, outcome.error
        attempt.site.log.seldom(f"result {claim.data.hook}", logging.WARNING, "Job %s (%s): %s", *words)
    return None


def _outcome_of_error(attempt: RunningAttempt, error: BaseException) -> Outcome:
    if isinstance(error, Retry) and error.hold:
        return _outcome_with_hold(attempt, error, error.hold)
    return _outcome_by_kind(attempt, error)


def _outcome_with_hold(attempt: RunningAttempt, error: Retry, name: str) -> Outcome:
    """The hold stands even if this job has used up its retries."""
    if name not in (known := registry.limit_names()):
        unknown = InvalidInput(
            f"Retry's hold names {name!r}, and no task has that limit.{nearest(name, known)}"
        )
        return _outcome_by_kind(attempt, unknown.with_traceback(error.__traceback__))
    outcome = _outcome_by_kind(attempt, error)
    wait = _wait_before_retry(attempt, error.after) if outcome.wait is None else outcome.wait
    outcome.hold = name, attempt.now() + wait
    attempt.holder.hold(*outcome.hold)
    return outcome


def _outcome_by_kind(attempt: RunningAttempt, error: BaseException) -> Outcome:
    text = failures.summary(error)
    summary = storable(text.strip(), 2000)
    if isinstance(error, STEERING):
        summary = summary.partition(": ")[2] or type(error).__name__  # its message was written for a person
    outcome = Outcome("error", attempt.started, 0, error=summary)
    in_main_thread = threading.current_thread() is threading.main_thread()
    ctrl_c = isinstance(error, KeyboardInterrupt) and in_main_thread
    if isinstance(error, NeedsReview | StepUnmatched):
        outcome.kind = "review"
    elif isinstance(error, JobCancelled):
        outcome.kind = "cancelled"
    elif isinstance(error, LeaseLost | Interrupted) or ctrl_c:
        outcome.kind, outcome.raised = "interrupted", error
    elif isinstance(error, Suspended):
        outcome.kind = "suspended"
    elif isinstance(error, Retry) and (error.limit is None or attempt.claim.data.retries < error.limit):
        outcome.kind, outcome.wait = "retry", _wait_before_retry(attempt, error.after)
    else:
        if isinstance(error, Retry):
            outcome.error = f"Reached its limit of {error.limit} retries: {summary}"
        outcome.raised, outcome.traceback = error, storable(failures.format_traceback(error, text))
        _decide_on_retry(attempt, error, outcome)
    return outcome


def _decide_on_retry(attempt: RunningAttempt, error: BaseException, outcome: Outcome) -> None:
    claim, number = attempt.claim, attempt.claim.data.attempts + 1
    if attempt.holder.shutting_down and not isinstance(error, STEERING):
        # The shutdown may be the cause: its signal reaches subprocesses too, and the app closes its pools.
        outcome.kind, outcome.error = "interrupted", f"Raised during a shutdown: {outcome.error}"
        if not attempt.holder.is_job_process:
            outcome.cut_off, outcome.wait = True, cut_off(claim.data, attempt.started, attempt.now()).wait
        level, then = logging.WARNING, "counted as an interruption, since this process is stopping"
    else:
        if _may_retry(attempt.chain.policy, error) and number < allowed_attempts(claim.data):
            outcome.wait = _wait_before_retry(attempt, None)
        if outcome.wait is None or not may_run_at(claim.data, attempt.now() + outcome.wait):
            level, then = logging.ERROR, "giving up"
        else:
            # Errors often become mails to an admin, who needs only the first and the last.
            level = logging.ERROR if number == 1 else logging.WARNING
            then = f"next in {outcome.wait / SECOND:.0f} s"
    message = "Job %s (%s) failed on attempt %d; %s"
    attempt.site.log(
        level, message, claim.id, claim.data.name, number, then, error=error, job=claim.log_fields
    )


def _may_retry(policy: Policy, error: BaseException) -> bool:
    """An exception group is retried if `retry_on` names the group, or each error in it."""
    errors = leaves(error)
    if isinstance(error, Retry) or any(isinstance(one, Fail | StepFailure) for one in errors):
        return False
    listed = policy.retry_on, JobTimedOut, Retry, Suspended, Interrupted
    return isinstance(error, listed) or all(isinstance(one, listed) for one in errors)


def _wait_before_retry(attempt: RunningAttempt, asked: object) -> int:
    site, claim, backoff = attempt.site, attempt.claim, attempt.chain.policy.backoff
    try:
        if asked is not None:
            return to_span(asked, "Retry's after")
        with site.job_context() if isinstance(backoff, CustomBackoff) else nullcontext():
            return backoff(claim.data.attempts + 1)
    except Exception as error:
        message = "Using the default back-off for job %s"
        site.log(logging.ERROR, message, claim.id, error=error, job=claim.log_fields)
        return default_backoff(claim.data.attempts + 1)


def _note_fork() -> None:
    if attempt := running.get():
        attempt.forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def exit_child(error: BaseException | None) -> NoReturn:
    """A process that the job forked exits as a script would. Back in the runner, it would act as a second."""
    status = 1
    try:
        code = error.code if isinstance(error, SystemExit) else error
        if code is None or isinstance(code, int):
            status = (code or 0) & 0xFF
        elif isinstance(code, BaseException):
            traceback.print_exception(code)
        else:
            sys.stderr.write(f"{code}\n")
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
