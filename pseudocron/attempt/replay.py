"""Matching each use of a step's name with what earlier attempts stored, and noting what there is to store."""

import threading
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from pseudocron.attempt.calls import Call
from pseudocron.attempt.failures import causes
from pseudocron.attempt.stored_errors import to_stored
from pseudocron.jobs.steps import UNFINISHED, StepData, step_key
from pseudocron.model.errors import StepFailure, StepUnmatched


@dataclass(eq=False, slots=True)
class Use:
    """One use of a name in this attempt."""

    step: StepData
    unrecorded: "deque[Use]"  # the uses of its name in this attempt that have no record yet
    key: str = ""  # of the record to replay. Without one, the function is called
    error: BaseException | None = None  # what it raised, now or in a replay
    lost_class: bool = False  # the replayed error's own class is not loaded


class _Name:
    """The uses of one name, numbered by turn. One that fails keeps its turn, so later ones do not shift."""

    def __init__(self) -> None:
        self.unmatched: dict[int, Use] = {}  # stored results and failures, in order
        self.by_digest: defaultdict[str, deque[int]] = defaultdict(deque)  # the turns of those
        self.to_try_again: defaultdict[str, deque[int]] = defaultdict(deque)  # and of forgotten failures
        self.gaps: deque[int] = deque()  # turns at which a use failed under 0.2.0, which stored nothing of it
        self.next_turn = 0
        self.objects: dict[str, list[object]] = {}  # by digest, in this attempt
        self.unrecorded: deque[Use] = deque()

    def take(self, call: Call) -> Use | None:
        """The first stored use with these arguments. Format 1 stored no digest, so its uses go in order."""
        for digest in call.digest, call.partial_digest, "":
            turns = self.by_digest.get(digest)
            while turns:
                if use := self.unmatched.pop(turns.popleft(), None):
                    return use
        return None


