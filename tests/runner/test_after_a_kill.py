"""Steps, approvals, schedules and other jobs, after their process was killed."""

from pathlib import Path

import pytest

from pseudocron import NeedsReview, add_action, current_job, recurring
from pseudocron.admin import schedules
from tests.runner import parts
from tests.runner.parts import die, drain, hold, holders, only_on, outcomes
from tests.support.crew import Crew, note, work
from tests.support.waiting import wait_for


def die_once():
    if not Path("killed").exists():
        Path("killed").touch()
        die()


def refund(_):
    die_once()
    if current_job().approval is None:
        raise NeedsReview("Over the limit")


def send(who):
    if who == "bob":
        die_once()
    note(who)


def mail_the_rest(_):
    sent = Path("notes.log").read_text().split() if Path("notes.log").exists() else []
    for who in "ann", "bob":
        if who not in sent:
            current_job().step("send", send, who)


def prepare():
    parts.prepare()
    add_action("my_execute_task_refund", refund, max_attempts=1)
    add_action("my_execute_task_mail_the_rest", mail_the_rest)
    add_action("my_execute_task_mail", hold)


def with_schedule():
    prepare()
    recurring("hourly", name="digest")(lambda: hold("digest"))


@pytest.fixture
def crew(address, tmp_path):
    with Crew(tmp_path, prepare, **address.settings) as found:
        yield found
    print(found.output[-5000:])


def drain_later(cron):
    """When any lease has ended."""
    now = cron.runtime.now() / 1e6 + 3000
    cron.runtime.clock = lambda: now
    cron.run_due()


def run(crew, part=drain_later, **options):
    crew.start(part, **options).join(30)


@only_on("sqlite")
def test_approving_a_crashed_job_does_not_answer_its_own_question(crew, queue):
    job = queue.add_task_to_queue("refund")
    run(crew, drain)
    run(crew)
    assert (outcomes(job), job.state) == (["lost"], "review")
    job.approve()
    run(crew)
    assert (outcomes(job), job.error) == (["lost", "review"], "Over the limit")


@only_on("sqlite")
def test_a_kill_in_a_names_second_use_does_not_give_it_the_firsts_result(crew, queue):
    job = queue.add_task_to_queue("mail_the_rest")
    run(crew, drain)
    run(crew)
    assert (job.refresh().state, crew.notes()) == ("review", ["ann"])


def start_digest(cron):
    schedules.run_now(cron.runtime, "schedule:digest")
    work(cron)


def kill_during(crew, *names):
    process = crew.start(start_digest, prepare=with_schedule)
    for name in names:
        holders(crew, name)
    process.kill()
    process.join()


@only_on("sqlite", "postgres")
def test_suspects_do_not_wait_for_a_long_one(crew, queue):
    export, mail = queue.add_task_to_queue("hold", "export"), queue.add_task_to_queue("mail", "mail")
    kill_during(crew, "export", "mail", "digest")
    for name in "mail", "digest":
        (crew.folder / name).touch()
    crew.start(drain_later, prepare=with_schedule)
    wait_for(lambda: len(queue.find_jobs(state="done")) == 2)
    assert (outcomes(mail), export.refresh().state) == (["lost", "done"], "running")


@only_on("sqlite")
def test_the_lost_run_of_a_paused_schedule_does_not_run_again(crew, queue):
    kill_during(crew, "digest")
    schedules.set_paused(queue.runtime, "schedule:digest", True)
    run(crew, prepare=with_schedule)
    assert ([job.state for job in queue.find_jobs()], len(crew.notes())) == (["cancelled"], 1)
