"""The commands `pause`, `resume`, `prune`, `copy-store` and `backup`."""

import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import click

from pseudocron.admin import jobs, operations, schedules, tasks
from pseudocron.admin.copying import Copy
from pseudocron.cli.output import FAILED, Problem, note, progress, say
from pseudocron.cli.target import forbid_upgrades, given_namespace, has_code, store_runtime, with_runtime
from pseudocron.cli.values import span
from pseudocron.model.checks import nearest
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.record import FOREVER, SECOND
from pseudocron.monitor.display import plural
from pseudocron.runtime import Runtime

_name = click.argument("name", required=False)
_queue = click.option("--queue", metavar="NAME", help="A whole queue, in place of NAME.")


def _chosen(name: str | None, queue: str | None) -> operations.Pause:
    if name is not None and queue is None:
        return operations.Pause("hook", name)
    if queue is not None and name is None:
        return operations.Pause("queue", queue)
    raise click.UsageError("Give either the NAME of a task, hook or schedule, or --queue.")


def _subject(name: str | None, queue: str | None) -> str:
    return f"the queue {queue}" if name is None else name


@click.command()
@_name
@_queue
@with_runtime(creates=True)
def pause(runtime: Runtime, name: str | None, queue: str | None) -> None:
    """Start no more jobs of a task, hook or queue. Running ones finish."""
    subject = _subject(name, queue)
    say(
        f"Paused {subject}."
        if operations.pause(runtime, *_chosen(name, queue))
        else f"Already paused: {subject}."
    )
    known = tasks.names()
    if name and has_code() and name.removeprefix(TASK_PREFIX) not in known:
        note(f"Warning: this app has no task or hook {name!r}.{nearest(name, known)}")


@click.command()
@_name
@_queue
@click.option("--limit", metavar="NAME", help="A limit that a job's retry has put on hold.")
@click.option("--all", "everything", is_flag=True, help="Every paused task, hook, queue and schedule.")
@with_runtime()
def resume(
    runtime: Runtime, name: str | None, queue: str | None, limit: str | None, everything: bool
) -> None:
    """Undo a pause, or end a limit's hold."""
    if limit is not None:
        if name or queue or everything:
            raise click.UsageError("--limit takes no NAME, --queue or --all.")
        say(operations.end_hold(runtime, limit))
        return
    if everything and (name or queue):
        raise click.UsageError("--all takes no NAME or --queue.")
    subject = "" if everything else _subject(name, queue)
    resumed = []
    if everything:
        for kind, one in operations.paused(runtime):
            operations.resume(runtime, kind, one)
            resumed.append(f"the {kind} {one}")
    elif operations.resume(runtime, *_chosen(name, queue)):
        resumed.append(subject)
    if queue is None:
        resumed += [f"the schedule {one}" for one in schedules.resume_schedules(runtime, name)]
    say(f"Resumed {', '.join(resumed)}." if resumed else f"Not paused: {subject or 'anything'}.")


@click.command()
@click.option("--older-than", type=span, metavar="SPAN", help="Such as 7d; 0 for all. Default: history_age.")
@click.option(
    "--keep", type=click.IntRange(0), metavar="N", help="At most this many. Default: history_count."
)
@with_runtime()
def prune(runtime: Runtime, older_than: float | None, keep: int | None) -> None:
    """Delete old done and cancelled jobs. Failed jobs stay."""
    if not has_code():  # the app may keep more than the default settings would
        if older_than is None and keep is None:
            raise click.UsageError("With no app to take settings from, give --older-than or --keep.")
        older_than = FOREVER / SECOND if older_than is None else older_than
        keep = sys.maxsize if keep is None else keep
    before, pruned = jobs.count_matching(runtime, jobs.Filter(("done", "cancelled"))), 0
    with progress("Pruning", before) as advance:
        for count in operations.prune(runtime, age=older_than, keep=keep):
            pruned += count
            advance(count)
        advance(max(before - pruned, 0))
    runtime.store.tidy()
    say(f"Pruned {plural(pruned, 'job')}; {max(before - pruned, 0):,} left in history.")


@click.command("copy-store")
@click.argument("source", metavar="FROM")
@click.argument("target", metavar="TO")
@click.option("--from-namespace", metavar="NAME", help="Default: the namespace setting.")
@click.option("--to-namespace", metavar="NAME", help="Default: that of FROM.")
def copy_store(source: str, target: str, from_namespace: str | None, to_namespace: str | None) -> None:
    """Copy a site's unfinished work to another store.

    Stop everything that uses FROM first. FROM is not changed. After an interruption, run it again.
    """
    forbid_upgrades()  # of TO as well, which may be FROM under another address
    old = store_runtime(source, from_namespace or given_namespace())
    old.create = False
    new = store_runtime(target, to_namespace or old.settings.namespace)
    with closing(Copy(old, new)) as copy, progress("Copying", copy.prepare()) as advance:
        for count in copy.run():
            advance(count)
    parts = ", ".join(plural(count, noun) for noun, count in copy.copied.items() if count)
    say(f"Copied {parts or 'nothing new'} to {new.store.location}.")
    if copy.earlier:
        say(f"Skipped {copy.earlier:,} that an earlier run had copied.")
    for noun, count in copy.kept.items():
        say(f"Kept the target's own version of {plural(count, noun)}.")
    note("FROM still has this work too. Point every site and worker at TO before any of them runs again.")


@click.command()
@click.argument("target", metavar="PATH", type=click.Path(path_type=Path))
@with_runtime()
def backup(runtime: Runtime, target: Path) -> None:
    """Copy a SQLite or file store to a new PATH while the site runs."""
    if os.path.lexists(target):
        raise click.UsageError(f"{target} exists already. Name a new file or folder.")
    runtime.store.read_older_format()
    try:
        # The copy gets its name last, so that one which was interrupted cannot pass for a backup.
        with tempfile.TemporaryDirectory(prefix=".pseudocron-", dir=target.parent) as folder:
            draft = Path(folder, "backup").absolute()
            runtime.store.back_up(draft)
            if hasattr(os, "sync"):
                os.sync()
            draft.rename(target)
    except OSError as error:
        raise Problem(f"Cannot write {target}: {error.strerror}.", FAILED) from None
    say(f"Backed up {runtime.store.location} to {target}.")
