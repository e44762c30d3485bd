"""How a hook's jobs are retried and limited."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypedDict
from uuid import UUID

from pseudocron.model.checks import Span, check_int, check_name, nearest, to_span
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.limit import (
    FromArgs,
    Limit,
    TaskLimit,
    check_from_args,
    check_limits,
    check_rate,
    tag_of,
)
from pseudocron.model.record import FOREVER, SECOND
from pseudocron.util.coroutines import call_to_end

Attempts = int | float | Literal["forever"]
Errors = type[BaseException] | tuple[type[BaseException], ...]

UNLIMITED = 2**31
FIRST_BACKOFF = 10 * SECOND
LONGEST_BACKOFF = 6 * 3600 * SECOND
MAX_DEATHS = 5  # how often a job may take its process down before it is given up
FREE_CUT_OFFS = 3  # after this many shutdowns have stopped a job in a thread, each spends an attempt


class PolicyOptions(TypedDict, total=False):
    """The options of `@task`, `@on`, `add_action` and `@recurring`. A span is seconds or a timedelta."""

    max_attempts: Attempts
    """How many attempts a job has, or "forever". 1 means at most once. 20 by default."""
    backoff: Span | Sequence[Span] | Callable[[int], Span]
    """The wait before a retry: a span, a list whose last span repeats, or a function.

    The function takes the attempt's number. By default 10 s, doubling up to 6 hours, less up to 15%.
    """
    retry_on: Errors
    """The exception classes that are retried. Any other fails the job at once. By default, all."""
    timeout: Span | None
    """The time limit of each attempt, as a span, or None for no limit. 1 hour by default.

    Only with `isolate=True` can it stop a job that is blocked or computing.
    """
    concurrency: int
    """How many of its jobs may run at once, across all runners. By default, no limit."""
    concurrency_key: FromArgs
    """Count `concurrency` for each key, which makes its default 1.

    An arg's name, or a function that takes the args as one value and returns a string or number.
    """
    rate: tuple[int, Span]
    """`(starts, span)` across all runners, such as `(10, 60)` for ten a minute. By default, no limit."""
    rate_key: FromArgs
    """Count `rate` for each key: an arg's name, or a function as for `concurrency_key`."""
    limits: Sequence[Limit]
    """Limits that it shares with other tasks. A job starts when all of them have room."""
    fair_key: FromArgs
    """Jobs of equal priority take turns by this key: an arg's name, or a function of the args."""
    queue: str
    """A name by which to pause jobs, or give them to certain processes. "default" by default."""
    expires: Span
    """Fail a job that is still waiting this span after it is due. By default, never."""
    unique_for: Span | Literal["forever"]
    """Keep a job's `unique` key for this span after a success, or "forever". By default, not at all."""
    aliases: Sequence[str]
    """The task's earlier names. Jobs that are stored or queued under one are this task's."""
    isolate: bool | None
    """True runs its jobs in a separate process, which outlives a web worker and can be stopped.

    By default they run in a thread. False says so on purpose, and silences the advice to isolate a task that
    computes.
    """


def default_backoff(attempt: int) -> int:
    # Jitter only shortens the wait, so that the cap holds.
    return int(min(FIRST_BACKOFF << min(attempt - 1, 20), LONGEST_BACKOFF) * random.uniform(0.85, 1))


@dataclass(frozen=True, slots=True)
class Policy:
    """Checked options, with spans in microseconds and 0 for "none"."""

    max_attempts: int = 20
    backoff: Callable[[int], int] = default_backoff
    retry_on: Errors = BaseException
    timeout: int = 3600 * SECOND
    own_timeout: bool = False  # the task has set it
    isolate: bool = False
    isolate_is_set: bool = False  # the task has chosen, and so gets no advice
    concurrency: int = 0
    concurrency_key: FromArgs | None = None
    rate: tuple[int, int] | None = None
    rate_key: FromArgs | None = None
    queue: str = "default"
    priority: int = 0
    expires: int = 0
    unique_for: int = 0
    aliases: tuple[str, ...] = ()
    limits: tuple[TaskLimit, ...] = ()  # the registry adds the task's own
    fair_key: FromArgs | None = None

    @property
    def limits_tag(self) -> str:
        """Of the task's own limits."""
        return tag_of(self.concurrency, self.rate, self.concurrency_key, self.rate_key)

    def own_limits(self, hook: str) -> list[TaskLimit]:
        """What `concurrency` and `rate` amount to. Each key has its own count, and so a limit of its own."""
        none = TaskLimit(hook.removeprefix(TASK_PREFIX), hook, self.limits_tag, 0, None)
        none = none._replace(earlier_owners=tuple(TASK_PREFIX + name for name in self.aliases))
        whole, keyed = none._replace(concurrency=self.concurrency, rate=self.rate), []
        if key := self.concurrency_key:
            whole = whole._replace(concurrency=0)
            keyed.append(none._replace(concurrency=self.concurrency, key=key, key_option="concurrency_key"))
        if key := self.rate_key:
            whole = whole._replace(rate=None)
            keyed.append(none._replace(rate=self.rate, key=key, key_option="rate_key"))
        return [whole, *keyed] if whole.concurrency or whole.rate else keyed


