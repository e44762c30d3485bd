"""The stored form of a mail.

A job's args are for people to read, and hold at most 1 MB. So the mail itself is stored in chunks, as
messages to its job. Those are written with the job, are shown nowhere, and go once it is done or deleted.

It is stored as its fields and not as MIME, since a backend for a provider's API reads the fields.
"""

import inspect
import sys
from base64 import b64decode, b64encode
from email import message_from_bytes, policy
from email.message import Message, MIMEPart
from email.mime.base import MIMEBase
from typing import Any, ClassVar, Literal

import msgspec
from django.core.mail import EmailAlternative, EmailAttachment, EmailMessage, EmailMultiAlternatives
from django.utils.encoding import force_str

from pseudocron.args.values import decode, encode
from pseudocron.jobs import steps
from pseudocron.jobs.job import Job
from pseudocron.model.errors import Fail, InvalidInput

MESSAGE = "mail"  # the name of the job's messages
MAX_BYTES = 25 * 2**20
SEND_DIRECTLY = "Send it with the real backend, through connection= or using="

_CHUNK = 720_000  # bytes, which as Base64 are within what a record holds
_ADDRESSES = "to", "cc", "bcc", "reply_to"
_NOT_ATTRIBUTES = "body", "alternatives", "attachments", "connection"
_DJANGOS_CLASSES = EmailMessage, EmailMultiAlternatives
# The methods with which Django turns a message into what is sent.
_RENDERERS = {"message", "recipients"} | {
    name
    for kind in _DJANGOS_CLASSES
    for name, value in vars(kind).items()
    if inspect.isfunction(value) and name.startswith("_") and not name.startswith("__")
}


class _Part(msgspec.Struct):
    """The body, an alternative or an attachment."""

    kind: Literal["text", "bytes", "MIMEBase", "MIMEPart"]
    data: bytes
    mimetype: str | None = None
    filename: str | None = None


class _Mail(msgspec.Struct):
    attributes: dict[str, str]  # each one encoded, as args are
    left_out: dict[str, str]  # why each of the others could not be stored
    lasting_headers: dict[str, str]
    body: _Part
    alternatives: list[_Part]
    attachments: list[_Part]


class _ParsedMIMEBase(MIMEBase):
    """Before 6.0, Django attaches only a `MIMEBase`, whose constructor does not suit a parser."""

    def __init__(self, policy: Any = policy.compat32) -> None:
        Message.__init__(self, policy)


class QueuedMessage(EmailMultiAlternatives):
    """What the real backend is given."""

    _left_out: ClassVar[dict[str, str]] = {}

    def message(self, **options: Any) -> Any:
        # Not in `extra_headers`, since a provider's API may refuse these two there.
        mime = super().message(**options)
        for name, value in self._lasting_headers.items():
            mime.replace_header(name, value)
        return mime

    def __getattr__(self, name: str) -> Any:
        if name in self._left_out:  # without it, the backend would send another mail than the one meant
            raise Fail(f"The backend needs an attribute that could not be queued: {self._left_out[name]}")
        raise AttributeError(name)


def pack(message: Any) -> tuple[dict[str, Any], list[str]]:
    """What may be shown of a message, and its chunks. Raises as Django does for a bad header."""
    _refuse_own_rendering(type(message))
    fields = _fields(message)
    attributes = {name: encode(value, f"The mail's {name}") for name, value in fields.items()}
    left_out = {}
    others = _other_attributes(message)
    for name in others.keys() - fields.keys():
        try:
            attributes[name] = encode(others[name], name)
        except InvalidInput as error:
            left_out[name] = str(error)

    heading: Any = EmailMessage()  # with no content, so that Django checks the headers at little cost
    heading.__dict__.update(fields)
    mime = heading.message()
    lasting = {name: str(mime[name]) for name in ("Message-ID", "Date")}

    body = _part(message.body or "")
    alternatives = [_part(*one) for one in getattr(message, "alternatives", ())]
    attachments = [
        _mime_part(one) if isinstance(one, Message) else _part(one[1], one[2], one[0])
        for one in message.attachments
    ]
    _check_size("body and alternatives", sum(len(one.data) for one in (body, *alternatives)))
    _check_size("attachments", sum(map(_size, message.attachments, attachments)))

    data = msgspec.msgpack.encode(_Mail(attributes, left_out, lasting, body, alternatives, attachments))
    chunks = [f'"{b64encode(data[at : at + _CHUNK]).decode()}"' for at in range(0, len(data), _CHUNK)]
    shown = {name: fields[name] for name in ("subject", "to", "cc", "bcc", "from_email") if fields[name]}
    return shown | {"message_id": lasting["Message-ID"]}, chunks


