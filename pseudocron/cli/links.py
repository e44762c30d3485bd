"""Signed links and tokens. Each goes alone on standard output, for a script to read."""

from collections.abc import Callable
from typing import Any

import click

from pseudocron.api.jobs import signed_link
from pseudocron.cli.output import confirm, note, say
from pseudocron.cli.target import with_runtime
from pseudocron.cli.values import span
from pseudocron.monitor.display import span_words
from pseudocron.runtime import Runtime
from pseudocron.web import tokens

_LONGEST = 100 * 365 * 86_400

_base_url = click.option(
    "--base-url", "--url", metavar="URL", help="The site's address, with any mount prefix. Default: base_url."
)


def _lifetime(text: str) -> float:
    if not 1 <= (seconds := span(text)) <= _LONGEST:
        raise click.BadParameter("It must be from 1 second to 100 years.")
    return seconds


def _expires(default: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(
        "--expires",
        type=_lifetime,
        metavar="SPAN",
        default=default,
        show_default=True,
        help="How long it works.",
    )


def _print_link(runtime: Runtime, purpose: str, base_url: str | None, lifetime: float) -> None:
    say(link := signed_link(runtime, purpose, base_url, lifetime))
    if link.startswith("/"):
        note("Put the site's address in front, or give --base-url, or set base_url.")


@click.command("dashboard-link")
@_base_url
@_expires("15m")
@with_runtime(creates=True)
def dashboard_link(runtime: Runtime, base_url: str | None, expires: float) -> None:
    """Print a link that signs in to the dashboard."""
    _print_link(runtime, "sign-in", base_url, expires)
    note(f"This link signs in whoever uses it first, within the next {span_words(expires)}.")


@click.command("ping-url")
@_base_url
@_expires("10y")
@with_runtime(creates=True)
def ping_url(runtime: Runtime, base_url: str | None, expires: float) -> None:
    """Print the secret URL for an outside pinger."""
    _print_link(runtime, "ping", base_url, expires)


@click.command("monitor-token")
@_expires("10y")
@with_runtime(creates=True)
def monitor_token(runtime: Runtime, expires: float) -> None:
    """Print a token for the health and metrics endpoints."""
    say(tokens.issue(runtime, "monitor", expires))


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@with_runtime()
def revoke(runtime: Runtime, yes: bool) -> None:
    """End all dashboard sessions, sign-in links, ping URLs and monitoring tokens."""
    if not yes:
        confirm("End all sessions, sign-in links, ping URLs and monitoring tokens?")
    tokens.revoke_all(runtime)
    say("Revoked all sessions, sign-in links, ping URLs and monitoring tokens.")
    note("Give your pinger a new `ping-url`, and your monitors a new `monitor-token`.")
