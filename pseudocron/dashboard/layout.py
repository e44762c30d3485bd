"""What views and templates share: links, notices, the clock, and masked previews of values."""

import hashlib
import re
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from flask import Flask, g, redirect, request
from itsdangerous import BadData, URLSafeSerializer
from markupsafe import Markup, escape
from werkzeug.wrappers import Response

from pseudocron.admin import actions, effects, jobs, operations
from pseudocron.admin.jobs import Job
from pseudocron.dashboard.access import Access, read_cookie, write_cookie
from pseudocron.monitor import display
from pseudocron.monitor.display import for_terminal, mask_text, masked_json, shorten
from pseudocron.monitor.display import link as link
from pseudocron.runtime import Runtime
from pseudocron.web import tokens

# Cut this far beyond what is shown, so that a secret at the edge is still whole when it is masked.
_MARGIN = 1000
_LARGE_ARGS = 50_000  # characters; a list does not decode more than this for a one-line preview
# Control characters, and those that reverse the text after them, which could mislead a reviewer.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_EXACT_TIME = re.compile(r"(\d{4}-[01]\d-[0-3]\d) ([012]\d:[0-5]\d:[0-5]\d) UTC", re.ASCII)

COUNT_CAP = 10_000  # pages show "10,000+" for more, since counting takes time
_MINUTE = timedelta(minutes=1)
# Query parameters that belong to one showing of a list, so its links and forms must not pass them on.
_PASSING = dict.fromkeys(["selected", "onward", "found", "searched", "live"])


def here(**changes: object) -> str:
    """This page's address, with some of its query changed."""
    return link(request.path.rpartition("/")[2] or "./", **{**request.args.to_dict(), **_PASSING, **changes})


def start() -> int:
    """How many rows of a numbered list come before this page."""
    return min(max(request.args.get("start", 0, type=int), 0), 10**9)


def _seal(runtime: Runtime) -> URLSafeSerializer:
    return URLSafeSerializer(tokens.mac(runtime, "notice", ""))


def report(runtime: Runtime, text: str, *, ok: bool = True, job: str = "", to: str | None = None) -> Response:
    """Redirect after a change, with a notice that the next page shows once."""
    write_cookie(
        "notice", _seal(runtime).dumps({"text": display.shorten(text, 600), "ok": ok, "job": job}), 60
    )
    return redirect(to or here(), 303)


def _take_notice(runtime: Runtime) -> Any:
    if not (sealed := read_cookie("notice")):
        return None
    write_cookie("notice", "", 0)
    try:
        return _seal(runtime).loads(sealed)
    except BadData:
        return None


def now(runtime: Runtime) -> datetime:
    """One reading of the clock for the whole page."""
    if "now" not in g:
        g.now = operations.now(runtime)
    return g.now  # type: ignore[no-any-return]


def _roughly(moment: datetime, present: datetime) -> str:
    """Such as "in 5 minutes". Seconds are dropped from a minute on; the page shows the exact time too."""
    minutes = int((moment - present) / _MINUTE)
    return display.time_words(present + minutes * _MINUTE if minutes else moment, present)


def _capped(count: int, cap: int = COUNT_CAP) -> str:
    return f"{count:,}{'+' * (count >= cap)}"


def _percent(share: float) -> str:
    """Never 0% or 100% by rounding."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}".replace(".0%", "%")


def _with_times(sentence: str) -> Markup:
    """Mark its exact times, so that the script shows them in the same zone as the page's others."""
    return Markup(_EXACT_TIME.sub(r'<time data-exact datetime="\1T\2Z">\g<0></time>', str(escape(sentence))))


def install(app: Flask, runtime: Runtime, gate: Access) -> None:
    assets = sorted(Path(__file__).with_name("static").iterdir())
    version = hashlib.sha256(b"".join(path.read_bytes() for path in assets)).hexdigest()[:12]
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.globals |= {
        "link": link,
        "here": here,
        "root": lambda: "../" * (request.path.count("/") - 2) or "./",
        "version": version,
        "command": lambda: runtime.command,
        "form_token": gate.form_token,
        "take_notice": lambda: _take_notice(runtime),
        "reviews": lambda: jobs.count_jobs(runtime, "review", limit=COUNT_CAP),
        "location": lambda: runtime.store.location,
        "actions_for": actions.actions_for,
        "summaries": effects.SUMMARIES,
        "take_a_note": actions.TAKE_A_NOTE,
        "version_of": jobs.version,
        "error_pattern": jobs.error_pattern,
        "preview": _preview_args,
    }
    app.jinja_env.filters |= {
        "capped": _capped,
        "number": "{:,}".format,
        "percent": _percent,
        "plural": display.plural,
        "span": display.span_words,
        "relative": lambda moment: _roughly(moment, now(runtime)),
        "exact": display.exact_time,
        "with_times": _with_times,
        "clock": lambda moment: f"{moment:%H:%M:%S.%f}"[:-3],
        "text": _preview_text,
        "value": _preview_value,
    }


def _preview_args(job: Job, limit: int) -> str:
    if (size := len(job.encoded_args)) > _LARGE_ARGS:
        return f"{size // 1000:,} kB of args"
    return "" if job.encoded_args in ("", "{}", "[]") else _preview_value(job.args, limit)


def _preview_value(whole: object, limit: int = 200, indent: int | None = None) -> str:
    """The masked start of a value as JSON. It is cut first, so the cost does not grow with its size."""
    room = limit + _MARGIN

    def clip(part: object) -> object:
        nonlocal room
        room -= 2
        if isinstance(part, str):
            kept = shorten(part, limit + _MARGIN)
            room -= len(kept)
            return kept
        if isinstance(part, dict):
            entries: dict[str, object] = {}
            for key, one in part.items():
                if room <= 0:
                    return entries | {"…": "…"}
                room -= len(key)
                entries[key] = clip(one)
            return entries
        if isinstance(part, list):
            items: list[object] = []
            for one in part:
                if room <= 0:
                    return [*items, "…"]
                items.append(clip(one))
            return items
        return part

    return _shown(masked_json(clip(whole), indent=indent), limit)


def _preview_text(whole: str, limit: int = 200) -> str:
    return _shown(mask_text(whole[: limit + _MARGIN]), limit)


def _shown(text: str, limit: int) -> str:
    return _INVISIBLE.sub(lambda found: for_terminal(found[0]), shorten(text, limit))
