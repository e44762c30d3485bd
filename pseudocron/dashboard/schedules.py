"""The page of schedules and events, and the actions on them."""

import re

from flask import abort, redirect, render_template, request
from flask.typing import ResponseReturnValue

from pseudocron.admin import operations, schedules
from pseudocron.admin.reasons import Reasons
from pseudocron.admin.schedules import Item
from pseudocron.dashboard import layout
from pseudocron.model.errors import InvalidInput, WrongState
from pseudocron.model.job import TASK_PREFIX
from pseudocron.runtime import Runtime

PAGE_SIZE = 50


def index(runtime: Runtime) -> ResponseReturnValue:
    text, start = request.args.get("q", "").strip(), layout.start()
    only_paused, after = bool(request.args.get("paused")), _position(request.args.get("after", ""))
    found, onward = schedules.search_schedules(runtime, text, only_paused, PAGE_SIZE, start, after)
    if start and not found.items:
        return redirect(layout.here(start=None))
    paused = operations.paused(runtime)
    return render_template(
        "schedules.html",
        found=found,
        onward=onward and f"{onward[0]}-{onward[1]}",
        searched=schedules.SEARCHED,
        only_paused=only_paused,
        wider_pauses=bool(paused),
        q=text,
        start=start,
        size=PAGE_SIZE,
        reason=Reasons(runtime).of,
        pause_version=lambda item: paused.get(operations.Pause.of("hook", item.hook), ""),
    )


def _position(text: str) -> schedules.Position | None:
    found = re.fullmatch(r"([0-9]{1,16})-([a-z0-9:-]{1,100})", text)
    return (int(found[1]), found[2]) if found else None


def change(runtime: Runtime) -> ResponseReturnValue:
    action, ref, version = (request.form.get(field, "") for field in ("action", "ref", "version"))
    if action not in ("run", "pause", "resume", "delete") or not ref.isprintable():
        abort(400, "The form names no schedule, or no action that a schedule has.")
    try:
        if action == "run":
            return _run_now(runtime, ref, version)
        item = schedules.check(runtime, ref, version)
        if action != "resume" and "confirmed" not in request.form:
            return _confirmation(runtime, action, item)
        if action == "delete":
            schedules.delete(runtime, ref)
            return layout.report(runtime, f"Deleted {item.name}.")
        past = "paused" if action == "pause" else "resumed"
        if not schedules.set_paused(runtime, ref, action == "pause", request.form.get("pause", "")):
            return layout.report(runtime, f"{item.name} was {past} already.")
        if action == "resume" and item.held_by:
            text = f"Resumed {item.name}. {schedules.still_held(runtime, item.held_by)}."
            return layout.report(runtime, text, ok=False)
        return layout.report(runtime, f"{past.capitalize()} {item.name}.")
    except (InvalidInput, WrongState) as error:
        return layout.report(runtime, f"{str(error).removesuffix('.')}.", ok=False)


def _run_now(runtime: Runtime, ref: str, version: str) -> ResponseReturnValue:
    reasons = Reasons(runtime)
    job = schedules.run_now(runtime, ref, version)
    if why := reasons.of(job):
        text = f"A run of {job.name} was added, but cannot start yet. {why}."
        return layout.report(runtime, text, ok=False, job=job.id)
    return layout.report(runtime, f"A run of {job.name} is queued.", job=job.id)


def _confirmation(runtime: Runtime, action: str, item: Item) -> str:
    reach = operations.reach(runtime, item.hook.removeprefix(TASK_PREFIX), layout.COUNT_CAP)
    return render_template("confirm_schedule.html", action=action, item=item, reach=reach)
