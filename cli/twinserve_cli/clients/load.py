"""Requests of a fixed size to /v1/completions, with every chunk timed."""

import random
import time
from dataclasses import dataclass, field

from twinserve_cli.clients.connection import Client
from twinserve_cli.clients.errors import ClientError

# Ordinary tokens in common vocabularies, whose special tokens sit at one end or the other.
PROMPT_TOKEN_IDS = range(1_000, 30_000)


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


def random_completion(rng: random.Random, num_prompt_tokens: int, max_tokens: int) -> Completion:
    return Completion(rng.choices(PROMPT_TOKEN_IDS, k=num_prompt_tokens), max_tokens)


async def generate(client: Client, completion: Completion) -> None:
    """Generates exactly `max_tokens` greedy tokens, or raises ClientError."""
    body = {
        "prompt": completion.prompt_token_ids,
        "max_tokens": completion.max_tokens,
        "temperature": 0,
        "ignore_eos": True,
    }
    usage: dict[str, int] = {}
    completion.sent_at = time.perf_counter()
    async for event in client.events("/v1/completions", body):
        if choices := event.get("choices"):
            completion.chunk_times.append(time.perf_counter())
            completion.finished |= choices[0].get("finish_reason") is not None
        usage = event.get("usage") or usage

    expected_usage = {
        "prompt_tokens": len(completion.prompt_token_ids),
        "completion_tokens": completion.max_tokens,
    }
    for name, expected in expected_usage.items():
        if usage.get(name) != expected:
            raise ClientError(f"{client.url}: expected {expected} {name}, got {usage.get(name)}")
    completion.num_output_tokens = usage["completion_tokens"]
