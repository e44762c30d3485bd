"""Work that arrives just as a runner lets go."""

import queue
import random
import time

import pytest
from flask import Flask

from pseudocron import PseudoCron, on
from pseudocron.site import signals
from pseudocron.web import timer


def test_a_runner_looks_again_after_letting_go(local_cron):
    ran = []
    on("my_execute_task_note")(ran.append)

    def enqueue_while_it_holds_the_lock(_, last):
        if last and len(ran) < 1000:
            local_cron.add_task_to_queue("note", len(ran))

    local_cron.add_task_to_queue("note", 0)
    with signals.runner_idled.connected_to(enqueue_while_it_holds_the_lock):
        assert local_cron.run_due() == 1000
    assert ran == list(range(1000))


@pytest.mark.parametrize("has_timer", [True, False])
def test_no_job_is_stranded(sqlite_address, monkeypatch, has_timer):
    # With no polling to cover for it, one lost wake-up strands a job.
    monkeypatch.setattr(timer, "FRESH", 600)
    monkeypatch.setattr(timer, "ATTENTIVE", 600)
    monkeypatch.setattr(timer, "LINGER", 0)
    app, ran, dice = Flask(__name__), queue.SimpleQueue(), random.Random(3)
    app.get("/")(lambda: "home")
    on("my_execute_task_note")(ran.put)
    cron = PseudoCron(app, trigger="thread", timer=has_timer, **sqlite_address.settings)
    client = app.test_client()
    client.get("/")
    for number in range(1000):
        time.sleep(dice.uniform(0, 0.002))  # about as long as recording and letting go take
        cron.add_task_to_queue("note", number)
        if not has_timer:
            client.get("/")
        assert ran.get(timeout=30) == number
