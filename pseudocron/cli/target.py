"""Which runtime a command acts on: that of `flask`'s app, of --app, or of a bare --store."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial, wraps
from typing import Any

import click
from flask import current_app
from flask.cli import ScriptInfo, load_dotenv
from flask.helpers import get_load_dotenv

from pseudocron import context
from pseudocron.model.errors import StoreMissing
from pseudocron.runtime import Runtime
from pseudocron.site import store_choice
from pseudocron.site.registry import registry
from pseudocron.web.lifespan import app_started

_META = "pseudocron."


def _remember(ctx: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta[f"{_META}{option.name}"] = value  # one dict for a group and its commands


def target_options(*, hidden: bool = False) -> list[click.Parameter]:
    options = (
        (["--app", "-A"], "MODULE[:NAME]", "The app, factory or PseudoCron. Default: $PSEUDOCRON_APP, "
         "$FLASK_APP, wsgi.py or app.py."),
        (["--store"], "URL", "Use this store, with no app."),
        (["--namespace"], "NAME", "The namespace in --store."),
    )  # fmt: skip
    return [
        click.Option(names, metavar=metavar, help=text, hidden=hidden, expose_value=False, callback=_remember)
        for names, metavar, text in options
    ]


def has_code() -> bool:
    """False for a bare store, where nothing can be said about handlers and declarations."""
    return not click.get_current_context().meta.get(_META + "bare")


def store_runtime(url: str, namespace: str | None) -> Runtime:
    from pseudocron.cron import PseudoCron

    if not url:
        raise click.UsageError("The store's URL is empty.")
    cron = PseudoCron(store=url, namespace=namespace, produce_only=True)
    click.get_current_context().call_on_close(cron.close)
    return cron.runtime


def forbid_upgrades() -> None:
    """Until this command ends, refuse a store of an older format, which the running site may still use."""
    token = store_choice.may_upgrade.set(False)
    click.get_current_context().call_on_close(partial(store_choice.may_upgrade.reset, token))


def find_runtime(*, upgrades: bool = False) -> Runtime | None:
    from pseudocron.cli.loading import load_runtime

    if not upgrades:
        forbid_upgrades()
    ctx = click.get_current_context()
    app, store, namespace = (ctx.meta.get(_META + name) for name in ("app", "store", "namespace"))
    if app is not None and store is not None:
        raise click.UsageError("Give --app or --store, not both: an app has its own store.")
    if store is None and app is None and namespace is None and (flask := ctx.find_object(ScriptInfo)):
        extensions = (current_app or flask.load_app()).extensions
        return extensions[context.EXTENSION]  # type: ignore[no-any-return]
    if get_load_dotenv():
        load_dotenv()  # as `flask` does, or the two could see different stores
    if store is None:
        if namespace is not None:
            raise click.UsageError("--namespace goes with --store. An app has its own namespace.")
        # What an app prints as it loads must not end up in JSON or CSV.
        with redirect_stdout(sys.stderr):
            if runtime := load_runtime(
                app or os.environ.get("PSEUDOCRON_APP") or os.environ.get("FLASK_APP")
            ):
                registry.discover()
                return runtime
        if not (store := os.environ.get("PSEUDOCRON_STORE")):
            return None
    ctx.meta[_META + "bare"] = True
    return store_runtime(store, namespace)


def given_namespace() -> str | None:
    """That of --namespace, or of an app that was named. No app is looked for."""
    ctx = click.get_current_context()
    if (_META + "app" in ctx.meta or ctx.find_object(ScriptInfo) is not None) and (runtime := find_runtime()):
        return runtime.settings.namespace
    return ctx.meta.get(_META + "namespace")


@contextmanager
def _opened(runtime: Runtime, *, creates: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(context.chosen.reset, context.chosen.set(runtime))
        if not (creates or runtime.store_in_use or (runtime.testing and not runtime.settings.store)):
            runtime.create = False
            stack.callback(_make_writable, runtime)
        if not runtime.testing:
            stack.callback(runtime.close)
        try:
            yield
        except StoreMissing as error:
            advice = (
                "It is made at the site's first visit or job."
                if has_code()
                else "Check the address and --namespace. Only a command with --app makes a new store."
            )
            raise StoreMissing(f"{error}. {advice}") from None


def _make_writable(runtime: Runtime) -> None:
    """For an app that lives on after the command, as under Flask's `test_cli_runner`."""
    runtime.create = True
    if runtime.store_in_use:
        runtime.store.close()
        runtime.drop_store()


def with_runtime(
    *, creates: bool = False, code: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command its runtime as the first argument.

    With `creates`, the command may make a missing store. With `code`, it needs the app, and refuses a bare
    --store. Commands with both run jobs, so only they upgrade a store and start the app.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def command(**options: Any) -> Any:
            if (runtime := find_runtime(upgrades=creates and code)) is None:
                raise click.UsageError(
                    "There is no wsgi.py or app.py here. Give --app module:name, set PSEUDOCRON_APP, "
                    "or give --store URL."
                )
            if code and not has_code():
                raise click.UsageError("This command needs the app's code. Give --app in place of --store.")
            # With a bare --store, a missing store is a typo. Creating it would take jobs that no site reads.
            with _opened(runtime, creates=creates and has_code()), ExitStack() as stack:
                if creates and code:
                    stack.enter_context(app_started(runtime))
                    runtime.trigger.fire_wp_once()
                return function(runtime, **options)

        command.__click_params__ = target_options(hidden=True)  # type: ignore[attr-defined]
        return command

    return decorate
