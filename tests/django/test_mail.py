"""The email backend, against a real SMTP server."""

import django
import pytest
from aiosmtpd.controller import Controller

from tests.support.project import free_port
from tests.support.waiting import wait_for

FIXTURES = """
    import socket
    import pytest
    from aiosmtpd.controller import Controller

    class Inbox(list):
        '''What the server accepted. `replies` has its answer to an address or to "DATA".'''

        def __init__(self):
            self.replies, self.asked = {}, []

        async def handle_RCPT(self, server, session, envelope, address, options):
            self.asked.append(address)
            if address not in self.replies:
                envelope.rcpt_tos.append(address)
            return self.replies.get(address, "250 OK")

        async def handle_DATA(self, server, session, envelope):
            if "DATA" not in self.replies:
                self.append(envelope)
            return self.replies.get("DATA", "250 OK")

        async def handle_QUIT(self, server, session, envelope):
            return self.replies.get("QUIT", "221 Bye")

    @pytest.fixture
    def port(settings):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        settings.EMAIL_BACKEND = "pseudocron.django.EmailBackend"
        settings.EMAIL_HOST, settings.EMAIL_PORT = "127.0.0.1", port
        return port

    @pytest.fixture
    def inbox(port):
        server = Controller(Inbox(), hostname="127.0.0.1", port=port, server_hostname="test")
        server.start()
        yield server.handler
        server.stop()
"""

