"""A job that is queued in a request starts after that request.

It is stored at once, as a job delayed by `LONGEST`. Once the request has ended, a thread releases it: it
moves the job to the time that it would have had. If the process dies first, the delay simply runs out.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from operator import itemgetter
from time import monotonic
from typing import TypeAlias

import msgspec

from pseudocron.context import serving
from pseudocron.jobs.changes import change_jobs
from pseudocron.jobs.outcomes import read_or_fail
from pseudocron.jobs.transitions import Change, move, own_time, wait_for_requests
from pseudocron.model import lanes
from pseudocron.model.job import JobData, read_job
from pseudocron.model.record import SECOND, Record, new_id, to_body
from pseudocron.site.notifier import Waker
from pseudocron.site.site import Site

LONGEST = 29 * SECOND  # so that a job starts within the promised 30 s
STREAM = 1.0  # seconds for which a streamed reply counts as a part of its request
_CHUNK = 500
_RETRY = 0.5  # seconds
_IDLE = 5.0  # seconds without work after which the thread ends

_Hold: TypeAlias = tuple[str, str]  # a job's key, and the id of a request that has ended, or "" for all


class Request(msgspec.Struct, eq=False, gc=False):
    """A Struct, since one is made for every request, and this kind is the quickest to make."""

    site: Site
    began_reply: float = 0.0  # by time.monotonic
    ended: bool = False
    releasers: "tuple[Releaser, ...]" = ()  # of the sites for which it has queued jobs
    id: str = ""  # only once it has queued a unique job, which a debounce can make wait for others too

    @property
    def ends_at(self) -> float:
        """When its jobs may start, by time.monotonic, as far as is known by now."""
        if self.ended:
            return 0.0
        return self.began_reply + STREAM if self.began_reply else inf

    def end(self) -> None:
        self.ended = True
        self.wake_releasers()

    def wake_releasers(self) -> None:
        for releaser in self.releasers:
            releaser.wake()


def follow_request(data: JobData, request: Request) -> None:
    """Make a new job wait for the request, unless that has ended or the job is due much later anyway."""
    if request.ends_at > monotonic() and data.due < data.created + LONGEST:
        data.request_until = data.created + LONGEST
        if data.unique:
            request.id = request.id or new_id()
            data.requests = {request.id: data.request_until}
        if data.expires_after:  # that span counts from when it may start
            data.expires = max(data.expires, data.request_until + data.expires_after)


class Releaser:
    """One for each site in a process. Its thread lives only while requests queue jobs."""

    def __init__(self, site: Site, has_threads: Callable[[], bool]) -> None:
        self._site, self._has_threads = site, has_threads
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._waiting: dict[Request, dict[str, Record]] = {}
        self._due: dict[_Hold, Record] = {}
        self._waker = Waker()
        self._thread: threading.Thread | None = None
        self._closed = False

    def add(self, jobs: Iterable[Record], queued: JobData) -> None:
        """Release these stored jobs at the end of the caller's request. With none, do so now."""
        if not (request := serving.get()):
            request_id = next(iter(queued.requests or ()), "")  # a new job waits for at most one
            self._release_soon(jobs, request_id)
            return
        with self._lock:
            self._waiting.setdefault(request, {}).update((job.key, job) for job in jobs)
            if self not in request.releasers:
                request.releasers += (self,)
        # Another thread may have ended the request meanwhile, and found no releaser to wake.
        if request.ends_at < inf:
            self.wake()

    def is_callers(self, key: str) -> bool:
        return key in self._waiting.get(serving.get(), ())

    def release_awaited(self, job: Record) -> None:
        """Someone waits for this job. If it is itself waiting for others, those may be of this request."""
        behind_others = job.lane.startswith((lanes.HELD, lanes.BLOCKED))
        with self._lock:
            others = self._waiting.pop(serving.get(), {}) if behind_others else {}
        with suppress(msgspec.DecodeError):  # a runner will fail it as damaged
            if read_job(job.body).request_until:
                others[job.key] = job
        if others:
            self._release_soon(others.values())

    def release_now(self) -> None:
        """For a caller that is about to run jobs: release its own, and those whose reply has begun."""
        self._release(lambda request: bool(request.began_reply) or request.ended or request is serving.get())

    def close(self) -> None:
        self._closed = True
        self._waker.wake()
        self.release_now()

    def wake(self) -> None:
        with self._lock:
            if self._thread is None and self._has_threads() and not self._closed:
                thread = threading.Thread(target=self._work, name="pseudocron-releaser", daemon=True)
                with suppress(RuntimeError):  # the host allows no more threads
                    thread.start()
                    self._thread = thread
            in_thread = self._thread is not None and not self._closed
        if in_thread:
            self._waker.wake()
        else:
            self._release(_has_ended)

    def _release_soon(self, jobs: Iterable[Record], request_id: str = "") -> None:
        with self._lock:
            self._due.update(((job.key, request_id), job) for job in jobs)
        self.wake()

    def _work(self) -> None:
        idle = False
        while not self._closed:
            self._release(_has_ended)
            with self._lock:
                ends_at = min((request.ends_at for request in self._waiting), default=inf)
                if idle and ends_at == inf and not self._due:
                    self._thread = None
                    return
            idle = not self._waker.sleep(min(ends_at - monotonic(), _RETRY if self._due else _IDLE))

    def _release(self, is_over: Callable[[Request], bool]) -> None:
        site = self._site
        with self._writing:
            with self._lock:
                for request in list(filter(is_over, self._waiting)):
                    jobs = self._waiting.pop(request)
                    self._due.update(((key, request.id), job) for key, job in jobs.items())
                due, self._due = list(self._due.items()), {}
            for start in range(0, len(due), _CHUNK):
                chunk = dict(due[start : start + _CHUNK])
                site.log.guard("release a request's jobs", partial(self._write, chunk))

    def _write(self, due: dict[_Hold, Record]) -> None:
        """If the store is down, the jobs start when their delay runs out."""
        while due and (released := change_jobs(self._site, partial(_release, list(due)), due.values())):
            self._site.notifier.notify()
            for hold in released:
                del due[hold]
        with self._lock:
            self._due.update(due)  # an open transaction has locked these


def _has_ended(request: Request) -> bool:
    return request.ends_at <= monotonic()


def _release(holds: Sequence[_Hold], change: Change) -> Sequence[_Hold]:
    """Returns those that it has dealt with."""
    holds = change.pick(holds, itemgetter(0))
    change.load(key for key, _ in holds)
    for key, request_id in holds:
        record = change.get(key)
        if not record or lanes.state_of(record.lane) != "waiting":
            continue
        data = read_or_fail(change, record)
        if not data or not data.request_until:
            continue
        at = own_time(record, data, change.now)
        others = {one: until for one, until in (data.requests or {}).items() if request_id not in ("", one)}
        wait_for_requests(data, others, change.now)
        if data.expires and data.expires_after:
            change.expiries[key] = data.expires = max(at, data.request_until, change.now) + data.expires_after
        if record.lane.startswith(lanes.BLOCKED):
            change.put(key, record.lane, max(at, data.request_until), to_body(data))
        else:
            move(change, "unblock", record, data, at)
    return holds
