"""Taking back the jobs of runners that have died."""

import logging
from functools import partial

from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.outcomes import Outcome, finish, read_or_fail, timed_out
from pseudocron.jobs.snapshot import Snapshot, is_dead, is_in_doubt, read_lease
from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.errors import JobTimedOut
from pseudocron.model.job import job_id, read_job
from pseudocron.model.record import SECOND, Record, to_body
from pseudocron.runner.reporting import Reporter
from pseudocron.site.site import Site
from pseudocron.stores.transaction import Transaction, transact

LOST = "Its runner died or lost its lease while holding this job"


class Rescuer:
    def __init__(self, site: Site, reporter: Reporter) -> None:
        self._site, self._reporter = site, reporter
        # The tokens of this process's job processes, which are rescued once it is known how they ended.
        self.watched: set[str] = set()

    def rescue(self, snapshot: Snapshot, own_token: str = "") -> bool:
        """True if it changed anything that a snapshot shows."""
        site, (alive, dead) = self._site, snapshot.leases
        if misdated := [record for record in alive if _corrected(site, record, snapshot.now)]:
            transact(site.store, partial(_correct, site, [record.key for record in misdated]))
        keys = {read_lease(record.body).token: record.key for record in dead}
        tokens = (snapshot.abandoned() | keys.keys()) - {own_token} - self.watched
        if expired := [record.key for record in dead if record.at <= snapshot.now]:
            transact(site.store, partial(_touch, expired))
        for token in tokens:
            self._rescue(token, keys.get(token), "")
        return bool(tokens or misdated)

    def rescue_known_dead(self, key: str, token: str, ending: str) -> None:
        """For a job process that we have seen end, so that nobody waits for its lease to run out."""
        self._rescue(token, key, ending)
        self._site.notifier.notify()

    def _rescue(self, token: str, key: str | None, ending: str) -> None:
        site = self._site
        jobs = change_jobs(site, partial(_take_back, site, token, key, ending))
        if not jobs:
            return
        cause = f"A job process {ending}" if ending else "A runner died or lost its lease"
        site.log(logging.WARNING, "%s; took back %d job(s)", cause, len(jobs))
        site.notifier.notify()
        for kind in {outcome.kind for _, outcome in jobs}:
            self._reporter.ended([job for job, outcome in jobs if outcome.kind == kind], kind)
        for job, outcome in jobs:
            error = JobTimedOut(outcome.error) if outcome.kind == "error" else None
            if error:
                site.log(logging.ERROR, "Job %s (%s): %s", job_id(job.key), read_job(job.body).name, error)
            self._reporter.signals.announce(job, error)


def _corrected(site: Site, record: Record, now: int) -> Record | None:
    """The lease as it should be, if the clock may have stepped since it was renewed."""
    lease = read_lease(record.body)
    if record.at <= now and is_in_doubt(site, lease):
        # A live runner renews three times in each ttl by its monotonic clock, so half a ttl is enough.
        lease.extended = True
        ttl = lease.ttl or int(site.settings.lock_ttl * SECOND)
        return Record(record.key, record.lane, now + ttl // 2, to_body(lease))
    if lease.ttl and record.at > now + 2 * lease.ttl:
        return Record(record.key, record.lane, now + lease.ttl, record.body)
    return None


def _correct(site: Site, keys: list[str], transaction: Transaction) -> None:
    for record in filter(None, map(transaction.get, keys)):
        if new := _corrected(site, record, site.now()):
            transaction.put(new.key, new.lane, new.at, new.body)


def _touch(keys: list[str], transaction: Transaction) -> None:
    """Rewrite these leases unchanged.

    A locked store can still be read, so only a write shows whether a lock kept their runners from renewing.
    """
    for record in filter(None, map(transaction.get, keys)):
        transaction.touch(record)


def _take_back(
    site: Site, token: str, key: str | None, ending: str, change: Change
) -> list[tuple[Record, Outcome]]:
    """`ending` says how the runner died, if we saw it."""
    lease = None
    if key:
        stored = change.get(key)
        lease = read_lease(stored.body) if stored else None
        if (
            not stored
            or not lease
            or lease.token != token
            or not (ending or is_dead(site, stored, change.now))
        ):
            return []  # it has renewed or moved its lease, or another rescuer came first
        change.delete(key)
    records = change.scan([lanes.RUNNING + token], 100_000)
    jobs = [(record, data) for record in records if (data := read_or_fail(change, record))]
    # Charge the crash to a job only if it was the sole suspect running. A repeat suspect comes before others.
    suspects = [data for _, data in jobs if data.started_as_suspect]
    suspects = [data for data in suspects if data.repeat_suspect] or suspects
    culprit = suspects[0] if len(suspects) == 1 else None
    in_process = lease is not None and lease.kind == "process"
    taken = []
    for record, data in change.pick(jobs, lambda job: job[0].key):
        if in_process and data.cancel:
            outcome = Outcome(
                "cancelled", data.started, change.now, error="Cancelled, and its process was killed"
            )
        elif 0 < data.deadline <= change.now:
            outcome = timed_out(data, data.started, change.now, "its process was killed")
        else:
            outcome = Outcome(
                "lost", data.started, change.now, error=f"Its process {ending}" if ending else LOST
            )
            outcome.blamed = data is culprit
        taken.append((finish(change, record, outcome), outcome))
    return taken
