"""Writes a generation to an HTTP client, for as long as the client stays."""

import asyncio
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import orjson
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from twinserve_gateway.errors import RETRY_AFTER_S, GatewayError, UnavailableError
from twinserve_gateway.generation import Generation
from twinserve_gateway.rest.refusals import error_reply
from twinserve_gateway.rest.replies import Json, Reply

_INLINE_LOGPROB_TOKENS = 64
_EVENT_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_Result = TypeVar("_Result")


def json_response(content: Json, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    status, content = error_reply(error)
    response = json_response(content, status)
    if isinstance(error, UnavailableError):
        response.headers["retry-after"] = str(RETRY_AFTER_S)
    return response


class GenerationResponse(Response):
    """Listens for a disconnect throughout, since a request can wait long with nothing to write."""

    def __init__(self, generation: Generation, reply: Reply, *, stream: bool) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(
                receive,
                self._write_events(scope, send)
                if self._stream
                else self._write(scope, receive, send),
            )

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            choices = await self._generation.whole()
            tokens = sum(len(choice.tokens) for choice in choices)
            if self._reply.has_logprobs and tokens > _INLINE_LOGPROB_TOKENS:
                response = json_response(await asyncio.to_thread(self._reply.whole, choices))
            else:
                response = json_response(self._reply.whole(choices))
        except GatewayError as error:
            scope["record"].fail(error)
            response = error_response(error)
        await response(scope, receive, send)

    async def _write_events(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM_HEADERS})
        ending = b"data: [DONE]\n\n"
        try:
            async with aclosing(self._generation.deltas()) as deltas:
                async for delta in deltas:
                    event = _event(self._reply.chunk(delta))
                    await send({"type": "http.response.body", "body": event, "more_body": True})
            ending = b"".join(map(_event, self._reply.closing_chunks())) + ending
        except GatewayError as error:
            scope["record"].fail(error)
            _, content = error_reply(error)
            ending = _event(content) + ending
        await send({"type": "http.response.body", "body": ending})


async def while_connected(receive: Receive, work: Coroutine[Any, Any, _Result]) -> _Result:
    """Cancels the work if the client leaves, which uvicorn does not. Read the body first."""
    task = asyncio.create_task(work)
    # The only message left to receive is the disconnect.
    disconnect = asyncio.ensure_future(receive())
    disconnect.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if disconnect.done():
            raise ClientDisconnect from None
        raise
    finally:
        disconnect.cancel()


def _event(content: Json) -> bytes:
    data = orjson.dumps(content)
    if not data.isascii():
        # Clients that read with str.splitlines would also break a line at these three.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: " + data + b"\n\n"
