import signal

import pytest

from pseudocron import NeedsReview, PseudoCron, current_job, task
from pseudocron.admin import actions
from pseudocron.cli import tasks
from pseudocron.web import tokens


@pytest.fixture
def job(local_cron):
    @task
    def refund():
        raise NeedsReview("Over the limit")

    added = refund.enqueue()
    local_cron.run_due()
    return added


def test_a_version_refuses_a_job_that_has_changed(cli, local_cron, job, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    seen = cli.json("task", "show", job.id)["version"]
    cli("task", "approve", job.id, "--if-version", seen, "--data", '{"limit": 5}')
    local_cron.run_due()
    refusal = cli.error("task", "approve", job.id, "--if-version", seen, code=1)
    assert "it was approved by ada (command line); it has run again" in refusal
    (decision,) = cli.json("task", "show", job.id)["decisions"]
    assert (decision["decision"], decision["note"]) == ("Approved by ada (command line)", '{"limit":5}')
    assert "one job id" in cli.error("task", "approve", "--all", "--if-version", seen, code=2)
    assert "not a job's version" in cli.error("task", "approve", job.id, "--if-version", "", code=2)


def test_a_job_that_arrives_while_the_question_is_open_is_not_deleted(cli, local_cron, job, monkeypatch):
    late = []
    monkeypatch.setattr(tasks, "confirm", lambda _: late.append(local_cron.add_task_to_queue("refund")))
    assert cli("task", "delete", "--all").stdout == "1 job deleted.\n"
    assert local_cron.find_jobs() == late


@pytest.mark.parametrize("form", ["json", "csv"])
def test_an_error_comes_with_no_output(shell, tmp_path, form):
    shell.error("--store", f"sqlite:///{tmp_path}/none.db", "task", "list", "--format", form, code=3)


def test_a_revocation_and_decisions_survive_a_move_to_another_store(cli, local_cron, job, tmp_path):
    job.approve("checked")
    old = cli("monitor-token").stdout.strip()
    assert "--yes" in cli.error("revoke", code=2)
    cli("revoke", "--yes")
    new, target = cli("monitor-token").stdout.strip(), f"sqlite:///{tmp_path}/new.db"
    cli("copy-store", local_cron.runtime.settings.store, target)
    moved = PseudoCron(store=target, namespace=local_cron.runtime.settings.namespace).runtime
    assert [tokens.is_live(moved, tokens.read(moved, "monitor", one)) for one in (old, new)] == [False, True]
    assert [entry.text for entry in tasks.timeline(moved, job).entries if entry.kind == "decision"] == [
        "checked"
    ]


def test_show_has_the_log_and_meta(cli, local_cron):
    greet = task(name="greet")(lambda: current_job().log.warning("token=hunter2"))
    job = greet.using(meta={"tenant": 7}).enqueue()
    local_cron.run_due()
    shown = cli.json("task", "show", job.id)
    assert (shown["meta"], [line["message"] for line in shown["log"]]) == ({"tenant": 7}, ["token=••••••"])
    assert "WARNING" in cli("task", "show", job.id).stdout


@pytest.fixture
def waits(local_cron):
    added = task(name="order")(lambda: current_job().wait_for("paid", timeout=3600)).enqueue()
    local_cron.run_due()
    return added


def test_a_wait_is_timed_out_only_with_a_yes(cli, waits):
    for chosen in (waits.id, "--all"):
        assert "This times out the wait of 1 job" in cli.error("task", "run", chosen, code=2)
    assert cli("task", "run", waits.id, "--yes").stdout == "1 job made due. Timed out the wait of 1 job.\n"


def test_cancelling_a_wait_asks_a_person_and_not_a_script(cli, local_cron, waits, monkeypatch):
    assert "1 job cancelled. Ended the wait" in cli("task", "cancel", waits.id).stdout
    waits.retry()
    local_cron.run_due()
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda self: self.name == "<stdin>")
    assert "This ends the wait of 1 job" in cli("task", "cancel", waits.id, input="n\n", code=1).stderr
    assert waits.refresh().state == "waiting"


def test_send(cli, local_cron, waits):
    assert "It waits for the message paid." in cli("task", "send", waits.id, "payed").stderr
    assert "not JSON" in cli.error("task", "send", waits.id, "paid", "yes", code=2)
    assert "which ends the wait" in cli("task", "send", waits.id, "paid", '{"amount": 5}').stdout
    local_cron.run_due()
    assert waits.refresh().result == {"amount": 5}
    assert "its state is done" in cli.error("task", "send", waits.id, "paid", code=1)


def test_ctrl_c_says_how_many_went(cli, local_cron, monkeypatch):
    local_cron.add_tasks_to_queue("refund", [{}] * 10)
    apply_each = actions.actions.apply_each

    def interrupted(*args):
        results = apply_each(*args)
        signal.raise_signal(signal.SIGINT)
        return results

    monkeypatch.setattr(actions, "PER_WRITE", 4)
    monkeypatch.setattr(actions.actions, "apply_each", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = cli("task", "delete", "--all", "--yes", code=130)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (result.stdout, result.stderr) == ("4 jobs deleted.\n", "Stopped, with 6 jobs left alone.\n")
    assert len(local_cron.find_jobs()) == 6
