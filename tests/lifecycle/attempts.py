"""What a running job can do, in the product and in the model at once."""

from math import inf

from pseudocron import Fail, NeedsReview, Retry
from tests.lifecycle.runners import SLEEP, TIMED_OUT

WAITS = {SLEEP: 30, "paid": inf, "reply": 100}  # name: seconds


def _must_stop(world, job):
    return job.cancel_asked or world.clock() > job.started + world.model.option(job, "timeout", inf)


def _stop(model, job, failed):
    if job.cancel_asked:
        job.caught |= failed
        model.move(job, "cancelled")
    else:
        job.caught -= failed
        model.fail(job)


def _finish_step(job, failed, name, result):
    """The failures that the job has caught so far are stored with it."""
    job.steps[name], job.cut_offs = result, 0
    job.caught |= failed


def take_step(world, runner, fails, changed=False):
    """False if the job was stopped instead. With `changed`, a step that is stored gets another argument."""
    job, model, item = runner.job, world.model, runner.steps_taken
    runner.steps_taken += 1
    failed, is_stored = runner.failed, item in job.steps or item in job.caught
    changed = changed and is_stored
    taken = runner.step(item, fails, changed)
    if _must_stop(world, job):
        _stop(model, job, failed)
    elif changed and (item, item in job.steps) not in job.approved_steps:
        job.caught |= failed
        model.ask_about_step(job, (item, item in job.steps))
    elif is_stored:
        assert taken == (False, job.steps.get(item)), f"The stored step {item} gave {taken}: {job}"
        if item not in job.steps:
            failed.add(item)
        return True
    elif runner.stopping and model.allowed_attempts(job) > 1:
        job.caught |= failed
        model.interrupt(job)
    else:
        assert taken and taken[0], f"The step {item} was skipped, and gave {taken}: {job}"
        failed.add(item) if fails else _finish_step(job, failed, item, taken[1])
        return True
    assert taken is None, f"A job took a step when it should have stopped: {job}"
    world.follow(runner)
    return False


def _take_wait(world, runner, name):
    """False if the job left instead of getting past it."""
    job, model, now = runner.job, world.model, world.clock()
    failed = runner.failed
    taken = runner.suspend(name, WAITS[name])
    message = next((one for one in job.messages if one[0] == name), None)
    until = job.wait_until if job.wait == name and WAITS[name] < inf else now + WAITS[name]
    if _must_stop(world, job):
        _stop(model, job, failed)
    elif name not in job.steps and not message and now < until:
        job.caught |= failed
        model.suspend(job, name, until)
    else:
        if name not in job.steps:
            job.wait = None
            _finish_step(job, failed, name, None if name == SLEEP else TIMED_OUT)
            if message:
                job.messages.remove(message)
                job.steps[name] = message[1]
        assert taken == [job.steps[name]], f"The wait {name} gave {taken}: {job}"
        return True
    assert taken is None, f"A job got {taken} from the wait {name}, and should have left: {job}"
    world.follow(runner)
    return False


def end_attempt(world, runner, ending):
    job, model = runner.job, world.model
    # A job that wakes runs the same code, so it comes to the same wait first.
    wait = job.wait or (ending if ending in WAITS else None)
    if wait and not _take_wait(world, runner, wait):
        return None
    # An error that no step raised forgets the failures of this attempt.
    job.caught = job.caught | runner.failed if ending == "NeedsReview" else job.caught - runner.failed
    match "return" if ending in WAITS else ending:
        case "return":
            return world.succeed(runner)
        case "raise":
            model.interrupt(job) if runner.stopping else model.fail(job)
            runner.end_job(RuntimeError("it broke"))
        case "Fail":
            model.fail(job, for_good=True)
            runner.end_job(Fail("hopeless"))
        case "Retry":
            model.postpone(job, 30)
            runner.end_job(Retry(after=30))
        case "limited Retry":
            model.postpone(job, 10, limit=1)
            runner.end_job(Retry(after=10, limit=1))
        case "NeedsReview":
            model.ask(job)
            runner.end_job(NeedsReview("may I?"))
    return world.follow(runner)
