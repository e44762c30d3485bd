"""The checks behind `doctor`, the dashboard's overview and the health endpoint. `_CHECKS` lists them."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pseudocron.jobs import search, status
from pseudocron.jobs.job import Job
from pseudocron.jobs.snapshot import read_lease
from pseudocron.model import lanes
from pseudocron.model.errors import StoreError, StoreMissing
from pseudocron.model.job import TASK_PREFIX
from pseudocron.monitor import backlog, notes
from pseudocron.monitor.display import link
from pseudocron.monitor.reading import COUNT_LIMIT, PATIENCE, Finding, Reading, count, listing, name_of, span
from pseudocron.runtime import Runtime
from pseudocron.stores.protocol import OlderFormat

_LOOPBACK_NORMAL = {
    "ok": "reached the runner",
    "no-address": "had no address to go to, so jobs run in the process that finds them",
    "other-code": "reached a process with other hooks, as happens during a deploy",
}
_LOOPBACK_FAULTS = {
    "unauthorized": (
        "was refused",
        "Exempt /_pseudocron/run from the sign-in in front of it, or put user:password in `loopback_url`",
    ),
    "redirect": (
        "was redirected",
        "Set `loopback_url` to the final address, or make PseudoCron the outermost middleware",
    ),
    "tls": ("failed at TLS", "Give `loopback_url` a name that the certificate covers, or a plain local port"),
    "timeout": ("timed out", "Check that a web worker is free to answer and no firewall drops the request"),
    "unreachable": ("could not connect", "Set `loopback_url` to an address that this host can reach"),
    "wrong-responder": (
        "was answered by something other than this site's runner",
        "Check that `loopback_url` is this site, and that no cache or proxy answers /_pseudocron/run",
    ),
}

OFTEN = 3  # interruptions of one job
_RECENT_ATTEMPTS = 200
_NEXT_IN_A_LANE = 5
_WORST_FIRST = ("error", "warning", "ok")


class Health(NamedTuple):
    findings: list[Finding]  # worst first

    @property
    def ok(self) -> bool:
        """False if work is not getting done. Warnings leave it true."""
        return all(finding.level != "error" for finding in self.findings)

    @property
    def summary(self) -> str:
        if not self.ok:
            return self.findings[0].message
        if warnings := sum(finding.level == "warning" for finding in self.findings):
            return f"Working, with {count(warnings, 'thing')} to look at."
        return "Everything is working."


def check(runtime: Runtime, *more: Callable[[Reading], Iterator[Finding]]) -> Health:
    """Run every check, and then `more`. Never raises, and only reads."""
    findings: list[Finding] = []
    try:
        reading = Reading(runtime)
        for one in *_CHECKS, *more:
            findings += one(reading)
    except StoreMissing:
        advice = "It is made at the site's first visit or job. If there has been one, check `store`."
        findings = [
            Finding("store", "warning", f"There is no store at {runtime.store.location} yet.", advice)
        ]
    except OlderFormat as error:
        findings = [Finding("store", "error", str(error), "Check again once the site has upgraded it.")]
    except StoreError as error:
        advice = "Check that it is up, has free space and matches `store`. Work resumes when it is back."
        findings = [Finding("store", "error", f"The store cannot be used: {error}", advice)]
    except Exception as error:
        runtime.log.seldom("health", logging.ERROR, "A health check raised", error=error)
        message = f"The checks stopped at a {type(error).__name__}."
        findings.append(Finding("health", "error", message, "The log has the traceback."))
    # Outside the checks, since this matters most before there is a store.
    if release := runtime.store_choice.release_folder:
        message = f"The store is in the release folder {release}, so a server refuses to start."
        findings.append(Finding("durability", "error", message, runtime.store_choice.release_advice))
    return Health(sorted(findings, key=lambda finding: _WORST_FIRST.index(finding.level)))


def _store(reading: Reading) -> Iterator[Finding]:
    runtime = reading.runtime
    yield Finding("store", "ok", f"The store answers at {runtime.store.location}.")
    for problem, advice in runtime.store.risks():
        yield Finding("durability", "warning", f"{problem.removesuffix('.')}.", advice)
    if runtime.store_choice.is_ephemeral:
        message = "The store is inside a container and not on a volume, so jobs vanish with the container."
        advice = f"Mount a volume at {runtime.instance.resolve()}, or set `store`."
        yield Finding("durability", "warning", message, advice)


def _runner(reading: Reading) -> Iterator[Finding]:
    """An idle site has no runner, so the lack of one is judged by whether work is overdue."""
    if reading.runners:
        who = listing(f"{one.kind} on {one.host} (pid {one.pid})" for one in reading.runners)
        message = f"{count(len(reading.runners), 'runner')} alive: {who}."
    elif seen := status.latest(reading.runtime.store, "runner"):
        message = f"A runner ({seen.facts.get('kind')}) was last seen {span(reading.now - seen.at)} ago."
    else:
        message = "No runner has started yet. One starts when work is due."
    yield Finding("runner", "ok", message)


def _abandoned(reading: Reading) -> Iterator[Finding]:
    dead = reading.snapshot.leases[1]
    held = [lanes.RUNNING + token for token in reading.snapshot.abandoned()]
    if jobs := reading.runtime.store.count(held, COUNT_LIMIT):
        stuck = any(reading.now - record.at >= PATIENCE for record in dead)
        yield Finding(
            "runner",
            "error" if stuck else "warning",
            f"A runner died holding {count(jobs, 'job')}.",
            "The next runner takes them back. If none starts, visit the site or call "
            f"`{reading.command} run`.",
            link("jobs", state="running"),
        )


def _loopback(reading: Reading) -> Iterator[Finding]:
    """A fault is only a warning, since the runner then starts in the process that sent the request."""
    used = reading.runtime.settings.trigger not in ("thread", "off")
    if not (report := used and status.latest(reading.runtime.store, "loopback")):
        return
    cause, detail = report.facts["cause"], report.facts["detail"]
    subject = f"The last loopback, {span(reading.now - report.at)} ago,"
    if cause in _LOOPBACK_NORMAL:
        yield Finding("loopback", "ok", f"{subject} {_LOOPBACK_NORMAL[cause]}.")
    else:
        what, advice = _LOOPBACK_FAULTS.get(cause, (f"failed: {cause}", "Check `loopback_url`"))
        advice += '. Jobs still run, in the process that finds them; trigger="thread" skips the loopback.'
        advice += " The next loopback that works clears this."
        yield Finding("loopback", "warning", f"{subject} {what} ({detail}).", advice)


def _broker(reading: Reading) -> Iterator[Finding]:
    settings = reading.runtime.settings
    if not settings.broker:
        return
    report = status.latest(reading.runtime.store, "broker")
    if not report or reading.now - report.at >= PATIENCE:  # a live consumer repeats its report
        if not settings.produce_only:
            when = f"for {span(reading.now - report.at)}" if report else "yet"
            advice = f"One starts with a web process's first visit, or with `{reading.command} worker`."
            yield Finding("broker", "warning", f"No RabbitMQ consumer has been seen {when}.", advice)
    elif error := report.facts.get("error"):
        advice = "Check that RabbitMQ is up and matches `broker`. Messages wait there meanwhile."
        yield Finding("broker", "error", f"The RabbitMQ consumer reports: {error}", advice)
    else:
        yield Finding(
            "broker", "ok", f"A RabbitMQ consumer was connected {span(reading.now - report.at)} ago."
        )


def _time_limits(reading: Reading) -> Iterator[Finding]:
    ids = [job_id for runner in reading.runners for job_id in runner.overdue]
    if jobs := search.get_jobs(reading.runtime, ids).values():
        which = listing(f"{job.name} ({job.id})" for job in jobs)
        yield Finding(
            "time-limit",
            "warning",
            f"{count(len(jobs), 'job')} still running past the time limit: {which}.",
            "Restart the process to end it. Give the job's network calls time-outs, or raise its `timeout`.",
            link("jobs", state="running"),
        )


def _stuck(reading: Reading) -> Iterator[Finding]:
    runtime, snapshot = reading.runtime, reading.snapshot
    stuck = [job_id for record in snapshot.leases[0] for job_id in read_lease(record.body).stuck]
    if jobs := search.get_jobs(runtime, stuck).values():
        which = listing(f"{job.name} ({job.id})" for job in jobs)
        message = (
            f"{count(len(jobs), 'job')} stuck in a thread, long after a time limit or a cancel: {which}."
        )
        advice = (
            "Restart the process to end it. With `isolate=True` and `timeout=`, the task's limit is hard."
        )
        yield Finding("stuck", "error", message, advice, link("jobs", state="running"))


def _retries(reading: Reading) -> Iterator[Finding]:
    attempts = search.history(reading.runtime, limit=_RECENT_ATTEMPTS, failures=True)
    unfinished = [one for one in attempts if one.job.state in ("waiting", "running")]
    upcoming = _running_or_next(reading)
    jobs = dict.fromkeys([*(one.job for one in unfinished), *upcoming])
    if often := [job for job in jobs if job.data.interruptions + job.data.deaths >= OFTEN]:
        yield Finding(
            "interrupted",
            "warning",
            f"Interrupted {OFTEN} times or more: {listing(f'{job.name} ({job.id})' for job in often)}.",
            "Look for worker recycling (such as gunicorn's --max-requests) or out-of-memory kills. "
            "Split a long job into steps, or give its task `isolate=True`.",
            link("job", id=often[0].id),
        )
    retrying = [one.job for one in unfinished if one.outcome == "error"]
    retrying += [job for job in upcoming if job.data.attempts and job.error]
    if retrying:
        advice = f"Read the errors with `{reading.command} history`, or in the dashboard."
        message = f"Being retried after an error: {listing(job.name for job in retrying)}."
        yield Finding("retrying", "warning", message, advice, link("job", id=retrying[0].id))


def _running_or_next(reading: Reading) -> list[Job]:
    """The running jobs, and the next few of each hook that has had errors.

    The latest attempts alone would not do, since one hook's many errors would hide another's few.
    """
    store = reading.runtime.store
    hooks = {lanes.parts(lanes.ATTEMPTS, lane)[0] for lane in store.lanes(lanes.ATTEMPTS)}
    of_jobs = [lane for lane in reading.snapshot.waiting if lane.startswith((lanes.READY, lanes.DELAYED))]
    heads = store.heads([lane for lane in of_jobs if lanes.waiting(lane).hook in hooks], _NEXT_IN_A_LANE)
    return [*reading.running_jobs, *(Job(reading.runtime, record) for record in heads)]


def _in_state(reading: Reading, prefix: str) -> str:
    """Such as "2 jobs (a, b)", or nothing."""
    names = list(reading.runtime.store.lanes(prefix))
    jobs = reading.runtime.store.count(names, COUNT_LIMIT)
    hooks = (name_of(lanes.parts(prefix, name)[0]) for name in names)
    return f"{count(jobs, 'job')} ({listing(hooks)})" if jobs else ""


def _failures(reading: Reading) -> Iterator[Finding]:
    if failed := _in_state(reading, lanes.FAILED):
        advice = (
            f"Read the errors, then use `{reading.command} task retry` or `task delete`, or the dashboard."
        )
        yield Finding(
            "failures", "warning", f"{failed} failed, with no attempts to come.", advice, "failures"
        )
    else:
        yield Finding("failures", "ok", "There are no failed jobs.")


def _reviews(reading: Reading) -> Iterator[Finding]:
    if parked := _in_state(reading, lanes.REVIEW):
        advice = f"Use `{reading.command} task approve` or `task reject`, or the dashboard."
        yield Finding("reviews", "warning", f"{parked} waiting for review.", advice, "review")


def _orphans(reading: Reading) -> Iterator[Finding]:
    names = [one.name for one in reading.schedules if one.orphaned]
    if names and not reading.runtime.settings.produce_only:
        advice = (
            f"Import the module that declares it, or use `{reading.command} schedule delete` "
            "or the dashboard."
        )
        message = f"This code does not declare the schedule {listing(names)}."
        yield Finding("orphans", "warning", message, advice, link("schedules", q=names[0]))


def _pauses(reading: Reading) -> Iterator[Finding]:
    paused = [
        f"the {kind} {name_of(TASK_PREFIX + name) if kind == 'hook' else name}"
        for kind, name in sorted(reading.snapshot.paused)
    ]
    paused += [f"the schedule {one.name}" for one in reading.schedules if one.paused]
    if paused:
        advice = f"When it is time, use `{reading.command} resume` or the dashboard."
        where = "./#paused" if reading.snapshot.paused else link("schedules", paused=1)
        yield Finding("pauses", "warning", f"Paused: {listing(paused)}.", advice, where)


_CHECKS: tuple[Callable[[Reading], Iterator[Finding]], ...] = (
    _store,
    backlog.overdue,
    backlog.unhandled,
    _runner,
    _abandoned,
    _loopback,
    _broker,
    _time_limits,
    _stuck,
    notes.findings,
    _retries,
    _failures,
    backlog.stranded,
    _reviews,
    _orphans,
    _pauses,
)
