import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.wrappers import Request

from pseudocron import PseudoCron, on
from pseudocron.monitor.endpoints import health, metrics
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for


def token(cron, purpose="monitor", lifetime=600):
    return cron.runtime.signer.sign(purpose, lifetime)


def bearer(text):
    return Request.from_values(headers={"Authorization": f"Bearer {text}"})


def samples(text):
    families = text_string_to_metric_families(text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


@pytest.mark.parametrize("view", [health, metrics])
def test_only_a_monitoring_token_opens_them(local_cron, view):
    runtime, good = local_cron.runtime, token(local_cron)
    assert view(runtime, bearer(good)).status_code == 200
    assert view(runtime, Request.from_values(query_string={"token": good})).status_code == 200
    assert view(runtime, Request.from_values()).status_code == 401
    for bad in "é", f"9{good}", token(local_cron, "ping"), token(local_cron, lifetime=-5):
        assert view(runtime, bearer(bad)).status_code == 401


def test_a_bogus_request_does_not_touch_the_store(local_cron, tmp_path):
    assert health(local_cron.runtime, bearer("nonsense")).status_code == 401
    assert not list(tmp_path.rglob("*.db"))


def test_health_is_503_while_work_is_stalled(local_cron, clock):
    local_cron.add_task_to_queue("nobody")
    clock.advance(600)
    response = health(local_cron.runtime, bearer(token(local_cron)))
    assert (response.status_code, response.json["ok"]) == (503, False)
    assert response.headers["Cache-Control"] == "no-store"
    assert response.json["summary"] == "There is no handler for nobody, due 10 minutes ago."
    assert list(response.json["findings"][0]) == ["check", "level", "message", "advice", "page"]


def test_a_store_that_is_down_is_503_and_its_address_needs_a_checked_token(networked_address):
    with Proxy(networked_address.url) as proxy:
        warm, cold = (PseudoCron(store=proxy.url, namespace=networked_address.namespace) for _ in range(2))
        request = bearer(token(warm))
        proxy.cut()
        for cron in warm, cold:
            response = health(cron.runtime, request)
            assert (response.status_code, response.json["findings"][0]["check"]) == (503, "store")
            assert metrics(cron.runtime, request).status_code == 503
        assert "127.0.0.1" not in response.get_data(as_text=True)


def test_a_missing_package_names_the_extra(local_cron, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    response = metrics(local_cron.runtime, bearer(token(local_cron)))
    assert response.status_code == 501
    assert "pseudocron[prometheus]" in response.get_data(as_text=True)


def test_metrics_parse_and_hold_no_args(local_cron, clock):
    name = 'odd "name" \\ é'
    hook = f"my_execute_task_{name}"
    on(hook, max_attempts=1)(lambda args: 1 / args["n"])
    local_cron.add_tasks_to_queue(name, [{"n": n, "password": "hunter2"} for n in range(3)])
    clock.advance(3)
    local_cron.run_due()
    local_cron.add_tasks_to_queue(name, [1, 2], queue="slow")
    local_cron.add_task_to_queue(name, delay=3600)
    clock.advance(42)
    text = metrics(local_cron.runtime, bearer(token(local_cron))).get_data(as_text=True)
    expected = {
        ("pseudocron_jobs", "waiting"): 3,
        ("pseudocron_jobs", "failed"): 1,
        ("pseudocron_queue_depth", "slow"): 2,
        ("pseudocron_queue_depth", "default"): 1,
        ("pseudocron_oldest_due_age_seconds", "slow"): 42,
        ("pseudocron_oldest_due_age_seconds", "default"): 0,
        ("pseudocron_attempts_total", hook, "done"): 2,
        ("pseudocron_attempts_total", hook, "error"): 1,
        ("pseudocron_duration_seconds_count", hook): 3,
        ("pseudocron_lateness_seconds_bucket", hook, "1.0"): 0,
        ("pseudocron_lateness_seconds_bucket", hook, "5.0"): 3,
        ("pseudocron_lateness_seconds_sum", hook): 9,
        ("pseudocron_runners",): 0,
    }
    found = samples(text)
    assert {key: found[key] for key in expected} == expected
    assert "hunter2" not in text


def test_figures_are_right_under_several_gunicorn_workers(sqlite_address, project):
    project.write(
        "web.py",
        """
        import os, time
        from flask import Flask
        from pseudocron import PseudoCron, on

        app = Flask(__name__)
        cron = PseudoCron(app, trigger="thread", runners=3, threads=1)

        @on("my_execute_task_work", max_attempts=1)
        def work(args):
            note(os.getpid())
            # Holds its runner until a second process has run a job too.
            while len(set(open("notes.log"))) < 2:
                time.sleep(0.01)
            return 1 / args

        @app.get("/")
        def add():
            cron.add_tasks_to_queue("work", [0, 1, 2])
            return "added"
        """,
    )
    project.write("hooks.py", "def post_worker_init(worker):\n    __import__('web').cron.start()\n")
    headers = {"Authorization": f"Bearer {token(PseudoCron(**sqlite_address.settings))}"}
    server = project.gunicorn("--workers", "3", "--preload", "-c", "hooks.py", environ=sqlite_address.environ)

    def scrape(_=None):
        found = samples(server.request("/_pseudocron/metrics", headers=headers)[1])
        return [
            found.get(("pseudocron_attempts_total", "my_execute_task_work", one)) for one in ("done", "error")
        ]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(server.request, ["/"] * 20)) == {(200, "added")}
        wait_for(lambda: scrape() == [40, 20])
        assert list(pool.map(scrape, range(12))) == [[40, 20]] * 12
    assert len(set(project.notes())) > 1
    status, text = server.request("/_pseudocron/health", headers=headers)
    assert (status, json.loads(text)["ok"]) == (200, True)
    assert server.request("/_pseudocron/metrics")[0] == 401
