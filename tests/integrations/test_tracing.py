"""Both libraries keep their state in the process, so each test has one of its own."""

import json

import pytest

SHOP = """
    import json, logging, sys
    from flask import Flask
    from pseudocron import PseudoCron, Retry, current_job, task

    app = Flask("shop")
    cron = PseudoCron(app, trigger="off")
    logging.getLogger("pseudocron").disabled = True

    @task(max_attempts=1)
    def work(how):
        if how == "fail":
            raise OSError("declined")
        if how == "retry":
            raise Retry(after=60)
        if how == "sleep":
            current_job().sleep("nap", 60)

    def enqueue():
        many = [{"how": how} for how in ("ok", "fail", "retry", "sleep")]
        return {job.args["how"]: job for job in work.using(meta={"tenant": 7}).enqueue_many(many)}
"""


@pytest.fixture
def run(project, sqlite_address):
    project.write("shop.py", SHOP)

    def run(code):
        project.python(code, sqlite_address.environ)
        return json.loads(project.notes()[0])

    return run


def test_opentelemetry_continues_the_requests_trace(run):
    spans, ids, carried = run(
        """
        from shop import *
        from opentelemetry import baggage, context, trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        assert work.using(delay=60).enqueue("ok").meta == {}  # there is no provider yet
        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        with trace.get_tracer("web").start_as_current_span("GET /"):
            jobs = enqueue()
        cron.run_due()
        spans = [json.loads(span.to_json()) for span in exporter.get_finished_spans()]

        @task
        def read():
            return baggage.get_baggage("user")

        carried = []
        for value in "ann", "x" * 3000:
            context.attach(baggage.set_baggage("user", value))
            carried.append(read.enqueue())
        cron.run_due()
        ids = {how: job.id for how, job in jobs.items()}
        note(json.dumps([spans, ids, [job.refresh().result for job in carried]]))
        """
    )
    send, request, *attempts = spans
    assert {span["context"]["trace_id"] for span in spans} == {request["context"]["trace_id"]}
    assert (send["name"], send["kind"]) == ("send work", "SpanKind.PRODUCER")
    assert send["attributes"] == {
        "messaging.system": "pseudocron",
        "messaging.operation.name": "send",
        "messaging.operation.type": "send",
        "messaging.destination.name": "work",
        "messaging.batch.message_count": 4,
        "messaging.pseudocron.queue": "default",
    }
    for span in attempts:
        assert (span["name"], span["kind"]) == ("process work", "SpanKind.CONSUMER")
        assert span["parent_id"] == span["links"][0]["context"]["span_id"] == send["context"]["span_id"]
    assert {
        span["attributes"]["messaging.message.id"]: (
            span["status"]["status_code"],
            span["attributes"].get("error.type"),
        )
        for span in attempts
    } == {job_id: ("ERROR", "OSError") if how == "fail" else ("UNSET", None) for how, job_id in ids.items()}
    assert carried == ["ann", None]


@pytest.mark.parametrize("options", [{}, {"trace_lifecycle": "stream"}], ids=["default", "stream"])
def test_sentry_continues_the_requests_trace(run, project, options):
    project.write("options.json", json.dumps(options))
    items = run(
        """
        from shop import *
        import sentry_sdk

        items = []

        class Keep(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                items.extend((item.type, json.loads(item.get_bytes())) for item in envelope.items)

        options = json.load(open("options.json"))
        sentry_sdk.init("http://key@127.0.0.1/1", transport=Keep, traces_sample_rate=1.0, **options)
        app.add_url_rule("/", "buy", lambda: enqueue() and work.enqueue("é").id)
        app.test_client().get("/", headers={"sentry-trace": f"{'a' * 32}-{'b' * 16}-1"}).close()
        cron.run_due()
        sentry_sdk.flush()
        note(json.dumps(items))
        """
    )
    spans = []
    for kind, item in items:
        if kind == "transaction":  # before version 3
            spans += [item["contexts"]["trace"], *item["spans"]]
        elif kind == "span":
            for one in item["items"]:
                data = {name: attribute["value"] for name, attribute in one["attributes"].items()}
                spans.append(one | {"op": data["sentry.op"], "data": data})
    many, single = [span for span in spans if span["op"] == "queue.publish"]
    attempts = [span for span in spans if span["op"] == "queue.process"]
    assert {(span["trace_id"], span["parent_span_id"]) for span in attempts} == {
        ("a" * 32, publish["span_id"]) for publish in (many, single)
    }
    assert sorted(span["status"] == "ok" for span in attempts) == [False, True, True, True, True]
    assert many["data"]["messaging.batch.message_count"] == 4
    (received,) = [span["data"] for span in attempts if span["parent_span_id"] == single["span_id"]]
    for data in single["data"], received:
        assert data["messaging.message.id"] == received["messaging.message.id"]
        assert data["messaging.destination.name"] == "work"
        assert data["messaging.message.body.size"] == len('{"how":"é"}'.encode())
    assert received["messaging.message.retry.count"] == 0
    assert received["messaging.message.receive.latency"] >= 0
    (error,) = [item for kind, item in items if kind == "event"]
    assert error["contexts"]["trace"]["trace_id"] == "a" * 32


def test_an_app_that_uses_neither_imports_neither(run):
    assert run(
        """
        from shop import *
        job = enqueue()["ok"]
        cron.run_due()
        note(json.dumps([job.meta, [name for name in sys.modules if name.startswith(("sentry", "opentel"))]]))
        """
    ) == [{"tenant": 7}, []]
