"""Failed jobs, grouped by task and error, and read a little at a time."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from pseudocron.admin import jobs
from pseudocron.admin.jobs import Filter, Job
from pseudocron.jobs import search
from pseudocron.runtime import Runtime

BATCH = 200  # jobs that are read between looks at the clock
_SAMPLED = 50  # jobs that `Groups.sample` looks at


@dataclass
class Group:
    pattern: str
    job: Job  # its latest, or any of its jobs while none has been counted
    count: int = 0

    @property
    def key(self) -> str:
        return jobs.error_key(self.pattern)


class Groups:
    """The groups among the failed jobs that have been read so far, from the newest down to `cursor`."""

    def __init__(
        self,
        runtime: Runtime,
        name: str | None,
        cursor: str | None = None,
        earlier: Iterable[tuple[Job, int]] = (),
        limit: int | None = None,
    ) -> None:
        """`earlier` has a job and the count of each group above `cursor`. `limit` is a number of groups."""
        self._runtime, self._name, self._limit = runtime, name, limit
        self._groups: dict[tuple[str, str], Group] = {}
        self.cursor = cursor
        self.is_full = False
        for job, count in earlier:
            if group := self._group_of(job):
                group.count += count

    @property
    def largest_first(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: -group.count)

    @property
    def counted(self) -> int:
        return sum(group.count for group in self._groups.values())

    def read(self, seconds: float) -> None:
        """Read on for about this long, or until a job belongs to one group too many."""
        deadline = time.monotonic() + seconds
        find = jobs.finder(self._runtime, Filter(("failed",), self._name))
        while True:
            page = find(limit=BATCH, cursor=self.cursor)
            for job in page:
                if not (group := self._group_of(job)):
                    self.is_full = True
                    return
                if not group.count:
                    group.job = job
                group.count += 1
                self.cursor = search.cursor_after(job)
            self.cursor = page.cursor
            if not page.cursor or time.monotonic() >= deadline:
                return

    def sample(self) -> None:
        """Add the groups of each task's oldest failures, uncounted. A large group may lie before them."""
        for job in search.oldest_failures(self._runtime, self._name, _SAMPLED):
            self._group_of(job)

    def _group_of(self, job: Job) -> Group | None:
        """None if its group is new, and there is no room."""
        key = job.hook, jobs.error_pattern(job)
        if key not in self._groups and len(self._groups) != self._limit:
            self._groups[key] = Group(key[1], job)
        return self._groups.get(key)
