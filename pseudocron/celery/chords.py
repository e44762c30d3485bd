"""Counting the parts of a chord, and the job that calls its body.

A part is counted by its id, in the write that ends its job. The write that completes the count also queues
the job that joins the results, and that job's own outcome sends the body. So the body is sent exactly once.
If a part has failed, the parts are kept, and the body is still sent if a person retries that part.
"""

from functools import lru_cache, partial
from typing import Any

from celery import Task, maybe_signature, states
from celery.exceptions import ChordError
from celery.result import result_from_tuple
from kombu import serialization
from kombu.exceptions import OperationalError
from msgspec.structs import replace

from pseudocron.args.values import decode, encode
from pseudocron.celery import delivery, messages, records
from pseudocron.celery.records import UNFINISHED, Entry, key_of, read_entry
from pseudocron.context import current_runtime
from pseudocron.jobs import enqueue
from pseudocron.jobs.options import hook_of
from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.errors import StoreError
from pseudocron.model.job import ON_ABORT, JobData
from pseudocron.model.record import Body, to_body

JOIN_TASK = "pseudocron.celery.join"

_LAST = 2**31  # the index of a part that has none


class Join(Body):
    """The args of the job that joins a chord."""

    group: str
    secret_body: list[str]  # the dashboard masks a key like this
    last: dict[str, Any]  # of the request of the last part
    failed: bool = False


class Chord(Body):
    size: int | None = None  # Celery knows it only just before it sends the last part
    added: int = 0  # by `add_to_chord`
    returned: int = 0
    failed: int = 0
    joined: str = ""  # SUCCESS or FAILURE, once a job has been queued for that
    join: tuple[JobData, Join] | None = None  # that job, as the latest part to return would have it


class Part(Entry):
    index: int = _LAST


class Place(Body):
    """Under a part's id. The part itself is under its number, so that all can be read without a list."""

    number: int | None = None
    failed: bool = False


_read_chord = records.lenient_reader(Chord)
_read_part = records.lenient_reader(Part)
_read_place = records.lenient_reader(Place)


def _get(change: Change, group_id: str) -> Chord:
    return _read_chord(change.get(key_of("chord", group_id)), change.now)


def _put(change: Change, key: str, body: Body) -> None:
    change.put(key, lanes.EXPIRING, change.now + UNFINISHED, to_body(body))


def set_shape(group_id: str, value: str | bytes) -> None:
    key = key_of("shape", group_id)
    step = partial(records.set_result, key=key, state="", value=value, lifetime=UNFINISHED)
    delivery.write_with_next_task([key], step)


def _save(change: Change, group_id: str, chord: Chord) -> bool:
    """True if this has completed it, and has queued the job that joins it."""
    outcome = states.FAILURE if chord.failed else states.SUCCESS
    is_complete = chord.size is not None and chord.returned >= chord.size + chord.added
    join = chord.join if is_complete and chord.joined not in (outcome, states.SUCCESS) else None
    if join:
        chord.joined, failed = outcome, bool(chord.failed)
        # A failure calls the app's error callbacks in the job itself, so that job runs at most once.
        job = replace(join[0], created=change.now, max_attempts=int(failed))
        enqueue.stage(change, job, enqueue.draft(job, [to_body(replace(join[1], failed=failed))]))
    _put(change, key_of("chord", group_id), chord)
    return join is not None


def resize(group_id: str, size: int | None = None, added: int = 0) -> None:
    def step(change: Change) -> bool:
        chord = _get(change, group_id)
        chord.size, chord.added = chord.size if size is None else size, chord.added + added
        return _save(change, group_id, chord)

    delivery.write_with_next_task([key_of("chord", group_id)], step)


