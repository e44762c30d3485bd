"""A backend for `django.tasks`. Each of its tasks is an ordinary task, named by its module path."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

from django.apps import apps
from django.core import checks
from django.tasks import Task as DjangoTask
from django.tasks import task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone

from pseudocron.api import jobs, queue
from pseudocron.args.values import encode
from pseudocron.context import current_runtime
from pseudocron.django import APP, handlers, transactions
from pseudocron.jobs.options import JobOptions
from pseudocron.model.errors import InvalidInput
from pseudocron.site.registry import registry

_FIELDS = frozenset(field.name for field in fields(DjangoTask))


@dataclass(frozen=True, slots=True, kw_only=True, init=False)
class Task(DjangoTask):
    """Also takes pseudocron's task options, which `@task` passes on from Django 6.1."""

    def __init__(self, **given: Any) -> None:
        options = {name: given.pop(name) for name in given.keys() - _FIELDS}
        # `using` makes a copy with no options, and the handler keeps those that it has.
        if options:
            handlers.declared_options[given["func"]] = options
        DjangoTask.__init__(self, **given)


class TaskBackend(BaseTaskBackend):
    task_class = Task
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def validate_task(self, task: Any) -> None:
        """Django calls this as each task is defined, so the process that runs jobs learns of it here."""
        super().validate_task(task)
        try:
            handlers.register(task, self.options)
        except InvalidInput as error:
            raise InvalidTask(f"{task.module_path}: {error}") from None

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.validate_task(task)
        stored = handlers.pack(args, kwargs, self.alias)
        # In Django a higher priority runs first, and here a lower one.
        options: JobOptions = {"priority": -int(task.priority), "queue": task.queue_name}
        if when := task.run_after:
            options["run_at"] = when if timezone.is_aware(when) else timezone.make_aware(when)
        [job] = queue.add(current_runtime(), task.module_path, [encode(stored)], options)
        result = handlers.of_job(job, task, stored)
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        job = jobs.get_job(current_runtime(), str(result_id)) or transactions.uncommitted(str(result_id))
        if job is not None and job.name not in handlers.tasks:
            registry.naming.import_handler(job.hook)
        if job is None or job.name not in handlers.tasks:
            raise TaskResultDoesNotExist(result_id)
        return handlers.result_of(job, job.args)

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
    ours = [backend for backend in task_backends.all() if isinstance(backend, TaskBackend)]
    if ours and isinstance(task := getattr(import_module(module), name, None), DjangoTask):
        handlers.register(task, ours[0].options)
