"""Adding tasks to the queue."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Unpack, cast

from pseudocron.api import eager, sessions
from pseudocron.args.values import decode, encode
from pseudocron.attempt import maps
from pseudocron.context import serving
from pseudocron.integrations import tracing
from pseudocron.jobs import enqueue
from pseudocron.jobs.job import Job
from pseudocron.jobs.options import JobOptions, apply_options, encode_meta, hook_of, warn_unhandled
from pseudocron.jobs.requests import follow_request
from pseudocron.model.checks import Span, Time, check_name
from pseudocron.model.errors import Fail, InvalidInput, SettingsError
from pseudocron.model.job import ON_ABORT, JobData
from pseudocron.model.policy import (
    DEFAULT,
    Policy,
)
from pseudocron.model.record import Record, new_id
from pseudocron.runtime import Runtime
from pseudocron.site.actions import apply_filters
from pseudocron.site.registry import Function, registry

META_FILTER = "job_meta"
_NOT_FOR_CHILDREN = "unique", "after", "session", "on_commit"


def _spell_out(function: Function) -> Function:
    """Show each option to `help` and `inspect`. As real parameters they would slow every call."""
    signature, usual = inspect.signature(function), {"priority": DEFAULT.priority, "queue": DEFAULT.queue}
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=usual.get(name), annotation=kind)
        for name, kind in JobOptions.__annotations__.items()
    ]
    *named, _ = signature.parameters.values()
    function.__signature__ = signature.replace(parameters=[*named, *keywords])  # type: ignore[attr-defined]
    return function


@_spell_out
def add_task_to_queue(runtime: Runtime, name: str, args: object = None, **options: Unpack[JobOptions]) -> Job:
    """Store a job of the task `name`, and return it. Its handler gets `args`, or `{}` if there are none.

    The handler is a `@task` of that name, or a callback of the hook `my_execute_task_<name>`. Raises
    `InvalidInput` for a bad option or args that cannot be stored, and `StoreError` if the store is down.
    Under testing or debug, raises `UnknownHook` if nothing handles the task.
    """
    return add(runtime, name, [encode(stored_args(name, args))], options)[0]


@_spell_out
def add_tasks_to_queue(
    runtime: Runtime, name: str, many_args: Iterable[object], **options: Unpack[JobOptions]
) -> list[Job]:
    """Store one job for each of `many_args`, all or none, in one write, and return them.

    The options apply to each job, and cannot include `unique`. Raises as `add_task_to_queue` does.
    """
    return add_many(runtime, name, (stored_args(name, args) for args in check_many(many_args)), options)


def stored_args(name: str, args: object) -> object:
    hook = hook_of(name if isinstance(name, str) else check_name(name, "a task's name"))
    return registry.dump_args(hook, ({} if args is None else args,))[0]


def add_many(runtime: Runtime, name: str, many_args: Iterable[object], options: JobOptions) -> list[Job]:
    if options.get("unique") is not None:
        raise InvalidInput("unique= names one job, so it cannot be used with many")
    return add(runtime, name, list(_encoded(many_args)), options)


def _encoded(many_args: Iterable[object]) -> Iterator[str]:
    place = 0
    try:
        for args in many_args:
            yield encode(args)
            place += 1
    except InvalidInput as error:
        raise InvalidInput(f"many_args[{place}]: {error}") from None


def as_children(name: str, many_args: Iterable[object], options: JobOptions) -> maps.Work:
    if refused := [option for option in _NOT_FOR_CHILDREN if options.get(option) is not None]:
        raise InvalidInput(f"A child cannot have {refused[0]}=, since its parent decides when it is queued")
    payloads, characters = [], 0
    for payload in _encoded(many_args):
        payloads.append(payload)
        maps.check_size(len(payloads), characters := characters + len(payload))
    return maps.Work(payloads, partial(_draft_children, name, payloads, options))


def _draft_children(
    name: str, payloads: list[str], options: JobOptions, parent: Job
) -> tuple[JobData, list[Record]]:
    drafted = []

    def draft(data: JobData, payloads: Sequence[str]) -> list[Record]:
        data.parent = parent.record.key
        drafts = enqueue.draft(data, payloads)
        enqueue.sort_by_key(data, drafts, registry.policy(data.hook))
        drafted.append((data, drafts))
        return []

    meta = {key: value for key, value in parent.meta.items() if key != ON_ABORT}
    tags = [*parent.tags, *(options.get("tags") or ())]
    inherited = JobOptions(meta={**meta, **(options.get("meta") or {})}, tags=tags)
    try:
        add(cast(Runtime, parent.site), name, payloads, options | inherited, draft, is_child=True)
    except InvalidInput as error:
        raise Fail(f"map: {error}") from error
    return drafted[0]


def check_many(many_args: object) -> Iterable[object]:
    if isinstance(many_args, str | bytes | Mapping) or not isinstance(many_args, Iterable):
        raise InvalidInput(f"many_args must be a list with each task's args, not {type(many_args).__name__}")
    return many_args


def add(
    runtime: Runtime,
    name: str,
    payloads: list[str],
    options: JobOptions,
    draft: enqueue.Drafter = enqueue.draft,
    *,
    is_child: bool = False,
) -> list[Job]:
    """`draft` makes the records to store. It may keep them, to store them later, and give none."""
    hook = hook_of(name)
    handler = registry.get(hook)
    hook, policy = (handler.hook, handler.policy) if handler else (hook, DEFAULT)
    data = enqueue.new_job(hook, policy, runtime.now())
    data.context = runtime.callers_context()
    parents = apply_options(data, options) if options else []
    if data.unique and not data.debounced:
        data.unique_for = data.unique_for or policy.unique_for
    if (request := serving.get()) and _waits_for_request(runtime, data, options):
        follow_request(data, request)
    if META_FILTER in registry.handlers and not is_child:  # its parent's meta has been through the filter
        data.meta = encode_meta(
            apply_filters(META_FILTER, decode(data.meta or "{}")), "The job_meta filter's result"
        )
    if not handler:
        warn_unhandled(runtime, hook, strict=True)
    if not (spans := tracing.sending_spans(data, payloads)):
        return _store(runtime, data, policy, payloads, parents, options, draft)
    with ExitStack() as stack:
        for span in spans:
            stack.enter_context(span)
        jobs = _store(runtime, data, policy, payloads, parents, options, draft)
        for span in spans:
            span.note_stored(jobs)
        return jobs


def _waits_for_request(runtime: Runtime, data: JobData, options: JobOptions) -> bool:
    if data.due == data.created and options.get("delay") is not None:
        return False
    # A test that runs its jobs itself must find them due as soon as its client has returned.
    return not runtime.testing or runtime.trigger.mode != "off"


def _store(
    runtime: Runtime,
    data: JobData,
    policy: Policy,
    payloads: list[str],
    parents: list[str],
    options: JobOptions,
    draft: enqueue.Drafter,
) -> list[Job]:
    drafts = draft(data, payloads)
    if payloads and not drafts:
        return []
    if policy.limits or policy.fair_key:
        enqueue.sort_by_key(data, drafts, policy)
    if options and options.get("session") is not None:
        return sessions.insert_within(runtime, options["session"], data, drafts, parents)
    if options and options.get("on_commit") is not None:
        return sessions.insert_after(runtime, options["on_commit"], data, drafts, parents)
    if jobs := runtime.insert_in_transaction(data, drafts, parents):
        return jobs
    return sessions.insert_now(runtime, data, drafts, parents)


def publish_task(
    runtime: Runtime,
    name: str,
    args: object = None,
    *,
    priority: int | None = None,
    delay: Span | None = None,
    run_at: Time | None = None,
    queue: str | None = None,
    message_id: str | None = None,
) -> str:
    """Send a task through RabbitMQ, and return its message id once the broker has confirmed it.

    The options are those of `add_task_to_queue`. Messages with the same `message_id` make one job, so a call
    that raised `BrokerError` can be repeated. Raises `SettingsError` without the `broker` setting.
    """
    from pseudocron.integrations.rabbitmq import message  # most sites have no broker

    if not runtime.settings.broker and not runtime.testing:
        raise SettingsError("publish_task needs the broker setting, such as amqp://localhost")
    options = JobOptions(priority=priority, delay=delay, run_at=run_at, queue=queue)
    hook, body = message.write(name, args, options, runtime.clock)
    message_id = new_id() if message_id is None else message.check_id(message_id)
    if hook not in registry.handlers:
        warn_unhandled(runtime, hook, strict=True)

    def publish() -> None:
        if runtime.settings.broker:
            runtime.process.publisher.publish(body, message_id)
        else:  # a test, whose store gets the job as it would from a consumer
            intake = message.Intake()
            intake.add(*message.read(body, runtime.now(), None), message_id)
            intake.commit(runtime.store)
            runtime.notifier.notify()
            if runtime.test_eager:
                eager.run(runtime, [])

    runtime.after_commit(publish)
    return message_id
