"""Raising `SoftTimeLimitExceeded` in a task. The hard limit is the job's own `timeout`."""

import logging
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from pseudocron.celery.delivery import Delivery

_AGAIN = 0.05  # seconds between signals, until one finds the task in its own code
_TRACER = "celery.app.trace"
_UNLIMITED = nullcontext()


def soft_limit(current: Delivery, request: Any, seconds: float | None) -> AbstractContextManager[None]:
    if not seconds:
        return _UNLIMITED
    attempt = current.attempt
    may_signal = attempt.holder.is_job_process or attempt.site.testing
    if may_signal and threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGUSR2"):
        return _signalled(current, request, seconds)
    words = "%s runs outside a job process, where its time limits cannot stop it"
    attempt.site.log.seldom(f"soft limit {request.type}", logging.WARNING, words, request.type)
    return _UNLIMITED


@contextmanager
def _signalled(current: Delivery, request: Any, seconds: float) -> Iterator[None]:
    over, thread = threading.Event(), threading.get_ident()

    def send() -> None:
        wait = seconds
        while not over.wait(wait):
            signal.pthread_kill(thread, signal.SIGUSR2)  # not SIGALRM, which the task may use
            wait = _AGAIN

    def interrupt(_number: int, frame: FrameType | None) -> None:
        if not over.is_set() and not current.finishing and _is_in_task(frame):
            over.set()
            request.on_timeout(True, seconds)
            raise SoftTimeLimitExceeded()

    before = signal.signal(signal.SIGUSR2, interrupt)
    sender = threading.Thread(target=send, name="pseudocron-soft-limit", daemon=True)
    sender.start()
    try:
        yield
    finally:
        over.set()
        sender.join()
        signal.signal(signal.SIGUSR2, before)


def _is_in_task(frame: FrameType | None) -> bool:
    """Whether the tracer is in a call, and that is not in the store's code, which could leave a lock held."""
    modules = [one.f_globals.get("__name__", "") for one, _ in traceback.walk_stack(frame)] if frame else []
    inner = modules[: modules.index(_TRACER)] if _TRACER in modules else []
    return bool(inner) and not any(
        name.startswith(("pseudocron.stores", "pseudocron.runner")) for name in inner
    )
