"""A streaming client for OpenAI-style /v1/completions that times every chunk."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

SILENCE_TIMEOUT_SECONDS = 600


class LoadError(Exception):
    """A server did not do the work it was asked for, so its timing means nothing."""


@dataclass
class Completion:
    """One request and its timeline on the `time.perf_counter` clock, filled in as it streams.

    Chunks are not tokens: a server may merge several tokens into one chunk, or send none for a
    token without text. Only `num_output_tokens`, which comes from usage, counts tokens.
    """

    prompt_token_ids: list[int]
    max_tokens: int
    sent_at: float = 0.0
    chunk_times: list[float] = field(default_factory=list)
    num_output_tokens: int = 0
    finished: bool = False


@dataclass(frozen=True)
class LoadClient:
    http: aiohttp.ClientSession
    url: str
    model: str

    async def stream(self, completion: Completion) -> None:
        """Generate exactly `max_tokens` greedy tokens, or raise. Cancelling disconnects."""
        body = {
            "model": self.model,
            "prompt": completion.prompt_token_ids,
            "max_tokens": completion.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        usage = None
        completion.sent_at = time.perf_counter()
        async with _request(self.http, "POST", f"{self.url}/v1/completions", body) as response:
            async for event in _read_events(response):
                if choices := event.get("choices"):
                    completion.chunk_times.append(time.perf_counter())
                    completion.finished |= choices[0].get("finish_reason") is not None
                usage = event.get("usage") or usage

        if usage is None or not completion.finished:
            raise LoadError(f"{self.url}: the stream ended without a finish reason or usage")
        expected_usage = {
            "prompt_tokens": len(completion.prompt_token_ids),
            "completion_tokens": completion.max_tokens,
        }
        for name, expected in expected_usage.items():
            if usage.get(name) != expected:
                raise LoadError(f"{self.url}: expected {expected} {name}, got {usage.get(name)}")
        completion.num_output_tokens = usage["completion_tokens"]


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[LoadClient]:
    """Open a client for the first model that the server at `url` lists."""
    url = url.rstrip("/").removesuffix("/v1")
    # A capped pool would queue requests in the client, and a pooled connection can be closed by
    # the server just as it is reused.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        async with _request(http, "GET", f"{url}/v1/models") as response:
            models = (await response.json()).get("data")
        if not models:
            raise LoadError(f"{url}: /v1/models lists no model")
        yield LoadClient(http, url, models[0]["id"])


@asynccontextmanager
async def _request(
    http: aiohttp.ClientSession, method: str, url: str, body: dict[str, Any] | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with http.request(method, url, json=body) as response:
            if response.status != 200:
                raise LoadError(f"{url}: HTTP {response.status}: {await response.text()}")
            yield response
    except (aiohttp.ClientError, json.JSONDecodeError) as error:
        raise LoadError(f"{url}: {type(error).__name__}: {error}") from error


async def _read_events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        field_name, _, payload = line.decode(errors="replace").partition(":")
        payload = payload.strip()
        if field_name not in ("data", "error") or payload == "[DONE]":
            continue
        if field_name == "error" or (event := json.loads(payload)).get("error"):
            raise LoadError(f"{response.url}: error event: {payload}")
        yield event
