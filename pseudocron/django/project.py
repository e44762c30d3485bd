"""The one runtime of a Django project, which every `PseudoCron` in it joins."""

import inspect
import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import module_has_submodule

from pseudocron import context
from pseudocron.attempt.chain import Link
from pseudocron.django import APP, admins, isolation, leftovers, locale, transactions
from pseudocron.jobs.job import Job
from pseudocron.model.errors import SettingsError
from pseudocron.model.job import JobData
from pseudocron.model.record import Record
from pseudocron.runtime import Runtime
from pseudocron.site import signals
from pseudocron.site.settings import Settings, load_django_settings
from pseudocron.site.site import instance_folder
from pseudocron.stores.protocol import Store

Result = TypeVar("Result")

COMMAND = "manage.py cron"
_OWN_DATABASE = f"django://{DEFAULT_DB_ALIAS}"


class DjangoRuntime(Runtime):
    def __init__(self, owner: object, keywords: dict[str, Any]) -> None:
        self.keywords = keywords
        self.named = _read_settings(keywords)  # as the project gave them
        super().__init__(owner, _with_defaults(self.named), None)
        # A project with only the line in wsgi.py has its jobs under the working directory.
        self.instance = base_dir() / "instance" if apps.is_installed(APP) else instance_folder(None)
        if apps.is_installed(APP):  # which is what gives manage.py the command
            self.command = COMMAND
        self.testable = True
        # Tests and production often share one settings module, so tests must not follow its `trigger`.
        self._test_settings = replace(self._test_settings, trigger="off")
        self.keep_open = False  # while a process that lives on calls one of our commands
        # Not `self.settings`, which is a test's during a test.
        self._in_database = str(self._settings.store).startswith("django://")
        signals.job_failed.connect(admins.mail_admins)

    def insert_in_transaction(
        self, data: JobData, drafts: list[Record], parents: list[str]
    ) -> list[Job] | None:
        return transactions.insert(self, self._in_database, data, drafts, parents)

    def callers_context(self) -> dict[str, str] | None:
        return locale.active()

    def links(self, on_loop: bool) -> list[Link]:
        return [*super().links(on_loop), locale.activate]

    def write_for_app(self, work: Callable[[Store], Result], then: Callable[[Result], None]) -> Result:
        return transactions.write(self, work, then)

    def read_for_app(self, work: Callable[[Store], Result]) -> Result:
        return transactions.read(self, work)

    def after_commit(self, call: Callable[[], None]) -> None:
        transactions.after_commit(self, call)

    @property
    def testing(self) -> bool:
        return isolation.under_test()

    @property
    def store(self) -> Store:
        transactions.commit_for_test_case()
        return super().store

    def check_address(self) -> None:
        """As `check`, without its log lines, which every management command would repeat."""
        self.store_choice.location()

    def check_leftovers(self) -> None:
        if apps.is_installed(APP) and not self.testing:
            leftovers.refuse(self, self.named.store)

    def close(self) -> None:
        if not self.keep_open:
            super().close()


def join(owner: object, keywords: dict[str, Any], serves: bool) -> DjangoRuntime:
    """The project's runtime, which the first caller makes. `serves`: the caller wraps the site."""
    runtime = context.django_project
    if not isinstance(runtime, DjangoRuntime):
        # With the app installed, the order in which apps load must not decide whose keywords count.
        runtime = context.django_project = DjangoRuntime(owner, {} if apps.is_installed(APP) else keywords)
        context.register(runtime)
        isolation.under_test()
    if keywords:
        _check_keywords(runtime, keywords)
    if serves:
        runtime.owner = owner  # so that signals come from the PseudoCron in wsgi.py
        runtime.check_leftovers()
        _warn_of_unseen_tasks(runtime)
    return runtime


def base_dir() -> Path:
    """BASE_DIR is only a convention. Without it, the folder that holds the settings' package."""
    if given := getattr(settings, "BASE_DIR", None):
        return Path(given).absolute()
    name = getattr(settings, "SETTINGS_MODULE", None) or ""
    if file := getattr(sys.modules.get(name), "__file__", None):
        return Path(file).absolute().parents[name.count(".") + (Path(file).stem == "__init__")]
    return Path.cwd()


def _read_settings(keywords: dict[str, Any]) -> Settings:
    folders = [Path.cwd(), base_dir(), base_dir() / "instance", instance_folder(None)]
    found = load_django_settings(keywords, getattr(settings, "PSEUDOCRON", {}), folders)
    if inspect.iscoroutinefunction(found.clock):
        raise SettingsError("clock must be a plain function that returns Unix seconds, not async def.")
    if str(found.test_store).startswith("django://"):
        raise SettingsError(
            "test_store cannot be a django:// address, which is the real database until Django has made the "
            "test's. Give a URL, or leave it out for a temporary store."
        )
    return found


def _with_defaults(named: Settings) -> Settings:
    if not apps.is_installed(APP):
        return named
    if not named.store and connections[DEFAULT_DB_ALIAS].vendor in ("postgresql", "mysql"):
        named = replace(named, store=_OWN_DATABASE)
    if not named.dashboard_auth and apps.is_installed("django.contrib.auth"):
        named = replace(named, dashboard_auth=_may_use_dashboard)
    return named


def _may_use_dashboard() -> object:
    from pseudocron.django.login import may_use_dashboard  # loads Flask, as the dashboard itself does

    return may_use_dashboard()


def _check_keywords(runtime: DjangoRuntime, keywords: dict[str, Any]) -> None:
    asked = _read_settings(runtime.keywords | keywords)
    if differing := [name for name in keywords if getattr(asked, name) != getattr(runtime.named, name)]:
        raise SettingsError(
            f"This project already has its PseudoCron, and management commands would not see "
            f"{', '.join(f'{name}=' for name in differing)} given here. Move that to the PSEUDOCRON dict in "
            "Django's settings."
        )


def _warn_of_unseen_tasks(runtime: Runtime) -> None:
    if apps.is_installed(APP):
        return
    unseen = [
        f"{app.name}.tasks"
        for app in apps.get_app_configs()
        if module_has_submodule(app.module, "tasks") and f"{app.name}.tasks" not in sys.modules
    ]
    if unseen:
        message = (
            "Nothing has imported %s yet, so pseudocron knows of no task or schedule there. "
            'Add "%s" to INSTALLED_APPS.'
        )
        runtime.log(logging.WARNING, message, ", ".join(unseen), APP)
