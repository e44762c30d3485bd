"""The pages about jobs (the list, the review inbox, failures, one job) and the forms that act on them."""

import json
import re
from typing import NamedTuple
from urllib.parse import quote_plus

from flask import abort, g, redirect, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.wrappers import Response

from pseudocron.admin import actions, editing, family, jobs, messages, operations, queueing
from pseudocron.admin.actions import Report
from pseudocron.admin.effects import Forecast, foresee
from pseudocron.admin.failures import Groups
from pseudocron.admin.jobs import Filter, Job, Page
from pseudocron.admin.reasons import Reasons
from pseudocron.admin.timeline import timeline
from pseudocron.dashboard import layout
from pseudocron.model import lanes
from pseudocron.model.errors import InvalidInput, JobNotFound, WrongState
from pseudocron.model.record import SECOND, digest
from pseudocron.monitor.display import mask_text
from pseudocron.runtime import Runtime

PAGE_SIZE = 25
SEARCH_TIME = 0.05  # seconds of searching per request; not a number of jobs, since stores differ in speed
GROUPS = 100  # on one page of failures; each takes 30 characters of an address, and servers limit those
GROUPED = 100_000  # failed jobs that one page counts, over as many requests as that takes
DEPENDANTS = 20  # that a job's page lists
ASKED_ATTEMPTS = 10  # older ones that a job's page shows in full, on request
EDITABLE = 80_000  # bytes of args in a form, which leaves room under the limit for a request

BULK_TIME = 0.5  # seconds of work to a request, so that the page can show progress


class Gauge(NamedTuple):
    fraction: float | None  # None if the total is unknown
    words: str


def _format_amount(number: float) -> str:
    return f"{number:,.2f}".rstrip("0").rstrip(".")


def gauge(job: Job) -> Gauge:
    if not job.progress:
        return Gauge(None, "No progress reported")
    done, total, message = job.progress
    count = f"{_format_amount(done)} of {_format_amount(total)}" if total else _format_amount(done)
    fraction = min(max(done / total, 0), 1) if total else None
    return Gauge(fraction, f"{count} · {mask_text(message)}" if message else count)


