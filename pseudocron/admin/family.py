"""A job's children, or the parents that it was queued after: which jobs they are, and how they stand."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from pseudocron.jobs import children, dependencies, search, steps
from pseudocron.jobs.job import Job
from pseudocron.model.job import Batch
from pseudocron.runtime import Runtime
from pseudocron.stores.transaction import Transaction

READ_WHOLE = 2000  # jobs; a page counts a larger family without reading it all
SEARCHED = 1000  # for such a count, the latest jobs that are read in each state
LISTED = 10

_SEARCHED_STATES = ("failed", "cancelled", "review", "running")
_ORDER = (*_SEARCHED_STATES, "waiting", "done")  # those that need a person come first


class Family(NamedTuple):
    keys: search.Keys
    has: Callable[[Job], bool]
    unended: int  # as the job itself counts them
    unended_states: tuple[str, ...] = ("waiting", "running", "review")
    hook: str | None = None  # if they are known to share one
    since: int = 0  # none of them is older


def children_of(runtime: Runtime, job: Job) -> Family:
    """Of all its maps."""
    key, known = job.record.key, job.data.children
    batches = steps.batches(runtime.store, key) if known else []
    hooks = {batch.hook for batch in batches}
    return Family(
        search.Keys(
            sum(batch.count for batch in batches), lambda start, stop: _between(batches, start, stop)
        ),
        lambda other: other.data.parent == key,
        known.unended if known else 0,
        hook=hooks.pop() if len(hooks) == 1 else None,
        since=job.data.created,
    )


def _between(batches: list[Batch], start: int, stop: int) -> list[str]:
    keys = []
    for batch in batches:
        keys += batch.job_keys(max(start, 0), max(stop, 0))
        start, stop = start - batch.count, stop - batch.count
    return keys


def parents_of(runtime: Runtime, job: Job) -> Family:
    keys = dependencies.parents_of(Transaction(runtime.store), job.record.key) if job.data.parents else []
    members = set(keys)
    family = Family(
        search.Keys(len(keys), lambda start, stop: keys[start:stop]),
        lambda other: other.record.key in members,
        job.data.blockers,
    )
    return family._replace(unended_states=_ORDER[:-1]) if job.data.run_if == "done" else family


class Count(NamedTuple):
    """How many of a family are in one state."""

    state: str
    number: int
    exact: bool = True  # or else there are at least that many


class Tally(NamedTuple):
    total: int
    counts: list[Count]  # without the states that are known to have none
    listed: list[Job]  # a few, those that need a person first
    gone: int = 0  # deleted or pruned


def tally(runtime: Runtime, family: Family, *, quick: bool = True) -> Tally:
    total = family.keys.total
    if quick and total > READ_WHOLE:
        return _tally_by_search(runtime, family)
    found = [Job(runtime, one) for one in children.read(runtime.store, family.keys.between(0, total)) if one]
    found.sort(key=lambda job: _ORDER.index(job.state))
    counts = [Count(*one) for one in Counter(job.state for job in found).items()]
    return Tally(total, counts, found[:LISTED], total - len(found))


def _tally_by_search(runtime: Runtime, family: Family) -> Tally:
    """Few jobs are in any state but waiting and done. Those two follow from the job's own count."""
    counts, listed = {}, list[Job]()
    for state in _SEARCHED_STATES:
        page = search.find_jobs(
            runtime, states=[state], name=family.hook, condition=family.has, limit=SEARCHED, effort=SEARCHED
        )
        end = search.position(page.cursor)
        counts[state] = Count(state, len(page), end is None or end[0] < family.since)
        listed += page[: LISTED - len(listed)]
    for state, whole in ("waiting", family.unended), ("done", family.keys.total - family.unended):
        is_unended = state in family.unended_states
        others = [counts[one] for one in _SEARCHED_STATES if (one in family.unended_states) == is_unended]
        number = max(whole - sum(one.number for one in others), 0)
        exact = not number or all(one.exact for one in others)
        counts[state] = Count(state, number if exact else 0, exact)
    return Tally(family.keys.total, [one for one in counts.values() if one.number or not one.exact], listed)
