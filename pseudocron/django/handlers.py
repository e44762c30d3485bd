"""Running a `django.tasks` task as a job, and sending Django's signals for it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

from django.tasks import Task, TaskContext, task_backends
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend
from django.tasks.signals import task_finished, task_started

from pseudocron import signals
from pseudocron.api.arguments import POSITIONAL
from pseudocron.api.queue import hook_of
from pseudocron.django import results
from pseudocron.engine.job import Job
from pseudocron.model.checks import nearest
from pseudocron.model.errors import Fail, InvalidInput
from pseudocron.model.policy import check_policy
from pseudocron.model.typed.classes import signature_of
from pseudocron.model.values import encode
from pseudocron.registry import registry
from pseudocron.runner.current import current_job

tasks: dict[str, Any] = {}  # by module path, as they were defined
declared_options: dict[Callable[..., Any], dict[str, Any]] = {}  # what `@task` was given beyond Django's own
# The args of jobs that have succeeded here, until their signal is sent. That saves a read for each.
_succeeded: dict[str, Any] = {}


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
    registry.add(
        hook_of(name), _run, options=options | {"queue": task.queue_name, "priority": -task.priority}
    )
    if not tasks:
        signals.job_finished.connect(_announce_end)
        signals.job_failed.connect(_announce_end)
    tasks[name] = task


def register_path(path: str) -> None:
    """For a task that this process has not imported, or that was defined for another backend."""
    from pseudocron.django.backend import TaskBackend  # which imports this

    module, _, name = path.rpartition(".")
    ours = [backend for backend in task_backends.all() if isinstance(backend, TaskBackend)]
    if ours and isinstance(task := getattr(import_module(module), name, None), Task):
        register(task, ours[0].options)


def _key_reader(task: Any, option: str, key: Any) -> Callable[[dict[str, Any]], object]:
    """A key is read from the arguments by name, and Django keeps those given by position apart."""
    parameters = list(signature_of(task.func).parameters.values())
    signature = inspect.Signature(parameters[1:] if task.takes_context else parameters)
    names = signature.parameters
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters)
    if not callable(key) and key not in names and not takes_any:
        raise InvalidInput(f"{option}: it has no argument {key!r}.{nearest(str(key), names)}")

    def read(stored: dict[str, Any]) -> object:
        args, kwargs = results.unpack(stored)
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
        "run_after": results.run_after(job),
        "backend": stored.get(results.BACKEND, "default"),
    }
    if changed := {name: value for name, value in as_queued.items() if getattr(task, name) != value}:
        # Its queue or backend may have left the settings since, and the job is still owed.
        with suppress(InvalidTask, InvalidTaskBackend):
            task = replace(task, **changed)
    return results.of_job(job, task, stored)


def _run(stored: Any) -> Any:
    """The handler of every task. A task's own annotations convert nothing, since Django promises JSON."""
    job = current_job()
    if not isinstance(stored, dict):
        raise Fail(f"The task {job.name!r} takes its args as a dict of keyword arguments")
    result = result_of(job, stored)
    task = result.task
    task_started.send_robust(type(task.get_backend()), task_result=result)
    context = [TaskContext(task_result=result)] if task.takes_context else []
    # `call` runs an async task's queries on this thread, whose connections are checked around each job.
    value = task.call(*context, *result.args, **result.kwargs)
    if value is not None:
        # Django has no state for a success whose result is lost. A retry would only repeat the work.
        try:
            value = results.as_json(value)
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
    send = functools.partial(task_finished.send_robust, type(result.task.get_backend()), task_result=result)
    if error is None:
        send()
        return
    try:
        raise error
    except BaseException:  # Django's own receiver logs `sys.exc_info()`
        send()
