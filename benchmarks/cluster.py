"""Measures a local cluster's recovery, its memory over many requests, and its prefix cache.

python -m benchmarks.cluster resume|overload|memory|prefix
"""

import argparse
import asyncio
import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import psutil

from benchmarks.local_cluster import TINY_TOKENS, running
from tests.support.server import GRANITE, wait_until
from twinserve_cli.clients.connection import Client, connect
from twinserve_cli.clients.errors import ClientError
from twinserve_cli.clients.load import PROMPT_TOKEN_IDS, Completion, generate, random_completion


async def resume() -> None:
    """The longest silence that a client sees, which includes the recompute."""
    rng = random.Random(0)
    with running("prefill", "prefill", "decode", "decode") as cluster:
        async with connect(cluster.url) as client:
            for fault in "freeze", "kill":
                for role, workers in cluster.workers.items():
                    prompt_tokens, new_tokens = (2000, 8) if role == "prefill" else (100, 1900)
                    completion = Completion(rng.choices(TINY_TOKENS, k=prompt_tokens), new_tokens)
                    stream = asyncio.create_task(generate(client, completion))
                    while not (busy := [w for w in workers if cluster.load_of(w).get("running")]):
                        await asyncio.sleep(0.01)
                    struck_at = time.perf_counter()
                    getattr(busy[0], fault)()
                    await stream
                    times = [struck_at, *(t for t in completion.chunk_times if t > struck_at)]
                    print(f"{fault} {role}: {max(b - a for a, b in pairwise(times)):.2f} s")
                    if fault == "freeze":
                        busy[0].thaw()
                        cluster.wait_until_serving(*workers)
            completion = Completion(rng.choices(TINY_TOKENS, k=2000), 1)
            await generate(client, completion)
            print(f"computing 2,000 tokens: {completion.chunk_times[0] - completion.sent_at:.2f} s")


async def overload(seconds: float, client_timeout: float | None, max_queued: int | None) -> None:
    """Arrivals at five times capacity, and then one request at a time."""
    rng, outcomes = random.Random(0), Counter[str]()

    async def send(client: Client, timeout: float | None = None) -> float:
        started = time.perf_counter()
        try:
            async with asyncio.timeout(timeout):
                await generate(client, Completion(rng.choices(TINY_TOKENS, k=200), 50))
            outcomes["served"] += 1
            return time.perf_counter() - started
        except TimeoutError:
            outcomes["timed out"] += 1
        except ClientError as error:
            if "HTTP 429" not in str(error):
                raise
            outcomes["429"] += 1
        return math.inf

    queue = ("--max-queued-requests", max_queued) if max_queued else ()
    with running("prefill", "decode", gateway_flags=queue) as cluster:
        async with connect(cluster.url) as client:
            normal = statistics.median([await send(client) for _ in range(9)])
            started = time.perf_counter()
            await asyncio.gather(*(send(client) for _ in range(128)))
            capacity = 128 / (time.perf_counter() - started)
            print(f"alone: {normal * 1000:.0f} ms; capacity: {capacity:.0f} requests/s")
            outcomes.clear()
            async with asyncio.TaskGroup() as flood:
                started = time.perf_counter()
                for index in range(int(seconds * 5 * capacity)):
                    await asyncio.sleep(started + index / (5 * capacity) - time.perf_counter())
                    flood.create_task(send(client, client_timeout))
                ended, during = time.perf_counter(), dict(outcomes)
                latencies = []
                while (latency := await send(client)) > 2 * normal:
                    latencies.append(latency)
                    await asyncio.sleep(0.1)
                recovery = time.perf_counter() - latency - ended
            print(f"in {ended - started:.0f} s: {during}")
            print("then, in seconds:", *(f"{each:.2f}" for each in latencies if each < math.inf))
            print(f"latency within twice normal after {recovery:.1f} s")


async def memory(requests: int) -> None:
    """Every prompt is new, so the prefix cache keeps turning over."""
    rng, step = random.Random(0), requests // 10

    async def send(client: Client, turns: Iterator[int]) -> None:
        for _ in turns:
            await generate(client, Completion(rng.choices(TINY_TOKENS, k=66), 2))

    with running("prefill", "decode", flags=("--max-total-tokens", 8192)) as cluster:
        members = [cluster.gateway, *cluster.workers["prefill"], *cluster.workers["decode"]]
        print("requests, then resident MB of the gateway, prefill and decode")
        async with connect(cluster.url) as client:
            for done in range(step, requests + 1, step):
                turns = iter(range(step))
                await asyncio.gather(*(send(client, turns) for _ in range(64)))
                sizes = (psutil.Process(m.process.pid).memory_info().rss / 1e6 for m in members)
                print(done, *(f"{size:.1f}" for size in sizes), flush=True)
        wait_until(cluster.is_idle)


async def prefix() -> None:
    """Two questions of 16 tokens on one prefix of 2,048."""
    rng = random.Random(0)
    with running("prefill", "decode", model=GRANITE) as cluster:
        async with connect(cluster.url) as client:
            await generate(client, random_completion(rng, 20, 2))
            for _ in range(3):
                shared, seconds = rng.choices(PROMPT_TOKEN_IDS, k=2048), []
                for _ in range(2):
                    completion = Completion(shared + rng.choices(PROMPT_TOKEN_IDS, k=16), 1)
                    await generate(client, completion)
                    seconds.append(completion.chunk_times[0] - completion.sent_at)
                first, second = seconds
                print(f"first: {first:.2f} s; second: {second:.3f} s; {first / second:.0f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["resume", "overload", "memory", "prefix"])
    parser.add_argument("--seconds", type=float, default=60, help="overload: how long it lasts")
    parser.add_argument("--client-timeout", type=float, help="overload: seconds until they leave")
    parser.add_argument("--max-queued-requests", type=int, help="overload: for the gateway")
    parser.add_argument("--requests", type=int, default=20000, help="memory")
    arguments = parser.parse_args()
    match arguments.measurement:
        case "resume":
            asyncio.run(resume())
        case "overload":
            limits = arguments.client_timeout, arguments.max_queued_requests
            asyncio.run(overload(arguments.seconds, *limits))
        case "memory":
            asyncio.run(memory(arguments.requests))
        case "prefix":
            asyncio.run(prefix())


if __name__ == "__main__":
    main()
