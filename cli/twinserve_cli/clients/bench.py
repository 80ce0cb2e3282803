"""A load test: many requests of one size, and their latencies and throughput."""

import asyncio
import random
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from twinserve_cli.clients.connection import Client
from twinserve_cli.clients.display import print_table, progress_bar
from twinserve_cli.clients.errors import ClientError
from twinserve_cli.clients.load import Completion, generate, random_completion

LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2e": "Whole request",
}
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Load:
    requests: int
    input_tokens: int
    output_tokens: int
    # With a rate, requests arrive whatever the server does, and `concurrency` is all of them.
    concurrency: int
    rate: float | None
    seed: int


@dataclass(frozen=True)
class Measurement:
    completed: list[Completion]
    errors: list[str]

    @property
    def started_at(self) -> float:
        return min(each.sent_at for each in self.completed)

    def latencies_ms(self) -> dict[str, list[float]]:
        """TPOT is one mean for each request, and ITL is every gap between two chunks."""
        done = self.completed
        seconds = {
            "ttft": [each.chunk_times[0] - each.sent_at for each in done],
            "tpot": [
                (each.chunk_times[-1] - each.chunk_times[0]) / (each.num_output_tokens - 1)
                for each in done
                if len(each.chunk_times) > 1 and each.num_output_tokens > 1
            ],
            "itl": [b - a for each in done for a, b in pairwise(each.chunk_times)],
            "e2e": [each.chunk_times[-1] - each.sent_at for each in done],
        }
        return {name: [1000 * s for s in values] for name, values in seconds.items() if values}

    def summary(self) -> dict[str, Any]:
        done = self.completed
        seconds = max(each.chunk_times[-1] for each in done) - self.started_at
        return {
            "completed": len(done),
            "failed": len(self.errors),
            "seconds": seconds,
            "requests_per_second": len(done) / seconds,
            "input_tokens_per_second": sum(len(each.prompt_token_ids) for each in done) / seconds,
            "output_tokens_per_second": sum(each.num_output_tokens for each in done) / seconds,
            "latency_ms": {
                name: {"mean": float(np.mean(values))}
                | {label: float(np.percentile(values, q)) for label, q in _PERCENTILES.items()}
                for name, values in self.latencies_ms().items()
            },
        }


async def measure(client: Client, load: Load) -> Measurement:
    """A failed request is counted and the rest go on. Raises ClientError if none completes."""
    rng = random.Random(load.seed)
    measurement = Measurement([], [])
    slots = asyncio.Semaphore(load.concurrency)

    async def send(completion: Completion) -> None:
        try:
            async with slots:
                await generate(client, completion)
            measurement.completed.append(completion)
        except ClientError as error:
            measurement.errors.append(str(error))
        progress.update(bar, advance=1, description=f"{len(measurement.errors)} failed")

    with progress_bar() as progress:
        bar = progress.add_task("warming up", total=load.requests)
        await generate(client, random_completion(rng, min(load.input_tokens, 32), max_tokens=2))
        progress.reset(bar, description="0 failed")
        completions = [
            random_completion(rng, load.input_tokens, load.output_tokens)
            for _ in range(load.requests)
        ]
        clock = asyncio.get_running_loop().time
        due_at = clock()
        async with asyncio.TaskGroup() as group:
            for completion in completions:
                group.create_task(send(completion))
                if load.rate:
                    due_at += rng.expovariate(load.rate)
                    await asyncio.sleep(due_at - clock())
    if not measurement.completed:
        raise ClientError(f"every request failed, the first with: {measurement.errors[0]}")
    return measurement


def print_summary(summary: dict[str, Any]) -> None:
    print_table(
        ["Latency, ms", "mean", *_PERCENTILES],
        (
            [f"{LATENCIES[name]} ({name.upper()})", *(f"{ms:,.1f}" for ms in figures.values())]
            for name, figures in summary["latency_ms"].items()
        ),
    )
    print_table(
        ["Throughput", "per second"],
        (
            [name.capitalize().replace("_", " "), f"{summary[f'{name}_per_second']:,.2f}"]
            for name in ("requests", "input_tokens", "output_tokens")
        ),
    )
    print("{completed} completed and {failed} failed in {seconds:.1f} s".format_map(summary))
