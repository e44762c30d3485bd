"""The process-wide registry of callbacks, their policies and declared schedules.

An app factory or a second import registers the same function again, and it must not then run twice. So each
callback has an `Origin`, which is where its function is written. A new callback replaces those with the same
origin in two cases: their file has been loaded again, or the process has set up two apps or more and they
were registered before the latest set-up.

A process with one app therefore keeps every closure and bound method, whatever the order of its lines.
"""

import functools
import inspect
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeVar

from pseudocron.args.classes import signature_of
from pseudocron.args.converters import ANY, Converter
from pseudocron.args.results import convert_result
from pseudocron.args.signatures import Signature
from pseudocron.args.values import decode, encode
from pseudocron.model.checks import check_int, check_name
from pseudocron.model.errors import Fail, InvalidInput
from pseudocron.model.job import TASK_PREFIX, JobData
from pseudocron.model.limit import TaskLimit
from pseudocron.model.policy import DEFAULT, Policy, check_policy
from pseudocron.recurrence import Recurrence

Function = TypeVar("Function", bound=Callable[..., Any])

HOOK_LIMIT = 207  # a task's name of 191 characters, after its prefix
PRIORITY = 10  # of a callback that is given none, as in WordPress


class Origin(NamedTuple):
    """Where a registered function is written, and when it was registered."""

    key: object  # where the function is written, and what else must match, such as its priority
    name: str
    codes: tuple[CodeType, ...]  # loading a file again makes new ones
    has_state: bool  # two such functions from one place may do different things
    setups: int  # how many set-ups of apps there had been when it was registered
    serial: int  # orders all registrations


class Registration(Protocol):
    @property
    def origin(self) -> Origin: ...


Entry = TypeVar("Entry", bound=Registration)


class Origins:
    """Counts the set-ups of apps, and decides which registrations replace earlier ones."""

    def __init__(self) -> None:
        self._setups = 0
        self._apps = 0  # a script's instance counts as an app
        self._reported: set[object] = set()
        self._serials = itertools.count()

    def note_setup(self, *, another_app: bool) -> bool:
        """True for the second app. Whatever was registered until now must then go through `settle`."""
        self._setups += 1
        self._apps += another_app
        return another_app and self._apps == 2

    def of(self, function: Callable[..., Any], scope: object = None) -> Origin:
        """Only registrations with an equal `scope` replace each other."""
        places, codes = _definition(function)
        source = inspect.unwrap(function, stop=inspect.ismethod)
        name = getattr(source, "__qualname__", type(source).__name__)
        has_state = not inspect.isfunction(source) or any(
            (source.__closure__, source.__defaults__, source.__kwdefaults__)
        )
        return Origin((places, scope), name, codes, has_state, self._setups, next(self._serials))

    def may_repeat(self, old: Origin, new: Origin) -> bool:
        """Whether `new` is from the same place as `old`, after a second import or a set-up."""
        return old.key == new.key and (new.setups > old.setups or _loaded_again(old, new))

    def remaining(self, entries: Iterable[Entry], new: Origin, *, named: bool = False) -> list[Entry]:
        """The entries that `new` does not replace.

        Tasks and schedules are `named`: two cannot share a name, so they do not wait for a second app.
        """
        kept = []
        for entry in entries:
            old = entry.origin
            if old.key == new.key and _loaded_again(old, new):
                continue
            if self.may_repeat(old, new) and (named or self.several_apps):
                self._report(old)
            else:
                kept.append(entry)
        return kept

    def settle(self, entries: Iterable[Entry]) -> list[Entry]:
        """The entries that stay when the second app is set up, in the order of their registration.

        A factory may register its callbacks first and set its app up last. Only at that set-up do we learn
        that they came from the factory's second call, and so replace those of its first.
        """
        kept = sorted(entries, key=lambda entry: entry.origin.serial)
        by_key = defaultdict(list)
        for entry in kept:
            by_key[entry.origin.key].append(entry.origin)
        for group in by_key.values():
            latest = sum(one.setups == group[-1].setups for one in group)
            if 0 < len(group) - latest < latest:
                raise InvalidInput(
                    f"{group[-1].name} was registered before the first app was set up, and more often after "
                    "it, so it is not known which of those belong to this second app. Register them all "
                    "after PseudoCron(app) or init_app(app)"
                )
            kept = self.remaining(kept, group[-1])
        return kept

    @property
    def several_apps(self) -> bool:
        return self._apps > 1

    def _report(self, old: Origin) -> None:
        """Warn, since a helper that is called before and after a set-up looks just like a factory."""
        if old.has_state and old.key not in self._reported:
            self._reported.add(old.key)
            logging.getLogger("pseudocron").warning(
                "%s was registered again after an app was set up, and replaces the earlier one, as it "
                "should in an app factory. To keep both, register them with no set-up in between.",
                old.name,
            )


