"""A job's exceptions: which are failures, and their text."""

import traceback
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FrameType

from pseudocron.attempt.claim import RunningAttempt
from pseudocron.model.errors import leaves

_KEPT_STACKS = 500

# Formatting a stack reads and parses source lines, which costs ten times the rest of a failed attempt.
_stacks: dict[tuple[tuple[str, CodeType, int], ...], str] = {}


def is_clean_exit(attempt: RunningAttempt, error: SystemExit) -> bool:
    """Whether a handler or step has ended itself with `sys.exit(0)`, as a command does when it succeeds."""
    if error.code not in (0, None) or attempt.forked:
        return False
    # A server's signal handler may also exit with 0, in the middle of whatever the main thread is doing.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not any(_is_signal_handler(frame, caller) for caller, frame in pairwise(frames))


def _is_signal_handler(frame: FrameType, caller: FrameType) -> bool:
    """Python hands a signal handler the frame that it interrupted, as an argument or in `*args`."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]
    return any(value is caller for value in values)


def causes(error: BaseException | None) -> Iterator[list[BaseException]]:
    """An error with all that it groups, then the same for the error that led to it, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield [error, *leaves(error)]
        error = error.__cause__ or error.__context__


def summary(error: BaseException) -> str:
    """Its type and message. This survives an exception whose __str__ raises."""
    return "".join(traceback.format_exception_only(error))


def format_traceback(error: BaseException, its_summary: str) -> str:
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        return "".join(traceback.format_exception(error))
    places, entry = [], error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        places.append((code.co_filename, code, entry.tb_lasti))  # equal code may be in two files
        entry = entry.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _KEPT_STACKS:
            _stacks.clear()
        stack = _stacks[key] = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{stack}{its_summary}"