TESTS = r"""
    import email, email.policy, logging, os, re
    from email.message import MIMEPart
    from email.mime.image import MIMEImage
    import django, pytest
    from anymail.backends.test import EmailBackend as ProviderBackend
    from anymail.exceptions import AnymailAPIError
    from anymail.message import AnymailMessage, AnymailRecipientStatus
    from django.core import mail
    from django.core.exceptions import ImproperlyConfigured
    from django.core.mail import EmailMessage, EmailMultiAlternatives, get_connection, send_mail
    from django.db import transaction
    from django.utils.translation import gettext_lazy
    from pseudocron import InvalidInput, context, find_jobs
    from pseudocron.stores.transaction import each_record

    SECRET = "https://shop.example/reset/" + "s3cr3t"
    SMTP = "django.core.mail.backends.smtp.EmailBackend"
    ADA, BOB, EVE = "ada@example.com", "bob@example.com", "eve@example.com"

    def send(*to, **options):
        assert send_mail("Your password", SECRET, "shop@example.com", to or [ADA], **options) == 1
        return find_jobs()[0]

    def has_content():
        return bool(context.django_project.store.lanes("message|"))

    def assert_secret_is_only_in_the_content(caplog):
        store = context.django_project.store
        others = [lane for lane in store.lanes("") if not lane.startswith("message|")]
        assert "s3cr3t" not in caplog.text + repr(list(each_record(store, others)))
        for record in caplog.records:
            error = record.exc_info and record.exc_info[1]
            assert not error or error.__context__ is None

    def parsed(envelope):
        return email.message_from_bytes(envelope.content, policy=email.policy.default)

    def use_backend(monkeypatch, path):
        monkeypatch.setitem(vars(context.django_project.settings), "email_backend", path)

    def test_an_edited_mail_goes_to_the_new_address(inbox, cron_harness):
        inbox.replies = {EVE: "550 No such user"}
        job = send(BOB, EVE)
        cron_harness.drain()
        with pytest.raises(InvalidInput, match="too"):
            job.retry(args=job.args | {"too": [ADA]})
        job.retry(args=job.args | {"to": [BOB, ADA], "subject": "Corrected"})
        cron_harness.drain()
        assert (job.refresh().state, [one.rcpt_tos for one in inbox]) == ("done", [[BOB], [ADA]])
        assert (parsed(inbox[1])["Subject"], parsed(inbox[1])["To"]) == ("Corrected", f"{BOB}, {ADA}")

    def rich_mail(**options):
        message = EmailMultiAlternatives(
            gettext_lazy("Grüße"), "Héllo\n.\nFrom here", "Shop Müller <shop@example.com>", [f"Ädä <{ADA}>"],
            cc=[BOB], bcc=[EVE], reply_to=["help@example.com"], headers={"X-Order": "7"}, **options,
        )
        message.attach_alternative("<p>Héllo</p>", "text/html")
        message.attach("räkning.pdf", bytes(range(256)), "application/pdf")
        message.attach("notes.txt", "Zoë\n")
        inner = EmailMessage("Old", "Text", ADA, [BOB], headers={"Date": "1 Jan 2020 00:00 +0000"})
        message.attach("old.eml", inner, "message/rfc822")
        image = MIMEImage(b"\x89PNG\r\n", "png")
        image.add_header("Content-ID", "<logo>")
        message.attach(image)
        if django.VERSION >= (6, 0):
            part = MIMEPart()
            part.set_content(b"GIF89a", "image", "gif", disposition="inline", cid="<icon>")
            message.attach(part)
        return message

    def test_a_mail_arrives_as_it_would_have(inbox, cron_harness):
        rich_mail(connection=get_connection(SMTP)).send()
        assert rich_mail().send() == 1 and len(inbox) == 1
        (job,) = cron_harness.assert_enqueued("pseudocron.send_mail")
        cron_harness.drain(raise_errors=True)
        direct, queued = (
            (one.mail_from, one.rcpt_tos, re.sub(rb"={5,}\d+==|Message-ID:\s+\S+|Date: .*", b"", one.content))
            for one in inbox
        )
        assert queued == direct and queued[1] == [ADA, BOB, EVE]
        assert job.args == {
            "subject": "Grüße", "to": [f"Ädä <{ADA}>"], "cc": [BOB], "bcc": [EVE],
            "from_email": "Shop Müller <shop@example.com>",
            "message_id": parsed(inbox[1])["Message-ID"].strip(),
        }
        assert job.refresh().state == "done" and not has_content()

    def test_it_follows_the_transaction(inbox, cron_harness, transactional_db):
        for rollback in True, False:
            with transaction.atomic():
                send_mail("Hello", "", None, [ADA])
                transaction.set_rollback(rollback)
            assert has_content() != rollback
        assert cron_harness.drain() == len(inbox) == 1

    def test_the_size_limit(port, cron_harness, monkeypatch):
        use_backend(monkeypatch, "django.core.mail.backends.dummy.EmailBackend")
        message = EmailMessage("Report", "Attached", to=[ADA])
        message.attach("report.bin", bytes(25 * 2**20))
        assert message.send() == cron_harness.drain(raise_errors=True) == 1
        message.attach("more.bin", b"x")
        with pytest.raises(InvalidInput, match="26,214,401 bytes, and the limit is 25 MB"):
            message.send()
        assert not has_content()

    def test_a_large_attachment_arrives_whole(inbox, cron_harness):
        data = os.urandom(1_500_000)
        EmailMessage("Report", to=[ADA], attachments=[("report.bin", data)]).send()
        cron_harness.drain(raise_errors=True)
        assert next(parsed(inbox[0]).iter_attachments()).get_content() == data

    def test_an_outage_and_a_4xx_are_retried(port, request, cron_harness, cron_clock, caplog):
        job = send()
        cron_harness.drain()
        assert job.refresh().state == "waiting" and "ConnectionRefusedError" in job.error
        inbox = request.getfixturevalue("inbox")
        inbox.replies["DATA"] = f"451 Cannot check {SECRET}"
        cron_harness.advance(3600)
        assert job.refresh().state == "waiting" and "451" in job.error
        inbox.replies = {"QUIT": "554 No"}
        cron_harness.advance(3600)
        assert job.refresh().state == "done"
        assert [parsed(one)["Message-ID"].strip() for one in inbox] == [job.args["message_id"]]
        assert_secret_is_only_in_the_content(caplog)

    @pytest.mark.parametrize("replies", [{"DATA": f"554 Spam: {SECRET}"}, {ADA: "554 No such user"}])
    def test_a_5xx_fails_and_the_content_goes_with_its_job(inbox, cron_harness, caplog, replies):
        inbox.replies, job = replies, send()
        cron_harness.drain()
        assert (job.refresh().state, job.attempts) == ("failed", 1) and "554" in job.error
        assert_secret_is_only_in_the_content(caplog)
        assert has_content()
        job.delete()
        assert not has_content()

    def test_a_malformed_address_fails_at_once(inbox, cron_harness):
        job = send("ada@@example.com")
        cron_harness.drain()
        assert job.refresh().state == "failed" and "Invalid address" in job.error

    def test_nobody_gets_it_twice_because_another_was_refused(inbox, cron_harness, cron_clock):
        inbox.replies = {BOB: "452 Mailbox full", EVE: "550 No such user"}
        job = send(ADA, BOB, EVE)
        cron_harness.drain()
        assert job.refresh().state == "waiting" and f"{BOB}: 452 Mailbox full" in job.error
        del inbox.replies[BOB]
        cron_harness.advance(3600)
        assert job.refresh().state == "failed" and job.error.startswith(f"{EVE}: 550 No such user")
        inbox.replies.clear()
        job.retry()
        cron_harness.drain(raise_errors=True)
        assert [one.rcpt_tos for one in inbox] == [[ADA], [BOB], [EVE]]
        assert inbox.asked == [ADA, BOB, EVE, BOB, EVE] and len({one.content for one in inbox}) == 1

    def test_a_server_that_hangs_up_at_a_recipient_has_sent_to_nobody(inbox, cron_harness, cron_clock):
        inbox.replies = {BOB: "421 Closing"}
        send(ADA, BOB, EVE)
        cron_harness.drain()
        inbox.replies.clear()
        cron_harness.advance(3600)
        assert [one.rcpt_tos for one in inbox] == [[ADA, BOB, EVE]]

    def test_what_cannot_be_queued_is_refused(port, monkeypatch, caplog):
        class Signed(EmailMessage):
            def message(self, **options): ...

        with pytest.raises(InvalidInput, match=r"Signed has its own message\(\)"):
            Signed(to=[ADA]).send()
        assert Signed(to=[ADA]).send(fail_silently=True) == 0 and "A mail was not queued" in caplog.text
        with pytest.raises(InvalidInput, match="its own username, password"):
            send(auth_user="ada", auth_password="secret")
        with pytest.raises(ValueError, match="eader values"):
            send_mail("Hi\nBcc: eve@example.com", "", None, [ADA])
        use_backend(monkeypatch, "pseudocron.django.EmailBackend")
        with pytest.raises(ImproperlyConfigured, match="really sends"):
            send()
        assert find_jobs() == []

    def test_a_mail_to_the_admins_is_not_queued(inbox, settings):
        settings.ADMINS = [ADA] if django.VERSION >= (6, 0) else [("Ada", ADA)]
        logging.getLogger("django").error("The database is down")
        assert [one.rcpt_tos for one in inbox] == [[ADA]] and find_jobs() == []

    class Provider(ProviderBackend):
        status_code = None

        def post_to_esp(self, payload, message):
            if self.status_code:
                raise AnymailAPIError(f"Cannot send {message.body}", status_code=self.status_code)
            return super().post_to_esp(payload, message)

        def parse_recipient_status(self, response, payload, message):
            statuses = {one: "rejected" if one == EVE else "sent" for one in message.to}
            return {one: AnymailRecipientStatus("1", status) for one, status in statuses.items()}

    @pytest.fixture
    def provider(port, monkeypatch):
        use_backend(monkeypatch, "test_mail.Provider")

    def test_a_provider_gets_the_fields_and_attributes(provider, cron_harness):
        message = AnymailMessage("Hi", "Text", to=[ADA, EVE], tags=["welcome"], merge_data={ADA: {"n": 1}})
        message.request = object()
        message.send()
        cron_harness.drain(raise_errors=True)
        (sent,) = (one.anymail_test_params for one in mail.outbox)
        assert (sent["text_body"], sent["tags"], sent["merge_data"]) == ("Text", ["welcome"], {ADA: {"n": 1}})
        assert find_jobs()[0].result == {"not_sent_to": {EVE: "rejected"}} and not has_content()

    def test_a_provider_never_gets_a_mail_without_an_attribute_that_it_reads(provider, cron_harness):
        AnymailMessage(to=[ADA, BOB], merge_data={ADA: {"n": object()}}).send()
        cron_harness.drain()
        assert "merge_data" in find_jobs(state="failed")[0].error and mail.outbox == []

    @pytest.mark.parametrize(
        ("to", "code", "state"),
        [(ADA, 503, "waiting"), (ADA, 429, "waiting"), (ADA, 422, "failed"), (EVE, None, "failed")],
    )
    def test_a_providers_errors(provider, cron_harness, monkeypatch, caplog, to, code, state):
        monkeypatch.setattr(Provider, "status_code", code)
        job = send(to)
        cron_harness.drain()
        assert job.refresh().state == state and str(code or "rejected") in job.error
        assert_secret_is_only_in_the_content(caplog)
"""


class Inbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append(envelope)
        return "250 OK"


@pytest.fixture
def smtp():
    server = Controller(Inbox(), hostname="127.0.0.1", port=free_port(), server_hostname="test")
    server.start()
    yield server
    server.stop()


def test_mail_under_test(site):
    site.write("conftest.py", FIXTURES)
    site.write("test_mail.py", TESTS)
    assert "19 passed" in site.run("-m", "pytest", "test_mail.py")


def test_a_server_that_has_queued_no_mail_sends_it(site, smtp, postgres):
    site.use_database(postgres)
    site.configure(f"""
        EMAIL_BACKEND = "pseudocron.django.EmailBackend"
        EMAIL_HOST, EMAIL_PORT = "127.0.0.1", {smtp.port}
    """)
    output = site.script("""
        from django.core.mail import send_mail
        from django.core.management import call_command
        from django.db import transaction
        from pseudocron import find_jobs

        with transaction.atomic():
            send_mail("Your password", "s3cr3t", None, ["ada@example.com"])
        call_command("cron", "task", "show", find_jobs()[0].id)
    """)
    assert "Your password" in output and "ada@example.com" in output and "s3cr3t" not in output
    site.serve().request()
    wait_for(lambda: smtp.handler)
    assert b"s3cr3t" in smtp.handler[0].content


@pytest.mark.skipif(django.VERSION < (6, 1), reason="needs Django 6.1")
def test_each_mailer_has_its_own_backend_and_options(site, smtp):
    site.configure(f"""
        OURS = "pseudocron.django.EmailBackend"
        LOCAL = "django.core.mail.backends.locmem.EmailBackend"
        MAILERS = {{
            "default": {{"BACKEND": OURS, "OPTIONS": {{"host": "127.0.0.1", "port": {smtp.port}}}}},
            "news": {{"BACKEND": OURS, "OPTIONS": {{"email_backend": LOCAL}}}},
        }}
    """)
    site.script("""
        import warnings
        from django.core import mail
        from pseudocron import run_due

        warnings.simplefilter("error", PendingDeprecationWarning)
        mail.send_mail("Receipt", "", None, ["ada@example.com"])
        mail.send_mail("News", "", None, ["bob@example.com"], using="news")
        assert run_due() == 2
        assert [(one.subject, one.sent_using) for one in mail.outbox] == [("News", "news")]
    """)
    assert [one.rcpt_tos for one in smtp.handler] == [["ada@example.com"]]
