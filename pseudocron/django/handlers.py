"""Tasks of `django.tasks` as jobs: their handler, their stored args, their `TaskResult` and their signals."""

import functools
import inspect
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from datetime import datetime
from importlib import import_module
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from pseudocron.args.arguments import POSITIONAL
from pseudocron.args.classes import signature_of
from pseudocron.args.values import encode
from pseudocron.attempt.current import current_job
from pseudocron.django.discovery import TASK_LIBRARIES
from pseudocron.jobs.job import Attempt, Job
from pseudocron.jobs.options import hook_of
from pseudocron.model.checks import nearest, to_datetime
from pseudocron.model.errors import Fail, InvalidInput
from pseudocron.model.policy import check_policy
from pseudocron.site import signals
from pseudocron.site.registry import registry

BACKEND = "*backend"  # the stored key for the backend's alias, unless that is "default"

_WORKER = "pseudocron"  # a job does not record which runner took it

tasks: dict[str, Any] = {}  # by module path, as they were defined
declared_options: dict[Callable[..., Any], dict[str, Any]] = {}  # what `@task` was given beyond Django's own
# The args of jobs that have succeeded here, until their signal is sent. That saves a read for each.
_succeeded: dict[str, Any] = {}


class Library:
    """`django.tasks` or the `django_tasks` package. They are alike, but share no class and no signal."""

    def __init__(self, name: str) -> None:
        self.name = name
        root, is_package = import_module(name), name == "django_tasks"
        if not hasattr(root, "task_backends"):
            raise ImproperlyConfigured(f"TaskBackend needs django-tasks 0.9 or later, not {root.__version__}")
        base, errors = import_module(f"{name}.base"), import_module(f"{name}.exceptions")
        self.backends, self.signals = root.task_backends, import_module(f"{name}.signals")
        self.BaseTaskBackend = import_module(f"{name}.backends.base").BaseTaskBackend
        self.Task, self.TaskContext = base.Task, base.TaskContext
        self.TaskResult, self.TaskError = base.TaskResult, base.TaskError
        self.TaskResultDoesNotExist = errors.TaskResultDoesNotExist
        self.InvalidTask = errors.InvalidTaskError if is_package else errors.InvalidTask
        self.InvalidTaskBackend = errors.InvalidTaskBackendError if is_package else errors.InvalidTaskBackend
        self._normalize = import_module(f"{name}.utils" if is_package else "django.utils.json").normalize_json
        self.has_metadata = any(field.name == "metadata" for field in fields(base.TaskResult))  # as in 0.11
        status = base.TaskResultStatus
        self.statuses = {
            "waiting": status.READY,
            "review": status.READY,
            "running": status.RUNNING,
            "done": status.SUCCESSFUL if "SUCCESSFUL" in status.names else status.SUCCEEDED,  # before 0.12
            "failed": status.FAILED,
            "cancelled": status.FAILED,
        }

    def through_json(self, value: object) -> Any:
        """Each promises a round trip through JSON, in which tuples become lists and keys become strings."""
        return json.loads(json.dumps(self._normalize(value)))


library_named = functools.cache(Library)


def loaded_libraries() -> list[Library]:
    """Those that the project has imported. Importing the package changes classes of Django's."""
    return [library_named(name) for name in TASK_LIBRARIES if name in sys.modules]


def library_of(task: Any) -> Library:
    return next(library for library in loaded_libraries() if isinstance(task, library.Task))


def is_logged_by_django(job: Job) -> bool:
    """Whether its failure goes to Django's own logger, which mails the admins."""
    return job.name in tasks and library_of(tasks[job.name]).name == "django.tasks"


def pack(task: Any, args: Sequence[Any], kwargs: dict[str, Any], alias: str) -> dict[str, Any]:
    stored: dict[str, Any] = library_of(task).through_json({POSITIONAL: args, **kwargs} if args else kwargs)
    return stored if alias == "default" else stored | {BACKEND: alias}


