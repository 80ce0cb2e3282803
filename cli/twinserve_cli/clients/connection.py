"""JSON requests and event streams over HTTP, with every failure as a ClientError."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from twinserve_cli.clients.errors import ClientError

SILENCE_TIMEOUT_SECONDS = 600
_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    url: str
    model: str

    async def post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        async with _request(self.http, self.url + route, {"model": self.model} | body) as response:
            return await response.json()

    async def events(self, route: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """The chunks of a streamed reply, with its usage. Cancelling disconnects."""
        streamed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        finished = counted = False
        async with _request(self.http, self.url + route, streamed | body) as response:
            async for line in response.content:
                field, _, payload = line.decode(errors="replace").partition(":")
                payload = payload.strip()
                if field not in ("data", "error") or payload == "[DONE]":
                    continue
                if field == "error" or (event := json.loads(payload)).get("error"):
                    raise ClientError(f"{response.url}: the stream failed: {_message(payload)}")
                finished |= any(each.get("finish_reason") for each in event.get("choices") or ())
                counted |= bool(event.get("usage"))
                yield event
        if not (finished and counted):
            raise ClientError(f"{self.url}: the stream ended without a finish reason or usage")


@asynccontextmanager
async def connect(
    url: str, api_key: str | None = None, model: str | None = None
) -> AsyncIterator[Client]:
    """With no `model`, takes the first that the server lists."""
    if not url.startswith(("http://", "https://")):
        raise ClientError(f"{url} must start with http:// or https://")
    url = url.rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        # A capped pool would queue requests in the client, and a pooled connection can be closed
        # by the server just as it is reused.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_TIMEOUT_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as http:
        if model is None:
            async with _request(http, f"{url}/v1/models") as response:
                models = (await response.json()).get("data")
            if not models:
                raise ClientError(f"{url}: /v1/models lists no model")
            model = models[0]["id"]
        yield Client(http, url, model)


@asynccontextmanager
async def _request(
    http: aiohttp.ClientSession, url: str, body: dict[str, Any] | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with http.request("GET" if body is None else "POST", url, json=body) as response:
            if response.status != 200:
                reason = _message(await response.text(errors="replace"))
                hint = " (give --api-key or TWINSERVE_API_KEY)" * (response.status == 401)
                raise ClientError(f"{url}: HTTP {response.status}: {reason}{hint}")
            yield response
    except aiohttp.ClientConnectorError as error:
        raise ClientError(f"cannot reach a server at {url}: {error.os_error}") from error
    except (aiohttp.ClientError, json.JSONDecodeError) as error:
        raise ClientError(f"{url}: {type(error).__name__}: {error}") from error


def _message(text: str) -> str:
    """The message of an OpenAI error, or else the start of whatever was sent."""
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return " ".join(text.split())[:_SHOWN_CHARACTERS]
