"""Spans, times and JSON as they are typed."""

import json
import re
import sys
from datetime import datetime
from typing import Any

import click

from pseudocron.model.checks import to_time, to_zone
from pseudocron.model.record import SECOND
from pseudocron.runtime import Runtime

_UNITS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
    **dict.fromkeys(("y", "year", "years"), 365 * 86_400),
}
_PART = r"([0-9]{1,12}(?:\.[0-9]{1,9})?)(?![0-9.]) ?([a-z]*) ?"


def seconds_in(text: str) -> float | None:
    """Reads "90", "15m", "2 hours" or "1h30m"."""
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
    if not parts or any(unit not in _UNITS or (not unit and len(parts) > 1) for _, unit in parts):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def span(text: str) -> float:
    if (seconds := seconds_in(text.strip().lower())) is None:
        raise click.BadParameter(f"{text!r} is not a span, such as 90s, 15m, 2h or 7d.")
    return seconds


def json_value(text: str) -> Any:
    """`-` reads standard input, which keeps secrets out of the shell's history."""
    try:
        return json.loads(sys.stdin.buffer.read() if text == "-" else text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"This is not JSON: {error}. Strings need double quotes.") from None


def json_list(text: str) -> list[Any]:
    if not isinstance(value := json_value(text), list):
        raise click.BadParameter('It must be a list, such as [1, "a"].')
    return value


def filled(text: str) -> str:
    """Refuse an empty filter. It is often an unset shell variable, and would otherwise match every job."""
    if not text:
        raise click.BadParameter("It is empty.")
    return text


def moment(text: str, now: float, zone: str) -> float:
    """Unix seconds from "now", "+1 hour", Unix seconds, or an ISO time, which is in `zone` unless it says."""
    word = text.strip().lower()
    if word == "now":
        return now
    if word.startswith("+") and (seconds := seconds_in(word[1:])) is not None:
        return now + seconds
    if re.fullmatch(r"[0-9]{10,}(\.[0-9]+)?", word):
        return float(word)
    try:
        found = datetime.fromisoformat(text.strip())
    except ValueError:
        raise click.UsageError(
            f"{text!r} is not a time, such as now, +15m, 2030-01-31T09:00 or Unix seconds."
        ) from None
    return to_time(found if found.tzinfo else found.replace(tzinfo=to_zone(zone, "tz")), "the time") / SECOND


def moment_at(runtime: Runtime, text: str) -> float:
    return moment(text, runtime.now() / SECOND, runtime.settings.timezone)


def names_in(values: tuple[str, ...]) -> list[str]:
    """The names in an option that may be repeated, or hold a list with commas."""
    return [name.strip() for value in values for name in value.split(",")]
