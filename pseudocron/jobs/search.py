"""Finding and counting jobs and attempts, by state, name, queue, tag, unique key or text."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple, TypeAlias

import msgspec

from pseudocron.args.values import decode
from pseudocron.jobs import dependencies, indexes
from pseudocron.jobs.job import Attempt, Job
from pseudocron.model import lanes
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import KEY, TASK_PREFIX, read_attempt
from pseudocron.model.record import Record
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.stores.protocol import Position

_SHORTEST_ID_PART = 8  # ids start with a time, so a shorter text would match most of them
_TYPE_TAG = '{"$pseudocron":'

_ID = re.compile("[0-9a-f]{24}")
_CURSOR = re.compile(r"([0-9]{1,16})-([\w:]{1,80})", re.ASCII)
_LISTING_TRIES = 3  # how often a search starts again if jobs moved to new lanes meanwhile

# Reads up to this many jobs after a position, each with its own. None stands for one that has gone.
Source: TypeAlias = Callable[[int, Position | None], list[tuple[Position, Record | None]]]


class Page(list[Job]):
    """A list of jobs, newest first, with the `cursor` that leads to the next page."""

    cursor: str | None = None
    """Pass this to the same search for the next page. None after the last."""
    searched = 0
    """How many jobs were looked at to fill this page."""


class Keys(NamedTuple):
    """The keys of some jobs, oldest first. There may be too many to list them all for one page."""

    total: int
    between: Callable[[int, int], list[str]]  # from one place up to another


def get_job(site: Site, job_id: str) -> Job | None:
    record = site.store.get([KEY + job_id]).get(KEY + job_id) if _ID.fullmatch(job_id) else None
    return Job(site, record) if record else None


def get_jobs(site: Site, ids: Sequence[str]) -> dict[str, Job]:
    """The jobs that exist, by id. Their args are read only if asked for."""
    records = site.store.get([KEY + one for one in ids if _ID.fullmatch(one)], payloads=False)
    return {key.removeprefix(KEY): Job(site, record) for key, record in records.items()}


def _hooks(name: str) -> set[str]:
    """The name is a hook's or a task's. A task may have jobs under its aliases too."""
    return {*registry.hooks_of(name), *registry.hooks_of(TASK_PREFIX + name)}


def _lanes(site: Site, prefixes: Sequence[str], name: str | None, queue: str | None = None) -> list[str]:
    found, hooks = list[str](), _hooks(name or "")
    for prefix in prefixes:
        if not name and not queue:
            found += site.store.lanes(prefix)
            continue
        # Other tasks may have a lane for each of many keys. A store may refuse a name that no task can have.
        is_narrowed = prefix == lanes.BLOCKED and name and name.isprintable()
        starts = [lanes.name(prefix, one, "") for one in hooks] if is_narrowed else [prefix]
        for lane in chain.from_iterable(map(site.store.lanes, starts)):
            hook, *rest = lanes.parts(prefix, lane)
            named = not name or prefix in lanes.STATES["running"] or hook in hooks
            if named and not (queue and rest and rest[0] != queue):
                found.append(lane)
    return found


def count_jobs(site: Site, state: str, *, name: str | None = None, limit: int = 2**31) -> int:
    """How many jobs are in a state, counting no further than `limit`."""
    if name and state == "running":
        return len(find_jobs(site, states=[state], name=name, limit=limit))
    count = 0
    for prefix in lanes.STATES[state]:  # one at a time, since listing the lanes of many keys is slow
        if (left := limit - count) > 0:
            names = _lanes(site, [prefix], name)
            count += left if len(names) >= left else site.store.count(names, left)  # no lane is empty
    return count


def find_jobs(
    site: Site,
    *,
    states: Collection[str] = tuple(lanes.STATES),
    name: str | None = None,
    queue: str | None = None,
    unique: str | None = None,
    tag: str | None = None,
    among: Keys | None = None,
    text: str = "",
    condition: Callable[[Job], bool] | None = None,
    limit: int = 100,
    cursor: str | None = None,
    effort: int | None = None,
) -> Page:
    """Jobs by when they are due or, once ended, when they ended. With `unique` or `tag`, by their creation.

    `text` is looked for in the id, name, unique key, args and error. With `among`, only those jobs are read,
    the last one first. With `effort`, the search stops after reading about that many records, so a page can
    be short and still have a cursor.
    """
    has_text, hooks = _text_matcher(text) if text else None, _hooks(name or "")

    def matches(job: Job) -> bool:
        return (
            job.state in states
            and (not name or job.hook in hooks)
            and (not queue or job.queue == queue)
            and unique in (None, job.unique)
            and (not tag or tag in job.data.tags)
            and (not has_text or has_text(job))
            and (not condition or condition(job))
        )

    def read(source: Source) -> Page:
        return _page(site, source, matches, limit, after, effort, payloads=bool(text))

    after = position(cursor)
    if by_id := not cursor and get_job(site, text):
        return Page([by_id] if matches(by_id) else [])
    if among is not None:
        return read(partial(_from_keys, site, among, bool(text)))
    if unique is not None:
        return read(partial(_from_index, site, [indexes.unique_lane(unique)], True))
    if tag:
        return read(partial(_from_index, site, _lanes(site, [indexes.tag_prefix(tag)], name), bool(text)))
    prefixes = [prefix for state in states for prefix in lanes.STATES[state]]
    names = set(_lanes(site, prefixes, name, queue))
    for _ in range(_LISTING_TRIES):
        page = read(partial(_from_lanes, site, list(names), bool(text)))
        # A job that moved to a new lane between the listing and the read would seem not to exist.
        if page.cursor or text or (listed := set(_lanes(site, prefixes, name, queue))) == names:
            break
        names = listed
    return page


def oldest_failures(site: Site, name: str | None, limit: int) -> list[Job]:
    """Up to `limit` failed jobs, shared evenly between the hooks that have any."""
    names = _lanes(site, [lanes.FAILED], name)[:limit]
    return [Job(site, record) for record in site.store.heads(names, limit // len(names))] if names else []


def cursor_after(job: Job) -> str:
    """Leads to the jobs that follow this one in a search that has no `unique`, `tag` or `among`."""
    return f"{job.record.at}-{job.record.key}"


def position(cursor: str | None) -> Position | None:
    if cursor is None:
        return None
    if not (match := isinstance(cursor, str) and _CURSOR.fullmatch(cursor)):
        raise InvalidInput("cursor must be the `cursor` of an earlier page")
    return int(match[1]), match[2]


def _from_lanes(
    site: Site, names: list[str], payloads: bool, size: int, after: Position | None
) -> list[tuple[Position, Record | None]]:
    records = site.store.scan(names, size, after=after, newest=True, payloads=payloads)
    return [((record.at, record.key), record) for record in records]


def _from_index(
    site: Site, names: list[str], payloads: bool, size: int, after: Position | None
) -> list[tuple[Position, Record | None]]:
    entries = site.store.scan(names, size, after=after, newest=True, payloads=False)
    keys = [msgspec.json.decode(entry.body, type=str) for entry in entries]
    found = site.store.get(keys, payloads=payloads)
    return [((entry.at, entry.key), found.get(key)) for entry, key in zip(entries, keys, strict=True)]


def _from_keys(
    site: Site, among: Keys, payloads: bool, size: int, after: Position | None
) -> list[tuple[Position, Record | None]]:
    stop = min(after[0], among.total) if after else among.total
    keys = among.between(start := max(stop - size, 0), stop)
    found = site.store.get(keys, payloads=payloads)
    return [((place, key), found.get(key)) for place, key in enumerate(keys, start)][::-1]


def _page(
    site: Site,
    source: Source,
    matches: Callable[[Job], bool],
    limit: int,
    after: Position | None,
    effort: int | None,
    *,
    payloads: bool,
) -> Page:
    page, read, size = Page(), 0, min(limit + 1, 1000)
    while True:
        records = source(size, after)
        for place, stored in records:
            if stored and matches(job := Job(site, stored)):
                if len(page) == limit:
                    break
                page.append(job)
            after = place
            page.searched += 1
            read += 1 + (len(stored.payload) // 2000 if stored else 0)
        else:
            if len(records) < size:
                return page
            if effort is None or read < effort:
                size = 200 if payloads else 1000
                continue
        page.cursor = f"{after[0]}-{after[1]}" if after else None
        return page


def dependants(
    site: Site, parent_ids: Collection[str], kinds: Sequence[str], limit: int
) -> list[tuple[str, Job]]:
    """Pairs of a parent's id and a job that was queued after it. `kinds` are the prefixes of edges' lanes."""
    pairs = []
    names = [kind + KEY + one for one in parent_ids for kind in kinds]
    for edge in site.store.scan(names, limit, payloads=False):
        parent = edge.lane.partition("|")[2]
        child = edge.key.removeprefix(dependencies.edge_key(parent, KEY))
        pairs.append((parent.removeprefix(KEY), child))
    children = get_jobs(site, list({child for _, child in pairs}))
    return [(parent, children[child]) for parent, child in pairs if child in children]


def history(
    site: Site, *, name: str | None = None, limit: int = 100, failures: bool = False
) -> list[Attempt]:
    """The latest attempts of all jobs, newest first. With `failures`, only those that did not succeed."""
    names = _lanes(site, [lanes.ATTEMPTS] if failures else [lanes.ATTEMPTS, lanes.DONE], name)
    records = site.store.scan(names, limit, newest=True, payloads=False)
    ids = [
        one.key.removeprefix(KEY) if one.key.startswith(KEY) else read_attempt(one.body).job
        for one in records
    ]
    jobs = get_jobs(site, list(set(ids)))
    return [
        jobs[job_id].as_attempt(record) for job_id, record in zip(ids, records, strict=True) if job_id in jobs
    ]


def _text_matcher(text: str) -> Callable[[Job], bool]:
    """Looks in the id, name, unique key, error and args as they are shown, whatever the case.

    In the meta it finds only a whole value, such as a request's id or a Celery task's.
    """
    needle = text.lower()
    # Args are stored as JSON with no spaces. The text may come from a value, or from JSON as it is shown.
    escaped = json.dumps(needle, ensure_ascii=False)[1:-1]
    in_args = [_loosely(form) for form in dict.fromkeys([needle, escaped])]
    in_error, whole_value = in_args[0], f':"{escaped}"'

    def matches(job: Job) -> bool:
        data = job.data
        args = _shown_args(job.encoded_args if data.args or data.args_key else job.record.payload).lower()
        for search in in_args:
            if search(args):
                return True
        name = data.hook if needle.startswith(TASK_PREFIX) else data.name
        return bool(
            needle in name.lower()
            or (data.error and in_error(data.error.lower()))
            or needle in data.unique.lower()
            or (data.meta and whole_value in data.meta.lower())
            or (len(needle) >= _SHORTEST_ID_PART and needle in job.id)
        )

    return matches


def _loosely(needle: str) -> Callable[[str], object]:
    """A search in which a space matches any white space or, next to JSON's punctuation, none."""
    words = needle.split()
    if len(words) < 2:
        return re.compile(re.escape(needle)).search
    pattern = re.escape(words[0])
    for before, word in pairwise(words):
        optional = before[-1] in ":,[{" or word[0] in "]}"
        pattern += (r"\s*" if optional else r"\s+") + re.escape(word)
    return re.compile(pattern).search


def _shown_args(payload: str) -> str:
    if _TYPE_TAG not in payload:
        return payload
    return json.dumps(decode(payload), ensure_ascii=False, separators=(",", ":"), default=as_text)


def as_text(value: object) -> str:
    """A value of a type that JSON lacks, as it is shown."""
    return value.isoformat() if isinstance(value, datetime) else str(value)
