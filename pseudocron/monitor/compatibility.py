"""Whether the code that is loaded can run all that is stored. It reads every unfinished job, for `doctor`."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

import msgspec

from pseudocron.args.values import decode
from pseudocron.jobs import attachments
from pseudocron.jobs.usage import needs_of
from pseudocron.model import lanes
from pseudocron.model.checks import nearest
from pseudocron.model.errors import Fail
from pseudocron.model.job import TASK_PREFIX, JobData, job_id, read_job
from pseudocron.model.record import Record
from pseudocron.monitor import health
from pseudocron.monitor.display import link, mask_text, plural, shorten
from pseudocron.monitor.reading import Finding, Reading, listing, name_of
from pseudocron.runtime import Runtime
from pseudocron.schedules.schedule import name_for_task, read_schedule
from pseudocron.site.registry import registry
from pseudocron.stores.protocol import Store

# In the order in which jobs move, so that one that moves on during the reading is seldom missed.
_UNFINISHED = lanes.HELD, lanes.BLOCKED, lanes.READY, lanes.RUNNING, lanes.DELAYED, lanes.REVIEW
_LANES_PER_READ = 50  # a read costs something for each lane, and there may be one for each key
_SMALL_PAGE, _LARGE_PAGE = 20, 200  # records; their args may be a megabyte each
_LARGE_ARGS = 20_000  # characters
_MOST_NAMED = 20  # tasks with a finding of their own
_DICT_KEY = re.compile(r'\["(?:[^"\\]|\\.)*"\]')  # in the path to a value; it is data, and may be a secret


class _Stored(NamedTuple):
    noun: str  # "job", "event" or "schedule"
    ref: str  # a job's id, or else a name
    data: JobData
    args: str


@dataclass
class _Fault:
    """Of one task or hook."""

    example: _Stored
    cause: str  # why the example's args do not fit; empty if there is no handler
    counts: Counter[str] = field(default_factory=Counter)  # by noun
    served: bool = False  # some are in a queue that this app runs

    @property
    def words(self) -> str:
        counts = ", ".join(plural(count, noun) for noun, count in self.counts.items())
        return f"{name_of(self.example.data.hook)} ({counts}, such as {self.example.ref})"

    @property
    def page(self) -> str:
        example = self.example
        return link("job", id=example.ref) if example.noun == "job" else link("schedules", q=example.ref)


def check(runtime: Runtime, ignored: Collection[str] = ()) -> health.Health:
    """The health checks, and this one. `ignored` has names, or patterns such as "billing.*"."""
    found: list[Finding] = []

    def compare(reading: Reading) -> Iterator[Finding]:
        found.extend(_findings(reading, ignored))
        yield from found

    every = health.check(runtime, compare).findings
    ours = {one.level for one in found if one.check == "unhandled"}

    def adds_something(one: Finding) -> bool:
        """For health's own finding about handlers, which knows less. Only it tells of a stall."""
        if one.level == "warning":
            return runtime.settings.produce_only
        return "error" not in ours if one.level == "error" else not ours

    return health.Health(
        [one for one in every if one.check != "unhandled" or one in found or adds_something(one)]
    )


def _findings(reading: Reading, ignored: Collection[str]) -> Iterator[Finding]:
    runtime = reading.runtime
    with runtime.job_context():  # an arg's class may need the app to be built
        faults, fitting = _compare(runtime, ignored)
    misfits = [one for one in faults if one.cause]
    missing = [one for one in faults if not one.cause]
    if missing and runtime.settings.produce_only:
        names = listing(name_of(one.example.data.hook) for one in missing)
        yield Finding("unhandled", "ok", f"Not checked, since this app has `produce_only`: {names}.")
        missing = []
    named = [*misfits, *sorted(missing, key=lambda one: not one.served)]
    for fault in named[:_MOST_NAMED]:
        yield _misfit(fault) if fault.cause else _missing(reading, fault)
    if rest := named[_MOST_NAMED:]:
        names = listing(name_of(one.example.data.hook) for one in rest)
        yield Finding(
            "unhandled", "warning", f"This code cannot run {names} either.", "Mend the others first."
        )
    if not misfits:
        checked = " and ".join(plural(fitting[noun], noun) for noun in ("job", "schedule"))
        yield Finding("args", "ok", f"The args of {checked} fit their handlers.")


