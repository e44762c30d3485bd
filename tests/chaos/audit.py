"""Compares what the processes of a chaos run wrote down with what the store recorded."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from tests.chaos.families import check_families
from tests.chaos.players import ACCOUNTS, LIMITS, MESSAGES, NEW_NAME, STEPS, TASKS, tag_of

LEASE = 2.0
EVERY_JOB = 10_000_000
LAG = 1.0  # seconds allowed, on a loaded machine, between a job's end and the write of its outcome


class Fault(NamedTuple):
    kind: str
    pid: int | None  # None: it affects every process
    began: float
    ended: float


class Execution(NamedTuple):
    stamp: str
    pid: int
    began: float
    ended: float


@dataclass
class Report:
    accepted: int
    faults: Counter
    states: Counter = field(default_factory=Counter)
    repeats: Counter = field(default_factory=Counter)  # by the kind of fault that explains them
    checked: Counter = field(default_factory=Counter)  # how much each audit had to look at
    problems: list = field(default_factory=list)


def explain(execution, faults):
    """The kind of fault that kept this execution's outcome from the store, or None."""
    recorded_by, stall = execution.ended + LAG, None
    for fault in faults:
        if fault.pid not in (None, execution.pid) or fault.ended + LAG < execution.began:
            continue
        if fault.began > recorded_by:
            break
        if fault.kind in ("kill", "job kill", "hup"):
            return fault.kind
        if fault.kind.startswith("long"):  # a short stall delays an outcome, and must repeat nothing
            stall = stall or fault.kind
        recorded_by += fault.ended - fault.began
    return stall


def _check(job, executions, faults, report):
    endings = ["cancelled"] if job.name.startswith("unwanted") else ["done"]
    if job.state not in endings and (job.state, job.name) != ("review", "once"):
        yield f"is {job.state}: {job.error}"
    if job.name == "once" and len(executions) > 1:
        yield f"may run at most once, and ran {len(executions)} times"
    if job.state == "done" and job.result not in [one.stamp for one in executions]:
        yield "is done with a result that no run gave"
    if len(executions) > 1:
        history = job.history
        if len(executions) > len(history):
            yield f"ran {len(executions)} times, and its history shows {len(history)}"
        recorded = {job.result, *(attempt.error.removeprefix("RuntimeError: ") for attempt in history)}
        for execution in executions:
            if execution.stamp not in recorded:
                kind = explain(execution, faults)
                report.repeats[kind or "unexplained"] += 1
                if not kind:
                    endings = [(attempt.outcome, attempt.error) for attempt in history]
                    yield f"({job.name}) was repeated with no fault near {execution}: {endings}"


def most_at_once(executions):
    changes = sorted([(one.began, 1) for one in executions] + [(one.ended, -1) for one in executions])
    return max(accumulate(change for _, change in changes), default=0)


def most_within(span, executions):
    starts = sorted(one.began for one in executions)
    return max((bisect_left(starts, at + span) - place for place, at in enumerate(starts)), default=0)


def _limits_of(job):
    """The options of each, by name."""
    name = "renamed" if job.name == NEW_NAME else job.name
    options = TASKS[name][2]
    limits = {one: LIMITS[one] for one in options.get("limits", ())}
    if (key := options.get("concurrency_key")) or "concurrency" in options:
        limits[name] = {"concurrency": options.get("concurrency", 1), "key": key}
    return limits


def _check_limits(jobs, executions, renamers, report):
    """Counts the runs that gave a result. Their runners kept their leases, so no fault excuses them."""
    places, limits = defaultdict(list), {}
    for job in jobs.values():
        for name, limit in _limits_of(job).items():
            limits[name] = limit
            key, cost = job.args.get(limit.get("key"), "any"), job.args.get(limit.get("cost"), 1)
            for run in [one for one in executions[job.id] if one.stamp == job.result]:
                # While old and new code overlap, each counts a renamed task's own limit apart.
                places[name, key, name == "renamed" and run.pid in renamers] += [run] * cost
            report.checked[f"{name} jobs"] += 1
    for (name, account, _), runs in places.items():
        concurrency, rate = limits[name]["concurrency"], limits[name].get("rate")
        if (most := most_at_once(runs)) > concurrency:
            yield f"The limit {name} had {most} at once for account {account}"
        # A job may be frozen between being let in and starting. It holds a slot meanwhile.
        if rate and (most := most_within(rate[1], runs)) > rate[0] + concurrency:
            yield f"The limit {name} had {most} starts within {rate[1]} s"


