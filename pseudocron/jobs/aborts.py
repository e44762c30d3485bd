"""Following up a job that ended with no word from its handler: it was cancelled, expired or killed.

If such a job's meta names a task under `ON_ABORT`, the write that ends it also queues a job of that task.
That job has the same args and queue, and the facts in its meta. This needs nothing of the app, so it also
holds for a command that has only the store.
"""

from pseudocron.args.values import decode, encode
from pseudocron.jobs import attachments
from pseudocron.jobs.transitions import Change, waiting_lane
from pseudocron.model.job import KEY, ON_ABORT, TASK_PREFIX, JobData, job_id
from pseudocron.model.record import new_id, to_body

ABORTED = "aborted"  # the key of the facts


def follow(change: Change) -> None:
    stored = change.store.get(list(change.aborted))
    for key, (record, data, state) in change.aborted.items():
        meta = decode(data.meta)
        if not isinstance(name := meta.pop(ON_ABORT, None), str):
            continue
        facts = {"id": job_id(key), "name": data.name, "state": state, "error": data.error}
        meta[ABORTED] = facts | {"started": bool(data.started)}
        new = JobData(TASK_PREFIX + name, change.now, data.queue, data.priority)
        new.meta, new.context = encode(meta), data.context
        args = attachments.read_new_args(change.store, data) or stored.get(key, record).payload
        change.put(
            KEY + new_id(), waiting_lane(new, new.created, change.now), new.created, to_body(new), args
        )
