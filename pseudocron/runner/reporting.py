"""Telling the rest of the process about outcomes that have been written: statistics, pruning and signals."""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import Context, ContextVar

from blinker import NamedSignal

from pseudocron.attempt.claim import Claim
from pseudocron.context import chosen, running, runtime_in_use
from pseudocron.jobs import status
from pseudocron.jobs.job import Job
from pseudocron.jobs.pruning import Pruner
from pseudocron.model import lanes
from pseudocron.model.job import read_job
from pseudocron.model.record import Record
from pseudocron.runner.stats import Tally
from pseudocron.site import hosts, signals
from pseudocron.site.site import Site

_BACKLOG = 20_000  # signals; beyond this, runners claim no more until receivers catch up
_CLOSING = 2.0  # seconds
_in_dispatcher = ContextVar("pseudocron.dispatching", default=False)


class Reporter:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.signals = SignalSender(site)
        self.stats = Tally(site)
        self.pruner = Pruner(site)

    def recorded(self, claims: list[Claim], *, inline: bool) -> int:
        """For claims whose write is done. Returns how many attempts ran. With `inline`, receivers run now."""
        site, recorded, attempts, made_work = self._site, [], 0, False
        for claim in claims:
            stored, data, outcome = claim.stored, claim.data, claim.outcome
            if outcome and outcome.started:
                attempts += 1
            if stored:
                recorded.append(claim)
            elif outcome:
                message = "Job %s (%s) ended after another runner took it over, so this outcome is dropped"
                site.log(logging.WARNING, message, claim.id, data.name, job=claim.log_fields)
            made_work = made_work or bool(outcome and outcome.extra and outcome.extra.adds_jobs)
            is_awaited = data.holds or data.dependants or data.parent
            if not stored or is_awaited or not stored.lane.startswith(lanes.DONE):
                made_work = True  # a job went back, a limit has room again, or another job or a retry waits
                if stored and outcome and outcome.new_children and signals.job_enqueued.receivers:
                    for child in outcome.new_children:
                        self.signals.send(signals.job_enqueued, inline, job=Job(site, child))
                if stored and outcome and outcome.cut_off:
                    status.note_cut_off(site, claim.id, data.hook, data.cut_offs + 1)
        self.pruner.history_grew(len(recorded))
        if made_work:
            site.notifier.notify()
        self.stats.note(recorded)
        signals.send(signals.attempts_recorded, site, site.log, claims=recorded)
        if (
            signals.job_finished.receivers
            or signals.job_failed.receivers
            or signals.job_needs_review.receivers
        ):
            for claim in recorded:
                assert claim.stored and claim.outcome
                if signals.job_finished.receivers or claim.outcome.kind != "done":
                    error = claim.outcome.raised if claim.outcome.kind == "error" else None
                    self.signals.announce(claim.stored, error, inline=inline)
        return attempts

    def ended(self, jobs: list[Record], outcome: str) -> None:
        """For jobs that expired, or were taken back from a dead runner."""
        site, now = self._site, self._site.now()
        for job in jobs:
            self.stats.note_ended(read_job(job.body).hook, outcome, now)
        if outcome == "lost":
            self.stats.flush()  # now, since one of these jobs may be about to kill this process too
        signals.send(signals.jobs_ended, site, site.log, jobs=jobs, outcome=outcome)


@contextmanager
def dispatching(has_threads: bool) -> Iterator[None]:
    """Marks a dispatcher's thread, which must not wait for receivers."""
    token = _in_dispatcher.set(has_threads)
    try:
        yield
    finally:
        _in_dispatcher.reset(token)


class SignalSender:
    """Sends the public signals on a thread, so that a slow receiver delays no job.

    The thread lives only while there are signals to send.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._queue: deque[tuple[NamedSignal, dict[str, object]]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def behind(self) -> bool:
        return len(self._queue) > _BACKLOG

    def announce(self, record: Record, error: BaseException | None, *, inline: bool = False) -> None:
        """Tell receivers of an outcome that has been written. `error` is set if the attempt raised."""
        facts: dict[str, object] = {"job": Job(self._site, record)}
        if record.lane.startswith(lanes.DONE):
            signal = signals.job_finished
        elif record.lane.startswith(lanes.REVIEW):
            signal = signals.job_needs_review
        elif error or record.lane.startswith(lanes.FAILED):
            signal, facts["error"] = signals.job_failed, error
        else:
            return
        if signal.receivers and (inline or not self._queue_for_thread(signal, facts)):
            Context().run(self._send, signal, facts)

    def announce_cancelled(self, jobs: list[Record]) -> None:
        """Whoever cancels a job waits for the receivers, unless that is a runner or a job."""
        inline = not _in_dispatcher.get() and running.get() is None
        for record in jobs if signals.job_cancelled.receivers else ():
            self.send(signals.job_cancelled, inline, job=Job(self._site, record))

    def send(self, signal: NamedSignal, inline: bool, **facts: object) -> None:
        """With `inline`, receivers run now, in the caller's app context if it has one."""
        if inline or not self._queue_for_thread(signal, facts):
            self._send(signal, facts)

    def _queue_for_thread(self, signal: NamedSignal, facts: dict[str, object]) -> bool:
        with self._lock:
            if self._thread is None:
                if self._site.settings.trigger == "inline" or hosts.threads_freeze({}):
                    return False
                thread = threading.Thread(target=self._work, name="pseudocron-signals", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # since Python 3.12, no thread can start during exit
                    return False
                self._thread = thread
            self._queue.append((signal, facts))
        return True

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread = None
                    return
                signal, facts = self._queue.popleft()
            self._send(signal, facts)

    def _send(self, signal: NamedSignal, facts: dict[str, object]) -> None:
        site = self._site
        # A second context would run the app's teardown hooks in the middle of the caller's request.
        in_context, token = runtime_in_use() is site, chosen.set(site)
        try:
            with nullcontext() if in_context else site.job_context():
                signals.send(signal, site.owner, site.log, **facts)
        except Exception as error:
            site.log.seldom("context", logging.ERROR, "The app context of a signal failed", error=error)
        finally:
            chosen.reset(token)

    def wait(self, timeout: float | None = None) -> None:
        """Until the receivers have caught up."""
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join(timeout)

    def close(self) -> None:
        self.wait(_CLOSING)
