"""Turning a message that Celery sends into a job, or into the next attempt of the job that sent it."""

import sys
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, cast

from celery.utils.time import maybe_iso8601, maybe_make_aware

from pseudocron.api import queue
from pseudocron.args.values import decode, encode
from pseudocron.celery import delivery, messages, records
from pseudocron.celery.delivery import Delivery, Writes
from pseudocron.celery.errors import NotSupported
from pseudocron.celery.messages import Outgoing
from pseudocron.context import current_runtime
from pseudocron.frameworks import django
from pseudocron.jobs import attachments, enqueue
from pseudocron.jobs.options import JobOptions, apply_options, hook_of
from pseudocron.jobs.transitions import Change
from pseudocron.model.job import ON_ABORT, JobData
from pseudocron.model.record import SECOND, Record
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry

ABORT_TASK = "pseudocron.celery.abort"
# Only a task can be isolated, and not one job. So a call with its own time limit goes to a second task.
LIMITED = "[limited]"


def publish(app: Any, message: Outgoing, queue_name: str, exchange: str, routing_key: str) -> None:
    headers, runtime, current = message.headers, current_runtime(), delivery.current.get()
    if "task" not in headers or "id" not in headers:
        raise NotSupported("pseudocron takes only Celery's task messages, in task_protocol 2")
    name, options = _job_name(runtime, headers), _options(app, message, queue_name)
    task = app.tasks.get(headers["task"])
    if current and _is_retry(current, name, headers):
        # The job counts its own retries, from zero again once a person has retried it.
        message.headers = headers | {"retries": headers["retries"] - current.attempt.claim.data.retries - 1}
        message.properties = current.described | message.properties
        _retry(current, *messages.pack(message, task, exchange, routing_key), options)
        return
    args, envelope = messages.pack(message, task, exchange, routing_key)
    options["meta"] = {messages.META_KEY: envelope, ON_ABORT: ABORT_TASK}
    key, writes = records.key_of("task", headers["id"]), delivery.take_unsent()
    writes.keys.append(key)
    in_transaction = "django.db" in sys.modules and django.in_transaction()
    if in_transaction:
        app.backend.sent_in_transaction.append(key)
    if current and _follows_outcome(current, headers, in_transaction):
        queue.add(runtime, name, [args], options, partial(_draft_for_outcome, current, writes, key))
    else:
        writes.edit = lambda change, record, data: records.add_first_job(change, key, record, data)
        queue.add(runtime, name, [args], options, partial(enqueue.draft_with, writes))


def _draft_for_outcome(
    current: Delivery, writes: Writes, key: str, data: JobData, payloads: Sequence[str]
) -> list[Record]:
    drafts = enqueue.draft(data, payloads)

    def step(change: Change) -> bool:
        records.add_job(change, key, enqueue.stage(change, data, drafts)[0], data)
        return True

    writes.steps.append(step)
    current.writes.extend(writes)
    return []


def _follows_outcome(current: Delivery, headers: dict[str, Any], in_transaction: bool) -> bool:
    if headers.get("replaced_task_nesting", 0) > current.headers.get("replaced_task_nesting", 0):
        return True  # it takes the place of the running task
    # A handler such as `on_success` may send a task inside a transaction of its own.
    return current.finishing and not in_transaction


def _job_name(runtime: Runtime, headers: dict[str, Any]) -> str:
    name: str = headers["task"]
    if not any(headers.get("timelimit") or ()) or runtime.testing or runtime.clock:  # a test isolates nothing
        return name
    handler = registry.get(hook_of(name))
    return name if handler and handler.policy.isolate else name + LIMITED


def _options(app: Any, message: Outgoing, queue_name: str) -> JobOptions:
    headers, options = message.headers, JobOptions(queue=queue_name)
    if priority := message.properties.get("priority"):
        options["priority"] = int(priority) if _lower_is_first(app) else -int(priority)
    if headers.get("eta"):
        options["run_at"] = _moment(app, headers["eta"])
    if headers.get("expires"):
        options["expires"] = _moment(app, headers["expires"])
    if hard_limit := (headers.get("timelimit") or [None])[0]:
        options["timeout"] = hard_limit
    return options


def _moment(app: Any, text: str) -> datetime:
    return cast(datetime, maybe_make_aware(maybe_iso8601(text), app.conf.timezone))


@lru_cache(maxsize=16)
def _lower_is_first(app: Any) -> bool:
    """The order is the broker's. On Redis 0 runs first, and on the others, as by default, it runs last."""
    broker = app.conf.broker_transport or app.conf.broker_write_url or ""
    return str(broker if isinstance(broker, str | type) else broker[0]).startswith(("redis", "sentinel"))


def _is_retry(current: Delivery, name: str, headers: dict[str, Any]) -> bool:
    return (
        headers["id"] == current.headers.get("id")
        and headers.get("retries") == current.headers["retries"] + 1
        and hook_of(name) == current.attempt.claim.data.hook
        and current.retry_after is None
    )


def _retry(current: Delivery, args: str, envelope: dict[str, Any], options: JobOptions) -> None:
    """The running job takes on the message, so that its retries are one job's history."""
    claim, now = current.attempt.claim, current.attempt.now()
    new = JobData(claim.data.hook, now)
    apply_options(new, options)
    meta = encode(decode(claim.data.meta or "{}") | {messages.META_KEY: envelope, ON_ABORT: ABORT_TASK})
    args = f"[{args}]" if claim.data.spread else args

    def edit(change: Change, record: Record, data: JobData) -> None:
        data.queue, data.priority, data.timeout, data.meta = new.queue, new.priority, new.timeout, meta
        if data.expires != new.expires:
            change.expiries[record.key] = data.expires = new.expires
        if args != claim.args:
            attachments.keep_args(change, data, args)
        if not records.prepare_retry(change, key, max(new.due, now)):
            data.cancel = True

    current.writes.keys.append(key := current.key)
    current.writes.edit = edit
    current.retry_after = max(new.due - now, 0) / SECOND
