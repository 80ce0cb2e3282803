"""Time and bytes of each reduction policy and dispatcher, on gloo over loopback.

    python -m benchmarks.boundaries [--ranks 2] [--repeats 5]

Every rank is an attention replica. The model is a hybrid with a dense first layer and dummy
weights, whose blocks are thin so that communication shows. Prompts are unequal on purpose.
"""

import argparse
import importlib
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.gpu.models import write_config
from tests.ranks.meter import Meter
from tests.ranks.worlds import run_world, with_engine
from tests.support.local_engine import LocalEngine

LONG_PROMPT, SHORT_PROMPT, STREAMS_PER_RANK, DECODE_STEPS = 384, 32, 8, 10
SETTINGS = {"load_format": "dummy", "max_running_requests": STREAMS_PER_RANK}


def prefill(engine: LocalEngine) -> int:
    """One long prompt, and a short one on each other replica. Returns how many tokens ran."""
    lengths = [LONG_PROMPT] + [SHORT_PROMPT] * (dist.get_world_size() - 1)
    for length in lengths:
        engine.submit([token % 100 for token in range(length)], 1)
    engine.finish()
    return sum(lengths)


def decode(engine: LocalEngine) -> int:
    streams = STREAMS_PER_RANK * dist.get_world_size()
    for stream in range(streams):
        engine.submit([stream % 100], DECODE_STEPS)
    engine.finish()
    return streams * DECODE_STEPS


def measure(folder: str, layout: dict[str, object], repeats: int) -> list[float]:
    """Milliseconds and kB per token, for prefill and then decode. Counting bytes takes time."""

    def median_seconds(engine: LocalEngine) -> float:
        marks = []
        for _ in range(repeats + 1):
            workload(engine)
            marks.append(time.perf_counter())
        return statistics.median(b - a for a, b in pairwise(marks))

    results = []
    for workload, steps in (prefill, 1), (decode, DECODE_STEPS):
        seconds = with_engine(folder, layout, median_seconds, **SETTINGS)
        tokens = with_engine(folder, layout, workload, meter := Meter(), **SETTINGS)
        dist.all_reduce(sent := torch.tensor(float(meter.sent)))
        if dist.get_rank() == 0:
            results += [seconds * 1e3 / steps, sent.item() / tokens / 1e3]
    return results


def measure_all(folder: str, repeats: int) -> dict[str, list[float]]:
    ranks = dist.get_world_size()
    return {
        f"{policy:8}{dispatcher:12}": measure(
            folder,
            {
                "dp_size": ranks,
                "ep_size": ranks,
                "boundary_reduction": policy,
                "moe_a2a_backend": dispatcher,
            },
            repeats,
        )
        for dispatcher in ("none", "torch")
        for policy in ("ar", "rs", "rsv", "rs+rsv")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, choices=[2, 4, 8])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    # The ranks import their function by name, which `__main__` would not give them.
    function = importlib.import_module("benchmarks.boundaries").measure_all
    with tempfile.TemporaryDirectory() as folder:
        config = write_config("ling-3.0-tiny", Path(folder), toy=True)
        config |= {"hidden_size": 1536, "num_hidden_layers": 4}
        Path(folder, "config.json").write_text(json.dumps(config))
        results = run_world(options.ranks, function, folder, options.repeats)
    columns = "prefill ms", "kB/token", "decode step ms", "kB/token"
    print(f"{'policy':8}{'dispatcher':12}", *(f"{column:>15}" for column in columns))
    for name, values in results.items():
        print(name, *(f"{value:15.1f}" for value in values))


if __name__ == "__main__":
    main()
