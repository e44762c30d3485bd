import email
import email.policy
import re
import ssl

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import MISSING, AuthResult

from tests.support.project import free_port

MAIL = {"to": "ada@example.com", "subject": "Grüße <b>", "body": "Héllo\n.\nBcc: not a header"}


class Inbox(list):
    """The mail that a server accepted. `replies` gives a command another answer than its usual one."""

    def __init__(self):
        self.replies = {}

    async def handle_MAIL(self, server, session, envelope, address, options):
        return self.replies.get("MAIL", MISSING)

    async def handle_RCPT(self, server, session, envelope, address, options):
        return self.replies.get("RCPT", MISSING)

    async def handle_DATA(self, server, session, envelope):
        if "DATA" not in self.replies:
            self.append(envelope)
        return self.replies.get("DATA", "250 OK")

    async def handle_QUIT(self, server, session, envelope):
        if self.replies.get("QUIT") == "hang up":
            server.transport.abort()
        return self.replies.get("QUIT", MISSING)


def parse(envelope):
    return email.message_from_bytes(envelope.content, policy=email.policy.default)


@pytest.fixture
def smtp():
    servers = []

    def start(**options):
        server = Controller(Inbox(), "127.0.0.1", free_port(), ready_timeout=30, **options)
        server.start()
        servers.append(server)
        return server.handler, {"SMTP_HOST": "127.0.0.1", "SMTP_PORT": server.port}

    yield start
    for server in servers:
        server.stop()


def test_without_a_server_the_page_shows_the_outbox(demo):
    assert demo.client.post("/mail", data=MAIL).status_code == 303
    assert "in the outbox</span>" not in demo.client.get("/").text
    demo.harness.drain(raise_errors=True)
    page = demo.client.get("/").text
    assert "in the outbox</span>" in page
    assert "Grüße &lt;b&gt; → ada@example.com" in page


@pytest.mark.parametrize("command", ["MAIL", "RCPT", "DATA"])
def test_mail_goes_over_smtp_once_the_server_takes_it(smtp, load_demo, command):
    inbox, environ = smtp()
    demo = load_demo(**environ)
    inbox.replies[command] = "451 Try later"
    demo.client.post("/mail", data=MAIL)
    demo.harness.drain()
    assert not inbox
    assert "Try later" in demo.client.get("/").text

    inbox.replies.clear()
    demo.harness.advance(20)
    (envelope,) = inbox
    message = parse(envelope)
    assert envelope.rcpt_tos == [MAIL["to"]]
    assert message["Subject"] == MAIL["subject"]
    assert message.get_content().splitlines() == MAIL["body"].splitlines()
    assert ">sent<" in demo.client.get("/").text


@pytest.mark.parametrize("command", ["MAIL", "RCPT", "DATA"])
def test_a_permanent_refusal_is_not_retried(smtp, load_demo, command):
    inbox, environ = smtp()
    demo = load_demo(**environ)
    inbox.replies[command] = "550 No such user"
    job = demo.cron.add_task_to_queue("send_email", MAIL)
    demo.harness.drain()
    assert (job.refresh().state, job.attempts) == ("failed", 1)
    assert "The mail server refused it: 550 No such user" in demo.client.get("/").text


@pytest.mark.parametrize("reply", ["421 Closing", "500 What?", "hang up"])
def test_accepted_mail_is_sent_once_though_quit_fails(smtp, load_demo, reply):
    inbox, environ = smtp()
    demo = load_demo(**environ)
    inbox.replies["QUIT"] = reply
    job = demo.cron.add_task_to_queue("send_email", MAIL)
    demo.harness.drain()
    demo.harness.advance(20)
    assert (job.refresh().state, len(inbox)) == ("done", 1)


def test_mail_keeps_its_label_when_the_server_is_set_or_unset(smtp, load_demo):
    def labels():
        return re.findall(r'(\w+) → .*?class="badge done">(.*?)<', demo.client.get("/").text)

    demo = load_demo(**smtp()[1])
    for subject, host in [("Kept", None), ("Posted", "127.0.0.1")]:
        demo.mail.SMTP_HOST = host
        demo.client.post("/mail", data=MAIL | {"subject": subject})
        demo.harness.drain(raise_errors=True)
    assert labels() == [("Posted", "sent"), ("Kept", "in the outbox")]
    demo.mail.SMTP_HOST = None
    assert labels() == [("Posted", "sent"), ("Kept", "in the outbox")]