def _loaded_again(old: Origin, new: Origin) -> bool:
    return any(before is not now for before, now in zip(old.codes, new.codes, strict=True))


def _definition(function: Callable[..., Any]) -> tuple[tuple[object, ...], tuple[CodeType, ...]]:
    """Where a callable and what it wraps are written, and their code."""
    places: list[object] = []
    seen: list[object] = []
    codes, pending = [], [function]
    while pending:
        layer = inspect.unwrap(pending.pop(), stop=inspect.ismethod)
        if any(layer is other for other in seen):
            continue
        seen.append(layer)
        if isinstance(layer, functools.partial):
            pending.append(layer.func)
        elif inspect.ismethod(layer):  # two classes may inherit one method
            owner = layer.__self__
            places.append((owner if inspect.isclass(owner) else type(owner)).__qualname__)
            pending.append(layer.__func__)
        elif inspect.isfunction(layer):
            code = layer.__code__
            columns = tuple(code.co_positions()) if code.co_name == "<lambda>" else ()  # may share a line
            places.append((code.co_filename, code.co_firstlineno, code.co_qualname, columns))
            codes.append(code)
            pending += hidden_functions(layer)
        elif inspect.ismethod(call := getattr(layer, "__call__", None)):  # noqa: B004
            pending.append(call)
        else:  # a class, or written in C
            places.append((getattr(layer, "__module__", None), getattr(layer, "__qualname__", type(layer))))
    return tuple(places), tuple(codes)


