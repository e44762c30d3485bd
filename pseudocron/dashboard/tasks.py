"""The page of tasks, and the forms that queue a job, pause and resume, and end a limit's hold."""

import secrets

from flask import abort, g, render_template, request
from flask.typing import ResponseReturnValue

from pseudocron.admin import limits, operations, queueing, tasks
from pseudocron.admin.reasons import Reasons
from pseudocron.dashboard import layout
from pseudocron.model.errors import InvalidInput, WrongState
from pseudocron.monitor.display import as_json, duration_words
from pseudocron.monitor.reading import Reading
from pseudocron.runtime import Runtime

PAGE_SIZE = 25


def index(runtime: Runtime) -> str:
    if (name := request.args.get("add")) and not g.get("read_only"):
        return _queue_form(name, secrets.token_hex(16))
    text, start = request.args.get("q", "").strip(), layout.start()
    sort = request.args["sort"] if request.args.get("sort") in tasks.SORTS else "name"
    reading = Reading(runtime)
    found, total = tasks.list_tasks(reading, text, PAGE_SIZE, start, sort)
    return render_template(
        "tasks.html",
        tasks=found,
        limits=limits.list_limits(reading, {task.name for task in found}),
        total=total,
        q=text,
        start=start,
        size=PAGE_SIZE,
        cap=tasks.COUNT_CAP,
        sort=sort,
        sorts=tasks.SORTS,
        duration=duration_words,
    )


def _require_task(name: str) -> None:
    if not queueing.is_handled(name):
        abort(404, f"This app has no task named {name}.")


def _queue_form(name: str, once: str, typed: str | None = None, problem: str = "") -> str:
    _require_task(name)
    parameters = queueing.parameters(name)
    if typed is None:
        # The values are left out, so that the form cannot be sent with one that nobody chose.
        lines = ",\n".join(f"  {as_json(one.name)}: " for one in parameters or () if one.required)
        typed = f"{{\n{lines}\n}}" if lines else "{}"
    return render_template(
        "queue_job.html", name=name, once=once, parameters=parameters, typed=typed, problem=problem
    )


def _queue(runtime: Runtime, name: str) -> ResponseReturnValue:
    once, typed, back = request.form["once"], request.form.get("args", ""), layout.here(add=None)
    _require_task(name)
    reasons = Reasons(runtime)
    try:
        job = queueing.queue_job(runtime, name, queueing.read_json(typed.strip() or "{}"), once, delay=0)
    except queueing.AlreadyQueued as repeat:
        return layout.report(runtime, f"{repeat}.", job=repeat.job_id, to=back)
    except InvalidInput as error:
        return _queue_form(name, once, typed, str(error).removesuffix(".")), 400
    if why := reasons.of(job):
        text = f"A job of {name} was added, but cannot start yet. {why}."
        return layout.report(runtime, text, ok=False, job=job.id, to=back)
    return layout.report(runtime, f"A job of {name} is queued.", job=job.id, to=back)


def change(runtime: Runtime) -> ResponseReturnValue:
    form = request.form
    action, name = form.get("action"), form.get("name", "")
    if action == "queue":
        return _queue(runtime, name)
    if action == "end-hold":
        return layout.report(runtime, operations.end_hold(runtime, name))
    if action == "pause":
        if "confirmed" not in form:
            reach = operations.reach(runtime, name, layout.COUNT_CAP)
            return render_template("confirm_pause.html", name=name, reach=reach)
        changed = operations.pause(runtime, "hook", name)
        return layout.report(runtime, f"Paused {name}." if changed else f"{name} was paused already.")
    if action != "resume":
        abort(400, "The form names no action that a task has.")
    kind = "queue" if form.get("kind") == "queue" else "hook"
    try:
        changed = operations.resume(runtime, kind, name, form.get("version", ""))
    except WrongState as error:
        return layout.report(runtime, f"{error}.", ok=False)
    words = f"Resumed {name}." if changed else f"{name} was resumed already."
    if kind == "hook" and (queue := tasks.paused_queue(runtime, name)):
        return layout.report(runtime, f"{words} Its queue {queue} is still paused.", ok=False)
    return layout.report(runtime, words)
