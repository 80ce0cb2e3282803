"""Serves a model, and compares each workload with the least time that this machine could take.

    python -m benchmarks.floor hybrid|MODEL [--transformers]

`hybrid` is the first 8 layers of Ling-3.0-tiny, with dummy weights. The floor gives every matrix
product and every pass over the cache the longer of its arithmetic at the machine's peak and its
bytes at the machine's bandwidth, each the better of our kernel's and torch's. Routing is taken to
be uniform. The floor computes all prompts at once, then decodes all clients at once.
"""

import argparse
import asyncio
import math
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.cpu_kernels import best_ms, make_batch, weight
from benchmarks.gpu.models import write_config
from benchmarks.workloads import (
    SIZES,
    Size,
    measure_decode,
    measure_prefill,
    measure_stall,
    measure_throughput,
    warm_up,
)
from tests.support.server import serve
from twinserve_cli.clients.connection import connect
from twinserve_common.model_files import fetch_metadata
from twinserve_engine.cache.layout import CacheLayout
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.models.families import read_model_config
from twinserve_engine.moe.block import MoeConfig
from twinserve_kernels.cpu.backend import CpuKernels

_SIZES = SIZES | {"long": Size(1, 16_384, 64)}
_WEIGHT_BYTES = 2


@dataclass(frozen=True)
class Machine:
    products_per_second: float
    bytes_per_second: float

    @classmethod
    def measure(cls) -> "Machine":
        """Many rows by a matrix that stays in the caches, and one row by a matrix that cannot."""
        kernels = CpuKernels()

        def products_per_second(rows: int, outputs: int) -> float:
            matrix, x = kernels.pack_matrix(weight(outputs, 512)), torch.randn(rows, 512)
            batch = make_batch(False, rows, 0)
            ms = best_ms(lambda: kernels.linear(x, matrix, batch), seconds=2)
            return rows * outputs * 512 / ms * 1e3

        square, large = torch.randn(1024, 1024), torch.ones(2**27)
        torch_products = 1024**3 / best_ms(lambda: square @ square, seconds=1) * 1e3
        torch_bytes = large.nbytes / best_ms(large.sum, seconds=1) * 1e3
        return cls(
            max(torch_products, products_per_second(384, 2048)),
            max(torch_bytes, products_per_second(1, 2**19) * _WEIGHT_BYTES),
        )

    def seconds(self, products: float, moved_bytes: float) -> float:
        return max(products / self.products_per_second, moved_bytes / self.bytes_per_second)


class Floor:
    def __init__(self, config: ModelConfig, machine: Machine) -> None:
        self._config, self._machine = config, machine
        self._layout = CacheLayout.of(config, torch.float32, False)

    def prefill_seconds(self, size: Size) -> float:
        """A prompt needs no logits, and so no stage after the last that has a cache."""
        config, tokens = self._config, size.clients * size.prompt_tokens
        stages = config.stages[: max([*config.kv_layers, *config.state_layers]) + 1]
        attention = config.attention_products * size.prompt_tokens / 2
        return self._machine.seconds(tokens * (config.active_weights(stages) + attention), 0)

    def attention_seconds(self, size: Size) -> float:
        """Of one decode step."""
        tokens = size.clients * (size.prompt_tokens + size.output_tokens / 2)
        products = tokens * self._config.attention_products
        return self._machine.seconds(products, tokens * self._layout.token_bytes)

    def step_seconds(self, size: Size) -> float:
        config, rows, seconds = self._config, size.clients, self._machine.seconds
        dense = config.active_weights(config.stages) + config.vocab_size * config.hidden_size
        total = self.attention_seconds(size) + seconds(0, 2 * rows * self._layout.slot_bytes)
        for moe in (stage.block for stage in config.stages if isinstance(stage.block, MoeConfig)):
            expert = sum(map(math.prod, moe.expert.shapes(config.hidden_size).values()))
            hit = moe.experts * (1 - (1 - moe.top_k / moe.experts) ** rows)
            total += seconds(rows * moe.top_k * expert, hit * expert * _WEIGHT_BYTES)
            dense -= moe.top_k * expert
        return total + seconds(rows * dense, dense * _WEIGHT_BYTES)

    def rate(self, size: Size) -> float:
        """In the unit of `measure_rate`."""
        if size.output_tokens == 1:
            return size.prompt_tokens / self.prefill_seconds(size)
        if size.clients == 1:
            return 1 / self.step_seconds(size)
        seconds = self.prefill_seconds(size) + size.output_tokens * self.step_seconds(size)
        return size.clients * size.output_tokens / seconds


async def measure_rates(url: str) -> dict[str, float]:
    rng, rates = random.Random(), {}
    async with connect(url) as client:
        await warm_up(client, rng)
        print(f"stall: {await measure_stall(client, rng):.2f} s")
        for name, size in _SIZES.items():
            if size.output_tokens == 1:
                rates[name] = await measure_prefill(client, rng)
            else:
                measure = measure_decode if size.clients == 1 else measure_throughput
                rates[name] = await measure(client, rng, size)
    return rates


def transformers_rates(folder: Path) -> dict[str, float]:
    """One static batch with random weights in fp32, which on a CPU is its faster type."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, pad_token_id=0, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()

    def rate(size: Size) -> float:
        prompts = torch.randint(1_000, 30_000, (size.clients, size.prompt_tokens))
        started_at = time.perf_counter()
        model.generate(prompts, max_new_tokens=size.output_tokens, do_sample=False)
        return size.clients * size.output_tokens / (time.perf_counter() - started_at)

    rate(Size(2, 8, 2))
    return {name: rate(size) for name, size in SIZES.items() if size.clients > 1}


def report(folder: Path, model: str, flags: list[str], with_transformers: bool) -> None:
    machine = Machine.measure()
    flops = 2 * machine.products_per_second
    print(f"{flops / 1e9:.0f} GFLOP/s, {machine.bytes_per_second / 1e9:.1f} GB/s")
    floor = Floor(read_model_config(folder), machine)
    with serve(model, "--log-level", "warning", *flags) as server:
        rates = asyncio.run(measure_rates(server.url))
    theirs = transformers_rates(folder) if with_transformers else {}
    for name, size in _SIZES.items():
        ours, best = rates[name], floor.rate(size)
        line = f"{name:9} {ours:6.1f} tok/s, floor {best:6.1f}, {best / ours:.2f}x its time"
        if name in theirs:
            line += f"; transformers {theirs[name]:.1f}, {ours / theirs[name]:.2f}x"
        print(line)
    growth = 1e3 / rates["long"] - 1e3 / rates["single"]
    least = floor.attention_seconds(_SIZES["long"]) - floor.attention_seconds(_SIZES["single"])
    print(f"a token of long takes {growth:.1f} ms more; attention's floor is {least * 1e3:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--transformers", action="store_true", help="time the batched ones there")
    options = parser.parse_args()
    if options.model != "hybrid":
        return report(fetch_metadata(options.model, None), options.model, [], options.transformers)
    with tempfile.TemporaryDirectory() as folder:
        write_config("ling-3.0-tiny", Path(folder), layers=8)
        return report(Path(folder), folder, ["--load-format", "dummy"], options.transformers)


if __name__ == "__main__":
    main()
