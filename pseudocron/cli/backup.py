"""backup."""

import os
import tempfile
from pathlib import Path

import click

from pseudocron.cli.exits import FAILED, Problem
from pseudocron.cli.output import say
from pseudocron.cli.target import with_runtime
from pseudocron.runtime import Runtime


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
