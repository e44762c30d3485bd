"""The `task` commands, which add, list, show and act on jobs."""

import getpass
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import click

from pseudocron.admin import actions, editing, family, jobs, messages, queueing
from pseudocron.admin.actions import Report
from pseudocron.admin.effects import SUMMARIES, Forecast, foresee
from pseudocron.admin.failures import Group, Groups
from pseudocron.admin.jobs import Filter, Job
from pseudocron.admin.reasons import Reasons
from pseudocron.admin.timeline import Entry, timeline
from pseudocron.api.jobs import check_states
from pseudocron.cli.output import (
    FAILED,
    INTERRUPTED,
    Listing,
    as_text,
    confirm,
    listing,
    note,
    print_json,
    print_table,
    progress,
    say,
    table_or_json,
)
from pseudocron.cli.overview import ATTEMPT_FIELDS
from pseudocron.cli.target import target_options, with_runtime
from pseudocron.cli.values import filled, json_value, moment_at, names_in, span
from pseudocron.model.lanes import STATES
from pseudocron.monitor.display import as_json, mask, mask_text, plural
from pseudocron.runtime import Runtime

_DEFAULT_LIMIT = 50

_FIELDS: dict[str, Callable[[Job], object]] = {
    "id": lambda job: job.id,
    "name": lambda job: job.name,
    "hook": lambda job: job.hook,
    "state": lambda job: job.state,
    "version": jobs.version,
    "queue": lambda job: job.queue,
    "priority": lambda job: job.priority,
    "attempts": lambda job: job.attempts,
    "unique": lambda job: job.unique,
    "schedule": lambda job: jobs.schedule_of(job) or None,
    "tags": lambda job: job.tags,
    "parent": lambda job: job.parent_id,
    "created_at": lambda job: job.created_at,
    "run_at": lambda job: None if job.waiting_for and not job.waiting_for.until else job.run_at,
    "started_at": lambda job: job.started_at,
    "finished_at": lambda job: job.finished_at,
    "progress": lambda job: job.progress and mask(job.progress._asdict()),
    "args": lambda job: mask(job.args),
    "meta": lambda job: mask(job.meta) or None,
    "result": lambda job: mask(job.stored_result),
    "error": lambda job: job.error and mask_text(job.error),
}

_GROUP_FIELDS: dict[str, Callable[[Group], object]] = {
    "group": lambda group: group.key,
    "name": lambda group: group.job.name,
    "jobs": lambda group: group.count,
    "latest": lambda group: group.job.finished_at,
    "pattern": lambda group: group.pattern,
}


@click.group(params=target_options(hidden=True))
def task() -> None:
    """Add, inspect and act on jobs."""


