"""Whole prompts through the scheduler: speed against the matmul rate, and no host waits."""

import time
from collections.abc import Iterator

import torch

from benchmarks.gpu.engine import open_engine
from benchmarks.gpu.harness import Bench, Figure
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import random_prompt
from twinserve_engine.layers.kda import KdaConfig
from twinserve_engine.layers.mla import MlaConfig
from twinserve_engine.models.config import ModelConfig


def measure(bench: Bench) -> Iterator[Figure]:
    yield measure_rate(bench, "Ling-3.0-tiny", None)
    yield count_host_reads(bench)


def measure_rate(bench: Bench, model: str, layers: int | None) -> Figure:
    matmul_rate, tokens = bench.matmul_rate, 32 if bench.toy else 8192
    engine = prefill_engine(bench, model, layers, tokens, tokens + 16)
    seconds = min(prefill(engine, tokens, seed) for seed in range(1 if bench.toy else 5))
    share = 100 * count_flops(engine.loaded.model.config, tokens) / seconds / matmul_rate
    what = f"{model} prefill of {tokens:,}, of the matmul rate"
    return Figure(what, share, "%", target=40, detail=f"{tokens / seconds:,.0f} tokens/s")


def count_host_reads(bench: Bench) -> Figure:
    chunk, context = (16, 64) if bench.toy else (4096, 131_072)
    engine = prefill_engine(bench, "Ling-3.0-tiny", None, chunk, context)
    launch = engine.prefill.launch

    def launch_strictly() -> object:
        """A wait for the device raises. The loop's own wait for an earlier step is outside."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    if not bench.toy:
        engine.prefill.launch = launch_strictly
    what = f"Host waits in a {context:,}-token request, chunks of {chunk:,}"
    try:
        seconds = prefill(engine, context - 2, seed=0)
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return Figure(what, 1, "", 0, lower_is_better=True, detail=f"stopped at the first: {error}")
    return Figure(what, 0, "", 0, lower_is_better=True, detail=f"{context / seconds:,.0f} tokens/s")


def prefill_engine(
    bench: Bench, model: str, layers: int | None, chunk: int, context: int
) -> LocalEngine:
    sizes = {"chunked_prefill_size": chunk, "context_length": context, "max_total_tokens": context}
    return open_engine(bench, model.lower(), layers, max_running_requests=1, **sizes)


def prefill(engine: LocalEngine, tokens: int, seed: int) -> float:
    """Seconds until the first token, which must be a number."""
    prompt = random_prompt(tokens + 1, seed, engine.loaded.model.config.vocab_size)
    start = time.perf_counter()
    (first,) = engine.generate(prompt, 1)
    seconds = time.perf_counter() - start
    assert first.logprob <= 0, first
    return seconds


def count_flops(config: ModelConfig, tokens: int) -> float:
    """What the model's definition needs, less the last stage, which prefill does not run."""
    products = tokens * config.active_weights(config.stages[:-1])
    for block in (stage.block for stage in config.stages):
        if isinstance(block, MlaConfig):
            widths = block.nope_dim + block.rope_dim + block.value_dim
            products += tokens * (tokens + 1) // 2 * block.heads * widths
        elif isinstance(block, KdaConfig):
            products += tokens * block.heads * 3 * block.head_dim**2
    return 2 * products
