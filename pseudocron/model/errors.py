"""Errors that pseudocron raises, and the exceptions that decide what becomes of a running job."""

from datetime import timedelta
from typing import Protocol


class PseudoCronError(Exception):
    """Base of every error that pseudocron raises."""


class InvalidInput(PseudoCronError, ValueError, TypeError):
    """A call was given something that it cannot accept. Nothing was stored."""


class SettingsError(PseudoCronError, ValueError):
    """A setting is unknown or malformed, or asks for something that this host cannot do."""


class NoInstance(PseudoCronError, RuntimeError):
    """A module-level function cannot tell which PseudoCron it should act on."""


class NotInJob(PseudoCronError, RuntimeError):
    """`current_job()` was called outside a job."""


class UnknownHook(PseudoCronError, LookupError):
    """A task was queued that nothing in this process handles."""


class JobNotFound(PseudoCronError, LookupError):
    """No job has this id: it never existed, or it was deleted or pruned."""


class WrongState(PseudoCronError, ValueError):
    """The job's state does not allow the operation. Nothing changed."""


class LockUnavailable(PseudoCronError, TimeoutError):
    """Someone else holds the named lock."""


class BrokerError(PseudoCronError):
    """RabbitMQ could not be reached, or did not confirm a message."""


class StoreError(PseudoCronError):
    """The store is down, locked, full or unusable. The message never holds a password or job args."""


class ConnectionLost(StoreError):
    """The connection broke mid-call, so a write may or may not have been applied."""


class StoreMissing(StoreError):
    """The store was opened with `create=False` and does not exist yet."""


class _Named(Protocol):
    name: str


class Retry(Exception):
    """Raise in a job to run it again later, without spending an attempt.

    `after` is the wait, in seconds or as a timedelta, and by default the task's back-off. `Retry(30)` means
    `Retry(after=30)`. After `limit` of these the job fails; by default there is no limit. With `hold`, which
    is a `Limit` or its name, no job under that limit starts during the wait, in any process.
    """

    def __init__(
        self,
        message: object = "",
        *,
        after: float | timedelta | None = None,
        limit: int | None = None,
        hold: "_Named | str | None" = None,
    ) -> None:
        if after is None and isinstance(message, int | float | timedelta):
            after, message = message, ""
        super().__init__(message)
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise InvalidInput("Retry's limit must be an int of 0 or more")
        self.after, self.limit = after, limit
        name = getattr(hold, "name", hold)
        if not isinstance(name, str | None):
            raise InvalidInput("Retry's hold must be a Limit, or the name of one")
        self.hold = name


class Fail(Exception):
    """Raise in a job to fail it now, whatever attempts it has left."""


class NeedsReview(Exception):
    """Raise in a job, with a reason, to park it until a person approves or rejects it."""


class JobStopped(BaseException):
    """Raised inside a job to end it. Not an `Exception`, so `except Exception` lets it pass."""


class JobCancelled(JobStopped):
    """Someone cancelled the running job."""


class JobTimedOut(JobStopped):
    """The running job passed its time limit."""


class LeaseLost(JobStopped):
    """The job now belongs to another runner."""


class Interrupted(JobStopped):
    """The process is stopping, and the job is at a point from which another can go on."""


class Suspended(JobStopped):
    """The job sleeps or waits for a message, and gives up its thread until then."""


class StepFailure(JobStopped):
    """A step cannot be taken safely. This fails the job, even one that catches its steps' errors."""


class StepUnmatched(JobStopped):
    """A step may be a new one or a stored one with changed arguments, so a person must say which."""

    def __init__(self, message: str, key: str) -> None:
        super().__init__(message)
        self.key = key  # of the stored step


STEERING = (Retry, Fail, NeedsReview, JobStopped)  # these say what is to become of a job


def leaves(error: BaseException) -> list[BaseException]:
    """The errors in an exception group, at any depth. For any other error, itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for one in error.exceptions for leaf in leaves(one)]
    return [error]


def unwrap_steering(error: BaseException) -> BaseException:
    """A TaskGroup wraps what its tasks raise. If all of those are in `STEERING`, return the first."""
    errors = leaves(error)
    return errors[0] if all(isinstance(one, STEERING) for one in errors) else error


def is_failure(error: BaseException, retries: int) -> bool:
    """Whether an error tracker should hear of what a job raised, after this many `Retry`s."""
    error = unwrap_steering(error)
    if isinstance(error, Retry):
        return error.limit is not None and retries >= error.limit
    stops = NeedsReview, StepUnmatched, JobCancelled, LeaseLost, Interrupted, Suspended, KeyboardInterrupt
    return not isinstance(error, stops)
