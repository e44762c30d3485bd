"""Jobs as an operator sees them: found by filter or by error."""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from pseudocron.admin import family
from pseudocron.jobs import actions, dependencies, indexes, search
from pseudocron.jobs.job import Attempt, Job, WaitingFor
from pseudocron.jobs.search import Page, count_jobs, get_job, get_jobs, history
from pseudocron.model import lanes
from pseudocron.model.errors import InvalidInput, JobNotFound
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.record import digest
from pseudocron.monitor.display import mask_text
from pseudocron.runtime import Runtime
from pseudocron.schedules.schedule import DECLARED, keys_for_task, name_for_task, read_schedule

__all__ = ["Attempt", "Job", "Page", "count_jobs", "get_job", "get_jobs", "history"]

EFFORT = 200  # records that a search reads between looks at the clock
_PAGE = 500  # jobs that `each_job` reads at a time
_LONGEST_LOOKUP = 400  # characters of a schedule's name
_ARGS_PER_READ = 50  # few, since args can be large
# To group errors, words with a digit or an @ are dropped, since they are ids. What tells causes apart is
# kept. "order 503" looks like "partner 503", and stays too, since a mixed group is unsafe to retry.
_VARYING = re.compile(
    r"""(?P<kept>
        ^[\w.]+:                                                # the exception's class
        | (?:HTTP|Error|Errno|status|code)[ ]\d{1,3}\b          # a number that is called a code
        | (?<![\w.+/\#-]) (?<!\d[,:])                           # a status of HTTP or SMTP, standing alone
          (?i: (?<!(?<![a-z])id[ =]) (?<!(?<![a-z])id:[ ]) (?<!(?<![a-z])id['\"]:[ ]) )
          [45]\d\d (?![\w@/] | ,\d | \.\w | -(?![45]\.))
    )
    | (?<![\w.+-]) [\w.+-]* [\d@] [\w.+@-]*""",
    re.VERBOSE,
)


class Filter(NamedTuple):
    states: tuple[str, ...] = tuple(lanes.STATES)
    name: str | None = None
    queue: str | None = None
    text: str | None = None
    error: str | None = None  # an `error_key`
    schedule: str | None = None  # its name, as `admin.schedules` lists it
    tag: str | None = None
    children_of: str | None = None  # a job's id, as is the next
    parents_of: str | None = None

    @property
    def is_group(self) -> bool:
        """Whether it names a set of jobs, which a search stays inside."""
        return bool(self.error or self.schedule or self.tag or self.children_of or self.parents_of)

    @property
    def reads_jobs(self) -> bool:
        """Whether the jobs that match can be counted only by reading them."""
        return bool(self.queue or self.text or self.is_group)


def version(job: Job) -> str:
    return actions.version_of(job.record, job.data)


def require_job(runtime: Runtime, job_id: str) -> Job:
    if (job := get_job(runtime, job_id)) is None:
        raise JobNotFound(f"There is no job {job_id}")
    return job


def finder(runtime: Runtime, where: Filter) -> Callable[..., Page]:
    """`search.find_jobs` with this filter, for a caller that gives it `limit`, `cursor` and `effort`."""
    relatives = _relatives(runtime, where)

    def matches(job: Job) -> bool:
        if relatives and not relatives.has(job):
            return False
        if where.schedule and schedule_of(job) != where.schedule:
            return False
        return not where.error or error_key(error_pattern(job)) == where.error

    return partial(
        search.find_jobs,
        runtime,
        states=where.states,
        name=where.name or (where.schedule and _hook_of(runtime, where.schedule)),
        queue=where.queue,
        tag=where.tag and indexes.check_tag(where.tag),
        among=relatives.keys if relatives else None,
        text=where.text or "",
        condition=matches,
    )


def _relatives(runtime: Runtime, where: Filter) -> family.Family | None:
    if where.children_of and where.parents_of:
        raise InvalidInput("Ask for the children of a job or for the parents of one, not for both")
    if where.children_of:
        return family.children_of(runtime, require_job(runtime, where.children_of))
    return family.parents_of(runtime, require_job(runtime, where.parents_of)) if where.parents_of else None


