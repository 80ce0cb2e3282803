"""Measure a running server, and any peers, on five workloads through streamed /v1/completions."""

import argparse
import asyncio
import json
import random
import statistics
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from twinserve_cli.clients.connection import Client, connect
from twinserve_cli.clients.errors import ClientError
from twinserve_cli.clients.load import Completion, generate, random_completion

LONG_PROMPT_TOKENS = 2_048
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    unit: str
    measure: Callable[[Client, random.Random], Awaitable[float]]
    lower_is_better: bool = False


@dataclass(frozen=True)
class Result:
    """`runs` and `medians` have one entry per server: ours, then the peers."""

    runs: list[list[float]]
    medians: list[float]
    ratio_to_best_peer: float | None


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


async def measure_decode(client: Client, rng: random.Random) -> float:
    completion = random_completion(rng, num_prompt_tokens=64, max_tokens=128)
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


async def measure_throughput(
    client: Client,
    rng: random.Random,
    num_clients: int,
    num_prompt_tokens: int,
    max_tokens: int,
) -> float:
    batch = [random_completion(rng, num_prompt_tokens, max_tokens) for _ in range(num_clients)]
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


WORKLOADS = [
    Workload("single", "1 client, 64 in / 128 out", "decode tok/s", measure_decode),
    Workload("prefill", "one 2,048-token prompt", "prompt tok/s", measure_prefill),
    Workload(
        "chat16",
        "16 clients, 256 in / 64 out",
        "output tok/s",
        partial(measure_throughput, num_clients=16, num_prompt_tokens=256, max_tokens=64),
    ),
    Workload(
        "decode32",
        "32 clients, 32 in / 128 out",
        "output tok/s",
        partial(measure_throughput, num_clients=32, num_prompt_tokens=32, max_tokens=128),
    ),
    Workload(
        "stall",
        "4 streams meet a 2,048-token prompt",
        "longest gap, s",
        measure_stall,
        lower_is_better=True,
    ),
]


async def warm_up(client: Client, rng: random.Random) -> None:
    for num_clients in (1, 4):
        await measure_throughput(client, rng, num_clients, num_prompt_tokens=32, max_tokens=8)


async def run_workload(
    workload: Workload, clients: list[Client], num_repeats: int, seed: int
) -> Result:
    runs: list[list[float]] = [[] for _ in clients]
    for repeat in range(num_repeats):
        # Taking turns spreads any drift in the machine's speed over all the servers.
        for client, figures in zip(clients, runs, strict=True):
            rng = random.Random(f"{seed}/{workload.name}/{repeat}")
            figures.append(await workload.measure(client, rng))
            log(f"{workload.name} {repeat + 1}/{num_repeats} {client.url}: {figures[-1]:.2f}")

    ours, *peers = medians = [statistics.median(figures) for figures in runs]
    ratio = None
    if peers:
        ratio = min(peers) / ours if workload.lower_is_better else ours / max(peers)
    return Result(runs, medians, ratio)


async def run_benchmark(
    urls: list[str], workloads: list[Workload], num_repeats: int, seed: int
) -> dict[Workload, Result]:
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(url)) for url in urls]
        for client in clients:
            log(f"warming up {client.url} ({client.model})")
            await warm_up(client, random.Random(f"{seed}/warm-up"))
        return {
            workload: await run_workload(workload, clients, num_repeats, seed)
            for workload in workloads
        }


def format_table(urls: list[str], results: dict[Workload, Result]) -> str:
    header = ["Workload", "Figure", *urls]
    if len(urls) > 1:
        header.append("vs best peer (>1 is ahead)")
    rows = [header]
    for workload, result in results.items():
        row = [f"{workload.name}: {workload.description}", workload.unit]
        decimals = 3 if workload.lower_is_better else 1
        row += [f"{median:.{decimals}f}" for median in result.medians]
        if result.ratio_to_best_peer is not None:
            row.append(f"{result.ratio_to_best_peer:.2f}x")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def log(message: str) -> None:
    print(message, file=sys.stderr)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", metavar="URL", help="our server, such as http://127.0.0.1:8000")
    parser.add_argument(
        "--peer", action="append", default=[], metavar="URL", help="a server to compare; repeatable"
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=[workload.name for workload in WORKLOADS],
        help="run only this workload; repeatable",
    )
    parser.add_argument(
        "--repeat", type=int, default=1, metavar="N", help="report the median of N runs"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run to FILE")
    parser.add_argument(
        "--seed",
        type=int,
        default=random.randrange(2**32),
        help="seed of the prompts; new each time by default, because a server that has already "
        "seen a seed can answer from its prefix cache",
    )
    arguments = parser.parse_args()
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    urls = [arguments.url, *arguments.peer]
    workloads = [w for w in WORKLOADS if arguments.only is None or w.name in arguments.only]
    log(f"seed {arguments.seed}")
    try:
        results = asyncio.run(run_benchmark(urls, workloads, arguments.repeat, arguments.seed))
    except ClientError as error:
        sys.exit(f"benchmark failed: {error}")

    print(format_table(urls, results))
    if arguments.json:
        report = {
            "seed": arguments.seed,
            "servers": urls,
            "workloads": {
                workload.name: {"unit": workload.unit, **asdict(result)}
                for workload, result in results.items()
            },
        }
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