def _compare(runtime: Runtime, ignored: Collection[str]) -> tuple[list[_Fault], Counter[str]]:
    """The faults, and how many jobs and schedules have none."""
    faults: dict[str, _Fault] = {}
    fitting, queues, find = Counter[str](), runtime.settings.queues, cache(registry.find)
    is_ignored = cache(lambda hook: any(fnmatchcase(name_of(hook), pattern) for pattern in ignored))
    for one in _everything(runtime):
        hook = one.data.hook
        if is_ignored(hook):
            continue
        handler = find(hook)
        cause = _cause(one) if handler else ""
        if handler and not cause:
            fitting["job" if one.noun == "job" else "schedule"] += 1
            continue
        hook = registry.own_hook(hook)
        fault = faults.get(hook) or faults.setdefault(hook, _Fault(one._replace(args=""), cause))
        fault.counts[one.noun] += 1
        # A schedule's queue is its handler's, so it is not known here.
        fault.served = fault.served or not queues or one.noun != "job" or one.data.queue in queues
    return [faults[hook] for hook in sorted(faults)], fitting


def _cause(one: _Stored) -> str:
    try:
        registry.check_args(one.data, decode(one.args))
        needs_of(registry.policy(one.data.hook), one.args, one.data.spread)
    except Fail as error:
        return str(error)
    except Exception as error:  # its message may quote the args
        return f"Reading its args raised {type(error).__name__}"
    return ""


def _everything(runtime: Runtime) -> Iterator[_Stored]:
    store = runtime.store
    for prefix in _UNFINISHED:
        for record in _records(store, prefix):
            try:
                data = read_job(record.body)
            except msgspec.DecodeError:
                continue  # whatever the code, a runner fails it as damaged
            yield _Stored("job", job_id(record.key), data, attachments.read_args(store, record, data))
    for record in _records(store, lanes.TASK_SCHEDULES):
        stored = read_schedule(record.body)
        name = name_for_task(stored.hook, stored.key)
        yield _Stored("schedule", name, JobData(stored.hook, 0), stored.args)
    for record in _records(store, lanes.EVENTS):
        hook = read_schedule(record.body).hook
        yield _Stored("event", hook, JobData(hook, 0, spread=True), record.payload)
    for name, definition in runtime.schedules.definitions.items():
        yield _Stored("schedule", name, JobData(definition.hook, 0, spread=True), definition.payload)


def _records(store: Store, prefix: str) -> Iterator[Record]:
    names = list(store.lanes(prefix))
    for start in range(0, len(names), _LANES_PER_READ):
        some, after, size = names[start : start + _LANES_PER_READ], None, _SMALL_PAGE
        while records := store.scan(some, size, after=after):
            yield from records
            after = records[-1].at, records[-1].key
            size = _SMALL_PAGE if any(len(one.payload) > _LARGE_ARGS for one in records) else _LARGE_PAGE


def _misfit(fault: _Fault) -> Finding:
    cause = shorten(mask_text(_DICT_KEY.sub("[…]", fault.cause)), 300)
    advice = (
        "Have the handler take the old args too, as by giving a new parameter a default. Or keep the old "
        "handler under this name until its work is done, and give the new one another."
    )
    return Finding("args", "error", f"This code cannot run {fault.words}. {cause}.", advice, fault.page)


def _missing(reading: Reading, fault: _Fault) -> Finding:
    hook, message = fault.example.data.hook, f"There is no handler for {fault.words}."
    name = name_of(hook)
    advice = "Import the module that registers it, or delete that work."
    if hook.startswith(TASK_PREFIX):
        advice = (
            f"If the task was renamed, give it `aliases={json.dumps([name], ensure_ascii=False)}`. "
            "If not, import the module that registers it, or delete that work."
        )
    advice += f" If another app handles it, use `{reading.command} doctor --ignore {name}`."
    advice = f"{nearest(name, {name_of(one) for one in list(registry.handlers)})} {advice}".lstrip()
    if not fault.served:
        message += " It is in a queue that this app does not run."
    return Finding("unhandled", "error" if fault.served else "warning", message, advice, fault.page)
