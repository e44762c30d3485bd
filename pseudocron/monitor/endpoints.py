"""The two URLs that monitors poll."""

import json
from importlib import import_module

from werkzeug.wrappers import Request, Response

from pseudocron.model.errors import StoreError
from pseudocron.monitor.health import Health, check
from pseudocron.monitor.reading import Finding
from pseudocron.runtime import Runtime
from pseudocron.web import tokens

# With the store down, the caller's token cannot be checked, so the reply gives no details.
_STORE_DOWN = "The store is not available."


def _reply(body: str | bytes, status: int, content_type: str = "text/plain; charset=utf-8") -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(body, status, headers, content_type=content_type)


def _refusal(runtime: Runtime, request: Request) -> Response | None:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    for text in bearer.strip() if scheme.lower() == "bearer" else "", request.args.get("token", ""):
        if (token := tokens.read(runtime, "monitor", text)) and tokens.is_live(runtime, token):
            return None
    response = _reply("This needs a valid, unexpired monitoring token.\n", 401)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def health(runtime: Runtime, request: Request) -> Response:
    try:
        if refusal := _refusal(runtime, request):
            return refusal
        found = check(runtime)
    except StoreError:
        found = Health(
            [Finding("store", "error", _STORE_DOWN, f"`{runtime.command} doctor` names the cause.")]
        )
    body = {"ok": found.ok, "summary": found.summary, "findings": [one._asdict() for one in found.findings]}
    return _reply(json.dumps(body), 200 if found.ok else 503, "application/json")


def metrics(runtime: Runtime, request: Request) -> Response:
    try:
        if refusal := _refusal(runtime, request):
            return refusal
        try:
            import_module("prometheus_client")
        except ImportError:
            return _reply('Metrics need prometheus-client: pip install "pseudocron[prometheus]"\n', 501)
        from pseudocron.monitor.metrics import CONTENT_TYPE, render

        return _reply(render(runtime), 200, CONTENT_TYPE)
    except StoreError:
        return _reply(f"{_STORE_DOWN}\n", 503)
