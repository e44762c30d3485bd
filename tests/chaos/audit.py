"""Compares what the processes of a chaos run wrote down with what the store recorded."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from pseudocron.jobs.search import get_jobs
from tests.chaos.players import STEPS, TASKS

LEASE = 2.0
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
    if job.state != "done" and (job.state, job.name) != ("review", "once"):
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
                    yield f"was repeated with no fault near {execution}"


def most_at_once(executions):
    changes = sorted([(one.began, 1) for one in executions] + [(one.ended, -1) for one in executions])
    return max(accumulate(change for _, change in changes), default=0)


def _check_limits(jobs, executions, report):
    """Counts the runs that gave a result. Their runners kept their leases, so no fault excuses them."""
    places = defaultdict(list)
    for job in jobs.values():
        if job.name in ("limited", "keyed"):
            place = job.name, job.args["account"] if job.name == "keyed" else "any"
            places[place] += [one for one in executions[job.id] if one.stamp == job.result]
            report.checked[f"{job.name} jobs"] += 1
    for (name, account), runs in places.items():
        if (most := most_at_once(runs)) > TASKS[name][2].get("concurrency", 1):
            yield f"The task {name} ran {most} jobs at once for account {account}"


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


def audit(cron, crew, faults, isolation):
    accepted = set(crew.notes("accepted"))
    report = Report(len(accepted), Counter(fault.kind for fault in faults))
    executions, steps = _read_executions(crew.notes("runs")), _read_executions(crew.notes("steps"))
    job_processes = set(map(int, crew.notes("job-processes")))
    returned = defaultdict(set)
    for line in crew.notes("returned"):
        label, stamp = line.split(maxsplit=1)
        returned[label].add(stamp)
    # A job whose producer died between the commit and its own note is held to the same rules.
    ids = sorted(accepted | executions.keys())
    jobs = get_jobs(cron.runtime, ids)
    for job_id in ids:
        job = jobs.get(job_id)
        problems = list(_check(job, executions[job_id], faults, report)) if job else ["is lost"]
        if job and job.name == "stepped":
            problems += _check_steps(job, steps, returned, faults, report)
        if job and job.name == "dependant":
            problems += _check_parents(job, jobs, executions, report)
        if job and job.name == "isolated" and isolation:
            problems += _check_isolation(executions[job_id], job_processes, report)
        report.problems += [f"Job {job_id} {problem}" for problem in problems]
        if job_id in accepted:
            report.states[job.state if job else "lost"] += 1
    report.problems += _check_limits(jobs, executions, report)
    return report
