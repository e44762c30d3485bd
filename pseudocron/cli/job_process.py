"""What a job process does first: load the app, prove that it is the right one, and start it."""

import logging
import socket
import sys
from contextlib import ExitStack, nullcontext, suppress
from importlib import import_module, util
from importlib.machinery import SourceFileLoader
from time import monotonic
from typing import Any

from pseudocron import context
from pseudocron.cli.loading import load_runtime
from pseudocron.cli.running import logs_on_stderr
from pseudocron.isolation import slots
from pseudocron.isolation.job_process import JobProcess, report
from pseudocron.isolation.watchdog import KILL_AFTER
from pseudocron.jobs import status
from pseudocron.model.errors import StoreMissing
from pseudocron.model.job import TASK_PREFIX, storable
from pseudocron.model.record import SECOND
from pseudocron.runner.lease import Lease
from pseudocron.runner.options import Options, Role
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry
from pseudocron.util.coroutines import under_gevent
from pseudocron.web.lifespan import app_started

_SERVER_FORMAT = "[%(asctime)s] [%(process)d] [%(levelname)s] %(message)s"


class _WrongApp(Exception):
    pass


def main(orders: dict[str, Any], parent: socket.socket, deadlines: Any) -> None:
    spec = orders["app"]["spec"]
    role = Role(**orders["role"] | {"is_job_process": True, "serves_pages": False})
    options = Options(1, orders["queues"], orders["linger"], role.horizon, patient=True, is_job_process=True)
    options.stop_by, options.shares_loop = role.stop_by, True
    with ExitStack() as stack:
        stack.callback(_limit_time, deadlines)  # for the exit, at which Python waits for the app's threads
        try:
            runtime = _load_checked(spec, orders)
            runtime.process.launcher.role = role
            stack.enter_context(app_started(runtime))
            stack.callback(_limit_time, deadlines)  # for the app's shutdown
            runtime.trigger.fire_wp_once()
            if not _has_handlers(runtime, spec, orders):
                # Web workers will later try a new process for those tasks. End by then, to free the place.
                options.stop_by = min(options.stop_by, monotonic() + status.NEXT_TRY / SECOND)
            lease = _take_lease(runtime, orders, parent)
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, _WrongApp) else f"could not load {spec!r}: {error}"
            report(parent, error=storable(cause.rstrip("."), 1000))
            sys.exit(1)
        if lease:
            with logs_on_stderr(runtime, role.verbose) if role.logs_on_stderr else nullcontext():
                sys.exit(JobProcess(runtime.services, lease, options, parent, deadlines).serve())


def _limit_time(deadlines: Any) -> None:
    deadlines[1] = monotonic() + KILL_AFTER


def _load_checked(spec: str, orders: dict[str, Any]) -> Runtime:
    _prepare(orders)
    runtime = _load(spec, orders["app"]["file"])
    _import_handlers(runtime, orders["modules"])
    if under_gevent():  # the app called `patch_thread()`, which `_decline_patches` cannot stop
        raise _WrongApp(f"loaded {spec!r}, which patches threads. Call gevent's patch_all() instead")
    if not _has_parents_store(runtime, orders):
        raise _WrongApp(f"loaded {spec!r}, which has another store, {runtime.store.location}")
    return runtime


def _prepare(orders: dict[str, Any]) -> None:
    context.in_job_process = True
    if orders["gevent"]:
        import_module("gevent.events").subscribers.append(_decline_patches)
    if log := orders["server_log"]:
        handler = logging.FileHandler(log["file"]) if log["file"] else logging.StreamHandler()
        handler.setFormatter(logging.Formatter(_SERVER_FORMAT))
        logger = logging.getLogger("gunicorn.error")
        logger.addHandler(handler)
        logger.setLevel(log["level"])


def _decline_patches(event: object) -> None:
    """Stop gevent's `patch_all()` in a job process.

    As greenlets, the threads that renew the lease and watch the time would stand still while a job computes.
    """
    events = import_module("gevent.events")
    if isinstance(event, events.GeventWillPatchAllEvent):
        raise events.DoNotPatch


def _load(spec: str, file: str) -> Runtime:
    if file:
        name = spec.partition(":")[0]
        source = util.spec_from_loader(name, SourceFileLoader(name, file))
        assert source and source.loader
        module = sys.modules[name] = util.module_from_spec(source)
        source.loader.exec_module(module)
    runtime = load_runtime(spec)
    assert runtime
    return runtime


def _import_handlers(runtime: Runtime, modules: list[str]) -> None:
    for name in modules:
        # Newer code may have dropped a module. A handler that is then missing is reported.
        with suppress(Exception), runtime.job_context():
            import_module(name)


def _has_parents_store(runtime: Runtime, orders: dict[str, Any]) -> bool:
    """It has the same address or, under another, holds the reservation that the parent made for us."""
    key, token, _ = orders["lease"]
    runtime.create = False
    with suppress(StoreMissing):
        return slots.store_address(runtime) == orders["store"] or slots.renew(runtime, key, token)
    return False


def _take_lease(runtime: Runtime, orders: dict[str, Any], parent: socket.socket) -> Lease | None:
    """None if our reservation ended with our parent, and other processes now have every place."""
    _, token, pool = orders["lease"]
    lease = Lease(runtime, "process", 1, runtime.settings.lock_ttl, token)
    if key := slots.reserve(runtime, orders["slots"], token, pool, has_loaded=True):
        lease.adopt(key)
    report(parent, key=key)
    return lease if lease.valid_until else None


def _has_handlers(runtime: Runtime, spec: str, orders: dict[str, Any]) -> bool:
    if missing := tuple(hook for hook in orders["hooks"] if not registry.find(hook)):
        names = ", ".join(hook.removeprefix(TASK_PREFIX) for hook in missing[:5])
        reason = f"Loading {spec!r} registers no handler for {names}. Import their module there, or set `app`"
        status.note_no_process(runtime, reason, orders["lease"][2], missing)
    else:
        status.note_process_works(runtime)
    return not missing
