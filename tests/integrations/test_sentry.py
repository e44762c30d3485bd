"""The real SDK patches logging and threading for good, so each test has a process of its own."""

import gzip
import json

import pytest
from sentry_sdk.envelope import Envelope

APP = """
    import logging
    import sentry_sdk
    from flask import Flask
    from sentry_sdk.integrations.logging import EventHandler, LoggingIntegration
    from pseudocron import NeedsReview, PseudoCron, Retry, on, recurring
    from pseudocron.testing import Clock

    def init(**options):
        sentry_sdk.init(
            __import__("os").environ["DSN"],
            integrations=[LoggingIntegration(event_level=logging.ERROR)],
            _experiments={"transport_compression_algo": "gzip"},
            **options,
        )

    @on("my_execute_task_charge", max_attempts=1)
    def charge(args):
        sentry_sdk.set_tag(args["tag"], "set")
        sentry_sdk.add_breadcrumb(message=args["tag"])
        raise {"retry": Retry(after=3600), "review": NeedsReview("why")}.get(args["tag"], OSError("declined"))
"""


def delivered(endpoint, kind):
    bodies = [gzip.decompress(body) if head["Content-Encoding"] else body for head, body in endpoint.received]
    items = [item for body in bodies for item in Envelope.deserialize(body) if item.type == kind]
    return [item.payload.json or json.loads(item.get_bytes()) for item in items]


@pytest.fixture
def run(project, endpoint, sqlite_address):
    project.write("shop.py", APP)
    environ = {**sqlite_address.environ, "DSN": f"http://key@{endpoint.address}/1"}
    return lambda code: project.python(code, environ)


def test_each_failure_arrives_once_in_its_own_scope_without_args(run, endpoint, project):
    run(
        """
        from shop import *
        init()
        app = Flask("shop")
        app.logger.addHandler(EventHandler(logging.ERROR))
        cron = PseudoCron(app, trigger="thread", threads=1, base_url="https://shop.example")

        @app.get("/")
        def buy():
            sentry_sdk.set_tag("visitor", "set")
            cron.start()
            tags = "first", "retry", "review", "second"
            jobs.extend(cron.add_tasks_to_queue("charge", [{"tag": tag, "card": str(2**50)} for tag in tags]))
            return ""

        jobs = []
        app.test_client().get("/")
        note(jobs[0].wait(30).id), note(jobs[3].wait(30).id)
        cron.close()
        sentry_sdk.flush(30)
        """
    )
    events = delivered(endpoint, "event")
    assert [event["contexts"]["job"]["job_id"] for event in events] == project.notes()
    for event, tag in zip(events, ["first", "second"], strict=True):
        assert set(event["tags"]) == {"job_id", "hook", "queue", tag}
        assert [crumb["message"] for crumb in event["breadcrumbs"]["values"]] == [tag]
        assert (event["transaction"], event["contexts"]["job"]["attempt"]) == ("charge", 1)
        assert event["exception"]["values"][-1]["stacktrace"]["frames"][-1]["function"] == "charge"
        assert "request" not in event
    assert str(2**50) not in json.dumps(events)


def test_a_late_init_without_deduplication_and_check_ins_on_request(run, endpoint):
    run(
        """
        from shop import *
        clock = Clock(1_800_000_000)
        quiet, cron = PseudoCron(clock=clock), PseudoCron(clock=clock, sentry_checkins=True, threads=1)
        recurring("0 9 * * *", tz="Europe/Berlin", name="digest")(lambda: None)
        recurring(3600, name="Shop.Sync")(lambda: 1 / 0)
        recurring(5, name="rapid")(lambda: None)
        cron.run_due()
        init(default_integrations=False)
        for instance in cron, quiet:
            clock.advance(86_400)
            assert instance.run_due() >= 3
        sentry_sdk.flush(30)
        """
    )
    events = delivered(endpoint, "event")
    attempts = {(event["contexts"]["job"]["job_id"], event["contexts"]["job"]["attempt"]) for event in events}
    assert len(events) == len(attempts) >= 2
    check_ins = sorted(delivered(endpoint, "check_in"), key=lambda one: one["monitor_slug"])
    assert [(one["monitor_slug"][:10], one["status"]) for one in check_ins] == [
        ("digest", "in_progress"),
        ("digest", "ok"),
        ("shop-sync-", "in_progress"),
        ("shop-sync-", "error"),
    ]
    assert check_ins[0]["check_in_id"] == check_ins[1]["check_in_id"] != check_ins[2]["check_in_id"]
    assert check_ins[0]["monitor_config"] == {
        "schedule": {"type": "crontab", "value": "0 9 * * *"},
        "timezone": "Europe/Berlin",
        "max_runtime": 60,
    }
    assert check_ins[2]["monitor_config"]["schedule"] == {"type": "interval", "value": 60, "unit": "minute"}


def test_a_failure_that_raises_nothing_arrives_once(run, endpoint, project):
    run(
        """
        from shop import *
        init()
        clock = Clock(1_800_000_000)
        cron = PseudoCron(clock=clock)
        note(cron.add_task_to_queue("charge", expires=5).id)
        clock.advance(10)
        sentry_sdk.set_tag("caller", "set")
        cron.run_due()
        sentry_sdk.flush(30)
        """
    )
    (event,) = delivered(endpoint, "event")
    assert event["message"] == "The job charge failed: Expired before it could start"
    assert event["tags"] == {
        "job_id": project.notes()[0],
        "hook": "my_execute_task_charge",
        "queue": "default",
    }


def test_a_monitor_allows_a_week_at_most_and_when_there_is_no_limit(run, endpoint):
    run(
        """
        from shop import *
        init()
        clock = Clock(1_800_000_000)
        cron = PseudoCron(clock=clock, sentry_checkins=True, threads=1)
        recurring(3600, name="endless", timeout=None)(lambda: None)
        recurring(3600, name="month", timeout=30 * 86_400)(lambda: None)
        cron.run_due()
        clock.advance(3600)
        cron.run_due()
        sentry_sdk.flush(30)
        """
    )
    found = {
        one["monitor_slug"]: one["monitor_config"]["max_runtime"] for one in delivered(endpoint, "check_in")
    }
    assert found == {"endless": 10_080, "month": 10_080}
