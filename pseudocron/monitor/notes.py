"""The health checks of what runners have noted about a task, each shown only while it may still be true."""

from collections.abc import Iterator

from pseudocron.jobs import search, status
from pseudocron.jobs.status import Note
from pseudocron.model.policy import FREE_CUT_OFFS
from pseudocron.model.record import SECOND
from pseudocron.monitor.display import link
from pseudocron.monitor.reading import Finding, Reading, name_of, span
from pseudocron.runner import stats
from pseudocron.site.registry import registry

_RENEWED_AFTER = 60 * SECOND  # a runner repeats a note no more often than its line in the log


def findings(reading: Reading) -> Iterator[Finding]:
    for note in status.recent_notes(reading.runtime.store, reading.now):
        if _is_removed(reading, note):
            continue
        name, ago = name_of(note.hook), span(reading.now - note.at)
        policy = registry.policy(note.hook)
        if note.kind == "no-process":
            message = f"Isolated jobs run in threads, since no process could be started {ago} ago."
            advice = f"{note.reason}. The next job process that starts clears this."
            yield Finding("isolation", "warning", message, advice)
        elif note.kind == "computes" and not policy.isolate_is_set and not _ran_since(reading, note, note.at):
            message = (
                f"A job of {name} computed for {note.reason} in a web worker {ago} ago, which slows pages."
            )
            yield Finding("isolation", "warning", message, "Give its task `isolate=True`.")
        elif note.kind == "blocks-loop" and _may_block(reading, note):
            message = (
                f"A job of {name} ({note.reason}) blocked the event loop {ago} ago, holding up the rest."
            )
            advice = "Give its blocking call to `asyncio.to_thread`, or make its handler a plain `def`."
            yield Finding("event-loop", "warning", message, advice)
        elif note.kind == "cut-off" and not policy.isolate:
            job = search.get_job(reading.runtime, note.reason)
            if job and job.data.cut_offs >= FREE_CUT_OFFS and job.state not in ("done", "cancelled"):
                message = (
                    f"Shutdowns have cut off a job of {name} ({job.id}) {job.data.cut_offs} times in a row."
                )
                advice = "Give its task `isolate=True`, or split its work into steps."
                yield Finding("isolation", "error", message, advice, link("job", id=job.id))


def _is_removed(reading: Reading, note: Note) -> bool:
    """Whether the app no longer has what the note is about. Without the app's handlers, we cannot tell."""
    handlers = dict(registry.handlers)
    if not handlers or reading.runtime.settings.produce_only:
        return False
    if note.kind == "no-process":
        return not any(handler.policy.isolate for handler in handlers.values())
    return note.hook not in handlers and not reading.taken_lately([note.hook])


def _ran_since(reading: Reading, note: Note, since: int) -> bool:
    """Whether an attempt has ended late enough to renew the note, and has not done so."""
    return stats.last_ended(reading.runtime, [note.hook]).get(note.hook, 0) > since + _RENEWED_AFTER


def _may_block(reading: Reading, note: Note) -> bool:
    if (handler := registry.handlers.get(note.hook)) and (handler.policy.isolate or not handler.is_async):
        return False
    # The job that blocked may go on for long afterwards, and its own end shows no change.
    job = search.get_job(reading.runtime, note.reason)
    if job and job.state == "running":
        return True
    ended = job.record.at if job and job.finished_at else 0
    return not _ran_since(reading, note, max(note.at, ended))
