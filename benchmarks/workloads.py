"""What a server is asked to do in a benchmark, and the figure that is taken of each."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from twinserve_cli.clients.connection import Client
from twinserve_cli.clients.errors import ClientError
from twinserve_cli.clients.load import Completion, generate, random_completion

LONG_PROMPT_TOKENS = 2_048
POLL_SECONDS = 0.02
# Each is one token in common vocabularies.
WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work number night "
    "point home water room mother area money story fact month lot right study book eye job word "
    "side kind head house service friend father power hour game line end member law car city name"
)


@dataclass(frozen=True)
class Size:
    clients: int
    prompt_tokens: int
    output_tokens: int


SIZES = {
    "single": Size(1, 64, 128),
    "prefill": Size(1, LONG_PROMPT_TOKENS, 1),
    "chat16": Size(16, 256, 64),
    "decode32": Size(32, 32, 128),
}


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    unit: str
    measure: Callable[[Client, random.Random], Awaitable[float]]
    lower_is_better: bool = False


@asynccontextmanager
async def streaming(client: Client, completions: list[Completion]) -> AsyncIterator[None]:
    """Stream in the background. A failure interrupts the body; leaving disconnects what is left."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(generate(client, completion)) for completion in completions]
            yield
            for task in tasks:
                task.cancel()
    except* ClientError as errors:
        raise errors.exceptions[0] from None


async def measure_decode(client: Client, rng: random.Random, size: Size) -> float:
    completion = random_completion(rng, size.prompt_tokens, size.output_tokens)
    await generate(client, completion)
    if len(completion.chunk_times) < 2:
        raise ClientError(f"{client.url}: the reply came in one chunk, so decode cannot be timed")
    # The first token belongs to prefill.
    decode_seconds = completion.chunk_times[-1] - completion.chunk_times[0]
    return (completion.num_output_tokens - 1) / decode_seconds


async def measure_prefill(client: Client, rng: random.Random) -> float:
    completion = random_completion(rng, LONG_PROMPT_TOKENS, max_tokens=1)
    await generate(client, completion)
    return LONG_PROMPT_TOKENS / (completion.chunk_times[0] - completion.sent_at)


async def measure_throughput(client: Client, rng: random.Random, size: Size) -> float:
    batch = [
        random_completion(rng, size.prompt_tokens, size.output_tokens) for _ in range(size.clients)
    ]
    await asyncio.gather(*(generate(client, completion) for completion in batch))
    started_at = min(completion.sent_at for completion in batch)
    ended_at = max(completion.chunk_times[-1] for completion in batch)
    return sum(completion.num_output_tokens for completion in batch) / (ended_at - started_at)


async def measure_stall(client: Client, rng: random.Random) -> float:
    # A decode step for every token of the long prompt outlasts its prefill at any chunk size
    # above one. The streams are cut off once they have been seen to survive it.
    streams = [random_completion(rng, 32, max_tokens=LONG_PROMPT_TOKENS) for _ in range(4)]
    long_prompt = random_completion(rng, LONG_PROMPT_TOKENS, max_tokens=1)

    async def wait_for_more_chunks(num_chunks: int) -> None:
        targets = [len(stream.chunk_times) + num_chunks for stream in streams]
        while not any(stream.finished for stream in streams):
            if all(len(s.chunk_times) >= n for s, n in zip(streams, targets, strict=True)):
                return
            await asyncio.sleep(POLL_SECONDS)
        raise ClientError(f"{client.url}: a stream ended before the stall could be measured")

    async with streaming(client, streams):
        await wait_for_more_chunks(8)
        await generate(client, long_prompt)
        await wait_for_more_chunks(2)

    # Give the server a few steps to drop the streams, so it is idle during the next one's turn.
    await generate(client, random_completion(rng, num_prompt_tokens=8, max_tokens=16))

    return max(
        later - earlier
        for stream in streams
        for earlier, later in pairwise(stream.chunk_times)
        if later > long_prompt.sent_at
    )


def random_words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=count))


async def measure_turns(client: Client, rng: random.Random) -> float:
    """Each chat sends its whole history, with the server's own replies, as soon as it can."""
    system = {"role": "system", "content": random_words(rng, 1_500)}
    chats = [[random_words(rng, 32) for _ in range(5)] for _ in range(8)]

    async def converse(questions: list[str]) -> int:
        messages, tokens = [system], 0
        for question in questions:
            messages.append({"role": "user", "content": question})
            body = {"messages": messages, "max_tokens": 64, "temperature": 0, "ignore_eos": True}
            reply = await client.post("/v1/chat/completions", body)
            content = reply["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": content})
            if (count := reply["usage"]["completion_tokens"]) != body["max_tokens"]:
                raise ClientError(f"{client.url}: a reply ended after {count} tokens")
            tokens += count
        return tokens

    started_at = time.perf_counter()
    tokens = sum(await asyncio.gather(*map(converse, chats)))
    return tokens / (time.perf_counter() - started_at)


def _sized(name: str, unit: str, measure: Callable[..., Awaitable[float]]) -> Workload:
    size = SIZES[name]
    clients = f"{size.clients} client{'s' * (size.clients > 1)}"
    description = f"{clients}, {size.prompt_tokens} in / {size.output_tokens} out"
    return Workload(name, description, unit, partial(measure, size=size))


WORKLOADS = [
    _sized("single", "decode tok/s", measure_decode),
    Workload("prefill", "one 2,048-token prompt", "prompt tok/s", measure_prefill),
    _sized("chat16", "output tok/s", measure_throughput),
    _sized("decode32", "output tok/s", measure_throughput),
    Workload(
        "stall",
        "4 streams meet a 2,048-token prompt",
        "longest gap, s",
        measure_stall,
        lower_is_better=True,
    ),
    Workload("turns", "8 chats of 5 turns on one system prompt", "output tok/s", measure_turns),
]


async def warm_up(client: Client, rng: random.Random) -> None:
    for clients in (1, 4):
        await measure_throughput(client, rng, Size(clients, prompt_tokens=32, output_tokens=8))
