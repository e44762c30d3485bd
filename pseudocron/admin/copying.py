"""Copying everything that is still to be done from one store to another, for `copy-store`.

A job is written in one go with all the records that belong to it. Each chunk is written together with a
receipt for its keys. A later run skips those keys, so it neither repeats a job nor brings back one that has
since run or been deleted. What the target already has wins.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import msgspec

from pseudocron import migration
from pseudocron.jobs import attachments, dependencies, indexes, status, steps, unique
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.outcomes import Outcome, finish
from pseudocron.jobs.pruning import cancel_orphans, settle_dependencies, still_needed
from pseudocron.jobs.snapshot import Snapshot, read_lease
from pseudocron.jobs.transitions import Change, waiting_lane
from pseudocron.model import lanes
from pseudocron.model.errors import InvalidInput, StoreError, WrongState
from pseudocron.model.job import KEY, JobData, attempt_keys, decision_keys, read_job
from pseudocron.model.record import SECOND, Record, digest, new_id, new_rev, to_body
from pseudocron.runtime import Runtime
from pseudocron.schedules import schedule
from pseudocron.site.signing import SECRET_KEY
from pseudocron.stores.transaction import Transaction, each_record, transact
from pseudocron.wordpress.options import LOCK, TRANSIENT

_INTERRUPTED = "Its runner had stopped when the store was copied"

RECEIPTS = "copied"
UNFINISHED = (
    *lanes.STATES["waiting"],
    *lanes.STATES["running"],
    *lanes.STATES["review"],
    *lanes.SCHEDULED,
    lanes.OLD_EVENTS,
)
_CHUNK = 200  # records that are copied in one write
_CHUNK_BYTES = 4_000_000

# The target may be running meanwhile. So pauses come before their jobs, jobs before the ones that they
# wait for, and runs before the schedules that must not overlap them.
_COPY_ORDER = (
    lanes.PAUSED,
    lanes.HOLDS,
    lanes.OPTIONS,
    lanes.EXPIRING,
    lanes.HELD,
    lanes.DONE,
    lanes.CANCELLED,
    lanes.FAILED,
    lanes.REVIEW,
    lanes.RUNNING,
    lanes.READY,
    lanes.DELAYED,
    lanes.BLOCKED,
    lanes.EVENTS,
    lanes.TASK_SCHEDULES,
    lanes.DECLARED,
)
_NOUNS = {lanes.OPTIONS: "option", lanes.DECLARED: "schedule"}


class _JobCopies:
    """Reads what belongs to these jobs from the source once; `write` may then be tried many times."""

    def __init__(self, source: Runtime, records: list[Record], was_copied: Callable[[str], bool]) -> None:
        store, self._was_copied = source.store, was_copied
        # A job that is done or cancelled is history, unless another still needs it.
        jobs = list(zip(records, map(_job_data, records), strict=True))
        ended = [job for job in jobs if job[0].lane.startswith((lanes.DONE, lanes.CANCELLED))]
        history = {record.key for record, _ in ended} - still_needed(Transaction(store), ended)
        self._jobs = [(record, data) for record, data in jobs if record.key not in history]
        self.records = [record for record, _ in self._jobs]
        keys = [key for record, data in self._jobs for key in _own_keys(record, data)]
        keys += [dependencies.parents_key(record.key) for record, data in self._jobs if data.parents]
        self._source = Transaction(store, store.get(keys).values())
        self._in_own_lanes: dict[str, list[Record]] = {}  # steps and messages
        for record, data in self._jobs:
            names = steps.message_lanes(store, record.key) if data.messages else []
            if data.steps:
                names.append(lanes.STEPS + record.key)
            self._in_own_lanes[record.key] = list(each_record(store, names))

    def write(self, target: Change) -> list[bool]:
        """For each job, whether it was written."""
        target.load(record.key for record in self.records)
        target.load(unique.key_of(data) for _, data in self._jobs if data.unique)
        written = [target.get(record.key) is None for record in self.records]
        for (record, data), absent in zip(self._jobs, written, strict=True):
            if absent:
                self._write_job(target, record, data)
        return written

    def _write_job(self, target: Change, record: Record, data: JobData) -> None:
        if data.slot or data.holds or data.reserves or record.lane.startswith(lanes.BLOCKED):
            # The target counts its limits afresh.
            data = msgspec.structs.replace(data, slot="", holds=(), reserves=())
            blocked = record.lane.startswith(lanes.BLOCKED)
            lane = waiting_lane(data, record.at, target.now) if blocked else record.lane
            record = Record(record.key, lane, record.at, to_body(data), record.payload)
        belongings = filter(None, map(self._source.get, _own_keys(record, data)))
        target.put_all([record, *belongings, *self._in_own_lanes[record.key]])
        state = lanes.state_of(record.lane)
        if (
            data.unique
            and state in ("waiting", "running", "review")
            and not unique.holder_of(target, data, target.now)
        ):
            unique.take(target, record.key, data)
        if data.expires and state in ("waiting", "running"):
            target.expiries[record.key] = data.expires
        if data.parents:
            self._link(target, record.key)
        if state == "running":
            # As at a shutdown: no attempt is spent, and a job that may run at most once goes to review.
            finish(target, record, Outcome("interrupted", data.started, target.now, error=_INTERRUPTED))

    def _link(self, target: Change, child: str) -> None:
        parents = dependencies.parents_of(self._source, child)
        target.put(dependencies.parents_key(child), lanes.KEPT, 0, to_body(parents))
        keys = {parent: dependencies.edge_key(parent, child) for parent in parents}
        self._source.load(keys.values())
        for parent, key in keys.items():
            if edge := self._source.get(key):
                # A parent that was copied earlier may have ended in the target, so a runner must check it.
                ahead = self._was_copied(parent) or target.get(parent) is not None
                awaited = edge.lane.startswith((lanes.AWAIT_SUCCESS, lanes.AWAIT_END))
                target.put(key, lanes.NEW_EDGES if ahead and awaited else edge.lane, 0, edge.body)


class Copy:
    """One run of the copy: `prepare`, then `run`, then `close`."""

    def __init__(self, source: Runtime, target: Runtime) -> None:
        source.store.read_older_format()
        self._original, self._target = source, target
        self._source = source  # for a store of an older format, an upgraded copy takes its place
        self._old_keys: list[str] = []  # of the unfinished work in such a store
        self._scratch = ExitStack()
        self._marks: set[str] = set()
        self._lanes: list[list[str]] = []
        self._last_runner: status.Report | None = None
        self.copied: Counter[str] = Counter()  # by noun
        self.kept: Counter[str] = Counter()  # the target had its own
        self.earlier = 0  # copied by an earlier run

    def prepare(self) -> int:
        """Check that the copy is safe, and return how many records `run` will go through."""
        source = self._source.store
        self._last_runner = status.latest(source, "runner")
        if alive := Snapshot(self._source).leases[0]:
            one = read_lease(alive[0].body)
            raise WrongState(
                f"{source.location} has a live runner ({one.kind} on {one.host}, pid {one.pid}), so jobs "
                "could run twice. Stop the site and its workers first. After a crash, wait for lock_ttl"
            )
        if self._same_store():
            raise InvalidInput(f"Both addresses lead to the same store, {source.location}")
        for receipt in each_record(self._target.store, [RECEIPTS]):
            self._marks.update(msgspec.json.decode(receipt.body, type=list[str]))
        if source.is_older:
            self._source = self._scratch_copy()
            source = self._source.store
        migration.finish(self._source)
        settle_dependencies(self._source)
        cancel_orphans(self._source)
        self._lanes = [list(source.lanes(prefix)) for prefix in _COPY_ORDER]
        return source.count([name for names in self._lanes for name in names], 2**31)

    def close(self) -> None:
        self._scratch.close()

    def _scratch_copy(self) -> Runtime:
        """The source's records in a temporary store, to be upgraded in place of the source."""
        original, folder = self._original, self._scratch.enter_context(tempfile.TemporaryDirectory())
        settings = replace(original.settings, store=f"sqlite:///{folder}/store.db")
        copy = Runtime(original.owner, settings, None)
        copy.location = str(settings.store)  # so that it is not logged as the place of the site's jobs
        copy.clock = lambda: original.now() / SECOND
        self._scratch.callback(copy.close)
        # The leases stay behind: their runners are dead, and the copy could not tell that.
        names = iter(original.store.lanes("").keys() - {lanes.RUNNERS})
        while some := list(islice(names, _CHUNK)):
            records = each_record(original.store, some, page=_CHUNK)
            while chunk := list(islice(records, _CHUNK)):
                if not copy.store.write(chunk, [], [], new_rev()):
                    raise WrongState(f"{original.store.location} changed during the copy. Stop what uses it")
                self._old_keys += [one.key for one in chunk if one.lane.startswith(UNFINISHED)]
        return copy

    def _same_store(self) -> bool:
        """One store has many addresses, so leave a mark in one and look for it in the other."""
        key, target = f"probe:{new_id()}", self._target
        transact(target.store, lambda change: change.put(key, lanes.EXPIRING, target.now() + SECOND, "null"))
        try:
            return bool(self._source.store.get([key]))
        finally:
            with suppress(StoreError):  # it expires
                transact(target.store, lambda change: change.delete(key))

    def run(self) -> Iterator[int]:
        """Copy, yielding the size of each chunk."""
        source = self._source.store
        self._copy(list(source.get([SECRET_KEY]).values()))  # keeps ping URLs and monitoring tokens good
        for names in self._lanes:
            records = each_record(source, names, page=_CHUNK)
            while chunk := list(islice(records, _CHUNK)):
                self._check_no_runner_started()
                self._copy(chunk)
                yield len(chunk)
        self._check_no_runner_started()
        # Upgrading an older store gives its events new keys, and ends jobs that can never run. Their old
        # keys get a receipt too, or Django's start-up check would report them as left behind.
        if marks := [receipt_mark(key) for key in self._old_keys if not self._was_copied(key)]:
            change_jobs(self._target, partial(_write_receipt, marks))

    def _check_no_runner_started(self) -> None:
        if status.latest(self._original.store, "runner") != self._last_runner:
            raise WrongState(
                f"A runner started on {self._original.store.location} during the copy, and may have run jobs "
                "that were copied. Stop it, and copy again to an empty store"
            )

    def _copy(self, chunk: list[Record]) -> None:
        now, fresh = self._source.now(), []
        for record in chunk:
            if self._was_copied(record.key):
                self.earlier += bool(record.key.startswith(KEY) or _noun(record))
            elif not record.key.startswith(LOCK) and (record.lane != lanes.EXPIRING or record.at > now):
                fresh.append(record)
        for records in _by_size(fresh):
            jobs = _JobCopies(
                self._source, [one for one in records if one.key.startswith(KEY)], self._was_copied
            )
            others = [one for one in records if not one.key.startswith(KEY)]
            marks = [receipt_mark(one.key) for one in jobs.records + others]
            if marks:
                for noun, written in change_jobs(self._target, partial(self._write, jobs, others, marks)):
                    if noun:
                        (self.copied if written else self.kept)[noun] += 1
                self._marks.update(marks)

    def _was_copied(self, key: str) -> bool:
        return receipt_mark(key) in self._marks

    def _write(
        self, jobs: _JobCopies, others: list[Record], marks: list[str], change: Change
    ) -> list[tuple[str, bool]]:
        results = [("job", written) for written in jobs.write(change)]
        change.load(one.key for one in others)
        for one in others:
            own = change.get(one.key)
            absent = own is None or (own.lane == lanes.EXPIRING and own.at <= change.now)
            if absent and one.lane.startswith(lanes.EVENTS):
                schedule.save(change, schedule.Schedule.of(one))  # with its entry in the index
            elif absent:
                change.put(one.key, one.lane, one.at, one.body, one.payload)
            results.append((_noun(one), absent))
        _write_receipt(marks, change)
        return results


