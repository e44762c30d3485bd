"""The pages about jobs (the list, the review inbox, failures, one job) and the forms that act on them."""

from datetime import timedelta
from typing import NamedTuple

from flask import abort, g, redirect, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.wrappers import Response

from pseudocron.admin import actions, jobs, operations
from pseudocron.admin.actions import Report
from pseudocron.admin.jobs import Filter, Job, Page, Reasons, version
from pseudocron.admin.timeline import timeline
from pseudocron.dashboard import layout
from pseudocron.model import lanes
from pseudocron.model.errors import JobNotFound
from pseudocron.monitor.display import mask_text
from pseudocron.runtime import Runtime

PAGE_SIZE = 25
SEARCH_TIME = 0.05  # seconds of searching per request; not a number of jobs, since stores differ in speed
GROUPED = 1000  # failed jobs that one page groups
RELATIVES = 20  # parents, and dependants, that a job's page lists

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


def stage(job: Job) -> str:
    """A text that changes whenever a job's page must be loaded again, and not just get a new progress bar."""
    return f"{version(job)}-{job.data.blockers}"


def chosen_filter() -> Filter:
    state, name, queue, text, error = (
        request.args.get(field, "").strip() for field in ("state", "name", "queue", "q", "error")
    )
    if state and state not in lanes.STATES:
        abort(400, f"A state is one of {', '.join(lanes.STATES)}.")
    # Text that was copied from a shortened line ends in an ellipsis.
    return Filter((state,) if state else tuple(lanes.STATES), name, queue, text.removesuffix("…"), error)


def _ids_in(parameter: str) -> list[str]:
    return request.args.get(parameter, "").split()[:PAGE_SIZE]


def _page(runtime: Runtime, where: Filter) -> Page:
    """A search that takes several requests carries the ids that it has found so far in `found`."""
    if by_id := jobs.get_job(runtime, where.text or ""):  # whichever tab it was pasted into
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
    if _is_past_the_end(page) and not (where.text or where.error):
        return redirect(layout.here(cursor=None))
    if not (where.text or where.queue or where.error):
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


def failures(runtime: Runtime) -> ResponseReturnValue:
    name = request.args.get("name", "").strip()
    page = jobs.find(runtime, Filter(("failed",), name), GROUPED, request.args.get("cursor") or None)
    if _is_past_the_end(page):
        return redirect(layout.here(cursor=None))
    return render_template("failures.html", page=page, name=name, groups=jobs.group_by_error(page))


def _found(job: Job | None) -> Job:
    if job is None:
        raise JobNotFound
    return job


def show(runtime: Runtime) -> str:
    job = _found(jobs.get_job(runtime, request.args.get("id", "")))
    imminent = job.state == "waiting" and job.run_at < layout.now(runtime) + timedelta(minutes=5)
    parents, parent_count = jobs.parents(runtime, job, RELATIVES)
    dependants = jobs.dependants(runtime, job, RELATIVES + 1)
    return render_template(
        "job.html",
        job=job,
        live=imminent or job.state == "running",
        stage=stage(job),
        gauge=gauge(job),
        reason=Reasons(runtime).of(job),
        timeline=timeline(runtime, job),
        parents=parents,
        more_parents=parent_count - len(parents),
        dependants=dependants[:RELATIVES],
        more_dependants=len(dependants) > RELATIVES,
    )


def live(runtime: Runtime) -> dict[str, object]:
    job_id = request.args.get("id", "")
    job = _found(jobs.get_jobs(runtime, [job_id]).get(job_id))
    reason = Reasons(runtime).of(job) if job.state == "waiting" else ""
    return {"stage": stage(job), "reason": reason, **gauge(job)._asdict()}


def change(runtime: Runtime) -> ResponseReturnValue:
    """Apply `action` to the jobs named by `id`, or begin `matching` on all that the page's filter finds."""
    form = request.form
    action = form.get("matching") or form.get("action", "")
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
    if (action == "delete" or len(versions) > 1) and "confirmed" not in form:
        found = jobs.get_jobs(runtime, list(versions))
        chosen = jobs.load_args(runtime, [found[job_id] for job_id in versions if job_id in found])
        back = layout.here(selected=" ".join(versions) if request.endpoint == "change-jobs" else None)
        return render_template("confirm_jobs.html", action=action, jobs=chosen, back=back)
    asked = actions.request(action, g.who, form.get("note", "").strip() or None)
    report = actions.act(runtime, asked, versions)
    gone = action == "delete" and report.done and request.endpoint == "change-job"
    return _report(runtime, report, "jobs" if gone else None)


def _report(runtime: Runtime, report: Report, to: str | None) -> Response:
    sentences = [] if report.handled == report.refused == 1 else [report.outcome]
    sentences += [f"{reason}." for reason in report.reasons[:1]] + report.caveats
    return layout.report(runtime, " ".join(sentences), ok=not report.refused and not report.caveats, to=to)


def _list_of(where: jobs.Filter) -> str:
    state = where.states[0] if len(where.states) == 1 else None
    return layout.link(
        "jobs", state=state, name=where.name, queue=where.queue, q=where.text, error=where.error
    )


def show_bulk(runtime: Runtime) -> ResponseReturnValue:
    found = actions.get(runtime, request.args.get("id", ""))
    if found.finished and found.confirmed:
        return _report(runtime, found.report, _list_of(found.where))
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
    if "confirmed" in request.form:
        actions.carry_out(runtime, bulk_id, g.who, BULK_TIME)
    else:
        actions.list_more(runtime, bulk_id, BULK_TIME)
    return redirect(layout.here(), 303)
