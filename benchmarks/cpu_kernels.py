"""Times the CPU kernels alone, on random bf16 weights in the shapes of a real model.

    python -m benchmarks.cpu_kernels granite [--profile] [STEP ...]

A step is prefill:ROWS:START or decode:ROWS:CONTEXT[:SHARED], where the rows share SHARED tokens.
Each figure is the best of several runs of a whole step, greedy sampling included.
"""

import argparse
import math
import time
from collections import Counter
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from twinserve_kernels.batch import PAGE_SIZE, Batch, Span
from twinserve_kernels.cpu.backend import CpuKernels
from twinserve_kernels.parameters import (
    GqaParameters,
    KdaParameters,
    MlaParameters,
    Norm,
    RouterParameters,
    SamplingRows,
)
from twinserve_kernels.quantized import Encoding, quantize

STEPS = [
    *("decode:1:128", "decode:4:200", "decode:16:300", "decode:32:100", "decode:1:16000"),
    *("prefill:150:0", "prefill:150:1898", "prefill:512:0", "prefill:512:1536"),
]
CACHED_TOKENS, SLOTS, TOP_K, EXPERT_WIDTH = 16384, 32, 8, 512

Stage = Callable[[Tensor, Batch], Tensor]


@cache
def weight(*shape: int) -> Tensor:
    return (torch.randn(shape) * shape[-1] ** -0.5).bfloat16()


class RoundingKernels(CpuKernels):
    """Quantises each distinct matrix once, and packs that instead."""

    def __init__(self, threads: int | None, encoding: Encoding) -> None:
        super().__init__(threads)
        group = 128 if encoding.per_byte == 1 else 32
        self._round = cache(lambda matrix: quantize(matrix, encoding, group))

    def pack_matrix(self, weight, bias=None):
        return super().pack_matrix(self._round(weight), bias)

    def pack_experts(self, count, load):
        return super().pack_experts(count, lambda index: tuple(map(self._round, load(index))))


def gated_weights(hidden: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    return weight(width, hidden), weight(width, hidden), weight(hidden, width)


def norm(width: int) -> Norm:
    return Norm(torch.ones(width), 1e-6)


def ints(values) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32)


def projected(kernels, hidden: int, widths: list[int], mixed: int, mix: Callable) -> Stage:
    up = kernels.pack_matrix(weight(sum(widths), hidden))
    down = kernels.pack_matrix(weight(hidden, mixed))

    def stage(x, batch):
        parts = kernels.linear(x, up, batch).split(widths, 1)
        return kernels.linear(mix(*parts, batch), down, batch)

    return stage


