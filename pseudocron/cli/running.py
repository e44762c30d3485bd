"""The commands `run` and `worker`, and the logging and signal handling of any command that runs jobs."""

import logging
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import click
from flask.logging import default_handler

from pseudocron.attempt.claim import Claim
from pseudocron.cli.output import FAILED, note, say
from pseudocron.cli.target import with_runtime
from pseudocron.cli.values import names_in, span
from pseudocron.log import logger
from pseudocron.model.policy import check_queue
from pseudocron.monitor.display import for_terminal, plural, span_words
from pseudocron.monitor.reading import Reading, listing
from pseudocron.runner.options import NEVER
from pseudocron.runner.runner import Runner, Worker, one_off
from pseudocron.runtime import Runtime
from pseudocron.site import signals
from pseudocron.site.registry import registry
from pseudocron.util.coroutines import in_loop

GRACE = 8  # seconds; Docker kills a process ten seconds after its SIGTERM


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(super().format(record), lines=True)


@contextmanager
def logs_on_stderr(runtime: Runtime, verbose: bool) -> Iterator[None]:
    """An app that has set up logging keeps its handlers and format."""
    with ExitStack() as stack:
        if not logger.level:
            logger.setLevel(logging.INFO)
            stack.callback(logger.setLevel, logging.NOTSET)
        if not logger.hasHandlers():
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
            if runtime.app and default_handler in runtime.app.logger.handlers:
                # It writes to stderr too. Sharing one handler gives each line once.
                runtime.app.logger.removeHandler(default_handler)
                runtime.app.logger.addHandler(handler)
                stack.callback(runtime.app.logger.addHandler, default_handler)
                stack.callback(runtime.app.logger.removeHandler, handler)
        if verbose:
            stack.enter_context(signals.attempts_recorded.connected_to(_log_runs, runtime))
        yield


def _log_runs(runtime: Runtime, claims: list[Claim]) -> None:
    for one in claims:
        if one.outcome:
            words = one.id, one.data.name, one.outcome.kind, span_words(one.outcome.duration)
            runtime.log(logging.INFO, "Job %s (%s): %s after %s", *words, job=one.log_fields)


def _queues(_ctx: object, _option: object, values: tuple[str, ...]) -> list[str] | None:
    return [check_queue(name) for name in names_in(values)] or None


def _runner_options(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--verbose", "-v", is_flag=True, help="Log every attempt."),
        click.option(
            "--grace",
            type=span,
            metavar="SPAN",
            default=f"{GRACE}s",
            show_default=True,
            help="How long running jobs may go on after SIGTERM or SIGINT.",
        ),
        click.option("--threads", type=click.IntRange(1, 1000), metavar="N", help="Jobs at once."),
        click.option("--queues", "-q", multiple=True, metavar="A,B", callback=_queues, help="Only these."),
    ):
        function = option(function)
    return function


@contextmanager
def supervised(
    runtime: Runtime, runner: Runner, grace: float = GRACE, verbose: bool = False
) -> Iterator[None]:
    """The first signal stops the runner gracefully, and the second hands its jobs back at once."""
    numbers = signal.SIGTERM, signal.SIGINT
    heard: list[int] = []
    role = runtime.process.launcher.role
    role.grace, role.verbose, role.logs_on_stderr = grace, verbose, True
    if not in_loop():  # else the command blocks the app's loop
        runner.options.shares_loop, runner.options.loop = True, runtime.loop

    def stop(number: int, _frame: object) -> None:
        heard.append(number)
        if len(heard) > 1:
            runner.stop(0)
            for one in numbers:
                signal.signal(one, signal.SIG_DFL)  # so a third signal kills us if the store hangs
            return
        runner.stop(grace)
        # Not logged, since the code that this interrupts may be in the middle of a line.
        with suppress(OSError):
            os.write(2, f"Stopping. Running jobs have {grace:g} s; signal again to stop now.\n".encode())

    with ExitStack() as stack:
        stack.enter_context(logs_on_stderr(runtime, verbose))
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


