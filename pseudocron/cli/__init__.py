"""The command line. A command's module is imported only when that command is called."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import pairwise
from typing import Any, cast

import click

from pseudocron.cli.output import FAILED, INTERRUPTED, NO_STORE, USAGE, Problem
from pseudocron.cli.target import target_options
from pseudocron.model.checks import nearest
from pseudocron.model.errors import InvalidInput, PseudoCronError, SettingsError, StoreError
from pseudocron.monitor.display import for_terminal

_MODULES = {
    "status": "overview",
    "doctor": "overview",
    "history": "overview",
    "run": "running",
    "worker": "running",
    "task": "tasks",
    "event": "events",
    "schedule": "schedules",
    "pause": "upkeep",
    "resume": "upkeep",
    "prune": "upkeep",
    "copy-store": "upkeep",
    "backup": "upkeep",
    "dashboard-link": "links",
    "ping-url": "links",
    "monitor-token": "links",
    "revoke": "links",
}
_PATH_COMMANDS = ("backup", "copy-store")
_PATH_OPTIONS = ("--app", "-A", "--store")
_HELP = "Inspect and run background jobs and schedules."
_EPILOG = "Exit codes: 0 done, 1 refused, failed or unhealthy, 2 bad usage or settings, 3 no usable store."
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        if type(error).show is not click.UsageError.show:
            raise  # a group's help, shown for want of arguments
        raise Problem(for_terminal(" ".join(error.format_message().split())), USAGE) from None
    except PseudoCronError as error:
        code = USAGE if isinstance(error, InvalidInput | SettingsError) else FAILED
        text = for_terminal(" ".join(str(error).split()))
        raise Problem(text, NO_STORE if isinstance(error, StoreError) else code) from None
    except KeyboardInterrupt:
        raise Problem("Interrupted.", INTERRUPTED) from None


@contextmanager
def _printing_any_text() -> Iterator[None]:
    """A pipe or a file gets UTF-8 in every locale. A terminal gets escapes for what it cannot show."""
    out = sys.stdout
    if not isinstance(out, io.TextIOWrapper) or out.encoding == "utf-8":
        yield
        return
    encoding, errors = out.encoding, out.errors
    out.reconfigure(encoding=encoding if out.isatty() else "utf-8", errors="backslashreplace")
    try:
        yield
    finally:
        with suppress(BrokenPipeError):
            out.reconfigure(encoding=encoding, errors=errors)  # the app may live on, as after `call_command`


def _decoded(args: list[str]) -> list[str]:
    """Read as UTF-8 the bytes that Python could not decode, as in an ASCII locale.

    A path stays as it is, since only that form can be opened.
    """
    if args[0] in _PATH_COMMANDS:
        return args
    try:
        return [
            word
            if before in _PATH_OPTIONS or word.partition("=")[0] in _PATH_OPTIONS
            else word.encode(errors="surrogateescape").decode()
            for before, word in pairwise(["", *args])
        ]
    except UnicodeError:
        raise click.UsageError("An argument is neither UTF-8 nor in the encoding of the locale.") from None


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = import_module(f"{__name__}.{_MODULES[cmd_name]}")
        return cast(click.Command, getattr(module, cmd_name.replace("-", "_")))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not args[0].startswith("-") and not ctx.resilient_parsing:
            raise click.UsageError(f"There is no command {args[0]!r}.{nearest(args[0], _MODULES)}")
        return super().resolve_command(ctx, _decoded(args))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line_errors(), _printing_any_text():
            return super().invoke(ctx)


flask_group = _Commands("cron", help=_HELP, epilog=_EPILOG, context_settings=_SETTINGS)
main = _Commands(
    "pseudocron", help=_HELP, epilog=_EPILOG, params=target_options(), context_settings=_SETTINGS
)
click.version_option(package_name="pseudocron")(main)
