"""What a running job can do, in the product and in the model at once."""

from math import inf

from pseudocron import Fail, NeedsReview, Retry
from tests.lifecycle.maps import Map, call_map, follow_map
from tests.lifecycle.runners import SLEEP, TIMED_OUT

EITHER = "paid or reply"
WAITS = {SLEEP: 30, "paid": inf, "reply": 100, EITHER: 100}  # name: seconds


def _must_stop(world, job):
    return job.cancel_asked or world.clock() > job.started + world.model.option(job, "timeout", inf)


def _stop(model, job, failed):
    job.caught |= failed  # neither a cancel nor a time limit forgets a failure
    if job.cancel_asked:
        model.move(job, "cancelled")
    else:
        model.fail(job)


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
        job.caught |= failed
        failed.add(item) if fails else job.finish_step(item, taken[1], failed)
        return True
    assert taken is None, f"A job took a step when it should have stopped: {job}"
    world.follow(runner)
    return False


def take_wait(world, runner, name):
    """False if the job left instead of getting past it."""
    job, model, now = runner.job, world.model, world.clock()
    failed = runner.failed
    taken = runner.suspend(name, WAITS[name])
    message = next((one for one in job.messages if one[0] in name.split(" or ")), None)
    until = job.wait_until if job.wait == name and WAITS[name] < inf else now + WAITS[name]
    if _must_stop(world, job):
        _stop(model, job, failed)
    elif name not in job.steps and not message and now < until:
        job.caught |= failed
        model.suspend(job, name, until)
    else:
        if name not in job.steps:
            job.wait = None
            job.finish_step(name, None if name == SLEEP else TIMED_OUT, failed)
            if message:
                job.messages.remove(message)
                job.steps[name] = message if name == EITHER else message[1]
        assert taken == [job.steps[name]], f"The wait {name} gave {taken}: {job}"
        return True
    assert taken is None, f"A job got {taken} from the wait {name}, and should have left: {job}"
    world.follow(runner)
    return False


def _take_map(world, runner, call):
    """False if the job left instead of getting past it."""
    job, failed, expected = runner.job, runner.failed, None
    call = job.maps.get(call.name, call)
    taken = call_map(world, runner, call)
    if _must_stop(world, job):
        _stop(world.model, job, failed)
    else:
        expected = follow_map(world, failed, job, call)
    assert taken == expected, f"The map {call.name} gave {taken}, and should have given {expected}: {job}"
    if not taken:
        world.follow(runner)
    return bool(taken)


def _get_past(world, runner, ending):
    """A job that wakes runs the same code, so it comes to the same wait first."""
    job = runner.job
    if (name := job.wait or job.failed_map) in job.maps and not _take_map(world, runner, job.maps[name]):
        return False
    if job.wait:
        return take_wait(world, runner, job.wait)
    if isinstance(ending, Map):
        return ending.name == name or _take_map(world, runner, ending)
    return ending not in WAITS or take_wait(world, runner, ending)


def end_attempt(world, runner, ending):
    job, model = runner.job, world.model
    if not _get_past(world, runner, ending):
        return None
    # An error that no step raised forgets the failures of this attempt.
    job.caught = job.caught | runner.failed if ending == "NeedsReview" else job.caught - runner.failed
    match "return" if isinstance(ending, Map) or ending in WAITS else ending:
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
        case "hold":
            name = next((limit.name for limit in model.limits.of(job)), None)
            model.limits.hold(name, 30)
            model.postpone(job, 30)
            runner.end_job(Retry(after=30, hold=world.tasks[name].name if name in world.tasks else name))
        case "limited Retry":
            model.postpone(job, 10, limit=1)
            runner.end_job(Retry(after=10, limit=1))
        case "NeedsReview":
            model.ask(job)
            runner.end_job(NeedsReview("may I?"))
    return world.follow(runner)