def test_unusual_addresses_and_subjects_arrive_as_typed(smtp, load_demo):
    inbox, environ = smtp()
    demo = load_demo(**environ, MAIL_FROM="Zoë <shop@example.com>")
    for to, subject in [
        ("r&d@example.com", "2+2=?"),
        ("o'neil+a=b/c@example.com", "=?utf-8?q?Hi=0ABcc:_eve@example.com?="),
        ("{a}|#$%*^`~!?@example.com", "a\tlong " + "é" * 190),
    ]:
        assert demo.client.post("/mail", data=MAIL | {"to": to, "subject": subject}).status_code == 303
        demo.harness.drain(raise_errors=True)
        envelope = inbox.pop()
        message = parse(envelope)
        assert (envelope.mail_from, envelope.rcpt_tos) == ("shop@example.com", [to])
        assert (message["To"], message["Subject"], message["Bcc"]) == (to, subject, None)


@pytest.fixture
def smtp_with_login(smtp, tmp_path):
    """A server that takes mail only after STARTTLS and a login. Its authority is in ca.pem."""

    def authenticate(server, session, envelope, mechanism, login):
        return AuthResult(success=tuple(login) == (b"demo", b"s3cret"), handled=False)

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return smtp(tls_context=context, require_starttls=True, auth_required=True, authenticator=authenticate)


def test_a_password_goes_over_verified_tls(smtp_with_login, load_demo, tmp_path, monkeypatch):
    inbox, environ = smtp_with_login
    demo = load_demo(**environ, SMTP_USER="demo", SMTP_PASSWORD="s3cret")
    demo.client.post("/mail", data=MAIL)
    with pytest.raises(ssl.SSLCertVerificationError):
        demo.harness.drain(raise_errors=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    demo.harness.advance(20)
    assert [parse(envelope)["Subject"] for envelope in inbox] == [MAIL["subject"]]


def test_a_wrong_password_is_not_tried_again(smtp_with_login, load_demo, tmp_path):
    inbox, environ = smtp_with_login
    demo = load_demo(**environ, SMTP_USER="demo", SMTP_PASSWORD="wrong", SSL_CERT_FILE=tmp_path / "ca.pem")
    job = demo.cron.add_task_to_queue("send_email", MAIL)
    demo.harness.drain()
    assert (job.refresh().state, inbox) == ("failed", [])
    assert "535" in job.error


def test_no_password_goes_to_a_server_without_tls(smtp, load_demo):
    logins = []
    inbox, environ = smtp(auth_require_tls=False, authenticator=lambda *given: logins.append(given))
    demo = load_demo(**environ, SMTP_USER="demo", SMTP_PASSWORD="s3cret")
    job = demo.cron.add_task_to_queue("send_email", MAIL)
    demo.harness.drain()
    assert "STARTTLS" in job.refresh().error
    assert (logins, inbox) == ([], [])


def test_no_header_can_be_added_by_the_form_or_by_a_script(smtp, load_demo):
    inbox, environ = smtp()
    demo = load_demo(**environ)
    changes = [
        {"to": "ada@example.com\r\nBcc: eve@example.com"},
        {"to": "ada@example.com, eve@example.com"},
        {"to": ""},
        {"subject": "Hi\nBcc: eve@example.com"},
        {"subject": "Hi\u2028Bcc: eve@example.com"},
        {"to": "=?utf-8?q?eve=40example.com=2C?=@example.com"},
    ]
    for change in changes:
        assert demo.client.post("/mail", data=MAIL | change).status_code == 400
    demo.harness.assert_not_enqueued("send_email")

    jobs = demo.cron.add_tasks_to_queue("send_email", [MAIL | change for change in changes])
    demo.harness.drain()
    assert {job.refresh().state for job in jobs} == {"failed"}
    assert not inbox
