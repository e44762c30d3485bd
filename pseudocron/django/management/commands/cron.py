"""`manage.py cron`: the command line, on the project's own instance."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from pseudocron.cli import flask_group as commands
from pseudocron.django.project import DjangoRuntime, join

_PROGRAM = "manage.py cron"


class Command(BaseCommand):
    help = commands.help
    requires_system_checks = ()  # one check tells the user to run `copy-store`, so must not block it

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """Everything goes to click, `--help` too, less the options that Django has already acted on."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        parser.add_argument("--skip-checks", action="store_true")
        options, args = parser.parse_known_args(argv[2:])
        try:
            if args and args[0] != "copy-store" and not options.skip_checks and "--help" not in args:
                self.check()
            self._run(args, standalone=True)
        except CommandError as error:
            self.stderr.write(str(error))
            sys.exit(error.returncode)
        finally:
            connections.close_all()

    def handle(self, *args: str, **options: Any) -> None:
        """For `call_command`, whose process goes on using the instance."""
        runtime = self._runtime()
        runtime.keep_open = True
        try:
            with (
                redirect_stdout(options.get("stdout") or sys.stdout),
                redirect_stderr(options.get("stderr") or sys.stderr),
            ):
                code = self._run(args, standalone=False)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from None
        except SystemExit as error:
            code = error.code
        finally:
            runtime.keep_open = False
        if code:
            raise CommandError(f"cron {args[0]} failed", returncode=code)

    def _runtime(self) -> DjangoRuntime:
        return join(self, {}, serves=False)

    def _run(self, args: Sequence[str], *, standalone: bool) -> Any:
        defaults = {"copy-store": {"from_namespace": self._runtime().settings.namespace}}
        return commands.main(list(args), _PROGRAM, standalone_mode=standalone, default_map=defaults)
