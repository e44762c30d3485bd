"""An operator's actions on jobs, such as retry or cancel, and the report of what each did.

`act` takes chosen jobs. A `Bulk` takes all that match a filter, over as many requests as that needs: `begin`
and `list_more` store the list of jobs with their versions, the operator confirms it, and `carry_out` acts on
it. Each part of the list is one write, together with the running totals. So a job that arrives or changes
later is left alone, and requests that overlap neither repeat a job nor miscount. `stop` is such a write too.
"""

import re
import secrets
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice

import msgspec

from pseudocron.admin import effects, jobs
from pseudocron.admin.effects import Forecast
from pseudocron.admin.jobs import Filter
from pseudocron.admin.reasons import Reasons
from pseudocron.args.values import encode
from pseudocron.jobs import actions, search
from pseudocron.jobs.actions import PAST, Request, Results, follow_up, stage
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.job import Job
from pseudocron.jobs.transitions import TRANSITIONS, Change
from pseudocron.model import lanes
from pseudocron.model.checks import nearest
from pseudocron.model.errors import InvalidInput, WrongState
from pseudocron.model.job import KEY, job_id
from pseudocron.model.record import SECOND, to_body
from pseudocron.monitor.display import plural
from pseudocron.runtime import Runtime
from pseudocron.stores.transaction import Transaction, transact

STATES = {action: TRANSITIONS[action].sources for action in PAST}  # those that allow each action
TAKE_A_NOTE = ("approve", "reject")
PER_WRITE = 200
KEPT_REASONS = 20
_VERSION = re.compile(r"[a-z]+-[0-9]{1,12}-[0-9]{1,12}(-[0-9a-f]{8})?")

_BULK_LIFETIME = 86_400 * SECOND
_SAMPLE_SIZE = 8


class Report(msgspec.Struct):
    """What an action did to some jobs."""

    action: str
    done: int = 0
    stopping: int = 0  # running jobs, which a cancel can only ask to stop
    held: dict[str, int] = {}  # how many of the `done` jobs cannot start yet, by reason
    refused: int = 0
    reasons: list[str] = []  # of the first refusals
    effects: Forecast = msgspec.field(default_factory=Forecast)  # of the `done` jobs

    @property
    def handled(self) -> int:
        return self.done + self.stopping + self.refused

    def add(
        self,
        runtime: Runtime,
        results: Results,
        reasons: Reasons,
        expected: Mapping[str, Forecast],
        deleted: Iterable[str],
    ) -> None:
        """`expected` is what `foresee` gave before the action, and `deleted` has ids."""
        done = list(deleted)
        self.done += results.deleted
        self.refuse([str(refusal) for refusal in results.refusals])
        for job in (Job(runtime, record) for record in results.changed):
            if job.state == "running":
                self.stopping += 1
            elif job.state != TRANSITIONS[self.action].target:
                self.refuse([f"Job {job.id} is now {job.state}: {job.error}"])
            else:
                self.done += 1
                done.append(job.id)
                if (why := reasons.of(job)) and (why in self.held or len(self.held) < KEPT_REASONS):
                    self.held[why] = self.held.get(why, 0) + 1
        self.effects.add((expected[one] for one in done), self.action)

    def refuse(self, reasons: list[str]) -> None:
        self.refused += len(reasons)
        self.reasons = (self.reasons + reasons)[:KEPT_REASONS]

    @property
    def outcome(self) -> str:
        """Such as "3 jobs made due, 1 refused. Ended the sleep of 2 jobs."."""
        parts = []
        if self.done or not self.stopping:
            parts.append(f"{plural(self.done, 'job')} {PAST[self.action]}")
        if self.stopping:
            parts.append(f"{plural(self.stopping, 'running job')} asked to stop")
        if self.refused:
            parts.append(f"{self.refused:,} refused")
        return " ".join([f"{', '.join(parts)}.", *self.effects.reported])

    @property
    def caveats(self) -> list[str]:
        found = [f"{number:,} cannot start yet. {why}." for why, number in self.held.items()]
        if self.stopping:
            found.append("A running job stops at its next progress or step call, and may finish before that.")
        return found


