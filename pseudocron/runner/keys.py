"""Reading keys and costs from the args of jobs, which may call the app's code."""

import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from contextvars import Context
from typing import TypeVar

import msgspec

from pseudocron.jobs import attachments, turns
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.outcomes import read_or_fail
from pseudocron.jobs.transitions import Change, blocked_lane
from pseudocron.model import lanes
from pseudocron.model.errors import Fail
from pseudocron.model.job import TASK_PREFIX, read_job
from pseudocron.model.limit import FromArgs
from pseudocron.model.record import Record
from pseudocron.site.registry import registry
from pseudocron.site.site import Site

Result = TypeVar("Result")


def in_app_context(site: Site, sources: Iterable[FromArgs | None], read: Callable[[], Result]) -> Result:
    """Call `read` in the app's context, if one of the `sources` that it uses is a function."""

    def call() -> Result:
        with site.job_context() if any(map(callable, sources)) else nullcontext():
            return read()

    return Context().run(call)


def sort_arrivals(site: Site, lane: str) -> None:
    """Move a chunk of a lane's jobs to the lines of their fair keys."""
    hook = lanes.waiting(lane).hook
    policy, damaged = registry.policy(hook), list[Record]()
    first, last = turns.arrivals(site.store, lane, site.now())

    def warn(error: Fail) -> None:
        message = "A job of %s takes turns with all others that have no key. %s"
        site.log.seldom(f"fair {hook}", logging.WARNING, message, hook.removeprefix(TASK_PREFIX), error)

    def find_lines() -> dict[str, str]:
        found = {}
        for record in first + last:
            try:
                data = read_job(record.body)
            except msgspec.DecodeError:
                damaged.append(record)
                continue
            args = attachments.read_args(site.store, record, data)
            found[record.key] = blocked_lane(data, turns.slot_of(policy, args, data.spread, warn))
        return found

    def work(change: Change) -> None:
        for record in filter(None, (change.get(one.key) for one in damaged)):
            read_or_fail(change, record)
        turns.sort(change, first, last, lines)

    lines = in_app_context(site, [policy.fair_key], find_lines)
    change_jobs(site, work, first + last)
