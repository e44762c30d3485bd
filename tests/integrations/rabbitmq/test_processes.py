import signal
import time
from concurrent.futures import ThreadPoolExecutor

from pseudocron import on
from pseudocron.jobs import status
from tests.support.waiting import wait_for

WEB = """
    import os
    from flask import Flask
    from pseudocron import PseudoCron, on, publish_task

    app = Flask(__name__)
    cron = PseudoCron(app)
    on("my_execute_task_mail")(note)

    @app.get("/<text>")
    def send(text):
        return publish_task("mail", text)

    if os.environ.get("DIE"):
        from pseudocron.integrations.rabbitmq.link import Link
        Link.acknowledge = lambda *_: os.kill(os.getpid(), 9)
"""


def test_a_long_job_and_a_long_quiet_outlast_a_short_heartbeat(rabbit, caplog):
    runs = []

    @on("my_execute_task_sleep")
    def sleep(seconds):
        runs.append(seconds)
        time.sleep(seconds)

    cron = rabbit.cron(broker=f"{rabbit.url}?heartbeat=2", trigger="thread")
    cron.start()
    cron.publish_task("sleep", 7)  # the server hangs up after three silent periods at most
    wait_for(lambda: runs)
    assert cron.find_jobs()[0].wait(60).state == "done"
    cron.publish_task("sleep", 0)
    wait_for(lambda: 0 in runs)
    assert runs == [7, 0]
    assert status.latest(cron.runtime.store, "broker").facts == {"error": ""}
    assert "Cannot consume" not in caplog.text


def test_a_worker_killed_between_commit_and_acknowledgement_causes_no_second_run(rabbit, project):
    project.write("web.py", WEB)
    cron = rabbit.cron(produce_only=True)
    cron.publish_task("mail", "first", delay=3600)  # delayed, so that the kill cannot catch it mid-run
    command = "python", "-m", "pseudocron", "--app", "web", "worker"
    assert project.start(*command, environ=rabbit.environ | {"DIE": "1"}).wait(60) == -signal.SIGKILL
    wait_for(lambda: rabbit.ready() == 1)
    [job] = cron.find_jobs()
    job.run_now()

    cron.publish_task("mail", "second")
    worker = project.start(*command, environ=rabbit.environ)
    wait_for(lambda: len(project.notes()) >= 2)
    worker.terminate()
    assert worker.wait(60) == 0
    assert sorted(project.notes()) == ["first", "second"]
    assert (len(cron.find_jobs()), rabbit.ready()) == (2, 0)


def test_a_gevent_site_publishes_and_consumes(rabbit, project):
    project.write("web.py", WEB)
    server = project.gunicorn("--worker-class", "gevent", environ=rabbit.environ)
    with ThreadPoolExecutor(20) as executor:
        replies = list(executor.map(lambda n: server.request(f"/{n}"), range(40)))
    assert {code for code, _ in replies} == {200}
    wait_for(lambda: len(project.notes()) >= 40)
    assert sorted(map(int, project.notes())) == list(range(40))