def stopped_words(left: int) -> str:
    return f"Stopped, with {plural(left, 'job')} left alone."


def actions_for(state: str) -> list[str]:
    return [action for action, states in STATES.items() if state in states]


def states_for(action: str, states: Collection[str]) -> tuple[str, ...]:
    """Those of these states that allow an action. Raises if none does."""
    if not (found := tuple(state for state in states if state in STATES[action])):
        raise WrongState(f"Cannot {action} these jobs: only those that are {' or '.join(STATES[action])}")
    return found


def request(action: str, who: str, detail: object = None) -> Request:
    """`detail` is an approval's data or a rejection's reason."""
    if action not in STATES:
        raise InvalidInput(f"There is no action {action!r}.{nearest(action, STATES)}")
    if action == "approve":
        return Request(action, encode(True if detail is None else detail, "the approval"), who)
    return Request(action, str(detail or ""), who)


def act(runtime: Runtime, asked: Request, versions: Mapping[str, str | None]) -> Report:
    """Act on each job, by id, if it still has the version given. A refusal does not stop the others."""
    report = Report(asked.action)
    for _ in act_in_parts(runtime, asked, versions, report):
        pass
    return report


def act_in_parts(
    runtime: Runtime, asked: Request, versions: Mapping[str, str | None], report: Report
) -> Iterator[int]:
    """`act`, for a caller that may stop. Each write is added to `report`, and yields its number of jobs."""
    for version in versions.values():
        check_version(version)
    remaining = iter(versions)
    while ids := list(islice(remaining, PER_WRITE)):
        found = search.get_jobs(runtime, ids)
        report.refuse([f"There is no job {job_id}" for job_id in ids if job_id not in found])
        wanted = {KEY + job_id: versions[job_id] for job_id in ids if job_id in found}
        reasons = Reasons(runtime)  # before acting, or these very jobs could make the threads look full
        expected = effects.foresee(runtime, found.values(), asked.action)
        results = actions.apply_each(runtime, asked, wanted)
        deleted = found.keys() - search.get_jobs(runtime, ids).keys() if results.deleted else set()
        report.add(runtime, results, reasons, expected, deleted)
        yield len(ids)


def check_version(version: str | None) -> None:
    if version is not None and not _VERSION.fullmatch(version):
        raise InvalidInput(f"{version!r} is not a job's version, such as review-1-0")


class Bulk(msgspec.Struct):
    """An action on all the jobs that match a filter, and how far it has come."""

    id: str
    where: Filter
    expires: int
    report: Report
    cursor: str | None = None
    listed: bool = False  # all matching jobs have been listed
    total: int = 0
    sample: list[str] = []  # ids of the first jobs
    parts: int = 0
    parts_done: int = 0
    confirmed: bool = False
    forecast: Forecast = msgspec.field(default_factory=Forecast)
    note: str = ""  # given with the confirmation
    stopped: bool = False

    @property
    def finished(self) -> bool:
        return self.stopped or (self.listed and self.parts_done == self.parts)


def _bulk_key(bulk_id: str, part: int | None = None) -> str:
    return f"bulk:{bulk_id}" if part is None else f"bulk:{bulk_id}:{part}"


def _load_bulk(transaction: Transaction, bulk_id: str, now: int) -> Bulk:
    record = transaction.get(_bulk_key(bulk_id)) if re.fullmatch("[0-9a-f]{32}", bulk_id) else None
    if record is None or record.at <= now:
        raise WrongState("That list of jobs is more than a day old. Choose the jobs again")
    return msgspec.json.decode(record.body, type=Bulk)


def _save_bulk(transaction: Transaction, bulk: Bulk) -> None:
    transaction.get(_bulk_key(bulk.id))
    transaction.put(_bulk_key(bulk.id), lanes.EXPIRING, bulk.expires, to_body(bulk))


