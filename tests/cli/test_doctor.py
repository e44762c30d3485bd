"""`doctor` as the gate of a deploy."""

from dataclasses import replace

import pytest

from pseudocron import Limit, NeedsReview, current_job, on, task
from pseudocron.site.registry import registry


def deploy():
    for hook in list(registry.handlers):
        registry.set(hook, [])


def errors(cli, *options):
    return [one for one in cli.json("doctor", *options, code=1)["findings"] if one["level"] == "error"]


@pytest.fixture
def stored(local_cron):
    """A job of `trial` in each kind of wait, and a schedule."""

    @task(fair_key="plan")
    def trial(plan):
        if plan == "review":
            raise NeedsReview("Why?")
        if plan == "parent":
            current_job().map("parts", trial, [{"plan": "child"}])
        current_job().sleep("trial", 86_400)

    first, *_ = [trial.enqueue(plan) for plan in ("sleep", "review", "parent")]
    trial.using(after=first).enqueue("held")
    trial.using(delay=60).enqueue("delayed")
    local_cron.run_due()
    trial.enqueue_many([{"plan": "in line"}] * 2)
    trial.enqueue("ready")
    local_cron.schedule_task("trial", "daily", {"plan": "scheduled"}, key=7)
    deploy()


def test_a_renamed_task_is_an_error_until_it_has_the_alias(cli, stored, local_cron):
    task(name="free_trial")(lambda plan: None)
    (error,) = errors(cli)
    assert error["message"].startswith("There is no handler for trial (9 jobs, 1 schedule, such as ")
    assert local_cron.get_job(error["page"].removeprefix("job?id=")).id in error["message"]
    assert 'aliases=["trial"]' in error["advice"]
    assert cli("doctor", code=1).stdout.count("handler for") == 1
    deploy()
    task(name="free_trial", aliases=["trial"])(lambda plan: None)
    assert "The args of 9 jobs and 1 schedule fit" in cli("doctor").stdout


def test_args_that_no_longer_fit_are_an_error(cli, stored):
    task(name="free_trial", aliases=["trial"])(lambda plan, days: None)
    (error,) = errors(cli)
    assert "free_trial (9 jobs, 1 schedule, such as " in error["message"]
    assert "missing a required argument: 'days'" in error["message"]


def test_the_cause_quotes_no_args(cli, local_cron):
    @on("sync")
    def sync(logins): ...

    local_cron.schedule_single_event(1_900_000_000, "sync", [{"hunter2": "swordfish"}])
    deploy()

    @on("sync")
    def typed(logins: dict[str, int]): ...

    (error,) = errors(cli)
    assert "sync (1 event, such as sync)" in error["message"]
    assert error["message"].endswith("logins[…] must be int, not str.")


def test_edited_args_are_the_ones_that_count(cli, local_cron):
    job = task(name="mail")(lambda to: None).enqueue(to=1)
    job.cancel()
    deploy()
    task(name="mail")(lambda address: None)
    job.retry(args={"address": "ada@example.com"})
    cli("doctor")


@pytest.mark.parametrize("setting", [{"produce_only": True}, {"queues": ("web",)}])
def test_another_apps_work_is_no_error(cli, local_cron, monkeypatch, setting):
    local_cron.add_task_to_queue("billing.invoice", delay=60)
    assert errors(cli, "--ignore", "mail")
    cli("doctor", "--strict", "--ignore", "billing.*")
    monkeypatch.setattr(local_cron.runtime, "settings", replace(local_cron.runtime.settings, **setting))
    assert "billing.invoice" in cli("doctor").stdout


def test_a_bare_store_knows_no_code(shell, stored, sqlite_address):
    shell("doctor", "--store", sqlite_address.url, "--namespace", sqlite_address.namespace)


def test_status_lists_the_limits(cli, local_cron):
    task(name="call", limits=[Limit("partner", rate=(2, 60))])(lambda: None).enqueue()
    local_cron.run_due()
    assert "partner (shared by call): 1 of 2 started within 1 minute; open" in cli("status").stdout
    (limit,) = cli.json("status")["limits"]
    assert (limit["tasks"], limit["started"], limit["rate"], limit["full"]) == (["call"], 1, 2, False)


def test_a_cost_that_no_longer_fits_is_an_error(cli, local_cron):
    task(name="call", limits=[Limit("tokens", rate=(10, 60), cost="n")])(lambda n: n).using(delay=60).enqueue(
        11
    )
    assert "can never fit" in cli("doctor", code=1).stdout
