"""What is kept beside a job: its result, the args that a debounce or an edit has replaced, and its log.

Lists and pruning read jobs in bulk, so only a short value is in the job itself. A longer one has a record,
and so has the log of each attempt.
"""

from collections import deque
from datetime import datetime
from typing import NamedTuple, TypeAlias

import msgspec

from pseudocron.model import lanes
from pseudocron.model.checks import to_datetime
from pseudocron.model.job import JobData, storable
from pseudocron.model.record import Record, new_id, to_body
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import Transaction

SHORT = 200  # characters; up to here, a record of its own would cost more than it saves
KEPT_LOGS = 20  # attempts
MAX_LINE = 4000  # characters
MAX_LOG = 20_000  # characters for each attempt, half from its start and half from its end
_RESULTS_PER_READ = 100  # each may be a megabyte
_LINE_OVERHEAD = 50  # characters that a line costs besides its message


def keep_result(transaction: Transaction, data: JobData, result: str) -> None:
    data.result, data.result_key = _keep(transaction, data.result_key, result)


def keep_args(transaction: Transaction, data: JobData, args: str) -> None:
    data.args, data.args_key = _keep(transaction, data.args_key, args)


def _keep(transaction: Transaction, old_key: str, value: str) -> tuple[str, str]:
    if old_key:
        transaction.delete(old_key)
    if len(value) <= SHORT:
        return value, ""
    # A payload cannot be changed, so each value has a new key.
    return "", transaction.put(f"value:{new_id()}", lanes.KEPT, 0, "null", value).key


def read_result(store: Store, data: JobData) -> str:
    """Empty if there is none, or if the job has been pruned since it was read."""
    return _read(store, data.result_key) if data.result_key else data.result


def read_results(store: Store, jobs: list[JobData]) -> list[str]:
    """`read_result` for many jobs, with a read for each few."""
    keys, long = [data.result_key for data in jobs if data.result_key], dict[str, Record]()
    for start in range(0, len(keys), _RESULTS_PER_READ):
        long |= store.get(keys[start : start + _RESULTS_PER_READ])
    return [long[data.result_key].payload if data.result_key in long else data.result for data in jobs]


def read_new_args(store: Store, data: JobData) -> str:
    """Empty if the job's payload is still its args."""
    return _read(store, data.args_key) if data.args_key else data.args


def read_args(store: Store, job: Record, data: JobData) -> str:
    """The args that it runs with. The record may have been read without its payload."""
    return read_new_args(store, data) or job.payload or _read(store, job.key)


def _read(store: Store, key: str) -> str:
    record = store.get([key]).get(key)
    return record.payload if record else ""


Line: TypeAlias = tuple[int, str, str, str]  # time, level, logger, message


class LogLine(NamedTuple):
    """One line of a job's log."""

    attempt: int
    """The number of the attempt that logged it."""
    at: datetime
    """When it was logged, in UTC."""
    level: str
    """The name of its level, such as "INFO"."""
    logger: str
    """The name of its logger."""
    message: str
    """Its text, as the handler formatted it."""


class LogBuffer:
    """The running attempt's log. When it is full, lines are cut from its middle."""

    def __init__(self) -> None:
        self._first: list[Line] = []
        self._last: deque[Line] = deque()
        self._first_size = self._last_size = self._dropped = 0
        self.count = 0  # of all the lines that it was given

    def add(self, at: int, level: str, logger: str, message: str) -> None:
        line = at, level, storable(logger, 200), storable(message, MAX_LINE)
        size = len(line[3]) + _LINE_OVERHEAD
        self.count += 1
        if not self._last and self._first_size + size <= MAX_LOG // 2:
            self._first.append(line)
            self._first_size += size
            return
        self._last.append(line)
        self._last_size += size
        while self._last_size > MAX_LOG // 2:
            self._last_size -= len(self._last.popleft()[3]) + _LINE_OVERHEAD
            self._dropped += 1

    def lines(self) -> list[Line]:
        last = list(self._last.copy())
        if self._dropped and last:
            last.insert(0, (last[0][0], "INFO", "pseudocron", f"[{self._dropped:,} lines cut]"))
        return self._first + last


def log_keys(job_key: str, data: JobData) -> list[str]:
    return [f"log:{job_key}:{index}" for index in data.logs]


def save_log(transaction: Transaction, job_key: str, data: JobData, lines: list[Line]) -> None:
    """Write the running attempt's log, in place of what it has written so far."""
    index = data.attempt_records
    if index in data.logs:
        transaction.get(f"log:{job_key}:{index}")
    else:
        if len(data.logs) == KEPT_LOGS:
            transaction.delete(log_keys(job_key, data)[0])
        data.logs = (*data.logs, index)[-KEPT_LOGS:]
    transaction.put(f"log:{job_key}:{index}", lanes.KEPT, 0, to_body((data.attempts + 1, lines)))


def read_log(store: Store, job_key: str, data: JobData) -> list[LogLine]:
    keys = log_keys(job_key, data)
    found = store.get(keys)
    logs = (msgspec.json.decode(found[key].body, type=tuple[int, list[Line]]) for key in keys if key in found)
    return [LogLine(attempt, to_datetime(at), *rest) for attempt, lines in logs for at, *rest in lines]
