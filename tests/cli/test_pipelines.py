"""Tags, children, edited args and the timeline on the command line."""

import json

import pytest

from pseudocron import Fail, Retry, current_job, task
from pseudocron.testing import Harness


@pytest.fixture
def parent(local_cron):
    @task
    def part(n: int, token: str = "", **_):
        current_job().log.info("reading %d", n)
        current_job().step("read", read, n)

    def read(n):
        if n == 1:
            raise Fail("unreadable")

    @task
    def split():
        current_job().map("pages", part, [{"n": n, "token": "hunter2"} for n in range(3)])

    job = split.using(tags=["user:7"]).enqueue()
    Harness(local_cron).drain()
    return job.refresh()


def test_filters(cli, parent):
    ids = [child.id for child in parent.children]
    after = cli("task", "add", "split", "--tag", "a", "--after", ids[1]).stdout.strip()
    assert cli("task", "list", "--tag", "a", "--field", "id").stdout.split() == [after]
    assert cli("task", "list", "--tag", "user:7", "--format", "count").stdout == "4\n"
    assert cli("task", "list", "--parents-of", after, "--field", "id").stdout.split() == [ids[1]]
    assert cli.json("task", "show", parent.id)["children"] == {"failed": 1, "done": 2}
    assert "1 job retried" in cli("task", "retry", "--children-of", parent.id).stdout
    assert "1 job cancelled" in cli("task", "cancel", "--tag", "a").stdout
    assert "There is no job x" in cli.error("task", "list", "--children-of", "x", code=1)


def test_retry_with_new_args(cli, parent):
    child = parent.children[1]
    args = cli.json("task", "show", child.id)["args"]
    assert "part()" in cli.error("task", "retry", child.id, "--args", '{"n": "x"}', code=2)
    assert "one job id" in cli("task", "retry", "--all", "--args", "{}", code=2).stderr
    cli("task", "retry", child.id, "--args", "-", input=json.dumps(args | {"n": 5}))
    assert child.refresh().args == {"n": 5, "token": "hunter2"}
    assert "its state is waiting" in cli.error("task", "retry", child.id, "--args", "{}", code=1)
    shown = cli("task", "show", child.id).stdout
    assert all(words in shown for words in ("INFO  reading 1", "In the step read:", 'old args: {"n": 1'))
    assert "hunter2" not in shown + str(cli.json("task", "show", child.id))


def test_add_checks_the_signature(cli, parent):
    assert "missing a required argument" in cli.error("task", "add", "part", code=2)


def test_resume_ends_a_hold(cli, local_cron):
    @task(concurrency=1)
    def call(refused):
        if refused:
            raise Retry(after=86_400, hold="call")

    call.enqueue_many([{"refused": True}, {"refused": False}])
    assert local_cron.run_due() == 1
    assert "Ended the hold on call" in cli("resume", "--limit", "call").stdout
    assert local_cron.run_due() == 1
