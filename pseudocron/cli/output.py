"""What commands print: tables for people, JSON and CSV for programs, progress and errors."""

import csv
import json
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import wraps
from itertools import chain, islice
from typing import Any, Generic, TypeVar

import click

from pseudocron.model.checks import nearest
from pseudocron.monitor.display import as_json, for_csv, for_terminal, shorten

FAILED = 1
USAGE = 2
NO_STORE = 3
INTERRUPTED = 130

Row = TypeVar("Row")
Command = Callable[..., Any]

_CELL_WIDTH = 60  # characters of args or of an error in a table
_FREE_TEXT = ("args", "result", "error", "last_error")

table_or_json = click.option("--format", "form", type=click.Choice(["table", "json"]), default="table")


class Problem(click.ClickException):
    """Ends a command with a one-line error and an exit code."""

    def __init__(self, message: str, code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = code  # type: ignore[misc]


def say(text: str = "", *, lines: bool = False, **style: Any) -> None:
    click.secho(for_terminal(text, lines=lines), **style)


def note(text: str) -> None:
    """Print a remark on standard error, so that a pipe does not read it."""
    say(text, err=True)


def confirm(question: str) -> None:
    if not sys.stdin.isatty():
        raise click.UsageError(f"{question} Add --yes to confirm.")
    click.confirm(question, abort=True, err=True)


def as_text(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return as_json(value) if isinstance(value, list | dict) else "" if value is None else str(value)


def _json(value: object, indent: int | None = None) -> str:
    text = as_json(value, indent=indent)
    if text.isprintable():
        return text
    # JSON escapes only the first 32 control characters, and a terminal obeys others too.
    return "".join(one if one.isprintable() or one == "\n" else json.dumps(one)[1:-1] for one in text)


def print_json(value: object) -> None:
    click.echo(_json(value, 2))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(one) in "WF") - bool(unicodedata.combining(one)) for one in text
    )


def print_table(rows: Iterable[Sequence[object]], heading: Sequence[str] = (), indent: str = "") -> None:
    cells = [
        [for_terminal(as_text(value)) for value in row] for row in ([heading, *rows] if heading else rows)
    ]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = [
        indent
        + "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        for row in cells
    ]
    if heading:
        lines[0] = click.style(lines[0].rstrip(), bold=True)
    click.echo("\n".join(line.rstrip() for line in lines))


@dataclass
class Listing(Generic[Row]):
    """A list's chosen fields and format."""

    fields: dict[str, Callable[[Row], object]]
    format: str

    @property
    def for_people(self) -> bool:
        return self.format == "table"

    def print(self, rows: Iterable[Row], empty: str) -> None:
        out, readers = sys.stdout, self.fields.items()
        # The first row is read before anything is printed, so that a store that fails leaves no output.
        rest = iter(rows)
        rows = chain(list(islice(rest, 1)), rest)
        if self.format == "count":
            click.echo(sum(1 for _ in rows))
        elif self.format == "ids":
            (read,) = self.fields.values()
            out.writelines(for_terminal(as_text(read(row))) + "\n" for row in rows)
        elif self.format == "csv":
            writer = csv.writer(out, lineterminator="\n")
            writer.writerow(self.fields)
            writer.writerows([for_csv(read(row)) for _, read in readers] for row in rows)
        elif self.format == "json":
            out.write("[")
            for index, row in enumerate(rows):
                out.write(("," if index else "") + "\n" + _json({name: read(row) for name, read in readers}))
            out.write("\n]\n")
        elif table := [[_cell(name, read(row)) for name, read in readers] for row in rows]:
            print_table(table, list(self.fields))
        else:
            note(empty)
        out.flush()  # here, where click makes a closed pipe a quiet end


def _cell(name: str, value: object) -> object:
    return shorten(as_text(value), _CELL_WIDTH) if name in _FREE_TEXT else value


def listing(fields: Mapping[str, Callable[[Any], object]], default: str) -> Callable[[Command], Command]:
    """Add --format, --fields and --field, and pass them on as the Listing `out`."""

    def choose(names: str) -> dict[str, Callable[[Any], object]]:
        chosen = list(fields) if names == "all" else [name.strip() for name in names.split(",")]
        for name in chosen:
            if name not in fields:
                known = ", ".join(fields)
                raise click.UsageError(f"There is no field {name!r}.{nearest(name, fields)} Use {known}.")
        return {name: fields[name] for name in chosen}

    def decorate(function: Command) -> Command:
        @click.option("--format", "form", type=click.Choice(["table", "json", "csv", "count", "ids"]))
        @click.option(
            "--fields",
            "names",
            metavar="A,B",
            default=default,
            help=f"'all', or some of: {', '.join(fields)}.",
        )
        @click.option("--field", metavar="NAME", help="Print only this field, one value to a line.")
        @wraps(function)
        def command(form: str | None, names: str, field: str | None, **options: Any) -> Any:
            if field and form:
                raise click.UsageError("--field has a format of its own. With --format, use --fields.")
            if field and ("," in field or field == "all"):
                raise click.UsageError("--field takes one name. For several, use --fields.")
            if field or form in ("ids", "count"):
                names, form = field or next(iter(fields)), form or "ids"
            return function(out=Listing(choose(names), form or "table"), **options)

        return command

    return decorate


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar, which is drawn only on a terminal."""
    if not total or not sys.stderr.isatty():
        yield lambda _: None
        return
    steps = max(1, total // 1000)
    bar: Any
    with click.progressbar(
        length=total, label=label, file=sys.stderr, show_pos=True, update_min_steps=steps
    ) as bar:
        yield bar.update