def _unpack(stored: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    kwargs = {name: value for name, value in stored.items() if name not in (POSITIONAL, BACKEND)}
    return stored.get(POSITIONAL, []), kwargs


def _run_after(job: Job) -> datetime | None:
    return _local(to_datetime(job.data.due)) if job.data.due else None


def of_job(job: Job, task: Any, stored: dict[str, Any]) -> Any:
    args, kwargs = _unpack(stored)
    state, library = job.state, library_of(task)
    history = job.history if job.data.attempt_records else []
    ended = [one for one in history if one.outcome != "done"]
    starts = [one.started_at for one in ended if one.started_at]
    is_unlisted = state in ("running", "done")  # then `ended` lacks the latest attempt
    if is_unlisted and job.started_at:
        starts.append(job.started_at)
    errors = [_error_of(one) for one in ended if one.outcome in ("error", "lost")]
    if state in ("failed", "cancelled") and not errors:
        kind = "JobCancelled" if state == "cancelled" else "Fail"
        errors.append((f"pseudocron.{kind}", job.error or state))
    result = library.TaskResult(
        task=task,
        id=job.id,
        status=library.statuses[state],
        enqueued_at=_local(job.created_at),
        started_at=_local(min(starts, default=None)),
        last_attempted_at=_local(max(starts, default=None)),
        finished_at=None if state == "review" else _local(job.finished_at),
        args=args,
        kwargs=kwargs,
        backend=stored.get(BACKEND, "default"),
        errors=[library.TaskError(exception_class_path=path, traceback=text) for path, text in errors],
        worker_ids=[_WORKER] * job.attempts,
        **({"metadata": {}} if library.has_metadata else {}),
    )
    if state == "done":
        object.__setattr__(result, "_return_value", job.result)  # as Django's own backends do
    return result


def _local(moment: datetime | None) -> datetime | None:
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def _error_of(attempt: Attempt) -> tuple[str, str]:
    """The path of the error's class, and its traceback. A job keeps only text, so the class is read there."""
    # For `Fail` and its kin the error is the message alone, and the class is in the traceback.
    found = re.search(rf"^([\w.<>]+): {re.escape(attempt.error[:100])}", attempt.traceback, re.MULTILINE)
    if found is None and attempt.traceback:
        found = re.search(r"^([\w.<>]+)(: |$)", attempt.error, re.MULTILINE)
    path = found[1] if found else "pseudocron.PseudoCronError"
    return path if "." in path else f"builtins.{path}", attempt.traceback or attempt.error


def check_options(options: Mapping[str, Any]) -> None:
    for ours, theirs in ("queue", "queue_name"), ("priority", "priority"):
        if ours in options:
            raise InvalidInput(f"Give {ours} to Django's @task, as {theirs}=")
    check_policy(options)


def register(task: Any, defaults: Mapping[str, Any]) -> None:
    """`defaults` are the backend's OPTIONS."""
    name = task.module_path
    if name in tasks and tasks[name].func is task.func:
        return
    options = {**defaults, **declared_options.get(task.func, {})}
    check_options(options)
    for option in options:
        if option.endswith("_key"):
            options[option] = _key_reader(task, option, options[option])

    registry.set(hook_of(name), [])  # its module may have been loaded again
    handler = _run_async if inspect.iscoroutinefunction(task.func) else _run
    options |= {"queue": task.queue_name, "priority": -task.priority}
    registry.add(hook_of(name), handler, options=options)
    if not tasks:
        signals.job_finished.connect(_announce_end)
        signals.job_failed.connect(_announce_end)
    tasks[name] = task


def _key_reader(task: Any, option: str, key: Any) -> Callable[[dict[str, Any]], object]:
    """A key is read from the arguments by name, and Django keeps those given by position apart."""
    parameters = list(signature_of(task.func).parameters.values())
    signature = inspect.Signature(parameters[1:] if task.takes_context else parameters)
    names = signature.parameters
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters)
    if not callable(key) and key not in names and not takes_any:
        raise InvalidInput(f"{option}: it has no argument {key!r}.{nearest(str(key), names)}")

    def read(stored: dict[str, Any]) -> object:
        args, kwargs = _unpack(stored)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        by_name = bound.arguments | kwargs
        return key(by_name) if callable(key) else by_name[key]

    return read


def result_of(job: Job, stored: Any) -> Any:
    """`stored` is the job's args."""
    task = tasks[job.name]
    if not isinstance(stored, dict) or not isinstance(stored.get(POSITIONAL, []), list):
        stored = {}  # queued by name, with other args; its job fails
    as_queued = {
        "priority": -job.priority,
        "queue_name": job.queue,
        "run_after": _run_after(job),
        "backend": stored.get(BACKEND, "default"),
    }
    if changed := {name: value for name, value in as_queued.items() if getattr(task, name) != value}:
        # Its queue or backend may have been removed from the settings since. The job must still run.
        library = library_of(task)
        with suppress(library.InvalidTask, library.InvalidTaskBackend):
            task = replace(task, **changed)
    return of_job(job, task, stored)


def _run(stored: Any) -> Any:
    """A task's own annotations convert nothing, since Django promises JSON."""
    return _succeed(stored, _start(stored)())


async def _run_async(stored: Any) -> Any:
    call = await sync_to_async(_start)(stored)  # it may read the store, and receivers may use the ORM
    return _succeed(stored, await call())


def _start(stored: Any) -> Callable[[], Any]:
    """Send `task_started`, and return the task's function with its arguments."""
    job = current_job()
    if not isinstance(stored, dict):
        raise Fail(f"The task {job.name!r} takes its args as a dict of keyword arguments")
    result = result_of(job, stored)
    task, library = result.task, library_of(result.task)
    library.signals.task_started.send_robust(type(task.get_backend()), task_result=result)
    context = [library.TaskContext(task_result=result)] if task.takes_context else []
    return functools.partial(task.func, *context, *result.args, **result.kwargs)


def _succeed(stored: dict[str, Any], value: Any) -> Any:
    job = current_job()
    if value is not None:
        # Django has no state for a success whose result is lost. A retry would only repeat the work.
        try:
            value = library_of(tasks[job.name]).through_json(value)
            encode(value, "Its return value")
        except InvalidInput as error:
            raise Fail(str(error)) from None
        except (TypeError, ValueError, RecursionError) as error:
            raise Fail(f"Its return value is not JSON: {error}") from error
    _succeeded[job.id] = stored
    return value


def _announce_end(_: object, job: Job, error: BaseException | None = None) -> None:
    stored = _succeeded.pop(job.id, None)
    if job.name not in tasks or job.state not in ("done", "failed"):
        return
    result = result_of(job, job.args if stored is None else stored)
    signal = library_of(result.task).signals.task_finished
    send = functools.partial(signal.send_robust, type(result.task.get_backend()), task_result=result)
    if error is None:
        send()
        return
    try:
        raise error
    except BaseException:  # Django's own receiver logs `sys.exc_info()`
        send()
