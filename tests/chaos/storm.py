"""Producers and runners under a seeded series of faults."""

import json
import os
import random
import signal
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count

from pseudocron import PseudoCron, WrongState
from pseudocron.jobs.pruning import prune
from pseudocron.jobs.search import count_jobs
from pseudocron.model import lanes
from tests.chaos import players
from tests.chaos.audit import EVERY_JOB, LEASE, Fault, audit
from tests.chaos.person import Person
from tests.support.crew import Crew, forks, note, work
from tests.support.leftovers import leftovers
from tests.support.locking import locked
from tests.support.processes import job_processes
from tests.support.proxy import Proxy
from tests.support.stores import NETWORKED
from tests.support.waiting import wait_for

# Dealt like cards, so that a short run has every kind. A long stall outlasts a lease.
DECK = ["kill", "kill", "kill", "hup", "hup", "freeze", "long freeze", "lock", "lock", "long lock"]
JOB_KILLS = ["job kill"]  # of a job process, in the middle of a job
PRODUCERS = 2
WORKER = 2  # its place in the cast


class Storm:
    def __init__(self, cron, crew, address, proxy, seed, isolation):
        self._cron = cron
        self._crew = crew
        self._address = address
        self._proxy = proxy
        self._isolation = isolation
        self._releases = count(1)
        self._dice = random.Random(seed)
        self._allowed = forks.RawValue("q")  # for each producer; a lock would die with its holder
        self._accepted = [forks.RawValue("q") for _ in range(PRODUCERS)]
        self._parts = [
            *[partial(crew.start, players.host, trigger="thread")] * 2,
            *[partial(crew.start, work, 0.05)] * 2,
            *[
                partial(crew.start, players.produce, f"{seed} {index}", self._allowed, accepted)
                for index, accepted in enumerate(self._accepted)
            ],
        ]
        self._cast = [start() for start in self._parts]
        self.faults = []
        self.person = Person(cron)

    def blow(self, jobs, faults, kinds):
        deck = []
        for number in range(1, faults + 1):
            deck = deck or self._dice.sample(kinds, len(kinds))
            self._allowed.value = -(-jobs * number // (faults * PRODUCERS))
            time.sleep(self._dice.uniform(0.01, 0.1))
            kind = deck.pop()
            self._kill_job_process() if kind == "job kill" else self._strike(kind)
            wait_for(self._produced, 120, "the producers are stuck")
            self.person.attend()
            time.sleep(self._dice.uniform(0, 0.1))

    def finish_deploy(self):
        """Some runner must know the names under which the newer producers have queued jobs."""
        self._strike("hup", WORKER)

    def _produced(self):
        assert all(process.is_alive() for process in self._cast), "a process ended by itself"
        return all(accepted.value >= self._allowed.value for accepted in self._accepted)

    def _kill_job_process(self):
        job = self._cron.add_task_to_queue("isolated", {"seconds": 0.3, "victim": True})
        note(job.id, self._crew.folder / "accepted")

        def its_process():
            return dict(line.split() for line in self._crew.notes("victims")).get(job.id)

        pid = int(wait_for(its_process, 120, "an isolated job did not start"))
        assert pid in job_processes(self._crew), "an isolated job runs outside a job process"
        began = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        self.faults.append(Fault("job kill", pid, began, time.monotonic()))

    def _strike(self, kind, index=None):
        index = self._dice.randrange(len(self._cast)) if index is None else index
        victim, began = self._cast[index], time.monotonic()
        seconds = LEASE * self._dice.uniform(*((1.1, 1.3) if kind.startswith("long") else (0.02, 0.15)))
        cut = self._dice.random() < 0.5
        if kind in ("kill", "hup"):
            os.kill(victim.pid, signal.SIGKILL if kind == "kill" else signal.SIGHUP)
            victim.join(60)
            assert not victim.is_alive(), "a process did not end"
            # Each comes back with a new release, so old and new code run side by side.
            prepare = partial(players.prepare, self._isolation, next(self._releases))
            self._cast[index] = self._parts[index](prepare=prepare)
        elif kind.endswith("freeze"):
            os.kill(victim.pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(victim.pid, signal.SIGCONT)
        elif self._proxy:
            self._proxy.cut() if cut else self._proxy.freeze()
            time.sleep(seconds)
            self._proxy.restore()
        else:
            with locked(self._address):
                time.sleep(seconds)
        # A process that is frozen while it writes to a store on this host holds up all the others.
        everyone = kind.endswith("lock") or (kind.endswith("freeze") and not self._proxy)
        self.faults.append(Fault(kind, None if everyone else victim.pid, began, time.monotonic()))


def _settled(cron, person):
    """Skips the back-off of a suspect that was killed again, which would only make the run longer."""
    for job in cron.find_jobs(state="waiting", limit=50):
        if job.data.deaths:
            with suppress(WrongState):
                job.run_now()
    person.attend()
    time.sleep(0.05)
    states = "waiting", "running", "waiting"  # a job may move back between two counts
    return not any(count_jobs(cron.runtime, state, limit=1) for state in states) and not person.is_needed()


def _wait_for_the_backlog(cron, person):
    """The limits let a long run's backlog go only slowly, so wait for as long as jobs get done."""
    done = -1
    while done < (done := count_jobs(cron.runtime, "done")):
        with suppress(AssertionError):  # the audit names the jobs that are left
            wait_for(lambda: _settled(cron, person), 30)
            return


def _check_nothing_leaks(cron):
    """Delete every job. What is left then must belong to a runner, or be due to go by itself."""

    def leaked():
        return [
            one for one in leftovers(cron.runtime.store) if one.lane not in (lanes.RUNNERS, lanes.EXPIRING)
        ]

    for job in cron.find_jobs(state="review", limit=EVERY_JOB):
        job.delete()
    while sum(prune(cron.runtime, keep=0)):  # a job may be kept until another has gone
        pass
    with suppress(AssertionError):
        wait_for(lambda: not leaked(), 20)
    return [f"A record has leaked: {record}" for record in leaked()]


def _check_no_process_stays(crew):
    """Job processes must leave by themselves once those that started them are dead."""
    with suppress(AssertionError):
        wait_for(lambda: not job_processes(crew), 20)
    left = job_processes(crew)
    for pid in left:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert not left, f"job processes stayed behind: {left}"


def run(folder, address, jobs, faults, seed, *, isolation=True):
    """Without `isolation` there is no app for a job process to load, so all jobs run in threads."""
    settings = address.settings | {"lock_ttl": LEASE, "history_count": jobs * 3 + 1000}
    with ExitStack() as stack:
        cron = stack.enter_context(closing(PseudoCron(produce_only=True, **settings)))
        cron.update_option("created", True)
        proxy = stack.enter_context(Proxy(address.url)) if address.kind in NETWORKED else None
        settings["store"] = proxy.url if proxy else address.url
        if isolation:
            (folder / "settings.json").write_text(json.dumps(settings))
        crew = Crew(folder, partial(players.prepare, isolation), **settings)
        stack.callback(_check_no_process_stays, crew)
        stack.enter_context(crew)
        storm = Storm(cron, crew, address, proxy, seed, isolation)
        storm.blow(jobs, faults, DECK + JOB_KILLS if isolation else DECK)
        storm.finish_deploy()
        _wait_for_the_backlog(cron, storm.person)
        report = audit(cron, crew, storm.faults, isolation, storm.person.stopped)
        report.problems = report.problems or _check_nothing_leaks(cron)
        return report