DEFAULT = Policy()


def check_attempts(value: object) -> int:
    if value in ("forever", math.inf):
        return UNLIMITED
    return check_int(value, 'max_attempts (a number or "forever")', 1, UNLIMITED)


def check_key(value: object, what: str) -> str:
    return check_name(str(value) if type(value) is int or isinstance(value, UUID) else value, what, 1000)


def check_unique(value: object) -> str:
    return check_key(value, "unique")


def check_unique_for(value: object) -> int:
    return FOREVER if value in ("forever", math.inf) else to_span(value, "unique_for", zero=False)


def check_priority(value: object) -> int:
    return check_int(value, "priority", -1_000_000, 1_000_000)


def check_queue(value: object) -> str:
    return check_name(value, "queue", 64)


@dataclass(frozen=True)
class CustomBackoff:
    function: Callable[[int], Span]

    def __call__(self, attempt: int) -> int:
        return to_span(call_to_end(self.function, attempt), "backoff's result")


def _backoff(value: Any) -> Callable[[int], int]:
    if callable(value):
        return CustomBackoff(value)
    waits = [to_span(wait, "backoff") for wait in (value if isinstance(value, list | tuple) else [value])]
    if not waits:
        raise InvalidInput("backoff needs at least one wait")
    return lambda attempt: waits[min(attempt, len(waits)) - 1]


def _errors(value: Any) -> Errors:
    kinds = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise InvalidInput("retry_on must be an exception class, or a tuple of them")
    return kinds


def _isolate(value: object) -> bool:
    if not isinstance(value, bool | None):
        raise InvalidInput("isolate must be True or False")
    return bool(value)


def _aliases(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise InvalidInput(f'aliases must be a list, such as ["old_name"], not {type(value).__name__}')
    return tuple(check_name(name, "an alias") for name in value)


_CHECKS: dict[str, Callable[[Any], object]] = {
    "max_attempts": check_attempts,
    "backoff": _backoff,
    "retry_on": _errors,
    "timeout": lambda value: 0 if value is None else to_span(value, "timeout", zero=False),
    "concurrency": lambda value: check_int(value, "concurrency", 1, 10_000),
    "concurrency_key": partial(check_from_args, "concurrency_key"),
    "rate_key": partial(check_from_args, "rate_key"),
    "rate": check_rate,
    "limits": check_limits,
    "fair_key": partial(check_from_args, "fair_key"),
    "queue": check_queue,
    "priority": check_priority,
    "expires": lambda value: to_span(value, "expires", zero=False),
    "unique_for": check_unique_for,
    "isolate": _isolate,
    "aliases": _aliases,
}


def check_policy(options: Mapping[str, object]) -> dict[str, Any]:
    """The fields of a `Policy` that these options set."""
    for name in options:
        if name not in _CHECKS:
            raise InvalidInput(f"Unknown option {name!r}.{nearest(name, _CHECKS)}")
    checked = {name: _CHECKS[name](value) for name, value in options.items()}
    if "concurrency_key" in checked:
        checked.setdefault("concurrency", 1)
    if "rate_key" in checked and "rate" not in checked:
        raise InvalidInput("rate_key needs a rate, such as rate=(100, 60)")
    if "timeout" in checked:
        checked["own_timeout"] = bool(checked["timeout"])
    if "isolate" in checked:
        checked["isolate_is_set"] = options["isolate"] is not None
    return checked
