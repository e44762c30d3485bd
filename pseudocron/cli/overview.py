"""The commands `status`, `doctor` and `history`."""

from collections.abc import Callable, Iterator

import click

from pseudocron.admin import jobs, limits, operations, schedules
from pseudocron.admin.jobs import Attempt
from pseudocron.cli.output import FAILED, Listing, listing, print_json, print_table, say, table_or_json
from pseudocron.cli.target import has_code, with_runtime
from pseudocron.monitor import compatibility, health
from pseudocron.monitor.display import mask_text, plural, time_words
from pseudocron.monitor.reading import Reading
from pseudocron.monitor.reading import listing as some_of
from pseudocron.runtime import Runtime

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}
_COUNT_CAP = 1_000_000
_MOST_LIMITS = 20  # in a table

ATTEMPT_FIELDS: dict[str, Callable[[Attempt], object]] = {
    "id": lambda one: one.job.id,
    "name": lambda one: one.job.name,
    "attempt": lambda one: one.number,
    "outcome": lambda one: one.outcome,
    "started_at": lambda one: one.started_at,
    "ended_at": lambda one: one.ended_at,
    "seconds": lambda one: one.started_at and round((one.ended_at - one.started_at).total_seconds(), 3),
    "error": lambda one: mask_text(one.error) or None,
    "traceback": lambda one: mask_text(one.traceback) or None,
}


@click.command()
@table_or_json
@with_runtime()
def status(runtime: Runtime, form: str) -> None:
    """Show health, jobs by state, runners, limits and what is next."""
    counts, now = operations.counts(runtime, _COUNT_CAP), operations.now(runtime)
    runners, paused, found = (
        operations.runners(runtime),
        list(operations.paused(runtime)),
        health.check(runtime),
    )
    paused += [operations.Pause("schedule", one.name) for one in schedules.paused_schedules(runtime)]
    timed = schedules.list_schedules(runtime, limit=50)
    coming = next((one for one in timed.items if one.next_at and not one.paused and not _gone(one)), None)
    uses = limits.list_limits(Reading(runtime))
    if form == "json":
        print_json(
            {
                "ok": found.ok,
                "summary": found.summary,
                "store": runtime.store.location,
                "jobs": counts,
                "schedules": timed.total,
                "next": coming and {"name": coming.name, "at": coming.next_at},
                "runners": [one._asdict() for one in runners],
                "limits": [one._asdict() for one in uses],
                "paused": [one._asdict() for one in paused],
            }
        )
    else:
        fine = all(one.level == "ok" for one in found.findings)
        by_state = (f"{count:,}{'+' * (count == _COUNT_CAP)} {state}" for state, count in counts.items())
        soon = (
            f"; next is {coming.name}, {time_words(coming.next_at, now)}" if coming and coming.next_at else ""
        )
        live = [
            f"{one.kind} on {one.host} (pid {one.pid}), {plural(one.jobs, 'job')}, "
            f"started {time_words(one.started_at, now)}"
            for one in runners
        ]
        print_table(
            [
                ("Health", found.summary + ("" if fine else " `doctor` says what to do.")),
                ("Store", runtime.store.location),
                ("Jobs", ", ".join(by_state)),
                ("Schedules", f"{timed.total:,}{soon}"),
                *(("" if index else "Runners", one) for index, one in enumerate(live or ["none right now"])),
                *(("" if index else "Limits", one) for index, one in enumerate(_limit_lines(uses))),
                ("Paused", ", ".join(f"{one.kind} {one.name}" for one in paused) or "nothing"),
            ]
        )
    if not found.ok:
        raise SystemExit(FAILED)


def _limit_lines(uses: list[limits.LimitUse]) -> Iterator[str]:
    for one in uses[:_MOST_LIMITS]:
        whose = f"shared by {some_of(one.tasks)}" if one.shared else "its own"
        yield f"{one.name} ({whose}): {', '.join(one.use)}; {one.status_words}"
    if more := uses[_MOST_LIMITS:]:
        yield f"and {len(more):,} more, which --format json lists"


def _gone(item: schedules.Item) -> bool:
    return item.orphaned and has_code()


@click.command()
@click.option("--strict", is_flag=True, help="Exit with 1 on a warning too.")
@click.option(
    "--ignore",
    multiple=True,
    metavar="NAME",
    help="Another app's task or hook, or a pattern such as 'billing.*'. May be repeated.",
)
@table_or_json
@with_runtime()
def doctor(runtime: Runtime, strict: bool, ignore: tuple[str, ...], form: str) -> None:
    """Check that jobs get done, and that this code can run those that wait."""
    if not has_code():
        # A new app has no store yet, which is fine. A --store that is missing is a typo, and this raises.
        operations.paused(runtime)
    found = compatibility.check(runtime, ignore) if has_code() else health.check(runtime)
    if form == "json":
        findings = [one._asdict() for one in found.findings]
        print_json({"ok": found.ok, "summary": found.summary, "findings": findings})
    else:
        for one in found.findings:
            say(f"{one.level:<9}", fg=_COLOURS[one.level], nl=False)
            say(one.message)
            if one.advice:
                say(f"{'':<9}{one.advice}", dim=True)
        errors = sum(one.level == "error" for one in found.findings)
        say()
        say(found.summary if found.ok else f"Not working: {plural(errors, 'error')}.", bold=True)
    if not found.ok or (strict and any(one.level != "ok" for one in found.findings)):
        raise SystemExit(FAILED)


@click.command()
@click.argument("name", required=False)
@click.option("--failures", is_flag=True, help="Only attempts that did not succeed.")
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=50, show_default=True, metavar="N")
@listing(ATTEMPT_FIELDS, "ended_at,name,outcome,attempt,seconds,id,error")
@with_runtime()
def history(runtime: Runtime, name: str | None, failures: bool, limit: int, out: Listing[Attempt]) -> None:
    """List the latest attempts, of all jobs or of NAME."""
    out.print(jobs.history(runtime, name=name, limit=limit, failures=failures), "No attempts match.")
