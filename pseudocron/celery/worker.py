"""Running a Celery task in a job, with Celery's own tracer, and telling Celery of a job that was aborted."""

import logging
import socket
import threading
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import exceptions, signals, states
from celery.app import trace
from celery.app.task import Context
from celery.utils.imports import symbol_by_name
from celery.utils.saferepr import saferepr
from celery.worker import strategy
from celery.worker.request import Request

from pseudocron.args.values import decode, encode
from pseudocron.attempt.current import current_job
from pseudocron.attempt.failures import is_clean_exit
from pseudocron.celery import delivery, messages, records
from pseudocron.celery.delivery import Delivery
from pseudocron.celery.messages import Incoming
from pseudocron.celery.publishing import LIMITED
from pseudocron.celery.soft_limit import soft_limit
from pseudocron.jobs import search
from pseudocron.jobs.aborts import ABORTED
from pseudocron.jobs.outcomes import EXPIRED, TIMED_OUT
from pseudocron.jobs.transitions import Change
from pseudocron.model.errors import InvalidInput, JobTimedOut, NeedsReview, Retry
from pseudocron.model.job import KEY, JobData, OutcomeKind
from pseudocron.model.record import SECOND, Record
from pseudocron.util.per_process import PerProcess

HOSTNAME = f"pseudocron@{socket.gethostname()}"

_LONGEST_REPR = 1024  # of the args in a log line, as in Celery
_LONGEST_IN_HISTORY = 10_000  # characters of a result; a longer one is stored once, in the backend
_TAG = "__type__"  # kombu's, for a value that JSON lacks


class _ProcessStart:
    """Apps set up in `worker_process_init` what their tasks need, so no task runs until it has been sent."""

    def __init__(self) -> None:
        self._lock, self._sent = threading.RLock(), False

    def ensure(self, app: Any) -> None:
        with self._lock:
            if not self._sent:
                self._sent = True
                app.loader.init_worker_process()
                signals.worker_process_init.send(sender=None)


_process_start = PerProcess(_ProcessStart)


class TaskRunner:
    """The handler of one task's jobs."""

    def __init__(self, app: Any, task: Any) -> None:
        self.app, self.task = app, task
        self.__module__ = task.__module__  # which a job process imports

    @cached_property
    def _trace(self) -> Any:
        return trace.build_tracer(self.task.name, self.task, self.app.loader, HOSTNAME, app=self.app)

    @cached_property
    def _request_class(self) -> Any:
        return symbol_by_name(self.task.Request)

    def __call__(self, stored):  # type: ignore[no-untyped-def]  # annotations would convert the args
        _process_start.get().ensure(self.app)
        current = delivery.begin(self.app)
        claim = current.attempt.claim
        message = _read(current, self.task.name, stored, claim.id)
        message.headers["retries"] += claim.data.retries
        message.delivery_info["redelivered"] = bool(claim.data.interruptions or claim.data.deaths)
        try:
            messages.open_body(message, messages.accepted(self.app))
        except messages.UNREADABLE as error:
            request = self.request(current, message)
            self.task.backend.mark_as_failure(request.id, error, request=Context(request.request_dict))
            _end(current, self.app, "error")
            raise
        request = self.request(current, message)
        try:
            # Only a process that was killed at the time limit leaves an error and another attempt.
            if (
                claim.data.attempts
                and self.task.acks_on_timeout
                and current_job().history[-1].outcome == "error"
            ):
                raise JobTimedOut(claim.data.error)
            return self._run(current, request)
        except JobTimedOut as error:
            current.discard()
            limit = current.attempt.time_limit / SECOND
            request.on_timeout(False, limit)
            if current.retry_after is not None:
                raise
            _end(current, self.app, "error")
            raise exceptions.TimeLimitExceeded(limit) from error
        except SystemExit as error:
            if is_clean_exit(current.attempt, error):  # a success for a job, and a failure for Celery
                raise exceptions.WorkerLostError("The task called sys.exit") from error
            raise

    def request(self, current: Delivery, message: Incoming) -> Any:
        def on_reject(_logger: object, _errors: object, requeue: bool) -> None:
            if requeue:
                current.retry_after, current.writes.edit = 0, _uncount_retry

        args, kwargs, canvas = message.payload
        headers, current.content_type = message.headers, message.content_type
        is_short = message.content_type == messages.JSON and len(current.attempt.claim.args) < _LONGEST_REPR
        for name, value in ("argsrepr", tuple(args)), ("kwargsrepr", kwargs):
            headers[name] = headers.get(name) or (repr(value) if is_short else saferepr(value, _LONGEST_REPR))
        request = self._request_class(
            message,
            app=self.app,
            task=self.task,
            hostname=HOSTNAME,
            body=message.payload,
            decoded=True,
            on_reject=on_reject,
        )
        request.request_dict.update(canvas or {}, is_eager=False)
        return request

    def _run(self, current: Delivery, request: Any) -> Any:
        task, is_custom = self.task, self._request_class is not Request
        if strategy.logger.isEnabledFor(logging.INFO):
            facts = {
                "id": request.id,
                "name": request.name,
                "args": request.argsrepr,
                "kwargs": request.kwargsrepr,
            }
            strategy.logger.info(trace.LOG_RECEIVED, facts, extra={"data": facts})
        if signals.task_received.receivers:
            signals.task_received.send(sender=None, request=request)
        if not task.acks_late:
            request.acknowledge()
        with soft_limit(current, request, request.time_limits[1] or task.soft_time_limit):
            value, info, runtime, text = self._trace(
                request.id, request.args, request.kwargs, request.request_dict
            )
        current.finishing = True
        error = info and info.retval
        if isinstance(error, Retry | NeedsReview):  # ours, which Celery took for a failure
            current.discard()
            raise error
        if info and (is_custom or info.state == states.REJECTED):
            request.on_failure(value, return_ok=True)
        elif is_custom:
            request.on_success((False, text, runtime))
        if current.retry_after is not None:
            current.keep("retry")
            reason = error.exc if isinstance(error, exceptions.Retry) else error
            raise Retry(repr(reason) if reason else "", after=current.retry_after)
        if info and info.state in (states.FAILURE, states.REJECTED):
            _end(current, self.app, "error")
            raise error
        _end(current, self.app, "done")
        claim = current.attempt.claim
        # Most tasks are sent from outside any task and succeed at once, with nothing stored in between.
        if (
            not (request.parent_id or current.has_written or claim.data.claims or info)
            and request.id != claim.id
        ):
            current.writes.expected.append(records.as_first_written(current.key, claim.record.key))
        return None if info or request.ignore_result else _for_history(value, text)


