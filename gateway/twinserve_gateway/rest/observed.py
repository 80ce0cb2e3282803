"""Gives every reply its request id, and every request for a generation its record."""

from collections.abc import Awaitable
from contextlib import nullcontext

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from twinserve_gateway.telemetry.monitor import Monitor
from twinserve_gateway.telemetry.record import REQUEST_ID_HEADER, choose_request_id

_GENERATING = "/v1/completions", "/v1/chat/completions"


class Observed:
    """Goes around the whole app, to see its every reply. Leaves the record in the scope."""

    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        request_id = choose_request_id(headers.get(REQUEST_ID_HEADER))

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                id_header = REQUEST_ID_HEADER.encode(), request_id.encode()
                message["headers"] = [*message.get("headers", ()), id_header]
                self._note_status(scope, message["status"])
            return send(message)

        with (
            self._monitor.observe(f"POST {path}", request_id, headers.get("traceparent", ""))
            if scope["method"] == "POST" and path in _GENERATING
            else nullcontext()
        ) as scope["record"]:
            await self._app(scope, receive, send_with_id)

    def _note_status(self, scope: Scope, status: int) -> None:
        """Errors of the gateway's own kinds have reached the record by now. HTTP has others."""
        if (record := scope["record"]) is None:
            if status == 401:
                self._monitor.count_wrong_key()
        elif 400 <= status < 500 and not record.refusal:
            record.refusal = "unauthenticated" if status == 401 else "invalid"