def _check_tags(cron, jobs, report):
    for tag in map(tag_of, range(ACCOUNTS)):
        tagged = {job.id for job in jobs.values() if tag in job.tags}
        found = {job.id for job in cron.find_jobs(tag=tag, limit=EVERY_JOB)}
        report.checked["tags"] += len(tagged)
        if found != tagged:
            yield f"The tag {tag} misses {tagged - found}, and wrongly finds {found - tagged}"


def _check_messages(job, returned, report):
    report.checked["waits"] += 1
    first, second = MESSAGES
    if returned != {f"{first},{first} {job.id},{second} {job.id}"}:
        yield f"got {returned} from its waits"


def _check_parents(job, jobs, executions, report):
    report.checked["dependants"] += 1
    for parent in job.args["parents"]:
        successes = [one for one in executions[parent] if parent in jobs and one.stamp == jobs[parent].result]
        for execution in executions[job.id]:
            if not successes or execution.began < successes[0].ended:
                yield f"started before its parent {parent} had succeeded"


def _check_isolation(executions, job_processes, report):
    report.checked["isolated jobs"] += 1
    for execution in executions:
        if execution.pid not in job_processes:
            yield f"ran outside a job process: {execution}"


def _check_steps(job, runs, returned, faults, report):
    if [name for name, _ in job.steps] != STEPS:
        yield f"has the steps {job.steps}"
    stalls = [fault for fault in faults if fault.kind.startswith("long")]
    for name, stamp in job.steps:
        label = f"{job.id}/{name}"
        report.checked["steps"] += 1
        kept = next((one for one in runs[label] if one.stamp == stamp), None)
        if not kept or returned[label] - {stamp}:
            yield f"has stored {stamp} for the step {name}, which returned {returned[label]}"
            continue
        for other in set(runs[label]) - {kept}:
            # Only a runner that stalled past its lease can start a step that another has finished.
            if not explain(other, faults if other.began < kept.began else stalls):
                yield f"repeated the step {name} with no fault near {other}"


def _read_executions(lines):
    executions = defaultdict(list)
    for line in lines:
        label, pid, began, seconds = line.split()
        ended = float(began) + float(seconds)
        executions[label].append(Execution(f"{pid} {began}", int(pid), float(began), ended))
    return executions


def audit(cron, crew, faults, isolation, stopped):
    """`stopped` says which parents a person has cancelled or deleted."""
    accepted = set(crew.notes("accepted"))
    report = Report(len(accepted), Counter(fault.kind for fault in faults))
    executions, steps = _read_executions(crew.notes("runs")), _read_executions(crew.notes("steps"))
    job_processes = set(map(int, crew.notes("job-processes")))
    returned = defaultdict(set)
    for line in crew.notes("returned"):
        label, stamp = line.split(maxsplit=1)
        returned[label].add(stamp)
    # A job whose producer died between the commit and its own note is held to the same rules.
    jobs = {job.id: job for job in cron.find_jobs(limit=EVERY_JOB)}
    for job_id in sorted(accepted | executions.keys() | jobs.keys()):
        job, is_deleted = jobs.get(job_id), stopped.get(job_id) == "delete"
        problems = list(_check(job, executions[job_id], faults, report)) if job else []
        if bool(job) == is_deleted:
            problems.append("is back after its deletion" if job else "is lost")
        if job and job.name == "chooser":
            problems += _check_messages(job, returned[job_id], report)
        if job and job.name == "stepped":
            problems += _check_steps(job, steps, returned, faults, report)
        if job and job.name == "dependant":
            problems += _check_parents(job, jobs, executions, report)
        if job and job.name == "isolated" and isolation:
            problems += _check_isolation(executions[job_id], job_processes, report)
        report.problems += [f"Job {job_id} {problem}" for problem in problems]
        if job_id in accepted:
            report.states[job.state if job else "deleted" if is_deleted else "lost"] += 1
    report.problems += _check_limits(jobs, executions, set(map(int, crew.notes("renamers"))), report)
    report.problems += _check_tags(cron, jobs, report)
    report.problems += check_families(jobs, returned, stopped, report)
    return report
