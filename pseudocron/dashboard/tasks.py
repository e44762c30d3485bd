"""The page of tasks, and the forms that pause and resume a task or a queue."""

from flask import abort, render_template, request
from flask.typing import ResponseReturnValue

from pseudocron.admin import operations, tasks
from pseudocron.dashboard import layout
from pseudocron.model.errors import WrongState
from pseudocron.runtime import Runtime

PAGE_SIZE = 25


def index(runtime: Runtime) -> str:
    text, start = request.args.get("q", "").strip(), layout.start()
    found, total = tasks.list_tasks(runtime, text, PAGE_SIZE, start)
    return render_template(
        "tasks.html", tasks=found, total=total, q=text, start=start, size=PAGE_SIZE, cap=tasks.COUNT_CAP
    )


def change(runtime: Runtime) -> ResponseReturnValue:
    form = request.form
    action, name = form.get("action"), form.get("name", "")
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
