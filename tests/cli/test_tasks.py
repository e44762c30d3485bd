"""task, and the commands that look after the queue."""

import csv
import io
from urllib.parse import parse_qs, urlsplit

import pytest

from pseudocron import Fail, NeedsReview, current_job, on
from pseudocron.admin import actions, jobs
from pseudocron.monitor.display import MASK
from pseudocron.web import tokens


@pytest.fixture
def calls():
    seen = []
    on("my_execute_task_greet")(seen.append)

    @on("my_execute_task_fail")
    def fail(args):
        current_job().step("first", lambda: {"token": "t0p"})
        raise Fail(args.get("why", "no"))

    @on("my_execute_task_ask")
    def ask(args):
        if not current_job().approval:
            raise NeedsReview("too large")
        seen.append(current_job().approval)

    return seen


pytestmark = pytest.mark.usefixtures("calls")


def test_add_passes_on_its_options(cli, local_cron, clock):
    parent = cli("task", "add", "greet", "--at", "2030-01-31T09:00+01:00").stdout.strip()
    options = f"--queue mail --priority -3 --delay 1h30m --max-attempts 2 --unique a --after {parent}".split()
    job = local_cron.get_job(cli("task", "add", "greet", "-", *options, input='{"n": 1}').stdout.strip())
    assert (job.args, job.queue, job.priority, job.max_attempts) == ({"n": 1}, "mail", -3, 2)
    assert job.run_at.timestamp() == clock() + 5400
    assert [one.run_at.isoformat() for one in job.blocked_by] == ["2030-01-31T08:00:00+00:00"]
    again = cli("task", "add", "greet", "--unique", "a")
    assert again.stdout.strip() == job.id
    assert "nothing was added" in again.stderr
    assert "not a time" in cli.error("task", "add", "greet", "--at", "noon", code=2)


def test_list_filters_and_formats(cli, local_cron):
    local_cron.add_task_to_queue("fail")
    local_cron.run_due()
    jobs = local_cron.add_tasks_to_queue("greet", [{"n": n} for n in range(600)], queue="mail")
    newest_first = [{"args": {"n": n}} for n in reversed(range(600))]
    assert cli.json("task", "list", "--name", "greet", "--fields", "args") == newest_first
    assert cli("task", "list", "--format", "count").stdout == "601\n"
    assert cli("task", "list", "--queue", "mail", "--format", "count").stdout == "600\n"
    assert cli("task", "list", "--state", "failed,done", "--field", "name").stdout == "fail\n"
    assert cli("task", "list", "--search", '"n":599', "--format", "ids").stdout == f"{jobs[-1].id}\n"
    table = cli("task", "list")
    assert len(table.stdout.splitlines()) == 51
    assert "--all" in table.stderr
    assert cli.json("task", "list", "--state", "review") == []
    assert "Did you mean 'failed'?" in cli.error("task", "list", "--state", "faild", code=2)


def test_text_stays_text_and_secrets_stay_hidden(cli, local_cron):
    args = {"why": "\x1b[2J\x9b\u202e", "password": "hunter2"}
    job = local_cron.add_task_to_queue("fail", args, unique="=SUM(A1)")
    local_cron.run_due()
    for words in (
        ["task", "list", "--fields", "all"],
        ["history", "--fields", "all"],
        ["task", "show", job.id],
    ):
        for form in ("table", "json", "csv")[: 2 if "show" in words else 3]:
            text = cli(*words, "--format", form).stdout
            assert text.replace("\n", "").isprintable()
            assert "hunter2" not in text and "t0p" not in text
    (row,) = csv.DictReader(io.StringIO(cli("task", "list", "--fields", "all", "--format", "csv").stdout))
    assert row["unique"] == "'=SUM(A1)"
    shown = cli.json("task", "show", job.id)
    assert shown["args"] == {**args, "password": MASK}
    assert shown["steps"] == [{"name": "first", "result": {"token": MASK}}]
    assert "Traceback" in shown["history"][0]["traceback"]
    assert cli.json("task", "show", job.id, "--reveal")["args"] == args


def test_a_refused_job_does_not_stop_the_others(cli, local_cron):
    failed, done = local_cron.add_task_to_queue("fail"), local_cron.add_task_to_queue("greet")
    local_cron.run_due()
    result = cli("task", "retry", done.id, "nonsense", failed.id, code=1)
    assert result.stdout == "1 job retried, 2 refused.\n"
    assert "its state is done" in result.stderr and "no job nonsense" in result.stderr
    assert failed.refresh().state == "waiting"
    assert "no job" in cli.error("task", "cancel", "0" * 24, code=1)


def test_bulk_actions_touch_only_what_matches(cli, local_cron):
    failed = local_cron.add_task_to_queue("fail")
    local_cron.run_due()
    later = local_cron.add_tasks_to_queue("greet", range(510), delay=60)
    cancelled = local_cron.add_task_to_queue("ask").cancel()
    assert cli("task", "run", "--name", "greet").stdout == "510 jobs made due.\n"
    assert cli("task", "retry", "--all").stdout == "1 job retried.\n"
    assert (failed.refresh().state, cancelled.refresh().state) == ("waiting", "cancelled")
    assert "Give either" in cli.error("task", "delete", code=2)
    assert "Give either" in cli.error("task", "delete", failed.id, "--all", code=2)
    assert "is empty" in cli.error("task", "delete", "--state", "waiting", "--name", "", "--yes", code=2)
    assert cli("task", "delete", "--state", "done", "--search", failed.id).stdout == "0 jobs deleted.\n"
    assert "only those that are" in cli.error("task", "retry", "--state", "done", code=1)
    assert "Delete 510 jobs? Add --yes" in cli.error("task", "delete", "--name", "greet", code=2)
    assert later[0].refresh().state == "waiting"
    assert cli("task", "delete", "--name", "greet", "--yes").stdout == "510 jobs deleted.\n"
    assert set(local_cron.find_jobs()) == {failed, cancelled}