@click.command()
@_runner_options
@click.option("--max-time", type=span, metavar="SPAN", help="Start no job after this long.")
@click.option("--strict", is_flag=True, help="Exit with 1 if an attempt fails.")
@click.option("--quiet", is_flag=True, help="Print nothing but trouble, as a crontab line should.")
@with_runtime(creates=True, code=True)
def run(
    runtime: Runtime,
    queues: list[str] | None,
    threads: int | None,
    grace: float,
    verbose: bool,
    max_time: float | None,
    strict: bool,
    quiet: bool,
) -> None:
    """Run everything that is due, then exit."""
    outcomes: Counter[str] = Counter()
    locks: list[bool] = []

    def tally(_runtime: Runtime, claims: list[Claim]) -> None:
        outcomes.update(one.outcome.kind for one in claims if one.outcome)

    def tally_ended(_runtime: Runtime, jobs: list[object], outcome: str) -> None:
        if outcome != "lost":
            outcomes[outcome] += len(jobs)

    def tally_process(_runtime: Runtime, **facts: Counter[str]) -> None:
        outcomes.update(facts["outcomes"])

    runner = one_off(
        runtime.services, threads=threads, queues=queues, budget=NEVER if max_time is None else max_time
    )
    with (
        supervised(runtime, runner, grace, verbose),
        signals.attempts_recorded.connected_to(tally, runtime),
        signals.jobs_ended.connected_to(tally_ended, runtime),
        signals.process_ended.connected_to(tally_process, runtime),
    ):
        runner.drain(lambda: locks.append(True))
    if not quiet:
        say(_summary(outcomes, bool(locks), runner.stopping))
        lines = [
            one
            for one in Reading(runtime).waiting_lanes
            if one.waited >= 0 and (not queues or one.queue in queues)
        ]
        if unhandled := listing(one.name for one in lines if one.hook not in registry.handlers):
            note(f"Left waiting, since this app has no handler: {unhandled}.")
    if strict and outcomes["error"] + outcomes["expired"]:
        raise SystemExit(FAILED)


def _summary(outcomes: Counter[str], locked: bool, stopped: bool) -> str:
    early = " Stopped early; the rest waits for the next run." if stopped else ""
    if outcomes:
        parts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
        return f"Ran {plural(outcomes.total(), 'attempt')}: {parts}.{early}"
    return early.strip() or (
        "Nothing is due." if locked else "Another runner has the lock, and does the work."
    )


@click.command()
@_runner_options
@click.option("--processes", type=click.IntRange(1, 1000), metavar="N", help="Run every job in N processes.")
@click.option("--max-jobs", type=click.IntRange(1), metavar="N", help="Renew a process after N jobs.")
@with_runtime(creates=True, code=True)
def worker(
    runtime: Runtime,
    queues: list[str] | None,
    threads: int | None,
    grace: float,
    verbose: bool,
    processes: int | None,
    max_jobs: int | None,
) -> None:
    """Run jobs and schedules until stopped."""
    runner, launcher = Worker(runtime.services, threads=threads, queues=queues), runtime.process.launcher
    launcher.role.max_jobs = max_jobs or 0
    if processes:
        launcher.role.processes, launcher.role.everything = processes, True
        if obstacle := launcher.obstacle():
            raise click.UsageError(f"--processes cannot start a process. {obstacle}.")
    with supervised(runtime, runner, grace, verbose):
        which = ", ".join(runner.options.queues or ()) or "all"
        size = f"{processes} process(es)" if processes else f"{runner.options.threads} thread(s)"
        words = os.getpid(), runtime.store.location, size, which
        runtime.log(logging.INFO, "Worker %d started on %s, with %s. Queues: %s", *words)
        while not (runtime.trigger.fire_wp_once() or runner.stopping):
            runner.options.waker.sleep(1)
        runtime.process.start_consumer(queues)
        runner.serve()
        runtime.log(logging.INFO, "Worker %d stopped", os.getpid())
