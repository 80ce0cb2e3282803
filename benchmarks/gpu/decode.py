"""Whole decode steps through the scheduler, against the bytes that they must move."""

import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from benchmarks.gpu.engine import open_engine
from benchmarks.gpu.harness import Bench, Figure
from benchmarks.gpu.models import write_config
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import random_prompt
from twinserve_engine.models.config import EMBEDDING

LING = "ling-3.0-tiny"
CLIENT_TOKENS = 2048
"""Room in the cache for each client of `serve`."""
_SPARE_TOKENS = 512


class Run(NamedTuple):
    step_seconds: float
    step_bytes: float
    idle: float
    # Against as many experts as uniform routing would hit.
    expert_spread: float


def measure(bench: Bench) -> Iterator[Figure]:
    bandwidth, most = bench.bandwidth, 2 if bench.toy else 64
    settings = {"max_running_requests": most, "max_total_tokens": most * CLIENT_TOKENS}
    engine = open_engine(bench, LING, None, chunked_prefill_size=256, **settings)
    for clients in (1, 2) if bench.toy else (1, 16, 32, 64):
        run = serve(bench, engine, clients)
        yield Figure(
            f"Ling-3.0-tiny decode at {clients}, of bandwidth",
            100 * run.step_bytes / run.step_seconds / bandwidth,
            "%",
            target=50 if clients == 1 else 70,
            detail=f"{run.step_seconds * 1e3:.2f} ms and {run.step_bytes / 1e9:.2f} GB a step, "
            f"{run.expert_spread:.0%} of the experts that uniform routing hits",
        )
        yield Figure(f"  GPU idle at {clients}", 100 * run.idle, "%", 3, lower_is_better=True)
        if clients == 1:
            alone = run.step_seconds
    del engine
    config = transformers_config(bench)
    yield Figure(
        "Ling-3.0-tiny decode at 1, against transformers",
        transformers_step_seconds(bench, config) / alone,
        "x",
        target=10,
        detail=f"its {config.model_type} model, version {transformers.__version__}, without fla",
    )


def serve(bench: Bench, engine: LocalEngine, clients: int) -> Run:
    prompt_length, steps, window, samples = (4, 2, 1, 1) if bench.toy else (256, 1024, 64, 8)
    config, kernels = engine.loaded.model.config, engine.loaded.device.kernels
    for client in range(clients):
        # Long enough for every client to outlast the measurement, however late it joined.
        engine.submit(
            random_prompt(prompt_length, client, config.vocab_size), steps + _SPARE_TOKENS
        )
    while engine.prefill.scheduler.running or engine.decode.scheduler.running < clients:
        engine.turn()
    early = run_steps(engine, steps - window)
    late = run_steps(engine, window)
    hits = 0.0
    for _ in range(samples):
        run_steps(engine, 1)
        hits += sum(len(ids.unique()) for ids in kernels.expert_ids[clients].values()) / samples
    assert engine.decode.scheduler.running == clients, "a client ended during the measurement"
    graphs = kernels.graphs[clients]
    busy = bench.seconds(lambda: [graph() for graph in graphs])
    engine.cancel_all()

    experts = config.stages[-1].block
    layers = len(kernels.expert_ids[clients])
    uniform_hits = layers * experts.experts * (1 - (1 - experts.top_k / experts.experts) ** clients)
    weights = hits * sum(map(math.prod, experts.expert.shapes(config.hidden_size).values()))
    weights += sum(
        math.prod(shape)
        for name, shape in config.shapes.items()
        if ".experts." not in name and not name.startswith(EMBEDDING)
    )
    layout = engine.loaded.pool.layout
    cache = 2 * layout.slot_bytes + (prompt_length + steps / 2) * layout.token_bytes
    return Run(
        step_seconds=(early + late) / steps,
        step_bytes=weights * bench.dtype.itemsize + clients * cache,
        idle=max(0, 1 - busy * window / late),
        expert_spread=hits / uniform_hits,
    )


def run_steps(engine: LocalEngine, steps: int) -> float:
    engine.loaded.device.mark().wait()
    start = time.perf_counter()
    for _ in range(steps):
        engine.turn()
    engine.loaded.device.mark().wait()
    return time.perf_counter() - start


def transformers_config(bench: Bench) -> transformers.PreTrainedConfig:
    """Where transformers has no Ling, its Kimi-Linear stands in, with Ling's layers and sizes."""
    with tempfile.TemporaryDirectory() as folder:
        ling = write_config(LING, Path(folder), toy=bench.toy)
    ling |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    if ling["model_type"] not in transformers.CONFIG_MAPPING:
        ling |= {
            "model_type": "kimi_linear",
            "linear_num_heads": ling["num_attention_heads"],
            "linear_head_dim": ling.pop("head_dim"),
            "num_local_experts": ling["num_experts"],
            "layer_types": [
                "linear_attention" if (layer + 1) % ling["layer_group_size"] else "full_attention"
                for layer in range(ling["num_hidden_layers"])
            ],
        }
    return transformers.AutoConfig.for_model(**ling)


def transformers_step_seconds(bench: Bench, config: transformers.PreTrainedConfig) -> float:
    # Hides fla, whose autotuning would take transformers minutes.
    sys.modules["fla"] = None
    with bench.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=bench.dtype).eval()
        prompt = torch.tensor([random_prompt(8 if bench.toy else 256, vocab=config.vocab_size)])

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        model.generate(prompt, max_new_tokens=tokens, do_sample=False).cpu()
        return time.perf_counter() - start

    seconds(2)
    return (seconds(66) - seconds(2)) / 64
