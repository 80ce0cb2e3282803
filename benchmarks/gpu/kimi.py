"""Prefill and decode at Kimi-Linear-48B's dimensions, on as many layers as fit."""

from collections.abc import Iterator

import torch

from benchmarks.gpu.decode import CLIENT_TOKENS, serve
from benchmarks.gpu.engine import open_engine
from benchmarks.gpu.harness import Bench, Figure
from benchmarks.gpu.prefill import measure_rate

_LAYER_BYTES = 3.8e9
_OTHER_BYTES = 16e9


def measure(bench: Bench) -> Iterator[Figure]:
    bandwidth, layers, clients = bench.bandwidth, 2, 2
    if not bench.toy:
        fitting = int((torch.cuda.mem_get_info()[0] - _OTHER_BYTES) / _LAYER_BYTES)
        layers, clients = 27 if fitting >= 27 else max(4, fitting // 4 * 4), 32
    yield measure_rate(bench, "Kimi-Linear-48B", layers)
    settings = {"max_running_requests": clients, "max_total_tokens": clients * CLIENT_TOKENS}
    engine = open_engine(bench, "kimi-linear-48b", layers, chunked_prefill_size=256, **settings)
    run = serve(bench, engine, clients)
    yield Figure(
        f"Kimi-Linear-48B decode at {clients}, of bandwidth",
        100 * run.step_bytes / run.step_seconds / bandwidth,
        "%",
        detail=f"{layers} layers, {run.step_seconds * 1e3:.2f} ms a step",
    )