def count_part(app: Any, request: Any, state: str, value: str | bytes) -> None:
    group_id, failed = request.group, state in states.PROPAGATE_STATES
    part = Part(index=_LAST if request.group_index is None else request.group_index)
    part.set_value(state, value)
    join, place_key = _joining_job(app, request), key_of("place", group_id, request.id)

    def step(change: Change) -> bool:
        chord, place = _get(change, group_id), _read_place(change.get(place_key), change.now)
        if place.number is None:
            place.number, chord.returned = chord.returned, chord.returned + 1
            if not change.repeat:
                change.assume_absent([key_of("part", group_id, place.number)])
        elif failed or not place.failed:
            return False  # only a success may replace a failure
        chord.failed, chord.join, place.failed = chord.failed + failed - place.failed, join, failed
        change.get(part_key := key_of("part", group_id, place.number))
        _put(change, part_key, part)
        _put(change, place_key, place)
        return _save(change, group_id, chord)

    delivery.write([key_of("chord", group_id), place_key], step)


def _joining_job(app: Any, request: Any) -> tuple[JobData, Join]:
    current = delivery.current.get()
    # The body has come in this part's message, so that message's serializer can write it.
    serializer = serialization.registry.type_to_name.get(current and current.content_type)
    content_type, encoding, text = serialization.dumps(request.chord, serializer or app.conf.task_serializer)
    last = {"id": str(request.id), "root_id": request.root_id and str(request.root_id)}
    last["delivery_info"] = {"priority": (request.delivery_info or {}).get("priority")}
    job = JobData(hook_of(JOIN_TASK), 0, app.conf.task_default_queue)
    if current:  # the body is to get what the part has, such as its tenant and language
        data = current.attempt.claim.data
        meta = decode(data.meta or "{}")
        job.meta = encode({name: meta[name] for name in meta.keys() - {messages.META_KEY, ON_ABORT}})
        job.queue, job.priority, job.context = data.queue, data.priority, data.context
    return job, Join(str(request.group), messages.to_text(text, content_type, encoding), last)


def join(app: Any, args: dict[str, Any]) -> None:
    """The handler of `JOIN_TASK`. As in a worker, the last part to return is the parent of what it sends."""
    task = _stand_in(app)
    task.push_request(called_directly=False, **args["last"])
    try:
        with delivery.all_with_outcome(app):
            task(app, args)
    finally:
        task.pop_request()


@lru_cache(maxsize=16)
def _stand_in(app: Any) -> Any:
    task = type("Join", (Task,), {"name": JOIN_TASK, "run": staticmethod(_join)})()
    task.bind(app)
    return task


def _join(app: Any, args: dict[str, Any]) -> None:
    site, backend, group_id = current_runtime(), app.backend, args["group"]
    body = maybe_signature(messages.from_text(args["secret_body"], messages.accepted(app)), app=app)
    keys = [key_of("chord", group_id), key_of("shape", group_id)]
    found, now = site.store.get(keys), site.now()
    chord, shape = _read_chord(found.get(keys[0]), now), read_entry(found.get(keys[1]), now)
    if chord.joined != (states.FAILURE if args.get("failed") else states.SUCCESS):
        return  # a person has retried the part that failed, and another job joins the chord
    part_keys = [key_of("part", group_id, number) for number in range(chord.returned)]
    found = site.store.get(part_keys)
    parts = sorted((_read_part(found.get(key), now) for key in part_keys), key=lambda part: part.index)
    try:
        returned = [_unpack(backend, part) for part in parts]
        results = [result for _, result in returned]
        if shape.text:
            header = result_from_tuple(backend.decode(shape.value), app)
            results = header.join_native(timeout=app.conf.result_chord_join_timeout)
        body.delay(results)
    except (StoreError, OperationalError):
        raise  # the job is retried
    except Exception as error:
        reason = error if isinstance(error, ChordError) else ChordError(f"Callback error: {error!r}")
        backend.chord_error_from_stack(body, reason)
        return
    keys += part_keys + [key_of("place", group_id, task_id) for task_id, _ in returned]

    def delete(change: Change) -> None:
        for key in keys:
            change.delete(key)

    delivery.write(keys, delete)


def _unpack(backend: Any, part: Part) -> tuple[str, Any]:
    if not part.text:
        raise ChordError("The result of a part has expired")
    task_id, result = backend.decode(part.value)
    if part.state in states.PROPAGATE_STATES:
        cause = backend.exception_to_python(result)
        raise ChordError(f"Dependency {task_id} raised {cause!r}") from cause
    return task_id, result
