import ssl

import pytest
import trustme
from flask import Flask

from pseudocron import PseudoCron, on
from pseudocron.monitor.health import check
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("scheme", "status", "words"),
    [
        ("http", 401, "was refused (HTTP 401)"),
        ("http", 301, "was redirected (HTTP 301)"),
        ("http", 200, "something other than this site's runner (HTTP 200)"),
        ("https", 200, "failed at TLS"),
    ],
)
def test_a_failed_loopback_is_named_and_the_job_still_runs(sqlite_address, endpoint, scheme, status, words):
    endpoint.status = status
    if scheme == "https":
        untrusted(endpoint)
    app = Flask(__name__)
    cron = PseudoCron(
        app, loopback_url=f"{scheme}://me:hunter2@{endpoint.address}", **sqlite_address.settings
    )
    on("my_execute_task_mail")(lambda args: None)
    job = cron.add_task_to_queue("mail")
    app.test_client().get("/")
    assert job.wait(30).state == "done"
    [found] = wait_for(lambda: [one for one in check(cron.runtime).findings if one.check == "loopback"])
    assert words in found.message
    assert found.level == "warning"
    assert "loopback_url" in found.advice
    assert "hunter2" not in repr(found)


def untrusted(server):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    server.socket = context.wrap_socket(server.socket, server_side=True)
