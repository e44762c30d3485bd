"""Reading jobs, running them and pausing them, and links into the dashboard."""

from collections.abc import Iterable
from uuid import UUID

from pseudocron.jobs import indexes, pauses, search
from pseudocron.jobs.job import Job
from pseudocron.model import lanes
from pseudocron.model.checks import Span, check_int, check_name, nearest, to_span
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import TASK_PREFIX, State
from pseudocron.model.policy import check_queue, check_unique
from pseudocron.model.record import SECOND
from pseudocron.runner.runner import one_off
from pseudocron.runtime import Runtime
from pseudocron.site import hosts
from pseudocron.site.registry import HOOK_LIMIT
from pseudocron.site.settings import READERS
from pseudocron.web import tokens
from pseudocron.web.loopback import PREFIX


def get_job(runtime: Runtime, id: str) -> Job | None:
    """The job with this id. None if it never existed, or was deleted or pruned."""
    if not isinstance(id, str):
        raise InvalidInput(f"A job's id is a string, not {type(id).__name__}")
    job = search.get_job(runtime, id)
    if job and runtime.process.releaser.is_callers(job.record.key):
        runtime.release_awaited(job.record)  # the request is polling for its own job
    return job


def _listed(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def check_states(state: str | Iterable[str] | None) -> list[str]:
    states = _listed(lanes.STATES if state is None else state)
    for one in states:
        if not isinstance(one, str) or one not in lanes.STATES:
            raise InvalidInput(
                f"Unknown state {one!r}.{nearest(str(one), lanes.STATES)} Use {', '.join(lanes.STATES)}"
            )
    return list(dict.fromkeys(states))


def find_jobs(
    runtime: Runtime,
    *,
    name: str | None = None,
    state: State | Iterable[State] | None = None,
    queue: str | None = None,
    unique: str | int | UUID | None = None,
    tag: str | None = None,
    text: str | None = None,
    limit: int = 100,
    cursor: str | None = None,
) -> search.Page:
    """Up to `limit` jobs that match all the filters, newest first.

    `name` is a task's or hook's, and finds the jobs under a task's aliases too. `state` is one state or
    several. `tag` is one of those given as `tags=`; only the jobs that have it are read. `text` is looked for
    in the id, name, unique key, args and error, and as a whole value in the meta. For the next page, pass the
    list's `cursor`, which is None after the last. Raises `InvalidInput` for an unknown state.
    """
    if not isinstance(text, str | None):
        raise InvalidInput(f"text must be a str, not {type(text).__name__}")
    return search.find_jobs(
        runtime,
        states=check_states(state),
        name=None if name is None else check_name(name, "name", HOOK_LIMIT),
        queue=None if queue is None else check_queue(queue),
        unique=None if unique is None else check_unique(unique),
        tag=None if tag is None else indexes.check_tag(tag),
        text=text or "",
        limit=check_int(limit, "limit", 1, 10_000_000),
        cursor=cursor,
    )


def run_due(runtime: Runtime, *, queues: Iterable[str] | None = None) -> int:
    """Run everything that is due in this process, and return how many attempts ran.

    Returns 0 if another runner has the run lock. `queues` limits the run, by default to the `queues` setting.
    """
    names = None if queues is None else [check_queue(one) for one in _listed(queues)]
    runtime.process.releaser.release_now()
    return one_off(runtime.services, threads=0 if hosts.threads_freeze({}) else None, queues=names).drain()


def pause(runtime: Runtime, name: str | None = None, *, queue: str | None = None) -> bool:
    """Start no more jobs of a task or hook, or of a queue, in any process. Running ones finish.

    Give either `name` or `queue`. False if it was paused already.
    """
    return _set_paused(runtime, name, queue, True)


def resume(runtime: Runtime, name: str | None = None, *, queue: str | None = None) -> bool:
    """Undo `pause`. False if it was not paused."""
    return _set_paused(runtime, name, queue, False)


def _set_paused(runtime: Runtime, name: str | None, queue: str | None, paused: bool) -> bool:
    if (name is None) == (queue is None):
        raise InvalidInput("Give either the name of a task or hook, or queue=")
    if queue is not None:
        return pauses.set_paused(runtime, "queue", check_queue(queue), paused)
    return pauses.set_paused(
        runtime, "hook", check_name(name, "name", HOOK_LIMIT).removeprefix(TASK_PREFIX), paused
    )


def spawn_cron(runtime: Runtime) -> bool:
    """Have the site's web processes start a run now, without waiting for it. False if nothing is due."""
    runtime.process.releaser.release_now()
    if not runtime.services.poller.rescue_and_poll(runtime.settings.queues, isolates=False).any:
        return False
    runtime.hint.set(0)
    runtime.notifier.notify()
    runtime.trigger.nudge()
    return True


def signed_link(runtime: Runtime, purpose: str, base_url: str | None, lifetime: Span) -> str:
    base = runtime.settings.base_url if base_url is None else READERS["base_url"](base_url, "base_url")
    token = tokens.issue(runtime, purpose, to_span(lifetime, "expires", zero=False) / SECOND)
    return f"{(base or '').rstrip('/')}{PREFIX}/{purpose}?token={token}"


def dashboard_link(runtime: Runtime, base_url: str | None = None, expires: Span = 900) -> str:
    """A link that signs in to the dashboard once, within `expires` (seconds or a timedelta).

    `base_url` is by default that setting. With neither, the link is only a path.
    """
    return signed_link(runtime, "sign-in", base_url, expires)