def read(job: Job, message_id: str, fields: dict[str, Any]) -> QueuedMessage:
    """The stored mail, with what `pack` gave to be shown in place of its own."""
    chunks = steps.read_messages(job.site.store, job.record.key, MESSAGE)
    try:
        mail = msgspec.msgpack.decode(b"".join(b64decode(one[1:-1]) for one in chunks), type=_Mail)
    except (msgspec.DecodeError, ValueError):
        raise Fail("The store does not have this mail's content") from None
    message = QueuedMessage()
    message.__dict__.update(
        {name: decode(value) for name, value in mail.attributes.items()},
        body=_content(mail.body),
        alternatives=[EmailAlternative(_content(one), one.mimetype) for one in mail.alternatives],
        attachments=[_attachment(one) for one in mail.attachments],
        _left_out=mail.left_out,
        _lasting_headers=mail.lasting_headers | {"Message-ID": message_id},
    )
    for name, value in fields.items():
        setattr(message, name, list(value) if name in _ADDRESSES else value)
    return message


def _refuse_own_rendering(kind: type) -> None:
    """Such a class may sign or encrypt the mail, and its fields alone would go out without that."""
    for base in kind.__mro__:
        if base not in (*_DJANGOS_CLASSES, QueuedMessage) and (own := _RENDERERS & vars(base).keys()):
            raise InvalidInput(
                f"{base.__name__} has its own {min(own)}(), so it cannot be queued. {SEND_DIRECTLY}"
            )


def _fields(message: Any) -> dict[str, Any]:
    """Django's own, less the content. Lazy text is translated now."""

    def plain(value: object) -> Any:
        return force_str(value, strings_only=True)

    fields = {name: plain(getattr(message, name)) for name in ("subject", "from_email", "content_subtype")}
    fields |= {name: [plain(one) for one in getattr(message, name)] for name in _ADDRESSES}
    fields["extra_headers"] = {name: plain(value) for name, value in message.extra_headers.items()}
    return fields | {"encoding": message.encoding}


def _other_attributes(message: Any) -> dict[str, Any]:
    """What the app or a subclass has set, such as Anymail's `tags`."""
    found: dict[str, Any] = {}
    for owner in (*reversed(type(message).__mro__), message):
        if owner not in _DJANGOS_CLASSES:
            found |= vars(owner)
    unset = getattr(sys.modules.get("anymail.utils"), "UNSET", object())  # Anymail's default for each
    return {
        name: value
        for name, value in found.items()
        if not name.startswith("_") and name not in _NOT_ATTRIBUTES and value is not unset
    }


def _part(content: Any, mimetype: str | None = None, filename: object = None) -> _Part:
    if isinstance(content, EmailMessage):
        content = content.message()
    if isinstance(content, Message):
        content = content.as_bytes()
    name = force_str(filename, strings_only=True)
    if isinstance(content, bytes | bytearray | memoryview):
        return _Part("bytes", bytes(content), mimetype, name)
    return _Part("text", str(content).encode(errors="surrogatepass"), mimetype, name)


def _mime_part(part: Message) -> _Part:
    return _Part("MIMEPart" if isinstance(part, MIMEPart) else "MIMEBase", part.as_bytes())


def _size(attachment: object, part: _Part) -> int:
    """A MIME object is stored with its transfer encoding, which does not count."""
    if isinstance(attachment, Message):
        return sum(len(one.get_payload(decode=True) or b"") for one in attachment.walk())
    return len(part.data)


def _check_size(what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InvalidInput(
            f"The mail's {what} have {size:,} bytes, and the limit is 25 MB ({MAX_BYTES:,}). Send a link."
        )


def _content(part: _Part) -> str | bytes:
    return part.data.decode(errors="surrogatepass") if part.kind == "text" else part.data


def _attachment(part: _Part) -> Any:
    if part.kind == "MIMEBase":
        return message_from_bytes(part.data, _ParsedMIMEBase)
    if part.kind == "MIMEPart":
        return message_from_bytes(part.data, policy=policy.default)
    return EmailAttachment(part.filename, _content(part), part.mimetype)
