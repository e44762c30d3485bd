"""`Limit`, which tasks share, and a limit as one task is under it."""

from collections.abc import Callable
from types import CodeType
from typing import NamedTuple, TypeAlias

from pseudocron.model.checks import Span, check_int, check_name, to_span
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import TASK_PREFIX
from pseudocron.model.record import digest

FromArgs: TypeAlias = str | Callable[..., object]  # an arg's name, or a function of the args

SHARED = "limit "  # starts the owner of a shared limit; its name follows
_MOST = 2**31


class Limit:
    """A concurrency, a rate or both, for all the tasks that list it in `limits=`, across all processes.

    `concurrency` is how many jobs may run at once, and `rate` is `(starts, span)`. With `key`, each key has
    the whole limit. With `cost`, a job counts as that many jobs. Each of those two is an arg's name, or a
    function that takes the args as one value. Raises `InvalidInput` for a bad option.
    """

    def __init__(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: tuple[int, Span] | None = None,
        key: FromArgs | None = None,
        cost: FromArgs | None = None,
    ) -> None:
        self.name = check_name(name, "a limit's name")
        """Processes that give a limit the same name count it together."""
        if concurrency is None and rate is None:
            raise InvalidInput(f"The limit {name!r} needs a concurrency or a rate")
        most = 10_000 if cost is None else _MOST
        at_once = 0 if concurrency is None else check_int(concurrency, "concurrency", 1, most)
        starts = None if rate is None else check_rate(rate)
        key = None if key is None else check_from_args("key", key)
        cost = None if cost is None else check_from_args("cost", cost)
        tag = tag_of(at_once, starts, key, cost)
        self._for_tasks = TaskLimit(self.name, SHARED + self.name, tag, at_once, starts, key, cost)

    def __repr__(self) -> str:
        return f"<Limit {self.name!r}>"


class TaskLimit(NamedTuple):
    """A limit as one task is under it. A task's own options make up to three."""

    name: str
    owner: str  # whose records count it: a task's hook, or `SHARED` and the name
    tag: str  # see `tag_of`
    concurrency: int
    rate: tuple[int, int] | None
    key: FromArgs | None = None
    cost: FromArgs | None = None
    key_option: str = "key"  # what the user calls the key
    earlier_owners: tuple[str, ...] = ()  # the hooks of a task's aliases

    @property
    def names(self) -> list[str]:
        """Those by which it can be held: its own, and for a task's own limit the task's aliases."""
        return [self.name, *[owner.removeprefix(TASK_PREFIX) for owner in self.earlier_owners]]

    @property
    def most(self) -> int:
        """The highest cost that can ever fit."""
        return min(self.concurrency or _MOST, self.rate[0] if self.rate else _MOST)


def check_limits(value: object) -> tuple[TaskLimit, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(one, Limit) for one in value):
        raise InvalidInput('limits must be a list of Limit, such as [Limit("partner", concurrency=5)]')
    if len({one.name for one in value}) < len(value):
        raise InvalidInput("limits has the same name twice")
    return tuple(one._for_tasks for one in value)


def check_from_args(what: str, value: object) -> FromArgs:
    return value if callable(value) else check_name(value, what)


def check_rate(value: object) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InvalidInput("rate must be (starts, span), such as (10, 60) for ten a minute")
    return check_int(value[0], "rate's starts", 1, _MOST), to_span(value[1], "rate's span", zero=False)


def tag_of(concurrency: int, rate: tuple[int, int] | None, *from_args: FromArgs | None) -> str:
    """The same in every process for the same limits, so that a deploy that changes them is noticed."""
    return digest(ascii([concurrency, rate, *map(_source, from_args)]))[:12]


def _source(from_args: FromArgs | None) -> object:
    """An arg's name, or a function's code."""
    if isinstance(from_args, str | None):
        return from_args
    code = getattr(getattr(from_args, "__wrapped__", from_args), "__code__", None)
    if not isinstance(code, CodeType):
        return ""
    return code.co_code, code.co_names, [one for one in code.co_consts if isinstance(one, str | int)]