def kv_cache(kernels, heads: int, width: int) -> Tensor:
    return kernels.new_kv_cache(1, CACHED_TOKENS // PAGE_SIZE, heads, width).fill_(0.01)[0]


def gqa(kernels, hidden: int) -> Stage:
    layer = GqaParameters(16, 8, 64, 1 / 64, torch.ones(CACHED_TOKENS, 64), None, None)
    pages = kv_cache(kernels, 8, 128)
    return projected(kernels, hidden, [2048], 1024, lambda x, b: kernels.gqa(x, layer, pages, b))


def mla(kernels, hidden: int) -> Stage:
    layer = MlaParameters(16, 512, 128, 64, 128, 0.07, torch.ones(CACHED_TOKENS, 64), norm(512))
    up = kernels.pack_latent_up(weight(16, 128, 512), weight(16, 128, 512))
    query_up, pages = kernels.pack_matrix(weight(16 * 192, 256)), kv_cache(kernels, 1, 576)

    def mix(query, latent, gate, batch):
        query = kernels.linear(query, query_up, batch)
        return kernels.mla(query, latent, gate, up, layer, pages, batch)

    return projected(kernels, hidden, [256, 576, 16], 2048, mix)


def kda(kernels, hidden: int) -> Stage:
    conv_weight, bias = torch.randn(4, 6144), torch.zeros(2048)
    layer = KdaParameters(16, 128, conv_weight, torch.ones(16), bias, -5.0, norm(128))
    states = torch.zeros(SLOTS, 3, 6144), torch.zeros(SLOTS, 16, 128, 128)

    def mix(qkv, decay, beta, gate, batch):
        return kernels.kda(qkv, decay, beta, gate, layer, *states, batch)

    return projected(kernels, hidden, [6144, 2048, 16, 2048], 2048, mix)


def mlp(kernels, hidden: int, width: int) -> Stage:
    weights = kernels.pack_mlp(gated_weights(hidden, width))
    return lambda x, batch: kernels.mlp(x, weights, math.inf, batch)


def moe(kernels, hidden: int, count: int, shared: Stage | None = None) -> Stage:
    gate = CpuKernels.pack_matrix(kernels, weight(count, hidden))
    weights = kernels.pack_experts(count, lambda _: gated_weights(hidden, EXPERT_WIDTH))
    router = RouterParameters(TOP_K, True, 1.0, None, 1, 1)
    # Random layers would send every row to the same experts, so the choices are drawn evenly.
    ids = ints(torch.rand(4096, count).argsort()[:, :TOP_K].contiguous())

    def stage(x, batch):
        _, shares = kernels.route(x, gate, router, batch)
        addend = shared(x, batch) if shared else None
        return kernels.experts(x, weights, ids[: len(x)], shares, math.inf, addend, batch)

    return stage


def granite(kernels) -> tuple[int, int, list[Stage]]:
    layers = [(gqa(kernels, 1024), moe(kernels, 1024, 32)) for _ in range(24)]
    return 49155, 1024, [stage for layer in layers for stage in layer]


def ling(kernels) -> tuple[int, int, list[Stage]]:
    """The first 8 layers of Ling-3.0-tiny."""
    stages = [kda(kernels, 1536), mlp(kernels, 1536, 4608)]
    for layer in range(1, 8):
        mixer = mla if layer % 4 == 3 else kda
        stages += mixer(kernels, 1536), moe(kernels, 1536, 128, mlp(kernels, 1536, EXPERT_WIDTH))
    return 157184, 1536, stages


def make_batch(decoding: bool, rows: int, start: int, shared: int = 0) -> Batch:
    sequences = rows if decoding else 1
    pages = CACHED_TOKENS // PAGE_SIZE // sequences
    table = ints(range(sequences * pages)).view(sequences, pages)
    table[1:, : shared // PAGE_SIZE] = table[0, : shared // PAGE_SIZE]
    return Batch(
        token_ids=ints(range(rows)),
        positions=ints([start] * rows if decoding else range(start, start + rows)),
        row_slots=ints(range(rows) if decoding else [0] * rows),
        row_starts=ints(range(rows + 1) if decoding else [0, rows]),
        live_rows=ints([rows]),
        page_table=table,
        spans=None if decoding else (Span(start, rows),),
    )


def sampling_rows(rows: int, temperature: float, top_p: float) -> SamplingRows:
    made = SamplingRows.greedy(rows, torch.device("cpu"))
    made.temperature[:], made.top_p[:], made.uniform[:] = temperature, top_p, torch.rand(rows)
    return made


def best_ms(run: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def profile(kernels: CpuKernels, step: Callable[[], None], seconds: float) -> str:
    """Milliseconds by kernel, adding up the best time of each launch."""
    launch, runs = kernels._launch, []

    def timed(kernel, *arguments):
        start = time.perf_counter()
        launch(kernel, *arguments)
        runs[-1].append((1e3 * (time.perf_counter() - start), kernel.name))

    kernels._launch = timed
    best_ms(lambda: (runs.append([]), step()), seconds)
    kernels._launch, totals = launch, Counter()
    for ms, name in map(min, zip(*runs, strict=True)):
        totals[name.removeprefix("twinserve_")] += ms
    return ", ".join(f"{name} {ms:.1f}" for name, ms in totals.most_common(7))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["granite", "ling"])
    parser.add_argument("steps", nargs="*", default=STEPS)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=1.5, help="to spend on each figure")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--encoding", choices=[encoding.name.lower() for encoding in Encoding])
    options = parser.parse_intermixed_args()

    if options.encoding:
        kernels = RoundingKernels(options.threads, Encoding[options.encoding.upper()])
    else:
        kernels = CpuKernels(options.threads)
    vocabulary, hidden, stages = {"granite": granite, "ling": ling}[options.model](kernels)
    table, layer_norm = CpuKernels.pack_matrix(kernels, weight(vocabulary, hidden)), norm(hidden)
    head = kernels.pack_matrix(weight(vocabulary, hidden)) if options.encoding else table

    def step(batch: Batch, logits: Tensor, sampling: SamplingRows) -> None:
        residual = kernels.embed(table, 12.0, batch)
        x = kernels.norm(residual, layer_norm, batch)
        for stage in stages:
            x = kernels.add_norm(residual, stage(x, batch), 0.22, layer_norm, batch)
        if batch.spans is None:
            kernels.sample(kernels.linear(x, head, batch, out=logits), sampling, batch)

    for name in options.steps:
        tier, *sizes = name.split(":")
        decoding, (rows, *context) = tier == "decode", map(int, sizes)
        batch, logits = make_batch(decoding, rows, *context), torch.empty(rows, vocabulary)
        run = partial(step, batch, logits, sampling_rows(rows, 0.0, 1.0))
        ms = best_ms(kernels.capture(run) if decoding else run, options.seconds)
        line = f"{name:18} {ms:8.1f} ms {1e3 * rows / ms:7.1f} tok/s"
        if decoding:
            nucleus = partial(kernels.sample, logits, sampling_rows(rows, 0.8, 0.9), batch)
            line += f"   sampling with top_p: {best_ms(nucleus, 0.1):.2f} ms"
        print(line, flush=True)
        if options.profile:
            print("   ", profile(kernels, run, options.seconds), flush=True)


if __name__ == "__main__":
    main()
