"""A backend for `django.tasks` and for the `django_tasks` package.

Each of their tasks is an ordinary task, named by its module path.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import cached_property
from importlib import import_module
from typing import Any

from django.apps import apps
from django.core import checks
from django.utils import timezone

from pseudocron.api import eager, jobs, queue
from pseudocron.args.values import encode
from pseudocron.context import current_runtime
from pseudocron.django import APP, handlers, transactions
from pseudocron.django.discovery import task_library_name
from pseudocron.jobs.options import JobOptions
from pseudocron.model.errors import InvalidInput
from pseudocron.site.registry import registry

if not (_name := task_library_name()):
    raise ImportError("Before Django 6.0, TaskBackend needs the package django-tasks")
_USUAL = handlers.library_named(_name)
_Base: Any = _USUAL.BaseTaskBackend


class TaskBackend(_Base):
    """Both libraries read TASKS, and each makes instances of its own."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._on_commit = params.get("ENQUEUE_ON_COMMIT", True)

    @cached_property
    def _library(self) -> handlers.Library:
        """The one that made this instance. It does not say so, but it keeps what it has made."""
        loaded = handlers.loaded_libraries()
        return next((one for one in loaded if self in one.backends.all(initialized_only=True)), _USUAL)

    @property
    def task_class(self) -> Callable[..., Any]:
        """What `@task` calls. It takes pseudocron's options too, if the library passes those on."""
        return self._new_task

    def _new_task(self, **given: Any) -> Any:
        kind = self._library.Task
        if options := given.keys() - {field.name for field in fields(kind)}:
            handlers.declared_options[given["func"]] = {name: given.pop(name) for name in options}
        return kind(**given)

    def validate_task(self, task: Any) -> None:
        """This is called as each task is defined, so the process that runs jobs learns of it here."""
        library = handlers.library_of(task)
        library.BaseTaskBackend.validate_task(self, task)
        try:
            handlers.register(task, self.options)
        except InvalidInput as error:
            raise library.InvalidTask(f"{task.module_path}: {error}") from None

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.validate_task(task)
        stored = handlers.pack(task, args, kwargs, self.alias)
        # In Django a higher priority runs first, and here a lower one.
        options: JobOptions = {"priority": -int(task.priority), "queue": task.queue_name}
        if when := task.run_after:
            options["run_at"] = when if timezone.is_aware(when) else timezone.make_aware(when)
        follows = getattr(task, "enqueue_on_commit", True)  # only django-tasks 0.9 has the choice
        if not (self._on_commit if follows is None else follows):
            options["on_commit"] = False
        runtime = current_runtime()
        with eager.postponed() if runtime.test_eager else nullcontext():
            [job] = queue.add(runtime, task.module_path, [encode(stored)], options)
            result = handlers.of_job(job, task, stored)
            handlers.library_of(task).signals.task_enqueued.send(type(self), task_result=result)
        return handlers.of_job(job, task, stored) if runtime.test_eager else result

    def get_result(self, result_id: str) -> Any:
        job = jobs.get_job(current_runtime(), str(result_id)) or transactions.uncommitted(str(result_id))
        if job is not None and job.name not in handlers.tasks:
            registry.naming.import_handler(job.hook)
        if job is None or job.name not in handlers.tasks:
            raise self._library.TaskResultDoesNotExist(result_id)
        return handlers.result_of(job, job.args)

    def save_metadata(self, result_id: str, metadata: dict[str, Any]) -> None:
        """Only django-tasks 0.11 has this."""
        raise NotImplementedError("pseudocron keeps no metadata for a task. Use current_job().progress().")

    async def asave_metadata(self, result_id: str, metadata: dict[str, Any]) -> None:
        self.save_metadata(result_id, metadata)

    def check(self, **_: object) -> Iterator[Any]:
        if not apps.is_installed(APP):
            hint = f'Add "{APP}" to INSTALLED_APPS.'
            yield checks.Error(f"TASKS[{self.alias!r}] needs pseudocron's app.", hint, id="pseudocron.E003")
        try:
            handlers.check_options(self.options)
        except InvalidInput as error:
            yield checks.Error(f"TASKS[{self.alias!r}]['OPTIONS']: {error}", id="pseudocron.E004")


def register_path(path: str) -> None:
    """For a task that this process has not imported, or that was defined for another backend."""
    module, _, name = path.rpartition(".")
    if ours := [backend for backend in _USUAL.backends.all() if isinstance(backend, TaskBackend)]:
        task = getattr(import_module(module), name, None)
        if any(isinstance(task, library.Task) for library in handlers.loaded_libraries()):
            handlers.register(task, ours[0].options)