def _uncount_retry(_change: Change, _record: Record, data: JobData) -> None:
    """A message that is requeued comes back as it was, and counts as redelivered."""
    data.retries, data.interruptions = data.retries - 1, data.interruptions + 1


def _read(current: Delivery, name: str, stored: Any, job_id: str) -> Incoming:
    data, args = current.attempt.claim.data, current.attempt.claim.args
    meta, tagged = decode(data.meta or "{}"), _TAG in args or _TAG in data.meta
    message = messages.unpack(name, job_id, data.queue, stored, meta, tagged=tagged)
    current.headers = headers = message.headers
    current.described = {name: headers[name] for name in messages.DESCRIPTIONS if name in headers}
    return message


def _end(current: Delivery, app: Any, kind: OutcomeKind, job_key: str = "") -> None:
    key, job_key = current.key, job_key or current.attempt.claim.record.key
    current.writes.add(
        [key], partial(records.end_job, key=key, job_key=job_key, lifetime=app.backend.lifetime)
    )
    current.keep(kind)


def _for_history(value: object, text: str) -> object:
    """The job's own result, which only people read. Celery's is in the backend."""
    with suppress(InvalidInput):
        if value is None or len(encode(value)) <= _LONGEST_IN_HISTORY:
            return value
    return text


def report_abort(app: Any, stored: Any) -> None:
    """The handler of `ABORT_TASK`. It stores the result, and so tells the chord and the error callbacks."""
    current = delivery.begin(app)
    current.finishing = True
    facts = decode(current.attempt.claim.data.meta)[ABORTED]
    job = search.get_job(current.attempt.site, facts["id"])
    if job and job.state not in ("failed", "cancelled"):
        return  # a person has retried it
    name, reason = facts["name"].removesuffix(LIMITED), facts["error"]
    message = _read(current, name, stored, facts["id"])
    with suppress(*messages.UNREADABLE):
        messages.open_body(message, messages.accepted(app))
    task = app.tasks.get(name) or app.Task()
    request = TaskRunner(app, task).request(current, message)
    context, expired = Context(request.request_dict), reason.startswith(EXPIRED)
    if expired or facts["state"] != "failed":
        terminated = facts["started"] and not expired
        words = "expired" if expired else "terminated" if terminated else "revoked"
        task.backend.mark_as_revoked(request.id, words, request=context, store_result=request.store_errors)
        signals.task_revoked.send(task, request=context, terminated=terminated, signum=None, expired=expired)
    elif reason.startswith(TIMED_OUT):
        request.on_timeout(False, request.time_limits[0] or task.time_limit)
    else:
        _report_loss(task, request, context, reason)
    current.writes.edit = None
    _end(current, app, "done", KEY + facts["id"])


def _report_loss(task: Any, request: Any, context: Any, reason: str) -> None:
    try:
        raise exceptions.WorkerLostError(reason)
    except exceptions.WorkerLostError as error:
        task.backend.mark_as_failure(request.id, error, request=context, store_result=request.store_errors)
        facts = {"args": request.args, "kwargs": request.kwargs, "traceback": error.__traceback__}
        signals.task_failure.send(task, task_id=request.id, exception=error, einfo=ExceptionInfo(), **facts)
