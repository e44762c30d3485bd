"""Celery's result backend, on the store."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from celery import exceptions, states
from celery.app import backends
from celery.backends.base import BaseBackend
from celery.result import ResultSet, result_from_tuple
from kombu.exceptions import EncodeError

from pseudocron.args.values import MAX_BYTES, TOO_BIG
from pseudocron.celery import chords, delivery, records, waiting
from pseudocron.celery.records import Entry, key_of
from pseudocron.context import current_runtime
from pseudocron.model.record import FOREVER, SECOND

Meta = dict[str, Any]

_OWN_TABLE = "django-db"


class Backend(BaseBackend):
    supports_native_join = True
    supports_result_compression = True

    def __init__(self, app: Any, **options: Any) -> None:
        super().__init__(app, **options)
        self.lifetime = int(self.expires * SECOND) if self.expires else FOREVER
        self.sent_in_transaction: deque[str] = deque(maxlen=100)  # keys; Celery has a backend for each thread
        self._was_configured = bool(app.conf.result_backend)
        # Without it, beat runs `cleanup` each night.
        self.supports_autoexpire = app.conf.result_backend != _OWN_TABLE

    def as_uri(self, include_password: bool = False) -> str:
        return "pseudocron://"

    @cached_property
    def _table(self) -> Any:
        """The backend of django-celery-results, if the app had that. Its admin and code read those rows."""
        return (
            None if self.supports_autoexpire else backends.by_name(_OWN_TABLE, self.app.loader)(app=self.app)
        )

    def cleanup(self) -> None:
        if self._table:
            self._table.cleanup()

    # Writing. Celery calls one of the first three once a task's function has ended.

    def mark_as_done(self, task_id: str, *args: Any, **options: Any) -> None:
        _note_end(task_id)
        super().mark_as_done(task_id, *args, **options)

    def mark_as_failure(self, task_id: str, *args: Any, **options: Any) -> None:
        _note_end(task_id)
        super().mark_as_failure(task_id, *args, **options)

    def mark_as_retry(self, task_id: str, *args: Any, **options: Any) -> None:
        _note_end(task_id)
        super().mark_as_retry(task_id, *args, **options)

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any = None,
        request: Any = None,
        **options: Any,
    ) -> Any:
        try:
            value = self.encode_meta(task_id, result, state, traceback, request)
        except EncodeError as error:
            if self._was_configured:
                raise
            # With no backend, a task could return anything. It still succeeds, and a reader gets the error.
            state = states.FAILURE
            value = self.encode_meta(task_id, self.encode_result(error, state), state)
        key = key_of("task", task_id)
        delivery.write(
            [key], partial(records.set_result, key=key, state=state, value=value, lifetime=self.lifetime)
        )
        if self._table:
            self._table._store_result(task_id, result, state, traceback, request=request, **options)
        if (current := delivery.current.get()) and current.finishing:
            current.results[key] = state, value
        elif current and task_id == current.headers.get("id") and state != states.STARTED:
            current.attempt.check()  # `update_state` is where a task in a thread can be terminated
        return result

    def encode_meta(
        self, task_id: str, result: Any, state: str, traceback: Any = None, request: Any = None
    ) -> str | bytes:
        meta = self._get_result_meta(result, state, traceback, request) | {"task_id": str(task_id)}
        if "args" in meta:  # with `result_extended`; they may be large, or have come pickled
            with suppress(EncodeError):
                return self._encode_within_limit(meta)
            meta |= {"args": request.get("argsrepr"), "kwargs": request.get("kwargsrepr")}
        return self._encode_within_limit(meta)

    def _encode_within_limit(self, value: object) -> str | bytes:
        encoded: str | bytes = self.encode(value)
        if len(encoded) > MAX_BYTES:
            raise EncodeError(f"The result {TOO_BIG}.")
        return encoded

    def _forget(self, task_id: str) -> None:
        key = key_of("task", task_id)
        delivery.write([key], partial(records.forget_result, key=key))
        if self._table:
            self._table.forget(task_id)

    # Reading.

    def read(self, keys: list[str]) -> dict[str, Entry]:
        runtime, current = current_runtime(), delivery.finishing()
        found, now = runtime.store.get(keys, payloads=False), runtime.now()
        entries = {key: records.read_entry(found.get(key), now) for key in keys}
        unwritten = current.results if current else {}
        for key in entries.keys() & unwritten.keys():
            entries[key].set_value(*unwritten[key])
        return entries

    def meta_of(self, entry: Entry) -> Meta:
        return self.decode_result(entry.value) if entry.text else {"status": states.PENDING, "result": None}

    def _get_task_meta_for(self, task_id: str) -> Meta:
        [entry] = self.read([key_of("task", task_id)]).values()
        waiting.let_start(entry)
        return self.meta_of(entry)

    def task_result_exists(self, task_id: str) -> bool:
        return any(entry.text for entry in self.read([key_of("task", task_id)]).values())

    def wait_for_pending(
        self, result: Any, callback: Any = None, propagate: bool = True, **options: Any
    ) -> Any:
        [(_, meta)] = waiting.until_ready(self, [result.id], waiting.ancestors([result]), **options)
        result._maybe_set_cache(meta)
        return result.maybe_throw(propagate=propagate, callback=callback)

    def iter_native(self, result: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        ids = [one.id for one in result.results if not isinstance(one, ResultSet)]
        yield from ((one.id, one.results) for one in result.results if isinstance(one, ResultSet))
        yield from waiting.until_ready(self, ids, waiting.ancestors([result, *result.results]), **options)

    def get_many(
        self, task_ids: Iterable[str], max_iterations: int | None = None, **options: Any
    ) -> Iterator[tuple[str, Meta]]:
        """Celery gives `max_iterations` only to read those that are ready now."""
        if not max_iterations:
            yield from waiting.until_ready(self, task_ids, [], **options)
            return
        with suppress(exceptions.TimeoutError):
            yield from waiting.until_ready(self, task_ids, [], timeout=0)

    # Groups and chords.

    def _save_group(self, group_id: str, result: Any) -> Any:
        key, value = key_of("group", group_id), self._encode_within_limit(result.as_tuple())
        delivery.write(
            [key], partial(records.set_result, key=key, state="", value=value, lifetime=self.lifetime)
        )
        if self._table:
            self._table.save_group(group_id, result)
        return result

    def _delete_group(self, group_id: str) -> None:
        key = key_of("group", group_id)
        delivery.write([key], partial(records.forget_result, key=key))
        if self._table:
            self._table.delete_group(group_id)

    def _restore_group(self, group_id: str) -> Meta | None:
        [entry] = self.read([key_of("group", group_id)]).values()
        return {"result": result_from_tuple(self.decode(entry.value), self.app)} if entry.text else None

    def apply_chord(self, header_result_args: tuple[str, Any], body: Any, **_: object) -> None:
        """Only a header with groups inside needs to be kept, for the shape of its results."""
        group_id, results = header_result_args
        # Any other sequence is lazy, and Celery sends its first tasks before it has made the last.
        if type(results) is list and any(isinstance(one, ResultSet) for one in results):
            chords.set_shape(
                group_id, self._encode_within_limit(self.app.GroupResult(group_id, results).as_tuple())
            )

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        chords.resize(group_id, size=chord_size)

    def add_to_chord(self, group_id: str, result: Any) -> None:
        chords.resize(group_id, added=1)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: object) -> None:
        if request.group and request.id:
            value = self._encode_within_limit([request.id, self.encode_result(result, state)])
            chords.count_part(self.app, request, state, value)


def _note_end(task_id: str) -> None:
    if (current := delivery.current.get()) and task_id == current.headers.get("id"):
        current.finishing = True
