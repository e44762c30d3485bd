"""pseudocron.toml, and the schedules in it."""

import re
import tomllib
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pseudocron.args.values import encode
from pseudocron.model.checks import check_name, nearest, to_span, to_zone
from pseudocron.model.errors import InvalidInput, SettingsError
from pseudocron.recurrence import crontab, is_crontab


@dataclass(frozen=True)
class ScheduleEntry:
    """One `[[schedules]]` table of the settings file."""

    hook: str
    when: str | float
    tz: str | None = None
    args: tuple[Any, ...] = field(default=(), repr=False)
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or self.hook)


_KEYS = [one.name for one in fields(ScheduleEntry)]


def read_file(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    except OSError as error:
        raise SettingsError(f"The config_file {path} cannot be read: {error.strerror}.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}.{_culprit(text, str(error))}") from None


def _culprit(text: str, message: str) -> str:
    """Names a character that is hard to see. The line itself is not shown: it may hold a password."""
    place = re.search(r"line (\d+), column (\d+)", message)
    if not place:
        return ""
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
    letter = line[column : column + 1]
    if "\0" in line:
        return " The line holds NUL bytes, as UTF-16 does. Save the file again with the encoding UTF-8."
    if quote := re.search("[\u2018-\u201e]", line):
        letter = letter if not letter.isascii() else quote[0]
    if not letter.isascii():
        name = unicodedata.name(letter, f"U+{ord(letter):04X}")
        return f' The line holds a {name}. TOML needs straight quotes (") and plain spaces.'
    if letter == "`":
        return " Remove the Markdown fence (```)."
    if "\\" in line:
        return " Text with a backslash, such as a Windows path, goes in single quotes."
    return " Text goes in quotes, and true and false in lower case." if "Invalid value" in message else ""


def read_schedules(tables: object, what: str, settings: Collection[str]) -> tuple[ScheduleEntry, ...]:
    """`settings` are the names that belong above the tables."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InvalidInput(f"{what} must be tables, each headed [[schedules]] with double brackets.")
    entries: dict[str, ScheduleEntry] = {}
    for number, table in enumerate(tables, 1):
        try:
            entry = _entry(table, settings)
            if entry.name in entries:
                raise InvalidInput(f"An earlier entry is also named {entry.name!r}. Give each its own name.")
        except InvalidInput as error:
            raise InvalidInput(f"{what}, entry {number}: {error}") from None
        entries[entry.name] = entry
    return tuple(entries.values())


def _entry(table: dict[str, Any], settings: Collection[str]) -> ScheduleEntry:
    for key in table:
        if key not in _KEYS:
            hint = nearest(key, _KEYS) or f" The keys are {', '.join(_KEYS)}."
            if key in settings:
                hint += " A setting for the whole site goes above the first [[schedules]]."
            raise InvalidInput(f"The key {key!r} is unknown.{hint}")
    for key in ("hook", "when"):
        if key not in table:
            raise InvalidInput(f"The key {key!r} is missing.")
    texts = {key: check_name(table[key], key).strip() for key in ("hook", "tz", "name") if key in table}
    if "tz" in texts:
        to_zone(texts["tz"], "tz")
    args = table.get("args", [])
    if not isinstance(args, list):
        raise InvalidInput('args must be an array, as in args = ["weekly", 10].')
    encode(args)
    return ScheduleEntry(when=_when(table["when"], texts.get("tz")), args=tuple(args), **texts)


def _when(when: object, tz: str | None) -> str | float:
    if isinstance(when, str) and re.fullmatch(r"\d+(\.\d+)?", when.strip()):
        when = float(when)
    if isinstance(when, (int, float)):
        to_span(when, "when", zero=False)
        return when
    if not isinstance(when, str):
        raise InvalidInput("when must be seconds, a schedule's name or a crontab string.")
    # A name is checked later, once the app's filters have added their schedules.
    if is_crontab(when):
        crontab(when, tz)
    return check_name(when, "when", 1000).strip()