def stage(job: Job, reason: str, now: int) -> str:
    """A text that changes whenever a job's page must be read again."""
    # Its relatives start and stop without a write to it, and "a minute ago" does not stay true.
    period = 5 if job.data.blockers or job.data.awaits_children else 60
    return digest(str(job.record.rev), reason, str(now // (period * SECOND)))[:16]


def chosen_filter() -> Filter:
    state, name, queue, text, error = (
        request.args.get(field, "").strip() for field in ("state", "name", "queue", "q", "error")
    )
    if state and state not in lanes.STATES:
        abort(400, f"A state is one of {', '.join(lanes.STATES)}.")
    # Text that was copied from a shortened line ends in an ellipsis.
    text = text.removesuffix("…")
    states = (state,) if state else tuple(lanes.STATES)
    exact = {field: request.args.get(field, "") for field in ("schedule", "tag", "children_of", "parents_of")}
    return Filter(states, name, queue, text, error, **exact)


def _ids_in(parameter: str) -> list[str]:
    return request.args.get(parameter, "").split()[:PAGE_SIZE]


def _page(runtime: Runtime, where: Filter) -> Page:
    """A search that takes several requests carries the ids that it has found so far in `found`."""
    # An id is found whichever tab it was pasted into, but not from inside a group that lacks it.
    if not where.is_group and (by_id := jobs.get_job(runtime, where.text or "")):
        return Page([by_id])
    ids = _ids_in("found")[: PAGE_SIZE - 1]
    stored = jobs.get_jobs(runtime, ids)
    earlier = [stored[job_id] for job_id in ids if job_id in stored]
    cursor = request.args.get("onward") or request.args.get("cursor") or None
    page = jobs.find_within(runtime, where, PAGE_SIZE - len(earlier), cursor, SEARCH_TIME)
    page[:] = jobs.load_args(runtime, list(dict.fromkeys(earlier + page)))
    page.searched += max(request.args.get("searched", 0, type=int), 0)
    return page


def _is_past_the_end(page: Page) -> bool:
    """Whether a page after the first is empty, as when its last job has been dealt with."""
    return not page and not page.cursor and bool(request.args.get("cursor"))


def index(runtime: Runtime) -> ResponseReturnValue:
    where = chosen_filter()
    page, counts, go_on = _page(runtime, where), {}, None
    if _is_past_the_end(page) and not (where.text or where.is_group):
        return redirect(layout.here(cursor=None))
    if not where.reads_jobs:
        counts = operations.counts(runtime, layout.COUNT_CAP, name=where.name)
    if page.cursor and len(page) < PAGE_SIZE:
        go_on = layout.here(
            onward=page.cursor, found=" ".join(job.id for job in page), searched=page.searched
        )
    return render_template(
        "jobs.html",
        where=where,
        state=request.args.get("state", "").strip(),
        page=page,
        go_on=go_on,
        counts=counts,
        selected=_ids_in("selected"),
        actions=[one for one, states in actions.STATES.items() if any(job.state in states for job in page)],
        reason=Reasons(runtime).of,
        gauge=gauge,
    )


def review(runtime: Runtime) -> ResponseReturnValue:
    page = _page(runtime, Filter(("review",)))
    if _is_past_the_end(page):
        return redirect(layout.here(cursor=None))
    return render_template("review.html", page=page)


def _groups(runtime: Runtime, name: str) -> Groups:
    """A count that takes several requests carries a job's id and the count of each group in `found`."""
    counts = dict(re.findall(r"([0-9a-f]{24})\.([0-9]{1,9})", request.args.get("found", ""))[:GROUPS])
    stored = jobs.get_jobs(runtime, list(counts))
    earlier = [(stored[one], int(count)) for one, count in counts.items() if one in stored]
    cursor, onward = request.args.get("cursor") or None, request.args.get("onward")
    if sum(job.state == "failed" for job, _ in earlier) < len(counts):
        onward = None  # a job that stood for its group has been dealt with, so the count starts again
    groups = Groups(runtime, name, onward or cursor, earlier if onward else (), GROUPS)
    groups.read(SEARCH_TIME)
    if groups.cursor and not (cursor or onward):
        groups.sample()
    return groups


def failures(runtime: Runtime) -> ResponseReturnValue:
    name = request.args.get("name", "").strip()
    groups, go_on = _groups(runtime, name), None
    if not groups.counted and request.args.get("cursor"):
        return redirect(layout.here(cursor=None))
    if groups.cursor and not groups.is_full and groups.counted < GROUPED:
        found = " ".join(f"{group.job.id}.{group.count}" for group in groups.largest_first)
        go_on = layout.here(onward=groups.cursor, found=found)
    return render_template("failures.html", name=name, groups=groups, go_on=go_on)


def _found(job: Job | None) -> Job:
    if job is None:
        raise JobNotFound
    return job


def show(runtime: Runtime, problem: str = "") -> str:
    """`problem` is what is wrong with the message that was typed."""
    job = _found(jobs.get_job(runtime, request.args.get("id", "")))
    if "edit" in request.args and job.state in actions.STATES["retry"] and not g.read_only:
        return _edit_form(job)
    dependants, reason = jobs.dependants(runtime, job, DEPENDANTS + 1), Reasons(runtime).of(job)
    children = family.tally(runtime, family.children_of(runtime, job))
    jobs.load_args(runtime, children.listed)
    return render_template(
        "job.html",
        job=job,
        stage=stage(job, reason, runtime.now()),
        gauge=gauge(job),
        reason=reason,
        awaited=messages.awaited(job, runtime.now()),
        problem=problem,
        timeline=timeline(runtime, job),
        asked=request.args.getlist("attempt", type=int)[:ASKED_ATTEMPTS],
        parent=jobs.get_jobs(runtime, [job.parent_id]).get(job.parent_id) if job.parent_id else None,
        parents=family.tally(runtime, family.parents_of(runtime, job)),
        children=children,
        dependants=dependants[:DEPENDANTS],
        more_dependants=len(dependants) > DEPENDANTS,
    )


def live(runtime: Runtime) -> dict[str, object]:
    job_id = request.args.get("id", "")
    job = _found(jobs.get_jobs(runtime, [job_id]).get(job_id))
    reason = Reasons(runtime).of(job) if job.state == "waiting" else ""
    return {"stage": stage(job, reason, runtime.now())}


def _edit_form(job: Job, typed: str | None = None, problem: str = "") -> str:
    if typed is None and len(job.encoded_args) <= EDITABLE:
        text = editing.editable(job)
        typed = text if len(quote_plus(text)) + 3 * text.count("\n") <= EDITABLE else None  # sent as CR LF
    return render_template(
        "edit_job.html",
        job=job,
        typed=typed,
        problem=problem,
        unchecked="" if editing.can_check(job) else editing.UNCHECKED,
        parameters=None if job.data.spread else queueing.parameters(job.name),
    )


def _edit(runtime: Runtime) -> ResponseReturnValue:
    job, typed = _found(jobs.get_job(runtime, request.args.get("id", ""))), request.form.get("args", "")
    try:
        seen = request.form.get(f"version-{job.id}", "")
        report = editing.retry(runtime, job, queueing.read_json(typed), g.who, seen)
    except InvalidInput as error:
        return _edit_form(job, typed, str(error).removesuffix(".")), 400
    if report.refused and job.state in actions.STATES["retry"]:
        return _edit_form(job, typed, report.reasons[0]), 409
    return _report(runtime, report, layout.link("job", id=job.id))


def change(runtime: Runtime) -> ResponseReturnValue:
    """Apply `action` to the jobs named by `id`, or begin `matching` on all that the page's filter finds."""
    form = request.form
    action = form.get("matching") or form.get("action", "")
    if action == "send":
        return _send(runtime)
    if action == "edit":
        return _edit(runtime)
    if action not in actions.STATES:
        abort(400, "The form names no action that a job has.")
    if "matching" in form:
        return redirect(
            layout.link("bulk", id=actions.begin(runtime, action, chosen_filter(), BULK_TIME).id), 303
        )
    versions = {job_id: form.get(f"version-{job_id}", "") for job_id in form.getlist("id")}
    if not versions:
        return layout.report(runtime, "Select at least one job first.", ok=False)
    if not all(versions.values()):
        abort(400, "That form is out of date. Nothing was changed. Load the page again.")
    if "confirmed" not in form and (question := _question(runtime, action, list(versions))):
        return question
    asked = actions.request(action, g.who, _note() or None)
    report = actions.act(runtime, asked, versions)
    gone = action == "delete" and report.done and request.endpoint == "change-job"
    return _report(runtime, report, "jobs" if gone else None)


def _note() -> str:
    return request.form.get("note", "").strip()


def _question(runtime: Runtime, action: str, ids: list[str]) -> str | None:
    """The page that asks first, unless the action is a plain one on one job."""
    found = jobs.get_jobs(runtime, ids)
    chosen = [found[job_id] for job_id in ids if job_id in found]
    forecast = Forecast().add(foresee(runtime, chosen, action).values(), action)
    if chosen and forecast.refused == len(chosen):
        return None  # each refusal gives its own reason
    in_list = request.endpoint == "change-jobs"
    lacks_note = in_list and action in actions.TAKE_A_NOTE  # the list has no field for one
    if not (action == "delete" or len(ids) > 1 or forecast.must_ask or lacks_note):
        return None
    return render_template(
        "confirm_jobs.html",
        action=action,
        jobs=jobs.load_args(runtime, chosen),
        forecast=forecast,
        back=layout.here(selected=" ".join(ids) if in_list else None),
    )


def _send(runtime: Runtime) -> ResponseReturnValue:
    form, job = request.form, _found(jobs.get_job(runtime, request.args.get("id", "")))
    try:
        value = json.loads(form.get("value", "").strip() or "null")
    except (ValueError, RecursionError) as error:
        return show(runtime, f"This is not JSON: {error}. Strings need double quotes."), 400
    try:
        sentences = messages.send(
            runtime, job, form.get("message", ""), value, g.who, form.get(f"version-{job.id}", "")
        )
    except InvalidInput as error:
        return show(runtime, f"{error}."), 400
    except WrongState as error:
        return layout.report(runtime, f"{error}.", ok=False)
    return layout.report(runtime, " ".join(sentences), ok=len(sentences) == 1)


def _report(runtime: Runtime, report: Report, to: str | None, left: int = 0) -> Response:
    """`left` is how many jobs a bulk action had not come to when it was stopped."""
    sentences = [] if report.handled == report.refused == 1 else [report.outcome]
    sentences += [actions.stopped_words(left)] if left else []
    sentences += [f"{reason}." for reason in report.reasons[:1]] + report.caveats
    return layout.report(runtime, " ".join(sentences), ok=not report.refused and not report.caveats, to=to)


def _list_of(where: jobs.Filter) -> str:
    state = where.states[0] if len(where.states) == 1 else None
    narrowed = {name: value for name, value in where._asdict().items() if name not in ("states", "text")}
    return layout.link("jobs", state=state, q=where.text, **narrowed)


def show_bulk(runtime: Runtime) -> ResponseReturnValue:
    found = actions.get(runtime, request.args.get("id", ""))
    if found.finished and found.confirmed:
        return _report(runtime, found.report, _list_of(found.where), found.total - found.report.handled)
    if found.stopped:
        return layout.report(runtime, "Stopped. Nothing was changed.", to=_list_of(found.where))
    sample = [] if found.confirmed else list(jobs.get_jobs(runtime, found.sample).values())
    return render_template(
        "bulk.html",
        bulk=found,
        action=found.report.action,
        jobs=jobs.load_args(runtime, sorted(sample, key=lambda job: found.sample.index(job.id))),
        back=_list_of(found.where),
    )


def continue_bulk(runtime: Runtime) -> Response:
    bulk_id = request.args.get("id", "")
    if "stop" in request.form:
        actions.stop(runtime, bulk_id)
    elif "confirmed" in request.form:
        actions.carry_out(runtime, bulk_id, g.who, BULK_TIME, _note())
    else:
        actions.list_more(runtime, bulk_id, BULK_TIME)
    return redirect(layout.here(), 303)
