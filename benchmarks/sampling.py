"""What each sampling option costs over greedy, for 16 streamed chats on a running server.

python -m benchmarks.sampling URL [--repeat N]
"""

import argparse
import asyncio
import random
import statistics
import time
from typing import Any

from benchmarks.workloads import random_words
from twinserve_cli.clients.connection import Client, connect
from twinserve_cli.clients.errors import ClientError

_CLIENTS, _TOKENS = 16, 48
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": _TOKENS}
OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top_p": {"temperature": 0.8, "top_p": 0.9},
    "penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "logprobs": {"logprobs": True, "top_logprobs": 20},
    "schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _PEOPLE}},
        "ignore_eos": False,
    },
}


async def seconds_per_step(client: Client, rng: random.Random, options: dict[str, Any]) -> float:
    """From the moment that every chat is streaming to the moment that the first ends."""

    async def chunk_times() -> list[float]:
        messages = [{"role": "user", "content": f"List people who work on {random_words(rng, 2)}."}]
        body = {"messages": messages, "max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True}
        events = client.events("/v1/chat/completions", body | options)
        return [time.perf_counter() async for event in events if event["choices"]]

    # A chat's first chunk may hold only its role.
    chats = [times[1:] for times in await asyncio.gather(*(chunk_times() for _ in range(_CLIENTS)))]
    if max(map(len, chats)) < 0.9 * _TOKENS:
        raise ClientError(f"{client.url}: no chat had a chunk for nearly every token")
    start, end = max(times[0] for times in chats), min(times[-1] for times in chats)
    return (end - start) / max(sum(start < at <= end for at in times) for times in chats)


async def compare(url: str, repeats: int) -> None:
    runs: dict[str, list[float]] = {name: [] for name in OPTIONS}
    async with connect(url) as client:
        for repeat in range(repeats):
            for name, options in OPTIONS.items():
                runs[name].append(await seconds_per_step(client, random.Random(repeat), options))
    greedy = statistics.median(runs["greedy"])
    for name, seconds in runs.items():
        median = statistics.median(seconds)
        print(f"{name:10} {median * 1e3:6.1f} ms a step {median / greedy - 1:+6.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--repeat", type=int, default=3, help="report the median of so many runs")
    arguments = parser.parse_args()
    asyncio.run(compare(arguments.url, arguments.repeat))
