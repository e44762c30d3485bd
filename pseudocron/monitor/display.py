"""Stored values as a person should see them: secrets masked, times in words, and text that stays text."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from urllib.parse import urlencode

from pseudocron.jobs.search import as_text
from pseudocron.model.checks import count_words
from pseudocron.model.checks import span_words as span_words

MASK = "••••••"

# Matched against a key in snake_case, so that "apiKey" and "X-Api-Key" count and "author" does not.
_SECRET_KEY = re.compile(
    r"passw(or)?d|passphrase|passcode|secret|credential|authorization|cookie|token(?![a-z])"
    r"|(api|access|private|signing|encryption|license|auth)_?key|(card|cc)_?num|session_?id"
    r"|(?<![a-z])(pass|pwd|pw|auth|pin|otp|cvv|cvc|ssn|iban|jwt|dsn|signature|sig)(?![a-z])"
)
_SECRET_HEADERS = ("authorization", "cookie", "x-api-key")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
_SECRET_VALUE = re.compile(
    r"(?P<kept>://[^/\s:@]{0,200}:)[^/\s]{1,500}(?=@)"  # a password in a URL
    r"|(?P<scheme>\b(?:Bearer|Basic|Authorization: Token) )(?![a-z]+\.?(?![\w.~+/=-]))[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,30}-----|\Z)"
    r"|(?<![\w-])(?:eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"  # a JSON Web Token
    r"|(?:[sr]k_(?:live|test)_|sk-|whsec_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AIza)[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16})"
)
# As in a query string, a connection string, or a dict in an error's text.
_NAME = re.compile(r"""(?<![\w-])([\w-]{2,60})(?:=|["']: ?| = (?=["']))""")
_VALUE = re.compile(r""""[^"\n]*"|'[^'\n]*'|[^\s&;,)}"']+""")


def is_secret(key: str) -> bool:
    return bool(_SECRET_KEY.search(_WORD_BREAK.sub("_", key).lower()))


def mask_text(text: str) -> str:
    """The text, less anything that is shaped like a secret. For errors and tracebacks too."""
    text = _SECRET_VALUE.sub(lambda found: (found["kept"] or found["scheme"] or "") + MASK, text)
    parts, done = [], 0
    for name in _NAME.finditer(text):
        if name.start() >= done and is_secret(name[1]) and (value := _VALUE.match(text, name.end())):
            parts += [text[done : name.end()], MASK]
            done = value.end()
    return "".join([*parts, text[done:]])


def mask(value: object) -> object:
    """A copy of args or a result, with secrets masked by their key or by their shape."""
    if isinstance(value, Mapping):
        return {
            key: MASK if is_secret(str(key)) and not isinstance(one, bool | None) else mask(one)
            for key, one in value.items()
        }
    if isinstance(value, list | tuple):
        if len(value) == 2 and isinstance(value[0], str) and value[0].lower() in _SECRET_HEADERS:
            return [value[0], MASK]  # headers are often a list of pairs
        return [mask(one) for one in value]
    return mask_text(value) if isinstance(value, str) else value


def as_json(value: object, *, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=as_text)


def masked_json(value: object, *, indent: int | None = None) -> str:
    return as_json(mask(value), indent=indent)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def link(page: str, /, **query: object) -> str:
    """The address of a page of the dashboard, relative to the others."""
    text = urlencode({name: value for name, value in query.items() if value})
    return f"{page}?{text}" if text else page


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration_words(seconds: float) -> str:
    """A measured time. Under a minute it keeps its tenths, which tell 1.6 seconds from 2.4."""
    return count_words({"second": round(seconds, 1)}) if 1 <= seconds < 59.95 else span_words(seconds)


def time_words(moment: datetime, now: datetime) -> str:
    """Such as "in 5 minutes", "now" or "3 days 2 hours ago"."""
    seconds = (moment - now).total_seconds()
    if abs(seconds) < 1:
        return "now"
    return f"in {span_words(seconds)}" if seconds > 0 else f"{span_words(-seconds)} ago"


def exact_time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def for_terminal(text: str, *, lines: bool = False) -> str:
    """The text with its control characters spelled out. With `lines`, line breaks stay."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (lines and char == "\n") else ascii(char)[1:-1] for char in text
    )


def for_csv(value: object) -> str:
    """A cell that no spreadsheet takes for a formula, and that is safe to print."""
    if not isinstance(value, str):
        return (
            ""
            if value is None
            else for_csv(as_json(value))
            if isinstance(value, list | dict)
            else as_text(value)
        )
    text = for_terminal(value, lines=True)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
