"""Health after a deploy: what it removed is named at once, and what it mended goes."""

import pytest

from pseudocron import PseudoCron, task
from pseudocron.admin.reasons import Reasons
from pseudocron.jobs import status
from pseudocron.monitor.health import check
from pseudocron.runner.lease import Lease
from pseudocron.site.registry import registry

HOOK = "my_execute_task_fetch"


async def on_loop(): ...


def in_thread(): ...


def declare(function, **options):
    registry.set(HOOK, [])
    if "my_execute_task_other" not in registry.handlers:
        task(name="other")(in_thread)
    return function and task(name="fetch", **options)(function)


def problems(cron):
    return {one.check: one for one in check(cron.runtime).findings if one.level != "ok"}


@pytest.mark.parametrize("overlap", [0, 30])
def test_a_handler_that_a_deploy_removed_is_named_at_once(local_cron, sqlite_address, clock, overlap):
    fetch = declare(in_thread)
    fetch.enqueue()
    left = fetch.using(queue="other").enqueue()
    clock.advance(900)
    deployed = PseudoCron(clock=clock, **sqlite_address.settings)
    clock.advance(overlap)
    local_cron.run_due(queues=["default"])
    declare(None)
    clock.advance(5)
    ((name, found),) = problems(deployed).items()
    assert (name, found.level) == ("unhandled", "warning")
    assert "no handler for fetch" in found.message
    assert "ran 5 seconds ago, so a deploy may have removed it" in found.advice
    assert "no handler" in Reasons(deployed.runtime).of(left)
    clock.advance(600)
    assert problems(deployed)["unhandled"].level == "error"


def test_a_hook_is_not_named_while_the_worker_that_may_have_run_it_lives(local_cron, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another-host")
        lease = Lease(local_cron.runtime, "worker", 1, 30)
    lease.acquire()
    fetch = declare(in_thread)
    fetch.enqueue()
    local_cron.run_due()
    fetch.enqueue()
    declare(None)
    assert not problems(local_cron)
    lease.release()
    assert set(problems(local_cron)) == {"unhandled"}


NOTES = {
    "blocks": lambda site: status.note_blocked_loop(site, "0" * 24, HOOK),
    "computes": lambda site: status.note_computing(site, HOOK, 2.5),
    "no process": lambda site: status.note_no_process(site, "A job process ended"),
}


@pytest.mark.parametrize(
    ("note", "function", "options"),
    [
        ("blocks", in_thread, {}),
        ("blocks", on_loop, {"isolate": True}),
        ("blocks", None, {}),
        ("computes", on_loop, {"isolate": True}),
        ("computes", None, {}),
        ("no process", on_loop, {}),
    ],
)
def test_a_warning_goes_with_the_declaration_that_caused_it(local_cron, note, function, options):
    declare(on_loop, **({"isolate": True} if note == "no process" else {}))
    NOTES[note](local_cron.runtime)
    assert problems(local_cron)
    declare(function, **options)
    assert not problems(local_cron)


@pytest.mark.parametrize("note", ["blocks", "computes"])
def test_a_warning_goes_once_a_later_job_does_not_renew_it(local_cron, clock, note):
    fetch = declare(on_loop)
    NOTES[note](local_cron.runtime)
    for wait, stays in (30, True), (31, False):
        clock.advance(wait)
        assert problems(local_cron)
        fetch.enqueue()
        local_cron.run_due()
        assert bool(problems(local_cron)) == stays


def test_the_end_of_the_job_that_blocked_mends_nothing(local_cron, clock):
    job = declare(on_loop).enqueue()
    status.note_blocked_loop(local_cron.runtime, job.id, HOOK)
    clock.advance(300)
    local_cron.run_due()
    assert set(problems(local_cron)) == {"event-loop"}


def test_without_the_apps_code_a_warning_stays(local_cron):
    for note in NOTES.values():
        note(local_cron.runtime)
    assert sum(one.level == "warning" for one in check(local_cron.runtime).findings) == 3
