"""Queueing a job whose args an operator has typed."""

import inspect
import json
from functools import partial
from typing import NamedTuple, Unpack

from pseudocron.api import queue
from pseudocron.args.arguments import POSITIONAL, Arguments
from pseudocron.args.classes import load_fields, signature_of
from pseudocron.args.converters import Mismatch
from pseudocron.args.values import encode
from pseudocron.jobs import enqueue
from pseudocron.jobs.job import Job
from pseudocron.jobs.options import JobOptions, hook_of
from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.errors import InvalidInput, WrongState
from pseudocron.model.job import TASK_PREFIX, JobData, job_id
from pseudocron.model.record import SECOND, Record, digest, to_body
from pseudocron.runtime import Runtime
from pseudocron.site.registry import Callback, registry

_RECEIPT_KEPT = 7 * 86_400 * SECOND


class Parameter(NamedTuple):
    """Without its default, which may be a secret."""

    name: str
    annotation: str
    required: bool


class AlreadyQueued(WrongState):
    def __init__(self, job_id: str) -> None:
        super().__init__("This job was queued already, so no other was added")
        self.job_id = job_id


class _Receipt:
    """Stored with a job. Unlike a unique key, it still holds once that job has failed or been deleted."""

    expected, adds_jobs = (), False

    def __init__(self, key: str) -> None:
        self.keys = (key,)

    def apply(self, change: Change, record: Record, data: JobData) -> None:
        if earlier := change.get(self.keys[0]):
            raise AlreadyQueued(json.loads(earlier.body))
        change.put(self.keys[0], lanes.EXPIRING, change.now + _RECEIPT_KEPT, to_body(job_id(record.key)))


def is_handled(name: str) -> bool:
    return registry.get(hook_of(name)) is not None


def _task_function(hook: str) -> tuple[Callback, Arguments] | None:
    """The callback of a `@task`. Any other handler takes its args as one value."""
    registry.get(hook)
    for callback in registry.callbacks(registry.own_hook(hook)):
        if isinstance(callback.signature, Arguments):
            return callback, callback.signature
    return None


def parameters(name: str) -> list[Parameter] | None:
    """What a job gives the task, or None if its handler does not say."""
    if not (found := _task_function(hook_of(name))):
        return None
    callback, arguments = found
    filled = arguments.dependencies.names if arguments.dependencies else ()
    return [
        Parameter(
            f"**{one.name}" if one.kind == one.VAR_KEYWORD else one.name,
            _annotation_words(one),
            one.default is one.empty and one.kind != one.VAR_KEYWORD,
        )
        for one in signature_of(callback.function).parameters.values()
        if one.name not in filled
    ]


def _annotation_words(parameter: inspect.Parameter) -> str:
    if parameter.annotation is parameter.empty:
        return ""
    is_text = isinstance(parameter.annotation, str)
    return parameter.annotation if is_text else inspect.formatannotation(parameter.annotation)


def read_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The args are not JSON: {error}") from None


def typed_args(hook: str, args: object) -> object:
    """Args that were read from JSON, as a call of the `@task` would store them. Any others stay as given."""
    if not (found := _task_function(hook)) or (isinstance(args, dict) and POSITIONAL in args):
        return args
    args, arguments, name = {} if args is None else args, found[1], hook.removeprefix(TASK_PREFIX)
    if not isinstance(args, dict):
        raise InvalidInput(f'{name}() takes its args by name, as a JSON object such as {{"name": "value"}}')
    try:
        # JSON has no dates or models, so make the values as the job would, and check a call with those.
        return arguments.by_name((), load_fields(arguments.converters, dict(args)))
    except Mismatch as mismatch:
        raise InvalidInput(f"{name}(): {mismatch}") from None


def queue_job(
    runtime: Runtime, name: str, args: object, once: str = "", **options: Unpack[JobOptions]
) -> Job:
    """Queue the task with args that were read from JSON. Raises `InvalidInput` if it could not take them.

    A repeat with the same `once` and the same args raises `AlreadyQueued`.
    """
    payload = encode(queue.stored_args(name, typed_args(hook_of(name), args)))
    draft: enqueue.Drafter = enqueue.draft
    if once:
        draft = partial(enqueue.draft_with, _Receipt(f"queued:{digest(once, name, payload)}"))
    return queue.add(runtime, name, [payload], options, draft)[0]