def _job_data(record: Record) -> JobData:
    try:
        return read_job(record.body)
    except msgspec.DecodeError:
        return JobData("", 0)  # damaged: it goes as it is, and a runner reports it


def _own_keys(record: Record, data: JobData) -> list[str]:
    keys = attempt_keys(record.key, data) + decision_keys(record.key, data) + indexes.keys(record.key, data)
    return (
        keys
        + attachments.log_keys(record.key, data)
        + [key for key in (data.result_key, data.args_key) if key]
    )


def receipt_mark(key: str) -> str:
    return digest(key)[:20]


def _write_receipt(marks: list[str], change: Change) -> None:
    change.put(f"{RECEIPTS}:{new_id()}", RECEIPTS, change.now, to_body(marks))


def _noun(record: Record) -> str:
    """Empty for records that a person would not count, such as remembered message ids."""
    if record.lane.startswith(lanes.PAUSED):
        return "pause"
    if record.lane.startswith(lanes.EVENTS):
        return "event"
    if record.lane.startswith(lanes.TASK_SCHEDULES):
        return "schedule"
    return "transient" if record.key.startswith(TRANSIENT) else _NOUNS.get(record.lane, "")


def _by_size(records: list[Record]) -> Iterator[list[Record]]:
    start = size = 0
    for end, record in enumerate(records, 1):
        size += len(record.body) + len(record.payload)
        if size > _CHUNK_BYTES or end == len(records):
            yield records[start:end]
            start, size = end, 0
