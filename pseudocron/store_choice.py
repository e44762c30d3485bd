"""Which store an app uses, and whether the host would keep the one that it gets by default."""

import logging
import os
import shutil
import sys
import tempfile
import weakref
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from pseudocron import hosts, main_process
from pseudocron.model.errors import SettingsError
from pseudocron.stores import open_store
from pseudocron.stores.protocol import Store

if TYPE_CHECKING:
    from pseudocron.runtime import Runtime

# False in most commands, from before they load the app, since an app may use its store as it loads.
may_upgrade = ContextVar("pseudocron.may_upgrade", default=True)


def build_store(runtime: "Runtime", *, probe: bool) -> Store:
    """A `probe` is only for its location, and leaves nothing on disk."""
    target, instance = runtime.settings.store, runtime.instance
    if runtime.has_temporary_store:
        target = f"sqlite:///{tempfile.gettempdir() if probe else _scratch(runtime)}/store.db"
    installed = bool(runtime.app) and instance.resolve().is_relative_to(Path(sys.prefix).resolve() / "var")
    target = target or hosts.default_store(instance, installed)
    store = open_store(target, runtime.settings.namespace, instance)
    if not may_upgrade.get():
        store.if_older = "refuse"
    return store


def is_ephemeral(runtime: "Runtime") -> bool:
    if runtime.settings.store or runtime.testing:
        return False
    return hosts.container_without_volume(runtime.instance / "pseudocron")


def refuse_if_ephemeral(runtime: "Runtime", *, at_start: bool) -> None:
    """Raise if a deployed site would lose its jobs. A container that someone works in is let through.

    At start only a server is refused, since builds and migrations load the app without its volume.
    """
    if runtime.settings.store or runtime.testing:
        return
    release = hosts.release_folder(runtime.instance / "pseudocron")
    if not (release or is_ephemeral(runtime)):
        return
    platform, serves = hosts.platform_name(), main_process.may_serve(has_app=at_start)
    if at_start and not serves:
        return
    if release:
        raise SettingsError(
            f"The setting 'store' is required in the release folder {release}: the next deploy would leave "
            f"queued jobs behind there. Make {runtime.instance} a link to a folder that all releases share, "
            "or set PSEUDOCRON_STORE to a lasting place, such as sqlite:////var/lib/mysite/jobs.db."
        )
    if platform or (serves and main_process.is_main()):
        place = f"on {platform}" if platform else "in this container"
        raise SettingsError(
            f"The setting 'store' is required {place}: "
            f"{runtime.instance} is not on a volume, so a deploy would lose queued jobs. Mount a volume "
            "there, or set PSEUDOCRON_STORE to a postgresql://, mysql:// or redis:// URL. "
            "If the jobs may be lost, set it to sqlite:///pseudocron/store.db."
        )


def warn_if_ephemeral(runtime: "Runtime") -> None:
    if is_ephemeral(runtime) and not runtime.quiet:
        runtime.log.seldom(
            "volume",
            logging.WARNING,
            "pseudocron's store is inside a container and not on a volume, so waiting jobs vanish "
            "with the container. Mount a volume at %s, or set PSEUDOCRON_STORE.",
            runtime.instance,
        )


def _scratch(runtime: "Runtime") -> str:
    folder, pid = tempfile.mkdtemp(prefix="pseudocron-"), os.getpid()
    runtime.remove_scratch = weakref.finalize(
        runtime, lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == pid else None
    )
    return folder
