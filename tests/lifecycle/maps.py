"""What the manual says a map does, in the product and in the model at once."""

from math import inf
from typing import NamedTuple

from tests.lifecycle.job import args_and_options, modelled


class Map(NamedTuple):
    name: str
    task: str
    accounts: str  # one child for each
    options: dict
    catches: bool  # a `ChildFailed`


def call_map(world, runner, call):
    """What the map gave, or None if the job left instead."""
    many = [args_and_options(account, call.options)[0] for account in call.accounts]
    task = world.tasks[call.task].using(**args_and_options("", call.options)[1])
    return runner.map(call.name, task, many, call.catches)


def follow_map(world, runner_failed, job, call):
    """Do it in the model. Returns what the product should have given."""
    model, name = world.model, call.name
    if name not in job.maps:
        job.maps[name], job.children[name], job.run_again = call, _new_children(world, job, call), False
    children = job.children[name]
    failed = job.steps.get(name, [child.id for child in children if child.state != "done"])
    if any(child.id not in model.jobs for child in children):
        job.caught |= runner_failed
        return model.fail(job, for_good=True)
    if name not in job.steps:
        has_ended = all(child.has_ended for child in children)
        is_cancelling = any(child.cancel_asked and not child.has_ended for child in children)
        if failed and job.run_again and not is_cancelling:
            job.run_again = has_ended = False
            for child in [model.jobs[one] for one in failed]:
                if child.has_ended:
                    model.retry(child)
        if not has_ended:
            job.caught |= runner_failed
            return model.suspend(job, name, inf)
        job.wait, job.failed_map, job.run_again = None, None, False
        job.finish_step(name, failed, runner_failed)
    if failed and not call.catches:
        del job.steps[name]
        job.failed_map = name
        job.caught -= runner_failed
        return model.fail(job, for_good=True)
    return ("failed", failed) if failed else ("results", [child.result for child in children])


def _new_children(world, parent, call):
    known = {child.id for child in parent.all_children}
    stored = [child for child in world.cron.get_job(parent.id).children if child.id not in known]
    accounts = "".join(child.args["account"] for child in stored)
    assert accounts == call.accounts, f"{call} gave the children {stored}: {parent}"
    children = [
        modelled(world.model, child.id, call.task, account, call.options)
        for child, account in zip(stored, call.accounts, strict=True)
    ]
    for child in children:
        child.mapped_by, child.tags, child.meta = parent, parent.tags + child.tags, parent.meta | child.meta
        world.model.add(child)
    return children
