"""The part of the audit that looks at parents and their children."""

from collections import defaultdict

from tests.chaos.players import CHILDREN, FAILING_CHILD


def check_families(jobs, gathered, stopped, report):
    """`gathered` has what each map returned, and `stopped` the parents that a person cancelled or deleted."""
    children = defaultdict(list)
    for job in jobs.values():
        children[job.parent_id].append(job)
    for job in jobs.values():
        if job.name.endswith("parent") and job.state == "done":
            report.checked["parents"] += 1
            for problem in _check_map(job, children[job.id], gathered[job.id]):
                yield f"Job {job.id} {problem}"
    for parent in stopped:
        report.checked["stopped parents"] += 1
        yield from _check_stopped(parent, children)


def _check_map(parent, found, gathered):
    children = sorted(found, key=lambda child: child.args["place"])
    if [child.args["place"] for child in children] != list(range(CHILDREN)) or parent.children != children:
        yield f"has the children {children}, and lists {parent.children}"
    if gathered != {",".join(str(child.result) for child in children)}:
        yield f"got {gathered} from its map"
    for child in children:
        if (child.tags, child.meta) != (parent.tags, parent.meta):
            yield f"has not passed its tags and meta to {child.id}"
        should_fail = parent.name == "unlucky parent" and child.args["place"] == FAILING_CHILD
        if child.data.decisions != should_fail:
            yield f"has retried its child {child.id} {child.data.decisions} times"
    if parent.name == "unlucky parent" and not any("ChildFailed" in one.traceback for one in parent.history):
        yield "went on although a child had failed"


def _check_stopped(parent, children):
    if len(children[parent]) not in (0, CHILDREN):
        yield f"Job {parent} has {len(children[parent])} children"
    for child in children[parent]:
        if child.state != "cancelled":
            yield f"Job {child.id} is {child.state}, although its parent {parent} was stopped"
        yield from _check_stopped(child.id, children)