def schedule_of(job: Job) -> str:
    """The name of the schedule that it is a run of, if any. An event goes by its hook."""
    if job.data.schedule.startswith(f"{job.name}:") and not job.data.spread:  # its task may have been renamed
        return name_for_task(job.hook, job.data.schedule.removeprefix(f"{job.name}:"))
    return job.data.schedule or (job.hook if job.data.spread else "")


def _hook_of(runtime: Runtime, schedule: str) -> str | None:
    """The hook that a schedule fires, so that a search need read no other jobs. None if it is not known."""
    if not schedule.isprintable() or len(schedule) > _LONGEST_LOOKUP:
        return None
    # Both a task's name and a key may hold a colon.
    splits = [(schedule[:at], schedule[at + 1 :]) for at, char in enumerate(schedule) if char == ":"]
    keys = [
        DECLARED + schedule,
        *(one for task, key in splits for one in keys_for_task(TASK_PREFIX + task, key)),
    ]
    hooks = {read_schedule(record.body).hook for record in runtime.store.get(keys).values()}
    if runtime.store.count([lanes.name(lanes.EVENTS, schedule)], 1):
        hooks.add(schedule)
    return hooks.pop() if len(hooks) == 1 else None


def find_within(runtime: Runtime, where: Filter, limit: int, cursor: str | None, seconds: float) -> Page:
    """What a search finds in about this time. A short page with a cursor has not got to the end."""
    page, deadline = Page(), time.monotonic() + seconds
    page.cursor, find = cursor, finder(runtime, where)
    while True:
        more = find(limit=limit - len(page), cursor=page.cursor, effort=EFFORT)
        page.extend(more)
        page.cursor, page.searched = more.cursor, page.searched + more.searched
        if not page.cursor or len(page) == limit or time.monotonic() >= deadline:
            return page


def load_args(runtime: Runtime, jobs: list[Job]) -> list[Job]:
    """One read for the args of all, where `job.args` would make one each."""
    stored = runtime.store.get([job.record.key for job in jobs if not job.record.payload])
    for job in jobs:
        if record := stored.get(job.record.key):
            job.record.payload = record.payload
    return jobs


def each_job(runtime: Runtime, where: Filter, *, args: bool = False) -> Iterator[Job]:
    """Every job that matches, newest first, read a page at a time; with `args`, those too."""
    cursor, find = None, finder(runtime, where)
    while True:
        page = find(limit=_PAGE, cursor=cursor)
        while some := page[:_ARGS_PER_READ]:
            del page[:_ARGS_PER_READ]  # so that args do not pile up
            yield from load_args(runtime, some) if args else some
        if not (cursor := page.cursor):
            return


def count_matching(runtime: Runtime, where: Filter) -> int:
    if where.reads_jobs:
        return sum(1 for _ in each_job(runtime, where))
    return sum(count_jobs(runtime, state, name=where.name) for state in where.states)


def error_pattern(job: Job) -> str:
    """The first line of its error, less what differs between jobs that failed for one cause."""
    line = mask_text(job.data.error.partition("\n")[0][:1000])  # before `_VARYING` changes a secret's shape
    return re.sub("…(,…)+", "…", _VARYING.sub(lambda found: found["kept"] or "…", line))  # as in 1,500


def error_key(pattern: str) -> str:
    return digest(pattern)[:12]


def current_wait(job: Job, now: int) -> WaitingFor | None:
    """Its sleep or wait, unless that is over: `job.waiting_for` lasts until the job has run again."""
    wait = job.waiting_for
    return wait if job.record.lane.startswith(lanes.DELAYED) and job.record.at > now else None


def dependants(runtime: Runtime, job: Job, limit: int) -> list[Job]:
    """The jobs that were queued after it."""
    return [child for _, child in search.dependants(runtime, [job.id], dependencies.EDGE_LANES, limit)]
