"""The blinker signals: public ones about jobs, and internal ones for commands and tests that follow a run."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import blinker

from pseudocron.log import Log
from pseudocron.site.registry import Origin, origins
from pseudocron.util.coroutines import call_to_end

Receiver = TypeVar("Receiver", bound=Callable[..., Any])


class _Connection(NamedTuple):
    receiver: Callable[..., Any]
    origin: Origin


class Signal(blinker.NamedSignal):
    """Keeps a function connected until it is disconnected, or until an app factory connects it again.

    blinker holds receivers weakly, so one that a factory defines would be gone when the factory returns.
    """

    def __init__(self, name: str, doc: str | None = None) -> None:
        super().__init__(name, doc)
        self._origins: WeakKeyDictionary[Callable[..., Any], Origin] = WeakKeyDictionary()
        _signals.add(self)

    def connect(self, receiver: Receiver, sender: Any = blinker.ANY, weak: bool | None = None) -> Receiver:
        if not inspect.isfunction(receiver):  # a method lasts as long as its object, as blinker has it
            return super().connect(receiver, sender, weak=weak is not False)
        origin = origins.of(receiver, id(sender))
        self._origins[receiver] = origin
        self._keep_only(lambda connections: origins.remaining(connections, origin))
        return super().connect(receiver, sender, weak=bool(weak))

    def _keep_only(self, choose: Callable[[list[_Connection]], list[_Connection]]) -> None:
        connections = [_Connection(*pair) for pair in self._origins.items()]
        kept = choose(connections)
        for one in connections:
            if one not in kept:
                del self._origins[one.receiver]
                self.disconnect(one.receiver)


_signals: WeakSet[Signal] = WeakSet()


def settle() -> None:
    """Disconnect the functions that a factory has connected again for the second app."""
    for signal in _signals:
        signal._keep_only(origins.settle)


# Public. The sender is the PseudoCron, `job` is a Job, and receivers run in an app context.
job_enqueued = Signal("job-enqueued", doc="An enqueue has stored a job. Sent in the caller's thread.")
job_cancelled = Signal("job-cancelled", doc="A job has become cancelled, for whatever reason.")
job_started = Signal("job-started", doc="An attempt is about to call its hook.")
job_finished = Signal("job-finished", doc="A job succeeded, and that is recorded.")
job_failed = Signal(
    "job-failed",
    doc="An attempt failed, with `error`. `job.state` is 'failed' if there will be no other attempt.",
)
job_needs_review = Signal("job-needs-review", doc="A job was parked for a person.")

# For commands and tests that follow a run. The sender is the Site.
attempts_recorded = blinker.NamedSignal("attempts-recorded", doc="`claims` have had their outcomes written.")
jobs_ended = blinker.NamedSignal(
    "jobs-ended", doc="`jobs` are Records that ended unclaimed, with this `outcome`."
)
process_ended = blinker.NamedSignal(
    "process-ended", doc="A job process has ended, with a Counter of `outcomes`."
)
cancel_requested = blinker.NamedSignal(
    "cancel-requested", doc="This process has cancelled the jobs with these `keys`."
)


def send(signal: blinker.NamedSignal, sender: object, log: Log, /, **facts: object) -> None:
    """Like `signal.send`, but a receiver that raises harms neither the runner nor other receivers."""
    for receiver in signal.receivers_for(sender):
        try:
            call_to_end(partial(receiver, sender, **facts))
        except (Exception, SystemExit) as error:
            log.seldom(signal.name, logging.ERROR, "A receiver of %s raised", signal.name, error=error)
