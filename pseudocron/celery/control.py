"""`app.control`: revoking tasks, and those questions of `inspect` that the store can answer."""

import logging
import signal as signals
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from celery import states
from celery.app import control
from celery.exceptions import TaskRevokedError
from celery.utils.functional import maybe_list

from pseudocron.celery import delivery, messages, records
from pseudocron.celery.errors import NotSupported
from pseudocron.celery.publishing import LIMITED
from pseudocron.celery.worker import HOSTNAME
from pseudocron.context import current_runtime
from pseudocron.jobs import actions, search
from pseudocron.jobs.job import Job
from pseudocron.jobs.transitions import Change
from pseudocron.model import lanes
from pseudocron.model.job import job_id
from pseudocron.site.registry import registry

_STOPS = (None, "SIGTERM", "TERM", "SIGKILL", "KILL", signals.SIGTERM, 9)


def _refuse(command: str) -> NoReturn:
    raise NotSupported(
        f"There are no Celery workers to take the command {command!r}. pseudocron can revoke tasks, and "
        "inspect them with active, reserved, scheduled, query_task, registered and ping"
    )


class Inspect(control.Inspect):
    """All of the site's processes answer as one worker."""

    def _request(self, command: str, **arguments: Any) -> Any:
        runtime = current_runtime()
        answer: object
        if command == "ping" and not runtime.settings.produce_only:
            runtime.store.lanes(lanes.RUNNERS)  # raises if the store is down
            answer = {"ok": "pong"}
        elif command == "registered" and not arguments["taskinfoitems"]:
            registry.discover()
            answer = sorted(name for name in self.app.tasks if not name.startswith("celery."))
        elif command in ("active", "reserved"):
            answer = [self._describe(job) for job in self._jobs(command)]
        elif command == "scheduled":
            answer = [
                {"eta": job.run_at.isoformat(), "priority": job.priority, "request": self._describe(job)}
                for job in self._jobs(command)
            ]
        elif command == "query_task":
            entries = self.app.backend.read([records.key_of("task", one) for one in arguments["ids"]])
            jobs = search.get_jobs(runtime, [job_id(entry.job) for entry in entries.values()]).values()
            found = [(_status(job), self._describe(job)) for job in jobs if not job.finished_at]
            answer = {facts["id"]: [status, facts] for status, facts in found}
        else:
            _refuse(command)
        if self.destination and HOSTNAME not in maybe_list(self.destination):
            return None
        return self._prepare([{HOSTNAME: answer}])

    def _jobs(self, status: str) -> list[Job]:
        state = "running" if status == "active" else "waiting"
        jobs = reversed(search.find_jobs(current_runtime(), states=[state], limit=10**9))
        return [job for job in jobs if _status(job) == status and _name(job) in self.app.tasks]

    def _describe(self, job: Job) -> dict[str, Any]:
        message = messages.unpack(_name(job), job.id, job.queue, job.args, job.meta, tagged=True)
        with suppress(*messages.UNREADABLE):
            messages.open_body(message, messages.accepted(self.app))
        return {
            "id": message.headers["id"],
            "name": _name(job),
            "type": _name(job),
            "args": message.payload[0],
            "kwargs": message.payload[1],
            "hostname": HOSTNAME,
            "delivery_info": message.delivery_info,
            "time_start": job.started_at and job.started_at.timestamp(),
        }


def _name(job: Job) -> str:
    return job.name.removesuffix(LIMITED)


def _status(job: Job) -> str:
    if job.state == "running":
        return "active"
    return "scheduled" if job.record.at > job.site.now() else "reserved"


class Control(control.Control):
    @property
    def inspect(self) -> Any:
        return partial(Inspect, app=self.app)

    def broadcast(self, command: str, *_: object, **__: object) -> NoReturn:
        _refuse(command)

    def ping(self, destination: Any = None, *_: object, **__: object) -> list[dict[str, Any]]:
        answer = self.inspect(destination=maybe_list(destination)).ping()
        return [answer] if answer else []

    def revoke(
        self,
        task_id: Any,
        destination: Any = None,
        terminate: bool = False,
        signal: Any = None,
        **options: object,
    ) -> Any:
        if terminate and signal not in _STOPS:
            raise NotSupported(f"pseudocron can terminate a task, but cannot send it the signal {signal!r}")
        runtime, backend = current_runtime(), self.app.backend
        error = backend.encode_result(TaskRevokedError("revoked"), states.REVOKED)
        results = {
            records.key_of("task", one): backend.encode_meta(one, error, states.REVOKED)
            for one in maybe_list(task_id)
        }
        stopping: dict[str, str] = {}

        def step(change: Change) -> None:
            for key, result in results.items():
                stopping[key] = records.revoke(change, key, result, backend.lifetime, terminate=terminate)

        delivery.write(list(results), step, follows_app=True)
        started = [key for key in stopping.values() if key]
        runtime.after_commit(partial(actions.follow_up, runtime, "cancel", started))
        for job in search.get_jobs(runtime, [job_id(key) for key in started]).values():
            if not registry.policy(job.hook).isolate:
                words = "Job %s (%s) runs in a thread, so it stops only at its next update_state"
                runtime.log(logging.WARNING, words, job.id, job.name)
        return [{HOSTNAME: {"ok": f"revoked {len(results)} task(s)"}}] if options.get("reply") else None