def hidden_functions(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """The functions in the closure of a wrapper that takes `*args`.

    If a decorator lacks `functools.wraps`, this is the only way to find what it decorated.
    """
    found: list[Callable[..., Any]] = []
    if inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_VARARGS:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                if inspect.isfunction(cell.cell_contents):
                    found.append(cell.cell_contents)
    return found


origins = Origins()


class Callback(NamedTuple):
    function: Callable[..., Any]
    priority: int
    label: str  # stable between processes, so that a retry can skip the callbacks that passed
    origin: Origin
    options: Mapping[str, Any]
    signature: Signature


class Handler(NamedTuple):
    """All the callbacks of one hook, and the policy that their options add up to."""

    hook: str
    aliases: tuple[str, ...]  # other hooks that it asks to handle
    callbacks: tuple[Callback, ...]  # as a job calls them: with stored args, for a result to store
    policy: Policy
    registered: tuple[Callback, ...]  # as they were given, which is how actions and filters call them

    @property
    def is_async(self) -> bool:
        """Whether all its callbacks are `async def`, so that its jobs need no thread."""
        return all(callback.signature.is_async for callback in self.registered)


class Declaration(NamedTuple):
    """A schedule as `recurring` was given it."""

    recurrence: Recurrence
    zoneless: str | None  # a crontab string that each site reads in its own time zone


class Naming:
    """How tasks are named and found. Django has a way of its own."""

    def name_task(self, function: Callable[..., Any]) -> str:
        return getattr(function, "__name__", "")

    def default_aliases(self, hook: str) -> tuple[str, ...]:
        """Hooks that are this task's too, unless another task has or asks for them."""
        return ()

    def import_handler(self, hook: str) -> Handler | None:
        """For a stored job whose hook has no handler yet."""
        return None


@dataclass
class Registry:
    handlers: dict[str, Handler] = field(default_factory=dict)
    schedules: dict[str, Declaration] = field(default_factory=dict)
    version: int = 0  # grows with every change

    # For each alias, the hooks that have asked for it. `handlers` has it too, with its task's handler.
    _askers: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    naming: Naming = field(default_factory=Naming)
    # By name, what registers another library's tasks and schedules. Each is given a hook that is wanted.
    sources: dict[str, Callable[[str], None]] = field(default_factory=dict)

    def discover(self, hook: str = "") -> Handler | None:
        """Have the sources register what is new to them. Returns the hook's handler."""
        for source in list(self.sources.values()):
            source(hook)
        return self.handlers.get(hook)

    def get(self, hook: str) -> Handler | None:
        """The hook's handler. The sources are asked only if it has none yet."""
        return self.handlers.get(hook) or self.discover(hook)

    def find(self, hook: str) -> Handler | None:
        """The handler for a stored job, which may have to be imported first."""
        return self.get(hook) or self.naming.import_handler(hook)

    def add(
        self,
        hook: str,
        function: Callable[..., Any],
        priority: int = PRIORITY,
        options: Mapping[str, object] | None = None,
        *,
        named: bool = False,
        signature: Signature | None = None,
    ) -> None:
        """Add a callback, in place of its earlier self if an app factory or a second import repeats it.

        `named` is for a task's or a schedule's own function, of which a hook has only one.
        """
        check_name(hook, "hook", HOOK_LIMIT)
        check_int(priority, "priority", -(2**63), 2**63)
        if not callable(function):
            raise InvalidInput(f"The callback for {hook!r} must be callable, not {type(function).__name__}")
        source = inspect.unwrap(function)
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise InvalidInput(f"The callback for {hook!r} is a generator, so calling it would run nothing")
        if hook.startswith(TASK_PREFIX):
            refuse_method(function)
        origin, checked = origins.of(function, priority), check_policy(options or {})
        before = self.callbacks(hook)
        same = next((old for old in before if (old.function, old.priority) == (function, priority)), None)
        kept = origins.remaining((old for old in before if old is not same), origin, named=named)
        if same is None:
            label = getattr(source, "__qualname__", type(source).__name__)
            signature = signature or Signature(function, getattr(source, "__name__", label))
            kept.append(Callback(function, priority, _unused_label(label, kept), origin, checked, signature))
        else:
            # It keeps its place, unless a factory is registering all its callbacks again in their order.
            again = origin.setups > same.origin.setups
            place = len(kept) if again and origins.several_apps else before.index(same)
            options = {**same.options, **checked}
            kept.insert(place, same._replace(origin=origin if again else same.origin, options=options))
        self.set(hook, kept)

    def earlier_selves(self, hook: str, function: Callable[..., Any]) -> list[Callback]:
        """The callbacks that this function would replace if it were added now as a task or a schedule."""
        origin = origins.of(function, PRIORITY)
        return [old for old in self.callbacks(hook) if origins.may_repeat(old.origin, origin)]

    def settle(self) -> None:
        """Drop the callbacks that a factory has registered again for the second app."""
        for hook in list(self.handlers):
            kept: list[Callback] = []
            for one in origins.settle(self.callbacks(hook)):
                kept.append(one._replace(label=_unused_label(one.label.rstrip("+"), kept)))
            if kept:  # an alias has none of its own
                self.set(hook, kept)

    def set(self, hook: str, callbacks: list[Callback]) -> None:
        policy = _policy_of(hook, callbacks)
        old, handler = self.handlers.get(hook), None
        if callbacks:
            registered = tuple(sorted(callbacks, key=lambda one: one.priority))
            for_jobs = tuple(one._replace(function=one.signature.run) for one in registered)
            aliases = (*_alias_hooks(hook, policy), *self.naming.default_aliases(hook))
            handler = Handler(hook, tuple(dict.fromkeys(aliases)), for_jobs, policy, registered)
            self._refuse_taken_names(handler)
            self._refuse_other_limits(handler)
            self.handlers[hook] = handler
        else:
            self.handlers.pop(hook, None)
            self.schedules.pop(hook, None)
        for alias in handler.aliases if handler else ():
            if hook not in self._askers[alias]:
                self._askers[alias].append(hook)
        for alias in [hook, *(old.aliases if old else ()), *(handler.aliases if handler else ())]:
            self._assign_alias(alias)
        self.version += 1

    def _refuse_taken_names(self, handler: Handler) -> None:
        given = _alias_hooks(handler.hook, handler.policy)
        for hook in handler.hook, *given:
            other = self.handlers.get(hook)
            if other is None or other.hook == handler.hook:
                continue
            if hook in (other.hook, *_alias_hooks(other.hook, other.policy)):
                name, one, two = (one.removeprefix(TASK_PREFIX) for one in (hook, other.hook, handler.hook))
                raise InvalidInput(f"The name {name!r} is given to both {one!r} and {two!r}. Drop one alias")

    def _refuse_other_limits(self, handler: Handler) -> None:
        tags = {one.owner: one.tag for one in handler.policy.limits if one.owner != handler.hook}
        for other, limit in self.limits() if tags else ():
            if other.hook != handler.hook and tags.get(limit.owner, limit.tag) != limit.tag:
                raise InvalidInput(
                    f"{other.hook.removeprefix(TASK_PREFIX)!r} has another limit named {limit.name!r}. Make "
                    "one Limit and give it to both tasks, or give each a name of its own"
                )

    def limits(self) -> list[tuple[Handler, TaskLimit]]:
        """Each task with each limit that it is under."""
        handlers = [handler for hook, handler in list(self.handlers.items()) if handler.hook == hook]
        return [(handler, limit) for handler in handlers for limit in handler.policy.limits]

    def limit_names(self) -> frozenset[str]:
        """Those by which a limit can be held."""
        return frozenset(name for _, limit in self.limits() for name in limit.names)

    def _assign_alias(self, alias: str) -> None:
        if self.callbacks(alias):
            return  # it has a handler of its own
        askers = [self.handlers[hook] for hook in self._askers.get(alias, ()) if self.callbacks(hook)]
        askers = [one for one in askers if alias in one.aliases]
        askers = [one for one in askers if alias in _alias_hooks(one.hook, one.policy)] or askers
        if len(askers) == 1:
            self.handlers[alias] = askers[0]
        else:  # with several, a guess could run the wrong one
            self.handlers.pop(alias, None)

    def own_hook(self, hook: str) -> str:
        """For an alias, the hook of its task. For any other hook, itself."""
        handler = self.handlers.get(hook)
        return handler.hook if handler else hook

    def hooks_of(self, hook: str) -> list[str]:
        """Every hook under which this one's task has jobs, its own first."""
        if (handler := self.handlers.get(hook)) is None:
            return [hook]
        return [handler.hook, *[one for one in handler.aliases if self.handlers.get(one) is handler]]

    def names_of(self, name: str) -> list[str]:
        """The names that share a pause with this task's or hook's name. A task's own is first."""
        return [hook.removeprefix(TASK_PREFIX) for hook in self.hooks_of(TASK_PREFIX + name)]

    def callbacks(self, hook: str) -> tuple[Callback, ...]:
        """An alias has none of its own."""
        handler = self.handlers.get(hook)
        return handler.registered if handler and handler.hook == hook else ()

    def dump_args(self, hook: str, args: Sequence[Any]) -> Sequence[Any]:
        """The stored form of a hook's positional args, by its first callback that has annotations."""
        for callback in self.callbacks(self.own_hook(hook)):
            if callback.signature.converters:
                return callback.signature.dump(args)
        return args

    def check_args(self, job: JobData, stored: Any) -> None:
        """Raise `Fail` if this job's handler could not be called with these stored args."""
        for callback in self.callbacks(self.own_hook(job.hook)):
            callback.signature.check(*(stored if job.spread else [stored]))

    def encode_args(self, job: JobData, args: Any) -> str:
        """New args for a stored job. Raises `InvalidInput` if its handler could not be called with them."""
        if job.spread and not isinstance(args, list | tuple):
            raise InvalidInput("The args of an event's or a schedule's run must be a list")
        self.find(job.hook)
        stored = list(self.dump_args(job.hook, args if job.spread else [args]))
        text = encode(stored if job.spread else stored[0])
        try:
            self.check_args(job, decode(text))
        except Fail as error:
            raise InvalidInput(str(error)) from None
        return text

    def result_converter(self, hook: str) -> Converter:
        """That of the hook's last callback whose return annotation needs a conversion."""
        converters = [callback.signature.result for callback in self.callbacks(self.own_hook(hook))]
        return next((one for one in reversed(converters) if one.converts), ANY)

    def load_result(self, hook: str, stored: Any) -> Any:
        return convert_result(self.result_converter(hook).load, stored)

    def is_async(self, hook: str) -> bool:
        handler = self.handlers.get(hook)
        return handler is not None and handler.is_async

    def policy(self, hook: str) -> Policy:
        handler = self.handlers.get(hook)
        return handler.policy if handler else DEFAULT


registry = Registry()


def _policy_of(hook: str, callbacks: list[Callback]) -> Policy:
    """What the callbacks' options add up to. Each reads keys and costs by its own signature."""
    options: dict[str, Any] = {}
    for callback in callbacks:
        options.update(callback.options)
        for name in callback.options.keys() & {"concurrency_key", "rate_key", "fair_key"}:
            options[name] = callback.signature.reader(name, options[name])
        if "limits" in callback.options:
            options["limits"] = [_as_read_by(callback.signature, limit) for limit in options["limits"]]
    if not options:
        return DEFAULT
    policy = Policy(**options)
    return replace(policy, limits=(*policy.own_limits(hook), *policy.limits))


def _as_read_by(signature: Signature, limit: TaskLimit) -> TaskLimit:
    return limit._replace(
        key=limit.key and signature.reader(f"The key of the limit {limit.name!r}", limit.key),
        cost=limit.cost and signature.reader(f"The cost of the limit {limit.name!r}", limit.cost),
    )


def _alias_hooks(hook: str, policy: Policy) -> list[str]:
    if policy.aliases and not hook.startswith(TASK_PREFIX):
        raise InvalidInput(f"aliases is an option of tasks, and {hook!r} is no task's hook")
    return [TASK_PREFIX + name for name in policy.aliases if TASK_PREFIX + name != hook]


def _unused_label(label: str, callbacks: list[Callback]) -> str:
    while any(one.label == label for one in callbacks):
        label += "+"
    return label


def refuse_method(function: Callable[..., Any]) -> None:
    """A job cannot supply the `self` or `cls` of a function that is written in a class."""
    source = inspect.unwrap(function, stop=inspect.ismethod)
    if not inspect.isfunction(source):
        return
    *scopes, _ = source.__qualname__.split(".")
    first = next(iter(signature_of(source).parameters), None)
    if scopes and scopes[-1] != "<locals>" and first in ("self", "cls"):
        raise InvalidInput(
            f"{source.__qualname__} is a method, and a job has no {first} to give it. Make it a "
            "staticmethod, or register a bound method outside the class, as in send = task(mailer.send)"
        )