def get(runtime: Runtime, bulk_id: str) -> Bulk:
    return _load_bulk(Transaction(runtime.store), bulk_id, runtime.now())


def begin(runtime: Runtime, action: str, where: Filter, seconds: float) -> Bulk:
    """Start to list the jobs. Changes none of them."""
    where = where._replace(states=states_for(action, where.states))
    bulk = Bulk(secrets.token_hex(16), where, runtime.now() + _BULK_LIFETIME, Report(action))
    transact(runtime.store, lambda transaction: _save_bulk(transaction, bulk))
    return list_more(runtime, bulk.id, seconds)


def list_more(runtime: Runtime, bulk_id: str, seconds: float) -> Bulk:
    def add_parts(transaction: Transaction) -> Bulk:
        bulk = _load_bulk(transaction, bulk_id, runtime.now())
        if bulk.listed or bulk.stopped:
            return bulk
        page = jobs.find_within(runtime, bulk.where, 25 * PER_WRITE, bulk.cursor, seconds)
        for start in range(0, len(page), PER_WRITE):
            versions = {KEY + job.id: jobs.version(job) for job in page[start : start + PER_WRITE]}
            transaction.put(_bulk_key(bulk_id, bulk.parts), lanes.EXPIRING, bulk.expires, to_body(versions))
            bulk.parts += 1
        bulk.forecast.add(effects.foresee(runtime, page, bulk.report.action).values(), bulk.report.action)
        bulk.sample = (bulk.sample + [job.id for job in page])[:_SAMPLE_SIZE]
        bulk.total, bulk.cursor, bulk.listed = bulk.total + len(page), page.cursor, not page.cursor
        _save_bulk(transaction, bulk)
        return bulk

    return transact(runtime.store, add_parts)


def stop(runtime: Runtime, bulk_id: str) -> Bulk:
    """End it for good. A request that is still at work can write no more, so the report is final."""

    def mark(transaction: Transaction) -> Bulk:
        bulk = _load_bulk(transaction, bulk_id, runtime.now())
        if not bulk.finished:
            bulk.stopped = True
            _save_bulk(transaction, bulk)
        return bulk

    return transact(runtime.store, mark)


def carry_out(runtime: Runtime, bulk_id: str, who: str, seconds: float, note: str = "") -> Bulk:
    """Act on the listed jobs for about this long. All get the `note` of the first call."""
    deadline = time.monotonic() + seconds
    while True:
        bulk, keys = change_jobs(runtime, partial(_next_part, runtime, bulk_id, who, note, Reasons(runtime)))
        follow_up(runtime, bulk.report.action, keys)
        if bulk.finished or time.monotonic() >= deadline:
            return bulk


def _next_part(
    runtime: Runtime, bulk_id: str, who: str, note: str, reasons: Reasons, change: Change
) -> tuple[Bulk, list[str]]:
    bulk = _load_bulk(change, bulk_id, change.now)
    if bulk.stopped:
        return bulk, []
    if not bulk.listed:
        raise WrongState("The jobs are still being counted, so there is nothing to confirm yet")
    part = change.get(_bulk_key(bulk_id, bulk.parts_done))
    if part is None:  # all are done, or another request has just done this one
        return bulk, []
    versions = msgspec.json.decode(part.body, type=dict[str, str])
    change.load(versions)
    present = {key: version for key, version in versions.items() if change.get(key)}
    bulk.report.refuse([f"There is no job {job_id(key)}" for key in versions if key not in present])
    action, bulk.note = bulk.report.action, bulk.note if bulk.confirmed else note
    expected = effects.foresee(
        runtime, [Job(runtime, one) for one in map(change.get, present) if one], action
    )
    results = stage(change, request(action, who, bulk.note or None), present)
    deleted = [job_id(key) for key in present if not change.get(key)]
    bulk.report.add(runtime, results, reasons, expected, deleted)
    bulk.confirmed, bulk.parts_done = True, bulk.parts_done + 1
    change.delete(part.key)
    _save_bulk(change, bulk)
    return bulk, [record.key for record in results.changed]