@task.command()
@click.argument("name")
@click.argument("args", type=json_value, required=False)
@click.option("--queue", metavar="NAME")
@click.option("--priority", type=int, metavar="N", help="Lower runs first.")
@click.option("--delay", type=span, metavar="SPAN", help="Such as 90s or 2h.")
@click.option("--at", "run_at", metavar="TIME", help="Such as 2030-01-31T09:00, in the site's time zone.")
@click.option("--max-attempts", type=int, metavar="N")
@click.option(
    "--expires", type=span, metavar="SPAN", help="Fail it if it has not started this long after it is due."
)
@click.option("--unique", metavar="KEY", help="Add nothing while a job with this key is unfinished.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="May be repeated.")
@click.option("--after", multiple=True, metavar="ID", help="Wait for this job to succeed.")
@with_runtime(creates=True)
def add(
    runtime: Runtime, name: str, args: object, run_at: str | None, after: tuple[str, ...], **options: Any
) -> None:
    """Queue the task NAME and print its id. ARGS is JSON, or - to read it from standard input."""
    when = None if run_at is None else moment_at(runtime, run_at)
    job = queueing.queue_job(runtime, name, args, run_at=when, after=names_in(after) or None, **options)
    say(job.id)
    if job.duplicate:
        note("That job already holds the unique key, so nothing was added.")


def _filters(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--parents-of", type=filled, metavar="ID", help="Only jobs that this one runs after."),
        click.option("--children-of", type=filled, metavar="ID", help="Only children of this job's maps."),
        click.option("--tag", type=filled, metavar="TAG", help="Only jobs with this tag."),
        click.option(
            "--group", "error", type=filled, metavar="KEY", help="Only this error, from `task failures`."
        ),
        click.option(
            "--schedule", type=filled, metavar="NAME", help="Only runs of this schedule, such as task:key."
        ),
        click.option(
            "--search",
            "text",
            type=filled,
            metavar="TEXT",
            help="Only jobs with this in their id, name, args or error.",
        ),
        click.option("--queue", type=filled, metavar="NAME", help="Only jobs in this queue."),
        click.option("--name", type=filled, metavar="NAME", help="Only jobs of this task or hook."),
        click.option("--state", "states", multiple=True, metavar="A,B", help=f"Any of {', '.join(STATES)}."),
    ):
        function = option(function)
    return function


@task.command("list")
@_filters
@click.option(
    "--limit", type=click.IntRange(1), metavar="N", help=f"Default: {_DEFAULT_LIMIT} in a table, else all."
)
@click.option("--all", "everything", is_flag=True, help="No limit in a table either.")
@listing(_FIELDS, "id,name,state,attempts,run_at,args,error")
@with_runtime()
def list_(
    runtime: Runtime,
    states: tuple[str, ...],
    limit: int | None,
    everything: bool,
    out: Listing[Job],
    **where: Any,
) -> None:
    """List jobs, newest first. Args that look like secrets are masked."""
    chosen = Filter(tuple(check_states(names_in(states) or None)), **where)
    if out.format == "count" and not limit:
        say(str(jobs.count_matching(runtime, chosen)))
        return
    found = jobs.each_job(runtime, chosen, args="args" in out.fields)
    capped = out.for_people and not everything
    out.print(islice(found, limit or (_DEFAULT_LIMIT if capped else None)), "No jobs match.")
    if capped and not limit and next(found, None):
        note(f"These are the newest {_DEFAULT_LIMIT}. Use --limit or --all for more.")


@task.command()
@click.option("--name", type=filled, metavar="NAME", help="Only jobs of this task or hook.")
@listing(_GROUP_FIELDS, ",".join(_GROUP_FIELDS))
@with_runtime()
def failures(runtime: Runtime, name: str | None, out: Listing[Group]) -> None:
    """Group the failed jobs by task and error, largest first. Choose a group with --name and --group."""
    groups = Groups(runtime, name)
    groups.read(float("inf"))
    out.print(groups.largest_first, "No jobs have failed.")


@task.command()
@click.argument("job_id", metavar="ID")
@click.argument("name")
@click.argument("value", type=json_value, required=False)
@click.option("--if-version", "version", metavar="VERSION", help="Refuse unless it is still in that wait.")
@with_runtime()
def send(runtime: Runtime, job_id: str, name: str, value: object, version: str | None) -> None:
    """Send a job the message NAME, for its wait_for. VALUE is JSON, or - to read it from standard input."""
    outcome, *caveats = messages.send(
        runtime, jobs.require_job(runtime, job_id), name, value, _who(), version
    )
    say(outcome)
    for caveat in caveats:
        note(caveat)


@task.command()
@click.argument("job_id", metavar="ID")
@click.option("--reveal", is_flag=True, help="Do not mask args and results that look like secrets.")
@table_or_json
@with_runtime()
def show(runtime: Runtime, job_id: str, reveal: bool, form: str) -> None:
    """Show a job with its args, and each attempt with its steps, log and error."""
    job, shown = jobs.require_job(runtime, job_id), (lambda value: value) if reveal else mask
    facts = {name: read(job) for name, read in _FIELDS.items()}
    facts |= {"args": job.args, "result": job.stored_result} if reveal else {}
    facts["blocked_by"] = [parent.id for parent in job.blocked_by]
    facts["waits_because"] = Reasons(runtime).of(job) or None
    for name, relatives in ("parents", family.parents_of), ("children", family.children_of):
        counts = family.tally(runtime, relatives(runtime, job), quick=False).counts
        facts[name] = {one.state: one.number for one in counts} or None
    entries = timeline(runtime, job, quick=False).entries
    if form == "json":
        print_json(facts | _past(job, entries, shown))
        return
    print_table(fact for fact in facts.items() if fact[1] not in (None, []))
    say("\nTimeline", lines=True, bold=True)
    for entry in entries:
        _print_entry(entry, shown)
    if tracebacks := [entry.traceback for entry in entries if entry.traceback]:
        say(f"\n{mask_text(tracebacks[-1])}".rstrip(), lines=True)


def _past(job: Job, entries: list[Entry], shown: Callable[[object], object]) -> dict[str, object]:
    def plain(entry: Entry) -> dict[str, object]:
        masked = entry._replace(text=mask_text(entry.text), value=shown(entry.value))
        fields = masked._asdict() | {"parts": [plain(part) for part in entry.parts], "traceback": ""}
        return {name: value for name, value in fields.items() if value not in ("", None, [])}

    return {
        "steps": [{"name": name, "result": shown(result)} for name, result in job.steps],
        "history": [
            {name: read(one) for name, read in ATTEMPT_FIELDS.items() if name not in ("id", "name")}
            for one in job.history
        ],
        "decisions": [
            {"at": one.at, "decision": one.title, "note": mask_text(one.text)}
            for one in entries
            if one.kind == "decision"
        ],
        "log": [line._asdict() | {"message": mask_text(line.message)} for line in job.logs],
        "timeline": [plain(entry) for entry in entries],
    }


def _print_entry(entry: Entry, shown: Callable[[object], object], indent: str = "") -> None:
    def line(at: object, *words: str) -> None:
        say(f"  {as_text(at):20}  {indent}{'  '.join(filter(None, words))}")

    if entry.kind != "attempt":
        title = f"{entry.kind.capitalize()} {entry.title}" if entry.kind in ("step", "map") else entry.title
        value = "" if entry.value is None else as_json(shown(entry.value))
        line(
            entry.at,
            title,
            mask_text(entry.text),
            value and f"old args: {value}" if entry.kind == "decision" else value,
        )
        return
    line(entry.at, entry.title, entry.outcome)
    for part in entry.parts:
        _print_entry(part, shown, "  ")
    if entry.text:
        line(entry.ended_at, f"  {entry.failed_in and f'In {entry.failed_in}: '}{mask_text(entry.text)}")


def _act(
    runtime: Runtime,
    action: str,
    ids: tuple[str, ...],
    everything: bool,
    states: tuple[str, ...],
    version: str | None,
    detail: object = None,
    yes: bool = True,
    edited: list[object] | None = None,
    **where: Any,
) -> None:
    filtered = bool(states) or any(where.values())
    if bool(ids) == (everything or filtered):
        raise click.UsageError("Give either job ids, or --all or a filter such as --state or --name.")
    if version is not None and len(ids) != 1:
        raise click.UsageError("--if-version goes with one job id.")
    if edited:
        if len(ids) != 1:
            raise click.UsageError("--args goes with one job id.")
        _retry_edited(runtime, jobs.require_job(runtime, ids[0]), edited[0], version)
        return
    asked = actions.request(action, _who(), detail)
    versions, forecast = dict.fromkeys(ids, version), Forecast()
    # Listed first, so that a job that arrives or changes while the question is open is left alone.
    found = jobs.get_jobs(runtime, ids).values() if ids else _matching(runtime, action, states, where)
    remaining = iter(found)
    while some := list(islice(remaining, actions.PER_WRITE)):
        forecast.add(foresee(runtime, some, action).values(), action)
        if not ids:
            versions |= {job.id: jobs.version(job) for job in some}
    # A script must say --yes only where the action does more than its name says, or deletes unseen jobs.
    needs_yes = forecast.times_out or (action == "delete" and not ids)
    if versions and not yes and (needs_yes or (forecast.must_ask and sys.stdin.isatty())):
        if ids:
            versions |= {job.id: version or jobs.version(job) for job in found}
        question = f"{action.capitalize()} {plural(len(versions), 'job')}?"
        confirm(" ".join([*forecast.sentences, SUMMARIES[action], question]))
    report = Report(action)
    try:
        with progress(action.capitalize(), 0 if ids else len(versions)) as advance, _ctrl_c() as pressed:
            for handled in actions.act_in_parts(runtime, asked, versions, report):
                advance(handled)
                if pressed.is_set():
                    break
    finally:  # the store may fail half way
        if report.handled or not versions:
            _print_report(report, len(versions) - report.handled)
    if report.handled < len(versions):
        raise SystemExit(INTERRUPTED)
    if report.refused:
        raise SystemExit(FAILED)


def _retry_edited(runtime: Runtime, job: Job, args: object, version: str | None) -> None:
    report = editing.retry(runtime, job, args, _who(), version)
    _print_report(report, 0)
    if report.refused:
        raise SystemExit(FAILED)
    if not editing.can_check(job):
        note(editing.UNCHECKED)


def _matching(runtime: Runtime, action: str, states: tuple[str, ...], where: dict[str, Any]) -> Iterable[Job]:
    # A cancelled job was stopped on purpose, so it is retried only if --state names it.
    default = ["failed"] if action == "retry" else actions.STATES[action]
    chosen = Filter(actions.states_for(action, check_states(names_in(states) or default)), **where)
    return jobs.each_job(runtime, chosen)


@contextmanager
def _ctrl_c() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that a write is not cut off before it has been counted."""
    pressed, usual = threading.Event(), signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) != usual:
        yield pressed
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        pressed.set()

    signal.signal(signal.SIGINT, handle)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)


def _print_report(report: Report, left: int) -> None:
    for reason in report.reasons:
        note(f"Error: {reason}")
    if report.handled != 1 or not report.refused:
        say(report.outcome)
    for caveat in [actions.stopped_words(left)] * bool(left) + report.caveats:
        note(caveat)


def _who() -> str:
    try:
        return f"{getpass.getuser()} (command line)"
    except (KeyError, OSError):  # a container's user may have no name
        return "someone on the command line"


def _add_action(action: str, summary: str, *extra: Callable[[Any], Any]) -> None:
    @click.argument("ids", nargs=-1, metavar="[ID]...")
    @click.option("--all", "everything", is_flag=True, help="Every job that allows it.")
    @click.option(
        "--if-version",
        "version",
        metavar="VERSION",
        help="Refuse if the job has changed from this version, which `task show` prints.",
    )
    @_filters
    @with_runtime()
    def command(runtime: Runtime, **options: Any) -> None:
        _act(runtime, action, **options)

    for option in extra:
        option(command)
    task.command(action, help=summary)(command)


_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
_add_action(
    "retry",
    "Queue failed jobs again, with all their attempts.",
    click.option(
        "--args",
        "edited",
        type=lambda text: [json_value(text)],  # in a list, to tell null from no option
        metavar="JSON",
        help="All of one job's new args, or - to read them from standard input. A mask keeps its secret.",
    ),
)
_add_action("run", "Make waiting jobs due now. That ends a sleep, and times out a wait.", _yes)
_add_action("cancel", "Cancel jobs. A running one stops at its next progress or step call.", _yes)
_add_action("delete", "Delete jobs with their history.", _yes)
_add_action(
    "approve",
    "Run jobs that are in review again.",
    click.option("--data", "detail", type=json_value, metavar="JSON", help="For current_job().approval."),
)
_add_action("reject", "End jobs that are in review, as cancelled.", click.option("--reason", "detail"))