def test_approve_and_reject(cli, local_cron, calls):
    yes, no = local_cron.add_tasks_to_queue("ask", [1, 2])
    assert cli("run").stdout == "Ran 2 attempts: 2 review.\n"
    cli("task", "approve", yes.id, "--data", '{"limit": 5}')
    cli("task", "reject", "--all", "--reason", "fraud")
    cli("run")
    assert calls == [{"limit": 5}]
    assert (no.refresh().state, no.error) == ("cancelled", "Rejected: fraud")


def test_run_keeps_to_its_queues_and_reports_failures(cli, local_cron, calls):
    for queue in "abc":
        local_cron.add_task_to_queue("greet", queue, queue=queue)
    assert cli("run", "--queues", "a,b", "--threads", 1, "--quiet").stdout == ""
    assert sorted(calls) == ["a", "b"]
    assert "Stopped early" in cli("run", "--max-time", 0).stdout
    local_cron.add_task_to_queue("fail")
    assert "1 error" in cli("run", "--strict", code=1).stdout
    assert cli("history", "--failures", "--field", "name").stdout == "fail\n"
    assert cli("history", "greet", "--limit", 2, "--field", "outcome").stdout == "done\ndone\n"


def test_pause_and_resume(cli, local_cron, calls):
    local_cron.add_task_to_queue("greet", 1)
    assert cli("pause", "greet").stdout == "Paused greet.\n"
    cli("pause", "--queue", "default")
    assert "Did you mean 'greet'?" in cli("pause", "gret").stderr
    assert len(cli.json("status")["paused"]) == 3
    assert cli("resume", "greet").stdout == "Resumed greet.\n"
    assert local_cron.run_due() == 0
    cli("resume", "--all")
    assert local_cron.run_due() == 1
    assert "Give either" in cli.error("pause", code=2)


def test_prune_keeps_failed_jobs(cli, local_cron, clock):
    local_cron.add_tasks_to_queue("greet", range(5))
    failed = local_cron.add_task_to_queue("fail")
    local_cron.run_due()
    assert cli("prune", "--keep", 3).stdout == "Pruned 2 jobs; 3 left in history.\n"
    clock.advance(120)
    assert cli("prune", "--older-than", "3m").stdout.startswith("Pruned 0")
    cli("prune", "--older-than", "1m")
    assert local_cron.find_jobs() == [failed]


def test_exit_codes_follow_health(cli, local_cron, clock):
    local_cron.add_task_to_queue("greet")
    assert "1 waiting" in cli("status").stdout
    clock.advance(3600)
    assert not cli.json("status", code=1)["ok"]
    worst = cli.json("doctor", code=1)["findings"][0]
    assert worst["level"] == "error"
    assert worst["advice"] in cli("doctor", code=1).stdout
    local_cron.add_task_to_queue("fail")
    cli("run")
    cli("doctor")
    cli("doctor", "--strict", code=1)


@pytest.mark.parametrize(("command", "purpose"), [("dashboard-link", "sign-in"), ("ping-url", "ping")])
def test_links_are_signed_for_one_purpose(cli, local_cron, command, purpose):
    link = urlsplit(cli(command, "--base-url", "https://example.com/shop/").stdout.strip())
    assert (link.netloc, link.path) == ("example.com", f"/shop/_pseudocron/{purpose}")
    runtime, (token,) = local_cron.runtime, parse_qs(link.query)["token"]
    assert tokens.read(runtime, purpose, token)
    assert not tokens.read(runtime, "monitor", token)
    assert tokens.read(runtime, "monitor", cli("monitor-token").stdout.strip())
    assert "must be a URL" in cli.error(command, "--base-url", "example.com", code=2)
    assert "--expires" in cli.error(command, "--expires", 0, code=2)


def test_a_bulk_action_counts_each_job_once_across_writes(cli, local_cron, monkeypatch):
    monkeypatch.setattr(actions, "PER_WRITE", 3)
    monkeypatch.setattr(jobs, "_PAGE", 4)
    first, *_ = local_cron.add_tasks_to_queue("greet", [{}] * 10, delay=60)
    local_cron.add_task_to_queue("greet", after=first)
    result = cli("task", "run", "--all", code=1)
    assert result.stdout == "10 jobs made due, 1 refused.\n"
    assert "waits for other jobs" in result.stderr


def test_a_group_of_failures_is_listed_and_retried(cli, local_cron):
    local_cron.add_tasks_to_queue(
        "fail", [{"why": f"SMTP {code} for {n}"} for n, code in enumerate([450, 450, 550])]
    )
    local_cron.run_due()
    groups = cli.json("task", "failures")
    assert [(one["pattern"], one["jobs"]) for one in groups] == [("SMTP 450 for …", 2), ("SMTP 550 for …", 1)]
    assert cli("task", "retry", "--group", groups[0]["group"]).stdout == "2 jobs retried.\n"


def test_list_the_runs_of_one_schedule(cli, local_cron, clock):
    for key in ("ada", "bob"):
        local_cron.schedule_task("greet", 60, key, key=key)
    clock.advance(60)
    local_cron.run_due()
    assert cli("task", "list", "--schedule", "greet:ada", "--field", "schedule").stdout == "greet:ada\n"
    assert cli("task", "list", "--schedule", "greet:ada", "--format", "count").stdout == "1\n"
