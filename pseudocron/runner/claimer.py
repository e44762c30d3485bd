"""Taking jobs from the store in the order of running, and letting them in under their limits."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice, takewhile
from operator import attrgetter
from time import monotonic

import msgspec

from pseudocron.attempt.chain import Chains
from pseudocron.attempt.claim import Claim
from pseudocron.jobs import attachments, turns
from pseudocron.jobs.limits import Admission, Applicant, Limits, admit
from pseudocron.jobs.snapshot import DueLane
from pseudocron.jobs.transitions import Change
from pseudocron.jobs.usage import Need, needs_of
from pseudocron.model import lanes
from pseudocron.model.errors import Fail
from pseudocron.model.job import read_job
from pseudocron.model.record import FOREVER, SECOND, Record, new_rev
from pseudocron.runner.completer import KEY_OF_CLAIM, Completer
from pseudocron.runner.executors import STALE, Executor
from pseudocron.runner.keys import in_app_context
from pseudocron.schedules import events
from pseudocron.site.registry import registry
from pseudocron.site.site import Site
from pseudocron.stores.locks import stuck_count

_ORDER = attrgetter("data.priority", "record.at", "record.key")

MAX_BATCH = 256
MAX_BLOCKED = 1000  # jobs of full concurrency keys that one claim moves out of the way
SUSPECT_HEAD_START = 0.5  # seconds that a suspect runs before the next may start beside it
BATCH_SECONDS = 0.01  # a batch is as many jobs as the threads are expected to finish in this time
SMALL_BATCH = 32  # below this, a slow store gains no time from a smaller write
SLOW_WRITE = 0.025  # seconds; a batch shrinks until its outcomes take no longer than this to write


class Plan:
    """The due lanes of one snapshot, as claims use them up."""

    def __init__(self, due_lanes: list[DueLane], now: int, horizon: int, good_for: float = 0.0) -> None:
        self.due_lanes = deque(due_lanes)
        self.now = now
        self.horizon = min(now, horizon)  # for schedules
        # With many lanes one snapshot serves several claims, so equal priorities may run out of order.
        self.reusable = good_for > 0
        self.good_until = monotonic() + good_for
        self.unfinished: int | None = None  # a priority whose dropped lanes may have due jobs left
        self.met_lock = False  # a lane gave nothing, and may give nothing for as long as a lock lasts
        self.sparse = False  # the lanes hold few jobs each

    def drop(self, count: int, *, exhausted: bool) -> None:
        if not exhausted:
            self.unfinished = self.due_lanes[0].priority
        for _ in range(count):
            self.due_lanes.popleft()

    @property
    def usable(self) -> bool:
        if self.unfinished is None or not self.due_lanes:
            return bool(self.due_lanes)
        return (self.reusable or self.met_lock) and self.unfinished == self.due_lanes[0].priority


class Claimer:
    def __init__(self, site: Site, lane: str, completer: Completer, chains: Chains) -> None:
        self._site = site
        self._lane = lane
        self._completer = completer
        self._chains = chains
        self._suspects: list[tuple[Claim, float]] = []
        self._rotations: dict[str, turns.Rotation] = {}  # by their lane of first turns
        self._blocked = 0  # how many of the last claim's jobs were blocked
        self.missed = False  # a claim came back empty, as it can while another runner's is under way
        self.found_damage = False

    def fill(self, executor: Executor, plan: Plan, ahead: int) -> bool:
        """Claim for the free threads, and `ahead` more. True if anything was claimed."""
        claimed = self.missed = False
        room = executor.free + ahead
        while plan.usable and room > (ahead // 4 if claimed else 0):
            first = plan.due_lanes[0]
            if first.kind == lanes.EVENTS:
                room = min(room, executor.free)  # an event can be unscheduled until a thread is ready for it
            if room <= 0:
                break
            if first.alone:
                taken = self._claim_alone(executor, plan, first, room)
                if taken:
                    return True  # it may have reached a limit, so look again
                plan.drop(1, exhausted=True)
            else:
                taken = self._claim_group(executor, plan, room, exact=not ahead or executor.size == 1)
            claimed, room = claimed or taken > 0, room - taken
        return claimed

    def fill_spare(self, executor: Executor, plan: Plan) -> bool:
        """Start one job of each task that has nothing running."""
        busy, tries = {one.data.hook for one in list(self._completer.held) if not one.outcome}, executor.free
        claimed = False
        for due_lane in plan.due_lanes:
            if tries <= 0:
                break
            if due_lane.hook not in busy and self._may_start(due_lane):
                busy.add(due_lane.hook)
                claimed, tries = self._claim_alone(executor, plan, due_lane, 1) > 0 or claimed, tries - 1
        return claimed

    def claim_named(self, executor: Executor, plan: Plan, keys: list[str]) -> str:
        """Claim the first of these jobs that may start now. Returns its key, or nothing."""
        open_lanes = {due_lane.lane for due_lane in plan.due_lanes if self._may_start(due_lane)}
        fair = {turns.first_turns_lane(due_lane.lane) for due_lane in plan.due_lanes if due_lane.fair}

        def may_start(record: Record) -> bool:
            if lanes.is_fair_line(record.lane):
                return turns.first_turns_lane(record.lane) in fair
            return record.lane in open_lanes and (
                record.at <= plan.now or record.lane.startswith(lanes.READY)
            )

        def take(change: Change) -> str:
            change.load(keys)
            for record in change.pick(list(filter(None, map(change.get, keys)))):
                if may_start(record):
                    return change.put(record.key, self._lane, record.at, record.body).key
            return ""

        key = self._completer.exclusively(take) if executor.free > 0 else ""
        if key:
            self._start(executor, self._hold(list(self._site.store.get([key]).values())), 1)
        return key

    def _may_start(self, due_lane: DueLane) -> bool:
        """Suspects start one by one, so that the next death can be blamed on the right one."""
        if not due_lane.suspicion:
            return True
        self._suspects = [entry for entry in self._suspects if entry[0] in self._completer.held]
        return not any(
            monotonic() < since + SUSPECT_HEAD_START
            or (due_lane.suspicion == lanes.REPEAT_SUSPECT and claim.data.repeat_suspect)
            for claim, since in self._suspects
        )

    def _claim_alone(self, executor: Executor, plan: Plan, due_lane: DueLane, room: int) -> int:
        if not self._may_start(due_lane):
            return 0
        whole = [Need(limit) for limit in registry.policy(due_lane.hook).limits if not limit.key]
        if due_lane.suspicion:
            room = min(executor.free, 1)
        elif room > 1 and whole:
            limits = Limits(Change(self._site.store, plan.now))
            limits.load(whole)
            # At least one, since only an admission writes down that the limit is full.
            room = min(room, *[max(limits.of(need).room_for_jobs, 1) for need in whole])
        due = FOREVER if due_lane.lane.startswith(lanes.READY) else plan.now
        return (
            self._claim(executor, [due_lane], plan.horizon if due_lane.kind else due, room) if room > 0 else 0
        )

    def _claim_group(self, executor: Executor, plan: Plan, room: int, *, exact: bool) -> int:
        """Claim from the first lanes together. Unless `exact`, jobs may pass older ones of another kind."""
        first = plan.due_lanes[0]
        alike = takewhile(lambda one: not one.alone and one.kind == first.kind, plan.due_lanes)
        candidates = list(islice(alike, MAX_BATCH))
        if plan.sparse and not first.kind and (group := self._all_that_fit(candidates[:room], room)):
            plan.drop(len(group), exhausted=True)
            return self._claim(executor, group, plan.now, room)
        same = [one for one in candidates if one.priority == first.priority]
        # Lanes are in the order of their first jobs, so those past `room` have nothing to give. A plan that
        # is reused takes a few less, since only a claim that is not full shows that its lanes are empty.
        latest = same[: max(room * 7 // 8, 1) if plan.reusable else room][-1].at
        group = [one for one in same if one.at <= latest]
        # If a lane of this priority is left out, claim nothing newer than its first job.
        due, bounded = plan.horizon if first.kind else plan.now, False
        following = next(islice(plan.due_lanes, len(group), None), None)
        if following and following.priority == first.priority:
            bounded = plan.reusable or (exact and len(group) == len(same))
            due = min(due, following.at) if bounded else due
        taken = self._claim(executor, group, due, room)
        if taken < room:
            plan.drop(len(group), exhausted=not bounded)
            plan.met_lock = plan.met_lock or not taken
        plan.sparse = plan.reusable and taken < room // 4
        return taken

    def _all_that_fit(self, group: list[DueLane], room: int) -> list[DueLane]:
        """Lanes of several priorities can share a claim that empties them. Nothing if few of them fit."""
        while len(group) > 4 and group[0].priority != group[-1].priority:
            if self._site.store.count([one.lane for one in group], room + 1) <= room:
                return group
            group = group[: len(group) // 2]
        return []

    def _claim(self, executor: Executor, group: list[DueLane], due: int, room: int) -> int:
        names = [due_lane.lane for due_lane in group]
        if group[0].kind:
            take = partial(events.take_due, names=names, due=due, limit=room, into=self._lane)
            ticked = {run.key: (run, event) for run, event in self._completer.with_outcomes(take)}
            claims = self._hold([run for run, _ in ticked.values()])
            for claim in claims:
                claim.event = ticked[claim.record.key][1]
        else:
            limit = max(room, min(4 * self._blocked, MAX_BLOCKED)) if not group[0].suspicion else room
            if group[0].fair:
                claims = self._hold(self._take_turns(names[0], limit), in_order=True)
            else:
                claims = self._hold(self._site.store.claim(names, due, limit, self._lane, new_rev()))
        taken = len(claims) if self._start(executor, claims, room) else 0
        self.missed = self.missed or not taken
        return taken

    def _take_turns(self, lane: str, room: int) -> list[Record]:
        lane = turns.first_turns_lane(lane)
        rotation = self._rotations.get(lane) or self._rotations.setdefault(lane, turns.Rotation(lane))
        take = partial(rotation.take, room=room, into=self._lane)
        # A try that finds only empty lines has removed them, unless an open transaction has locked a job.
        while (keys := self._completer.with_outcomes(take)) == [] and not stuck_count():
            pass
        found = self._site.store.get(keys or [])
        return [found[key] for key in keys or [] if key in found and found[key].lane == self._lane]

    def _hold(self, records: list[Record], *, in_order: bool = False) -> list[Claim]:
        if not records:
            return []
        site, claims, hook, chain = self._site, [], None, None
        clock_offset = site.now() - int((now := monotonic()) * SECOND)
        self._chains.update()
        for record in records:
            try:
                data = read_job(record.body)
            except msgspec.DecodeError:
                self.found_damage = True  # it stays in our lane as a stray, and is failed as one
                continue
            if data.hook != hook:
                hook, chain = data.hook, self._chains.of(data.hook)
            args = attachments.read_new_args(site.store, data) if data.args or data.args_key else ""
            claims.append(Claim(record, data, args or record.payload, chain, now, clock_offset))
        if not in_order:
            claims.sort(key=_ORDER)
        self._completer.hold(claims)
        return claims

    def _start(self, executor: Executor, claims: list[Claim], room: int) -> bool:
        """False if all of them went back to where they were, so that claiming again would be in vain."""
        limited = {hook for hook in {one.data.hook for one in claims} if registry.policy(hook).limits}
        applying = [
            one
            for one in claims
            if one.data.hook in limited or one.data.slot or one.data.reserves or one.data.suspect
        ]
        self._blocked = 0
        try:
            if applying:
                turned_away = self._admit([one for one in applying if one.chain], room, executor.free)
                claims = [one for one in claims if one not in turned_away]
                if len(claims) > room:  # one that a limit has let in must stay, or it would waste a start
                    claims.sort(key=lambda one: not one.needs)
            if surplus := claims[room:]:
                # Hand them back now. Without threads, nothing more is written until the next job has ended.
                claims = claims[:room]
                for claim in surplus:
                    self._completer.add(claim)
                self._completer.with_outcomes(lambda _: None)
        except BaseException:
            for claim in claims:
                self._completer.add(claim)
            raise
        executor.submit(claims)
        return bool(claims or self._blocked)

    def _admit(self, claims: list[Claim], room: int, free: int) -> set[Claim]:
        """Returns those that were blocked or handed back."""
        hooks = {one.data.hook for one in claims}
        limits = [limit for hook in hooks for limit in registry.policy(hook).limits]
        sources = [source for limit in limits for source in (limit.key, limit.cost)]
        applicants = in_app_context(self._site, sources, partial(_applicants, claims))
        # A test's clock stands still while a job waits for its thread.
        lead = 0 if self._site.clock else int(STALE * SECOND)

        def work(change: Change) -> tuple[Sequence[Claim], Admission]:
            picked = change.pick(list(applicants), KEY_OF_CLAIM)
            return picked, admit(change, [applicants[one] for one in picked], room, free, lead)

        picked, (admitted, moved_on) = self._completer.exclusively(work, [one.record for one in applicants])
        turned_away, now = set(), monotonic()
        for claim in applicants:
            if entry := admitted.get(claim.record.key):
                claim.update(entry[0], now, entry[1])
                if claim.data.suspect:
                    self._suspects.append((claim, now))
            else:
                turned_away.add(claim)
        self._completer.let_go(turned_away.intersection(picked))
        for claim in turned_away.difference(picked):
            self._completer.add(claim)
        if len(admitted) < room:
            self._blocked = moved_on
        return turned_away


def _applicants(claims: list[Claim]) -> dict[Claim, Applicant]:
    """A job whose args give no key for a limit, or too high a cost, is left out and fails at its start."""
    found = {}
    for claim in claims:
        try:
            claim.needs = needs_of(registry.policy(claim.data.hook), claim.args, claim.data.spread)
            found[claim] = Applicant(claim.record, claim.needs)
        except Fail as error:
            claim.refusal = error
    return found


class BatchSize:
    """How many jobs to claim beyond the free threads."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.ahead = 0

    def learn(self, claims: list[Claim], write_time: float) -> None:
        """Size the next batch by how long these took to run, and their outcomes to write."""
        if durations := [one.outcome.duration for one in claims if one.outcome and not one.on_loop]:
            fits = self._threads * BATCH_SECONDS * len(durations) / (sum(durations) or 1e-9)
            fits = min(fits, max(SMALL_BATCH, len(claims) * SLOW_WRITE / (write_time or 1e-9)))
            self.ahead = int(min(fits, self.ahead * 4 + 4, MAX_BATCH))

    def reset(self) -> None:
        """The last batch proved slow."""
        self.ahead = 0