class Replay:
    """A job may take steps from several threads at once."""

    def __init__(
        self, job_key: str, stored: list[tuple[str, StepData]], approved: Collection[str], labels: list[str]
    ) -> None:
        """`approved` are the keys of stored steps that a person has let a use with other arguments take.

        `labels` are those of the hook's callbacks, in order.
        """
        self._job_key, self._approved, self._labels = job_key, approved, labels
        self._lock = threading.Lock()
        self._stored: dict[str, dict[str, StepData]] = defaultdict(dict)  # by name and key
        for key, step in stored:
            self._stored[step.name][key] = step
        # A step that is replayed is not entered, so the steps inside it are never reached.
        self._skipped = {inner for _, step in stored if step.is_replayed for inner in step.inner}
        self._names: dict[tuple[str, str], _Name] = {}
        self._failed: list[Use] = []  # in order, with those that were cancelled
        self._cancelled: list[Use] = []  # those that are not yet known to be part of the job's past
        self._unsaved: dict[Use, None] = {}

    def use(self, callback: str, step: StepData, call: Call) -> Use:
        """Match a use by the callback with this label. `step` is what to store if it is a new one."""
        with self._lock:
            if self._cancelled:
                self.keep_cancellations()
            name = self._name(callback, step.name)
            first = name.objects.setdefault(call.digest, call.objects)
            if first is not call.objects and not call.has_objects(first):
                raise StepFailure(
                    f"Two uses of the step {step.name!r} differ only in functions or objects that cannot be "
                    f"stored, so a retry could not tell them apart. Give each a name of its own. "
                    f"{_advice(step.name)}"
                )
            if name.unmatched and (stored := name.take(call)):
                return stored
            if turns := name.to_try_again.get(call.digest):
                step.turn = turns.popleft()
                return Use(step, name.unrecorded)
            if name.gaps and name.gaps[0] < next(iter(name.unmatched), name.next_turn):
                step.turn = name.gaps.popleft()
                return Use(step, name.unrecorded)
            if name.unmatched:
                return self._take_if_approved(name)
            step.turn, name.next_turn = name.next_turn, name.next_turn + 1
            name.unrecorded.append(use := Use(step, name.unrecorded))
            return use

    def _name(self, callback: str, text: str) -> _Name:
        if name := self._names.get((callback, text)):
            return name
        name = self._names[callback, text] = _Name()
        if not (stored := self._stored.get(text)):
            return name
        # A record of format 1 has its callback and turn only in its key.
        for turn in sorted({*range(len(stored)), *(step.turn for step in stored.values())}):
            if not (key := self._key_of_turn(callback, text, turn)):
                continue
            step = stored[key]
            if not step.args:
                name.gaps += range(name.next_turn, turn)
            name.next_turn = turn + 1
            if key.removesuffix(UNFINISHED) in self._skipped:
                continue
            if step.is_replayed:
                name.unmatched[turn] = Use(step, name.unrecorded, key)
                name.by_digest[step.args or step.call].append(turn)
            else:
                name.to_try_again[step.args].append(turn)
        return name

    def _key_of_turn(self, callback: str, name: str, turn: int) -> str:
        """The key of this callback's stored use, finished if there is one."""
        stored = self._stored[name]
        own, unowned = (step_key(self._job_key, owner, name, turn) for owner in (callback, ""))
        for suffix in "", UNFINISHED:
            if own + suffix in stored:
                return own + suffix
            if (step := stored.get(unowned + suffix)) and self._taker_of(step) == callback:
                return unowned + suffix
        return ""

    def _taker_of(self, step: StepData) -> str:
        """For a step from when the hook had one callback. If that was renamed, it counts as the first."""
        return step.only_callback if step.only_callback in self._labels else self._labels[0]

    def _take_if_approved(self, name: _Name) -> Use:
        turn, first = next(iter(name.unmatched.items()))
        if first.key in self._approved:
            return name.unmatched.pop(turn)
        raise StepUnmatched(
            f"The step {first.step.name!r} was given other arguments than in an earlier attempt. If it is "
            "the same work and only an argument such as the time has changed, approve: the step then gives "
            "its earlier result, and does not run. If it is another item, reject, and queue the rest anew. "
            f"{_advice(first.step.name)}",
            first.key,
        )

    def note_failure(self, use: Use, error: BaseException) -> None:
        with self._lock:
            use.error = error
            self._failed.append(use)
            if not use.key:
                self._unsaved[use] = None

    def note_cancellation(self, use: Use, error: BaseException) -> None:
        """The job may have cancelled the step itself, as with `asyncio.timeout`, or may just be ending."""
        with self._lock:
            use.error = error
            self._failed.append(use)
            if not use.key:
                self._cancelled.append(use)

    def keep_cancellations(self) -> None:
        """The job has gone on after those steps were cancelled, so they are part of its past."""
        while self._cancelled:
            use = self._cancelled.pop()
            use.step.cancelled = True
            self._unsaved[use] = None

    def raisers_of(self, error: BaseException | None) -> list[Use]:
        """The uses that raised this error or, failing that, the nearest error that led to it."""
        for errors in causes(error):
            ids = set(map(id, errors))
            if found := [use for use in self._failed if id(use.error) in ids]:
                return found
        return []

    def replayed_failure(self, value: object) -> Use | None:
        return next((use for use in self._failed if use.key and use.error is value), None)

    def forget(self, raisers: list[Use] | None) -> None:
        """Let the next attempt try these again, and their exact repeats. With None, all that have failed."""
        calls = {(use.step.name, use.step.args) for use in raisers or ()}
        with self._lock:
            any_forgotten = False
            for use in self._failed:
                # A TaskGroup cancels the other steps when one fails. With that failure gone, a replay of
                # their cancellation would wait for ever.
                follows = any_forgotten and use.step.cancelled
                if raisers is None or follows or (use.step.name, use.step.args) in calls:
                    any_forgotten = True
                    use.error, use.step.error, use.step.cancelled = None, None, False
                    self._unsaved[use] = None

    def take_unsaved(self, finished: Use | None = None) -> list[StepData]:
        """The records of unfinished uses that the next write must include."""
        if not self._unsaved and finished is None:
            return []
        with self._lock:
            uses = dict(self._unsaved)
            self._unsaved.clear()
            # Uses that run side by side may end in any order. One that is still under way gets a record too,
            # or the next attempt could not tell it from a changed argument of the one that has ended.
            for use in [*uses, finished] if finished else list(uses):
                while use.unrecorded and use.unrecorded[0].step.turn <= use.step.turn:
                    uses[use.unrecorded.popleft()] = None
        return [_unfinished(use) for use in uses if use is not finished]


def _unfinished(use: Use) -> StepData:
    error = use.error if isinstance(use.error, Exception) else None
    return replace(use.step, unfinished=True, error=to_stored(error) if error else None)


def _advice(name: str) -> str:
    return f'In a loop, put an id in its name, as in job.step(f"{name} {{item.id}}", ...)'
